"""Atomics. They always run at once, and not on a stream."""

from collections.abc import Callable
from typing import Any

from symheap import _native
from symheap.core._memory import (
    row,
)

__all__ = [
    "atomic_add",
    "atomic_and",
    "atomic_compare_swap",
    "atomic_fetch",
    "atomic_fetch_add",
    "atomic_fetch_and",
    "atomic_fetch_inc",
    "atomic_fetch_or",
    "atomic_fetch_xor",
    "atomic_inc",
    "atomic_or",
    "atomic_set",
    "atomic_swap",
    "atomic_xor",
]


def _atomic(name: str, *operands: str) -> Callable[..., Any]:
    def atomic(target: Any, *args: Any, offset: int = 0, dtype: Any = None, **named: Any) -> Any:
        names = *operands, "remote_pe"
        values = [*args, *(named.pop(name) for name in names[len(args) :] if name in named)]
        if named or len(values) != len(names) or offset < 0:
            raise TypeError(f"{name} takes target, {', '.join(names)}, and an offset of 0 or more")
        word = row(target, dtype)[offset:]
        numbers = (_native.cast(value, word.dtype) for value in values[:-1])
        return getattr(_native, name)(word, *numbers, values[-1])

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
