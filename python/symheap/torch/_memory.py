"""Symmetric tensors, and a pool from which PyTorch's own allocations are symmetric."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _memory, _native
from .._constants import Teams
from .._errors import InvalidError


def _allocate(allocate: Any, size: Any, dtype: Any, device: Any, team: int | None) -> Tensor:
    where = torch.device(device)
    if where.type == "cuda":
        _native.open_gpu(torch.cuda.current_device() if where.index is None else where.index)
    shape = size[0] if len(size) == 1 else size
    space = {"cuda": "device", "cpu": "host"}.get(where.type, where.type)
    array = allocate(shape, dtype or torch.get_default_dtype(), space=space, team=team)
    return torch.from_dlpack(array)


def empty(*size: Any, dtype: Any = None, device: Any = "cuda", team: int | None = None) -> Tensor:
    """Collective over `team`, or all PEs. Like `torch.empty`, but the tensor is symmetric."""
    return _allocate(_memory.empty, size, dtype, device, team)


def zeros(*size: Any, dtype: Any = None, device: Any = "cuda", team: int | None = None) -> Tensor:
    """Like `empty`, but the tensor is filled with zeros."""
    return _allocate(_memory.zeros, size, dtype, device, team)


def peer(tensor: Tensor, pe: int) -> Tensor:
    """A view of a contiguous symmetric tensor on PE `pe`, which loads and stores must reach."""
    return torch.from_dlpack(_memory.get_peer_array(tensor, pe))


@functools.cache
def _allocator() -> Any:
    return torch._C._cuda_customAllocator(*_native.pool_functions())


def mem_pool() -> Any:
    """Collective. Returns a pool for `torch.cuda.use_mem_pool`, whose tensors are symmetric.

    All PEs must allocate and free the pool's tensors in the same order, with the same sizes.
    """
    _native.open_gpu(torch.cuda.current_device())
    _native.ready()
    return torch.cuda.MemPool(_allocator())


def check_symmetric(tensor: Tensor, team: int = Teams.TEAM_WORLD) -> None:
    """Collective. Raises on all members unless they pass the same part of a symmetric heap."""
    is_own = tensor.is_contiguous() and _is_in_heap(tensor)
    # The segments of all PEs begin at multiples of 64 MiB, even where they are smallest.
    own = [tensor.data_ptr() % 2**26 if is_own else -1, tensor.nbytes, tensor.is_cuda]
    places = _memory.zeros((_native.team_n_pes(team), 3), "int64", space="host", team=team)
    _native.fcollect(team, places, _memory.array(own, "int64", space="host", team=team))
    for rank, place in enumerate(rows := places.to_numpy().tolist()):
        if place[0] < 0 or place != rows[0]:
            pe = _native.team_translate_pe(team, rank, Teams.TEAM_WORLD)
            why = "is not symmetric" if place[0] < 0 else "is not where the first member's is"
            raise InvalidError(f"check_symmetric: the tensor of PE {pe} {why}")


def _is_in_heap(tensor: Tensor) -> bool:
    try:
        return _native.addr_accessible(tensor, _native.my_pe())
    except InvalidError:
        return False
