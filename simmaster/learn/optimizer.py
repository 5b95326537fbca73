"""Adam's state, around torch's fused step. Building a `torch.optim.Adam` imports the compiler, which takes seconds."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam

from simmaster.config.values import Scheduled, value_at
from simmaster.policy.tensors import Tensors

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Adam:
    """Kingma and Ba 2015, with their two decay rates. A parameter with no gradient is left alone."""

    def __init__(self, parameters: Mapping[str, torch.nn.Parameter], epsilon: float) -> None:
        self.parameters = dict(parameters)
        self._epsilon = epsilon
        self._state: dict[str, Tensors] = {}

    def zero_grad(self) -> None:
        """Drop the gradients."""
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def gradient_norm(self) -> Tensor:
        """The length of all the gradients as one vector."""
        return torch.nn.utils.get_total_norm(self._gradients().values(), foreach=True).float()

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor, skip: Tensor) -> None:
        """Move the parameters by their gradients over `divisor`, unless `skip`. A GPU decides that by itself."""
        gradients = self._gradients()
        states = [self._state_of(name) for name in gradients]
        averages, squares, steps = ([state[key] for state in states] for key in (*_MOMENTS, "step"))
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
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=0.0,
            eps=self._epsilon,
            maximize=False,
        )

    def state_dict(self) -> Tensors:
        """As `<parameter>.exp_avg`, `.exp_avg_sq` and `.step`."""
        return {f"{name}.{key}": value for name, state in self._state.items() for key, value in state.items()}

    def load_state_dict(self, saved: Tensors) -> None:
        """The inverse of `state_dict`."""
        for name in self.parameters:
            if f"{name}.step" in saved:
                for key, value in self._state_of(name).items():
                    value.copy_(saved[f"{name}.{key}"])

    def _gradients(self) -> Tensors:
        return {name: each.grad for name, each in self.parameters.items() if each.grad is not None}

    def _state_of(self, name: str) -> Tensors:
        if name not in self._state:  # The fused step needs the moments laid out as their parameter is.
            parameter = self.parameters[name]
            step = torch.zeros((), dtype=torch.float32, device=parameter.device)
            self._state[name] = {"step": step, **{key: torch.zeros_like(parameter) for key in _MOMENTS}}
        return self._state[name]


_STEP = 1.5
_LOWEST, _HIGHEST = 1e-6, 1e-2


class LearningRate:
    """With a `kl_target`, the rate falls after an update whose KL is over twice that, and rises if it is under half."""

    def __init__(self, schedule: Scheduled, kl_target: Scheduled | None) -> None:
        self.factor = 1.0
        self._schedule, self._kl_target = schedule, kl_target

    def at(self, steps: int) -> float:
        """The rate once this many rows have been learned from."""
        return float(self.factor * value_at(self._schedule, steps))

    def adapt(self, kl: float, steps: int) -> None:
        """Take note of an update. The factor never carries the rate out of a safe range, or further out."""
        if self._kl_target is None or not (rate := self.at(steps)):
            return
        if kl > 2 * (target := value_at(self._kl_target, steps)):
            self.factor *= min(1.0, max(1 / _STEP, _LOWEST / rate))
        elif kl < target / 2:
            self.factor *= max(1.0, min(_STEP, _HIGHEST / rate))
