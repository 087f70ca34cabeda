"""CuTe DSL's collective launch."""

from jobs import job, needs, needs_gpu, python, run

pytestmark = needs("cutlass")


def test_compile():
    run(*python("cute_launches", "compile")).succeeded().said("is done")


@needs_gpu
def test_run():
    job(2, "cute_launches", "run").succeeded().said_times(2, "is done")
