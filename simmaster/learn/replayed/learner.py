"""`ReplayLearner`: storing each batch of steps in the replay buffer, and making the updates that they have earned."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from simmaster.algorithms.dqn import DQN
from simmaster.algorithms.off_policy import OffPolicyAlgorithm, ReplayBatch
from simmaster.algorithms.sac import SAC
from simmaster.config.values import Schedule, Scheduled, value_at
from simmaster.errors import RunError, brief
from simmaster.kernels.loading import Kernels
from simmaster.learn.learner import widen_uint16
from simmaster.learn.loss_checks import check_metrics, check_scalar_loss, describe_method
from simmaster.learn.optimizer import Adam, Number
from simmaster.learn.recorded import RecordedSteps, can_record
from simmaster.learn.replayed.second_core import SecondCore
from simmaster.learn.replayed.support import can_fuse_updates
from simmaster.learn.torch_optimizer import build_optimizer
from simmaster.learn.trained_state import load_trained_state, trained_state
from simmaster.live import Live
from simmaster.policy.actor_and_q import ActorAndQ
from simmaster.policy.cuda.staging import Staging
from simmaster.policy.policy import Policy
from simmaster.policy.q_network import QNetwork
from simmaster.policy.tensors import Tensors, cpu_copy
from simmaster.replay.buffer import SavedPart, Transitions
from simmaster.replay.parts import Parts
from simmaster.replay.returns import ReturnRange
from simmaster.replay.sampling import ReplaySample, Sampler, Sequences
from simmaster.spaces.layout import Arrays, Layout
from simmaster.spaces.nests import map_arrays

if TYPE_CHECKING:
    from simmaster.learn.replayed.fused import FusedDQN, FusedSAC

_BYTES_AT_ONCE = 2 << 20  # Of observations. Drawing several minibatches together costs little more than one.
_MOST_IDLE_UPDATES = 100
_OUR_METRICS = {"lr", "learned_steps", "updates", "replay_steps"}


class _GraphInputs(NamedTuple):
    """What an update that may be captured must read from tensors, since a replay runs no Python."""

    lr: Number
    max_norm: Number
    noise: Iterator[Tensor]


class ReplayLearner(Live):
    """Trains `policy` in place, by `updates_per_step` of the algorithm's updates for each step that it is given.

    `budget` is the run's steps, over which some settings change. Given `kernels`, it moves to them once they are
    ready, if they can make these updates, and they may use a `second_core`.
    """

    _live = ("_rng", "skipped", "sampler", "_returns", "_covered")

    def __init__(
        self,
        policy: Policy,
        algorithm: OffPolicyAlgorithm,
        sampler: Sampler,
        rng: np.random.Generator,
        budget: int,
        kernels: Kernels | None = None,
        second_core: SecondCore | None = None,
    ) -> None:
        self.policy: Any = policy  # An `ActorAndQ` or a `QNetwork`.
        self.sampler, self.keys = sampler, algorithm._settings
        self.updates = self.steps = self.skipped = 0
        self.path = "torch"
        buffer = sampler.buffer
        self.parts = Parts(buffer, math.ceil(buffer.bytes_when_full(policy.state_size) / buffer.capacity))
        self._algorithm, self._rng, self._budget = algorithm, rng, budget
        self._trained = nn.ModuleDict({"policy": policy, "algorithm": algorithm})
        self._optimizer = build_optimizer(self._trained, self.keys)
        self._known = set(self._trained.parameters())
        self._staging, self._returns = Staging(policy.device), ReturnRange()
        self._covered = 0.0  # The largest return that the policy has been told of.
        self._owed = 0.0  # The fraction of an update that the steps so far have earned.
        self._idle_updates = 0.0  # Those before the algorithm first calls `minimize`.
        self._lr, self._max_norm = 0.0, math.inf
        self._recorded: RecordedSteps | None = None
        self._in_graph: _GraphInputs | None = None
        self._not_finite: Tensor | bool = False
        self._followers: list[tuple[list[Tensor], ...]] = [
            ([*target.parameters()], [*source.parameters()], [*target.buffers()], [*source.buffers()])
            for target, source in algorithm._targets
        ]
        self._kernels = kernels if kernels and can_fuse_updates(policy, algorithm, self._optimizer) else None
        self._fused: FusedSAC | FusedDQN | None = None
        self._second_core = second_core
        if self._kernels is not None:
            self._kernels.are_ready()  # Asking now starts any compilation before the first step.
        algorithm._trainer = self

    def use_cuda_graphs(self, resources: ExitStack) -> None:
        """Replay updates from CUDA graphs, if they can be captured, until `resources` is closed."""
        if can_record(self.policy, self._algorithm, self._optimizer) and not self.policy.state_size:
            self._recorded = resources.enter_context(closing(RecordedSteps(self.policy, self._algorithm)))

    def update(self, steps: Transitions, before_step: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Store the steps, make the updates that are due, and return their metrics. `before_step` precedes each."""
        keys, rows = self.keys, len(steps.reward)
        self._owed += max(0, rows - self.steps_lacking) * float(keys.updates_per_step)
        self._advance()
        self.store(steps)
        self.steps += rows
        due = math.floor(self._owed + 1e-9)
        self._owed -= due
        reports = self.make_updates(due, before_step)
        return reports | {"replay_steps": len(self.sampler.buffer), "lr": self._lr, "learned_steps": self.steps}

    def store(self, steps: Transitions) -> None:
        """Add steps to the replay buffer, and to the statistics of the observations and the returns."""
        self.sampler.add(steps)
        self.parts.cut()
        self.policy.observe(self._upload(steps.observation))
        if (hindsight := self.sampler.hindsight) is not None:  # Most of the goals that are replayed are achieved ones.
            self.policy.observe(self._upload(steps.observation | hindsight.as_desired(steps.next_observation)))
            hindsight.verify(steps)
        self._returns.add(steps, value_at(self.keys.gamma, self.position))

    def make_updates(self, count: int, before_step: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Make this many updates from the replay buffer, and return the means of their metrics."""
        if count and not self.updates:  # The policy may have been loaded or cloned since they were made.
            self._move_targets(1.0)
        self._advance()
        reports: dict[str, list[Any]] = defaultdict(list)
        for sample, parts in self._samples(count):
            errors = []
            for batch in self._minibatches(sample, parts):
                before_step()
                for name, value in self._update_once(batch).items():
                    reports[f"loss/{name}" if name in _OUR_METRICS else name].append(value)
                errors.append(batch.errors)
            if self._not_finite:
                raise self._not_finite_error()
            if self.keys.prioritized:
                self._prioritize(sample, errors)
        if count and not self._known.issuperset(self._trained.parameters()):
            raise RunError(f"{self._update_name} added parameters, too late to train. Add them in setup.")
        return {name: float(sum(values)) / len(values) for name, values in reports.items()}

    @property
    def steps_lacking(self) -> int:
        """The steps that the replay buffer still needs before updates begin."""
        buffer = self.sampler.buffer
        return max(0, min(int(self.keys.learning_starts), buffer.capacity) - len(buffer))

    @property
    def position(self) -> int:
        """The run's step count as the learner has seen it, at which schedules are evaluated."""
        return self.steps + self.skipped

    def acting_weights(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self.policy.state_dict().values()]

    def state_dict(self) -> Tensors:
        """Return all but the replay buffer's steps. Those that are not in `parts` yet are put there."""
        self.parts.cut(everything=True)
        buffer = self.sampler.buffer
        counts = {"updates": self.updates, "steps": self.steps, "replay.size": len(buffer), "replay.end": buffer.end}
        return trained_state(self._trained, self._optimizer) | {
            **{name: torch.tensor(count) for name, count in counts.items()},
            "updates_owed": torch.tensor(self._owed, dtype=torch.float64),
            "replay.largest_return": torch.tensor(self._returns.largest, dtype=torch.float64),
            "replay.priorities": cpu_copy(torch.from_numpy(self.sampler.saved_priorities())),
        }

    def load_state_dict(self, state: Tensors) -> None:
        load_trained_state(self._trained, self._optimizer, state)
        self.updates, self.steps, self._owed = int(state["updates"]), int(state["steps"]), float(state["updates_owed"])
        self._returns.largest = float(state["replay.largest_return"])

    def inherit(self, learned: Tensors) -> None:
        """Give the algorithm some tensors that an earlier run's had learned."""
        self._algorithm.load_state_dict(learned, strict=False)

    def restore_replay(self, state: Tensors, parts: Sequence[SavedPart | None]) -> None:
        """Fill the replay buffer as it was at a `state_dict`, from the parts cut by then. None is one that is lost."""
        found = [part for part in parts if part is not None]
        self.sampler.buffer.restore(found, int(state["replay.size"]), int(state["replay.end"]))
        priorities = state["replay.priorities"].numpy()
        self.sampler.restore_priorities(priorities if len(found) == len(parts) else priorities[:0])
        self.parts.skip_to_end()

    # For the algorithm to call.

    def minimize(self, loss: Tensor, parameters: Sequence[Tensor]) -> None:
        loss = check_scalar_loss(loss, self._algorithm.update)
        self._idle_updates = -math.inf
        if not parameters or not self._known.issuperset(parameters):
            raise RunError(f"{self._update_name} must give minimize parts of the policy, or ones that setup has added.")
        trained = [each for each in parameters if each.requires_grad]
        if not trained or not loss.requires_grad:
            if not self.policy.settings.freeze:
                raise RunError(f"{self._update_name} gave minimize a loss with no gradient, or only target networks.")
            return
        torch.autograd.backward(loss, inputs=trained)
        lr, max_norm = self._in_graph[:2] if self._in_graph else (self._lr, self._max_norm)
        self._not_finite = self._optimizer.clip_and_step(lr, max_norm, loss.detach(), self._not_finite)[1]
        for parameter in trained:
            parameter.grad = None

    def noise(self, shape: Sequence[int]) -> Tensor:
        if self._in_graph is not None:
            return next(self._in_graph.noise)
        noise: Tensor = self._staging.upload(self._rng.standard_normal(shape, np.float32))
        return noise

    @property
    def _update_name(self) -> str:
        return describe_method(self._algorithm.update)

    def _advance(self) -> None:
        """Give the settings that change during a run their present values."""
        keys, position = self.keys, self.position
        self._algorithm._advance_to(position)
        share = 1.0 if isinstance(keys.lr, Schedule) else self._on_the_way(1.0, keys.final_lr_share)
        self._lr = share * value_at(keys.lr, position)
        self._max_norm = value_at(keys.max_grad_norm, position) or math.inf
        self._optimizer.advance_to(position, share)
        if self._recorded is not None:
            self._recorded.advance(self._lr, self._max_norm)

    def _on_the_way(self, first: Scheduled, last: float) -> float:
        """Return a schedule's present value, or that of a line from a number to `last` at the end of the run."""
        line = first if isinstance(first, list) else Schedule([(0, first), (max(1, self._budget), last)])
        return float(value_at(line, self.position))

    def _samples(self, count: int) -> Iterator[tuple[ReplaySample, int]]:
        """Yield samples that hold `count` minibatches in all, each with the number that it holds."""
        rows, gamma = self.keys.minibatch_size, value_at(self.keys.gamma, self.position)
        minibatch_bytes = rows * Layout(self.policy.observation_space, "").row_bytes
        draw = self.sampler.sequences if self.policy.state_size else self.sampler.rows
        most = 1 if self.policy.state_size else max(1, _BYTES_AT_ONCE // minibatch_bytes)
        for done in range(0, count, most):
            parts = min(most, count - done)
            sample = draw(parts * rows, gamma, self._on_the_way(self.keys.priority_correction, 1.0))
            if self.sampler.hindsight is not None:
                self._returns.cover_endless(self.sampler.hindsight.largest_reward, gamma)
            self._cover_returns()
            yield sample, parts

    def _cover_returns(self) -> None:
        if self._returns.largest > self._covered and self.policy.may_rescale_returns:
            self._covered = self._returns.largest
            for module in self._trained.modules():  # A target network may be a policy too.
                if isinstance(module, ActorAndQ | QNetwork):
                    module.cover_returns(self._covered)

    def _minibatches(self, sample: ReplaySample, parts: int) -> Iterator[ReplayBatch]:
        policy, columns = self.policy, dict(vars(sample.columns))
        seen = {name: self._upload(columns.pop(name)) for name in ("observation", "next_observation")}
        columns = self._staging.upload(columns)
        if policy.stateful_layers and len(sample.numbers) > 1:
            policy.update_layer_statistics(seen["observation"])
        for name, mask in {"observation": "action_mask", "next_observation": "next_action_mask"}.items():
            columns |= {name: policy.preprocess(seen[name]), mask: policy.legal(seen[name], columns[mask])}
        if (sequences := sample.sequences) is not None:
            others = self._staging.upload(tuple(sequences[1:]))
            yield ReplayBatch(
                **columns, sequences=Sequences(policy.preprocess(self._upload(sequences.observation)), *others)
            )
            return
        rows = len(sample.numbers) // parts
        for start in range(0, parts * rows, rows):
            yield ReplayBatch(**map_arrays(lambda column, start=start: column[start : start + rows], columns))

    def _update_once(self, batch: ReplayBatch) -> Mapping[str, Any]:
        metrics: Mapping[str, Any]
        if self._recorded is not None and self._recorded.is_usable:
            metrics = self._update_recorded(self._recorded, batch)
        elif (fused := self._ready_kernels()) is None:
            if (idle := self._idle_updates + 1) == _MOST_IDLE_UPDATES:
                logging.getLogger("simmaster").warning(
                    "%s has not called minimize in %d updates.", self._update_name, idle
                )
            self._idle_updates = idle
            result = self._algorithm.update(self.policy, batch)
            if not isinstance(result, Mapping):
                raise RunError(f"{self._update_name} returned {brief(result)}, not a dict of metrics.")
            metrics = check_metrics(result, batch.reward, self._algorithm.update)
        else:
            try:
                with np.errstate(all="ignore"), fused.second_core.kept_apart() if fused.second_core else nullcontext():
                    metrics, errors = fused.update(batch, self._lr, self._max_norm, self._rng)
            except FloatingPointError:
                raise self._not_finite_error() from None
            batch.errors = torch.from_numpy(errors)
        self.updates += 1
        if self.updates % self.keys.target_every == 0:
            self._move_targets(self.keys.target_tau)
        return metrics

    def _update_recorded(self, recorded: RecordedSteps, batch: ReplayBatch) -> Tensors:
        def update(lr: Number, max_norm: Number, skip: Tensor, columns: Any, noise: tuple[Tensor, ...]) -> Any:
            rows = ReplayBatch(**columns)
            self._in_graph, self._not_finite = _GraphInputs(lr, max_norm, iter(noise)), skip
            try:
                metrics = check_metrics(algorithm.update(self.policy, rows), rows.reward, algorithm.update)
            finally:
                self._in_graph = None
            return metrics, rows.errors, self._not_finite

        algorithm, draws = self._algorithm, 0
        if isinstance(algorithm, SAC):  # It samples an action for the critics, and in some updates one for the actor.
            draws = 1 + algorithm.is_actors_turn
        noise = tuple(self.noise((len(batch.reward), self.policy.noise_size)) for _ in range(draws))
        metrics, batch.errors, self._not_finite = recorded.take(update, self._not_finite, vars(batch), noise)
        self.path = recorded.path
        return cast(Tensors, metrics)

    @torch.no_grad()
    def _move_targets(self, share: float) -> None:
        for parameters, their_sources, buffers, those_sources in self._followers:
            if parameters:
                torch._foreach_lerp_(parameters, their_sources, share)
            if buffers:
                torch._foreach_copy_(buffers, those_sources)

    def _prioritize(self, sample: ReplaySample, errors: Sequence[Tensor | None]) -> None:
        if not (given := [each for each in errors if each is not None]):
            raise RunError(f"algorithm.prioritized is on, but {self._update_name} never calls batch.prioritize.")
        found = self._staging.download(torch.cat(given))
        if len(given) < len(errors) or not np.isfinite(found).all():
            raise RunError(f"{self._update_name} must give batch.prioritize finite errors in every update.")
        self.sampler.prioritize(sample, found)

    def _upload(self, observation: Arrays) -> Tensors:
        tensors: Tensors = self._staging.upload(map_arrays(widen_uint16, observation))
        return tensors

    def _ready_kernels(self) -> "FusedSAC | FusedDQN | None":
        if self._fused is None and self._kernels is not None and self._kernels.are_ready():
            from simmaster.learn.replayed.fused import FusedDQN, FusedSAC

            policy, algorithm, adam = self.policy, self._algorithm, self._optimizer
            assert isinstance(adam, Adam)
            if isinstance(policy, ActorAndQ) and isinstance(algorithm, SAC):
                self._fused = FusedSAC(policy, algorithm, adam, self.keys.minibatch_size, self._second_core)
            elif isinstance(policy, QNetwork) and isinstance(algorithm, DQN):
                self._fused = FusedDQN(policy, algorithm, adam)
            self.path = "kernels"
        return self._fused

    def _not_finite_error(self) -> RunError:
        return RunError(
            f"a loss of {self._update_name} or its gradient is not finite, by update {self.updates + 1:,}. "
            "If the loss is sound, lower algorithm.lr or the rewards."
        )
