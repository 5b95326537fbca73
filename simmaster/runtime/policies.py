"""Setting up each policy of a run: resolving its settings, building its learner, and loading any saved weights."""

import logging
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from simmaster.config.algorithms import PPOConfig
from simmaster.config.policies import entry_for, for_policy, given, with_resolved
from simmaster.config.schema import Config, DemonstrationsConfig
from simmaster.config.values import Schedule
from simmaster.envs.datasets import read_demonstrations
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import ConfigError, name_of
from simmaster.launch.limits import free_ram
from simmaster.launch.ranks import Rank
from simmaster.learn.cloning import CloningProgress
from simmaster.learn.collectives import Collectives
from simmaster.learn.handle import LearnerHandle
from simmaster.learn.replayed.handle import ReplayLearnerHandle
from simmaster.policy.description import describe_policy
from simmaster.policy.devices import device_for
from simmaster.policy.heads import check_has_box
from simmaster.report.text import counted
from simmaster.rundir.checkpoint_file import Checkpoint
from simmaster.rundir.replay_files import saved_parts
from simmaster.rundir.resume import check_same_policies
from simmaster.rundir.starting_weights import load_starting_weights, with_loaded_settings
from simmaster.runtime.capacity import check_room
from simmaster.simulators.placement import NO_SIMULATORS, Placement
from simmaster.spaces.description import Spaces
from simmaster.tensor_envs.adapter import TensorEnv
from simmaster.training.footprint import WEIGHT_COPIES
from simmaster.training.method import PolicySpec, RunPolicies, method_for, resolve_for_spaces


def resolve_policies(
    config: Config,
    mapping: PolicyMapping,
    checkpoint: Checkpoint | None,
    rank: Rank,
    trust: bool = False,
    placement: Placement = NO_SIMULATORS,
    spare_environment: int = 0,
) -> RunPolicies:
    """Resolve each policy's settings from its spaces, any run that it loads weights from, and the checkpoint."""
    configs, resumes = {}, checkpoint.facts["resumes"] + 1 if checkpoint else 0
    if checkpoint is not None:
        check_same_policies(mapping.spaces, checkpoint)
    config = _with_first_demonstrations(config, checkpoint)
    check_has_box(config.policy, mapping.spaces.values())
    if config.demonstrations is not None and len(mapping.spaces) > 1:
        raise ConfigError(
            f"demonstrations are for one policy, but the run has {', '.join(mapping.spaces)}. "
            "Clone them in a run of their own, with run.steps=0, and give that as one policy's `load`."
        )
    for name, spaces in mapping.spaces.items():
        with _naming(name, mapping):
            own, entry = for_policy(config, name, mapping.seats(name)), entry_for(config, name)
            check_has_box(entry, [spaces])
            chosen = given(entry) | (given(config.policy) if entry.load is None else {})
            own = with_loaded_settings(own, name, chosen, checkpoint, trust)
            if not entry.train and not method_for(own).can_train(own, spaces):
                own = own.model_copy(update={"algorithm": PPOConfig(name="ppo")})  # It can hold any policy.
            configs[name] = resolve_for_spaces(_as_first_resolved(own, name, checkpoint), spaces)
            if entry.train:
                _warn_of_steps_at_no_rate(configs[name], f" of {name}" if mapping.several else "")
    specs = {
        name: PolicySpec(own, mapping.spaces[name], name, resumes, rank, placement, spare_environment, mapping.several)
        for name, own in configs.items()
    }
    if not mapping.several:
        return RunPolicies(configs[mapping.lead], mapping, specs, checkpoint)
    model = min(mapping.spaces)  # This is not the leading policy, which a resume may change.
    shared = _as_first_resolved(for_policy(config, "", mapping.seats(model)), "", checkpoint)
    shared = resolve_for_spaces(shared, mapping.spaces[model])
    return RunPolicies(with_resolved(config, shared, configs), mapping, specs, checkpoint)


def _warn_of_steps_at_no_rate(config: Config, whose: str) -> None:
    """Warn if the learning rate's schedule ends at 0 before the run does, as it may once `run.steps` is raised."""
    rate, steps = getattr(config.algorithm, "lr", None), config.run.steps
    if not isinstance(rate, Schedule):
        return
    zeros = [step for step, _ in takewhile(lambda point: point[1] == 0, reversed(rate))]
    if zeros and zeros[-1] < steps:
        logging.getLogger("simmaster").warning(
            "algorithm.lr%s is 0 from step %s on, so the steps from there to run.steps, %s, teach nothing. "
            "Give a schedule that lasts as long as the run.",
            whose,
            f"{zeros[-1]:,}",
            f"{steps:,}",
        )


def device_of(policies: RunPolicies, local_rank: int | None = None, env: TensorEnv | None = None) -> torch.device:
    """Choose the device on which all the policies act and learn, which is a tensor `env`'s if there is one.

    With several ranks, `local_rank` picks the GPU.
    """
    if env is not None:
        return env.device
    networks, run = [(spec.config.policy, spec.spaces) for spec in policies.specs.values()], policies.config.run
    return device_for(run.device, networks, local_rank, bf16=run.precision == "bf16")


def describe_policies(policies: RunPolicies, device: torch.device) -> str:
    """Describe each policy's algorithm, network and observations in a line."""
    lines = []
    for name, spec in policies.specs.items():
        own, entry = spec.config, spec.entry
        text = name_of(own.algorithm.name) if entry.train else "frozen"
        if entry.self_play:
            text += " with self-play"
        if own.policy.load is not None:
            text += f", loaded from {Path(own.policy.load).name}"
        elif not entry.train and policies.checkpoint is None:
            text += " and untrained"
        text += f", {describe_policy(own, spec.spaces.observation, device)}"
        lines.append(f"{name} ({policies.mapping.describe(name)}): {text}" if policies.mapping.several else text)
    return "\n".join(lines)


