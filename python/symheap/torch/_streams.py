"""Queueing a group's calls on CUDA tensors, with the stream semantics of PyTorch's NCCL backend."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import Work

from .. import _native
from ._collectives import bytes_of, readable, store
from ._engines import OnStream
from ._host import Steps, run_steps


class Transfer(NamedTuple):
    is_send: bool
    tensor: Tensor
    peer: int


class StreamWork(Work):  # type: ignore[misc]
    """A call on one of the group's own streams. It keeps its tensors until it is waited for."""

    def __init__(self, outputs: list[Tensor], tensors: list[Tensor]) -> None:
        super().__init__()
        self.outputs, self.tensors = outputs, tensors
        self.stream: Any = None
        self.event = torch.cuda.Event()

    def __del__(self) -> None:
        for tensor in self.tensors if self.stream else ():
            if tensor.layout is torch.strided:
                tensor.record_stream(self.stream)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Makes the current stream wait for the call."""
        self.event.wait(torch.cuda.current_stream(self.stream.device))
        self.tensors = []
        return True

    def is_completed(self) -> bool:
        return bool(self.event.query())

    def result(self) -> list[Tensor]:
        return self.outputs

    def get_future(self) -> Any:
        future = torch.futures.Future(devices=[self.stream.device])
        with self.stream:
            future.set_result(self.outputs)
        return future


class Streams:
    def __init__(self, team: int, gpu: int) -> None:
        """Collective. Connects the members' GPUs."""
        _native.open_gpu(gpu)
        self.gpu, self._engine = gpu, OnStream(team)
        #: By purpose: None for collectives and batches, and else a direction and a peer.
        self._own: dict[tuple[bool, int] | None, Any] = defaultdict(
            lambda: torch.cuda.Stream(gpu, priority=-1)
        )
        #: The stream of the latest collective.
        self._latest = torch.cuda.current_stream(gpu)
        self._engine.stream = self._latest.cuda_stream
        _native.sync(team, stream=self._engine.stream)

    def run(self, name: str, steps: Steps) -> None:
        """Queues collectives on the current stream."""
        handle = torch._C._cuda_getCurrentRawStream(self.gpu)
        if handle != self._engine.stream:
            current = torch.cuda.current_stream(self.gpu)
            # The library orders a team's calls on different streams, but not within a graph.
            if torch.cuda.is_current_stream_capturing() and _is_capturing(self._latest):
                current.wait_stream(self._latest)
            self._latest, self._engine.stream = current, handle
        run_steps(self._engine, name, steps)

    def start(
        self, work: StreamWork, queue: Callable[[], None], purpose: tuple[bool, int] | None = None
    ) -> StreamWork:
        """Calls `queue` on one of the group's streams, which first waits for the current one."""
        own, current = self._own[purpose], torch.cuda.current_stream(self.gpu)
        work.event.record(current)
        work.event.wait(own)
        work.stream = own
        with own:
            queue()
        work.event.record(own)
        return work

    def transfer(self, work: StreamWork, transfers: Sequence[Transfer], is_batch: bool) -> None:
        """Queues sends and receives. Those that are no batch do not wait for other peers."""
        purpose = None if is_batch else (transfers[0].is_send, transfers[0].peer)
        self.start(work, lambda: self._exchange(transfers), purpose)

    def _exchange(self, transfers: Sequence[Transfer]) -> None:
        """In round k a rank sends to rank + k and receives from rank - k, so no cycle can wait."""
        team, size, rank = self._engine.team, self._engine.size, self._engine.rank
        rounds: defaultdict[int, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for is_send, tensor, peer in transfers:
            rounds[(peer - rank if is_send else rank - peer) % size][is_send].append(tensor)
        stream = torch._C._cuda_getCurrentRawStream(self.gpu)
        for k, (outputs, inputs) in sorted(rounds.items()):
            to, source = (rank + k) % size, (rank - k) % size
            for output, tensor in itertools.zip_longest(outputs, inputs):
                if output is None:
                    _native.send(team, bytes_of(readable(tensor)), to, stream=stream)
                    continue
                dst = bytes_of(result := readable(output))
                if tensor is None:
                    _native.recv(team, dst, source, stream=stream)
                else:
                    _native.sendrecv(
                        team, dst, bytes_of(readable(tensor)), source, to, stream=stream
                    )
                store(output, result)

    def synchronize(self) -> None:
        """Waits on the host for the current stream, and for the group's collectives."""
        for stream in torch.cuda.current_stream(self.gpu), self._latest:
            _native.synchronize(stream)


def _is_capturing(stream: Any) -> bool:
    with torch.cuda.stream(stream):
        return bool(torch.cuda.is_current_stream_capturing())
