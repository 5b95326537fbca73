"""`JobConfig`: validating the settings sent with a trainer service job, which may name no code and no file."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationError

from simmaster.config.algorithms import PPOConfig
from simmaster.config.problems import describe
from simmaster.config.schema import Device, PolicyConfig
from simmaster.config.values import Count, Natural, is_reference, one_of
from simmaster.errors import brief, name_of
from simmaster.service.protocol import BadJob
from simmaster.spaces.description import SpaceError, Spaces, build_space, describe_space

SPACE_KEYS = ("observation_space", "action_space")
_FOR_RUNS = ("segment_steps", "batch_size", "max_lag")


def _shipped(policy: PolicyConfig) -> PolicyConfig:
    if policy.code:
        key, code = next(iter(policy.code.items()))
        raise ValueError(f"has the {key} {brief(name_of(code))}, but the service builds only the shipped ones")
    if policy.kind not in ("auto", "actor_critic"):
        raise ValueError(f"has the kind {policy.kind}, but the service's PPO trains only an actor_critic")
    return policy


class JobConfig(PPOConfig):
    """PPO's keys, and what is needed to build a trainer."""

    name: Annotated[str, one_of("ppo")] = "ppo"
    observation_space: Any
    action_space: Any
    """Each space is a Gymnasium space, or its description."""
    policy: Annotated[PolicyConfig, AfterValidator(_shipped)] = PolicyConfig()
    """The network that the weights are for."""
    seed: Natural = 0
    """The seed for the order of a new trainer's minibatches."""
    device: Device = "auto"
    """The service's device, as `run.device` names it."""
    threads: Annotated[Count, Field(le=256)] = 1
    """The cores that torch's part of a gradient step uses. The last bits of the weights depend on it."""
    compile: bool = True
    """Whether to use the fused kernels on the CPU, where they pay. The last bits of the weights depend on it."""


def read_settings(config: object) -> tuple[JobConfig, Spaces]:
    """Return a job's validated config and its spaces, or raise a `BadJob`."""
    if not isinstance(config, Mapping):
        raise BadJob(f"the config is {brief(config)}, not a dict.")
    try:
        settings = JobConfig.model_validate(dict(config))
    except ValidationError as error:
        raise BadJob(describe(error, {}, JobConfig, ("config",))) from None
    if unusable := settings.model_fields_set.intersection(_FOR_RUNS):
        raise BadJob(f"config.{unusable.pop()} has no meaning here: each job is one batch. Remove it.")
    if is_reference(settings.optimizer):
        raise BadJob(
            f"config.optimizer is {brief(name_of(settings.optimizer))}, but the service has only the named ones."
        )
    if settings.policy.load or settings.policy.load_name:
        raise BadJob("config.policy cannot `load`: the weights come with the job.")
    if settings.policy.recurrent != "none":
        raise BadJob("the service cannot train a recurrent policy, since rollouts do not hold its state.")
    return settings, Spaces(*(_space(getattr(settings, key), key) for key in SPACE_KEYS))


def _space(given: object, key: str) -> Any:
    try:
        return build_space(given if isinstance(given, dict) else describe_space(given, key.removesuffix("_space")))
    except SpaceError as error:
        raise BadJob(f"config.{key}: {error}") from None
