"""A call that would drop an element or change a value raises. The argument is a space."""

import functools
import math
import sys
from fractions import Fraction

import numpy as np
import pytest

import symheap as s
import symheap.core as core

SPACE, WORLD = sys.argv[1], s.Teams.TEAM_WORLD
GE, SET = s.ComparisonType.CMP_GE, s.SignalOp.SIGNAL_SET
zeros, array = (functools.partial(make, space=SPACE) for make in (s.zeros, s.array))


def refuses(words, call, *args, **kwargs):
    with pytest.raises(s.InvalidError, match=words):
        call(*args, **kwargs)


def values_of(array):
    s.barrier_all()
    values = array.to_numpy().tolist()
    s.barrier_all()
    return values


def counts(on):
    two, six, five, signal = zeros(2), zeros(6), array(np.arange(1, 6), "f4"), zeros(1, "uint64")
    short = "`dst` is too short: it has 2 elements"
    for call in s.put, s.put_nbi, s.get, s.get_nbi:
        refuses(short, call, two, five, peer, **on)
    refuses(short, s.put_signal, two, five, signal, 1, SET, peer, **on)
    for call in s.reduce, s.inscan, s.exscan, s.reducescatter:
        refuses(short, call, WORLD, two, five, "sum", **on)
    refuses(short, s.broadcast, WORLD, two, five, **on)
    refuses("5 elements, which 2 PEs cannot share", s.alltoall, WORLD, six, five, **on)
    refuses("`value` is too long", s.test_all, signal, GE, [0, 1])
    refuses("`status` is too long", s.test_all, signal, GE, 0, [0, 1])
    assert values_of(two) + values_of(six) + values_of(signal) == [0] * 9

    core.put(two, five, peer, **on)
    assert values_of(two) == [1, 2]
    core.reduce(WORLD, two, five, "sum", **on)
    assert values_of(two) == [2, 4]
    core.alltoall(WORLD, six, five, **on)
    assert values_of(six) == [1 + 2 * me, 2 + 2 * me] * 2 + [0, 0]


def scalars(on):
    words = {dtype: zeros(1, dtype) for dtype in ("int32", "int64", "uint64", "float16", "float32")}
    for dtype, values in {
        "int32": [2**32 + 5, 2**31, -(2**31) - 1, math.nan, math.inf, 3_000_000_000],
        "int64": [0.9, 2**63, 2**200, np.float32(0.5), Fraction(2**60 + 1, 2)],
        "uint64": [-1, np.int8(-1), 2**64],
        "float16": [70_000],
        "float32": [1e300, 10**400, np.complex64(1j)],
    }.items():
        word, words_of_error = words[dtype], f"which {dtype} cannot hold"
        for value in values:
            refuses(words_of_error, s.p, word, value, peer, **on)
            refuses(words_of_error, s.atomic_set, word, value, peer)
            refuses(f"{dtype} cannot hold all", word.copy_from, [value])
            if "int" in dtype:
                refuses(words_of_error, s.wait_until, word, GE, value, **on)
                refuses(words_of_error, s.test_any, word, GE, [value])
                refuses("`cond` is", s.atomic_compare_swap, word, value, 1, peer)
    refuses("cannot hold", s.atomic_add, words["int64"], 0.9, peer)
    refuses("cannot hold", s.atomic_add, words["int32"], 2**31, peer)
    refuses("cannot hold", s.signal_set, words["uint64"], -1, peer, **on)
    refuses("cannot hold", s.signal_wait_until, words["uint64"], GE, 0.5, **on)
    refuses("cannot hold", array, np.array([2**32 + 5]), "int32")
    with pytest.raises(TypeError, match="`value` is not a real number"):
        s.p(words["int32"], "3", peer, **on)
    assert [values_of(word) for word in words.values()] == [[0]] * 5

    for dtype, value, held in [
        ("int32", 3.0, 3),
        ("int64", Fraction(2**60 + 1), 2**60 + 1),
        ("uint64", 2**64 - 1, 2**64 - 1),
        ("float16", -math.inf, -math.inf),
        ("float32", 0.1, float(np.float32(0.1))),
    ]:
        s.p(words[dtype], value, me, **on)
        assert values_of(words[dtype]) == [held]
    s.atomic_add(words["uint64"], -2, me)
    assert s.atomic_fetch_and(words["uint64"], ~1, me) == 2**64 - 3
    assert values_of(words["uint64"]) == [2**64 - 4]
    core.atomic_set(words["int32"], 2**32 + 5, me)
    core.atomic_add(words["int32"], 1.9, me)
    assert values_of(words["int32"]) == [6]


def views():
    ours = s.zeros(2, "int64")
    view = np.asarray(ours)
    with pytest.raises(TypeError, match="`src` has the type >i8, and needs >f8"):
        s.put(view.view(">f8"), np.ones(2, ">i8"), peer)
    with pytest.raises(TypeError, match=r"datetime64\[s\], and needs datetime64\[ns\]"):
        s.put(view.view("M8[ns]"), np.ones(2, "M8[s]"), peer)
    frozen = view[:]
    frozen.flags.writeable = False
    refuses("`dst` is read-only", s.put, frozen, view + 1, peer)
    refuses("`dst` is read-only", s.iput, frozen, view + 1, 1, 1, 2, peer)
    refuses("`dst` is read-only", s.p, frozen, 1, peer)
    refuses("`dst` is read-only", s.atomic_inc, frozen, peer)
    refuses("`dst` is read-only", s.broadcast, WORLD, frozen, ours)
    refuses("`signal_var` is read-only", s.signal_add, frozen, 1, peer)
    refuses("`lock` is read-only", s.set_lock, frozen)
    assert s.atomic_fetch(frozen, peer) == 0 and values_of(ours) == [0, 0]
    s.put(view.view(">f8"), np.full(2, 1.5, ">f8"), me)
    assert view.view(">f8").tolist() == [1.5, 1.5]


with s.init() as job:
    me, peer = job.my_pe, 1 - job.my_pe
    for on in [{}, {"stream": 0}] if SPACE == "device" else [{}]:
        counts(on)
        scalars(on)
    views()
print(f"PE {me} is done")
