"""`simmaster check`: validating a config, and trying its environment and one update, without training."""

import statistics
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from simmaster.config.algorithms import OnPolicyConfig
from simmaster.config.loading import Source, plain_config
from simmaster.config.policies import entry_for, policies_importable
from simmaster.config.schema import Config, PolicyConfig, RunConfig
from simmaster.envs.from_config import open_experiment
from simmaster.envs.multiagent.policy_mapping import PolicyMapping, single_agent_mapping
from simmaster.errors import ConfigError, explain
from simmaster.evaluation.environments import open_eval_envs
from simmaster.files import working_folder_kept
from simmaster.launch.cores import kept_to_cores
from simmaster.launch.limits import free_ram
from simmaster.launch.ranks import Rank
from simmaster.report.text import counted
from simmaster.rundir.lock import check_writable
from simmaster.rundir.resume import StartingPoint, compare, with_trained_encoding
from simmaster.rundir.trust import open_config
from simmaster.runtime.callbacks import open_callbacks
from simmaster.runtime.capacity import check_room_to_launch, check_room_to_train
from simmaster.runtime.listening import keys_for
from simmaster.simulators.placement import Placement, check_counts, follows_timing, placement_for
from simmaster.simulators.probing import call_in_child, find_policy_mapping, fit_config, probe_environment
from simmaster.tensor_envs.opening import open_tensor_env
from simmaster.tools.trial import Trial, try_environment, try_tensor_environment

if TYPE_CHECKING:
    from simmaster.learn.handle import LearnerHandle
    from simmaster.policy.policy import Policy
    from simmaster.training.method import RunPolicies

_SLOW_STEP_SECONDS = 0.02
_FEW_UPDATES = 50


def check(source: Source, overrides: Mapping[str, Any], trust: bool = False, play: bool = True) -> dict[str, Any]:
    """Dry-run a config, writing nothing, and return the findings. Whatever would stop `train` is a `ConfigError`.

    Without `play`, it only builds the environment and the policies.
    """
    config = open_config(source, overrides, trust)
    trial = timing = tensor_env = None
    earlier = StartingPoint.find(check_writable(config.run.dir), config).checkpoint if config.run.dir else None
    config = with_trained_encoding(config, earlier)
    check_counts(config)
    keys_for(config.simulators)  # It is called only for its errors, before anything slow.
    with ExitStack() as resources:
        resources.enter_context(working_folder_kept())
        resources.enter_context(kept_to_cores(config.run.cores))
        resources.enter_context(policies_importable(config))
        resources.enter_context(open_callbacks(config.run.callbacks, ()))
        if config.env.id is not None:
            config, experiment = resources.enter_context(open_experiment(config))
        if config.env.id is None:
            config, mapping = find_policy_mapping(config, None)
        elif config.env.tensor is True:
            config, tensor_env = resources.enter_context(open_tensor_env(config, experiment, Rank()))
            trial = try_tensor_environment(config, experiment, tensor_env) if play else None
            mapping = single_agent_mapping(config, tensor_env.spaces)
        elif not play:
            config, mapping, timing = probe_environment(config, experiment)
        else:
            run = RunConfig(seed=config.run.seed, deterministic=config.run.deterministic)
            policy = PolicyConfig(encoding_version=config.policy.encoding_version)
            env, named = config.env, config.policies
            alone = Config(env=env, simulators=config.simulators, policy=policy, policies=named, run=run)
            trial = call_in_child(partial(try_environment, alone), config.simulators, "the environment did not pass")
            if follows_timing(config):  # It is timed as a run would time it, without the trial's inspections.
                config, mapping, timing = probe_environment(config, experiment)
            else:
                config, mapping = fit_config(config, trial.probed)
        placement = placement_for(config, mapping, timing, Rank())
        check_room_to_launch(config, mapping, placement)
        resources.enter_context(open_eval_envs(config, mapping, lambda: None))

        from simmaster.runtime.policies import (
            build_learners,
            clone_demonstrations,
            closing_learners,
            device_of,
            ram_needed,
            resolve_policies,
            restore_learners,
        )
        from simmaster.training.master import open_master_factory

        resources.enter_context(open_master_factory(config.master))
        resolved = resolve_policies(config, mapping, earlier, Rank(), trust, placement)
        device = device_of(resolved, env=tensor_env)
        config = resolved.config
        ram = {"master": psutil.Process().memory_info().rss}
        if earlier is not None:
            compare(config, earlier)
        learners = build_learners(resolved, device)
        resources.enter_context(closing_learners(learners))
        ram |= (needs := ram_needed(resolved, learners))
        check_room_to_train(config, needs, device.type, Path(config.run.dir or "runs/new").absolute())
        restore_learners(resolved, learners)
        next(clone_demonstrations(resolved, learners, lambda: None), None)  # It reads them all, and takes one step.
        warnings = _rehearse(resolved, learners, trial) if play else []
        if config.eval is not None and config.simulators.processes and tensor_env is None:
            ram["evaluation"] = ram["master"]
        policies = {name: _policy(resolved, name, learner.policy, device, trial) for name, learner in learners.items()}
    simulators = len(placement.simulators)
    if trial is not None and simulators:
        processes = simulators * trial.process_bytes if config.simulators.processes else 0
        ram["simulators"] = processes + config.env.count * trial.environment_bytes
    elif timing is not None:
        ram["simulators"] = simulators * timing.process_bytes
    warnings += trial.warnings.values() if trial else []
    if trial is not None and trial.step_seconds > _SLOW_STEP_SECONDS:
        processes = max(1, simulators)
        least = f"{config.run.steps * trial.step_seconds / processes / 60:,.1f} minutes"
        advice = "" if timing else " More processes will help if there are cores, or if the environment mostly waits."
        if isinstance(config.algorithm, OnPolicyConfig) and (off_policy := _off_policy_for(mapping)):
            advice += f" algorithm.name={off_policy} usually needs far fewer steps."
        warnings.append(
            f"at this step time, run.steps takes at least {least} with simulators.processes={processes}.{advice}"
        )
    lead = resolved.specs[mapping.lead].config
    share = mapping.seats(mapping.lead) / sum(map(mapping.seats, mapping.spaces))
    updates = lead.needs.updates_in(round(share * config.run.steps), lead.env.count)
    if updates is not None and updates < _FEW_UPDATES and config.run.steps and resolved.specs[mapping.lead].entry.train:
        advice = lead.needs.for_more_updates(_off_policy_for(mapping))
        warnings.append(f"the budget, run.steps, buys only {counted(updates, 'update')}. {advice}")
    total, available = sum(ram.values()), free_ram() + ram["master"]
    if total > available:
        warnings.append("the run may not fit in RAM. Lower env.count, or the algorithm's batch or minibatch size.")
    return {
        "config": plain_config(config),
        **{key: policies[mapping.lead][key] for key in ("observation_space", "action_space", "network")},
        "environment": _findings(trial, mapping.lead) if trial else None,
        **({"policies": policies} if mapping.several else {}),
        "updates": updates,
        "device": str(device),
        "simulators": _simulators(config, placement) if simulators else None,
        "memory_bytes": {**ram, "total": total, "available": available},
        "warnings": warnings,
    }


