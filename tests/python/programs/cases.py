"""Kernels with one source for Numba and CuTe DSL, with their inputs and expected results."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes  # noqa: F401 - it gives NumPy the name bfloat16
import numpy as np

INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
NUMBERS = INTEGERS + FLOATS
SCOPES = {"": 1, "_warp": 32, "_block": 96}
OPERATORS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@dataclass
class Case:
    name: str
    #: The kernel's statements. They can use `s`, `me`, `pes`, `after`, `WORLD` and the constants.
    body: str
    #: From this PE, the PEs and a round: each array's values before the kernel, and after it.
    arrays: Callable
    threads: int = 1


def movement(turn, scope):
    """Each call uses a different type, and cycles through all of them in twelve turns."""
    calls = {
        "reduce": "s.reduce{scope}(WORLD, {arrays}, '{first}')",
        "scatter": "s.reducescatter{scope}(WORLD, {arrays}, '{second}')",
        "put": "s.put{scope}({arrays}, after)",
        "put_nbi": "s.put_nbi{scope}({arrays}, after)",
        "get": "s.get{scope}({arrays}, after)",
        "get_nbi": "s.get_nbi{scope}({arrays}, after)\ns.fence{scope}()",
        "signalled": "s.put_signal{scope}({arrays}, set_signal, 7, SIGNAL_SET, after)",
        "signalled_nbi": "s.put_signal_nbi{scope}({arrays}, add_signal, 3, SIGNAL_ADD, after)",
        "iput": "s.iput{scope}({arrays}, 2, 3, 5, after)",
        "iget": "s.iget{scope}({arrays}, dst_stride=3, src_stride=2, count=5, pe=after)",
        "p": "s.p(p, me + 5, after)",
        "g": "g[0] = s.g(g_src, after)\ns.quiet{scope}()",
        "broadcast": "s.broadcast{scope}(WORLD, {arrays}, root=pes - 1)",
        "fcollect": "s.fcollect{scope}(WORLD, {arrays})",
        "alltoall": "s.alltoall{scope}(WORLD, {arrays})",
        "uneven": "s.alltoallv{scope}(WORLD, uneven, received, uneven_src, sent)",
    }
    types = {name: NUMBERS[(turn + i) % len(NUMBERS)] for i, name in enumerate(calls)}

    def operator(name, step):
        known = [*OPERATORS][: 7 if types[name] in INTEGERS else 4]
        return known[(2 * turn + [*SCOPES].index(scope) + step) % len(known)]

    first, second = operator("reduce", 0), operator("scatter", 3)
    body = "\n".join(
        text.format(scope=scope, arrays=f"{name}, {name}_src", first=first, second=second)
        for name, text in calls.items()
    )

    def arrays(me, pes, round, n=37):
        rows = (np.arange(n * pes) * 7 + np.arange(pes)[:, None] * 13 + round) % 101 + 1
        # Their products are exact in every type.
        small = rows % 3 + 1
        before, after, own = rows[me - 1], rows[(me + 1) % pes], slice(n * me, n * me + n)
        sent = np.cumsum(np.arange(pes + 1))
        results = {
            "put": before[:n],
            "put_nbi": [*before, 0],
            "get": [*after, 0, 0],
            "get_nbi": after[:3],
            "signalled": before[:1],
            "signalled_nbi": before,
            "iput": np.stack([before[:15:3], [0] * 5], 1).ravel(),
            "iget": np.stack([after[:10:2], [0] * 5, [0] * 5], 1).ravel(),
            "p": [(me - 1) % pes + 5, 0],
            "g": after[:1],
            "reduce": OPERATORS[first].reduce(small)[: n + 1],
            "scatter": OPERATORS[second].reduce(small)[own],
            "broadcast": [*rows[-1], 0],
            "fcollect": [*rows[:, :n].ravel(), 0],
            "alltoall": rows[:, own].ravel(),
            "uneven": [*rows[:, sent[me] : sent[me + 1]].ravel(), *[0] * pes * (pes - 1 - me)],
        }
        sources = {"reduce": small[me], "scatter": small[me], "fcollect": rows[me, :n]}
        typed = {}
        for name, end in results.items():
            source = sources.get(name, rows[me])
            typed[name] = np.zeros(len(end), types[name]), end
            typed[f"{name}_src"] = source.astype(types[name]), source
        return typed | {
            "set_signal": (np.array([2], "uint64"), [7]),
            "add_signal": (np.array([2], "uint64"), [5]),
            "sent": (sent, sent),
            "received": (np.full(pes + 1, -1), np.arange(pes + 1) * (me + 1)),
        }

    return Case(f"movement_{turn}{scope}", body, arrays, SCOPES[scope])


def logged(steps):
    """The calls' statements and expected results. A call writes its result to `log`."""
    calls = [call for call, result in steps if result is not None]
    lines = [f"s.{c}" if r is None else f"log[{calls.index(c)}] = s.{c}" for c, r in steps]
    assert len(set(calls)) == len(calls)
    return "\n".join(lines), [result for _, result in steps if result is not None]


