"""The process group of the backend "symheap". Its methods are those that PyTorch calls."""

import contextlib
import itertools
import sys
import traceback
import zlib
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from .. import _native, _sites
from .._errors import AbortedError, InvalidError
from . import _collectives as calls
from . import _start
from ._collectives import operator_of
from ._engines import Engine
from ._host import HostQueue, HostWork, Steps
from ._mailbox import Message
from ._streams import Streams, StreamWork, Transfer

Tensors = Sequence[Tensor]
_BATCH = dist.batch_isend_irecv.__code__


def team_of(group: Any = None) -> int:
    """The team of a process group of this backend, by default the default group."""
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroupSymheap):
        raise InvalidError("team_of: `group` is no group of this rank with the backend symheap")
    return group.team


def _plain(tensors: Tensor | Tensors) -> list[Tensor]:
    """Unwraps the results of functional collectives, and refuses tensors that have no memory."""
    found = [tensors] if isinstance(tensors, Tensor) else [*tensors]
    for i, tensor in enumerate(found):
        if type(tensor) is Tensor:
            continue
        if isinstance(tensor, AsyncCollectiveTensor):
            found[i] = tensor.wait()
        elif tensor.numel() and not tensor.data_ptr():
            raise TypeError(f"symheap: a {type(tensor).__name__} has no memory of its own")
    return found


