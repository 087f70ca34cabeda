"""Running jobs with the installed package, and what a test may need."""

import ctypes.util
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import symheap

PROGRAMS = Path(__file__).parent / "programs"
ROOT = Path(__file__).parents[2]
HAS_GPU = (
    subprocess.check_output([sys.executable, "-c", "import symheap; print(symheap.device_count())"])
    != b"0\n"
)
COMPILES_ALL = HAS_GPU or "SUITE_ALL_KERNELS" in os.environ
LAUNCHER = Path(symheap.get_prefix()) / "bin" / "symheap"
SECONDS = int(os.environ.get("SUITE_SECONDS", 600))
TORCHRUN = (
    *(sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "FI_TCP_IFACE": "lo", "FI_PROVIDER": "tcp;ofi_rxm"}

needs_fabric = pytest.mark.skipif(not ctypes.util.find_library("fabric"), reason="needs libfabric")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
needs_mpirun = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@dataclass
class Outcome:
    status: int
    output: str

    def ended_with(self, status):
        assert self.status == status, self.output
        return self

    def succeeded(self):
        return self.ended_with(0)

    def said(self, *words):
        lines = self.output.splitlines()
        assert any(all(word in line for word in words) for line in lines), self.output
        return self

    def said_times(self, times, words):
        assert self.output.count(words) == times, self.output
        return self


def start(*command, **variables):
    """With no GPU, the device space is emulated."""
    env = os.environ | LOOPBACK | {"SYMHEAP_DEVICE": "cuda" if HAS_GPU else "pretend"} | variables
    # Otherwise each of some 200 processes would compile NumPy's source again.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([*map(str, command)], env=env, text=True, process_group=0, **pipes)


def finish(process, seconds=SECONDS):
    try:
        output, _ = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        # Terminate the launcher first, so that it can stop its kernels cleanly.
        process.terminate()
        try:
            output, _ = process.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, _ = process.communicate()
        pytest.fail(f"it hangs:\n{output}")
    return Outcome(process.returncode, output)


def run(*command, **variables):
    return finish(start(*command, **variables))


def python(program, *args):
    """`program` is a path, or the name of one of the tests' own."""
    return (
        sys.executable,
        PROGRAMS / f"{program}.py" if isinstance(program, str) else program,
        *args,
    )


def job(pes, program, *args, **variables):
    return run(LAUNCHER, "run", "-n", pes, *python(program, *args), **variables)
