"""The time-outs of process groups, and the report of the program's lines when a job fails."""

import atexit
import contextlib
import itertools
import sys
import threading
import time

from .. import _native, _sites
from .._errors import AbortedError, Error
from .._sites import Site

_PERIOD = 0.2
#: How many of the latest lines with CUDA calls a report shows.
_SHOWN = 6


class Watchdog:
    """Watches one job. It makes no CUDA call, so it cannot disturb the capture of a graph."""

    def __init__(self) -> None:
        #: For each thread that waits in a call on CPU tensors: since when, its limit, and the call.
        self.waits: dict[int, tuple[float, float, str, Site]] = {}
        #: The time-out of each team that has had CUDA tensors.
        self.stream_limits: dict[int, float] = {}
        #: The host does not learn which of its CUDA calls has failed, so it keeps all their lines.
        self._lines: dict[tuple[str, Site], tuple[int, int]] = {}
        self._numbers, self._pe = itertools.count(), _native.my_pe()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="symheap watchdog", daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    def note_cuda_call(self, name: str, elements: int) -> None:
        self._lines[name, _sites.caller()] = next(self._numbers), elements

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        try:
            while not self._stopped.wait(_PERIOD):
                self._check()
            _native.longest_stream_wait()
        except AbortedError:
            self._report()
        except Error:
            # The program has finalised the job.
            return

    def _check(self) -> None:
        waited, limit = _native.longest_stream_wait(), max([0, *self.stream_limits.values()])
        if 0 < limit < waited:
            _native.time_out(f"a call on CUDA tensors has passed its time-out of {limit:g} s")
        for began, limit, name, site in [*self.waits.values()]:
            if time.monotonic() - began > limit:
                call = f"{name} at {_sites.describe(site)}"
                _native.time_out(f"{call} has passed its time-out of {limit:g} s")

    def _report(self) -> None:
        latest = sorted(self._lines.copy().items(), key=lambda line: line[1])[-_SHOWN:]
        lines = "".join(
            f"\n  {name} of {elements} elements at {_sites.describe(site)}"
            for (name, site), (_, elements) in latest
        )
        with contextlib.suppress(OSError, ValueError):
            if lines:
                sys.stderr.write(f"symheap: PE {self._pe}: its latest CUDA calls were:{lines}\n")
