"""Evicting the user's stale modules from `sys.modules`, so that a second run in one process imports current code.

Python imports a name once. In a notebook or a sweep, a run would so get a file as it was before an edit, or the
module of that name from another project's folder, while its simulator processes got the right one.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple


class _Origin(NamedTuple):
    folder: Path
    file: Path
    stamp: tuple[int, int] | None


_origins: dict[str, _Origin] = {}  # By module. Those that the user's own program has imported are not here.


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Evict cached modules that were edited in `folder` or that shadow its files, and track the block's imports."""
    ours = [name for name, origin in _origins.items() if origin.folder == folder]
    is_edited = any(_stamp(_origins[name].file) != _origins[name].stamp for name in ours)
    hiding = {
        _package(name) for name, origin in _origins.items() if origin.folder != folder and _has_module(folder, name)
    }
    for name in [name for name in _origins if _package(name) in hiding or (is_edited and name in ours)]:
        del _origins[name]
        sys.modules.pop(name, None)
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            file = Path(str(getattr(sys.modules[name], "__dict__", {}).get("__file__")))
            is_users = file.suffix == ".py" and file.is_relative_to(folder) and not is_installed(file)
            if is_users and _package(name) != "simmaster":
                _origins[name] = _Origin(folder, file, _stamp(file))


def is_installed(file: Path) -> bool:
    """Whether a file lies among the installed packages, even if those are inside the user's project."""
    return any(part.endswith("-packages") for part in file.parts)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _has_module(folder: Path, module: str) -> bool:
    path = folder.joinpath(*module.split("."))
    return Path(f"{path}.py").is_file() or (path / "__init__.py").is_file()


def _stamp(file: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := file.stat()).st_mtime_ns, status.st_size
    return None
