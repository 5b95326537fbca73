"""Measurements, taken in turn, and the ratios between them."""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

OURS, LIMIT = "simmaster", "limit"
_NOTICEABLE_CORES = 0.15


@dataclass
class Sample:
    """One run's figure, and what else it showed."""

    value: float
    peak_mib: float | None = None
    latencies: Sequence[float] = ()
    """Seconds from a state to its action."""
    details: dict[str, float] = field(default_factory=dict)
    other_cores: float = 0.0
    """The cores that other programs kept busy meanwhile."""

    @property
    def is_disturbed(self) -> bool:
        return self.other_cores > _NOTICEABLE_CORES


class Contender(NamedTuple):
    measure: Callable[[], Sample]
    settings: str = ""


class Missing(NamedTuple):
    """A contender that cannot take part, and what to do about that."""

    advice: str


class Ratio(NamedTuple):
    """`value` is None if a contender is missing."""

    name: str
    value: float | None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def is_met(self) -> bool | None:
        """Whether the value meets its mark, or None if either is lacking."""
        if self.value is None or (self.at_least is None and self.at_most is None):
            return None
        return self.value <= self.at_most if self.at_least is None else self.value >= self.at_least


@dataclass
class Table:
    """A contender with no samples is missing."""

    title: str
    unit: str
    samples: dict[str, list[Sample]]
    settings: dict[str, str] = field(default_factory=dict)
    ratios: list[Ratio] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def median(self, name: str, detail: str | None = None) -> float | None:
        values = [sample.details[detail] if detail else sample.value for sample in self.samples.get(name, ())]
        return statistics.median(values) if values else None

    def compare(self, name: str, *others: str, at_least: float | None = None, at_most: float | None = None) -> None:
        """Add one's ratio to the highest of the `others` that are there."""
        if not (entered := [other for other in others if other in self.samples]):
            return
        best = max(entered, key=lambda other: self.median(other) or 0)
        value = self.median(name) / self.median(best) if self.samples[best] and self.samples[name] else None
        missing = [other for other in entered if not self.samples[other]]
        marks = (None, None) if value and missing else (at_least, at_most)  # A mark is against them all.
        self.ratios.append(Ratio(f"{name} ÷ {best}", value, *marks))


def interleave(title: str, contenders: Mapping[str, Contender | Missing], rounds: int, unit="steps a second") -> Table:
    """Measure each in turn, so that a slow minute of the machine's falls on all. Odd rounds go backwards."""
    table = Table(title, unit, {name: [] for name in contenders})
    for name, each in contenders.items():
        table.settings[name] = each.advice if isinstance(each, Missing) else each.settings
    present = [(name, each) for name, each in contenders.items() if isinstance(each, Contender)]
    for index in range(rounds):
        for name, contender in present[:: -1 if index % 2 else 1]:
            table.samples[name].append(sample := contender.measure())
            note(f"{title}, round {index + 1} of {rounds}: {name} {sample.value:,.0f}")
    if disturbed := sum(sample.is_disturbed for samples in table.samples.values() for sample in samples):
        table.remarks.append(f"Other programs were busy during {disturbed} of these measurements: do not trust them.")
    return table


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
