"""Minari datasets on this machine: reading one as demonstrations, and recording a group's episodes as one."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from simmaster.envs.group import GroupStep
from simmaster.errors import ConfigError, RunError, SimmasterError, brief, nearest, require
from simmaster.files import FilePath, check_output
from simmaster.launch.limits import free_ram
from simmaster.spaces.description import SpaceError, Spaces
from simmaster.spaces.layout import Arrays, Layout
from simmaster.spaces.leaves import choices, leaves, spell
from simmaster.spaces.masks import MaskLayout
from simmaster.spaces.nests import concatenate
from simmaster.wire.messages import ENDED, FIRST, TERMINATED, TRUNCATED

_ID = re.compile(r"[-\w]+(/[-\w]+)*-v\d+")
_PACKAGES = {"minari": "minari", "h5py": "h5py"}


class Demonstrations(NamedTuple):
    """Whole episodes end to end, with a row for each step. Actions are as the environment took them."""

    observation: Arrays
    action: Arrays
    reward: NDArray[np.float64]
    lengths: NDArray[np.int64]
    """The steps in each episode. The other two fields also have a row for each episode."""
    terminated: NDArray[np.bool_]
    last_observation: Arrays


def read_demonstrations(dataset: str, spaces: Spaces, check_signals: Callable[[], None]) -> Demonstrations:
    """Read a dataset into RAM, given its id or its folder. One that does not fit the spaces is a `ConfigError`."""
    require("demonstrations.dataset", "minari", _PACKAGES)
    import minari

    folder = _find(dataset)
    with _blaming(folder):
        storage = minari.dataset.minari_storage.MinariStorage
        if not {"observation_space", "action_space"} <= storage.read_raw_metadata(folder).keys():
            raise ConfigError("it records no spaces, and Minari would run the code that it names to find them.")
        data = storage.read(folder)
        _check_spaces(Spaces(data.observation_space, data.action_space), spaces)
        layouts, steps = (Layout(spaces.observation, "observation"), Layout(spaces.action, "action")), data.total_steps
        if not steps:
            raise ConfigError("it has no steps.")
        if (needed := 2 * steps * sum(layout.row_bytes for layout in layouts)) > (free := free_ram()):
            raise ConfigError(f"its {steps:,} steps need {needed / 2**30:.1f} GiB of RAM, of {free / 2**30:.1f} free.")
        episodes, masks = [], MaskLayout(spaces)
        for episode in data.get_episodes(range(data.total_episodes)):
            check_signals()
            if len(episode["rewards"]):
                episodes.append(_checked(episode, masks, *layouts))
    return Demonstrations(*concatenate(episodes))


def _find(dataset: str) -> Path:
    """Return the `data` folder of a dataset, given its folder, that `data` folder or its id."""
    from minari.storage import get_dataset_path

    places = [Path(dataset), *([get_dataset_path(dataset)] if _ID.fullmatch(dataset) else [])]
    for folder in (each for place in places for each in (place / "data", place)):
        if (folder / "metadata.json").is_file():
            return folder
    if places[0].exists():
        raise ConfigError(f"demonstrations.dataset: {dataset} is not a Minari dataset: it has no data/metadata.json.")
    root = get_dataset_path()
    match = nearest(dataset, [str(each.parents[1].relative_to(root)) for each in root.glob("**/data/metadata.json")])
    hint = f"Did you mean {match!r}?" if match else "Fetch a public one with `minari download ID`."
    raise ConfigError(f"demonstrations.dataset: there is no folder {brief(dataset)}, and no such id in {root}. {hint}")


@contextmanager
def _blaming(folder: Path) -> Iterator[None]:
    try:
        yield
    except SimmasterError as error:
        raise ConfigError(f"demonstrations.dataset: cannot use {folder.parent}, since {error}") from None
    except Exception as error:  # Minari reports a damaged file by whatever its readers raise.
        cause = f"{type(error).__name__}: {error}"
        raise ConfigError(f"demonstrations.dataset: Minari cannot read {folder.parent}. {cause}") from None


def _check_spaces(theirs: Spaces, ours: Spaces) -> None:
    """Raise unless each part of our spaces is in theirs, with the same shape and values. A Box's bounds may differ."""
    for role, their_space, our_space in zip(ours._fields, theirs, ours, strict=True):
        their_parts = {leaf.path: leaf.space for leaf in leaves(their_space)}
        for path, keys, space, *_ in leaves(our_space):
            if (other := their_parts.get(path)) is None:
                raise ConfigError(f"its {role}s are {their_space}, but the environment's are {our_space}.")
            if other.shape != space.shape or _values(other) != _values(space):
                raise ConfigError(f"its {spell(role, keys)} is {other}, but the environment's is {space}.")


def _values(space: Space[Any]) -> list[Any]:
    return [each.tolist() for each in choices(space) or ()]


