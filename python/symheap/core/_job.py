"""Starting and ending, modules, and teams."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

from .. import _job, _native
from .._constants import NAMED_TEAMS, Teams
from .._errors import InvalidError
from . import _memory


class InitStatus(IntEnum):
    """How far `init` has come. The last two are for PEs that share a GPU."""

    STATUS_NOT_INITIALIZED = 0
    STATUS_IS_BOOTSTRAPPED = 1
    STATUS_IS_INITIALIZED = 2
    STATUS_LIMITED_MPG = 3
    STATUS_FULL_MPG = 4


class ThreadSupport(IntEnum):
    """OpenSHMEM's thread levels."""

    THREAD_SINGLE = 0
    THREAD_FUNNELED = 1
    THREAD_SERIALIZED = 2
    THREAD_MULTIPLE = 3


class UniqueID:
    """It can be pickled, and programs also send the bytes of its `_data`."""

    def __init__(self) -> None:
        import numpy

        self._data = numpy.zeros(len(_native.unique_id()), numpy.uint8)


@dataclass
class Version:
    """The standard's version, and symheap's under both of NVSHMEM's names."""

    openshmem_spec_version: str = "1.6"
    nvshmem4py_version: str = _native.__version__
    libnvshmem_version: str = _native.__version__


@dataclass
class TeamConfig:
    """What a team is made with. It is no limit."""

    version: int = 0
    num_contexts: int = 0


@dataclass
class NvshmemKernelObject:
    """A module of kernels, which needs no initialisation here."""

    handle: Any = None

    @classmethod
    def from_handle(cls, handle: Any = None) -> Self:
        """Wraps a module of any kind."""
        return cls(handle)

    from_obj = from_obj_bytes = from_cuda_bindings = from_handle


def get_unique_id(empty: bool = False) -> UniqueID:
    """A name for a new job, or room for one."""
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
    """Leaves the job, and frees what the program has not."""
    _native.finalize()
    if not _native.is_initialized():
        _memory.KEPT.clear()
        NAMED_TEAMS.clear()


def get_name() -> str:
    """The library's name."""
    return "symheap"


def get_version() -> Version:
    """The versions of the standard and of the library."""
    return Version()


def init_status() -> int:
    """An `InitStatus`."""
    return InitStatus(_native.init_status())


def query_thread() -> int:
    """Any thread may make any call."""
    return ThreadSupport.THREAD_MULTIPLE


def module_init(mod: NvshmemKernelObject) -> None:
    """Does nothing: kernels find their job by themselves."""


module_finalize = library_init = library_finalize = module_init


def _named(team: int | None, name: str) -> int | None:
    if team is not None:
        NAMED_TEAMS[name] = team
    return team


def _num_contexts(config: TeamConfig | None, mask: int) -> int:
    return config.num_contexts if config and mask & 1 else 0


def team_split_strided(
    parent_team: int,
    start: int,
    stride: int,
    size: int,
    config: TeamConfig | None = None,
    config_mask: int = 0,
    new_team_name: str | None = None,
) -> int | None:
    """Collective. The new team, which `Teams` then has by name, or None on the other PEs."""
    contexts = _num_contexts(config, config_mask)
    team = _native.team_split_strided(parent_team, start, stride, size, num_contexts=contexts)
    return _named(team, new_team_name or f"TEAM_{team}")


def team_split_2d(
    parent_team: int,
    xrange: int,
    xaxis_config: TeamConfig | None = None,
    xaxis_mask: int = 0,
    yaxis_config: TeamConfig | None = None,
    yaxis_mask: int = 0,
    new_team_name: str | None = None,
) -> tuple[int, int]:
    """Collective. This PE's row and column, which `Teams` then has by name."""
    contexts = _num_contexts(xaxis_config, xaxis_mask), _num_contexts(yaxis_config, yaxis_mask)
    x, y = _native.team_split_2d(parent_team, xrange, num_contexts=contexts)
    for axis, team in ("X", x), ("Y", y):
        _named(team, f"{new_team_name}_{axis}" if new_team_name else f"TEAM_{axis}_{team}")
    return x, y


def team_destroy(team: int | str) -> None:
    """Collective over the team, which may be given by its name."""
    handle = Teams[team] if isinstance(team, str) else team
    _native.team_destroy(handle)
    for name in [name for name, known in NAMED_TEAMS.items() if known == handle]:
        del NAMED_TEAMS[name]


def team_translate_pe(src_team: int, src_pe: int, dest_team: int) -> int:
    """The number in `dest_team` of member `src_pe` of `src_team`, or -1."""
    return _native.team_translate_pe(src_team, src_pe, dest_team)


def team_get_config(team: int) -> TeamConfig:
    """What the team was made with."""
    return TeamConfig(num_contexts=_native.team_num_contexts(team))
