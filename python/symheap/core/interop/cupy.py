"""Arrays of CuPy in the device space."""

from typing import Any

from symheap._memory import Shape
from symheap._native import Array
from symheap.core._memory import (
    allocate,
    get_buffer,
    is_column_major,
    peer,
    register,
    unregister,
)
from symheap.core.memory import free

__all__ = [
    "array",
    "array_get_buffer",
    "bytearray",
    "free_array",
    "get_peer_array",
    "register_external_array",
    "unregister_external_array",
]


def _as_cupy(array: Array, by_columns: bool = False) -> Any:
    import cupy

    return cupy.from_dlpack(array).T if by_columns else cupy.from_dlpack(array)


def array(
    shape: Shape,
    dtype: Any = "float32",
    release: bool = False,
    morder: str = "C",
    except_on_del: bool = True,
) -> Any:
    """Collective. Allocates a CuPy array, which lives until `free_array` unless `release`."""
    return _as_cupy(allocate("array", shape, dtype, release, morder), morder == "F")


def bytearray(
    shape: Shape,
    dtype: Any = None,
    release: bool = False,
    device_id: int | None = None,
    morder: str = "C",
    except_on_del: bool = True,
) -> Any:
    """Allocates an `array` of `int8`."""
    return array(shape, "int8", release, morder)


def get_peer_array(array: Any, peer_pe: int) -> Any:
    """A CuPy view of a symmetric array on `peer_pe`."""
    return _as_cupy(peer(array, peer_pe), is_column_major(array))


def register_external_array(array: Any) -> Any:
    """Like `register_external_buffer`, for CuPy."""
    return _as_cupy(register("register_external_array", array))


free_array, array_get_buffer, unregister_external_array = free, get_buffer, unregister
