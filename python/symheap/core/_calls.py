"""Transfers, signals, atomics and collectives. With no stream they are eager."""

from collections.abc import Callable
from typing import Any

from .. import _memory, _native
from .._errors import InvalidError
from .._native import Array
from ._memory import in_memory_order

#: NVSHMEM's names, where they are not NumPy's.
_TYPES = {"half": "float16", "float": "float32", "double": "float64", "int": "int32"}


def _row(array: Any, dtype: Any = None) -> Array:
    row = _memory.asarray(in_memory_order(array)).reshape(-1)
    if dtype is None:
        return row.view("uint8") if row.dtype == "bool" else row
    return row.view(_TYPES.get(dtype, dtype))


def _sides(dst: Any, src: Any) -> tuple[Any, Any]:
    """nvshmem4py copies bytes, whatever the types."""
    if getattr(dst, "dtype", 0) != getattr(src, "dtype", 1):
        return _row(dst, "uint8"), _row(src, "uint8")
    return in_memory_order(dst), in_memory_order(src)


def put(dst: Any, src: Any, remote_pe: int = -1, stream: Any = None) -> None:
    """Copies `src` to the symmetric `dst` on `remote_pe`."""
    _native.put(*_sides(dst, src), remote_pe, stream=stream)


def get(dst: Any, src: Any, remote_pe: int = -1, stream: Any = None) -> None:
    """Copies the symmetric `src` on `remote_pe` to `dst`."""
    _native.get(*_sides(dst, src), remote_pe, stream=stream)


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
    to, source = _sides(dst, src)
    _native.put_signal(to, source, signal_var, signal_val, signal_op, remote_pe, stream=stream)


def signal_op(
    signal_var: Any, signal_val: int, signal_op: int, remote_pe: int = -1, stream: Any = None
) -> None:
    """Sets or adds to the signal on `remote_pe`."""
    _native.signal_op(signal_var, signal_val, signal_op, remote_pe, stream=stream)


def signal_wait(signal_var: Any, signal_val: int, signal_op: int, stream: Any = None) -> None:
    """Waits for the signal. The value comes before the comparison, and in kernels after it."""
    _native.signal_wait_until(signal_var, signal_op, signal_val, stream=stream)


def quiet(stream: Any = None) -> None:
    """Completes this PE's transfers."""
    _native.quiet(stream=stream)


def barrier(team: int, stream: Any = None) -> None:
    """Completes this PE's transfers, and waits for the team's other members."""
    _native.barrier(team, stream=stream)


def sync(team: int, stream: Any = None) -> None:
    """Waits for the team's other members."""
    _native.sync(team, stream=stream)


def barrier_all(stream: Any = None) -> None:
    """A `barrier` of all PEs."""
    _native.barrier_all(stream=stream)


def sync_all(stream: Any = None) -> None:
    """A `sync` of all PEs."""
    _native.sync_all(stream=stream)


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
    """The collective named `coll`, on the arrays' bytes as elements of `dtype`."""
    more: dict[str, list[Any]] = {
        "reduce": [op],
        "reducescatter": [op],
        "broadcast": [root],
        "alltoall": [],
        "fcollect": [],
    }
    if coll not in more:
        raise InvalidError(f"`coll` is {coll!r}, and not one of {', '.join(more)}")
    if dtype is not None or getattr(dest, "dtype", 0) != getattr(src, "dtype", 1):
        dest, src = _row(dest, dtype), _row(src, dtype)
    arrays = in_memory_order(dest), in_memory_order(src)
    getattr(_native, coll)(team, *arrays, *more[coll], stream=stream)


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
    """Joins the members' `src_array` in each one's `dst_array`."""
    collective_on_buffer("fcollect", team, dst_array, src_array, stream=stream)


def broadcast(team: int, dst_array: Any, src_array: Any, root: int = 0, stream: Any = None) -> None:
    """Copies the `src_array` of member `root` to every member's `dst_array`."""
    collective_on_buffer("broadcast", team, dst_array, src_array, root=root, stream=stream)


def _atomic(name: str, *operands: str) -> Callable[..., Any]:
    def atomic(target: Any, *args: Any, offset: int = 0, dtype: Any = None, **named: Any) -> Any:
        names = *operands, "remote_pe"
        values = [*args, *(named.pop(name) for name in names[len(args) :] if name in named)]
        if named or len(values) != len(names) or offset < 0:
            raise TypeError(f"{name} takes target, {', '.join(names)}, and an offset of 0 or more")
        return getattr(_native, name)(_row(target, dtype)[offset:], *values)

    atomic.__name__ = atomic.__qualname__ = name
    atomic.__doc__ = f"`symheap.{name}` on the element of `target` at `offset`."
    return atomic


atomic_fetch = _atomic("atomic_fetch")
atomic_inc = _atomic("atomic_inc")
atomic_fetch_inc = _atomic("atomic_fetch_inc")
atomic_set = _atomic("atomic_set", "value")
atomic_swap = _atomic("atomic_swap", "value")
atomic_compare_swap = _atomic("atomic_compare_swap", "cond", "value")
atomic_add = _atomic("atomic_add", "value")
atomic_fetch_add = _atomic("atomic_fetch_add", "value")
atomic_and = _atomic("atomic_and", "value")
atomic_fetch_and = _atomic("atomic_fetch_and", "value")
atomic_or = _atomic("atomic_or", "value")
atomic_fetch_or = _atomic("atomic_fetch_or", "value")
atomic_xor = _atomic("atomic_xor", "value")
atomic_fetch_xor = _atomic("atomic_fetch_xor", "value")
