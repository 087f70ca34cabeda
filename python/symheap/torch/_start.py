"""Joining a job for the first process group, and leaving it after the last."""

import json
import os
from typing import Any

import torch

from .. import _job, _native
from .._errors import InvalidError
from ._mailbox import Mailbox
from ._watchdog import Watchdog


def load_kernels_eagerly() -> None:
    """Between nodes, a lazy load during a one-sided call or a wait would hold back its data."""
    variable = os.environ.get
    nodes = variable("SLURM_STEP_NUM_NODES", "1"), variable("SYMHEAP_MACHINES", "1")
    sizes = variable("WORLD_SIZE"), variable("LOCAL_WORLD_SIZE", variable("WORLD_SIZE"))
    if nodes != ("1", "1") or sizes[0] != sizes[1]:
        os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")


class Store:
    """A process group's key-value store, through which its ranks meet."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        # A store may outlive a group, and be given to the next one of the same name.
        self._prefix = f"symheap/{store.add(f'symheap/groups of {rank}', 1)}"
        self._store, self.rank, self.size = store, rank, size

    def agree(self, topic: str, value: Any, combine: Any) -> Any:
        """Collective. Returns what `combine` makes, on rank 0, of the list of all ranks' values."""
        key = f"{self._prefix}/{topic}"
        self._store.set(f"{key}/{self.rank}", json.dumps(value))
        if self.rank == 0:
            values = self._store.multi_get([f"{key}/{rank}" for rank in range(self.size)])
            self._store.set(key, json.dumps(combine([*map(json.loads, values)])))
        return json.loads(self._store.get(key))


class Job:
    """What this process's groups share."""

    current: "Job | None" = None

    def __init__(self, store: Store) -> None:
        #: Whether the backend has joined the job, and not the program.
        self._is_ours = not _native.is_initialized()
        if self._is_ours:
            _join(store)
        self.watchdog, self._groups = Watchdog(), 0
        self._mailboxes: list[Mailbox] = []

    @classmethod
    def enter(cls, store: Store) -> "Job":
        """Collective over a new group."""
        cls.current = job = cls.current or cls(store)
        job._groups += 1
        return job

    def mailbox(self, team: int, pes: list[int]) -> Mailbox:
        """Collective over `team`. Returns a mailbox that has all its `pes`."""
        if not any({*pes} <= {*known.pes} for known in self._mailboxes):
            self._mailboxes.append(Mailbox(team, pes))
        return next(known for known in self._mailboxes if {*pes} <= {*known.pes})

    def leave(self) -> None:
        """Collective over all PEs, if this was the last group."""
        self._groups -= 1
        if self._groups == 0:
            Job.current = None
            while self._mailboxes:
                self._mailboxes.pop().close()
            self.watchdog.stop()
            if self._is_ours:
                _native.finalize()


def _join(store: Store) -> None:
    """Joins the job of `symheap run` if that has the group's size, or else makes one."""
    if "SYMHEAP_JOB" in os.environ and os.environ.get("SYMHEAP_N_PES") == str(store.size):
        _native.start()
    else:
        first, nodes = store.agree("id", _native.unique_id().hex(), _job.first_and_nodes)
        _native.start_by_id(bytes.fromhex(first), store.rank, store.size, nodes)
    _job.guard_the_process()


def members(store: Store) -> tuple[list[int], bool]:
    """Collective. Returns the ranks' PEs, and whether all have chosen their GPUs."""
    own = _native.my_pe(), _native.n_pes(), _has_chosen_gpu()
    pes, sizes, chosen = zip(*store.agree("members", own, list), strict=True)
    if len({*sizes}) > 1 or len({*pes}) < store.size:
        raise InvalidError(
            f"PE {own[0]}: the group's ranks are in different jobs: the first group with the "
            "backend symheap must have all ranks that later ones have, and so must `symheap.init`"
        )
    return [*pes], store.size > 1 and all(chosen)


def _has_chosen_gpu() -> bool:
    """Whether the current GPU is the usual one. Otherwise the program may still change it."""
    if not torch.cuda.is_initialized():
        return False
    local_rank = int(os.environ.get("LOCAL_RANK", _native.my_pe()))
    return bool(torch.cuda.current_device() == local_rank % torch.cuda.device_count())
