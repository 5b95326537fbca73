"""Deciding whether the kernels can make an off-policy algorithm's updates, without loading them."""

from torch import nn

from simmaster.algorithms.configured import is_unchanged
from simmaster.algorithms.dqn import DQN
from simmaster.algorithms.off_policy import OffPolicyAlgorithm
from simmaster.algorithms.sac import SAC
from simmaster.learn.optimizer import Adam, Optimizer
from simmaster.policy.actor_and_q import ActorAndQ
from simmaster.policy.distributions import StateDependentGaussian
from simmaster.policy.layers import has_hooks, outline
from simmaster.policy.policy import Policy
from simmaster.policy.q_network import QNetwork

_MOST_PRODUCTS = 500_000_000  # Weights × rows. Beyond this, torch's use of all the cores gains more.


def can_fuse_updates(policy: Policy, algorithm: OffPolicyAlgorithm, optimizer: Optimizer) -> bool:
    """Return whether a shipped algorithm's own update trains all of a ReLU MLP on the CPU, by Adam or AdamW."""
    keys = algorithm._settings
    if isinstance(policy, ActorAndQ):  # Clipping would make each critic wait for the other's gradient.
        heads = [type(head) for head in policy.heads]
        fits = is_unchanged(algorithm, SAC) and heads == [StateDependentGaussian] and keys.max_grad_norm is None
    elif isinstance(policy, QNetwork):
        shapes = [part.sample_shape for part in policy.action_layout.by_path.values()]
        fits = is_unchanged(algorithm, DQN) and shapes == [()] and not policy.state_size
    else:
        return False
    return (
        fits
        and isinstance(optimizer, Adam)
        and (policy.device.type, policy.bf16, policy.settings.network) == ("cpu", False, "mlp")
        and all(isinstance(each, nn.Linear | nn.LayerNorm | nn.ReLU) for each in mlp_layers(policy.actor))
        and all(each.requires_grad for each in policy.parameters())
        and sum(each.numel() for each in policy.parameters()) * keys.minibatch_size <= _MOST_PRODUCTS
        and outline(policy) == policy.outline_as_built
        and not has_hooks(policy.modules())
    )


def mlp_layers(tower: nn.Module) -> list[nn.Module]:
    return list(tower.get_submodule("encoder.mlp").children())
