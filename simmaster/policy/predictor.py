"""`Predictor`: the copy of a policy that chooses a run's actions in batches, while the learner trains the original."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from simmaster.kernels.loading import Kernels
from simmaster.live import Live
from simmaster.policy.cpu.packing import Packed
from simmaster.policy.cuda.graphs import Graphs
from simmaster.policy.cuda.recording import RecordedCalls
from simmaster.policy.cuda.staging import Staging
from simmaster.policy.fused.support import can_fuse
from simmaster.policy.layers import has_hooks
from simmaster.policy.policy import Floats, Policy, Prediction, Step
from simmaster.policy.tensors import Tensors
from simmaster.spaces.layout import Arrays

if TYPE_CHECKING:
    from simmaster.policy.fused.acting import FusedActing


class Predictor(Live):
    """Acts with its own copy of a policy's weights, by the fastest path that the device has. One thread uses it.

    Given `kernels`, it moves to them once they are ready, if they can run this policy.
    """

    _live = ("_rng",)

    def __init__(
        self, policy: Policy, rng: np.random.Generator, version: int = 0, kernels: Kernels | None = None
    ) -> None:
        self.state_size = policy.state_size
        self.version = version
        """The number of updates that its weights have had."""
        self.policy = copy.deepcopy(policy).requires_grad_(False).eval()
        self._weights = list(self.policy.state_dict().values())
        self._layers = list(self.policy.modules())
        self._packed = Packed(self.policy)
        self._rng = rng
        self._staging = Staging(policy.device)
        # The user's code may branch on its input, or mix its rows, so it cannot be replayed from a graph.
        is_recordable = policy.device.type == "cuda" and not policy.settings.code
        self._graphs = Graphs(self._packed.policy.decoded_step, self._staging) if is_recordable else None
        self._recorded = RecordedCalls(policy.device) if is_recordable else None
        self._kernels = kernels if kernels and can_fuse(policy) else None
        self._fused: FusedActing | None = None

    def predict(self, observation: Arrays, state: Floats, action_mask: NDArray[np.bool_] | None) -> Prediction:
        """Sample an action for each row of a batch."""
        return self.policy.predict(observation, state, action_mask, self._rng, self._compute)

    def step(self, *arguments: Any) -> Step:
        """Do as `Policy.step` does, for tensors that are on the device already and that nothing changes in place."""
        if self._recorded is None or has_hooks(self._layers):
            return self.policy.step(*arguments)
        return Step(*self._recorded(self.policy.step, *arguments))

    def value(self, observation: Arrays, state: Floats) -> Floats:
        if fused := self._usable_kernels():
            return fused.value(observation, state)
        with torch.inference_mode():
            value = self._packed.policy.estimate_value(*self._staging.upload((observation, state)))
            return cast(Floats, self._staging.download(value))

    def load(self, version: int, weights: Sequence[torch.Tensor]) -> None:
        """Copy in a learner's weights, listed in `state_dict` order. `version` is their number of updates."""
        torch._foreach_copy_(self._weights, list(weights))
        self.version = version
        self._packed.refresh()
        if self._fused is not None:
            self._fused.refresh()
        self._staging.wait()  # On a GPU, the learner's stream may reuse their memory once this returns.

    def weights(self) -> Tensors:
        """Return the tensors that the predictor acts with. The next `load` overwrites them."""
        return dict(self.policy.state_dict())

    def live_state(self) -> dict[str, Any]:
        return super().live_state() | {"version": self.version, "weights": self._weights}

    def load_live_state(self, state: Mapping[str, Any]) -> None:
        super().load_live_state(state)
        self.load(state["version"], state["weights"])

    def frozen(self, weights: Tensors) -> "Predictor":
        """Return a new predictor with a copy of `weights`, sharing this one's random generator."""
        other = Predictor(self.policy, self._rng, kernels=self._kernels)
        other.policy.load_state_dict(weights)
        other._staging, other._graphs = self._staging, None  # A snapshot is too short-lived to be worth a graph.
        self._staging.wait()
        return other

    def close(self) -> None:
        """Destroy the predictor's CUDA graphs, if it has any."""
        for graphs in (self._graphs, self._recorded):
            if graphs is not None:
                graphs.close()

    def _usable_kernels(self) -> "FusedActing | None":
        if self._fused is None and self._kernels is not None and self._kernels.are_ready():
            from simmaster.policy.fused.acting import FusedActing

            self._fused = FusedActing(self._packed.policy)
        return self._fused if self._fused is not None and self._fused.is_usable else None

    def _compute(self, *arguments: Any) -> Any:
        if fused := self._usable_kernels():
            return fused.decoded_step(*arguments)
        # A replay would call no hook, and a capture made in inference mode would spoil the generator's state.
        if self._graphs is not None and not has_hooks(self._layers):
            with torch.inference_mode(False):
                return self._graphs(*arguments)
        with torch.inference_mode():
            return self._staging.download(self._packed.policy.decoded_step(*self._staging.upload(arguments)))
