"""`FiniteDifferenceLearner`: updating the actor's weights θ from the returns of perturbed episodes."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simmaster.config.values import value_at
from simmaster.errors import ConfigError, RunError, explain, name_of
from simmaster.finite_differences.gradient import Omega, estimate_gradient, normalized_step, standardize
from simmaster.finite_differences.keys import FiniteDifferencesConfig
from simmaster.finite_differences.messages import Return
from simmaster.finite_differences.noise import Noise
from simmaster.finite_differences.novelty import Archive
from simmaster.finite_differences.population import Population, tag_of
from simmaster.learn.optimizer import Adam
from simmaster.policy.normalizers import Moments
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors, to_device, to_numpy
from simmaster.spaces.layout import Arrays, Layout
from simmaster.training.footprint import WEIGHT_COPIES

_EPOCHS_A_ZETA = 10  # Each new ζ means working out every archived strategy again.
_ADAM_EPSILON = 1e-8
_COUNTERS = ("updates", "steps", "epoch", "lineage")


class ReturnBatch(NamedTuple):
    """The episode returns, observation statistics and probe states for one update."""

    returns: Sequence[Return]
    unperturbed: Sequence[float]
    """The rewards of θ itself since the last update."""
    moments: Mapping[str, Moments]
    probes: Arrays
    """The latest states for ζ. It may be empty."""
    steps: int
    """The run's steps so far, which schedules follow."""


class Edition(NamedTuple):
    """One version of the weights to send to workers, as they are after `number` updates."""

    number: int
    epoch: int
    tag: int
    theta: NDArray[np.float32]
    shared: Arrays


