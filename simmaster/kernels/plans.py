"""The plain data that describes a network to the kernels. Its weights, and their gradients, are each one flat array."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_type_hints

import numpy as np
from numpy.typing import NDArray

# C-contiguous arrays, annotated with their dtype and their number of axes.
Vector = Annotated[NDArray[np.float32], np.float32, 1]
Matrix = Annotated[NDArray[np.float32], np.float32, 2]
Cube = Annotated[NDArray[np.float32], np.float32, 3]
DoubleMatrix = Annotated[NDArray[np.float64], np.float64, 2]
ByteMatrix = Annotated[NDArray[np.uint8], np.uint8, 2]
ByteMaps = Annotated[NDArray[np.uint8], np.uint8, 4]
IntVector = Annotated[NDArray[np.int64], np.int64, 1]
IntMatrix = Annotated[NDArray[np.int64], np.int64, 2]
BoolVector = Annotated[NDArray[np.bool_], np.bool_, 1]
BoolMatrix = Annotated[NDArray[np.bool_], np.bool_, 2]

LINEAR, TANH, RELU, ELU = range(4)
NO_CELL, GRU, LSTM = range(3)
NO_NORM, BATCH_NORM, LAYER_NORM = range(3)
ABSENT = -1

_Row = TypeVar("_Row", bound=tuple[Any, ...])


class InputPlan(NamedTuple):
    """How one number of an observation enters a network: one-hot encoded, or else standardised and clipped."""

    source: int
    """Its column in the observations."""
    values: int
    """The number of values in its one-hot encoding, or 0 if it has none."""
    centre: float
    """What is subtracted first: the mean, or the lowest value of a one-hot encoding."""
    scale: float
    clip: float


class LayerPlan(NamedTuple):
    """A dense layer. Its weights, [outputs, inputs], begin at `start` in the flat array, and its biases follow them."""

    start: int
    inputs: int
    outputs: int
    activation: int


class BlockPlan(NamedTuple):
    """A dense layer, a norm and a ReLU, any of which may be absent. Its parameters are given by where they begin."""

    inputs: int
    outputs: int
    weight: int = ABSENT
    bias: int = ABSENT
    norm: int = NO_NORM
    gain: int = ABSENT
    """The norm's gains, which its shifts follow."""
    statistics: int = ABSENT
    """Batch norm's running means, which its variances follow, in a flat array of their own."""
    momentum: float = 0.0
    epsilon: float = 0.0
    relu: bool = False


class TowerPlan(NamedTuple):
    """An MLP, which may have no layers, and then a GRU or an LSTM unless `cell` is `NO_CELL`."""

    layers: Sequence[LayerPlan]
    cell: int
    gates: Sequence[LayerPlan]
    """The cell's two layers: the one that sees its input, and the one that sees its hidden state."""


class HeadsPlan(NamedTuple):
    """The action distribution and the value."""

    layers: Sequence[LayerPlan]
    """The action's layer, which outputs all the logits and then all the Gaussian means, and the value's layer."""
    bounds: IntVector
    """Categorical choice `i` has the logits from `bounds[i]` up to `bounds[i + 1]`."""
    log_std: int
    """Where the Gaussians' log standard deviations begin in the flat array."""
    return_shift: float
    return_scale: float


class PolicyPlan(NamedTuple):
    """An actor-critic. If it is `shared`, the value uses the actor's features and `critic` means nothing."""

    actor: TowerPlan
    critic: TowerPlan
    shared: bool
    heads: HeadsPlan


class ActionRows(NamedTuple):
    """Actions as sampled, one to a row."""

    choices: IntMatrix
    samples: Matrix


def table(kind: type[_Row], rows: Iterable[_Row] = ()) -> Sequence[_Row]:
    """Return named tuples of numbers as a NumPy record array, which a kernel reads as it would the tuples."""
    return cast(Sequence[_Row], np.array(list(rows), list(get_type_hints(kind).items())))
