"""Showing a run's progress as plain lines, for logs and pipes."""

import re
import shlex
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from simmaster.files import shortened
from simmaster.report.display import Display, Plan
from simmaster.report.text import counted, duration, number, printable

SUCCESSES = ("info/success", "info/is_success")
_LINE_SECONDS, _CLONING_SECONDS = 5.0, 2.0
_LOSSES = ("policy_loss", "value_loss", "critic_loss", "q_loss", "q_mean", "entropy")
_POLICY_RETURN = re.compile(r"policies/[^/]+/return_mean")
_REASONS = {
    "steps": "run.steps reached",
    "seconds": "run.seconds reached",
    "stop_at_return": "run.stop_at_return reached",
    "callback": "a callback stopped it",
    "stopped": "the master stopped",
}


class Lines(Display):
    def __init__(self) -> None:
        self._next_line = self._next_sign = self._next_cloning = 0.0
        self._compute_path: str | None = None

    def starting(self, env: str, what: str) -> None:
        print_line(f"Starting {what}")

    def placed(self, where: str) -> None:
        print_line(f"Simulating in {where}")

    def cloning(self, epoch: int, epochs: int, share_done: float, log_prob: float) -> None:
        if (now := time.monotonic()) >= self._next_cloning or share_done == 1:
            self._next_cloning = now + _CLONING_SECONDS
            print_line(f"Cloning  epoch {epoch:,} of {epochs:,} ({share_done:.0%})  log-probability {log_prob:.3g}")

    def training(self, plan: Plan) -> None:
        self._plan = plan
        several = "\n" in plan.description
        print_line("Training" + (f"\n{plan.description}".replace("\n", "\n  ") if several else f" {plan.description}"))
        print_line(f"Run folder {shortened(plan.folder)}")
        if plan.resumed is not None:
            changes = f", changing {'; '.join(plan.resumed.changes)}" if plan.resumed.changes else ""
            print_line(f"Resuming at {plan.resumed.steps:,} steps{changes}")
            self._next_line = plan.resumed.seconds
        for push, dealer in plan.listening:
            print_line(f"Listening for simulators at {push} (PUSH) and {dealer} (DEALER)")

    def progress(self, steps: int, seconds: float) -> None:
        """Print a line if there has been no report for a while, as a slow run's first may be minutes away."""
        if seconds > self._next_line + 2 * _LINE_SECONDS and seconds > self._next_sign:
            self._next_sign = seconds + 3 * _LINE_SECONDS
            waiting = self._waiting_for(steps, seconds)
            print_line(f"{self._position(steps, seconds)}  {steps / seconds:,.0f}/s  {waiting}")

    def report(self, metrics: Mapping[str, Any]) -> None:
        if metrics["compute_path"] != self._compute_path:
            self._compute_path = metrics["compute_path"]
            print_line(f"Computing with {self._compute_path}")
        if (seconds := metrics["seconds"]) < self._next_line:
            return
        self._next_line = seconds + _LINE_SECONDS
        losses = "".join(f"  {name} {metrics[name]:.3g}" for name in _LOSSES if name in metrics)
        print_line(
            f"{self._position(metrics['steps'], seconds)}  {metrics['steps_per_second']:,.0f}/s"
            f"  return {describe_returns(metrics)}{describe_success(metrics, '  ')}{losses}"
            f"  {describe_data(metrics)}  bottleneck {metrics['bottleneck']}"
        )

    def evaluated(self, record: Mapping[str, Any]) -> None:
        print_line(f"Evaluation at {record['steps']:,} steps: {describe_evaluation(record)}")

    def ended(self, summary: Mapping[str, Any], checkpoint: Path | None) -> None:
        if not summary["steps"]:
            if summary["status"] == "finished" and checkpoint is not None:  # It only cloned demonstrations.
                print_line(f"Finished cloning, with run.steps=0\nCheckpoint {shortened(checkpoint)}")
            return
        outcome = {"interrupted": "Stopped", "failed": "Failed"}.get(summary["status"])
        outcome = outcome or f"Finished ({_REASONS[summary['stop_reason']]})"
        scored = any(own["return_mean"] is not None for own in (summary, *summary.get("policies", {}).values()))
        score = f"return {describe_returns(summary)}" if scored else "no episode ended"
        restarts = f"; {counted(summary['restarts'], 'restart')}" if summary["restarts"] else ""
        print_line(
            f"{outcome} after {summary['steps']:,} steps in {duration(summary['seconds'])}, "
            f"{summary['steps_per_second']:,.0f} a second: {score}{restarts}"
        )
        if checkpoint is not None:
            print_line(f"Checkpoint {shortened(checkpoint)}")
            if summary["status"] == "interrupted":
                folder = shlex.quote(str(shortened(self._plan.folder)))
                print_line(f"To carry on, repeat the command with run.dir={folder}")

    def _waiting_for(self, steps: int, seconds: float) -> str:
        return f"waiting for {'an update' if self._plan.since_resume(steps, seconds)[0] else 'the simulators'}"

    def _position(self, steps: int, seconds: float) -> str:
        left = self._plan.seconds_left(steps, seconds)
        done = f"steps {steps:,} ({self._plan.share_done(steps, seconds):.0%})"
        return f"{duration(seconds)}  {done}  left {'-' if left is None else duration(left)}"


def print_line(line: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with suppress(OSError):  # A closed pipe or terminal is no reason to lose a run.
        print(printable(line).encode(encoding, "replace").decode(encoding), flush=True)


def describe_evaluation(record: Mapping[str, Any]) -> str:
    success = describe_success({f"info/{name}": mean for name, mean in record["info"].items()}, ", ")
    return f"return {describe_returns(record)}{success} over {len(record['returns']):,} episodes"


def success_rate(metrics: Mapping[str, Any]) -> float | None:
    """Return the share of episodes whose info had a true `success` or `is_success`, if the metrics have one."""
    return next((metrics[name] for name in SUCCESSES if metrics.get(name) is not None), None)


def describe_success(metrics: Mapping[str, Any], separator: str) -> str:
    return "" if (rate := success_rate(metrics)) is None else f"{separator}success {rate:.0%}"


def describe_data(metrics: Mapping[str, Any]) -> str:
    """Say what the learner learns from: how full its replay buffer is, or else how far behind the policy lags."""
    return f"replay {metrics['replay_steps']:,}" if "replay_steps" in metrics else f"lag {metrics['policy_lag']:.1f}"


def describe_returns(report: Mapping[str, Any]) -> str:
    """Format the mean return from a metrics, evaluation or summary dict. With several policies, list each one's."""
    if len(means := returns_by_policy(report)) < 2:
        return number(report["return_mean"])
    return ", ".join(f"{number(mean)} ({name})" for name, mean in means.items())


def returns_by_policy(report: Mapping[str, Any]) -> dict[str, float | None]:
    """Return each policy's mean return in a report, by name. The dict may be empty for a single-policy run."""
    means = {name: own["return_mean"] for name, own in report.get("policies", {}).items()}
    return means or {key.split("/")[1]: mean for key, mean in report.items() if _POLICY_RETURN.fullmatch(key)}
