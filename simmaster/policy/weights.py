"""A policy's weights and statistics by name: getting, setting, matching to a file's, and freezing them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
import torch

from simmaster.errors import ConfigError, brief, nearest
from simmaster.policy.normalizers import Normalizer
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors, to_numpy
from simmaster.spaces.layout import Arrays, as_numbers

STATISTICS = ("inputs.", "returns.")
"""How the names of a policy's running statistics begin."""
_MOST_LISTED = 12


def get_weights(policy: Policy) -> Arrays:
    return {name: array.copy() for name, array in to_numpy(dict(policy.state_dict())).items()}


def set_weights(policy: Policy, weights: object) -> None:
    """Load all the weights into a policy, or none if `check_weights` refuses any."""
    policy.load_state_dict(check_weights(policy, weights))


def check_weights(policy: Policy, weights: object) -> Tensors:
    """Return the weights in the policy's dtypes. A missing, extra, misshapen or non-finite one is a `ValueError`.

    Only the policy's shapes are read, so it may be on torch's meta device.
    """
    if not isinstance(weights, Mapping):
        raise ValueError(f"the weights are {brief(weights)}, not a dict of arrays")
    ours = policy.state_dict()
    for name in (*ours, *weights):
        if (name in ours) != (name in weights):
            raise ValueError(f"the weights {'lack' if name in ours else 'have the unknown entry'} {brief(name)}")
    checked = {}
    for name, tensor in ours.items():
        array = as_numbers(weights[name])
        if array is None or array.shape != tuple(tensor.shape):
            found = brief(weights[name]) if array is None else f"of shape {array.shape}"
            raise ValueError(f"the weight {name!r} is {found}, not numbers of shape {tuple(tensor.shape)}")
        widened = array.astype(np.float64 if tensor.is_floating_point() else np.int64)
        checked[name] = torch.from_numpy(widened).to(tensor.dtype)
        if not checked[name].isfinite().all():
            raise ValueError(f"the weight {name!r} is not finite")
    return checked


class Fit(NamedTuple):
    """The saved tensors that fit a policy, by name, and a line for each kind of those that do not."""

    taken: Tensors
    problems: list[str]

    @classmethod
    def of(cls, policy: Policy, saved: Tensors) -> "Fit":
        ours = policy.state_dict(keep_vars=True)
        taken = {name: saved[name] for name in ours if name in saved and saved[name].shape == ours[name].shape}
        tied = {ours[name]: tensor for name, tensor in taken.items()}  # A file may hold tied weights only once.
        taken |= {name: tied[tensor] for name, tensor in ours.items() if name not in saved and tensor in tied}
        missing = [name for name in ours if name not in saved and name not in taken]
        misshapen = [name for name in ours if name in saved and name not in taken]
        kinds = {
            "Of another shape": [f"{n} ({list(saved[n].shape)} there, {list(ours[n].shape)} here)" for n in misshapen],
            "Not in the file": sorted(missing, key=lambda name: name.startswith(STATISTICS)),
            "Not in the policy": [name for name in saved if name not in ours],
        }
        return cls(taken, [f"  {kind}: {listed(names)}." for kind, names in kinds.items() if names])


def listed(names: Collection[str]) -> str:
    """Join tensors' names for a message, leaving out all but the first few."""
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(list(names)[:_MOST_LISTED]) + more


def matching(names: Collection[str], patterns: Iterable[str], key: str) -> list[str]:
    """Return the names that fit a pattern, or lie in a module that does. Raise a `ConfigError` if one finds none."""
    found: dict[str, None] = {}
    for pattern in patterns:
        if not (hits := [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]):
            modules = dict.fromkeys(".".join(name.split(".")[:depth]) for depth in (1, 2) for name in names)
            inside = f"*{pattern}*" if any(pattern in name for name in names) and pattern[0] != "*" else None
            match = nearest(pattern, [*modules, *names], 0.8) or inside
            hint = f"Did you mean {match!r}?" if match else f"There are {listed(modules)}."
            raise ConfigError(f"{key}: no parameter has a name like {brief(pattern)}. {hint}")
        found |= dict.fromkeys(hits)
    return list(found)


def _first_layer(policy: Policy) -> str | None:
    """Return the name of the policy's first weight matrix, which is taken to be the one that reads the observation."""
    return next((name for name, each in policy.named_parameters() if each.dim() > 1), None)


def freeze(policy: Policy, patterns: Sequence[str]) -> None:
    """Keep the parameters and statistics that match the patterns from changing.

    If the first layer is among them, so are the observations' statistics: changing those would change what it computes.
    """
    if not patterns:
        return
    tensors = policy.state_dict(keep_vars=True)
    frozen = set(matching(tensors, patterns, "policy.freeze"))
    for name in frozen:
        tensors[name].requires_grad_(False)
    for prefix, layer in policy.named_modules():
        is_named = any(name in frozen for name, _ in layer.named_buffers(prefix, recurse=False))
        if isinstance(layer, Normalizer):
            layer.is_frozen = is_named or (layer is not policy.returns and _first_layer(policy) in frozen)
        elif is_named and layer in policy.stateful_layers:
            policy.stateful_layers.remove(layer)
