"""The host names of nvshmem4py's `nvshmem.core`, in the same submodules, on symheap."""

# ruff: noqa: F403

from . import amo, collective, direct, init_fini, interop, memory, nvshmem_types, rma, teams
from .amo import *
from .collective import *
from .direct import *
from .init_fini import *
from .interop.cupy import *
from .interop.torch import *
from .memory import *
from .nvshmem_types import *
from .rma import *
from .teams import *

__all__: list[str] = []
__all__ += amo.__all__
__all__ += collective.__all__
__all__ += direct.__all__
__all__ += init_fini.__all__
__all__ += interop.cupy.__all__
__all__ += interop.torch.__all__
__all__ += memory.__all__
__all__ += nvshmem_types.__all__
__all__ += rma.__all__
__all__ += teams.__all__
