"""Loading a config from a name, a file or a dict, applying dotted overrides, validating it, and saving it."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import webencodings
from pydantic import ValidationError

from simmaster.config import yaml_text
from simmaster.config.algorithms import ALGORITHM_CODE_KEYS, section_for
from simmaster.config.policies import algorithm_for, algorithm_section, as_shared
from simmaster.config.problems import describe
from simmaster.config.references import anchor
from simmaster.config.schema import POLICY_CODE_KEYS, Config, EnvConfig, NamedPolicyConfig
from simmaster.config.secrets import NOT_SAVED, as_saved, expand_variables, map_text, register_secrets
from simmaster.config.section import Section, key_of
from simmaster.config.values import Key, Schedule, own_copy
from simmaster.config.yaml_text import Document
from simmaster.errors import ConfigError, brief, nearest
from simmaster.files import as_strict_json

Source = str | os.PathLike[str] | Mapping[str, Any]

_REFERENCES = [("env", "id"), ("eval", "env", "id"), ("master", "class")]
_REFERENCES += [*(("policy", key) for key in POLICY_CODE_KEYS), *(("algorithm", key) for key in ALGORITHM_CODE_KEYS)]
_LISTS_OF_REFERENCES = [("env", "wrappers"), ("eval", "env", "wrappers"), ("run", "callbacks")]
_DATASET = ("demonstrations", "dataset")
_VERBATIM = [
    *_REFERENCES,
    ("run", "dir"),
    ("policy", "load"),
    ("policy", "load_name"),
    ("simulators", "keys"),
    _DATASET,
]
_PATTERNS = [("policy", "freeze"), ("policy", "agents"), ("policy", "self_play", "teams"), ("eval", "random")]
_PARAMS = [("env", "params"), ("eval", "env", "params")]
_LARGEST_FILE = 1 << 20
_SECTION = object()  # Stands for a section's heading, which changes none of its keys.


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    installed, checked_out = package / "configs", package.parent / "configs"
    return {path.name: path for path in sorted((installed if installed.is_dir() else checked_out).glob("*.yaml"))}


def load_config(source: Source, overrides: Mapping[str, Any] | None = None) -> Config:
    """Read a config (a built-in name, a file or a dict), apply overrides and validate it, or raise `ConfigError`."""
    return read_draft(source).validated(overrides)


def read_draft(source: Source, is_saved: bool = False) -> "Draft":
    """Read a config without validating it, and so without importing anything that it names.

    Relative paths and references to local modules are made absolute. Set `is_saved` for a config that a run wrote:
    that was done before it was saved, so it is not done again.
    """
    draft = Draft()
    if isinstance(source, Mapping):
        given, base = source, Path.cwd()
    else:
        path = _find(source)
        document = Document(read_text(path), str(source), lambda key: as_shared(key) in _VERBATIM)
        draft.origins = {key: f"{source}, line {line}" for key, line in document.lines.items()}
        given, base = document.value, path.parent
        if not isinstance(given, dict):
            found = "is empty" if given is None else f"holds {brief(given)}"
            raise ConfigError(f"{source} {found}. A config is a set of keys, at the least `env: {{id: CartPole-v1}}`.")
    for key, value in _settings(given):
        if value_in(draft.tree, key) is not None and value is not _SECTION and not isinstance(value, Mapping):
            raise ConfigError(f"{draft.origins.get(key, 'config')}: {'.'.join(key)} is given twice.")
        _put(draft.tree, key, value if is_saved else _with_absolute_paths(key, value, base))
    return draft


@dataclass
class Draft:
    """An unvalidated config as nested dicts, with dotted keys such as `run.steps` expanded."""

    tree: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, str] = field(default_factory=dict)
    """Where each key was given, for errors."""

    def changed(self, overrides: Mapping[str, Any] | None, origin: str = "override") -> "Draft":
        """Return a copy with dotted overrides applied. Errors will say that they came from `origin`."""
        tree, origins = own_copy(self.tree), dict(self.origins)
        for key, value in _settings(overrides or {}):
            if value is not _SECTION:
                origins[key] = origin
            _put(tree, key, _with_absolute_paths(key, value, Path.cwd()))
        return Draft(tree, origins)

    def validated(self, overrides: Mapping[str, Any] | None = None, origin: str = "override") -> Config:
        """Apply dotted overrides, and return the validated `Config`. This imports any custom algorithm."""
        draft = self.changed(overrides, origin)
        map_text(draft.tree, _refuse_unsaved)
        register_secrets(tree := expand_variables(draft.tree))
        return _validate(tree, draft.origins)


def overridden_keys(overrides: Mapping[str, Any] | None) -> list[Key]:
    return [key for key, value in _settings(overrides or {}) if value is not _SECTION]


def _validate(tree: dict[str, Any], origins: Mapping[Key, str]) -> Config:
    algorithm = section_for(tree.get("algorithm"))
    try:
        config = Config.model_validate({"env": None, **tree})
    except ValidationError as error:
        raise ConfigError(describe(error, origins, algorithm=algorithm)) from None
    try:
        eval_env(config)
    except ValidationError as error:
        raise ConfigError(describe(error, origins, EnvConfig, ("eval", "env"))) from None
    for name in config.policies:
        try:
            algorithm_for(config, name)
        except ValidationError as error:
            section, key = algorithm_section(config, name), ("policies", name, "algorithm")
            raise ConfigError(describe(error, origins, section, key, section)) from None
    return config


def eval_env(config: Config) -> EnvConfig:
    """Return the environment config for evaluation: `env`, with the overrides in `eval.env` applied."""
    return EnvConfig.model_validate(changed_env(config_tree(config.env), config.eval.env if config.eval else {}))


def changed_env(env: dict[str, Any], changes: dict[str, Any]) -> Any:
    """Return `env` with `changes` merged in recursively. A new `id` first clears its kwargs, params and spaces."""

    def merged(base: Any, change: Any) -> Any:
        if not isinstance(base, dict) or not isinstance(change, dict):
            return change
        return base | {name: merged(base.get(name), item) for name, item in change.items()}

    if changes.get("id", env["id"]) != env["id"]:
        env = env | {"kwargs": {}, "params": {}, "observation_space": None, "action_space": None}
    return merged(env, changes)


def parse_override(text: str) -> tuple[str, Any]:
    """Split `key=value` from a command line, and read the value as YAML."""
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        hint = "Write key=value, as in run.steps=1e6, and quote the whole if it has spaces."
        hint = f"Did you mean --config {text}?" if text.endswith((".yaml", ".yml")) else hint
        raise ConfigError(f"{text!r} is not an override. {hint}")
    if not value.strip():
        raise ConfigError(f"the override {text!r} has no value. For no value at all, write {text}null.")
    key = as_shared(tuple(name.strip().split(".")))
    if (key in _VERBATIM and value[0] not in "'\"") or (key in _PATTERNS and value[0] == "*"):
        return name.strip(), None if value.lower() in ("null", "none") else value
    return name.strip(), Document(value, f"the override {name}").value


def config_name(source: Source) -> str:
    return "run" if isinstance(source, Mapping) else Path(source).stem


def config_tree(value: Any) -> Any:
    """Convert a config, or a section of one, to dicts and lists."""
    if isinstance(value, Section):
        is_sparse = isinstance(value, NamedPolicyConfig)  # The keys that it leaves out take the shared values.
        items = [(name, item) for name, item in value if not is_sparse or name in value.model_fields_set]
        tree = {key_of(type(value), name): config_tree(item) for name, item in items}
        if isinstance(value, Config):
            tree["policies"] = {name: config_tree(entry) for name, entry in value.policies.items()}
        if isinstance(value, NamedPolicyConfig) and "algorithm" in tree:
            tree["algorithm"] = {name: config_tree(item) for name, item in value.algorithm.items()}
        return tree
    if isinstance(value, Schedule):
        return [list(point) for point in value]
    return [config_tree(item) for item in value] if type(value) is list else value


def dump_config(config: Config) -> str:
    """Return the config as YAML for `load_config`, with placeholders for secrets and Python objects."""
    return yaml_text.dump(as_saved(config_tree(config)))


def plain_config(config: Config) -> dict[str, Any]:
    """Return the config as it is saved, but as strict JSON data: an infinite number becomes text."""
    saved = yaml_text.undump(dump_config(config))
    return dict(as_strict_json(_for_json(saved)))


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key if type(key) in (str, bool) else str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    return value.item() if isinstance(value, np.generic) else value


def _find(source: str | os.PathLike[str]) -> Path:
    path, shipped = Path(source).expanduser(), shipped_configs()
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return path.absolute()
    for name in (str(source), f"{source}.yaml"):
        if name in shipped:
            return shipped[name]
    if os.path.isdir(path):  # noqa: PTH112
        raise ConfigError(f"{source} is a folder, not a config file.")
    beside = [str(file) for file in path.parent.glob("*.y*ml")]
    match = nearest(str(source), [*beside, *shipped]) or nearest(path.name, shipped)
    hint = f"Did you mean {match!r}?" if match else f"The shipped ones are: {', '.join(shipped)}."
    raise ConfigError(f"there is no config {str(source)!r}. {hint}")


def read_text(path: Path) -> str:
    """Read a YAML file that a person wrote."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > _LARGEST_FILE:
        raise ConfigError(f"{path} is over 1 MiB, too large to be a config.")
    # Bytes that are not text become U+FFFD, which `Document` refuses anywhere but in a comment.
    return str(webencodings.decode(data, "utf-8")[0])


