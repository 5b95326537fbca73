"""Opening the config that a run has saved, without running code that this user has not asked for.

Anyone can write a checkpoint that names any function. So each run has a random id, and its maker's home folder has
a record of that id together with the code and the arguments that it names. No file in the run's folder counts.
"""

import hashlib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from simmaster.config.loading import Source, load_config, overridden_keys, read_draft, value_in
from simmaster.config.schema import Config
from simmaster.config.secrets import variables_in
from simmaster.config.yaml_text import Key
from simmaster.errors import ConfigError, brief
from simmaster.runtime.checkpoint_file import newest_first, newest_provenance
from simmaster.runtime.logs import LOGS
from simmaster.runtime.provenance import code_keys, relocate


class SavedConfig:
    """The config in a checkpoint or a run folder. With `trust`, this user vouches for it from now on.

    `place` is the run's folder, or a checkpoint's own path if it lies in none. `provenance` is from its facts.
    """

    def __init__(self, source: Source, place: Path, provenance: Mapping[str, Any], trust: bool) -> None:
        self._draft, self._place = read_draft(source, is_saved=True), place.resolve()
        self.tree = self._draft.tree
        """Unvalidated, with its references pointing to where the code lies now."""
        record = _record_of(self.tree, provenance.get("id"), self._place)
        if trust:
            _write(record)
        self._is_trusted = trust or (record is not None and os.path.exists(record))  # noqa: PTH110 (it never raises)
        if isinstance(was := provenance.get("folder"), str):
            relocate(self.tree, was, self._place)

    def load(self, overrides: Mapping[str, Any] | None, part: Mapping[str, Any] | None = None) -> Config:
        """Validate the config, or a `part` made from its `tree`. Untrusted code is refused unless it is overridden."""
        draft = self._draft if part is None else read_draft(part, is_saved=True)
        replaced = overridden_keys(overrides)
        for key, value, _ in () if self._is_trusted else _powers(draft.tree):
            if not any(key[: len(given)] == given for given in replaced):
                raise ConfigError(
                    f"{self._place} has {'.'.join(key)}: {brief(value)}, and there is no record that you made this "
                    "run. Opening it could run any code, with the arguments that it holds. If you trust it, add "
                    "--trust (in Python, trust=True), which is remembered; or give that key yourself."
                )
        return draft.validated(overrides)


def open_config(source: Source, overrides: Mapping[str, Any] | None, trust: bool) -> Config:
    """As `load_config`, but a run folder's own `config.yaml` is opened as a `SavedConfig`."""
    if isinstance(source, Mapping) or not is_runs_config(path := Path(source).expanduser().absolute()):
        return load_config(source, overrides)
    return SavedConfig(source, path.parent, newest_provenance(path.parent), trust).load(overrides)


def is_runs_config(path: Path) -> bool:
    """Whether this is the `config.yaml` that a run has written into its folder."""
    has_logs = all(os.path.lexists(path.parent / name) for name in LOGS[:2])
    return (
        path.name == "config.yaml" and path.is_file() and (has_logs or bool(newest_first(path.parent / "checkpoints")))
    )


def remember(saved: Mapping[str, Any], run_id: str) -> None:
    """Record that this user has made the run with this id, whose config was saved as this tree."""
    _write(_record_of(read_draft(saved, is_saved=True).tree, run_id, Path()))


def _powers(tree: dict[str, Any]) -> Iterator[tuple[Key, Any, Any]]:
    """The key, value and arguments of each setting that runs code, reads a variable or reaches other machines."""
    yield from ((each.key, each.value, each.kwargs) for each in code_keys(tree) if each.is_reference)
    yield from ((key, text, None) for key, text in variables_in(tree))
    for key in (("simulators", "insecure"), ("simulators", "ray_address")):
        if value := value_in(tree, key):
            yield key, value, None


def _record_of(tree: dict[str, Any], run_id: object, place: Path) -> Path | None:
    """The empty file that vouches for a config, or None if it needs none. A run of format 1 is known by its place."""
    if not (powers := list(_powers(tree))):
        return None
    eval_arguments = value_in(tree, ("eval", "env", "kwargs"))  # They reach `env.id` too.
    digest = hashlib.sha256(ascii([run_id or place, powers, eval_arguments]).encode()).hexdigest()
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "simmaster/trusted", digest)  # noqa: PTH111


def _write(record: Path | None) -> None:
    if record is None:
        return
    try:
        record.parent.mkdir(0o700, parents=True, exist_ok=True)
        record.touch()
    except OSError as error:
        logging.getLogger("simmaster").warning(
            "cannot write to %s (%s), so opening this run again will need --trust. Set XDG_STATE_HOME to mend that.",
            record.parent,
            error.strerror,
        )
