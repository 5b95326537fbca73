"""The work that every contender does, from a shipped config."""

from typing import NamedTuple

import numpy as np

from simmaster.config.loading import load_config
from simmaster.config.values import Schedule

_PPO_KEYS = ("segment_steps", "minibatch_size", "epochs", "clip", "gamma", "gae_lambda", "entropy_coef", "value_coef")


class Work(NamedTuple):
    game: str
    config: str
    overrides: dict

    def but(self, overrides: dict) -> "Work":
        return self._replace(overrides=self.overrides | overrides)

    @property
    def observation(self) -> np.ndarray:
        """One that fits."""
        size = load_config(self.config, self.overrides).env.atari.size
        return np.zeros(4, np.float32) if self.game == "CartPole" else np.zeros((size, size, 4), np.uint8)

    @property
    def job(self) -> dict:
        """The same, for a peer."""
        config = load_config(self.config, self.overrides)
        ppo = dict(config.algorithm)
        return {
            **{key: ppo[key] for key in _PPO_KEYS},
            "lr": list(ppo["lr"]) if isinstance(ppo["lr"], Schedule) else [[0, ppo["lr"]]],
            "game": self.game,
            "environments": config.env.count,
            "frame_size": config.env.atari.size,
            "network": config.policy.network,
            "return_window": config.run.return_window,
            "seed": config.run.seed,
            "device": config.run.device,
        }


PONG = Work("Pong", "atari-nature.yaml", {"run.precision": "fp32"})
INVADERS = Work("SpaceInvaders", PONG.config, PONG.overrides | {"env.id": "ALE/SpaceInvaders-v5"})
CARTPOLE = Work("CartPole", "cartpole.yaml", {"env.count": 64, "algorithm.epochs": 1})
RECIPE = Work("Pong", "atari.yaml", {})
