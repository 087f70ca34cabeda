"""Which PEs have a team's array, and what happens to a dropped array's memory. Needs two PEs."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import symheap as s


def shared_mib() -> int:
    found = re.search(r"RssShmem:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) // 1024


def a_child_keeps_the_values_of_the_fork() -> None:
    saved = s.array(np.arange(1, 5))
    address, (wait, go) = np.asarray(saved).ctypes.data, os.pipe()
    if (child := os.fork()) == 0:
        os.read(wait, 1)
        os._exit(np.asarray(saved).tolist() != [1, 2, 3, 4])
    del saved
    successor = s.array(np.full(4, -7))
    os.write(go, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert np.asarray(successor).ctypes.data == address


def dropped_arrays_go_back() -> None:
    for collect in (lambda: s.zeros(1), s.trim):
        large = s.zeros(200 << 20, "uint8")
        assert shared_mib() >= 200
        del large
        collect()
        assert shared_mib() < 100


def outsiders_are_refused(me: int) -> None:
    alone, _ = s.team_split_2d(s.Teams.TEAM_WORLD, 1)
    own = s.zeros(1, "int64", team=alone)
    with pytest.raises(s.InvalidError, match=f"PE {1 - me} is not in the team that allocated"):
        s.p(own, 666, 1 - me)
    s.barrier_all()
    assert s.g(own, me) == 0


with s.init() as job:
    a_child_keeps_the_values_of_the_fork()
    dropped_arrays_go_back()
    outsiders_are_refused(job.my_pe)
    print("is done")
