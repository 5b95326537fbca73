"""The updates of SAC and DQN on MLPs, by kernels. `algorithms/sac.py` and `algorithms/dqn.py` define what they compute.

Throughout, `d_x` is the loss's gradient with respect to `x`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from simmaster.algorithms.dqn import DQN
from simmaster.algorithms.off_policy import ReplayBatch
from simmaster.algorithms.sac import SAC
from simmaster.kernels.blocks import project_onto_atoms
from simmaster.kernels.plans import Matrix, Vector
from simmaster.learn.optimizer import Adam
from simmaster.learn.replayed.flat import HEAD, TRUNK, FlatNetwork, FlatParameters, Pass
from simmaster.learn.replayed.second_core import SecondCore
from simmaster.learn.replayed.support import mlp_layers
from simmaster.policy.actor_and_q import ActorAndQ
from simmaster.policy.distributions import LOG_2, LOG_SQRT_TAU, LOG_STD_RANGE
from simmaster.policy.q_network import QNetwork
from simmaster.spaces.leaves import by_path, leaves

_Result = TypeVar("_Result")
_WORTH_A_THREAD = 4_000_000  # Weights × rows. With fewer, waking another thread takes as long as the work.


class _Choice(NamedTuple):
    """The actor's sampled actions, and what their gradient needs."""

    action: Matrix
    log_prob: Vector
    actor: Pass
    offset: Matrix
    """The deviation times the noise."""


class _Values(NamedTuple):
    """A critic's Q-values, with their distributions if it has atoms, and the passes that gave them."""

    values: Vector
    probabilities: Matrix
    trunk: Pass
    head: Pass


