"""`FusedBatch`: scoring a batch's minibatches with the kernels, as one operation that torch can differentiate."""

import math
from collections.abc import Sequence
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
        self.flat, rows = flat, first.numel()
        self._observation, self._state, self._first, self._action = observation, state, first, action
        self._mask = mask = flat.policy.legal(
            {path: observation[path].flatten(0, 1) for path in flat.policy.mask_layout.observed},
            None if action_mask is None else action_mask.flatten(0, 1),
        )

        def joined(paths: Sequence[str], dtype: type) -> NDArray[Any]:
            parts = [action[path].reshape(rows, -1) for path in paths]
            return as_array(torch.cat([torch.empty(rows, 0, dtype=torch.int64), *parts], 1), dtype)

        self.stored = StoredRows(
            *flat.split_state(as_array(state)),
            first=as_array(first.flatten(), bool),
            mask=NO_MASK if mask is None else as_array(mask, bool),
            actions=ActionRows(joined(list(flat.discrete_parts), np.int64), joined(list(flat.box_parts), np.float32)),
        )

        width = sum(map(math.prod, flat.policy.inputs.shapes.values()))
        self.all_inputs = (
            self._inputs_for(observation) if flat.fuses_encoders and rows * width <= _MOST_INPUTS else None
        )
        """Each tower's inputs for the whole batch, unless they depend on the weights or would take too much RAM."""

    def inputs(self, segments: Tensor) -> list[Tensor]:
        """Return each tower's inputs for the rows of these segments."""
        if self.all_inputs is None:
            return self._inputs_for({path: each.index_select(1, segments) for path, each in self._observation.items()})
        rows = rows_of(self.stored, segments.numpy())
        return [torch.from_numpy(each.numpy().take(rows, 0)) for each in self.all_inputs]

    def evaluate(self, segments: Tensor) -> Evaluation:
        """Score these segments with the current weights, as `Policy.evaluate` does."""
        self.flat.refresh_weights()
        return Evaluation(*_Evaluate.apply(self, segments, *self.inputs(segments), *self.flat.parameters))  # type: ignore[no-untyped-call]

    def evaluate_in_torch(self, segments: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Compute the fields of `evaluate` from the towers' inputs, by the policy's own layers."""
        policy, first = self.flat.policy, self._first[:, segments]
        rows = torch.from_numpy(rows_of(self.stored, segments.numpy()))
        states, features = self._state[segments].tensor_split([policy.actor_state_size], 1), []
        for tower, encoded, state in zip(policy.towers, inputs, states, strict=False):
            if self.flat.fuses_encoders:
                encoded = tower.encoder.get_submodule("mlp")(encoded)
            features.append(encoded if tower.memory is None else tower.memory(encoded, state, first)[0])
        action = {path: each.flatten(0, 1)[rows] for path, each in self._action.items()}
        log_prob, entropy = policy.score_by_path(features[0], None if self._mask is None else self._mask[rows], action)
        value = policy.returns.invert(policy.value_head(features[-1]).squeeze(1))
        return [torch.unflatten(each, 0, first.shape) for each in (log_prob, entropy, value, features[0])]

    def _inputs_for(self, observation: Tensors) -> list[Tensor]:
        return self.flat.tower_inputs({path: each.flatten(0, 1) for path, each in observation.items()})


class _Evaluate(torch.autograd.Function):
    """The kernels, as a function of `tensors`: each tower's inputs, and then `FlatPolicy.parameters`."""

    @staticmethod
    def forward(ctx: Any, batch: FusedBatch, segments: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        flat, shape = batch.flat, (-1, len(segments))
        inputs = both_towers(tensors[: len(flat.policy.towers)])
        done = evaluate(flat.plan, flat.weights, batch.stored, segments.numpy(), *inputs)
        ctx.batch, ctx.segments, ctx.done = batch, segments, done
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        features = done.actor.features.reshape(*shape, flat.policy.feature_size).copy()  # A loss may write to them.
        return *(torch.from_numpy(column.reshape(shape)) for column in done.scores), torch.from_numpy(features)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Any) -> tuple[Tensor | None, ...]:
        d_log_prob, d_entropy, d_value, d_features = d_outputs
        flat, tensors = ctx.batch.flat, ctx.saved_tensors
        # Torch gives second derivatives and batched ones, and leaves unreached parameters with no gradient at all.
        is_plain = all(each is not None and torch._C._has_storage(each) for each in (d_log_prob, d_value))
        if torch.is_grad_enabled() or not is_plain:
            return None, None, *_gradients_in_torch(ctx.batch, ctx.segments, tensors, d_outputs)
        d_entropy = torch.zeros_like(d_value) if d_entropy is None else d_entropy
        d_scores = RowScores(*(as_array(each).reshape(-1) for each in (d_log_prob, d_entropy, d_value)))
        d_features = _NO_GRADIENT if d_features is None else as_array(d_features).reshape(-1, d_features.shape[2])
        gradient = np.empty_like(flat.weights)
        d_inputs = backward(flat.plan, flat.weights, ctx.done, d_scores, d_features, gradient)[
            : len(flat.policy.towers)
        ]
        for_encoders = [None if flat.fuses_encoders else torch.from_numpy(each) for each in d_inputs]
        return None, None, *for_encoders, *flat.views_of(gradient)


def _gradients_in_torch(
    batch: FusedBatch, segments: Tensor, tensors: Sequence[Tensor], d_outputs: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Return the gradient of each of `_Evaluate`'s tensors, by doing its work again in torch."""
    again, towers = torch.is_grad_enabled(), len(batch.flat.policy.towers)
    with torch.enable_grad():
        inputs = [each.view_as(each) for each in tensors[:towers]]  # A hook on an input must be called only once.
        outputs = batch.evaluate_in_torch(segments, inputs)
    used = [(y, d_y) for y, d_y in zip(outputs, d_outputs, strict=True) if d_y is not None and y.requires_grad]
    tensors = [*inputs, *batch.flat.parameters]
    trained = [each for each in tensors if each.requires_grad]
    outputs, gradients = [y for y, _ in used], [d_y for _, d_y in used]
    found = iter(torch.autograd.grad(outputs, trained, gradients, create_graph=again, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in tensors]


def as_array(tensor: Tensor, dtype: type = np.float32) -> NDArray[Any]:
    """Return a tensor as a C-contiguous array, which shares its memory if it can."""
    return np.ascontiguousarray(tensor.detach().numpy(), dtype)


def both_towers(inputs: Sequence[Tensor]) -> tuple[Matrix, Matrix]:
    """Return the actor's inputs and the critic's as arrays. They are the same if there is one tower."""
    return as_array(inputs[0]), as_array(inputs[-1])
