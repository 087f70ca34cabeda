"""Tensors of PyTorch in the device space."""

from typing import Any

from symheap._memory import Shape
from symheap._native import Array
from symheap.core._memory import (
    allocate,
    get_buffer,
    is_column_major,
    peer,
    register,
    transposed,
    unregister,
)
from symheap.core.memory import free

__all__ = [
    "bytetensor",
    "free_tensor",
    "get_peer_tensor",
    "register_external_tensor",
    "tensor",
    "tensor_get_buffer",
    "unregister_external_tensor",
]


def _as_torch(array: Array, by_columns: bool = False) -> Any:
    import torch

    return transposed(torch.from_dlpack(array)) if by_columns else torch.from_dlpack(array)


def tensor(
    shape: Shape,
    dtype: Any = "float32",
    release: bool = False,
    morder: str = "C",
    except_on_del: bool = True,
) -> Any:
    """Collective. Allocates a tensor, which lives until `free_tensor` unless `release`."""
    import torch

    made = allocate("tensor", shape, dtype or torch.get_default_dtype(), release, morder)
    return _as_torch(made, morder == "F")


def bytetensor(
    shape: Shape,
    dtype: Any = None,
    release: bool = False,
    morder: str = "C",
    except_on_del: bool = True,
) -> Any:
    """Allocates a `tensor` of `uint8`."""
    return tensor(shape, "uint8", release, morder)


def get_peer_tensor(tensor: Any, peer_pe: int) -> Any:
    """A PyTorch view of a symmetric tensor on `peer_pe`."""
    return _as_torch(peer(tensor, peer_pe), is_column_major(tensor))


def register_external_tensor(tensor: Any) -> Any:
    """Like `register_external_buffer`, for PyTorch."""
    return _as_torch(register("register_external_tensor", tensor))


free_tensor, tensor_get_buffer, unregister_external_tensor = free, get_buffer, unregister
