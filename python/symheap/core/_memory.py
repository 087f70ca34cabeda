"""What buffers of cuda.core, arrays of CuPy and tensors of PyTorch have in common."""

from typing import Any

from .. import _memory, _native
from .._errors import InvalidError
from .._foreign import describe
from .._memory import Shape
from .._native import Array
from .._refusal import DEVICE, collective

#: The arrays that live until they are freed explicitly, by address.
KEPT: dict[int, Array] = {}
#: The addresses of the views of peers' memory that the program has asked for.
PEER_VIEWS: set[int] = set()
#: NVSHMEM's names, where they are not NumPy's.
_TYPES = {"half": "float16", "float": "float32", "double": "float64", "int": "int32"}


def allocate(name: str, shape: Shape, dtype: Any, release: bool, morder: str = "C") -> Array:
    """Allocates a device array. For the order "F", its axes are reversed."""
    with _memory.allocation(name, "device", None):
        if morder not in ("C", "F"):
            raise InvalidError(f'`morder` is {morder!r}, and not "C" or "F"')
        sides = [shape] if isinstance(shape, int) else [*shape]
        made = _memory.empty(sides[:: 1 if morder == "C" else -1], dtype, space="device")
    if not release:
        KEPT[made.address] = made
    return made


def transposed(array: Any) -> Any:
    return array.permute(*reversed(range(array.ndim))) if hasattr(array, "permute") else array.T


def is_column_major(array: Any) -> bool:
    found = describe(array) if getattr(array, "ndim", 0) > 1 else None
    return found is not None and not found[5]


def in_memory_order(array: Any) -> Any:
    """Views a row-major or column-major array as a row-major one."""
    return transposed(array) if is_column_major(array) else array


def row(array: Any, dtype: Any = None) -> Array:
    """A symmetric array's elements in the order of memory, as `dtype` if that is given."""
    flat = _memory.asarray(in_memory_order(array)).reshape(-1)
    if dtype is None:
        return flat.view("uint8") if flat.dtype == "bool" else flat
    return flat.view(_TYPES.get(dtype, dtype))


def as_buffer(array: Array) -> Any:
    from cuda.core import Buffer

    return Buffer.from_handle(array.address, array.nbytes, owner=array)


def peer(array: Any, pe: int) -> Array:
    """PE `pe`'s part of a symmetric array."""
    view = _memory.get_peer_array(in_memory_order(array), pe)
    if pe != _native.my_pe():
        PEER_VIEWS.add(view.address)
    return view


def get_buffer(array: Any) -> tuple[Any, int, str]:
    """Registers an array's memory. Returns the buffer, its size in bytes, and the array's type."""
    own = _memory.asarray(in_memory_order(array))
    return as_buffer(own), own.nbytes, str(getattr(array, "dtype", own.dtype))


def register(name: str, array: Any, preferred_address: Any = None) -> Array:
    with collective(name, "borrow", space=DEVICE):
        found = describe(array)
        if found is None or not found[5]:
            raise InvalidError("only a contiguous array can be registered")
        at, count, dtype, size, *_ = found
        wanted = getattr(preferred_address, "handle", preferred_address) or 0
        alias = _native.register_buffer(at, count * size, int(wanted))
    return alias.view(dtype).reshape(getattr(array, "shape", -1))


def unregister(buffer: Any) -> None:
    """Collective. Unmaps a registered buffer. No view of it may be used afterwards."""
    with collective("unregister_external_buffer", "return", space=DEVICE):
        alias = _memory.asarray(buffer)
        _native.synchronize()
        _native.unregister_buffer(alias.address, alias.nbytes)
