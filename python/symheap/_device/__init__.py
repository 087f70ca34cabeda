"""The device calls, written once for Triton, Numba and CuTe DSL on top of the device intrinsics."""

from . import collectives, one_sided, waits
from .table import CALLS

__all__ = ["CALLS", "collectives", "one_sided", "waits"]
