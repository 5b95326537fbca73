"""Write the API reference from the public names' signatures and docstrings. `make docs` runs it."""

import inspect
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from simmaster.tools.standalone import StandalonePolicy

_HEAD = """\
<!-- `make docs` writes this page from the docstrings. -->
# API reference

These are simmaster's public Python names, and all others are private.
A method whose name begins with an underscore is a hook, for you to override.
"""
_SECTIONS = {
    "Training and its results": "train evaluate export sweep compare load_policy make_policy ConfigError RunError",
    "Policies and algorithms of your own": "Policy Distribution Algorithm PPO OffPolicyAlgorithm TrainingMaster",
    "A master of your own": (
        "SimulatorMaster launch_simulators BatchedPredictor TransitionExperience SimulatorProcessBase "
        "SimulatorProcessStateExchange SimulatorProcess dumps loads"
    ),
    "A vector environment": "MultiprocessingEnv",
}
_MODULES = {"The trainer service": "simmaster.service", "Sliding-window replay": "simmaster.window"}
_HOOKS = ("_on_", "_shape_rewards", "_build_player", "_request_info", "_window_sample")
_HIDDEN_BASES = ("Configured", "RunMaster")
_ONLY = {"Policy": ("setup", "encode", "sample", "score", "build_distribution", "encode_segments")}
"""The public members of the classes whose others are for simmaster's own use."""


def files() -> dict[Path, str]:
    """What each generated file should hold."""
    package = import_module("simmaster")
    if unlisted := {*package.__all__} - {name for names in _SECTIONS.values() for name in names.split()}:
        raise LookupError(f"add {', '.join(sorted(unlisted))} to a section of the API reference")
    sections = {title: (package, names.split()) for title, names in _SECTIONS.items()}
    sections |= {title: (module := import_module(name), module.__all__) for title, name in _MODULES.items()}
    public = {getattr(module, name) for module, names in sections.values() for name in names}
    parts = [_HEAD]
    for title, (module, names) in sections.items():
        parts.append(f"## {title}\n")
        for name in names:
            parts += _entry(f"{module.__name__}.{name}", getattr(module, name), public)
            if name == "make_policy":
                parts += [
                    "### A loaded or made policy\n",
                    _docstring(StandalonePolicy),
                    *_members(StandalonePolicy, public),
                ]
    return {Path(__file__).parents[1] / "docs" / "api.md": "\n".join(parts)}


def _entry(name: str, thing: object, public: set[object]) -> Iterator[str]:
    yield f"### {name}\n"
    if not name.endswith(f".{thing.__name__}"):
        yield f"This is another name for `{thing.__name__}`.\n"
        return
    if inspect.isfunction(thing) or "__init__" in vars(thing):
        yield f"```text\n{thing.__name__}{_signature(thing)}\n```\n"
    yield _docstring(thing)
    if inspect.isclass(thing):
        yield from (f"It is a subclass of `{base.__name__}`.\n" for base in thing.__bases__ if base in public)
        yield from _members(thing, public)


def _members(kind: type, public: set[object]) -> Iterator[str]:
    """Yield a list of a class's documented methods and properties, with those that it has from private bases."""
    inherited = {each for base in kind.__mro__[1:] if base in public for each in base.__mro__}
    own = [base for base in kind.__mro__ if base not in inherited and base.__module__.startswith("simmaster")]
    members = {
        name: each for base in own[::-1] if base.__name__ not in _HIDDEN_BASES for name, each in vars(base).items()
    }
    items = [
        f"- **`{name}{_signature(each) if inspect.isfunction(each) else ''}`** {' '.join(each.__doc__.split())}\n"
        for name, each in members.items()
        if (inspect.isfunction(each) or isinstance(each, property))
        and each.__doc__
        and name in _ONLY.get(kind.__name__, members)
        and (not name.startswith("_") or name.startswith(_HOOKS))
    ]
    if items:
        yield "".join(items)


def _signature(thing: object) -> str:
    """Return a signature without `self`, or the annotations, most of which name private types."""
    parameters = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def _docstring(thing: object) -> str:
    return f"{inspect.cleandoc(thing.__doc__)}\n"


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
