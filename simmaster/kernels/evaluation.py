"""Kernels that score a minibatch's stored actions with the current weights, and back-propagate through the scores.

A batch's rows are ordered by time and then by segment, and a minibatch is some of its segments.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simmaster.kernels.heads import RowScores, distribution_of, heads_backward, score
from simmaster.kernels.jit import helper, kernel
from simmaster.kernels.layers import add
from simmaster.kernels.plans import ActionRows, BoolMatrix, BoolVector, IntVector, Matrix, PolicyPlan, Vector
from simmaster.kernels.towers import TowerPass, tower_backward, tower_forward


class StoredRows(NamedTuple):
    """What scoring needs of a whole batch, but for the towers' inputs. The states have a row for each segment."""

    actor_state: Matrix
    critic_state: Matrix
    first: BoolVector
    mask: BoolMatrix
    actions: ActionRows


class PolicyPass(NamedTuple):
    """A minibatch's scores, and what `backward` needs."""

    scores: RowScores
    actor: TowerPass
    critic: TowerPass
    mask: BoolMatrix
    actions: ActionRows
    distribution: Matrix


@helper
def rows_of(stored: StoredRows, segments: IntVector) -> IntVector:
    """Return the indices in the batch of these segments' rows."""
    width = len(stored.actor_state)
    rows = np.empty((len(stored.first) // width, len(segments)), np.int64)
    for time in range(len(rows)):
        for i in range(len(segments)):
            rows[time, i] = time * width + segments[i]
    return rows.reshape(rows.size)


@helper
def take(matrix: NDArray[Any], rows: IntVector) -> NDArray[Any]:
    """Copy some rows of a matrix. One with no rows, as a mask may be, stays so."""
    taken = np.empty((len(rows) if len(matrix) else 0, matrix.shape[1]), matrix.dtype)
    for i in range(len(taken)):
        for column in range(matrix.shape[1]):
            taken[i, column] = matrix[rows[i], column]
    return taken


@kernel
def evaluate(
    plan: PolicyPlan,
    weights: Vector,
    stored: StoredRows,
    segments: IntVector,
    actor_inputs: Matrix,
    critic_inputs: Matrix,
) -> PolicyPass:
    """Score these segments of a batch, given each tower's inputs for their rows."""
    rows = rows_of(stored, segments)
    first, mask = take(stored.first.reshape(-1, 1), rows).reshape(len(rows)), take(stored.mask, rows)
    actions = ActionRows(take(stored.actions.choices, rows), take(stored.actions.samples, rows))
    critic = actor = tower_forward(plan.actor, weights, actor_inputs, take(stored.actor_state, segments), first)
    if not plan.shared:
        critic = tower_forward(plan.critic, weights, critic_inputs, take(stored.critic_state, segments), first)
    distribution = distribution_of(plan.heads, weights, actor.features, mask)
    scores = score(plan.heads, weights, distribution, critic.features, actions)
    return PolicyPass(scores, actor, critic, mask, actions, distribution)


@helper
def _add_rows(source: Matrix, target: Matrix) -> None:
    add(source.reshape(source.size), target.reshape(target.size))


@kernel
def backward(
    plan: PolicyPlan, weights: Vector, done: PolicyPass, d_scores: RowScores, d_features: Matrix, gradient: Vector
) -> tuple[Matrix, Matrix]:
    """Write the gradient of all the weights. Return what `tower_backward` does, for the actor and for the critic.

    `d_features` is any further gradient of the actor's features, and otherwise has no rows.
    """
    actor, critic = done.actor, done.critic
    d_actor, d_critic = heads_backward(
        plan.heads,
        weights,
        actor.features,
        critic.features,
        done.mask,
        done.actions,
        done.distribution,
        d_scores,
        gradient,
    )
    _add_rows(d_features, d_actor)
    if plan.shared:
        _add_rows(d_critic, d_actor)
    else:
        d_critic = tower_backward(plan.critic, weights, critic, d_critic, gradient)
    return tower_backward(plan.actor, weights, actor, d_actor, gradient), d_critic
