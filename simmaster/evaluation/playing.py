"""`play`: the episode loop that periodic evaluation and `simmaster eval` share, and the summary of its scores."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simmaster.envs.building import AnyGroup
from simmaster.envs.group import Group, GroupStep, ScoredEpisode, mask_of
from simmaster.envs.multiagent.group import GamesGroup, GamesStep
from simmaster.envs.multiagent.policy_mapping import RANDOM, PolicyMapping
from simmaster.envs.multiagent.seat_rows import rows_that_ask
from simmaster.envs.random_play import RandomPlay
from simmaster.policy.policy import Policy
from simmaster.spaces.infos import mean_infos
from simmaster.spaces.layout import Arrays
from simmaster.wire.messages import FIRST, Rows

EVAL_INCARNATION = 1 << 32
"""No simulator has this incarnation, so no training episode shares an evaluation's seeds."""
OnStep = Callable[[Arrays, GroupStep], None]
_SUSPICIOUS_STEPS = 100_000
_log = logging.getLogger("simmaster")


class Score(NamedTuple):
    """A policy's result in one game."""

    score: float
    length: int
    info: dict[str, float]


class Played(NamedTuple):
    """The scores of one finished game: by policy and, if there are several agents, by agent."""

    number: int
    policies: dict[str, Score]
    agents: dict[str, float]


def summarise_scores(played: Iterable[Played], mapping: PolicyMapping, policy: str) -> dict[str, Any]:
    """Return `policy`'s returns and lengths in game order, with statistics. If multi-agent, add the others' too."""
    games = sorted(played, key=lambda game: game.number)
    names = sorted(mapping.spaces, key=lambda name: name != policy)
    each = {name: _summarise([game.policies[name] for game in games if name in game.policies]) for name in names}
    if not mapping.several:
        return each[policy]
    agents = dict(sorted(mean_infos(game.agents for game in games).items()))
    return {**each[policy], "policy": policy, "policies": each, "agents": agents}


def _summarise(scores: Sequence[Score]) -> dict[str, Any]:
    returns = [each.score for each in scores]
    return {
        "return_mean": statistics.fmean(returns) if returns else None,
        "return_std": statistics.pstdev(returns) if returns else None,
        "returns": returns,
        "lengths": [each.length for each in scores],
        "info": mean_infos(each.info for each in scores),
    }


def play(
    policies: Mapping[str, Policy],
    group: AnyGroup,
    episodes: int,
    seed: int,
    greedy: bool,
    max_steps: int | None = None,
    on_step: OnStep | None = None,
) -> Iterator[Played]:
    """Play `episodes` games in the environments of `group`, and yield each game's scores as it ends.

    Of n environments, the i-th plays games i, i + n, i + 2n… Taking whichever games ended first would favour
    short ones. A game that reaches `max_steps` is scored as it stands, and is its environment's last.
    With one agent, `on_step` is given each step's actions and results. The first are a reset's, with no actions.
    """
    rng = np.random.default_rng(seed)
    players = {name: _Player(policy, None if greedy else rng) for name, policy in policies.items()}
    games = _MultiAgent(group, players, rng) if isinstance(group, GamesGroup) else _SingleAgent(group, players, on_step)
    numbers, waited = np.arange(group.size), 0
    if isinstance(group, Group) and not group.restarts_episodes:
        numbers -= group.size  # The episodes that are under way do not count.
    while (numbers < episodes).any():
        waited += 1
        for row, ended in games.step():
            if numbers[row] < episodes:
                if numbers[row] >= 0:
                    yield _played(int(numbers[row]), ended)
                numbers[row], waited = numbers[row] + group.size, 0
        if max_steps is not None and group.steps >= max_steps:
            for row in np.flatnonzero(numbers < episodes).tolist():
                steps, ended = games.under_way(row)
                if steps >= max_steps:
                    number = int(numbers[row] if numbers[row] >= 0 else row)  # One that was under way stands in.
                    if number < episodes:
                        yield _played(number, ended)
                    if number + group.size < episodes:
                        _log.warning("an episode reached eval.max_steps, so fewer than eval.episodes are played.")
                    numbers[row] = episodes
        elif max_steps is None and waited == _SUSPICIOUS_STEPS:
            _log.warning(
                "an episode has lasted %s steps. If it cannot end, add gymnasium.wrappers:TimeLimit to env.wrappers.",
                f"{waited:,}",
            )


