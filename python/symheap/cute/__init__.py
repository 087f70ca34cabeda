"""Device calls for CuTe DSL kernels, and symmetric tensors and launches for their host code."""

from typing import Any

from cutlass import cute
from cutlass.cute.runtime import from_dlpack

from .. import _memory, _native
from .._constants import ComparisonType, SignalOp, Teams
from .._device import CALLS
from .._errors import InvalidError
from ..core import NvshmemKernelObject, library_finalize
from ..core._memory import allocate, get_buffer, peer
from ..core.memory import free
from . import _calls
from ._launch import CollectiveKernel

__all__ = [
    "CollectiveKernel",
    "ComparisonType",
    "SignalOp",
    "Teams",
    "bytetensor",
    "cleanup_cute",
    "cute_compile_helper",
    "free_tensor",
    "library_finalize",
    "tensor",
    "tensor_get_buffer",
]

globals().update({name: _calls.function(call) for name, call in CALLS.items()})
__all__ += CALLS

free_tensor, tensor_get_buffer = free, get_buffer
_peer_in_kernel = globals()["get_peer_tensor"]


def __getattr__(name: str) -> Any:
    """Declares the generated device calls to type checkers."""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def tensor(
    shape: _memory.Shape,
    dtype: Any = "float32",
    release: bool = False,
    morder: str = "C",
    except_on_del: bool = True,
) -> Any:
    """Collective. Allocates a device tensor, which lives until `free_tensor` unless `release`."""
    if morder != "C":
        with _memory.allocation("tensor", "device", None):
            raise InvalidError(
                "a CuTe tensor is made in row-major order; give it another layout in `jit` code"
            )
    return from_dlpack(allocate("tensor", shape, dtype or "float32", release), assumed_align=16)


def bytetensor(
    shape: _memory.Shape,
    dtype: Any = None,
    release: bool = False,
    morder: str = "C",
    except_on_del: bool = True,
) -> Any:
    """Allocates a `tensor` of `Int8`."""
    return tensor(shape, "int8", release, morder)


def get_peer_tensor(tensor: Any, pe: Any) -> Any:
    """A view of a symmetric tensor on PE `pe`, in a kernel or on the host."""
    if _calls.is_in_kernel():
        return _peer_in_kernel(tensor, pe)
    view = peer(tensor, pe)
    return from_dlpack(view, assumed_align=None if view.address % 16 else 16)


def cute_compile_helper(function: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Runs `cute.compile` for this PE's GPU. Also returns an object for `library_finalize`."""
    compiled = cute.compile(function, *args, **kwargs).to(_native.open_gpu(None))
    return compiled, NvshmemKernelObject(compiled)


def cleanup_cute() -> None:
    """Does nothing, and need not be called: symheap keeps no state for a CuTe library."""
