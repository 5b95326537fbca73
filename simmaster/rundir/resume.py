"""Resuming a run: finding the checkpoint to start from, and checking what the config has changed since."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from simmaster.config.loading import dump_config
from simmaster.config.policies import as_shared, is_under, saved_settings
from simmaster.config.schema import POLICY_CODE_KEYS, STARTING_KEYS, Config, PolicyConfig
from simmaster.config.secrets import NOT_SAVED, as_saved, without_secrets
from simmaster.config.values import params_from_json
from simmaster.config.yaml_text import UNSAVED, contents, undump
from simmaster.errors import ConfigError, brief
from simmaster.rundir.checkpoint_file import Checkpoint, newest_first, read_checkpoint, read_newest
from simmaster.rundir.logs import LOGS

_OURS = ("config.yaml", *LOGS, "summary.json", "report.html", "checkpoints")
# These keys, and all beneath them, say what the weights, the values or the scores mean. The rest may change.
_FIXED = ("env", "policy", "master", "run.seed")
_FREE = ("env.count", "env.params", "env.info_keys", "env.tensor", "policy.train", "policy.self_play", "policy.freeze")
# What lies beneath these keys is the user's, not the schema's.
_USERS = (*POLICY_CODE_KEYS.values(), "optimizer_kwargs", "params")


@dataclass(frozen=True)
class StartingPoint:
    """The state that a run starts from: its folder and, when resuming, the checkpoint and the totals so far."""

    folder: Path
    env_params: dict[str, Any]
    checkpoint: Checkpoint | None = None
    seconds: float = 0.0
    restarts: int = 0
    resumes: int = 0  # This counts the present one.

    @classmethod
    def find(cls, folder: Path, config: Config) -> "StartingPoint":
        """Resume from the folder's newest checkpoint, or start afresh. Raise if that would overwrite a run's files."""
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
        params = _resumed_params(
            params_from_json(facts["env_params"]), checkpoint.config["env"]["params"], config.env.params
        )
        return cls(folder, params, checkpoint, facts["seconds"], facts["restarts"], facts["resumes"] + 1)


def _never_trained(folder: Path, checkpoint: Checkpoint | None) -> bool:
    """Return whether the folder holds only a run that ended before its first step, which may be replaced."""
    if not all((log := folder / name).is_file() and log.stat().st_size == 0 for name in LOGS[:2]):
        return False
    return checkpoint is None or (
        checkpoint.facts["steps"] == 0
        and not checkpoint.config.get("demonstrations")
        and checkpoint.path == newest_first(folder / "checkpoints")[0]
    )


def _resumed_params(params: dict[str, Any], was: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Return the environment params to resume with: the config's (`now`), plus the changes that callbacks had made.

    `params` were in effect at the checkpoint, and `was` is its `env.params`. Secrets that no callback changed, and
    any key edited in the config since then, come from `now`.
    """
    saved_now = as_saved(now)
    left = {name: value for name, value in params.items() if value != was.get(name, NOT_SAVED)}
    return now | {
        name: value for name, value in left.items() if name not in was | now or saved_now.get(name) == was.get(name)
    }


def with_trained_encoding(config: Config, checkpoint: Checkpoint | None) -> Config:
    """Return the config with the `policy.encoding_version` of the weights it resumes or loads, unless it sets one."""
    if "encoding_version" in config.policy.model_fields_set:
        return config
    if checkpoint is None and config.policy.load is not None:
        with suppress(ConfigError):  # Loading the weights reports this, with its key.
            checkpoint = read_checkpoint(config.policy.load)
    if checkpoint is None:
        return config
    policy = config.policy.model_copy(update={"encoding_version": checkpoint.config["policy"]["encoding_version"]})
    return config.model_copy(update={"policy": policy})


class Change(NamedTuple):
    """A config key whose value differs between two configs."""

    key: str
    was: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.key} from {_shown(self.was)} to {_shown(self.now)}"

    def is_under(self, *keys: str) -> bool:
        return is_under(self.key, *keys)


def can_change(config: Config, key: str) -> bool:
    """Return whether a run with this config may be resumed with another value for the dotted `key`."""
    fixed = (*_FIXED, *(f"algorithm.{name}" for name in ("name", *config.needs.fixed_keys)))
    return not is_under(key, *fixed) or is_under(key, *_FREE)


def compare(config: Config, checkpoint: Checkpoint) -> list[Change]:
    """List the keys that differ from the checkpoint's config. Raise `ConfigError` if a resume forbids any change."""
    changes = _changes(config, checkpoint)
    if refused := [change for change in changes if not can_change(config, change.key)]:
        folder = checkpoint.path.parents[1]
        raise ConfigError(
            f"{folder} holds a run that cannot be resumed with this config, which changes "
            f"{'; '.join(map(str, refused))}.\nChange that back, or choose another run.dir. "
            "There, policy.load can start from this run's weights."
        )
    return changes


