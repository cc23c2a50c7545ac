"""Compiled passes of a training step. Arrays are float32, and matrices are rows × units.

Inner loops run over units, so that they vectorise and each sum keeps the order of the rows.
Outputs that are sums must be passed as zeros.
"""

import numpy as np

from rtbsim._core.jit import compile_loop
from rtbsim._core.numerics import F32, select_value, sigmoid32

# The defaults of `torch.optim.Adamax`.
MEAN_DECAY = 0.9
_NORM_DECAY = 0.999
_ADAMAX_EPSILON = 1e-8
# The mean of a zero gradient would decay into subnormal numbers, which are slow on some processors.
_MIN_MEAN = F32(1e-30)


@compile_loop
def apply_activation(
    values: np.ndarray, is_swish: bool, slopes: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> None:
    """Apply swish or ReLU to `values` in place, and write each column's mean and biased variance.

    For swish, also writes the derivatives to `slopes`.
    """
    row_count, unit_count = values.shape
    for i in range(row_count):
        if is_swish:
            for j in range(unit_count):
                gate = sigmoid32(values[i, j])
                value = values[i, j] * gate
                values[i, j] = value
                slopes[i, j] = gate + value * (F32(1) - gate)
                mean[j] += value
        else:
            for j in range(unit_count):
                value = select_value(values[i, j] < 0, F32(0), values[i, j])
                values[i, j] = value
                mean[j] += value
    for j in range(unit_count):
        mean[j] /= F32(row_count)
    for i in range(row_count):
        for j in range(unit_count):
            deviation = values[i, j] - mean[j]
            variance[j] += deviation * deviation
    for j in range(unit_count):
        variance[j] /= F32(row_count)


@compile_loop
def apply_affine(values: np.ndarray, gain: np.ndarray, offset: np.ndarray, out: np.ndarray) -> None:
    """Write `values * gain + offset` to `out`."""
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            out[i, j] = values[i, j] * gain[j] + offset[j]


@compile_loop
def update_average(average: np.ndarray, values: np.ndarray, factor: float, momentum: float) -> None:
    """Move `average` toward `factor * values` by the fraction `momentum`."""
    for j in range(len(average)):
        average[j] += momentum * (factor * values[j] - average[j])


@compile_loop
def compute_gradients(
    gradient: np.ndarray,
    activations: np.ndarray,
    is_swish: bool,
    slopes: np.ndarray,
    mean: np.ndarray,
    inverse_std: np.ndarray,
    gain: np.ndarray,
    bias_gradient: np.ndarray,
    scale_gradient: np.ndarray,
    shift_gradient: np.ndarray,
) -> None:
    """Backpropagate through batch normalisation (Ioffe and Szegedy, 2015) and the activation.

    Replaces `gradient` with that of the linear layer's output, and writes those of its bias and of
    the normalisation's scale and shift. `gain` is that scale times `inverse_std`. For ReLU,
    `slopes` is `activations`.
    """
    row_count, unit_count = activations.shape
    for i in range(row_count):
        for j in range(unit_count):
            standardized = (activations[i, j] - mean[j]) * inverse_std[j]
            shift_gradient[j] += gradient[i, j]
            scale_gradient[j] += gradient[i, j] * standardized
    row_fraction = F32(1 / row_count)
    for i in range(row_count):
        for j in range(unit_count):
            standardized = (activations[i, j] - mean[j]) * inverse_std[j]
            projection = row_fraction * (shift_gradient[j] + standardized * scale_gradient[j])
            slope = select_value(is_swish, slopes[i, j], F32(slopes[i, j] > F32(0)))
            value = (gradient[i, j] - projection) * gain[j] * slope
            gradient[i, j] = value
            bias_gradient[j] += value


@compile_loop
def update_adamax(
    values: np.ndarray, mean: np.ndarray, norm: np.ndarray, gradient: np.ndarray, step_size: float
) -> None:
    """Update the parameter `values`, and its gradient's moving `mean` and infinity `norm`."""
    for i in range(len(values)):
        average = mean[i] + F32(1 - MEAN_DECAY) * (gradient[i] - mean[i])
        mean[i] = select_value(abs(average) < _MIN_MEAN, F32(0), average)
        norm[i] = max(F32(_NORM_DECAY) * norm[i], abs(gradient[i]) + F32(_ADAMAX_EPSILON))
        values[i] -= F32(step_size) * mean[i] / norm[i]
