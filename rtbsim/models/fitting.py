"""The batch fit of a logistic model, and the selection of its penalty."""

import math

import numpy as np

from rtbsim._core.numerics import F32
from rtbsim.models.arrays import compute_dot
from rtbsim.models.design import Design
from rtbsim.models.newton import NewtonSystem, create_ridge, minimize_loss
from rtbsim.models.objectives import CrossEntropy, Objective
from rtbsim.models.training_data import Rows, assign_folds, select_validation_rows

DEFAULT_PENALTY = 10.0
"""A prior standard deviation of about 0.3 in the logit, for a category or a standardised number."""
MIN_TUNING_CLICKS = 100
FOLD_COUNT = 4
MAX_LOGIT_BIAS = 0.1
"""The penalty is not lowered to where the logits of new rows are too high by more than this."""
_MAX_LOGIT_STEP = 4.0
_MAX_LINEAR_LEVERAGE = 0.06


def fit_coefficients(
    objective: Objective,
    design: Design,
    rows: Rows,
    penalties: np.ndarray,
    start: np.ndarray,
    offset: np.ndarray | None = None,
    tolerance: float = 0.01,
) -> tuple[np.ndarray, NewtonSystem]:
    """Return the coefficients that minimise the weighted loss, and the last Newton system.

    penalties: the ridge penalty of each coefficient.
    start: the initial coefficients.
    offset: a fixed float32 term of each row's logit.
    tolerance: the remaining loss at convergence, in nats for up to 2,000 clicks.
    """
    differentiate_loss = objective.bind_rows(rows)
    return minimize_loss(
        design,
        differentiate_loss if offset is None else lambda logit: differentiate_loss(logit + offset),
        create_ridge(penalties),
        start,
        tolerance * rows.click_weight * max(1, rows.clicks / 2000),
        _MAX_LOGIT_STEP,
    )


def fit_intercept(logit: np.ndarray, rows: Rows) -> float:
    """Return the constant that, added to `logit`, minimises the cross entropy on `rows`."""
    mean_logit = compute_dot(logit, rows.weight) / rows.weight.sum()
    design = Design.from_intercept(len(rows))
    start = np.array([rows.base_logit])
    offset = (logit - mean_logit).astype(F32)
    theta, _ = fit_coefficients(CrossEntropy(), design, rows, np.zeros(1), start, offset, 1e-4)
    return float(theta[0] - mean_logit)


def compute_mean_leverage(design: Design, rows: Rows, theta: np.ndarray, penalty: float) -> float:
    """Return the mean fraction of its own error that a row's logit absorbs, ignoring covariances.

    To first order it is `estimate_logit_bias`, at the cost of two passes over `design`.
    """
    gradient, curvature = CrossEntropy().bind_rows(rows)(design.multiply(theta))
    information = design.compute_normal_equations(gradient, curvature, 1).diagonal
    squares = design.compute_normal_equations(gradient, curvature**2, 1).diagonal
    return float((squares / (information + penalty)).sum() / information[0])


def estimate_logit_bias(design: Design, rows: Rows, start: np.ndarray, penalty: float) -> float:
    """Return by how much a cross-entropy fit at `penalty` overstates the logits of new rows.

    In a down-sampled log, a heavy non-click pulls down the coefficients of its own rare categories.
    The training rows are then calibrated, but new non-clicks are predicted too high. A few rows
    carry most of that excess, so it is cross-validated on all rows: one fold often misses it.
    A small bias is given by its first-order approximation, `compute_mean_leverage`.

    start: the coefficients that each fold's solver starts from.
    """
    if rows.clicks < MIN_TUNING_CLICKS or design.sparse is None or not rows.is_down_sampled:
        return 0.0
    if (leverage := compute_mean_leverage(design, rows, start, penalty)) < _MAX_LINEAR_LEVERAGE:
        return leverage
    folds = assign_folds(rows, FOLD_COUNT)
    penalties = design.build_penalties(penalty)
    logit = np.zeros(len(rows))
    for fold in range(FOLD_COUNT):
        training = np.flatnonzero(folds != fold)
        theta, _ = fit_coefficients(
            CrossEntropy(), design[training], rows[training], penalties, start, tolerance=0.05
        )
        np.copyto(logit, design.multiply(theta), where=folds == fold)
    return max(-fit_intercept(logit, rows), 0.0)


def select_penalty(
    objective: Objective, design: Design, rows: Rows, start: np.ndarray, penalty: float
) -> float:
    """Return `penalty`, changed by factors of 3 while the validation loss falls significantly.

    The first change must gain twice its standard error, and each later one its standard error.
    For cross entropy, a decrease must also keep `estimate_logit_bias` within `MAX_LOGIT_BIAS`.
    """
    if rows.clicks < MIN_TUNING_CLICKS or design.width == 1:
        return penalty
    is_validation = select_validation_rows(rows)
    training = np.flatnonzero(~is_validation)
    validation = np.flatnonzero(is_validation)
    training_design = design[training]
    training_rows = rows[training]
    validation_design = design[validation]
    validation_rows = rows[validation]

    def evaluate_penalty(penalty: float, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        penalties = design.build_penalties(penalty)
        theta, _ = fit_coefficients(
            objective, training_design, training_rows, penalties, start, tolerance=0.05
        )
        loss = objective.compute_loss(validation_design.multiply(theta), validation_rows)
        return validation_rows.weight * loss, theta

    # `start` was fitted to the validation rows too, which would leak into a non-convex fit.
    if start[1:].any():
        start = np.append(training_rows.base_logit, np.zeros(design.width - 1))
        penalties = design.build_penalties(penalty)
        start, _ = fit_coefficients(
            CrossEntropy(), training_design, training_rows, penalties, start
        )
    best_loss, theta = evaluate_penalty(penalty, start)
    initial_penalty = penalty
    for factor in (3.0, 1 / 3):
        for min_z_score in (2, 1, 1, 1, 1, 1, 1, 1):
            loss, candidate = evaluate_penalty(penalty * factor, theta)
            gain = best_loss - loss
            if gain.sum() < 0.1 + min_z_score * math.sqrt(compute_dot(gain, gain)):
                break
            is_decrease = factor < 1 and isinstance(objective, CrossEntropy)
            if is_decrease and (
                estimate_logit_bias(design, rows, candidate, penalty * factor) > MAX_LOGIT_BIAS
            ):
                break
            best_loss = loss
            theta = candidate
            penalty *= factor
        if penalty != initial_penalty:
            break
    return penalty
