"""The standard's calls that are special cases of others."""

from typing import Any

from . import _native
from ._constants import SignalOp, Teams


def signal_set(
    signal_var: Any, signal_val: int, pe: int, *, stream: Any = None, ctx: int | None = None
) -> None:
    """Sets the signal on PE `pe`."""
    _native.signal_op(signal_var, signal_val, SignalOp.SIGNAL_SET, pe, stream=stream, ctx=ctx)


def signal_add(
    signal_var: Any, signal_val: int, pe: int, *, stream: Any = None, ctx: int | None = None
) -> None:
    """Adds to the signal on PE `pe`."""
    _native.signal_op(signal_var, signal_val, SignalOp.SIGNAL_ADD, pe, stream=stream, ctx=ctx)


def ctx_create() -> int:
    """Creates a context of the world team."""
    return _native.team_create_ctx(Teams.TEAM_WORLD)


def pe_accessible(pe: int) -> bool:
    """Whether the job has a PE `pe`."""
    return 0 <= pe < _native.n_pes()


# The plain calls already accept one value for each word.
wait_until_all_vector, test_all_vector = _native.wait_until_all, _native.test_all
wait_until_any_vector, test_any_vector = _native.wait_until_any, _native.test_any
wait_until_some_vector, test_some_vector = _native.wait_until_some, _native.test_some
