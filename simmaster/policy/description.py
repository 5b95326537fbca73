"""Describing a policy's network and layers in words, for the terminal."""

from typing import Any

from gymnasium import spaces
from torch import nn

from simmaster.config.schema import Config
from simmaster.errors import name_of
from simmaster.policy.choices import images_in
from simmaster.policy.devices import uses_bf16
from simmaster.policy.networks import Dense
from simmaster.policy.policy import Policy
from simmaster.spaces.leaves import leaves

_MOST_SHOWN = 4


def describe_policy(config: Config, space: spaces.Space[Any], device: object) -> str:
    """Describe a policy's network, device and observations in one line."""
    images, parts = images_in(space, config.policy), []
    for leaf in leaves(space):
        layout = f" ({images[leaf.path].layout})" if leaf.path in images else ""
        parts.append(f"{'.'.join(map(str, leaf.keys))} {leaf.dtype}{list(leaf.shape)}{layout}".strip())
    more = f" and {len(parts) - _MOST_SHOWN} more" if len(parts) > _MOST_SHOWN else ""
    recurrence = "" if config.policy.recurrent == "none" else f" + {config.policy.recurrent}"
    where = f"on {device} in bf16" if uses_bf16(config) else f"on {device}"
    network = name_of(config.policy.class_ or config.policy.network)
    actions = "" if config.policy.distribution == "auto" else f" + {name_of(config.policy.distribution)}"
    return f"{network}{recurrence}{actions} {where}, observing {', '.join(parts[:_MOST_SHOWN])}{more}"


def list_layers(policy: Policy) -> dict[str, list[str]]:
    """Return a short description of each layer that has weights, grouped by part of the policy."""
    parts = policy.named_parts()
    return {name: [text for layer in part.modules() if (text := _layer(layer))] for name, part in parts.items()}


def _layer(layer: nn.Module) -> str | None:
    if isinstance(layer, nn.Linear):
        return f"dense {layer.in_features}→{layer.out_features}"
    if isinstance(layer, Dense):
        return f"dense {layer.weight[0].numel()}→{len(layer.weight)}"
    if isinstance(layer, nn.Conv2d):
        kernel = "×".join(map(str, layer.kernel_size))
        return f"conv {layer.in_channels}→{layer.out_channels} {kernel}/{layer.stride[0]}"
    if isinstance(layer, nn.LayerNorm):
        return f"LayerNorm({'×'.join(map(str, layer.normalized_shape))})"
    has_weights = next(layer.parameters(recurse=False), None) is not None
    return f"{type(layer).__name__}({layer.extra_repr()})" if has_weights and not any(layer.children()) else None
