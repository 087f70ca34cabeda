"""Describes other libraries' arrays and types to the extension module, without importing them."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from . import _native
from ._errors import InvalidError

_device_count = functools.cache(_native.device_count)

#: Address, elements, type, element size, and whether it is on a GPU, contiguous and read-only.
Description = tuple[int, int, str, int, bool, bool, bool]


@functools.cache
def dtype_name(dtype: Any) -> str:
    """NumPy's name for a type of any library."""
    library = getattr(dtype, "__module__", type(dtype).__module__).partition(".")[0]
    if library == "torch":
        return str(dtype).removeprefix("torch.")
    if library == "cutlass":
        name: str = dtype.__name__.lower().replace("float8e", "float8_e")
        return "bool" if name == "boolean" else name
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8_")):
        return dtype
    import numpy

    found = numpy.dtype(dtype)
    return str(found.name if found.isnative else found.str)


def _is_row_major(shape: Sequence[int], strides: Sequence[int] | None, step: int) -> bool:
    if strides is None or 0 in shape:
        return True
    for side, stride in zip(reversed(shape), reversed(strides), strict=True):
        if side > 1 and stride != step:
            return False
        step *= side
    return True


def _of_torch(tensor: Any) -> Description | None:
    dtype, on_gpu = tensor.dtype, tensor.is_cuda
    if not (on_gpu or tensor.is_cpu) or (dtype.is_complex and tensor.is_conj()):
        return None
    at, count, is_whole = tensor.data_ptr(), tensor.numel(), tensor.is_contiguous()
    return at, count, dtype_name(dtype), dtype.itemsize, on_gpu, is_whole, False


def _of_cupy(array: Any) -> Description:
    dtype, is_whole = array.dtype, array.flags.c_contiguous
    return array.data.ptr, array.size, dtype_name(dtype), dtype.itemsize, True, is_whole, False


def _of_cute(tensor: Any) -> Description:
    dtype, is_whole = tensor.element_type, _is_row_major(tensor.shape, tensor.stride, 1)
    count, on_gpu = math.prod(tensor.shape), tensor.memspace.name == "gmem"
    return tensor.data_ptr, count, dtype_name(dtype), -(-dtype.width // 8), on_gpu, is_whole, False


def _of_cuda_core(buffer: Any) -> Description:
    on_gpu = _device_count() > 0 and buffer.is_device_accessible
    return int(buffer.handle), buffer.size, "uint8", 1, on_gpu, True, False


def _of_interface(array: Any) -> Description | None:
    import numpy

    on_gpu = getattr(array, "__cuda_array_interface__", None)
    interface = on_gpu or getattr(array, "__array_interface__", None)
    if not interface or not isinstance(interface["data"], tuple):
        return None
    # The interface has no name for ml_dtypes' types.
    own = getattr(array, "dtype", None)
    dtype = own if isinstance(own, numpy.dtype) else numpy.dtype(interface["typestr"])
    if dtype.hasobject:
        return None
    (at, is_read_only), shape, size = interface["data"], interface["shape"], dtype.itemsize
    is_whole = _is_row_major(shape, interface.get("strides"), size)
    return at, math.prod(shape), dtype_name(dtype), size, bool(on_gpu), is_whole, is_read_only


@functools.cache
def _reader(kind: type) -> Callable[[Any], Description | None]:
    readers = {
        ("torch", "Tensor"): _of_torch,
        ("cupy", "ndarray"): _of_cupy,
        ("cutlass", "_Tensor"): _of_cute,
        ("cuda", "Buffer"): _of_cuda_core,
    }
    names = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((readers[name] for name in names if name in readers), _of_interface)


def describe(array: Any) -> Description | None:
    """Describes an array of any library, or returns None if it is not one of plain data."""
    return _reader(type(array))(array)  # type: ignore[arg-type]


def stream_of(array: Any) -> Any:
    """The stream on which the library of a GPU array is working."""
    reader = _reader(type(array))  # type: ignore[arg-type]
    if reader is _of_torch:
        return sys.modules["torch"].cuda.current_stream(array.device)
    return getattr(array, "__cuda_array_interface__", {}).get("stream") or 0


def _numpy_type(name: str) -> Any:
    if not name.startswith(("bfloat", "float8_")):
        return name
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError(f"NumPy needs the package ml_dtypes for {name}") from None
    return getattr(ml_dtypes, name)


def new_numpy(shape: Sequence[int], name: str) -> Any:
    import numpy

    return numpy.empty(shape, _numpy_type(name))


def _changed(given: Any, cast: Any) -> Any:
    """Marks the elements that a cast has changed by more than rounding a float."""
    import numpy

    if cast.dtype.kind in "biu":
        return cast != given
    wide = given.astype("complex128")
    overflows = numpy.isfinite(wide) & ~numpy.isfinite(cast)
    return overflows if cast.dtype.kind == "c" else overflows | (wide.imag != 0)


def as_numpy(call: str, values: Any, shape: Sequence[int], name: str) -> Any:
    """Converts `values` to a contiguous array of the type `name`, which must hold them all."""
    import numpy

    cast = given = numpy.asarray(values)
    if given.dtype != (wanted := numpy.dtype(_numpy_type(name))):
        drops_imaginary = given.dtype.kind == "c" != wanted.kind
        try:
            with numpy.errstate(all="ignore"):
                # Python's integers stay exact only if they are converted straight to the type.
                cast = numpy.asarray(given.real if drops_imaginary else values, wanted)
            if not numpy.can_cast(given.dtype, wanted) and (lost := _changed(given, cast)).any():
                raise ValueError(f"one is {given[lost][0]}")
        except (OverflowError, ValueError) as error:
            why = f"{name} cannot hold all `values`: {error}"
            raise InvalidError(f"PE {_native.my_pe()}: {call}: {why}") from None
    return numpy.ascontiguousarray(numpy.broadcast_to(cast, shape))


def differing_types(*arrays: Any) -> tuple[str, str] | None:
    """Names the types of two arrays of opaque elements, or returns None if they are equal."""
    import numpy

    a, b = ((array if hasattr(array, "dtype") else numpy.asarray(array)).dtype for array in arrays)
    are_comparable = isinstance(a, numpy.dtype) == isinstance(b, numpy.dtype)
    return None if are_comparable and a == b else (str(a), str(b))


def numpy_view(data: Any, shape: Sequence[int], name: str, dtype: Any, copy: bool | None) -> Any:
    import numpy

    view = numpy.asarray(data).view(_numpy_type(name)).reshape(shape)
    return numpy.array(view, dtype) if copy else numpy.asarray(view, dtype)
