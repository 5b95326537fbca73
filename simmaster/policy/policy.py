"""The policy: one step for acting, and an evaluation of segments for learning."""

from functools import partial
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor, nn

from simmaster.config.schema import PolicyConfig
from simmaster.errors import ConfigError
from simmaster.policy.choices import actor_space, resolve_policy
from simmaster.policy.encoders import Encoder, build_encoder
from simmaster.policy.heads import Heads
from simmaster.policy.inputs import Inputs
from simmaster.policy.layers import in_training_mode
from simmaster.policy.networks import orthogonal
from simmaster.policy.normalizers import AddUp, Normalizer, rounding_floor
from simmaster.policy.recurrence import Recurrence
from simmaster.policy.tensors import Tensors
from simmaster.spaces.description import Spaces
from simmaster.spaces.masks import MaskLayout

_RETURN_FLOOR = partial(rounding_floor, 1e-6)  # Returns are float32.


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
    """What the action heads see."""


class Tower(nn.Module):
    """An encoder, and after it a memory if the policy is recurrent."""

    def __init__(self, encoder: Encoder, settings: PolicyConfig, bf16: bool) -> None:
        super().__init__()
        self.encoder, self.memory, self._bf16 = encoder, None, bf16
        self.features, self.state_size = encoder.features, 0
        if settings.recurrent != "none":
            self.memory = Recurrence(settings.recurrent, encoder.features, settings.recurrent_size)
            self.features, self.state_size = self.memory.features, self.memory.state_size

    def forward(self, inputs: Tensors, state: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Features and the next state, as `Recurrence` gives them."""
        if self._bf16:
            with torch.autocast(state.device.type, torch.bfloat16, cache_enabled=False):
                features = self.encoder(inputs).float()
        else:
            features = self.encoder(inputs)
        return (features, state) if self.memory is None else self.memory(features, state, first)


class Policy(nn.Module):
    """An actor and a critic. They share a network, unless they see different things or it is an MLP.

    Observations come as the environment gave them. A recurrent state is [rows, `state_size`], the actor's
    part first; a feed-forward policy's has no columns. A mask in the observation applies beside `action_mask`.
    With `bf16` the encoders compute in it. Their weights, and all else, stay in float32.
    """

    def __init__(self, spaces: Spaces, settings: PolicyConfig, bf16: bool = False) -> None:
        super().__init__()
        settings = resolve_policy(settings, spaces.observation)
        self.spaces, self.settings, self.masks = spaces, settings, MaskLayout(spaces)
        self.observation_space, self.action_space, self.bf16 = *spaces, bf16
        self.inputs = Inputs(spaces.observation, settings)
        self.actor_space = actor_space(spaces.observation, settings)
        self.actor = self._build_tower(self.actor_space)
        has_own_critic = settings.network == "mlp" or settings.critic_only
        self.critic = self._build_tower(spaces.observation) if has_own_critic else None
        self.feature_size = self.actor.features
        self.state_size = self.actor.state_size + (self.critic.state_size if self.critic else 0)
        self.heads = Heads(self.actor.features, spaces.action, settings.encoding_version)
        self.value_head = orthogonal(nn.Linear((self.critic or self.actor).features, 1), gain=1.0)
        self.returns = Normalizer((), _RETURN_FLOOR)
        """The value head predicts standard scores under these statistics. Left alone, they change nothing."""

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self.value_head.weight.device

    def step(self, observation: Tensors, state: Tensor, action_mask: Tensor | None, noise: Tensor) -> Step:
        """Act on [rows, ...]. `noise` comes from `heads.noise`; zeros give the greedy action."""
        features, value, state = self._encode(observation, state)
        return Step(*self.heads.sample(features, self.legal(observation, action_mask), noise), value, state)

    def value(self, observation: Tensors, state: Tensor) -> Tensor:
        """The values of [rows, ...], in units of the return."""
        return self._encode(observation, state)[1]

    def evaluate(
        self, observation: Tensors, state: Tensor, first: Tensor, action_mask: Tensor | None, action: Tensors
    ) -> Evaluation:
        """Judge past actions, [time, segment, ...]. `state` is each segment's first; `first` marks where it resets."""
        observation = _merge_time(observation)
        features, value, _ = self._encode(observation, state, first)
        mask = self.legal(observation, None if action_mask is None else action_mask.flatten(0, 1))
        log_prob, entropy = self.heads.score(features, mask, _merge_time(action))
        return Evaluation(*(torch.unflatten(column, 0, first.shape) for column in (log_prob, entropy, value, features)))

    def observe(self, observation: Tensors, add_up: AddUp = lambda tensor: tensor) -> None:
        """Add [rows, ...] to the observation statistics, if there are any."""
        self.inputs.observe(observation, add_up)

    @property
    def has_layer_statistics(self) -> bool:
        """Whether the network has layers, such as batch normalisation, that need `update_layer_statistics`."""
        return any(tower.encoder.stateful_layers for tower in (self.actor, self.critic) if tower)

    @torch.no_grad()
    def update_layer_statistics(self, observation: Tensors) -> None:
        """Show [rows, ...] to the layers that keep statistics. Acting and learning leave those unchanged."""
        inputs = self.inputs(observation)
        for tower in filter(None, (self.actor, self.critic)):
            with in_training_mode(tower.encoder.stateful_layers):
                tower.encoder(inputs)

    def legal(self, observation: Tensors, action_mask: Tensor | None) -> Tensor | None:
        """The flags that both masks allow, [rows, flags]."""
        if not self.masks.observed:
            return action_mask
        parts = [observation[path] for path in self.masks.observed]
        observed = torch.cat([part.bool().reshape(part.shape[0], -1) for part in parts], 1)
        return observed if action_mask is None else observed & action_mask

    def _build_tower(self, space: Space[Any]) -> Tower:
        try:
            return Tower(build_encoder(space, self.inputs.shapes, self.settings), self.settings, self.bf16)
        except (RuntimeError, TypeError) as error:  # Torch's, for too many bytes and for a size beyond 64 bits.
            cause = str(error).partition("\n")[0]
            raise ConfigError(
                f"cannot build the policy. Is a size in policy.network_kwargs or recurrent_size too large? ({cause})"
            ) from None

    def _encode(
        self, observation: Tensors, state: Tensor, first: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        inputs = self.inputs(observation)
        if self.critic is None:
            features, state = self.actor(inputs, state, first)
            judged = features
        else:
            states = state.chunk(2, 1) if self.state_size else (state, state)
            features, acting = self.actor(inputs, states[0], first)
            judged, judging = self.critic(inputs, states[1], first)
            state = torch.cat([acting, judging], 1) if self.state_size else state
        return features, self.returns.invert(self.value_head(judged).squeeze(1)), state


def _merge_time(columns: Tensors) -> Tensors:
    return {path: column.flatten(0, 1) for path, column in columns.items()}
