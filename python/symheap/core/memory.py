"""Buffers of cuda.core in the device space."""

from typing import Any

from symheap import _memory, _native
from symheap._foreign import describe
from symheap.core._memory import (
    KEPT,
    PEER_VIEWS,
    allocate,
    as_buffer,
    in_memory_order,
    peer,
    register,
    unregister,
)

__all__ = [
    "buffer",
    "free",
    "get_peer_buffer",
    "register_external_buffer",
    "unregister_external_buffer",
]


def buffer(size: int, release: bool = False, except_on_del: bool = True) -> Any:
    """Collective. Allocates a `cuda.core.Buffer`, which lives until `free` unless `release`."""
    return as_buffer(allocate("buffer", size, "uint8", release))


def free(buffer: Any) -> None:
    """Frees the buffer once all PEs have dropped their views of it. It does not block.

    For a view of a peer's memory it does nothing.
    """
    if _native.is_initialized():
        found = describe(buffer)
        if not (found and found[0] in PEER_VIEWS):
            KEPT.pop(_memory.asarray(in_memory_order(buffer)).address, None)


def get_peer_buffer(buffer: Any, pe: int) -> Any:
    """A view of a symmetric buffer on PE `pe`."""
    return as_buffer(peer(buffer, pe))


def register_external_buffer(buffer: Any, preferred_address: Any = None) -> Any:
    """Collective. Maps a whole `cuMemCreate` allocation into the symmetric heap."""
    return as_buffer(register("register_external_buffer", buffer, preferred_address))


unregister_external_buffer = unregister
