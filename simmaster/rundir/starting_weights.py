"""`policy.load`: starting a policy from a run, a checkpoint, a saved policy or a plain safetensors file."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import safetensors.torch

from simmaster.config.off_policy import PLAIN_SAC, SACConfig
from simmaster.config.schema import POLICY_CODE_KEYS, STARTING_KEYS, Config, PolicyConfig
from simmaster.config.section import key_of
from simmaster.errors import ConfigError, name_of
from simmaster.policy.encoders import UserEncoder
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors
from simmaster.policy.weights import STATISTICS, Fit, listed
from simmaster.rundir.checkpoint_file import Checkpoint, PlainWeights
from simmaster.rundir.resume import policy_changes
from simmaster.rundir.saved_run import SavedRun
from simmaster.spaces.description import Spaces

_VALUE = ("returns.", "value_head.", "critics.")
_NOT_STRICT = "To take only the tensors that fit, set policy.load_strict=false."
_NOT_INHERITED = (*STARTING_KEYS, "log_std_init")


class _Source(NamedTuple):
    """A file of weights, and how they fit a policy."""

    path: Path
    fit: Fit
    is_whole: bool
    """Whether all of the file fits, and it lacks nothing that it should have."""
    hint: str
    algorithm: Tensors


def with_loaded_settings(
    config: Config, name: str, chosen: Collection[str], resumed: Checkpoint | None, trust: bool
) -> Config:
    """Give the config the settings of the policy that it loads, if any, except for the keys that the user has `chosen`.

    The same tensors compute something else under another activation or distribution, so those must come with them.
    """
    if config.policy.load is None:
        return config
    if resumed is not None:  # The weights that it first loaded may be gone.
        settings = _inherited(SavedRun(resumed, trust), name, config.policy, chosen)
    else:
        with _opened(config.policy, name, trust) as found:
            settings = config.policy if isinstance(found, Path) else _inherited(*found, config.policy, chosen)
    if settings.class_ is not None:
        config.needs.check_supports("policy.class", ", which comes with policy.load")
    return config.model_copy(update={"policy": settings})


def _inherited(saved: SavedRun, name: str, settings: PolicyConfig, chosen: Collection[str]) -> PolicyConfig:
    """Return a saved policy's settings with the `chosen` ones, or just `settings` if those name another design."""
    theirs = saved.checkpoint.settings_of(name)
    given = {key_of(PolicyConfig, key): value for key, value in settings if key in (*chosen, *_NOT_INHERITED)}
    replaced = {
        key for key in POLICY_CODE_KEYS if given.get(key, "auto") != "auto" and not _is_same(given[key], theirs[key])
    }
    if "class" in replaced or ("network" in replaced and not settings.load_strict):
        return settings
    for key, arguments in POLICY_CODE_KEYS.items():
        if key in replaced and key != "network":
            given.setdefault(arguments, {})
        elif key not in replaced and all("." not in each for each in given.get(arguments, ())):
            given |= {f"{arguments}.{each}": value for each, value in given.pop(arguments, {}).items()}
    return saved.settings(name, given)


def _is_same(code: object, saved: object) -> bool:
    """Return whether a class or a function has the name of a saved reference, or of a saved object's placeholder."""
    ours, theirs = (re.findall(r"\w+", name_of(each).partition(",")[0]) for each in (code, saved))
    return ours[-1:] == theirs[-1:]


def load_starting_weights(policy: Policy, config: Config, name: str) -> Tensors:
    """Copy in the weights that `config.policy.load` names. If strict, any that do not fit are a `ConfigError`.

    Return the tensors of the saved algorithm that the new one should start from.
    """
    with _opened(config.policy, name, trust=False) as found:
        source = _from_plain_file(policy, found) if isinstance(found, Path) else _from_saved(policy, config, *found)
        taken, problems = source.fit
        parameters = dict(policy.named_parameters())
        has_any = bool(taken.keys() & parameters.keys())
        if not has_any or (config.policy.load_strict and not source.is_whole):
            advice = " ".join(filter(None, [source.hint, _NOT_STRICT if has_any else ""]))
            raise ConfigError("\n".join([f"the weights in {source.path} do not fit this network.", *problems, advice]))
        if broken := [key for key, tensor in taken.items() if not tensor.double().isfinite().all()]:
            raise ConfigError(f"{source.path} has numbers that are not finite, in {listed(broken)}.")
    policy.load_state_dict(taken, strict=False)
    for normalizer in policy.inputs.normalizers:
        if source.is_whole and not normalizer.count:
            normalizer.settle()  # The weights were trained on unscaled observations.
    if stuck := [key for key, each in parameters.items() if not each.requires_grad and key not in taken]:
        problems = [*problems, f"  Frozen but not loaded, so they stay as they were first drawn: {listed(stuck)}."]
    if problems:
        summary = (
            f"policy.load took {len(taken)} of the policy's {len(policy.state_dict())} tensors from {source.path}."
        )
        logging.getLogger("simmaster").warning("%s", "\n".join([summary, *problems]))
    return source.algorithm


