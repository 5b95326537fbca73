"""The limit: the speed if a step cost only the bare environment's time and the network's matrix products.

No code of simmaster's is timed for it.
"""

import itertools
import sys
from collections.abc import Sequence

from simmaster.launch.limits import usable_cores

from speed.tables import Sample
from speed.watching import running

_INPUTS_AND_OUTPUTS = {"CartPole": (4, 2), "Hopper": (11, 3)}
# Three convolutions (positions × filters × window), a dense layer, and the heads for six actions and the value.
_NATURE_CNN = [20**2 * 32 * (8**2 * 4), 9**2 * 64 * (4**2 * 32), 7**2 * 64 * (3**2 * 64), 3136 * 512, 512 * 7]
_SECONDS = 0.5


def measure_limit(job: dict) -> Sample:
    cores = usable_cores()
    bare = {"env_id": job["env_id"], "cores": cores, "seconds": _SECONDS}
    with running(sys.executable, "bare_work.py", bare, {"OPENBLAS_NUM_THREADS": "1"}) as run:
        run.wait_for(bool)
    [report] = run.reports
    step, arithmetic = report["step_seconds"], flop_a_step(job) / report["flops"]
    details = {"environment_µs": 1e6 * step, "arithmetic_µs": 1e6 * arithmetic, "GFLOP/s": report["flops"] / 1e9}
    return Sample(cores / (step + arithmetic), details=details)


def flop_a_step(job: dict) -> int:
    """Count the floating-point operations of acting on one step, and of learning from it in every epoch."""
    total = 0
    for layers in _networks(job):
        forward = 2 * sum(layers)
        # Each layer takes one product for its weights' gradient, and all but the first take one for their inputs'.
        backward = forward + 2 * sum(layers[1:])
        total += forward + job["epochs"] * (forward + backward)
    return total


def _networks(job: dict) -> list[Sequence[int]]:
    """Return each network as its layers' multiplications for one row."""
    if job["network"] == "nature_cnn":
        return [_NATURE_CNN]
    inputs, actions = _INPUTS_AND_OUTPUTS[job["game"]]
    actor, critic = [inputs, *job["hidden"], actions], [inputs, *job["hidden"], 1]
    return [[before * after for before, after in itertools.pairwise(widths)] for widths in (actor, critic)]
