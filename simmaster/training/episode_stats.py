"""Episode statistics: each policy's recent returns, the episode log, and whether the target return is reached."""

import threading
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from simmaster.live import Live
from simmaster.spaces.infos import mean_infos, numbers_in

Record = dict[str, Any]
_Result = TypeVar("_Result")
_MOST_UNLOGGED = 50_000
_MOST_SAVED_INFOS = 5000  # They go in a checkpoint's header, which safetensors limits to 100 MB.
_ROUNDS_BEFORE_PASSING = 4
_RARE_SHARE = 0.02
_FINEST = 1 << 1074  # Every float is a whole multiple of one over this.


@dataclass(slots=True)
class _Game(Generic[_Result]):
    number: int
    ends_left: int
    results: list[_Result]
    is_passed: bool = False


class StartOrder(Generic[_Result]):
    """Releases episodes in the order in which they began, so that a recent mean does not favour the short ones.

    Among many environments the first episodes to end are the shortest, so each waits until all that began before it
    have ended too. A game is `ends_per_game` episodes of one environment: one for each of its agents.

    A few games that go on far longer than the rest are passed over, and count when they end. They are under 2 % of
    the games of their time, so a mean moves little, and an episode that never ends does not freeze it.
    """

    def __init__(self, ends_per_game: int = 1) -> None:
        self._ends_per_game, self._begun = ends_per_game, 0
        self._queue: deque[_Game[_Result]] = deque()
        self._playing: dict[Hashable, _Game[_Result]] = {}  # By environment, the oldest first.

    def begin(self, environments: Iterable[Hashable]) -> None:
        """Record that these environments have begun a game, skipping any whose game is already recorded."""
        for environment in environments:
            if environment not in self._playing:
                self._begin(environment)

    def end(self, environment: Hashable, results: list[_Result]) -> list[_Result]:
        """Record an episode's end and its `results`. Return all the results that no earlier game now holds back."""
        if (game := self._playing.get(environment)) is None:
            return results
        game.ends_left -= 1
        if not game.ends_left:
            del self._playing[environment]
            self._begin(environment)
        if game.is_passed:
            return results + self._release()
        game.results += results
        return self._release()

    def forget(self, environments: Iterable[Hashable]) -> list[_Result]:
        """Stop waiting for environments that have been lost. Return the results that they were holding back."""
        for environment in environments:
            if (game := self._playing.pop(environment, None)) is not None:
                game.ends_left = 0
        return self._release()

    def clear(self) -> None:
        self._queue.clear()
        self._playing.clear()

    def live_state(self) -> tuple[int, list[tuple[Any, ...]], dict[Hashable, int]]:
        """Return the number of games begun, each game that matters, and the one that each environment is playing."""
        games = {game.number: game for game in (*self._playing.values(), *self._queue)}.values()
        described = [(game.number, game.ends_left, game.results, game.is_passed) for game in games]
        return self._begun, described, {environment: game.number for environment, game in self._playing.items()}

    def load_live_state(
        self, begun: int, described: Iterable[tuple[Any, ...]], playing: Mapping[Hashable, int]
    ) -> None:
        games = {number: _Game(number, *rest) for number, *rest in sorted(described, key=lambda game: game[0])}
        self._begun, self._queue = begun, deque(game for game in games.values() if not game.is_passed)
        self._playing = {environment: games[number] for environment, number in playing.items()}

    def _begin(self, environment: Hashable) -> None:
        game: _Game[_Result] = _Game(self._begun, self._ends_per_game, [])
        self._playing[environment] = game
        self._queue.append(game)
        self._begun += 1

    def _release(self) -> list[_Result]:
        released = []
        while self._queue and (not self._queue[0].ends_left or self._are_stragglers_rare()):
            (game := self._queue.popleft()).is_passed = True
            released += game.results
        return released

    def _are_stragglers_rare(self) -> bool:
        """Return whether to stop waiting for the oldest games: the queue is long and its older half nearly done."""
        if len(self._queue) < _ROUNDS_BEFORE_PASSING * len(self._playing):
            return False
        half, stragglers = len(self._queue) // 2, 0
        for game in self._playing.values():
            if game.number >= self._queue[0].number + half or stragglers > _RARE_SHARE * half:
                break
            stragglers += not game.is_passed
        return stragglers <= _RARE_SHARE * half


class CountedEpisode(NamedTuple):
    """One episode's return and numeric infos, as they enter its policy's running means."""

    policy: str
    score: float
    info: dict[str, float]

    @classmethod
    def of(cls, policy: str, record: Record) -> "CountedEpisode":
        return cls(policy, float(record["return"]), numbers_in(record["info"]) if "info" in record else {})


class _Window:
    """A policy's latest returns. Their exact sum is kept, so that a mean costs the same for any length."""

    def __init__(self, length: int) -> None:
        self.returns, self.infos = deque[float](maxlen=length), deque[dict[str, float]](maxlen=length)
        self._sum = 0

    @property
    def is_full(self) -> bool:
        return len(self.returns) == self.returns.maxlen

    @property
    def mean(self) -> float | None:
        return self._sum / _FINEST / len(self.returns) if self.returns else None

    def state(self) -> dict[str, Any]:
        return {"return_mean": self.mean, "returns": list(self.returns), "infos": list(self.infos)[-_MOST_SAVED_INFOS:]}

    def add(self, score: float) -> None:
        if self.is_full:
            self._sum -= _exactly(self.returns[0])
        self._sum += _exactly(score)
        self.returns.append(score)


