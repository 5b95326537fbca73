"""Turning pydantic's validation errors into messages that name the config key, its line and the fix."""

from collections.abc import Iterator, Mapping
from typing import get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from simmaster.config.algorithms import PPOConfig, shipped_keys
from simmaster.config.policies import as_shared
from simmaster.config.registry import ALGORITHMS
from simmaster.config.schema import Config, NamedPolicyConfig
from simmaster.config.section import Section
from simmaster.config.values import Key
from simmaster.errors import brief, misspelt, nearest

_MAIN_KEYS = {"algorithm": "name", "demonstrations": "dataset", "env": "id", "master": "class", "policy": "network"}
_OTHER_NAMES = {  # What other frameworks call our keys.
    "clip_param": "clip",
    "clip_range": "clip",
    "desired_kl": "kl_target",
    "ent_coef": "entropy_coef",
    "env_kwargs": "kwargs",
    "eval_freq": "every_steps",
    "frozen": "train",
    "grad_clip": "max_grad_norm",
    "lambda": "gae_lambda",
    "learning_rate": "lr",
    "max_steps": "steps",
    "multiagent": "policies",
    "n_envs": "count",
    "n_eval_episodes": "episodes",
    "n_steps": "segment_steps",
    "num_envs": "count",
    "num_sgd_iter": "epochs",
    "num_steps": "segment_steps",
    "num_workers": "processes",
    "optimiser": "optimizer",
    "optimizer_class": "optimizer",
    "param_groups": "parameter_groups",
    "policy_kwargs": "network_kwargs",
    "total_timesteps": "steps",
    "trainable": "train",
    "update_epochs": "epochs",
    "vf_coef": "value_coef",
    "vf_loss_coeff": "value_coef",
    "weight_decay": "optimizer_kwargs",
}
_EXPLAINED = {  # Other frameworks' keys for which a bare name would mislead, or that have none here.
    "activation_fn": "Did you mean 'policy.network_kwargs.activation'?",
    "best_model_save_path": "Leave it out: the run folder keeps the best checkpoint.",
    "net_arch": "Did you mean 'policy.network_kwargs.hidden'? Beside it, 'critic_hidden' is for the value's layers.",
    "target_kl": "No key ends an update early. 'algorithm.kl_target' adapts the learning rate to the KL instead.",
    "use_sde": "There is no gSDE.",
}
_OFF_POLICY_NAMES = {  # The same, for an algorithm with a replay buffer, and what differs.
    "batch_size": ("minibatch_size", ""),
    "buffer_size": ("replay_size", ""),
    "ent_coef": ("temperature", "It is the first value, and is then learned."),
    "exploration_final_eps": ("epsilon", "It takes a schedule."),
    "exploration_fraction": ("epsilon", "It takes a schedule."),
    "gradient_steps": ("updates_per_step", "That is for each step of an environment, not for each round."),
    "n_steps": ("n_step", ""),
    "replay_buffer_class": ("hindsight", "It is on by itself if the observations have goals."),
    "target_entropy": ("entropy_per_dimension", ""),
    "target_update_interval": ("target_every", "It counts updates."),
    "tau": ("target_tau", ""),
    "train_freq": ("updates_per_step", "A train_freq of 4 is 0.25."),
}


def describe(
    error: ValidationError,
    origins: Mapping[Key, str],
    section: type[Section] = Config,
    above: Key = (),
    algorithm: type[Section] = PPOConfig,
) -> str:
    """Format validation errors, one to a line, each prefixed with the file and line that `origins` has for its key.

    `section` is the class that was validated, and `above` is its key within the full config.
    """
    problems = error.errors()
    if any(problem["type"] == "extra_forbidden" for problem in problems):  # A misspelt key is also a missing one.
        problems = [problem for problem in problems if problem["type"] != "missing"]
    if misnamed := [problem for problem in problems if (*above, *problem["loc"])[-2:] == ("algorithm", "name")]:
        problems = misnamed  # Which keys an algorithm has depends on its name.
    lines = []
    for problem in problems:
        key = (*above, *(str(part) for part in problem["loc"]))
        below = (origin for given, origin in origins.items() if given[: len(key)] == key)
        origin = origins.get(key) or next(below, None) if key else None
        unknown = problem["type"] == "extra_forbidden"
        sentence = _unknown_key(key, section, above, algorithm) if unknown else _wrong_value(key, problem)
        lines.append(f"{origin}: {sentence}" if origin else sentence)
    return "\n".join(lines)


