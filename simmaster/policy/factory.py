"""`build_policy`: the one place where the `policy:` section of a config becomes a `Policy`."""

import torch

from simmaster.config.schema import PolicyConfig
from simmaster.errors import ConfigError, name_of
from simmaster.policy.actor_and_q import ActorAndQ
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.choices import kind_of
from simmaster.policy.distributions import Categorical, Distribution
from simmaster.policy.heads import build_subclass
from simmaster.policy.policy import Policy
from simmaster.policy.q_network import QNetwork
from simmaster.policy.trial import check_shapes
from simmaster.policy.weights import freeze
from simmaster.spaces.description import Spaces

_KINDS: dict[str, type[Policy]] = {"actor_critic": ActorCritic, "actor_and_q": ActorAndQ, "q_network": QNetwork}


def build_policy(spaces: Spaces, settings: PolicyConfig, bf16: bool = False) -> Policy:
    """Build a policy, drawing its first weights from torch's global generator."""
    settings = settings.model_copy(update={"kind": kind_of(settings)})
    settings.check_consistent()
    policy = (
        _KINDS[settings.kind](spaces, settings, bf16) if settings.class_ is None else _build_users(spaces, settings)
    )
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
        return _KINDS[kind_of(settings)](spaces, settings)


def _build_users(spaces: Spaces, settings: PolicyConfig) -> Policy:
    policy = build_subclass(Policy, settings, "class", spaces, settings)  # type: ignore[type-abstract]
    has_box = any(isinstance(each, Distribution) and not isinstance(each, Categorical) for each in policy.modules())
    if not has_box and (unused := settings.chosen("distribution", "log_std_init")):
        raise ConfigError(
            f"policy.{unused[0]} has no effect, since {name_of(type(policy))} builds no distribution for a Box."
        )
    return policy