def _exactly(score: float) -> int:
    """Return a score as a whole number of `1 / _FINEST`, so that sums of scores lose nothing."""
    numerator, denominator = score.as_integer_ratio()
    return numerator * _FINEST // denominator


class EpisodeStats(Live):
    """Tracks each policy's recent returns, and queues lines for `episodes.jsonl`. `target` is for `policies[0]`.

    The master's thread adds episodes, and any thread reads. An episode is logged when it ends, and counted in the means
    when `StartOrder` releases it. With `forwards`, counted episodes are also kept for rank 0 to count.
    """

    def __init__(
        self,
        policies: Sequence[str],
        window: int,
        target: float | None = None,
        agents_per_game: int = 1,
        forwards: bool = False,
    ) -> None:
        self.lead = policies[0]
        self.episodes = dict.fromkeys(policies, 0)
        self.reached = False
        """Whether a full window has met the target. Later episodes are left out, so the log ends on that window."""
        self.lead_totals = 0, 0.0
        """The number and the summed return of the leading policy's episodes since the run was last started."""
        self._order = StartOrder[CountedEpisode](agents_per_game)
        self._counted = deque[CountedEpisode](maxlen=None if forwards else 0)
        self._target, self._steps = target, 0
        self._windows = {name: _Window(window) for name in policies}
        self._unlogged: list[Record] = []
        self._lock = threading.RLock()

    def mean(self, policy: str) -> float | None:
        """Return a policy's mean return over its last `window` episodes or fewer, or None if there are none."""
        with self._lock:
            return self._windows[policy].mean

    @property
    def lead_score(self) -> float | None:
        """The first policy's mean return over its last `window` episodes, or None until it has that many."""
        with self._lock:
            return window.mean if (window := self._windows[self.lead]).is_full else None

    def info_means(self, policy: str) -> dict[str, float]:
        """Return the mean of each numeric info entry, over those of the policy's recent episodes that have it."""
        with self._lock:
            infos = list(self._windows[policy].infos)
        return mean_infos(filter(None, infos))

    @property
    def full(self) -> bool:
        """Whether so many records wait to be logged that acting should pause."""
        return len(self._unlogged) >= _MOST_UNLOGGED

    def begin(self, environments: Iterable[Hashable]) -> None:
        self._order.begin(environments)

    def end(self, environment: Hashable, policy: str, record: Record | None) -> None:
        """Log and count an episode that has ended. With `record` None, only stop waiting for it."""
        if record is not None:
            self.log(policy, record)
        self.count(self._order.end(environment, [] if record is None else [CountedEpisode.of(policy, record)]))

    def forget(self, environments: Iterable[Hashable]) -> None:
        self.count(self._order.forget(environments))

    def abandon_games(self) -> None:
        """Stop waiting for the games under way. The episodes behind them never count, as those are the short ones."""
        self._order.clear()

    def log(self, policy: str, record: Record) -> None:
        """Queue a finished episode's line for `episodes.jsonl`."""
        if self.reached:
            return
        with self._lock:  # Another thread logs other ranks' episodes, and the steps must not go back.
            record["steps"] = self._steps = max(self._steps, record["steps"])
            self.episodes[policy] += 1
            self._unlogged.append(record)
            if policy == self.lead:
                self.lead_totals = self.lead_totals[0] + 1, self.lead_totals[1] + record["return"]

    def count(self, scores: Sequence[CountedEpisode]) -> None:
        """Add finished episodes to the mean returns."""
        if self.reached or not scores:
            return
        with self._lock:
            for policy, score, info in scores:
                self._windows[policy].add(score)
                self._windows[policy].infos.append(info)
                self._check_target()
                if self.reached:
                    break
        self._counted += scores

    def take_counted(self) -> list[CountedEpisode]:
        """Return the episodes counted since the last call, for rank 0. Without `forwards` there are none."""
        return [self._counted.popleft() for _ in range(len(self._counted))]

    def take(self) -> list[Record]:
        """Return the episode records logged since the last call."""
        with self._lock:
            records, self._unlogged = self._unlogged, []
        return records

    def take_with_state(self) -> tuple[list[Record], dict[str, dict[str, Any]]]:
        """Return the records logged since the last call, and each policy's matching state for `restore`."""
        with self._lock:
            states = {name: {"episodes": count, **self._windows[name].state()} for name, count in self.episodes.items()}
            return self.take(), states

    def restore(self, policy: str, state: Mapping[str, Any]) -> None:
        """Load a policy's saved episode count, returns and infos, under the present window and target."""
        self.episodes[policy] = state["episodes"]
        for score in state["returns"]:
            self._windows[policy].add(score)
        self._windows[policy].infos.extend(state.get("infos", ()))  # Format 1 has none.
        self._check_target()

    def live_state(self) -> dict[str, Any]:
        """Return what `restore` lacks: the games under way, and the episodes that wait for them."""
        begun, games, playing = self._order.live_state()
        plain = [(number, ends, list(map(tuple, results)), is_passed) for number, ends, results, is_passed in games]
        return {"begun": begun, "games": plain, "playing": playing}

    def load_live_state(self, state: Mapping[str, Any]) -> None:
        games = [
            (n, ends, list(map(CountedEpisode._make, results)), passed) for n, ends, results, passed in state["games"]
        ]
        self._order.load_live_state(state["begun"], games, state["playing"])

    def _check_target(self) -> None:
        if self._target is not None and (score := self.lead_score) is not None:
            self.reached = score >= self._target
