"""A finite-difference worker's main loop: play perturbed policies, send their returns, and receive the next θ."""

import copy
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import zmq

from simmaster.envs.building import build_group, load_states, take_states
from simmaster.envs.group import Group
from simmaster.errors import SimmasterError
from simmaster.finite_differences.messages import REPLIES, Parameters, Returns
from simmaster.finite_differences.noise import Noise
from simmaster.finite_differences.plan import WorkerPlan
from simmaster.finite_differences.player import Centre, PerturbedPlayer, Unsent
from simmaster.finite_differences.population import Population, tag_of
from simmaster.launch.allocator import freed_memory_kept
from simmaster.launch.bootstrap import end_if_asked
from simmaster.launch.warm_pool import WarmWorker
from simmaster.learn.threads import prepare_thread
from simmaster.policy.factory import build_for_loading
from simmaster.policy.normalizers import Normalizer
from simmaster.policy.tensors import to_device
from simmaster.simulators.loop import NICENESS
from simmaster.spaces.layout import Arrays
from simmaster.wire import messages
from simmaster.wire.client import ClientSockets, Disconnected, MasterEndpoint
from simmaster.wire.codec import loads

_SUBMIT_SECONDS = 1.0
_MOST_BATCHES_UNSENT, _LONGEST_UNSENT_SECONDS = 10, 60.0
_CPU = torch.device("cpu")


