"""Queries and constants."""

from enum import IntEnum

from symheap import _native
from symheap._constants import ComparisonType, SignalOp
from symheap._native import my_pe, n_pes, team_my_pe, team_n_pes

__all__ = [
    "ComparisonType",
    "InitStatus",
    "SignalOp",
    "ThreadSupport",
    "get_name",
    "init_status",
    "my_pe",
    "n_pes",
    "query_thread",
    "team_my_pe",
    "team_n_pes",
]


class InitStatus(IntEnum):
    """The progress of initialisation. The last two values are for PEs that share a GPU."""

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


def init_status() -> int:
    """Returns the progress of initialisation."""
    return InitStatus(_native.init_status())


def query_thread() -> int:
    """Returns the thread level, at which any thread may make any call."""
    return ThreadSupport.THREAD_MULTIPLE


def get_name() -> str:
    """The library's name."""
    return "symheap"
