"""Behaviour cloning: fitting a policy to demonstrations by maximum likelihood, and its value to their returns."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simmaster.config.algorithms import OnPolicyConfig
from simmaster.config.schema import DemonstrationsConfig
from simmaster.config.values import value_at
from simmaster.envs.datasets import Demonstrations
from simmaster.errors import ConfigError
from simmaster.learn.optimizer import Adam
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors, to_device, to_numpy
from simmaster.spaces.layout import Arrays

_LEAST_EPOCHS, _LEAST_STEPS = 5, 2000
_REVALUATIONS = 10
_ROWS_AT_ONCE = 1024
_MAX_GRAD_NORM = 10.0
_JITTER = 0.1
"""The deviation of the noise that is added to a Box's actions, as a share of their own deviation.

The likeliest fit to an expert who never varies has no spread at all, and RL could then neither explore nor take a step.
"""


class CloningProgress(NamedTuple):
    epoch: int
    epochs: int
    share_done: float
    log_prob: float
    """The mean log-probability of the demonstrated actions, so far in this epoch."""


class Cloning:
    """Trains `policy` in place. The value is fitted too, so that RL's first advantages mean something."""

    def __init__(self, policy: Policy, data: Demonstrations, keys: OnPolicyConfig, rng: np.random.Generator) -> None:
        self._policy, self._data, self._keys, self._rng = policy, data, keys, rng
        self._rows, self._starts = len(data.reward), np.cumsum(data.lengths) - data.lengths
        self._first = np.isin(np.arange(self._rows), self._starts)
        self._action: Tensors = policy.action_layout.encode(to_device(data.action, policy.device))
        continuous = {path: each for path, each in self._action.items() if each.is_floating_point()}
        self._jitter = {path: _JITTER * each.std(0, correction=0) for path, each in continuous.items()}
        # A recurrent policy learns from consecutive steps, as in RL, starting from the state that led up to them.
        self._length = min(keys.segment_steps, self._rows) if policy.state_size else 1
        self._states = np.zeros((self._rows, policy.state_size), np.float32)
        self._returns = np.zeros(self._rows, np.float32)

    def run(self, settings: DemonstrationsConfig) -> Iterator[CloningProgress]:
        """Clone, yielding after each gradient step."""
        policy, parts = self._policy, max(1, round(self._rows / self._keys.minibatch_size))
        segments = np.minimum(np.arange(0, self._rows, self._length), self._rows - self._length)
        parts, epochs = min(parts, len(segments)), settings.clone_epochs
        if epochs == "auto":
            epochs = max(_LEAST_EPOCHS, math.ceil(_LEAST_STEPS / parts))
        optimizer = Adam({name: each for name, each in policy.named_parameters() if each.requires_grad}, 1e-8)
        for rows in self._chunks():
            policy.observe(self._observations(rows))
        for epoch in range(epochs):
            if epoch % math.ceil(epochs / _REVALUATIONS) == 0:
                self._revalue()
            total = 0.0
            for part, starts in enumerate(np.array_split(self._rng.permutation(segments), parts)):
                done = (epoch + part / parts) / epochs
                log_prob, loss = self._loss(starts)
                policy.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
                if optimizer.clip_and_step(settings.clone_lr * (1 - done), _MAX_GRAD_NORM, loss.detach(), False)[1]:
                    raise ConfigError(
                        "demonstrations: the loss or its gradient is not finite. Lower clone_lr, and check that the "
                        "policy gives every demonstrated action a probability above 0."
                    )
                total += log_prob.item()
                yield CloningProgress(epoch + 1, epochs, (epoch + (part + 1) / parts) / epochs, total / (part + 1))
        policy.zero_grad()

    def _loss(self, starts: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        """Return the mean log-probability and the loss, on the segments that begin at these rows."""
        policy, rows = self._policy, starts + np.arange(self._length)[:, None]
        columns = self._states[starts], self._first[rows], self._returns[rows], rows
        state, first, returns, index = to_device(columns, policy.device)
        action = {path: each[index] for path, each in self._action.items()}
        for path, deviation in self._jitter.items():
            noise = self._rng.standard_normal(action[path].shape, np.float32)
            action[path] += deviation * to_device(noise, policy.device)
        now = policy.evaluate(self._observations(rows), state, first, None, action)
        log_prob, value_loss = now.log_prob.mean(), ((now.value - returns) * policy.returns.scale).square().mean()
        return log_prob.detach(), value_at(self._keys.value_coef, 0) * value_loss - log_prob

    @torch.no_grad()
    def _revalue(self) -> None:
        """Bring the recurrent states and the returns up to date. An episode that was cut short bootstraps."""
        policy, data, gamma = self._policy, self._data, value_at(self._keys.gamma, 0)
        if policy.stateful_layers and self._rows > 1:
            for rows in self._chunks():
                policy.update_layer_statistics(self._observations(rows))
        is_unscaled = self._keys.normalize_returns and policy.has_untrained_value
        for episodes in np.array_split(np.arange(len(data.lengths)), math.ceil(len(data.lengths) / _ROWS_AT_ONCE)):
            starts, lengths = self._starts[episodes], data.lengths[episodes]
            final = to_device(_select(data.final_observation, episodes), policy.device)
            following = to_numpy(policy.estimate_value(final, self._replay(starts, lengths))).astype(np.float64)
            following[data.terminated[episodes] | is_unscaled] = 0
            for time in reversed(range(lengths.max())):
                rows = starts[alive := lengths > time] + time
                following[alive] = self._returns[rows] = data.reward[rows] + gamma * following[alive]
        if is_unscaled and self._returns.any():
            policy.returns.update(to_device(self._returns, policy.device))

    def _replay(self, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> Tensor:
        """Note the recurrent state before each step of these episodes, and return the state after each one's last."""
        policy = self._policy
        state = np.zeros((len(starts), policy.state_size), np.float32)
        for time in range(lengths.max() if policy.state_size else 0):
            rows = starts[alive := lengths > time] + time
            self._states[rows] = state[alive]
            seen = policy.preprocess(self._observations(rows))
            state[alive] = to_numpy(policy.encode(seen, to_device(state[alive], policy.device))[2])
        last: Tensor = to_device(state, policy.device)
        return last

    def _chunks(self) -> list[NDArray[np.int64]]:
        return np.array_split(self._rng.permutation(self._rows), math.ceil(self._rows / _ROWS_AT_ONCE))

    def _observations(self, rows: NDArray[np.int64]) -> Tensors:
        observation: Tensors = to_device(_select(self._data.observation, rows), self._policy.device)
        return observation


def _select(arrays: Arrays, rows: NDArray[np.int64]) -> Arrays:
    return {path: array[rows] for path, array in arrays.items()}
