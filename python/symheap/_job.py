"""Joining a job, and leaving or ending it on every path by which the program can exit."""

import atexit
import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NoReturn, Self

from . import _native
from ._errors import InvalidError


class Context:
    """This process's part in a job. A `with` block finalises it, or ends the job if it raises."""

    def __init__(self) -> None:
        #: This PE's number, and the number of PEs.
        self.my_pe, self.n_pes = _native.my_pe(), _native.n_pes()
        self._is_open = True

    def finalize(self) -> None:
        """Collective. Waits for all PEs and their GPUs, and leaves the job."""
        if self._is_open:
            _native.finalize()
            self._is_open = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.finalize()
        else:
            _end_job(error)


@dataclass(frozen=True, kw_only=True)
class Tcp:
    """The TCP rendezvous of a job with no launcher. Omitted fields come from the environment."""

    #: How many nodes there are: `SYMHEAP_NODES`.
    nodes: int | None = None
    #: This node's number, from 0: `SYMHEAP_NODE_ID`.
    node_id: int | None = None
    #: The number of processes on this node, if it has several: `SYMHEAP_PES_PER_NODE`.
    pes_per_node: int | None = None
    #: The `HOST:PORT` at which node 0 listens: `SYMHEAP_SERVER`.
    server: str | None = None
    #: A secret that the job's nodes share, and nobody else knows: `SYMHEAP_SECRET`.
    secret: str | bytes | None = field(default=None, repr=False)

    def _start(self) -> None:
        numbers = self.nodes, self.node_id, self.pes_per_node
        if any(number is not None and number < 0 for number in numbers):
            raise InvalidError(f"init: `tcp` has a negative number: {self}")
        nodes, node_id, pes = (-1 if number is None else number for number in numbers)
        secret = os.fsencode(self.secret or "")
        _native.start_over_tcp(nodes, node_id, pes, self.server or "", secret)


def init(
    *,
    comm: Any = None,
    group: Any = None,
    unique_id: bytes | None = None,
    pe: int | None = None,
    n_pes: int | None = None,
    tcp: Tcp | None = None,
    device: int | Callable[[], int | None] | None = None,
) -> Context:
    """Collective. Joins a job.

    The job's PEs are the ranks of an mpi4py `comm` or of a `torch.distributed` `group`, or the
    `n_pes` processes that share a `unique_id`, or the processes that connect over `tcp`. Without
    any of these they are the launcher's processes, or else the ranks of the program's default
    process group or communicator, if it has one.

    `device` is the CUDA device number of this PE's GPU. It may also be a function that returns the
    number, which is called once the PE can query the predefined teams.
    """
    ways = sum(way is not None for way in (comm, group, unique_id, tcp))
    if ways > 1:
        raise InvalidError("init: give one of `comm`, `group`, `unique_id` and `tcp`")
    if not (unique_id is None) == (pe is None) == (n_pes is None):
        raise InvalidError("init: `unique_id`, `pe` and `n_pes` go together")
    if not ways and not _has_job():
        comm, group = _default_peers()
    if tcp is not None:
        tcp._start()
    elif unique_id is not None:
        _native.start_by_id(unique_id, pe or 0, n_pes or 0, 0)
    elif comm is not None or group is not None:
        _start_among(comm, group)
    else:
        _native.start()
    guard_the_process()
    try:
        has_kernels = any(f"symheap.{name}" in sys.modules for name in ("numba", "cute", "triton"))
        gpu = device() if callable(device) else device
        if gpu is not None or (has_kernels and _native.device_count()):
            _native.open_gpu(gpu)
        _native.ready()
    except BaseException as error:
        _end_job(error)
        raise
    return Context()


def device() -> int | None:
    """Opens this PE's GPU, and returns its CUDA device number, or None if it is emulated."""
    return _native.open_gpu(None)


def global_exit(status: int) -> NoReturn:
    """Ends the whole job with `status`."""
    _native.abort(f"called global_exit({status})", status, True)
    raise SystemExit(status)


@contextmanager
def session(
    ctx: int | None = None, *, batch: bool = False, total_ops: int | None = None
) -> Iterator[None]:
    """Runs a `with` block as a session of a context. The hints never change results."""
    _native.mark_session(ctx)
    yield
    _native.mark_session(ctx)


def _start_among(comm: Any, group: Any) -> None:
    """Every rank makes a unique id, and all use rank 0's."""
    own = _native.unique_id().hex()
    if comm is not None:
        pe, ids = comm.Get_rank(), comm.allgather(own)
    else:
        distributed = sys.modules["torch.distributed"]
        pe, ids = distributed.get_rank(group), [""] * distributed.get_world_size(group)
        distributed.all_gather_object(ids, own, group)
    first, nodes = first_and_nodes(ids)
    _native.start_by_id(bytes.fromhex(first), pe, len(ids), nodes)


def first_and_nodes(ids: list[str]) -> tuple[str, int]:
    """The first of the ranks' unique ids, in hex, and the number of nodes that their bytes name."""
    return ids[0], len({each[:32] for each in ids})


def guard_the_process() -> None:
    """Makes an uncaught exception end the job, and keeps a crash from losing output."""
    _watch_the_exit()
    _buffer_by_line()


def _has_job() -> bool:
    """Whether the library can find the job by itself, as it can under `torchrun` on one node."""
    variables = os.environ
    if variables.get("SYMHEAP_STANDALONE", "").strip().lower() in ("1", "on", "true", "yes"):
        return True
    if "TORCHELASTIC_RUN_ID" in variables and "SYMHEAP_JOB" not in variables:
        is_here = variables.get("LOCAL_WORLD_SIZE") == variables.get("WORLD_SIZE")
        return _native.is_initialized() or is_here
    launchers = "SYMHEAP_JOB", "SYMHEAP_NODES", "OMPI_COMM_WORLD_RANK", "PMIX_NAMESPACE", "PMI_FD"
    return _native.is_initialized() or any(name in variables for name in launchers)


def _default_peers() -> tuple[Any, Any]:
    mpi, distributed = sys.modules.get("mpi4py.MPI"), sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return None, distributed.group.WORLD
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        return mpi.COMM_WORLD, None
    return None, None


def _buffer_by_line() -> None:
    """Buffers by line: output goes to the launcher's pipe, and a crash would lose 8 KiB."""
    stdout = sys.stdout
    if not isinstance(stdout, io.TextIOWrapper) or stdout.closed or stdout.seekable():
        return
    if _native.n_pes() > 1 or "SYMHEAP_JOB" in os.environ:
        stdout.reconfigure(line_buffering=True)


def _end_job(error: BaseException) -> None:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        _native.abort(f"exited with status {error.code}", error.code, False)
    else:
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        _native.abort(f"raised {type(error).__name__}: {error}".removesuffix(": "), status, False)


@functools.cache
def _watch_the_exit() -> None:
    show = sys.excepthook

    def on_uncaught(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        show(kind, error, traceback)
        if not hasattr(sys, "ps1") and not sys.flags.inspect:
            _end_job(error)

    sys.excepthook = on_uncaught
    atexit.register(_native.await_kernels)
    os.register_at_fork(after_in_child=_native.note_fork)
