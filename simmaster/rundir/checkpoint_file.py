"""The checkpoint file format (safetensors; see `docs/run-folder.md`). Torch is imported only to handle tensors."""

import copy
import io
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import safetensors

from simmaster.config.loading import config_tree
from simmaster.config.policies import saved_settings
from simmaster.config.schema import Config, EnvConfig, PolicyConfig
from simmaster.config.yaml_text import Document, dump
from simmaster.errors import ConfigError
from simmaster.files import FilePath, write_atomically
from simmaster.rundir.logs import find_run

if TYPE_CHECKING:
    from simmaster.policy.tensors import Tensors

FORMAT = 2
BEST = "best.safetensors"
LATEST_KEPT = 3
ENVIRONMENT_STATE = "environment."
"""The start of the name under which an environment's `state_dict()` is saved. Its number follows."""
_NUMBERED = re.compile(r"(kept|step)-(\d{12}|[1-9]\d{12,})\.safetensors")
_CRC, _BLANK = re.compile(rb'(?<="crc32":")[0-9a-f]{8}'), "00000000"
_FACTS = {"steps", "seconds", "episodes", "restarts", "resumes", "returns", "return_mean", "best_return_mean"}
_FACTS |= {"spaces", "masked", "env_params", "environments", "config", "log_bytes"}
_SINCE_FORMAT_2 = {"provenance", "rotation"}
POLICY_ONLY = "policy_only"
"""The fact that marks a file from `policy.save`, whose tensors have their names in the policy's `state_dict`."""
_POLICY_FACTS = {"steps", "environments", "spaces", "masked", "config", "provenance"}
_DTYPE_KINDS = {"float": "F", "bfloat": "BF", "int": "I", "uint": "U", "complex": "C", "bool": "BOOL"}
USER_STATE = "user.state/"  # No policy's name has a dot.
LIVE_STATE = "run.live"
_LONGEST_HEADER = 100_000_000  # As safetensors has it.


class Damaged(ConfigError):
    """A checkpoint file is truncated or corrupt. An earlier checkpoint may still be usable."""


class PlainWeights(Damaged):
    """A file is in the safetensors format, but has none of simmaster's metadata."""


@dataclass
class Checkpoint:
    """A checkpoint file, read fully into RAM since a live run may delete it. `facts` is its JSON metadata.

    A file from `policy.save` reads as the checkpoint of a run that has taken no steps and names no environment.
    """

    path: Path
    facts: dict[str, Any]
    data: bytes = field(repr=False)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Read and verify a file. Raise `Damaged` if it is corrupt, or `ConfigError` if its format is too new."""
        try:
            data = path.read_bytes()
            metadata = _read_header(path, io.BytesIO(data))
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
        if (version := metadata["format"]) > FORMAT:
            raise ConfigError(f"{path} has format {version}, but this simmaster reads up to {FORMAT}. Upgrade it.")
        if "crc32" in metadata and metadata["crc32"] != _checksum(data):
            raise Damaged(f"{path} is damaged: its contents do not match its checksum.")
        required = _FACTS
        if version != 1:
            required = _POLICY_FACTS if POLICY_ONLY in metadata["run"] else _FACTS | _SINCE_FORMAT_2
        if missing := required - metadata["run"].keys():
            raise Damaged(f"{path} is damaged: its metadata lacks {', '.join(sorted(missing))}.")
        try:
            safetensors.deserialize(data)  # type: ignore[no-untyped-call]
        except safetensors.SafetensorError as error:
            raise Damaged(f"{path} is damaged: {error}.") from None
        return cls(path, _migrated(metadata, path), data)

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the run's config at this checkpoint. It is not validated, since its code may be gone."""
        return copy.deepcopy(self._config)

    @cached_property
    def _config(self) -> dict[str, Any]:
        """The saved config, with the defaults of any later keys that say what its tensors mean."""
        saved = dict(Document(self.facts["config"], str(self.path)).value)
        if POLICY_ONLY in self.facts:
            return dict(config_tree(Config.model_construct(env=EnvConfig())) | saved)
        later = {"policy": config_tree(PolicyConfig(kind="actor_critic")), "algorithm": {"optimizer": "adam"}}
        return saved | {key: keys | saved[key] for key, keys in later.items() if isinstance(saved.get(key), dict)}

    def settings_of(self, name: str) -> dict[str, Any]:
        """Return one policy's saved settings, merged with the shared `policy:` and `algorithm:` sections."""
        return saved_settings(self.config, name)

    def facts_of(self, name: str) -> dict[str, Any]:
        """Return one policy's saved `steps`, `episodes` and `returns`, which in a single-agent run are the run's."""
        return dict(self.facts["policies"][name]) if "policies" in self.facts else self.facts

    def tensors(self, prefix: str) -> "Tensors":
        """Load the tensors whose names begin with `prefix`, and strip it from their names."""
        import safetensors.torch

        found = safetensors.torch.load(self.data)
        return {name.removeprefix(prefix): tensor for name, tensor in found.items() if name.startswith(prefix)}

    def weights(self, name: str) -> "Tensors":
        """Load one policy's weights and statistics, named as in its `state_dict`."""
        return self.tensors("" if POLICY_ONLY in self.facts else f"{name}/policy.")

    def user_states(self) -> dict[str, bytes]:
        """Return the saved states of the user's objects."""
        found = safetensors.deserialize(self.data)  # type: ignore[no-untyped-call]
        return {name.removeprefix(USER_STATE): bytes(t["data"]) for name, t in found if name.startswith(USER_STATE)}

    @property
    def has_live_state(self) -> bool:
        return bool(self.facts.get("has_live_state"))

    def live_state(self) -> bytes | None:
        """Return what an exact run saved in order to go on as if it had never stopped, if this has that."""
        return self.tensors(LIVE_STATE)[""].numpy().tobytes() if self.has_live_state else None

    def release_tensors(self) -> None:
        """Free the tensors' RAM once a run has resumed from them. The metadata in `facts` stays."""
        self.data = b""


