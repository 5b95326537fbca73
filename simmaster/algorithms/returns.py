"""Return estimators, as pure functions: GAE (generalised advantage estimation), V-trace and categorical targets.

For the first two, all tensors are [time, segment]. `discounts` is 0 where the episode terminated. A truncated step
keeps its discount, so it bootstraps from its `next_values`, but `continues` is false there, so the trace stops.
"""

from typing import NamedTuple

import torch
from torch import Tensor


def gae(
    rewards: Tensor, values: Tensor, next_values: Tensor, discounts: Tensor, continues: Tensor, lam: float
) -> Tensor:
    """Generalised advantage estimates (Schulman et al. 2016). With `lam` 1, adding `values` gives n-step returns."""
    errors = rewards + discounts * next_values - values  # δₜ
    return _accumulate(errors, lam * discounts * continues)  # Aₜ = δₜ + γλAₜ₊₁


class VTrace(NamedTuple):
    """The value targets and policy-gradient advantages that `vtrace` returns."""

    returns: Tensor
    """vₛ, for the value to learn."""
    advantages: Tensor
    """For the policy gradient, with the importance weight already in."""


def vtrace(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    discounts: Tensor,
    continues: Tensor,
    ratios: Tensor,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
) -> VTrace:
    """V-trace (Espeholt et al. 2018). `ratios` is π/μ: the learner's probability of each action over the actor's."""
    rhos, cs = ratios.clamp(max=rho_clip), ratios.clamp(max=c_clip)
    errors = rewards + discounts * next_values - values  # δₜ
    corrections = _accumulate(rhos * errors, discounts * cs * continues)  # vₛ − Vₛ = ρδₛ + γc(vₛ₊₁ − Vₛ₊₁)
    next_corrections = torch.cat([corrections[1:], torch.zeros_like(corrections[:1])]) * continues
    return VTrace(values + corrections, rhos * (errors + discounts * next_corrections))  # ρ(r + γvₛ₊₁ − Vₛ)


def _accumulate(terms: Tensor, decays: Tensor) -> Tensor:
    """Return the discounted sums xₜ = termₜ + decayₜ · xₜ₊₁, computed backwards in time."""
    sums = [terms[-1]]
    for term, decay in zip(terms.unbind()[-2::-1], decays.unbind()[-2::-1], strict=True):
        sums.append(torch.addcmul(term, decay, sums[-1]))
    return torch.stack(sums[::-1])


def project_onto_atoms(returns: Tensor, probabilities: Tensor, atoms: Tensor) -> Tensor:
    """Move distributions over `returns`, both [rows, atoms], onto evenly spaced atoms (Bellemare et al. 2017).

    Each return is clipped to the atoms' range, and shares its probability between its two neighbours.
    """
    places = ((returns - atoms[0]) / (atoms[1] - atoms[0])).clamp(0, len(atoms) - 1)
    below = places.nan_to_num().long().clamp(max=len(atoms) - 2)
    upper = probabilities * (places - below)
    return torch.zeros_like(upper).scatter_add_(1, below, probabilities - upper).scatter_add_(1, below + 1, upper)
