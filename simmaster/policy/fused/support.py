"""Deciding whether the kernels can run a policy, without loading them."""

from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.distributions import Categorical, Gaussian
from simmaster.policy.layers import outline
from simmaster.policy.policy import Policy


def can_fuse(policy: Policy) -> bool:
    """Return whether the kernels can run all of a policy, or else all but its encoders."""
    return (
        type(policy) is ActorCritic
        and policy.device.type == "cpu"
        and not policy.bf16
        and all(type(head) in (Categorical, Gaussian) for head in policy.heads)
        and all(change.startswith(("actor.encoder", "critic.encoder")) for change in changes_to(policy))
    )


def changes_to(policy: ActorCritic) -> set[str]:
    """Return the lines of a policy's outline that have come or gone since it was built."""
    return set(policy.outline_as_built.splitlines()) ^ set(outline(policy).splitlines())
