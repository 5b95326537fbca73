"""The memory that training will take, worked out before it is taken."""

import torch
from torch import Tensor

from simmaster.config.schema import Config
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import to_device
from simmaster.training.setup import pool_segments
from simmaster.wire.layout import Layout

_SCALAR_BYTES = 32  # A row's reward, values, flags and version.
_WEIGHT_COPIES = 7  # The learner's, the gradient, Adam's two moments, the predictor's, one in transit and a checkpoint.
_TRIAL_ROWS = 4


def footprint(config: Config, policy: Policy) -> dict[str, int]:
    """Bytes for the steps in store, the weights, and one gradient step, under a resolved config."""
    settings = config.algorithm
    assert isinstance(settings.batch_size, int)
    observation, action = (Layout(space, "").row_bytes for space in policy.spaces)
    rows = pool_segments(config) * settings.segment_steps + (settings.max_lag + 1) * settings.batch_size
    minibatch = min(settings.minibatch_size, settings.batch_size)
    return {
        "steps": rows * (observation + action + policy.masks.width + _SCALAR_BYTES),
        "weights": _WEIGHT_COPIES * sum(tensor.nbytes for tensor in policy.state_dict().values()),
        "gradient_step": minibatch * (observation + 2 * _saved_for_backward(policy)),  # Values, and their gradients.
    }


def _saved_for_backward(policy: Policy) -> int:
    """The bytes that autograd keeps for each row."""
    observation = Layout(policy.spaces.observation, "observation").blanks(_TRIAL_ROWS)
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    state, noise = (torch.zeros(_TRIAL_ROWS, size) for size in (policy.state_size, policy.heads.noise_size))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step = policy.step(to_device(observation, policy.device), state, None, noise)
    del step
    weights = {tensor.untyped_storage().data_ptr() for tensor in policy.state_dict().values()}
    return sum(size for address, size in storages.items() if address not in weights) // _TRIAL_ROWS
