"""The stream of a call that is given none."""

from typing import Any

from .. import _native


def or_capturing(stream: Any) -> Any:
    """The stream of a call. With none it is eager, unless the current stream is being captured."""
    return _native.capturing_stream() if stream is None else stream
