"""Kernels in Triton. Every call is compiled everywhere, and run where there is a GPU."""

import os
import re
import sys

import pytest
from jobs import COMPILES_ALL, finish, job, needs, needs_fabric, needs_gpu, python, run, start
from programs import cases

pytestmark = needs("triton")


def in_parallel(*arguments):
    parts = len(os.sched_getaffinity(0))
    started = [start(*python("triton_kernels", *arguments, part, parts)) for part in range(parts)]
    return "".join(finish(each).succeeded().output for each in started)


def test_compile():
    sample = "all" if COMPILES_ALL else "numba"
    every = cases.every(sample, "_block")
    assert in_parallel("compile", sample).count("compiled") == len(every)
    called = re.findall(r"s\.(\w+?)(?:_block)?\(", "\n".join(case.body for case in every))
    listing = "import symheap.triton as s; print(*(name for name in s.__all__ if name.islower()))"
    assert {*run(sys.executable, "-c", listing).succeeded().output.split()} <= {*called}


def test_refusals_and_pipelining():
    run(*python("triton_kernels", "refuse")).succeeded().said("refused")


@needs_gpu
@pytest.mark.parametrize("pes", [2, 4])
def test_run(pes):
    in_parallel("precompile", pes)
    outcome = job(pes, "triton_kernels", "run").succeeded()
    outcome.said_times(3 * pes * len(cases.every(str(pes), "_block")), "checked")


@needs_gpu
@needs_fabric
def test_run_on_two_nodes():
    job(2, "triton_kernels", "run", SYMHEAP_MACHINES="2").succeeded().said("checked movement_0")
