"""The parts of a run that can hold it back, and what to do about each."""

from collections.abc import Mapping
from typing import Any

PARTS = ("simulators", "predictor", "learner")
"""Each has `<part>_busy` in a line of metrics, and the busiest is its `bottleneck`."""


def advise(part: str, config: Mapping[str, Any], device: str) -> str:
    """A sentence of the remedies that are open to a run with this resolved config."""
    algorithm, is_launched = config["algorithm"], config["simulators"]["launcher"] != "none"
    evolves, is_on_cpu = algorithm["name"] == "finite_differences", device == "cpu"
    if part == "simulators":
        remedies = {
            "more simulators.processes" if is_launched else "more simulators": True,
            "a faster environment": True,
        }
    elif part == "predictor":  # With finite differences the workers act, and this is the time to take in returns.
        remedies = {
            "a larger algorithm.batch_size": evolves,
            "a larger env.count" if is_launched else "more clients": not evolves,
            "fewer simulators.groups": is_launched and not evolves,
            "a GPU": is_on_cpu and not evolves,
        }
    else:
        remedies = {
            "fewer algorithm.epochs": not evolves and algorithm["epochs"] > 1,
            "a larger algorithm.minibatch_size": not evolves,
            "algorithm.noise: table": evolves and algorithm["noise"] != "table",
            "a smaller algorithm.zeta_size": evolves and algorithm["novelty"],
            "a smaller network": True,
            "a GPU": is_on_cpu,
        }
    *others, last = (remedy for remedy, is_open in remedies.items() if is_open)
    return f"Try {', '.join(others)} or {last}." if others else f"Try {last}."
