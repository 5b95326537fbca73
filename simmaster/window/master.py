"""`WindowMaster`: a master that stores each client's recent steps, and queues the ones that clients ask to replay."""

import queue
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from simmaster.master.batched_predictor import BatchedPredictor
from simmaster.master.hooks import ClientState, TransitionExperience
from simmaster.master.master import SimulatorMaster
from simmaster.spaces.nests import stack
from simmaster.window.ring import SLOTS, STEP_KEY

_REPLAYS_A_STEP = 5


class Sample(NamedTuple):
    """One training sample, or from `WindowMaster.take` a stacked batch of them. `gaelam` is the GAE advantage."""

    state: Any
    action: Any
    log_prob: float
    """The action's log-probability under the policy that chose it."""
    weight: float
    """1 for a step of an ordinary segment; for a replayed one, the correction for its priority."""
    value: float
    gaelam: float


class _WindowClient(ClientState):
    def __init__(self) -> None:
        super().__init__()
        self.window: dict[int, tuple[int, TransitionExperience]] = {}
        """Each slot's step number and transition. They outlive an episode, as its last feeds come later."""
        self.held: TransitionExperience | None = None
        self.committed = 0
        self.episode: list[TransitionExperience] = []


class WindowMaster(SimulatorMaster):
    """Acts through `predictor`, whose outputs are (action, log-probability, value), and queues samples for `take`.

    Each step is queued once in an ordinary GAE segment, and again whenever its `WindowSimulator`
    draws it. While the queue is full, the master waits.
    """

    ClientState = _WindowClient

    def __init__(
        self,
        pipe_c2s: str,
        pipe_s2c: str,
        predictor: BatchedPredictor,
        *,
        segment_steps: int = 32,
        gamma: float = 0.99,
        lam: float = 0.95,
        queue_size: int = 4096,
        **options: Any,
    ) -> None:
        super().__init__(pipe_c2s, pipe_s2c, **options)
        self._samples: queue.Queue[Sample] = queue.Queue(queue_size)
        self.dropped_feeds = 0
        """Feeds whose step had left the window, or never entered it."""
        self.__predictor, self.__segment_steps, self.__gamma, self.__lam = predictor, segment_steps, gamma, lam

    def take(self, rows: int) -> Sample:
        """Block until `rows` samples are available, and return them stacked. Raise if the master ends first."""
        samples: list[Sample] = []
        while len(samples) < rows:
            try:
                samples.append(self._samples.get(timeout=0.1))
            except queue.Empty:
                if not self.is_alive():
                    raise self.error or RuntimeError("the master is not running") from None
        state, action, *numbers = map(stack, zip(*samples, strict=True))
        columns: list[Any] = [state, action, *(column.astype(np.float32) for column in numbers)]
        return Sample(*columns)

    def _slide_window(self, ident: bytes, transition: TransitionExperience | None) -> None:
        """Add the client's previous transition to its window, and hold back `transition` (None at episode end)."""
        client = self.clients[ident]
        if client.held is not None:
            client.window[client.committed % SLOTS] = client.committed, client.held
            client.committed += 1
        client.held = transition

    def _window_sample(self, ident: bytes, idx: int, weight: float, value: float, gaelam: float) -> None:
        step, transition = self.clients[ident].window.get(idx % SLOTS, (None, None))
        if step == idx:
            self._queue(Sample(transition.state, transition.action, transition.log_prob, weight, value, gaelam))
        else:
            self.dropped_feeds += 1

    def _on_state(self, state: Any, ident: bytes) -> None:
        client = self.clients[ident]

        def predicted(future: Future[Any]) -> None:
            self.call_soon(lambda: self.__act(client, state, *future.result()))

        self.__predictor.put_task([state], predicted)

    def _on_episode_over(self, ident: bytes) -> None:
        client = self.clients[ident]
        self._slide_window(ident, None)
        bootstrap = self.__predictor.put_task([client.final_state]).result()[2] if client.truncated else 0.0
        self.__queue_segment(client, float(bootstrap))
        self._on_episode_valued(client, float(bootstrap))

    def _on_episode_valued(self, client: Any, bootstrap: float) -> None:
        """Called when an episode ends. `bootstrap` is its final state's value if truncated, and otherwise 0."""

    def _with_gae(self, steps: list[TransitionExperience], bootstrap: float) -> list[Sample]:
        """Turn consecutive steps into samples of weight 1, with their GAE."""
        samples, gaelam, next_value = [], 0.0, bootstrap
        for step in reversed(steps):
            gaelam = (step.reward or 0.0) + self.__gamma * (next_value + self.__lam * gaelam) - step.value
            samples.append(Sample(step.state, step.action, step.log_prob, 1.0, step.value, gaelam))
            next_value = step.value
        return samples[::-1]

    def _queue(self, sample: Sample) -> None:
        while not self.stopping:
            with suppress(queue.Full):
                return self._samples.put(sample, timeout=0.1)
        return None

    def __act(self, client: Any, state: Any, action: Any, log_prob: Any, value: Any) -> None:
        if client.ident not in self.clients or self.clients[client.ident] is not client:
            return  # It was lost while the predictor worked.
        self.reply(client, [action, float(value)])
        if len(client.memory) >= self.__segment_steps:
            self.__queue_segment(client, float(value))
        client.memory.append(TransitionExperience(state, action, None, log_prob=float(log_prob), value=float(value)))
        self._slide_window(client.ident, client.memory[-1])
        step = client.info.get(STEP_KEY) if isinstance(client.info, dict) else None
        if type(step) is int and step != client.committed:  # It restarted unnoticed, or came back after being lost.
            client.window, client.committed = {}, step

    def __queue_segment(self, client: Any, bootstrap: float) -> None:
        steps, client.memory = client.memory, []
        for sample in self._with_gae(steps, bootstrap):
            self._queue(sample)


class PreviousEpisodeMaster(WindowMaster):
    """A `WindowMaster` that also keeps each client's last episode in `prev_episode`, and replays it at random."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.__rng = np.random.default_rng(0)

    def _slide_window(self, ident: bytes, transition: TransitionExperience | None) -> None:
        super()._slide_window(ident, transition)
        client = self.clients[ident]
        if transition is not None:
            client.episode.append(transition)
            if client.prev_episode:
                for row in self.__rng.integers(len(client.prev_episode), size=_REPLAYS_A_STEP):
                    self._queue(client.prev_episode[row])

    def _on_episode_valued(self, client: Any, bootstrap: float) -> None:
        client.prev_episode, client.episode = self._with_gae(client.episode, bootstrap), []
