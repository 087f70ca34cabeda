"""symheap for PyTorch.

Importing this registers the `torch.distributed` backend "symheap", and the operators in
`torch.ops.symheap`.
"""

import torch

from .. import _sites
from . import _operators, _start  # noqa: F401
from ._group import ProcessGroupSymheap, team_of
from ._host import HostWork
from ._memory import check_symmetric, empty, mem_pool, peer, zeros
from ._streams import StreamWork

__all__ = [
    "ProcessGroupSymheap",
    "check_symmetric",
    "empty",
    "mem_pool",
    "peer",
    "team_of",
    "zeros",
]


def _hide_from_dynamo(*classes: type) -> None:
    """A compiled DDP calls the backend, whose own code `torch.compile` would otherwise trace."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in (each for kind in classes for each in vars(kind).values()):
        if hasattr(method, "__code__"):
            frames.set_code_exec_strategy(method.__code__, skip)


_hide_from_dynamo(ProcessGroupSymheap, HostWork, StreamWork)
_start.load_kernels_eagerly()
_sites.skip_library(torch.__file__)
torch.distributed.Backend.register_backend(
    "symheap", ProcessGroupSymheap, extended_api=True, devices=["cpu", "cuda"]
)
