"""Collective calls between ranks (all-reduce, broadcast, gather), and joining their process groups."""

import errno
import hashlib
import ipaddress
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from simmaster.errors import ConfigError, RunError
from simmaster.files import to_json
from simmaster.launch.ranks import Rank

_QUIET_SECONDS = 10.0
# By default NCCL's watchdog aborts the process when a rank is lost. With these, the call that waits raises instead.
_NCCL_RAISES = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
_stores: dict[tuple[str, int], Any] = {}


class RankLost(RunError):
    """Another rank has ended, or has not answered in time."""


class Collectives:
    """Makes collective calls, which every rank must make in the same order, from one thread.

    Its process groups are its own, so torch's default one stays the user's. The constructor waits `seconds` for the
    other ranks, calling `check` meanwhile. That is also each call's time limit.
    """

    def __init__(self, rank: Rank, seconds: float, check: Callable[[], None]) -> None:
        self.rank, self._limit = rank, timedelta(seconds=seconds)
        try:
            first = _first_ranks_address()
            store = _store_at(*first, rank, self._limit)
            self._host = _own_address_towards(*first)
            self._store = _meet(PrefixStore("simmaster", store), rank, seconds, check)
            self._groups = {"cpu": _connect(self._store, rank, self._host, self._limit, check)}
        except ConfigError:
            raise
        except (RuntimeError, ValueError, OSError) as error:
            hint = " Name the network's interface in GLOO_SOCKET_IFNAME." if "gloo" in str(error).lower() else ""
            raise ConfigError(f"rank {rank.number} could not join the others: {_gist(error)}.{hint}") from None

    def prepare(self, device: torch.device, seconds: float) -> None:
        """Wait for all ranks to be ready, then limit each call to `seconds`. GPUs use NCCL, unless one is shared."""
        gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        gpus = self.gather(f"{socket.gethostname()}/{gpu}" if gpu else None)
        self._limit = timedelta(seconds=seconds)
        if all(gpus) and len(set(gpus)) == len(gpus):
            self._groups["cuda"] = _nccl_group(PrefixStore("nccl", self._store), self.rank, self._host, self._limit)

    def add_up(self, tensor: Tensor) -> Tensor:
        """Return a tensor's sum over the ranks (all-reduce), bitwise equal on each. `tensor` may be overwritten."""
        with self._on_its_group(tensor) as (group, staged):
            group.allreduce(staged, timeout=self._limit).wait()
        return staged.to(tensor.device)

    def from_first(self, tensor: Tensor) -> Tensor:
        """Return rank 0's `tensor` on every rank (broadcast). The tensor passed in may be overwritten."""
        with self._on_its_group(tensor) as (group, staged):
            group.broadcast(staged, 0, timeout=self._limit).wait()
        return staged.to(tensor.device)

    def bytes_from_first(self, data: bytes) -> bytes:
        """Broadcast rank 0's bytes, of any length."""
        size = int(self.from_first(torch.tensor([len(data)])))
        return self.from_first(_as_tensor(data[:size], size)).numpy().tobytes() if size else b""

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, in rank order. They are sent as JSON, to avoid torch's use of pickle."""
        data = to_json(value)
        sizes = self._gather(torch.tensor([len(data)]))
        return [json.loads(each.numpy().tobytes()) for each in self._gather(_as_tensor(data, int(max(sizes))))]

    def close(self) -> None:
        """Leave the process groups. Any rank that still waits for this one gets `RankLost`."""
        if "cuda" in self._groups:
            self._groups["cuda"].abort()
        self._groups.clear()

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        by_rank = [torch.empty_like(tensor) for _ in range(self.rank.of)]
        with self._on_its_group(tensor) as (group, _):
            group.allgather(by_rank, tensor, timeout=self._limit).wait()
        return by_rank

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


def _first_ranks_address() -> tuple[str, int]:
    port = os.environ.get("MASTER_PORT", "")
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"MASTER_PORT must be a port's number, not {port!r}")
    return os.environ["MASTER_ADDR"].strip("[]"), int(port)


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """Return a host's address family and socket address, preferring IPv4."""
    family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
    return family, address


def _own_address_towards(host: str, port: int) -> str:
    """Return the local IP address that this machine would use to reach `host`. Nothing is sent."""
    family, address = _resolve(host, port)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def _store_at(host: str, port: int, rank: Rank, limit: timedelta) -> Any:
    """Return the key-value store through which the ranks meet.

    It outlives the run: without `torchrun` rank 0 serves it, and another rank may already be in the next run.
    """
    if (host, port) not in _stores:
        serves = not rank.number and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        listener = _listen_at(host, port) if serves else None
        _stores[host, port] = TCPStore(host, port, rank.of, serves, limit, multi_tenant=True, master_listen_fd=listener)
    return _stores[host, port]


