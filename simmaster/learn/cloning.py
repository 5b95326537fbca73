"""Behaviour cloning: fitting a policy to demonstrations by maximum likelihood."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simmaster.config.schema import DemonstrationsConfig
from simmaster.envs.datasets import Demonstrations
from simmaster.errors import ConfigError
from simmaster.learn.optimizer import Adam
from simmaster.policy.actions import BoxPart
from simmaster.policy.choices import sees_images
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors, to_device, to_numpy

_LR, _GRADIENT_STEPS, _LEAST_EPOCHS, _MOST_EPOCHS = 3e-3, 10_000, 5, 200
_IMAGES_LR, _IMAGES_EPOCHS = 5e-4, 10
_REFRESHES = 10
_ROWS_AT_ONCE = 1024
_MAX_GRAD_NORM = 10.0
_LEAST_BOUNDED_JITTER = 0.005
_JITTER = 0.05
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
    """Fits the actions of `policy` to demonstrations, in place.

    The value function is left to RL. An expert who never fails shows nothing of what failure costs: with a value
    fitted to such episodes, PPO lost half of the cloned policy's score.
    """

    def __init__(
        self, policy: Policy, data: Demonstrations, minibatch_size: int, segment_steps: int, rng: np.random.Generator
    ) -> None:
        self._policy, self._data, self._minibatch_size, self._rng = policy, data, minibatch_size, rng
        self._rows, self._starts = int(data.lengths.sum()), np.cumsum(data.lengths) - data.lengths
        self._first = np.isin(np.arange(self._rows), self._starts)
        self._action: Tensors = policy.action_layout.encode(to_device(data.action, policy.device))
        boxes = {path: part for path, part in policy.action_layout.by_path.items() if isinstance(part, BoxPart)}
        self._jitter = {path: _JITTER * self._action[path].std(0, correction=0) for path in boxes}
        # A bounded distribution has no density at its bounds, where an expert's actions often lie.
        is_gaussian = policy.settings.kind == "actor_critic" and policy.settings.distribution in ("auto", "gaussian")
        self._reflected = [path for path, part in boxes.items() if part.is_bounded and not is_gaussian]
        for path in self._reflected:
            self._jitter[path].clamp_(min=_LEAST_BOUNDED_JITTER)
        # A recurrent policy learns from consecutive steps, as in RL, starting from the state that led up to them.
        self._length = min(segment_steps, self._rows) if policy.state_size else 1
        self._states = np.zeros((self._rows, policy.state_size), np.float32)

    def run(self, settings: DemonstrationsConfig) -> Iterator[CloningProgress]:
        """Clone, yielding after each gradient step."""
        policy, parts = self._policy, max(1, round(self._rows / self._minibatch_size))
        segments = np.minimum(np.arange(0, self._rows, self._length), self._rows - self._length)
        parts, epochs = min(parts, len(segments)), settings.clone_epochs
        has_images = sees_images(policy.observation_space, policy.settings)
        if epochs == "auto":
            epochs = _IMAGES_EPOCHS if has_images else min(max(_GRADIENT_STEPS // parts, _LEAST_EPOCHS), _MOST_EPOCHS)
        lr = settings.clone_lr or (_IMAGES_LR if has_images else _LR)
        optimizer = Adam({name: each for name, each in policy.named_parameters() if each.requires_grad}, 1e-8)
        for rows in self._chunks():
            policy.observe(self._observations(rows))
        for normalizer in policy.inputs.normalizers:
            normalizer.settle()
        for epoch in range(epochs):
            if epoch % math.ceil(epochs / _REFRESHES) == 0:
                self._update_layer_statistics()
                self._update_states()
            total = 0.0
            for part, starts in enumerate(np.array_split(self._rng.permutation(segments), parts)):
                done = (epoch + part / parts) / epochs
                loss = -self._log_prob(starts)
                if not loss.requires_grad:
                    raise ConfigError(
                        "demonstrations: policy.freeze leaves no parameter that cloning could train. Freeze less of "
                        "the actor or, only to fill a replay buffer, set demonstrations.clone_epochs=0."
                    )
                policy.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
                if optimizer.clip_and_step(lr * (1 - done), _MAX_GRAD_NORM, loss.detach(), False)[1]:
                    raise ConfigError(
                        "demonstrations: the loss or its gradient is not finite. Lower clone_lr, and check that the "
                        "policy gives every demonstrated action a probability above 0."
                    )
                total -= loss.item()
                yield CloningProgress(epoch + 1, epochs, (epoch + (part + 1) / parts) / epochs, total / (part + 1))
        policy.zero_grad()
        self._update_layer_statistics()

    def _log_prob(self, starts: NDArray[np.int64]) -> Tensor:
        """Return the mean log-probability of the actions in the segments that begin at these rows."""
        policy, rows = self._policy, starts + np.arange(self._length)[:, None]
        state, first, index = to_device((self._states[starts], self._first[rows], rows), policy.device)
        action = {path: each[index] for path, each in self._action.items()}
        for path, deviation in self._jitter.items():
            noise = self._rng.standard_normal(action[path].shape, np.float32)
            action[path] += deviation * to_device(noise, policy.device)
        for path in self._reflected:
            action[path] = 2 * action[path].clamp(-1, 1) - action[path]
        return policy.evaluate(self._observations(rows), state, first, None, action).log_prob.mean()

    def _update_layer_statistics(self) -> None:
        if self._policy.stateful_layers and self._rows > 1:
            for rows in self._chunks():
                self._policy.update_layer_statistics(self._observations(rows))

    @torch.no_grad()
    def _update_states(self) -> None:
        """Replay the episodes side by side, and note the recurrent state before each step."""
        policy, lengths = self._policy, self._data.lengths
        for time in range(lengths.max() - 1 if policy.state_size else 0):
            going_on = self._starts[lengths > time + 1] + time
            for rows in np.array_split(going_on, math.ceil(len(going_on) / _ROWS_AT_ONCE)):
                seen, state = policy.preprocess(self._observations(rows)), to_device(self._states[rows], policy.device)
                self._states[rows + 1] = to_numpy(policy.encode(seen, state)[2])

    def _chunks(self) -> list[NDArray[np.int64]]:
        return np.array_split(self._rng.permutation(self._rows), math.ceil(self._rows / _ROWS_AT_ONCE))

    def _observations(self, rows: NDArray[np.int64]) -> Tensors:
        arrays = {path: array[rows] for path, array in self._data.observation.items()}
        observation: Tensors = to_device(arrays, self._policy.device)
        return observation
