"""`RemoteExperiment`: the settings that a master sends to a remote host, and checks that their code matches."""

import hashlib
import json
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec
from pydantic import BaseModel, Field, ValidationError, field_validator

from simmaster.config.addresses import is_private
from simmaster.config.algorithms import needs_of_saved
from simmaster.config.loading import config_tree
from simmaster.config.policies import policies_importable
from simmaster.config.references import Reference, anchor
from simmaster.config.registry import ALGORITHMS, load
from simmaster.config.schema import Config, EnvConfig, PolicyConfig, SelfPlayConfig
from simmaster.config.secrets import register_secrets
from simmaster.config.values import Auto, Count, Natural, Positive
from simmaster.envs.building import ProbeResult, probe
from simmaster.envs.from_config import open_experiment
from simmaster.envs.group import Experiment
from simmaster.envs.lookup import creator_of, look_up
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import ConfigError, brief, name_of
from simmaster.simulators.kind import simulator_kind
from simmaster.simulators.launcher import Groups
from simmaster.spaces.description import SpaceError, Spaces
from simmaster.wire.codec import dumps


class _SentPolicy(BaseModel):
    agents: list[str]
    train: bool
    self_play: SelfPlayConfig | None


class _SentLimits(BaseModel):
    timeout_seconds: Positive
    startup_seconds: Positive
    max_restarts: Natural | Auto


class _SentWorkers(BaseModel):
    policy: PolicyConfig
    algorithm: dict[str, Any]

    @field_validator("algorithm")
    @classmethod
    def _names_no_code(cls, keys: dict[str, Any]) -> dict[str, Any]:
        is_shipped = isinstance(name := keys.get("name"), str) and name in ALGORITHMS
        if not (is_shipped and load(needs_of_saved(keys).simulator_kind).needs_policy):
            raise ValueError("its name must be that of a shipped algorithm whose simulators hold the policy")
        return keys


class RemoteExperiment(BaseModel):
    """The run's settings as sent to a remote host. Only `env.id`, `env.wrappers` and the policy can name code."""

    env: EnvConfig
    policies: dict[str, _SentPolicy]
    simulators: _SentLimits
    seed: Natural
    resumes: Natural
    segment_steps: Count
    encoding_version: Count
    roles: dict[str, dict[str, Any]]
    """Each role's spaces."""
    origins: Annotated[dict[str, str], Field(max_length=1024)]
    workers: _SentWorkers | None = None
    """It is sent only to simulators that hold the policy themselves."""

    @classmethod
    def read(cls, experiment: Mapping[str, Any]) -> "RemoteExperiment":
        """Validate the untrusted settings that a master has sent, or raise `ConfigError`."""
        try:
            return cls.model_validate(experiment)
        except ValidationError as error:
            raise _not_valid(error) from None

    def config(self, allowed: Sequence[str]) -> Config:
        """Build a `Config` that points to this host's copies of the code. Raise for any code not in `allowed`."""
        ours = {_without_folder(text): anchor(text, Path.cwd()) for text in allowed}
        if len(set(ours.values())) < len({anchor(text, Path.cwd()) for text in allowed}):
            raise ConfigError("two of the references that are allowed differ only in their folders. Rename one file.")
        named = [str(self.env.id), *(str(wrapper.id) for wrapper in self.env.wrappers)]
        references = named if ":" in named[0] else named[1:]
        if self.workers:
            references = [*references, *map(str, self.workers.policy.code.values())]
        if missing := [text for text in dict.fromkeys(references) if text not in ours]:
            flags = " ".join(f"--allow {shlex.quote(text[:200])}" for text in missing)
            raise ConfigError(
                "the experiment needs code other than a registered environment. "
                f"Copy it to the remote host, and there add {flags}, with the path to any file that is elsewhere."
            )
        wrappers = [wrapper.model_copy(update={"id": ours[str(wrapper.id)]}) for wrapper in self.env.wrappers]
        env = self.env.model_copy(update={"id": ours.get(named[0], named[0]), "wrappers": wrappers})
        register_secrets(config_tree(env))
        rest = self.model_dump(include={"policies", "simulators"})
        rest["policy"] = {"encoding_version": self.encoding_version}
        if self.workers is not None:
            code = {key: ours[str(text)] for key, text in self.workers.policy.code.items()}
            rest["policy"] = config_tree(self.workers.policy) | code | {"load": None}
            rest["algorithm"] = self.workers.algorithm
        try:
            return Config.model_validate({"env": env, "run": {"seed": self.seed}, **rest})
        except ValidationError as error:
            raise _not_valid(error) from None

    def check_origins(self, config: Config) -> None:
        """Raise `ConfigError` if this host's version of the code that `config` names differs from the master's."""
        ours = origins(config)
        for name in ours | self.origins:
            if (here := ours.get(name, "none")) != (there := self.origins.get(name, "none")):
                raise ConfigError(
                    f"{name[:200]} is {here} on the remote host, but {there[:500]} on the master's. "
                    "Give both the same copy."
                )

    def check_spaces(self, mapping: PolicyMapping) -> None:
        """Raise `ConfigError` if the environment's spaces on this host differ from the master's."""
        try:
            theirs = {role: Spaces.build(description) for role, description in self.roles.items()}
        except SpaceError as error:
            raise ConfigError(f"the master's spaces are not valid: {error}") from None
        if mapping.roles != theirs:
            here, there = ({role: tuple(spaces) for role, spaces in each.items()} for each in (mapping.roles, theirs))
            raise ConfigError(f"the spaces are {here} on the remote host, but {there} on the master's.")


