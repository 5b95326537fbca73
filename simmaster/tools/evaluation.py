"""`simmaster eval`: scoring a saved policy, and recording a video or a dataset of it."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from simmaster.config.schema import Config
from simmaster.config.values import Count, Natural
from simmaster.envs.building import AnyGroup, build_group, load_states, probe_group
from simmaster.envs.datasets import Recording
from simmaster.envs.from_config import open_experiment
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.envs.seeding import global_generators_kept
from simmaster.envs.tensor_factory import TensorFactory
from simmaster.errors import ConfigError, FatalError, RunError, SimmasterError, brief
from simmaster.evaluation.environments import check_playable, check_random, eval_env_count, for_evaluation, reconfigured
from simmaster.evaluation.filming import with_video
from simmaster.evaluation.playing import EVAL_INCARNATION, Played, play, seed_after, summarise_scores
from simmaster.files import FilePath, working_folder_kept
from simmaster.launch.restarts import Restarts
from simmaster.learn.threads import torch_for_run
from simmaster.policy.devices import device_for
from simmaster.report.video import Video
from simmaster.rundir.checkpoint_file import env_states_in
from simmaster.rundir.saved_run import SavedRun, is_policy_code_key
from simmaster.state_codec import states_for


def evaluate(
    run_dir: FilePath,
    overrides: Mapping[str, Any] | None = None,
    *,
    episodes: int = 10,
    greedy: bool = False,
    best: bool = False,
    seed: int = 0,
    video: FilePath | None = None,
    record: FilePath | None = None,
    policy: str | None = None,
    random: str | Sequence[str] | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Play whole games with a run's latest or `best` checkpoint, in this process. Nothing in the run folder changes.

    `overrides` changes the environment, as in `{"env.kwargs.size": 9}`. `video` is a GIF or MP4 file for the
    first episode, and `record` a new Minari dataset for them all, by its folder or id. The result has `return_mean`,
    `return_std`, `returns`, `lengths` and the means of `info`. An environment that raises is built anew.

    With several agents those are `policy`'s, by default the leading one's, and `policies` and `agents` have the
    rest. Agents that match a pattern in `random` take random legal actions. If someone else made the run, the
    code that it names is imported only with `trust`.
    """
    request = EvalOptions(episodes, greedy, best, seed, video, record, policy, random, trust)
    return play_saved(run_dir, dict(overrides or {}), request, lambda count, game: None)


class EvalOptions(NamedTuple):
    episodes: int
    greedy: bool
    best: bool
    seed: int
    video: FilePath | None
    record: FilePath | None
    policy: str | None
    random: str | Sequence[str] | None
    trust: bool


def play_saved(
    run_dir: FilePath, overrides: dict[str, Any], request: EvalOptions, on_game: Callable[[int, Played], None]
) -> dict[str, Any]:
    """Score a saved policy as `evaluate` does, and give `on_game` the number played and each game as it ends."""
    episodes, seed = _episodes_and_seed(request)
    with ExitStack() as resources:
        resources.enter_context(working_folder_kept())
        video = resources.enter_context(Video(request.video)) if request.video is not None else None
        recording = resources.enter_context(closing(Recording(request.record))) if request.record is not None else None
        saved = SavedRun.open(run_dir, request.best, request.trust)
        config, mapping = _eval_config(saved, overrides), _mapping(saved, request.random)
        if recording and mapping.several:
            raise ConfigError("a Minari dataset holds one agent's episodes, so a game of several cannot be recorded.")
        fresh = reconfigured(config.env, saved.checkpoint.config["env"])
        watcher = None if video is None else lambda observation, *frame: video.add(*frame)
        config = config if watcher is None else with_video(config, watcher)
        chosen = saved.choose(request.policy or mapping.lead, "")
        resources.enter_context(torch_for_run(seed))
        resources.enter_context(global_generators_kept())
        policies = {name: saved.policy(name, overrides) for name in saved.names}
        device = device_for(config.run.device, [(policy.settings, policy.spaces) for policy in policies.values()])
        policies = {name: policy.to(device) for name, policy in policies.items()}
        try:
            _, experiment = resources.enter_context(open_experiment(config))
        except ConfigError as error:
            if "env.id" in overrides or not str(error).startswith("env.id: there is no"):
                raise
            raise ConfigError(f"{error}\nThe run found it there. If it has moved, add env.id=NEW_PLACE.") from None
        environments = resources.enter_context(ExitStack())

        def open_group(numbers: range, incarnation: int) -> AnyGroup:
            group = environments.enter_context(closing(build_group(experiment, numbers, incarnation)))
            environments.enter_context(global_generators_kept(*group.shared_spaces))
            return group

        try:
            first = saved.facts["environments"]  # The run may still be using the numbers below this.
            numbers = range(first, first + eval_env_count(config, episodes))
            experiment = replace(experiment, seed=seed, mode="eval", mapping=mapping, clip_rewards=False)
            if isinstance(experiment.builder, TensorFactory):
                experiment = replace(experiment, builder=replace(experiment.builder, watcher=watcher))
            group = open_group(numbers, EVAL_INCARNATION)
            check_playable(found := probe_group(group), mapping)
            check_random(found, mapping, chosen, "random")
            states = states_for(numbers, env_states_in(saved.checkpoint.user_states()))
            load_states(group, numbers, states, fresh)
            if states:
                _warn_of_states_left_out(fresh)
        except SimmasterError as error:
            raise ConfigError(str(error)) from error.__cause__
        if recording:
            recording.begin(mapping.spaces[chosen], f"A policy's episodes in {config.env.name}, recorded by simmaster.")

        def play_rest(group: AnyGroup, crashes: int) -> Iterator[Played]:
            on_step = recording.add if recording else None
            lacking, own_seed = episodes - len(played), seed_after(seed, crashes)
            for game in play(policies, group, lacking, own_seed, request.greedy, on_step=on_step):
                if recording:
                    recording.keep(game.number % group.size)
                yield game

        def rebuild(crashes: int) -> AnyGroup:
            with suppress(Exception):  # What has crashed may fail to close.
                environments.close()
            load_states(one := open_group(numbers[:1], EVAL_INCARNATION + crashes), numbers[:1], states, fresh)
            return one

        played: list[Played] = []
        may_restart = not (recording or video or config.env.tensor is True)
        most = saved.checkpoint.config["simulators"]["max_restarts"] if may_restart else 0
        restarts = Restarts(most, is_logged=False)
        _play_through_crashes(group, play_rest, rebuild, restarts, played, on_game)
    source = {"checkpoint": str(saved.path), "steps": saved.facts["steps"]}
    return (
        summarise_scores(played, mapping, chosen) | source | ({"dataset": str(recording.folder)} if recording else {})
    )


