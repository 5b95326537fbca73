"""`PolicyMapping`: which policy plays which agent, including self-play and random opponents.

A *role* says who chooses an agent's actions: a policy (`name`), its past snapshots (`name:past`), or `name:random`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from simmaster.config.policies import entry_for
from simmaster.config.schema import DEFAULT_POLICY, MAX_CLIENTS, Config, SelfPlayConfig
from simmaster.errors import ConfigError, SimmasterError, brief, suggest
from simmaster.spaces.description import Spaces

PAST, RANDOM = ":past", ":random"
"""The suffixes of a policy's name in its other roles."""
_MOST_SHOWN = 4


class Agent(NamedTuple):
    """An agent that an environment is known to have. It `starts` if it is there when a game begins."""

    name: str
    spaces: Spaces
    starts: bool


class SelfPlayDraw(NamedTuple):
    """Self-play's random choices for one game: which side learns, and whether its opponents are past snapshots."""

    learner: tuple[str, str] | None
    """The side that is never played by a snapshot."""
    chance: float
    """A draw from 0 to 1. Below `self_play.latest`, the other sides have the latest weights too."""


@dataclass(frozen=True)
class PolicyMapping:
    """A run's policies, and the rules that give each agent to one. It is picklable."""

    spaces: Mapping[str, Spaces]
    """Each policy's spaces, with the trained policies first."""
    agents: Mapping[str, Sequence[Agent]] | None = None
    """Each policy's agents, as known at the start. None for a single-agent environment."""
    patterns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Each policy's patterns of agents' names. With none, an agent goes to the policy that has its spaces."""
    self_play: Mapping[str, SelfPlayConfig] = field(default_factory=dict)
    random: Sequence[str] = ()

    @property
    def lead(self) -> str:
        """The name of the first trained policy, whose returns are reported as the run's."""
        return next(iter(self.spaces))

    @property
    def several(self) -> bool:
        """Whether the environment has several agents."""
        return self.agents is not None

    @property
    def roles(self) -> dict[str, Spaces]:
        """The spaces of each role: every policy, and its `:past` (self-play) and `:random` variants if in use."""
        past = {name + PAST: self.spaces[name] for name in self.self_play}
        return {**self.spaces, **past, **{name + RANDOM: spaces for name, spaces in self.spaces.items() if self.random}}

    def seats(self, policy: str) -> int:
        """Return how many agents the policy plays at the start of a game, or 1 if none."""
        return max(1, sum(agent.starts for agent in (self.agents or {}).get(policy, ())))

    def describe(self, policy: str) -> str:
        """Name the policy's first few agents, for a message."""
        names = [agent.name for agent in (self.agents or {}).get(policy, ())]
        shown, hidden = ", ".join(names[:_MOST_SHOWN]), len(names) - _MOST_SHOWN
        return f"{shown} and {hidden:,} more" if hidden > 0 else shown

    def policy_of(self, agent: str, spaces: Spaces) -> str:
        """Return the name of the agent's policy. Raise if no policy matches the agent and fits its spaces."""
        choices = [_matching_policy(agent, self.patterns)] if self.patterns else list(self.spaces)
        equal = (name for name in choices if spaces == self.spaces[name])
        fitting = (name for name in choices if spaces.fit(self.spaces[name]))
        if (found := next(equal, None) or next(fitting, None)) is not None:
            return found
        if len(choices) > 1:
            raise SimmasterError(f"no policy has the spaces of the agent {agent!r}, {tuple(spaces)}.")
        raise SimmasterError(
            f"the agent {agent!r} has the spaces {tuple(spaces)}, "
            f"but those of its policy, {choices[0]}, are {tuple(self.spaces[choices[0]])}."
        )

    def draw(self, expected: Iterable[tuple[str, str]], rng: np.random.Generator) -> SelfPlayDraw:
        """Make self-play's random choices for a game that is expected to have these (agent, policy) pairs."""
        sides = sorted({self.side(agent, policy) for agent, policy in expected if policy in self.self_play})
        return SelfPlayDraw(sides[rng.integers(len(sides))] if sides else None, rng.random())

    def role_of(self, agent: str, policy: str, draw: SelfPlayDraw) -> str:
        """Return who plays the agent in the game with this `draw`: `policy`, `policy:past` or `policy:random`."""
        if matches(agent, self.random):
            return policy + RANDOM
        settings = self.self_play.get(policy)
        if settings is None or draw.chance < settings.latest or draw.learner in (None, self.side(agent, policy)):
            return policy
        return policy + PAST

    def side(self, agent: str, policy: str) -> tuple[str, str]:
        """Return a self-playing agent's side: its policy, and its team's pattern or else its own name."""
        return policy, next((team for team in self.self_play[policy].teams if matches(agent, [team])), agent)


