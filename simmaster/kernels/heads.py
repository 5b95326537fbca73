"""Kernels for the action distribution and the value. `policy/distributions.py` defines what they compute.

A *distribution* has a row for each observation: the log-probability of each value of each categorical choice, and
then each Gaussian's mean. A mask has the columns of the log-probabilities, or no rows if every action is legal.
"""

import math
from typing import NamedTuple

import numpy as np

from simmaster.kernels.jit import helper
from simmaster.kernels.layers import HALF, ONE, ZERO, dense, input_gradients, parameter_gradients
from simmaster.kernels.plans import ActionRows, BoolMatrix, HeadsPlan, Matrix, Vector

_ILLEGAL_LOGIT = np.float32(-1e9)
_LOG_SQRT_TAU = np.float32(0.5 * math.log(math.tau))


class RowScores(NamedTuple):
    """Each row's log-probability of its action, entropy and value, or the gradients of those."""

    log_prob: Vector
    entropy: Vector
    value: Vector


@helper
def distribution_of(heads: HeadsPlan, weights: Vector, features: Matrix, mask: BoolMatrix) -> Matrix:
    outputs, bounds = np.empty((len(features), heads.layers[0].outputs), np.float32), heads.bounds
    dense(heads.layers[0], weights, features, outputs)
    for row in range(len(mask)):
        for column in range(mask.shape[1]):
            outputs[row, column] = outputs[row, column] if mask[row, column] else _ILLEGAL_LOGIT
    for row in range(len(outputs)):
        for choice in range(len(bounds) - 1):
            columns = range(bounds[choice], bounds[choice + 1])
            largest, total = outputs[row, bounds[choice]], ZERO
            for column in columns:
                largest = max(largest, outputs[row, column])
            for column in columns:
                outputs[row, column] -= largest
                total += np.exp(outputs[row, column])
            log_total = np.log(total)
            for column in columns:
                outputs[row, column] -= log_total
    return outputs


@helper
def sample(heads: HeadsPlan, weights: Vector, distribution: Matrix, noise: Matrix) -> ActionRows:
    """Sample actions, given Gumbel noise in the columns of the log-probabilities and normal noise in the means'."""
    rows, bounds, means = len(distribution), heads.bounds, heads.bounds[-1]
    choices, stds = np.empty((rows, len(bounds) - 1), np.int64), _deviations(heads, weights)
    samples = np.empty((rows, len(stds)), np.float32)
    for row in range(rows):
        for choice in range(len(bounds) - 1):
            best = bounds[choice]
            for column in range(best + 1, bounds[choice + 1]):
                if distribution[row, column] + noise[row, column] > distribution[row, best] + noise[row, best]:
                    best = column
            choices[row, choice] = best - bounds[choice]
        for i in range(len(stds)):
            samples[row, i] = distribution[row, means + i] + stds[i] * noise[row, means + i]
    return ActionRows(choices, samples)


@helper
def score(
    heads: HeadsPlan, weights: Vector, distribution: Matrix, critic_features: Matrix, actions: ActionRows
) -> RowScores:
    rows, bounds, means, stds = len(distribution), heads.bounds, heads.bounds[-1], _deviations(heads, weights)
    log_prob, entropy, value = np.zeros(rows, np.float32), np.zeros(rows, np.float32), np.empty(rows, np.float32)
    dense(heads.layers[1], weights, critic_features, value.reshape(rows, 1))
    for row in range(rows):
        value[row] = np.float32(heads.return_shift) + value[row] / np.float32(heads.return_scale)
        for choice in range(len(bounds) - 1):
            chosen = bounds[choice] + actions.choices[row, choice]
            if not bounds[choice] <= chosen < bounds[choice + 1]:
                raise IndexError("a stored action is outside its space")
            log_prob[row] += distribution[row, chosen]
        for column in range(means):
            entropy[row] -= np.exp(distribution[row, column]) * distribution[row, column]
        for i in range(len(stds)):
            z, log_std = (actions.samples[row, i] - distribution[row, means + i]) / stds[i], weights[heads.log_std + i]
            log_prob[row] -= HALF * z * z + log_std + _LOG_SQRT_TAU
            entropy[row] += HALF + log_std + _LOG_SQRT_TAU
    return RowScores(log_prob, entropy, value)


@helper
def _deviations(heads: HeadsPlan, weights: Vector) -> Vector:
    stds = np.empty(heads.layers[0].outputs - heads.bounds[-1], np.float32)
    for i in range(len(stds)):
        stds[i] = np.exp(weights[heads.log_std + i])
    return stds


@helper
def heads_backward(
    heads: HeadsPlan,
    weights: Vector,
    features: Matrix,
    critic_features: Matrix,
    mask: BoolMatrix,
    actions: ActionRows,
    distribution: Matrix,
    d_scores: RowScores,
    gradient: Vector,
) -> tuple[Matrix, Matrix]:
    """Write the gradients of the heads' parameters, and return those of `features` and `critic_features`."""
    rows, bounds, means, stds = len(distribution), heads.bounds, heads.bounds[-1], _deviations(heads, weights)
    d_outputs, d_value = np.empty_like(distribution), np.empty((rows, 1), np.float32)
    d_log_std = gradient[heads.log_std : heads.log_std + len(stds)]
    d_log_std[:] = 0
    for row in range(rows):
        d_log_prob, d_entropy = d_scores.log_prob[row], d_scores.entropy[row]
        d_value[row, 0] = d_scores.value[row] / np.float32(heads.return_scale)
        for choice in range(len(bounds) - 1):
            columns, entropy = range(bounds[choice], bounds[choice + 1]), ZERO
            for column in columns:
                d_outputs[row, column] = probability = np.exp(distribution[row, column])
                entropy -= probability * distribution[row, column]
            for column in columns:  # ∂log π(a) = 1[a] − π, and ∂H = −π·(log π + H).
                d_outputs[row, column] *= -d_log_prob - d_entropy * (distribution[row, column] + entropy)
            d_outputs[row, bounds[choice] + actions.choices[row, choice]] += d_log_prob
        for i in range(len(stds)):
            z = (actions.samples[row, i] - distribution[row, means + i]) / stds[i]
            d_outputs[row, means + i] = d_log_prob * z / stds[i]
            d_log_std[i] += d_log_prob * (z * z - ONE) + d_entropy
    for row in range(len(mask)):
        for column in range(mask.shape[1]):
            d_outputs[row, column] = d_outputs[row, column] if mask[row, column] else ZERO
    parameter_gradients(heads.layers[0], features, d_outputs, gradient)
    parameter_gradients(heads.layers[1], critic_features, d_value, gradient)
    return input_gradients(heads.layers[0], weights, d_outputs), input_gradients(heads.layers[1], weights, d_value)
