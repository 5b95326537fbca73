"""Kernels for the MLPs of SAC and DQN, whose layers may have batch norm or layer norm, and for categorical targets."""

from collections.abc import Sequence

import numpy as np

from simmaster.kernels.jit import helper, kernel, summing_helper
from simmaster.kernels.plans import ABSENT, BATCH_NORM, LAYER_NORM, NO_NORM, BlockPlan, Matrix, Vector

_ZERO, _ONE = np.float32(0), np.float32(1)


@helper
def _weight_of(block: BlockPlan, flat: Vector) -> Matrix:
    return flat[block.weight : block.weight + block.outputs * block.inputs].reshape(block.outputs, block.inputs)


@helper
def _tape_size(block: BlockPlan, rows: int) -> int:
    return rows * block.outputs if block.norm == NO_NORM else 2 * rows * block.outputs + rows + block.outputs


@helper
def _tape_of(block: BlockPlan, rows: int, tape: Vector) -> tuple[Matrix, Matrix, Vector]:
    """Return a block's outputs, its standardised sums and their inverse deviations, from the start of a tape."""
    size = rows * block.outputs
    outputs = tape[:size].reshape(rows, block.outputs)
    if block.norm == NO_NORM:
        return outputs, outputs, tape[:0]
    return outputs, tape[size : 2 * size].reshape(rows, block.outputs), tape[2 * size : _tape_size(block, rows)]


@helper
def _sum_rows(values: Matrix, sums: Vector) -> None:
    sums[:] = 0
    for row in range(len(values)):
        for unit in range(len(sums)):
            sums[unit] += values[row, unit]


@helper
def _batch_norm(block: BlockPlan, sums: Matrix, statistics: Vector, training: bool, inverse: Vector) -> None:
    """Standardise each column in place: by the running statistics or, if `training`, by its own, which update those."""
    rows, units = sums.shape
    running = statistics[block.statistics : block.statistics + 2 * units].reshape(2, units)
    mean, variance = running[0], running[1]
    if training:
        mean, variance = np.empty(units, np.float32), np.zeros(units, np.float32)
        _sum_rows(sums, mean)
        for unit in range(units):
            mean[unit] /= rows
        for row in range(rows):
            for unit in range(units):
                variance[unit] += (sums[row, unit] - mean[unit]) * (sums[row, unit] - mean[unit])
        for unit in range(units):
            running[0, unit] += block.momentum * (mean[unit] - running[0, unit])
            running[1, unit] += block.momentum * (variance[unit] / (rows - 1) - running[1, unit])
            variance[unit] /= rows
    for unit in range(units):
        inverse[unit] = 1 / np.sqrt(variance[unit] + block.epsilon)
    for row in range(rows):
        for unit in range(units):
            sums[row, unit] = (sums[row, unit] - mean[unit]) * inverse[unit]


@summing_helper
def _layer_norm(block: BlockPlan, sums: Matrix, inverse: Vector) -> None:
    """Standardise each row in place."""
    rows, units = sums.shape
    for row in range(rows):
        mean = squares = _ZERO
        for unit in range(units):
            mean += sums[row, unit]
        mean /= np.float32(units)
        for unit in range(units):
            squares += (sums[row, unit] - mean) * (sums[row, unit] - mean)
        inverse[row] = factor = np.float32(1 / np.sqrt(squares / units + block.epsilon))
        for unit in range(units):
            sums[row, unit] = (sums[row, unit] - mean) * factor


@kernel
def forward(
    blocks: Sequence[BlockPlan], weights: Vector, statistics: Vector, inputs: Matrix, training: bool
) -> tuple[Matrix, Vector]:
    """Return the last block's outputs, and the tape that `backward` needs."""
    rows, size, start = len(inputs), 0, 0
    for block in blocks:
        size += _tape_size(block, rows)
    tape = np.empty(size, np.float32)
    for block in blocks:
        outputs, sums, inverse = _tape_of(block, rows, tape[start:])
        units, floor = block.outputs, _ZERO if block.relu else np.float32(-np.inf)
        if block.weight != ABSENT:
            np.dot(inputs, _weight_of(block, weights).T, sums)
        else:
            for row in range(rows):
                for unit in range(units):
                    sums[row, unit] = inputs[row, unit]
        if block.bias != ABSENT:
            bias, least = weights[block.bias :], floor if block.norm == NO_NORM else np.float32(-np.inf)
            for row in range(rows):
                for unit in range(units):
                    value = sums[row, unit] + bias[unit]
                    sums[row, unit] = least if value < least else value
        if block.norm != NO_NORM:
            if block.norm == BATCH_NORM:
                _batch_norm(block, sums, statistics, training, inverse)
            else:
                _layer_norm(block, sums, inverse)
            gain, shift = weights[block.gain :], weights[block.gain + units :]
            for row in range(rows):
                for unit in range(units):
                    value = sums[row, unit] * gain[unit] + shift[unit]
                    outputs[row, unit] = floor if value < floor else value
        inputs, start = outputs, start + _tape_size(block, rows)
    return inputs, tape


