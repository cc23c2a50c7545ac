"""The derivatives of the built-in losses, in single precision and in loops that vectorise."""

from typing import NamedTuple

import numpy as np

from rtbsim._core.jit import compile_inline, compile_loop
from rtbsim._core.numerics import F32, exp32

CROSS_ENTROPY, SQUARED_ERROR, EXPECTED_UTILITY, RISK_RETURN = range(4)
LOGIT_LIMIT = 30.0

_ONE = F32(1)
_SQRT_HALF_BITS = F32(0.5**0.5).view(np.int32)
# The Mills ratio at z ≥ 0 is t·P(t) with t = 3/(3 + z). These are the coefficients of P, from a
# least-squares fit at Chebyshev nodes whose relative error is below 1e-7.
_MILLS_COEFFICIENTS = (
    F32(-0.0526941795),
    F32(0.209811522),
    F32(-0.255081594),
    F32(0.027326253),
    F32(0.0170658255),
    F32(0.120924532),
    F32(0.223086104),
    F32(0.296205793),
    F32(0.333336445),
    F32(0.333333317),
)


class DensityTable(NamedTuple):
    """A landscape's density, as `intercepts[i]` + `slopes[i]` × x in interval i.

    x is the price × `price_scale`, from 1 to `max_x`, and i is the floor of `index_scale` × log x.
    """

    intercepts: np.ndarray
    slopes: np.ndarray
    price_scale: np.float32
    max_x: np.float32
    index_scale: np.float32


@compile_inline
def log32(x: np.float32) -> np.float32:
    """Return the natural logarithm of a positive normal float32, by the series of atanh."""
    bits = F32(x).view(np.int32)
    exponent = np.int32(np.int32(bits - _SQRT_HALF_BITS) >> np.int32(23))
    mantissa = np.int32(bits - np.int32(exponent << np.int32(23))).view(F32)
    ratio = (mantissa - _ONE) / (mantissa + _ONE)
    square = ratio * ratio
    series = F32(2) + square * (F32(2 / 3) + square * (F32(2 / 5) + square * F32(2 / 7)))
    return ratio * series + F32(exponent) * F32(0.6931471805599453)


@compile_inline
def compute_probabilities(logit: np.float32) -> tuple[np.float32, np.float32]:
    """Return σ(`logit`) and 1 − σ(`logit`), each with full relative precision."""
    inverse_odds = exp32(min(max(-logit, F32(-LOGIT_LIMIT)), F32(LOGIT_LIMIT)))
    probability = _ONE / (_ONE + inverse_odds)
    return probability, inverse_odds * probability


@compile_inline
def compute_gradient_weight(
    loss_code: int,
    pctr: np.float32,
    complement: np.float32,
    position: np.float32,
    click_value: np.float32,
    density: np.float32,
) -> np.float32:
    """Return a loss's logit gradient for a unit of error. `py_func` takes NumPy arrays too.

    complement: 1 − `pctr`.
    density: the price density at the bid `click_value` × `pctr`.
    """
    if loss_code == SQUARED_ERROR:
        return position * pctr * complement
    if loss_code == EXPECTED_UTILITY:
        return click_value * density * click_value * pctr * complement
    if loss_code == RISK_RETURN:
        return click_value * density
    return complement / (_ONE - position + position * complement)


@compile_loop
def fill_densities(
    logit: np.ndarray,
    click_value: np.ndarray,
    inverse_scale: np.ndarray,
    table: DensityTable,
    indices: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the price density at each row's bid to `out`.

    inverse_scale: the factor from each row's price to that of `table`.
    indices: int32 scratch space.
    """
    intercepts, slopes, price_scale, max_x, index_scale = table
    last_index = np.int32(len(slopes) - 1)
    for i in range(len(out)):
        x = click_value[i] * inverse_scale[i] * price_scale * compute_probabilities(logit[i])[0]
        x = min(x, max_x) if x > _ONE else _ONE
        out[i] = x
        indices[i] = min(np.int32(log32(x) * index_scale), last_index)
    for i in range(len(out)):  # apart, because a table lookup prevents vectorisation
        index = np.uint32(indices[i])
        out[i] = max(intercepts[index] + slopes[index] * out[i], F32(0)) * inverse_scale[i]


@compile_loop
def fill_click_derivatives(
    loss_code: int,
    scale: np.float32,
    ce_share: np.float32,
    logit: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Differentiate weight × (`scale` × loss + `ce_share` × cross entropy) in each `logit`.

    rows: begins with the vectors click, weight, position, click value and price density.
    out: receives the gradient, the expected curvature, the pCTR and the loss's gradient weight.
    """
    for i in range(len(logit)):
        position = rows[2, i]
        pctr, complement = compute_probabilities(logit[i])
        arguments = (pctr, complement, position, rows[3, i], rows[4, i])
        loss_weight = compute_gradient_weight(loss_code, *arguments)
        ce_weight = compute_gradient_weight(np.int64(CROSS_ENTROPY), *arguments)
        weight = rows[1, i] * (scale * loss_weight + ce_share * ce_weight)
        out[0, i] = weight * (position * pctr - rows[0, i])
        out[1, i] = weight * position * pctr * complement
        out[2, i] = pctr
        out[3, i] = loss_weight


@compile_loop
def fill_censored_derivatives(
    predictor: np.ndarray, side: np.ndarray, weight: np.ndarray, out: np.ndarray
) -> None:
    """Write the gradient and the curvature of a normal's negative log likelihood to `out`.

    It is `predictor`²/2 where `side` is 0, and otherwise −log Φ(`side` × `predictor`).
    """
    for i in range(len(predictor)):
        z = side[i] * predictor[i]
        t = F32(3) / (F32(3) + abs(z))
        mills_ratio = F32(0)
        for coefficient in _MILLS_COEFFICIENTS:
            mills_ratio = (mills_ratio + coefficient) * t
        density = F32(0.3989422804014327) * exp32(max(F32(-0.5) * z * z, F32(-50)))
        hazard = _ONE / mills_ratio if z < 0 else density / (_ONE - density * mills_ratio)
        # Far in the lower tail the curvature tends to 1, and its formula cancels.
        curvature = min(max(hazard * (hazard + z), F32(0)), _ONE) if z > F32(-50) else _ONE
        is_exact = side[i] == 0
        out[0, i] = weight[i] * (predictor[i] if is_exact else -side[i] * hazard)
        out[1, i] = weight[i] * (_ONE if is_exact else curvature)
