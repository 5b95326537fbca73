"""How a contender gets its job and tells of its progress. It runs until it is killed, in a folder of its own."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

_BENCHMARK = os.getppid()


def read_job() -> SimpleNamespace:
    return SimpleNamespace(**json.loads(sys.argv[1]))


def report(steps: int, **more: object) -> None:
    """`steps` in all, so far. In training, only those that have been learned from."""
    if os.getppid() != _BENCHMARK:  # That was killed, so nobody else will end this.
        os.killpg(0, signal.SIGKILL)
    with Path(os.environ["TMPDIR"], "progress.jsonl").open("a") as file:
        print(json.dumps({**more, "clock": time.monotonic(), "steps": int(steps)}), file=file)


def report_for_ever(work: Callable[[], int]) -> None:
    """`work` gives the steps that it has made."""
    steps = 0
    while True:
        due = time.monotonic() + 0.25
        while time.monotonic() < due:
            steps += work()
        report(steps)
