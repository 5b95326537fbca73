"""A task whose runs take a moment, and waiting on a sweep."""

import json
from pathlib import Path

from toys import toy

QUICK = {"env.id": toy("Guess"), "env.count": 8, "simulators.processes": 0, "run.compile": False, "run.steps": 1024}
QUICK |= {"algorithm.segment_steps": 8, "simulators.max_restarts": 0}
ARGUMENTS = [f"{key}={value}" for key, value in QUICK.items()]


def statuses(folder="out"):
    file = Path(folder, "sweep.json")
    return [run["status"] for run in json.loads(file.read_text())["runs"]] if file.exists() else []
