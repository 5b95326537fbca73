"""Kernels for PPO: one minibatch's gradient, and all of an update's gradient steps in one call.

`algorithms/ppo.py` defines the loss.
"""

from typing import NamedTuple

import numpy as np

from simmaster.kernels.adam import AdamPlan, adam_step
from simmaster.kernels.evaluation import StoredRows, backward, evaluate, rows_of, take
from simmaster.kernels.heads import RowScores
from simmaster.kernels.jit import helper, kernel
from simmaster.kernels.plans import (
    BoolVector,
    IntVector,
    Matrix,
    PolicyPlan,
    Vector,
)

METRICS = ("loss", "policy_loss", "value_loss", "entropy", "clip_fraction", "approx_kl", "grad_norm")
_LOSS, _POLICY_LOSS, _VALUE_LOSS, _ENTROPY, _CLIP_FRACTION, _APPROX_KL, _GRAD_NORM = range(len(METRICS))


class PPOPlan(NamedTuple):
    """The coefficients of PPO's loss."""

    clip: float
    value_coef: float
    entropy_coef: float
    largest_log_ratio: float


class PPOBatch(NamedTuple):
    """All that PPO needs of a batch, but for the towers' inputs."""

    stored: StoredRows
    valid: BoolVector
    log_prob: Vector
    advantage: Vector
    returns: Vector


@helper
def _loss(
    ppo: PPOPlan, return_scale: float, batch: PPOBatch, rows: IntVector, now: RowScores, metrics: Vector
) -> RowScores:
    """Write the loss and its terms into `metrics`, and return the gradients of `now`, which scores these rows."""
    count = 0
    for row in rows:
        count += batch.valid[row]
    d_now = RowScores(np.zeros_like(now.value), np.zeros_like(now.value), np.zeros_like(now.value))
    sums = np.zeros(len(metrics))
    for i, row in enumerate(rows):
        if not batch.valid[row]:
            continue
        advantage, log_ratio = batch.advantage[row], float(now.log_prob[i] - batch.log_prob[row])
        is_capped = log_ratio > ppo.largest_log_ratio
        log_ratio = ppo.largest_log_ratio if is_capped else log_ratio
        ratio = np.exp(log_ratio)
        clipped = min(max(ratio, 1 - ppo.clip), 1 + ppo.clip)
        is_flat = clipped * advantage < ratio * advantage
        error = (now.value[i] - batch.returns[row]) * return_scale
        sums[_POLICY_LOSS] -= (clipped if is_flat else ratio) * advantage
        sums[_VALUE_LOSS] += error * error
        sums[_ENTROPY] += now.entropy[i]
        sums[_CLIP_FRACTION] += ratio != clipped
        sums[_APPROX_KL] += ratio - 1 - log_ratio
        d_now.log_prob[i] = 0 if is_flat or is_capped else -ratio * advantage / count
        d_now.value[i] = 2 * ppo.value_coef * error * return_scale / count
        d_now.entropy[i] = -ppo.entropy_coef / count
    sums[_LOSS] = sums[_POLICY_LOSS] + ppo.value_coef * sums[_VALUE_LOSS] - ppo.entropy_coef * sums[_ENTROPY]
    for column in range(len(metrics)):
        metrics[column] = sums[column] / count
    return d_now


@kernel
def ppo_backward(
    plan: PolicyPlan,
    weights: Vector,
    ppo: PPOPlan,
    batch: PPOBatch,
    segments: IntVector,
    actor_inputs: Matrix,
    critic_inputs: Matrix,
    gradient: Vector,
    metrics: Vector,
) -> tuple[Matrix, Matrix]:
    """Write the loss's gradient and `METRICS` for these segments of the batch, whose inputs are given.

    Return the gradients for encoders in torch, as `backward` does.
    """
    done = evaluate(plan, weights, batch.stored, segments, actor_inputs, critic_inputs)
    d_scores = _loss(ppo, plan.heads.return_scale, batch, rows_of(batch.stored, segments), done.scores, metrics)
    return backward(plan, weights, done, d_scores, np.empty((0, 0), np.float32), gradient)


@kernel
def ppo_update(
    plan: PolicyPlan,
    weights: Vector,
    ppo: PPOPlan,
    batch: PPOBatch,
    actor_inputs: Matrix,
    critic_inputs: Matrix,
    order: IntVector,
    bounds: IntVector,
    adam: AdamPlan,
    steps_before: int,
    metrics: Matrix,
) -> int:
    """Take a gradient step on each minibatch, and write a row of `METRICS` for each. Return the number taken.

    Minibatch `i` has the segments `order[bounds[i] : bounds[i + 1]]`. A loss or a gradient that is not finite ends
    the update before it changes the weights.
    """
    gradient = np.empty_like(weights)
    for step in range(len(metrics)):
        segments = order[bounds[step] : bounds[step + 1]]
        rows = rows_of(batch.stored, segments)
        inputs = take(actor_inputs, rows), take(critic_inputs, rows)
        ppo_backward(plan, weights, ppo, batch, segments, inputs[0], inputs[1], gradient, metrics[step])
        metrics[step, _GRAD_NORM] = norm = np.sqrt(np.dot(gradient, gradient))
        if not np.isfinite(norm + metrics[step, _LOSS]):
            return step
        adam_step(adam, steps_before + step + 1, weights, gradient, norm)
    return len(metrics)
