"""Helpers for torch layers that need special care: forward and backward hooks, batch norm, spectral norm."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils.spectral_norm import SpectralNorm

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
    """List the layers that have buffers, except those that the network's author keeps in evaluation mode."""
    built_to_train = [layer for layer in network.modules() if layer.training]
    network.train()  # A network may override this method to keep some layers frozen.
    return [layer for layer in built_to_train if layer.training and list(layer.buffers(recurse=False))]


def has_unsaved_arrays(network: nn.Module) -> bool:
    """Return whether some layer holds a tensor or an array that its `state_dict` leaves out."""
    return any(
        layer._non_persistent_buffers_set
        or any(isinstance(each, torch.Tensor | np.ndarray) for each in vars(layer).values())
        for layer in network.modules()
    )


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
