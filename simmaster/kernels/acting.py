"""The kernel that acts: from raw observations to actions, values and recurrent states, in one call."""

from collections.abc import Sequence

import numpy as np

from simmaster.kernels.heads import distribution_of, sample, score
from simmaster.kernels.jit import helper, kernel
from simmaster.kernels.plans import BoolMatrix, DoubleMatrix, InputPlan, IntMatrix, Matrix, PolicyPlan, Vector
from simmaster.kernels.towers import tower_forward


@helper
def _preprocess(plans: Sequence[InputPlan], observations: DoubleMatrix) -> Matrix:
    """Return a tower's inputs, as `policy/inputs.py` defines them."""
    width = 0
    for plan in plans:
        width += max(plan.values, 1)
    inputs = np.zeros((len(observations), width), np.float32)
    for row in range(len(observations)):
        column = 0
        for plan in plans:
            number = observations[row, plan.source] - plan.centre
            if not plan.values:
                scaled = np.float32(number) * np.float32(plan.scale)
                inputs[row, column] = np.copysign(plan.clip, scaled) if abs(scaled) > plan.clip else scaled
            elif 0 <= number < plan.values:
                inputs[row, column + int(number)] = 1
            else:
                raise IndexError("an observation is outside its space")
            column += max(plan.values, 1)
    return inputs


@kernel
def act(
    plan: PolicyPlan,
    weights: Vector,
    observations: DoubleMatrix,
    actor_inputs: Sequence[InputPlan],
    critic_inputs: Sequence[InputPlan],
    actor_state: Matrix,
    critic_state: Matrix,
    mask: BoolMatrix,
    noise: Matrix,
) -> tuple[IntMatrix, Matrix, Vector, Vector, Matrix, Matrix]:
    """Return the categorical choices, Gaussian samples, log-probabilities, values, and each tower's next state."""
    never = np.zeros(len(observations), np.bool_)
    actor = tower_forward(plan.actor, weights, _preprocess(actor_inputs, observations), actor_state, never)
    critic = actor
    if not plan.shared:
        critic = tower_forward(plan.critic, weights, _preprocess(critic_inputs, observations), critic_state, never)
    distribution = distribution_of(plan.heads, weights, actor.features, mask)
    actions = sample(plan.heads, weights, distribution, noise)
    scores = score(plan.heads, weights, distribution, critic.features, actions)
    return actions.choices, actions.samples, scores.log_prob, scores.value, actor.state, critic.state