class _Player:
    """A policy, and its recurrent state for each agent that it plays."""

    def __init__(self, policy: Policy, rng: np.random.Generator | None) -> None:
        self._policy, self._rng = policy, rng
        self._state = np.zeros((0, policy.state_size), np.float32)

    def act(self, rows: Rows, clients: Any) -> Arrays:
        if (missing := clients.max() + 1 - len(self._state)) > 0:
            self._state = np.pad(self._state, ((0, missing), (0, 0)))
        self._state[clients[rows.flags & FIRST > 0]] = 0
        prediction = self._policy.predict(rows.observation, self._state[clients], mask_of(rows), self._rng)
        self._state[clients] = prediction.state
        return prediction.env_action


class _SingleAgent:
    """Plays a `Group` with one policy. `step` returns (environment index, episodes) for each game that ended."""

    def __init__(self, group: Group, players: Mapping[str, _Player], on_step: OnStep | None) -> None:
        [(self._name, self._player)] = players.items()
        self._group, self._on_step = group, on_step or (lambda action, step: None)
        self._on_step({}, first := group.reset())
        self._rows = first.rows

    def step(self) -> list[tuple[int, list[ScoredEpisode]]]:
        action = self._player.act(self._rows, np.arange(self._group.size))
        self._on_step(action, step := self._group.step(action))
        self._rows, episodes = step
        return [(episode.place, [episode._replace(role=self._name)]) for episode in episodes]

    def under_way(self, place: int) -> tuple[int, list[ScoredEpisode]]:
        episode = self._group.under_way(place)
        return episode.length, [episode._replace(role=self._name)]


class _MultiAgent:
    """Plays a `GamesGroup`, and holds each agent's episode until its game ends."""

    def __init__(self, group: GamesGroup, players: Mapping[str, _Player], rng: np.random.Generator) -> None:
        self._group, self._players = group, players
        self._random = {role: RandomPlay(spaces, rng) for role, spaces in group.mapping.roles.items() if RANDOM in role}
        self._ended: dict[int, list[ScoredEpisode]] = defaultdict(list)
        self._keep(group.reset())

    def step(self) -> list[tuple[int, list[ScoredEpisode]]]:
        actions = {}
        for role, seats in self._roles.items():
            if not len((rows := rows_that_ask(seats)).flags):
                continue
            clients = rows.seat * self._group.size + rows.environment
            actions[role] = self._random[role].act(rows) if RANDOM in role else self._players[role].act(rows, clients)
        self._keep(self._group.step(actions))
        return [(place, self._ended.pop(place, [])) for place in self._group.finished]

    def under_way(self, place: int) -> tuple[int, list[ScoredEpisode]]:
        steps, episodes = self._group.under_way(place)
        return steps, self._ended[place] + episodes

    def _keep(self, step: GamesStep) -> None:
        self._roles = step.roles
        for episode in step.episodes:
            self._ended[episode.place].append(episode)


def _played(number: int, episodes: Sequence[ScoredEpisode]) -> Played:
    """Score one game from its agents' episodes. A policy's score is the mean of its agents'."""
    scores, agents = {}, defaultdict[str, float](float)
    for role in dict.fromkeys(each.role for each in episodes if RANDOM not in each.role):
        _, returns, lengths, infos, *_ = zip(*(each for each in episodes if each.role == role), strict=True)
        scores[role] = Score(statistics.fmean(returns), max(lengths), mean_infos(infos))
    for each in episodes:
        if each.agent is not None:
            agents[each.agent] += each.score
    return Played(number, scores, dict(agents))