class FusedSAC:
    """SAC's update. With a `second_core`, the critics work side by side, which changes no result."""

    def __init__(self, policy: ActorAndQ, sac: SAC, adam: Adam, rows: int, second_core: SecondCore | None) -> None:
        self._policy, self._sac, self._atoms = policy, sac, policy.critics.atoms.numpy()
        self._actor = FlatNetwork([*mlp_layers(policy.actor), policy.heads[0].get_submodule("outputs")], adam)
        self._critics = [FlatNetwork(each.children(), adam) for each in policy.critics.networks]
        self._targets = [FlatNetwork(each.children()) for each in sac.target_critics.networks]
        self._log_temperature = FlatParameters([sac.log_temperature], adam)
        self.second_core = second_core if self._critics[0].weights.size * rows >= _WORTH_A_THREAD else None
        spaces = policy.actor_space, policy.observation_space
        self._actor_paths, self._paths = ([leaf.path for leaf in leaves(space)] for space in spaces)

    def update(
        self, batch: ReplayBatch, lr: float, max_norm: float, rng: np.random.Generator
    ) -> tuple[dict[str, float], Vector]:
        """Make one update, and return its metrics and each row's error."""
        sac, (rows, size) = self._sac, batch.action.shape
        now, later = (
            by_path(self._policy.observation_space, each) for each in (batch.observation, batch.next_observation)
        )
        weight, discount, scale = batch.weight.numpy() / rows, batch.discount.numpy(), self._policy.returns.scale.item()
        temperature = float(sac.current_temperature())

        # 1. The actor chooses the next actions and, if it is its turn to learn, the present ones.
        choosing = [later, now] if sac.is_actors_turn else [later]
        noises = [rng.standard_normal((rows, size), np.float32) for _ in choosing]
        tasks = [
            partial(self._choose, _matrix(each, self._actor_paths), e) for each, e in zip(choosing, noises, strict=True)
        ]
        following, *chosen = self._side_by_side(tasks)

        # 2. Each critic values the actions taken, and its target the next ones.
        seen = _matrix(now, self._paths)
        pairs = np.block([[seen, batch.action.numpy()], [_matrix(later, self._paths), following.action]])
        valued, next_valued = zip(*self._for_each_critic(self._value_pairs, pairs), strict=True)
        reward = batch.reward.numpy() * scale - discount * temperature * following.log_prob
        lowest = _lowest(next_valued)
        target = reward + discount * np.stack([each.values for each in next_valued])[lowest]
        wanted = target[:, None]
        if len(self._atoms) > 1:
            probabilities = np.stack([each.probabilities for each in next_valued])[lowest]
            wanted = project_onto_atoms(reward, discount, probabilities, self._atoms)

        # 3. Each critic learns, and then values the actor's present actions.
        proposed = np.concatenate([seen, chosen[0].action], 1) if chosen else None
        losses, judged = zip(*self._for_each_critic(self._learn, valued, wanted, weight, lr, proposed), strict=True)
        values = np.stack([each.values for each in valued])
        metrics = {"critic_loss": sum(losses), "q_mean": float(values.mean()) / scale}
        if chosen:
            metrics |= self._update_actor(chosen[0], judged, weight, temperature, lr)
        return metrics, np.abs(values - target).mean(0)

    def _choose(self, observation: Matrix, noise: Matrix) -> _Choice:
        done, size = self._actor.forward(observation), noise.shape[1]
        log_std = done.outputs[:, size:].clip(*LOG_STD_RANGE)
        offset = np.exp(log_std) * noise
        unsquashed = done.outputs[:, :size] + offset
        distance = np.abs(unsquashed)
        log_slope = 2 * (LOG_2 - distance - np.log1p(np.exp(-2 * distance)))
        log_prob = -(0.5 * noise * noise + log_std + LOG_SQRT_TAU + log_slope).sum(1)
        return _Choice(np.tanh(unsquashed), log_prob, done, offset)

    def _value_pairs(self, index: int, pairs: Matrix) -> tuple[_Values, _Values]:
        """Return a critic's values of the first half of the pairs, and its target's of the second."""
        critic, target, rows = self._critics[index], self._targets[index], len(pairs) // 2
        if not self._policy.critics.has_batch_norm:
            return self._value(critic, pairs[:rows]), self._value(target, pairs[rows:])
        return self._value(critic, pairs, slice(rows), True), self._value(target, pairs, slice(rows, None), True)

    def _value(self, critic: FlatNetwork, pairs: Matrix, rows: slice = slice(None), training: bool = False) -> _Values:
        trunk = critic.forward(pairs, TRUNK, training)
        head = critic.forward(trunk.outputs[rows], HEAD)
        if len(self._atoms) == 1:
            return _Values(head.outputs[:, 0], head.outputs, trunk, head)
        probabilities = np.exp(head.outputs - head.outputs.max(1, keepdims=True))
        probabilities /= probabilities.sum(1, keepdims=True)
        return _Values(probabilities @ self._atoms, probabilities, trunk, head)

    def _learn(
        self, index: int, valued: Sequence[_Values], wanted: Matrix, weight: Vector, lr: float, proposed: Matrix | None
    ) -> tuple[float, tuple[Vector, Matrix] | None]:
        """Train one critic. Return its loss, and then its values of any `proposed` pairs, with their gradients."""
        critic, (_, predicted, trunk, head) = self._critics[index], valued[index]
        errors = predicted - wanted  # For cross-entropy too, this is the gradient of the outputs.
        if len(self._atoms) == 1:
            loss = weight @ np.square(errors[:, 0]) / 2
        else:
            loss = -weight @ np.einsum("ij,ij->i", wanted, np.log(predicted + 1e-30))
        d_features = critic.backward(head, errors * weight[:, None])
        if trunk.training:  # The next pairs have no loss, but the batch's statistics give them a gradient.
            d_features = np.concatenate([d_features, np.zeros_like(d_features)])
        critic.backward(trunk, d_features)
        critic.step(lr)
        if trunk.training:
            critic.normalize_weights()
        if proposed is None:
            return float(loss), None
        values, predicted, trunk, head = self._value(critic, proposed)
        d_outputs = predicted * (self._atoms - values[:, None]) if len(self._atoms) > 1 else np.ones_like(predicted)
        return float(loss), (values, critic.backward(trunk, critic.backward(head, d_outputs, False), False))

    def _update_actor(
        self, chosen: _Choice, judged: Sequence[Any], weight: Vector, temperature: float, lr: float
    ) -> dict[str, float]:
        action, log_prob, done, offset = chosen
        values, slopes = map(np.stack, zip(*judged, strict=True))
        lowest, size = (values.argmin(0), np.arange(len(action))), action.shape[1]
        # The log-probability rises by 2 × action with the unsquashed action, and falls by 1 with the log deviation.
        d_mean = 2 * temperature * action - slopes[lowest][:, -size:] * (1 - action * action)
        raw = done.outputs[:, size:]
        d_log_std = (d_mean * offset - temperature) * (raw == raw.clip(*LOG_STD_RANGE))
        self._actor.backward(done, np.concatenate([d_mean, d_log_std], 1) * weight[:, None])
        self._actor.step(lr)
        entropy = -float(weight @ log_prob)
        if self._sac.entropy_per_dimension is not None:
            self._log_temperature.gradient[0] = entropy - self._sac.entropy_per_dimension * size
            self._log_temperature.step(lr)
        loss = -temperature * entropy - float(weight @ values[lowest])
        return {"actor_loss": loss, "entropy": entropy, "temperature": temperature}

    def _for_each_critic(self, function: Callable[..., _Result], *arguments: Any) -> list[_Result]:
        return self._side_by_side([partial(function, index, *arguments) for index in range(len(self._critics))])

    def _side_by_side(self, tasks: Sequence[Callable[[], _Result]]) -> list[_Result]:
        return self.second_core.side_by_side(tasks) if self.second_core else [task() for task in tasks]


