"""Hindsight experience replay (Andrychowicz et al. 2017): replaying steps as if the goals reached had been wanted."""

import logging
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from simmaster.config.schema import Config
from simmaster.envs.goals import ACHIEVED, DESIRED, GoalJudge, Judgement, goal_paths
from simmaster.envs.seeding import global_generators_kept
from simmaster.errors import ConfigError, RunError
from simmaster.launch.child import ChildError, ChildTimeout, InlineChild, SupervisedChild
from simmaster.live import Live
from simmaster.replay.buffer import NONE, Flags, Numbers, ReplayBuffer, Transitions
from simmaster.spaces.layout import Arrays

_STEPS_TO_VERIFY = 2000
_HORIZON = 1000  # A goal comes from at most this many steps ahead.


class JudgeProcess:
    """Runs a `GoalJudge` in a child process, or inline with `simulators.processes: 0`. The caller must close it."""

    def __init__(self, config: Config, number: int) -> None:
        self._config, self._number = config, number
        try:
            self._start()
        except ChildError as error:
            self.close()
            raise ConfigError(f"algorithm.hindsight: {self._cause(error)}") from None

    def __call__(self, goals: Arrays, infos: Arrays) -> Judgement:
        """Judge rows of goals. A child that has been killed is started again, since it holds nothing."""
        timeout = self._config.simulators.timeout_seconds
        try:
            try:
                return Judgement(*self._child.call("judge", goals, infos, timeout=timeout))
            except ChildError as error:
                if not error.was_killed:
                    raise
            self.close()
            self._start()
            return Judgement(*self._child.call("judge", goals, infos, timeout=timeout))
        except ChildError as error:
            raise RunError(f"the environment failed to compute a reward for hindsight: {self._cause(error)}") from None

    def close(self) -> None:
        self._child.close()

    def _start(self) -> None:
        config, number = self._config, self._number
        if config.simulators.processes == 0:
            with global_generators_kept():
                self._child: SupervisedChild | InlineChild = InlineChild(GoalJudge(config, number))
        else:
            self._child = SupervisedChild("the environment for hindsight", lambda parent: GoalJudge(config, number))
            self._child.call("ready", timeout=config.simulators.startup_seconds)

    @staticmethod
    def _cause(error: ChildError) -> str:
        return f"it took too long. It is here:\n{error}" if isinstance(error, ChildTimeout) else str(error)


class Relabelled(NamedTuple):
    """New goals for some of a sample's rows, and what their steps would have brought, as [time, relabelled row]."""

    rows: Flags
    goals: Arrays
    rewards: NDArray[np.float32]
    terminated: Flags


class Hindsight(Live):
    """Gives a `share` of rows the goal that was achieved after the same or a later step of their episode."""

    _live = ("largest_reward",)

    def __init__(self, space: Space[Any], judge: JudgeProcess, share: float) -> None:
        self._achieved, self._desired = goal_paths(space, ACHIEVED), goal_paths(space, DESIRED)
        self._judge, self._share, self._steps_to_verify = judge, share, _STEPS_TO_VERIFY
        self.largest_reward = 0.0
        """The largest size of any reward that it has computed."""

    def verify(self, steps: Transitions) -> None:
        """Warn if `compute_reward` does not give the first steps, with their own goals, the rewards that they had."""
        if self._steps_to_verify > 0:
            self._steps_to_verify -= len(steps.reward)
            reached = {path: steps.next_observation[path] for path in self._achieved}
            if problem := self.disagreement(steps.observation | reached, steps.info, steps.reward):
                self._steps_to_verify = 0
                logging.getLogger("simmaster").warning("%s", problem)

    def disagreement(self, goals: Arrays, infos: Arrays, rewards: NDArray[np.float32]) -> str | None:
        """Describe the first of some steps whose reward is not what `compute_reward` gives for its goals, if any."""
        computed = self._judge({path: goals[path] for path in (*self._achieved, *self._desired)}, infos).reward
        if not (differs := ~np.isclose(computed, rewards, rtol=1e-3, atol=1e-5)).any():
            return None
        return (
            f"compute_reward gives {computed[differs][0] + 0:g} for a step whose reward was {rewards[differs][0]:g}, "
            "so steps with new goals will be rewarded unlike the others. Whatever changes the reward must change "
            "compute_reward too, and any entry of `info` that it reads must be in env.info_keys."
        )

    def as_desired(self, observation: Arrays) -> Arrays:
        """Return an observation's achieved goal, under the paths of the desired one."""
        return {desired: observation[achieved] for achieved, desired in zip(self._achieved, self._desired, strict=True)}

    def relabel(self, buffer: ReplayBuffer, steps: Numbers, rng: np.random.Generator) -> Relabelled | None:
        """Choose goals for the rows of n-step windows, [time, row]. Return None if no row is chosen."""
        if not (rows := rng.random(steps.shape[1:]) < self._share).any():
            return None
        steps = steps[:, rows]
        future = buffer.ahead(steps[0], _HORIZON)
        reached = future[rng.integers((future != NONE).sum(0)), np.arange(future.shape[1])]
        goals = self.as_desired(buffer.observations(reached, following=True, paths=self._achieved))
        time, row = np.nonzero(steps != NONE)
        seen = buffer.observations(taken := steps[time, row], following=True, paths=self._achieved)
        judgement = self._judge(seen | {path: goal[row] for path, goal in goals.items()}, buffer.infos(taken))
        rewards, terminated = np.zeros(steps.shape, np.float32), np.zeros(steps.shape, bool)
        rewards[time, row] = judgement.reward
        terminated[time, row] = buffer.column("terminated", taken) | judgement.terminated
        self.largest_reward = max(self.largest_reward, float(np.abs(rewards).max()))
        return Relabelled(rows, goals, rewards, terminated)
