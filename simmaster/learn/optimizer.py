"""The `Optimizer` interface, Adam and AdamW, and a learning rate that follows a schedule and adapts to the KL."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from simmaster.config.values import Scheduled, value_at
from simmaster.policy.tensors import Tensors

Number = float | Tensor
"""A number, or in a CUDA graph a scalar tensor that holds it."""

_MOMENTS = ("exp_avg", "exp_avg_sq")
_LR_STEP, _LOWEST_LR, _HIGHEST_LR = 1.5, 1e-6, 1e-2
_CAUTIOUS_LR = 1e-5


class AdamState(NamedTuple):
    """Adam's moments and step count for each of some parameters. They are its own tensors, and not copies."""

    averages: list[Tensor]
    squares: list[Tensor]
    steps: list[Tensor]


class Optimizer(ABC):
    """Applies clipped gradients to named parameters. A parameter with no gradient is left alone."""

    def __init__(self, parameters: Mapping[str, torch.nn.Parameter]) -> None:
        self.parameters = dict(parameters)

    @abstractmethod
    def step(self, lr: Number, divisor: Tensor, skip: Tensor) -> None:
        """Step on the gradients divided by `divisor`, unless `skip`, which a GPU may still be computing."""

    @abstractmethod
    def state_dict(self) -> Tensors:
        """Return the state. A parameter's own tensors are named `<parameter>.<key>`, with torch's keys."""

    @abstractmethod
    def load_state_dict(self, saved: Tensors) -> None:
        """Restore a `state_dict`. A parameter that it lacks starts afresh."""

    def advance_to(self, steps: int, lr_factor: float) -> None:  # noqa: B027
        """Set the parameter groups' learning rates, for the run's step count and the KL's `lr_factor`."""

    def clip_and_step(self, lr: Number, max_norm: Number, loss: Tensor, skip: Tensor | bool) -> tuple[Tensor, Tensor]:
        """Step on the gradient, scaled down to `max_norm`. Return its norm, and whether the step was skipped.

        It is skipped if `skip` is true, or if the loss or the gradient is not finite.
        """
        norm = self.gradient_norm()
        skip = ~(norm + loss).isfinite() | skip
        self.step(lr, ((norm + 1e-6) / max_norm).clamp_(min=1), skip)
        return norm, skip

    @torch.no_grad()
    def gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self._gradients().values(), foreach=True).float()

    def _gradients(self) -> Tensors:
        return {name: each.grad for name, each in self.parameters.items() if each.grad is not None}


class Adam(Optimizer):
    """Adam (Kingma and Ba 2015), or with `weight_decay` AdamW (Loshchilov and Hutter 2019), by torch's fused step.

    It never waits for a GPU, and the kernels can take its steps. Building a `torch.optim.Adam` would also import the
    compiler, which takes seconds.
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.nn.Parameter],
        eps: float,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(parameters)
        self.epsilon, self.betas, self.weight_decay = eps, betas, weight_decay
        self._state: dict[str, Tensors] = {}

    @torch.no_grad()
    def step(self, lr: Number, divisor: Tensor, skip: Tensor) -> None:
        gradients = self._gradients()
        averages, squares, steps = self.states_of(gradients)
        adam(
            [self.parameters[name] for name in gradients],
            list(gradients.values()),
            averages,
            squares,
            [],
            steps,
            fused=True,
            grad_scale=divisor,
            found_inf=skip.float(),
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=lr,
            weight_decay=self.weight_decay,
            decoupled_weight_decay=True,
            eps=self.epsilon,
            maximize=False,
        )

    def state_dict(self) -> Tensors:
        return {f"{name}.{key}": value for name, state in self._state.items() for key, value in state.items()}

    def load_state_dict(self, saved: Tensors) -> None:
        for name in self.parameters:
            if f"{name}.step" in saved:
                for key, value in self._state_of(name).items():
                    value.copy_(saved[f"{name}.{key}"])

    def states_of(self, names: Iterable[str]) -> AdamState:
        """Return the named parameters' state, which starts at zero for one that has had no step."""
        states = [self._state_of(name) for name in names]
        return AdamState(*([state[key] for state in states] for key in (*_MOMENTS, "step")))

    def _state_of(self, name: str) -> Tensors:
        if name not in self._state:  # The fused step needs the moments laid out as their parameter is.
            parameter = self.parameters[name]
            step = torch.zeros((), dtype=torch.float32, device=parameter.device)
            self._state[name] = {"step": step, **{key: torch.zeros_like(parameter) for key in _MOMENTS}}
        return self._state[name]


class LearningRate:
    """A scheduled learning rate, lowered when the KL is over twice `kl_target` and raised when under half."""

    def __init__(self, schedule: Scheduled, kl_target: Scheduled | None) -> None:
        self.factor = 1.0
        self._schedule, self._kl_target = schedule, kl_target

    def at(self, steps: int) -> float:
        return float(self.factor * value_at(self._schedule, steps))

    def start_low(self) -> None:
        """If the rate adapts, begin at 1e-5 at most, from which it climbs as far as the KL allows."""
        if self._kl_target is not None:
            self.factor = _CAUTIOUS_LR / max(self.at(0), _CAUTIOUS_LR)

    def adapt(self, kl: float, steps: int) -> None:
        """Lower or raise the rate by up to 1.5× for an update's `kl`, but not down past 1e-6 or up past 1e-2."""
        if self._kl_target is None or not (lr := self.at(steps)):
            return
        if kl > 2 * (target := value_at(self._kl_target, steps)):
            self.factor *= min(1.0, max(1 / _LR_STEP, _LOWEST_LR / lr))
        elif kl < target / 2:
            self.factor *= max(1.0, min(_LR_STEP, _HIGHEST_LR / lr))