def _wrong_value(key: Key, problem: ErrorDetails) -> str:
    name, value = ".".join(key), problem["input"]
    match problem["type"]:
        case "missing":
            return f"{name} is required."
        case "value_error":
            text = f"{name} {problem['ctx']['error']}".strip()
            return text if text.endswith((".", "?")) else f"{text}."
        case "model_type" | "dict_type":
            main = "agents" if len(key) == 2 and key[0] == "policies" else _MAIN_KEYS.get(".".join(as_shared(key)))
            main = main if isinstance(value, str) else None
            hint = f" Did you mean {name}.{main}: {value}?" if main else ""
            if main and value.startswith(f"{main}:"):
                hint = " Put a space after the colon."
            elif main == "network" and value.endswith("Policy"):
                hint = " Leave it out: the network follows from the observation space."
            return f"{name} must be a section of `key: value` lines, not {brief(value)}.{hint}"
        case "int_from_float":
            return f"{name} must be a whole number, not {brief(value)}."
        case "bool_parsing" | "bool_type":
            return f"{name} must be true or false, not {brief(value)}."
    shown = "empty" if value is None else brief(value)
    return f"{name} {problem['msg'].replace('Input should', 'must')}, not {shown}."


def _unknown_key(key: Key, section: type[Section], above: Key, algorithm: type[Section]) -> str:
    if section is Config and key[0] == "policies":
        if key[2:] == ("policy",):
            return f"unknown key {'.'.join(key)!r}. Put its keys straight under {'.'.join(key[:2])}."
        if key[2:] == key[-1:] and key[-1] in algorithm.model_fields:
            return f"unknown key {'.'.join(key)!r}. Did you mean '{'.'.join(key[:2])}.algorithm.{key[-1]}'?"
        section, above = NamedPolicyConfig, key[:2]
    if key[-2:] == ("eval", "deterministic"):
        return "unknown key 'eval.deterministic'. Did you mean 'eval.greedy'?"
    if key[-1] in _EXPLAINED:
        return f"unknown key {'.'.join(key)!r}. {_EXPLAINED[key[-1]]}"
    of_algorithm = key[-2:-1] == ("algorithm",)
    ours, remark = _OFF_POLICY_NAMES.get(key[-1], ("", ""))
    if of_algorithm and ours in algorithm.model_fields and "replay_size" in algorithm.model_fields:
        return f"unknown key {'.'.join(key)!r}. Did you mean {'.'.join((*key[:-1], ours))!r}? {remark}".strip()
    if of_algorithm and (owners := [name for name in ALGORITHMS if key[-1] in shipped_keys(name).model_fields]):
        names = " and ".join(filter(None, [", ".join(owners[:-1]), owners[-1]]))
        return f"{'.'.join(key)} is a key of {names} only. Remove it, or change algorithm.name."
    known = list(_keys(section, above, algorithm))
    # Every item of a list has the same keys.
    parent = (*above, *(part for part in key[len(above) : -1] if not part.isdecimal()))
    siblings = [other[-1] for other in known if other[:-1] == parent]
    word = _OTHER_NAMES.get(key[-1], key[-1])
    elsewhere = {other[-1]: other for other in known}
    if word not in siblings and word in elsewhere:
        meant = elsewhere[word]
    elif match := word if word in siblings else misspelt(word, siblings):
        meant = (*key[:-1], match)
    elif match := nearest(word, elsewhere, cutoff=0.9):
        meant = elsewhere[match]
    else:
        is_users = of_algorithm and algorithm not in [shipped_keys(name) for name in ALGORITHMS]
        hint = f" To add one, annotate it in the class: `{key[-1]}: float = 1.0`." if is_users else ""
        return f"unknown key {'.'.join(key)!r}. The keys there are: {', '.join(siblings)}.{hint}"
    return f"unknown key {'.'.join(key)!r}. Did you mean {'.'.join(meant)!r}?"


def _keys(section: type[Section], above: Key, algorithm: type[Section]) -> Iterator[Key]:
    for name, field in section.model_fields.items():
        yield (key := (*above, field.alias or name))
        if get_origin(field.annotation) is dict:
            continue
        for kind in [algorithm] if key == ("algorithm",) else get_args(field.annotation) or [field.annotation]:
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from _keys(kind, key, algorithm)
