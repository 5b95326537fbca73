"""Building an evaluation's environments so that the first of them is filmed."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from simmaster.config.schema import Config
from simmaster.envs.building import build_group
from simmaster.envs.from_config import can_take
from simmaster.envs.group import Experiment
from simmaster.envs.watching import Watcher, with_watcher
from simmaster.report.video import Clip

_MOST_STEPS, _LONGEST_SIDE = 1000, 400


def with_video(config: Config, watcher: Watcher) -> Config:
    """Return the config with an environment that renders pictures and, unless it is a tensor one, shows `watcher`."""
    if can_take(config.env, "render_mode"):
        env = config.env.model_copy(update={"kwargs": {**config.env.kwargs, "render_mode": "rgb_array"}})
        config = config.model_copy(update={"env": env})
    return config if config.env.tensor is True else with_watcher(config, watcher)


class Camera:
    """The `Watcher` for `eval.video`. It must be pickled together with the experiment that it watches."""

    def __init__(self) -> None:
        self.clip = Clip(most_steps=0)

    def begin(self) -> None:
        """Begin a new `clip`, which will hold the next episode."""
        self.clip = Clip(most_steps=_MOST_STEPS, longest_side=_LONGEST_SIDE)

    def __call__(self, observation: Any, render: Callable[[], Any], metadata: Mapping[str, Any], ended: bool) -> None:
        self.clip.add(render, metadata, ended)


def try_filming(experiment: Experiment, camera: Camera) -> bool:
    """Film one environment's reset, and return True. Raise if it cannot draw."""
    camera.begin()
    with closing(build_group(replace(experiment, mode="probe"), [0], 0)) as group:
        group.reset()
    return True
