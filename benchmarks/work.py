"""The PPO settings that every contender uses, from the shipped config.

The game, its preprocessing and the network are the standard ones, which are the peer's defaults too.
"""

from typing import NamedTuple

from simmaster.config.loading import load_config
from simmaster.config.values import value_at

CONFIG = "atari-nature.yaml"


class Work(NamedTuple):
    environments: int
    segment_steps: int
    minibatch_size: int
    epochs: int
    lr: float
    clip: float

    @classmethod
    def from_config(cls, epochs: int) -> "Work":
        config = load_config(CONFIG)
        ppo = config.algorithm
        return cls(config.env.count, ppo.segment_steps, ppo.minibatch_size, epochs, value_at(ppo.lr, 0), ppo.clip)
