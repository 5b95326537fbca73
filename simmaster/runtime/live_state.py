"""`LiveState`: all that an exact run's future depends on beyond an ordinary checkpoint, and going on from it."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import lz4.frame

import simmaster
from simmaster.errors import RunError
from simmaster.learn.handle import LearnerHandle
from simmaster.learn.replayed.handle import ReplayLearnerHandle
from simmaster.rundir.checkpoint_file import Checkpoint
from simmaster.rundir.provenance import changed_names, library_versions
from simmaster.rundir.resume import Change
from simmaster.runtime.engine import Engine
from simmaster.state_codec import pack, unpack

_HARMLESS = (  # A resume that changes only these keys stays exact.
    "eval",
    *(f"run.{key}" for key in ("dir", "cores", "seconds", "checkpoint_seconds", "keep_every_steps", "callbacks")),
    *(f"simulators.{key}" for key in ("processes", "max_restarts", "timeout_seconds", "startup_seconds")),
)


class Cut(NamedTuple):
    """A run at one moment: the state of acting, and each learner's once it has learned from the batches before then."""

    acting: bytes
    learners: dict[str, Future[bytes]]


class LiveState:
    """Takes and loads the live state of a deterministic run. `code` has the digests of the user's source files."""

    def __init__(self, engine: Engine, code: Mapping[str, str]) -> None:
        from llvmlite.binding import get_host_cpu_name  # It is large, and only a deterministic run needs it here.

        self._engine, self._progress, self._learners = engine, engine.progress, engine.learners
        self._lockstep, self._has_warned = engine.driver.lockstep, False
        self._setting = {
            **code,
            "the CPU": get_host_cpu_name(),
            "simmaster": simmaster.__version__,
            **library_versions(),
        }
        self._threads = [each.planned_threads() for each in self._progress.learning.values()]

    def cut(self) -> Cut:
        """Take the state. The thread that acts must call this between two of its steps, or else have ended."""
        state: dict[str, Any] = {"setting": self._setting, "threads": self._threads, "problem": self._why_unsaveable()}
        if state["problem"] is not None or self._lockstep is None:
            if self._lockstep is not None and not self._has_warned:
                self._has_warned = True
                logging.getLogger("simmaster").warning("a resume from here would not be exact: %s", state["problem"])
            return Cut(pack(state), {})
        state |= {"progress": self._progress.live_state(), "lockstep": self._lockstep.live_state()}
        futures = {name: Future[bytes]() for name in self._progress.learning}
        for name, future in futures.items():
            self._learners[name].after_backlog(partial(_resolve, future, self._learners[name]))
        return Cut(pack(state), futures)

    def complete(self, cut: Cut) -> bytes:
        """Wait for the learners to reach a cut, and return the whole state. Raise if they may never have."""
        for name, future in cut.learners.items():
            self._engine.watchdog.wait(self._learners[name].thread, future.done)
        if cut.learners and not self._engine.is_sound:
            raise RunError("the run stopped in the middle of a step, from which it could not go on exactly")
        learners = {
            name: each.result() if each.done() else pack(self._learners[name].live_state())
            for name, each in cut.learners.items()
        }
        return bytes(lz4.frame.compress(pack([cut.acting, learners])))

    def resume(self, checkpoint: Checkpoint, saved: bytes | None, changes: Sequence[Change]) -> None:
        """Go on exactly from a checkpoint whose ordinary parts have been loaded, or else say why that cannot be."""
        if saved is None:
            unsaved = f"{checkpoint.path.name} holds no episodes under way."
            self._progress.lose_exactness(checkpoint.facts.get("why_inexact") or unsaved)
            return
        acting, learners = unpack(lz4.frame.decompress(saved))
        state = unpack(acting)
        if problem := state["problem"] or self._why_unloadable(state, changes):
            self._progress.lose_exactness(problem)
            return
        assert self._lockstep is not None
        for name, own in learners.items():
            self._learners[name].load_live_state(unpack(own))
        self._progress.load_live_state(state["progress"])
        self._lockstep.load_live_state(state["lockstep"])
        logging.getLogger("simmaster").info("the run goes on exactly, if its environments replay as they should.")

    def _why_unsaveable(self) -> str | None:
        if self._lockstep is None:
            return "a tensor environment cannot be put back in its episodes."
        if any(each.path == "compiled graph" for each in self._learners.values()):
            return "a compiled graph has to be tried anew, in plain torch. Set run.compile=auto."
        return self._lockstep.why_unreplayable()

    def _why_unloadable(self, saved: Mapping[str, Any], changes: Sequence[Change]) -> str | None:
        if harmful := [each for each in changes if not each.is_under(*_HARMLESS)]:
            return f"this resume changes {harmful[0]}."
        if changed := changed_names(saved["setting"], self._setting):
            return f"{changed[0]} has changed since the checkpoint."
        if saved["threads"] != self._threads:
            return "the learner has another number of cores. Set run.cores to what every machine of yours has."
        if any(isinstance(each, ReplayLearnerHandle) and not each.is_whole for each in self._learners.values()):
            return "a part of the replay buffer is missing."
        return None


def _resolve(future: Future[bytes], learner: LearnerHandle) -> None:
    future.set_result(pack(learner.live_state()))
