"""The host's calls, and how jobs start and end."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from jobs import (
    HAS_GPU,
    PROGRAMS,
    ROOT,
    TORCHRUN,
    finish,
    job,
    needs,
    needs_gpu,
    needs_mpirun,
    python,
    run,
    start,
)

import symheap
import symheap.core

SPACES = pytest.mark.parametrize("space", ["host", "device"])
STYLES = pytest.mark.parametrize("style", [{}, {"WITH": "1"}], ids=["init", "with"])
MPIRUN = "mpirun --oversubscribe --allow-run-as-root --mca btl self,vader"
LOOPBACK = "--mca oob_tcp_if_include lo"


@pytest.mark.parametrize(("pes", "space"), [(1, "host"), (4, "host"), (3, "device")])
def test_calls(pes, space):
    job(pes, "calls", space).succeeded().said_times(pes, "is done")


def test_mistakes():
    job(2, "mistakes", SYMHEAP_DEVICE="none").succeeded().said_times(2, "is done")


@SPACES
@STYLES
@pytest.mark.parametrize(
    ("case", "status", "words"),
    [
        ("garbage", 0, []),
        ("live_arrays", 0, []),
        ("raises", 1, ["symheap: PE 1: raised KeyError: 'mine'"]),
        ("exits", 3, ["symheap: PE 1: exited with status 3"]),
        ("global_exit", 7, ["symheap: PE 1: called global_exit(7)"]),
        ("interrupted_wait", 0, ["it was interrupted"]),
        ("interrupted_barrier", 130, ["symheap: PE 1: was interrupted in barrier_all"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_endings(case, status, words, space, style):
    outcome = job(3, "endings", case, space, **style).ended_with(status)
    assert outcome.said(*words) if words else outcome.said_times(0, "Error")
    if case == "raises":
        outcome.said_times(2, "caught the job has ended: PE 1: raised KeyError")


def of_three(outcome):
    return outcome.succeeded().said("PE 0 of 3 has 3").said("PE 2 of 3 has 3")


def test_alone():
    run(*python("start", "launcher")).succeeded().said("PE 0 of 1 has 0")


def test_unique_id():
    name = symheap.core.get_unique_id()._data.tobytes().hex()
    ways = "id", "uid", "id"
    processes = [start(*python("start", way, name, pe, 3)) for pe, way in enumerate(ways)]
    for pe, process in enumerate(processes):
        finish(process).succeeded().said(f"PE {pe} of 3 has 3")


def test_tcp():
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [start(*python("start", "tcp", server), SYMHEAP_SECRET="s") for _ in range(3)]
    said = sorted(finish(process).succeeded().output for process in processes)
    assert said == [f"PE {pe} of 3 has 3\n" for pe in range(3)]


@needs_mpirun
@needs("mpi4py")
def test_mpi4py():
    of_three(run(*MPIRUN.split(), *LOOPBACK.split(), "-np", 5, *python("start", "mpi4py"))).said(
        "PE 1 of 2 has 1"
    )


@needs("torch")
@pytest.mark.parametrize(("way", "processes"), [("launcher", 3), ("torch", 5)])
def test_torchrun(way, processes):
    of_three(run(*TORCHRUN, f"--nproc-per-node={processes}", PROGRAMS / "start.py", way))


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    made, prefix = tmp_path_factory.mktemp("extension") / "extension.so", symheap.get_prefix()
    flags = f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lnvshmem_host"
    subprocess.run(
        ["c++", "-shared", "-fPIC", PROGRAMS / "extension.cpp", *flags, "-o", made], check=True
    )
    return made


@pytest.mark.parametrize("first", [[], ["symheap"]])
def test_extension(extension, first):
    job(3, "extension", *first, extension).succeeded().said("PE 0 got 12")


@needs_gpu
@needs("torch")
def test_extension_beside_nvshmem(extension):
    (folder,) = importlib.util.find_spec("nvidia.nvshmem").submodule_search_locations
    theirs = Path(folder) / "lib" / "libnvshmem_host.so.3"
    job(3, "extension", "torch", theirs, extension).succeeded().said("PE 0 got 12")


@pytest.mark.parametrize(
    "library",
    [
        pytest.param("cuda.core", marks=needs("cuda")),
        pytest.param("torch", marks=needs("torch")),
        pytest.param("cupy", marks=[needs_gpu, needs("cupy")]),
    ],
)
def test_core(library):
    job(3, "core", library).succeeded().said_times(3, "is done")


@needs_gpu
@needs("torch")
@needs("cupy")
def test_libraries():
    job(2, "libraries").succeeded().said_times(2, "is done")


@pytest.mark.parametrize(
    "library",
    [
        pytest.param("numpy", marks=pytest.mark.skipif(HAS_GPU, reason="needs the emulator")),
        *(
            pytest.param(name, marks=[needs_gpu, needs(name)])
            for name in ("torch", "cupy", "numba")
        ),
    ],
)
def test_any_buffer_on_a_stream(library):
    job(3, "any_buffer", library).succeeded().said_times(3, "is done")


@pytest.mark.skipif("SUITE_WHEEL" not in os.environ, reason="needs the wheel, in SUITE_WHEEL")
def test_a_clean_environment(tmp_path, monkeypatch):
    """The wheel and its commands, away from the checkout and with no Rust on the path."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env").succeeded()
    commands, pip = tmp_path / "env" / "bin", (sys.executable, "-m", "pip", "--python")
    run(*pip, commands / "python", "install", "--no-compile", os.environ["SUITE_WHEEL"]).succeeded()
    for source in "examples/python/ring.py", "tests/c/hello.c":
        shutil.copy(ROOT / source, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{commands}:/usr/bin:/bin")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run("symheap", "run", "-n", 4, "python", "ring.py").succeeded().said("PE 0 got [3 3 3]")
    run("oshcc", "hello.c").succeeded()
    run("oshrun", "-np", 2, "./a.out").succeeded().said("PE 1 read 100")


def test_stubs(tmp_path):
    """The type stubs have the module's functions, with the same parameters."""
    pytest.importorskip("mypy")
    (allowed := tmp_path / "allowed").write_text("symheap._native.__all__")
    stubtest = sys.executable, "-m", "mypy.stubtest", "--allowlist", allowed
    run(*stubtest, "symheap._native").succeeded()


def hang(case):
    outcome = job(3, "hangs", case)
    marks = [float(line.split()[-1]) for line in outcome.output.splitlines() if "fault at" in line]
    assert time.time() - min(marks) < 5, outcome.output
    return outcome


def test_a_deadlock_names_the_lines():
    lines = (PROGRAMS / "hangs.py").read_text().splitlines()
    site = {line.split("# ")[-1]: f"hangs.py:{number}:" for number, line in enumerate(lines, 1)}
    outcome = hang("skip").ended_with(1).said("deadlock: every thread of every PE waits")
    outcome.said("PE 0 and PE 2: barrier_all at", site["barrier"], "the world waits for PE 1")
    outcome.said("PE 1: wait_until at", site["wait"], ">= 5, and sees 2")


def test_a_thread_may_yet_act():
    hang("timer").succeeded().said_times(0, "symheap")


def test_sizes_that_differ():
    hang("sizes").ended_with(1).said("PE 0 asks for 4 elements", "PE 1 asks for 5 elements")
