"""Finding and importing the user's code from references: `package.module:name` or `file.py:name`.

A reference is anchored as soon as it is read: one that lies beside its config file gets that
folder in front (`/home/me/package.module:name`), so it means the same from anywhere.
"""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from simmaster.config.imported import importing_from
from simmaster.errors import ConfigError, brief, explain, suggest
from simmaster.files import working_folder_kept

_folders_entered: dict[tuple[Path | None, str], Path] = {}  # Where importing each module changed the working folder to.


class Reference(NamedTuple):
    folder: Path | None
    """The folder to put on the import path, if the module needs one."""
    module: str
    name: str

    @classmethod
    def parse(cls, text: str, key: str) -> "Reference":
        """Parse `package.module:name` or `file.py:name`. `key` is the config key to name in errors."""
        location, _, name = text.rpartition(":")
        if not location or not name:
            hint = f" Did you mean {':'.join(text.rsplit('.', 1))}?" if "." in text and not text.endswith(".py") else ""
            raise ConfigError(f"{key}: {text!r} is not a reference. Write package.module:name or file.py:name.{hint}")
        path = Path(location)
        if path.suffix != ".py":
            return cls(path.parent if path.is_absolute() else None, path.name, name)
        if not path.is_file():
            beside = [file.name for file in path.parent.glob("*.py")]
            hint = "A path in a config file is relative to that file." if Path(path.name).is_file() else ""
            raise ConfigError(f"{key}: there is no file {path}. {hint or suggest(path.name, beside)}".strip())
        folder, parts = path.parent, [path.stem]
        while (folder / "__init__.py").is_file() and folder.name.isidentifier():
            folder, parts = folder.parent, [folder.name, *parts]
        return cls(folder, ".".join(parts), name)

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Put the module's folder on `sys.path` for the block, for its own imports and for child processes."""
        if self.folder is None:
            yield
            return
        # After the standard library, which a stray `statistics.py` must not hide from us, and before site-packages.
        packages = (at for at, folder in enumerate(sys.path) if str(folder).endswith("-packages"))
        sys.path.insert(next(packages, len(sys.path)), entry := str(self.folder))
        try:
            yield
        finally:
            with suppress(ValueError):
                del sys.path[len(sys.path) - 1 - sys.path[::-1].index(entry)]

    def import_module(self, key: str) -> ModuleType:
        """Import the module and undo any `chdir`. Errors name the config `key`. Call this in `with importable(...)`."""
        try:
            importlib.invalidate_caches()
            with working_folder_kept(), importing_from(self.folder) if self.folder else nullcontext():
                before, module = Path.cwd(), self._import()
                if Path.cwd() != before:
                    _folders_entered[self.folder, self.module] = Path.cwd()
            return module
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{self.module}.".startswith(f"{error.name}."):
                hint = f" Did you mean {self.module.replace('-', '_')!r}?" if "-" in self.module else ""
                where = f"in {self.folder}" if self.folder else "local"
                raise ConfigError(f"{key}: there is no module {error.name!r}, installed or {where}.{hint}") from None
            raise ConfigError(f"{key}: importing {self.module} failed.\n{explain(error)}") from error

    def enter_its_folder(self) -> None:
        """Repeat any `os.chdir` that the module made on import, since its environments may rely on it."""
        if folder := _folders_entered.get((self.folder, self.module)):
            os.chdir(folder)

    def find_callable(self, module: ModuleType, key: str) -> Callable[..., Any]:
        found: object = module
        for part in self.name.split("."):
            if not hasattr(found, part):
                choices = [name for name in dir(found) if name[0] != "_" and callable(getattr(found, name, None))]
                raise ConfigError(f"{key}: {self.module} has no {part!r}. {suggest(part, choices)}".strip())
            found = getattr(found, part)
        if not callable(found):
            raise ConfigError(f"{key}: {self.name} is {brief(found)}, not a class or function.")
        return found

    @property
    def file(self) -> Path | None:
        """The module's source file, if it lies in `folder`."""
        path = self.module.replace(".", "/")
        names = (f"{self.module}.py", f"{path}.py", f"{path}/__init__.py")
        return next(filter(Path.is_file, (self.folder / name for name in names)), None) if self.folder else None

    def _import(self) -> ModuleType:
        if (file := self.file) is None or _is_found_at(self.module, file):
            return importlib.import_module(self.module)
        # Another module has this name already: a library's, or that of another folder's file.
        package, *inner = self.module.split(".")
        if self.folder is None or not inner or not (self.folder / package).is_dir():
            return _import_aliased(file)
        _import_aliased(self.folder / package / "__init__.py")
        return importlib.import_module(".".join([_alias(self.folder / package / "__init__.py"), *inner]))


def _alias(file: Path) -> str:
    return f"_simmaster_reference_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"


def _import_aliased(file: Path) -> ModuleType:
    """Import a file under a unique module name, to avoid a clash. A missing `__init__.py` gives an empty package."""
    if (alias := _alias(file)) not in sys.modules:
        spec = importlib.util.spec_from_file_location(alias, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[alias] = importlib.util.module_from_spec(spec)
        try:
            if file.exists():
                spec.loader.exec_module(sys.modules[alias])
        except BaseException:
            del sys.modules[alias]
            raise
    return sys.modules[alias]


def _is_found_at(module: str, file: Path) -> bool:
    try:
        spec = importlib.util.find_spec(module)
    except (ModuleNotFoundError, ValueError):
        return False
    return spec is not None and spec.has_location and file.samefile(str(spec.origin))


def importable(given: object, key: str) -> AbstractContextManager[None]:
    """Return a context that puts the folder of a `file.py:name` reference on `sys.path`. Other values do nothing."""
    return Reference.parse(given, key).importable() if isinstance(given, str) and ":" in given else nullcontext()


@contextmanager
def open_callable(given: str | Callable[..., Any], key: str) -> Iterator[Callable[..., Any]]:
    """Import and yield the callable that `given` names, with its folder on `sys.path`. A callable is yielded as is."""
    if not isinstance(given, str):
        yield given
        return
    reference = Reference.parse(given, key)
    with reference.importable():
        yield reference.find_callable(reference.import_module(key), key)


def anchor(text: str, base: Path) -> str:
    """Make a reference absolute if it names code under `base`. Any other text is returned as it is."""
    location, colon, name = text.rpartition(":")
    if not colon or not location:
        return text
    is_path = location.endswith(".py") or "/" in location
    local = base.joinpath(*location.split("."))
    if is_path or Path(f"{local}.py").is_file() or (local / "__init__.py").is_file():
        return f"{(base / Path(location).expanduser()).absolute()}:{name}"
    return text
