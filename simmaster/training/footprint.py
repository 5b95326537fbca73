"""The memory that training will take, worked out before it is taken."""

import numpy as np
import torch
from torch import Tensor

from simmaster.config.schema import Config, NamedPolicyConfig
from simmaster.policy.policy import Policy, Step
from simmaster.policy.repeats import FEWEST_ROWS
from simmaster.policy.tensors import to_device
from simmaster.training.storage import WEIGHT_COPIES, batch_rows, stored_bytes
from simmaster.wire.layout import Layout

_TRIAL_ROWS = FEWEST_ROWS // 4  # Even twice as many are too few to be searched for repeats, as blanks would be.
_SNAPSHOT_COPIES = 3  # What is being evaluated keeps Adam's moments too, since it may become the best checkpoint.
_FROZEN_COPIES = 3  # The predictor's, and a checkpoint's as tensors and as bytes.


def footprint(config: Config, policy: Policy, entry: NamedPolicyConfig) -> dict[str, int]:
    """Bytes for the steps in store, the weights, and one gradient step, under one policy's resolved config."""
    weights = sum(tensor.nbytes for tensor in policy.state_dict().values())
    if not entry.train:
        return {"weights": (1 + _FROZEN_COPIES) * weights}
    copies = WEIGHT_COPIES + _SNAPSHOT_COPIES * (config.eval is not None)
    copies += _FROZEN_COPIES * entry.self_play.pool if entry.self_play else 0
    return {
        "steps": stored_bytes(config, policy.spaces),
        "weights": copies * weights,
        "gradient_step": min(config.on_segments.minibatch_size, batch_rows(config)) * gradient_row_bytes(policy),
    }


def gradient_row_bytes(policy: Policy) -> int:
    """What a gradient step needs for each row: its observation, each layer's values, and their gradients."""
    saved = _saved_for_backward(policy, 2 * _TRIAL_ROWS) - _saved_for_backward(policy, _TRIAL_ROWS)
    return Layout(policy.spaces.observation, "").row_bytes + 2 * saved // _TRIAL_ROWS


def _saved_for_backward(policy: Policy, rows: int) -> int:
    """The bytes that autograd keeps, the weights among them."""
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()  # With its history it would make a cycle that is never freed.

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step = _trial_step(policy, rows)
    del step
    return sum(storages.values())


def _trial_step(policy: Policy, rows: int) -> Step:
    """In evaluation mode, so that it moves no statistic of the user's and draws no random number."""
    observation = Layout(policy.spaces.observation, "observation").blanks(rows)
    state, noise = (np.zeros((rows, n), np.float32) for n in (policy.state_size, policy.heads.noise_size))
    modes = {module: module.training for module in policy.modules()}
    try:
        return policy.eval().step(*to_device((observation, state, None, noise), policy.device))
    finally:
        for module, training in modes.items():
            module.training = training
