"""Giving a new learner its first state: a resumed run's, or the weights that `load` names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from simmaster.config.schema import Config
from simmaster.errors import ConfigError
from simmaster.runtime.changes import policy_changes
from simmaster.runtime.checkpoint_file import Checkpoint
from simmaster.runtime.eval_envs import check_fit
from simmaster.runtime.saved_run import SavedRun
from simmaster.training.learner_thread import AnyLearner
from simmaster.wire.spaces import Spaces


def restore(learner: AnyLearner, config: Config, name: str, earlier: Checkpoint | None) -> None:
    """`load` is for a run's first start alone. `config` is the policy's own."""
    if earlier is not None:
        _resume(learner, name, earlier)
    elif config.policy.load is not None:
        with _source(config, name) as (saved, theirs):
            _load_weights(learner, config, saved, theirs)


def as_loaded(config: Config, name: str, entry: Mapping[str, Any], earlier: Checkpoint | None, trust: bool) -> Config:
    """A policy's own config, with the network that its weights were made for, but for any keys in its `entry`."""
    own = {key: value for key, value in config.policy if key in entry or key.startswith("load")}
    if earlier is not None:  # The run that it first loaded may be gone.
        return config.model_copy(update={"policy": SavedRun(earlier, trust).settings(name, own)})
    with _source(config, name, trust) as (saved, theirs):
        return config.model_copy(update={"policy": saved.settings(theirs, own)})


@contextmanager
def _source(config: Config, name: str, trust: bool = False) -> Iterator[tuple[SavedRun, str]]:
    assert config.policy.load is not None
    try:
        saved = SavedRun.open(config.policy.load, trust=trust)
        wanted = config.policy.load_name or (name if name in saved.names else None)
        yield saved, saved.choose(wanted, "Set load_name")
    except ConfigError as error:
        raise ConfigError(f"policy.load: {error}") from None


def _resume(learner: AnyLearner, name: str, checkpoint: Checkpoint) -> None:
    try:
        check_fit(learner.policy.spaces, Spaces.build(checkpoint.facts["spaces"][name]))
        learner.load_state_dict(checkpoint.tensors(f"{name}/"))
    except (ConfigError, RuntimeError) as error:
        raise ConfigError(f"{checkpoint.path} cannot be resumed, since your code has changed: {error}") from None
    learner.skipped = max(0, checkpoint.facts["steps"] - learner.steps)


def _load_weights(learner: AnyLearner, config: Config, saved: SavedRun, name: str) -> None:
    check_fit(learner.policy.spaces, Spaces.build(saved.facts["spaces"][name]))
    try:
        learner.policy.load_state_dict(saved.checkpoint.tensors(f"{name}/policy."))
    except RuntimeError as error:
        changes = "; ".join(map(str, policy_changes(config, saved.checkpoint, name)))
        cause = f"This config changes {changes}." if changes else str(error)
        raise ConfigError(f"the weights in {saved.path} do not fit this network. {cause}") from None
