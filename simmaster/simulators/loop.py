"""A simulator process's main loop: receive a group's actions, step the group, and send its states to the master.

It steps whichever group has its actions, so one group's emulation hides another's round trip.
"""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import zmq

from simmaster.envs.building import AnyGroup, build_group, load_states, take_states
from simmaster.envs.group import Experiment, GroupStep
from simmaster.envs.multiagent.group import GamesGroup, GamesStep
from simmaster.errors import SimmasterError
from simmaster.launch.allocator import freed_memory_kept
from simmaster.launch.bootstrap import end_if_asked
from simmaster.wire import messages
from simmaster.wire.client import ClientSockets, MasterEndpoint
from simmaster.wire.codec import loads

# Where cores are short, the one master and the one learner go first: everything else waits on them.
NICENESS = 5


class Simulator:
    """Builds the environments numbered in `groups` and greets the master. Call `turn` to keep it going."""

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
            # The time limit on one reset applies after the hello, but a vector environment's reset is many in one.
            early = [group.reset() if group.is_vector else None for group in self._groups]
            context: zmq.Context[Any] = zmq.Context()
            resources.callback(context.destroy)
            self._sockets = ClientSockets(context, endpoint, self._identity)
            # The hello goes by the DEALER: once it is answered, the master has a route for its replies.
            self._sockets.greet(messages.encode(hello))
            self._listening = True
            self._first_steps = [step or group.reset() for step, group in zip(early, self._groups, strict=True)]
            self._resources = resources.pop_all()

    def turn(self, seconds: float) -> None:
        """Wait up to `seconds` for one message from the master, and act on it."""
        if self._welcome is None or not self._first_steps:
            self._receive(seconds)
        if self._welcome is not None and self._first_steps:
            self._send_first_steps(self._welcome)

    def close(self) -> None:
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
                    step = group.step(actions.action)
                    self._send_step(actions.group, step, time.monotonic() - began)
            case messages.Welcome(incarnation=self._incarnation) as welcome if self._welcome is None:
                self._welcome = welcome
            case messages.Refusal(error):
                raise SimmasterError(f"the master refused it: {error}")

    def _send_first_steps(self, welcome: messages.Welcome) -> None:
        if welcome.params or welcome.saved:  # A late joiner must start its first episodes again with these.
            self._set_params(welcome.params)
            for group, numbers in zip(self._groups, self._numbers, strict=True):
                load_states(group, numbers, welcome.saved)
            self._first_steps = [group.reset() for group in self._groups]
        for index, step in enumerate(self._first_steps):
            self._send_step(index, step, 0.0)
        self._first_steps = []

    def _set_params(self, params: dict[str, Any]) -> None:
        for group in self._groups:
            group.set_params(params)

    def _send_step(self, index: int, step: GroupStep | GamesStep, seconds: float) -> None:
        assert self._welcome is not None
        group, sender = self._groups[index], (self._identity, self._welcome.run, self._incarnation)
        if saved := take_states(group, self._numbers[index]):
            self._sockets.send(messages.encode(messages.Saved(*sender, saved)))
        report: messages.Report
        if isinstance(step, GroupStep):
            ended = [[e.place, e.score, e.length, e.info] if e.info else list(e[:3]) for e in step.episodes]
            report = messages.States(*sender, index, group.steps, episodes=ended, seconds=seconds, **vars(step.rows))
        else:
            ended = [[e.place, e.role, e.agent, e.score, e.length, e.info] for e in step.episodes]
            roles = {role: {k: v for k, v in vars(rows).items() if len(v)} for role, rows in step.roles.items()}
            report = messages.Games(*sender, index, group.steps, roles, episodes=ended, seconds=seconds)
        self._sockets.send(messages.encode(report))

    def _pulse(self) -> None:
        """Tell the master that a slow step goes on. The stepping thread sends it, so a hung step falls silent."""
        if self._listening and (now := time.monotonic()) - self._last_sent > messages.PULSE_SECONDS:
            self._last_sent = now
            if self._welcome is None:
                self._receive(0)
            if self._welcome is not None:
                pulse = messages.Pulse(self._identity, self._welcome.run, self._incarnation)
                self._sockets.send(messages.encode(pulse))


def _describe(groups: Sequence[AnyGroup]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Describe the groups' spaces and roles for the hello."""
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
    """Run a simulator until its process is ended. This is that process's entry point."""
    os.nice(NICENESS)
    with freed_memory_kept(), closing(Simulator(name, endpoint, experiment, groups, incarnation)) as simulator:
        while True:
            simulator.turn(1.0)
            end_if_asked()
