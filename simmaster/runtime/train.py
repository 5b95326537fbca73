"""`train`: the public function that runs a config from start to finish, and returns its summary."""

import gc
from collections.abc import Iterable, Mapping
from typing import Any

from simmaster.config.loading import Source, config_name
from simmaster.files import working_folder_kept
from simmaster.launch.cores import kept_to_cores
from simmaster.report.unblocked import output_unblocked
from simmaster.rundir.trust import open_config
from simmaster.runtime.callbacks import Callback, CallbackFailure
from simmaster.runtime.context import open_context


def train(
    config: Source,
    overrides: Mapping[str, Any] | None = None,
    callbacks: Iterable[Callback] | Callback = (),
    *,
    progress: bool = False,
    trust: bool = False,
) -> dict[str, Any]:
    """Train, and return the run's summary.

    `config` is a path, the name of a shipped config or a nested dict. `overrides` maps dotted keys
    to values, as in `{"run.steps": 1e6}`. Each callback gets `(run, metrics)` at each report, on this
    thread. With `progress`, the run is shown on standard output. A `run.dir` that holds a run is resumed.
    `trust` allows the code that someone else's run names, when that run's config or policies are used.
    Under `torchrun` each rank calls this, and only rank 0 shows anything, calls callbacks or writes.

    Raises `ConfigError` before training begins, `RunError` after, and `KeyboardInterrupt` on SIGINT
    or SIGTERM; in each case after saving what there is and ending every process. An exception from
    one of `callbacks` is then raised as it is.
    """
    given = [callbacks] if callable(callbacks) else list(callbacks or ())
    try:
        with working_folder_kept(), output_unblocked():
            return _run(config, overrides, given, progress, trust)
    except CallbackFailure as failure:
        if failure.__cause__ is None or not any(failure.callback is callback for callback in given):
            raise
        error = failure.__cause__
    finally:
        # A run's parts refer to one another, so its networks and stored steps would stay until Python's next full
        # collection. Among torch's many objects, that can be dozens of runs away.
        gc.collect()
    raise error  # Out here, so that its traceback is the user's alone.


def _run(
    config: Source, overrides: Mapping[str, Any] | None, callbacks: list[Callback], progress: bool, trust: bool
) -> dict[str, Any]:
    settings = open_config(config, overrides, trust)
    with (
        kept_to_cores(settings.run.cores),
        open_context(settings, config_name(config), callbacks, progress, trust) as context,
    ):
        # This imports torch, which takes seconds. By now the config is checked and the simulators are starting.
        from simmaster.runtime.build import build_run

        with build_run(context) as run:
            return run()
