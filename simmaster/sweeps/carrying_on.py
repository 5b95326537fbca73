"""Carrying a sweep on in its folder: checking that it is the same sweep, and saying what is kept of it."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from simmaster.config.loading import Draft
from simmaster.config.secrets import without_secrets
from simmaster.config.yaml_text import Document
from simmaster.errors import ConfigError
from simmaster.files import shortened
from simmaster.report.text import counted
from simmaster.rundir.checkpoint_file import newest_provenance
from simmaster.rundir.provenance import code_digests, code_keys
from simmaster.rundir.resume import Change, differences
from simmaster.rundir.sweep_file import SWEEP_FILE, SweepRecord

_FREE = ("run.dir", "run.cores", "run.device", "run.checkpoint_seconds")
_NOT_THE_USERS = {".lock", f".{SWEEP_FILE}.partial"}


def carried_on(folder: Path, planned: SweepRecord) -> SweepRecord:
    """Return the record to go on with: the folder's own, if it holds this same sweep.

    A grid may have gained seeds, or values at the end of its first key, which leave its runs' names as they were.
    It may also have gained an `eval` section, for which its finished runs are evaluated but not trained again.
    """
    if (found := SweepRecord.read(folder)) is None:
        if others := sorted({each.name for each in folder.iterdir()} - _NOT_THE_USERS):
            raise ConfigError(f"--dir is {shortened(folder)}, which holds {others[0]} but no sweep. Choose another.")
        return planned
    had_no_eval = found.kind == "grid" and Document(found.config, SWEEP_FILE).value.get("eval") is None
    if had_no_eval and planned.metric and all(change.is_under("eval") for change in _in_config(found, planned)):
        found.config, found.metric = planned.config, planned.metric
    if found.kind == planned.kind == "grid" and _has_every_run(planned, found):
        found.definition = planned.definition
    if changes := _changes(found, planned):
        raise ConfigError(
            f"{shortened(folder)} holds a different sweep. This command changes {'; '.join(changes)}.\n"
            "Repeat the first command to carry that one on, or choose another --dir. `compare` takes several sweeps."
        )
    found.metric = planned.metric
    for run in found.runs:
        run.status = "interrupted" if run.status == "running" else run.status
    for run in planned.runs:
        found.enter(run)
    return found


def warn_of_kept_runs(folder: Path, record: SweepRecord, variants: Iterable[Draft]) -> None:
    """Warn if finished runs, which are not trained again, had other code than the `variants` have now, or may have."""
    if not (finished := [run for run in record.runs if run.status == "finished"]):
        return
    # Most variants name the same code, which is read only once. Others may have different files of one name.
    trees = {repr([(key.key, key.value) for key in code_keys(each.tree)]): each.tree for each in variants}.values()
    present: dict[str, set[str]] = defaultdict(set)
    for tree in trees:
        for name, digest in code_digests(tree).items():
            present[name].add(digest)
    recorded = [newest_provenance(folder / run.name).get("code", {}) for run in finished]
    changed = sorted({name for code in recorded for name in code.keys() & present if code[name] not in present[name]})
    objects = sorted({".".join(each.key) for tree in trees for each in code_keys(tree) if callable(each.value)})
    doubts = [f"{name} has changed since" for name in changed]
    doubts += [f"a change to the Python object at {key} would not be seen" for key in objects]
    if doubts:
        logging.getLogger("simmaster").warning(
            "The sweep keeps the %s in its folder, but %s. To train them all anew, choose another folder.",
            counted(len(finished), "finished run"),
            ", and ".join(doubts),
        )


def _in_config(found: SweepRecord, planned: SweepRecord) -> list[Change]:
    was, now = (without_secrets(Document(each.config, SWEEP_FILE).value) for each in (found, planned))
    return [change for change in differences(was, now) if not change.is_under(*_FREE)]


def _changes(found: SweepRecord, planned: SweepRecord) -> list[str]:
    if found.kind != planned.kind:
        return [f"its kind from {found.kind} to {planned.kind}"]
    changes = _differences_in_data(found.definition, planned.definition) or list(map(str, _in_config(found, planned)))
    if found.metric != planned.metric and any(run.score is not None for run in found.runs):
        changes.append(f"metric from {found.metric} to {planned.metric}")
    if found.kind == "grid" and not changes and not _has_every_run(planned, found):
        changes.append("its runs, to fewer seeds or to another order of the grid")
    return changes


def _has_every_run(planned: SweepRecord, found: SweepRecord) -> bool:
    settings = {run.name: run.settings for run in planned.runs}
    return not any(_differences_in_data(run.settings, settings.get(run.name)) for run in found.runs)


def _differences_in_data(was: Any, now: Any) -> list[str]:
    """Compare as `env.params` are compared, where a key that only one side has counts too."""
    return [str(change).removeprefix("env.params.") for change in differences(was, now, ("env", "params"))]
