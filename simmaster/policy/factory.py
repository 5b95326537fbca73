"""`build_policy`: the one place where the `policy:` section of a config becomes a `Policy`."""

import torch

from simmaster.config.schema import PolicyConfig
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.policy import Policy
from simmaster.spaces.description import Spaces


def build_policy(spaces: Spaces, settings: PolicyConfig, bf16: bool = False) -> Policy:
    """Build a policy, drawing its first weights from torch's global generator."""
    return ActorCritic(spaces, settings, bf16)


def build_for_loading(spaces: Spaces, settings: PolicyConfig) -> Policy:
    """Build a policy whose weights the caller will replace, leaving torch's global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        return build_policy(spaces, settings)


def build_shapes_only(spaces: Spaces, settings: PolicyConfig) -> Policy:
    """Build a policy on torch's meta device, where its weights have shapes but take no RAM."""
    with torch.device("meta"):
        return build_policy(spaces, settings)