def atomics(dtype):
    # The operands have other types than the word, and are cast.
    steps = [("fetch(", 12), ("swap(me * 0 + 5, ", 12), ("fetch_add(2.0, ", 5), ("add(3, ", None)]
    if dtype in INTEGERS:
        steps += [("compare_swap(9, 1, ", 10), ("compare_swap(10, 6, ", 10), ("inc(", None)]
        steps += [("fetch_inc(", 7), ("or(3, ", None), ("fetch_or(16, ", 11), ("and(-3, ", None)]
        steps += [("fetch_and(15, ", 25), ("xor(3, ", None), ("fetch_xor(6, ", 10)]
        steps += [
            ("min(8, ", None),
            ("fetch_min(9, ", 8),
            ("max(20, ", None),
            ("fetch_max(21, ", 20),
        ]
        steps += [("fetch_add(me * 0 - 1, ", 21), ("swap(0, ", 20)]
    else:
        steps += [("fetch_add(-0.5, ", 10), ("swap(0, ", 9.5)]
    calls = [(f"atomic_{call.replace('(', '(word, ')}after)", result) for call, result in steps]
    body, log = logged(
        [*calls, ("atomic_set(word, me, after)", None), ("atomic_add(total, 2, 0)", None)]
    )

    def arrays(me, pes, round):
        return {
            "word": (np.array([12, round], dtype), [(me - 1) % pes, round]),
            "total": (np.array([round], dtype), [round + 2 * pes * (me == 0)]),
            "log": (np.zeros(len(log), dtype), log),
        }

    return Case(f"atomics_{dtype}", body, arrays)


def waits(dtype):
    body, log = logged(
        [
            ("test(words, CMP_NE, 0)", 0),
            ("test_all(words, CMP_LT, 1)", 1),
            ("test_any(words, CMP_GT, 0)", -1),
            ("test_some(words, none, CMP_EQ, 1)", 0),
            ("barrier_all()", None),
            ("put(words, values, after)", None),
            ("wait_until(words, CMP_EQ, 4)", None),
            ("wait_until_all(words, CMP_GE, 4, status)", None),
            ("wait_until_all_vector(words, CMP_EQ, values)", None),
            ("test(words, CMP_LE, 4)", 1),
            ("test_all_vector(words, CMP_NE, values)", 0),
            ("wait_until_any(words, CMP_GT, 5, status)", 2),
            ("wait_until_any_vector(words, CMP_LT, others, status=status)", 1),
            ("test_any_vector(words, CMP_EQ, others)", 2),
            ("wait_until_some(words, found, CMP_NE, 5, status)", 2),
            ("wait_until_some_vector(words, found_too, CMP_LT, others)", 2),
            ("test_some_vector(words, none, CMP_GT, values)", 0),
        ]
    )

    def arrays(me, pes, round):
        same = {"values": [4, 5, 6, 7], "others": [3, 6, 6, 9]}
        return {name: (np.array(values, dtype), values) for name, values in same.items()} | {
            "words": (np.zeros(4, dtype), same["values"]),
            "status": (np.array([0, 0, 0, 1], "int32"), [0, 0, 0, 1]),
            "none": (np.full(4, 9), [9] * 4),
            "found": (np.full(4, 9), [0, 2, 9, 9]),
            "found_too": (np.full(4, 9), [1, 3, 9, 9]),
            "log": (np.full(len(log), 99), log),
        }

    return Case(f"waits_{dtype}", body, arrays)


