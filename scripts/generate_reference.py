"""Write the config reference and the JSON Schema from `simmaster/config`. `make docs` runs it."""

import ast
import inspect
import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, get_args, get_origin

import numpy as np
from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from simmaster.config import registry
from simmaster.config.algorithms import AlgorithmConfig, shipped_keys
from simmaster.config.schema import (
    ATARI_PRESET,
    AtariConfig,
    CallConfig,
    Config,
    NamedPolicyConfig,
    PolicyConfig,
    SelfPlayConfig,
)
from simmaster.config.section import Section
from simmaster.config.values import AS_LIST

PROJECT = Path(__file__).parents[1]
ALGORITHMS = {name: shipped_keys(name) for name in registry.ALGORITHMS}

_HEAD = """\
<!-- `make docs` writes this page from simmaster/config. -->
# Config reference

[Config](config.md) has the command, and how files and overrides are read.
"""
_ALGORITHMS = """\
`name` is one of these, or a reference to [your own](extending.md#an-algorithm-of-your-own), which has keys of its own.

{names}

A key marked ~ also takes a *schedule*, `[[step, value], ...]`, with straight lines between the points and constant
beyond them. It follows the steps that all policies have learned from, or with finite differences the run's steps.
A default in brackets is for that kind of environment: *discrete* and *continuous* are the actions of one with no
images. An empty cell means that the algorithm has no such key.
"""
_GROUPED_DIGITS = {"type": "string", "pattern": r"^\d+(_\d+)+$"}  # An editor's YAML takes 10_000 for text.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}  # Pydantic leaves these as they are.
_REFERENCE = {"type": "string", "pattern": ":"}


def files() -> dict[Path, str]:
    """What each generated file should hold."""
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "simmaster"} | _section_schema(Config)
    return {
        PROJECT / "docs" / "config-reference.md": "\n".join([_HEAD, *_chapters()]),
        PROJECT / "configs" / "schema.json": json.dumps(schema, indent=1, ensure_ascii=False) + "\n",
    }


def _chapters() -> Iterator[str]:
    for name, field in Config.model_fields.items():
        yield f"## {name}\n"
        if name == "algorithm":
            names = [(f"`{name}`", _one_line(section.__doc__)) for name, section in ALGORITHMS.items()]
            yield _ALGORITHMS.format(names=_table(("`name`", "Is"), names).rstrip())
            for family in dict.fromkeys(section._needs.method for section in ALGORITHMS.values()):
                yield _algorithms({name: each for name, each in ALGORITHMS.items() if each._needs.method == family})
        else:
            section = _section_in(field.annotation)
            yield f"{_one_line(section.__doc__)}\n"
            yield _table(("Key", "Default", "Meaning"), _rows(section))


