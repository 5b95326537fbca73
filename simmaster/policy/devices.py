"""Choosing the device that a run's policies compute on."""

from collections.abc import Iterable

import torch

from simmaster.config.schema import PolicyConfig
from simmaster.policy.tensors import choose_device
from simmaster.wire.spaces import Spaces


def device_for(name: str, policies: Iterable[tuple[PolicyConfig, Spaces]], rank: int | None = None) -> torch.device:
    """The device that `run.device` stands for, given each policy's resolved settings and its spaces."""
    return choose_device(name, rank=rank)
