"""Reading the policies and the config of a saved run, and saving one policy in a file of its own."""

import secrets
from collections.abc import Mapping
from typing import Any

import simmaster
from simmaster.config.loading import changed_env, config_tree, read_draft, value_in
from simmaster.config.policies import as_shared, saved_settings
from simmaster.config.schema import DEFAULT_POLICY, POLICY_CODE_KEYS, STARTING_KEYS, Config, PolicyConfig
from simmaster.config.secrets import as_saved
from simmaster.config.section import key_of
from simmaster.config.yaml_text import Document, dump
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import ConfigError, RunError, suggest
from simmaster.files import FilePath, check_output
from simmaster.policy.factory import build_for_loading
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import cpu_copy
from simmaster.policy.weights import Fit
from simmaster.rundir.checkpoint_file import POLICY_ONLY, Checkpoint, read_checkpoint, write_checkpoint
from simmaster.rundir.provenance import code_digests, warn_of_changed_code
from simmaster.rundir.trust import SavedConfig, remember
from simmaster.spaces.description import Spaces

_DESIGN_KEYS = {key_of(PolicyConfig, name) for name in PolicyConfig.model_fields}.difference(STARTING_KEYS)


class SavedRun:
    """Loads policies and settings from a run's checkpoint. Code that it refers to is imported only if trusted."""

    def __init__(self, checkpoint: Checkpoint, trust: bool = False) -> None:
        self.checkpoint, self.path, self.facts = checkpoint, checkpoint.path, checkpoint.facts
        is_in_run = self.path.parent.name == "checkpoints" and POLICY_ONLY not in self.facts
        place = self.path.parents[1] if is_in_run else self.path
        self._config = SavedConfig(checkpoint.config, place, self.facts["provenance"], trust)

    @classmethod
    def open(cls, run: FilePath, best: bool = False, trust: bool = False) -> "SavedRun":
        """Open a run's newest undamaged checkpoint, or with `best` its best. `run` may also be a checkpoint file."""
        return cls(read_checkpoint(run, best), trust)

    def eval_config(self, overrides: Mapping[str, Any]) -> Config:
        """Build a config for the environment that the run evaluates on. It names none of the run's other code."""
        saved = self._config.tree
        part = {
            "env": changed_env(saved["env"], value_in(saved, ("eval", "env")) or {}),
            "simulators.processes": saved["simulators"]["processes"],
            "policy.encoding_version": saved["policy"]["encoding_version"],
        }
        config = self._config.load(overrides, part)
        warn_of_changed_code(self.facts["provenance"]["code"], code_digests(config_tree(config)))
        return config

    @property
    def names(self) -> list[str]:
        """The names of the run's policies, starting with the one whose returns are the run's score."""
        return list(self.facts["spaces"])

    def choose(self, name: str | None, how: str) -> str:
        """Return `name` if the run has that policy, or its only policy for None. `how` words the error's advice."""
        if name is None and len(self.names) > 1:
            raise ConfigError(f"the run has several policies. {how} to one of: {', '.join(self.names)}.")
        if name is not None and name not in self.names:
            hint = "For the best checkpoint, pass best=True." if name == "best" else suggest(name, self.names)
            raise ConfigError(f"the run has no policy {name!r}. {hint}")
        return name or self.names[0]

    def policy_mapping(self) -> PolicyMapping:
        """Return the saved mapping of agents to policies, without self-play opponents, for an evaluation."""
        spaces = {name: Spaces.build(description) for name, description in self.facts["spaces"].items()}
        entries = self.checkpoint.config.get("policies", {})
        patterns = {name: entry["agents"] for name, entry in entries.items() if entry.get("agents")}
        return PolicyMapping(spaces, {} if "policies" in self.facts else None, patterns)

    def settings(self, name: str, changes: Mapping[str, Any]) -> PolicyConfig:
        """Return one policy's saved network settings, with `changes` to keys of `policy:`."""
        saved = {k: v for k, v in saved_settings(self._config.tree, name).items() if k in _DESIGN_KEYS}
        overrides = {f"policy.{key}": value for key, value in changes.items()}
        config = self._config.load(overrides, {"env.id": "unused", "policy": saved})
        warn_of_changed_code(self.facts["provenance"]["code"], code_digests(config_tree(config)))
        return config.policy

    def policy(self, name: str, overrides: Mapping[str, Any]) -> Policy:
        """Load one policy onto the CPU. `overrides` may replace the code that it names, and that code's arguments."""
        prefixes = ("policy.", f"policies.{name}.")
        changes = {k.removeprefix(p): v for p in prefixes for k, v in overrides.items() if k.startswith(p)}
        policy = build_for_loading(Spaces.build(self.facts["spaces"][name]), self.settings(name, changes))
        weights, problems = Fit.of(policy, self.checkpoint.weights(name))
        if problems:
            raise ConfigError(
                "\n".join([f"the weights in {self.path} do not fit the network as it is now.", *problems])
            )
        policy.load_state_dict(weights)
        return policy.eval()


def save_policy(policy: Policy, masked: bool, file: FilePath) -> None:
    """Write one policy as a file that `SavedRun.open` reads, and mark it as this user's, who needs no `trust`."""
    path = check_output(file).resolve()
    saved = config_tree(policy.settings.model_copy(update={key: getattr(PolicyConfig(), key) for key in STARTING_KEYS}))
    tree = read_draft({"policy": saved}).tree  # This makes its references absolute.
    provenance = {"id": secrets.token_hex(16), "folder": str(path), "code": code_digests(tree)}
    facts = {
        POLICY_ONLY: True,
        "steps": 0,
        "environments": 0,
        "spaces": {DEFAULT_POLICY: policy.spaces.describe()},
        "masked": {DEFAULT_POLICY: masked},
        "config": (text := dump(as_saved(tree))),
        "provenance": provenance,
        "simmaster": simmaster.__version__,
    }
    remember(Document(text, "the config").value, provenance)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(path, facts, {name: cpu_copy(each) for name, each in policy.state_dict().items()}, {})
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}.") from None


def is_policy_code_key(key: str) -> bool:
    """Return whether an override's key names a policy's code or its arguments, for one policy or for all."""
    section, name, *_ = (*as_shared(tuple(key.split("."))), "")
    return section == "policy" and name in (*POLICY_CODE_KEYS, *POLICY_CODE_KEYS.values())
