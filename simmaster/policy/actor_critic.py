"""`ActorCritic`, the built-in policy: normalised inputs, an encoder, optional recurrence, action and value heads."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from simmaster.config.schema import PolicyConfig
from simmaster.errors import ConfigError
from simmaster.policy.choices import actor_space, resolve_policy
from simmaster.policy.distributions import Heads
from simmaster.policy.encoders import Encoder, build_encoder
from simmaster.policy.inputs import Inputs
from simmaster.policy.layers import in_training_mode, outline
from simmaster.policy.networks import orthogonal
from simmaster.policy.normalizers import AddUp
from simmaster.policy.policy import Evaluation, Floats, Policy, Step
from simmaster.policy.recurrence import Recurrence
from simmaster.policy.tensors import Tensors
from simmaster.spaces.description import Spaces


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


class ActorCritic(Policy):
    """An actor and a critic, which share a network unless it is an MLP or they see different observations.

    The actor's part of the recurrent state comes first. With `bf16` the encoders compute in bfloat16, but their
    weights and all else stay in float32.
    """

    def __init__(self, spaces: Spaces, settings: PolicyConfig, bf16: bool = False) -> None:
        super().__init__(spaces, settings := resolve_policy(settings, spaces.observation), bf16)
        self.inputs = Inputs(spaces.observation, settings)
        self.actor_space = actor_space(spaces.observation, settings)
        self.actor = self._build_tower(self.actor_space)
        has_own_critic = settings.network == "mlp" or settings.critic_only
        self.critic = self._build_tower(spaces.observation) if has_own_critic else None
        self.heads = Heads(self.actor.features, spaces.action, settings.encoding_version)
        self.value_head = orthogonal(nn.Linear((self.critic or self.actor).features, 1), gain=1.0)
        self.feature_size, self.noise_size = self.actor.features, self.heads.noise_size
        self.state_size = self.actor.state_size + (self.critic.state_size if self.critic else 0)
        self.outline_as_built = outline(self)
        """The structure that the kernels assume. An algorithm's `setup` may change it."""

    @property
    def towers(self) -> list[Tower]:
        """The actor's tower, and the critic's if it has its own."""
        return [self.actor, self.critic] if self.critic else [self.actor]

    def noise(self, rng: np.random.Generator, rows: int) -> Floats:
        return self.heads.noise(rng, rows)

    def step(self, observation: Tensors, state: Tensor, action_mask: Tensor | None, noise: Tensor) -> Step:
        features, value, state = self._encode(observation, state)
        return Step(*self.heads.sample(features, self.legal(observation, action_mask), noise), value, state)

    def decode(self, action: Tensors) -> Tensors:
        return self.heads.decode(action)

    def value(self, observation: Tensors, state: Tensor) -> Tensor:
        return self._encode(observation, state)[1]

    def evaluate(
        self, observation: Tensors, state: Tensor, first: Tensor, action_mask: Tensor | None, action: Tensors
    ) -> Evaluation:
        observation = _merge_time(observation)
        features, value, _ = self._encode(observation, state, first)
        mask = self.legal(observation, None if action_mask is None else action_mask.flatten(0, 1))
        log_prob, entropy = self.heads.score(features, mask, _merge_time(action))
        return Evaluation(*(torch.unflatten(column, 0, first.shape) for column in (log_prob, entropy, value, features)))

    @property
    def actor_state_size(self) -> int:
        return self.actor.state_size

    def actor_step(
        self, observation: Tensors, state: Tensor, action_mask: Tensor | None, noise: Tensor
    ) -> tuple[Tensors, Tensor]:
        features, state = self.actor(self.inputs(observation), state)
        return self.heads.sample(features, self.legal(observation, action_mask), noise)[0], state

    def observe(self, observation: Tensors, add_up: AddUp = lambda tensor: tensor) -> None:
        self.inputs.observe(observation, add_up)

    @property
    def has_layer_statistics(self) -> bool:
        return any(tower.encoder.stateful_layers for tower in self.towers)

    @torch.no_grad()
    def update_layer_statistics(self, observation: Tensors) -> None:
        inputs = self.inputs(observation)
        for tower in self.towers:
            with in_training_mode(tower.encoder.stateful_layers):
                tower.encoder(inputs)

    def check_learnable(self) -> None:
        self.actor.encoder.check_learnable()

    def named_parts(self) -> dict[str, nn.Module]:
        towers = {"actor": self.actor, "critic": self.critic} if self.critic else {"shared": self.actor}
        return {**towers, "action": self.heads, "value": self.value_head}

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
            critic_features = features
        else:
            states = state.chunk(2, 1) if self.state_size else (state, state)
            features, actor_state = self.actor(inputs, states[0], first)
            critic_features, critic_state = self.critic(inputs, states[1], first)
            state = torch.cat([actor_state, critic_state], 1) if self.state_size else state
        return features, self.returns.invert(self.value_head(critic_features).squeeze(1)), state


def _merge_time(columns: Tensors) -> Tensors:
    return {path: column.flatten(0, 1) for path, column in columns.items()}
