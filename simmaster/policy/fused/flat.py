"""`FlatPolicy`: the built-in policy as the kernels see it, with plans for its layers and one array for its weights."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from simmaster.kernels.plans import (
    ELU,
    GRU,
    LINEAR,
    LSTM,
    NO_CELL,
    RELU,
    TANH,
    HeadsPlan,
    LayerPlan,
    Matrix,
    PolicyPlan,
    TowerPlan,
    Vector,
    table,
)
from simmaster.policy.actions import BoxPart, DiscretePart
from simmaster.policy.actor_critic import ActorCritic, Tower
from simmaster.policy.distributions import Categorical, Gaussian
from simmaster.policy.fused.encoding import encode
from simmaster.policy.fused.support import changes_to
from simmaster.policy.layers import has_hooks
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors
from simmaster.spaces.leaves import leaves

NO_MASK = np.empty((0, 0), bool)
_ACTIVATIONS: dict[type, int] = {nn.Tanh: TANH, nn.ReLU: RELU, nn.ELU: ELU}
_MOST_PRODUCTS = 250_000_000
"""Weights × rows. A larger gradient step is all arithmetic, which must be shared among cores."""


class FlatPolicy:
    """A copy of a policy's weights for the kernels, which `refresh` brings up to date. It must pass `can_fuse`.

    The kernels run the recurrent cells and the heads. They run the encoders too, which `fuses_encoders` then says,
    if those are built-in MLPs that are not too large for minibatches of `rows` rows. Otherwise torch does.
    """

    def __init__(self, policy: Policy, rows: int = 256) -> None:
        assert isinstance(policy, ActorCritic)
        self.policy, encoders = policy, [tower.encoder for tower in policy.towers]
        self.fuses_encoders = (
            all(encoder.plain_mlp is not None for encoder in encoders)
            and not changes_to(policy)
            and sum(each.numel() for each in policy.parameters()) * rows <= _MOST_PRODUCTS
        )
        in_torch = set() if self.fuses_encoders else {layer for encoder in encoders for layer in encoder.modules()}
        self._replaced = [layer for layer in policy.modules() if layer not in in_torch]
        parts = policy.action_layout.by_path.items()
        self.discrete_parts = {path: part for path, part in parts if isinstance(part, DiscretePart)}
        self.box_parts = {path: part for path, part in parts if isinstance(part, BoxPart)}
        self.parameters: list[Tensor] = []
        """The parameters that the kernels use, in the order of the flat array."""
        self._size = 0
        towers = [self._plan_tower(tower) for tower in policy.towers]
        self.plan = PolicyPlan(towers[0], towers[-1], len(towers) == 1, self._plan_heads())
        self.spans = consecutive_slices(each.numel() for each in self.parameters)
        """Each parameter's place in the flat array."""
        self.is_too_large = self._size * rows > _MOST_PRODUCTS
        """Whether even the cells and the heads are so large that torch should learn them."""
        self.weights = np.empty(self._size, np.float32)
        self._weight_views = self.views_of(self.weights)
        self.refresh()

    @property
    def is_hooked(self) -> bool:
        """Whether a layer that the kernels replace has a hook, which only torch would call."""
        return has_hooks(self._replaced)

    def refresh(self) -> None:
        """Copy in the policy's weights and its returns' statistics."""
        self.refresh_weights()
        shift, scale = self.policy.returns.shift.item(), self.policy.returns.scale.item()
        self.plan = self.plan._replace(heads=self.plan.heads._replace(return_shift=shift, return_scale=scale))

    @torch.no_grad()
    def refresh_weights(self) -> None:
        torch._foreach_copy_(self._weight_views, self.parameters)

    def views_of(self, flat: Vector) -> list[Tensor]:
        """Return a view in the shape of each of `parameters`, of an array that is laid out as the weights are."""
        return [
            torch.from_numpy(flat[span].reshape(each.shape))
            for span, each in zip(self.spans, self.parameters, strict=True)
        ]

    def tower_inputs(self, observation: Tensors) -> list[Tensor]:
        """Return each tower's inputs for the kernels: preprocessed observations, or else its encoder's outputs."""
        policy = self.policy
        if not self.fuses_encoders:
            return encode(policy, observation)
        inputs = policy.inputs(observation)
        seen = (leaves(space) for space in (policy.actor_space, policy.spaces.observation)[: len(policy.towers)])
        return [torch.cat([inputs[leaf.path].reshape(len(inputs[leaf.path]), -1) for leaf in each], 1) for each in seen]

    def split_state(self, state: NDArray[Any]) -> tuple[Matrix, Matrix]:
        """Copy the actor's and the critic's parts of recurrent states."""
        size = self.policy.actor_state_size
        return state[:, :size].copy(), state[:, size:].copy()

    def _plan_tower(self, tower: Tower) -> TowerPlan:
        mlp = list(tower.encoder.plain_mlp or ()) if self.fuses_encoders else []
        layers = [
            self._plan_layer([linear.weight], [linear.bias], _ACTIVATIONS[type(activation)])
            for linear, activation in zip(mlp[::2], mlp[1::2], strict=True)
        ]
        kind, gates = NO_CELL, []
        if tower.memory is not None:
            cell = tower.memory.cell
            kind = GRU if isinstance(cell, nn.GRUCell) else LSTM
            gates = [
                self._plan_layer([cell.weight_ih], [cell.bias_ih]),
                self._plan_layer([cell.weight_hh], [cell.bias_hh]),
            ]
        return TowerPlan(table(LayerPlan, layers), kind, table(LayerPlan, gates))

    def _plan_heads(self) -> HeadsPlan:
        categoricals = [head for head in self.policy.heads if isinstance(head, Categorical)]
        gaussians = [head for head in self.policy.heads if isinstance(head, Gaussian)]
        linears = [*(head.logits for head in categoricals), *(head.mean for head in gaussians)]
        action = self._plan_layer([each.weight for each in linears], [each.bias for each in linears])
        value = self._plan_layer([self.policy.value_head.weight], [self.policy.value_head.bias])
        counts = [count for part in self.discrete_parts.values() for count in part.choices.count.ravel().tolist()]
        log_std = self._place([head.log_std for head in gaussians])
        return HeadsPlan(table(LayerPlan, [action, value]), np.cumsum([0, *counts]), log_std, 0.0, 1.0)

    def _plan_layer(self, weights: Sequence[Any], biases: Sequence[Any], activation: int = LINEAR) -> LayerPlan:
        """Plan one layer that has the outputs of several, whose inputs are the same."""
        return LayerPlan(self._place([*weights, *biases]), weights[0].shape[1], sum(map(len, weights)), activation)

    def _place(self, parameters: Sequence[Tensor]) -> int:
        """Give parameters the next places in the flat array, and return where they begin."""
        start = self._size
        self.parameters += parameters
        self._size += sum(each.numel() for each in parameters)
        return start


def consecutive_slices(sizes: Iterable[int]) -> list[slice]:
    """Return the slice that each part takes, when parts of these sizes are laid end to end."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