class FusedDQN:
    """DQN's update, for an action that is one choice."""

    second_core = None

    def __init__(self, policy: QNetwork, dqn: DQN, adam: Adam) -> None:
        self._policy = policy
        self._network = FlatNetwork([*mlp_layers(policy.actor), policy.value_head], adam)
        self._target = FlatNetwork([*mlp_layers(dqn.target.actor), dqn.target.value_head])

    def update(
        self, batch: ReplayBatch, lr: float, max_norm: float, rng: np.random.Generator
    ) -> tuple[dict[str, float], Vector]:
        """Make one update, and return its metrics and each row's error."""
        now, later = (
            by_path(self._policy.observation_space, each) for each in (batch.observation, batch.next_observation)
        )
        seen, next_seen, scale = _matrix(now, now), _matrix(later, later), self._policy.returns.scale.item()
        rows = np.arange(len(seen))
        advantages = self._network.forward(next_seen).outputs[:, :-1]
        if batch.next_action_mask is not None:
            advantages = np.where(batch.next_action_mask.numpy(), advantages, -np.inf)
        next_values = _dueling(self._target.forward(next_seen).outputs)[rows, advantages.argmax(1)]
        done, taken = self._network.forward(seen), (rows, batch.action.numpy()[:, 0])
        values = _dueling(done.outputs)[taken]
        errors = values - batch.reward.numpy() * scale - batch.discount.numpy() * next_values
        d_values = errors * batch.weight.numpy() / len(rows)
        d_outputs = np.repeat(d_values[:, None] / -advantages.shape[1], done.outputs.shape[1], 1)
        d_outputs[taken] += d_values
        d_outputs[:, -1] = d_values
        self._network.backward(done, d_outputs)
        self._network.step(lr, max_norm)
        return {"q_loss": float(d_values @ errors) / 2, "q_mean": float(values.mean()) / scale}, errors


def _dueling(outputs: Matrix) -> Matrix:
    advantages = outputs[:, :-1]
    return np.asarray(advantages - advantages.mean(1, keepdims=True) + outputs[:, -1:])


def _lowest(valued: Sequence[_Values]) -> tuple[Any, Any]:
    """Return the index, into [critic, row], of each row's lowest value."""
    critic = np.argmin([each.values for each in valued], 0)
    return critic, np.arange(len(critic))


def _matrix(inputs: dict[str, Any], paths: Any) -> Matrix:
    return np.concatenate([inputs[path].numpy().reshape(len(inputs[path]), -1) for path in paths], 1)
