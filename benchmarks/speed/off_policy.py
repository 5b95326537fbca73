"""Off-policy learning: SAC's speed beside the peers', and the RAM of a replay buffer of Atari frames."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

from speed import peers
from speed.ours import training, training_rate
from speed.peers import SB3, SBX
from speed.tables import OURS, Contender, Ratio, Sample, Table, interleave, note
from speed.work import Work

_JOB = {"game": "Hopper", "env_id": "Hopper-v5", "algorithm": "sac", "environments": 4, "hidden": [256, 256], "seed": 0}
_JOB |= {"minibatch_size": 256, "update_every": 16, "learning_starts": 64}
_SAME_WORK = {"env.count": _JOB["environments"], "algorithm.updates_per_step": 1, "eval": None}
_SAME_WORK |= {f"algorithm.{key}": _JOB[key] for key in ("minibatch_size", "update_every", "learning_starts")}
_PLAIN = Work("Hopper", "sac-mujoco.yaml", _SAME_WORK | {"env.id": "Hopper-v5", "algorithm.variant": "plain"})
_DEFAULT = Work("Hopper", "sac-mujoco.yaml", {"env.id": "Hopper-v5", "algorithm.learning_starts": 64, "eval": None})
_MEASURED_STEPS, _FULL_STEPS, _FEW_STEPS = 100_000, 1_000_000, 1000


def sac(options) -> Iterator[Table]:
    """Plain SAC on Hopper, with an update of 256 rows for each step, beside Stable-Baselines3 and SBX."""
    if not find_spec("mujoco"):
        note("The sac suite is left out, since it needs the mujoco extra.")
        return
    ours = {OURS: _PLAIN, "simmaster's default variant, which is other work": _DEFAULT}
    device = {"run.device": options.device}
    contenders = {
        name: Contender(partial(training_rate, work.but(device), options.seconds)) for name, work in ours.items()
    }
    contenders |= peers.enter(options, _JOB | {"device": options.device}, SB3, SBX)
    table = interleave("Plain SAC on 4 Hoppers", contenders, options.rounds, "steps a second at equal work")
    table.compare(OURS, SBX.name, at_least=1.3)
    table.compare(OURS, SB3.name, at_least=4)
    yield table


def replay_ram(options) -> Iterator[Table]:
    """The RAM of DQN on 84×84×4 Atari frames with a full replay buffer, and from that the RAM for a million steps."""
    sizes = {f"{steps:,} steps": Contender(partial(_peak_when_full, steps)) for steps in (_MEASURED_STEPS, _FEW_STEPS)}
    table = interleave("Peak RAM of DQN on Pong with a full replay buffer", sizes, rounds=1, unit="MiB")
    full, few = map(table.median, sizes)
    projected = few + (full - few) * (_FULL_STEPS - _FEW_STEPS) / (_MEASURED_STEPS - _FEW_STEPS)
    table.ratios.append(Ratio(f"GiB for the whole run with {_FULL_STEPS:,} steps", projected / 1024, at_most=8))
    yield table


def _peak_when_full(steps: int) -> Sample:
    """Run until the ring has wrapped. Updates are rare, so that it fills quickly."""
    config = {"env.id": "ALE/Pong-v5", "env.count": 16, "algorithm.name": "dqn", "algorithm.replay_size": steps}
    rare = {"algorithm.updates_per_step": 1 / 512, "algorithm.update_every": 64, "algorithm.learning_starts": 0}
    with training(config, rare | {"run.device": "cpu", "simulators.processes": 1}) as run:
        run.wait_for(lambda reports: reports[-1]["steps"] > steps + 10_000)
        return Sample(run.peak_mib)
