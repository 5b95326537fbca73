"""`check`: all that can be learned about a config without training."""

import statistics
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import psutil

from simmaster.config.loading import Source, load_config, plain_config
from simmaster.config.references import importable
from simmaster.config.schema import Config, RunConfig
from simmaster.launch.limits import free_memory, usable_cores
from simmaster.runtime.callbacks import open_callbacks
from simmaster.runtime.capacity import check_room, check_room_to_launch, weights_kept_within_memory
from simmaster.runtime.changes import compare
from simmaster.runtime.claim import writable
from simmaster.runtime.eval_envs import open_eval_envs
from simmaster.runtime.outset import Outset, carried_on
from simmaster.runtime.probing import find_spaces, try_apart
from simmaster.simulators.placement import fit_vector_size, placement_for
from simmaster.simulators.recipes import open_experiment
from simmaster.tools.trial import Trial, try_environment
from simmaster.wire.spaces import Spaces

_SLOW_STEP_SECONDS = 0.02


def check(source: Source, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The findings, as plain data. Whatever would stop `train` is a `ConfigError`. Nothing is written."""
    config, trial = load_config(source, overrides), None
    earlier = Outset.find(writable(config.run.dir), config).checkpoint if config.run.dir else None
    config = carried_on(config, earlier)
    placement_for(config, usable_cores())
    with ExitStack() as resources:
        resources.enter_context(importable(config.policy.network, "policy.network"))
        resources.enter_context(open_callbacks(config.run.callbacks, ()))
        if config.env.id is None:
            config, spaces = find_spaces(config, None)
        else:
            config, _ = resources.enter_context(open_experiment(config))
            alone = Config(env=config.env, simulators=config.simulators, run=RunConfig(seed=config.run.seed))
            trial = try_apart(partial(try_environment, alone), config.simulators, "the environment did not pass")
            config, spaces = fit_vector_size(config, trial.fixed_size), Spaces.build(trial.spaces)
        check_room_to_launch(config, spaces)
        resources.enter_context(open_eval_envs(config, spaces, lambda: None))

        from simmaster.policy.description import describe_policy, list_layers
        from simmaster.runtime.restoring import restore
        from simmaster.training.footprint import footprint
        from simmaster.training.setup import build_learner, choose_device, resolve_for_spaces
        from simmaster.training.subclass import open_master_factory

        resources.enter_context(open_master_factory(config.master))
        config, device = resolve_for_spaces(config, spaces), choose_device(config.run.device)
        memory = {"master": psutil.Process().memory_info().rss}
        if earlier is not None:
            compare(config, earlier)
        with weights_kept_within_memory():
            learner = build_learner(config, spaces, choose_device("cpu"))
        memory |= (needs := footprint(config, policy := learner.policy))
        if device.type == "cpu":
            check_room(needs)
        restore(learner, config, earlier)
        if config.eval is not None and config.simulators.processes:
            memory["evaluation"] = memory["master"]
    simulators = len(placement_for(config, usable_cores()))
    if trial is not None and simulators:
        processes = simulators * trial.process_bytes if config.simulators.processes else 0
        memory["simulators"] = processes + config.env.count * trial.environment_bytes
    warnings = list(trial.warnings.values()) if trial else []
    if trial is not None and trial.step_seconds > _SLOW_STEP_SECONDS:
        processes = max(1, simulators)
        hours = config.run.steps * trial.step_seconds / processes / 3600
        warnings.append(
            f"at this step time, run.steps takes at least {hours:.2g} hours with simulators.processes={processes}. "
            "More processes will help if there are cores for them, or if the environment mostly waits."
        )
    total, available = sum(memory.values()), free_memory() + memory["master"]
    if total > available:
        warnings.append("the run may not fit in memory. Lower env.count, or the algorithm's batch or minibatch size.")
    return {
        "config": plain_config(config),
        "observation_space": str(spaces.observation),
        "action_space": str(spaces.action),
        "environment": trial and _findings(trial),
        "network": {
            "summary": describe_policy(config.policy, spaces.observation, device),
            "parameters": sum(parameter.numel() for parameter in policy.parameters()),
            "layers": list_layers(policy),
        },
        "memory_bytes": {**memory, "total": total, "available": available},
        "warnings": warnings,
    }


def _findings(trial: Trial) -> dict[str, Any]:
    return {
        "steps": trial.steps,
        "step_seconds": trial.step_seconds,
        "episodes": len(trial.returns),
        "return_mean": statistics.fmean(trial.returns) if trial.returns else None,
        "length_mean": statistics.fmean(trial.lengths) if trial.lengths else None,
        "reward_range": list(trial.reward_range),
        "info_numbers": trial.info_numbers,
        "action_masks": trial.masks,
        "repeatable": trial.repeatable,
        "seeds_matter": trial.seeds_matter,
    }