def _batch_of_caller() -> Any:
    """The list of `batch_isend_irecv`, which tells only PyTorch's backends where a batch ends."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(3)), 4):
        if frame.f_code is _BATCH:
            return frame.f_locals["p2p_op_list"]
    return None


def _operator(opts: Any) -> calls.Operator:
    return "sum" if opts is None else operator_of(getattr(opts, "reduceOp", opts))


class ProcessGroupSymheap(dist.ProcessGroup):  # type: ignore[misc]
    """A team of its own, with a queue for calls on CPU tensors and streams for CUDA tensors."""

    supports_splitting = supports_coalescing = False

    def __init__(self, options: Any, _: Any = None) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._store, self._name, self._description = options.store, options.group_id, ""
        store = _start.Store(options.store, options.group_rank, options.group_size)
        self._job = job = _start.Job.enter(store)
        pes, have_gpus = _start.members(store)
        self.team = _native.team_create(pes)
        self._host = HostQueue(self.team, job.watchdog, options.timeout.total_seconds())
        self._mailbox = job.mailbox(self.team, pes)
        places = {pe: place for place, pe in enumerate(self._mailbox.pes)}
        #: Each rank by its number in the mailbox, and the other way round.
        self._ranks = {places[pe]: rank for rank, pe in enumerate(pes)}
        self._places = [*self._ranks]
        self._streams: Streams | None = None
        #: The CUDA transfers of the batch that is being made, what identifies it, and its work.
        self._batch: tuple[list[Transfer], Any, StreamWork] | None = None
        #: The calls that PyTorch's coalescing manager is collecting.
        self._coalesced: list[Any] | None = None
        #: DDP's `join` passes a one-element all-reduce's work to C++, which keeps only its base.
        self._kept: deque[Any] = deque(maxlen=64)
        if have_gpus:
            self._on_gpu(torch.cuda.current_device())

    def _on_gpu(self, gpu: int) -> Streams:
        """Collective the first time."""
        if not self._streams:
            self._host.drain()
            self._streams = Streams(self.team, gpu)
            self._set_default_timeout(timedelta(seconds=self._host.limit))
        elif gpu != self._streams.gpu:
            owner = f"PE {_native.my_pe()} has GPU {self._streams.gpu}"
            raise InvalidError(f"{owner}, and a tensor is on GPU {gpu}")
        return self._streams

    def _run(self, name: str, opts: Any, outputs: Tensors, inputs: Tensors, steps: Steps) -> Any:
        """Runs or queues `steps`. Returns their `Work`, or None if they are not asynchronous."""
        tensors, is_async = [*outputs, *inputs], getattr(opts, "asyncOp", True)
        device = tensors[0].device if tensors else torch.device("cpu")
        if device.type not in ("cuda", "cpu") or any(t.device != device for t in tensors[1:]):
            places = " and ".join(sorted({str(tensor.device) for tensor in tensors}))
            raise InvalidError(f"PE {_native.my_pe()}: {name}: its tensors are on {places}")
        if device.type == "cpu":
            work = self._host.run(name, steps, [*outputs], is_async)
        else:
            streams = self._on_gpu(device.index)
            self._job.watchdog.note_cuda_call(name, tensors[0].numel())
            if not is_async:
                return streams.run(name, steps)
            work = streams.start(StreamWork([*outputs], tensors), lambda: streams.run(name, steps))
        if len(tensors) == 1 and tensors[0].numel() == 1:
            self._kept.append(work)
        if self._coalesced is not None and work is not None:
            self._coalesced.append(work)
        return work

    def _each(self, name: str, opts: Any, call: Any, sides: list[Tensors], *more: Any) -> Any:
        """Makes `call` once for each position in the lists `sides`, whose first is the output."""
        lists = [*map(_plain, sides)]

        def steps(engine: Engine) -> None:
            for tensors in zip(*lists, strict=True):
                call(engine, *tensors, *more)

        return self._run(name, opts, lists[0], lists[1] if len(lists) > 1 else (), steps)

    def _with_lists(
        self, name: str, opts: Any, call: Any, sides: list[Any], listed: int, *more: Any
    ) -> Any:
        """Like `_each`, where the side `listed` has lists. If there is a root, only it has them."""
        tensors = _plain(sides[1 - listed])
        lists = [*map(_plain, sides[listed])] or [[] for _ in tensors]
        flat = [tensor for each in lists for tensor in each]

        def steps(engine: Engine) -> None:
            for pair in zip(tensors, lists, strict=True):
                call(engine, *(pair if listed else pair[::-1]), *more)

        return self._run(name, opts, *((tensors, flat) if listed else (flat, tensors)), steps)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Any:
        return self._each("all_reduce", opts, calls.all_reduce, [tensors], _operator(opts))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        return self._each("reduce", opts, calls.reduce, [tensors], _operator(opts), opts.rootRank)

    def broadcast(self, tensors: Tensors, opts: Any = 0) -> Any:
        root = getattr(opts, "rootRank", opts)
        return self._each("broadcast", opts, calls.broadcast, [tensors], root)

    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        return self._each("all_gather", opts, calls.all_gather_tensor, [outputs, inputs])

    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        sides, call = [outputs, inputs], calls.reduce_scatter_tensor
        return self._each("reduce_scatter", opts, call, sides, _operator(opts))

    _allgather_base = allgather_into_tensor_coalesced
    _reduce_scatter_base = reduce_scatter_tensor_coalesced

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Any:
        return self._with_lists("all_gather", opts, calls.all_gather, [outputs, inputs], 0)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Any:
        return self.allgather([*zip(*outputs, strict=True)], inputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Any:
        sides, call = [outputs, inputs], calls.reduce_scatter
        return self._with_lists("reduce_scatter", opts, call, sides, 1, _operator(opts))

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Any:
        return self._with_lists("gather", opts, calls.gather, [outputs, inputs], 0, opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Any:
        return self._with_lists("scatter", opts, calls.scatter, [outputs, inputs], 1, opts.rootRank)

    def alltoall_base(
        self, output: Tensor, input: Tensor, recv: list[int], send: list[int], opts: Any = None
    ) -> Any:
        return self._each("all_to_all", opts, calls.all_to_all_single, [output, input], recv, send)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        to, sources = _plain(outputs), _plain(inputs)
        return self._run(
            "all_to_all", opts, to, sources, lambda engine: calls.all_to_all(engine, to, sources)
        )

    def barrier(self, opts: Any = None) -> Any:
        """As with NCCL, the host also waits for the current stream and the group's CUDA calls."""
        if self._streams:
            self._streams.synchronize()
        return self._run("barrier", opts, (), (), lambda engine: _native.sync(engine.team))

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Any:
        return self._transfer(True, tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Any:
        return self._transfer(False, tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Any:
        return self._transfer(False, tensors, None, tag)

    def _transfer(self, is_send: bool, tensors: Tensors, peer: int | None, tag: int) -> Any:
        (tensor,), name = _plain(tensors), "send" if is_send else "recv"
        if not (0 <= (peer or 0) < self.size() and (tensor.is_cpu or peer is not None)):
            why = "a CUDA tensor needs a source" if peer is None else f"there is no rank {peer}"
            raise InvalidError(f"PE {_native.my_pe()}: {name}: {why}")
        if peer is not None and tensor.is_cuda:
            self._job.watchdog.note_cuda_call(name, tensor.numel())
            return self._transfer_on_gpu(Transfer(is_send, tensor, peer))
        data, peers = calls.readable(tensor), self._ranks if peer is None else [self._places[peer]]

        def finish(place: int) -> int:
            calls.store(tensor, tensor if is_send else data)
            return self._ranks[place]

        envelope = zlib.crc32(self._name.encode()), tag
        message = Message(envelope, peers, calls.bytes_of(data).numpy(), _sites.caller(), finish)
        (self._mailbox.send if is_send else self._mailbox.receive)(message)
        work = HostWork(message.future, [tensor], lambda: self._host.watched(name, message.site))
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _transfer_on_gpu(self, transfer: Transfer) -> StreamWork:
        listed = _batch_of_caller() if self._coalesced is None else None
        identity = self._coalesced if listed is None else listed
        if not (self._streams or identity is not None or self.size() == 2):
            raise InvalidError(
                f"PE {_native.my_pe()}: the group's first call on CUDA tensors must be one of all "
                "ranks, unless they call `torch.cuda.set_device` before the group is made"
            )
        streams = self._on_gpu(transfer.tensor.device.index)
        if identity is None or not self._batch or self._batch[1] is not identity:
            self._batch = [], identity, StreamWork([], [])
        transfers, _, work = self._batch
        transfers.append(transfer)
        work.tensors.append(transfer.tensor)
        work.outputs.append(transfer.tensor)
        if identity is None or len(transfers) == len(listed or ()):
            self._batch = None
            streams.transfer(work, transfers, identity is not None)
        return work

    def _start_coalescing(self, device: Any) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: Any) -> Any:
        works, self._coalesced = self._coalesced or [], None
        if self._batch and self._streams:
            (transfers, _, work), self._batch = self._batch, None
            self._streams.transfer(work, transfers, True)
            works.append(work)
        return _AllOf(works)

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._host.limit = timeout.total_seconds()
        if self._streams:
            self._job.watchdog.stream_limits[self.team] = self._host.limit

    def shutdown(self) -> None:
        """Collective. After the last group, this leaves the job if the backend had joined it."""
        self._host.close()
        del self._mailbox
        self._job.watchdog.stream_limits.pop(self.team, None)
        with contextlib.suppress(AbortedError):
            try:
                if _native.is_initialized():
                    _native.team_destroy(self.team)
            finally:
                self._job.leave()

    def abort(self) -> None:
        _native.abort("aborted a process group", 1, False)
        self.shutdown()

    def _get_backend(self, device: Any) -> Any:
        return self

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu"), torch.device("cuda")]

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return "symheap"

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


class _AllOf(dist.Work):  # type: ignore[misc]
    def __init__(self, works: list[Any]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)
