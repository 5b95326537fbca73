"""Advice on speeding up a run, according to whether its bottleneck is the simulators, predictor or learner."""

from collections.abc import Mapping
from typing import Any

from simmaster.config.algorithms import needs_of_saved

PARTS = ("simulators", "predictor", "learner")
"""A line of metrics has `<part>_busy` for each of these, and names the busiest as its `bottleneck`."""


def advise(part: str, config: Mapping[str, Any], device: str) -> str:
    """Return a sentence that suggests how to speed up a run whose bottleneck is `part`, one of `PARTS`."""
    own = needs_of_saved(config["algorithm"]).speed_remedies().get(part, [])
    is_launched = config["simulators"]["launcher"] != "none"
    gpu = ["a GPU"] if device == "cpu" else []
    if config["env"].get("tensor") is True and part != "learner":
        remedies = [*gpu, "a larger env.count", "a faster environment" if part == "simulators" else "a smaller network"]
    elif part == "simulators":
        remedies = [*_more_simulating(config), "a faster environment"]
    elif part == "predictor":
        larger_batches = ["a larger env.count", "fewer simulators.groups"] if is_launched else ["more clients"]
        remedies = own or [*larger_batches, *gpu]
    else:
        remedies = [*own, "a smaller network", *gpu]
    *others, last = remedies
    return f"Try {', '.join(others)} or {last}." if others else f"Try {last}."


def _more_simulating(config: Mapping[str, Any]) -> list[str]:
    if config["simulators"]["launcher"] == "none":
        return ["more simulators"]
    if config["simulators"]["processes"] != "auto" or config["run"]["deterministic"]:
        return ["more simulators.processes"]
    return ["a larger env.count if cores are idle", "more cores"]  # `auto` has taken the processes that would help.
