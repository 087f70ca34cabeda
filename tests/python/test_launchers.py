"""What launchers do to a Python job's size and output."""

import sys

from jobs import LAUNCHER, run

SIZE = "import symheap; symheap.init(); print('a job of', symheap.n_pes())"
CRASH = """
import os, signal, symheap
symheap.init()
print("reached step 1")
symheap.barrier_all()
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_crash_loses_no_line() -> None:
    outcome = run(LAUNCHER, "run", "-n", 2, sys.executable, "-c", CRASH, PYTHONUNBUFFERED="")
    outcome.ended_with(137).said_times(2, "reached step 1")


def test_the_variables_of_pytorch() -> None:
    names = "$RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR:$MASTER_PORT"
    outcome = run(LAUNCHER, "run", "-n", 3, "sh", "-c", f"echo {names}", MASTER_PORT="7")
    outcome.succeeded().said("0 3 0 3 127.0.0.1:7").said("2 3 2 3 127.0.0.1:7")


def test_other_processes_are_not_ignored() -> None:
    command = sys.executable, "-c", SIZE
    run(*command, WORLD_SIZE="4", RANK="1").ended_with(1).said("PE 1", "init_process_group")
    run(*command, WORLD_SIZE="4", RANK="1", SYMHEAP_STANDALONE="1").succeeded().said("a job of 1")
