"""`FusedAdam`: Adam's step by a kernel, on the state of the ordinary optimiser, so that checkpoints are the same."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simmaster.kernels.adam import AdamPlan, adam_step
from simmaster.kernels.plans import Vector
from simmaster.learn.optimizer import Adam
from simmaster.policy.fused.flat import FlatPolicy


class _AdamState(NamedTuple):
    """Flat views of Adam's two moments for some weights, and of their one step count."""

    averages: Vector
    squares: Vector
    step: Vector


class FusedAdam:
    """Steps an `Adam` whose parameters are on the CPU."""

    def __init__(self, optimizer: Adam) -> None:
        self._optimizer = optimizer
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in optimizer.parameters.items()}
        self._is_possible = all(each.dtype == torch.float32 and each.is_contiguous() for each in self._names)
        self._states: dict[Tensor, _AdamState] = {}

    def plan(self, lr: float, max_norm: float) -> AdamPlan:
        adam = self._optimizer
        return AdamPlan._make(map(float, (lr, *adam.betas, adam.epsilon, adam.weight_decay, max_norm)))

    def clip_and_step(self, lr: float, max_norm: float, loss: Tensor, skip: Tensor | bool) -> tuple[Tensor, Tensor]:
        """Do what `Adam.clip_and_step` does."""
        if not self._is_possible:
            return self._optimizer.clip_and_step(lr, max_norm, loss, skip)
        gradients = [(each, each.grad.numpy().ravel()) for each in self._names if each.grad is not None]
        norm, plan = math.sqrt(sum(float(np.vdot(each, each)) for _, each in gradients)), self.plan(lr, max_norm)
        skip = bool(skip) or not math.isfinite(norm + loss.item())
        for parameter, gradient in () if skip else gradients:
            averages, squares, step = self._state_of(parameter)
            step[0] += 1
            adam_step(plan, int(step[0]), norm, gradient, _as_vector(parameter), averages, squares)
        return torch.tensor(norm), torch.tensor(skip)

    def steps_alike(self, parameters: Sequence[Tensor]) -> bool:
        """Return whether these parameters are all trained, and have all had the same number of steps."""
        is_trained = self._is_possible and all(each in self._names for each in parameters)
        return is_trained and len({self._state_of(each).step.item() for each in parameters}) == 1

    @contextmanager
    def flattened(self, flat: FlatPolicy) -> Iterator[_AdamState]:
        """Yield a copy of the state, laid out as `flat.weights` are. On exit, copy it and those weights back."""
        states = [self._state_of(each) for each in flat.parameters]
        averages, squares, steps = map(np.concatenate, zip(*states, strict=True))
        yield _AdamState(averages, squares, steps[:1])
        for parameter, span, state in zip(flat.parameters, flat.spans, states, strict=True):
            _as_vector(parameter)[:] = flat.weights[span]
            state.averages[:], state.squares[:], state.step[:] = averages[span], squares[span], steps[0]

    def _state_of(self, parameter: Tensor) -> _AdamState:
        if parameter not in self._states:
            parts = self._optimizer.states_of([self._names[parameter]])
            self._states[parameter] = _AdamState._make(_as_vector(part) for [part] in parts)
        return self._states[parameter]


def _as_vector(tensor: Tensor) -> Vector:
    return tensor.detach().numpy().reshape(-1)