def matches(agent: str, patterns: Iterable[str]) -> bool:
    """Whether the agent's name equals any of the glob patterns, or matches one."""
    return any(agent == pattern or fnmatchcase(agent, pattern) for pattern in patterns)


def check_patterns(patterns: Iterable[str], agents: Sequence[Agent], key: str) -> None:
    """Raise a `ConfigError` about the config key `key` if a glob pattern matches none of the agents."""
    names = [agent.name for agent in agents]
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            raise ConfigError(f"{key}: {pattern!r} matches none of the agents {brief(names)}.")


def single_agent_mapping(config: Config, spaces: Spaces) -> PolicyMapping:
    """Map a single agent to the default policy, and refuse the keys that need several agents."""
    for key, given in (("policies", config.policies), ("eval.random", config.eval and config.eval.random)):
        if given:
            raise ConfigError(f"{key} needs a PettingZoo environment in env.id, but {config.env.name} has one agent.")
    return PolicyMapping({DEFAULT_POLICY: spaces})


def multi_agent_mapping(config: Config, agents: Sequence[Agent]) -> PolicyMapping:
    """Assign each agent to a policy, by name pattern or else by its spaces. Raise `ConfigError` if that fails."""
    config.needs.check_supports("several agents", f", which {config.env.name} has")
    patterns = {name: entry.agents for name, entry in config.policies.items() if entry.agents}
    members = _by_patterns(agents, patterns) if patterns else _by_spaces(agents)
    if (name := next((name for name in config.policies if name not in members), None)) is not None:
        raise ConfigError(
            f"policies.{name} needs `agents`, or else one of the names that the agents' spaces give their policies. "
            + suggest(name, members)
        )
    members = dict(sorted(members.items(), key=lambda item: not entry_for(config, item[0]).train))
    if not entry_for(config, next(iter(members))).train:
        raise ConfigError("policies: every one has train: false, so nothing would learn. To play them, use `eval`.")
    self_play = {name: entry.self_play for name, entry in config.policies.items() if entry.self_play is not None}
    mapping = PolicyMapping({name: group[0].spaces for name, group in members.items()}, members, patterns, self_play)
    for name, settings in self_play.items():
        check_patterns(settings.teams, members[name], f"policies.{name}.self_play.teams")
    if self_play and len({mapping.side(agent.name, name) for name in self_play for agent in members[name]}) < 2:
        raise ConfigError(
            f"policies.{next(iter(self_play))}.self_play has nobody to play against: it needs a second agent or team, "
            "of its own or of another policy with self_play."
        )
    if (clients := config.env.count * sum(map(mapping.seats, members))) > MAX_CLIENTS:
        raise ConfigError(f"env.count makes {clients:,} agents at once, but a master serves {MAX_CLIENTS:,} at most.")
    return mapping


def _matching_policy(agent: str, patterns: Mapping[str, Sequence[str]]) -> str:
    found = [name for name, each in patterns.items() if matches(agent, each)]
    if not found:
        raise ConfigError(f"policies: no pattern matches the agent {agent!r}. Add it to one policy's `agents`.")
    if len(found) > 1:
        both = " and ".join(f"policies.{name}.agents" for name in found)
        raise ConfigError(f"the agent {agent!r} is matched by {both}, but it can have only one policy.")
    return found[0]


def _by_patterns(agents: Sequence[Agent], patterns: Mapping[str, Sequence[str]]) -> dict[str, list[Agent]]:
    members: dict[str, list[Agent]] = {name: [] for name in patterns}
    for name, each in patterns.items():
        check_patterns(each, agents, f"policies.{name}.agents")
    for agent in agents:
        group = members[name := _matching_policy(agent.name, patterns)]
        if group and group[0].spaces != agent.spaces:
            raise ConfigError(
                f"policies.{name} cannot play both {group[0].name!r}, whose spaces are {tuple(group[0].spaces)}, "
                f"and {agent.name!r}, whose spaces are {tuple(agent.spaces)}. Give each a policy of its own."
            )
        group.append(agent)
    return members


def _by_spaces(agents: Sequence[Agent]) -> dict[str, list[Agent]]:
    """Group agents by their spaces. Several groups are named after their first agents, if possible without numbers."""
    groups: dict[int, list[Agent]] = {}
    for agent in agents:
        groups.setdefault(id(agent.spaces), []).append(agent)  # The probe gives equal spaces as one object.
    whole = [re.sub(r"[^\w-]", "_", group[0].name)[:60] or "_" for group in groups.values()]
    short = [re.sub(r"(?<=[^\d_-])[\d_-]+$", "", name) for name in whole]
    numbered = [f"{name}-{index}" for index, name in enumerate(whole)]
    names = next(names for names in ([DEFAULT_POLICY], short, whole, numbered) if len(set(names)) == len(groups))
    return dict(zip(names, groups.values(), strict=True))
