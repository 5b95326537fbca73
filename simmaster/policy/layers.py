"""Helpers for torch layers that need special care: forward and backward hooks, batch norm, spectral norm."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils.spectral_norm import SpectralNorm

_Network = TypeVar("_Network", bound=nn.Module)
_SAVED_ELSEWHERE = {*vars(nn.Module()), "_flat_weights", "stateful_layers"}
_POWER_ITERATIONS = 15  # As many as torch's own parametrization starts with.


def has_hooks(layers: Iterable[nn.Module]) -> bool:
    """Return whether calling the layers would run a forward or backward hook, even a global one."""
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or any(
            layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
            for layer in layers
        )
    )


def outline(network: nn.Module) -> str:
    """Describe a network's structure, with a line for each layer and parameter that begins with its name.

    It changes if a layer or one of its methods is replaced, or if a parameter is reshaped or tied to another.
    """
    lines = [f"{name} {list(each.shape)} {each.dtype}" for name, each in network.named_parameters()]
    for name, layer in network.named_modules():
        replaced_methods = [each for each in vars(layer) if callable(getattr(type(layer), each, None))]
        lines.append(f"{name} {type(layer)} {replaced_methods}")
    return "\n".join(lines)


def find_stateful_layers(network: nn.Module) -> list[nn.Module]:
    """List the user's layers that have buffers, except those that their author keeps in evaluation mode."""
    built_to_train = [layer for layer in _users_layers(network) if layer.training]
    nn.Module.train(network)  # A part may override its `train` to keep some layers frozen.
    return [layer for layer in built_to_train if layer.training and list(layer.buffers(recurse=False))]


def has_unsaved_arrays(network: nn.Module) -> bool:
    """Return whether one of the user's layers may hold a tensor, an array or a layer that `state_dict` leaves out."""
    return any(
        layer._non_persistent_buffers_set
        or any(_holds_numbers(each) for name, each in vars(layer).items() if name not in _SAVED_ELSEWHERE)
        for layer in _users_layers(network)
    )


def _holds_numbers(value: object, depth: int = 3) -> bool:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and any(_holds_numbers(item, depth - 1) for item in items)
    return isinstance(value, torch.Tensor | np.ndarray | nn.Module)


def _users_layers(network: nn.Module) -> list[nn.Module]:
    return [layer for layer in network.modules() if not type(layer).__module__.startswith("simmaster.")]


def set_mode(network: nn.Module, needs_gradients: bool) -> None:
    """Put a network in evaluation mode, except for RNNs that need gradients: cuDNN gives none in that mode."""
    nn.Module.train(network, False)
    for layer in network.modules():
        if isinstance(layer, nn.RNNBase):
            layer.training, layer.dropout = needs_gradients, 0.0


def copy_network(network: _Network, memo: dict[int, Any]) -> _Network:
    """Deep-copy a network, detaching computed tensors such as `spectral_norm`'s weight, which torch will not copy."""
    for layer in network.modules():
        for value in vars(layer).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    twin = memo[id(network)] = object.__new__(type(network))
    vars(twin).update(copy.deepcopy(vars(network), memo))
    return twin


@contextmanager
def in_evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Put a network in evaluation mode for the block, and then give each layer back the mode that it had."""
    modes = {layer: layer.training for layer in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


@contextmanager
def in_training_mode(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Put these layers, but not their children, in training mode for the block, and in evaluation mode after it."""
    for layer in layers:
        layer.training = True
    try:
        yield
    finally:
        for layer in layers:
            layer.training = False


@torch.no_grad()
def estimate_spectral_norms(network: nn.Module) -> None:
    """Run the power iteration of each `nn.utils.spectral_norm`, whose estimate is random until then."""
    for layer in network.modules():
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                for _ in range(_POWER_ITERATIONS):
                    hook.compute_weight(layer, do_power_iteration=True)
