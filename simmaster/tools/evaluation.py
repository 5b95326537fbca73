"""`simmaster eval`: scoring a saved policy, and recording a video or a dataset of it."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from simmaster.config.schema import Config, EvalConfig, SimulatorsConfig
from simmaster.config.values import Count, Natural
from simmaster.envs.building import AnyGroup, build_group, load_states, probe_group
from simmaster.envs.datasets import Recording
from simmaster.envs.from_config import open_experiment
from simmaster.envs.group import Experiment
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.envs.seeding import global_generators_kept
from simmaster.envs.tensor_factory import TensorFactory
from simmaster.envs.watching import Watcher
from simmaster.errors import ConfigError, FatalError, RunError, SimmasterError, brief
from simmaster.evaluation.environments import check_playable, check_random, eval_env_count, for_evaluation, reconfigured
from simmaster.evaluation.evaluator import EvaluationPlan, Evaluator
from simmaster.evaluation.filming import with_video
from simmaster.evaluation.playing import EVAL_INCARNATION, Played, play, summarise_scores
from simmaster.files import FilePath, working_folder_kept
from simmaster.launch.restarts import Restarts
from simmaster.learn.threads import torch_for_run
from simmaster.policy.devices import device_for
from simmaster.policy.policy import Policy
from simmaster.report.video import Video
from simmaster.rundir.checkpoint_file import env_states_in
from simmaster.rundir.checkpoints import Snapshot
from simmaster.rundir.saved_run import SavedRun, is_policy_code_key
from simmaster.state_codec import states_for
from simmaster.tools.standalone import StandalonePolicy

_POLL_SECONDS = 0.005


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
    `return_std`, `returns`, `lengths` and the means of `info`. An environment that crashes is instead played in a
    child process, which is restarted like a simulator.

    With several agents those are `policy`'s, by default the leading one's, and `policies` and `agents` have the
    rest. Agents that match a pattern in `random` take random legal actions. If someone else made the run, the
    code that it names is imported only with `trust`.
    """
    if isinstance(run_dir, StandalonePolicy):
        raise ConfigError(
            "evaluate takes a run's folder, which says how to build the environment. For a policy of no run, "
            "call policy.save(path), and then evaluate(path, {'env.id': ID})."
        )
    request = EvalOptions(episodes, greedy, best, seed, video, record, policy, random, trust)
    return play_saved(run_dir, dict(overrides or {}), request, lambda game: None)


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
    run_dir: FilePath, overrides: dict[str, Any], request: EvalOptions, on_game: Callable[[Played], None]
) -> dict[str, Any]:
    """Score a saved policy as `evaluate` does, and call `on_game` with each game as it ends."""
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
        policies = _policies(saved, overrides, config)
        experiment = resources.enter_context(_experiment(config, watcher, was_given="env.id" in overrides))
        experiment = replace(experiment, seed=seed, mapping=mapping, reconfigured=fresh)
        first = saved.facts["environments"]  # The run may still be using the numbers below this.
        numbers = range(first, first + eval_env_count(config, episodes))
        networks = {name: policy.settings for name, policy in policies.items()}
        settings = EvalConfig(episodes=episodes, greedy=request.greedy, max_steps=None)
        plan = EvaluationPlan(experiment, numbers, None, networks, settings, scored=chosen)
        environments = resources.enter_context(ExitStack())
        group = _restored_group(plan, saved, environments)
        if recording:
            recording.begin(mapping.spaces[chosen], f"A policy's episodes in {config.env.name}, recorded by simmaster.")
        source = {"checkpoint": str(saved.path), "steps": saved.facts["steps"]}
        source |= {"dataset": str(recording.folder)} if recording else {}
        supervision = None if recording or video or config.env.tensor is True else _supervision(saved)
        if supervision is None or not saved.facts.get("restarts"):  # A crash in native code would end this process.
            games = play(policies, group, episodes, seed, request.greedy, on_step=recording.add if recording else None)
            try:
                return summarise_scores(_announced(games, on_game, recording, group.size), mapping, chosen) | source
            except SimmasterError as error:
                if supervision is None or not group.steps or isinstance(error, FatalError):
                    raise (RunError if group.steps else ConfigError)(str(error)) from error.__cause__
                logging.getLogger("simmaster").warning("the episodes start again in a child process, since %s", error)
        with suppress(Exception):  # What has crashed may fail to close.
            environments.close()
        return _play_in_child(plan, supervision, saved, policies) | source