def _listen_at(host: str, port: int) -> int | None:
    """Open the store's listening socket on `host` alone, not on every interface, and return its descriptor.

    None if the port is taken. Torch then shares the store of the user's own process group, or else refuses the port.
    """
    family, address = _resolve(host, port)
    try:
        return socket.create_server(address, family=family).detach()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise ConfigError(f"rank 0 cannot listen at MASTER_ADDR, {host}: {os.strerror(error.errno or 0)}.") from None


def _meet(store: Any, rank: Rank, seconds: float, check: Callable[[], None]) -> Any:
    """Wait for every rank, and return a namespace of `store` that is free of earlier runs' keys."""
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


def _connect(store: Any, rank: Rank, host: str, limit: timedelta, check: Callable[[], None]) -> Any:
    """Join and return the gloo group, using another thread since gloo ignores signals and failed ranks meanwhile."""
    group, failures = Future[Any](), store.clone()  # A store serves one call at a time.

    def connect() -> None:
        try:
            group.set_result(_gloo_group(store, rank, host, limit))
        except Exception as error:
            group.set_exception(error)

    threading.Thread(target=connect, name="simmaster-gloo", daemon=True).start()
    while not wait([group], 0.1).done:
        check()
        if failures.check(["failure"]):
            raise RuntimeError(failures.get("failure").decode())
    if error := group.exception():
        failures.set("failure", f"gloo failed on rank {rank.number}: {_gist(error)}")
    return group.result()


def _gloo_group(store: Any, rank: Rank, host: str, limit: timedelta) -> Any:
    """Create a gloo group that listens on GLOO_SOCKET_IFNAME's interfaces or else at `host`, not at the hostname."""
    gloo: Any = dist.ProcessGroupGloo
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo(store, rank.number, rank.of, limit)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=host)], limit
    return gloo(store, rank.number, rank.of, options)


def _nccl_group(store: Any, rank: Rank, host: str, limit: timedelta) -> Any:
    """Create an NCCL group whose calls raise when a rank is lost, so that the run can still write a checkpoint."""
    if ipaddress.ip_address(host).is_loopback:  # NCCL prefers any other interface, and reads this at its first call.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = limit
    before = {name: os.environ[name] for name in _NCCL_RAISES if name in os.environ}
    os.environ.update(_NCCL_RAISES)  # Only the constructor reads them, so the user's own groups are not affected.
    try:
        return dist.ProcessGroupNCCL(store, rank.number, rank.of, options)
    finally:
        for name in _NCCL_RAISES:
            del os.environ[name]
        os.environ.update(before)


def _as_tensor(data: bytes, size: int) -> Tensor:
    """Return the bytes as a uint8 tensor, padded to `size` with spaces, which JSON ignores."""
    return torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)


def _gist(error: BaseException) -> str:
    """Return the first sentence of an error's message, without torch's leading `[file:line]`."""
    text = str(error).strip().partition("\n")[0]
    return (text.partition("] ")[2] if text.startswith("[") else text).partition(". ")[0]


class RankBatches(NamedTuple):
    """Each rank's batch size in one update, for weighted averages. `collectives` is None if there is one rank."""

    rows: Sequence[int]
    segments: Sequence[int]
    collectives: Collectives | None = None

    def add_up(self, tensor: Tensor) -> Tensor:
        return tensor if self.collectives is None else self.collectives.add_up(tensor)

    def mean(self, tensor: Tensor) -> Tensor:
        """Average a tensor over the ranks, weighted by their batch sizes."""
        if self.collectives is None:
            return tensor
        return self.add_up(tensor * (self.rows[self.collectives.rank.number] / sum(self.rows)))

    @torch.no_grad()
    def share_gradients(self, parameters: Iterable[Tensor], loss: Tensor) -> Tensor:
        """Average the gradients over the ranks, counting a missing one as 0, and return the mean loss."""
        if self.collectives is None:
            return loss
        gradients = []
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
        means = self.mean(torch.cat([each.flatten() for each in (*gradients, loss)]))
        for gradient, mean in zip(gradients, means[:-1].split([g.numel() for g in gradients]), strict=True):  # type: ignore[no-untyped-call]
            gradient.copy_(mean.view(gradient.shape))
        return means[-1]


@torch.no_grad()
def copy_from_first(collectives: Collectives, module: torch.nn.Module) -> None:
    """Give every rank the weights and buffers of rank 0's module."""
    tensors = [tensor for tensor in module.state_dict().values() if tensor.numel()]
    parts = [tensor.flatten().view(torch.uint8) for tensor in tensors]
    firsts = collectives.from_first(torch.cat(parts)).split([len(part) for part in parts])  # type: ignore[no-untyped-call]
    for tensor, first in zip(tensors, firsts, strict=True):
        tensor.copy_(first.clone().view(tensor.dtype).view(tensor.shape))
