"""`ActorCritic`, the built-in policy: an encoder, optional recurrence, a head for each part of the action, a value."""

from abc import ABC
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from simmaster.config.schema import PolicyConfig
from simmaster.errors import ConfigError
from simmaster.policy.choices import actor_space, shares_network
from simmaster.policy.encoders import Encoder, build_encoder
from simmaster.policy.heads import Heads
from simmaster.policy.layers import outline
from simmaster.policy.networks import orthogonal
from simmaster.policy.policy import Policy
from simmaster.policy.recurrence import Recurrence
from simmaster.policy.tensors import Tensors
from simmaster.spaces.leaves import by_path


class Tower(nn.Module):
    """An encoder, followed by a GRU or an LSTM if the policy is recurrent."""

    def __init__(self, encoder: Encoder, settings: PolicyConfig, bf16: bool) -> None:
        super().__init__()
        self.encoder, self.memory, self._bf16 = encoder, None, bf16
        self.features, self.state_size = encoder.features, 0
        if settings.recurrent != "none":
            self.memory = Recurrence(settings.recurrent, encoder.features, settings.recurrent_size)
            self.features, self.state_size = self.memory.features, self.memory.state_size

    def forward(self, inputs: Tensors, state: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if self._bf16:
            with torch.autocast(state.device.type, torch.bfloat16, cache_enabled=False):
                features = self.encoder(inputs).float()
        else:
            features = self.encoder(inputs)
        return (features, state) if self.memory is None else self.memory(features, state, first)


def build_tower(space: Space[Any], policy: Policy, is_critics: bool = False) -> Tower:
    """Build the network that a policy's settings name, for all or part of its observation space."""
    with explaining_size():
        encoder = build_encoder(space, policy.inputs.shapes, policy.settings, is_critics)
        return Tower(encoder, policy.settings, policy.bf16)


@contextmanager
def explaining_size() -> Iterator[None]:
    """Turn torch's errors for too many bytes, and for a size beyond 64 bits, into a `ConfigError`."""
    try:
        yield
    except (RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(
            f"cannot build the policy. Is a size in policy.network_kwargs or recurrent_size too large? ({cause})"
        ) from None


class TowerActor(Policy, ABC):
    """A policy whose actions come from one tower, and a distribution on its features for each part of the action."""

    actor: Tower
    heads: Heads

    def sample(self, features: Tensor, noise: Any, mask: Any) -> tuple[Any, Tensor]:
        action, log_prob = self.heads.sample(features, *(by_path(self.action_space, each) for each in (noise, mask)))
        return self.action_layout.nest(action.values()), log_prob

    def score(self, features: Tensor, action: Any, mask: Any) -> tuple[Tensor, Tensor]:
        return self.heads.score(features, *(by_path(self.action_space, each) for each in (action, mask)))

    @property
    def actor_state_size(self) -> int:
        return self.actor.state_size

    def actor_step(
        self, observation: Tensors, state: Tensor, action_mask: Tensor | None, noise: Tensor
    ) -> tuple[Tensors, Tensor]:
        features, state = self.actor(self.inputs(observation), state)
        return self.sample_by_path(features, self.legal(observation, action_mask), noise)[0], state

    def _build_actor(self) -> Tower:
        self.actor_space = actor_space(self.observation_space, self.settings)
        return build_tower(self.actor_space, self)

    def _build_heads(self) -> Heads:
        self.feature_size, parts = self.actor.features, self.action_layout.by_path.items()
        return Heads({path: self.build_distribution(self.feature_size, *part.leaf.keys) for path, part in parts})


class ActorCritic(TowerActor):
    """An actor and a critic, with one network between them or one each.

    The actor's part of the recurrent state comes first. With `bf16` the encoders compute in bfloat16, but their
    weights and all else stay in float32.
    """

    def setup(self) -> None:
        self.actor = self._build_actor()
        self.critic = (
            None if shares_network(self.settings) else build_tower(self.observation_space, self, is_critics=True)
        )
        self.heads = self._build_heads()
        self.value_head = orthogonal(nn.Linear((self.critic or self.actor).features, 1), gain=1.0)
        self.state_size = sum(tower.state_size for tower in self.towers)
        self.outline_as_built = outline(self)
        """The structure that the kernels assume. An algorithm's `setup` may change it."""

    def encode(self, observation: Any, state: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        inputs = by_path(self.observation_space, observation)
        if self.critic is None:
            features, state = self.actor(inputs, state, first)
            critic_features = features
        else:
            states = state.chunk(2, 1) if self.state_size else (state, state)
            features, actor_state = self.actor(inputs, states[0], first)
            critic_features, critic_state = self.critic(inputs, states[1], first)
            state = torch.cat([actor_state, critic_state], 1) if self.state_size else state
        return features, self.value_head(critic_features).squeeze(1), state

    def encode_segments(self, observation: Any, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """Run the encoders on all the steps at once, and only the recurrent layers step by step."""
        return self.encode(observation, state, first)[:2]

    @property
    def towers(self) -> list[Tower]:
        """The actor's tower, and the critic's if it has its own."""
        return [self.actor, self.critic] if self.critic else [self.actor]

    @property
    def has_untrained_value(self) -> bool:
        return not (self.returns.count or self.value_head.bias.any())

    def zero_value(self) -> None:
        if self.value_head.weight.requires_grad:
            nn.init.zeros_(self.value_head.weight)

    def named_parts(self) -> dict[str, nn.Module]:
        towers = {"actor": self.actor, "critic": self.critic} if self.critic else {"shared": self.actor}
        return {**towers, "action": self.heads, "value": self.value_head}
