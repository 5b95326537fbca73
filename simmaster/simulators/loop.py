"""`Simulator`, the built-in simulator's loop: receive actions, step a group of environments, send the results.

It steps whichever group has its actions, so one group's emulation hides another's round trip.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import zmq

from simmaster.envs.building import AnyGroup, AnyStep, build_group, load_states
from simmaster.envs.group import Experiment, GroupStep
from simmaster.envs.multiagent.group import GamesGroup
from simmaster.errors import FatalError, SimmasterError
from simmaster.launch.allocator import freed_memory_kept
from simmaster.launch.bootstrap import end_if_asked
from simmaster.simulators.replaying import replay
from simmaster.wire import messages
from simmaster.wire.client import ClientSockets, MasterEndpoint
from simmaster.wire.codec import COMPRESS_ABOVE_BYTES, loads
from simmaster.wire.tapes import Tape

# Where cores are short, the one master and the one learner go first: everything else waits on them.
NICENESS = 5
_QUICK_STEP_SECONDS = 0.003
_LOCAL_COMPRESS_ABOVE_BYTES = 64 << 10  # Within a machine, a smaller message is quicker to send than to compress.


class BaseSimulator:
    """Base of `Simulator` and the finite-difference `Worker`: their environments, and their sockets to the master."""

    def __init__(self, name: str, groups: Sequence[Sequence[int]], incarnation: int) -> None:
        self._identity, self._numbers, self._incarnation = name.encode(), groups, incarnation
        self._run: str | None = None  # From the master's welcome.
        self._last_sent = 0.0
        self._resources = ExitStack()

    def close(self) -> None:
        self._resources.close()

    def _build_groups(self, experiment: Experiment, pulse: Callable[[], None]) -> None:
        built = (build_group(experiment, numbers, self._incarnation, pulse) for numbers in self._numbers)
        self._groups = [self._resources.enter_context(closing(group)) for group in built]

    def _connect(self, endpoint: MasterEndpoint, *described: dict[str, Any]) -> None:
        """Connect to the master and send `Hello`. `described` is the spaces as plain data: see `_describe`."""
        context: zmq.Context[Any] = zmq.Context()
        self._resources.callback(context.destroy)
        self._sockets = ClientSockets(context, endpoint, self._identity)
        is_local = not endpoint.pipes.c2s.startswith("tcp://")
        self._compress_above = _LOCAL_COMPRESS_ABOVE_BYTES if is_local else COMPRESS_ABOVE_BYTES
        hello = messages.Hello(self._incarnation, list(map(list, self._numbers)), *described)
        self._sockets.greet(messages.encode(hello))

    def _send(self, kind: type[messages.Pulse], *fields: Any, **named: Any) -> None:
        assert self._run is not None
        message = kind(self._identity, self._run, self._incarnation, *fields, **named)
        self._sockets.send(messages.encode(message, self._compress_above))

    def _send_saved_states(self, index: int) -> None:
        if saved := self._groups[index].saved_states.take():
            self._send(messages.Saved, {self._numbers[index][place]: state for place, state in saved.items()})

    def _load_states(self, saved: dict[int, bytes]) -> None:
        for group, numbers in zip(self._groups, self._numbers, strict=True):
            load_states(group, numbers, saved)

    def _set_params(self, params: dict[str, Any]) -> None:
        for group in self._groups:
            group.set_params(params)


class Simulator(BaseSimulator):
    """Steps environments with the master's actions. `groups` lists the environment numbers of each batch."""

    def __init__(
        self,
        name: str,
        endpoint: MasterEndpoint,
        experiment: Experiment,
        groups: Sequence[Sequence[int]],
        incarnation: int = 0,
    ) -> None:
        super().__init__(name, groups, incarnation)
        self._welcome: messages.Welcome | None = None
        self._listening = False
        self._awake_until = 0.0
        self._experiment, self._steps_replayed = experiment, [0] * len(groups)
        self._has_reported = False
        with self._resources as on_failure:
            self._build_groups(experiment, self._pulse)
            described = _describe(self._groups)
            # An exact run's restart waits to hear from the master, in case its first seeds are what made it fail.
            groups_to_reset = [] if experiment.is_exact and incarnation else self._groups
            # The time limit on one reset applies after the hello, but a vector environment's reset is many in one.
            early = [group.reset() if group.is_vector else None for group in groups_to_reset]
            self._connect(endpoint, *described)
            self._listening = True
            self._first_steps = [step or group.reset() for step, group in zip(early, groups_to_reset, strict=True)]
            self._resources = on_failure.pop_all()

    def turn(self, seconds: float) -> None:
        """Wait up to `seconds` for one message from the master, and act on it."""
        if self._welcome is None or self._has_reported:
            self._receive(seconds)
        if self._welcome is not None and not self._has_reported:
            self._send_first_steps(self._welcome)

    def _receive(self, seconds: float) -> None:
        if (data := self._wait_for_message(seconds)) is None:
            return
        match messages.parse(loads(data)):
            case messages.Actions(incarnation=self._incarnation) as actions:
                if actions.params:
                    self._set_params(actions.params)
                group = self._groups[actions.group]
                if actions.sequence == group.steps - self._steps_replayed[actions.group]:
                    self._last_sent = began = time.monotonic()
                    step = group.step(actions.action)
                    self._send_step(actions.group, step, took := time.monotonic() - began)
                    self._awake_until = time.monotonic() + took if took < _QUICK_STEP_SECONDS else 0.0
            case messages.Welcome(incarnation=self._incarnation) as welcome if self._welcome is None:
                self._welcome, self._run = welcome, welcome.run
            case messages.Refusal(error):
                raise SimmasterError(f"the master refused it: {error}")

    def _wait_for_message(self, seconds: float) -> bytes | None:
        """Return the master's next message. After a quick step, poll for as long as that took before sleeping.

        In a virtual machine, waking an idle core can take longer than the step. Other processes still go first.
        """
        while seconds and time.monotonic() < self._awake_until:
            if (data := self._sockets.receive(0)) is not None:
                return data
            os.sched_yield()
        return self._sockets.receive(seconds)

    def _send_first_steps(self, welcome: messages.Welcome) -> None:
        if self._experiment.is_exact:
            steps = self._replay(welcome) or self._begin_with_new_seeds(welcome)
        elif welcome.params or welcome.saved:  # A late joiner must start its first episodes again with these.
            steps = self._begin_again(welcome)
        else:
            steps = self._first_steps
        self._steps_replayed = [group.steps for group in self._groups]
        for index, step in enumerate(steps):
            self._send_step(index, step, 0.0)
        self._first_steps, self._has_reported = [], True

    def _begin_again(self, welcome: messages.Welcome) -> list[AnyStep]:
        self._set_params(welcome.params)
        self._load_states(welcome.saved)
        return [group.reset() for group in self._groups]

    def _begin_with_new_seeds(self, welcome: messages.Welcome) -> list[AnyStep]:
        """Leave the path of an exact run, for the seeds that any other would have after this resume or restart."""
        inexact = replace(self._experiment, is_exact=False)
        for group, numbers in zip(self._groups, self._numbers, strict=True):
            group.drop_bookmarks([inexact.seed_for(number, self._incarnation) for number in numbers])
        return self._begin_again(welcome)

    def _replay(self, welcome: messages.Welcome) -> list[AnyStep] | None:
        """Bring the environments to where any tapes end, and return their steps. If that fails, tell the master why."""
        if not welcome.tapes:
            return None
        try:
            firsts = self._first_steps or [group.reset() for group in self._groups]
            return [
                replay(group, numbers, [Tape(*welcome.tapes[number]) for number in numbers], first)
                for group, numbers, first in zip(self._groups, self._numbers, firsts, strict=True)
            ]
        except FatalError:
            raise
        except SimmasterError as error:
            self._send(messages.Diverged, str(error))
            return None

    def _send_step(self, index: int, step: AnyStep, seconds: float) -> None:
        self._send_saved_states(index)
        group, numbers = self._groups[index], self._numbers[index]
        sequence = group.steps - self._steps_replayed[index]
        report: dict[str, Any] = {"seconds": seconds}
        if self._experiment.is_exact:
            report["bookmarks"] = {numbers[row]: each for row, each in group.take_bookmarks().items()}
            report["returns_so_far"] = group.returns_so_far()
        if isinstance(step, GroupStep):
            ended: list[Any] = [episode[:4] if episode.info else episode[:3] for episode in step.episodes]
            self._send(messages.States, index, sequence, episodes=ended, **report, **vars(step.rows))
        else:
            ended = [(e.place, e.role, e.agent, e.score, e.length, e.info) for e in step.episodes]
            roles = {role: {k: v for k, v in vars(rows).items() if len(v)} for role, rows in step.roles.items()}
            self._send(messages.Games, index, sequence, roles, episodes=ended, **report)

    def _pulse(self) -> None:
        """Send the master a heartbeat during a slow step. It runs on the stepping thread, so a hang silences it."""
        if self._listening and (now := time.monotonic()) - self._last_sent > messages.PULSE_SECONDS:
            self._last_sent = now
            if self._welcome is None:
                self._receive(0)
            if self._welcome is not None:
                self._send(messages.Pulse)


def _describe(groups: Sequence[AnyGroup]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return (spaces, {}) for single-agent groups or ({}, spaces by role) for multi-agent ones, as plain data."""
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
    """Run a `Simulator` until this process is told to stop. It is a simulator process's entry point."""
    os.nice(NICENESS)
    with freed_memory_kept(), closing(Simulator(name, endpoint, experiment, groups, incarnation)) as simulator:
        while True:
            simulator.turn(1.0)
            end_if_asked()
