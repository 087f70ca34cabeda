"""The calls from kernels, written once for Numba and CuTe DSL on the device library's leaves."""

from . import collectives, one_sided, waits
from .table import CALLS

__all__ = ["CALLS", "collectives", "one_sided", "waits"]
