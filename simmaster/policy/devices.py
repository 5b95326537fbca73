"""Choosing the device that a run's policies compute on."""

from collections.abc import Iterable

import torch

from simmaster.config.schema import PolicyConfig
from simmaster.errors import ConfigError
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import choose_device
from simmaster.wire.spaces import Spaces

SMALL_MLP_WEIGHTS = 250_000
"""Up to about this size, launching an MLP's kernels and copying its rows take longer than computing on the CPU."""


def device_for(
    name: str, policies: Iterable[tuple[PolicyConfig, Spaces]], rank: int | None = None, *, bf16: bool = False
) -> torch.device:
    """The device that `run.device` stands for, given each policy's resolved settings and its spaces.

    `auto` keeps a run on the CPU if all of its policies are small MLPs, unless the user has asked for `bf16`.
    """
    if name == "auto" and not bf16 and torch.cuda.is_available() and all(_is_small_mlp(*each) for each in policies):
        return torch.device("cpu")
    return choose_device(name, rank=rank)


def _is_small_mlp(settings: PolicyConfig, spaces: Spaces) -> bool:
    if settings.network != "mlp":
        return False
    try:
        with torch.device("meta"):  # It has shapes but takes no memory.
            outline = Policy(spaces, settings)
    except ConfigError:  # Building the real policy will raise this again, and can say whose it is.
        return False
    return sum(parameter.numel() for parameter in outline.parameters()) <= SMALL_MLP_WEIGHTS
