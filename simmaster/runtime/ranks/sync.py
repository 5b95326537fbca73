"""`RankSync`: exchanging steps, episodes and stop reasons between ranks, so that rank 0 logs all and any can stop."""

import logging
import signal
from collections.abc import Mapping
from typing import Any

from simmaster.config.values import params_from_json, params_to_json
from simmaster.errors import Interrupted, RunError, explain
from simmaster.launch.countdown import Countdown
from simmaster.learn.handle import LearnerHandle
from simmaster.learn.rank_handle import RankLearnerHandle
from simmaster.rundir.checkpoints import Snapshot
from simmaster.runtime.context import RunContext
from simmaster.training.driver import Driver
from simmaster.training.episode_stats import CountedEpisode
from simmaster.training.progress import OtherRanks, Progress

Ending = str | BaseException
"""A stop reason, or what was raised."""

_IDLE_SECONDS = 30.0
_log = logging.getLogger("simmaster")


class RankSync:
    """Exchanges this rank's status with the others. The learner's thread regularly calls `status` and `receive`."""

    def __init__(
        self,
        context: RunContext,
        learners: Mapping[str, LearnerHandle],
        progress: Progress,
        driver: Driver,
    ) -> None:
        assert context.collectives is not None
        self.ending: Ending | None = None
        """Why this rank stops. Set it before the driver is stopped."""
        self.statuses: list[dict[str, Any]] = []
        """The latest status of each rank."""
        self._collectives, self._number, self._restarts = context.collectives, context.rank.number, context.restarts
        self._learners, self._progress, self._driver = learners, progress, driver
        self._at_start, self._states_sent = progress.steps_here(), driver.env_states.copy()
        self._idle = Countdown(_IDLE_SECONDS)
        [learner] = progress.learning.values()
        assert isinstance(learner, RankLearnerHandle)
        self._learner = learner
        learner.sync = self

    @property
    def is_spent(self) -> bool:
        return self._progress.finished

    @property
    def all_finished(self) -> bool:
        return self._learner.all_spent

    def begin(self, reason: str | None) -> str | None:
        """Wait for all the ranks, and return rank 0's reason not to start, if it has one."""
        first: str | None = self._collectives.gather(reason)[0]
        return first

    def other_ranks_reason(self) -> str | None:
        """Return the stop reason of another rank that has stopped, or raise its failure or interruption."""
        endings = [(n, each["ending"]) for n, each in enumerate(self.statuses) if each["ending"] and n != self._number]
        for number, ending in endings:
            if "signal" in ending:
                raise Interrupted(ending["signal"])
            if "error" in ending:
                raise RunError(f"rank {number} failed: {ending['error']}")
        return str(endings[0][1]["reason"]) if endings else None

    def summary(self) -> list[dict[str, Any]]:
        """Return each rank's steps, device and weights' digest. There is a digest only after an orderly stop."""
        return [
            {"steps": sum(each["steps"].values()), "device": each["device"], "weights_sha256": each["digest"]}
            for each in self.statuses
        ]

    def digest(self) -> str:
        """Return the SHA-256 of this rank's weights. Call it between updates."""
        states = {name: learner.snapshot_now() for name, learner in self._learners.items()}
        return Snapshot(0, states, {}).weights_sha256(states)

    def status(self, last: bool) -> dict[str, Any]:
        stats = self._progress.stats
        status = {
            "steps": {role: steps - self._at_start[role] for role, steps in self._progress.steps_here().items()},
            "clients": self._driver.clients,
            "ending": self._describe_ending(),
            "device": str(self._learner.policy.device),
            "digest": self.digest() if last else None,
        }
        if self._number:
            states, sent = self._driver.env_states.copy(), self._states_sent
            self._states_sent = states
            return status | {
                "counted": stats.take_counted(),
                "episodes": stats.take(),
                "restarts": self._restarts.take(),
                "states": [[number, state.hex()] for number, state in states.items() if state is not sent.get(number)],
            }
        params = params_to_json(self._driver.env_params)
        return status | {"params": params, "return_mean": stats.mean(stats.lead)}

    def receive(self, statuses: list[Any]) -> None:
        others = [each for number, each in enumerate(statuses) if number != self._number]
        steps = {name: sum(each["steps"][name] for each in others) for name in self._at_start}
        self._progress.other_ranks = OtherRanks(steps, sum(each["clients"] for each in others))
        if self._number == 0:
            self._warn_of_idle_ranks([each["clients"] for each in statuses])
            stats = self._progress.stats
            for each in others:
                self._restarts.note(each["restarts"])
                for record in each["episodes"]:
                    stats.log(record.get("policy", stats.lead), record | {"steps": self._progress.steps})
                stats.count([CountedEpisode(*fields) for fields in each["counted"]])
                self._driver.env_states.note({number: bytes.fromhex(state) for number, state in each["states"]})
        elif (params := params_from_json(statuses[0]["params"])) != self._driver.env_params:
            self._driver.set_env_params(params)
        self.statuses = statuses

    def _warn_of_idle_ranks(self, clients: list[int]) -> None:
        if all(clients) or not any(clients):
            self._idle = Countdown(_IDLE_SECONDS)
        elif self._idle.expired():
            self._idle = Countdown(10 * _IDLE_SECONDS)
            _log.warning("rank %d has no simulators, and no rank can learn until it has.", clients.index(0))

    def _describe_ending(self) -> dict[str, Any] | None:
        ending = self.ending or self._driver.error
        if isinstance(ending, KeyboardInterrupt):
            return {"signal": int(getattr(ending, "signal", signal.SIGINT))}
        if isinstance(ending, BaseException):
            return {"error": explain(ending)}
        if ending is None and self._driver.is_stopping:  # It has stopped itself.
            ending = "stop_at_return" if self._progress.stats.reached else "stopped"
        return {"reason": ending} if ending else None
