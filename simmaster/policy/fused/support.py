"""Deciding whether the kernels can run a policy, without loading them."""

from collections import Counter
from collections.abc import Iterable

from torch import nn

from simmaster.kernels.plans import RELU, TANH
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.policy import Policy

ACTIVATIONS: dict[type[nn.Module], int] = {nn.Tanh: TANH, nn.ReLU: RELU}
_TORCH_LAYERS = {nn.Linear, nn.GRUCell, nn.LSTMCell, nn.ModuleList, nn.Sequential, *ACTIVATIONS}


def can_fuse(policy: Policy) -> bool:
    """Return whether the kernels can run all of a policy, or else all but its encoders."""
    return (
        type(policy) is ActorCritic
        and policy.device.type == "cpu"
        and not policy.bf16
        and all(map(is_as_built, layers_outside(policy, [tower.encoder for tower in policy.towers])))
        and not _has_tied_weights(policy)
    )


def layers_outside(policy: Policy, parts: Iterable[nn.Module]) -> list[nn.Module]:
    inside = {layer for part in parts for layer in part.modules()}
    return [layer for layer in policy.modules() if layer not in inside]


def is_as_built(layer: nn.Module) -> bool:
    """Return whether a layer still does what the kernels assume. An algorithm's `setup` may have changed it."""
    is_known = type(layer) in _TORCH_LAYERS or type(layer).__module__.startswith("simmaster.policy.")
    if type(layer) is nn.Sequential:  # An MLP.
        kinds = list(map(type, layer))
        is_known = kinds[::2] == [nn.Linear] * len(kinds[1::2]) and set(kinds[1::2]) <= ACTIVATIONS.keys()
    return is_known and not any(callable(getattr(type(layer), name, None)) for name in vars(layer))


def _has_tied_weights(policy: ActorCritic) -> bool:
    """Return whether a parameter that a kernel would use is used twice, so that its gradients must be added up."""
    uses = Counter(parameter for _, parameter in policy.named_parameters(remove_duplicate=False))
    in_torch = [tower.encoder for tower in policy.towers if tower.encoder.plain_mlp is None]
    return any(uses[each] > 1 for layer in layers_outside(policy, in_torch) for each in layer.parameters(recurse=False))
