"""Keys that are each sound, but cannot be used together."""

import re
from typing import TYPE_CHECKING

from simmaster.config.addresses import is_private
from simmaster.errors import brief, suggest

if TYPE_CHECKING:
    from simmaster.config.schema import Config


def refuse_conflicts(config: "Config") -> None:
    """Raise a `ValueError` that names the first."""
    _check_finite_differences(config)
    _check_policies(config)
    _check_sources(config)
    _check_reach(config)


def _check_finite_differences(config: "Config") -> None:
    named = any(str(each.algorithm.get("name")).lower() == "finite_differences" for each in config.policies.values())
    unfit = {
        "policies": config.policies,
        "master": config.master,
        "run.deterministic": config.run.deterministic,
        "run.precision=bf16": config.run.precision == "bf16",
        "simulators that are programs of your own": config.env.id is None,
    }
    for key in [key for key, given in unfit.items() if given] if config.evolves or named else ():
        raise ValueError(f"finite_differences cannot be used with {key}")


def _check_policies(config: "Config") -> None:
    for name, entry in config.policies.items():
        if not re.fullmatch(r"[\w-]{1,64}", name):
            raise ValueError(f"policies: {brief(name)} cannot be a name. Use up to 64 letters, digits, _ and -")
        if not entry.agents and any(other.agents for other in config.policies.values()):
            hint = suggest(name, [key for key, other in config.policies.items() if other.agents])
            raise ValueError(f"policies.{name}.agents is required. {hint * hint.startswith('Did')}".strip())
        if entry.self_play is not None and not entry.train:
            raise ValueError(f"policies.{name}.self_play needs train: true, since a frozen policy has no past")


def _check_sources(config: "Config") -> None:
    """The keys that say where states come from must agree."""
    env, simulators = config.env, config.simulators
    spaces = sum(space is not None for space in (env.observation_space, env.action_space))
    if env.id is not None and spaces:
        raise ValueError("env.id has spaces of its own. Leave out env.observation_space and env.action_space")
    if env.id is None and simulators.launcher != "none":
        other = ", unless simulators.launcher is none" if spaces else ""
        raise ValueError(f"env.id is required, as in env.id=CartPole-v1{other}")
    if env.id is None and spaces < 2:
        raise ValueError("without env.id, both env.observation_space and env.action_space are required")
    if env.id is None and (env.kwargs or env.wrappers or dict(env.atari) != dict(type(env.atari)())):
        raise ValueError("env.kwargs, env.wrappers and env.atari need env.id: outside simulators build their own")
    if config.eval is not None and config.eval.env.get("id", env.id) is None:
        raise ValueError("eval needs an environment of its own. Set eval.env.id")
    if simulators.launcher == "none" and simulators.listen is None:
        raise ValueError("simulators.launcher is none, so simulators.listen is required, as in tcp://127.0.0.1:5555")
    if config.run.deterministic and simulators.launcher == "ray":
        raise ValueError("run.deterministic cannot be kept with simulators.launcher=ray, whose nodes come and go")
    if config.run.deterministic and simulators.listen:
        raise ValueError(
            "run.deterministic cannot be kept with outside simulators, which come and go as they like. "
            "Leave out either it or simulators.listen"
        )


def _check_reach(config: "Config") -> None:
    """The keys that say who can reach the master must agree."""
    simulators = config.simulators
    is_guarded = simulators.keys is not None or simulators.launcher == "ray"  # That makes keys of its own.
    if simulators.listen and not (is_guarded or simulators.insecure or is_private(simulators.listen)):
        raise ValueError(
            f"simulators.listen is {simulators.listen}, so anyone who can reach this machine could feed the run. "
            "Set simulators.keys to a folder from `simmaster keygen`, or use 127.0.0.1, "
            "or on a network that you trust set simulators.insecure=true"
        )
    if simulators.ray_address is not None and simulators.launcher != "ray":
        raise ValueError("simulators.ray_address needs simulators.launcher=ray")
    if simulators.launcher == "ray" and simulators.processes == 0:
        raise ValueError("simulators.processes is 0, which keeps the environments in this process and not on Ray")