def write_checkpoint(path: Path, facts: Mapping[str, Any], tensors: "Tensors", states: Mapping[str, bytes]) -> None:
    """Write a safetensors file with `tensors`, `facts` as JSON metadata, and the `states` of the user's objects.

    It writes straight from the tensors' memory. The library's writers would copy them, or could not add a checksum.
    """
    import torch

    metadata = {"format": str(FORMAT), "run": json.dumps(facts), "crc32": _BLANK}
    header: dict[str, Any] = {"__metadata__": metadata}
    parts = [  # The widest dtypes come first, so that each tensor is aligned.
        (name, _dtype_name(tensor.dtype), tensor.shape, tensor.reshape(-1).view(torch.uint8).numpy().data)
        for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0]))
    ]
    parts += [(USER_STATE + name, "U8", torch.Size([len(data)]), memoryview(data)) for name, data in states.items()]
    end = 0
    for name, dtype, shape, data in parts:
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [end, end := end + data.nbytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head, pieces = len(text).to_bytes(8, "little") + text, [data for *_, data in parts]
    checksum = reduce(lambda so_far, piece: zlib.crc32(piece, so_far), pieces, zlib.crc32(head))
    write_atomically(path, _CRC.sub(f"{checksum:08x}".encode(), head, count=1), *pieces)


def _dtype_name(dtype: object) -> str:
    kind, bits = re.findall(r"torch\.([a-z]+)(\w*)", str(dtype))[0]
    return f"{_DTYPE_KINDS[kind]}{bits.upper().removesuffix('FN')}"


def _migrated(metadata: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return a checkpoint's metadata, upgraded to the current format. The tensors of format 1 need no change."""
    facts: dict[str, Any] = metadata["run"]
    if metadata["format"] > 1:
        return facts
    try:
        config = Document(facts["config"], str(path)).value
        config["policy"]["encoding_version"] = 1
    except (KeyError, TypeError, ConfigError):
        raise Damaged(f"{path} is damaged: its config cannot be read.") from None
    folder = None
    with suppress(OSError, ValueError, LookupError, TypeError):  # Only the summary says where the run was then.
        folder = json.loads((path.parent.parent / "summary.json").read_bytes())["run_dir"]
    steps = [each.name for each in path.parent.glob("step-*") if _NUMBERED.fullmatch(each.name)]
    provenance: dict[str, Any] = {"id": None, "folder": folder, "code": {}}
    return facts | {"config": dump(config), "provenance": provenance, "rotation": sorted(steps)}


def _checksum(data: bytes) -> str:
    """Compute a file's CRC-32, with zeros in the checksum's place."""
    start, end = found.span() if (found := _CRC.search(data)) else (0, 0)
    return f"{zlib.crc32(memoryview(data)[end:], zlib.crc32(data[:start] + _BLANK.encode())):08x}"


def _read_header(path: Path, file: BinaryIO) -> dict[str, Any]:
    try:
        length = min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)
        metadata = json.loads(file.read(length)).get("__metadata__", {})
        if "run" in metadata or str(metadata.get("format")).isdecimal():
            return dict(metadata, format=int(metadata["format"]), run=dict(json.loads(metadata.get("run", "{}"))))
    except (AttributeError, KeyError, TypeError, ValueError):
        is_pickle = path.suffix in (".pt", ".pth", ".pkl", ".ckpt", ".zip")
        hint = " Pickles are never read: save its state_dict with safetensors.torch.save_file." if is_pickle else ""
        raise Damaged(f"{path} is damaged, or is not a checkpoint of simmaster's.{hint}") from None
    raise PlainWeights(
        f"{path} is not a checkpoint of simmaster's, so it does not say what network its tensors are for. "
        "Give it as policy.load, or pass them to a policy's set_weights."
    )


def newest_first(folder: Path) -> list[Path]:
    """List a folder's checkpoints, most steps first.

    `best.safetensors` comes after others with the same steps. An exact run's comes last, since it has no live state.
    """
    found = [(int(match[2]), path) for path in folder.glob("*") if (match := _NUMBERED.fullmatch(path.name))]
    with suppress(OSError, Damaged, KeyError), (best := folder / BEST).open("rb") as file:
        facts = _read_header(best, file)["run"]
        is_exact = "why_inexact" in facts and not facts["why_inexact"]  # Only a deterministic run has that fact.
        if not is_exact:
            found.append((facts["steps"], best))
    ordered = [path for _, path in sorted(found, reverse=True)]
    return [*ordered, *(path for path in folder.glob(BEST) if path not in ordered)]


def read_newest(folder: Path) -> Checkpoint | None:
    """Read the newest undamaged checkpoint, warning of each newer one. Return None if the folder has none at all."""
    problems = []
    for path in newest_first(folder):
        try:
            checkpoint = Checkpoint.read(path)
        except Damaged as problem:
            problems.append(str(problem))
        else:
            for text in problems:
                logging.getLogger("simmaster").warning("%s Using %s in its place.", text, path.name)
            return checkpoint
    if problems:
        raise ConfigError(
            f"{problems[0]} The run has no sound checkpoint to take its place ({len(problems)} tried). "
            "Put back a copy of one, or start anew in another run.dir."
        )
    return None


def read_checkpoint(run: FilePath, best: bool = False) -> Checkpoint:
    """Read a run folder's newest undamaged checkpoint, or with `best` its best. `run` may also be a checkpoint file."""
    if os.path.isfile(path := Path(run).expanduser().absolute()):  # noqa: PTH113 (Path.is_file raises on too long a name)
        return Checkpoint.read(path)
    folder = find_run(run).absolute() / "checkpoints"
    found = next(map(Checkpoint.read, folder.glob(BEST)), None) if best else read_newest(folder)
    if found is None:
        raise ConfigError(f"{run} has no {'best ' if best else ''}checkpoint.")
    return found


def newest_provenance(run: Path) -> dict[str, Any]:
    """Return the run's id, original folder and code hashes from its newest readable checkpoint, or else {}."""
    for path in newest_first(run / "checkpoints"):
        with suppress(OSError, Damaged, KeyError), path.open("rb") as file:
            return dict(_migrated(_read_header(path, file), path)["provenance"])
    return {}


def facts_of_latest(run: Path) -> Iterator[dict[str, Any]]:
    """Yield the metadata of each of the run's `step-*` checkpoints that is readable."""
    for path in (run / "checkpoints").glob("step-*"):
        with suppress(OSError, Damaged), path.open("rb") as file:
            yield _read_header(path, file)["run"]


def env_states_in(saved: Mapping[str, bytes]) -> dict[int, bytes]:
    """Return the environments' saved states, by environment number, from `Checkpoint.user_states()`."""
    prefix = ENVIRONMENT_STATE
    return {int(name.removeprefix(prefix)): state for name, state in saved.items() if name.startswith(prefix)}
