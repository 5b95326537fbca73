"""Action distributions: `Distribution`, and the categorical, the Gaussians and the Beta that implement it."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import softplus

from simmaster.policy.networks import orthogonal
from simmaster.spaces.leaves import Choices

_ILLEGAL_LOGIT = -1e9  # Finite, so that 0 × log 0 is 0.
LOG_SQRT_TAU, LOG_2 = 0.5 * math.log(math.tau), math.log(2)
_EDGE = 1 - 1e-6  # A bounded distribution's samples stay within ± this, where its density is finite.
_QUADRATURE_NODES = 32
LOG_STD_RANGE = (-20.0, 2.0)
_GAMMA_TRIES = 5  # Each is accepted at least 95 % of the time, so all fail in under one sample of three million.


class Distribution(nn.Module, ABC):
    """The distribution of a Box action, given a network's features. Subclass it for `policy.distribution`.

    Features are [rows, features]. Actions are [rows, size], and −1 to 1 spans each bounded dimension. What lies beyond
    the bounds is clipped on its way to the environment, and scored as it was sampled.
    """

    noise_size: int
    """The standard normal numbers that one sample needs. It is `size`, unless `setup` sets another."""
    log_std_init: float
    """The config's `policy.log_std_init`."""

    def __init__(
        self, features: int, size: int, log_std_init: float = 0.0, kwargs: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.noise_size, self.log_std_init = size, log_std_init
        self.setup(features, size, **kwargs or {})

    @abstractmethod
    def setup(self, features: int, size: int) -> None:
        """Create the layers that turn `features` numbers into a distribution over `size` numbers.

        It also gets `policy.distribution_kwargs`.
        """

    @abstractmethod
    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return an action for each row, and its log-probability, [rows].

        All randomness must come from `noise`, [rows, `noise_size`]. It is all zeros when the greedy action is wanted.
        """

    @abstractmethod
    def score(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return each action's log-probability and each row's entropy, both [rows]."""

    def describe(self, features: Tensor) -> Tensor:
        """Return each row's centres and then its spreads, by which finite differences tell two policies apart."""
        low, centre, high = (
            self.sample(features, features.new_full((len(features), self.noise_size), z))[0] for z in (-1, 0, 1)
        )
        return torch.cat([centre, (high - low).abs() / 2], 1)


class Gaussian(Distribution):
    """Independent Gaussians, whose deviations do not depend on the state."""

    def setup(self, features: int, size: int) -> None:
        self.mean = orthogonal(nn.Linear(features, size), gain=0.01)
        self.log_std = nn.Parameter(torch.full((size,), self.log_std_init))

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        return torch.addcmul(self.mean(features), self.log_std.exp(), noise), self._log_density(noise)

    def score(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_prob = self._log_density((action - self.mean(features)) / self.log_std.exp())
        return log_prob, self._entropy().expand_as(log_prob)

    def describe(self, features: Tensor) -> Tensor:
        mean = self.mean(features)
        return torch.cat([mean, self.log_std.exp().expand_as(mean)], 1)

    def _log_density(self, deviations: Tensor) -> Tensor:
        return -(0.5 * deviations.square() + (self.log_std + LOG_SQRT_TAU)).sum(1)

    def _entropy(self) -> Tensor:
        return (self.log_std + 0.5 + LOG_SQRT_TAU).sum()


class _TanhEntropy(nn.Module):
    """The entropy that tanh adds to independent Gaussians. It has no closed form, and is found by quadrature."""

    nodes: Tensor
    node_weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        nodes, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_NODES)
        for name, array in {"nodes": nodes, "node_weights": weights / weights.sum()}.items():
            self.register_buffer(name, torch.from_numpy(array).float(), persistent=False)

    def forward(self, mean: Tensor, log_std: Tensor) -> Tensor:
        points = mean.unsqueeze(2) + log_std.exp().unsqueeze(-1) * self.nodes
        return (_log_tanh_slope(points) @ self.node_weights).sum(1)


class SquashedGaussian(Gaussian):
    """The tanh of a Gaussian (Haarnoja et al. 2018), whose deviations do not depend on the state."""

    def setup(self, features: int, size: int) -> None:
        super().setup(features, size)
        self.tanh_entropy = _TanhEntropy()

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.mean(features)
        action = torch.addcmul(mean, self.log_std.exp(), noise).tanh()
        return action, self._log_prob(mean, action)  # Of the rounded action, which is all that `score` will have.

    def score(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.mean(features)
        return self._log_prob(mean, action), self._entropy() + self.tanh_entropy(mean, self.log_std)

    def _log_prob(self, mean: Tensor, action: Tensor) -> Tensor:
        unsquashed = action.clamp(-_EDGE, _EDGE).atanh()
        return self._log_density((unsquashed - mean) / self.log_std.exp()) - _log_tanh_slope(unsquashed).sum(1)


class StateDependentGaussian(Distribution):
    """SAC's squashed Gaussian, whose deviations depend on the state. Gradients pass through its samples."""

    def setup(self, features: int, size: int) -> None:
        self.outputs = orthogonal(nn.Linear(features, 2 * size), gain=0.01)
        nn.init.constant_(self.outputs.bias[size:], self.log_std_init)
        self.tanh_entropy = _TanhEntropy()

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self._mean_and_log_std(features)
        unsquashed = torch.addcmul(mean, log_std.exp(), noise)
        return unsquashed.tanh(), self._log_prob(noise, log_std, unsquashed)

    def score(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        (mean, log_std), unsquashed = self._mean_and_log_std(features), action.clamp(-_EDGE, _EDGE).atanh()
        entropy = (log_std + 0.5 + LOG_SQRT_TAU).sum(1) + self.tanh_entropy(mean, log_std)
        return self._log_prob((unsquashed - mean) / log_std.exp(), log_std, unsquashed), entropy

    def _mean_and_log_std(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.outputs(features).chunk(2, 1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    @staticmethod
    def _log_prob(deviations: Tensor, log_std: Tensor, unsquashed: Tensor) -> Tensor:
        return -(0.5 * deviations.square() + log_std + LOG_SQRT_TAU + _log_tanh_slope(unsquashed)).sum(1)


class Deterministic(Distribution):
    """The tanh of a layer's outputs, whatever the noise. An action's score is minus its squared distance from that."""

    def setup(self, features: int, size: int) -> None:
        self.mean = orthogonal(nn.Linear(features, size), gain=0.01)

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        return self.mean(features).tanh(), torch.zeros_like(noise[:, 0])

    def score(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        return -(action - self.mean(features).tanh()).square().sum(1), torch.zeros_like(action[:, 0])


def _log_tanh_slope(x: Tensor) -> Tensor:
    """Return log(1 − tanh² x), in a form that is exact for large x."""
    return 2 * (LOG_2 - x - softplus(-2 * x))


class Beta(Distribution):
    """Independent Betas, stretched over −1 to 1, with α and β above 1 (Chou, Maturana and Scherer 2017).

    A sample is G(α) / (G(α) + G(β)) for two Gamma variables. Zero noise gives (α − ⅓) / (α + β − ⅔), near the median.
    """

    def setup(self, features: int, size: int) -> None:
        self.concentrations = orthogonal(nn.Linear(features, 2 * size), gain=0.01)
        self.noise_size = 2 * _GAMMA_TRIES * 2 * size

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        concentrations = self._concentrations(features)
        upper, lower = _sample_gamma(concentrations, noise).chunk(2, 1)
        action = (upper - lower) / (upper + lower)
        alpha, beta = concentrations.double().chunk(2, 1)
        return action, self._log_prob(alpha, beta, action)

    def score(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        alpha, beta = self._concentrations(features).double().chunk(2, 1)
        total = alpha + beta
        spread = (total - 2) * total.digamma() - (alpha - 1) * alpha.digamma() - (beta - 1) * beta.digamma()
        return self._log_prob(alpha, beta, action), (_log_norm(alpha, beta) + spread).sum(1).float()

    def describe(self, features: Tensor) -> Tensor:
        alpha, beta = self._concentrations(features).chunk(2, 1)
        total = alpha + beta
        return torch.cat([(alpha - beta) / total, 2 * (alpha * beta / (total + 1)).sqrt() / total], 1)

    def _concentrations(self, features: Tensor) -> Tensor:
        return 1 + softplus(self.concentrations(features))

    @staticmethod
    def _log_prob(alpha: Tensor, beta: Tensor, action: Tensor) -> Tensor:
        """Compute in float64, since a sharp Beta's log-density is a small difference of large terms."""
        x = (1 + action.double().clamp(-_EDGE, _EDGE)) / 2
        return ((alpha - 1) * x.log() + (beta - 1) * (-x).log1p() - _log_norm(alpha, beta)).sum(1).float()


def _log_norm(alpha: Tensor, beta: Tensor) -> Tensor:
    """Return the logarithm of the Beta function, times the width of the interval."""
    return alpha.lgamma() + beta.lgamma() - (alpha + beta).lgamma() + LOG_2


def _sample_gamma(shape: Tensor, noise: Tensor) -> Tensor:
    """Turn standard normal noise into Gamma variables whose `shape` is at least 1 (Marsaglia and Tsang 2000).

    The method rejects some candidates. Here a fixed number are made at once, and the first accepted is taken.
    """
    normal, test = noise.reshape(-1, 2, _GAMMA_TRIES, shape.shape[1]).unbind(1)
    d = shape.unsqueeze(1) - 1 / 3
    v = (1 + normal * (9 * d).rsqrt()).clamp(min=1e-6) ** 3
    uniform = (1 + (test / math.sqrt(2)).erf()) / 2
    accepted = uniform.log() < normal.square() / 2 + d * (1 - v + v.log())
    return (d * v).gather(1, accepted.float().argmax(1, keepdim=True)).squeeze(1)


class ChoiceGrid(nn.Module):
    """Arranges a number for each value of some discrete choices as [rows, choice, value], to handle all at once.

    `counts` are the choices' numbers of values. Illegal values, and the padding of shorter choices, are very negative.
    """

    columns: Tensor
    padding: Tensor

    def __init__(self, counts: NDArray[np.int64]) -> None:
        super().__init__()
        counts, values = counts.reshape(-1, 1), np.arange(counts.max())
        self._shape, self._ragged = (len(counts), len(values)), bool((counts < len(values)).any())
        columns = np.where(values < counts, counts.cumsum(0) - counts + values, 0).ravel()
        for name, array in {"columns": columns, "padding": (values >= counts).ravel()}.items():
            self.register_buffer(name, torch.from_numpy(array), persistent=False)

    def forward(self, values: Tensor, mask: Tensor | None = None, filler: float = _ILLEGAL_LOGIT) -> Tensor:
        values = values if mask is None else values.masked_fill(~mask, filler)
        if self._ragged:
            values = values.index_select(1, self.columns).masked_fill(self.padding, filler)
        return values.reshape(-1, *self._shape)

    def flatten(self, grid: Tensor) -> Tensor:
        """Lay a grid's numbers out as a mask is, without the padding."""
        return grid.flatten(1)[:, ~self.padding] if self._ragged else grid.flatten(1)


class Categorical(Distribution):
    """Independent choices with a logit for each value, for a Discrete, MultiDiscrete or MultiBinary space.

    Actions are indices from 0, in the space's shape. The noise is Gumbel, so the largest noisy logit is a sample.
    Values that `mask` forbids are never sampled, and add nothing to the entropy.
    """

    def __init__(self, features: int, choices: Choices) -> None:
        super().__init__(features, int(choices.count.sum()))
        self._shape, self.grid = choices.count.shape, ChoiceGrid(choices.count)

    def setup(self, features: int, size: int) -> None:
        self.logits = orthogonal(nn.Linear(features, size), gain=0.01)

    def sample(self, features: Tensor, noise: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        log_probs = self._log_probs(features, mask)
        index = (log_probs + self.grid(noise)).argmax(2, keepdim=True)
        return index.reshape(-1, *self._shape), log_probs.gather(2, index).sum((1, 2))

    def score(self, features: Tensor, action: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        log_probs = self._log_probs(features, mask)
        chosen = log_probs.gather(2, action.reshape(len(action), -1, 1))
        return chosen.sum((1, 2)), -(log_probs.exp() * log_probs).sum((1, 2))

    def describe(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return each value's probability, laid out as a mask is."""
        return self.grid.flatten(self._log_probs(features, mask).exp())

    def _log_probs(self, features: Tensor, mask: Tensor | None) -> Tensor:
        logits: Tensor = self.grid(self.logits(features), mask)
        return logits.log_softmax(2)
