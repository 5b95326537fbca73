"""A finite-difference worker, beside loops that play one perturbation at a time."""

import sys
from collections.abc import Iterator
from functools import partial

from speed import ours
from speed.tables import OURS, Contender, Table, interleave
from speed.watching import steady_rate
from speed.work import Work

_CONFIG, _ENVIRONMENTS = "fd-cartpole.yaml", 256
_SAME, _BARE = "one at a time, the same policy", "one at a time, a bare nn.Sequential"


def workers(options) -> Iterator[Table]:
    """One finite-difference worker on CartPole, beside a loop through a torch module."""
    seconds, network = options.seconds / 2, {"policy.network_kwargs.hidden": [64, 64]}
    # Its θ stays as it is, as the loops' does, so that all play episodes of the same length.
    overrides = network | {
        "env.count": _ENVIRONMENTS,
        "simulators.processes": 1,
        "algorithm.lr": 0,
        "run.device": "cpu",
    }
    overrides |= {"algorithm.batch_size": _ENVIRONMENTS, "algorithm.noise_std": 0.02}
    work = Work("CartPole", _CONFIG, overrides)
    contenders = {OURS: Contender(partial(ours.training_rate, work, seconds), f"{_ENVIRONMENTS} at once")}
    for name in (_SAME, _BARE):
        contenders[name] = Contender(
            partial(steady_rate, sys.executable, "perturb_in_turn.py", {"bare": name == _BARE}, seconds)
        )
    table = interleave("Finite differences on CartPole, with a 64×64 MLP", contenders, options.rounds)
    table.compare(OURS, _SAME, at_least=5)
    table.compare(OURS, _BARE)
    yield table
