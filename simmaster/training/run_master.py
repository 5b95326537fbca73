"""What the master of any run has."""

import math

from simmaster.learn.threads import prepare_thread, take_own_stream, wait_for_stream
from simmaster.master.master import SimulatorMaster
from simmaster.training.dispatcher import Dispatcher
from simmaster.training.progress import Progress
from simmaster.training.setup import Setup


class RunMaster(SimulatorMaster):
    """It runs the learners' threads beside its own, and leaves its failures for `train` to raise."""

    unanswered_seconds = math.inf  # It withholds actions on purpose.

    def __init__(self, pipe_c2s: str, pipe_s2c: str, setup: Setup[Progress]) -> None:
        spaces = setup.cast.roles if setup.cast.several else setup.cast.spaces[setup.cast.lead]
        timeout = setup.timeout_seconds
        super().__init__(pipe_c2s, pipe_s2c, timeout_seconds=timeout, spaces=spaces, keys=setup.keys, insecure=True)
        self.__setup, self.__device = setup, setup.learners[setup.cast.lead].policy.device
        wait_for_stream(self.__device)  # The caller's stream, which need not be the default one, wrote the weights.

    def run(self) -> None:
        """Serve until stopped, with the learners running beside."""
        try:
            prepare_thread()
            take_own_stream(self.__device, urgent=True)
            for learner in self.__setup.progress.learning.values():
                learner.start()
        except Exception as error:
            self.error = error
            self.stop()  # So the loop only frees the addresses.
        super().run()
        for learner in self.__setup.progress.learning.values():
            learner.stop(drain=self._must_drain())
        if isinstance(self.__setup.progress, Dispatcher):  # A traceback or the user may keep this master for long.
            self.__setup.progress.close()

    def _must_drain(self) -> bool:
        """Whether batches that still wait at the end are learned from."""
        return False

    def _report_error(self, error: BaseException) -> None:
        """`train` raises it."""
