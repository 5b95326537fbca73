"""The Adam optimiser, and a learning rate that follows a schedule and adapts to the KL divergence."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from simmaster.config.values import Scheduled, value_at
from simmaster.policy.tensors import Tensors

BETAS = 0.9, 0.999
_MOMENTS = ("exp_avg", "exp_avg_sq")
_LR_STEP, _LOWEST_LR, _HIGHEST_LR = 1.5, 1e-6, 1e-2


class AdamState(NamedTuple):
    """Adam's moments and step count for each of some parameters. They are its own tensors, and not copies."""

    averages: list[Tensor]
    squares: list[Tensor]
    steps: list[Tensor]


class Adam:
    """Adam (Kingma and Ba 2015) by torch's fused step. A parameter with no gradient is left alone.

    Building a `torch.optim.Adam` would import the compiler, which takes seconds.
    """

    def __init__(self, parameters: Mapping[str, torch.nn.Parameter], epsilon: float) -> None:
        self.parameters = dict(parameters)
        self.epsilon = epsilon
        self._state: dict[str, Tensors] = {}

    @torch.no_grad()
    def gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self._gradients().values(), foreach=True).float()

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor, skip: Tensor) -> None:
        """Apply Adam to the gradients divided by `divisor`, unless `skip`, a tensor that avoids a GPU sync."""
        gradients = self._gradients()
        averages, squares, steps = self._states_of(gradients)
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
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=lr,
            weight_decay=0.0,
            eps=self.epsilon,
            maximize=False,
        )

    def shared_state(self, parameters: Sequence[Tensor]) -> AdamState | None:
        """Return the state of these parameters if Adam trains them all, and they have had the same number of steps."""
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        if not all(id(parameter) in names for parameter in parameters):
            return None
        state = self._states_of(names[id(parameter)] for parameter in parameters)
        return state if len({step.item() for step in state.steps}) == 1 else None

    def state_dict(self) -> Tensors:
        """Return the state, as `<parameter>.exp_avg`, `.exp_avg_sq` and `.step`."""
        return {f"{name}.{key}": value for name, state in self._state.items() for key, value in state.items()}

    def load_state_dict(self, saved: Tensors) -> None:
        for name in self.parameters:
            if f"{name}.step" in saved:
                for key, value in self._state_of(name).items():
                    value.copy_(saved[f"{name}.{key}"])

    def _gradients(self) -> Tensors:
        return {name: each.grad for name, each in self.parameters.items() if each.grad is not None}

    def _states_of(self, names: Iterable[str]) -> AdamState:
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

    def adapt(self, kl: float, steps: int) -> None:
        """Lower or raise the rate by up to 1.5× for an update's `kl`, but not down past 1e-6 or up past 1e-2."""
        if self._kl_target is None or not (lr := self.at(steps)):
            return
        if kl > 2 * (target := value_at(self._kl_target, steps)):
            self.factor *= min(1.0, max(1 / _LR_STEP, _LOWEST_LR / lr))
        elif kl < target / 2:
            self.factor *= max(1.0, min(_LR_STEP, _HIGHEST_LR / lr))
