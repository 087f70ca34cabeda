"""Collectives in kernels. Their element counts are derived from the arrays' lengths."""

import functools
from typing import Any

from . import intrinsics
from .kernel import FLOATS, NUMBERS, WORDS, Kernel, View, Word
from .table import call

OPERATORS = "sum", "prod", "min", "max"
BITWISE = "and", "or", "xor"

collective = functools.partial(call, scoped=True, is_collective=True)


@collective("sync", "barrier")
def meet(k: Kernel, team: Any) -> None:
    """Waits for the team's other members. A barrier completes this PE's transfers first."""
    k.intrinsic(k.name, k.scope, k.scalar("team", team))


@collective("sync_all", "barrier_all")
def meet_all(k: Kernel) -> None:
    """Waits for all other PEs. A barrier completes this PE's transfers first."""
    k.intrinsic(k.name.removesuffix("_all"), k.scope, 0)


def _expect_parts(k: Kernel, team: Word, name: str, view: View, count: Word) -> None:
    k.expect_size(name, view, k.compute("mul.lo", k.intrinsic("team_n_pes", team), count))


def _operator(k: Kernel, op: Any, dtype: str) -> int:
    name = k.compiler.text(op) or k.refuse("`op` is not a constant string")
    known = OPERATORS if dtype in FLOATS else OPERATORS + BITWISE
    if name not in known:
        k.refuse(f"`op` is {name!r}, and {dtype} has {', '.join(known)}")
    return intrinsics.code("reduce_ops", name)


def _fold(k: Kernel, team: Word, dst: View, src: View, count: Word, op: Any) -> None:
    operands = _operator(k, op, dst.dtype), team, dst.address, src.address, count
    k.intrinsic(f"{k.name}_{NUMBERS[dst.dtype]}", k.scope, *operands)


def _move(k: Kernel, team: Word, dst: View, src: View, count: Word, *more: Word) -> None:
    unit, units = k.units(dst, count)
    k.intrinsic(f"{k.name}_{unit}", k.scope, team, dst.address, src.address, units, *more)


@collective()
def reduce(k: Kernel, team: Any, dst: Any, src: Any, op: Any) -> None:
    """All-reduce of `src` into `dst`, over as many elements as the shorter array has."""
    to, source = k.pair(dst, src, NUMBERS)
    _fold(k, k.scalar("team", team), to, source, k.compute("min", to.size, source.size), op)


@collective()
def reducescatter(k: Kernel, team: Any, dst: Any, src: Any, op: Any) -> None:
    """Combines the members' `src`, and gives each member one part of the size of `dst`."""
    team, (to, source) = k.scalar("team", team), k.pair(dst, src, NUMBERS)
    k.expect_global("dst", to)
    _expect_parts(k, team, "src", source, to.size)
    _fold(k, team, to, source, to.size, op)


@collective()
def broadcast(k: Kernel, team: Any, dst: Any, src: Any, root: Any = 0) -> None:
    """Copies the `src` of member `root` to every member's `dst`, which may be the same array."""
    to, source = k.pair(dst, src)
    k.expect_global("dst", to)
    count = k.compute("min", to.size, source.size)
    _move(k, k.scalar("team", team), to, source, count, k.scalar("root", root))


@collective()
def fcollect(k: Kernel, team: Any, dst: Any, src: Any) -> None:
    """All-gather: concatenates the members' `src` in every member's `dst`."""
    team, (to, source) = k.scalar("team", team), k.pair(dst, src)
    k.expect_global("src", source)
    _expect_parts(k, team, "dst", to, source.size)
    _move(k, team, to, source, source.size)


@collective()
def alltoall(k: Kernel, team: Any, dst: Any, src: Any) -> None:
    """Sends each member an equal part of `src`, and concatenates what arrives in `dst`."""
    team, (to, source) = k.scalar("team", team), k.pair(dst, src)
    k.expect_global("src", source)
    count = k.compute("div", source.size, k.intrinsic("team_n_pes", team))
    _expect_parts(k, team, "dst", to, count)
    _move(k, team, to, source, count)


@collective()
def alltoallv(k: Kernel, team: Any, dst: Any, dst_offsets: Any, src: Any, src_offsets: Any) -> None:
    """Sends member i `src[src_offsets[i]:src_offsets[i + 1]]`, and fills in `dst_offsets` alike."""
    team, (to, source) = k.scalar("team", team), k.pair(dst, src, NUMBERS)
    bounds = k.compute("add", k.intrinsic("team_n_pes", team), 1)
    operands = []
    for name, view, array in ("dst", to, dst_offsets), ("src", source, src_offsets):
        offsets = k.array(f"{name}_offsets", array, WORDS)
        k.expect_size(f"{name}_offsets", offsets, bounds)
        k.expect_global(name, view)
        k.expect_global(f"{name}_offsets", offsets)
        operands += [view.address, view.size, offsets.address]
    k.intrinsic(f"alltoallv_{to.itemsize}", k.scope, team, *operands)
