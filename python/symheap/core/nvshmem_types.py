"""Types and exceptions."""

from dataclasses import dataclass
from typing import Any, Self

from symheap import _native
from symheap._constants import Teams
from symheap._errors import Error, InvalidError

__all__ = [
    "NvshmemError",
    "NvshmemInvalid",
    "NvshmemKernelObject",
    "NvshmemStream",
    "Teams",
    "Version",
]

NvshmemError, NvshmemInvalid = Error, InvalidError


@dataclass
class Version:
    """The standard's version, and symheap's under both of NVSHMEM's names."""

    openshmem_spec_version: str = "1.6"
    nvshmem4py_version: str = _native.__version__
    libnvshmem_version: str = _native.__version__


@dataclass
class NvshmemKernelObject:
    """A module of kernels, which needs no initialisation here."""

    handle: Any = None

    @classmethod
    def from_handle(cls, handle: Any = None) -> Self:
        """Wraps a module of any kind."""
        return cls(handle)

    from_obj = from_obj_bytes = from_cuda_bindings = from_handle


def NvshmemStream(pt_stream: Any) -> Any:
    """Returns the stream unchanged, since symheap takes PyTorch's streams as they are."""
    return pt_stream
