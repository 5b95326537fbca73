"""One update from several ranks' batches."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from simmaster.learn.collectives import Collectives


class Joint(NamedTuple):
    """The size of each rank's batch, on which all have agreed. A learner alone has no `collectives`."""

    rows: Sequence[int]
    segments: Sequence[int]
    collectives: Collectives | None = None

    def add_up(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks. The tensor may be overwritten."""
        return tensor if self.collectives is None else self.collectives.add_up(tensor)

    def mean(self, tensor: Tensor) -> Tensor:
        """The mean over the ranks, each of which counts by its rows."""
        if self.collectives is None:
            return tensor
        return self.add_up(tensor * (self.rows[self.collectives.rank.number] / sum(self.rows)))

    @torch.no_grad()
    def share_gradients(self, parameters: Iterable[Tensor], loss: Tensor) -> Tensor:
        """Replace each gradient by its mean, and give the loss's. A missing one is 0: another rank may have it."""
        if self.collectives is None:
            return loss
        gradients = []
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
        means = self.mean(torch.cat([each.flatten() for each in (*gradients, loss)]))
        for gradient, mean in zip(gradients, means[:-1].split([g.numel() for g in gradients]), strict=True):  # type: ignore[no-untyped-call]
            gradient.copy_(mean.view(gradient.shape))
        return means[-1]


@torch.no_grad()
def copy_from_first(collectives: Collectives, module: torch.nn.Module) -> None:
    """Give every rank the weights and buffers of rank 0's module."""
    tensors = [tensor for tensor in module.state_dict().values() if tensor.numel()]
    parts = [tensor.flatten().view(torch.uint8) for tensor in tensors]
    firsts = collectives.from_first(torch.cat(parts)).split([len(part) for part in parts])  # type: ignore[no-untyped-call]
    for tensor, first in zip(tensors, firsts, strict=True):
        tensor.copy_(first.clone().view(tensor.dtype).view(tensor.shape))
