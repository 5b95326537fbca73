"""A policy's weights and statistics, as named arrays."""

from collections.abc import Mapping

import numpy as np
import torch

from simmaster.errors import brief
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import to_numpy
from simmaster.wire.layout import Arrays, as_numbers


def get_weights(policy: Policy) -> Arrays:
    """A copy of each."""
    return {name: array.copy() for name, array in to_numpy(dict(policy.state_dict())).items()}


def set_weights(policy: Policy, weights: object) -> None:
    """If any entry is missing, extra, misshapen or not finite, it is a `ValueError` and nothing changes."""
    if not isinstance(weights, Mapping):
        raise ValueError(f"the weights are {brief(weights)}, not a dict of arrays")
    ours = policy.state_dict()
    for name in (name for name in (*ours, *weights) if (name in ours) != (name in weights)):
        raise ValueError(f"the weights {'lack' if name in ours else 'have the unknown entry'} {brief(name)}")
    checked = {}
    for name, tensor in ours.items():
        array = as_numbers(weights[name])
        if array is None or array.shape != tuple(tensor.shape):
            found = brief(weights[name]) if array is None else f"of shape {array.shape}"
            raise ValueError(f"the weight {name!r} is {found}, not numbers of shape {tuple(tensor.shape)}")
        checked[name] = torch.from_numpy(array.astype(np.float64 if tensor.is_floating_point() else np.int64)).to(
            tensor.dtype
        )
        if not checked[name].isfinite().all():
            raise ValueError(f"the weight {name!r} is not finite")
    policy.load_state_dict(checked)
