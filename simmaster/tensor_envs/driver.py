"""`TensorDriver`: stepping a tensor environment and its collector on the thread that called `train`.

Isaac Sim and most renderers work only on the thread that built them, so there is no master thread.
The learner may capture a CUDA graph only between steps, when neither the environment nor a callback uses the GPU.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from simmaster.envs.base import Context, Environments, Outcome
from simmaster.envs.saved_states import SavedStates
from simmaster.errors import ConfigError, FatalError
from simmaster.launch.ranks import Rank
from simmaster.learn.core_sharing import CoreSharing
from simmaster.learn.threads import wait_for_stream
from simmaster.master.env_states import EnvStates
from simmaster.policy.cuda import captures
from simmaster.tensor_envs.actors import TensorActor
from simmaster.tensor_envs.adapter import TensorEnv
from simmaster.tensor_envs.on_host import OnHost
from simmaster.tensor_envs.source import TensorBatch, TensorSource
from simmaster.training.collector import Collector, Hooks
from simmaster.training.driver import Driver


class TensorDriver(Driver):
    """Plays whole rollouts in `work`, so that a checkpoint or an evaluation between two calls loses no steps.

    `check` is called at each step, and may raise. In a `deterministic` run, timing decides nothing.
    """

    def __init__(
        self, env: TensorEnv, collector: Collector, rank: Rank, deterministic: bool, check: Callable[[], None]
    ) -> None:
        super().__init__(EnvStates())
        [actor] = collector.learning_actors.values()
        assert isinstance(actor, TensorActor)
        self._env, self._collector, self._actor, self._rank, self._check = env, collector, actor, rank, check
        self._source = TensorSource(env, rank.number * env.copies)
        self._seed = env.seed
        self._deterministic, self._sharing = deterministic, CoreSharing()
        self._cores = 1 if deterministic or actor.pacing.max_lag else rank.cores  # With no lag, the learner is idle.
        self._updated, self._has_started, self._is_stopping = threading.Event(), False, False
        self._needs_reset, self._loan = True, ExitStack()

    @property
    def clients(self) -> int:
        return self._env.copies

    @property
    def has_started(self) -> bool:
        return self._has_started

    @property
    def is_stopping(self) -> bool:
        return self._is_stopping or self._collector.stats.reached

    def start(self) -> None:
        try:
            for state in self.env_states.for_environments([self._rank.number]).values():
                self._env.saved_states.load({0: state})
        except FatalError as error:
            raise ConfigError(str(error)) from error.__cause__
        wait_for_stream(self._env.device)  # This thread's stream wrote the weights.
        captures.hold_off(self._env.device)
        self._actor.learner.start(self._updated.set, self._collector.withholding)
        self._has_started = True

    def work(self, seconds: float) -> bool:
        if self._needs_reset:
            self._reset()
            return False
        deadline = time.monotonic() + seconds
        while not self._collector.stats.reached and (left := deadline - time.monotonic()) > 0:
            if self._source.action is not None:
                self._play_rollout()
            else:
                captures.allow()
                self._updated.wait(left)
                captures.hold_off(self._env.device)
                self._updated.clear()
                self._collect()
        return False

    def stop(self) -> None:
        self._is_stopping = True
        captures.allow()
        self._loan.close()
        self._actor.learner.stop(drain=self._deterministic and self._collector.stats.reached)
        self._collector.close()

    def set_env_params(self, params: dict[str, Any]) -> None:
        self._env.set_params(params)
        self.env_params = params

    def simulator_seconds(self) -> float:
        return self._source.stepping.seconds

    def env_metrics(self) -> dict[str, float]:
        return {f"env/{name.lstrip('/')}": mean for name, mean in self._source.take_log().items()}

    def lend(self, contexts: Sequence[Context], pulse: Callable[[], None]) -> Environments:
        """Return the run's one instance, for periodic evaluation. Training pauses while that plays."""
        return _Borrowed(self._env, contexts[0].seed, pulse, self._interrupt)

    def _play_rollout(self) -> None:
        with self._free_cores():
            is_last = False
            while not is_last and self._source.action is not None:  # Another rank may have met the target.
                self._check()
                captures.hold_off(self._env.device)
                batch = self._source.step(is_last := self._actor.is_last_step)
                self._collect(batch)
        self._note_state()

    def _collect(self, *batches: TensorBatch) -> None:
        self._collector.step(batches, self._source, Hooks())

    def _reset(self) -> None:
        self._loan.close()
        self._collect(self._source.reset(self._seed))
        # An evaluation seeds the environment for itself, so training needs a new seed after each.
        self._seed, self._needs_reset = int(np.random.default_rng(self._seed).integers(2**31)), False
        self._note_state()

    def _interrupt(self) -> None:
        """Drop the episodes under way, and keep the saved states, which an evaluation would disturb."""
        if self._needs_reset:
            return
        self._collect()  # A finished rollout may still wait to be handed over.
        self._collector.stats.abandon_games()
        self._collector.forget(self._source.clients)
        self._needs_reset = True
        self._loan.callback(self._env.saved_states.load, self._note_state())

    def _note_state(self) -> dict[int, bytes]:
        self._env.saved_states.note(0)
        states = self._env.saved_states.take()
        self.env_states.note({self._rank.number: states[0]} if states else {})
        return states

    @contextmanager
    def _free_cores(self) -> Iterator[None]:
        """Give torch the idle cores for a rollout, while that measures faster."""
        threads, before, began = self._sharing.threads(self._cores), torch.get_num_threads(), time.monotonic()
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)
        self._sharing.note(threads, time.monotonic() - began)


class _Borrowed(OnHost):
    """A run's own instance as its evaluation sees it. `interrupt` is called before each evaluation."""

    def __init__(self, env: TensorEnv, seed: int, pulse: Callable[[], None], interrupt: Callable[[], None]) -> None:
        super().__init__(env, seed, pulse)
        self._interrupt, self.saved_states, self.restarts_episodes = interrupt, SavedStates(), env.can_reset

    def reset(self) -> Outcome:
        self._interrupt()
        return super().reset()

    def close(self) -> None:
        """Leave it open, for the run to close."""
