"""A simulator: groups of environments behind a PUSH and a DEALER.

It steps whichever group has its actions, so one group's emulation hides another's round trip.
"""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import zmq

from simmaster.envs.building import AnyGroup, build_group, load_states, take_states
from simmaster.envs.group import Experiment
from simmaster.envs.multiagent.group import GamesGroup
from simmaster.errors import SimmasterError
from simmaster.launch.allocator import freed_memory_kept
from simmaster.launch.bootstrap import end_if_asked
from simmaster.wire import messages
from simmaster.wire.client import ClientSockets, MasterEndpoint
from simmaster.wire.codec import loads

# Where cores are short, the one master and the one learner go first: everything else waits on them.
NICENESS = 5


class Simulator:
    """Builds the environments numbered in `groups` and says hello. Call `turn` to keep it going."""

    def __init__(
        self,
        name: str,
        endpoint: MasterEndpoint,
        experiment: Experiment,
        groups: Sequence[Sequence[int]],
        incarnation: int = 0,
    ) -> None:
        self._identity, self._incarnation = name.encode(), incarnation
        self._numbers = groups
        self._welcome: messages.Welcome | None = None
        self._listening, self._last_sent = False, 0.0
        with ExitStack() as resources:
            self._groups = [
                resources.enter_context(closing(build_group(experiment, numbers, incarnation, self._pulse)))
                for numbers in groups
            ]
            hello = messages.Hello(incarnation, [list(numbers) for numbers in groups], *_describe(self._groups))
            # After the hello the limit on one reset applies. A vector's first is many.
            early = [group.reset() if group.is_vector else None for group in self._groups]
            context: zmq.Context[Any] = zmq.Context()
            resources.callback(context.destroy)
            self._sockets = ClientSockets(context, endpoint, self._identity)
            # The hello goes by the DEALER: once it is answered, the master has a route for its replies.
            self._sockets.greet(messages.encode(hello))
            self._listening = True
            self._first_states = [fields or group.reset() for fields, group in zip(early, self._groups, strict=True)]
            self._resources = resources.pop_all()

    def turn(self, seconds: float) -> None:
        """Wait up to `seconds` for one message from the master, and act on it."""
        if self._welcome is None or not self._first_states:
            self._receive(seconds)
        if self._welcome is not None and self._first_states:
            self._begin(self._welcome)

    def close(self) -> None:
        """Close the sockets and the environments."""
        self._resources.close()

    def _receive(self, seconds: float) -> None:
        if (data := self._sockets.receive(seconds)) is None:
            return
        match messages.parse(loads(data)):
            case messages.Actions(incarnation=self._incarnation) as actions:
                self._set_params(actions.params)
                group = self._groups[actions.group]
                if actions.sequence == group.steps:
                    self._last_sent = began = time.monotonic()
                    fields = group.step(actions.action)
                    self._send_states(actions.group, {**fields, "seconds": time.monotonic() - began})
            case messages.Welcome(incarnation=self._incarnation) as welcome if self._welcome is None:
                self._welcome = welcome
            case messages.Refusal(error):
                raise SimmasterError(f"the master refused it: {error}")

    def _begin(self, welcome: messages.Welcome) -> None:
        if welcome.params or welcome.saved:  # It joins late, so its first episodes must begin again with them.
            self._set_params(welcome.params)
            for group, numbers in zip(self._groups, self._numbers, strict=True):
                load_states(group, numbers, welcome.saved)
            self._first_states = [group.reset() for group in self._groups]
        for index, fields in enumerate(self._first_states):
            self._send_states(index, fields)
        self._first_states = []

    def _set_params(self, params: dict[str, Any]) -> None:
        for group in self._groups:
            group.set_params(params)

    def _send_states(self, index: int, fields: dict[str, Any]) -> None:
        assert self._welcome is not None
        group = self._groups[index]
        if saved := take_states(group, self._numbers[index]):
            self._sockets.send(
                messages.encode(messages.Saved(self._identity, self._welcome.run, self._incarnation, saved))
            )
        kind = messages.Games if isinstance(group, GamesGroup) else messages.States
        report = kind(self._identity, self._welcome.run, self._incarnation, index, group.steps, **fields)
        self._sockets.send(messages.encode(report))

    def _pulse(self) -> None:
        """Sent by the stepping thread, so the time limit holds for each environment and a hung one falls silent."""
        if self._listening and (now := time.monotonic()) - self._last_sent > messages.PULSE_SECONDS:
            self._last_sent = now
            if self._welcome is None:
                self._receive(0)
            if self._welcome is not None:
                self._sockets.send(
                    messages.encode(messages.Pulse(self._identity, self._welcome.run, self._incarnation))
                )


def _describe(groups: Sequence[AnyGroup]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A hello's spaces and roles."""
    if isinstance(first := groups[0], GamesGroup):
        return {}, {role: spaces.describe() for role, spaces in first.mapping.roles.items()}
    for group in groups:
        if isinstance(group, GamesGroup) or group.spaces != first.spaces:
            other = "those of several agents" if isinstance(group, GamesGroup) else tuple(group.spaces)
            raise SimmasterError(f"the environments' spaces differ: {tuple(first.spaces)} and {other}.")
    return first.spaces.describe(), {}


def simulate(
    name: str, experiment: Experiment, groups: Sequence[Sequence[int]], endpoint: MasterEndpoint, incarnation: int
) -> None:
    """A simulator process's entry point. It serves until the process is ended."""
    os.nice(NICENESS)
    with freed_memory_kept(), closing(Simulator(name, endpoint, experiment, groups, incarnation)) as simulator:
        while True:
            simulator.turn(1.0)
            end_if_asked()
