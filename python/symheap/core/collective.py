"""Collectives."""

from typing import Any

from symheap import _native
from symheap.core._memory import (
    in_memory_order,
    row,
)
from symheap.core._stream import or_capturing

__all__ = [
    "alltoall",
    "barrier",
    "barrier_all",
    "broadcast",
    "collective_on_buffer",
    "fcollect",
    "reduce",
    "reducescatter",
    "sync",
    "sync_all",
]

_COLLECTIVES = "reduce", "reducescatter", "broadcast", "alltoall", "fcollect"


def barrier(team: int, stream: Any = None) -> None:
    """Completes this PE's transfers, and waits for the team's other members."""
    _native.barrier(team, stream=or_capturing(stream))


def sync(team: int, stream: Any = None) -> None:
    """Waits for the team's other members."""
    _native.sync(team, stream=or_capturing(stream))


def barrier_all(stream: Any = None) -> None:
    """A `barrier` of all PEs."""
    _native.barrier_all(stream=or_capturing(stream))


def sync_all(stream: Any = None) -> None:
    """A `sync` of all PEs."""
    _native.sync_all(stream=or_capturing(stream))


def collective_on_buffer(
    coll: str,
    team: int,
    dest: Any,
    src: Any,
    dtype: Any = None,
    op: str | None = None,
    root: int = 0,
    stream: Any = None,
) -> None:
    """Runs the collective named `coll` on the arrays' bytes, as elements of `dtype`."""
    stream = or_capturing(stream)
    try:
        if dtype is not None or getattr(dest, "dtype", 0) != getattr(src, "dtype", 1):
            dest, src = row(dest, dtype), row(src, dtype)
        arrays = in_memory_order(dest), in_memory_order(src)
        _native.truncating_collective(coll, team, *arrays, op, root, stream)
    except Exception as error:
        name = coll if coll in _COLLECTIVES else "reduce"
        _native.refuse(error, name, name, team, stream=stream)
        raise


def reduce(team: int, dst_array: Any, src_array: Any, op: str, stream: Any = None) -> None:
    """Combines the members' `src_array` into each one's `dst_array`."""
    collective_on_buffer("reduce", team, dst_array, src_array, op=op, stream=stream)


def reducescatter(team: int, dst_array: Any, src_array: Any, op: str, stream: Any = None) -> None:
    """Combines the members' `src_array`, and gives each member one part."""
    collective_on_buffer("reducescatter", team, dst_array, src_array, op=op, stream=stream)


def alltoall(team: int, dst_array: Any, src_array: Any, stream: Any = None) -> None:
    """Sends each member an equal part of `src_array`."""
    collective_on_buffer("alltoall", team, dst_array, src_array, stream=stream)


def fcollect(team: int, dst_array: Any, src_array: Any, stream: Any = None) -> None:
    """All-gather: concatenates the members' `src_array` in every member's `dst_array`."""
    collective_on_buffer("fcollect", team, dst_array, src_array, stream=stream)


def broadcast(team: int, dst_array: Any, src_array: Any, root: int = 0, stream: Any = None) -> None:
    """Copies the `src_array` of member `root` to every member's `dst_array`."""
    collective_on_buffer("broadcast", team, dst_array, src_array, root=root, stream=stream)
