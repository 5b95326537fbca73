"""Acting for one role's clients."""

from collections.abc import Callable

import numpy as np

from simmaster.config.schema import MAX_CLIENTS
from simmaster.master.batch import Batch, environments_of, join
from simmaster.master.memory import Clients, Floats
from simmaster.master.predictor import Prediction, Predictor
from simmaster.wire.layout import Arrays

Reply = Callable[[Batch, Arrays], None]


class Actor:
    """Queues its clients' rows, and answers them all at once. By itself it plays a frozen policy.

    The master's thread calls every method.
    """

    def __init__(self, predictor: Predictor, steps: int = 0) -> None:
        self.predictor = predictor
        self.steps = steps
        """Actions whose outcome has come back."""
        self.in_flight = 0
        """Actions from which their environment has not come back. An outcome may wait for others' turns."""
        self.masked = False
        """Some client has sent an action mask."""
        self._waiting: list[Batch] = []
        self._state = np.zeros((MAX_CLIENTS, predictor.state_size), np.float32)
        self._in_flight = np.zeros(MAX_CLIENTS, np.int64)  # By environment.

    def observe(self, batch: Batch) -> None:
        """Take what the clients' last actions led to, and queue those who ask for another."""
        self.steps += int(np.count_nonzero(batch.acted))
        if self._state.size:
            self._state[batch.client[batch.first]] = 0
        if len(asking := batch.select(batch.needs_action)):
            self._waiting.append(asking)

    def land(self, environments: Clients) -> None:
        """These, which are distinct, have come back or never will."""
        self.in_flight -= int(self._in_flight[environments].sum())
        self._in_flight[environments] = 0

    def act(self, reply: Reply) -> bool:
        """Answer everyone who waits, and say whether anyone did."""
        if not self._waiting:
            return False
        batch, self._waiting = join(self._waiting), []
        self.masked |= batch.action_mask is not None
        self._answer(batch, reply)
        np.add.at(self._in_flight, environments_of(batch), 1)
        self.in_flight += len(batch)
        return True

    def forget(self, clients: Clients) -> None:
        """Drop the lost clients. Whoever gets their numbers next starts afresh."""
        self.land(clients)
        remaining = (batch.select(~np.isin(batch.client, clients)) for batch in self._waiting)
        self._waiting = [batch for batch in remaining if len(batch)]

    def _answer(self, batch: Batch, reply: Reply) -> None:
        self._predict(self.predictor, batch, reply)

    def _predict(self, predictor: Predictor, batch: Batch, reply: Reply) -> tuple[Floats, Prediction]:
        """Reply, and give the recurrent state that the prediction began from."""
        state = self._state[batch.client]
        prediction = predictor.predict(batch.observation, state, batch.action_mask)
        reply(batch, prediction.reply)
        self._state[batch.client] = prediction.state
        return state, prediction
