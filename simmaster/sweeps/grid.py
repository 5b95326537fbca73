"""A sweep's grid of settings: reading it, listing its combinations, and naming their runs."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

from simmaster.config.loading import value_in
from simmaster.config.secrets import as_saved
from simmaster.config.yaml_text import Document, dump
from simmaster.errors import ConfigError, brief
from simmaster.files import as_strict_json
from simmaster.report.text import setting

Settings = dict[str, Any]
"""Values by dotted config key."""
MOST_RUNS = 10_000
_LONGEST_NAME = 80


def parse_grid(axes: Iterable[str]) -> dict[str, list[Any]]:
    """Read the texts of `--grid`, each of which is `KEY=[a, b]`. The brackets may be left out."""
    grid: dict[str, list[Any]] = {}
    for text in axes:
        key, _, values = map(str.strip, text.partition("="))
        if not key or not values:
            raise ConfigError(f"--grid {brief(text)} needs a key and its values, as in 'algorithm.lr=[1e-4, 1e-3]'.")
        if key in grid:
            raise ConfigError(f"--grid has {key} twice. Put all its values in one list.")
        grid[key] = Document(values if values.startswith("[") else f"[{values}]", f"--grid {key}").value
    return grid


def checked_grid(given: Mapping[str, Any]) -> dict[str, list[Any]]:
    grid = {}
    for key, values in given.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise ConfigError(f"the grid's {key} must be a list of values, not {brief(values)}.")
        grid[key] = values.tolist() if hasattr(values, "tolist") else list(values)
        if not grid[key]:
            raise ConfigError(f"the grid's {key} has no values.")
        if len({*map(repr, grid[key])}) < len(grid[key]):
            raise ConfigError(f"the grid's {key} has a value twice. For repeats, give --seeds.")
    if (count := math.prod(map(len, grid.values()))) > MOST_RUNS:
        raise ConfigError(
            f"the grid has {count:,} combinations, and a sweep may have {MOST_RUNS:,} runs. Use --search."
        )
    return grid


def combinations(grid: Mapping[str, list[Any]]) -> list[Settings]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def as_recorded(settings: Settings) -> Settings:
    """Return settings as JSON data, with placeholders for secrets and Python objects."""

    def hidden(key: list[str], value: Any) -> Any:
        return value_in(as_saved(reduce(lambda inner, part: {part: inner}, reversed(key), value)), tuple(key))

    saved = Document(dump({key: hidden(key.split("."), value) for key, value in settings.items()}), "the sweep").value
    return dict(as_strict_json(saved))


def describe(settings: Settings) -> str:
    return ", ".join(f"{key}={setting(value)}" for key, value in as_recorded(settings).items())


def folder_name(number: int, settings: Settings, seed: int) -> str:
    """Name a run by its combination's `number`, which makes it unique, and by as much of its settings as is safe."""
    shown = {key: value for key, value in as_recorded(settings).items() if key != "run.seed"}
    parts = [f"{key.rpartition('.')[2]}={setting(value)}" for key, value in shown.items()]
    text = re.sub(r"[^A-Za-z0-9.+=,-]+", "_", ",".join(parts))[:_LONGEST_NAME]
    return f"{number}-{text}-seed={seed}" if text else f"seed={seed}"
