"""The losses of Ren et al. (CIKM 2016), as a value and a logit gradient for each row.

With pCTR f, position effect a, click y, click value v, bid b = v·f and price density p, the click
probability is a·f and a win at price z costs a·z. Every gradient is then a gradient weight times
(a·f − y): the losses have the same optimum, and differ in the weight of each row. Those weights are
in `loss_kernels.compute_gradient_weight`.

Only `bind_rows` applies the rows' own weights.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from rtbsim._core.numerics import F32
from rtbsim._core.validation import validate_float
from rtbsim.errors import InputError
from rtbsim.models import loss_kernels
from rtbsim.models.arrays import compute_dot
from rtbsim.models.design import Design
from rtbsim.models.loss_kernels import LOGIT_LIMIT
from rtbsim.models.newton import DerivativeFunction
from rtbsim.models.price_model import LandscapeType
from rtbsim.models.training_data import Rows

DEFAULT_MAX_NOISE = 0.04
DEFAULT_LANDSCAPE: LandscapeType = "conditional"
_NULL_MARGIN = 1.5
_MIN_CLICKS_PER_COLUMN = 4
_MIN_SCORE_VARIANCE = 10.0

type Loss = Callable[[np.ndarray, Rows], np.ndarray]


def compute_sigmoid(logit: np.ndarray) -> np.ndarray:
    """Return the logistic function of `logit` as float64, strictly between 0 and 1."""
    result = np.negative(logit, out=np.empty(np.shape(logit)))
    result.clip(-LOGIT_LIMIT, LOGIT_LIMIT, out=result)
    np.exp(result, out=result)
    result += 1
    return np.divide(1, result, out=result)


class Objective:
    """A loss for pCTR. A subclass defines `compute_loss` and `compute_gradient_weight`."""

    needs_prices = False

    def compute_loss(self, logit: np.ndarray, rows: Rows) -> np.ndarray:
        """Return the loss of each row."""
        raise NotImplementedError

    def compute_gradient_weight(self, pctr: np.ndarray, rows: Rows) -> np.ndarray:
        """Return each row's logit gradient for a unit of error."""
        raise NotImplementedError

    def compute_reference_weight(self, pctr: np.ndarray, rows: Rows) -> float:
        """Return the scale of a gradient weight, relative to which a small one means no signal."""
        return 0.0

    def compute_derivatives(self, logit: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return the logit gradient, and the second derivative expected if the pCTR is correct."""
        pctr = compute_sigmoid(logit)
        weight = self.compute_gradient_weight(pctr, rows)
        probability = rows.position * pctr
        return weight * (probability - rows.click), weight * probability * (1 - pctr)

    def compute_gradient(self, logit: np.ndarray, rows: Rows) -> np.ndarray:
        """Return the derivative of `compute_loss` with respect to `logit`."""
        return self.compute_derivatives(logit, rows)[0]

    def evaluate_weights(self, logit: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return the pCTR and the gradient weight of each row, in at least single precision."""
        pctr = compute_sigmoid(logit)
        return pctr, self.compute_gradient_weight(pctr, rows)

    def bind_rows(self, rows: Rows) -> DerivativeFunction:
        """Return `compute_derivatives` times `rows.weight`, as a function of float32 logits."""

        def differentiate_loss(logit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            gradient, curvature = self.compute_derivatives(logit.astype(float), rows)
            return (rows.weight * gradient).astype(F32), (rows.weight * curvature).astype(F32)

        return differentiate_loss


class CompiledObjective(Objective):
    """A built-in loss, whose derivatives `loss_kernels` computes for the code `loss_code`."""

    loss_code: ClassVar[int]

    def compute_gradient_weight(self, pctr: np.ndarray, rows: Rows) -> np.ndarray:
        """Return each row's logit gradient for a unit of error."""
        value = rows.click_value if self.needs_prices else None
        density = None if value is None else rows.landscape.pdf(value * pctr)
        return loss_kernels.compute_gradient_weight.py_func(
            self.loss_code, pctr, 1 - pctr, rows.position, value, density
        )

    def evaluate_weights(self, logit: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return the pCTR and the gradient weight of each row, in single precision."""
        _, _, pctr, weight = self._bind_kernel(rows, 1.0, 0.0)(logit.astype(F32, copy=False))
        return pctr, weight

    def bind_rows(self, rows: Rows, scale: float = 1, ce_share: float = 0) -> DerivativeFunction:
        """Return the weighted derivatives of `scale` × this loss + `ce_share` × cross entropy."""
        run_kernel = self._bind_kernel(rows, scale, ce_share)

        def differentiate_loss(logit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            outputs = run_kernel(logit)
            return outputs[0], outputs[1]

        return differentiate_loss

    def _bind_kernel(
        self, rows: Rows, scale: float, ce_share: float
    ) -> Callable[[np.ndarray], np.ndarray]:
        inputs = rows.kernel_inputs
        table = rows.prices.density_table if self.needs_prices else None
        if table is not None:
            inputs[3] = rows.click_value
            inputs[5] = 1 if rows.price_scale is None else 1 / rows.price_scale

        def run_kernel(logit: np.ndarray) -> np.ndarray:
            outputs = np.empty((4, len(logit)), F32)
            if table is not None:
                scratch = outputs[0].view(np.int32)
                loss_kernels.fill_densities(logit, inputs[3], inputs[5], table, scratch, inputs[4])
            loss_kernels.fill_click_derivatives(
                self.loss_code, F32(scale), F32(ce_share), logit, inputs, outputs
            )
            return outputs

        return run_kernel


class CrossEntropy(CompiledObjective):
    """−y·log(a·f) − (1 − y)·log(1 − a·f)."""

    loss_code = loss_kernels.CROSS_ENTROPY

    def compute_loss(self, logit: np.ndarray, rows: Rows) -> np.ndarray:
        """Return the cross entropy of each row."""
        probability = rows.position * compute_sigmoid(logit)
        return -rows.click * np.log(probability) - (1 - rows.click) * np.log1p(-probability)


class SquaredError(CompiledObjective):
    """½(y − a·f)²."""

    loss_code = loss_kernels.SQUARED_ERROR

    def compute_loss(self, logit: np.ndarray, rows: Rows) -> np.ndarray:
        """Return half the squared error of each row."""
        return 0.5 * (rows.click - rows.position * compute_sigmoid(logit)) ** 2


class ExpectedUtility(CompiledObjective):
    """Minus the expected profit of the bid: ∫₀ᵇ (a·z − v·y) p(z) dz."""

    loss_code = loss_kernels.EXPECTED_UTILITY
    needs_prices = True

    def compute_loss(self, logit: np.ndarray, rows: Rows) -> np.ndarray:
        """Return the expected cost minus the expected click value of each row."""
        bid = rows.click_value * compute_sigmoid(logit)
        gain = rows.click_value * rows.click * rows.landscape.win_probability(bid)
        return rows.position * rows.landscape.expected_cost(bid) - gain

    def compute_reference_weight(self, pctr: np.ndarray, rows: Rows) -> float:
        """Return the mean value of an expected click."""
        expected_clicks = rows.weight * pctr.astype(float)
        return compute_dot(rows.click_value, expected_clicks) / float(expected_clicks.sum())


class RiskReturn(CompiledObjective):
    """Minus the return on the amount at risk: −∫₀ᵇ (v·y/z − v(a − y)/(v − z)) p(z) dz.

    The integral starts at the landscape's lowest positive price, since it diverges at 0.
    """

    loss_code = loss_kernels.RISK_RETURN
    needs_prices = True

    def compute_loss(self, logit: np.ndarray, rows: Rows) -> np.ndarray:
        """Return the risk minus the return of each row."""
        bid = rows.click_value * compute_sigmoid(logit)
        gain = rows.click * rows.click_value * rows.landscape.compute_moment(bid, -1)
        risk = rows.landscape.compute_risk(bid, rows.click_value)
        return (rows.position - rows.click) * risk - gain

    def compute_reference_weight(self, pctr: np.ndarray, rows: Rows) -> float:
        """Return the reciprocal of the mean pCTR."""
        return float(rows.weight.sum()) / compute_dot(rows.weight, pctr.astype(float))


@dataclass(frozen=True)
class CustomObjective(Objective):
    """A user's `loss(pctr, rows)`, which returns a number a row, differentiated numerically."""

    loss: Loss
    STEP = 1e-5

    def compute_loss(self, logit: np.ndarray, rows: Rows) -> np.ndarray:
        """Return the user's loss of each row, refusing a wrong shape or a non-finite value."""
        value = np.asarray(self.loss(compute_sigmoid(logit), rows), dtype=float)
        if value.shape != logit.shape or not np.isfinite(value).all():
            raise InputError(
                f"loss(pctr, rows) must return a finite number for each of the {len(logit)} rows; "
                f"it returned shape {value.shape} with {np.sum(~np.isfinite(value))} not finite"
            )
        return value

    def compute_gradient(self, logit: np.ndarray, rows: Rows) -> np.ndarray:
        """Return the central difference of the loss in `logit`."""
        upper = self.compute_loss(logit + self.STEP, rows)
        return (upper - self.compute_loss(logit - self.STEP, rows)) / (2 * self.STEP)

    def compute_gradient_weight(self, pctr: np.ndarray, rows: Rows) -> np.ndarray:
        """Return the absolute change of each row's gradient between a click and no click."""
        logit = np.log(pctr / (1 - pctr))
        without_click, with_click = (
            self.compute_gradient(logit, replace(rows, click=np.full(len(pctr), label)))
            for label in (0.0, 1.0)
        )
        return np.abs(without_click - with_click)

    def compute_derivatives(self, logit: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return the numerical gradient, and the curvature implied by the gradient weight."""
        return self.compute_gradient(logit, rows), super().compute_derivatives(logit, rows)[1]


@dataclass(frozen=True)
class NormalizedObjective(Objective):
    """`scale` × `objective` + `ce_share` × cross entropy: see `normalize_objective`."""

    objective: Objective
    scale: float
    ce_share: float

    def compute_loss(self, logit: np.ndarray, rows: Rows) -> np.ndarray:
        """Return the mixed loss of each row."""
        scaled = self.scale * self.objective.compute_loss(logit, rows)
        return scaled + self.ce_share * CrossEntropy().compute_loss(logit, rows)

    def compute_derivatives(self, logit: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return the same mixture of the two losses' derivatives."""
        gradient, curvature = self.objective.compute_derivatives(logit, rows)
        ce_gradient, ce_curvature = CrossEntropy().compute_derivatives(logit, rows)
        gradient = self.scale * gradient + self.ce_share * ce_gradient
        return gradient, self.scale * curvature + self.ce_share * ce_curvature

    def bind_rows(self, rows: Rows) -> DerivativeFunction:
        """Return the weighted derivatives, compiled unless `objective` is a user's."""
        if isinstance(self.objective, CompiledObjective):
            return self.objective.bind_rows(rows, self.scale, self.ce_share)
        return super().bind_rows(rows)


def normalize_objective(
    objective: Objective,
    logit: np.ndarray,
    rows: Rows,
    max_noise: float | None = DEFAULT_MAX_NOISE,
    design: Design | None = None,
) -> Objective:
    """Return `objective` in the units of cross entropy near `logit`, so one penalty suits all.

    Cross entropy replaces the loss wholly if no bid is near a market price. It replaces it in part
    if the loss weights so few clicks that it would add more than `max_noise` to the relative
    standard error of the mean pCTR; `max_noise=None` disables that rule.

    design: a linear model's design. With a conditional landscape, `max_noise` is then multiplied by
        `measure_misspecification`, since cross entropy's bias would cost more than the noise.
    """
    if isinstance(objective, CrossEntropy):
        return objective
    pctr, weight = objective.evaluate_weights(logit, rows)
    expected_clicks = rows.kernel_inputs[1] * rows.kernel_inputs[2] * pctr
    total = float(expected_clicks.sum())
    mean = float((expected_clicks * weight).sum()) / total
    if mean < np.finfo(weight.dtype).tiny ** 0.75:
        return CrossEntropy()
    loss_share = 1 / (1 + (0.01 * objective.compute_reference_weight(pctr, rows) / mean) ** 2)
    deviation = weight * (1 / mean) - 1
    variance = float((expected_clicks * deviation * deviation).sum()) / total
    noise = math.sqrt(variance / max(rows.clicks, 1))
    if max_noise is not None and loss_share * noise > max_noise:
        if design is not None and rows.prices.landscape_type == "conditional":
            max_noise *= measure_misspecification(design, rows, pctr, deviation)
        loss_share = min(loss_share, max_noise / noise)
    return NormalizedObjective(objective, loss_share / mean, 1 - loss_share)


def measure_misspecification(
    design: Design, rows: Rows, pctr: np.ndarray, deviation: np.ndarray
) -> float:
    """Return a factor from 1 up, which is 1 unless a loss and cross entropy have different optima.

    If the model can represent the CTR, the difference of their gradients has a mean of 0. The
    factor is its squared norm, divided by `_NULL_MARGIN` times the expected value in that case.

    deviation: each row's gradient weight under the loss, relative to the mean, minus 1.
    """
    # With fewer clicks, a row's own click moves its pCTR and its weight, which biases the test.
    if rows.clicks < _MIN_CLICKS_PER_COLUMN * design.width:
        return 1.0
    click, weight, position = rows.kernel_inputs[:3]
    probability = position * pctr.astype(F32, copy=False)
    factor = weight * deviation.astype(F32, copy=False)
    gradient = factor * (probability - click)
    # The observed variance discounts a single heavy click, and the expected one a missing click.
    variance = (gradient**2 + factor**2 * probability * (rows.click_weight / weight)) / 2
    sums = design.compute_normal_equations(gradient, variance, 1)
    # Columns with less than the variance of a few clicks carry little evidence.
    precision = 1 / (sums.diagonal + _MIN_SCORE_VARIANCE * rows.click_weight**2)
    expected = compute_dot(sums.diagonal, precision)
    return max(1.0, compute_dot(sums.gradient**2, precision) / (_NULL_MARGIN * expected))


OBJECTIVE_CLASSES = {
    "CE": CrossEntropy,
    "SE": SquaredError,
    "EU": ExpectedUtility,
    "RR": RiskReturn,
}


def validate_value(value: float | None, objective: Objective) -> float | None:
    """Return the click value `value` as a float, refusing it if `objective` never reads one."""
    if value is None:
        return None
    if type(objective) in (CrossEntropy, SquaredError):
        raise InputError(
            f"value={value!r} has no effect on the losses CE and SE: remove it, or use EU or RR"
        )
    return validate_float("value", value)


def validate_max_noise(max_noise: float | None, objective: Objective) -> float | None:
    """Return `max_noise` as a float, refusing a changed limit if `objective` is cross entropy."""
    if max_noise is None:
        return None
    if isinstance(objective, CrossEntropy) and max_noise != DEFAULT_MAX_NOISE:
        raise InputError(
            f"max_noise={max_noise!r} has no effect on the loss CE: remove it, or use SE, EU or RR"
        )
    return validate_float("max_noise", max_noise)


def validate_landscape(
    landscape: LandscapeType, objective: Objective, has_budget: bool = False
) -> LandscapeType:
    """Return `landscape`, refusing a changed one if neither `objective` nor a budget reads it."""
    if not isinstance(landscape, str) or landscape not in ("conditional", "marginal"):
        raise InputError(f"landscape must be 'conditional' or 'marginal', not {landscape!r}")
    is_price_free = type(objective) in (CrossEntropy, SquaredError)
    if is_price_free and not has_budget and landscape != DEFAULT_LANDSCAPE:
        raise InputError(
            f"landscape={landscape!r} has no effect on the losses CE and SE: remove it, "
            "or use EU or RR"
        )
    return landscape


def resolve_objective(loss: str | Objective | Loss) -> Objective:
    """Return the objective for `loss`: "CE", "SE", "EU", "RR" or a function `loss(pctr, rows)`."""
    if isinstance(loss, Objective):
        return loss
    if callable(loss):
        return CustomObjective(loss)
    if not isinstance(loss, str) or loss.upper() not in OBJECTIVE_CLASSES:
        raise InputError(
            f"loss must be {', '.join(OBJECTIVE_CLASSES)} or a function(pctr, rows), not {loss!r}"
        )
    return OBJECTIVE_CLASSES[loss.upper()]()
