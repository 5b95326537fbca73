"""`window_loss`: PPO's clipped loss, with importance weights that correct for prioritised replay."""

from typing import TYPE_CHECKING

from simmaster.window.master import Sample

if TYPE_CHECKING:  # Simulators import this package, and need no torch.
    from torch import Tensor


def window_loss(
    batch: Sample,
    log_prob: "Tensor",
    value: "Tensor",
    entropy: "Tensor",
    *,
    clip: float = 0.2,
    value_coef: float = 0.5,
    entropy_coef: float = 0.01,
) -> "Tensor":
    """Compute PPO's loss on a batch from `WindowMaster.take`, given the network's current outputs for it.

    The advantage is `weight × gaelam` clipped to ±1. The value's target is `gaelam + value`, and its
    error counts by `weight`.
    """
    old_log_prob, weight, old_value, gaelam = (value.new_tensor(column) for column in batch[2:])
    advantage = (weight * gaelam).clamp(-1, 1)
    ratio = (log_prob - old_log_prob).exp()
    surrogate = (ratio * advantage).minimum(ratio.clamp(1 - clip, 1 + clip) * advantage)
    value_error = weight * (value - (gaelam + old_value)).square()
    return (value_coef * value_error - surrogate - entropy_coef * entropy).mean()
