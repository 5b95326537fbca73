"""The predictor: a policy's acting copy, which turns a batch of observations into actions."""

import copy
from collections import deque
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from simmaster.policy.choices import is_shipped
from simmaster.policy.cpu.packing import Packed
from simmaster.policy.cuda.graphs import Graphs
from simmaster.policy.cuda.staging import Staging
from simmaster.policy.layers import has_hooks
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors
from simmaster.spaces.layout import Arrays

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
        self._packed = Packed(self._policy)
        self._rng = rng
        self._version = version
        self._published: deque[tuple[int, list[torch.Tensor]]] = deque(maxlen=None if keep_all else 1)
        self._staging = Staging(policy.device)
        # The user's network may branch on its input, or mix its rows.
        is_recordable = policy.device.type == "cuda" and is_shipped(policy.settings)
        self._step = partial(_step, self._packed.policy)  # A method would tie the graphs into a reference cycle.
        self._graphs = Graphs(self._step, self._staging) if is_recordable else None
        self._layers = list(self._policy.modules())

    def publish(self, policy: Policy, version: int) -> None:
        """Offer a copy of the policy's weights."""
        weights = [tensor.clone() for tensor in policy.state_dict().values()]
        self._staging.wait()  # The two threads have a stream each.
        self._published.append((version, weights))

    def catch_up(self, version: int | None = None) -> None:
        """Take the weights on offer, up to that version or to the latest."""
        while self._published and (version is None or self._version < version):
            self._version, weights = self._published.popleft()
            for ours, theirs in zip(self._weights, weights, strict=True):
                ours.copy_(theirs)
            self._packed.refresh()
            self._staging.wait()  # Before the learner's stream can use their memory again.

    def weights(self) -> Tensors:
        """Those that it acts with. They change at the next `catch_up`."""
        return dict(self._policy.state_dict())

    def frozen(self, weights: Tensors) -> "Predictor":
        """Another, for a copy of these weights, that draws from the same generator."""
        other = Predictor(self._policy, self._rng)
        other._policy.load_state_dict(weights)
        other._staging, other._graphs = self._staging, None  # A snapshot is too short-lived to record.
        self._staging.wait()
        return other

    def predict(self, observation: Arrays, state: Floats, action_mask: NDArray[np.bool_] | None) -> Prediction:
        """Sample an action for each row."""
        heads = self._policy.heads
        arguments = observation, state, action_mask, heads.noise(self._rng, len(state))
        graphs = (
            None if self._graphs is None or has_hooks(self._layers) else self._graphs
        )  # A replay would call no hook.
        with torch.inference_mode(graphs is None):  # A capture made in it would spoil the generator's state.
            outputs = graphs(*arguments) if graphs else self._step(*self._staging.upload(arguments))
            decoded, action, log_prob, value, state = self._staging.download(outputs)
        return Prediction(heads.cast(decoded), action, log_prob, value, state, self._version)

    def value(self, observation: Arrays, state: Floats) -> Floats:
        """Each row's value alone, in units of the return."""
        with torch.inference_mode():
            value = self._packed.policy.value(*self._staging.upload((observation, state)))
            return cast(Floats, self._staging.download(value))

    def close(self) -> None:
        """Destroy the predictor's CUDA graphs, if it has any."""
        if self._graphs is not None:
            self._graphs.close()


def _step(policy: Policy, *arguments: Any) -> tuple[Any, ...]:
    step = policy.step(*arguments)
    return policy.heads.decode(step.action), *step