def scores_are_comparable(config: Config, lead: str, changes: list[Change], checkpoint: Checkpoint) -> bool:
    """Return whether the `lead` policy is still scored as it was before the resume, so the best score still holds."""
    if lead != next(iter(checkpoint.facts["spaces"])):
        return False
    if config.eval and config.env.params and checkpoint.facts["provenance"]["id"] is None:
        return False  # Format 1 evaluated without them.
    measure = ["eval", "env.params", "policy.train"]
    if not config.eval:
        measure += ["run.return_window", "policy.self_play"]
    return not any(each.is_under(*measure) and not each.is_under("eval.every_steps", "eval.video") for each in changes)


def check_same_policies(names: Collection[str], checkpoint: Checkpoint) -> None:
    if set(names) != (saved := checkpoint.facts["spaces"]).keys():
        raise ConfigError(
            f"{checkpoint.path.parents[1]} holds a run with the policies {', '.join(saved)}, so it cannot be resumed "
            f"with {', '.join(names)}. Choose another run.dir. There, `load` can start from this run's weights."
        )


def policy_changes(config: Config, checkpoint: Checkpoint, name: str) -> list[Change]:
    """List the `policy:` keys that differ between a resolved config and the checkpoint's policy `name`."""
    was, now = without_secrets(checkpoint.settings_of(name)), _as_saved(config)["policy"]
    return [each for each in differences(was, now, ("policy",)) if each.key.split(".")[1] not in STARTING_KEYS]


def _as_saved(config: Config) -> dict[str, Any]:
    return dict(without_secrets(undump(dump_config(config))))


def _changes(config: Config, checkpoint: Checkpoint) -> list[Change]:
    was, now = without_secrets(checkpoint.config), _as_saved(config)
    now["run"]["dir"] = None
    for name in was.setdefault("policies", {}) | now["policies"]:
        entries = [tree["policies"].get(name, {}) for tree in (was, now)]
        for tree in (was, now):
            tree["policies"][name] = _keys_in_either(saved_settings(tree, name), *entries)
    pairs = [(was["policies"][name], entry) for name, entry in now["policies"].items()]
    for before, after in [(was["policy"], now["policy"]), *pairs]:
        if not after.get("load"):  # It matters only at the first start.
            after |= {key: before[key] for key in PolicyConfig.model_fields if key.startswith("load") and key in before}
    return list(differences(was, now))


def _keys_in_either(whole: dict[str, Any], *entries: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a policy's settings, `whole`, that any of `entries` sets. Shared keys are compared apart."""
    algorithm = {key: whole["algorithm"].get(key) for entry in entries for key in entry.get("algorithm", {})}
    return {key: whole.get(key) for entry in entries for key in entry} | {"algorithm": algorithm}


def differences(was: Any, now: Any, key: tuple[str, ...] = ()) -> Iterator[Change]:
    """Yield a `Change` for each value that differs between two config dicts. `key` is the section that they are."""
    if isinstance(was, dict) and isinstance(now, dict):
        # A key of ours that only one side has is from another release, or from another algorithm.
        is_open = any(part in (*_USERS, "env") or part.endswith("_space") for part in as_shared(key)[1:])
        for name in was | now:
            if is_open or (name in was and name in now):
                yield from differences(was.get(name), now.get(name), (*key, str(name)))
    elif _placeless(was, key) != _placeless(now, key) and not _is_same_but_for_its_class(was, now):
        yield Change(".".join(key), was, now)


def _is_same_but_for_its_class(was: Any, now: Any) -> bool:
    """Return whether `now` is the placeholder for a dict, list or str subclass that format 1 saved as `was`."""
    return (
        isinstance(was, dict | list | str)
        and isinstance(now, str)
        and now.startswith(UNSAVED)
        and now.endswith(f" {contents(was)}>")
    )


def _placeless(value: Any, key: tuple[str, ...]) -> Any:
    """Strip folders and line numbers from a value, since code and runs may move."""
    if isinstance(value, list | tuple):  # Format 1 saved a tuple as a list.
        return [_placeless(item, key) for item in value]
    if isinstance(value, dict):
        return {name: _placeless(item, (*key, name)) for name, item in value.items()}
    if isinstance(value, str) and value.startswith(UNSAVED):
        return re.sub(r", line \d+ of [^>]*", "", value)
    if isinstance(value, str) and value.startswith("/") and not set(key) & set(_USERS):
        return value.rpartition("/")[2] if ":" in value or as_shared(key) == ("policy", "load") else value
    return value if value == value else "nan"  # Or a NaN would always count as a change.


def _shown(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else "unset" if value is None else brief(value)
