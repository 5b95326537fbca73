"""The policy: one step for acting, and an evaluation of segments for learning."""

from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn

from simmaster.config.schema import PolicyConfig
from simmaster.policy.choices import resolve_policy
from simmaster.policy.heads import build_head
from simmaster.policy.inputs import BoxInput, ImageInput, Input, OneHotInput, is_image
from simmaster.policy.networks import build_network, orthogonal
from simmaster.policy.normalizers import Normalizer
from simmaster.policy.tensors import Tensors
from simmaster.wire.layout import ROOT
from simmaster.wire.spaces import Spaces

_RETURN_VARIANCE_FLOOR = 1e-8


class Step(NamedTuple):
    """One row for each client."""

    action: Tensors
    log_prob: Tensor
    value: Tensor
    """In units of the return."""
    state: Tensor
    """The recurrent state after the step."""


class Evaluation(NamedTuple):
    """Each is [time, segment, ...]."""

    log_prob: Tensor
    entropy: Tensor
    value: Tensor
    """In units of the return."""
    features: Tensor
    """What the action head sees."""


class Policy(nn.Module):
    """An actor and a critic. They share a CNN; an MLP is cheap, and each learns better with its own.

    Observations come as the environment gave them. A recurrent state is [rows, `state_size`], which
    is 0 for a feed-forward policy.
    """

    state_size = 0

    def __init__(self, spaces: Spaces, settings: PolicyConfig) -> None:
        super().__init__()
        self.action_dtype = spaces.action.dtype
        settings = resolve_policy(settings, spaces.observation)
        self.input = _build_input(spaces.observation, settings)
        recipe = (settings.network, self.input.shape, settings.network_kwargs)
        self.network, features = build_network(*recipe)
        self.value_network = build_network(*recipe)[0] if settings.network == "mlp" else None
        self.head = build_head(features, spaces.action)
        self.value_head = orthogonal(nn.Linear(features, 1), gain=1.0)
        self.returns = Normalizer((), _RETURN_VARIANCE_FLOOR)
        """The value head predicts standard scores under these statistics. Left alone, they change nothing."""

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self.value_head.weight.device

    def step(self, observation: Tensors, state: Tensor, action_mask: Tensor | None, noise: Tensor) -> Step:
        """Act on [rows, ...]. `noise` comes from `head.noise`; zeros give the greedy action."""
        features, value = self._encode(observation)
        return Step(*self.head.sample(features, action_mask, noise), value, state)

    def value(self, observation: Tensors, state: Tensor) -> Tensor:
        """The values of [rows, ...], in units of the return."""
        return self._encode(observation)[1]

    def evaluate(
        self, observation: Tensors, state: Tensor, first: Tensor, action_mask: Tensor | None, action: Tensors
    ) -> Evaluation:
        """Judge past actions, [time, segment, ...]. `state` is each segment's first; `first` marks where it resets."""
        features, value = self._encode(_merge_time(observation))
        mask = None if action_mask is None else action_mask.flatten(0, 1)
        log_prob, entropy = self.head.score(features, mask, _merge_time(action))
        return Evaluation(*(torch.unflatten(column, 0, first.shape) for column in (log_prob, entropy, value, features)))

    def observe(self, observation: Tensors) -> None:
        """Add [rows, ...] to the observation statistics, if there are any."""
        self.input.observe(observation[ROOT])

    def _encode(self, observation: Tensors) -> tuple[Tensor, Tensor]:
        inputs = self.input(observation[ROOT])
        features = self.network(inputs)
        scores = self.value_head(features if self.value_network is None else self.value_network(inputs))
        return features, self.returns.invert(scores.squeeze(1))


def _merge_time(columns: Tensors) -> Tensors:
    return {path: column.flatten(0, 1) for path, column in columns.items()}


def _build_input(space: spaces.Space[Any], settings: PolicyConfig) -> Input:
    if isinstance(space, spaces.Discrete):
        return OneHotInput(space)
    assert isinstance(space, spaces.Box)
    normalize = settings.normalize_observations is True
    if is_image(space):
        return ImageInput(space, settings.image_layout == "channels_first", normalize)
    return BoxInput(space, normalize)
