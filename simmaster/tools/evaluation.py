"""`evaluate`: a score for a saved policy, and a video of it."""

import statistics
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from simmaster.config.schema import Config
from simmaster.errors import ConfigError, RunError, SimmasterError
from simmaster.files import FilePath
from simmaster.report.video import Video
from simmaster.runtime.playing import Played, play
from simmaster.runtime.saved_run import SavedRun
from simmaster.simulators.group import Group
from simmaster.simulators.placement import most_in_one_process
from simmaster.simulators.recipes import can_take, open_experiment
from simmaster.simulators.seeding import global_generators_kept
from simmaster.simulators.watching import with_watcher
from simmaster.training.setup import choose_device
from simmaster.training.threads import one_thread
from simmaster.wire.infos import mean_infos
from simmaster.wire.leaves import leaves
from simmaster.wire.spaces import Spaces

_MOST_AT_ONCE = 16
_INCARNATION = 1 << 32  # No simulator has this one, so no training episode shares these seeds.


def evaluate(
    run_dir: FilePath,
    overrides: Mapping[str, Any] | None = None,
    *,
    episodes: int = 10,
    greedy: bool = False,
    best: bool = False,
    seed: int = 0,
    video: FilePath | None = None,
    on_episode: Callable[[Played], None] = lambda episode: None,
) -> dict[str, Any]:
    """Play whole games with a run's latest or `best` checkpoint, in this process. Nothing in the run folder changes.

    `overrides` changes the environment, as in `{"env.kwargs.size": 9}`. `video` is a GIF or MP4 file for the
    first episode. The result has `return_mean`, `return_std`, `returns`, `lengths` and the means of `info`.
    """
    if episodes < 1 or seed < 0:
        raise ConfigError(f"episodes must be at least 1 and the seed at least 0, not {episodes} and {seed}.")
    overrides = dict(overrides or {})
    with ExitStack() as resources:
        film = resources.enter_context(Video(video)) if video is not None else None
        saved = SavedRun.open(run_dir, best)
        config = _playable(saved, overrides, film)
        resources.enter_context(one_thread())
        resources.enter_context(global_generators_kept())
        given = {key: value for key, value in overrides.items() if key.startswith("policy")}
        policy = saved.policy(saved.choose(None), given).to(choose_device(config.run.device))
        _, experiment = resources.enter_context(open_experiment(config))
        try:
            numbers = range(min(episodes, _MOST_AT_ONCE, most_in_one_process(config)))
            group = resources.enter_context(closing(Group(replace(experiment, seed=seed), numbers, _INCARNATION)))
            _check_fit(group.spaces, policy.spaces)
        except SimmasterError as error:
            raise ConfigError(str(error)) from error.__cause__
        played = []
        try:
            for episode in play(policy, group, episodes, None if greedy else np.random.default_rng(seed)):
                played.append(episode)
                on_episode(episode)
        except SimmasterError as error:
            raise (RunError if group.steps else ConfigError)(str(error)) from error.__cause__
    _, returns, lengths, infos = zip(*sorted(played, key=lambda episode: episode.number), strict=True)
    return {
        "return_mean": statistics.fmean(returns),
        "return_std": statistics.pstdev(returns),
        "returns": list(returns),
        "lengths": list(lengths),
        "info": mean_infos(infos),
        "checkpoint": str(saved.path),
        "steps": saved.facts["steps"],
    }


def _playable(saved: SavedRun, overrides: dict[str, Any], film: Video | None) -> Config:
    for key in overrides:
        if not key.startswith(("env", "policy", "run.device")):
            hint = "Use --seed." if key == "run.seed" else "It takes keys of env, and policy.network and run.device."
            raise ConfigError(f"{key} has no effect on an evaluation. {hint}")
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


def _check_fit(found: Spaces, trained: Spaces) -> None:
    """Another variant of a task may have other bounds, but nothing else."""

    def form(spaces: Spaces) -> list[Any]:
        return [
            {
                leaf.path: (leaf.shape, leaf.dtype) if hasattr(leaf.space, "low") else leaf.space
                for leaf in leaves(space)
            }
            for space in spaces
        ]

    if form(found) != form(trained):
        raise ConfigError(f"the environment's spaces are {tuple(found)}, but the policy's are {tuple(trained)}.")
