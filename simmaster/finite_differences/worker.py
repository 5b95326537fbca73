"""`Worker`: the process that plays perturbed policies, sends their returns and receives the next weights."""

import copy
import os
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
from gymnasium.wrappers import TimeLimit
from numpy.typing import NDArray

from simmaster.config.schema import Config, PolicyConfig
from simmaster.envs.from_config import with_wrapper
from simmaster.envs.group import Experiment, Group, mask_of
from simmaster.errors import SimmasterError
from simmaster.finite_differences.keys import FiniteDifferencesConfig
from simmaster.finite_differences.messages import REPLIES, UNPERTURBED, Parameters, Return, Returns
from simmaster.finite_differences.noise import Noise
from simmaster.finite_differences.population import Population, tag_of
from simmaster.launch.allocator import freed_memory_kept
from simmaster.launch.bootstrap import end_if_asked
from simmaster.launch.warm_pool import WarmWorker
from simmaster.learn.threads import prepare_thread
from simmaster.policy.choices import resolve_policy, sees_images
from simmaster.policy.factory import build_for_loading
from simmaster.policy.normalizers import Normalizer
from simmaster.policy.tensors import as_tensor, to_device, to_numpy
from simmaster.simulators.loop import NICENESS, BaseSimulator
from simmaster.spaces.layout import Arrays
from simmaster.spaces.nests import concatenate
from simmaster.wire import messages
from simmaster.wire.client import Disconnected, MasterEndpoint
from simmaster.wire.codec import loads
from simmaster.wire.messages import FIRST, Rows

_PROBE_CHANCE = 0.05
_SUBMIT_SECONDS = 1.0
_MOST_BATCHES_UNSENT, _LONGEST_UNSENT_SECONDS = 10, 60.0
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class WorkerPlan:
    """The picklable settings from which a worker builds its environments and policy. The weights come later."""

    experiment: Experiment
    policy: PolicyConfig
    settings: FiniteDifferencesConfig

    @classmethod
    def of(cls, config: Config, experiment: Experiment) -> "WorkerPlan":
        """Build the plan from a config. Life loss and reward clipping are off, since workers use raw game scores."""
        assert isinstance(config.algorithm, FiniteDifferencesConfig)
        assert experiment.mapping is not None
        space = experiment.mapping.spaces[experiment.mapping.lead].observation
        images = sees_images(space, resolve_policy(config.policy, space))
        settings = config.needs.with_presets(images=images, continuous=False)
        builder, limit = experiment.builder, settings.episode_timestep_limit
        builder = builder if limit is None else with_wrapper(builder, TimeLimit, {"max_episode_steps": limit})
        experiment = replace(experiment, builder=builder, clip_rewards=False, life_loss=False)
        return cls(experiment, config.policy, settings)


@dataclass
class Unsent:
    """What a worker has played and not yet sent to its master."""

    experiment: int = -1
    returns: list[Return] = field(default_factory=list)
    steps: int = 0
    seconds: float = 0.0
    masked: bool = False
    samples: list[Arrays] = field(default_factory=list)
    """Observations for the running statistics."""
    probes: list[Arrays] = field(default_factory=list)


@dataclass
class Centre:
    """The latest weights θ, around which perturbations are drawn. An episode keeps the θ that it began with."""

    theta: NDArray[np.float32]
    epoch: int
    tag: int
    has_probes: bool = False