@contextmanager
def _opened(settings: PolicyConfig, name: str, trust: bool) -> Iterator[tuple[SavedRun, str] | Path]:
    """Yield the saved run and the name of its policy, or the path of a plain file. Errors name `policy.load`."""
    assert settings.load is not None
    try:
        found: tuple[SavedRun, str] | Path
        try:
            saved = SavedRun.open(settings.load, trust=trust)
        except PlainWeights:
            found = Path(settings.load)
        else:
            found = saved, saved.choose(settings.load_name or (name if name in saved.names else None), "Set load_name")
        yield found
    except ConfigError as error:
        raise ConfigError(f"policy.load: {error}".rstrip()) from None


def _from_saved(policy: Policy, config: Config, saved: SavedRun, name: str) -> _Source:
    taken, problems = Fit.of(policy, saved.checkpoint.weights(name))
    changes = "; ".join(map(str, policy_changes(config, saved.checkpoint, name)))
    is_whole, trained_on = not problems, Spaces.build(saved.facts["spaces"][name])
    other = None if saved.checkpoint.settings_of(name)["kind"] == policy.settings.kind else "were another kind's"
    try:
        policy.spaces.check_fit(trained_on)
    except ConfigError as misfit:
        if config.policy.load_strict:
            raise ConfigError(f"{misfit} {_NOT_STRICT}") from None
        other = "valued another task"
    # Such returns have another scale, and their statistics would take as long again to wash out.
    if other and (values := [key for key in taken if key.startswith(_VALUE)]):
        taken = {key: tensor for key, tensor in taken.items() if key not in values}
        problems = [*problems, f"  Fresh, since they {other}: {listed(values)}."]
    hint = f"This config changes {changes}." if changes else ""
    algorithm = {} if problems else _learned_temperature(config, saved, name)
    return _Source(saved.path, Fit(taken, problems), is_whole, hint, algorithm)


def _learned_temperature(config: Config, saved: SavedRun, name: str) -> Tensors:
    """Return a SAC run's temperature, unless the config sets another. At a higher one, an actor unlearns its task."""
    if not isinstance(keys := config.algorithm, SACConfig):
        return {}
    if (learned := saved.checkpoint.tensors(f"{name}/algorithm.").get("log_temperature")) is None:
        return {}
    default = PLAIN_SAC["temperature"] if keys.variant == "plain" else SACConfig.model_fields["temperature"].default
    first = saved.checkpoint.settings_of(name)["algorithm"].get("temperature")
    return {"log_temperature": learned} if keys.temperature in (default, first) else {}


def _from_plain_file(policy: Policy, path: Path) -> _Source:
    """Fit a plain file to the policy, or else to the user's network. It need not have the running statistics."""
    weights, state = _read_plain(path), policy.state_dict()
    networks = [f"{name}.module." for name, each in policy.named_modules() if isinstance(each, UserEncoder)]
    if networks and not weights.keys() & state.keys():
        weights = {prefix + key: tensor for prefix in networks for key, tensor in weights.items()}
        needed = [key for key in state if key.startswith(tuple(networks))]
    else:
        needed = [key for key in state if not key.startswith(STATISTICS)]
    fit = Fit.of(policy, weights)
    hint = "Its names must be those of `policy.module.state_dict()`, or of your own network's."
    return _Source(path, fit, fit.taken.keys() >= {*needed, *weights}, hint, {})


def _read_plain(path: Path) -> Tensors:
    try:
        return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise ConfigError(f"{path} is damaged: {error}.") from None
