"""`Exploration`: how an off-policy run departs from its policy's actions, by random ones and by added noise."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from simmaster.config.off_policy import OffPolicyConfig
from simmaster.config.values import value_at
from simmaster.live import Live
from simmaster.master.batch import Batch
from simmaster.policy.actions import ActionLayout, DiscretePart
from simmaster.policy.policy import Policy, Prediction
from simmaster.policy.tensors import to_numpy
from simmaster.spaces.layout import Arrays, any_true

_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples spread evenly over 0 to 1, however many clients come.
_FIRST_CLIENT = 0.25


def epsilons(keys: OffPolicyConfig, clients: NDArray[np.int64], steps: int) -> NDArray[np.float64]:
    """Return each client's chance of a random action, after this many of the run's steps."""
    exponents = 1 + keys.epsilon_spread * ((_FIRST_CLIENT + _GOLDEN * clients) % 1)
    return np.asarray(value_at(keys.epsilon, steps) ** exponents)


class Exploration(Live):
    """Changes the actions that a policy has chosen, as `epsilon`, `epsilon_spread` and `action_noise` say."""

    _live = ("_rng",)

    def __init__(self, policy: Policy, keys: OffPolicyConfig, rng: np.random.Generator) -> None:
        self._layout = ActionLayout(policy.action_space, policy.settings.encoding_version)  # This one is on the CPU.
        self._masks, self._keys, self._rng = policy.mask_layout, keys, rng

    def apply(self, batch: Batch, prediction: Prediction, steps: int, all_random: bool) -> Prediction:
        is_random = (self._rng.random(len(batch)) < epsilons(self._keys, batch.client, steps)) | all_random
        deviation = value_at(self._keys.action_noise, steps)
        if not (deviation or any_true(is_random)):
            return prediction
        action = {}
        for path, random in self._random_actions(batch).items():
            chosen = prediction.action[path]
            if deviation:
                chosen = (chosen + deviation * self._rng.standard_normal(chosen.shape, np.float32)).clip(-1, 1)
            action[path] = np.where(is_random.reshape(-1, *[1] * (chosen.ndim - 1)), random, chosen)
        decoded = to_numpy(self._layout.decode({path: torch.from_numpy(each) for path, each in action.items()}))
        return prediction._replace(action=action, env_action=self._layout.cast(decoded))

    def _random_actions(self, batch: Batch) -> Arrays:
        """Draw uniformly from each Box, and from each choice's legal values."""
        scores = 1 + self._rng.random((len(batch), self._masks.width))
        if (mask := self._masks.combine(batch.action_mask, batch.observation)) is not None:
            scores *= mask
        action: Arrays = {}
        for path, part in self._layout.by_path.items():
            shape = (len(batch), *part.sample_shape)
            if isinstance(part, DiscretePart):
                *choices, scores = np.split(scores, part.choices.count.cumsum(), 1)
                action[path] = np.stack([each.argmax(1) for each in choices], 1).reshape(shape)
            else:
                action[path] = self._rng.uniform(-1, 1, shape).astype(np.float32)
        return action