class FiniteDifferenceLearner:
    """Trains `policy`'s actor in place, with gradients estimated from the returns of perturbed copies."""

    def __init__(self, policy: Policy, settings: FiniteDifferencesConfig, seed: int) -> None:
        self.policy, self.population, self.settings = policy, Population(policy), settings
        if not self.population.size:
            raise ConfigError("policy.freeze leaves no parameter to train. Finite differences train only the actor.")
        self.noise = Noise(settings, seed, self.population.size)
        self.updates = self.steps = self.skipped = 0
        self.path = "torch"
        self.epoch = 0
        """Counts the updates that moved θ. Returns age only by those, or a rare long success could never count."""
        self.lineage = secrets.randbits(62)
        """Tells this run from any other, across resumes."""
        self._thetas: dict[int, Tensor] = {}  # By epoch.
        self._omega, self._archive = Omega(), Archive(self.population, settings.max_strategy_history_size)
        self._zeta: Tensors = {}
        self._flat = torch.nn.Parameter(self.population.theta())
        self._adam = Adam({"theta": self._flat}, _ADAM_EPSILON)
        self._check_vmap()

    def update(self, batch: ReturnBatch, before_step: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Update the weights once, and return metrics. No return may be more than `max_age` weight changes old."""
        before_step()
        settings, returns, device = self.settings, batch.returns, self.policy.device
        theta = self._thetas[self.epoch] = self.population.theta()
        self._thetas.pop(self.epoch - settings.max_age - 1, None)
        noise = torch.from_numpy(np.stack([self.noise[each.noise] for each in returns])).to(device)
        perturbations, then = noise.mul_(settings.noise_std), torch.stack([self._thetas[r.epoch] for r in returns])
        reward, entropy = torch.tensor([[r.reward, r.entropy] for r in returns], dtype=torch.float64, device=device).T

        self._omega.note(batch.unperturbed)
        novelty = self._novelty(then + perturbations, batch.probes) if settings.novelty else None
        omega = 0.0 if novelty is None else self._omega.value
        fitness = (1 - omega) * standardize(reward) + (0 if novelty is None else omega * standardize(novelty))
        fitness += value_at(settings.entropy_coef, batch.steps) * standardize(entropy)
        gradient = estimate_gradient(fitness, perturbations, then.sub_(theta), settings.noise_std)
        if not gradient.isfinite().all():
            raise RunError(f"the gradient in update {self.updates + 1} is not finite. Lower algorithm.lr or noise_std.")
        moved = self._stepped(theta, gradient, lr := value_at(settings.lr, batch.steps), omega)
        self.population.assign(moved)
        if novelty is not None:
            self._archive.offer(moved)
            self._omega.adapt()
        for name, moments in batch.moments.items():
            self.population.normalizers()[name].merge(Moments(*(each.to(device) for each in moments)))
        if batch.probes and self.policy.stateful_layers and settings.zeta_size > 1:
            self.policy.update_layer_statistics(to_device(batch.probes, device))

        lag = self.epoch - sum(each.epoch for each in returns) / len(returns)
        self.updates, self.steps = self.updates + 1, self.steps + sum(each.length for each in returns)
        if not torch.equal(moved, theta):
            self.epoch += 1
        metrics = {"lr": lr, "policy_lag": lag, "learned_steps": self.steps, "entropy": float(entropy.mean())}
        metrics |= {"return_std": float(reward.std(correction=0)), "step_norm": float((moved - theta).norm())}
        if self._omega.reward is not None:
            metrics["unperturbed_return"] = self._omega.reward
        return metrics | ({} if novelty is None else {"omega": omega, "novelty": float(novelty.mean())})

    def acting_weights(self) -> Edition:
        """Return a copy for workers of the actor's weights θ, and of the statistics that all perturbations share."""
        theta, shared = self.population.theta(), {name: each.clone() for name, each in self.population.shared().items()}
        return Edition(self.updates, self.epoch, tag_of(theta, self.epoch), to_numpy(theta), to_numpy(shared))

    def footprint(self, environments: int, workers: int) -> dict[str, int]:
        """Estimate the RAM in bytes, by part, with that many environments and workers on this machine."""
        settings, each = self.settings, self._flat.nbytes
        table = 4 * settings.noise_table_size if settings.noise == "table" else 0
        archived = settings.max_strategy_history_size if settings.novelty else 0
        return {
            "weights": (WEIGHT_COPIES + settings.max_age) * each,
            "perturbations": (environments + 3 * settings.batch_size) * each + (1 + workers) * table,
            "archive": 3 * archived * each,  # Saving it takes two more copies.
        }

    def state_dict(self) -> Tensors:
        """Return a CPU copy of the training state: the policy, the optimiser, the novelty search and the counters."""
        state = {f"policy.{name}": tensor for name, tensor in self.policy.state_dict().items()}
        state |= {f"optimizer.{name}": tensor for name, tensor in self._adam.state_dict().items()}
        state |= {f"zeta.{path}": tensor for path, tensor in self._zeta.items()}
        state |= {"omega": self._omega.state(), "archive": self._archive.thetas}
        state["theta_layout"] = torch.tensor(self.population.layout)
        state |= {name: torch.tensor(getattr(self, name)) for name in _COUNTERS}
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()}

    def load_state_dict(self, state: Tensors) -> None:
        """Restore a `state_dict`. Weights that do not fit raise `RuntimeError`.

        If other parameters are frozen now, Adam and the archive start afresh, since they describe another θ.
        """

        def under(prefix: str) -> Tensors:
            return {k.removeprefix(prefix): t.to(self.policy.device) for k, t in state.items() if k.startswith(prefix)}

        self.policy.load_state_dict(under("policy."))
        layout, size = self.population.layout, self.population.size
        if (int(state.get("theta_layout", layout)), state["archive"].shape[1]) == (layout, size):
            self._adam.load_state_dict(under("optimizer."))
            self._archive.thetas = state["archive"].to(self.policy.device)
        self._omega.restore(state["omega"])
        self._zeta = under("zeta.")
        self.updates, self.steps, self.epoch, self.lineage = (int(state[name]) for name in _COUNTERS)

    def _novelty(self, thetas: Tensor, probes: Arrays) -> Tensor | None:
        """Return the novelty of each row of `thetas`, or None with no probe states yet. It renews those when due."""
        if self.updates % _EPOCHS_A_ZETA == 0 or not self._archive.has_probes:
            if probes and (self.settings.collect_zeta or not self._zeta):
                self._zeta = to_device(probes, self.policy.device)
            if not self._zeta:
                return None
            self._archive.probe_with(self._zeta)
        return self._archive.novelty(thetas)

    def _stepped(self, theta: Tensor, gradient: Tensor, lr: float, omega: float) -> Tensor:
        if self.settings.optimizer == "normalized" or not gradient.any():
            return theta + normalized_step(gradient, lr, omega)
        self._flat.data, self._flat.grad = theta.clone(), -gradient
        self._adam.step(lr, theta.new_ones(()), theta.new_zeros((), dtype=torch.bool))
        return self._flat.detach().clone()

    def _check_vmap(self) -> None:
        population, policy = self.population, self.policy
        observation = Layout(policy.spaces.observation, "observation").blanks(2)
        state, noise = (np.zeros((2, size), np.float32) for size in (population.state_size, policy.noise_size))
        try:
            weights = population.split(population.theta().repeat(2, 1))
            population.act(weights, *to_device((observation, state, None, noise), policy.device))
        except RuntimeError as error:
            raise ConfigError(
                f"policy.network: finite differences play many copies of {name_of(policy.settings.network)} at once, "
                f"so it must work under torch.func.vmap.\n{explain(error)}"
            ) from error
