"""Opening the config that a run has saved, without running code that this user has not asked for.

Anyone can write a checkpoint that names any function. So each run has a random id, and its maker's home folder has
a record of that id together with the code that it names, that code's arguments and digests, and where it lay.
"""

import hashlib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from simmaster.config.addresses import is_private
from simmaster.config.loading import Source, load_config, overridden_keys, read_draft, value_in
from simmaster.config.schema import POLICY_CODE_KEYS, Config
from simmaster.config.secrets import variables_in
from simmaster.config.values import Key
from simmaster.errors import ConfigError, brief
from simmaster.rundir.checkpoint_file import newest_first, newest_provenance
from simmaster.rundir.logs import LOGS
from simmaster.rundir.provenance import code_keys, relocate, section_at


class SavedConfig:
    """The config in a checkpoint or a run folder. With `trust`, the code that it names is trusted from now on.

    `place` is the run's folder, or a lone checkpoint's path. `provenance` is the run's id, folder and code hashes.
    """

    def __init__(self, source: Source, place: Path, provenance: Mapping[str, Any], trust: bool) -> None:
        self._draft, self._place = read_draft(source, is_saved=True), place.resolve()
        self._beside = "" if isinstance(source, Mapping) else f", together with --config {source}"
        self.tree = self._draft.tree
        """The unvalidated config, with its references pointing to where the code lies now."""
        as_made, as_trusted = (_record_of(self.tree, subject) for subject in (dict(provenance), str(self._place)))
        if trust:
            _write(as_trusted)
        self._is_trusted = trust or any(map(os.path.exists, filter(None, (as_made, as_trusted))))
        if isinstance(was := provenance.get("folder"), str):
            relocate(self.tree, was, self._place)

    def load(self, overrides: Mapping[str, Any] | None, part: Mapping[str, Any] | None = None) -> Config:
        """Validate and return the config, or `part` of it instead. Untrusted code raises unless it is overridden."""
        draft = self._draft if part is None else read_draft(part, is_saved=True)
        replaced = overridden_keys(overrides)
        for key, value, _ in _risky_settings(draft.tree):
            if not self._is_trusted and not any(key[: len(given)] == given for given in replaced):
                raise ConfigError(
                    f"{self._place} has {'.'.join(key)}: {brief(value)}, and there is no record that you made this "
                    "run. Opening it could run any code, with the arguments that it holds. If you trust it, add "
                    f"--trust (in Python, trust=True), which is remembered; or give that key yourself{self._beside}."
                )
        return draft.validated(overrides)


def open_config(source: Source, overrides: Mapping[str, Any] | None, trust: bool) -> Config:
    """Load a config as `load_config` does, but refuse untrusted code if it is a run folder's own `config.yaml`."""
    if isinstance(source, Mapping) or not is_runs_config(path := Path(source).expanduser().absolute()):
        return load_config(source, overrides)
    return SavedConfig(source, path.parent, newest_provenance(path.parent), trust).load(overrides)


def is_runs_config(path: Path) -> bool:
    """Return whether a path is a run folder's own `config.yaml`."""
    has_logs = all(os.path.lexists(path.parent / name) for name in LOGS[:2])
    is_config = path.name == "config.yaml" and path.is_file()
    return is_config and (has_logs or bool(newest_first(path.parent / "checkpoints")))


def remember(saved: Mapping[str, Any], provenance: dict[str, Any]) -> None:
    """Record in the user's state folder that they made this run, so that its config, `saved`, is trusted later."""
    _write(_record_of(read_draft(saved, is_saved=True).tree, provenance))


def _risky_settings(tree: dict[str, Any]) -> Iterator[tuple[Key, Any, Any]]:
    """Yield the key, value and arguments of each setting that runs code, reads a variable or reaches other hosts."""
    yield from ((each.key, each.value, each.kwargs) for each in code_keys(tree) if each.is_reference)
    yield from ((key, text, None) for key, text in variables_in(tree))
    for key in (("simulators", "listen"), ("simulators", "ray_address")):
        if (value := value_in(tree, key)) and not (key[1] == "listen" and is_private(str(value))):
            yield key, value, None


def _record_of(tree: dict[str, Any], subject: object) -> Path | None:
    """Return the path of the empty file that marks a config as trusted, or None if it needs none.

    The `subject` is the provenance of a run that this user made, or the place of one that they have trusted.
    """
    if not (risky := list(_risky_settings(tree))):
        return None
    inheriting: list[Key] = [("eval", "env", "kwargs"), ("algorithm", "parameter_groups")]
    own: list[Key] = [(key,) for key in POLICY_CODE_KEYS.values()]
    own += [("algorithm", "optimizer_kwargs"), ("algorithm", "parameter_groups")]
    inheriting += [("policies", name, *key) for name in section_at(tree, ("policies",)) for key in own]
    arguments = [value_in(tree, key) or None for key in inheriting]  # These reach code that another section names.
    digest = hashlib.sha256(ascii([subject, risky, arguments]).encode()).hexdigest()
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
