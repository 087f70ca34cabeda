"""The ways in which arrays and jobs end. The arguments are a case, and a space."""

import gc
import os
import random
import signal
import sys
import threading

import numpy as np
import pytest

import symheap as s

CASE, SPACE = sys.argv[1:]


def garbage():
    """Each PE drops its arrays in its own order, and some only when it collects cycles."""
    gc.freeze()
    chance, alive, addresses = random.Random(me), [], set()
    for number in range(300):
        made = s.array(np.full(1000 + number % 3, number), space=SPACE)
        addresses.add(made.address)
        # Only a view keeps the memory.
        cycle = [made[1:], number]
        cycle.append(cycle)
        alive.append(cycle)
        if len(alive) > 8:
            view, its_number, _ = alive.pop(chance.randrange(6))
            assert (view.to_numpy() == its_number).all()
        if chance.random() < 0.3:
            gc.collect()
    assert len(addresses) < 150, "no memory was used again"


def live_arrays():
    global kept
    kept = [s.array([me], space=SPACE), np.from_dlpack(s.zeros(9)), s.zeros(1).peer(0)]


def fails(error):
    word = s.zeros(1, "int64", space=SPACE)
    if me == 1:
        raise error
    try:
        s.wait_until(word, s.ComparisonType.CMP_NE, 0) if me else s.barrier_all()
    except s.AbortedError as aborted:
        sys.stdout.write(f"caught {aborted}\n")
        raise


def interrupted(call):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    word = s.zeros(1, "int64", space=SPACE)
    if me == 1:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            call(word)
        print("it was interrupted")
        for pe in range(s.n_pes()):
            s.atomic_inc(word, pe)
    else:
        s.wait_until(word, s.ComparisonType.CMP_EQ, 1)


def leaves():
    if me == 1:
        s.global_exit(7)
    s.barrier_all()


CASES = {
    "garbage": garbage,
    "live_arrays": live_arrays,
    "raises": lambda: fails(KeyError("mine")),
    "exits": lambda: fails(SystemExit(3)),
    "global_exit": leaves,
    "interrupted_wait": lambda: interrupted(
        lambda word: s.wait_until(word, s.ComparisonType.CMP_EQ, 1)
    ),
    "interrupted_barrier": lambda: interrupted(lambda _: s.barrier_all()),
}

context = s.init()
me = context.my_pe
if "WITH" in os.environ:
    with context:
        CASES[CASE]()
else:
    CASES[CASE]()
