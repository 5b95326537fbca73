"""The part of a learner's saved state that all gradient learners have: weights, statistics and the optimiser's."""

from torch import nn

from simmaster.learn.optimizer import Optimizer
from simmaster.policy.tensors import Tensors, cpu_copy


def trained_state(trained: nn.Module, optimizer: Optimizer) -> Tensors:
    """Return a CPU copy of the state of a module that has a `policy` and an `algorithm`, and of its optimiser."""
    own = {f"optimizer.{name}": value for name, value in optimizer.state_dict().items()}
    return {name: cpu_copy(value) for name, value in {**trained.state_dict(), **own}.items()}


def load_trained_state(trained: nn.Module, optimizer: Optimizer, state: Tensors) -> None:
    """Restore what `trained_state` gave. Weights that do not fit raise a `RuntimeError`."""
    trained.load_state_dict({name: each for name, each in state.items() if name.startswith(("policy.", "algorithm."))})
    prefix = "optimizer."
    optimizer.load_state_dict({name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)})
