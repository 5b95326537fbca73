"""`GamesGroup`: stepping a batch of multi-agent environments, and batching their agents' turns by policy.

A *seat* is a numbered slot in an environment, which an agent holds until its episode ends. For *roles*, see
`policy_mapping`.
"""

import copy
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simmaster.config.signatures import takes
from simmaster.envs.base import as_fault, as_reward, naming_faults
from simmaster.envs.bookmarks import Bookmarks
from simmaster.envs.group import Experiment, ScoredEpisode
from simmaster.envs.multiagent.pettingzoo import Game, Turn
from simmaster.envs.multiagent.policy_mapping import Agent, PolicyMapping, SelfPlayDraw
from simmaster.envs.multiagent.seat_rows import SeatRows
from simmaster.envs.saved_states import SavedStates
from simmaster.envs.seeding import seed_globals
from simmaster.errors import FatalError, SimmasterError
from simmaster.launch.bootstrap import close_all
from simmaster.spaces.infos import InfoColumns, numbers_in
from simmaster.spaces.layout import Arrays, RowError
from simmaster.wire.messages import MAX_REWARD, Seats, asking
from simmaster.wire.tapes import ActionRecords, Tape

_MOST_REMEMBERED = 4096  # Bounds what is kept by agent, since names may never repeat.
_MOST_EMPTY_GAMES = 100


class GamesStep(NamedTuple):
    """One step's results: a batch per role of the agents that must act or have ended, and the finished episodes."""

    roles: dict[str, Seats]
    episodes: list[ScoredEpisode]


@dataclass(slots=True)
class _Agent:
    """An agent whose episode is under way. It gets a seat (a slot number) when it first has to act."""

    role: str
    seat: int | None = None
    reward: float = 0.0  # Summed since the agent's last action.
    score: float = 0.0
    length: int = 0


@dataclass
class _Table:
    """One multi-agent environment, its agents' seats (slot numbers) and the state of its current game."""

    game: Game
    seed: int
    rng: np.random.Generator = field(init=False)
    game_id: int = 0  # Random: see `Seats.game`.
    draw: SelfPlayDraw = field(init=False)
    steps: int = 0
    latecomers: set[tuple[str, str]] = field(default_factory=set)
    """The self-playing agents that joined the game after its start, with their policies."""
    players: dict[Any, _Agent] = field(default_factory=dict)
    actions: dict[Any, Any] = field(default_factory=dict)
    """An entry for each agent that must act, in the environment's order."""
    seat_roles: list[str] = field(default_factory=list)
    free: dict[str, list[int]] = field(default_factory=dict)  # A heap of each role's free seats.