def _checked(episode: dict[str, Any], masks: MaskLayout, observations: Layout, actions: Layout) -> Demonstrations:
    """Check one of Minari's episodes, which has one more observation than it has steps."""
    steps = len(episode["rewards"])
    try:
        seen = observations.from_batch(episode["observations"], steps + 1)
        observation = {path: array[:-1] for path, array in seen.items()}
        observations.check(observation, steps)
        actions.check(action := actions.from_batch(episode["actions"], steps), steps)
        if (mask := masks.combine(None, observation)) is not None and not (legal := masks.allows(mask, action)).all():
            raise SpaceError(f"the action of step {legal.argmin()} is one that its mask forbids")
        if not np.isfinite(reward := np.asarray(episode["rewards"], np.float64).reshape(steps)).all():
            raise SpaceError(f"the reward of step {np.isfinite(reward).argmin()} is not finite")
        terminated, last = np.array(episode["terminations"][-1:], bool), _row(seen, steps)
        if terminated.item() and not all(np.isfinite(array).all() for array in last.values()):
            last = _row(seen, steps - 1)  # No value is taken of it, so it may be anything.
        observations.check(last, 1)
    except SpaceError as error:
        raise ConfigError(f"in episode {episode['id']} {error}.") from None
    return Demonstrations(observation, action, reward, np.array([steps]), terminated, last)


@dataclass
class _Episode:
    observations: list[Arrays]
    actions: list[Arrays] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    ending: int = 0
    """The last step's flags."""


class Recording:
    """Writes episodes to a new Minari dataset. `target` is a folder, or an id such as `cartpole/mine-v0`.

    Call `begin`, then `add` with each of a group's steps, and `keep` for each finished episode that is wanted.
    """

    def __init__(self, target: FilePath) -> None:
        require("Recording a dataset", "minari", _PACKAGES)
        from minari.storage import get_dataset_path

        self._id = target if isinstance(target, str) and _ID.fullmatch(target) else None
        self.folder = (get_dataset_path(self._id) if self._id else Path(target).expanduser()).absolute()
        if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
            raise ConfigError(f"{self.folder} exists already. Record to a new folder or id, or delete it.")
        check_output(self.folder / "data" / "metadata.json")
        self._open: dict[int, _Episode] = {}
        self._finished: dict[int, _Episode] = {}
        self._storage: Any = None

    def begin(self, spaces: Spaces, description: str) -> None:
        """Create the dataset, with no episodes."""
        import minari
        from minari.namespace import create_namespace, list_local_namespaces

        for role, space in spaces._asdict().items():
            for keys in (leaf.keys for leaf in leaves(space)):
                if any(isinstance(key, str) and "/" in key for key in keys):
                    raise ConfigError(f"Minari cannot store the {spell(role, keys)}, whose key has a slash.")
        self._observations, self._actions = Layout(spaces.observation, ""), Layout(spaces.action, "")
        name = self._id or re.sub(r"[^-\w]", "_", self.folder.name).removesuffix("-v0") + "-v0"
        with self._writing():
            if (namespace := name.rpartition("/")[0]) and namespace not in list_local_namespaces():
                create_namespace(namespace)
            self.folder.mkdir(parents=True, exist_ok=True)
            storage = minari.dataset.minari_storage.MinariStorage
            self._storage = storage.new(self.folder / "data", *spaces, jpeg_encoding=False)  # JPEG would lose detail.
            facts = {"dataset_id": name, "minari_version": minari.__version__, "description": description}
            self._storage.update_metadata(facts)

    def add(self, action: Arrays, step: GroupStep) -> None:
        """Record what a group returned for `action`, or for a reset if that is empty."""
        rows, games_over = step.rows, {episode.place for episode in step.episodes}
        among_ended = np.cumsum(rows.flags & ENDED > 0) - 1
        for place, flags in enumerate(rows.flags.tolist()):
            if episode := self._open.get(place):
                episode.actions.append(_row(action, place))
                episode.rewards.append(float(rows.reward[place]))
                if place in games_over:
                    episode.observations.append(_row(rows.final_observation, among_ended[place]))
                    episode.ending, self._finished[place] = flags, self._open.pop(place)
                else:
                    episode.observations.append(_row(rows.observation, place))
            if place not in self._open and flags & FIRST:
                self._open[place] = _Episode([_row(rows.observation, place)])

    def keep(self, place: int) -> None:
        """Write the episode that the environment at this index has just finished."""
        from minari.data_collector import EpisodeBuffer

        episode = self._finished.pop(place)
        is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        buffer = EpisodeBuffer(
            observations=self._observations.to_batch(concatenate(episode.observations)),
            actions=self._actions.to_batch(concatenate(episode.actions)),
            rewards=episode.rewards,
            terminations=(is_last & bool(episode.ending & TERMINATED)).tolist(),
            truncations=(is_last & bool(episode.ending & TRUNCATED)).tolist(),
        )
        with self._writing():
            self._storage.update_episodes([buffer])

    def close(self) -> None:
        """Remove the dataset if it has no episode, so that the same command can be tried again."""
        if self._storage is not None and not self._storage.total_episodes:
            shutil.rmtree(self.folder / "data")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, TypeError, ValueError) as error:
            raise RunError(f"cannot write the dataset {self.folder}: {error}") from None


def _row(arrays: Arrays, row: int) -> Arrays:
    return {path: array[row : row + 1].copy() for path, array in arrays.items()}
