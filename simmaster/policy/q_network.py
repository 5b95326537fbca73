"""`QNetwork`, the policy that DQN trains: a dueling Q-network, which takes the best legal action."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simmaster.errors import ConfigError, brief
from simmaster.policy.actions import DiscretePart
from simmaster.policy.actor_and_q import side_by_side
from simmaster.policy.actor_critic import build_tower
from simmaster.policy.distributions import ChoiceGrid
from simmaster.policy.layers import outline
from simmaster.policy.networks import orthogonal
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors
from simmaster.spaces.leaves import by_path

_LARGEST_RETURN = 10.0  # In the units of the network's outputs.


class QNetwork(Policy):
    """A dueling Q-network (Wang et al. 2016): Q = value + advantage − mean advantage. It always acts greedily.

    Its features are a table of Q-values, laid out as a mask is, in units of the return. An action of several choices
    has the sum of an entry for each, so the best is found one choice at a time (Sunehag et al. 2017).
    In `value_of` and `greedy`, an action is [rows, choices], of indices from 0.
    """

    def setup(self) -> None:
        parts = self.action_layout.by_path.values()
        if wrong := [part for part in parts if not isinstance(part, DiscretePart)]:
            raise ConfigError(
                f"a Q-network needs discrete actions, but the {wrong[0].name} is {brief(wrong[0].leaf.space)}."
            )
        self._counts = np.concatenate([part.choices.count.ravel() for part in parts if isinstance(part, DiscretePart)])
        self.actor = build_tower(self.observation_space, self)
        self.state_size, self.feature_size = self.actor.state_size, int(self._counts.sum())
        self.value_head = orthogonal(nn.Linear(self.actor.features, self.feature_size + 1), gain=0.01)
        """The advantages, and then the state's value."""
        self.grid = ChoiceGrid(self._counts)
        self.outline_as_built = outline(self)
        """The structure that the kernels assume. An algorithm's `setup` may change it."""

    def value_of(self, q_values: Tensor, action: Tensor) -> Tensor:
        """Return each row's Q-value for an action."""
        grid: Tensor = self.grid(q_values)
        return grid.gather(2, action.unsqueeze(2)).sum((1, 2))

    def greedy(self, q_values: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return each row's best legal action."""
        grid: Tensor = self.grid(q_values, mask, -math.inf)
        return grid.argmax(2)

    def greedy_flags(self, q_values: Tensor, mask: Tensor | None) -> Sequence[Tensor]:
        """Return one row's greedy action as probabilities of 0 and 1, laid out as each part's mask is."""
        flags = torch.zeros_like(self.grid(q_values)).scatter_(2, self.greedy(q_values, mask).unsqueeze(2), 1.0)
        return torch.split(
            self.grid.flatten(flags)[0], [part.mask_size for part in self.action_layout.by_path.values()]
        )

    def encode(self, observation: Any, state: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        features, state = self.actor(by_path(self.observation_space, observation), state, first)
        advantages, value = torch.split(self.value_head(features), [self.feature_size, 1], 1)
        centres = [
            each.mean(1, keepdim=True).expand_as(each) for each in torch.split(advantages, self._counts.tolist(), 1)
        ]
        q_values = self.returns.invert(advantages - torch.cat(centres, 1) + value / len(self._counts))
        return q_values, self.grid(q_values, None, -math.inf).amax(2).sum(1) * self.returns.scale, state

    def encode_segments(self, observation: Any, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode(observation, state, first)[:2]

    def sample(self, features: Tensor, noise: Any, mask: Any) -> tuple[Any, Tensor]:
        parts = self.action_layout.by_path.values()
        chosen = torch.split(
            self.greedy(features, self._flat(mask)), [math.prod(part.sample_shape) for part in parts], 1
        )
        action = (each.reshape(-1, *part.sample_shape) for part, each in zip(parts, chosen, strict=True))
        return self.action_layout.nest(action), torch.zeros_like(features[:, 0])

    def score(self, features: Tensor, action: Any, mask: Any) -> tuple[Tensor, Tensor]:
        """Score actions under the softmax of the network's outputs, by which it is fitted to demonstrations."""
        log_probs = self.grid(features * self.returns.scale, self._flat(mask)).log_softmax(2)
        chosen = log_probs.gather(2, self._flat(action).unsqueeze(2))
        return chosen.sum((1, 2)), -(log_probs.exp() * log_probs).sum((1, 2))

    def estimate_value(self, observation: Tensors, state: Tensor) -> Tensor:
        """Return the Q-value of the best action that any mask in the observation allows."""
        q_values = self.encode(self.preprocess(observation), state)[0]
        return self.value_of(q_values, self.greedy(q_values, self.legal(observation, None)))

    @property
    def may_rescale_returns(self) -> bool:
        return not self.returns.count or all(each.requires_grad for each in self.value_head.parameters())

    @torch.no_grad()
    def cover_returns(self, largest: float) -> None:
        """Widen the scale for returns of up to ± `largest`, and keep the Q-values (van Hasselt et al. 2016)."""
        change = self.returns.cover(largest, _LARGEST_RETURN)
        for parameter in self.value_head.parameters():
            parameter.mul_(change)

    def named_parts(self) -> dict[str, nn.Module]:
        return {"network": self.actor, "advantages and value": self.value_head}

    def _flat(self, nested: Any) -> Tensor:
        return side_by_side(by_path(self.action_space, nested))
