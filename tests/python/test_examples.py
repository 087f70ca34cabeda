"""The examples, which check their own results."""

import pytest
from jobs import ROOT, job, needs, needs_gpu, python, run

EXAMPLES = ROOT / "examples" / "python"
KERNELS = pytest.mark.parametrize(
    "name",
    [
        pytest.param("numba_collectives", marks=needs("numba_cuda")),
        pytest.param("cute_ring", marks=needs("cutlass")),
        pytest.param("triton_all_gather_gemm", marks=needs("triton")),
        pytest.param("triton_all_reduce_norm", marks=needs("triton")),
    ],
)


def test_ring():
    job(4, EXAMPLES / "ring.py").succeeded().said("PE 0 got [3 3 3], and the total is [6 6 6]")


@KERNELS
def test_kernels_compile(name):
    outcome = run(*python("examples", EXAMPLES / f"{name}.py"))
    outcome.succeeded().said("compiled").said_times(0, "warning")


@needs_gpu
@KERNELS
def test_kernels(name):
    job(4, EXAMPLES / f"{name}.py").succeeded().said_times(4, "is right")


@needs("torch")
@pytest.mark.parametrize("name", ["train", "transformer"])
def test_training(name):
    job(4, EXAMPLES / f"{name}.py").succeeded().said("matches")
