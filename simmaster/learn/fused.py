"""Learning with the kernels: all of an update's gradient steps where they can, and otherwise part of each step."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from simmaster.algorithms.algorithm import LARGEST_LOG_RATIO, Algorithm
from simmaster.algorithms.minibatch import StepsWithTargets, select_segments
from simmaster.algorithms.ppo import PPO
from simmaster.kernels.plans import Matrix, Vector
from simmaster.kernels.ppo import METRICS, PPOBatch, PPOPlan, ppo_backward, ppo_update
from simmaster.learn.fused_adam import FusedAdam
from simmaster.learn.objective import GradientStep, LossReport, Objective
from simmaster.learn.optimizer import Adam, Optimizer
from simmaster.policy.fused.evaluation import FusedBatch, as_array, both_towers
from simmaster.policy.fused.flat import FlatPolicy
from simmaster.spaces.leaves import by_path

# One call's limits, so that a very long update can be watched and abandoned. The second is on weights × rows.
_STEPS_A_CALL, _PRODUCTS_A_CALL = 256, 5_000_000_000
_PIECE_ROWS, _FEWEST_PIECES = 512, 4  # A piece's activations stay in a core's cache.


class FusedUpdate:
    """One update by the kernels: all its steps at once if it `can_take_steps`, or else each one's `backward`."""

    def __init__(
        self, objective: Objective, flat: FlatPolicy, adam: FusedAdam | None, batch: StepsWithTargets, in_pieces: bool
    ) -> None:
        self._objective, self._flat, self._adam, self._batch, self._in_pieces = objective, flat, adam, batch, in_pieces
        flat.refresh()
        observation, action = map(by_path, flat.policy.spaces, (batch.observation, batch.action))
        self._fused = FusedBatch(flat, observation, batch.state, batch.first, batch.action_mask, action)
        self._ppo = _ppo_plan(objective.algorithm) if all(each.requires_grad for each in flat.parameters) else None
        numbers = (as_array(column).reshape(-1) for column in (batch.log_prob, batch.advantage, batch.returns))
        self._columns = PPOBatch(self._fused.stored, as_array(batch.valid, bool).reshape(-1), *numbers)

    @property
    def can_take_steps(self) -> bool:
        """Whether the kernels can do everything: the encoders, the loss, and Adam on every parameter alike."""
        is_ours = self._ppo is not None and self._fused.all_inputs is not None and not self._in_pieces
        return is_ours and self._adam is not None and self._adam.steps_alike(self._flat.parameters)

    def take_steps(
        self, minibatches: Iterator[Tensor], lr: float, max_norm: float, before_call: Callable[[], None]
    ) -> GradientStep:
        """Take a gradient step on each minibatch. Return their mean as one step, or the first that is not finite."""
        assert self._ppo is not None
        assert self._adam is not None
        assert self._fused.all_inputs is not None
        flat, adam = self._flat, self._adam.plan(lr, max_norm)
        loss_and_batch = flat.plan, flat.weights, self._ppo, self._columns, *both_towers(self._fused.all_inputs)
        products = flat.weights.size * self._objective.algorithm._settings.minibatch_size
        steps_a_call = max(1, min(_STEPS_A_CALL, _PRODUCTS_A_CALL // products))
        totals, count, failed = np.zeros(len(METRICS)), 0, None
        with self._adam.flattened(flat) as (averages, squares, step):
            while failed is None and (chunk := list(islice(minibatches, steps_a_call))):
                before_call()
                order, bounds = torch.cat(chunk).numpy(), np.cumsum([0, *map(len, chunk)])
                metrics, last = np.empty((len(chunk), len(METRICS)), np.float32), chunk[-1]
                taken = ppo_update(*loss_and_batch, order, bounds, adam, int(step[0]), averages, squares, metrics)
                step += taken
                totals, count = totals + metrics[:taken].sum(0), count + taken
                failed = metrics[taken] if taken < len(chunk) else None
        summary = (totals / count).astype(np.float32) if failed is None else failed
        loss, terms, approx_kl = _report(summary)
        ours = {"approx_kl": approx_kl, "grad_norm": torch.tensor(summary[-1])}
        return GradientStep(last, loss, terms, ours, not_finite=torch.tensor(failed is not None))

    def backward(self, segments: Tensor) -> LossReport:
        """Compute the loss on these segments and set the gradients, as `Objective.backward` does."""
        if self._ppo is None:  # The loss is torch's.
            return self._objective.backward(select_segments(self._batch, segments), self._fused.evaluate(segments))
        self._flat.refresh_weights()
        if self._in_pieces:
            return self._backward_in_pieces(segments)
        inputs = self._fused.inputs(segments)
        gradient, metrics, d_inputs = self._compute(segments, inputs)
        self._set_gradients(gradient)
        # Passing the gradients to `backward` would do the same, but it imports SymPy, which takes 35 MiB.
        pairs = zip(inputs, d_inputs, strict=False)  # A shared tower has one input.
        if products := [(x * torch.from_numpy(d_x)).sum() for x, d_x in pairs if x.requires_grad]:
            with self._objective.explaining_backward():
                torch.autograd.backward(products)
        return _report(metrics)

    def _backward_in_pieces(self, rows: Tensor) -> LossReport:
        """Share a large minibatch's rows among torch's number of threads. That number changes no bit of the result."""
        pieces = torch.split(rows, _PIECE_ROWS)
        gradient, metrics = np.zeros_like(self._flat.weights), np.zeros(len(METRICS), np.float32)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            results = pool.map(lambda piece: self._compute(piece, self._fused.inputs(piece)), pieces)
            for piece, (its_gradient, its_metrics, _) in zip(pieces, results, strict=True):
                share = len(piece) / len(rows)
                gradient, metrics = gradient + share * its_gradient, metrics + share * its_metrics
        self._set_gradients(gradient)
        return _report(metrics)

    def _compute(self, segments: Tensor, inputs: list[Tensor]) -> tuple[Vector, Vector, tuple[Matrix, Matrix]]:
        """Return the gradient of PPO's loss on these segments, its `METRICS`, and the gradients of the inputs."""
        assert self._ppo is not None
        flat = self._flat
        gradient, metrics = np.empty_like(flat.weights), np.zeros(len(METRICS), np.float32)
        d_inputs = ppo_backward(
            flat.plan, flat.weights, self._ppo, self._columns, segments.numpy(), *both_towers(inputs), gradient, metrics
        )
        return gradient, metrics, d_inputs

    def _set_gradients(self, gradient: Vector) -> None:
        self._objective.clear_gradients()
        for parameter, view in zip(self._flat.parameters, self._flat.views_of(gradient), strict=True):
            parameter.grad = view


class FusedLearning:
    """The kernels' state between updates: flat weights and Adam. The objective's policy must pass `can_fuse`."""

    def __init__(self, objective: Objective, optimizer: Optimizer, minibatch_size: int) -> None:
        self._objective, self._flat = objective, FlatPolicy(objective.policy, minibatch_size)
        is_too_large = not self._flat.fuses_encoders and _suits_pieces(objective, minibatch_size)
        for_pieces = FlatPolicy(objective.policy, _PIECE_ROWS) if is_too_large else self._flat
        self._in_pieces = is_too_large and for_pieces.fuses_encoders
        if self._in_pieces:
            self._flat = for_pieces
        self.adam = FusedAdam(optimizer) if isinstance(optimizer, Adam) else None

    def begin(self, batch: StepsWithTargets) -> FusedUpdate | None:
        """Prepare an update from this batch, or return None if torch must do it: to call a hook, or to share cores."""
        flat = self._flat
        has_gradient_hooks = any(each._backward_hooks or each._post_accumulate_grad_hooks for each in flat.parameters)
        if flat.is_hooked or has_gradient_hooks or flat.is_too_large:
            return None
        return FusedUpdate(self._objective, flat, self.adam, batch, self._in_pieces)


def _suits_pieces(objective: Objective, minibatch_size: int) -> bool:
    """Whether a minibatch is large, and its loss is PPO's own mean over rows that do not depend on each other."""
    policy, algorithm = objective.policy, objective.algorithm
    is_by_row = not (policy.state_size or algorithm.whole_segments) and _ppo_plan(algorithm) is not None
    is_all_trained = all(each.requires_grad for each in policy.parameters())
    return is_by_row and is_all_trained and minibatch_size >= _FEWEST_PIECES * _PIECE_ROWS


def _ppo_plan(algorithm: Algorithm) -> PPOPlan | None:
    """Return the loss's coefficients, if the loss is PPO's own and they are plain numbers."""
    methods = [getattr(method, "__func__", None) for method in (algorithm.loss, algorithm.actor_critic_loss)]
    if not isinstance(algorithm, PPO) or methods != [PPO.loss, PPO.actor_critic_loss]:
        return None
    coefficients = algorithm.clip, algorithm.value_coef, algorithm.entropy_coef
    if not all(isinstance(each, int | float) for each in coefficients):
        return None
    return PPOPlan._make([*map(float, coefficients), LARGEST_LOG_RATIO])


def _report(metrics: Vector) -> LossReport:
    loss, *terms, approx_kl, _ = torch.from_numpy(metrics).unbind()
    return LossReport(loss, dict(zip(METRICS[1:], terms, strict=False)), approx_kl)
