"""What users may rely on is listed in `surface.txt`. Run this file as a script to see what the code offers."""

import ast
import dataclasses
import importlib
import inspect
import json
import re
import textwrap
from pathlib import Path

import simmaster
from simmaster.algorithms.minibatch import Minibatch
from simmaster.cli.arguments import _COMMANDS, _parser_for
from simmaster.envs.base import Context
from simmaster.finite_differences import messages as workers
from simmaster.master.batch import Batch, Episode
from simmaster.master.hooks import ClientState
from simmaster.runtime.callbacks import Run
from simmaster.service import protocol
from simmaster.tools.standalone import StandalonePolicy
from simmaster.training.segment_hook import Segment
from simmaster.wire import messages, remote_messages

HERE = Path(__file__).parent
PROJECT = HERE.parents[1]
MODULES = ["simmaster", "simmaster.service", "simmaster.window", "simulators"]
GIVEN = {
    "batch": Batch,
    "client": ClientState,
    "context": Context,
    "episode": Episode,
    "minibatch": Minibatch,
    "policy": StandalonePolicy,
    "run": Run,
    "segment": Segment,
}
"""Users get these as arguments or results, and never name their classes."""
HOOKS = set(re.findall(r"`(_[a-z]\w+)", (PROJECT / "docs" / "subclassing.md").read_text()))
OWN_POLICY = set(re.findall(r"`(?:self\.)?(\w+)", (PROJECT / "docs" / "own-policy.md").read_text())) - {"step", "train"}
"""A policy's other members are simmaster's own."""


def signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([each for each in parameters if each.name not in ("self", "cls")]))


def own_names(kind):
    """Those in its body, and those that its methods assign to `self`."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    stored = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    assigned = [node.attr for node in stored if ast.unparse(node.value) == "self"]
    defined = [node.name for node in tree.body[0].body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    plain = [node.targets[0].id for node in tree.body[0].body if isinstance(node, ast.Assign)]
    return {*inspect.get_annotations(kind), *assigned, *defined, *plain}


def members(prefix, kind, listed=()):
    """Those that it has from the `listed` classes are left to them."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("simmaster")]
    inherited = {base for other in listed if other is not kind and issubclass(kind, other) for base in other.__mro__}
    for name in {name for base in ours if base not in inherited for name in own_names(base)}:
        if kind in (simmaster.Policy, simmaster.Distribution) and name not in OWN_POLICY:
            continue
        if name in HOOKS or not name.startswith("_"):
            member = getattr(kind, name, None)
            yield f"{prefix}.{name}{signature(member) if inspect.isroutine(member) else ''}"


def python_names():
    modules = map(importlib.import_module, MODULES)
    exported = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    classes = [value for value in exported.values() if inspect.isclass(value)]
    for name, value in exported.items():
        if (first := next(other for other in exported if exported[other] is value)) != name:
            yield f"python {name} is {first}"
        elif not inspect.isclass(value):
            yield f"python {name}{signature(value)}"
        elif issubclass(value, BaseException):
            yield f"python {name}: {next(base for base in value.__mro__ if base.__module__ == 'builtins').__name__}"
        else:
            yield f"python {name}{signature(value)}"
            yield from members(f"python {name}", value, classes)
    for name, kind in GIVEN.items():
        yield from members(f"given {name}", kind)


def flags():
    for command in _COMMANDS:
        for action in _parser_for(command)._actions:
            if action.dest != "help":
                name = " ".join(action.option_strings) or action.metavar
                yield f"flag {command} {name}{' (required)' * action.required}"


def config_keys(schema, key=""):
    """With each word that a key may be set to."""
    for word in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"config {key[1:]} = {word}"
    for name, part in schema.get("properties", {}).items():
        yield f"config {key[1:]}{'.' * bool(key)}{name}"
        yield from config_keys(part, f"{key}.{name}")
    for part in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(part, dict):
            yield from config_keys(part, f"{key}.*")
    for part in (*schema.get("anyOf", ()), *schema.get("allOf", ()), schema.get("then", {})):
        if part:
            yield from config_keys(part, key)


def wire_forms():
    yield f"wire version {messages.VERSION}, and {protocol.VERSION} for the trainer service"
    yield f"wire flags first={messages.FIRST} terminated={messages.TERMINATED} truncated={messages.TRUNCATED}"
    yield f"wire return [{', '.join(workers.Return._fields)}]"
    families = (
        messages.by_kind(messages.Message),
        remote_messages.REQUESTS,
        remote_messages.REPLIES,
        {"returns": workers.Returns},
        workers.REPLIES,
    )
    for name, kind in [("seats", messages.Seats), *(item for family in families for item in family.items())]:
        for field in dataclasses.fields(kind):
            optional = " (optional)" * messages._has_default(field)
            yield f"wire {name}.{field.name}: {messages._field_types(kind)[field.name].__name__}{optional}"


def surface():
    keys = config_keys(json.loads((PROJECT / "configs" / "schema.json").read_text()))
    shipped = [f"shipped {path.name}" for path in (PROJECT / "configs").glob("*.yaml")]
    return sorted({*python_names(), *flags(), *keys, *shipped, *wire_forms()})


def test_the_code_offers_all_that_is_listed_and_no_more():
    listed, offered = set((HERE / "surface.txt").read_text().splitlines()), set(surface())
    assert sorted(listed - offered) == [], "programs may rely on these"
    assert sorted(offered - listed) == [], "make these private, or list them and keep them for good"


def test_the_stub_names_what_the_package_exports():
    stub = ast.parse((PROJECT / "simmaster" / "__init__.pyi").read_text())
    homes = {node.names[0].asname: node.module for node in stub.body if isinstance(node, ast.ImportFrom)}
    assert homes == {name: getattr(simmaster, name).__module__ for name in simmaster.__all__}


if __name__ == "__main__":
    print(*surface(), sep="\n")