def _settings(given: Mapping[Any, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Flatten nested config dicts to (key tuple, value) pairs. `kwargs`, spaces and lists stay single values."""
    for name, value in given.items():
        key = (*above, *str(name).split("."))
        if isinstance(value, Mapping) and key in _PARAMS and all(isinstance(name, str) for name in value):
            yield key, _SECTION
            yield from (((*key, name), item) for name, item in value.items())
        elif isinstance(value, Mapping) and not _is_set_whole(key):
            yield key, _SECTION
            yield from _settings(value, key)
        else:
            yield key, value


def _is_set_whole(key: Key) -> bool:
    return any(key[: len(params)] == params for params in _PARAMS) or any(
        part.endswith(("kwargs", "_space", "wrappers", "callbacks")) for part in as_shared((*key, ""))
    )


def value_in(tree: Any, key: Key) -> Any:
    """Return the value at a tuple of keys in nested dicts and lists, or None if it is missing."""
    for part in key:
        if isinstance(tree, dict):
            tree = tree.get(part)
        elif _has_item(tree, part):
            tree = tree[int(part)]
        else:
            return None
    return tree


def _has_item(value: Any, part: str) -> bool:
    return type(value) in (list, tuple) and part in map(str, range(len(value)))


def _with_absolute_paths(key: Key, value: Any, base: Path) -> Any:
    """Make the paths in a value absolute, so that they keep their meaning if the working folder changes."""
    is_item = _is_listed_call(key[:-1] if key[-1] == "id" else key)
    if as_shared(key) in _REFERENCES or key in _LISTS_OF_REFERENCES or is_item:
        return _anchored(expand_variables(value, key) if isinstance(value, str) else value, base)
    if as_shared(key) in (("policy", "load"), ("simulators", "keys"), ("run", "dir")):
        return _located(expand_variables(value, key), Path.cwd() if key == ("run", "dir") else base)
    if key == _DATASET and os.path.isdir(str(folder := _located(expand_variables(value, key), base))):  # noqa: PTH112
        return folder  # Otherwise it is an id.
    return value


def _is_listed_call(key: Key) -> bool:
    """Return whether a key names one wrapper or callback, as `env.wrappers.0` does."""
    return key[:-1] in _LISTS_OF_REFERENCES and key[-1].isdecimal()


def _put(tree: Any, key: Key, value: Any, depth: int = 0) -> Any:
    """Set the value at a key, and return the tree. A dict is changed in place, and a list's item is named by index."""
    if depth == len(key):
        if value is _SECTION:
            return tree if isinstance(tree, dict) else {}
        return own_copy(value)
    above, part = key[:depth], key[depth]
    tree = _spelled_out(tree, above, part)
    if isinstance(tree, dict):
        tree[part] = _put(tree.get(part), key, value, depth + 1)
        return tree
    if not _has_item(tree, part):
        problem = f"a list with no item {part}" if type(tree) in (list, tuple) else "not a section"
        raise ConfigError(f"{'.'.join(key)} cannot be set: {'.'.join(above)} is {brief(tree)}, {problem}.")
    items = list(tree)
    items[int(part)] = _put(items[int(part)], key, value, depth + 1)
    return type(tree)(items)


def _spelled_out(value: Any, key: Key, part: str) -> Any:
    """Return the value at `key` in a form that can hold `part`. A lone wrapper becomes a list, and a bare id a dict."""
    if _is_listed_call((*key, part)) and not isinstance(value, list | tuple):
        return [] if value is None else [value]
    if _is_listed_call(key) and not isinstance(value, dict):
        return {"id": value}
    return {} if value is None else value


def _anchored(value: Any, base: Path) -> Any:
    if isinstance(value, list | tuple):
        return [_anchored(item, base) for item in value]
    if isinstance(value, Mapping):
        return {name: _anchored(item, base) if name == "id" else item for name, item in value.items()}
    is_reference = isinstance(value, str) and not value.startswith(yaml_text.UNSAVED)
    return anchor(value.strip(), base) if is_reference and ":" in value else value


def _located(value: Any, base: Path) -> Any:
    """Make a path absolute: under the working folder, or under `base` (the config's folder) if it is only there."""
    if not isinstance(value, str | os.PathLike) or str(value).strip().lower() in ("", "none"):
        return value
    here, beside = (folder / os.path.expanduser(value) for folder in (Path.cwd(), base))  # noqa: PTH111
    return str(beside if os.path.lexists(beside) and not os.path.lexists(here) else here)


def _refuse_unsaved(text: str, key: tuple[object, ...]) -> None:
    name, advice = ".".join(map(str, key)), "Give it again, as an override."
    if text == NOT_SAVED:
        hint = "A run that is given it as ${env:NAME} reads that variable each time."
        raise ConfigError(f"{name} was a secret, which is never saved. {advice} {hint}")
    if text.startswith(yaml_text.UNSAVED):
        raise ConfigError(f"{name} was a Python object, which a file cannot hold: {text}. {advice}")
