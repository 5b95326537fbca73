"""Pickling the user's code for a child process, including modules that the child could not import by name."""

import io
import marshal
import pickle
import sys
from contextlib import ExitStack
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle


def pickle_for_child(value: object) -> bytes:
    """Cloudpickle `value`. Classes and functions from a module that was loaded by file path are pickled by value."""
    with ExitStack() as undo:

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, obj: Any) -> Any:
                if isinstance(obj, CodeType):  # Cloudpickle would drop its file's name, which tracebacks need.
                    return marshal.loads, (marshal.dumps(obj),)
                module = sys.modules.get(obj.__module__) if isinstance(obj, type | FunctionType) else None
                if module and _is_hidden(module) and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(module)
                    undo.callback(cloudpickle.unregister_pickle_by_value, module)
                return super().reducer_override(obj)

        file = io.BytesIO()
        Pickler(file).dump(value)
        return file.getvalue()


def call_pickled(job: bytes, *arguments: object) -> object:
    """Unpickle a function and call it. A process that only passes `job` on to a child thus imports none of its code."""
    return pickle.loads(job)(*arguments)


def import_path() -> list[str]:
    """Return `sys.path` with absolute entries, for a process that may have another working folder."""
    return [str(Path(entry).absolute()) for entry in sys.path]


def _is_hidden(module: ModuleType) -> bool:
    """Whether the module is Python source that no finder could import by its name."""
    package = module.__name__.partition(".")[0]
    if package == "__main__" or not str(getattr(module, "__file__", "")).endswith(".py"):
        return False
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return not any(finder.find_spec(package, None) for finder in finders)
