"""Kernels in Numba and CuTe DSL. They are compiled everywhere, and run where there is a GPU."""

import os
import re

import pytest
from jobs import finish, job, needs, needs_gpu, python, run, start
from programs import cases

from symheap._device import CALLS

LANGUAGES = pytest.mark.parametrize(
    "language",
    [
        pytest.param("numba", marks=needs("numba_cuda")),
        pytest.param("cute", marks=needs("cutlass")),
    ],
)


@pytest.mark.parametrize("sample", [None, 2, 4])
def test_the_cases_have_every_call(sample):
    made = {name for case in cases.every(sample) for name in re.findall(r"s\.(\w+)\(", case.body)}
    assert made == set(CALLS)


@LANGUAGES
def test_compile(language):
    parts = len(os.sched_getaffinity(0))
    compilers = [
        start(*python("kernels", "compile", language, part, parts)) for part in range(parts)
    ]
    output = "".join(finish(compiler).succeeded().output for compiler in compilers)
    assert output.count("compiled") == len(cases.every())


@LANGUAGES
def test_refuse(language):
    run(*python("kernels", "refuse", language)).succeeded().said("refused")


@needs_gpu
@LANGUAGES
@pytest.mark.parametrize("pes", [2, 4])
def test_run(language, pes):
    job(pes, "kernels", "run", language).succeeded().said_times(
        pes * len(cases.every(pes)), "checked"
    )


@needs_gpu
@LANGUAGES
@pytest.mark.parametrize(
    ("call", "status", "words"),
    [
        ("s.fcollect(WORLD, a, a)", 1, "in fcollect (block 0, thread 0): `dst` is too short"),
        ("s.get_peer_array(a, 2)[0] = 1", 1, "PE 2 is out of range"),
        ("s.global_exit(7)", 7, "called global_exit(7)"),
    ],
    ids=["short", "pe", "exit"],
)
def test_fail(language, call, status, words):
    job(2, "kernels", "fail", language, call).ended_with(status).said("symheap: PE 1", words)


@needs_gpu
@needs("numba_cuda")
def test_launches():
    job(2, "launches", 1).succeeded().said_times(2, "is done")
    job(2, "launches", 2).ended_with(1).said("failed in put", "`dst` is not contiguous")
