"""The finite-difference gradient estimate, its normalised step, and the balance of reward against novelty."""

import statistics
from collections import deque
from collections.abc import Iterable

import torch
from torch import Tensor

_SMALLEST_STEP = 0.23
_OLD_SHARE, _WINDOW, _PROGRESS = 0.99, 20, 0.035
_FALL, _RISE = 1 / 25, 1 / 75


def standardize(values: Tensor) -> Tensor:
    """Return the values' z-scores, which are all 0 if the values are equal."""
    centred = values.double() - values.double().mean()
    return torch.zeros_like(centred) if (values == values[0]).all() else centred / centred.square().mean().sqrt()


def estimate_gradient(fitness: Tensor, perturbations: Tensor, drifts: Tensor, noise_std: float) -> Tensor:
    """Estimate the gradient as Σ F λ / ‖λ‖², where F is the fitness and λ = σε + (θ then − θ now).

    `perturbations` and `drifts` are λ's two terms, [returns, size]. Unlike the paper, ‖λ‖² is taken at its expectation.
    The true one is larger where ε follows the drift, which adds a term along the drift that can outweigh the gradient
    and reverse it when all the returns are equally stale.
    """
    weights = 1 / (noise_std**2 * perturbations.shape[1] + drifts.square().sum(1).double())
    weights /= weights.sum()
    shares = (weights * (fitness - weights @ fitness)).float()  # They add up to 0, so a common drift cancels.
    return shares @ perturbations + shares @ drifts


def normalized_step(gradient: Tensor, lr: float, omega: float) -> Tensor:
    """Rescale the gradient to a root mean square of `lr` times 0.23 to 1, rising with the novelty weight `omega`."""
    length = lr * len(gradient) ** 0.5 * (_SMALLEST_STEP + (1 - _SMALLEST_STEP) * omega)
    return gradient * (length / norm) if (norm := float(gradient.norm())) > 0 else gradient


class Omega:
    """ω, the weight of novelty against reward. It falls while the unperturbed policy improves, and rises otherwise."""

    def __init__(self) -> None:
        self.value = 0.0
        self.reward: float | None = None  # A moving average.
        self._window: deque[float] = deque(maxlen=_WINDOW)

    def note(self, rewards: Iterable[float]) -> None:
        """Add the rewards of unperturbed episodes to the moving average."""
        for reward in rewards:
            self.reward = reward if self.reward is None else _OLD_SHARE * self.reward + (1 - _OLD_SHARE) * reward

    def adapt(self) -> None:
        """Lower ω if the reward is rising, and otherwise raise it. Call this once an update."""
        if self.reward is not None:
            self._window.append(self.reward)
            usual = statistics.fmean(self._window)
            change = -_FALL if self.reward > usual + _PROGRESS * abs(usual) else _RISE
            self.value = min(1.0, max(0.0, self.value + change))

    def state(self) -> Tensor:
        """Return ω, the average reward (if any) and its recent history as one tensor, for a checkpoint."""
        rewards = [] if self.reward is None else [self.reward, *self._window]
        return torch.tensor([self.value, *rewards], dtype=torch.float64)

    def restore(self, state: Tensor) -> None:
        self.value, *rewards = state.tolist()
        self.reward, self._window = rewards[0] if rewards else None, deque(rewards[1:], _WINDOW)
