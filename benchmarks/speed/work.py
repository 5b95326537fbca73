"""The work that every contender does, from a shipped config."""

from typing import NamedTuple

from simmaster.config.loading import load_config
from simmaster.config.values import Schedule

HIDDEN = [64, 64]
_PPO_KEYS = ("segment_steps", "minibatch_size", "epochs", "clip", "gamma", "value_coef")
_SCHEDULED_KEYS = ("lr", "entropy_coef", "gae_lambda")


class Work(NamedTuple):
    game: str
    config: str
    overrides: dict

    def but(self, overrides: dict) -> "Work":
        return self._replace(overrides=self.overrides | overrides)

    def with_epochs(self, epochs: int) -> "Work":
        return self.but({"algorithm.epochs": epochs})

    @property
    def job(self) -> dict:
        """The same work, in the form that a peer's script reads."""
        config = load_config(self.config, self.overrides)
        ppo = dict(config.algorithm)
        return {
            **{key: ppo[key] for key in _PPO_KEYS},
            **{key: ppo[key] if isinstance(ppo[key], Schedule) else [[0, ppo[key]]] for key in _SCHEDULED_KEYS},
            "algorithm": "ppo",
            "game": self.game,
            "env_id": config.env.id,
            "environments": config.env.count,
            "frame_size": config.env.atari.size,
            "network": config.policy.network,
            "hidden": HIDDEN,
            "return_window": config.run.return_window,
            "seed": config.run.seed,
            "device": config.run.device,
        }


_SMALL = {"env.count": 64, "algorithm.segment_steps": 32, "algorithm.minibatch_size": 256, "algorithm.epochs": 10}
_MLP = {"policy.network": "mlp", "policy.network_kwargs": {"hidden": HIDDEN}}
CARTPOLE = Work("CartPole", "cartpole.yaml", _SMALL | _MLP)
HOPPER = Work("Hopper", "mujoco.yaml", _SMALL | _MLP)
PONG = Work("Pong", "atari-nature.yaml", {"run.precision": "fp32"})
INVADERS = Work("SpaceInvaders", PONG.config, PONG.overrides | {"env.id": "ALE/SpaceInvaders-v5"})
RECIPE = Work("Pong", "atari.yaml", {})
