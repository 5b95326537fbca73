"""Playing a group of environments, each with its own perturbation of θ for the length of an episode."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from simmaster.envs.group import Group, mask_of
from simmaster.finite_differences.keys import FiniteDifferencesConfig
from simmaster.finite_differences.messages import UNPERTURBED, Return
from simmaster.finite_differences.noise import Noise
from simmaster.finite_differences.population import Population
from simmaster.policy.tensors import as_tensor, to_device, to_numpy
from simmaster.spaces.layout import Arrays
from simmaster.wire.messages import FIRST, Rows

_PROBE_CHANCE = 0.05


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
    """The latest θ, around which perturbations are drawn. An episode keeps the θ that it began with."""

    theta: NDArray[np.float32]
    epoch: int
    tag: int
    has_probes: bool = False


class PerturbedPlayer:
    """Steps one group with perturbed policies, and adds the results to an `Unsent`."""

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
        noise = policy.noise(self._rng, self._group.size)
        if self._settings.deterministic_evals:
            noise[self._unperturbed] = 0
        seen, legal = to_device((observation, mask), torch.device("cpu"))
        action, entropy, self._state = self._population.act(self._weights, seen, self._state, legal, as_tensor(noise))
        self._entropy += entropy.numpy()

        self._rows, episodes = self._group.step(policy.cast_actions(to_numpy(policy.decode(action))))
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
        """Sample observations for the statistics and for ζ. Once ζ is full, only unperturbed episodes renew it."""
        draws = self._rng.random(self._group.size)
        wanted = [(unsent.samples, draws < self._chance_to_sample)]
        for_novelty = self._settings.novelty and (self._settings.collect_zeta or not centre.has_probes)
        if for_novelty or self._population.policy.has_layer_statistics:
            wanted.append((unsent.probes, (draws > 1 - _PROBE_CHANCE) & (self._unperturbed | (not centre.has_probes))))
        for kept, rows in wanted:
            if rows.any():
                kept.append({path: array[rows] for path, array in observation.items()})
