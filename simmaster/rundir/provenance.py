"""Tracking the user's code that a config refers to: finding it after a move, and hashing it to detect changes."""

import ast
import hashlib
import logging
import os
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

import simmaster
from simmaster.config.algorithms import ALGORITHM_CODE_KEYS
from simmaster.config.imported import is_installed
from simmaster.config.loading import value_in
from simmaster.config.references import Reference
from simmaster.config.schema import POLICY_CODE_KEYS
from simmaster.config.values import Key
from simmaster.config.yaml_text import UNSAVED
from simmaster.errors import ConfigError

_MOST_FILES = 256
_LIBRARIES = (Path(simmaster.__file__).parent, Path(sysconfig.get_path("stdlib")))
_parsing = threading.Lock()  # In some releases of Python 3.11, `ast.parse` fails if two threads are in it at once.


class CodeKey(NamedTuple):
    """A setting in a config dict that may refer to code, such as `env.id` or `policy.network`."""

    key: Key
    holder: Any
    """The dict or list that holds the name, at `index`."""
    index: Any
    kwargs: Any

    @property
    def value(self) -> Any:
        """The setting's value: a `module:name` reference, a Python object, or a name that needs no import."""
        return self.holder[self.index]

    @property
    def is_reference(self) -> bool:
        """Whether the value is a `module:name` reference, so that using it would import code."""
        return isinstance(self.value, str) and ":" in self.value and not self.value.startswith(UNSAVED)


def code_keys(tree: Mapping[str, Any]) -> Iterator[CodeKey]:
    """Yield each setting that may refer to code, such as `env.id`, in a config dict that need not be valid."""
    policies = [("policies", name) for name in section_at(tree, ("policies",))]
    key: Key
    for key in (("env",), ("eval", "env")):
        yield from _one(section_at(tree, key), key, "id", "kwargs")
        yield from _listed(section_at(tree, key), key, "wrappers")
    for key in (("policy",), *policies):
        for name, arguments in POLICY_CODE_KEYS.items():
            yield from _one(section_at(tree, key), key, name, arguments)
    for key in (("algorithm",), *((*policy, "algorithm") for policy in policies)):
        for name, arguments in ALGORITHM_CODE_KEYS.items():
            yield from _one(section_at(tree, key), key, name, arguments)
    yield from _one(section_at(tree, ("master",)), ("master",), "class", "kwargs")
    yield from _listed(section_at(tree, ("run",)), ("run",), "callbacks")


def relocate(tree: Mapping[str, Any], was: str, now: Path) -> None:
    """Update a config's paths to code, in place, after the run folder has moved from `was` to `now`.

    A path changes only if the code is at the same place relative to `now`, so a copied project uses its own files.
    """
    for each in code_keys(tree):
        location, _, name = each.value.rpartition(":") if each.is_reference else ("", "", "")
        if location.startswith("/") and was != str(now) and not isinstance(each.holder, tuple):
            beside = Path(os.path.normpath(now / os.path.relpath(os.path.realpath(location), was)))
            if beside.is_file() if beside.suffix == ".py" else Reference(beside.parent, beside.name, name).file:
                each.holder[each.index] = f"{beside}:{name}"


