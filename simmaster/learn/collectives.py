"""What several ranks can do together. Every rank must make the same calls in the same order, from one thread."""

import hashlib
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from simmaster.errors import ConfigError, RunError
from simmaster.files import to_json
from simmaster.launch.ranks import Rank

_QUIET_SECONDS = 10.0
_stores: dict[tuple[str, str | None], Any] = {}


class RankLost(RunError):
    """Another rank has ended, or has not answered in time."""


class Collectives:
    """Over process groups of its own, so that torch's default one stays the user's.

    The constructor waits `seconds` for the other ranks, and calls `check` meanwhile. That is also each call's limit.
    """

    def __init__(self, rank: Rank, seconds: float, check: Callable[[], None]) -> None:
        self.rank, self._limit = rank, timedelta(seconds=seconds)
        try:
            store = _store_at(os.environ["MASTER_ADDR"], os.environ.get("MASTER_PORT"), self._limit)
            self._store = _meet(PrefixStore("simmaster", store), rank, seconds, check)
            self._groups = {"cpu": _connect(self._store, rank, self._limit, check)}
        except ConfigError:
            raise
        except (RuntimeError, ValueError) as error:
            hint = " Name the network's interface in GLOO_SOCKET_IFNAME." * ("gloo" in str(error).lower())
            raise ConfigError(f"rank {rank.number} could not join the others: {_gist(error)}.{hint}") from None

    def prepare(self, device: torch.device, seconds: float) -> None:
        """Wait until all are ready to train, then limit each call to `seconds`. GPUs use NCCL, unless one is shared."""
        gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        gpus = self.gather(gpu and f"{socket.gethostname()}/{gpu}")
        self._limit = timedelta(seconds=seconds)
        if all(gpus) and len(set(gpus)) == len(gpus):
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = self._limit
            store = PrefixStore("nccl", self._store)
            self._groups["cuda"] = dist.ProcessGroupNCCL(store, self.rank.number, self.rank.of, options)

    def add_up(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's, to the same bits on each. The tensor may be overwritten."""
        with self._on_its_group(tensor) as (group, staged):
            group.allreduce(staged, timeout=self._limit).wait()
        return staged.to(tensor.device)

    def from_first(self, tensor: Tensor) -> Tensor:
        """Rank 0's tensor. This rank's may be overwritten."""
        with self._on_its_group(tensor) as (group, staged):
            group.broadcast(staged, 0, timeout=self._limit).wait()
        return staged.to(tensor.device)

    def bytes_from_first(self, data: bytes) -> bytes:
        """Rank 0's data, whatever the length of this rank's."""
        size = int(self.from_first(torch.tensor([len(data)])))
        return self.from_first(_as_tensor(data[:size], size)).numpy().tobytes() if size else b""

    def gather(self, value: Any) -> list[Any]:
        """Each rank's plain data, in order. It goes as JSON, where torch would unpickle."""
        data = to_json(value)
        sizes = self._gather(torch.tensor([len(data)]))
        return [json.loads(each.numpy().tobytes()) for each in self._gather(_as_tensor(data, int(max(sizes))))]

    def close(self) -> None:
        """Any rank that still waits for this one is told that it is lost."""
        if "cuda" in self._groups:
            self._groups["cuda"].abort()
        self._groups.clear()

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        everyones = [torch.empty_like(tensor) for _ in range(self.rank.of)]
        with self._on_its_group(tensor) as (group, _):
            group.allgather(everyones, tensor, timeout=self._limit).wait()
        return everyones

    @contextmanager
    def _on_its_group(self, tensor: Tensor) -> Iterator[tuple[Any, Tensor]]:
        kind = tensor.device.type if tensor.device.type in self._groups else "cpu"
        staged = (tensor.cpu() if kind == "cpu" else tensor).contiguous()
        try:
            yield self._groups[kind], staged
        except RuntimeError as error:
            raise RankLost(
                f"another rank has ended, or has been silent for {self._limit.total_seconds():g} s, so rank "
                f"{self.rank.number} cannot go on. That rank's own output may say why. ({_gist(error)})"
            ) from None


def _store_at(host: str, port: str | None, limit: timedelta) -> Any:
    """The key-value store through which ranks meet.

    It outlives the run: without `torchrun` rank 0 serves it, and another rank may already be in the next run.
    """
    if (host, port) not in _stores:
        _stores[host, port], *_ = next(rendezvous("env://", timeout=limit))
    return _stores[host, port]


def _meet(store: Any, rank: Rank, seconds: float, check: Callable[[], None]) -> Any:
    """Wait for every rank, and give them a fresh part of the store, which still has the keys of earlier runs."""
    began, numbers, is_quiet = time.monotonic(), range(rank.of), True

    def read(name: str) -> list[str]:
        return [store.get(key).decode() if store.check([key := f"{name}/{number}"]) else "" for number in numbers]

    store.set(f"name/{rank.number}", secrets.token_hex(8))
    while True:
        meeting = hashlib.sha256(",".join(read("name")).encode()).hexdigest()[:16]
        store.set(f"meeting/{rank.number}", meeting)
        if not (absent := [number for number, theirs in enumerate(read("meeting")) if theirs != meeting]):
            return PrefixStore(meeting, store)
        check()
        if (waited := time.monotonic() - began) > seconds:
            raise ConfigError(f"rank {absent[0]} did not start within simulators.startup_seconds ({seconds:g}).")
        if is_quiet and waited > _QUIET_SECONDS:
            is_quiet = False
            logging.getLogger("simmaster").info("waiting for rank %d. If it has failed, it says why.", absent[0])
        time.sleep(0.02 * rank.of)


def _connect(store: Any, rank: Rank, limit: timedelta, check: Callable[[], None]) -> Any:
    """Gloo's group. Gloo heeds no signal while it connects, nor another rank's failure, so it gets a thread."""
    group, news = Future[Any](), store.clone()  # A store serves one call at a time.

    def connect() -> None:
        try:
            group.set_result(dist.ProcessGroupGloo(store, rank.number, rank.of, limit))
        except Exception as error:
            group.set_exception(error)

    threading.Thread(target=connect, name="simmaster-gloo", daemon=True).start()
    while not wait([group], 0.1).done:
        check()
        if news.check(["failure"]):
            raise RuntimeError(news.get("failure").decode())
    if error := group.exception():
        news.set("failure", f"gloo failed on rank {rank.number}: {_gist(error)}")
    return group.result()


def _as_tensor(data: bytes, size: int) -> Tensor:
    """The bytes, padded to `size` with spaces, which JSON ignores."""
    return torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)


def _gist(error: BaseException) -> str:
    """Its first sentence, without the place in torch's source that it begins with."""
    text = str(error).strip().partition("\n")[0]
    return (text.partition("] ")[2] if text.startswith("[") else text).partition(". ")[0]
