"""`SimulatorMaster`: the base class that users subclass to receive simulators' states and reply with actions."""

import atexit
import copy
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from traceback import format_stack
from types import TracebackType
from typing import Any, Self

from numpy.typing import ArrayLike

from simmaster.config.addresses import is_private
from simmaster.errors import ConfigError, brief, brief_name, explain
from simmaster.files import FilePath
from simmaster.master.batch import Batch
from simmaster.master.clients import ExpectedSpaces
from simmaster.master.connection import Connection
from simmaster.master.hooks import ClientHooks
from simmaster.master.remote_hosts import refuse_remote_hosts
from simmaster.master.server import Server
from simmaster.master.sockets import MasterSockets
from simmaster.spaces.description import Spaces
from simmaster.spaces.nests import flatten, row_of
from simmaster.wire.codec import loads
from simmaster.wire.endpoints import Pipes
from simmaster.wire.keys import MasterKeys
from simmaster.wire.plain import Request

log = logging.getLogger("simmaster")

EXIT_SECONDS = 2.0
"""How long a thread gets to end at exit. One that is inside torch when Python shuts down aborts the process."""


class SimulatorMaster(ClientHooks, threading.Thread):
    """A thread that serves simulators at two ZeroMQ addresses, which it binds when constructed.

    Override `_on_state` and `_on_episode_over`; or `_process_msg`; or, for speed, `_on_batch`.
    Hooks run on the master's thread, one at a time. An exception in one stops the master, is kept
    in `error` and is raised by `join()`. `docs/subclassing.md` is the guide.

    A client that stays silent for `timeout_seconds` after it was sent an action is lost. With `spaces`,
    (observation space, action space), a state that does not fit is dropped and reaches no hook.
    For environments with several agents, `spaces` maps each `Batch.policy` to such a pair.

    An address that other machines can reach needs `keys`, a folder from `simmaster keygen`, or else `insecure`.
    """

    unanswered_seconds = 5.0
    """A state that has had no reply for this long gets a warning, as does a hook that holds up the end of `with`."""

    def __init__(
        self,
        pipe_c2s: str,
        pipe_s2c: str,
        *,
        timeout_seconds: float = 60.0,
        spaces: tuple[Any, Any] | Mapping[str, tuple[Any, Any]] | None = None,
        keys: FilePath | MasterKeys | None = None,
        insecure: bool = False,
    ) -> None:
        for address in (pipe_c2s, pipe_s2c):
            if keys is None and not insecure and not is_private(address):
                raise ConfigError(
                    f"anyone who can reach {address} could feed this master. Use 127.0.0.1, or pass keys=, a folder "
                    "from `simmaster keygen`; or on a network that you trust, insecure=True."
                )
        if keys is not None and not isinstance(keys, MasterKeys):
            keys = MasterKeys.read(keys)
        expected: ExpectedSpaces = None
        if spaces:
            expected = {k: Spaces(*v) for k, v in spaces.items()} if isinstance(spaces, Mapping) else Spaces(*spaces)
        threading.Thread.__init__(self, name="simmaster-master", daemon=True)
        ClientHooks.__init__(self)
        self.error: BaseException | None = None
        self.send_queue = _SendQueue(self)
        self.__sockets = MasterSockets(Pipes(pipe_c2s, pipe_s2c), keys)
        batch_plain = type(self)._on_batch is not SimulatorMaster._on_batch
        self._wire = Server(self.__sockets, self, timeout_seconds, batch_plain, expected)
        refuse_remote_hosts(self._wire, "this master is a subclass of SimulatorMaster, with no experiment")
        self.__calls: deque[Callable[[], object]] = deque()
        self.__stopping = False

    # For subclasses to override, beside the per-client hooks.

    def _on_batch(self, batch: Batch) -> None:
        """Override this to answer all new states at once with `reply_batch`. The default calls per-client hooks."""
        ended, acted, asks, rewards = (c.tolist() for c in (batch.ended, batch.acted, batch.needs_action, batch.reward))
        for row, ident in enumerate(self.idents(batch)):
            if self.__stopping:
                return
            client = self.clients[ident]
            if ended[row]:
                final = row_of(batch.final_observation, row) if batch.final_observation else None
                truncated = bool(batch.truncated[row] and not batch.terminated[row])
                self._deliver_ending(client, rewards[row], truncated, final)
            if asks[row]:
                client.action_mask = None if batch.action_mask is None else batch.action_mask[row]
                reward = rewards[row] if acted[row] and not ended[row] else None
                self._deliver_state(client, row_of(batch.observation, row), reward)

    def _window_sample(self, ident: bytes, idx: int, weight: float, value: float, gaelam: float) -> None:
        """Called when a client asks, in a `feed` message, for its step `idx` to be replayed. The default warns."""
        self._wire.warn("ignored a feed from %s: this master has no _window_sample", brief_name(ident))

    # For anyone, on any thread.

    def reply(self, ident: Any, action: Any) -> None:
        """Send an action to one client. If `ident` is its `ClientState`, a late reply to a lost client is dropped."""
        if isinstance(ident, (bytes, str)):
            client = self.clients.get(ident.encode() if isinstance(ident, str) else ident)
            if client is None:
                self._wire.warn("a reply to %s was dropped: there is no such client now", brief_name(ident))
                return
        elif hasattr(ident, "ident"):
            client = ident
        else:
            raise TypeError(f"reply takes an ident or a ClientState, not {brief(ident)}. idents(batch) gives idents.")
        if threading.get_ident() == self.ident:
            self.__reply(client, action)
        else:  # The caller may reuse its buffer before the master's turn comes.
            self.call_soon(partial(self.__reply, client, copy.deepcopy(action)))

    def reply_batch(self, batch: Batch, actions: ArrayLike | Mapping[str, ArrayLike]) -> None:
        """Send an action for each row of a batch. Rows that need none, or whose clients are lost, are skipped."""
        arrays = flatten(actions)
        for array in arrays.values():
            if array.shape[:1] != (len(batch),):
                raise ValueError(f"the batch has {len(batch)} rows, but the actions have shape {array.shape}")
        if threading.get_ident() == self.ident:
            self._wire.reply_batch(batch, arrays)
        else:
            self.call_soon(partial(self._wire.reply_batch, batch, arrays))

    def call_soon(self, function: Callable[[], object]) -> None:
        """Schedule `function` on the master's thread, between hooks. It is ignored once the master is stopping."""
        if not self.__stopping:
            self.__calls.append(function)
            self.__sockets.wake()

    def idents(self, batch: Batch) -> list[bytes]:
        """Return the name of each row's client. Call it from `_on_batch`, before any of them can be lost."""
        return [self._wire.table.idents[client] for client in batch.client.tolist()]

    @property
    def dropped_messages(self) -> int:
        """The number of invalid messages that have been dropped so far."""
        return self._wire.dropped

    @property
    def stopping(self) -> bool:
        """Whether the master has been asked to stop, or has failed. A hook that waits should give up then."""
        return self.__stopping

    def stop(self) -> None:
        """Ask the master to close its sockets and end once the current hook returns. This does not wait."""
        self.__stopping = True
        if self.ident is None:
            self.__sockets.close()
        else:
            self.__sockets.stop_receiving()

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
        super().join(self.unanswered_seconds)
        if self.is_alive() and (frame := sys._current_frames().get(self.ident or 0)):
            advice = "the master cannot end until its hook returns. One that waits should give up once self.stopping"
            log.warning("%s is true. It is here:\n%s", advice, "".join(format_stack(frame, 4)).rstrip())
        if error is None:
            self.join()
        else:
            super().join()

    def start(self) -> None:
        """Start the thread, unless it is already running, as it is inside a `with` block."""
        if not self.is_alive():
            atexit.register(self.__end_at_exit)
            super().start()

    def run(self) -> None:
        """Serve until stopped: handle the messages that have come, and then the calls from `call_soon`."""
        try:
            while not self.__stopping:
                self._wire.turn(self.unanswered_seconds)
                for _ in range(len(self.__calls)):
                    self.__calls.popleft()()
        except BaseException as error:
            self.error = error
            self._report_error(error)
        finally:
            self.__stopping = True
            self.__sockets.close()
            atexit.unregister(self.__end_at_exit)

    def __end_at_exit(self) -> None:
        self.stop()
        threading.Thread.join(self, EXIT_SECONDS)

    def _report_error(self, error: BaseException) -> None:
        """Log the error at once, since a caller who waits on a queue of their own may never reach `join`."""
        log.error("the master has stopped: %s", explain(error))

    # For the server to call.

    def _connection_admitted(self, connection: Connection) -> None:
        for number in connection.clients.tolist():
            self._enter_client(self._wire.table.idents[number])

    def _after_batches(self) -> None:
        """Called after each round of `_on_batch` calls, and ten times a second if nothing arrives."""

    def _take_request(self, request: Request, acted: bool, mask: Any) -> None:
        client = self.clients[request.ident]
        reward = (request.reward or 0.0) if acted else None
        client.action_mask, client.info = mask, request.info
        if request.is_over and reward is not None:
            self._deliver_ending(client, reward, request.truncated, None if request.restarts else request.state)
            reward = None
        if not request.is_last:
            self._deliver_state(client, request.state, reward)

    def _connection_removed(self, connection: Connection, reason: str) -> None:
        if reason and connection.name not in self._wire.table.reserved:  # The supervisor reports on reserved ones.
            self._wire.warn("%s is lost: %s", brief_name(connection.name), reason)
        for number in connection.clients.tolist():
            self._leave_client(self._wire.table.idents[number])

    def __reply(self, client: Any, action: Any) -> None:
        ident = client.ident
        if self.clients.get(ident) is client and ident in self._wire.table.places:
            self._wire.reply(ident, action)


class _SendQueue:
    """tensorpack's `send_queue`. Each item is sent at once, so the queue is never full."""

    def __init__(self, master: SimulatorMaster) -> None:
        self._master = master

    def put(self, item: Sequence[Any], block: bool = True, timeout: float | None = None) -> None:
        ident, payload = item
        if not isinstance(payload, bytes):
            raise TypeError(f"send_queue takes [ident, dumps(action)], but the action is a bare {brief(payload)}")
        self._master.reply(ident, loads(payload))

    put_nowait = put
