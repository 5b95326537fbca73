"""Finding the runs in run folders and sweeps, and grouping those that differ only in seed by task and variant."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from simmaster.config.policies import is_under
from simmaster.config.secrets import without_secrets
from simmaster.config.yaml_text import UNSAVED, Document
from simmaster.errors import ConfigError
from simmaster.files import FilePath, shortened
from simmaster.report.text import setting
from simmaster.rundir.checkpoint_file import newest_provenance
from simmaster.rundir.logs import find_run, last_record
from simmaster.rundir.provenance import code_keys
from simmaster.rundir.sweep_file import SWEEP_FILE, SweepRecord, SweepRun

Settings = dict[str, Any]
_NOT_THE_EXPERIMENT = ("run.seed", "run.dir", "run.checkpoint_seconds", "run.cores", "run.device")
_MOST_KEYS_IN_A_LABEL = 3
_LONGEST_LABEL = 80


class FoundRun(NamedTuple):
    """A run's folder and, if a sweep was named, that sweep and its entry for the run. The folder may not exist yet."""

    folder: Path
    sweep: SweepRecord | None = None
    entry: SweepRun | None = None


@dataclass
class SeedGroup:
    """Runs that differ only in seed: one variant on one task. `settings` has dotted keys, and their code's digests."""

    settings: Settings
    runs: list[FoundRun] = field(default_factory=list)
    task: str = ""
    variant: str = ""
    notes: list[str] = field(default_factory=list)
    """A sentence for each run that repeats another's seed, or is left out as its copy."""
    _by_seed: dict[int, Path] = field(default_factory=dict)

    def add(self, run: FoundRun, seed: int) -> None:
        self.runs.append(run)
        if (first := self._by_seed.setdefault(seed, run.folder)) != run.folder:
            name, other = shortened(run.folder), shortened(first)
            self.notes.append(f"{name} has the same seed as {other}, so the interval may be too narrow.")


def find_groups(paths: Iterable[FilePath], labels: Sequence[str] = ()) -> list[SeedGroup]:
    """Return the groups of the runs in these run folders and sweeps.

    Their variants are named by what tells them apart, or else by `labels`, in the order in which they first appear.
    """
    given = list(map(Path, paths))
    globbed = {path.parent for path in given if path.name == SWEEP_FILE}  # `SWEEP/*` stands for the sweep.
    named = dict.fromkeys(path.parent if path.parent in globbed else path for path in given)
    runs = {run.folder: run for path in named for run in _runs_in(path)}
    if not runs:
        raise ConfigError("there is no run to compare.")
    groups = _group(runs.values())
    _name_tasks(groups)
    _name_variants(groups)
    if labels:
        variants = list(dict.fromkeys(group.variant for group in groups))
        if len({*labels}) != len(labels) or len(labels) != len(variants):
            raise ConfigError(f"give one different label for each of these, in order: {'; '.join(variants)}.")
        for group in groups:
            group.variant = labels[variants.index(group.variant)]
    return groups


def _runs_in(given: FilePath) -> Iterator[FoundRun]:
    path = Path(given).expanduser().resolve()
    if (sweep := SweepRecord.read(path)) is not None:
        entries = [entry for entry in sweep.runs if not entry.is_trial]
        if not entries:
            raise ConfigError(f"the search in {given} has not reached its fresh seeds. Repeat its command to go on.")
        yield from (FoundRun(path / entry.name, sweep, entry) for entry in entries)
    elif (sweep := SweepRecord.read(path.parent)) and (named := [e for e in sweep.runs if e.name == path.name]):
        yield FoundRun(path, sweep, named[0])
    else:
        yield FoundRun(find_run(given, f"To compare them all, give {given}/*.").resolve())


def _group(runs: Iterable[FoundRun]) -> list[SeedGroup]:
    """Group the runs that have the same settings and code, and leave out any copy of a run.

    Where the user's code was not recorded, runs that repeat a seed may differ in code, so they are kept apart.
    """
    groups: dict[object, SeedGroup] = {}
    repeats: Counter[object] = Counter()
    originals: dict[str, tuple[Path, SeedGroup]] = {}
    unstarted = []
    for run in runs:
        if run.entry is not None and last_record(run.folder / "metrics.jsonl") is None:
            unstarted.append(run)
            continue
        tree, provenance = _config_of(run.folder), newest_provenance(run.folder)
        if provenance.get("id") in originals:
            original, group = originals[provenance["id"]]
            group.notes.append(f"{shortened(run.folder)} is a copy of {shortened(original)}, so it is left out.")
            continue
        code = provenance.get("code", {})
        settings = _shared_settings(tree, run) | {name: digest[:7] for name, digest in code.items()}
        kind = repr(sorted(settings.items())), run.entry and run.entry.group
        seeded = kind, tree["run"]["seed"]
        (group := groups.setdefault((kind, repeats[seeded]), SeedGroup(settings))).add(run, tree["run"]["seed"])
        if provenance.get("id"):
            originals[provenance["id"]] = run.folder, group
        if UNSAVED in kind[0] or (not code and any(each.is_reference for each in code_keys(tree))):
            repeats[seeded] += 1
    by_plan = {_plan_of(run): group for group in groups.values() for run in group.runs}
    for run in unstarted:
        if _plan_of(run) not in by_plan:
            assert run.sweep is not None
            planned = _shared_settings(Document(run.sweep.config, str(run.folder.parent)).value, run)
            by_plan[_plan_of(run)] = groups[_plan_of(run)] = SeedGroup(planned)
        by_plan[_plan_of(run)].runs.append(run)
    return list(groups.values())


