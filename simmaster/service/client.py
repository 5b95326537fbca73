"""`TrainerClient`, which sends jobs to the trainer service and returns futures."""

import itertools
import secrets
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, Self

import zmq

from simmaster.config.addresses import Address
from simmaster.errors import ConfigError, brief
from simmaster.files import FilePath
from simmaster.launch.countdown import Countdown
from simmaster.service import protocol
from simmaster.service.columns import for_wire, read_columns
from simmaster.service.mailbox import Mailbox
from simmaster.service.protocol import LONGEST_SECONDS, BadJob, Overdue, ServiceError, Unreachable, as_name
from simmaster.service.settings import SPACE_KEYS, read_settings
from simmaster.spaces.layout import as_numbers
from simmaster.wire.codec import MAX_MESSAGE_BYTES, WireError, compressed, dumps
from simmaster.wire.endpoints import Socket, connect, open_socket
from simmaster.wire.handshakes import Monitor, Rejected
from simmaster.wire.keys import ClientKeys

Answer = dict[str, Any]

_GREETING_SECONDS = 5.0
_TURN_MILLISECONDS = 100
_HEARTBEATS = {"heartbeat_ivl": 2_000, "heartbeat_timeout": 30_000}  # For a server that is stopped, or a cut cable.
_DEFAULT_ADDRESS = "tcp://127.0.0.1:50001"


class PendingJob(NamedTuple):
    future: Future[Answer]
    label: str
    """The prefix of the job's error messages."""
    worker_id: str
    body: bytes
    seconds: float
    deadline: float


class Link(threading.Thread):
    """A thread that holds one connection while jobs are pending. It never reconnects, so no job runs twice."""

    def __init__(self, address: str, keys: ClientKeys | None, first: PendingJob) -> None:
        super().__init__(name="simmaster-trainer-client", daemon=True)
        self._address, self._numbers, self._lock = address, itertools.count(), threading.Lock()
        self._options: dict[str, Any] = {**_HEARTBEATS, **(keys.options if keys else {})}
        self._pending: dict[int, PendingJob] = {}
        self._unsent = Mailbox[int | None]()
        self._ended = False
        self.add(first)
        self.start()

    def add(self, request: PendingJob) -> bool:
        """Queue a job, or return False if the link has ended."""
        with self._lock:
            if len(self._pending) >= protocol.MOST_UNANSWERED:
                raise ServiceError(f"the client's queue is full: it holds {protocol.MOST_UNANSWERED} jobs at most.")
            if not self._ended:
                self._pending[number := next(self._numbers)] = request
                self._unsent.put(number)
            return not self._ended

    def close(self) -> None:
        """Fail every pending job, and end the thread."""
        self._unsent.put(None)
        if threading.current_thread() is not self:
            self.join()

    def run(self) -> None:
        """Serve the connection until every future has a result or an error."""
        context: zmq.Context[Socket] = zmq.Context()
        try:
            # An identity that could be guessed could be taken, and the answers with it, once this link has gone.
            dealer = open_socket(context, zmq.DEALER, sndhwm=0, identity=secrets.token_hex().encode(), **self._options)
            self._serve(dealer, Monitor(dealer, f"the trainer service at {self._address}"))
        except Rejected as error:
            self._fail_all(Unreachable(str(error)))
        except ServiceError as error:
            self._fail_all(error)
        except (WireError, zmq.ZMQError) as error:
            self._fail_all(Unreachable(f"cannot talk to a trainer service at {self._address}: {error}."))
        except BaseException as error:
            self._fail_all(ServiceError(f"the client failed: {error!r}"))
            raise
        finally:
            context.destroy()
            self._unsent.close()

    def _serve(self, dealer: Socket, monitor: Monitor) -> None:
        connect(dealer, self._address)
        with suppress(zmq.Again):  # The server has refused the connection already.
            dealer.send(protocol.encode("hello"), zmq.DONTWAIT)
        poller, greeting, held = zmq.Poller(), Countdown(_GREETING_SECONDS), list[int | None]()
        for source in (dealer, monitor.events, self._unsent.fileno()):
            poller.register(source, zmq.POLLIN)
        welcomed = False
        while not self._end_if_idle():
            ready = dict(poller.poll(_TURN_MILLISECONDS))
            if None in (held := held + self._unsent.take()):
                raise ServiceError("the client was closed.")
            if dealer in ready:  # First, since an answer may have come just before the end or the deadline.
                self._receive(protocol.decode(dealer.recv()))
                welcomed = True
            elif (broken := monitor.read()) and welcomed:
                raise Unreachable(f"the trainer service at {self._address} has gone.")
            elif broken or (not welcomed and greeting.expired()):
                raise Unreachable(
                    f"no trainer service answers at {self._address}. Start one with `simmaster serve-trainer`."
                )
            else:
                self._expire(welcomed)
            while welcomed and held:
                self._send(dealer, held.pop(0))

    def _send(self, dealer: Socket, number: int | None) -> None:
        if number in self._pending and (left := (request := self._pending[number]).deadline - time.monotonic()) > 0:
            header = protocol.encode("job", id=number, worker_id=request.worker_id, seconds=left)
            dealer.send_multipart([header, request.body], copy=False)

    def _receive(self, message: dict[str, Any]) -> None:
        match message:
            case {"kind": str("welcome")}:
                pass
            case {"kind": str("answer"), "id": int(number), "info": dict(info), "weights": dict(weights)}:
                if request := self._pending.pop(number, None):
                    request.future.set_result({"info": info, "weights": weights})
            case {"kind": str("failure"), "id": int(number)}:
                if request := self._pending.pop(number, None):
                    request.future.set_exception(protocol.error_in(message, request.label))
            case _:
                raise WireError(str(message.get("error", "its message makes no sense")).removesuffix("."))

    def _expire(self, welcomed: bool) -> None:
        for number, request in list(self._pending.items()):
            if time.monotonic() > request.deadline:
                del self._pending[number]
                who = "the trainer service" if welcomed else "any trainer service"
                text = f"{request.label}no answer from {who} at {self._address} within {request.seconds:g} s."
                request.future.set_exception(Overdue(f"{text} The limit is timeout_seconds."))

    def _end_if_idle(self) -> bool:
        with self._lock:
            self._ended = not self._pending
            return self._ended

    def _fail_all(self, error: ServiceError) -> None:
        with self._lock:
            self._ended, requests, self._pending = True, self._pending.values(), {}
        for request in requests:
            request.future.set_exception(type(error)(f"{request.label}{error}"))


