"""`load_policy`, and reading the policies and the config of a saved run."""

from collections.abc import Callable, Mapping
from typing import Any

from simmaster.config.loading import changed_env, config_tree, value_in
from simmaster.config.policies import as_shared, saved_settings
from simmaster.config.schema import Config, PolicyConfig
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import ConfigError, suggest
from simmaster.files import FilePath
from simmaster.policy.factory import build_for_loading
from simmaster.policy.policy import Policy
from simmaster.policy.standalone import StandalonePolicy
from simmaster.rundir.checkpoint_file import Checkpoint, read_checkpoint
from simmaster.rundir.provenance import code_digests, warn_of_changed_code
from simmaster.rundir.trust import SavedConfig
from simmaster.spaces.description import Spaces


class SavedRun:
    """Loads policies and settings from a run's checkpoint. Code that it refers to is imported only if trusted."""

    def __init__(self, checkpoint: Checkpoint, trust: bool = False) -> None:
        self.checkpoint, self.path, self.facts = checkpoint, checkpoint.path, checkpoint.facts
        place = self.path.parents[1] if self.path.parent.name == "checkpoints" else self.path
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
        saved = {k: v for k, v in saved_settings(self._config.tree, name).items() if k in PolicyConfig.model_fields}
        overrides = {f"policy.{key}": value for key, value in changes.items()}
        config = self._config.load(overrides, {"env.id": "unused", "policy": saved})
        warn_of_changed_code(self.facts["provenance"]["code"], code_digests(config_tree(config)))
        return config.policy

    def policy(self, name: str, overrides: Mapping[str, Any]) -> Policy:
        """Load one policy onto the CPU. `overrides` may replace its `network` and `network_kwargs`."""
        prefixes = ("policy.", f"policies.{name}.")
        changes = {k.removeprefix(p): v for p in prefixes for k, v in overrides.items() if k.startswith(p)}
        policy = build_for_loading(Spaces.build(self.facts["spaces"][name]), self.settings(name, changes))
        try:
            policy.load_state_dict(self.checkpoint.tensors(f"{name}/policy."))
        except RuntimeError as error:
            raise ConfigError(f"the weights in {self.path} do not fit the network as it is now. {error}") from None
        return policy.requires_grad_(False).eval()


def is_network_key(key: str) -> bool:
    """Return whether an override's key names a network or its arguments, for one policy or for all."""
    return as_shared(tuple(key.split(".")))[:2] in (("policy", "network"), ("policy", "network_kwargs"))


def load_policy(
    run_dir: FilePath,
    name: str | None = None,
    *,
    best: bool = False,
    network: str | Callable[..., Any] | None = None,
    trust: bool = False,
) -> StandalonePolicy:
    """Load the policy in a run's latest or `best` checkpoint, on the CPU. It never needs the environment.

    `name` chooses among several. `run_dir` may also be one checkpoint's path. A network of the user's is imported
    from where the run found it; give it as `network` if it has moved, or was a Python object. If someone else made
    the run, its network is imported only with `trust`.
    """
    saved = SavedRun.open(run_dir, best, trust)
    name = saved.choose(name, "Set `name`")
    policy = saved.policy(name, {} if network is None else {"policy.network": network})
    return StandalonePolicy(policy, expects_mask=saved.facts["masked"][name])
