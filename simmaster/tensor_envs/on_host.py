"""`OnHost`: a tensor environment behind the NumPy interface of the others, for evaluation and `simmaster check`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from simmaster.envs.base import Environments, Outcome
from simmaster.envs.watching import Watcher
from simmaster.policy.tensors import to_device, to_numpy
from simmaster.spaces.infos import numbers_in
from simmaster.spaces.layout import Arrays
from simmaster.spaces.leaves import leaves
from simmaster.tensor_envs.adapter import TensorEnv, TensorStep


class OnHost(Environments):
    """Copies each step's results to the host. A `watcher` is shown each step of the first copy."""

    is_vector = True

    def __init__(self, env: TensorEnv, seed: int, pulse: Callable[[], None], watcher: Watcher | None = None) -> None:
        self._env, self.seeds, self._pulse, self._watcher = env, [seed], pulse, watcher
        self.spaces, self.action_spaces, self.fixed_size = env.spaces, [env.spaces.action], env.copies
        self.saved_states, self._observation = env.saved_states, Arrays()

    def reset(self) -> Outcome:
        return self._outcome(self._env.reset(self.seeds[0]))

    def step(self, action: Arrays) -> Outcome:
        return self._outcome(self._env.step(to_device(action, self._env.device)))

    def set_params(self, params: dict[str, Any]) -> None:
        self._env.set_params(params)

    def close(self) -> None:
        self._env.close()

    def _outcome(self, tensors: TensorStep) -> Outcome:
        step: Any = TensorStep(*to_numpy(tensors._replace(log={})))
        before, self._observation = self._observation, self._cast(step.observation)
        last = before if step.last_observation is None else self._cast(step.last_observation)
        lives, ended = np.zeros(self._env.copies, np.int64), step.terminated | step.truncated
        outcome = Outcome(self._observation, step.reward.astype(float), step.terminated, step.truncated, last, lives)
        outcome.action_mask, outcome.info = step.action_mask, step.info
        for row in np.flatnonzero(ended).tolist():
            outcome.final_info[row] = numbers_in({name: column[row] for name, column in step.results.items()})
        if (resetting := ended & ~step.first).any():
            outcome.resetting = resetting
        if self._watcher is not None:
            self._watcher(None, self._render, getattr(self._env.env, "metadata", {}), bool(ended[0]))
        self._pulse()
        return outcome

    def _cast(self, observation: Arrays) -> Arrays:
        return {leaf.path: observation[leaf.path].astype(leaf.dtype) for leaf in leaves(self.spaces.observation)}

    def _render(self) -> Any:
        """Return the first copy's picture, from an environment that may render one for each."""
        picture: Any = getattr(self._env.env, "render", lambda: None)()
        picture = picture[0] if isinstance(picture, tuple | list) or getattr(picture, "ndim", 0) == 4 else picture
        return picture.cpu() if isinstance(picture, torch.Tensor) else picture
