"""Kernels in Numba and CuTe DSL. A sample is compiled everywhere, and run where there is a GPU."""

import inspect
import os
import re

import pytest
from jobs import COMPILES_ALL, finish, job, needs, needs_gpu, python, run, start
from programs import cases

import symheap
from symheap._device import CALLS

LANGUAGES = pytest.mark.parametrize(
    "language",
    [
        pytest.param("numba", marks=needs("numba_cuda")),
        pytest.param("cute", marks=needs("cutlass")),
    ],
)


@pytest.mark.parametrize("sample", cases.SAMPLES)
def test_a_sample_has_every_call(sample):
    bodies = "\n".join(case.body for case in cases.every(sample))
    assert set(re.findall(r"s\.(\w+)\(", bodies)) == set(CALLS)


def test_the_host_has_the_same_parameters():
    def of(signature):
        # Only the host has the first two, and it returns the last.
        others = "stream", "block", "indices"
        return [p for p in signature.parameters.values() if p.name not in others]

    own = {"alltoallv", "get_peer_tensor", "signal_wait"}
    for name in {name for name, call in CALLS.items() if call.scope == 0} - own:
        host, kernel = of(inspect.signature(getattr(symheap, name))), of(CALLS[name].signature)
        assert [p.replace(annotation=p.empty) for p in host] == kernel, name


@LANGUAGES
def test_compile(language):
    parts = len(os.sched_getaffinity(0))
    sample = "all" if COMPILES_ALL else language
    compilers = [
        start(*python("kernels", "compile", language, sample, part, parts)) for part in range(parts)
    ]
    output = "".join(finish(compiler).succeeded().output for compiler in compilers)
    assert output.count("compiled") == len(cases.every(sample))


@LANGUAGES
def test_refuse(language):
    run(*python("kernels", "refuse", language)).succeeded().said("refused")


@needs_gpu
@LANGUAGES
@pytest.mark.parametrize("pes", [2, 4])
def test_run(language, pes):
    job(pes, "kernels", "run", language).succeeded().said_times(
        pes * len(cases.every(str(pes))), "checked"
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
