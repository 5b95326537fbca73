"""Kernels for a tower, which is an MLP and then any recurrent cell, forward and backward."""

from typing import NamedTuple

import numpy as np

from simmaster.kernels.cells import CellTape, cell_backward, cell_forward
from simmaster.kernels.jit import helper
from simmaster.kernels.layers import mlp_backward, mlp_forward
from simmaster.kernels.plans import NO_CELL, BoolVector, Matrix, TowerPlan, Vector


class TowerPass(NamedTuple):
    """A tower's outputs, and what its backward pass needs."""

    features: Matrix
    state: Matrix
    """Each segment's recurrent state after its last step."""
    inputs: Matrix
    activations: Vector
    encoded: Matrix
    """The MLP's outputs."""
    first: BoolVector
    tape: CellTape


@helper
def tower_forward(tower: TowerPlan, weights: Vector, inputs: Matrix, state: Matrix, first: BoolVector) -> TowerPass:
    """Run a tower on rows ordered by time and then by segment. The state is cleared at each row that is `first`."""
    encoded, activations = mlp_forward(tower.layers, weights, inputs)
    if tower.cell == NO_CELL:
        nothing = np.empty((0, 0, 0), np.float32)
        return TowerPass(encoded, state, inputs, activations, encoded, first, CellTape(nothing, nothing))
    features, state, tape = cell_forward(tower.cell, tower.gates, weights, encoded, state, first)
    return TowerPass(features, state, inputs, activations, encoded, first, tape)


@helper
def tower_backward(tower: TowerPlan, weights: Vector, done: TowerPass, d_features: Matrix, gradient: Vector) -> Matrix:
    """Write the gradients of a tower's parameters. Return those of the MLP's outputs, for an encoder in torch."""
    d_encoded = d_features
    if tower.cell != NO_CELL:
        d_encoded = cell_backward(
            tower.cell, tower.gates, weights, done.encoded, len(done.state), done.first, done.tape, d_features, gradient
        )
    mlp_backward(tower.layers, weights, done.inputs, done.activations, d_encoded, gradient)
    return d_encoded