def barriers(scope):
    """After each kind of barrier, a PE sees what the previous PE has put."""
    calls = ["barrier_all{}()", "sync_all{}()", "barrier{}(WORLD)", "sync{}(handles[0])"]
    lines = [
        f"s.p(inbox{i}, me + {i}, after)\ns.quiet{scope}()\ns.{call.format(scope)}\n"
        f"log[{i}] = s.g(inbox{i}, me)"
        for i, call in enumerate(calls)
    ]

    def arrays(me, pes, round):
        got = (me - 1) % pes + np.arange(4)
        inboxes = {f"inbox{i}": (np.array([-1]), got[i : i + 1]) for i in range(4)}
        return inboxes | {"log": (np.full(4, -1), got), "handles": (np.zeros(2, "int64"), None)}

    return Case(f"barriers{scope}", "\n".join(lines), arrays, SCOPES[scope])


def others():
    """`handles` holds a team of all PEs in reverse order, and its context."""
    body = """
        team = handles[0]
        log[0] = s.my_pe()
        log[1] = s.n_pes()
        log[2] = s.team_my_pe(team)
        log[3] = s.team_n_pes(s.Teams.TEAM_NODE)
        log[4] = s.team_translate_pe(team, 0, WORLD)
        log[5] = s.team_n_pes(s.Teams.TEAM_INVALID)
        log[6] = s.ptr(log, me) == s.ptr(log, after)
        log[7] = s.get_peer_array(grid, after)[1, 2]
        s.get_peer_tensor(grid, after)[0, 1] = me
        s.atomic_inc(counter, 0, ctx=handles[1])
        s.fence(ctx=handles[1])
        s.put(backwards, own, (me + 1) % pes, ctx=handles[1])
        s.quiet(ctx=handles[1])
        s.signal_op(signal, 4, SIGNAL_ADD, after)
        log[8] = s.signal_wait_until(signal, CMP_GT, 1)
        log[9] = s.signal_wait(signal, CMP_NE, 1)
        log[10] = s.signal_fetch(signal)
        s.broadcast(team, shared, shared)
        s.reduce(team, sums, sums, "sum")
        if me > pes:
            s.global_exit(1)
    """

    def arrays(me, pes, round):
        log = [me, pes, pes - 1 - me, pes, pes - 1, -1, pes == 1, (me + 1) % pes + round, 5, 5, 5]
        grid, changed = np.full((2, 2, 3), me + round, "int32")
        changed[0, 1] = (me - 1) % pes
        return {
            "handles": (np.zeros(2, "int64"), None),
            "log": (np.zeros(len(log), "int64"), log),
            "grid": (grid, changed),
            "counter": (np.array([0]), [pes * (me == pes - 1)]),
            "own": (np.array([me]), [me]),
            "backwards": (np.array([-1]), [(pes - 2 - me) % pes]),
            "signal": (np.array([1], "uint64"), [5]),
            "shared": (np.full(9000, me + round, "float32"), [pes - 1 + round] * 9000),
            "sums": (
                np.full(50000, me + round, "float32"),
                [sum(range(round, round + pes))] * 50000,
            ),
        }

    return Case("others", body, arrays)


#: What is compiled in each language with no GPU, and what is run at each number of PEs: the turns
#: in which data moves, and the integers of the atomics and waits.
SAMPLES = {
    "numba": ([0, 2, 4], ["int16", "uint32", "int64"]),
    "cute": ([6, 8, 10], ["uint16", "int32", "uint64"]),
    "2": (range(0, 12, 2), INTEGERS),
    "4": (range(1, 12, 2), INTEGERS),
}


def every(sample, only=None):
    """The cases of a sample, which runs each turn at one scope, or with "all" every case.

    If a scope is the `only` one, every turn has it.
    """
    scopes = SCOPES if only is None else [only]
    turns, integers = (range(12), INTEGERS) if sample == "all" else SAMPLES[sample]
    cases = [others(), *map(barriers, scopes), *map(atomics, FLOATS)]
    cases += [atomics(dtype) for dtype in INTEGERS[4:] if dtype in integers]
    cases += [waits(dtype) for dtype in INTEGERS[2:] if dtype in integers]
    return cases + [
        movement(turn, scope)
        for turn in turns
        for i, scope in enumerate(scopes)
        if sample == "all" or turn // 2 % len(scopes) == i
    ]


def one_call(call, **arrays):
    """A kernel of one statement, on arrays of these types."""
    made = {name: (np.zeros(4, dtype), None) for name, dtype in arrays.items()}
    return Case("one_call", call, lambda *_: made)
