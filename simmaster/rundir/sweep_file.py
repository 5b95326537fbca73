"""`sweep.json`, a sweep's record of what it is and how each of its runs stands (see `docs/sweeps.md`)."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from simmaster.errors import ConfigError
from simmaster.files import to_json, write_atomically

SWEEP_FILE, BEST_CONFIG = "sweep.json", "best.yaml"


class SweepRun(BaseModel):
    """One run of a sweep. Its folder has its `name`, and `settings` are the dotted keys that the sweep varies."""

    name: str
    settings: dict[str, Any]
    seed: int
    group: str | None = None
    """The name under which it is compared, in place of its settings."""
    is_trial: bool = False
    """A search's trials are left out of comparisons, since the search chose among them."""
    status: Literal["waiting", "running", "paused", "finished", "failed", "pruned", "interrupted"] = "waiting"
    error: str | None = None
    score: float | None = None
    """The last value of the sweep's metric, or of `return_mean`."""


class Standing(BaseModel):
    """One member of a population at the end of a generation, with the settings that it trained with."""

    steps: int
    score: float | None
    settings: dict[str, Any]
    donor: str | None = None
    """The member whose weights and settings it then took."""


class SweepRecord(BaseModel):
    format: Literal[1] = 1
    kind: Literal["grid", "search", "pbt"]
    config: str
    """The text of the first combination's config, as a run would save it."""
    definition: dict[str, Any]
    """The grid, and the contents of any file of ranges."""
    metric: str | None = None
    """What the runs are scored by. For a grid it is None unless `eval.best_by` is set."""
    best: str | None = None
    """The name of the winning trial or member."""
    runs: list[SweepRun] = []
    generations: list[dict[str, Standing]] = []

    @classmethod
    def read(cls, folder: Path) -> "SweepRecord | None":
        """Read the record in a folder, or return None if that holds no sweep."""
        if not (file := folder / SWEEP_FILE).is_file():
            return None
        try:
            return cls.model_validate_json(file.read_bytes())
        except OSError as error:
            raise ConfigError(f"cannot read {file}: {error.strerror}.") from None
        except ValidationError:
            raise ConfigError(f"{file} is damaged, or is from a later simmaster.") from None

    def enter(self, run: SweepRun) -> SweepRun:
        """Return the record's run of this name, which is added if there is none."""
        if (found := next((each for each in self.runs if each.name == run.name), None)) is None:
            self.runs.append(found := run)
        return found

    def write(self, folder: Path) -> None:
        write_atomically(folder / SWEEP_FILE, to_json(self.model_dump(), indent=1))
