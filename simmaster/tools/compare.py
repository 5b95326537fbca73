"""`simmaster compare`: plotting several runs' learning curves, and merging runs that differ only in seed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from simmaster.config.schema import DEFAULT_POLICY
from simmaster.config.secrets import without_secrets
from simmaster.config.yaml_text import UNSAVED, Document
from simmaster.errors import ConfigError, name_of, suggest
from simmaster.files import FilePath, check_output, write_output
from simmaster.report.curves import Curve, Floats, as_csv, as_picture, merge
from simmaster.report.lines import returns_by_policy
from simmaster.rundir.checkpoint_file import newest_provenance
from simmaster.rundir.logs import find_run, read_log
from simmaster.rundir.provenance import code_keys

_Settings = dict[str, Any]
_NOT_THE_EXPERIMENT = ("run.seed", "run.dir", "run.checkpoint_seconds")
_MOST_KEYS_IN_A_LABEL = 3
_LONGEST_LABEL = 80


def compare(runs: Sequence[FilePath], out: FilePath, policy: str | None = None) -> list[Curve]:
    """Write a PNG, SVG or CSV of `return_mean` against steps, and return its curves.

    It plots the return of `policy`, which every run must have, or by default that of each run's first policy.
    """
    path = check_output(out, (".png", ".svg", ".csv"))
    groups = _group(dict.fromkeys(find_run(run).resolve() for run in runs))
    curves = [
        merge(label, [_read_curve(run, settings, policy) for run in members])
        for label, (settings, members) in zip(_labels(groups), groups, strict=True)
    ]
    kind = path.suffix.lower()[1:]
    environments = {_short(settings.get("env.id")) for settings, _ in groups}
    title = ": ".join(filter(None, [environments.pop() if len(environments) == 1 else None, policy]))
    write_output(path, as_csv(curves) if kind == "csv" else as_picture(curves, title, kind))
    return curves


def _group(runs: Iterable[Path]) -> list[tuple[_Settings, list[Path]]]:
    """Group runs that differ only in seed, and return (shared settings, run folders) for each group.

    Where the user's code was not recorded, runs that repeat a seed may differ in code, so they are kept apart.
    """
    groups: dict[tuple[str, int], tuple[_Settings, list[Path]]] = {}
    repeats: Counter[tuple[str, Any]] = Counter()
    for run in runs:
        tree = _config_of(run)
        code = newest_provenance(run).get("code", {})  # The digests of the user's files, by name.
        settings = dict(_flat(without_secrets(tree), "")) | {name: digest[:7] for name, digest in code.items()}
        shared = {key: value for key, value in settings.items() if key not in _NOT_THE_EXPERIMENT}
        seeded = (text := repr(sorted(shared.items())), settings.get("run.seed"))
        groups.setdefault((text, repeats[seeded]), (shared, []))[1].append(run)
        if UNSAVED in text or (not code and any(each.is_reference for each in code_keys(tree))):
            repeats[seeded] += 1
    return list(groups.values())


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


def _read_curve(run: Path, settings: _Settings, policy: str | None) -> Floats:
    # A run with one policy names it only in its config, if at all.
    only = next((key.split(".")[1] for key in settings if key.startswith("policies.")), DEFAULT_POLICY)
    points = []
    for line in read_log(run / "metrics.jsonl"):
        means = returns_by_policy(line) or {only: line.get("return_mean")}
        if policy is not None and policy not in means:
            raise ConfigError(f"{run} has no policy {policy!r}. {suggest(policy, means)}")
        points.append((line.get("steps"), line.get("return_mean") if policy is None else means[policy]))
    if not (points := [point for point in points if all(isinstance(number, int | float) for number in point)]):
        raise ConfigError(f"{run} has no return to show yet, since no episode has ended. Leave it out.")
    return np.array(points, float)


def _labels(groups: list[tuple[_Settings, list[Path]]]) -> list[str]:
    """Label each group by the few keys that tell the groups apart, or else by its folder's name."""
    every = [settings for settings, _ in groups]
    keys = list(dict.fromkeys(key for settings in every for key in settings))
    keys.sort(key=lambda key: key not in ("env.id", "algorithm.name"))
    telling: list[str] = []
    for key in keys:
        if _count_distinct(every, [*telling, key]) > _count_distinct(every, telling):
            telling.append(key)
    if 0 < len(telling) <= _MOST_KEYS_IN_A_LABEL:
        labels = [", ".join(f"{key}={_short(settings.get(key))}" for key in telling) for settings in every]
        if len(set(labels)) == len(labels) and max(map(len, labels)) <= _LONGEST_LABEL:
            return labels
    names = [runs[0].name for _, runs in groups]
    if len(groups) == 1 and len(groups[0][1]) > 1:
        return [_short(every[0].get("algorithm.name"))]
    return names if len(set(names)) == len(names) else [str(runs[0]) for _, runs in groups]


def _count_distinct(every: list[_Settings], keys: list[str]) -> int:
    return len({repr([settings.get(key) for key in keys]) for settings in every})


def _short(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_short, value))}]"
    if isinstance(value, dict) and isinstance(value.get("id"), str):  # A wrapper or a callback.
        arguments = ", ".join(f"{name}={_short(item)}" for name, item in (value.get("kwargs") or {}).items())
        return str(value["id"].rpartition(":")[2]) + (f"({arguments})" if arguments else "")
    return "null" if value is None else name_of(str(value))
