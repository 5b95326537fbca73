"""What a run tells whoever is watching."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Resumed(NamedTuple):
    """Where a run carries on from."""

    steps: int
    seconds: float
    changes: list[str]


class Plan(NamedTuple):
    """What is about to be trained, and until when."""

    folder: Path
    description: str
    steps: int
    seconds: float | None
    stop_at_return: float | None
    listening: Sequence[tuple[str, str]] = ()
    """Where outside simulators may connect, on each rank."""
    resumed: Resumed | None = None

    def this_time(self, steps: int, seconds: float) -> tuple[int, float]:
        """The steps and seconds since the resume, or all of them if there was none."""
        return (steps - self.resumed.steps, seconds - self.resumed.seconds) if self.resumed else (steps, seconds)

    def share_done(self, steps: int, seconds: float) -> float:
        """The share of the steps or of the time, whichever is further on."""
        _, spent = self.this_time(steps, seconds)
        return min(1.0, max(steps / self.steps, spent / self.seconds if self.seconds else 0.0))

    def seconds_left(self, steps: int, seconds: float) -> float | None:
        """Until the steps or the time run out, at the mean rate so far."""
        taken, spent = self.this_time(steps, seconds)
        limits = [] if self.seconds is None else [self.seconds - spent]
        if taken:
            limits.append((self.steps - steps) * spent / taken)
        return max(0.0, min(limits)) if limits else None


class Display:
    """Shows nothing. Subclasses show something; the calls come in this order."""

    def starting(self, env: str, what: str) -> None:
        """The config is sound, and the simulators are about to start."""

    def training(self, plan: Plan) -> None:
        """The policy is built."""

    def progress(self, steps: int, seconds: float) -> None:
        """Called many times a second."""

    def report(self, metrics: Mapping[str, Any]) -> None:
        """A new line of `metrics.jsonl`."""

    def evaluated(self, record: Mapping[str, Any]) -> None:
        """A new line of `eval.jsonl`."""

    def ended(self, summary: Mapping[str, Any], checkpoint: Path | None) -> None:
        """The run has been saved."""

    def close(self) -> None:
        """Leave the terminal as it was."""
