"""Playing whole games with policies that do not learn."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simmaster.envs.building import AnyGroup
from simmaster.envs.group import Group
from simmaster.envs.multiagent.group import GamesGroup
from simmaster.envs.multiagent.policy_mapping import RANDOM, PolicyMapping
from simmaster.envs.multiagent.seats import rows_that_ask
from simmaster.envs.random_play import RandomPlay
from simmaster.policy.policy import Policy
from simmaster.spaces.infos import mean_infos
from simmaster.spaces.layout import Arrays
from simmaster.wire.messages import FIRST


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


def tally(played: Iterable[Played], mapping: PolicyMapping, policy: str) -> dict[str, Any]:
    """That policy's scores in the order of their games, and their means. With several agents, everyone's follow."""
    games = sorted(played, key=lambda game: game.number)
    names = sorted(mapping.spaces, key=lambda name: name != policy)
    each = {name: _tally([game.policies[name] for game in games if name in game.policies]) for name in names}
    if not mapping.several:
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


EVAL_INCARNATION = 1 << 32
"""No simulator has this one, so no training episode shares an evaluation's seeds."""
_SUSPICIOUS_STEPS = 100_000
_log = logging.getLogger("simmaster")
_Records = list[list[Any]]
"""[role, agent, return, length, info] for each of one game's episodes."""


def play(
    policies: Mapping[str, Policy],
    group: AnyGroup,
    episodes: int,
    seed: int,
    greedy: bool,
    max_steps: int | None = None,
) -> Iterator[Played]:
    """Each game as it ends.

    Of n environments, the i-th plays numbers i, i + n, i + 2n… Taking whichever games ended first
    would favour the short ones. A game of `max_steps` is scored as it stands, and is its environment's last.
    """
    rng = np.random.default_rng(seed)
    players = {name: _Player(policy, None if greedy else rng) for name, policy in policies.items()}
    games = _Several(group, players, rng) if isinstance(group, GamesGroup) else _One(group, players)
    numbers, waited = np.arange(group.size), 0
    while (numbers < episodes).any():
        waited += 1
        for row, records in games.step():
            if numbers[row] < episodes:
                yield _played(int(numbers[row]), records)
                numbers[row], waited = numbers[row] + group.size, 0
        if max_steps is not None and group.steps >= max_steps:
            for row in np.flatnonzero(numbers < episodes).tolist():
                steps, records = games.so_far(row)
                if steps >= max_steps:
                    yield _played(int(numbers[row]), records)
                    if numbers[row] + group.size < episodes:
                        _log.warning("an episode reached eval.max_steps, so fewer than eval.episodes are played.")
                    numbers[row] = episodes
        elif max_steps is None and waited == _SUSPICIOUS_STEPS:
            _log.warning(
                "an episode has lasted %s steps. If it cannot end, add gymnasium.wrappers:TimeLimit to env.wrappers.",
                f"{waited:,}",
            )


class _Player:
    """A policy, and its recurrent state for each client."""

    def __init__(self, policy: Policy, rng: np.random.Generator | None) -> None:
        self._policy, self._rng = policy, rng
        self._state = np.zeros((0, policy.state_size), np.float32)

    def act(self, rows: Mapping[str, Any], clients: Any) -> Arrays:
        policy = self._policy
        if (missing := clients.max() + 1 - len(self._state)) > 0:
            self._state = np.pad(self._state, ((0, missing), (0, 0)))
        self._state[clients[rows["flags"] & FIRST > 0]] = 0
        prediction = policy.predict(rows["observation"], self._state[clients], rows.get("action_mask"), self._rng)
        self._state[clients] = prediction.state
        return prediction.env_action


class _One:
    def __init__(self, group: Group, players: Mapping[str, _Player]) -> None:
        self._group, [(self._name, self._player)], self._fields = group, players.items(), group.reset()

    def step(self) -> Iterator[tuple[int, _Records]]:
        self._fields = self._group.step(self._player.act(self._fields, np.arange(self._group.size)))
        for row, score, length, *info in self._fields.get("episodes", ()):
            yield row, [[self._name, None, score, length, info[0] if info else {}]]

    def so_far(self, row: int) -> tuple[int, _Records]:
        score, length = (column[row].item() for column in self._group.so_far())
        return length, [[self._name, None, score, length, {}]]


class _Several:
    def __init__(self, group: GamesGroup, players: Mapping[str, _Player], rng: np.random.Generator) -> None:
        self._group, self._players = group, players
        self._random = {role: RandomPlay(spaces, rng) for role, spaces in group.mapping.roles.items() if RANDOM in role}
        self._records: dict[int, _Records] = defaultdict(list)
        self._take(group.reset())

    def step(self) -> Iterator[tuple[int, _Records]]:
        actions = {}
        for role, fields in self._roles.items():
            if len((rows := rows_that_ask(fields))["flags"]):
                clients = rows["seat"] * self._group.size + rows["environment"]
                actions[role] = (
                    self._random[role].act(rows) if RANDOM in role else self._players[role].act(rows, clients)
                )
        self._take(self._group.step(actions))
        return ((row, self._records.pop(row, [])) for row in self._group.finished)

    def so_far(self, row: int) -> tuple[int, _Records]:
        steps, under_way = self._group.so_far(row)
        return steps, [*self._records[row], *(record[1:] for record in under_way)]

    def _take(self, fields: Mapping[str, Any]) -> None:
        self._roles = fields["roles"]
        for row, *record in fields["episodes"]:
            self._records[row].append(record)


def _played(number: int, records: _Records) -> Played:
    """A policy's score is the mean of its agents'."""
    scores, agents = {}, defaultdict[str, float](float)
    for role in dict.fromkeys(role for role, *_ in records if RANDOM not in role):
        _, _, returns, lengths, infos = zip(*(record for record in records if record[0] == role), strict=True)
        scores[role] = Score(statistics.fmean(returns), max(lengths), mean_infos(infos))
    for _, agent, score, *_ in records:
        if agent is not None:
            agents[agent] += score
    return Played(number, scores, dict(agents))
