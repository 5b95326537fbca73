"""simmaster's environments, for use with any framework.

If a module of your own has this name, `from simmaster import MultiprocessingEnv` is the same class.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from simmaster.envs.multiprocessing.env import MultiprocessingEnv

__all__ = ["MultiprocessingEnv"]


class _Namesakes:
    """The folders of this name on the import path, as it is when asked."""

    def __iter__(self) -> Iterator[str]:
        return (str(folder) for entry in sys.path if (folder := Path(entry, __name__).absolute()).is_dir())


# Python prefers this package to a user's folder with no __init__.py, so that folder's modules are found through it.
__path__ = _Namesakes()  # type: ignore[assignment]
