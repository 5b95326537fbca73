"""The defaults that follow from the environment, so that `env.id` alone is enough."""

from typing import Any, TypeVar

from simmaster.config.algorithms import AnyKeys, FiniteDifferencesConfig, PPOConfig
from simmaster.config.schema import AtariConfig, Config
from simmaster.config.section import Section

_S = TypeVar("_S", bound=Section)
_A = TypeVar("_A", bound=AnyKeys)

PRESETS: dict[type[Section], dict[str, dict[str, Any]]] = {
    AtariConfig: {"Atari": {"clip_rewards": True, "life_loss": True}},
    PPOConfig: {
        "discrete": {"lr": 1e-3, "epochs": 10},
        "continuous": {"epochs": 10, "segment_steps": 64, "entropy_coef": 0.0},
    },
    FiniteDifferencesConfig: {"images": {"noise": "table", "max_strategy_history_size": 20, "zeta_size": 32}},
}
"""By section and kind of environment. `discrete` and `continuous` are the actions of one that shows no images."""


def for_atari(config: Config) -> Config:
    """Turn on the usual Atari training aids, unless the user chose."""
    atari = _unless_set(config.env.atari, PRESETS[AtariConfig]["Atari"])
    return config.model_copy(update={"env": config.env.model_copy(update={"atari": atari})})


def algorithm_for_spaces(settings: _A, *, images: bool, continuous: bool, clipped_rewards: bool = False) -> _A:
    """Fill in the settings that the user left out."""
    kind = "images" if images else "continuous" if continuous else "discrete"
    if isinstance(settings, FiniteDifferencesConfig):
        return _unless_set(settings, PRESETS[FiniteDifferencesConfig].get(kind, {}))
    preset = PRESETS[PPOConfig].get(kind, {}) if isinstance(settings, PPOConfig) else {}
    preset = {**preset, "normalize_returns": not clipped_rewards}
    return _unless_set(settings, {key: value for key, value in preset.items() if key not in settings.chosen})


def _unless_set(section: _S, defaults: dict[str, Any]) -> _S:
    return section.model_copy(update={k: v for k, v in defaults.items() if k not in section.model_fields_set})
