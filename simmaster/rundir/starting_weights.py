"""`policy.load`: starting a policy from a run, a checkpoint, a saved policy or a plain safetensors file."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch

from simmaster.config.schema import Config, PolicyConfig
from simmaster.errors import ConfigError, name_of
from simmaster.policy.encoders import UserEncoder
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors
from simmaster.policy.weights import Fit, first_layer, listed
from simmaster.rundir.checkpoint_file import PlainWeights
from simmaster.rundir.resume import policy_changes
from simmaster.rundir.saved_run import SavedRun
from simmaster.spaces.description import Spaces

_VALUE = ("returns.", "value_head.")
_NOT_STRICT = "To take only the tensors that fit, set policy.load_strict=false."


def loaded_settings(settings: PolicyConfig, name: str, given: Mapping[str, Any], trust: bool) -> PolicyConfig:
    """Return the settings of the policy that `settings.load` names, except for the keys that the user has `given`.

    The same tensors compute something else under another activation or distribution, so those must come with them.
    """
    with _opened(settings, name, trust) as found:
        return settings if isinstance(found, Path) else inherited_settings(*found, settings, given)


def inherited_settings(saved: SavedRun, name: str, settings: PolicyConfig, given: Mapping[str, Any]) -> PolicyConfig:
    """Return a saved policy's settings with the `given` ones, or just `settings` if those name another design."""
    theirs = saved.checkpoint.settings_of(name)
    design = ("class",) if settings.load_strict else ("class", "network")
    if any(
        key in given and given[key] != "auto" and _base_name(given[key]) != _base_name(theirs[key]) for key in design
    ):
        return settings
    return saved.settings(name, given)


def _base_name(code: object) -> str:
    """Return the name of a class or a network, however it was given and wherever it lies."""
    return name_of(code).rpartition(":")[2]


def load_starting_weights(policy: Policy, config: Config, name: str) -> None:
    """Copy in the weights that `config.policy.load` names. If strict, any that do not fit are a `ConfigError`."""
    settings = config.policy
    with _opened(settings, name, trust=False) as found:
        if isinstance(found, Path):
            source, (fit, is_whole) = found, _fit_plain(policy, _read_plain(found))
            hint = "Its names must be those of `policy.module.state_dict()`, or of your own network's."
        else:
            saved, theirs = found
            source, (fit, is_whole) = saved.path, (_fit_saved(policy, saved, theirs), False)
            changes = "; ".join(map(str, policy_changes(config, saved.checkpoint, theirs)))
            hint = f"This config changes {changes}." if changes else ""
        if not fit.taken or (settings.load_strict and fit.problems and not is_whole):
            advice = " ".join(filter(None, [hint, _NOT_STRICT if fit.taken else ""]))
            raise ConfigError("\n".join([f"the weights in {source} do not fit this network.", *fit.problems, advice]))
        if broken := [key for key, tensor in fit.taken.items() if not tensor.double().isfinite().all()]:
            raise ConfigError(f"{source} has numbers that are not finite, in {listed(broken)}.")
    policy.load_state_dict(fit.taken, strict=False)
    if first_layer(policy) in fit.taken:
        for normalizer in policy.inputs.normalizers:
            if not normalizer.count:  # The weights were trained on unscaled observations.
                normalizer.settle()
    if fit.problems:
        summary = f"policy.load took {len(fit.taken)} of the policy's {len(policy.state_dict())} tensors from {source}."
        logging.getLogger("simmaster").warning("%s", "\n".join([summary, *fit.problems]))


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


def _fit_saved(policy: Policy, saved: SavedRun, name: str) -> Fit:
    weights, trained_on = saved.checkpoint.weights(name), Spaces.build(saved.facts["spaces"][name])
    try:
        policy.spaces.check_fit(trained_on)
        return Fit.of(policy, weights)
    except ConfigError as misfit:
        if policy.settings.load_strict:
            raise ConfigError(f"{misfit} {_NOT_STRICT}") from None
    # Another task's returns have another scale, and their statistics would take as long again to wash out.
    fit = Fit.of(policy, weights)
    values = [key for key in fit.taken if key.startswith(_VALUE)]
    problems = (
        [*fit.problems, f"  Fresh, since they valued another task: {listed(values)}."] if values else fit.problems
    )
    return Fit({key: tensor for key, tensor in fit.taken.items() if key not in values}, problems)


def _fit_plain(policy: Policy, weights: Tensors) -> tuple[Fit, bool]:
    """Fit a plain file to the policy, or else to the user's network. Also return whether all that it should has fitted.

    Such a file need not have the running statistics, which a network that was trained elsewhere lacks.
    """
    networks = [f"{name}.module." for name, each in policy.named_modules() if isinstance(each, UserEncoder)]
    state = policy.state_dict()
    if networks and not weights.keys() & state.keys():
        weights = {prefix + key: tensor for prefix in networks for key, tensor in weights.items()}
        needed = [key for key in state if key.startswith(tuple(networks))]
    else:
        needed = [key for key in state if not key.startswith(("inputs.", "returns."))]
    fit = Fit.of(policy, weights)
    return fit, fit.taken.keys() >= {*needed, *weights}


def _read_plain(path: Path) -> Tensors:
    try:
        return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise ConfigError(f"{path} is damaged: {error}.") from None
