"""Choosing random legal actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from simmaster.envs.group import GroupStep, mask_of
from simmaster.envs.multiagent.group import GamesStep
from simmaster.envs.multiagent.seat_rows import rows_that_ask
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Arrays, Layout
from simmaster.spaces.leaves import choices
from simmaster.spaces.masks import MaskLayout
from simmaster.wire.messages import Rows


class RandomPlay:
    """Picks uniformly among a discrete action's legal values, and samples a Box as Gymnasium does."""

    def __init__(self, spaces: Spaces, rng: np.random.Generator) -> None:
        own = Spaces.build(spaces.describe())  # Sampling must not move the environment's generators.
        self._layout, self._masks, self._rng = Layout(own.action, "action"), MaskLayout(own), rng

    def act(self, rows: Rows) -> Arrays:
        size, mask = len(rows.flags), self._masks.combine(mask_of(rows), rows.observation)
        action, column = self._layout.zeros(size), 0
        for leaf in self._layout.leaves:
            if (found := choices(leaf.space)) is None:
                leaf.space.seed(int(self._rng.integers(2**31)))
                action[leaf.path][:] = [leaf.space.sample() for _ in range(size)]
                continue
            for at in np.ndindex(leaf.shape):
                count = int(found.count[at])
                scores = 1 + self._rng.random((size, count))
                legal = scores if mask is None else scores * mask[:, column : column + count]
                action[leaf.path][:, *at] = found.start[at] + legal.argmax(1)
                column += count
        return action


def random_action(players: Mapping[str, RandomPlay], step: GroupStep | GamesStep) -> dict[str, Any]:
    """Return a random legal action for each row of a group's step that needs one. `players` are keyed by role."""
    if isinstance(step, GroupStep):
        [player] = players.values()
        return player.act(step.rows)
    waiting = {role: rows_that_ask(rows) for role, rows in step.roles.items()}
    return {role: players[role].act(rows) for role, rows in waiting.items() if len(rows.flags)}
