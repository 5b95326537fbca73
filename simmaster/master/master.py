"""The master thread: drain the socket, call `_on_batch`, send the replies."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from simmaster.errors import brief
from simmaster.master.batch import Batch
from simmaster.master.clients import ClientTable
from simmaster.master.peers import Numbers
from simmaster.master.sockets import MasterSockets
from simmaster.wire import messages
from simmaster.wire.codec import WireError, loads
from simmaster.wire.endpoints import Pipes
from simmaster.wire.layout import ROOT, Arrays
from simmaster.wire.spaces import Spaces

log = logging.getLogger("simmaster")

_TICK_SECONDS = 0.1
_MOST_SECONDS_A_TURN = 1.0  # So that a slow hook or a suspended process expires nobody.
_WARNING_SECONDS = 5.0


class SimulatorMaster(threading.Thread):
    """Serves simulators at two ZeroMQ addresses, which it binds when constructed.

    Subclass it and override `_on_batch`. Hooks run on the master's thread, one at a time. An
    exception in one stops the master, is kept in `error` and is raised by `join()`.

    A simulator that stays silent for `timeout_seconds` after it was sent an action is lost.
    """

    def __init__(self, pipe_c2s: str, pipe_s2c: str, *, timeout_seconds: float = 60.0) -> None:
        super().__init__(name="simmaster-master", daemon=True)
        self.error: BaseException | None = None
        self.dropped_messages = 0
        self._client_table = ClientTable()
        self.__timeout = timeout_seconds
        self.__sockets = MasterSockets(Pipes(pipe_c2s, pipe_s2c))
        self.__calls: deque[Callable[[], None]] = deque()
        self.__arrived: list[Batch] = []
        self.__stopping = False
        self.__last_tick = self.__next_warning = 0.0

    # For subclasses to override.

    def _on_batch(self, batch: Batch) -> None:
        """Take all that has arrived since the last call. Answer, now or later, with `reply_batch`."""
        raise NotImplementedError(f"{type(self).__name__} must override _on_batch")

    def _on_peer_joining(self, name: bytes, spaces: Spaces) -> None:
        """A simulator has said hello. Raise `WireError` to refuse it."""

    def _on_peer_lost(self, name: bytes, clients: Numbers, reason: str) -> None:
        """A simulator has fallen silent or started again. Its clients' numbers are about to be freed."""
        log.warning("%s is lost: %s", brief(name), reason)

    # For anyone, on any thread.

    def reply_batch(self, batch: Batch, actions: ArrayLike | Mapping[str, ArrayLike]) -> None:
        """Answer the batch: `actions` has a row for each of its rows. Clients lost since then are left out."""
        by_path = actions if isinstance(actions, Mapping) else {ROOT: actions}
        arrays: Arrays = {path: np.array(rows) for path, rows in by_path.items()}
        for array in arrays.values():
            if array.shape[:1] != (len(batch),):
                raise ValueError(f"the batch has {len(batch)} rows, but the actions have shape {array.shape}")
        self._call(lambda: self.__send_actions(batch, arrays))

    def stop(self) -> None:
        """Ask the master to end. It frees its addresses as it does."""
        self.__stopping = True
        if self.ident is None:
            self.__sockets.close()
        else:
            self.__sockets.wake()

    def join(self, timeout: float | None = None) -> None:
        """Wait for the master to end, and raise the exception that ended it, if one did."""
        super().join(timeout)
        if self.error is not None and not self.is_alive():
            raise self.error

    def __enter__(self) -> Self:
        if self.ident is None:
            self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.stop()
        if error is None:
            self.join()
        else:
            super().join()

    def _call(self, function: Callable[[], None]) -> None:
        """Run `function` on the master's thread: at once if this is it, or else on its next turn."""
        if threading.current_thread() is self:
            function()
        elif not self.__stopping:
            self.__calls.append(function)
            self.__sockets.wake()

    # The loop.

    def run(self) -> None:
        """Serve until stopped."""
        self.__last_tick = time.monotonic()
        try:
            while not self.__stopping:
                self.__turn()
        except BaseException as error:
            self.error = error
        finally:
            self.__stopping = True
            self.__sockets.close()

    def __turn(self) -> None:
        for sender, data in self.__sockets.receive(_TICK_SECONDS):
            self.__handle(sender, data)
        if self.__sockets.drained:  # Nobody is late whose message is only waiting to be read.
            self.__check_deadlines()
        self.__deliver()
        for _ in range(len(self.__calls)):
            self.__calls.popleft()()

    def __handle(self, sender: bytes | None, data: bytes) -> None:
        try:
            message = messages.parse(loads(data))
            if isinstance(message, messages.Hello) and sender is not None:
                self.__welcome(sender, message)
            elif isinstance(message, messages.Pulse) and sender is None:
                if (batch := self._client_table.receive(message)) is not None:
                    self.__arrived.append(batch)
            else:
                raise WireError(f"a {type(message).__name__.lower()} message does not belong on this socket")
        except WireError as error:
            self.__drop(sender, error)

    def __welcome(self, name: bytes, hello: messages.Hello) -> None:
        admission = self._client_table.check(name, hello)
        self._on_peer_joining(name, admission.spaces)
        if name in self._client_table.peers:
            self.__lose(name, "it started again")
        self.__sockets.send(name, self._client_table.admit(name, admission))

    def __drop(self, sender: bytes | None, error: WireError) -> None:
        self.dropped_messages += 1
        if sender is not None:
            self.__sockets.send(sender, messages.encode(messages.Refusal(str(error))))
        if (now := time.monotonic()) >= self.__next_warning:
            self.__next_warning = now + _WARNING_SECONDS
            log.warning("dropped a message (%d so far): %s", self.dropped_messages, error)

    def __deliver(self) -> None:
        if self.__arrived:
            batch, self.__arrived = Batch.join(self.__arrived), []
            self._on_batch(batch)

    def __send_actions(self, batch: Batch, actions: Arrays) -> None:
        for peer, message in self._client_table.answer(batch.client, batch.serial, actions):
            self.__sockets.send(peer, message)

    def __check_deadlines(self) -> None:
        if (elapsed := time.monotonic() - self.__last_tick) >= _TICK_SECONDS:
            self.__last_tick += elapsed
            limit = self.__timeout + messages.PULSE_SECONDS
            for name in self._client_table.overdue(min(elapsed, _MOST_SECONDS_A_TURN), limit):
                self.__lose(name, f"it was silent for {self.__timeout:g} s after it was sent actions")

    def __lose(self, name: bytes, reason: str) -> None:
        self.__deliver()  # What it said before comes first.
        self._on_peer_lost(name, self._client_table.peers[name].clients, reason)
        self._client_table.remove(name)
