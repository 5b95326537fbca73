"""Train for a long time while simulators are killed, frozen and broken, and bad messages pour in.

python benchmarks/soak.py [--minutes 30] [--pause 4] [--json FILE]

CartPole's controls are swapped after each sixth of the time, so that only a run which still learns scores well.
It exits with status 1 if the run misses a fault, fails, stops learning, or grows. It needs Linux.
"""

import argparse
import itertools
import json
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import zmq
from bad_messages import bad_messages
from live_run import LiveRun

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
FAULTS = (*SIGNALS, "hang", "raise", "exit", "abort", "nan")
MESSAGES_A_FAULT = 100
PERIODS = 6
LEARNED, MOST_GROWTH = 400, 0.05
_CALM_SECONDS = 15  # At each end: first to measure the undisturbed rate, and last to let a restart finish.
_SETTINGS = (
    "simulators.processes=2",
    "simulators.timeout_seconds=2",
    "algorithm.lr=1e-3",
    "algorithm.epochs=4",
    "algorithm.entropy_coef=0.1",  # A policy that is sure of itself takes very long to unlearn.
    "run.checkpoint_seconds=10",
)


class Sample(NamedTuple):
    """The master and all its descendants, just before a fault."""

    seconds: float
    faults: int
    megabytes: float
    files: int
    processes: int


def sample(run: LiveRun, seconds: float, faults: int) -> Sample:
    family = [run.process, *run.process.children(recursive=True)]
    memory, files = sum(each.memory_info().rss for each in family), sum(each.num_fds() for each in family)
    return Sample(seconds, faults, memory / 2**20, files, len(family))


def inflict(fault: str, run: LiveRun, folder: Path, rng: random.Random) -> None:
    if fault in SIGNALS:
        rng.choice([child for child in run.process.children() if child.name() != "sh"]).send_signal(SIGNALS[fault])
    else:
        (folder / "next").write_text(fault)
        (folder / "next").rename(folder / "fault")


def torment(run: LiveRun, folder: Path, seconds: float, pause: float, seed: int) -> tuple[Counter, list[Sample]]:
    """One fault after another, each once the one before has been noticed."""
    rng, faults, samples = random.Random(seed), Counter(), []
    messages = bad_messages(random.Random(seed))
    with zmq.Context() as context, context.socket(zmq.PUSH) as push:
        push.linger = push.sndtimeo = 10_000
        push.connect(run.address)
        began = time.monotonic() - run.wait_for(len)[-1]["seconds"]
        time.sleep(_CALM_SECONDS)
        while (now := time.monotonic() - began) < seconds - _CALM_SECONDS:
            (folder / "swapped").touch() if now * PERIODS // seconds % 2 else (folder / "swapped").unlink(True)
            with suppress(psutil.NoSuchProcess):
                samples.append(sample(run, now, faults.total()))
            for message in itertools.islice(messages, MESSAGES_A_FAULT):
                push.send(message)
            inflict(fault := rng.choice(FAULTS), run, folder, rng)
            faults[fault] += 1
            run.wait_for(lambda restarts: len(restarts) >= faults.total(), "restarts")
            time.sleep(rng.uniform(0.5, 1.5) * pause)
    return faults, samples


def period(end: float, length: float, samples: list[Sample], reports: list[dict]) -> dict:
    """Resources are medians over its last fifth: of a soak of 30 minutes, its fifth minute."""
    late = [each for each in samples if end - length / 5 < each.seconds <= end] or [
        max(each for each in samples if each.seconds <= end)
    ]
    within = [report for report in reports if end - length < report["seconds"] <= end]
    returns = [report["return_mean"] or 0 for report in within]
    return {
        "minute": end / 60,
        "faults": late[-1].faults,
        "steps/s": rate(within),
        "lowest return": min(returns),
        "best after it": max(returns[returns.index(min(returns)) :]),
        "MiB": statistics.median(each.megabytes for each in late),
        "open files": statistics.median(each.files for each in late),
        "processes": statistics.median(each.processes for each in late),
    }


def rate(reports: list[dict]) -> float:
    return (reports[-1]["steps"] - reports[0]["steps"]) / (reports[-1]["seconds"] - reports[0]["seconds"])


def judge(faults: Counter, periods: list[dict], reports: list[dict], summary: dict) -> list[str]:
    """Print the findings, and give the marks that were missed."""
    last, sent = reports[-1], faults.total() * MESSAGES_A_FAULT
    calm = rate([report for report in reports if report["seconds"] <= _CALM_SECONDS])
    growth = periods[-1]["MiB"] / periods[0]["MiB"] - 1
    print("".join(f"{name:>15}" for name in periods[0]))
    for row in periods:
        print("".join(f"{value:>15,.{int(name == 'minute')}f}" for name, value in row.items()))
    print(f"{summary['restarts']} restarts for {faults.total()} faults: {dict(faults.most_common())}")
    print(f"{last['dropped_messages']:,} messages dropped, for {sent:,} bad ones")
    print(f"steps lost: {1 - rate(reports) / calm:.0%} of those that the rate before the first fault would have made")
    print(f"steps never learned from: {last['steps'] - last['learned_steps']:,} of {last['steps']:,}")
    print(f"memory: {growth:+.1%} from the first row to the last")
    marks = {
        f"the run {summary['status']}: {summary['error']}": summary["status"] == "finished",
        "there was not one restart for each fault": summary["restarts"] == faults.total(),
        "some bad messages were not dropped": last["dropped_messages"] >= sent,
        "it did not learn the last swap": periods[-1]["lowest return"] < LEARNED <= periods[-1]["best after it"],
        "memory did not stay level": abs(growth) <= MOST_GROWTH,
        "files or processes were left over": all(periods[-1][k] <= periods[0][k] for k in ("open files", "processes")),
    }
    return [problem for problem, met in marks.items() if not met]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30, help="how long to train (30)")
    parser.add_argument("--pause", type=float, default=4, help="mean seconds from a restart to the next fault (4)")
    parser.add_argument("--seed", type=int, default=0, help="of the faults (0)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    options = parser.parse_args()
    if options.minutes < 2 or not 1 <= options.pause <= 5:
        parser.error("--minutes must be at least 2, and --pause from 1 to 5")
    seconds = 60 * options.minutes
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as warnings:
        folder = Path(name)
        wrapper = {"id": f"{Path(__file__).with_name('sabotage.py')}:Sabotaged", "kwargs": {"folder": name}}
        overrides = [*_SETTINGS, f"run.seconds={seconds}", f"env.wrappers={json.dumps([wrapper])}"]
        with LiveRun(folder / "run", *overrides, stderr=warnings) as run:
            faults, samples = torment(run, folder, seconds, options.pause, options.seed)
            run.process.wait(120)
        reports, summary = run.log(), run.summary()
    periods = [period(seconds * (i + 1) / PERIODS, seconds / PERIODS, samples, reports) for i in range(PERIODS)]
    if options.json:
        found = {"faults": faults, "periods": periods, "samples": [each._asdict() for each in samples], **summary}
        options.json.write_text(json.dumps(found, indent=2) + "\n")
    sys.exit("\n".join(judge(faults, periods, reports, summary)) or None)


if __name__ == "__main__":
    main()
