"""Buffers of cuda.core, arrays of CuPy and tensors of PyTorch, all in the device space."""

from typing import Any

from .. import _memory, _native
from .._errors import InvalidError
from .._foreign import describe
from .._memory import Shape
from .._native import Array

#: By their address: the arrays that stay until they are freed.
KEPT: dict[int, Array] = {}


def allocate(shape: Shape, dtype: Any, release: bool, morder: str = "C") -> Array:
    """For the order "F" its axes are reversed."""
    if morder not in ("C", "F"):
        raise InvalidError(f'`morder` is {morder!r}, and not "C" or "F"')
    sides = [shape] if isinstance(shape, int) else [*shape]
    made = _memory.empty(sides[:: 1 if morder == "C" else -1], dtype, space="device")
    if not release:
        KEPT[made.address] = made
    return made


def _transposed(array: Any) -> Any:
    return array.permute(*reversed(range(array.ndim))) if hasattr(array, "permute") else array.T


def _is_column_major(array: Any) -> bool:
    found = describe(array) if getattr(array, "ndim", 0) > 1 else None
    return found is not None and not found[5]


def in_memory_order(array: Any) -> Any:
    """An array of either order, as one in row-major order."""
    return _transposed(array) if _is_column_major(array) else array


def _as_buffer(array: Array) -> Any:
    from cuda.core import Buffer

    return Buffer.from_handle(array.address, array.nbytes, owner=array)


def _as_cupy(array: Array, is_column_major: bool = False) -> Any:
    import cupy

    return cupy.from_dlpack(array).T if is_column_major else cupy.from_dlpack(array)


def _as_torch(array: Array, is_column_major: bool = False) -> Any:
    import torch

    return _transposed(torch.from_dlpack(array)) if is_column_major else torch.from_dlpack(array)


def _peer(array: Any, pe: int) -> Array:
    return _memory.get_peer_array(in_memory_order(array), pe)


def buffer(size: int, release: bool = False, except_on_del: bool = True) -> Any:
    """Collective. A `cuda.core.Buffer`, which stays until `free` unless `release`."""
    return _as_buffer(allocate(size, "uint8", release))


def array(
    shape: Shape,
    dtype: Any = "float32",
    release: bool = False,
    morder: str = "C",
    except_on_del: bool = True,
) -> Any:
    """Collective. A CuPy array, which stays until `free_array` unless `release`."""
    return _as_cupy(allocate(shape, dtype, release, morder), morder == "F")


def bytearray(
    shape: Shape,
    dtype: Any = None,
    release: bool = False,
    device_id: int | None = None,
    morder: str = "C",
    except_on_del: bool = True,
) -> Any:
    """An `array` of `int8`."""
    return array(shape, "int8", release, morder)


def tensor(
    shape: Shape,
    dtype: Any = "float32",
    release: bool = False,
    morder: str = "C",
    except_on_del: bool = True,
) -> Any:
    """Collective. A PyTorch tensor, which stays until `free_tensor` unless `release`."""
    import torch

    made = allocate(shape, dtype or torch.get_default_dtype(), release, morder)
    return _as_torch(made, morder == "F")


def bytetensor(
    shape: Shape,
    dtype: Any = None,
    release: bool = False,
    morder: str = "C",
    except_on_del: bool = True,
) -> Any:
    """A `tensor` of `uint8`."""
    return tensor(shape, "uint8", release, morder)


def free(buffer: Any) -> None:
    """Lets the memory go once all PEs have dropped their views of it. It waits for nobody."""
    if _native.is_initialized():
        KEPT.pop(_memory.asarray(in_memory_order(buffer)).address, None)


def get_buffer(array: Any) -> tuple[Any, int, str]:
    """A buffer of the same memory, its size in bytes, and the array's type."""
    own = _memory.asarray(in_memory_order(array))
    return _as_buffer(own), own.nbytes, str(getattr(array, "dtype", own.dtype))


def get_peer_buffer(buffer: Any, pe: int) -> Any:
    """A view of a symmetric buffer on PE `pe`."""
    return _as_buffer(_peer(buffer, pe))


def get_peer_array(array: Any, peer_pe: int) -> Any:
    """A CuPy view of a symmetric array on `peer_pe`."""
    return _as_cupy(_peer(array, peer_pe), _is_column_major(array))


def get_peer_tensor(tensor: Any, peer_pe: int) -> Any:
    """A PyTorch view of a symmetric tensor on `peer_pe`."""
    return _as_torch(_peer(tensor, peer_pe), _is_column_major(tensor))


def _register(array: Any, wanted: int = 0) -> Array:
    found = describe(array)
    if found is None or not found[5]:
        raise InvalidError("only a contiguous array can be registered")
    at, count, dtype, size, *_ = found
    row = _native.register_buffer(at, count * size, wanted).view(dtype)
    return row.reshape(getattr(array, "shape", -1))


def register_external_buffer(buffer: Any, preferred_address: Any = None) -> Any:
    """Collective. A symmetric alias of a whole `cuMemCreate` allocation."""
    wanted = getattr(preferred_address, "handle", preferred_address) or 0
    return _as_buffer(_register(buffer, int(wanted)))


def register_external_array(array: Any) -> Any:
    """Like `register_external_buffer`, for CuPy."""
    return _as_cupy(_register(array))


def register_external_tensor(tensor: Any) -> Any:
    """Like `register_external_buffer`, for PyTorch."""
    return _as_torch(_register(tensor))


def unregister(buffer: Any) -> None:
    """Collective. Unmaps such an alias, of which no view may be used again."""
    alias = _memory.asarray(buffer)
    _native.synchronize()
    _native.unregister_buffer(alias.address, alias.nbytes)
