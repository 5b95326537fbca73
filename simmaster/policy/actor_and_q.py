"""`ActorAndQ`, the policy that SAC trains: an actor for Box actions, and critics that value an action in a state."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from simmaster.config.schema import CriticsConfig
from simmaster.errors import ConfigError, brief
from simmaster.policy.actions import BoxPart
from simmaster.policy.actor_critic import TowerActor, build_tower, explaining_size
from simmaster.policy.layers import in_training_mode, outline
from simmaster.policy.networks import mlp, orthogonal
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors
from simmaster.spaces.leaves import by_path

LARGEST_ATOM = 5.0
_LARGEST_RETURN = 3.0  # In the atoms' units. That leaves room for returns which are higher than any seen so far.


class BatchNorm(nn.Module):
    """Batch norm whose caller says whether to use the batch's statistics, since a policy is never in training mode."""

    momentum, eps = 0.01, 1e-3
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_var", torch.ones(size))

    def forward(self, inputs: Tensor, training: bool) -> Tensor:
        is_frozen = training and not self.weight.requires_grad
        mean, variance = (None, None) if is_frozen else (self.running_mean, self.running_var)
        return functional.batch_norm(inputs, mean, variance, self.weight, self.bias, training, self.momentum, self.eps)

    def extra_repr(self) -> str:
        return str(len(self.weight))


class Critics(nn.Module):
    """MLPs on an observation and an action. With a network other than `mlp`, they share one that encodes it first.

    Each gives a Q-value or, with several atoms, the logits of a distribution over them (Bellemare et al. 2017).
    """

    atoms: Tensor

    def __init__(self, policy: Policy, action_size: int, settings: CriticsConfig) -> None:
        super().__init__()
        self._space, self.has_batch_norm = policy.observation_space, settings.normalization == "batch"
        self.encoder = None if policy.settings.network == "mlp" else build_tower(self._space, policy)
        seen = self.encoder.features if self.encoder else sum(map(math.prod, policy.inputs.shapes.values()))
        with explaining_size():
            self.networks = nn.ModuleList(_q_function(seen + action_size, settings) for _ in range(settings.count))
        self.register_buffer("atoms", torch.linspace(-LARGEST_ATOM, LARGEST_ATOM, settings.atoms), persistent=False)
        self.normalize_weights()

    def forward(self, observation: Any, action: Tensor, training: bool = False) -> Tensor:
        """Return the outputs, [critic, rows, atoms]. If `training`, batch norm goes by these rows."""
        inputs = by_path(self._space, observation)
        seen = self.encoder(inputs, action[:, :0])[0] if self.encoder else side_by_side(inputs)
        joined, outputs = torch.cat([seen, action], 1), []
        for network in self.networks:
            values = joined
            for layer in network.children():
                values = layer(values, training) if isinstance(layer, BatchNorm) else layer(values)
            outputs.append(values)
        return torch.stack(outputs)

    def expectation(self, outputs: Tensor) -> Tensor:
        """Return the Q-values that outputs stand for, in the critics' own units."""
        return outputs.softmax(-1) @ self.atoms if len(self.atoms) > 1 else outputs.squeeze(-1)

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """With batch norm, give each unit's weights length 1, or their growth would slow learning down."""
        for layer in self.networks.modules() if self.has_batch_norm else ():
            if isinstance(layer, nn.Linear) and layer.weight.requires_grad:
                layer.weight.div_(layer.weight.norm(dim=1, keepdim=True))


def _q_function(inputs: int, settings: CriticsConfig) -> nn.Sequential:
    if settings.normalization == "batch":
        layers: list[nn.Module] = [BatchNorm(inputs)]
        for size in settings.hidden:
            layers += [linear := nn.Linear(inputs, size, bias=False), BatchNorm(size), nn.ReLU()]
            nn.init.orthogonal_(linear.weight)
            inputs = size
    else:
        layers = list(mlp(inputs, settings.hidden, "relu", settings.normalization == "layer"))
    return nn.Sequential(*layers, orthogonal(nn.Linear(settings.hidden[-1], settings.atoms), gain=1.0))


def side_by_side(parts: Tensors) -> Tensor:
    """Flatten each row of some tensors, and join them as [rows, numbers]."""
    return torch.cat([part.reshape(part.shape[0], -1) for part in parts.values()], 1)


class ActorAndQ(TowerActor):
    """An actor and `critics`. In `choose` and `q_values`, an action is [rows, size], with its parts side by side."""

    def setup(self) -> None:
        parts = self.action_layout.by_path.values()
        if wrong := [part for part in parts if not (isinstance(part, BoxPart) and part.is_bounded)]:
            raise ConfigError(
                f"an actor with Q-functions needs Box actions with finite bounds, but the {wrong[0].name} is "
                f"{brief(wrong[0].leaf.space)}. Bound the space, or use algorithm.name=ppo."
            )
        self.actor = self._build_actor()
        self.heads = self._build_heads()
        self.critics = Critics(
            self, sum(part.sample_shape[0] for part in parts), self.settings.critics or CriticsConfig()
        )
        self.outline_as_built = outline(self)
        """The structure that the kernels assume. An algorithm's `setup` may change it."""

    def choose(self, observation: Any, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return an action and its log-probability, both with gradients. With no `noise`, it is the greedy action."""
        inputs = by_path(self.observation_space, observation)
        rows = len(next(iter(inputs.values())))
        noise = torch.zeros(rows, self.noise_size, device=self.device) if noise is None else noise
        action, log_prob = self.sample_by_path(self.actor(inputs, noise[:, :0])[0], None, noise)
        return side_by_side(action), log_prob

    def q_values(self, observation: Any, action: Tensor) -> Tensor:
        """Return each critic's value of the action, as [critic, rows], in units of the return."""
        return self.returns.invert(self.critics.expectation(self.critics(observation, action)))

    def encode(self, observation: Any, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Acting needs no value, so this gives 0 for it. `estimate_value` asks the critics."""
        features, state = self.actor(by_path(self.observation_space, observation), state)
        return features, torch.zeros_like(features[:, 0]), state

    def estimate_value(self, observation: Tensors, state: Tensor) -> Tensor:
        """Return the lowest of the critics' values of the greedy action."""
        seen = self.preprocess(observation)
        return self.q_values(seen, self.choose(seen)[0]).amin(0)

    @torch.no_grad()
    def update_layer_statistics(self, observation: Tensors) -> None:
        with in_training_mode(self.stateful_layers):
            self.estimate_value(observation, self.critics.atoms[:0])

    @property
    def may_rescale_returns(self) -> bool:
        """Whether returns are scaled to fit the critics' range, which atoms or unit-length weights limit."""
        is_frozen = bool(self.returns.count) and not any(each.requires_grad for each in self.critics.parameters())
        return (self.critics.has_batch_norm or len(self.critics.atoms) > 1) and not is_frozen

    def cover_returns(self, largest: float) -> None:
        """Widen the scale of the Q-values, if need be, for discounted returns of up to ± `largest`."""
        self.returns.cover(largest, _LARGEST_RETURN)

    def named_parts(self) -> dict[str, nn.Module]:
        encoder = {"critics' encoder": self.critics.encoder} if self.critics.encoder else {}
        each = f"each of {len(self.critics.networks)} critics"
        return {"actor": self.actor, "action": self.heads, **encoder, each: self.critics.networks[0]}
