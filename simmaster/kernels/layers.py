"""Kernels for dense layers and MLPs. Matrix products go to BLAS, and the compiler vectorises the loops."""

from collections.abc import Sequence

import numpy as np

from simmaster.kernels.jit import helper
from simmaster.kernels.plans import ELU, RELU, TANH, LayerPlan, Matrix, Vector

ZERO, HALF, ONE = map(np.float32, [0, 0.5, 1])
# tanh(x) ≈ x·P(x²)/Q(x²), fitted for the least relative error up to where float32's tanh is 1. It is within 3e-7.
_P1, _P2, _P3, _P4 = map(np.float32, [0.13452859, 0.003581644, 2.2066955e-05, 1.5489652e-08])
_Q1, _Q2, _Q3, _Q4 = map(np.float32, [0.4678619, 0.026202342, 0.00034279854, 8.6237264e-07])
_SATURATED = np.float32(7.9)


@helper
def tanh(x: np.float32) -> np.float32:
    """Approximate tanh by a ratio of polynomials, which vectorises as a call to the C library does not."""
    x = _SATURATED if x > _SATURATED else x
    x = -_SATURATED if x < -_SATURATED else x
    s = x * x
    return x * (ONE + s * (_P1 + s * (_P2 + s * (_P3 + s * _P4)))) / (ONE + s * (_Q1 + s * (_Q2 + s * (_Q3 + s * _Q4))))


@helper
def sigmoid(x: np.float32) -> np.float32:
    return HALF + HALF * tanh(HALF * x)


@helper
def elu(x: np.float32) -> np.float32:
    half = tanh(HALF * (x if x < ZERO else ZERO))
    return x if not x < ZERO else (half + half) / (ONE - half)  # That is exp(x) − 1.


@helper
def add(source: Vector, target: Vector) -> None:
    for i in range(len(source)):
        target[i] += source[i]


@helper
def parameters_of(layer: LayerPlan, flat: Vector) -> tuple[Matrix, Vector]:
    """Return views of a layer's weights and biases in a flat array of weights or of gradients."""
    end = layer.start + layer.outputs * layer.inputs
    return flat[layer.start : end].reshape(layer.outputs, layer.inputs), flat[end : end + layer.outputs]


@helper
def dense(layer: LayerPlan, weights: Vector, inputs: Matrix, outputs: Matrix) -> None:
    """Write a layer's outputs, after its activation."""
    weight, bias = parameters_of(layer, weights)
    np.dot(inputs, weight.T, outputs)
    for row in range(len(outputs)):
        for unit in range(len(bias)):
            outputs[row, unit] += bias[unit]
    numbers = outputs.reshape(outputs.size)
    if layer.activation == TANH:
        for i in range(len(numbers)):
            numbers[i] = tanh(numbers[i])
    elif layer.activation == RELU:
        for i in range(len(numbers)):
            numbers[i] = ZERO if numbers[i] < ZERO else numbers[i]
    elif layer.activation == ELU:
        for i in range(len(numbers)):
            numbers[i] = elu(numbers[i])


@helper
def parameter_gradients(layer: LayerPlan, inputs: Matrix, d_sums: Matrix, gradient: Vector) -> None:
    """Write the gradients of a layer's weights and biases, given those of its sums before the activation."""
    d_weight, d_bias = parameters_of(layer, gradient)
    np.dot(d_sums.T, inputs, d_weight)
    d_bias[:] = 0
    for row in range(len(d_sums)):
        for unit in range(len(d_bias)):
            d_bias[unit] += d_sums[row, unit]


@helper
def input_gradients(layer: LayerPlan, weights: Vector, d_sums: Matrix) -> Matrix:
    """Return the gradients of a layer's inputs, given those of its sums before the activation."""
    d_inputs = np.empty((len(d_sums), layer.inputs), np.float32)
    np.dot(d_sums, parameters_of(layer, weights)[0], d_inputs)
    return d_inputs


@helper
def mlp_forward(layers: Sequence[LayerPlan], weights: Vector, inputs: Matrix) -> tuple[Matrix, Vector]:
    """Return an MLP's outputs, and all its layers' outputs end to end, which `mlp_backward` needs."""
    rows, units = len(inputs), 0
    for layer in layers:
        units += layer.outputs
    activations, start = np.empty(rows * units, np.float32), 0
    for layer in layers:
        outputs = activations[start : start + rows * layer.outputs].reshape(rows, layer.outputs)
        dense(layer, weights, inputs, outputs)
        inputs, start = outputs, start + outputs.size
    return inputs, activations


@helper
def mlp_backward(
    layers: Sequence[LayerPlan],
    weights: Vector,
    inputs: Matrix,
    activations: Vector,
    d_outputs: Matrix,
    gradient: Vector,
) -> None:
    """Write the gradients of an MLP's parameters. Each of its layers must have an activation."""
    rows, end = len(inputs), len(activations)
    for index in range(len(layers) - 1, -1, -1):
        layer, start = layers[index], end - d_outputs.size
        d_sums = np.empty_like(d_outputs)
        y, d_y, d_x = activations[start:end], d_outputs.reshape(d_outputs.size), d_sums.reshape(d_sums.size)
        if layer.activation == TANH:
            for i in range(len(y)):
                d_x[i] = d_y[i] * (ONE - y[i] * y[i])
        elif layer.activation == ELU:
            for i in range(len(y)):
                d_x[i] = d_y[i] * (y[i] + ONE if y[i] < ZERO else ONE)
        else:
            for i in range(len(y)):
                d_x[i] = ZERO if y[i] <= ZERO else d_y[i]
        below = activations[start - rows * layer.inputs : start].reshape(rows, layer.inputs) if index else inputs
        parameter_gradients(layer, below, d_sums, gradient)
        if index:
            d_outputs, end = input_gradients(layer, weights, d_sums), start
