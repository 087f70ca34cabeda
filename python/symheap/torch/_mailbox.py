"""Tagged sends and receives of CPU tensors, on puts with a signal.

Each member has a slot for each sender, which holds a header and one piece of a message. The sender
fills it again once the receiver has counted it as freed. One thread moves all messages.
"""

import atexit
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import _memory, _native, _sites
from .._constants import ComparisonType, SignalOp

_ADD = SignalOp.SIGNAL_ADD
#: The signals of a piece: one for its header, and one for its data.
_SIGNALS = 2

#: A group's team, as a number that is the same on all its members, and a tag.
Envelope = tuple[int, int]


@dataclass(eq=False)
class Message:
    envelope: Envelope
    #: The members that it is for, or may come from.
    peers: Collection[int]
    data: Any
    site: _sites.Site
    #: Called with the peer once the data has moved. It returns the result of `future`.
    finish: Callable[[int], Any] = int
    moved: int = 0
    future: Future[Any] = field(default_factory=Future)


class Mailbox:
    def __init__(self, team: int, pes: list[int]) -> None:
        """Collective over `team`, whose members are `pes`."""
        count = len(pes)
        self.pes, self._rank = pes, _native.team_my_pe(team)
        self._piece = min(max((8 << 20) // count, 4 << 10), 1 << 20)
        self._slots = _memory.empty((count, self._piece), "uint8", space="host", team=team)
        self._headers = _memory.empty((count, 3), "int64", space="host", team=team)
        # The signals from each member, the pieces that each has freed, and this PE's doorbell.
        self._words = _memory.zeros(2 * count + 1, "uint64", space="host", team=team)
        self._pieces_sent, self._pieces_taken = [0] * count, [0] * count
        self._sends: defaultdict[int, deque[Message]] = defaultdict(deque)
        self._receives: list[Message] = []
        #: Messages that no receive has asked for, and the unfinished message of each sender.
        self._unexpected: list[Message] = []
        self._arriving: dict[int, Message] = {}
        self._posted, self._is_open = threading.Condition(), True
        self._thread: threading.Thread | None = None

    def send(self, message: Message) -> None:
        with self._posted:
            self._sends[next(iter(message.peers))].append(message)
            self._wake()

    def receive(self, message: Message) -> None:
        with self._posted:
            self._receives.append(message)
            self._wake()

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._thread:
            with self._posted:
                self._is_open = False
                if self._thread.is_alive() and _native.is_initialized():
                    self._ring()
            self._thread.join()

    def _wake(self) -> None:
        if not self._thread or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._serve, name="symheap mailbox", daemon=True)
            self._thread.start()
            atexit.register(self.close)
        self._ring()

    def _ring(self) -> None:
        self._posted.notify()
        # The word is only compared with its last value, and the lock orders its writers.
        np.asarray(self._words)[-1] += 1

    def _pending(self) -> list[Message]:
        sends = [message for queue in self._sends.values() for message in queue]
        arriving = [each for each in self._arriving.values() if each.future.running()]
        return [*self._receives, *arriving, *sends]

    def _serve(self) -> None:
        try:
            while True:
                with self._posted:
                    self._posted.wait_for(lambda: self._pending() or not self._is_open)
                    if not self._is_open:
                        raise RuntimeError("symheap: the process group has been destroyed")
                    seen = np.asarray(self._words).tolist()
                    finished = self._send_pieces(seen) + self._take_pieces(seen)
                    pending = self._pending()
                # A future's callbacks may post messages.
                for message, peer in finished:
                    message.future.set_result(message.finish(peer))
                if pending and not finished:
                    _sites.act_for(pending[0].site)
                    _native.wait_until_any(self._words, ComparisonType.CMP_NE, seen)
        except BaseException as error:
            with self._posted:
                for message in self._pending():
                    message.future.set_exception(error)
                for messages in self._sends, self._receives, self._arriving:
                    messages.clear()

    def _send_pieces(self, seen: list[int]) -> list[tuple[Message, int]]:
        finished, own = [], self._rank
        for peer, queue in self._sends.items():
            if not queue or seen[len(self.pes) + peer] != self._pieces_sent[peer]:
                continue
            message, signal = queue[0], (self._words[own:], 1, _ADD, self.pes[peer])
            piece = message.data[message.moved : message.moved + self._piece]
            header = np.array([*message.envelope, len(message.data)], "int64")
            _native.put_signal(self._slots[own], piece, *signal)
            _native.put_signal(self._headers[own], header, *signal)
            self._pieces_sent[peer] += 1
            message.moved += len(piece)
            if message.moved == len(message.data):
                finished.append((queue.popleft(), peer))
        return finished

    def _match(self, envelope: Envelope, peer: int) -> Message | None:
        """The first receive that takes such a message."""
        return next((r for r in self._receives if r.envelope == envelope and peer in r.peers), None)

    def _take_pieces(self, seen: list[int]) -> list[tuple[Message, int]]:
        finished = self._deliver_unexpected()
        for peer, taken in enumerate(self._pieces_taken):
            is_wanted = peer in self._arriving or any(peer in r.peers for r in self._receives)
            if seen[peer] != _SIGNALS * (taken + 1) or not is_wanted:
                continue
            # Unlike NumPy's read of the signal, this one acquires the piece.
            _native.signal_fetch(self._words[peer:])
            message = self._arriving[peer] = self._arriving.get(peer) or self._begin(peer)
            piece = message.data[message.moved : message.moved + self._piece]
            piece[:] = np.asarray(self._slots[peer])[: len(piece)]
            self._pieces_taken[peer] += 1
            _native.signal_op(self._words[len(self.pes) + self._rank :], 1, _ADD, self.pes[peer])
            message.moved += len(piece)
            if message.moved < len(message.data):
                continue
            if self._arriving.pop(peer).future.running():
                finished.append((message, peer))
            else:
                self._unexpected.append(message)
                finished += self._deliver_unexpected()
        return finished

    def _begin(self, peer: int) -> Message:
        """Returns the receive of the message that begins in a slot, or else a buffer for it."""
        group, tag, size = np.asarray(self._headers[peer]).tolist()
        receive = self._match((group, tag), peer)
        if not receive or len(receive.data) != size:
            return Message((group, tag), [peer], np.empty(size, "uint8"), _sites.caller())
        self._receives.remove(receive)
        receive.future.set_running_or_notify_cancel()
        return receive

    def _deliver_unexpected(self) -> list[tuple[Message, int]]:
        finished = []
        for message in [*self._unexpected]:
            (peer,), size = message.peers, len(message.data)
            if receive := self._match(message.envelope, peer):
                self._receives.remove(receive)
                if size == len(receive.data):
                    self._unexpected.remove(message)
                    receive.data[:] = message.data
                    finished.append((receive, peer))
                else:
                    # The message stays, for a receive of the right size.
                    sizes = f"has sent {size} bytes, and the tensor has {len(receive.data)}"
                    error = f"symheap: PE {self.pes[self._rank]}: PE {self.pes[peer]} {sizes}"
                    receive.future.set_exception(ValueError(error))
        return finished
