"""Queries, transfers, signals, atomics and ordering."""

from typing import Any

from . import intrinsics
from .kernel import FLOATS, INTEGERS, NUMBERS, Kernel
from .table import call

ATOMIC_INTEGERS = [name for name in INTEGERS if name.endswith(("32", "64"))]


@call("my_pe", "n_pes")
def of_world(k: Kernel) -> Any:
    """This PE's number, or the number of PEs."""
    return k.compiler.number(k.intrinsic(f"team_{k.name}", 0), "int32")


@call("team_my_pe", "team_n_pes")
def of_team(k: Kernel, team: Any) -> Any:
    """This PE's number in the team, or the team's size. It is -1 if this PE is not a member."""
    return k.compiler.number(k.intrinsic(k.name, k.scalar("team", team)), "int32")


@call()
def team_translate_pe(k: Kernel, src_team: Any, pe: Any, dst_team: Any) -> Any:
    """Translates member `pe` of `src_team` to its number in `dst_team`, or -1."""
    operands = k.scalar("src_team", src_team), k.scalar("pe", pe), k.scalar("dst_team", dst_team)
    return k.compiler.number(k.intrinsic(k.name, *operands), "int32")


@call()
def ptr(k: Kernel, array: Any, pe: Any) -> Any:
    """The address of a symmetric array on PE `pe`, or 0 if loads and stores do not reach it."""
    view = k.compiler.view(array) or k.refuse("`array` is not an array")
    return k.compiler.number(k.intrinsic("ptr", view.address, k.scalar("pe", pe)), "uint64")


@call("get_peer_array", "get_peer_tensor")
def get_peer(k: Kernel, array: Any, pe: Any) -> Any:
    """A view of a symmetric array on PE `pe`."""
    view = k.compiler.view(array) or k.refuse("`array` is not an array")
    return k.compiler.moved(array, k.intrinsic("peer", view.address, k.scalar("pe", pe)))


@call()
def global_exit(k: Kernel, status: Any) -> None:
    """Ends the whole job with `status`."""
    k.intrinsic(k.name, k.scalar("status", status))


@call()
def p(k: Kernel, dst: Any, value: Any, pe: Any, *, ctx: Any = None) -> None:
    """Stores `value` in the first element of the symmetric `dst` on PE `pe`."""
    to = k.element("dst", dst, NUMBERS)
    k.intrinsic(f"p_{to.itemsize}", to.address, k.scalar("value", value, to.dtype), k.pe(pe, ctx))


@call()
def g(k: Kernel, src: Any, pe: Any, *, ctx: Any = None) -> Any:
    """The first element of the symmetric `src` on PE `pe`."""
    word = k.element("src", src, NUMBERS)
    return k.compiler.number(
        k.intrinsic(f"g_{word.itemsize}", word.address, k.pe(pe, ctx)), word.dtype
    )


def _transfer(k: Kernel, dst: Any, src: Any, *rest: Any) -> None:
    to, source = k.pair(dst, src)
    unit, count = k.units(to, k.compute("min", to.size, source.size))
    intrinsic = f"{k.name.removesuffix('_nbi')}_{unit}"
    blocks = int(not k.name.endswith("_nbi"))
    k.intrinsic(intrinsic, k.scope, blocks, to.address, source.address, count, *rest)


@call("put", "put_nbi", "get", "get_nbi", scoped=True)
def transfer(k: Kernel, dst: Any, src: Any, pe: Any, *, ctx: Any = None) -> None:
    """Copies to or from a symmetric array on PE `pe`, as many elements as the shorter one has."""
    _transfer(k, dst, src, k.pe(pe, ctx))


@call("put_signal", "put_signal_nbi", scoped=True)
def put_signal(
    k: Kernel,
    dst: Any,
    src: Any,
    signal_var: Any,
    signal_val: Any,
    signal_op: Any,
    pe: Any,
    *,
    ctx: Any = None,
) -> None:
    """Does a `put`, and then sets or adds to `signal_var` on the same PE."""
    _transfer(k, dst, src, *_signal(k, signal_var, signal_val, signal_op), k.pe(pe, ctx))