def _plan_of(run: FoundRun) -> object:
    return run.entry and (run.folder.parent, run.entry.group, repr(_without_seed(run.entry.settings)))


def _shared_settings(tree: Any, run: FoundRun) -> Settings:
    settings = {key: value for key, value in _flat(without_secrets(tree), "") if key not in _NOT_THE_EXPERIMENT}
    return settings | _without_seed(run.entry.settings if run.entry else {})


def _without_seed(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key != "run.seed"}


def _config_of(run: Path) -> Any:
    try:
        return Document((run / "config.yaml").read_text(encoding="utf-8"), str(run / "config.yaml")).value
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read {run / 'config.yaml'}: {error}.") from None


def _flat(tree: Any, above: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, dict):
        yield above[:-1], tree
        return
    for key, value in tree.items():
        yield from _flat(value, f"{above}{key}.")


def _name_tasks(groups: list[SeedGroup]) -> None:
    """Name each group's task by its `env.id`, and by its `env.kwargs` if each task then still has several variants."""
    for group in groups:
        group.task = setting(group.settings.get("env.id"))
    keys = _telling_keys(groups, [key for key in _keys_of(groups) if is_under(key, "env.kwargs")])
    finer = [", ".join(filter(None, [group.task, _label(group, keys)])) for group in groups]
    if min(Counter(finer).values()) > 1:
        for group, task in zip(groups, finer, strict=True):
            group.task = task


def _name_variants(groups: list[SeedGroup]) -> None:
    """Name each group by the few keys that tell it from the others on its task, or else by its folder."""
    firsts = [group.runs[0] for group in groups]
    own_grids = [list(_without_seed(first.entry.settings)) if first.entry else [] for first in firsts]
    # A whole section that one sweep varies, such as `policy`, is no setting of another's runs.
    swept = [key for grid in own_grids for key in grid if all(key in group.settings for group in groups)]
    leaves = [key for key in _keys_of(groups) if not any(isinstance(each.settings.get(key), dict) for each in groups)]
    keys = _telling_keys(groups, [*swept, "algorithm.name", *leaves])
    by_keys = [_label(group, keys) for group in groups]
    is_brief = len(keys) <= _MOST_KEYS_IN_A_LABEL and max(map(len, by_keys)) <= _LONGEST_LABEL
    candidates = [[first.entry.group if first.entry else None for first in firsts]]
    if is_brief or {*keys} <= {*swept}:
        candidates.append([*by_keys])
    if not keys and (len(groups) > 1 or len(groups[0].runs) > 1):
        candidates.append([setting(group.settings.get("algorithm.name")) for group in groups])
    candidates.append([_place(group, grid) for group, grid in zip(groups, own_grids, strict=True)])
    candidates.append([str(first.folder) for first in firsts])
    tasks = [group.task for group in groups]
    names = next(each for each in candidates if all(each) and len({*zip(tasks, each, strict=True)}) == len(groups))
    for group, name in zip(groups, names, strict=True):
        group.variant = str(name)


def _place(group: SeedGroup, grid: list[str]) -> str:
    """Name a group by its first run's folder, or by its sweep's folder and its values in that sweep's `grid`."""
    folder, _, entry = group.runs[0]
    if entry is None:
        return folder.name
    return ": ".join(filter(None, [folder.parent.name, entry.group or _label(group, grid)]))


def _keys_of(groups: list[SeedGroup]) -> list[str]:
    return list(dict.fromkeys(key for group in groups for key in group.settings))


def _telling_keys(groups: list[SeedGroup], keys: list[str]) -> list[str]:
    """Return each key that tells more of a task's groups apart than those before it do."""

    def distinct(keys: list[str]) -> int:
        return len({repr([group.task, *map(group.settings.get, keys)]) for group in groups})

    telling: list[str] = []
    for key in keys:
        if distinct([*telling, key]) > distinct(telling):
            telling.append(key)
    return telling


def _label(group: SeedGroup, keys: list[str]) -> str:
    return ", ".join(f"{key}={setting(group.settings[key])}" if key in group.settings else f"no {key}" for key in keys)
