"""Where a run starts from: nothing, or the checkpoint that an earlier invocation left. No torch."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simmaster.config.schema import Config
from simmaster.config.secrets import NOT_SAVED, as_saved
from simmaster.config.values import params_from_json
from simmaster.errors import ConfigError
from simmaster.runtime.checkpoint_file import Checkpoint, newest_first, read_checkpoint, read_newest
from simmaster.runtime.logs import LOGS

_OURS = ("config.yaml", *LOGS, "summary.json", "report.html", "checkpoints")


@dataclass(frozen=True)
class Outset:
    """What a run has behind it."""

    folder: Path
    env_params: dict[str, Any]
    checkpoint: Checkpoint | None = None
    seconds: float = 0.0
    restarts: int = 0
    resumes: int = 0
    """This one included."""

    @classmethod
    def find(cls, folder: Path, config: Config) -> "Outset":
        """A folder is refused if it has no checkpoint, but something that a new run would overwrite."""
        taken = [name for name in _OURS if os.path.lexists(folder / name)]
        checkpoint = read_newest(folder / "checkpoints") if taken else None
        if not taken or _never_trained(folder, checkpoint):
            return cls(folder, config.env.params)
        if checkpoint is None:
            raise ConfigError(
                f"run.dir is {config.run.dir}, which holds {taken[0]} but no checkpoint to resume from. "
                "Choose another, or leave it out."
            )
        facts = checkpoint.facts
        params = _changed(params_from_json(facts["env_params"]), checkpoint.config["env"]["params"], config.env.params)
        return cls(folder, params, checkpoint, facts["seconds"], facts["restarts"], facts["resumes"] + 1)


def _never_trained(folder: Path, checkpoint: Checkpoint | None) -> bool:
    """Whether all that is there is a run that ended before its first step, which another try may replace."""
    if not all((log := folder / name).is_file() and log.stat().st_size == 0 for name in LOGS[:2]):
        return False
    return checkpoint is None or (
        checkpoint.facts["steps"] == 0 and checkpoint.path == newest_first(folder / "checkpoints")[0]
    )


def _changed(params: dict[str, Any], was: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The `params` that callbacks had left, but for any that `env.params` has changed since.

    `params` and `was` are as they were saved. So all that no callback changed comes from `now`, secrets included.
    """
    saved_now = as_saved(now)
    left = {name: value for name, value in params.items() if value != was.get(name, NOT_SAVED)}
    return now | {
        name: value for name, value in left.items() if name not in was | now or saved_now.get(name) == was.get(name)
    }


def with_trained_encoding(config: Config, checkpoint: Checkpoint | None) -> Config:
    """The config, with the `policy.encoding_version` of the weights that it resumes or loads, unless it names one."""
    if "encoding_version" in config.policy.model_fields_set:
        return config
    if checkpoint is None and config.policy.load is not None:
        with suppress(ConfigError):  # Loading the weights reports this, with its key.
            checkpoint = read_checkpoint(config.policy.load)
    if checkpoint is None:
        return config
    policy = config.policy.model_copy(update={"encoding_version": checkpoint.config["policy"]["encoding_version"]})
    return config.model_copy(update={"policy": policy})
