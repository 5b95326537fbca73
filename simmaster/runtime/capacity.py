"""Refusing a run that could not fit in memory, before it has taken any."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from simmaster.config.policies import entry_for, for_policy
from simmaster.config.schema import MAX_CLIENTS, Config
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import ConfigError
from simmaster.launch.limits import free_ram
from simmaster.report.text import size
from simmaster.simulators.placement import PROCESS_BYTES, placement_for
from simmaster.spaces.description import Spaces
from simmaster.training.storage import WEIGHT_COPIES, row_bytes, stored_bytes

_GROWTH = 6  # A client's segment in a pool that has doubled, in the one that it replaces, and in the batches.
_PARTS = {
    "steps": ("stored steps", "Lower algorithm.batch_size, env.count, algorithm.segment_steps or algorithm.max_lag."),
    "simulators": ("simulator processes", "Lower simulators.processes."),
    "weights": ("the weights and their copies", "Choose a smaller network."),
    "perturbations": ("perturbed copies of the weights", "Lower env.count or algorithm.batch_size."),
    "archive": ("the archive of policies", "Lower algorithm.max_strategy_history_size."),
    "gradient_step": ("a gradient step", "Lower algorithm.minibatch_size."),
}


def check_room(needs: Mapping[str, int]) -> int:
    """Refuse these needs, in bytes by part, if they pass the free memory. Gives what would be left."""
    total, free = sum(needs.values()), free_ram()
    if total > free:
        largest = max(needs, key=needs.__getitem__)
        name, advice = _PARTS[largest]
        raise ConfigError(
            f"the run needs at least {size(total)} of memory, {size(needs[largest])} of it for {name}, "
            f"but {size(free)} is available. {advice}"
        )
    return free - total


def check_room_to_launch(config: Config, mapping: PolicyMapping, cores: int) -> None:
    """The needs that are known without torch."""
    is_local = config.simulators.launcher == "local" and config.simulators.processes
    processes = len(placement_for(config, cores)) if is_local else 0
    trained = (name for name in mapping.spaces if entry_for(config, name).train and not config.evolves)
    steps = sum(stored_bytes(for_policy(config, name, mapping.seats(name)), mapping.spaces[name]) for name in trained)
    check_room({"steps": steps, "simulators": processes * PROCESS_BYTES})


def most_clients(config: Config, spaces: Spaces, spare_bytes: int) -> int:
    """How many clients the master can hold segments for, since outside ones may come in any number."""
    more = spare_bytes // (_GROWTH * config.on_segments.segment_steps * row_bytes(spaces))
    return min(MAX_CLIENTS, config.env.count + more)


@contextmanager
def weights_kept_within_memory() -> Iterator[None]:
    """Refuse a network that this thread builds as soon as it is too large: before its last layer is filled in."""
    from torch.nn.modules.module import register_module_parameter_registration_hook
    from torch.nn.parameter import is_lazy

    builder, total, free = threading.get_ident(), 0, free_ram()

    def count(module: Any, name: str, parameter: Any) -> None:
        nonlocal total
        if threading.get_ident() == builder and parameter is not None and not is_lazy(parameter):
            total += parameter.nbytes
            if total > free / 2:
                check_room({"weights": WEIGHT_COPIES * total})

    with register_module_parameter_registration_hook(count):
        yield
