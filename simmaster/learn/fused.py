"""`FusedObjective`: the gradients of `Objective`, or a whole update, with as much as possible done by the kernels."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from simmaster.algorithms.algorithm import LARGEST_LOG_RATIO
from simmaster.algorithms.minibatch import StepsWithTargets, by_path
from simmaster.algorithms.ppo import PPO
from simmaster.kernels.adam import AdamPlan
from simmaster.kernels.plans import Vector
from simmaster.kernels.ppo import METRICS, PPOBatch, PPOPlan, ppo_backward, ppo_update
from simmaster.learn.objective import Backward, GradientStep, LossReport, Objective
from simmaster.learn.optimizer import BETAS, Adam
from simmaster.policy.fused.evaluation import FusedBatch, as_array, both_towers
from simmaster.policy.fused.flat import FlatPolicy

_MOST_PRODUCTS = 250_000_000
"""Weights × rows. A larger gradient step is all arithmetic, which only torch can share among cores."""
_MOST_INPUTS = 1 << 25  # The numbers that a whole batch may have once it is preprocessed, as by one-hot encoding.
_STEPS_A_CALL = 256  # So that the watchdog hears from a very long update.


class FusedObjective:
    """Speeds up an objective whose policy `can_fuse`."""

    def __init__(self, objective: Objective, minibatch_size: int) -> None:
        self._objective, self._flat = objective, FlatPolicy(objective.policy, _MOST_PRODUCTS / minibatch_size)
        self._gradient = np.empty_like(self._flat.weights)
        self._gradient_views = self._flat.views_of(self._gradient)

    @property
    def is_usable(self) -> bool:
        return not self._flat.is_hooked

    def backward_for(self, batch: StepsWithTargets) -> Backward:
        """Return a `Backward` that runs the network in the kernels, and the loss too if it is PPO's."""
        fused = self._fuse(batch)
        if ppo := self._ppo():
            return partial(self._backward_ppo, ppo, fused, _for_ppo(batch, fused))

        def backward(segments: Tensor) -> LossReport:
            now = fused.evaluate(segments, lambda: batch.select(segments).evaluate(self._flat.policy))
            return self._objective.backward(batch.select(segments), now)

        return backward

    def can_update(self, batch: StepsWithTargets, optimizer: Adam) -> bool:
        """Return whether the kernels can do everything: the encoders, the loss, and Adam on every parameter alike."""
        flat = self._flat
        inputs = batch.valid.numel() * sum(map(np.prod, flat.policy.inputs.shapes.values()))
        is_all_ours = flat.has_encoders and self._ppo() is not None
        return is_all_ours and inputs <= _MOST_INPUTS and optimizer.shared_state(flat.parameters) is not None

    @torch.no_grad()
    def update(
        self,
        batch: StepsWithTargets,
        minibatches: Sequence[Tensor],
        optimizer: Adam,
        lr: float,
        max_grad_norm: float,
        before_call: Callable[[], None],
    ) -> GradientStep:
        """Take a gradient step on each minibatch. Return the mean of their metrics, or the first that is not finite."""
        flat, fused, ppo, state = (
            self._flat,
            self._fuse(batch),
            self._ppo(),
            optimizer.shared_state(self._flat.parameters),
        )
        assert ppo is not None
        assert state is not None
        averages, squares = (as_array(torch.cat([each.flatten() for each in part])) for part in state[:2])
        adam = AdamPlan(lr, *BETAS, optimizer.epsilon, max_grad_norm, averages, squares)
        columns, inputs = _for_ppo(batch, fused), both_towers(fused.inputs())
        order, bounds = torch.cat(list(minibatches)).numpy(), np.cumsum([0, *map(len, minibatches)])
        metrics, before, taken = np.empty((len(minibatches), len(METRICS)), np.float32), int(state.steps[0]), 0
        for start in range(0, len(minibatches), _STEPS_A_CALL):
            before_call()
            rows = metrics[start : start + _STEPS_A_CALL]
            taken += ppo_update(
                flat.plan, flat.weights, ppo, columns, *inputs, order, bounds[start:], adam, before + start, rows
            )
            if failed := taken < start + len(rows):
                break
        ours = [*flat.weight_views, *flat.views_of(averages), *flat.views_of(squares)]
        torch._foreach_copy_([*flat.parameters, *state.averages, *state.squares], ours)
        torch._foreach_add_(state.steps, taken)
        loss, terms, approx_kl = _report(summary := metrics[taken] if failed else metrics.mean(0))
        return GradientStep(
            loss, terms, {"approx_kl": approx_kl, "grad_norm": torch.tensor(summary[-1])}, torch.tensor(failed)
        )

    def _fuse(self, batch: StepsWithTargets) -> FusedBatch:
        self._flat.refresh()
        observation, action = map(by_path, self._flat.policy.spaces, (batch.observation, batch.action))
        return FusedBatch(self._flat, observation, batch.state, batch.first, batch.action_mask, action)

    def _ppo(self) -> PPOPlan | None:
        """Return the loss's coefficients if it is PPO's own, and nothing needs torch to deliver the gradients."""
        algorithm = self._objective.algorithm
        methods = [getattr(method, "__func__", None) for method in (algorithm.loss, algorithm.actor_critic_loss)]
        if not isinstance(algorithm, PPO) or methods != [PPO.loss, PPO.actor_critic_loss]:
            return None
        coefficients = algorithm.clip, algorithm.value_coef, algorithm.entropy_coef
        if not all(isinstance(each, int | float) for each in coefficients) or not all(
            map(_is_plain, self._flat.parameters)
        ):
            return None
        return PPOPlan(*map(float, coefficients), LARGEST_LOG_RATIO)

    def _backward_ppo(self, ppo: PPOPlan, fused: FusedBatch, columns: PPOBatch, segments: Tensor) -> LossReport:
        flat, inputs, metrics = self._flat, fused.inputs(segments), np.empty(len(METRICS), np.float32)
        flat.refresh_weights()
        d_inputs = ppo_backward(
            flat.plan, flat.weights, ppo, columns, segments.numpy(), *both_towers(inputs), self._gradient, metrics
        )
        self._objective.clear_gradients()
        for parameter, gradient in zip(flat.parameters, self._gradient_views, strict=True):
            parameter.grad = gradient
        if encoded := [(x, torch.from_numpy(d_x)) for x, d_x in zip(inputs, d_inputs, strict=False) if x.requires_grad]:
            with self._objective.explaining_backward():
                torch.autograd.backward(*zip(*encoded, strict=True))
        return _report(metrics)


def _is_plain(parameter: Tensor) -> bool:
    return parameter.requires_grad and not (parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def _for_ppo(batch: StepsWithTargets, fused: FusedBatch) -> PPOBatch:
    numbers = (as_array(column).reshape(-1) for column in (batch.log_prob, batch.advantage, batch.returns))
    return PPOBatch(fused.stored, as_array(batch.valid, bool).reshape(-1), *numbers)


def _report(metrics: Vector) -> LossReport:
    loss, *terms, approx_kl, _ = torch.from_numpy(metrics).unbind()
    return LossReport(loss, dict(zip(METRICS[1:], terms, strict=False)), approx_kl)
