"""A team's collectives on contiguous tensors, in GPU memory or in any host memory."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from .. import _memory, _native
from .._foreign import dtype_name
from .._native import Array

#: The collectives whose destination, and those whose source, has a part for each member.
_WIDE_DESTINATION = "fcollect", "gather", "alltoall"
_WIDE_SOURCE = "reducescatter", "scatter", "alltoall"


class Engine(Protocol):
    team: int
    size: int
    rank: int
    #: The handle of the stream that the calls are queued on, or None if they run at once.
    stream: int | None

    def run(self, name: str, dst: Tensor | None, src: Tensor | None, *more: Any) -> None:
        """Makes symheap's collective `name`. A member passes None for a side that it lacks."""

    def alltoallv(self, dst: Tensor, src: Tensor, recv: list[int], send: list[int]) -> None:
        """An all-to-all of parts with these numbers of elements."""


class OnStream:
    """The collectives of CUDA tensors, which a stream takes as they are."""

    def __init__(self, team: int, stream: int = 0) -> None:
        self.team, self.size, self.rank = team, _native.team_n_pes(team), _native.team_my_pe(team)
        self.stream: int | None = stream

    def run(self, name: str, dst: Tensor | None, src: Tensor | None, *more: Any) -> None:
        if name == "broadcast":
            dst, src = (src if dst is None else dst), (dst if src is None else src)
        getattr(_native, name)(self.team, dst, src, *more, stream=self.stream)

    def alltoallv(self, dst: Tensor, src: Tensor, recv: list[int], send: list[int]) -> None:
        _native.alltoallv(self.team, dst, src, recv, send, stream=self.stream)


class Staged:
    """The collectives of CPU tensors, which pass in pieces through a symmetric buffer."""

    stream: int | None = None

    def __init__(self, team: int) -> None:
        """Collective."""
        self.team, self.size, self.rank = team, _native.team_n_pes(team), _native.team_my_pe(team)
        # A piece stays in the CPU's cache from one copy to the next.
        self._room = max(1 << 20, self.size << 14)
        halves = _memory.empty((2, self._room), "uint8", space="host", team=team)
        self._views = {"uint8": (halves[0], halves[1])}
        self._addresses = halves[0].address, halves[1].address

    def _halves(self, dtype: str) -> tuple[Array, Array]:
        if dtype not in self._views:
            to, source = self._views["uint8"]
            self._views[dtype] = to.view(dtype), source.view(dtype)
        return self._views[dtype]

    def _extremes(self, number: int) -> tuple[int, int]:
        """Collective. The least and the greatest of the members' numbers."""
        words = (ctypes.c_int64 * 2).from_address(self._addresses[0])
        words[:] = [-number, number]
        both = self._halves("int64")[0][:2]
        _native.reduce(self.team, both, both, "max")
        return -words[0], words[1]

    def run(self, name: str, dst: Tensor | None, src: Tensor | None, *more: Any) -> None:
        to_parts = self.size if name in _WIDE_DESTINATION else 1
        from_parts = self.size if name in _WIDE_SOURCE else 1
        known, parts = (src, from_parts) if dst is None else (dst, to_parts)
        assert known is not None
        is_reduction, part = name.startswith("reduce"), known.nbytes // parts
        to, source = self._halves(dtype_name(known.dtype) if is_reduction else "uint8")
        (to_at, from_at), unit = self._addresses, known.itemsize if is_reduction else 1
        if name in ("reduce", "broadcast"):
            source, from_at = to, to_at
        step = self._room // max(to_parts, from_parts) // 64 * 64
        # The library compares the members' pieces, and not how many there are.
        if part >= step and (sizes := self._extremes(part))[0] != sizes[1]:
            raise ValueError(f"the ranks' tensors have from {sizes[0]} to {sizes[1]} bytes")
        collective = getattr(_native, name)
        for offset in range(0, max(part, 1), step):
            length = min(step, part - offset)
            for i in range(0 if src is None else from_parts):
                assert src is not None
                ctypes.memmove(from_at + i * length, src.data_ptr() + i * part + offset, length)
            count = length // unit
            collective(self.team, to[: to_parts * count], source[: from_parts * count], *more)
            for i in range(0 if dst is None else to_parts):
                assert dst is not None
                ctypes.memmove(dst.data_ptr() + i * part + offset, to_at + i * length, length)

    def alltoallv(self, dst: Tensor, src: Tensor, recv: list[int], send: list[int]) -> None:
        (to, source), step = self._halves("uint8"), self._room // self.size
        recv, send = ([count * src.itemsize for count in counts] for counts in (recv, send))
        _, longest = self._extremes(max(*recv, *send))
        for offset in range(0, max(longest, 1), step):
            taken, given = ([max(0, min(step, n - offset)) for n in each] for each in (recv, send))
            for at, staged, length in _pieces(src, send, given, source):
                ctypes.memmove(staged, at + offset, length)
            _native.alltoallv(self.team, to, source, taken, given)
            for at, staged, length in _pieces(dst, recv, taken, to):
                ctypes.memmove(at + offset, staged, length)


def _pieces(
    tensor: Tensor, parts: Sequence[int], pieces: Sequence[int], half: Array
) -> list[tuple[int, int, int]]:
    """For each piece that has data: the address of its part, its place in `half`, and its size."""
    starts = itertools.accumulate(parts, initial=tensor.data_ptr())
    places = itertools.accumulate(pieces, initial=half.address)
    return [each for each in zip(starts, places, pieces, strict=False) if each[2]]
