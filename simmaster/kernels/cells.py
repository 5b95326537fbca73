"""Kernels that run a GRU or an LSTM along segments, and back. `policy/recurrence.py` defines what they compute.

Rows are ordered by time and then by segment. The product with the inputs, and the weights' gradients, are each one
matrix product for all the rows. Only the product with the hidden state is made a step at a time.

`seen` is the gates' sums from the input, and `recalled` is those from the hidden state. The gates are named for what
they do: a GRU's update gate is `keep`, and an LSTM's input, forget and output gates are `write`, `keep` and `show`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simmaster.kernels.jit import helper
from simmaster.kernels.layers import (
    ONE,
    ZERO,
    add,
    dense,
    input_gradients,
    parameter_gradients,
    parameters_of,
    sigmoid,
    tanh,
)
from simmaster.kernels.plans import GRU, BoolVector, Cube, LayerPlan, Matrix, Vector


class CellTape(NamedTuple):
    """What the backward pass needs of each row's forward pass."""

    before: Cube
    """The state before the step, as [part, row, unit]. The parts are the hidden state and an LSTM's cells."""
    gates: Cube
    """Four vectors, as [row, gate, unit]: see `_gru_step` and `_lstm_step`."""


@helper
def cell_forward(
    cell: int, layers: Sequence[LayerPlan], weights: Vector, inputs: Matrix, state: Matrix, first: BoolVector
) -> tuple[Matrix, Matrix, CellTape]:
    """Return each row's inputs joined to its hidden state, the segments' last states, and the tape."""
    (rows, width), segments, units = inputs.shape, len(state), layers[1].inputs
    parts, gates = (1, 3) if cell == GRU else (2, 4)
    seen = np.empty((rows, gates * units), np.float32)
    dense(layers[0], weights, inputs, seen)
    recalled = np.empty((segments, gates * units), np.float32)
    state = state.copy()
    tape = CellTape(np.empty((parts, rows, units), np.float32), np.empty((rows, 4, units), np.float32))
    features = np.empty((rows, width + units), np.float32)
    for start in range(0, rows, segments):
        for segment in range(segments):
            for part in range(parts):
                now = state[segment, part * units :]
                if first[start + segment]:
                    now[:units] = 0
                _copy(now[:units], tape.before[part, start + segment])
        dense(layers[1], weights, tape.before[0, start : start + segments], recalled)
        for segment in range(segments):
            row = start + segment
            if cell == GRU:
                _gru_step(seen[row], recalled[segment], tape.gates[row], state[segment])
            else:
                _lstm_step(seen[row], recalled[segment], tape.gates[row], state[segment])
            _copy(inputs[row], features[row])
            _copy(state[segment, :units], features[row, width:])
    return features, state, tape


@helper
def cell_backward(
    cell: int,
    layers: Sequence[LayerPlan],
    weights: Vector,
    inputs: Matrix,
    segments: int,
    first: BoolVector,
    tape: CellTape,
    d_features: Matrix,
    gradient: Vector,
) -> Matrix:
    """Write the gradients of the cell's parameters, and return those of its inputs."""
    (rows, width), units = inputs.shape, layers[1].inputs
    d_seen = np.empty((rows, layers[0].outputs), np.float32)
    d_recalled = np.empty_like(d_seen) if cell == GRU else d_seen  # An LSTM uses only the sum of the two.
    d_hidden, d_cells = np.zeros((segments, units), np.float32), np.zeros((segments, units), np.float32)
    d_through_gates = np.empty_like(d_hidden)
    for start in range(rows - segments, -1, -segments):
        for segment in range(segments):
            row = start + segment
            add(d_features[row, width:], d_hidden[segment])
            if cell == GRU:
                _gru_back(tape.gates[row], tape.before[0, row], d_hidden[segment], d_seen[row], d_recalled[row])
            else:
                _lstm_back(tape.gates[row], tape.before[1, row], d_hidden[segment], d_cells[segment], d_seen[row])
        np.dot(d_recalled[start : start + segments], parameters_of(layers[1], weights)[0], d_through_gates)
        for segment in range(segments):
            add(d_through_gates[segment], d_hidden[segment])
            if first[start + segment]:
                d_hidden[segment] = d_cells[segment] = 0
    parameter_gradients(layers[0], inputs, d_seen, gradient)
    parameter_gradients(layers[1], tape.before[0], d_recalled, gradient)
    d_inputs = input_gradients(layers[0], weights, d_seen)
    for row in range(rows):
        add(d_features[row, :width], d_inputs[row])
    return d_inputs