class Worker:
    """Builds the environments numbered in `groups` and greets the master. Call `turn` to keep it going.

    `unsent` may hold what it played for an earlier master. The new master learns from that if it is of the same run.
    """

    def __init__(
        self,
        name: str,
        endpoint: MasterEndpoint,
        plan: WorkerPlan,
        groups: Sequence[list[int]],
        incarnation: int = 0,
        unsent: Unsent | None = None,
    ) -> None:
        experiment, self._settings = plan.experiment, plan.settings
        self._identity, self._incarnation = name.encode(), incarnation
        self._numbers = groups
        self._run: str | None = None
        self._centre: Centre | None = None
        self._is_waiting, self._steps_left, self._submitted, self._last_sent = True, 0, 0.0, 0.0
        with ExitStack() as resources:
            self._groups: list[Group] = []
            for numbers in groups:
                group = resources.enter_context(closing(build_group(experiment, numbers, incarnation, self._pulse)))
                assert isinstance(group, Group)
                self._groups.append(group)
            self._population = Population(build_for_loading(spaces := self._groups[0].spaces, plan.policy))
            noise = Noise(plan.settings, experiment.seed, self._population.size)
            self._checksum, self._edition, self.unsent = noise.checksum(), -1, unsent or Unsent()
            rng = np.random.default_rng([experiment.seed, experiment.resumes, groups[0][0], incarnation])
            self._players = [
                PerturbedPlayer(group, numbers, self._population, noise, plan.settings, rng)
                for group, numbers in zip(self._groups, groups, strict=True)
            ]
            context: zmq.Context[Any] = zmq.Context()
            resources.callback(context.destroy)
            self._sockets = ClientSockets(context, endpoint, self._identity)
            self._sockets.greet(messages.encode(messages.Hello(incarnation, list(groups), spaces.describe())))
            self._resources = resources.pop_all()

    def turn(self, seconds: float) -> None:
        """Step every environment once, or wait up to `seconds` if there is nothing to play; then send what is due."""
        unsent, batch_size, since = self.unsent, self._settings.batch_size, time.monotonic() - self._submitted
        is_ahead = self._is_waiting and (
            len(unsent.returns) >= _MOST_BATCHES_UNSENT * batch_size or since > _LONGEST_UNSENT_SECONDS
        )
        has_work = unsent.steps < self._steps_left and not is_ahead
        if has_work and self._centre is not None:
            began = time.monotonic()
            for player in self._players:
                player.step(self._centre, unsent)
            unsent.seconds += time.monotonic() - began
        is_due = len(unsent.returns) >= batch_size or since >= _SUBMIT_SECONDS
        if not self._is_waiting and (is_due or unsent.steps >= self._steps_left > 0):
            self._submit()
        elif self._is_waiting or not has_work:
            self._receive(0 if has_work else min(seconds, messages.PULSE_SECONDS))
        self._pulse()

    def close(self) -> None:
        self._resources.close()

    def _receive(self, seconds: float) -> None:
        if (data := self._sockets.receive(seconds)) is None:
            return
        match messages.parse_as(REPLIES, loads(data)):
            case messages.Welcome(run, self._incarnation, params, saved) if self._run is None:
                self._run = run
                for group, numbers in zip(self._groups, self._numbers, strict=True):
                    load_states(group, numbers, saved)
                self._set_params(params)
                self._submit()
            case Parameters(incarnation=self._incarnation) as parameters:
                self._adopt(parameters)
            case messages.Refusal(error):
                raise SimmasterError(f"the master refused it: {error}")

    def _adopt(self, parameters: Parameters) -> None:
        if parameters.noise_checksum != self._checksum:
            raise SimmasterError(
                "its network or its noise is not the master's. Install the same NumPy on both machines."
            )
        if (theta := parameters.theta).size:
            self._population.policy.load_state_dict(to_device(parameters.shared, _CPU), strict=False)
            self._centre = Centre(theta, parameters.epoch, tag_of(torch.from_numpy(theta), parameters.epoch))
        assert self._centre is not None
        self.unsent.experiment, self._edition = parameters.experiment, parameters.edition
        self._centre.has_probes, self._steps_left = parameters.has_probes, parameters.steps_left
        self._is_waiting = False
        self._set_params(parameters.params)

    def _set_params(self, params: dict[str, Any]) -> None:
        for group in self._groups:
            group.set_params(params)

    def _submit(self) -> None:
        assert self._run is not None
        self._receive(0)  # If the master has gone, this raises, and the returns are kept.
        for group, numbers in zip(self._groups, self._numbers, strict=True):
            if saved := take_states(group, numbers):
                self._sockets.send(messages.encode(messages.Saved(self._identity, self._run, self._incarnation, saved)))
        sent = self.unsent
        probes = {path: rows[-self._settings.zeta_size :] for path, rows in _joined(sent.probes).items()}
        fields = sent.returns, sent.steps, sent.seconds, sent.masked, self._moments(_joined(sent.samples)), probes
        message = Returns(self._identity, self._run, self._incarnation, sent.experiment, self._edition, *fields)
        self._sockets.send(messages.encode(message))
        self._steps_left, self.unsent = self._steps_left - sent.steps, Unsent(sent.experiment)
        self._is_waiting, self._submitted = True, time.monotonic()

    def _moments(self, observations: Arrays) -> dict[str, Any]:
        """Return the observations' count, mean and variance, as each of the policy's normalisers would see them."""
        if not observations:
            return {}
        inputs = copy.deepcopy(self._population.policy.inputs)
        found = {name: each for name, each in inputs.named_modules() if isinstance(each, Normalizer)}
        for normalizer in found.values():
            normalizer.count.zero_()
        inputs.observe(to_device(observations, _CPU), lambda tensor: tensor)
        return {name: [int(each.count), each.mean.numpy(), each.variance.numpy()] for name, each in found.items()}

    def _pulse(self) -> None:
        if self._run is not None and (now := time.monotonic()) - self._last_sent > messages.PULSE_SECONDS:
            self._last_sent = now
            self._sockets.send(messages.encode(messages.Pulse(self._identity, self._run, self._incarnation)))


def _joined(parts: list[Arrays]) -> Arrays:
    return {path: np.concatenate([part[path] for part in parts]) for path in (parts[0] if parts else ())}


def work(
    name: str,
    plan: WorkerPlan,
    groups: Sequence[list[int]],
    endpoint: MasterEndpoint,
    incarnation: int,
    warm: WarmWorker | None = None,
) -> None:
    """Run a worker process. In a warm pool it returns when it is called away, and leaves its unsent returns there."""
    os.nice(max(0, NICENESS - os.nice(0)))
    prepare_thread()
    unsent = warm.kept if warm else None
    with freed_memory_kept(), closing(Worker(name, endpoint, plan, groups, incarnation, unsent)) as worker:
        try:
            while not (warm and warm.is_called()):
                worker.turn(1.0)
                end_if_asked()
        except Disconnected:
            if warm is None:
                raise
        if warm is not None:
            warm.kept = replace(worker.unsent, samples=[], probes=[])  # The next policy may see other spaces.