def _rows(section: type[Section], above: str = "") -> Iterator[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        if section is NamedPolicyConfig and name in PolicyConfig.model_fields:
            continue
        if _docstring(section, name):
            yield f"`{above}{field.alias or name}`", _default(section, name), _meaning(section, name)
        if (inner := _section_in(field.annotation)) not in (None, CallConfig):
            yield from _rows(inner, f"{above}{name}.")


def _algorithms(sections: dict[str, type[Section]]) -> str:
    rows = []
    for name, owner in {key: each for each in sections.values() for key in each.model_fields if key != "name"}.items():
        defaults = (_default(each, name) if name in each.model_fields else "" for each in sections.values())
        mark = " ~" * ('"maxItems": 2' in json.dumps(_value_schema(owner.model_fields[name])))
        meanings = {_meaning(each, name): label for label, each in sections.items() if name in each.model_fields}
        labelled = " ".join(f"`{label}`: {text}" for text, label in meanings.items())
        rows.append((f"`{name}`{mark}", *defaults, labelled if len(meanings) > 1 else _meaning(owner, name)))
    return _table(("Key", *(f"`{name}`" for name in sections), "Meaning"), rows)


def _default(section: type[Section], name: str) -> str:
    if (field := section.model_fields[name]).is_required():
        return ""
    presets = [f"{kind} {_shown(keys[name])}" for kind, keys in _presets(section).items() if name in keys]
    return _shown(field.default) + f" ({', '.join(presets)})" * bool(presets)


def _shown(value: object) -> str:
    if type(value) is float:
        return np.format_float_scientific(value, trim="-", exp_digits=1) if 0 < value < 0.01 else f"{value:g}"
    if type(value) is int:
        return f"{value:,}"
    return f"`{value}`" if isinstance(value, str | list | dict) else json.dumps(value)


def _presets(section):
    """The section's defaults for each kind of environment."""
    if section is AtariConfig:
        return {"Atari": ATARI_PRESET}
    return section._needs.presets if issubclass(section, AlgorithmConfig) else {}


def _meaning(section: type[Section], name: str) -> str:
    """Any choices come first."""
    text = _one_line(_docstring(section, name))
    if choices := [f"`{each}`" for each in _value_schema(section.model_fields[name]).get("enum", ())]:
        return f"{', '.join(choices[:-1])} or {choices[-1]}. {text}"
    return text


def _docstring(section: type[Section], name: str) -> str:
    """A key that only has a new default keeps its base's docstring."""
    bases = (base for base in section.__mro__ if issubclass(base, Section))
    return next((_docstrings(base)[name] for base in bases if name in _docstrings(base)), "")


@cache
def _docstrings(section: type[Section]) -> dict[str, str]:
    """The docstrings in a class's own body, by key. Pydantic could read them, but would in every process of a run."""
    [definition] = ast.parse(inspect.getsource(section)).body
    return {
        key.target.id: below.value.value
        for key, below in pairwise(definition.body)
        if isinstance(key, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _table(head, rows) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:], ""])


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _plain(text: str) -> str:
    return re.sub(r"\[([^]]+)]\([^)]+\)", r"\1", _one_line(text))


def _section_in(annotation) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _section_schema(section: type[Section]) -> dict:
    """Nothing is required, since an override may give it. A dotted key is left unchecked."""
    properties = {}
    for name, field in section.model_fields.items():
        schema = _algorithm_schema() if (section, name) == (Config, "algorithm") else _value_schema(field)
        if meaning := _meaning(section, name) if section is not Config else "":
            schema |= {"description": _plain(meaning)}
        if isinstance(field.default, str | int | float):
            schema |= {"default": field.default}
        properties[field.alias or name] = schema
    kinds = {CallConfig: ["string"], SelfPlayConfig: ["boolean"]}.get(section, [])
    return {
        "description": _plain(section.__doc__),
        "type": ["object", "null", *kinds],
        "properties": properties,
        "patternProperties": {r"\.": True},
        "additionalProperties": section.model_config["extra"] == "allow",
    }


def _algorithm_schema() -> dict:
    """The keys follow the name. Those of the user's own algorithm are not known."""
    cases = []
    for name, section in ALGORITHMS.items():
        required = [] if name == Config.model_fields["algorithm"].default.name else ["name"]
        cases.append({"if": {"properties": {"name": {"const": name}}, "required": required}})
        cases[-1]["then"] = _section_schema(section)
    names = {"anyOf": [{"enum": list(ALGORITHMS)}, _REFERENCE]}
    return {"type": ["object", "null"], "properties": {"name": names}, "allOf": cases}


def _value_schema(field: FieldInfo) -> dict:
    section = _section_in(field.annotation)
    if get_origin(field.annotation) is dict:
        return {"type": ["object", "null"]} | ({"additionalProperties": _section_schema(section)} if section else {})
    if AS_LIST in field.metadata:
        item = _section_schema(section) if section else {"type": ["string", "integer", "null"]}
        return {"anyOf": [{"type": "array", "items": item}, item]}
    if section:
        return _section_schema(section)
    schema = TypeAdapter(Annotated[field.annotation, None, *field.metadata]).json_schema()
    text = json.dumps(schema)
    for bound, keyword in _BOUNDS.items():
        text = text.replace(f'"{bound}":', f'"{keyword}":')
    schema, takes_numbers = json.loads(text), re.search('"(integer|number)"', text)
    return {"anyOf": [*schema.get("anyOf", [schema]), _GROUPED_DIGITS]} if takes_numbers else schema


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