@summing_helper
def _norm_backward(
    block: BlockPlan, weights: Vector, scores: Matrix, inverse: Vector, training: bool, d: Matrix, gradient: Vector
) -> None:
    """Write the gradients of a norm's gain and shift, and turn `d`, its outputs' gradient, into that of its inputs."""
    rows, units = d.shape
    gain, d_gain = weights[block.gain :], gradient[block.gain : block.gain + units]
    d_shift = gradient[block.gain + units : block.gain + 2 * units]
    d_gain[:] = 0
    _sum_rows(d, d_shift)
    for row in range(rows):
        for unit in range(units):
            d_gain[unit] += d[row, unit] * scores[row, unit]
    if block.norm == LAYER_NORM:
        for row in range(rows):
            mean = slope = _ZERO
            for unit in range(units):
                mean += d[row, unit] * gain[unit]
                slope += d[row, unit] * gain[unit] * scores[row, unit]
            mean, slope, factor = mean / np.float32(units), slope / np.float32(units), inverse[row]
            for unit in range(units):
                d[row, unit] = (d[row, unit] * gain[unit] - mean - slope * scores[row, unit]) * factor
    else:
        share = np.float32(1 / rows) if training else _ZERO  # Running statistics do not depend on these rows.
        for row in range(rows):
            for unit in range(units):
                centred = d[row, unit] - share * (d_shift[unit] + d_gain[unit] * scores[row, unit])
                d[row, unit] = centred * gain[unit] * inverse[unit]


@kernel
def backward(
    blocks: Sequence[BlockPlan],
    weights: Vector,
    inputs: Matrix,
    tape: Vector,
    training: bool,
    d: Matrix,
    gradient: Vector,
    is_for_weights: bool,
) -> Matrix:
    """Return the gradient of the inputs, given `d`, that of the outputs, which it overwrites.

    If `is_for_weights`, it writes the parameters' `gradient` too. Otherwise that array is only scratch space.
    """
    rows, start = len(inputs), len(tape)
    for index in range(len(blocks) - 1, -1, -1):
        block, start = blocks[index], start - _tape_size(blocks[index], rows)
        outputs, scores, inverse = _tape_of(block, rows, tape[start:])
        if block.relu:
            for row in range(rows):
                for unit in range(block.outputs):
                    d[row, unit] *= np.float32(outputs[row, unit] > _ZERO)  # A branch here would not be vectorised.
        if block.norm != NO_NORM:
            _norm_backward(block, weights, scores, inverse, training, d, gradient)
        if block.weight == ABSENT:
            continue
        if is_for_weights:
            below = inputs
            if index:
                below = _tape_of(blocks[index - 1], rows, tape[start - _tape_size(blocks[index - 1], rows) :])[0]
            np.dot(d.T, below, _weight_of(block, gradient))
            if block.bias != ABSENT:
                _sum_rows(d, gradient[block.bias : block.bias + block.outputs])
        d_inputs = np.empty((rows, block.inputs), np.float32)
        np.dot(d, _weight_of(block, weights), d_inputs)
        d = d_inputs
    return d


@summing_helper
def _normalize(row: Vector) -> None:
    squares = _ZERO
    for i in range(len(row)):
        squares += row[i] * row[i]
    factor = _ONE / np.sqrt(squares)
    for i in range(len(row)):
        row[i] *= factor


@kernel
def normalize_weights(blocks: Sequence[BlockPlan], weights: Vector) -> None:
    """Give each unit's incoming weights length 1."""
    for block in blocks:
        for unit in range(block.outputs if block.weight != ABSENT else 0):
            _normalize(_weight_of(block, weights)[unit])


@kernel
def project_onto_atoms(reward: Vector, discount: Vector, probabilities: Matrix, atoms: Vector) -> Matrix:
    """Do what `algorithms.returns.project_onto_atoms` does, for the returns `reward + discount * atoms`."""
    projected, last = np.zeros(probabilities.shape, np.float32), len(atoms) - 1
    for row in range(len(reward)):
        for atom in range(len(atoms)):
            place = (reward[row] + discount[row] * atoms[atom] - atoms[0]) / (atoms[1] - atoms[0])
            place = _ZERO if place < 0 else np.float32(last) if place > last else place
            below = min(int(place), last - 1) if place > 0 else 0
            upper = probabilities[row, atom] * (place - np.float32(below))
            projected[row, below] += probabilities[row, atom] - upper
            projected[row, below + 1] += upper
    return projected
