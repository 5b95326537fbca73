"""A lender's connection to one master."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TypeVar

import zmq

from simmaster.config.addresses import Address
from simmaster.errors import ConfigError, brief
from simmaster.launch.countdown import Countdown
from simmaster.master.roll import Presence
from simmaster.wire import loans, messages
from simmaster.wire.codec import WireError, loads
from simmaster.wire.endpoints import Pipes, Socket, connect
from simmaster.wire.handshakes import Monitor
from simmaster.wire.keys import ClientKeys
from simmaster.wire.line import Uplink, open_dealer

_Reply = TypeVar("_Reply")
_LOOK_MILLISECONDS = 100
_PARTING_MILLISECONDS = 500


class LinkBroken(Exception):
    """The master has gone, or cannot be reached just now."""


class MasterLink:
    """It lasts for one unbroken connection, so all its replies are from the same master.

    `check` is called while it waits, and may raise. It is also the `Witness` of the lender's simulators.
    """

    def __init__(
        self, address: str, keys: ClientKeys | None, name: str, patience: float, check: Callable[[], None]
    ) -> None:
        self.address, self.patience = address, patience
        self.uplink = Uplink(Pipes(*Address.parse(address).pair), keys, is_remote=True)
        self._check, self._ended = check, dict[str, int]()
        self._context: zmq.Context[Socket] = zmq.Context()
        self._dealer = open_dealer(self._context, name.encode(), keys)
        self._monitor = Monitor(self._dealer, f"the master at {address}")
        try:
            connect(self._dealer, self.uplink.pipes.s2c)
        except zmq.ZMQError as error:
            self.close()
            raise ConfigError(f"cannot connect to {address}: {zmq.strerror(error.errno or 0)}.") from None

    def ask(self, request: loans.Request, kind: type[_Reply]) -> _Reply:
        """The reply to a request. Raises `LinkBroken`, or a `ConfigError` if the master refuses."""
        self.tell(request)
        reply = self._receive()
        while isinstance(reply, loans.Terms) and not isinstance(request, loans.Offer):  # For an earlier link's offer.
            reply = self._receive()
        if isinstance(reply, kind):
            return reply
        cause = reply.error[:1000] if isinstance(reply, messages.Refusal) else f"it sent {brief(reply)}"
        raise ConfigError(f"the master at {self.address} refused this machine: {cause}.")

    def tell(self, request: loans.Request) -> None:
        """Send a request that has no reply. If it cannot go, it is dropped."""
        with suppress(zmq.Again):
            self._dealer.send(messages.encode(request), zmq.DONTWAIT)

    def roll_call(self, names: Iterable[str]) -> Mapping[str, Presence]:
        """See `Witness`."""
        ended, self._ended = self._ended, {}
        answer = self.ask(loans.Call(list(names), ended), loans.Answer)
        return {name: _presence(fields) for name, fields in answer.simulators.items()}

    def dismiss(self, name: str, incarnation: int) -> None:
        """See `Witness`."""
        self._ended[name] = incarnation

    def close(self) -> None:
        """Close the socket, after a moment for a last message to leave."""
        self._context.destroy(linger=_PARTING_MILLISECONDS)

    def _receive(self) -> loans.Reply:
        countdown = Countdown(self.patience)
        while True:
            is_answered = self._dealer.poll(_LOOK_MILLISECONDS)
            if self._monitor.read():
                raise LinkBroken("the connection was closed")
            if is_answered:
                break
            self._check()
            if countdown.expired():
                raise LinkBroken(f"it has been silent for {self.patience:g} s")
        try:
            return messages.parse_as(loans.REPLIES, loads(self._dealer.recv()))
        except WireError as error:
            raise ConfigError(f"the master at {self.address} cannot be understood: {error}.") from None


def _presence(fields: object) -> Presence:
    match fields:
        case [int(incarnation), int(steps), str() | None as lost, int(episodes)]:
            return Presence(incarnation, steps, lost, episodes)
    raise ConfigError(f"the master cannot be understood: it says {brief(fields)} of a simulator.")
