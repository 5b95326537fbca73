"""`Display`, the interface through which a run shows its progress, and the `Plan` that it is given."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Resumed(NamedTuple):
    steps: int
    seconds: float
    changes: list[str]


class Plan(NamedTuple):
    """What a display is told about a run as training begins: its folder, description and stopping rules."""

    folder: Path
    description: str
    steps: int
    seconds: float | None
    stop_at_return: float | None
    listening: Sequence[tuple[str, str]] = ()
    """Where outside simulators may connect, on each rank."""
    resumed: Resumed | None = None

    def since_resume(self, steps: int, seconds: float) -> tuple[int, float]:
        """Return the steps and seconds since the resume, or all of them if there was none."""
        return (steps - self.resumed.steps, seconds - self.resumed.seconds) if self.resumed else (steps, seconds)

    def share_done(self, steps: int, seconds: float) -> float:
        """Return the fraction of the run that is done, by steps or by time, whichever is greater."""
        _, spent = self.since_resume(steps, seconds)
        return min(1.0, max(steps / self.steps if self.steps else 1.0, spent / self.seconds if self.seconds else 0.0))

    def seconds_left(self, steps: int, seconds: float) -> float | None:
        """Estimate the time until the steps or the seconds run out, at the mean throughput so far."""
        taken, spent = self.since_resume(steps, seconds)
        limits = [] if self.seconds is None else [self.seconds - spent]
        if taken:
            limits.append((self.steps - steps) * spent / taken)
        return max(0.0, min(limits)) if limits else None


class Display:
    """The base class of progress displays, which shows nothing. A run calls its methods in the order defined."""

    def starting(self, env: str, what: str) -> None:
        """Show that the config is valid, and the environment is about to be built."""

    def placed(self, where: str) -> None:
        """Show how many processes the simulators are starting in, and why. A run that has none skips this."""

    def cloning(self, epoch: int, epochs: int, share_done: float, log_prob: float) -> None:
        """Show how far the cloning of demonstrations has come. It is called after each of its gradient steps."""

    def training(self, plan: Plan) -> None:
        """Show that the policy is built, and training begins."""

    def progress(self, steps: int, seconds: float) -> None:
        """Show the steps and time so far. It is called many times a second."""

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Show a new line of `metrics.jsonl`."""

    def evaluated(self, record: Mapping[str, Any]) -> None:
        """Show a new line of `eval.jsonl`."""

    def ended(self, summary: Mapping[str, Any], checkpoint: Path | None) -> None:
        """Show the summary of a run that has ended and been saved."""

    def close(self) -> None:
        """Restore the terminal."""
