"""Initialisation and finalisation, of the job and of kernel modules."""

from typing import Any

from symheap import _job, _native
from symheap._constants import NAMED_TEAMS
from symheap._errors import InvalidError
from symheap.core import _memory
from symheap.core.nvshmem_types import NvshmemKernelObject, Version

__all__ = [
    "UniqueID",
    "finalize",
    "get_unique_id",
    "get_version",
    "init",
    "library_finalize",
    "library_init",
    "module_finalize",
    "module_init",
]


class UniqueID:
    """A job's unique id. Programs send it pickled, or send the bytes of its `_data`."""

    def __init__(self) -> None:
        import numpy

        self._data = numpy.zeros(len(_native.unique_id()), numpy.uint8)


def get_unique_id(empty: bool = False) -> UniqueID:
    """Creates the unique id of a new job, or an empty one to receive an id into."""
    made = UniqueID()
    if not empty:
        made._data[:] = [*_native.unique_id()]
    return made


def init(
    device: Any = None,
    uid: UniqueID | None = None,
    rank: int | None = None,
    nranks: int | None = None,
    mpi_comm: Any = None,
    initializer_method: str = "",
) -> None:
    """Joins a job by "mpi", "emulated_mpi" or "uid", or with no method as `symheap.init` does."""
    gpu = getattr(device, "device_id", device)
    if initializer_method in ("mpi", "emulated_mpi"):
        from mpi4py import MPI

        _job.init(comm=MPI.COMM_WORLD if mpi_comm is None else mpi_comm, device=gpu)
    elif initializer_method == "uid" and uid is not None:
        _job.init(unique_id=uid._data.tobytes(), pe=rank, n_pes=nranks, device=gpu)
    elif not initializer_method:
        _job.init(device=gpu)
    else:
        raise InvalidError(
            'init: `initializer_method` is "mpi", "emulated_mpi", or "uid" with a `uid`'
        )


def finalize() -> None:
    """Leaves the job, and frees the buffers that the program has not freed."""
    _native.finalize()
    if not _native.is_initialized():
        _memory.KEPT.clear()
        _memory.PEER_VIEWS.clear()
        NAMED_TEAMS.clear()


def get_version() -> Version:
    """The versions of the standard and of the library."""
    return Version()


def module_init(mod: NvshmemKernelObject) -> None:
    """Does nothing: kernels find their job by themselves."""


module_finalize = library_init = library_finalize = module_init
