"""The predictor: a policy's acting copy, which turns a batch of observations into actions."""

import copy
from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors, to_device, to_numpy
from simmaster.wire.layout import Arrays

Floats = NDArray[np.float32]


class Prediction(NamedTuple):
    """One row for each observation."""

    reply: Arrays
    """The actions, as the environment takes them."""
    action: Arrays
    """The same, as sampled."""
    log_prob: Floats
    value: Floats
    state: Floats
    version: int


class Predictor:
    """Acts with its own copy of the weights, which changes only between batches, and then whole.

    One thread predicts, and another may `publish`. Only the latest offer waits, unless it is to `keep_all`.
    """

    def __init__(self, policy: Policy, rng: np.random.Generator, version: int = 0, keep_all: bool = False) -> None:
        self.state_size = policy.state_size
        self._policy = copy.deepcopy(policy).requires_grad_(False).eval()
        self._weights = list(self._policy.state_dict().values())
        self._rng = rng
        self._version = version
        self._published: deque[tuple[int, list[torch.Tensor]]] = deque(maxlen=None if keep_all else 1)

    def publish(self, policy: Policy, version: int) -> None:
        """Offer a copy of the policy's weights."""
        self._published.append((version, [tensor.clone() for tensor in policy.state_dict().values()]))

    def catch_up(self, version: int | None = None) -> None:
        """Take the weights on offer, up to that version or to the latest."""
        while self._published and (version is None or self._version < version):
            self._version, weights = self._published.popleft()
            for ours, theirs in zip(self._weights, weights, strict=True):
                ours.copy_(theirs)

    def weights(self) -> Tensors:
        """Those that it acts with. They change at the next `catch_up`."""
        return dict(self._policy.state_dict())

    def frozen(self, weights: Tensors) -> "Predictor":
        """Another, for a copy of these weights, that draws from the same generator."""
        other = Predictor(self._policy, self._rng)
        other._policy.load_state_dict(weights)
        return other

    def predict(self, observation: Arrays, state: Floats, action_mask: NDArray[np.bool_] | None) -> Prediction:
        """Sample an action for each row."""
        policy = self._policy
        noise = policy.heads.noise(self._rng, len(state))
        with torch.inference_mode():
            step = policy.step(*to_device((observation, state, action_mask, noise), policy.device))
            reply, (action, log_prob, value, state) = policy.heads.to_environment(step.action), to_numpy(tuple(step))
        return Prediction(reply, action, log_prob, value, state, self._version)

    def value(self, observation: Arrays, state: Floats) -> Floats:
        """Each row's value alone, in units of the return."""
        with torch.inference_mode():
            value: Floats = to_numpy(self._policy.value(*to_device((observation, state), self._policy.device)))
        return value
