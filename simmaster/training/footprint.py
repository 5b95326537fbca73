"""Estimating the RAM that training one policy needs. `runtime/capacity.py` checks that it is free."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from simmaster.config.algorithms import OnPolicyConfig, batch_rows
from simmaster.config.schema import Config, NamedPolicyConfig
from simmaster.learn.learner import Learner, widen_uint16
from simmaster.learn.replayed.learner import ReplayLearner
from simmaster.policy.cpu.repeats import FEWEST_ROWS
from simmaster.policy.networks import PlainCNN
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import as_tensor
from simmaster.policy.trial import made_up_observations
from simmaster.spaces.layout import Layout
from simmaster.training.rollout_buffer import step_bytes

WEIGHT_COPIES = 9
"""The learner's, the gradient, Adam's two moments, the predictor's, one in transit, and a checkpoint's three."""

_TRIAL_ROWS = FEWEST_ROWS // 4  # Even twice as many are too few to be searched for repeats.
_STATISTICS_COPIES = 4  # The learner's, the predictor's, one in transit and a checkpoint's.
_FROZEN_COPIES = 2  # A predictor's and a checkpoint's.
_EVALUATION_COPIES = 4  # The evaluator's, and those on their way to it as a snapshot, a message and arrays.
_MOMENT_COPIES = 2  # A snapshot that is being evaluated keeps Adam's moments, since it may become the best checkpoint.
_REORDER_COPIES = 2  # On the CPU, a gradient step rearranges a convolution's weights and their gradient.
_TARGET_COPIES = 2  # A target network, and a checkpoint's.
_PASSES_AN_UPDATE = 4  # The actor's, and about three more for critics, targets and next observations.
_KERNEL_BYTES = 64 << 20  # Torch's code and scratch space, which take no RAM until the first gradient step.


def footprint(config: Config, keys: OnPolicyConfig, learner: Learner, entry: NamedPolicyConfig) -> dict[str, int]:
    """Estimate the bytes that an on-policy learner needs for its stored steps, its weights and one gradient step."""
    policy, has_next = learner.policy, learner.needs_next_observation
    if not entry.train:
        return {"weights": _weights(config, policy, entry)}
    rows = batch_rows(keys, config.env.count)
    batch = rows * _bytes_as_learned(policy.spaces.observation) * (2 if has_next else 1)
    layers = min(keys.minibatch_size, rows) * gradient_row_bytes(policy)
    return {
        "steps": config.needs.buffered_steps(config.env.count) * step_bytes(policy.spaces, has_next),
        "weights": _weights(config, policy, entry),
        "gradient_step": batch + layers + _REORDER_COPIES * _packed_bytes(policy) + _KERNEL_BYTES,
    }


def off_policy_footprint(config: Config, learner: ReplayLearner, entry: NamedPolicyConfig) -> dict[str, int]:
    """Estimate the bytes that an off-policy learner needs, with its replay buffer full."""
    policy = learner.policy
    row = _PASSES_AN_UPDATE * gradient_row_bytes(policy)
    replay = learner.sampler.buffer.bytes_when_full(policy.state_size)
    return {
        "steps": config.needs.buffered_steps(config.env.count) * step_bytes(policy.spaces),
        "replay": replay if entry.train else 0,
        "weights": _weights(config, policy, entry) + _TARGET_COPIES * sum(each.nbytes for each in policy.parameters()),
        "gradient_step": learner.keys.minibatch_size * row + _REORDER_COPIES * _packed_bytes(policy) + _KERNEL_BYTES,
    }


def _weights(config: Config, policy: Policy, entry: NamedPolicyConfig) -> int:
    trained = sum(each.nbytes for each in policy.parameters() if each.requires_grad and entry.train)
    whole, packed = sum(tensor.nbytes for tensor in policy.state_dict().values()), _packed_bytes(policy)
    frozen = _FROZEN_COPIES * whole + packed
    evaluation = _EVALUATION_COPIES * whole + _MOMENT_COPIES * trained if config.eval else 0
    if not entry.train:
        return whole + frozen + evaluation
    pool = entry.self_play.pool * frozen if entry.self_play else 0
    return WEIGHT_COPIES * trained + _STATISTICS_COPIES * (whole - trained) + packed + pool + evaluation


def _packed_bytes(policy: Policy) -> int:
    return sum(each.nbytes for cnn in policy.modules() if isinstance(cnn, PlainCNN) for each in cnn.parameters())


def _bytes_as_learned(space: Space[Any]) -> int:
    """Return the bytes that the learner copies of an observation, to drop padding and widen unsigned integers."""
    arrays = Layout(space, "observation").zeros(1).values()
    widened = [as_tensor(widen_uint16(array)).nbytes for array in arrays]
    return sum(size if size == array.nbytes else 2 * size for size, array in zip(widened, arrays, strict=True))


def gradient_row_bytes(policy: Policy) -> int:
    """Measure the bytes that a gradient step needs for each row: its observation, activations and gradients."""
    saved = _saved_for_backward(policy, 2 * _TRIAL_ROWS) - _saved_for_backward(policy, _TRIAL_ROWS)
    return Layout(policy.spaces.observation, "").row_bytes + 2 * saved // _TRIAL_ROWS


def _saved_for_backward(policy: Policy, rows: int) -> int:
    """Return the bytes that autograd saves in a forward pass on `rows` observations, including the weights."""
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()  # With its history it would make a cycle that is never freed.

    observation = made_up_observations(policy, rows)
    state, noise = (torch.zeros(rows, n, device=policy.device) for n in (policy.state_size, policy.noise_size))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        policy.step(observation, state, None, noise)
    return sum(storages.values())
