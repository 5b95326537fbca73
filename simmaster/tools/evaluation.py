"""`evaluate`: a score for a saved policy, and a video of it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from simmaster.config.schema import Config
from simmaster.errors import ConfigError, RunError, SimmasterError
from simmaster.files import FilePath
from simmaster.report.video import Video
from simmaster.runtime.eval_envs import check_fit, how_many
from simmaster.runtime.playing import EVAL_INCARNATION, Played, play, tally
from simmaster.runtime.saved_run import SavedRun
from simmaster.simulators.group import Group
from simmaster.simulators.recipes import can_take, open_experiment
from simmaster.simulators.seeding import global_generators_kept
from simmaster.simulators.watching import with_watcher
from simmaster.training.setup import choose_device
from simmaster.training.threads import torch_borrowed


def evaluate(
    run_dir: FilePath,
    overrides: Mapping[str, Any] | None = None,
    *,
    episodes: int = 10,
    greedy: bool = False,
    best: bool = False,
    seed: int = 0,
    video: FilePath | None = None,
) -> dict[str, Any]:
    """Play whole games with a run's latest or `best` checkpoint, in this process. Nothing in the run folder changes.

    `overrides` changes the environment, as in `{"env.kwargs.size": 9}`. `video` is a GIF or MP4 file for the
    first episode. The result has `return_mean`, `return_std`, `returns`, `lengths` and the means of `info`.
    """
    return play_saved(run_dir, dict(overrides or {}), episodes, greedy, best, seed, video, lambda episode: None)


def play_saved(
    run_dir: FilePath,
    overrides: dict[str, Any],
    episodes: int,
    greedy: bool,
    best: bool,
    seed: int,
    video: FilePath | None,
    on_episode: Callable[[Played], None],
) -> dict[str, Any]:
    """`evaluate`, telling of each episode as it ends."""
    if episodes < 1 or seed < 0:
        raise ConfigError(f"episodes must be at least 1 and the seed at least 0, not {episodes} and {seed}.")
    with ExitStack() as resources:
        film = resources.enter_context(Video(video)) if video is not None else None
        saved = SavedRun.open(run_dir, best)
        config = _playable(saved, overrides, film)
        resources.enter_context(torch_borrowed(seed))
        resources.enter_context(global_generators_kept())
        given = {key: value for key, value in overrides.items() if key.startswith("policy")}
        policy = saved.policy(saved.choose(None), given).to(choose_device(config.run.device))
        try:
            _, experiment = resources.enter_context(open_experiment(config))
        except ConfigError as error:
            if "env.id" in overrides or not str(error).startswith("env.id: there is no"):
                raise
            raise ConfigError(f"{error}\nThe run found it there. If it has moved, add env.id=NEW_PLACE.") from None
        try:
            first = saved.facts["environments"]  # The run may still be using the numbers below this.
            numbers = range(first, first + how_many(config, episodes))
            experiment = replace(experiment, seed=seed, mode="eval")
            group = resources.enter_context(closing(Group(experiment, numbers, EVAL_INCARNATION)))
            resources.enter_context(global_generators_kept(*group.spaces))
            check_fit(group.spaces, policy.spaces)
        except SimmasterError as error:
            raise ConfigError(str(error)) from error.__cause__
        played = []
        try:
            for episode in play(policy, group, episodes, None if greedy else np.random.default_rng(seed)):
                played.append(episode)
                on_episode(episode)
        except SimmasterError as error:
            raise (RunError if group.steps else ConfigError)(str(error)) from error.__cause__
    return {**tally(played), "checkpoint": str(saved.path), "steps": saved.facts["steps"]}


def _playable(saved: SavedRun, overrides: dict[str, Any], film: Video | None) -> Config:
    for key in overrides:
        if not key.startswith(("env", "policy.network", "run.device")):
            hint = "Use --seed." if key == "run.seed" else "Give keys of env, or policy.network or run.device."
            raise ConfigError(f"{key} has no effect here. {hint}")
    changes = {"run.device": "cpu"} | {key: value for key, value in overrides.items() if not key.startswith("policy")}
    if "env.id" in changes:
        changes |= {"env.observation_space": None, "env.action_space": None}
    config = saved.config({"env", "simulators"}, changes)
    if config.env.id is None:
        raise ConfigError("the run was fed by outside simulators. Give an environment to play in, as env.id=ID.")
    if film is None:
        return config
    if can_take(config.env, "render_mode"):
        env = config.env.model_copy(update={"kwargs": {**config.env.kwargs, "render_mode": "rgb_array"}})
        config = config.model_copy(update={"env": env})
    return with_watcher(config, lambda observation, render, metadata, ended: film.add(render, metadata, ended))
