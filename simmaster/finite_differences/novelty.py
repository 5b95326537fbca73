"""Novelty: how far a policy's behaviour is from that of the nearest one in an archive."""

import torch
from torch import Tensor

from simmaster.finite_differences.population import Population, Strategies
from simmaster.policy.tensors import Tensors

_NUMBERS_AT_ONCE = 1 << 20  # Of the probes, over all the copies in one pass.


def distances(these: Strategies, those: Strategies) -> Tensor:
    """Return the pairwise distances between two sets of policies' action distributions, as [these, those].

    It is the mean over the probes of Σ|p − q| for choices, plus ‖m₁ − m₂‖² + ‖σ₁ − σ₂‖² for Gaussians.
    """
    choices = torch.cdist(these.probabilities.flatten(1), those.probabilities.flatten(1), 1)
    gaussians = torch.cdist(these.gaussians.flatten(1), those.gaussians.flatten(1), 2, "donot_use_mm_for_euclid_dist")
    return (choices + gaussians.square()) / these.probabilities.shape[1]


class Archive:
    """Up to `capacity` earlier weight vectors that behave as differently as possible. Call `probe_with` first."""

    def __init__(self, population: Population, capacity: int) -> None:
        self.thetas = population.theta().new_zeros(0, population.size)
        self._population, self._capacity = population, capacity
        self._probes: Tensors = {}

    @property
    def has_probes(self) -> bool:
        return bool(self._probes)

    def probe_with(self, observations: Tensors) -> None:
        """Set the observations on which policies are compared. They are normalised now, so all see the same inputs."""
        self._probes = self._population.policy.inputs(observations)
        self.thetas = self.thetas[-self._capacity :] if len(self.thetas) else self._population.theta().unsqueeze(0)
        self._strategies = self._strategies_of(self.thetas)
        self._apart = distances(self._strategies, self._strategies).fill_diagonal_(torch.inf)

    def novelty(self, thetas: Tensor) -> Tensor:
        """Return each policy's behavioural distance from the nearest archived one. `thetas` is [copies, weights]."""
        return distances(self._strategies_of(thetas), self._strategies).amin(1)

    def offer(self, theta: Tensor) -> None:
        """Archive `theta`. When full, it replaces one of the two closest entries, if it is more novel than they are."""
        strategy = self._strategies_of(theta.unsqueeze(0))
        away, place = distances(strategy, self._strategies)[0], len(self.thetas)
        if place < self._capacity:
            self.thetas = torch.cat([self.thetas, theta.unsqueeze(0)])
            self._strategies = Strategies(*map(torch.cat, zip(self._strategies, strategy, strict=True)))
            self._apart, away = (torch.nn.functional.pad(each, (0, 1) * each.dim()) for each in (self._apart, away))
        elif away.min() > self._apart.min():
            pair = divmod(int(self._apart.argmin()), place)
            place = min(pair, key=lambda index: float(away[index]))  # The one that θ stands in for better.
            self.thetas[place] = theta
            for kept, new in zip(self._strategies, strategy, strict=True):
                kept[place] = new[0]
        else:
            return
        away[place] = torch.inf
        self._apart[place], self._apart[:, place] = away, away

    def _strategies_of(self, thetas: Tensor) -> Strategies:
        at_once = max(1, _NUMBERS_AT_ONCE // sum(each.numel() for each in self._probes.values()))
        return self._population.strategies(thetas, self._probes, at_once)