def _off_policy_for(mapping: PolicyMapping) -> str | None:
    """Name the off-policy algorithm that suits the leading policy's actions, if one does."""
    from simmaster.policy.actions import is_continuous, is_discrete

    acted = mapping.spaces[mapping.lead].action
    return "sac" if is_continuous(acted) else "dqn" if is_discrete(acted) else None


def _rehearse(resolved: "RunPolicies", learners: Mapping[str, "LearnerHandle"], trial: Trial | None) -> list[str]:
    """Try an update of each trainable policy, on the run's device. Return any warnings, or raise a `ConfigError`."""
    from simmaster.training.method import method_for

    if trial is None and resolved.config.env.info_keys:  # Only the outside simulators know those entries' shapes.
        return []
    warnings = []
    for name, spec in resolved.specs.items():
        try:
            if spec.entry.train:
                warnings += method_for(spec.config).rehearse(spec, learners[name], trial.samples[name] if trial else [])
        except Exception as error:
            which = f" of the policy {name}" if resolved.mapping.several else ""
            device = learners[name].policy.device
            raise ConfigError(f"a trial update{which} on {device} failed:\n{explain(error)}") from error
    return warnings


def _policy(
    resolved: "RunPolicies", name: str, policy: "Policy", device: object, trial: Trial | None
) -> dict[str, Any]:
    from simmaster.policy.description import describe_policy, list_layers

    own = resolved.specs[name].config
    return {
        "agents": resolved.mapping.describe(name),
        "train": entry_for(resolved.config, name).train,
        "observation_space": str(policy.spaces.observation),
        "action_space": str(policy.spaces.action),
        "network": {
            "summary": describe_policy(own, policy.spaces.observation, device),
            "parameters": sum(parameter.numel() for parameter in policy.parameters()),
            "frozen": sum(parameter.numel() for parameter in policy.parameters() if not parameter.requires_grad),
            "layers": list_layers(policy),
        },
        "algorithm": plain_config(own)["algorithm"],
        "random_play": _episodes(trial, name) if trial else None,
    }


def _simulators(config: Config, placement: Placement) -> dict[str, Any]:
    return {
        "processes": len(placement.simulators) if config.simulators.processes else 0,
        "groups": sum(map(len, placement.simulators)),
        "summary": placement.description,
    }


def _episodes(trial: Trial, policy: str) -> dict[str, Any]:
    returns, lengths = trial.returns.get(policy, []), trial.lengths.get(policy, [])
    return {
        "episodes": len(returns),
        "return_mean": statistics.fmean(returns) if returns else None,
        "length_mean": statistics.fmean(lengths) if lengths else None,
    }


def _findings(trial: Trial, policy: str) -> dict[str, Any]:
    return {
        "steps": trial.steps,
        "step_seconds": trial.step_seconds,
        **_episodes(trial, policy),
        "reward_range": list(trial.reward_range),
        "info_numbers": trial.info_numbers,
        "action_masks": trial.masks,
        "repeatable": trial.repeatable,
        "seeds_matter": trial.seeds_matter,
    }
