"""`symheap.numba`, under nvshmem4py's path."""

from symheap.core.device import _stand_for
from symheap.numba import *  # noqa: F403

_stand_for(__name__)
