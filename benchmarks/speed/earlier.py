"""This checkout beside an earlier commit, on work that no peer does in the same way."""

from collections.abc import Iterator
from functools import partial

from ruamel.yaml import YAML

from speed.ours import training_rate, warm_caches
from speed.tables import OURS, Ratio, Sample, Table, interleave
from speed.versions import PROJECT, TODAY, Version, both
from speed.watching import SCRIPTS
from speed.work import CARTPOLE, PONG, RECIPE, Work

_EXAMPLE = PROJECT / "examples" / "auxiliary_loss.py"
_AUXILIARY = {
    "algorithm.name": f"{_EXAMPLE}:AuxiliaryPPO",
    "env.wrappers": [{"id": f"{_EXAMPLE}:PoleSpeed"}],
    "env.info_keys": ["pole_speed"],
}
_OWN_MLP = {"policy.network": f"{SCRIPTS / 'own_network.py'}:mlp", "policy.network_kwargs": {}}
_DICT = {"env.id": f"{SCRIPTS / 'environments.py'}:dict_cartpole"}
_WORK_AND_MARKS = {
    "A PPO subclass with an auxiliary loss": (CARTPOLE.but(_AUXILIARY), 2.5),
    "A user's own MLP": (CARTPOLE.but(_OWN_MLP), 2.5),
    "A GRU (memory.yaml)": (Work("Recall", "memory.yaml", {}), 2.5),
    "IMPALA (cartpole-impala.yaml)": (Work("CartPole", "cartpole-impala.yaml", {}), None),
    "A Dict observation": (CARTPOLE.but(_DICT), None),
    "Quick Pong (atari.yaml)": (RECIPE, 1.3),
}
_MOST_EXTRA_MIB = 150


def features(options) -> Iterator[Table]:
    """Your own loss or network, a GRU, IMPALA, a Dict observation and atari.yaml, beside the earlier commit."""
    earlier = options.earlier
    for title, (work, mark) in _WORK_AND_MARKS.items():
        seconds = options.seconds if work is RECIPE else options.seconds / 2
        measure = partial(training_rate, work.but({"run.device": options.device}), seconds)
        table = interleave(title, both(earlier, measure), options.rounds)
        if earlier:
            table.compare(OURS, earlier.name, at_least=earlier.mark(mark))
            table.remarks += config_changes(work, earlier)
        yield table


def ram(options) -> Iterator[Table]:
    """Peak RAM on CartPole and Pong with one simulator process, beside the earlier commit."""
    earlier = options.earlier
    for work in (CARTPOLE, PONG):
        measure = partial(_peak, work.but({"simulators.processes": 1, "run.device": "cpu"}), options.seconds / 2)
        table = interleave(f"Peak RAM on {work.game}", both(earlier, measure), rounds=1, unit="MiB")
        if earlier and earlier.folder:
            extra = table.median(OURS) - table.median(earlier.name)
            table.ratios.append(Ratio(f"{OURS} − {earlier.name}", extra, at_most=earlier.mark(_MOST_EXTRA_MIB)))
        yield table


def config_changes(work: Work, earlier: Version) -> list[str]:
    """Return a remark that names the keys in which the two versions' runs of some work differ, if there are any."""
    if earlier.folder is None:
        return []
    now, then = (_settings(version, work.config) | work.overrides for version in (TODAY, earlier))
    keys = (now.keys() | then.keys()) - {"run.steps"}  # It changes nothing before a run's end.
    changed = sorted(key for key in keys if now.get(key) != then.get(key))
    return [f"Each has its own {work.config}, and they differ in {', '.join(changed)}."] if changed else []


def _settings(version: Version, config: str) -> dict[str, object]:
    sections = YAML(typ="safe", pure=True).load(version.folder / "configs" / config)
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def _peak(work: Work, seconds: float, version: Version) -> Sample:
    if version is TODAY:
        warm_caches(version)
    return Sample(training_rate(work, seconds, version).peak_mib)
