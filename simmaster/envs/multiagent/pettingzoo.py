"""PettingZoo's two interfaces as one: actions in, and out come the turns of agents who must act or have ended.

An environment is known by its methods, so PettingZoo itself is never imported here.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from simmaster.envs.base import supported_spaces
from simmaster.envs.multiagent.policy_mapping import Agent
from simmaster.envs.old_gym import modern_reset
from simmaster.errors import SimmasterError, brief
from simmaster.spaces.description import SpaceError, Spaces

_MOST_SURVEYED = 4096  # Any further `possible_agents` are looked at when they appear.


class Turn(NamedTuple):
    """What one agent has come to. It must act, unless it has ended or has no observation."""

    agent: Any
    observation: Any
    reward: Any
    """Since its last turn."""
    terminated: bool
    truncated: bool
    info: Any


class Game(ABC):
    """One environment. Each turn must be used before the next is taken, since its arrays may be reused."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.over = False
        self._playing: dict[Any, None] = {}

    def reset(self, **arguments: Any) -> Iterator[Turn]:
        """Begin a game at once, and give its first turns."""
        result = self.env.reset(**arguments)
        self._playing, self.over = {}, False
        if not getattr(self.env, "agents", None):
            raise SimmasterError("it has no `agents` after a reset.")
        return self._first_turns(result)

    @abstractmethod
    def step(self, actions: dict[Any, Any]) -> Iterator[Turn]:
        """Take the actions of all who had to act."""

    def spaces_of(self, agent: Any) -> Spaces:
        """As the environment has them."""
        return Spaces(self.env.observation_space(agent), self.env.action_space(agent))

    def possible_agents(self) -> list[Any]:
        """As far as the environment lists them."""
        return list(getattr(self.env, "possible_agents", None) or ())[:_MOST_SURVEYED]

    def survey(self) -> list[Agent]:
        """The agents that are known just after a reset. Equal spaces are one object."""
        starters, agents = dict.fromkeys(self.env.agents), []
        kinds: dict[str, Spaces] = {}
        for agent in dict.fromkeys(self.possible_agents()) | starters:
            try:
                description = supported_spaces(*self.spaces_of(agent)).describe()
            except SpaceError as error:
                raise SpaceError(f"for the agent {agent!r}, {str(error).partition('. ')[0]}.") from None
            if (key := repr(description)) not in kinds:
                spaces = Spaces.build(description)
                kinds[key] = next((kind for kind in kinds.values() if kind == spaces), spaces)
            agents.append(Agent(str(agent), kinds[key], agent in starters))
        return agents

    def close(self) -> None:
        """Close the environment."""
        getattr(self.env, "close", lambda: None)()

    @abstractmethod
    def _first_turns(self, result: Any) -> Iterator[Turn]:
        """`result` is the reset's."""


def is_game(env: Any) -> bool:
    """Whether it has PettingZoo's interface, whose spaces are methods that take an agent."""
    return callable(getattr(env, "observation_space", None))


def as_game(env: Any) -> Game:
    """The adapter that it needs."""
    return _TurnBased(env) if hasattr(env, "last") else _Parallel(env)


class _Parallel(Game):
    def step(self, actions: dict[Any, Any]) -> Iterator[Turn]:
        return self._turns(self.env.step(actions))

    def _first_turns(self, result: Any) -> Iterator[Turn]:
        observations, infos = modern_reset(result)
        return self._turns((observations, {}, {}, {}, infos))

    def _turns(self, result: Any) -> Iterator[Turn]:
        if not isinstance(result, tuple | list) or len(result) != 5 or not all(isinstance(r, Mapping) for r in result):
            raise SimmasterError(
                f"it returned {brief(result)}, but a parallel environment gives dicts by agent: (observations, infos) "
                "from reset, and (observations, rewards, terminations, truncations, infos) from step."
            )
        observations, rewards, terminations, truncations, infos = result
        present = dict.fromkeys(self.env.agents)
        for agent in self._playing | present:
            truncated = bool(truncations.get(agent))
            terminated = bool(terminations.get(agent)) or (agent not in present and not truncated)
            if not (terminated or truncated):
                self._playing[agent] = None
            if agent in self._playing:
                if terminated or truncated:
                    del self._playing[agent]
                seen, reward = observations.get(agent), rewards.get(agent, 0.0)
                yield Turn(agent, seen, reward, terminated, truncated, infos.get(agent))
        self.over = not self._playing


class _TurnBased(Game):
    def step(self, actions: dict[Any, Any]) -> Iterator[Turn]:
        [action] = actions.values()
        self.env.step(action)
        return self._turns()

    def _first_turns(self, result: Any) -> Iterator[Turn]:
        self._ended: set[Any] = set()
        return self._turns()

    def _turns(self) -> Iterator[Turn]:
        """An agent that has ended gets one more turn, to learn of its last reward, and must pass."""
        env, passed, asking = self.env, set(), None
        while asking is None and not self._ended.issuperset(env.agents):
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            turn = Turn(agent, observation, reward, bool(terminated), bool(truncated), info)
            if not (terminated or truncated):
                if observation is None:
                    raise SimmasterError(f"it is the turn of the agent {agent!r}, but its observation is None.")
                self._playing[agent], asking = None, turn
                self._ended.discard(agent)
                continue
            if agent in passed:
                raise SimmasterError(f"the agent {agent!r} has ended but stays selected. Call _was_dead_step in step.")
            if agent not in self._ended:
                self._playing.pop(agent, None)
                yield turn
            passed.add(agent)
            self._ended.add(agent)
            env.step(None)
        self._ended.intersection_update(present := set(env.agents))
        for agent in [agent for agent in self._playing if agent not in present]:  # It left with no last turn.
            del self._playing[agent]
            yield Turn(agent, None, 0.0, True, False, None)
        if asking is not None:
            yield asking
        self.over = asking is None