def build_learners(
    policies: RunPolicies, device: torch.device, collectives: Collectives | None = None
) -> dict[str, LearnerHandle]:
    """Build each policy's network and learner."""
    learners = {}
    with _weights_kept_within_ram(policies.config):
        for name, spec in policies.specs.items():
            with _naming(name, policies.mapping):
                learners[name] = method_for(spec.config).build_learner(spec, device, collectives)
    return learners


@contextmanager
def closing_learners(learners: Mapping[str, LearnerHandle]) -> Iterator[None]:
    """After the block, close what the learners hold, unless a learner's thread is running and will do so itself."""
    try:
        yield
    finally:
        for learner in learners.values():
            if not learner.thread.is_alive():
                learner.resources.close()


def ram_needed(policies: RunPolicies, learners: Mapping[str, LearnerHandle]) -> dict[str, int]:
    """Estimate the bytes that training all the policies will take, by part."""
    total: Counter[str] = Counter()
    for name, spec in policies.specs.items():
        total.update(method_for(spec.config).footprint(spec, learners[name]))
    return dict(total)


def restore_learners(policies: RunPolicies, learners: Mapping[str, LearnerHandle]) -> None:
    """Load each learner's state from the checkpoint, or in a new run any weights that `policy.load` names."""
    for name, spec in policies.specs.items():
        with _naming(name, policies.mapping):
            if policies.checkpoint is not None:
                _resume(learners[name], name, policies.checkpoint)
            elif spec.config.policy.load is not None:
                learned = load_starting_weights((handle := learners[name]).policy, spec.config, name)
                if isinstance(handle, ReplayLearnerHandle):
                    handle.learner.inherit(learned)


def clone_demonstrations(
    policies: RunPolicies, learners: Mapping[str, LearnerHandle], check_signals: Callable[[], None]
) -> Iterator[CloningProgress]:
    """In a new run with `demonstrations`, read them and fit the policy to them, yielding after each gradient step."""
    if policies.config.demonstrations is not None and policies.checkpoint is None:
        [(name, spec)] = policies.specs.items()
        data = read_demonstrations(policies.config.demonstrations.dataset, spec.spaces, check_signals)
        episodes, steps = counted(len(data.lengths), "episode"), counted(int(data.lengths.sum()), "step")
        logging.getLogger("simmaster").info("the demonstrations have %s, in %s.", steps, episodes)
        for progress in method_for(spec.config).clone(spec, learners[name], data):
            check_signals()
            yield progress


def _resume(learner: LearnerHandle, name: str, checkpoint: Checkpoint) -> None:
    try:
        learner.policy.spaces.check_fit(Spaces.build(checkpoint.facts["spaces"][name]))
        learner.restore(state := checkpoint.tensors(f"{name}/"), checkpoint.facts["steps"])
    except (ConfigError, RuntimeError) as error:
        raise ConfigError(
            f"{checkpoint.path} cannot be resumed, since your code or its arguments have changed: {error}"
        ) from None
    if isinstance(learner, ReplayLearnerHandle):
        learner.restore_replay(state, saved_parts(checkpoint, name))


def _as_first_resolved(config: Config, name: str, checkpoint: Checkpoint | None) -> Config:
    """Give keys such as `batch_size: auto` their values from the run's first start, even if `env.count` has changed."""
    if checkpoint is None:
        return config
    saved, keys = checkpoint.settings_of(name)["algorithm"], config.algorithm
    first = {key: saved[key] for key in config.needs.resolved_once if getattr(keys, key) == "auto" and key in saved}
    return config.model_copy(update={"algorithm": keys.model_copy(update=first)})


@contextmanager
def _naming(name: str, mapping: PolicyMapping) -> Iterator[None]:
    """Reword a `ConfigError` raised in the block to begin with `policies.<name>`, if there are several policies."""
    try:
        yield
    except ConfigError as error:
        if not mapping.several:
            raise
        key, text = f"policies.{name}", str(error)
        own, renamed = re.subn(r"^policy\.|^(?=algorithm\.)", f"{key}.", text)
        raise ConfigError(own if renamed else f"{key}: {text}") from error.__cause__


def _with_first_demonstrations(config: Config, checkpoint: Checkpoint | None) -> Config:
    """Keep a resumed run's `demonstrations` even if the config now leaves them out, since defaults follow from them."""
    if checkpoint is None:
        return config
    if (cloned := checkpoint.config.get("demonstrations")) is None and config.demonstrations is not None:
        raise ConfigError(
            f"demonstrations are cloned only when a run begins, but {checkpoint.path.parents[1]} holds one already. "
            "Choose another run.dir. There, policy.load can start from this run's weights."
        )
    kept = config.demonstrations or (cloned and DemonstrationsConfig.model_validate(cloned))
    return config.model_copy(update={"demonstrations": kept})


@contextmanager
def _weights_kept_within_ram(config: Config) -> Iterator[None]:
    """Count parameters as this thread creates them, and raise `ConfigError` as soon as they would not fit in RAM."""
    builder, total, free = threading.get_ident(), 0, free_ram()

    def count(module: Any, name: str, parameter: Any) -> None:
        nonlocal total
        if threading.get_ident() == builder and parameter is not None and not is_lazy(parameter):
            total += parameter.nbytes
            if total > free / 2:
                check_room(config, {"weights": WEIGHT_COPIES * total})

    with register_module_parameter_registration_hook(count):
        yield
