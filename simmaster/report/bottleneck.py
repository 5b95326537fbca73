"""The parts of a run that can hold it back, and what to do about each."""

from collections.abc import Mapping
from typing import Any

from simmaster.config.algorithms import shipped_keys

PARTS = ("simulators", "predictor", "learner")
"""A line of metrics has `<part>_busy` for each of these, and names the busiest as its `bottleneck`."""


def advise(part: str, config: Mapping[str, Any], device: str) -> str:
    """Say in a sentence how a run with this resolved config could go faster, if `part` holds it back."""
    own = shipped_keys(config["algorithm"]["name"]).speed_remedies(config["algorithm"]).get(part, [])
    is_launched = config["simulators"]["launcher"] != "none"
    gpu = ["a GPU"] if device == "cpu" else []
    if part == "simulators":
        remedies = ["more simulators.processes" if is_launched else "more simulators", "a faster environment"]
    elif part == "predictor":
        larger_batches = ["a larger env.count", "fewer simulators.groups"] if is_launched else ["more clients"]
        remedies = own or [*larger_batches, *gpu]
    else:
        remedies = [*own, "a smaller network", *gpu]
    *others, last = remedies
    return f"Try {', '.join(others)} or {last}." if others else f"Try {last}."
