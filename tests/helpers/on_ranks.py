"""What each rank runs for `test_ranks.py`. Each scene leaves its result in `<scene>-<rank>.json`."""

import json
import os
import signal
import sys
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import psutil
import torch
from games import game
from gymnasium import spaces
from support import wait_for
from toys import Faulty, Toy, toy

from simmaster import PPO, train
from simmaster.config.algorithms import PPOConfig
from simmaster.config.schema import PolicyConfig
from simmaster.launch.ranks import Rank
from simmaster.learn.collectives import Collectives, RankBatches
from simmaster.learn.learner import Learner
from simmaster.policy.actor_critic import ActorCritic
from simmaster.runtime import build, recorder
from simmaster.segments import Segments
from simmaster.spaces.description import Spaces
from simmaster.spaces.leaves import ROOT

RANK = Rank.from_environment()
SMALL = {"env.count": 4, "simulators.processes": 0, "algorithm.segment_steps": 8, "algorithm.epochs": 2}


class Linear(PPO):
    """A plain mean over rows, so that the mean over the ranks is that over all their rows."""

    def loss(self, policy, batch):
        return batch.mean(batch.now.value.square() - batch.now.log_prob * batch.reward), {}


def one_update(device="cpu"):
    """Against a learner alone, which has both ranks' unequal batches."""
    rng, shape = np.random.default_rng(0), (4, 8)
    floats = {name: rng.normal(size=shape).astype("f4") for name in ("reward", "log_prob", "value", "next_value")}
    whole = Segments(
        observation={ROOT: rng.normal(5, 2, (*shape, 3)).astype("f4")},
        action={ROOT: rng.integers(2, size=(*shape, 1))},
        **floats,
        **dict.fromkeys(("first", "terminated", "truncated"), np.zeros(shape, bool)),
        version=np.zeros(shape, int),
        valid=np.ones(shape, bool),
        state=np.zeros((8, 0), "f4"),
        action_mask=None,
        info={},
    )
    states = []
    with closing(Collectives(RANK, 60, lambda: None)) as collectives:
        collectives.prepare(torch.device(device), 60)
        own = whole.select((np.arange(8) < 2) == (RANK.number == 0))
        for segments, joint in ((whole, None), (own, RankBatches([8, 24], [2, 6], collectives))):
            torch.manual_seed(0)
            policy = ActorCritic(Spaces(spaces.Box(-9, 9, (3,)), spaces.Discrete(2)), PolicyConfig()).to(device)
            settings = PPOConfig(epochs=2, kl_target=0.01, normalize_returns=True)
            learner = Learner(policy, Linear(settings), np.random.default_rng(0))
            learner.update(segments, ranks=joint)
            states.append(learner.state_dict())
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-5)
    return len(states[0])


def listening():
    """The hosts at which this rank listens, when no interface is named."""
    interface = os.environ.pop("GLOO_SOCKET_IFNAME")
    with closing(Collectives(RANK, 60, lambda: None)) as collectives:
        hosts = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
        collectives.gather(None)
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    return hosts


def nccl_settings():
    """What NCCL's group would be made with, if each rank had a GPU, and what is left of that afterwards."""

    def settings():
        return {name: value for name, value in os.environ.items() if "NCCL" in name}

    def make_group(*arguments):
        seen.append(settings())
        return Mock()

    seen = []
    with (
        closing(Collectives(RANK, 60, lambda: None)) as collectives,
        patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="1"),  # As torchrun sets it.
        patch("torch.cuda.get_device_properties", return_value=Mock(uuid=RANK.number)),
        patch("torch.distributed.ProcessGroupNCCL", side_effect=make_group, create=True),
    ):
        collectives.prepare(torch.device("cuda"), 60)
        return [*seen, settings()]


def whole_run():
    def note(run, metrics):
        Path(f"callback-on-{RANK.number}").touch()

    return train({"env.id": toy("RandomStart"), "run.steps": 1000, "run.dir": f"out-{RANK.number}"}, SMALL, note)


def resumed():
    return train({"env.id": toy("RandomStart"), "run.steps": 1500, "run.dir": f"out-{RANK.number}"}, SMALL)


def finished():
    return resumed()


def self_play():
    policies = {"player": {"agents": "*", "self_play": {"every_steps": 100}}}
    settings = {"policy.recurrent": "gru", "algorithm.max_lag": 0, "run.steps": 600}
    return train({"env.id": game("Duel"), "policies": policies}, SMALL | settings)


def lucky():
    """Rank 1's own returns meet the target, but too few of the run's are rank 1's."""
    settings = {"run.stop_at_return": 9.9, "run.return_window": 20, "run.steps": 400}
    return train({"env.id": lambda: Toy(length=1 + 9 * RANK.number)}, SMALL | settings)


def starved():
    """A checkpoint is written while rank 0 holds a batch and rank 1 has none."""

    class Stalling(Toy):
        def pay(self, action):
            if RANK.number and self.total == 20:
                wait_for(Path("saved").exists)
            return 1.0

    def save(run, metrics):
        time.sleep(1)
        run.save()
        Path("saved").touch()
        run.stop()

    return train({"env.id": Stalling}, SMALL | {"simulators.processes": 2}, save)


def two_policies():
    return train({"env.id": game("Duel"), "policies": {"a": {"agents": "A"}, "b": {"agents": "B"}}}, SMALL)


def other_configs():
    return train({"env.id": toy("Toy"), "algorithm.gamma": 0.5 + RANK.number / 4}, SMALL)


def failing_on_one():
    fault = {"fault": "raise", "at": 40}
    return train({"env.id": f"{__file__}:faulty_on_one", "env.kwargs": fault, "run.dir": "failing"}, SMALL)


def faulty_on_one(fault, at):
    return Faulty(fault, at if RANK.number else -1)


def lost(name="SIGKILL"):
    build._RANK_SECONDS = 2
    if RANK.number:
        update = Learner.update

        def last_update(self, *arguments):
            if self.updates == 3:
                os.kill(os.getpid(), getattr(signal, name))
            return update(self, *arguments)

        Learner.update = last_update
    return train({"env.id": toy("Toy"), "run.dir": "lost", "simulators.timeout_seconds": 2}, SMALL)


def frozen():
    return lost("SIGSTOP")


if __name__ == "__main__":
    recorder._REPORT_SECONDS = 0.05
    for scene in sys.argv[1:]:
        try:
            result = globals()[scene]()
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
        Path(f"{scene}-{RANK.number}.json").write_text(json.dumps(result))
