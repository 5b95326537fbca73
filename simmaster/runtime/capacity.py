"""Checking a run's estimated RAM and disk space against what is free, before it allocates too much."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from simmaster.config.policies import entry_for, for_policy
from simmaster.config.schema import Config
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import ConfigError
from simmaster.launch.limits import free_ram
from simmaster.report.text import size
from simmaster.rundir.checkpoint_file import LATEST_KEPT
from simmaster.rundir.replay_files import bytes_on_disk, most_bytes_between_checkpoints
from simmaster.simulators.placement import PROCESS_BYTES, Placement
from simmaster.training.rollout_buffer import step_bytes


def check_room(config: Config, needs: Mapping[str, int]) -> int:
    """Return the RAM that `needs` (bytes by purpose) would leave free, or raise `ConfigError` if they do not fit."""
    total, free = sum(needs.values()), free_ram()
    if total > free:
        largest = max(needs, key=needs.__getitem__)
        name, advice = config.needs.ram_parts[largest]
        raise ConfigError(
            f"the run needs at least {size(total)} of RAM, {size(needs[largest])} of it for {name}, "
            f"but {size(free)} is available. {advice}"
        )
    return free - total


def check_room_to_train(config: Config, needs: Mapping[str, int], device: str, folder: Path) -> int:
    """Do as `check_room` does for what is not on a GPU, and check that `folder` has room for any replay buffer."""
    spare = check_room(config, needs if device == "cpu" else {part: needs.get(part, 0) for part in ("steps", "replay")})
    if not (buffer := needs.get("replay")):
        return spare
    replay = buffer + LATEST_KEPT * most_bytes_between_checkpoints(buffer)  # Earlier checkpoints have older steps.
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    if replay > (free := shutil.disk_usage(existing).free + bytes_on_disk(folder)):
        raise ConfigError(
            f"the replay buffer needs {size(replay)} in {folder}, to survive a resume, but the disk has {size(free)} "
            "free. Lower algorithm.replay_size, or choose a run.dir on a larger disk."
        )
    return spare


def check_room_to_launch(config: Config, mapping: PolicyMapping, placement: Placement) -> None:
    """Refuse a run whose simulator processes and stored steps alone would not fit in RAM. This needs no torch."""
    processes = placement.local_simulators if config.simulators.processes else 0
    steps = 0
    for name, spaces in mapping.spaces.items():
        if entry_for(config, name).train:
            own = for_policy(config, name, mapping.seats(name))
            steps += own.needs.buffered_steps(own.env.count) * step_bytes(spaces)
    check_room(config, {"steps": steps, "simulators": processes * PROCESS_BYTES})