@call("iput", "iget", scoped=True)
def strided(
    k: Kernel,
    dst: Any,
    src: Any,
    dst_stride: Any,
    src_stride: Any,
    count: Any,
    pe: Any,
    *,
    ctx: Any = None,
) -> None:
    """Puts or gets `count` elements: `src[i * src_stride]` goes to `dst[i * dst_stride]`."""
    to, source = k.pair(dst, src)
    if to.itemsize > 1 and to.dtype not in NUMBERS and to.dtype != "complex128":
        k.refuse(f"`dst` has the type {to.dtype}, which has no strided transfers")
    strides = k.scalar("dst_stride", dst_stride), k.scalar("src_stride", src_stride)
    count = k.scalar("count", count)
    for name, view, stride in zip(("dst", "src"), (to, source), strides, strict=True):
        last = k.compute("mul.lo", k.compute("add", count, -1), stride)
        k.expect_size(name, view, k.compute("add", last, 1))
    operands = to.address, source.address, *strides, count, k.pe(pe, ctx)
    k.intrinsic(f"{k.name}_{to.itemsize}", k.scope, *operands)


def _signal(k: Kernel, signal_var: Any, signal_val: Any, signal_op: Any) -> tuple[Any, Any, Any]:
    value = k.scalar("signal_val", signal_val, "uint64")
    return k.signal(signal_var), value, k.scalar("signal_op", signal_op)


@call()
def signal_op(
    k: Kernel, signal_var: Any, signal_val: Any, signal_op: Any, pe: Any, *, ctx: Any = None
) -> None:
    """Sets or adds to the signal on PE `pe`."""
    k.intrinsic(k.name, *_signal(k, signal_var, signal_val, signal_op), k.pe(pe, ctx))


@call()
def signal_fetch(k: Kernel, signal_var: Any) -> Any:
    """Reads this PE's signal."""
    operands = intrinsics.code("amo_ops", "fetch"), 1, k.signal(signal_var), 0, 0
    return k.compiler.number(
        k.intrinsic("atomic_u64", *operands, k.intrinsic("team_my_pe", 0)), "uint64"
    )


@call("fence", "quiet", scoped=True)
def order(k: Kernel, *, ctx: Any = None) -> None:
    """A fence delivers earlier puts, signals and atomics before later ones.

    A quiet completes them. Either covers the other contexts too.
    """
    if ctx is not None:
        k.scalar("ctx", ctx)
    k.intrinsic(k.name, k.scope)


def _atomic(k: Kernel, name: str, array: Any, cond: Any, value: Any, pe: Any, ctx: Any) -> Any:
    operation = k.name.removeprefix("atomic_").removeprefix("fetch_").replace("inc", "add")
    takes_floats = operation in ("fetch", "set", "swap", "add") and "inc" not in k.name
    word = k.element(name, array, ATOMIC_INTEGERS + [*FLOATS] * takes_floats)
    fetches = "fetch" in k.name or "swap" in k.name
    update = intrinsics.code("amo_ops", operation)
    values = k.scalar("value", value, word.dtype), k.scalar("cond", cond, word.dtype)
    intrinsic = f"atomic_{NUMBERS[word.dtype]}"
    old = k.intrinsic(intrinsic, update, int(fetches), word.address, *values, k.pe(pe, ctx))
    return k.compiler.number(old, word.dtype) if fetches else None


@call()
def atomic_fetch(k: Kernel, src: Any, pe: Any, *, ctx: Any = None) -> Any:
    """Reads the first element of the symmetric `src` on PE `pe`."""
    return _atomic(k, "src", src, 0, 0, pe, ctx)


@call("atomic_inc", "atomic_fetch_inc")
def atomic_inc(k: Kernel, dst: Any, pe: Any, *, ctx: Any = None) -> Any:
    """Adds 1 to the first element of `dst` on PE `pe`. A fetch returns the old one."""
    return _atomic(k, "dst", dst, 0, 1, pe, ctx)


@call("atomic_set", "atomic_swap")
@call(
    *(f"atomic_{f}{op}" for op in ("add", "and", "or", "xor", "min", "max") for f in ("", "fetch_"))
)
def atomic_update(k: Kernel, dst: Any, value: Any, pe: Any, *, ctx: Any = None) -> Any:
    """Updates the first element of `dst` on PE `pe`. A fetch or a swap returns the old one."""
    return _atomic(k, "dst", dst, 0, value, pe, ctx)


@call()
def atomic_compare_swap(
    k: Kernel, dst: Any, cond: Any, value: Any, pe: Any, *, ctx: Any = None
) -> Any:
    """Writes the first element of `dst` on PE `pe` if it is `cond`, and returns the old one."""
    return _atomic(k, "dst", dst, cond, value, pe, ctx)
