"""Finding the user's subclass of `TrainingMaster`, and refusing one that could not work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from simmaster.config.references import open_callable
from simmaster.config.schema import MasterConfig
from simmaster.config.values import own_copy
from simmaster.errors import ConfigError, brief, explain_call
from simmaster.training.master import TrainingMaster
from simmaster.training.setup import TrainingSetup

MasterFactory = Callable[[str, str, TrainingSetup], TrainingMaster]

_KEY = "master.class"
_NEVER_CALLED = ("_on_state", "_on_datapoint", "_on_episode_over", "_process_msg")


@contextmanager
def open_master_factory(settings: MasterConfig | None) -> Iterator[MasterFactory]:
    """What builds the run's master. The user's code stays importable until the block ends."""
    if settings is None:
        yield TrainingMaster
        return
    with open_callable(settings.class_, _KEY) as found:
        if not isinstance(found, type) or not issubclass(found, TrainingMaster):
            raise ConfigError(f"{_KEY}: {brief(found)} is not a subclass of simmaster.TrainingMaster.")
        for hook in _NEVER_CALLED:
            if getattr(found, hook) is not getattr(TrainingMaster, hook):
                raise ConfigError(
                    f"{_KEY}: {found.__name__} overrides {hook}, which a TrainingMaster never calls: it works on whole "
                    "batches. Use _shape_rewards, _on_segment or _on_episode, or subclass SimulatorMaster."
                )
        yield partial(_construct, found, own_copy(settings.kwargs))


def _construct(kind: type[TrainingMaster], kwargs: dict[str, object], *arguments: object) -> TrainingMaster:
    master = kind.__new__(kind)
    try:
        master.__init__(*arguments, **kwargs)  # type: ignore[misc]
        if not hasattr(master, "_exchange"):
            raise ConfigError(f"{_KEY}: {kind.__name__}.__init__ must call super().__init__(*args).")
    except Exception as error:
        if hasattr(master, "_exchange"):  # It has bound its addresses.
            master.stop()
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(
            f"{_KEY}: {kind.__name__}(*args, **master.kwargs) failed. Its __init__ must pass *args on.\n"
            + explain_call(error)
        ) from error
    return master
