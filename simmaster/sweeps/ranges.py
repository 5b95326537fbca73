"""The files of `--search` and `--pbt`: the ranges of some settings, and how runs are scored."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field, ValidationError, model_validator

from simmaster.config.loading import Draft, Source, read_text
from simmaster.config.problems import describe
from simmaster.config.secrets import NOT_SAVED
from simmaster.config.section import Section
from simmaster.config.values import OR_NULL, Auto, Count, Integer, Real, Text, auto_or, one_of
from simmaster.config.yaml_text import Document
from simmaster.errors import ConfigError, brief
from simmaster.sweeps.grid import as_recorded

_LOG_RATIO = 10
_RESAMPLE_CHANCE = 0.25  # As in Ray Tune.
_FACTORS = (1.2, 2.0)  # The least and the most that a mutation multiplies or divides by, on a log scale.
_SHARES = (0.05, 0.25)  # The least and the most that it moves by, as shares of a linear range.


class Range(Section):
    """The values that one setting may take: from `low` to `high`, or some `choices`."""

    low: Real = 0
    high: Real = 0
    log: Annotated[bool | Auto, auto_or(bool)] = "auto"
    whole: Annotated[bool | Auto, auto_or(bool)] = "auto"
    choices: list[Any] = []

    @model_validator(mode="before")
    @classmethod
    def _from_choices(cls, given: Any) -> Any:
        if not isinstance(given, list | tuple | dict):
            raise ValueError(f"must be a list of choices, or as {{low: 1e-5, high: 1e-2}}, not {brief(given)}")
        return given if isinstance(given, dict) else {"choices": given}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.model_fields_set & {"low", "high"}) != (0 if self.choices else 2):
            raise ValueError("needs either a low and a high, or a list of choices")
        if not self.choices and self.low >= self.high:
            raise ValueError("needs a low that is below its high")
        if self.whole is True and math.ceil(self.low) > self.high:
            raise ValueError("has no whole number between its low and its high")
        if self.log is True and self.low <= 0:
            raise ValueError("needs a low above 0, to have a log scale")
        return self

    @property
    def extremes(self) -> list[Any]:
        return self.choices or [self.fitted(self.low), self.fitted(self.high)]

    def draw(self, rng: np.random.Generator) -> Any:
        if self.choices:
            return self.choices[rng.integers(len(self.choices))]
        if self.log:
            return self.fitted(math.exp(rng.uniform(math.log(self.low), math.log(self.high))))
        margin = 0.5 if self.whole else 0  # After rounding, the ends are then as likely as the other numbers.
        return self.fitted(rng.uniform(self.low - margin, self.high + margin))

    def mutate(self, value: Any, rng: np.random.Generator) -> Any:
        """Return a value near this one or, one time in four, a new draw."""
        if rng.random() < _RESAMPLE_CHANCE or (self.choices and value not in self.choices):
            return self.draw(rng)
        sign = int(rng.choice([-1, 1]))
        if self.choices:
            return self.choices[int(np.clip(self.choices.index(value) + sign, 0, len(self.choices) - 1))]
        if self.log:
            step = abs(value * rng.uniform(*_FACTORS) ** sign - value)
        else:
            step = rng.uniform(*_SHARES) * (self.high - self.low)
        return self.fitted(value + sign * (max(step, 1) if self.whole is True else step))

    def fitted(self, value: float) -> float:
        """Return a value within the range: whole, or to four figures beyond those that all the range shares."""
        if self.whole:
            return min(max(round(value), math.ceil(self.low)), math.floor(self.high))
        shared = max(0, math.floor(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        return float(min(max(float(f"{value:.{4 + shared}g}"), self.low), self.high))


def _with_dotted_keys(given: Any) -> Any:
    """Flatten ranges that are written in sections, as a config is."""

    def flat(tree: Mapping[Any, Any], above: str) -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            is_nested = isinstance(value, Mapping) and all(isinstance(each, Mapping | list) for each in value.values())
            if is_nested and value and "choices" not in value:
                yield from flat(value, f"{above}{name}.")
            else:
                yield f"{above}{name}", value

    return dict(flat(given, "")) if isinstance(given, Mapping) else given


class RangesFile(Section):
    ranges: Annotated[dict[str, Range], BeforeValidator(_with_dotted_keys), Field(min_length=1)]
    metric: Annotated[Text | None, OR_NULL] = None
    direction: Annotated[Literal["maximize", "minimize"], one_of("maximize", "minimize")] = "maximize"

    @property
    def sign(self) -> int:
        """What to multiply scores by, so that more is better."""
        return 1 if self.direction == "maximize" else -1

    def fitted_to(self, base: Draft) -> Self:
        """Return a copy with no `auto`, once `base` has been validated with each range's ends or choices."""
        ranges = {}
        for key, given in self.ranges.items():
            if key in ("run.seed", "run.dir"):
                raise ConfigError(f"{key} cannot have a range, since the sweep sets it.")
            if NOT_SAVED in repr(as_recorded({key: given.choices})):
                raise ConfigError(f"a choice of {key} holds a secret, which would be saved. Write it as ${{env:NAME}}.")
            log = given.high >= _LOG_RATIO * given.low > 0 if given.log == "auto" else given.log
            whole = _is_whole(base, key, given) if given.whole == "auto" else given.whole
            ranges[key] = given.model_copy(update={"log": log, "whole": whole})
            for value in ranges[key].extremes:
                base.validated({key: value}, "the ranges")
        return self.model_copy(update={"ranges": ranges})


class SearchFile(RangesFile):
    trials: Count = 30
    prune: bool = True


class PopulationFile(RangesFile):
    population: Annotated[int | Auto, auto_or(Annotated[Integer, Field(ge=2)])] = "auto"
    every_steps: Annotated[int | Auto, auto_or(Count)] = "auto"


_File = TypeVar("_File", bound=RangesFile)


def read_ranges(source: Source, kind: type[_File]) -> _File:
    """Read and validate a YAML file, or its contents as a dict."""
    given, origins = source, {}
    if not isinstance(source, Mapping):
        document = Document(read_text(Path(source).expanduser()), str(source))
        given, origins = document.value, {key: f"{source}, line {line}" for key, line in document.lines.items()}
    if not isinstance(given, Mapping) or not (given.keys() & {"ranges", "range"}):
        name = "the dict" if isinstance(source, Mapping) else source
        raise ConfigError(f"{name} needs a section such as `ranges: {{algorithm.lr: {{low: 1e-5, high: 1e-2}}}}`.")
    try:
        return kind.model_validate(dict(given))
    except ValidationError as error:
        raise ConfigError(describe(error, origins, kind)) from None


def _is_whole(base: Draft, key: str, given: Range) -> bool:
    """Return whether a range with whole bounds is of integers: for the user's arguments, or if a fraction fails."""
    if given.choices or given.low % 1 or given.high % 1:
        return False
    if any(part.endswith(("kwargs", "params")) for part in key.split(".")):
        return given.high - given.low > 1
    try:
        base.validated({key: given.low + 0.5})
    except ConfigError:
        return True
    return False
