"""Waits and tests, on this PE's words."""

from typing import Any

from .kernel import INTEGERS, WORDS, Kernel, Word
from .table import call

TYPES = [name for name in INTEGERS if not name.endswith("8")]
QUANTIFIERS = "all", "any", "some"


def _names(quantifier: str) -> list[str]:
    return [f"{way}_{quantifier}{end}" for way in ("wait_until", "test") for end in ("", "_vector")]


@call("signal_wait_until", "signal_wait")
def signal_wait_until(k: Kernel, signal_var: Any, cmp: Any, signal_val: Any) -> Any:
    """Waits until the signal satisfies `cmp` against `signal_val`, and returns its value."""
    operands = k.scalar("cmp", cmp), k.scalar("signal_val", signal_val, "uint64")
    return k.compiler.number(
        k.intrinsic("wait_until_u64", k.signal(signal_var), *operands), "uint64"
    )


@call("wait_until", "test")
def on_one(k: Kernel, ivar: Any, cmp: Any, value: Any) -> Any:
    """Waits for, or tests, the comparison `cmp` of the first element of `ivar` with `value`."""
    word = k.element("ivar", ivar, TYPES)
    kind, operands = (
        INTEGERS[word.dtype],
        (k.scalar("cmp", cmp), k.scalar("value", value, word.dtype)),
    )
    if k.name == "test":
        holds = k.intrinsic(f"watch_{kind}", 0, 0, word.address, 1, 0, 0, *operands, 0)
        return k.compiler.number(holds, "bool")
    k.intrinsic(f"wait_until_{kind}", word.address, *operands)
    return None


def _watch(k: Kernel, ivars: Any, indices: Any, cmp: Any, value: Any, status: Any) -> Word:
    words = k.array("ivars", ivars, TYPES)

    def beside(name: str, array: Any, *types: str) -> Word:
        if array is None:
            return 0
        view = k.array(name, array, types)
        k.expect_size(name, view, words.size)
        return view.address

    if k.name.endswith("_vector") or k.compiler.view(value):
        values = 0, beside("value", value, words.dtype)
    else:
        values = k.scalar("value", value, words.dtype), 0
    quantifier = QUANTIFIERS.index(k.name.removesuffix("_vector").rpartition("_")[2])
    arrays = beside("indices", indices, *WORDS), beside("status", status, "int32")
    operands = words.address, words.size, *arrays, k.scalar("cmp", cmp), *values
    return k.intrinsic(
        f"watch_{INTEGERS[words.dtype]}", quantifier, int("wait" in k.name), *operands
    )


@call(*_names("all"))
def on_all(k: Kernel, ivars: Any, cmp: Any, value: Any, status: Any = None) -> Any:
    """Waits for, or tests, the comparison of every word whose `status` is 0."""
    holds = _watch(k, ivars, None, cmp, value, status)
    return None if "wait" in k.name else k.compiler.number(holds, "bool")


@call(*_names("any"))
def on_any(k: Kernel, ivars: Any, cmp: Any, value: Any, status: Any = None) -> Any:
    """Returns the index of a word whose `status` is 0 and that satisfies `cmp`, or -1."""
    return k.compiler.number(_watch(k, ivars, None, cmp, value, status), "int64")


@call(*_names("some"))
def on_some(k: Kernel, ivars: Any, indices: Any, cmp: Any, value: Any, status: Any = None) -> Any:
    """Counts the words whose `status` is 0 and that satisfy `cmp`, and writes their `indices`."""
    if indices is None:
        k.refuse("`indices` is not an array")
    return k.compiler.number(_watch(k, ivars, indices, cmp, value, status), "int64")