def experiment_for_remote_hosts(
    config: Config, mapping: PolicyMapping, resumes: int, params: dict[str, Any]
) -> dict[str, Any] | str:
    """Return the settings to send to remote hosts, as a `RemoteExperiment` dict, or the reason why they cannot be."""
    if config.env.id is None:
        return "this run has no env.id to send: its simulators are programs of the user's"
    env = config_tree(config.env) | {"params": params}
    policy = config_tree(config.policy) | {"load": None, "load_name": None}
    needs_policy = simulator_kind(config).needs_policy
    names = [(entry, "id") for entry in (env, *env["wrappers"])]
    if needs_policy:
        names += [(policy, key) for key in config.policy.code]
    for entry, key in names:
        if not isinstance(entry[key], str):
            return f"{name_of(entry[key])} was given to the master as a Python object. Name it, as in file.py:name"
        entry[key] = _without_folder(entry[key])
    sent = {
        "env": env,
        "policies": {name: p.model_dump(include=set(_SentPolicy.model_fields)) for name, p in config.policies.items()},
        "simulators": config.simulators.model_dump(include=set(_SentLimits.model_fields)),
        "seed": config.run.seed,
        "resumes": resumes,
        "segment_steps": config.needs.steps_for_progress,
        "encoding_version": config.policy.encoding_version,
        "roles": {role: spaces.describe() for role, spaces in mapping.roles.items()},
        "origins": origins(config),
    }
    if needs_policy:
        sent["workers"] = {"policy": policy, "algorithm": config_tree(config.algorithm)}
    if changed := _changed_by_the_wire(env):
        return f"env has a {changed} among its arguments, which would arrive as another type. Give plain data and lists"
    if register_secrets(sent) and config.simulators.keys is None and not is_private(config.simulators.listen or ""):
        return "env has a secret, which is sent to other machines only with simulators.keys"
    try:
        dumps(sent)
    except (TypeError, OverflowError, ValueError) as error:
        return f"the experiment holds more than plain data: {error}"
    return sent


def _not_valid(error: ValidationError) -> ConfigError:
    problem = error.errors()[0]
    where = f", at {brief('.'.join(map(str, problem['loc'])))}" if problem["loc"] else ""
    return ConfigError(f"the master's experiment is not valid{where}: {problem['msg']}.")


def origins(config: Config) -> dict[str, str]:
    """Return fingerprints of the code that a config names: Gymnasium specs, and package versions or file hashes."""
    found, env = {}, config.env
    named = [env.id, *(wrapper.id for wrapper in env.wrappers)]
    if simulator_kind(config).needs_policy:
        named += config.policy.code.values()
    for text in map(str, named):
        name, label = Reference.parse(text, "env") if ":" in text else text, _without_folder(text)
        source = look_up(name, "env")
        if isinstance(source, EnvSpec):
            entry = source.entry_point or source.vector_entry_point
            spec = [source.id, entry, source.kwargs, source.max_episode_steps]
            found[f"the registration of {label}"] = json.dumps(spec, default=name_of, skipkeys=True)
        found[f"the code of {label}"] = _version_of(getattr(creator_of(source), "__module__", None) or "")
        if isinstance(name, Reference):  # What it names may come from elsewhere, as a partial does.
            found[f"the module of {label}"] = _version_of(name.import_module("env").__name__)
    return found


def _version_of(module: str) -> str:
    package = module.partition(".")[0]
    if isinstance(version := getattr(sys.modules.get(package), "__version__", None), str):
        return f"from {package} {version}"
    with suppress(OSError, KeyError, AttributeError, TypeError):
        file = Path(sys.modules[module].__file__)  # type: ignore[arg-type]
        if file.suffix == ".py":  # A compiled module differs with each machine that builds it.
            digest = hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
            return f"a file whose SHA-256 begins {digest[:12]}"
    return "of no known version"


def _changed_by_the_wire(value: object) -> str | None:
    """Return the name of the first type in `value` that msgpack would not preserve, such as tuple, or None."""
    if isinstance(value, tuple | np.generic | Enum | dict | list) and type(value) not in (dict, list):
        return type(value).__name__
    items = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
    return next(filter(None, map(_changed_by_the_wire, items)), None)


def _without_folder(text: str) -> str:
    location, colon, name = text.rpartition(":")
    return f"{Path(location).name}:{name}" if colon else text


@contextmanager
def open_checked(sent: RemoteExperiment, config: Config) -> Iterator[Experiment]:
    """Import this host's code for the experiment, and check that it matches the master's."""
    with open_experiment(config) as (_, experiment), policies_importable(config):
        sent.check_origins(config)
        yield experiment


def examine(sent: RemoteExperiment, config: Config) -> ProbeResult:
    """Check that this host's code matches the master's, then build one environment and return its spaces or agents."""
    with open_checked(sent, config) as experiment:
        return probe(experiment)


class RemoteJob(NamedTuple):
    """What a remote host's simulator runs from: the master's settings, checked and pointing to this host's code."""

    config: Config
    resumes: int
    mapping: PolicyMapping


def run_remote_job(name: str, job: RemoteJob, groups: Groups, *arguments: object) -> None:
    """Run one simulator on a remote host. The user's code is looked up afresh, since it may have been edited."""
    with open_experiment(job.config) as (_, experiment), policies_importable(job.config):
        experiment = replace(experiment, resumes=job.resumes, mapping=job.mapping)
        _, entry, work = simulator_kind(job.config).program(job.config, experiment)
        entry(name, work, groups, *arguments)
