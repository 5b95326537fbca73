"""Joining a Ray cluster, or starting one, for the length of a run."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from simmaster.config.addresses import bracketed
from simmaster.config.schema import SimulatorsConfig
from simmaster.errors import ConfigError, require
from simmaster.launch.ranks import Rank
from simmaster.wire.endpoints import host_and_port

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0"}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # On Linux too. Ray reads it when it is imported.
_CONNECT_SECONDS = 10.0


class Cluster(NamedTuple):
    """This machine's address in a Ray cluster, and this rank's share of the cluster's CPUs."""

    host: str
    cpus: int


@contextmanager
def open_cluster(settings: SimulatorsConfig, rank: Rank) -> Iterator[Cluster]:
    """Join a Ray cluster, or start one, for the length of the block.

    A cluster that the caller has joined already is used, and left running. `settings` are this rank's share.
    """
    require("simulators.launcher: ray", "ray", {"ray": "ray"})
    address = settings.ray_address
    is_private = address in (None, "local") and not ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    with ExitStack() as resources, _default_environ(_QUIET | (_LOOPBACK_ONLY if is_private else {})):
        import ray

        if is_private:
            cpus = max(1, rank.cores - 1) if settings.processes == "auto" else settings.processes
            options = {"num_cpus": cpus, "include_dashboard": False, "object_store_memory": 80 << 20}
            _join(resources, "local", _node_ip_address="127.0.0.1", **options)
        elif not ray.is_initialized():
            _check_address(str(address))
            _join(resources, str(address))
        elif address not in (None, "auto", joined := ray.get_runtime_context().gcs_address):
            raise ConfigError(f"simulators.ray_address is {address}, but this process has joined the Ray at {joined}.")
        cpus = int(ray.cluster_resources().get("CPU", 0)) // (1 if is_private else rank.of)
        yield Cluster(bracketed(ray.util.get_node_ip_address()), max(1, cpus))  # type: ignore[no-untyped-call]


def describe_loss(error: Exception) -> str:
    """Say why Ray lost an actor. The last line of its error has the cause."""
    cause = str(error).strip().rpartition("\n")[2]
    return f"Ray lost it: {cause}"


@contextmanager
def _default_environ(variables: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _check_address(address: str) -> None:
    """Raise `ConfigError` if nothing answers at the Ray address, which Ray itself would retry for many minutes."""
    if address.startswith("ray://"):
        raise ConfigError(
            "simulators.ray_address is one for Ray Client, but the nodes must be able to reach the master. "
            "Run it on a node of the cluster, with the address that `ray start` printed, or with auto."
        )
    if address != "auto":
        try:
            socket.create_connection(host_and_port(address), _CONNECT_SECONDS).close()
        except (OSError, ValueError, OverflowError) as error:
            cause = f" ({error.strerror or error})" if isinstance(error, OSError) else ""
            raise ConfigError(
                f"simulators.ray_address: no Ray answers at {address}{cause}. Give HOST:PORT, or auto."
            ) from None


def _join(resources: ExitStack, address: str, **options: Any) -> None:
    import ray

    on_main_thread, handler = threading.current_thread() is threading.main_thread(), signal.getsignal(signal.SIGTERM)
    try:
        resources.callback(ray.shutdown)
        ray.init(address, logging_level=logging.ERROR, **options)
    except Exception as error:
        raise ConfigError(f"simulators.launcher is ray, but Ray could not be started or joined: {error}") from None
    finally:
        if on_main_thread and handler is not None:  # Ray's own would end the run without a checkpoint.
            signal.signal(signal.SIGTERM, handler)