def code_digests(tree: Mapping[str, Any]) -> dict[str, str]:
    """Return the SHA-256, by file name, of the user's source files that a config refers to and of their imports.

    Nothing is imported for this. Installed libraries are left out, as is the `__main__` script.
    A file whose name is taken by an earlier one is named with as many of its folders as set it apart.
    """
    waiting = [found for each in code_keys(tree) for found in _sources(each)]
    digests: dict[str, str] = {}
    seen: set[Path] = set()
    while waiting and len(digests) < _MOST_FILES:
        root, file = waiting.pop(0)
        if file.resolve() in seen or _is_library(file):
            continue
        seen.add(file.resolve())
        names = (str(file.relative_to(folder)) for folder in (root, *root.parents))
        name = next((each for each in names if each not in digests), str(file))
        with suppress(OSError, SyntaxError, ValueError):
            digests[name] = hashlib.sha256(source := file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
            with _parsing:
                syntax = ast.parse(source)
            modules = _imports(syntax, file.relative_to(root).parent.parts)
            waiting += [(root, found) for module in modules if (found := Reference(root, module, "").file)]
    return digests


def library_versions() -> dict[str, str]:
    """Return the versions of the libraries that a run's results depend on."""
    return {package: version(package) for package in ("torch", "numba", "numpy", "gymnasium", "ale-py")}


def changed_names(was: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Return the names that both have, but with different digests or versions."""
    return [name for name in now if name in was and was[name] != now[name]]


def warn_of_changed_code(was: Mapping[str, str], now: Mapping[str, str]) -> None:
    def had_a_longer_name(name: str) -> bool:  # `now` may be of a part of the config, in which it has no namesake.
        return any(old.endswith(f"/{name}") and old not in now and was[old] == now[name] for old in was)

    if changed := [name for name in changed_names(was, now) if not had_a_longer_name(name)]:
        logging.getLogger("simmaster").warning(
            "%s %s changed since this checkpoint was written. The present code is used.",
            ", ".join(changed),
            "has" if len(changed) == 1 else "have",
        )


def section_at(tree: Any, key: Key) -> dict[str, Any]:
    """Return the section at a key of an unvalidated config, or an empty dict if there is none."""
    return section if isinstance(section := value_in(tree, key), dict) else {}


def _one(section: dict[str, Any], key: Key, name: str, arguments: str) -> Iterator[CodeKey]:
    if name in section:
        yield CodeKey((*key, name), section, name, section.get(arguments))


def _listed(section: dict[str, Any], key: Key, name: str) -> Iterator[CodeKey]:
    """Yield a `CodeKey` for each wrapper or callback in `section[name]`: a name, `{id, kwargs}`, or a list of these."""
    if (items := section.get(name)) is None:
        return
    places: list[tuple[Any, Any]]
    places = [(items, at) for at in range(len(items))] if isinstance(items, list | tuple) else [(section, name)]
    for holder, index in places:
        if not isinstance(item := holder[index], dict):
            yield CodeKey((*key, name), holder, index, None)
        elif "id" in item:
            yield CodeKey((*key, name), item, "id", item.get("kwargs"))


def _sources(each: CodeKey) -> Iterator[tuple[Path, Path]]:
    """Yield `(import root, file)` for each source file that defines the code that a setting refers to."""
    given, modules = each.value, []
    if each.is_reference:
        try:
            reference = Reference.parse(given, ".".join(each.key))
        except ConfigError:  # Importing it will say what is wrong.
            return
        if reference.folder is not None and reference.file is not None:
            yield reference.folder, reference.file
        else:
            modules.append(reference.module)
        given = reference.name
    if isinstance(given, str):
        given = getattr(gymnasium.registry.get(given), "entry_point", None)
    while isinstance(given, partial):
        given = given.func
    modules.append(given.partition(":")[0] if isinstance(given, str) else getattr(given, "__module__", None) or "")
    for module in filter(lambda module: module not in ("", "__main__"), modules):
        beside = [reference.folder] if each.is_reference and reference.folder else []
        for folder in (*beside, *(Path(entry).absolute() for entry in sys.path)):
            if file := Reference(folder, module, "").file:
                yield folder, file
                break


def _imports(module: ast.Module, package: tuple[str, ...]) -> Iterable[str]:
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else ()
            origin = [*above, *filter(None, [node.module])]
            yield from (".".join(parts) for parts in (origin, *([*origin, each.name] for each in node.names)) if parts)


def _is_library(file: Path) -> bool:
    return is_installed(file) or any(map(file.is_relative_to, _LIBRARIES))
