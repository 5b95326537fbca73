"""The defaults that follow from the environment, so that `env.id` alone is enough."""

from typing import Any, TypeVar

from simmaster.config.algorithms import AnyKeys, FiniteDifferencesConfig, PPOConfig
from simmaster.config.schema import Config
from simmaster.config.section import Section

_S = TypeVar("_S", bound=Section)
_A = TypeVar("_A", bound=AnyKeys)

# For PPO on vectors.
_DISCRETE = {"lr": 1e-3, "epochs": 10}
_CONTINUOUS = {"epochs": 10, "segment_steps": 64, "entropy_coef": 0.0}

_EVOLVING_ON_IMAGES = {"noise": "table", "max_strategy_history_size": 20, "zeta_size": 32}


def for_atari(config: Config) -> Config:
    """Turn on the usual Atari training aids, unless the user chose."""
    atari = _unless_set(config.env.atari, {"clip_rewards": True, "life_loss": True})
    return config.model_copy(update={"env": config.env.model_copy(update={"atari": atari})})


def algorithm_for_spaces(settings: _A, *, images: bool, continuous: bool, clipped_rewards: bool = False) -> _A:
    """Fill in the settings that the user left out."""
    if isinstance(settings, FiniteDifferencesConfig):
        return _unless_set(settings, _EVOLVING_ON_IMAGES if images else {})
    preset = {} if images or not isinstance(settings, PPOConfig) else _CONTINUOUS if continuous else _DISCRETE
    preset = {**preset, "normalize_returns": not clipped_rewards}
    return _unless_set(settings, {key: value for key, value in preset.items() if key not in settings.chosen})


def _unless_set(section: _S, defaults: dict[str, Any]) -> _S:
    return section.model_copy(update={k: v for k, v in defaults.items() if k not in section.model_fields_set})
