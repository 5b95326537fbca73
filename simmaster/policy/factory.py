"""`build_policy`: the one place where the `policy:` section of a config becomes a `Policy`."""

import torch

from simmaster.config.references import open_callable
from simmaster.config.schema import PolicyConfig
from simmaster.errors import ConfigError, explain_call, name_of
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.distributions import Categorical, Distribution
from simmaster.policy.heads import check_subclass
from simmaster.policy.policy import Policy
from simmaster.policy.trial import check_shapes
from simmaster.policy.weights import freeze
from simmaster.spaces.description import Spaces


def build_policy(spaces: Spaces, settings: PolicyConfig, bf16: bool = False) -> Policy:
    """Build a policy, drawing its first weights from torch's global generator."""
    settings.check_consistent()
    policy = ActorCritic(spaces, settings, bf16) if settings.class_ is None else _build_users(spaces, settings)
    check_shapes(policy)
    freeze(policy, settings.freeze)
    return policy


def build_for_loading(spaces: Spaces, settings: PolicyConfig) -> Policy:
    """Build a policy whose weights the caller will replace, leaving torch's global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        return build_policy(spaces, settings)


def build_shapes_only(spaces: Spaces, settings: PolicyConfig) -> Policy:
    """Build the built-in policy on torch's meta device, where its weights have shapes but take no RAM."""
    with torch.device("meta"):
        return ActorCritic(spaces, settings)


def _build_users(spaces: Spaces, settings: PolicyConfig) -> Policy:
    assert settings.class_ is not None
    with open_callable(settings.class_, "policy.class") as kind:
        check_subclass(kind, Policy, "policy.class")
        try:
            policy: Policy = kind(spaces, settings)
        except Exception as error:
            hint = " It needs no __init__: layers go in setup." if "__init__" in vars(kind) else ""
            problem = f"{name_of(kind)}.setup(**policy.kwargs) failed.{hint}"
            raise ConfigError(f"policy.class: {problem}\n{explain_call(error)}") from error
    has_box = any(isinstance(each, Distribution) and not isinstance(each, Categorical) for each in policy.modules())
    if not has_box and (unused := settings.chosen("distribution", "log_std_init")):
        raise ConfigError(f"policy.{unused[0]} has no effect, since {name_of(kind)} builds no distribution for a Box.")
    return policy
