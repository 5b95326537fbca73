"""The probability of each value of each discrete choice, for any policy."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from simmaster.policy.actions import DiscretePart
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.distributions import Categorical
from simmaster.policy.policy import Policy
from simmaster.policy.q_network import QNetwork
from simmaster.policy.tensors import Tensors, to_device
from simmaster.spaces.nests import map_arrays

_MOST_ACTIONS, _ACTIONS_AT_ONCE = 1 << 16, 512


def probabilities(policy: Policy, observation: Tensors, state: Tensor, action_mask: Tensor | None) -> Tensors:
    """Return each discrete part's probabilities for one row, by path, and laid out as that part's mask is."""
    features, legal = policy.encode(policy.preprocess(observation), state)[0], policy.legal(observation, action_mask)
    if isinstance(policy, QNetwork):
        return dict(zip(policy.action_layout.by_path, policy.greedy_flags(features, legal), strict=True))
    if not isinstance(policy, ActorCritic):
        return _marginals(policy, features, legal)
    heads = zip(policy.heads.by_path.items(), policy.action_layout.split_mask(legal, state), strict=True)
    return {path: head.describe(features, mask)[0] for (path, head), mask in heads if isinstance(head, Categorical)}


def _marginals(policy: Policy, features: object, legal: Tensor | None) -> Tensors:
    """Score every possible action, and sum over the other choices, on which one may depend."""
    parts = {path: part for path, part in policy.action_layout.by_path.items() if isinstance(part, DiscretePart)}
    counts = [count for part in parts.values() for count in part.choices.count.ravel().tolist()]
    if len(parts) < len(policy.action_layout) or math.prod(counts) > _MOST_ACTIONS:
        raise ValueError(
            f"with policy.class, every action is scored, so they must be discrete and at most {_MOST_ACTIONS:,}."
        )
    actions: Tensor = to_device(np.indices(counts).reshape(len(counts), -1).T.copy(), policy.device)
    sizes, joint = [part.choices.count.size for part in parts.values()], []
    for some in actions.split(_ACTIONS_AT_ONCE):  # type: ignore[no-untyped-call]
        columns = zip(parts.items(), some.split(sizes, 1), strict=True)
        action = {path: each.reshape(-1, *part.sample_shape) for (path, part), each in columns}
        repeated, masks = map_arrays(partial(torch.repeat_interleave, repeats=len(some), dim=0), (features, legal))
        joint.append(policy.score_by_path(repeated, masks, action)[0].exp())
    weights = torch.cat(joint)
    flat = torch.cat([weights.new_zeros(count).index_add_(0, actions[:, i], weights) for i, count in enumerate(counts)])
    return dict(zip(parts, torch.split(flat, [part.mask_size for part in parts.values()]), strict=True))
