"""`train_external`: update several policies through the trainer service, changing none if any update fails."""

from collections.abc import Mapping
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import ExitStack
from typing import Any

from simmaster.errors import ConfigError, brief, nearest, suggest
from simmaster.service.client import TrainerClient
from simmaster.service.columns import is_empty
from simmaster.service.settings import SPACE_KEYS, JobConfig

_CLIENT_KEYS = ("address", "timeout_seconds", "keys")
_OUR_KEYS = (*_CLIENT_KEYS, "run_uid", "policies_to_train")


def train_external(policies: Mapping[Any, Any], samples: Any, config: Mapping[str, Any]) -> dict[Any, dict[str, float]]:
    """Run one PPO update per policy on the service, set the new weights, and return each policy's losses by name.

    A policy is anything with `get_weights`, `set_weights`, `observation_space` and `action_space`. `samples` maps names
    to rollouts, or has `policy_batches` that does. `config` has `run_uid`, and maybe `policies_to_train`,
    `TrainerClient`'s arguments and a job's keys. If any job fails, its `ServiceError` is raised and no policy changes.
    """
    if isinstance(lr := config.get("lr"), int | float) and lr == 0:
        return {}
    if config.get("run_uid") is None:
        raise ConfigError("config needs a run_uid: any name that no other run gives the same service.")
    for key in config.keys() - {*_OUR_KEYS, *JobConfig.model_fields}:
        if meant := nearest(str(key), _OUR_KEYS):
            raise ConfigError(f"unknown key 'config.{key}'. Did you mean 'config.{meant}'?")
    batches = _trainable(policies, getattr(samples, "policy_batches", samples), config.get("policies_to_train"))
    before = {name: policies[name].get_weights() for name in batches}
    shared = {key: value for key, value in config.items() if key not in _OUR_KEYS}
    with TrainerClient(**{key: config[key] for key in _CLIENT_KEYS if key in config}) as client:
        futures = {}
        for name, rollouts in batches.items():
            uid = f"{config['run_uid']}_policy_{name}"
            futures[name] = client.submit(uid, uid, rollouts, before[name], _job_config(policies[name], name, shared))
            if futures[name].done():
                futures[name].result()
        for future in wait(futures.values(), return_when=FIRST_EXCEPTION).done:
            future.result()
    with ExitStack() as undo:
        for name, future in futures.items():
            undo.callback(policies[name].set_weights, before[name])
            policies[name].set_weights(future.result()["weights"])
        undo.pop_all()
    return {name: future.result()["info"] for name, future in futures.items()}


def _trainable(policies: Mapping[Any, Any], batches: object, listed: Any) -> dict[Any, Any]:
    if not isinstance(policies, Mapping):
        raise ConfigError(f"policies is a {type(policies).__name__}, not a dict of policies by name.")
    if not isinstance(batches, Mapping) or ("obs" in batches and "obs" not in policies):
        raise ConfigError("samples must be a dict from each policy's name to its rollouts.")
    names = list(batches) if listed is None else [listed] if isinstance(listed, str) else list(listed)
    if unknown := [name for name in names if name not in policies]:
        key, hint = "samples" if listed is None else "policies_to_train", suggest(str(unknown[0]), map(str, policies))
        raise ConfigError(f"{key} names {brief(unknown[0])}, which is not among the policies. {hint}")
    return {name: batches[name] for name in names if not is_empty(batches.get(name))}


def _job_config(policy: Any, name: object, shared: dict[str, Any]) -> dict[str, Any]:
    if missing := [key for key in (*SPACE_KEYS, "set_weights") if not hasattr(policy, key)]:
        raise ConfigError(f"the policy {brief(name)} has no {missing[0]}.")
    network = {"policy": policy.policy_keys} if hasattr(policy, "policy_keys") else {}
    if network and isinstance(shared.get("policy"), Mapping):
        for key, value in shared["policy"].items():
            if value not in (own := network["policy"].get(key), "auto"):
                raise ConfigError(
                    f"config.policy.{key} is {brief(value)}, but the policy {brief(name)} has {brief(own)}."
                )
    return shared | {key: getattr(policy, key) for key in SPACE_KEYS} | network
