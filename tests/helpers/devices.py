"""For tests that run on each device."""

from contextlib import nullcontext

import pytest
import torch
from stand_in import plugged_in

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
"""Those that the machine has."""


def available(device):
    """A block in which the device works: a GPU that the machine lacks is played by the stand-in."""
    return plugged_in() if device == "cuda" and not torch.cuda.is_available() else nullcontext()