def _play_through_crashes(
    group: AnyGroup,
    play_rest: Callable[[AnyGroup, int], Iterator[Played]],
    rebuild: Callable[[int], AnyGroup],
    restarts: Restarts,
    played: list[Played],
    on_game: Callable[[int, Played], None],
) -> None:
    """Add games to `played` until there are enough. After a crash they are played one at a time, in a new environment.

    The games of the first group are then dropped, since those that ended before its crash are the short ones.
    """
    for crashes in itertools.count():
        before = len(played)
        try:
            for game in play_rest(rebuild(crashes) if crashes else group, crashes):
                played.append(game._replace(number=before + game.number))
                on_game(len(played), game)
            return
        except SimmasterError as error:
            if not group.steps or isinstance(error, FatalError):
                raise (RunError if group.steps else ConfigError)(str(error)) from error.__cause__
            try:
                time.sleep(restarts.allow("the evaluation", str(error), made_progress=len(played) > before))
            except SimmasterError as last:
                raise RunError(str(last)) from error.__cause__
        if not crashes and group.size > 1:
            played.clear()


def _warn_of_states_left_out(wrappers: frozenset[str]) -> None:
    for name in sorted(wrappers):
        logging.getLogger("simmaster").warning(
            "%s is built otherwise than in training, so no saved state is restored to it.", name or "the environment"
        )


def _episodes_and_seed(request: EvalOptions) -> tuple[int, int]:
    """Return `episodes` and `seed` as validated ints. Values such as 1e3 and NumPy integers are accepted."""
    try:
        return TypeAdapter(tuple[Count, Natural]).validate_python((request.episodes, request.seed))
    except ValidationError:
        raise ConfigError(
            "episodes must be a whole number of at least 1, and the seed one of at least 0, "
            f"not {brief(request.episodes)} and {brief(request.seed)}."
        ) from None


def _mapping(saved: SavedRun, random: str | Sequence[str] | None) -> PolicyMapping:
    if random is None:
        random = (saved.checkpoint.config.get("eval") or {}).get("random", ())
    patterns = [random] if isinstance(random, str) else random
    return for_evaluation(saved.policy_mapping(), [each for each in patterns if each])


def _eval_config(saved: SavedRun, overrides: dict[str, Any]) -> Config:
    for key in overrides:
        if not key.startswith(("env", "run.device")) and not is_policy_code_key(key):
            hint = (
                "Use --seed."
                if key == "run.seed"
                else "Give keys of env or run.device, or policy.network or policy.class if that has moved."
            )
            raise ConfigError(f"{key} has no effect here. {hint}")
    device = "auto" if saved.checkpoint.config["env"].get("tensor") is True else "cpu"
    changes = {"run.device": device} | {key: value for key, value in overrides.items() if not is_policy_code_key(key)}
    if "env.id" in changes:
        changes |= {"env.observation_space": None, "env.action_space": None}
    config = saved.eval_config(changes)
    if config.env.id is None:
        raise ConfigError("the run was fed by outside simulators. Give an environment to play in, as env.id=ID.")
    return config
