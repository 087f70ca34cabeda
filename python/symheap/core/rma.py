"""Transfers and signals."""

from typing import Any

from symheap import _native
from symheap._constants import SignalOp
from symheap._native import signal_fetch
from symheap.core._memory import (
    in_memory_order,
    row,
)
from symheap.core._stream import or_capturing

__all__ = [
    "SignalOp",
    "flush",
    "get",
    "get_nbi",
    "put",
    "put_nbi",
    "put_signal",
    "put_signal_nbi",
    "quiet",
    "signal_fetch",
    "signal_op",
    "signal_wait",
]


def _sides(dst: Any, src: Any) -> tuple[Any, Any]:
    """Prepares the operands of a transfer. nvshmem4py copies bytes, whatever the types are."""
    if getattr(dst, "dtype", 0) != getattr(src, "dtype", 1):
        return row(dst, "uint8"), row(src, "uint8")
    return in_memory_order(dst), in_memory_order(src)


def put(dst: Any, src: Any, remote_pe: int = -1, stream: Any = None) -> None:
    """Copies `src` to the symmetric `dst` on `remote_pe`, as much as the shorter has."""
    _native.truncating_transfer(True, *_sides(dst, src), None, remote_pe, or_capturing(stream))


def get(dst: Any, src: Any, remote_pe: int = -1, stream: Any = None) -> None:
    """Copies the symmetric `src` on `remote_pe` to `dst`, as much as the shorter has."""
    _native.truncating_transfer(False, *_sides(dst, src), None, remote_pe, or_capturing(stream))


def put_signal(
    dst: Any,
    src: Any,
    signal_var: Any,
    signal_val: int,
    signal_op: int,
    remote_pe: int = -1,
    stream: Any = None,
) -> None:
    """Does a `put`, and then sets or adds to `signal_var` on the same PE."""
    signal = signal_var, _native.cast(signal_val, "uint64"), signal_op
    _native.truncating_transfer(True, *_sides(dst, src), signal, remote_pe, or_capturing(stream))


def signal_op(
    signal_var: Any, signal_val: int, signal_op: int, remote_pe: int = -1, stream: Any = None
) -> None:
    """Sets or adds to the signal on `remote_pe`."""
    value = _native.cast(signal_val, "uint64")
    _native.signal_op(signal_var, value, signal_op, remote_pe, stream=or_capturing(stream))


def signal_wait(signal_var: Any, signal_val: int, signal_op: int, stream: Any = None) -> None:
    """Waits for the signal. Unlike in kernels, the value comes before the comparison."""
    value = _native.cast(signal_val, "uint64")
    _native.signal_wait_until(signal_var, signal_op, value, stream=or_capturing(stream))


def quiet(stream: Any = None) -> None:
    """Completes this PE's transfers."""
    _native.quiet(stream=or_capturing(stream))


put_nbi, get_nbi, put_signal_nbi, flush = put, get, put_signal, quiet
