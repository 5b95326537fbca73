"""Giving a new learner its first state: a resumed run's, or the weights that `policy.load` names."""

from simmaster.config.schema import Config
from simmaster.errors import ConfigError
from simmaster.learn.learner import Learner
from simmaster.runtime.changes import policy_changes
from simmaster.runtime.checkpoint_file import Checkpoint
from simmaster.runtime.eval_envs import check_fit
from simmaster.runtime.saved_run import SavedRun
from simmaster.training.setup import DEFAULT_POLICY
from simmaster.wire.spaces import Spaces


def restore(learner: Learner, config: Config, earlier: Checkpoint | None) -> None:
    """`policy.load` is for a run's first start alone."""
    if earlier is not None:
        _resume(learner, earlier)
    elif config.policy.load is not None:
        try:
            _load_weights(learner, config, SavedRun.open(config.policy.load))
        except ConfigError as error:
            raise ConfigError(f"policy.load: {error}") from None


def _resume(learner: Learner, checkpoint: Checkpoint) -> None:
    try:
        check_fit(learner.policy.spaces, Spaces.build(checkpoint.facts["spaces"][DEFAULT_POLICY]))
        learner.load_state_dict(checkpoint.tensors(f"{DEFAULT_POLICY}/"))
    except (ConfigError, RuntimeError) as error:
        raise ConfigError(f"{checkpoint.path} cannot be resumed, since your code has changed: {error}") from None
    learner.skipped = max(0, checkpoint.facts["steps"] - learner.steps)


def _load_weights(learner: Learner, config: Config, saved: SavedRun) -> None:
    name = saved.choose(None)
    check_fit(learner.policy.spaces, Spaces.build(saved.facts["spaces"][name]))
    try:
        learner.policy.load_state_dict(saved.checkpoint.tensors(f"{name}/policy."))
    except RuntimeError as error:
        changes = "; ".join(map(str, policy_changes(config, saved.checkpoint)))
        cause = f"This config changes {changes}." if changes else str(error)
        raise ConfigError(f"the weights in {saved.path} do not fit this network. {cause}") from None
