"""`Policy`: the abstract interface that acting, learning, evaluation and export use, and its result types."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from simmaster.config.schema import PolicyConfig
from simmaster.policy.normalizers import AddUp, Normalizer, rounding_floor
from simmaster.policy.tensors import Tensors, to_device, to_numpy
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Arrays
from simmaster.spaces.leaves import leaves
from simmaster.spaces.masks import MaskLayout

Floats = NDArray[np.float32]

_RETURN_FLOOR = partial(rounding_floor, 1e-6)  # Returns are float32.


class Step(NamedTuple):
    """The result of acting on a batch, as tensors with one row for each observation."""

    action: Tensors
    log_prob: Tensor
    value: Tensor
    state: Tensor
    """The recurrent state after the step."""


class Prediction(NamedTuple):
    """A `Step` as NumPy arrays, with the actions also in the form that the environment takes."""

    env_action: Arrays
    action: Arrays
    """The actions as sampled, before they were scaled, clipped and cast for the environment."""
    log_prob: Floats
    value: Floats
    state: Floats


class Evaluation(NamedTuple):
    """The current policy's outputs for stored steps. Each tensor is [time, segment, ...]."""

    log_prob: Tensor
    entropy: Tensor
    value: Tensor
    features: Tensor
    """The input of the action distribution."""


class Policy(nn.Module, ABC):
    """A stochastic policy with a value function. `factory.build_policy` makes the one that a config names.

    Observations (not preprocessed) and actions are flat dicts of tensors, keyed by path in their space. Values are in
    units of the return. A recurrent state is [rows, `state_size`], so a feed-forward policy's has no columns.
    """

    state_size: int
    feature_size: int
    noise_size: int
    value_head: nn.Linear
    """The value's last layer, whose outputs `returns.invert` turns into values."""

    def __init__(self, spaces: Spaces, settings: PolicyConfig, bf16: bool = False) -> None:
        super().__init__()
        self.spaces, self.settings, self.bf16, self.masks = spaces, settings, bf16, MaskLayout(spaces)
        self.observation_space, self.action_space = spaces
        self.action_dtypes = {leaf.path: leaf.dtype for leaf in leaves(spaces.action)}
        self.actor_space = spaces.observation
        """The part of an observation that actions depend on."""
        self.returns = Normalizer((), _RETURN_FLOOR)
        """The running statistics of the returns. Until the learner updates them, they change no value."""

    # What every policy defines.

    @abstractmethod
    def noise(self, rng: np.random.Generator, rows: int) -> Floats:
        """Draw the randomness for `step`, as [rows, `noise_size`]."""

    @abstractmethod
    def step(self, observation: Tensors, state: Tensor, action_mask: Tensor | None, noise: Tensor) -> Step:
        """Sample an action for each row, as a pure function of `noise`. Zero noise gives the greedy action."""

    @abstractmethod
    def decode(self, action: Tensors) -> Tensors:
        """Map sampled actions into the action space. The caller casts them to its dtypes."""

    @abstractmethod
    def value(self, observation: Tensors, state: Tensor) -> Tensor:
        """Estimate the return from each row's observation, without sampling an action."""

    @abstractmethod
    def evaluate(
        self, observation: Tensors, state: Tensor, first: Tensor, action_mask: Tensor | None, action: Tensors
    ) -> Evaluation:
        """Return log-probabilities, entropies and values for stored steps, shaped [time, segment, ...].

        `state` is each segment's initial recurrent state. It is reset where `first` marks the start of an episode.
        """

    # What a policy may override.

    @property
    def actor_state_size(self) -> int:
        """The number of columns in the recurrent state that `actor_step` takes."""
        return self.state_size

    def actor_step(
        self, observation: Tensors, state: Tensor, action_mask: Tensor | None, noise: Tensor
    ) -> tuple[Tensors, Tensor]:
        """Return `step`'s action and next state, from only the inputs in `actor_space`. ONNX export traces this."""
        step = self.step(observation, state, action_mask, noise)
        return step.action, step.state

    def observe(self, observation: Tensors, add_up: AddUp = lambda tensor: tensor) -> None:
        """Add a batch of observations to the running statistics that normalise them, if there are any."""

    @property
    def has_layer_statistics(self) -> bool:
        """Whether the network has layers, such as batch normalisation, that need `update_layer_statistics`."""
        return False

    def update_layer_statistics(self, observation: Tensors) -> None:
        """Update layer statistics, such as batch norm's, from a batch. Acting and gradient steps never do."""

    def check_learnable(self) -> None:
        """Raise a `ConfigError` if the network would compute one thing when acting and another when learning."""

    def named_parts(self) -> dict[str, nn.Module]:
        """Return the policy's main modules, under the names by which `simmaster check` lists their layers."""
        return {"policy": self}

    # What every policy shares.

    @property
    def device(self) -> torch.device:
        return self.value_head.weight.device

    def predict(
        self,
        observation: Arrays,
        state: Floats,
        action_mask: NDArray[np.bool_] | None,
        rng: np.random.Generator | None,
        compute: Callable[..., Any] | None = None,
    ) -> Prediction:
        """Choose actions for a batch of NumPy observations: sampled with `rng`, or greedy without one.

        `compute` may be a faster way to run `decoded_step`, from arrays to arrays.
        """
        noise = np.zeros((len(state), self.noise_size), np.float32) if rng is None else self.noise(rng, len(state))
        decoded, *step = (compute or self._compute)(observation, state, action_mask, noise)
        return Prediction(self.cast_actions(decoded), *step)

    def decoded_step(self, *arguments: Any) -> tuple[Any, ...]:
        """Call `step`, and return the decoded action followed by the step's fields."""
        step = self.step(*arguments)
        return self.decode(step.action), *step

    def cast_actions(self, decoded: Arrays) -> Arrays:
        return {path: array.astype(self.action_dtypes[path], copy=False) for path, array in decoded.items()}

    def legal(self, observation: Tensors, action_mask: Tensor | None) -> Tensor | None:
        """Return the legal actions: `action_mask` AND any mask in the observation, or None if there is no mask."""
        if not self.masks.observed:
            return action_mask
        parts = [observation[path] for path in self.masks.observed]
        observed = torch.cat([part.bool().reshape(part.shape[0], -1) for part in parts], 1)
        return observed if action_mask is None else observed & action_mask

    @torch.inference_mode()
    def _compute(self, *arguments: Any) -> Any:
        return to_numpy(self.decoded_step(*to_device(arguments, self.device)))
