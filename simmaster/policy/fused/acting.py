"""`FusedActing`: choosing a batch's actions with one call of a kernel."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from simmaster.kernels.acting import act
from simmaster.kernels.plans import DoubleMatrix, InputPlan, IntMatrix, Matrix, table
from simmaster.policy.fused.flat import NO_MASK, FlatPolicy, consecutive_slices
from simmaster.policy.layers import has_hooks
from simmaster.policy.policy import Floats, Policy
from simmaster.policy.tensors import to_device
from simmaster.spaces.layout import Arrays
from simmaster.spaces.leaves import leaves


class FusedActing:
    """Does a policy's `decoded_step` and `estimate_value`, from arrays to arrays. Call `refresh` when it changes."""

    def __init__(self, policy: Policy) -> None:
        self.flat = flat = FlatPolicy(policy)
        self._policy, self._leaves = flat.policy, leaves(policy.spaces.observation)
        self._noise_order = _noise_order(flat)
        self._choices = _spans({path: part.choices.count.size for path, part in flat.discrete_parts.items()})
        self._samples = _spans({path: part.size for path, part in flat.box_parts.items()})
        self._ranges = {
            path: [each.numpy() for each in (part.centre, part.radius, part.low, part.high)]
            for path, part in flat.box_parts.items()
        }
        # The kernel reads one matrix: of an observation's arrays or, if torch runs the encoders, of their outputs.
        # `_every_input` says how to preprocess each of its columns, and `_sources` which of them each tower sees.
        if flat.fuses_encoders:
            columns = _spans({leaf.path: math.prod(leaf.shape) for leaf in self._leaves})
            seen = [[leaf.path for leaf in leaves(space)] for space in (policy.actor_space, policy.spaces.observation)]
        else:
            columns = _spans({str(index): tower.encoder.features for index, tower in enumerate(flat.policy.towers)})
            seen = [[name] for name in columns]
        width = max(span.stop for span in columns.values())
        self._columns, self._sources = columns, [np.r_[*(columns[name] for name in names)] for names in seen]
        self._every_input = np.asarray(table(InputPlan, (InputPlan(i, 0, 0, 1, math.inf) for i in range(width))))
        self.refresh()

    @property
    def is_usable(self) -> bool:
        """Whether no hook needs torch to call it. The layers' own hooks are looked for only at a `refresh`."""
        return not (self._is_hooked or has_hooks(()))

    def refresh(self) -> None:
        self.flat.refresh()
        self._is_hooked = self.flat.is_hooked
        for leaf in self._leaves if self.flat.fuses_encoders else ():
            for name, values in self._policy.inputs.encoding(leaf)._asdict().items():
                self._every_input[name][self._columns[leaf.path]] = values
        self._inputs: Sequence[Any] = [self._every_input[self._sources[tower]] for tower in (0, -1)]

    def decoded_step(
        self, observation: Arrays, state: Floats, action_mask: NDArray[np.bool_] | None, noise: Floats
    ) -> tuple[Any, ...]:
        mask = self._policy.mask_layout.combine(action_mask, observation)
        mask, noise = NO_MASK if mask is None else mask.copy(), noise.take(self._noise_order, 1)
        choices, samples, log_prob, value, *states = self._act(observation, state, mask, noise)
        if state.size:
            state = states[0] if self.flat.plan.shared else np.concatenate(states, axis=1)
        return *self._actions(choices, samples), log_prob, value, state

    def value(self, observation: Arrays, state: Floats) -> Floats:
        no_noise = np.zeros((len(state), len(self._noise_order)), np.float32)
        _, _, _, value, _, _ = self._act(observation, state, NO_MASK, no_noise)
        return cast(Floats, value)

    def _act(self, observation: Arrays, state: Floats, mask: NDArray[np.bool_], noise: Floats) -> tuple[Any, ...]:
        flat, rows = self.flat, len(state)
        if flat.fuses_encoders:
            parts = [observation[leaf.path].reshape(rows, -1) for leaf in self._leaves]
        else:
            with torch.inference_mode():
                parts = [each.numpy() for each in flat.tower_inputs(to_device(observation, self._policy.device))]
        matrix: DoubleMatrix = np.ascontiguousarray(np.concatenate(parts, axis=1, dtype=np.float64))
        actor_inputs, critic_inputs = self._inputs
        return act(flat.plan, flat.weights, matrix, actor_inputs, critic_inputs, *flat.split_state(state), mask, noise)

    def _actions(self, choices: IntMatrix, samples: Matrix) -> tuple[Arrays, Arrays]:
        """Split the kernel's actions among the parts of the space, and return them decoded and as sampled."""
        decoded: Arrays = {}
        sampled: Arrays = {}
        for path, part in self.flat.discrete_parts.items():
            sampled[path] = choices[:, self._choices[path]].reshape(-1, *part.sample_shape)
            decoded[path] = sampled[path] + part.choices.start
        for path, box in self.flat.box_parts.items():
            centre, radius, low, high = self._ranges[path]
            sampled[path] = samples[:, self._samples[path]]
            values = np.minimum(np.maximum(centre + radius * sampled[path], low), high)
            decoded[path] = (values.round() if box.whole_numbers else values).reshape(-1, *box.leaf.shape)
        return decoded, sampled


def _spans(sizes: dict[str, int]) -> dict[str, slice]:
    """Return the columns that each named part takes, when parts of these sizes are laid side by side."""
    return dict(zip(sizes, consecutive_slices(sizes.values()), strict=True))


def _noise_order(flat: FlatPolicy) -> NDArray[np.int64]:
    """Return the column of the policy's noise for each logit, and then for each mean."""
    columns = _spans({path: part.noise_size for path, part in flat.policy.action_layout.by_path.items()})
    return np.concatenate([np.r_[columns[path]] for path in (*flat.discrete_parts, *flat.box_parts)])
