"""The backend of `torch.distributed`, and the operators."""

import pytest
from jobs import PROGRAMS, TORCHRUN, job, needs, needs_fabric, needs_gpu, run

pytestmark = needs("torch")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@pytest.mark.parametrize(
    ("device", "ranks", "nodes"),
    [
        ("cpu", 2, 1),
        pytest.param("cpu", 4, 2, marks=needs_fabric),
        *(pytest.param("cuda", ranks, 1, marks=needs_gpu) for ranks in (2, 4)),
        *(pytest.param("cuda", ranks, 2, marks=[needs_gpu, needs_fabric]) for ranks in (2, 4)),
    ],
)
def test_backend(device, ranks, nodes):
    outcome = job(ranks, "backend", device, SYMHEAP_MACHINES=str(nodes))
    outcome.succeeded().said_times(ranks, "is done")


def test_backend_under_torchrun():
    outcome = run(*TORCHRUN, "--nproc-per-node=3", PROGRAMS / "backend.py", "cpu")
    outcome.succeeded().said_times(3, "is done")


@DEVICES
@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("sizes", "(sum of f32, 3 elements"),
        ("late", "time-out of 2 s"),
        ("unsent", "time-out of 2 s"),
    ],
    ids=["sizes", "late", "unsent"],
)
def test_a_failure_names_the_line(device, case, words):
    lines = (PROGRAMS / "backend_failures.py").read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if line.endswith(f"# {case}"))
    outcome = job(2, "backend_failures", case, device).ended_with(1).said(words)
    outcome.said("PE 1")
    outcome.said(f"at {PROGRAMS}/backend_failures.py:{number}").said_times(0, "the result is [")


@DEVICES
def test_operators(device):
    job(2, "operators", device).succeeded().said_times(2, "is done")
