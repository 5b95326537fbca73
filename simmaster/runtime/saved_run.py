"""Opening a run folder that was written earlier."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch

from simmaster.config.loading import changed_env, load_config
from simmaster.config.schema import Config
from simmaster.config.yaml_text import Document
from simmaster.errors import ConfigError, suggest
from simmaster.files import FilePath
from simmaster.policy.policy import Policy
from simmaster.policy.standalone import StandalonePolicy
from simmaster.policy.tensors import Tensors
from simmaster.runtime.checkpoints import FORMAT
from simmaster.runtime.logs import find_run
from simmaster.wire.spaces import Spaces


@dataclass(frozen=True)
class SavedRun:
    """One checkpoint of a run, read whole: the run may go on, and delete it."""

    path: Path
    facts: dict[str, Any]
    tensors: Tensors

    @classmethod
    def open(cls, run: FilePath, best: bool = False) -> "SavedRun":
        """The latest or the best checkpoint of a run folder; or the checkpoint at that path."""
        path = _checkpoint_of(run, best)
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            version, facts = int(metadata["format"]), json.loads(metadata["run"])
        except (OSError, safetensors.SafetensorError) as error:
            raise ConfigError(f"{path} is damaged, or is no checkpoint: {error}. Name another by its path.") from None
        except (KeyError, ValueError):
            raise ConfigError(f"{path} is not a checkpoint of simmaster's.") from None
        if version > FORMAT:
            raise ConfigError(f"{path} has format {version}, but this simmaster reads up to {FORMAT}. Upgrade it.")
        return cls(path, facts, tensors)

    def config(self, sections: set[str], overrides: Mapping[str, Any]) -> Config:
        """The run's config with only these sections, so that the code which the others name is not needed.

        Its `env` is the one that the run evaluates on.
        """
        saved = Document(self.facts["config"], str(self.path)).value
        saved["env"] = changed_env(saved["env"], saved["eval"]["env"] if saved.get("eval") else {})
        return load_config({"env": {"id": "unused"}} | {name: saved[name] for name in sections}, overrides)

    def choose(self, name: str | None) -> str:
        """The policy of that name, or the only one."""
        names = list(self.facts["spaces"])
        if (name is None and len(names) > 1) or (name is not None and name not in names):
            hint = "For the best checkpoint, pass best=True." if name == "best" else suggest(name or "", names)
            raise ConfigError(f"the run has no policy {name!r}. {hint}")
        return name or str(names[0])

    def policy(self, name: str, overrides: Mapping[str, Any]) -> Policy:
        """On the CPU, with its weights. `overrides` may give `policy.network` again."""
        settings, prefix = self.config({"policy"}, overrides).policy, f"{name}/policy."
        with torch.random.fork_rng(devices=[]):
            policy = Policy(Spaces.build(self.facts["spaces"][name]), settings)
        try:
            policy.load_state_dict({k.removeprefix(prefix): t for k, t in self.tensors.items() if k.startswith(prefix)})
        except RuntimeError as error:
            raise ConfigError(f"the weights in {self.path} do not fit the network as it is now. {error}") from None
        return policy.requires_grad_(False).eval()


def load_policy(
    run_dir: FilePath, name: str | None = None, *, best: bool = False, network: str | Callable[..., Any] | None = None
) -> StandalonePolicy:
    """The policy in a run's latest or `best` checkpoint, on the CPU. It never needs the environment.

    `run_dir` may also be one checkpoint's path. A network of the user's is imported from where the run found
    it; give it as `network` if it has moved, or was a Python object.
    """
    saved = SavedRun.open(run_dir, best)
    name = saved.choose(name)
    policy = saved.policy(name, {} if network is None else {"policy.network": network})
    return StandalonePolicy(policy, expects_mask=saved.facts["masked"][name])


def _checkpoint_of(run: FilePath, best: bool) -> Path:
    if os.path.isfile(path := Path(run).expanduser()):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        return path
    folder = find_run(run) / "checkpoints"
    if not (found := sorted(folder.glob("best.safetensors" if best else "step-*.safetensors"))):
        raise ConfigError(f"{run} has no {'best ' * best}checkpoint.")
    return found[-1]