@helper
def _gru_step(seen: Vector, recalled: Vector, gates: Matrix, hidden: Vector) -> None:
    """Advance one hidden state. Keep in `gates` the reset and keep gates, the candidate and its recalled part."""
    x, h = seen.reshape(3, len(hidden)), recalled.reshape(3, len(hidden))
    for gate in range(2):
        for i in range(len(hidden)):
            gates[gate, i] = sigmoid(x[gate, i] + h[gate, i])
    for i in range(len(hidden)):
        gates[2, i] = tanh(x[2, i] + gates[0, i] * h[2, i])
    _copy(h[2], gates[3])
    for i in range(len(hidden)):
        hidden[i] = (ONE - gates[1, i]) * gates[2, i] + gates[1, i] * hidden[i]


@helper
def _gru_back(gates: Matrix, before: Vector, d_hidden: Vector, d_seen: Vector, d_recalled: Vector) -> None:
    """Write one row's `d_seen` and `d_recalled`, and leave in `d_hidden` the part that passes the gates by."""
    reset, keep, new, recalled_new = gates[0], gates[1], gates[2], gates[3]
    d_x, d_h = d_seen.reshape(3, len(before)), d_recalled.reshape(3, len(before))
    for i in range(len(before)):
        d_x[2, i] = d_hidden[i] * (ONE - keep[i]) * (ONE - new[i] * new[i])
    for i in range(len(before)):
        d_x[1, i] = d_hidden[i] * (before[i] - new[i]) * keep[i] * (ONE - keep[i])
    for i in range(len(before)):
        d_x[0, i] = d_x[2, i] * recalled_new[i] * reset[i] * (ONE - reset[i])
    _copy(d_seen, d_recalled)
    for i in range(len(before)):
        d_h[2, i] *= reset[i]
        d_hidden[i] *= keep[i]


@helper
def _lstm_step(seen: Vector, recalled: Vector, gates: Matrix, state: Vector) -> None:
    """Advance one state. Keep in `gates` the write and keep gates, the candidate, and the show gate."""
    units = gates.shape[1]
    x, h, hidden, cells = seen.reshape(4, units), recalled.reshape(4, units), state[:units], state[units:]
    for gate in (0, 1, 3):
        for i in range(units):
            gates[gate, i] = sigmoid(x[gate, i] + h[gate, i])
    for i in range(units):
        gates[2, i] = tanh(x[2, i] + h[2, i])
    for i in range(units):
        cells[i] = gates[1, i] * cells[i] + gates[0, i] * gates[2, i]
    for i in range(units):
        hidden[i] = gates[3, i] * tanh(cells[i])


@helper
def _lstm_back(gates: Matrix, before: Vector, d_hidden: Vector, d_cells: Vector, d_seen: Vector) -> None:
    """Write one row's `d_seen`, and leave in `d_hidden` and `d_cells` the parts that pass the gates by."""
    write, keep, new, show = gates[0], gates[1], gates[2], gates[3]
    d_x = d_seen.reshape(4, len(before))
    shown = d_x[3]  # The cells' tanh, until its gate's gradient replaces it.
    for i in range(len(before)):
        shown[i] = tanh(keep[i] * before[i] + write[i] * new[i])
    for i in range(len(before)):
        d_cells[i] += d_hidden[i] * show[i] * (ONE - shown[i] * shown[i])
    for i in range(len(before)):
        shown[i] *= d_hidden[i] * show[i] * (ONE - show[i])
    for i in range(len(before)):
        d_x[0, i] = d_cells[i] * new[i] * write[i] * (ONE - write[i])
    for i in range(len(before)):
        d_x[1, i] = d_cells[i] * before[i] * keep[i] * (ONE - keep[i])
    for i in range(len(before)):
        d_x[2, i] = d_cells[i] * write[i] * (ONE - new[i] * new[i])
    for i in range(len(before)):
        d_cells[i] *= keep[i]
        d_hidden[i] = ZERO


@helper
def _copy(source: Vector, target: Vector) -> None:
    for i in range(len(source)):
        target[i] = source[i]
