"""`MasterLink`, a remote host's request-reply connection to a master, and `Target`, which parses `--connect`."""

import re
import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import zmq

from simmaster.config.addresses import HOST, Address
from simmaster.errors import ConfigError, brief
from simmaster.launch.countdown import Countdown
from simmaster.rundir import address_file
from simmaster.rundir.address_file import MasterLocation
from simmaster.wire import messages
from simmaster.wire.client import MasterEndpoint, open_dealer
from simmaster.wire.codec import WireError, loads
from simmaster.wire.endpoints import Pipes, Socket, connect
from simmaster.wire.handshakes import Monitor
from simmaster.wire.keys import ClientKeys
from simmaster.wire.remote_messages import REPLIES, Answer, Call, Offer, Reply, Request, SimulatorStatus, Terms

_Reply = TypeVar("_Reply")
_POLL_MILLISECONDS = 100
_LINGER_MILLISECONDS = 500


class LinkBroken(Exception):
    """The master has gone, or cannot be reached just now."""


class MasterLink:
    """A request-reply connection to one master. It never carries on after a disconnect, but raises `LinkBroken`.

    `check` is polled during waits, and may raise. The link is also the `SupervisedMaster` of the host's simulators.
    """

    def __init__(
        self, address: str, keys: ClientKeys | None, name: str, patience: float, check: Callable[[], None]
    ) -> None:
        self.address, self.patience = address, patience
        self.endpoint = MasterEndpoint(Pipes(*Address.parse(address).pair), keys, is_remote=True)
        self._check, self._ended = check, dict[str, int]()
        self._context: zmq.Context[Socket] = zmq.Context()
        self._dealer = open_dealer(self._context, name.encode(), keys)
        self._monitor = Monitor(self._dealer, f"the master at {address}")
        try:
            connect(self._dealer, self.endpoint.pipes.s2c)
        except zmq.ZMQError as error:
            self.close()
            raise ConfigError(f"cannot connect to {address}: {zmq.strerror(error.errno or 0)}.") from None

    def ask(self, request: Request, kind: type[_Reply]) -> _Reply:
        """Send a request and return its reply. Raise `LinkBroken`, or a `ConfigError` if the master refuses."""
        self.tell(request)
        reply = self._receive()
        while isinstance(reply, Terms) and not isinstance(request, Offer):  # It answers an earlier link's offer.
            reply = self._receive()
        if isinstance(reply, kind):
            return reply
        cause = reply.error[:1000] if isinstance(reply, messages.Refusal) else f"it sent {brief(reply)}"
        raise ConfigError(f"the master at {self.address} refused this machine: {cause}.")

    def tell(self, request: Request) -> None:
        """Send a request without waiting for a reply. It is dropped if the socket cannot take it at once."""
        with suppress(zmq.Again):
            self._dealer.send(messages.encode(request), zmq.DONTWAIT)

    def statuses(self, names: Iterable[str]) -> Mapping[str, SimulatorStatus]:
        ended, self._ended = self._ended, {}
        answer = self.ask(Call(list(names), ended), Answer)
        return {name: _status(fields) for name, fields in answer.simulators.items()}

    def dismiss(self, name: str, incarnation: int, was_killed: bool) -> None:
        self._ended[name] = incarnation

    def close(self) -> None:
        """Close the socket, allowing a moment for unsent messages to be delivered."""
        self._context.destroy(linger=_LINGER_MILLISECONDS)

    def _receive(self) -> Reply:
        countdown = Countdown(self.patience)
        while True:
            is_answered = self._dealer.poll(_POLL_MILLISECONDS)
            if self._monitor.read():
                raise LinkBroken("the connection was closed")
            if is_answered:
                break
            self._check()
            if countdown.expired():
                raise LinkBroken(f"it has been silent for {self.patience:g} s")
        try:
            return messages.parse_as(REPLIES, loads(self._dealer.recv()))
        except WireError as error:
            raise ConfigError(f"the master at {self.address} cannot be understood: {error}.") from None


def _status(fields: object) -> SimulatorStatus:
    match fields:
        case [int(incarnation), int(steps), str() | None as lost, int(episodes)]:
            return SimulatorStatus(incarnation, steps, lost, episodes)
    raise ConfigError(f"the master cannot be understood: it says {brief(fields)} of a simulator.")


class Target:
    """The value of `--connect`: a master's address or a run folder. Any other text raises `ConfigError`."""

    def __init__(self, text: str) -> None:
        path = Path(text).expanduser()
        self._text, self._folder = text, path.parent if path.name == address_file.NAME else path
        self._address: Address | None = None
        refusal = ConfigError(f"--connect must be a run folder, or like tcp://HOST:5555, not {brief(text)}.")
        if "://" in text or (re.fullmatch(rf"({HOST}):\d+|[\d.]+", text) and not path.is_dir()):
            try:
                self._address = Address.of_server(text)
            except ValueError:
                raise refusal from None
        elif not text or self._folder.is_file():
            raise refusal

    def masters(self) -> list[MasterLocation]:
        """Return the addresses to try: the one given, or those now in the run folder's `address.json`."""
        return [MasterLocation([self._address.pair[0]])] if self._address else address_file.read_masters(self._folder)

    def describe(self) -> str:
        """Return the target for a log line, noting if its folder does not exist or its host name does not resolve."""
        if self._address is None:
            return self._text if self._folder.exists() else f"{self._text}, which does not exist yet"
        try:
            socket.getaddrinfo(self._address.host.strip("[]"), None)
        except (OSError, UnicodeError):
            return f"{self._text}, whose name does not resolve yet"
        return f"{self._text}, on ports {self._address.port} and {self._address.port + 1}"
