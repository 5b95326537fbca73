"""`ReturnBuffer`: validating the episode returns that workers send, and holding them until the next update."""

import logging
from collections import Counter, deque
from typing import Any

import numpy as np
import torch

from simmaster.errors import brief
from simmaster.finite_differences.keys import FiniteDifferencesConfig
from simmaster.finite_differences.learner import FiniteDifferenceLearner, ReturnBatch
from simmaster.finite_differences.messages import UNPERTURBED, Return, Returns
from simmaster.policy.normalizers import Moments
from simmaster.spaces.description import SpaceError
from simmaster.spaces.infos import numbers_in
from simmaster.spaces.layout import Arrays, Layout
from simmaster.wire.codec import WireError

CAUSES = ("foreign", "old", "future", "invalid", "surplus")
"""Why a return is not learned from."""

_FEWEST_OBSERVATIONS = 100  # With fewer, a variance may be near 0 by chance.
_MOST_BATCHES_HELD = 20
_MOST_WASTED = 0.25
_LARGEST = 1e30


class ReturnBuffer:
    """The returns, observation statistics and probe states that wait for an update. It is not thread-safe."""

    def __init__(self, learner: FiniteDifferenceLearner, settings: FiniteDifferencesConfig, experiment: int) -> None:
        self.dropped: Counter[str] = Counter(dict.fromkeys(CAUSES, 0))
        self._settings, self._experiment, self._noise_keys = settings, experiment, learner.noise.keys
        self._shapes = {name: tuple(each.mean.shape) for name, each in learner.population.normalizers().items()}
        self._observations = Layout(learner.policy.spaces.observation, "observation")
        self._epoch, self._tags = 0, dict[int, int]()
        self._returns: list[Return] = []
        self._unperturbed: deque[float] = deque(maxlen=_MOST_BATCHES_HELD * settings.batch_size)
        self._moments: dict[str, Moments] = {}
        self._probes: Arrays = {}
        self._episodes = self._steps = self._wasted_steps = 0
        self._has_warned = False

    @property
    def has_probes(self) -> bool:
        """Whether `zeta_size` probe states, the observations on which policies are compared, have arrived."""
        return any(len(rows) >= self._settings.zeta_size for rows in self._probes.values())

    def begin_epoch(self, epoch: int, tag: int) -> None:
        """Record the `epoch` and checksum `tag` of new weights, and drop the returns that are now too old."""
        self._epoch, self._tags[epoch] = epoch, tag
        self._tags.pop(epoch - self._settings.max_age - 1, None)
        self._drop("old", [each for each in self._returns if each.epoch not in self._tags])
        self._returns = [each for each in self._returns if each.epoch in self._tags]

    def check(self, message: Returns) -> None:
        """Raise `WireError` for invalid steps, moments or probe states. A bad return is only dropped, by `add`."""
        if not 0 <= message.steps < 1 << 40:
            raise WireError(f"the steps are {message.steps}, which is no count")
        if message.experiment != self._experiment:
            return
        for name, moments in message.moments.items():
            if not _are_moments(moments, self._shapes.get(name)):
                raise WireError(f"the moments of {brief(name)} are not a count, a finite mean and a variance")
        if message.probes:
            try:
                self._observations.check(message.probes, len(next(iter(message.probes.values()))))
            except (SpaceError, TypeError) as error:
                raise WireError(f"the probe states do not fit: {error}") from None

    def add(self, message: Returns) -> list[Return]:
        """Store a checked message, and return this run's episodes in it, even those that will not be learned from."""
        if message.experiment != self._experiment:
            self.dropped["foreign"] += len(message.returns)
            return []
        for name, (count, *arrays) in message.moments.items():
            moments = Moments(torch.tensor(float(count), dtype=torch.float64), *map(torch.from_numpy, arrays))
            self._moments[name] = self._moments[name].merged(moments) if name in self._moments else moments
        for path, rows in message.probes.items():
            self._probes[path] = np.concatenate([self._probes.get(path, rows[:0]), rows])[-self._settings.zeta_size :]
        episodes = [each for fields in message.returns if (each := self._admit(fields))]
        if (surplus := len(self._returns) - _MOST_BATCHES_HELD * self._settings.batch_size) > 0:
            self._drop("surplus", self._returns[:surplus])
            del self._returns[:surplus]
        return episodes

    def take(self, steps: int) -> ReturnBatch | None:
        """Remove and return a batch of the newest returns, or None if there are too few."""
        if len(self._returns) < (size := self._settings.batch_size):
            return None
        self._returns, returns = self._returns[:-size], self._returns[-size:]
        unperturbed = [self._unperturbed.popleft() for _ in range(len(self._unperturbed))]
        names = [name for name, each in self._moments.items() if each.count >= _FEWEST_OBSERVATIONS]
        moments = {name: self._moments.pop(name) for name in names}
        return ReturnBatch(returns, unperturbed, moments, dict(self._probes) if self.has_probes else {}, steps)

    def _admit(self, fields: Any) -> Return | None:
        found = self._parse(fields)
        if found is None or found.epoch > self._epoch or self._tags.get(found.epoch, found.tag) != found.tag:
            self.dropped["invalid" if found is None else "future" if found.epoch > self._epoch else "foreign"] += 1
            return None
        self._episodes, self._steps = self._episodes + 1, self._steps + found.length
        if found.epoch not in self._tags:
            self._drop("old", [found])
        elif found.noise == UNPERTURBED:
            self._unperturbed.append(found.reward)
        else:
            self._returns.append(found)
        return found

    def _drop(self, cause: str, returns: list[Return]) -> None:
        self.dropped[cause] += len(returns)
        self._wasted_steps += sum(each.length for each in returns)
        is_sure = self._episodes > _MOST_BATCHES_HELD * self._settings.batch_size
        if is_sure and not self._has_warned and (share := self._wasted_steps / self._steps) > _MOST_WASTED:
            self._has_warned = True
            logging.getLogger("simmaster").warning(
                "%.0f %% of the steps so far came too late to learn from, and long episodes are lost first. "
                "Raise algorithm.batch_size or algorithm.max_age, or use fewer environments.",
                100 * share,
            )

    def _parse(self, fields: Any) -> Return | None:
        match fields:
            case [int(), int(), int(), int(noise), float(reward), float(entropy), int(length), info]:
                is_sound = abs(reward) < _LARGEST and abs(entropy) < _LARGEST and 0 < length < 1 << 40
                if is_sound and UNPERTURBED <= noise < self._noise_keys:
                    return Return(*fields)._replace(info=numbers_in(info))
        return None


def _are_moments(fields: Any, shape: tuple[int, ...] | None) -> bool:
    match fields:
        case [int(count), np.ndarray() as mean, np.ndarray() as variance] if 0 < count < 1 << 40:
            fit = all(each.shape == shape and each.dtype == np.float64 for each in (mean, variance))
            return fit and bool((np.abs(mean) < _LARGEST).all() and ((variance >= 0) & (variance < _LARGEST**2)).all())
    return False
