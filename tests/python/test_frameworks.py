"""symheap beside PyTorch, CuPy and cuda.core on a GPU: streams, graphs and failures."""

import pytest
from jobs import LAUNCHER, finish, needs, needs_gpu, python, start

pytestmark = needs_gpu
#: Most of it is for importing PyTorch on a cold machine.
SECONDS = 60


@pytest.fixture(params=[[], ["--no-mps"]], ids=["with_mps", "without_mps"])
def job(request):
    def job(pes, program, *args, **variables):
        launch = LAUNCHER, "run", *request.param, "-n", pes
        return finish(start(*launch, *python(program, *args), **variables), SECONDS)

    return job


@needs("torch")
@needs("cupy")
@needs("cuda")
def test_calls_with_no_stream(job):
    job(2, "no_stream").succeeded().said_times(2, "is done")


@needs("torch")
def test_what_nvshmem4py_allows(job):
    job(2, "nvshmem4py").succeeded().said_times(2, "is done")


@needs("torch")
def test_no_checkpoint_after_a_peer_has_failed(job, tmp_path):
    job(2, "dead_peer", tmp_path).ended_with(1).said("PE 1", "bad batch")
    saved = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert saved == {"0": "2.0 2.0", "1": "2.0 2.0"}


@needs("torch")
@needs("cuda")
@pytest.mark.parametrize("pes", [1, 2])
def test_collectives_on_two_streams(job, pes):
    job(pes, "two_streams").succeeded().said_times(pes, "is done")


@needs("torch")
def test_a_receive_before_the_first_matmul(job):
    """Loading a kernel waits for every stream, unless CUDA has loaded all at the start."""
    outcome = job(2, "receive_first", SYMHEAP_TIMEOUT="8")
    if outcome.status == 0:
        outcome.said_times(2, "got 256.0")
    else:
        outcome.said("lazy loading").said("SYMHEAP_TIMEOUT").said_times(0, " got ")
