"""Counting episodes in the order in which they began, so that a recent mean does not favour the short ones.

Among many environments the first episodes to end are the shortest. So one that has ended waits here until all
that began before it have ended too.
"""

from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

_Result = TypeVar("_Result")
_ROUNDS_BEFORE_PASSING = 4
_RARE_SHARE = 0.02


@dataclass(slots=True)
class _Game(Generic[_Result]):
    number: int
    ends_left: int
    results: list[_Result] = field(default_factory=list)
    is_passed: bool = False


class StartOrder(Generic[_Result]):
    """A game is `ends_per_game` episodes of one environment: one for each of its agents.

    A few games that go on far longer than the rest are passed over, and count when they end. They are under 2 % of
    the games of their time, so a mean moves little, and an episode that never ends does not freeze it.
    """

    def __init__(self, ends_per_game: int = 1) -> None:
        self._ends_per_game, self._begun = ends_per_game, 0
        self._queue: deque[_Game[_Result]] = deque()
        self._playing: dict[Hashable, _Game[_Result]] = {}  # By environment, the oldest first.

    def begin(self, environments: Iterable[Hashable]) -> None:
        """Note that these environments are playing, unless that is known."""
        for environment in environments:
            if environment not in self._playing:
                self._playing[environment] = game = _Game[_Result](self._begun, self._ends_per_game)
                self._queue.append(game)
                self._begun += 1

    def end(self, environment: Hashable, results: list[_Result]) -> list[_Result]:
        """Note that an episode has ended with these results, if any. Gives the results that count from now on."""
        if (game := self._playing.get(environment)) is None:
            return results
        game.ends_left -= 1
        if not game.ends_left:
            del self._playing[environment]
            self.begin([environment])
        if game.is_passed:
            return results + self._release()
        game.results += results
        return self._release()

    def forget(self, environments: Iterable[Hashable]) -> list[_Result]:
        """Stop waiting for environments that have been lost. Gives the results that they were holding back."""
        for environment in environments:
            if (game := self._playing.pop(environment, None)) is not None:
                game.ends_left = 0
        return self._release()

    def _release(self) -> list[_Result]:
        released = []
        while self._queue and (not self._queue[0].ends_left or self._are_stragglers_rare()):
            (game := self._queue.popleft()).is_passed = True
            released += game.results
        return released

    def _are_stragglers_rare(self) -> bool:
        """Whether the queue is long, and next to none of its older half are still playing."""
        if len(self._queue) < _ROUNDS_BEFORE_PASSING * len(self._playing):
            return False
        half, stragglers = len(self._queue) // 2, 0
        for game in self._playing.values():
            if game.number >= self._queue[0].number + half or stragglers > _RARE_SHARE * half:
                break
            stragglers += not game.is_passed
        return stragglers <= _RARE_SHARE * half
