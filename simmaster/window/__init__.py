"""Sliding-window replay: each simulator picks recent steps by priority to train on again, for sparse rewards.

The method is from Le Zhang's fork of tensorpack. It is built on the public hooks alone;
`docs/subclassing.md` explains it.
"""

from simmaster.window.loss import window_loss
from simmaster.window.master import PreviousEpisodeMaster, Sample, WindowMaster
from simmaster.window.simulator import WindowSimulator

__all__ = ["PreviousEpisodeMaster", "Sample", "WindowMaster", "WindowSimulator", "window_loss"]
