"""The life of a rank other than 0. It writes nothing, and goes on until some rank stops."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simmaster.errors import SimmasterError
from simmaster.runtime.engine import TICK_SECONDS, Engine
from simmaster.runtime.liaison import Liaison


@dataclass
class Follower:
    """It stands where rank 0 has a `Supervisor`."""

    engine: Engine
    liaison: Liaison
    folder: Path

    def run(self) -> dict[str, Any]:
        """Give what this rank knows of the summary, or raise what ended the run."""
        try:
            reason = self.engine.start(None)
            while reason is None:
                reason = self.engine.watch(TICK_SECONDS)
            self.engine.halt(reason)
            self.engine.check()
        except Exception as error:
            self.engine.halt(failure := self.engine.failure(error))
            raise failure from (error.__cause__ if isinstance(error, SimmasterError) else error)
        except BaseException as interruption:
            self.engine.halt(interruption)
            raise
        setup, heard = self.engine.setup, self.liaison.everyones
        return {
            "status": "finished",
            "stop_reason": reason,
            "run_dir": str(self.folder),
            "steps": setup.progress.steps,
            "return_mean": heard[0]["return_mean"] if heard else setup.scoreboard.mean(setup.cast.lead),
            "weights_sha256": self.liaison.digest(),
            "ranks": self.liaison.summary(),
        }