class GamesGroup:
    """Steps the multi-agent environments with these run-wide `numbers` as one batch."""

    fixed_size, is_vector, observation_clip = None, False, None

    def __init__(
        self,
        experiment: Experiment,
        numbers: Sequence[int],
        games: Sequence[Game],
        seeds: Sequence[int],
        pulse: Callable[[], None],
    ) -> None:
        self.size, self.steps = len(games), 0
        self.finished: list[int] = []
        """The places of the games that ended in the last step."""
        self._experiment, self._numbers, self._pulse = experiment, numbers, pulse
        self._tables = [_Table(game, seed) for game, seed in zip(games, seeds, strict=True)]
        self.saved_states = SavedStates([game.env for game in games])
        self._asking: dict[str, list[tuple[int, Any]]] = {}  # By role: a place and an agent for each action.
        self._episodes: list[ScoredEpisode] = []
        self._policies: dict[Any, str] = {}
        self._params: dict[str, Any] = {}
        self.set_mapping(experiment.mapping or PolicyMapping({}))
        self._bookmarks = Bookmarks([game.env for game in games], seeds) if experiment.is_exact else None

    @property
    def shared_spaces(self) -> Sequence[Any]:
        game = self._tables[0].game
        return [space for agent in game.possible_agents() for space in game.spaces_of(agent)]

    def known_agents(self) -> list[Agent]:
        """Reset the first environment and list its agents. This needs no policy mapping."""
        with naming_faults(self._numbers, self.steps), as_fault("reset", 0):
            self._seeded_reset(self._tables[0])
            return self._tables[0].game.known_agents()

    def set_mapping(self, mapping: PolicyMapping) -> None:
        """Set which policy plays which agent. Call it before the first reset if the `Experiment` had no mapping."""
        self.mapping, infos = mapping, InfoColumns(self._experiment.info_keys)
        self._rows = {role: SeatRows(spaces, infos) for role, spaces in mapping.roles.items()}
        if self._experiment.is_exact:
            self._records = ActionRecords(mapping.roles)

    def reset(self) -> GamesStep:
        """Start a new game in every environment, and forget those under way."""
        self.steps = 0
        with naming_faults(self._numbers, self.steps):
            self._clear()
            for place, table in enumerate(self._tables):
                table.latecomers = set()
                self._restart(place)
            return self._to_step()

    def step(self, action: Mapping[str, Arrays]) -> GamesStep:
        """Apply the waiting agents' actions, batched by role, and step each game until an agent must act again."""
        for role, waiting in self._asking.items():
            for row, (place, agent) in enumerate(waiting):
                self._tables[place].actions[agent] = self._rows[role].actions.read(action[role], row)
        return self._step_all()

    def set_params(self, params: dict[str, Any]) -> None:
        if params and not takes(self._tables[0].game.env.reset, "options"):
            raise FatalError("to be given params, an environment needs reset(self, seed=None, options=None).")
        self._params = params or self._params

    def under_way(self, place: int) -> tuple[int, list[ScoredEpisode]]:
        """Return the steps so far of the game at index `place`, and its agents' unfinished episodes."""
        table = self._tables[place]
        return table.steps, [_episode(place, agent, player, None) for agent, player in table.players.items()]

    def close(self) -> None:
        tables, self._tables = self._tables, []
        close_all(table.game for table in tables)

    # For deterministic runs. Each method does what `Group`'s does.

    def take_bookmarks(self) -> dict[int, bytes]:
        return {} if self._bookmarks is None else self._bookmarks.take()

    def returns_so_far(self) -> bytes:
        if self._bookmarks is None:
            return b""
        return np.array([sum(each.score for each in table.players.values()) for table in self._tables], float).tobytes()

    def drop_bookmarks(self, seeds: Sequence[int]) -> None:
        self._bookmarks = None
        for table, seed in zip(self._tables, seeds, strict=True):
            table.seed = seed

    def replay(self, tapes: Sequence[Tape]) -> GamesStep:
        assert self._bookmarks is not None
        with naming_faults(self._numbers, self.steps):
            for place, (table, tape) in enumerate(zip(self._tables, tapes, strict=True)):
                if tape.bookmark:
                    table.latecomers, table.seat_roles = self._bookmarks.load(place, tape.bookmark)
                    table.seed = self._bookmarks.seeds[place]
                    self._drop_rows(place)
                    self._restart(place)
                records = self._records.split(tape.actions)
                while len(records):
                    records = self._give_actions(place, records)
                    self._drop_rows(place)
                    self._step_game(place)
                    self._play_on(place)
            self._episodes = []
            return self._to_step()

    def replay_step(self, actions: Sequence[bytes]) -> GamesStep:
        for place, records in enumerate(actions):
            self._give_actions(place, self._records.split(records))
        return self._step_all()

    def _give_actions(self, place: int, records: NDArray[np.void]) -> NDArray[np.void]:
        """Give a game's waiting agents the first of these recorded actions, and return the rest."""
        table = self._tables[place]
        by_seat: dict[int | None, int] = {
            self._records.seat_of(each): at for at, each in enumerate(records[: len(table.actions)])
        }
        for agent in table.actions:
            player = table.players[agent]
            if (at := by_seat.get(player.seat)) is None:
                raise SimmasterError(f"environment {self._numbers[place]} had other agents act in a replayed game.")
            action = self._records.decode(player.role, records[at : at + 1])
            table.actions[agent] = self._rows[player.role].actions.read(action, 0)
        return records[len(by_seat) :]

    def _drop_rows(self, place: int) -> None:
        for rows in self._rows.values():
            rows.drop(place)

    def _step_all(self) -> GamesStep:
        self.steps += 1
        with naming_faults(self._numbers, self.steps):
            self._clear()
            for place in range(self.size):
                self._step_game(place)
                self._play_on(place)
            return self._to_step()

    def _restart(self, place: int) -> None:
        """Free all of an environment's seats, and begin a game from its seed."""
        table = self._tables[place]
        table.players, table.actions, table.free = {}, {}, defaultdict(list)
        for seat, role in enumerate(table.seat_roles):
            table.free[role].append(seat)
        with as_fault("reset", place):
            self._begin_game(place, self._seeded_reset(table))
        self._play_on(place)

    def _clear(self) -> None:
        self._episodes, self.finished = [], []
        for rows in self._rows.values():
            rows.clear()

    def _seeded_reset(self, table: _Table) -> Iterator[Turn]:
        """Reset a game, first seeding its spaces and the global generators, which some games draw from."""
        table.rng = np.random.default_rng([table.seed, 2])
        seed_globals(table.seed, 1)
        for index, agent in enumerate(table.game.possible_agents()):
            for offset, space in enumerate(table.game.spaces_of(agent), 1):
                space.seed(table.seed + 2 * index + offset)
        return table.game.reset(seed=table.seed, **self._options())

    def _options(self) -> dict[str, Any]:
        return {"options": copy.deepcopy(self._params)} if self._params else {}

    def _begin_game(self, place: int, turns: Iterator[Turn]) -> None:
        table = self._tables[place]
        expected = table.latecomers | {(str(agent), self._policy_of(table, agent)) for agent in table.game.env.agents}
        table.draw, table.game_id = self.mapping.draw(expected, table.rng), int(table.rng.integers(2**63))
        table.steps, table.latecomers = 0, set()
        for turn in turns:
            self._take_turn(place, turn)
        self._pulse()

    def _step_game(self, place: int) -> None:
        table = self._tables[place]
        actions, table.actions = table.actions, {}
        table.steps += 1
        for agent in actions:
            table.players[agent].length += 1
        with as_fault("step", place):
            for turn in table.game.step(actions):
                self._take_turn(place, turn)
        if actions:  # An endless game in which nobody acts must run into the time limit.
            self._pulse()

    def _play_on(self, place: int) -> None:
        """Step one environment until somebody must act, starting new games as needed."""
        table, games = self._tables[place], 0
        while not table.actions:
            if not table.game.over:
                self._step_game(place)
                continue
            with as_fault("reset", place):
                if (games := games + 1) > _MOST_EMPTY_GAMES:
                    raise SimmasterError(f"{_MOST_EMPTY_GAMES} games in a row ended before any agent had to act.")
                if games == 1:
                    self.finished.append(place)
                self.saved_states.note(place)
                if self._bookmarks is None:
                    self._begin_game(place, table.game.reset(**self._options()))
                else:
                    self._bookmarks.begin_episode(place, (table.latecomers, table.seat_roles))
                    table.seed = self._bookmarks.seeds[place]
                    self._begin_game(place, self._seeded_reset(table))

    def _take_turn(self, place: int, turn: Turn) -> None:
        table, agent = self._tables[place], turn.agent
        if (player := table.players.get(agent)) is None:
            policy = self._policy_of(table, agent)
            player = table.players[agent] = _Agent(self.mapping.role_of(str(agent), policy, table.draw))
            if table.steps and policy in self.mapping.self_play and len(table.latecomers) < _MOST_REMEMBERED:
                table.latecomers.add((str(agent), policy))
        try:
            self._add_reward(player, as_reward(turn.reward))
            if turn.terminated or turn.truncated:
                self._episodes.append(_episode(place, agent, table.players.pop(agent), turn.info))
                if player.seat is not None:
                    self._write_row(place, player, turn)
                    heapq.heappush(table.free[player.role], player.seat)
            elif turn.observation is not None:
                table.actions[agent] = None
                self._write_row(place, player, turn)
        except SimmasterError as error:
            raise SimmasterError(f"for the agent {agent!r}, {error}") from None

    def _add_reward(self, player: _Agent, reward: float) -> None:
        player.score += reward
        player.reward += float(np.sign(reward)) if self._experiment.clip_rewards else reward
        if not (abs(reward) <= MAX_REWARD and abs(player.reward) <= MAX_REWARD):
            raise SimmasterError(f"the reward is not finite, or is beyond ±{MAX_REWARD:g}: {reward}")

    def _write_row(self, place: int, player: _Agent, turn: Turn) -> None:
        table, reward = self._tables[place], None if player.seat is None else player.reward
        if player.seat is None:
            if not (free := table.free[player.role]):
                free.append(len(table.seat_roles))
                table.seat_roles.append(player.role)
            player.seat = heapq.heappop(free)
        self._rows[player.role].write((place, player.seat), table.game_id, turn, reward)
        player.reward = 0.0

    def _policy_of(self, table: _Table, agent: Any) -> str:
        if agent not in self._policies:
            if len(self._policies) >= _MOST_REMEMBERED:
                self._policies.clear()
            spaces = table.game.spaces_of(agent)
            try:
                self._policies[agent] = self.mapping.policy_of(str(agent), spaces)
            except SimmasterError as error:
                raise FatalError(str(error)) from None
        return self._policies[agent]

    def _to_step(self) -> GamesStep:
        roles, self._asking = {}, {}
        for role, rows in self._rows.items():
            if not (seated := [(place, agent) for (place, _), agent in zip(rows.seats, rows.agents, strict=True)]):
                continue
            try:
                roles[role] = rows.build()
            except RowError as error:
                place, agent = seated[error.row]
                raise RowError(place, f"for the agent {agent!r}, {error}") from None
            self._asking[role] = [seated[row] for row in asking(roles[role].flags).nonzero()[0].tolist()]
        return GamesStep(roles, self._episodes)


def _episode(place: int, agent: Any, player: _Agent, info: object) -> ScoredEpisode:
    return ScoredEpisode(place, player.score, player.length, numbers_in(info), player.role, str(agent))