class TrainerClient:
    """A thread-safe client of `simmaster serve-trainer`. It is connected only while jobs are pending.

    A job that has no answer `timeout_seconds` after it was submitted fails. `keys` is a folder from `simmaster keygen`.
    """

    def __init__(
        self, address: str = _DEFAULT_ADDRESS, *, timeout_seconds: float = 600.0, keys: FilePath | None = None
    ) -> None:
        try:
            self._address = Address.of_server(address).pair[0]
        except ValueError:
            raise ConfigError(f"the address must be like {_DEFAULT_ADDRESS}, not {brief(address)}.") from None
        if not (isinstance(timeout_seconds, int | float) and timeout_seconds > 0):
            raise ConfigError(f"timeout_seconds must be a number above 0, not {brief(timeout_seconds)}.")
        self._seconds = min(float(timeout_seconds), LONGEST_SECONDS)
        self._keys = None if keys is None else ClientKeys.read(keys)
        self._link: Link | None = None
        self._lock = threading.Lock()

    def submit(
        self,
        worker_id: str | int,
        uid: str | int,
        rollouts: Mapping[str, Any],
        weights: Mapping[str, Any],
        config: Mapping[str, Any],
    ) -> Future[Answer]:
        """Request a PPO update of `weights`. The future gives `{"info": ..., "weights": ...}` or a `ServiceError`.

        A worker does its jobs in order, and keeps Adam's state for each `uid`. `config` has `observation_space`,
        `action_space` and any of PPO's keys. All three are copied before this returns.
        """
        future, label = Future[Answer](), f"the job for {brief(uid)} failed: "
        future.set_running_or_notify_cancel()
        try:
            body, deadline = _encode(uid, rollouts, weights, config), time.monotonic() + self._seconds
            request = PendingJob(future, label, as_name(worker_id, "worker_id"), body, self._seconds, deadline)
            with self._lock:
                if not (self._link and self._link.is_alive() and self._link.add(request)):  # No fork has its thread.
                    self._link = Link(self._address, self._keys, request)
        except ServiceError as error:
            future.set_exception(type(error)(f"{label}{error}"))
        return future

    def close(self) -> None:
        """Fail every pending job's future, and disconnect. The service may still run those jobs."""
        if self._link is not None:
            self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _encode(uid: object, rollouts: object, weights: object, config: Any) -> bytes:
    """Check a job and encode it as plain data. The server checks it all again."""
    settings, spaces = read_settings(config)
    if not isinstance(weights, Mapping):
        raise BadJob(f"the weights are {brief(weights)}, not a dict of arrays.")
    arrays = {str(name): as_numbers(weight) for name, weight in weights.items()}
    for name in weights:
        if arrays[str(name)] is None:
            raise BadJob(f"the weight {brief(name)} is {brief(weights[name])}, not a NumPy array or numbers.")
    plain = {key: value for key, value in settings if key in settings.model_fields_set}
    plain |= dict(zip(SPACE_KEYS, spaces.describe().values(), strict=True))
    plain["policy"] = settings.policy.model_dump(exclude_unset=True)
    job = {"uid": as_name(uid, "uid"), "rollouts": for_wire(read_columns(rollouts, spaces), spaces)}
    try:
        body = dumps(job | {"weights": arrays, "config": plain}, compress=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise BadJob(f"{error}.") from None
    if len(body) > MAX_MESSAGE_BYTES:
        raise BadJob(f"it has {len(body):,} bytes, over the limit of {MAX_MESSAGE_BYTES:,}. Send fewer rows at once.")
    return compressed(body)
