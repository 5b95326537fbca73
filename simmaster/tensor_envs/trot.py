"""`simmaster/Trot-v0`: a small tensor environment, in which a four-legged robot learns to walk at a given speed."""

import math
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

_LEGS, _STEPS_A_STRIDE = 4, 8
_SIDES = [[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]]  # Whether each leg is at the front, and on the left.
_OBSERVED, _PRIVILEGED = 4 * _LEGS + 6, 2


class Trot(gymnasium.Env[Any, Any]):
    """A caricature of a velocity-tracking task, with Isaac Lab's contract. No step waits for the device.

    An action has a target for each leg's swing and lift. The feet that are down push the body along, and tip it over
    if they are all on one side, so the legs must move in diagonal pairs. A step pays up to 1 for matching the
    commanded speed, and standing still earns about 0.2. Only the critic sees the true speed and the ground's grip.
    """

    is_vector_env = True

    def __init__(self, num_envs: int = 4096, device: str = "cpu", max_episode_length: int = 100) -> None:
        self.num_envs, self.device, self.max_episode_length = num_envs, torch.device(device), max_episode_length
        self.single_observation_space = self.observation_space = spaces.Dict(
            policy=spaces.Box(-np.inf, np.inf, (_OBSERVED,)), critic=spaces.Box(-np.inf, np.inf, (_PRIVILEGED,))
        )
        self.single_action_space = self.action_space = spaces.Box(-np.inf, np.inf, (2 * _LEGS,))
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self._sides, self._state = torch.tensor(_SIDES, device=device), self._draw()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            torch.manual_seed(seed)
        self._state = self._draw()
        self.episode_length_buf.zero_()
        return self._observe(), {}

    def step(self, action: Tensor) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        state = self._state
        state["motion"] = 0.5 * ((0.5 * action).clamp(-1, 1) - state["joints"])
        state["joints"] = state["joints"] + state["motion"]
        contact = torch.sigmoid(-8 * state["joints"][:, _LEGS:])
        push = -6 * (contact * state["motion"][:, :_LEGS]).mean(1, keepdim=True) * state["grip"]
        state["speed"] = state["speed"].lerp(push, 0.2)
        state["tilt"] = 0.9 * state["tilt"] + 0.15 * contact @ self._sides
        self.episode_length_buf += 1

        error = (state["speed"] - state["command"]).squeeze(1)
        reward = torch.exp(-4 * error.square()) - 0.2 * state["tilt"].square().sum(1)
        fell, is_late = state["tilt"].abs().amax(1) > 1, self.episode_length_buf >= self.max_episode_length
        extras = {"final_obs": self._observe(), "log": {"speed_error": error.abs().mean()}}
        ended = fell | is_late
        self._state = {name: fresh.where(ended[:, None], state[name]) for name, fresh in self._draw().items()}
        self.episode_length_buf.masked_fill_(ended, 0)
        return self._observe(), reward, fell, is_late, extras

    def _draw(self) -> dict[str, Tensor]:
        """Return a first state for every copy."""
        pace, direction, grip = torch.rand(3, self.num_envs, 1, device=self.device)
        sizes = {"joints": 2 * _LEGS, "motion": 2 * _LEGS, "tilt": 2, "speed": 1}
        at_rest = {name: grip.new_zeros(self.num_envs, size) for name, size in sizes.items()}
        return at_rest | {"command": (0.4 + 0.6 * pace) * (direction - 0.5).sign(), "grip": 0.7 + 0.6 * grip}

    def _observe(self) -> dict[str, Tensor]:
        state, phase = self._state, self.episode_length_buf[:, None] * (2 * math.pi / _STEPS_A_STRIDE)
        felt_speed = state["speed"] + 0.1 * torch.randn_like(state["speed"])
        sensed = [state[name] for name in ("joints", "motion", "tilt", "command")]
        return {
            "policy": torch.cat([*sensed, felt_speed, phase.sin(), phase.cos()], 1),
            "critic": torch.cat([state["speed"], state["grip"]], 1),
        }