class PerturbedPlayer:
    """Steps a group of environments, each with its own perturbed policy, and adds the results to an `Unsent`."""

    def __init__(
        self,
        group: Group,
        numbers: list[int],
        population: Population,
        noise: Noise,
        settings: FiniteDifferencesConfig,
        rng: np.random.Generator,
    ) -> None:
        self._group, self._numbers, self._population = group, numbers, population
        self._noise, self._settings, self._rng = noise, settings, rng
        self._thetas = np.zeros((group.size, population.size), np.float32)
        self._weights = population.split(torch.from_numpy(self._thetas))
        self._state = torch.zeros(group.size, population.state_size)
        self._origins = [(0, 0, 0)] * group.size  # Each episode's epoch, tag and noise.
        self._unperturbed, self._entropy = np.zeros(group.size, bool), np.zeros(group.size)
        self._chance_to_sample = settings.obs_stats_update_chance if population.normalizers() else 0
        self._rows: Rows | None = None

    def step(self, centre: Centre, unsent: Unsent) -> None:
        """Step each environment once, and record the returns of the episodes that end."""
        if self._rows is None:
            self._rows = self._group.reset().rows
            self._perturb_new_episodes(self._rows, centre)
        observation, mask = self._rows.observation, mask_of(self._rows)
        policy = self._population.policy
        self._sample(observation, centre, unsent)
        noise = policy.action_layout.noise(self._rng, self._group.size)
        if self._settings.deterministic_evals:
            noise[self._unperturbed] = 0
        seen, legal = to_device((observation, mask), _CPU)
        action, entropy, self._state = self._population.act(self._weights, seen, self._state, legal, as_tensor(noise))
        self._entropy += entropy.numpy()

        self._rows, episodes = self._group.step(
            policy.action_layout.cast(to_numpy(policy.action_layout.decode(action)))
        )
        unsent.steps += self._group.size
        unsent.masked |= mask is not None
        for row, reward, length, info, *_ in episodes:
            mean_entropy = float(self._entropy[row]) / length
            unsent.returns.append(Return(self._numbers[row], *self._origins[row], reward, mean_entropy, length, info))
        self._perturb_new_episodes(self._rows, centre)

    def _perturb_new_episodes(self, rows: Rows, centre: Centre) -> None:
        for row in np.flatnonzero(rows.flags & FIRST).tolist():
            self._unperturbed[row] = is_unperturbed = self._rng.random() < self._settings.eval_prob
            key = UNPERTURBED if is_unperturbed else int(self._rng.integers(self._noise.keys))
            self._thetas[row] = centre.theta + (0 if is_unperturbed else self._settings.noise_std * self._noise[key])
            self._origins[row], self._entropy[row] = (centre.epoch, centre.tag, key), 0
            if self._population.state_size:
                self._state[row] = 0

    def _sample(self, observation: Arrays, centre: Centre, unsent: Unsent) -> None:
        """Sample observations for the normalisers and as probe states (once full, only from unperturbed episodes)."""
        draws = self._rng.random(self._group.size)
        wanted = [(unsent.samples, draws < self._chance_to_sample)]
        for_novelty = self._settings.novelty and (self._settings.collect_zeta or not centre.has_probes)
        if for_novelty or self._population.policy.stateful_layers:
            wanted.append((unsent.probes, (draws > 1 - _PROBE_CHANCE) & (self._unperturbed | (not centre.has_probes))))
        for kept, rows in wanted:
            if rows.any():
                kept.append({path: array[rows] for path, array in observation.items()})


class Worker(BaseSimulator):
    """Plays the environments numbered in `groups` with its own perturbed copies of the policy.

    `unsent` may hold results played for an earlier master. The new master uses them if it continues the same run.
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
        super().__init__(name, groups, incarnation)
        experiment, self._settings = plan.experiment, plan.settings
        self._centre: Centre | None = None
        self._is_waiting, self._steps_left, self._submitted = True, 0, 0.0
        with self._resources as on_failure:
            self._build_groups(experiment, self._pulse)
            built = cast(list[Group], self._groups)  # The config refuses several agents.
            self._population = Population(build_for_loading(built[0].spaces, plan.policy))
            noise = Noise(plan.settings, experiment.seed, self._population.size)
            self._checksum, self._edition, self.unsent = noise.checksum(), -1, unsent or Unsent()
            rng = np.random.default_rng([experiment.seed, experiment.resumes, groups[0][0], incarnation])
            self._players = [
                PerturbedPlayer(group, numbers, self._population, noise, plan.settings, rng)
                for group, numbers in zip(built, groups, strict=True)
            ]
            self._connect(endpoint, built[0].spaces.describe())
            self._resources = on_failure.pop_all()

    def turn(self, seconds: float) -> None:
        """Step every environment once, or wait up to `seconds` for the master. Send the returns if they are due."""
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

    def _receive(self, seconds: float) -> None:
        if (data := self._sockets.receive(seconds)) is None:
            return
        match messages.parse_as(REPLIES, loads(data)):
            case messages.Welcome(run, self._incarnation, params, saved) if self._run is None:
                self._run = run
                self._load_states(saved)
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

    def _submit(self) -> None:
        self._receive(0)  # If the master has gone, this raises, and the returns are kept.
        for index in range(len(self._groups)):
            self._send_saved_states(index)
        sent = self.unsent
        probes = {path: rows[-self._settings.zeta_size :] for path, rows in _joined(sent.probes).items()}
        fields = sent.returns, sent.steps, sent.seconds, sent.masked, self._moments(_joined(sent.samples)), probes
        self._send(Returns, sent.experiment, self._edition, *fields)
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
            self._send(messages.Pulse)


def _joined(parts: list[Arrays]) -> Arrays:
    return concatenate(parts) if parts else {}


def work(
    name: str,
    plan: WorkerPlan,
    groups: Sequence[list[int]],
    endpoint: MasterEndpoint,
    incarnation: int,
    warm: WarmWorker | None = None,
) -> None:
    """Run a worker until it is stopped. In a `WarmPool` it returns on request, with unsent returns in `warm.kept`."""
    os.nice(max(0, NICENESS - os.nice(0)))
    prepare_thread()
    unsent = warm.kept if warm else None
    with freed_memory_kept(), closing(Worker(name, endpoint, plan, groups, incarnation, unsent)) as worker:
        try:
            while not (warm and warm.should_return()):
                worker.turn(1.0)
                end_if_asked()
        except Disconnected:
            if warm is None:
                raise
        if warm is not None:
            warm.kept = replace(worker.unsent, samples=[], probes=[])  # The next policy may see other spaces.