def _policies(saved: SavedRun, overrides: dict[str, Any], config: Config) -> dict[str, Policy]:
    policies = {name: saved.policy(name, overrides) for name in saved.names}
    device = device_for(config.run.device, [(policy.settings, policy.spaces) for policy in policies.values()])
    return {name: policy.to(device) for name, policy in policies.items()}


@contextmanager
def _experiment(config: Config, watcher: Watcher | None, was_given: bool) -> Iterator[Experiment]:
    """Yield how to build the environments. `was_given` says that `env.id` comes from the user, and not the run."""
    with ExitStack() as importable:
        try:
            _, experiment = importable.enter_context(open_experiment(config))
        except ConfigError as error:
            if was_given or not str(error).startswith("env.id: there is no"):
                raise
            raise ConfigError(f"{error}\nThe run found it there. If it has moved, add env.id=NEW_PLACE.") from None
        if isinstance(experiment.builder, TensorFactory):
            experiment = replace(experiment, builder=replace(experiment.builder, watcher=watcher))
        yield replace(experiment, mode="eval", clip_rewards=False)


def _restored_group(plan: EvaluationPlan, saved: SavedRun, environments: ExitStack) -> AnyGroup:
    """Build the environments, check that they fit the policies, and load their saved states."""
    experiment, numbers = plan.experiment, plan.numbers
    assert experiment.mapping is not None
    try:
        group = environments.enter_context(closing(build_group(experiment, numbers, EVAL_INCARNATION)))
        environments.enter_context(global_generators_kept(*group.shared_spaces))
        check_playable(found := probe_group(group), experiment.mapping)
        check_random(found, experiment.mapping, plan.scored or experiment.mapping.lead, "random")
        states = states_for(numbers, env_states_in(saved.checkpoint.user_states()))
        load_states(group, numbers, states, experiment.reconfigured)
    except SimmasterError as error:
        raise ConfigError(str(error)) from error.__cause__
    if states:
        _warn_of_states_left_out(experiment.reconfigured)
    return group


def _announced(
    games: Iterable[Played], on_game: Callable[[Played], None], recording: Recording | None, environments: int
) -> Iterator[Played]:
    for game in games:
        if recording:
            recording.keep(game.number % environments)
        on_game(game)
        yield game


def _supervision(saved: SavedRun) -> SimulatorsConfig | None:
    """Return the run's limits on a simulator process, or None if it had no such processes."""
    trained = saved.checkpoint.config["simulators"]
    if trained["processes"] == 0:
        return None
    return SimulatorsConfig(**{key: trained[key] for key in ("max_restarts", "timeout_seconds", "startup_seconds")})


def _play_in_child(
    plan: EvaluationPlan, limits: SimulatorsConfig, saved: SavedRun, policies: Mapping[str, Policy]
) -> dict[str, Any]:
    """Score the policies as a run's periodic evaluation would, in a process that is restarted if it fails."""
    states = {name: policy.state_dict(prefix="policy.") for name, policy in policies.items()}
    try:
        with closing(Evaluator(plan, limits, Restarts(limits.max_restarts, is_logged=False), lambda: None)) as child:
            child.submit(Snapshot(saved.facts["steps"], states, saved.facts, saved.checkpoint.user_states()))
            while (scored := child.poll()) is None:
                time.sleep(_POLL_SECONDS)
    except SimmasterError as error:
        raise RunError(str(error)) from error.__cause__
    return scored[1]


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
