"""`Game`: one interface to PettingZoo's parallel and turn-based (AEC) environments.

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

_MOST_PROBED = 4096  # Any further `possible_agents` are looked at when they appear.


class Turn(NamedTuple):
    """One agent's latest observation and reward. The agent must act, unless it has ended or has no observation."""

    agent: Any
    observation: Any
    reward: Any  # Summed since its last turn.
    terminated: bool
    truncated: bool
    info: Any


class Game(ABC):
    """Adapts one PettingZoo environment to yield `Turn`s. Read each before the next, since arrays may be reused."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.over = False
        self._playing: dict[Any, None] = {}

    def reset(self, **arguments: Any) -> Iterator[Turn]:
        """Reset the environment at once, and return an iterator over the first turns."""
        result = self.env.reset(**arguments)
        self._playing, self.over = {}, False
        if not getattr(self.env, "agents", None):
            raise SimmasterError("it has no `agents` after a reset.")
        return self._first_turns(result)

    @abstractmethod
    def step(self, actions: dict[Any, Any]) -> Iterator[Turn]:
        """Apply the actions of the agents that had to act, and yield the next turns."""

    def spaces_of(self, agent: Any) -> Spaces:
        return Spaces(self.env.observation_space(agent), self.env.action_space(agent))

    def possible_agents(self) -> list[Any]:
        return list(getattr(self.env, "possible_agents", None) or ())[:_MOST_PROBED]

    def known_agents(self) -> list[Agent]:
        """List the possible and the present agents, just after a reset. Agents with equal spaces share one object."""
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
        getattr(self.env, "close", lambda: None)()

    @abstractmethod
    def _first_turns(self, result: Any) -> Iterator[Turn]:
        """Yield the turns after a reset."""


def is_game(env: Any) -> bool:
    """Whether `env` has PettingZoo's interface, whose spaces are methods that take an agent."""
    return callable(getattr(env, "observation_space", None))


def as_game(env: Any) -> Game:
    """Wrap a parallel or turn-based PettingZoo environment as a `Game`."""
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
        """Yield turns until an agent must act. An ended agent yields its last reward, and is stepped with None."""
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
