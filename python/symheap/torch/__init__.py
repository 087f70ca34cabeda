"""symheap for PyTorch.

Importing this registers the `torch.distributed` backend "symheap", and the operators in
`torch.ops.symheap`.
"""

import torch

from .. import _sites
from . import _operators, _start  # noqa: F401
from ._group import ProcessGroupSymheap, team_of
from ._memory import check_symmetric, empty, mem_pool, peer, zeros

__all__ = [
    "ProcessGroupSymheap",
    "check_symmetric",
    "empty",
    "mem_pool",
    "peer",
    "team_of",
    "zeros",
]

_start.load_kernels_eagerly()
_sites.skip_library(torch.__file__)
torch.distributed.Backend.register_backend(
    "symheap", ProcessGroupSymheap, extended_api=True, devices=["cpu", "cuda"]
)
