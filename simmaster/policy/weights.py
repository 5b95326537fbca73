"""Getting and setting a policy's weights and statistics as named arrays."""

from collections.abc import Mapping

import numpy as np
import torch

from simmaster.errors import brief
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors, to_numpy
from simmaster.spaces.layout import Arrays, as_numbers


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
