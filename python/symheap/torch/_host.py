"""Running a group's collectives on CPU tensors in order, the asynchronous ones on a thread."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work

from .. import _native, _sites
from .._sites import Site
from ._engines import Engine, Staged
from ._watchdog import Watchdog

#: Makes one or more collectives with an engine.
Steps = Callable[[Engine], None]


def run_steps(engine: Engine, name: str, steps: Steps) -> None:
    """If the arguments are wrong on this rank only, the others must not pair with its next call."""
    try:
        steps(engine)
    except Exception as error:
        if type(error) in (TypeError, ValueError) and not str(error).startswith("PE "):
            error.args = (f"PE {_native.my_pe()}: {name}: {error}",)
        _native.refuse(error, name, "barrier", engine.team, stream=engine.stream)
        raise


class HostWork(Work):  # type: ignore[misc]
    """A call on CPU tensors. The result of its `future` is the source rank of a receive."""

    def __init__(
        self, future: futures.Future[Any], outputs: list[Tensor], watch: Callable[[], Any]
    ) -> None:
        super().__init__()
        self._future, self._outputs, self._watch = future, outputs, watch

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        with self._watch():
            if not futures.wait([self._future], seconds).done:
                raise RuntimeError(f"symheap: the call has not completed within {seconds} s")
        self._future.result()
        return True

    def is_completed(self) -> bool:
        return self._future.done()

    def result(self) -> list[Tensor]:
        return self._outputs

    def _source_rank(self) -> int:
        return int(self._future.result())

    def get_future(self) -> Any:
        promise = torch.futures.Future()

        def keep(done: futures.Future[Any]) -> None:
            error = done.exception()
            promise.set_exception(error) if error else promise.set_result(self._outputs)

        self._future.add_done_callback(keep)
        return promise


class HostQueue:
    def __init__(self, team: int, watchdog: Watchdog, limit: float) -> None:
        self._team, self._watchdog, self.limit = team, watchdog, limit
        self._engine: Staged | None = None
        self._thread = futures.ThreadPoolExecutor(1, "symheap collectives")
        self._worker: int | None = None
        self._latest: futures.Future[None] | None = None

    @contextmanager
    def watched(self, name: str, site: Site) -> Iterator[None]:
        """Applies the group's time-out to a `with` block."""
        thread, waits = threading.get_ident(), self._watchdog.waits
        waits[thread] = time.monotonic(), self.limit, name, site
        try:
            yield
        finally:
            waits.pop(thread, None)

    def _run(self, name: str, site: Site, steps: Steps) -> None:
        with self.watched(name, site):
            # A subgroup's host memory slows the PE's kernels, so it waits until it is needed.
            self._engine = self._engine or Staged(self._team)
            run_steps(self._engine, name, steps)

    def _run_queued(self, name: str, site: Site, steps: Steps) -> None:
        self._worker = threading.get_ident()
        _sites.act_for(site)
        with torch.inference_mode():
            self._run(name, site, steps)

    def run(self, name: str, steps: Steps, outputs: list[Tensor], is_async: bool) -> Any:
        site = _sites.caller()
        if is_async and threading.get_ident() != self._worker:
            self._latest = future = self._thread.submit(self._run_queued, name, site, steps)
        else:
            self.drain()
            self._run(name, site, steps)
            if not is_async:
                return None
            # A future's callback has made the call, and may wait for it on this thread.
            future = futures.Future()
            future.set_result(None)
        return HostWork(future, outputs, lambda: self.watched(name, site))

    def drain(self) -> None:
        """Waits for the asynchronous calls so far."""
        if self._latest and threading.get_ident() != self._worker:
            futures.wait([self._latest])
            self._latest = None

    def close(self) -> None:
        self._thread.shutdown()
        self._engine = None
