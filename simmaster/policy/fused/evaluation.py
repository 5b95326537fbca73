"""`FusedBatch`: scoring a batch's minibatches with the kernels, as one operation that torch can differentiate."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simmaster.kernels.evaluation import StoredRows, backward, evaluate, rows_of
from simmaster.kernels.heads import RowScores
from simmaster.kernels.plans import ActionRows, Matrix
from simmaster.policy.fused.flat import NO_MASK, FlatPolicy
from simmaster.policy.policy import Evaluation
from simmaster.policy.tensors import Tensors

_MOST_INPUTS = 1 << 25  # The numbers that a whole batch may have once it is preprocessed, as by one-hot encoding.
_NO_GRADIENT = np.empty((0, 0), np.float32)


class FusedBatch:
    """A batch of segments, given as to `Policy.evaluate`, in the form that the kernels take."""

    def __init__(
        self,
        flat: FlatPolicy,
        observation: Tensors,
        state: Tensor,
        first: Tensor,
        action_mask: Tensor | None,
        action: Tensors,
    ) -> None:
        self.flat, self._observation, rows = flat, observation, first.numel()
        mask = flat.policy.legal(
            {path: observation[path].flatten(0, 1) for path in flat.policy.masks.observed},
            None if action_mask is None else action_mask.flatten(0, 1),
        )

        def joined(paths: Sequence[str], dtype: type) -> NDArray[Any]:
            parts = [action[path].reshape(rows, -1) for path in paths]
            return as_array(torch.cat([torch.empty(rows, 0, dtype=torch.int64), *parts], 1), dtype)

        self.stored = StoredRows(
            *flat.split_state(as_array(state)),
            first=as_array(first.flatten(), bool),
            mask=NO_MASK if mask is None else as_array(mask, bool),
            actions=ActionRows(joined(list(flat.categoricals), np.int64), joined(list(flat.gaussians), np.float32)),
        )

        width = sum(map(math.prod, flat.policy.inputs.shapes.values()))
        self.all_inputs = self._inputs_for(observation) if flat.has_encoders and rows * width <= _MOST_INPUTS else None
        """Each tower's inputs for the whole batch, unless they depend on the weights or would take too much RAM."""

    def inputs(self, segments: Tensor) -> list[Tensor]:
        """Return each tower's inputs for the rows of these segments."""
        if self.all_inputs is None:
            return self._inputs_for({path: each.index_select(1, segments) for path, each in self._observation.items()})
        rows = rows_of(self.stored, segments.numpy())
        return [torch.from_numpy(each.numpy().take(rows, 0)) for each in self.all_inputs]

    def evaluate(self, segments: Tensor, in_torch: Callable[[], Evaluation]) -> Evaluation:
        """Score these segments with the current weights. `in_torch` does the same, for a gradient that needs torch."""
        self.flat.refresh_weights()
        inputs = self.inputs(segments)
        parameters = [*self.flat.parameters, *self.flat.other_parameters]
        outputs = _Evaluate.apply(self, segments, in_torch, inputs, *inputs, *parameters)  # type: ignore[no-untyped-call]
        return Evaluation(*outputs)

    def _inputs_for(self, observation: Tensors) -> list[Tensor]:
        return self.flat.tower_inputs({path: each.flatten(0, 1) for path, each in observation.items()})


class _Evaluate(torch.autograd.Function):
    """The kernels, as a function of the towers' inputs, their own parameters, and those of any encoders in torch."""

    @staticmethod
    def forward(
        ctx: Any,
        batch: FusedBatch,
        segments: Tensor,
        in_torch: Callable[[], Evaluation],
        inputs: list[Tensor],
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        flat, shape = batch.flat, (-1, len(segments))
        done = evaluate(flat.plan, flat.weights, batch.stored, segments.numpy(), *both_towers(inputs))
        ctx.flat, ctx.done, ctx.in_torch = flat, done, in_torch
        ctx.set_materialize_grads(False)
        features = done.actor.features.reshape(*shape, flat.policy.feature_size).copy()  # A loss may write to them.
        return *(torch.from_numpy(column.reshape(shape)) for column in done.scores), torch.from_numpy(features)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Any) -> tuple[Tensor | None, ...]:
        *d_scores, d_features = d_outputs
        flat, unused, towers = ctx.flat, [None] * 4, len(ctx.flat.policy.towers)
        # Torch gives second derivatives, and gives no gradient at all to the parameters that a loss does not reach.
        if torch.is_grad_enabled() or any(each is None for each in d_scores):
            parameters = [*flat.parameters, *flat.other_parameters]
            return *unused, *[None] * towers, *_gradients_in_torch(ctx.in_torch, parameters, d_outputs)
        gradient = np.empty_like(flat.weights)
        d_now = RowScores(*(as_array(each).reshape(-1) for each in d_scores))
        d_features = _NO_GRADIENT if d_features is None else as_array(d_features).reshape(-1, d_features.shape[2])
        d_inputs = backward(flat.plan, flat.weights, ctx.done, d_now, d_features, gradient)[:towers]
        for_encoders = [None if flat.has_encoders else torch.from_numpy(each) for each in d_inputs]
        return *unused, *for_encoders, *flat.views_of(gradient), *[None] * len(flat.other_parameters)


def _gradients_in_torch(
    evaluate: Callable[[], Evaluation], parameters: Sequence[Tensor], d_outputs: Sequence[Tensor | None]
) -> list[Tensor | None]:
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        used = [(y, d_y) for y, d_y in zip(evaluate(), d_outputs, strict=True) if d_y is not None and y.requires_grad]
    trained = [each for each in parameters if each.requires_grad]
    outputs, gradients = [y for y, _ in used], [d_y for _, d_y in used]
    found = iter(torch.autograd.grad(outputs, trained, gradients, create_graph=again, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in parameters]


def as_array(tensor: Tensor, dtype: type = np.float32) -> NDArray[Any]:
    """Return a tensor as a C-contiguous array, which shares its memory if it can."""
    return np.ascontiguousarray(tensor.detach().numpy(), dtype)


def both_towers(inputs: Sequence[Tensor]) -> tuple[Matrix, Matrix]:
    """Return the actor's inputs and the critic's as arrays. They are the same if there is one tower."""
    return as_array(inputs[0]), as_array(inputs[-1])
