"""How a sweep scores its runs."""

from pathlib import Path

from simmaster.comparison.curves import metrics_in, read_series
from simmaster.config.loading import Draft, value_in
from simmaster.config.schema import Config
from simmaster.errors import ConfigError, suggest
from simmaster.rundir.logs import read_summary
from simmaster.sweeps.ranges import RangesFile

_PARAMS = "env.params."


def best_by(config: Config) -> str | None:
    """Return the metric that `eval.best_by` has been set to, if it has."""
    return f"eval/{config.eval.best_by}" if config.eval and config.eval.best_by != "return_mean" else None


def with_fair_scores(base: Draft, file: RangesFile) -> tuple[Draft, str]:
    """Return the config to vary, and the metric that scores it: the file's, or else that of any evaluation.

    Runs with different `env.params` train on different tasks, so they are evaluated on the config's own.
    """
    config = base.validated()
    varied = [key.removeprefix(_PARAMS) for key in file.ranges if key.startswith(_PARAMS)]
    metric = file.metric or best_by(config) or ("eval/return_mean" if config.eval or varied else "return_mean")
    if not metric.startswith(("eval/", "eval_return_mean")):
        return base, metric
    own = config.eval.env.get("params", {}) if config.eval else {}
    pinned: dict[str, object] = {"eval": {}}
    if own is None:  # Evaluations have no params at all.
        return base.changed(pinned), metric
    for name in varied:
        if (value := value_in(config.env.params, key := tuple(name.split(".")))) is not None:
            pinned[f"eval.{_PARAMS}{name}"] = value if value_in(own, key) is None else value_in(own, key)
        elif not config.env.params and not own:
            pinned["eval.env.params"] = None
        elif value_in(own, key) is None:
            raise ConfigError(f"{_PARAMS}{name} has a range, so set its value for evaluations in eval.{_PARAMS}{name}.")
    return base.changed(pinned), metric


def final_score(run: Path, metric: str) -> float | None:
    values = read_series(run, metric).values
    return float(values[-1]) if len(values) else None


def check_is_logged(run: Path, metric: str) -> None:
    """Raise `ConfigError` if a run that has finished some episodes has never logged the metric."""
    if read_summary(run).get("episodes") and metric not in (logged := metrics_in(run)):
        raise ConfigError(f"the metric is {metric}, which {run.name} has not logged. {suggest(metric, logged)}")
