"""Starting a run on several ranks: connecting them, comparing their configs, and sharing rank 0's checkpoint."""

import json
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import simmaster
from simmaster.config.loading import plain_config
from simmaster.config.policies import entry_for
from simmaster.config.schema import Config
from simmaster.config.values import params_from_json, params_to_json
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import ConfigError
from simmaster.files import to_json
from simmaster.launch.ranks import Rank
from simmaster.rundir.checkpoint_file import Checkpoint
from simmaster.rundir.resume import StartingPoint, differences

if TYPE_CHECKING:
    from simmaster.learn.collectives import Collectives

_EACH_RANKS_OWN = ("run.dir", "run.device", "simulators")


@contextmanager
def meet(rank: Rank, config: Config, check: Callable[[], None]) -> Iterator["Collectives | None"]:
    """Connect to the other ranks, check that their configs agree, and yield `Collectives`, or None if alone."""
    if rank.of == 1:  # It need not import torch yet.
        yield None
        return
    if config.run.deterministic:
        raise ConfigError("run.deterministic cannot be kept with several ranks. Leave it out, or start one process.")
    config.needs.check_supports("several ranks")
    rank.share(config)
    if not rank.number and config.run.dir is None and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        logging.getLogger("simmaster").warning("without a run.dir, each of torchrun's restarts begins a new run.")
    from simmaster.learn.collectives import Collectives

    with closing(Collectives(rank, config.simulators.startup_seconds, check)) as collectives:
        ours = {"simmaster": simmaster.__version__, **plain_config(config)}
        hosts, configs = zip(*collectives.gather([socket.gethostname(), ours]), strict=True)
        for number, theirs in enumerate(configs):
            if changes := [each for each in differences(configs[0], theirs) if not each.is_under(*_EACH_RANKS_OWN)]:
                raise ConfigError(
                    f"all ranks need the same config, but rank {number}, on {hosts[number]}, changes rank 0's "
                    f"{'; '.join(map(str, changes))}."
                )
        yield collectives


def check_one_learner(config: Config, mapping: PolicyMapping, rank: Rank) -> None:
    """Refuse to train several policies on several ranks: their learners could wait for each other for ever."""
    if rank.of > 1 and len(trained := [name for name in mapping.spaces if entry_for(config, name).train]) > 1:
        raise ConfigError(
            f"several ranks can train only one policy, but this run trains {', '.join(trained)}. "
            "Set train: false for the others under `policies`, or start one process."
        )


def share_starting_point(collectives: "Collectives | None", start: StartingPoint | None) -> StartingPoint:
    """Return rank 0's `StartingPoint`, with its checkpoint, on every rank. The others may not see its files."""
    if collectives is None:
        assert start is not None
        return start
    checkpoint = start.checkpoint if start else None
    fields = b""
    if start is not None:
        saved = [checkpoint.path, checkpoint.facts] if checkpoint else None
        fields = to_json(vars(start) | {"checkpoint": saved, "env_params": params_to_json(start.env_params)})
    first = json.loads(collectives.bytes_from_first(fields))
    data = collectives.bytes_from_first(checkpoint.data if checkpoint else b"")
    if first["checkpoint"]:
        first["checkpoint"] = Checkpoint(Path(first["checkpoint"][0]), first["checkpoint"][1], data)
    first |= {"folder": Path(first["folder"]), "env_params": params_from_json(first["env_params"])}
    return StartingPoint(**first)
