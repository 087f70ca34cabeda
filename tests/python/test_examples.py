"""The examples and the benchmark, which check their own results."""

import pytest
from jobs import ROOT, job, needs, needs_gpu

EXAMPLES = ROOT / "examples" / "python"


def test_ring():
    job(4, EXAMPLES / "ring.py").succeeded().said("PE 0 got [3 3 3], and the total is [6 6 6]")


@needs_gpu
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("numba_collectives", marks=needs("numba_cuda")),
        pytest.param("cute_ring", marks=needs("cutlass")),
    ],
)
def test_kernels(name):
    job(4, EXAMPLES / f"{name}.py").succeeded().said_times(4, "is right")


@needs("torch")
def test_train():
    job(4, EXAMPLES / "train.py").succeeded().said("matches")


@pytest.mark.parametrize("name", ["ring", "numba_collectives"])
def test_the_manual_has(name):
    assert (EXAMPLES / f"{name}.py").read_text() in (ROOT / "docs" / "python.md").read_text()
