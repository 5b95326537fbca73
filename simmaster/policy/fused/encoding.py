"""Running a policy's encoders in torch, with the kernels' help for images."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simmaster.kernels import images
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.cpu.repeats import Windows, distinct_windows, window_finder
from simmaster.policy.tensors import Tensors
from simmaster.spaces.leaves import leaves


def encode(policy: ActorCritic, observation: Tensors) -> list[Tensor]:
    """Preprocess a batch of observations, and return the output of each tower's encoder."""
    inputs = _standardized_bytes(policy, observation)
    inputs |= policy.inputs({path: each for path, each in observation.items() if path not in inputs})
    before = window_finder.set(find_windows)
    try:
        return [tower.encoder(inputs).contiguous() for tower in policy.towers]
    finally:
        window_finder.reset(before)


def find_windows(maps: NDArray[Any], kernel: int, stride: int) -> Windows:
    """Do what `distinct_windows` does, by a kernel if each pixel is a whole number of 32-bit words."""
    if maps.shape[3] * maps.itemsize % 4:
        return distinct_windows(maps, kernel, stride)
    contents, ids = images.distinct_windows(np.require(maps, requirements=["C", "W"]).view(np.uint8), kernel, stride)
    return Windows(contents.view(maps.dtype), ids)


def _standardized_bytes(policy: ActorCritic, observation: Tensors) -> Tensors:
    """Preprocess those of an observation's arrays that are bytes and are normalised."""
    inputs = {}
    for leaf in leaves(policy.spaces.observation):
        if (pixels := observation[leaf.path]).dtype == torch.uint8:
            _, centre, scale, clip = policy.inputs.encoding(leaf)
            if np.isfinite(clip):
                rows = np.require(pixels.numpy().reshape(len(pixels), -1), requirements=["C", "W"])
                scores = images.standardize(rows, np.asarray(centre), np.asarray(scale), float(clip))
                inputs[leaf.path] = torch.from_numpy(scores.reshape(pixels.shape))
    return inputs
