"""The results of an evaluation."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from simmaster.simulators.cast import Cast
from simmaster.wire.infos import mean_infos


class Score(NamedTuple):
    """One policy's, in one game."""

    score: float
    length: int
    info: dict[str, float]


class Played(NamedTuple):
    """One whole game."""

    number: int
    policies: dict[str, Score]
    """Those that took part."""
    agents: dict[str, float]
    """Each one's return, if the environment has several."""


def tally(played: Iterable[Played], cast: Cast, policy: str) -> dict[str, Any]:
    """That policy's scores in the order of their games, and their means. With several agents, everyone's follow."""
    games = sorted(played, key=lambda game: game.number)
    names = sorted(cast.spaces, key=lambda name: name != policy)
    each = {name: _tally([game.policies[name] for game in games if name in game.policies]) for name in names}
    if not cast.several:
        return each[policy]
    agents = dict(sorted(mean_infos(game.agents for game in games).items()))
    return {**each[policy], "policy": policy, "policies": each, "agents": agents}


def _tally(scores: Sequence[Score]) -> dict[str, Any]:
    returns = [each.score for each in scores]
    return {
        "return_mean": statistics.fmean(returns) if returns else None,
        "return_std": statistics.pstdev(returns) if returns else None,
        "returns": returns,
        "lengths": [each.length for each in scores],
        "info": mean_infos(each.info for each in scores),
    }
