"""The NVSHMEM C interface on the host, as in nvshmem4py's `nvshmem.bindings`.

A function has its C name without `nvshmem_` or `nvshmemx_`, and takes addresses and streams as
integers. As in C, a wrong argument ends the job.
"""

import ctypes
import functools
import re
from typing import Any

from ._constants import ComparisonType, SignalOp, Teams
from ._prefix import PREFIX
from .core.direct import InitStatus, ThreadSupport
from .core.teams import TeamConfig, TeamUniqueId

# nvshmem4py's names for the constants.
Cmp_type, Signal_op, Team_id, Init_status = ComparisonType, SignalOp, Teams, InitStatus
Thread_support, team_uniqueid = ThreadSupport, TeamUniqueId

__all__ = [
    "Cmp_type",
    "Init_status",
    "Signal_op",
    "TeamConfig",
    "Team_id",
    "Thread_support",
    "team_uniqueid",
]

_PROTOTYPE = re.compile(r"^SYMHEAP_(?:HOST|BOTH)\((.*?)\b(nvshmemx?_(\w+))\((.*?)\),", re.MULTILINE)
#: The C types whose names differ in `ctypes`.
_ALIASES = {
    "nvshmem_team_t": "int",
    "cudaStream_t": "void_p",
    "ptrdiff_t": "ssize_t",
    "char": "byte",
    "signedchar": "byte",
    "unsignedchar": "ubyte",
}


@functools.cache
def _prototypes() -> dict[str, tuple[str, str, str]]:
    """Each function's result, C name and parameters, from the header."""
    found = _PROTOTYPE.findall((PREFIX / "include" / "nvshmem.h").read_text())
    return {name: (result, whole, parameters) for result, whole, name, parameters in found}


def _type(words: str) -> Any:
    name = "void_p" if "*" in words else re.sub(r"\b(const|SYMHEAP_\w+)\b|\s", "", words)
    name = _ALIASES.get(name, re.sub(r"(?<=\d)_t$", "", name.replace("unsigned", "u")))
    return None if name == "void" else getattr(ctypes, f"c_{name}")


def __getattr__(name: str) -> Any:
    if name not in _prototypes():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    result, whole, parameters = _prototypes()[name]
    function = ctypes.CDLL("libsymheap.so.0")[f"symheap_{whole}"]
    declared = [] if parameters == "void" else parameters.split(",")
    function.argtypes = [_type(re.sub(r"\w+$", "", each)) for each in declared]
    # A null pointer is 0, and not None.
    function.restype = ctypes.c_size_t if "*" in result else _type(result)
    globals()[name] = function
    return function
