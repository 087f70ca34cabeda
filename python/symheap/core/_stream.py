"""Chooses the stream of a call that is given none."""

from typing import Any

from .. import _native


def or_capturing(stream: Any) -> Any:
    """Returns `stream`, or else the current stream if it is being captured, or else None."""
    return _native.capturing_stream() if stream is None else stream
