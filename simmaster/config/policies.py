"""Per-policy settings for multi-agent runs: merging `policies.NAME` over the shared `policy:` and `algorithm:`."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from simmaster.config.algorithms import ALGORITHM_CODE_KEYS, AlgorithmConfig, section_for
from simmaster.config.references import importable
from simmaster.config.schema import Config, NamedPolicyConfig, PolicyConfig
from simmaster.config.section import Section
from simmaster.config.values import Key

_ARGUMENTS = {"network": "network_kwargs", "class_": "kwargs", "distribution": "distribution_kwargs"}


def for_policy(config: Config, name: str, agents: int = 1) -> Config:
    """Return a single-policy config for `name`. `env.count` is multiplied by `agents`, its agents per environment."""
    entry = entry_for(config, name)
    own = {key: value for key, value in given(entry).items() if key in PolicyConfig.model_fields}
    return config.model_copy(
        update={
            "env": config.env.model_copy(update={"count": config.env.count * agents}),
            "policy": overlaid(config.policy, own),
            "algorithm": algorithm_for(config, name),
        }
    )


def overlaid(base: PolicyConfig, own: Mapping[str, Any]) -> PolicyConfig:
    """Return `base` with the values in `own`. Naming other code, such as a network, drops the old arguments."""
    replaced = [key for key in _ARGUMENTS if own.get(key, getattr(base, key)) != getattr(base, key)]
    return base.model_copy(update={**{_ARGUMENTS[key]: {} for key in replaced}, **own})


def entry_for(config: Config, name: str) -> NamedPolicyConfig:
    """Return a policy's entry under `policies:`, or the defaults if it has none."""
    return config.policies.get(name, NamedPolicyConfig())


def algorithm_for(config: Config, name: str) -> AlgorithmConfig:
    """Return the shared `algorithm:` merged with this policy's overrides, less any keys that its algorithm lacks."""
    if not (own := entry_for(config, name).algorithm):
        return config.algorithm
    section = algorithm_section(config, name)
    shared = {key: value for key, value in given(config.algorithm).items() if key in section.model_fields}
    return section.model_validate(shared | own)


def algorithm_section(config: Config, name: str) -> type[AlgorithmConfig]:
    own = entry_for(config, name).algorithm
    return section_for(own, f"policies.{name}.algorithm.name") if "name" in own else type(config.algorithm)


def with_resolved(config: Config, shared: Config, resolved: Mapping[str, Config]) -> Config:
    """Return `config` with the `shared` settings, and under `policies:` how each `resolved` policy differs.

    Values equal to the shared ones are not copied there, so a later override of a shared key still applies.
    """
    entries = {}
    for name, own in resolved.items():
        entry = entry_for(config, name)
        changes = _differences(own.policy, shared.policy, given(entry))
        changes |= {
            arguments: getattr(own.policy, arguments) for key, arguments in _ARGUMENTS.items() if key in changes
        }
        if algorithm := _differences(own.algorithm, shared.algorithm, entry.algorithm):
            changes["algorithm"] = algorithm
        if changes or name in config.policies:
            entries[name] = entry.model_copy(update=changes)
    entries = {name: entries[name] for name in (*config.policies, *entries)}
    return config.model_copy(update={"policy": shared.policy, "algorithm": shared.algorithm, "policies": entries})


@contextmanager
def policies_importable(config: Config) -> Iterator[None]:
    """Put the folders of the user's policies and algorithms on `sys.path` for the block, without importing them."""
    sections = {"policy": config.policy, **{f"policies.{name}": entry for name, entry in config.policies.items()}}
    named = {f"{section}.{key}": code for section, keys in sections.items() for key, code in keys.code.items()}
    algorithms = {f"policies.{name}.algorithm": entry.algorithm for name, entry in config.policies.items()}
    for section, keys in {"algorithm": dict(config.algorithm), **algorithms}.items():
        named |= {f"{section}.{key}": keys.get(key, "") for key in ALGORITHM_CODE_KEYS}
    with ExitStack() as paths:
        for key, code in named.items():
            paths.enter_context(importable(code, key))
        yield


def saved_settings(tree: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Merge a policy's entry over the shared settings of a saved config. Nothing is validated or imported."""
    entry = tree.get("policies", {}).get(name, {})
    return {"train": True, **tree["policy"], **entry, "algorithm": tree["algorithm"] | entry.get("algorithm", {})}


def as_shared(key: Key) -> Key:
    """Map a key under `policies.NAME` to the shared key that it replaces. Any other key is returned as it is."""
    if key[:1] != ("policies",) or len(key) < 3:
        return key
    return key[2:] if key[2] == "algorithm" else ("policy", *key[2:])


def is_under(key: str, *sections: str) -> bool:
    """Return whether a dotted key is at or below one of `sections`. `policies.<name>.x` counts as the shared key."""
    return f"{'.'.join(as_shared(tuple(key.split('.'))))}.".startswith(tuple(f"{each}." for each in sections))


def given(section: Section) -> dict[str, Any]:
    """Return the keys and values of a section that were set explicitly, and not left to their defaults."""
    return {key: value for key, value in section if key in section.model_fields_set}


def _differences(own: Section, shared: Section, kept: Mapping[str, Any]) -> dict[str, Any]:
    theirs = dict(shared)
    return {key: value for key, value in own if key in kept or key not in theirs or theirs[key] != value}
