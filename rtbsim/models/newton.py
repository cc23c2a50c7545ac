"""Penalised Newton steps for any loss that is a sum over rows of a linear predictor."""

import math
from collections.abc import Callable

import numpy as np

from rtbsim._core.jit import compile_loop
from rtbsim.models.arrays import CHUNK_SIZE, compute_dot
from rtbsim.models.design import Design

type DerivativeFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Returns the first and second derivative of a separable function at each entry of its argument."""

MAX_ELIMINATED_COLUMNS = 96
"""Above this many dense columns, conjugate gradients cost less than forming their Gram matrix."""
_MAX_ITERATIONS = 100
_MAX_LINE_SEARCH_STEPS = 30
_MAX_CG_STEPS = 200
_CG_TOLERANCE = 0.1
_COVARIANCE_CG_TOLERANCE = 1e-3
_MIN_HESSIAN_ROWS = 2048
_MAX_SAMPLED_LEVERAGE = 0.15
# Bounds the relative rounding error of one chunk's single-precision sum.
_ROUNDING_ERROR = 5e-7


class NewtonSystem:
    """The gradient and the Hessian H = XᵀCX + diag(penalty curvature) at one point.

    The leading columns are eliminated exactly: all dense ones, or only the intercept of a wide
    design. The others are solved by conjugate gradients, for which the elimination centres them.

    samples_hessian: whether H may be estimated from a sample of the rows. The gradient is exact.
    """

    def __init__(
        self,
        design: Design,
        row_derivatives: tuple[np.ndarray, np.ndarray],
        penalty_derivatives: tuple[np.ndarray, np.ndarray],
        samples_hessian: bool = False,
    ) -> None:
        penalty_gradient, penalty_curvature = penalty_derivatives
        self._is_wide = len(design.dense) > MAX_ELIMINATED_COLUMNS
        count = 1 if self._is_wide else len(design.dense)
        gradient, curvature = row_derivatives
        sample = (
            _sample_curvature(design, curvature, penalty_curvature) if samples_hessian else None
        )
        if sample is None:
            sums = design.compute_normal_equations(gradient, curvature, count)
            self.gradient = sums.gradient + penalty_gradient
        else:
            self.gradient = design.multiply_transposed(gradient) + penalty_gradient
            design, curvature = sample
            sums = design.compute_normal_equations(curvature, curvature, count)
        self.fisher_diagonal = sums.diagonal
        self._design = design
        self._curvature = curvature
        # The jitter keeps collinear columns positive definite despite rounding.
        jitter = _ROUNDING_ERROR / math.sqrt(1 + design.row_count / CHUNK_SIZE)
        self._inverse = sums.leading_columns[:count].copy()
        _invert_penalized(self._inverse, penalty_curvature, jitter)
        if count < design.width:
            self._penalties = penalty_curvature[count:]
            self._cross = np.ascontiguousarray(sums.leading_columns[count:].T)
            self._projection = np.einsum("ij,jk", self._inverse, self._cross)
            diagonal = sums.diagonal[count:]
            explained = np.einsum("jk,jk->k", self._projection, self._cross)
            residual = np.maximum(diagonal - explained, 0.1 * diagonal)
            self._preconditioner = residual + self._penalties + 1e-12

    def solve_equations(self, target: np.ndarray, tolerance: float = _CG_TOLERANCE) -> np.ndarray:
        """Return H⁻¹·`target`. `tolerance` is that of the conjugate gradients, if any."""
        count = len(self._inverse)
        if count == len(target):
            return np.einsum("ij,j", self._inverse, target)
        reduced_target = target[count:] - np.einsum("j,jk", target[:count], self._projection)
        tail = self._run_conjugate_gradients(reduced_target, tolerance)
        head = np.einsum("ij,j", self._inverse, target[:count])
        return np.concatenate([head - np.einsum("jk,k", self._projection, tail), tail])

    def compute_inverse_column(self, column: int) -> np.ndarray:
        """Return a column of H⁻¹: for a log likelihood, one coefficient's covariances."""
        tolerance = _COVARIANCE_CG_TOLERANCE if self._is_wide else _CG_TOLERANCE
        return self.solve_equations(np.eye(1, self._design.width, column)[0], tolerance)

    def _multiply_schur_complement(self, vector: np.ndarray) -> np.ndarray:
        product = self._design.multiply_gram(self._curvature, vector, len(self._inverse))
        correction = np.einsum("j,jk", np.einsum("jk,k", self._projection, vector), self._cross)
        return product + self._penalties * vector - correction

    def _run_conjugate_gradients(self, residual: np.ndarray, tolerance: float) -> np.ndarray:
        """Stop on the quadratic model's relative progress (Nash and Sofer 1990)."""
        solution = np.zeros_like(residual)
        total_decrease = 0.0
        direction = residual / self._preconditioner
        squared_norm = compute_dot(residual, direction)
        for step in range(1, _MAX_CG_STEPS + 1):
            if squared_norm < 1e-18:
                break
            product = self._multiply_schur_complement(direction)
            if (curvature := compute_dot(direction, product)) <= 0:  # by rounding only
                break
            step_size = squared_norm / curvature
            solution += step_size * direction
            total_decrease += step_size * squared_norm
            if step * step_size * squared_norm < tolerance * total_decrease:
                break
            residual = residual - step_size * product
            preconditioned = residual / self._preconditioner
            previous_norm = squared_norm
            squared_norm = compute_dot(residual, preconditioned)
            direction = preconditioned + squared_norm / previous_norm * direction
        return solution


def _sample_curvature(
    design: Design, curvature: np.ndarray, penalties: np.ndarray
) -> tuple[Design, np.ndarray] | None:
    """Return a sample of rows and their reweighted curvatures; None if it would save little.

    Rows are drawn systematically, in proportion to `curvature`. Each draw represents far less
    curvature than the penalty of a sparse column, which bounds the relative error of the Hessian.
    With rare clicks, that needs a small fraction of the rows.
    """
    if design.sparse is None or design.row_count < 2 * _MIN_HESSIAN_ROWS:
        return None
    row_length = len(design.dense) + len(design.sparse.columns) / design.row_count
    cumulative = np.cumsum(curvature, dtype=float)
    max_unit = _MAX_SAMPLED_LEVERAGE * penalties[len(design.dense) :].min() / row_length
    unit = min(max_unit, cumulative[-1] / _MIN_HESSIAN_ROWS)
    if not 0 < cumulative[-1] < 2 * unit * design.row_count:
        return None
    is_drawn = np.diff(np.rint(cumulative / unit), prepend=0) > 0
    indices = np.flatnonzero(is_drawn)
    if len(indices) > 0.6 * design.row_count:
        return None
    return design[indices], np.maximum(curvature.take(indices), curvature.dtype.type(unit))


@compile_loop
def _invert_penalized(matrix: np.ndarray, penalties: np.ndarray, jitter: float) -> None:
    """Invert `matrix` + diag(`penalties`) in place, by Gauss–Jordan elimination.

    It is positive definite, so it needs no pivoting. `jitter` × the diagonal is added to it.
    """
    size = len(matrix)
    for i in range(size):
        matrix[i, i] += jitter * matrix[i, i] + penalties[i] + 1e-100
    for pivot in range(size):
        scale = 1 / matrix[pivot, pivot]
        matrix[pivot, pivot] = 1.0
        for j in range(size):
            matrix[pivot, j] *= scale
        for i in range(size):
            if i != pivot:
                factor = matrix[i, pivot]
                matrix[i, pivot] = 0.0
                for j in range(size):
                    matrix[i, j] -= factor * matrix[pivot, j]


def create_ridge(penalties: np.ndarray) -> DerivativeFunction:
    """Return the derivatives of ½Σ `penalties`·θ²."""
    return lambda theta: (penalties * theta, penalties)


def minimize_loss(
    design: Design,
    differentiate_loss: DerivativeFunction,
    differentiate_penalty: DerivativeFunction,
    start: np.ndarray,
    tolerance: float = 1e-3,
    max_step: float = math.inf,
) -> tuple[np.ndarray, NewtonSystem]:
    """Return the θ that minimises loss(Xθ) + penalty(θ), and the last Newton system.

    start: the initial θ.
    tolerance: iteration ends with a step whose predicted decrease is below this.
    max_step: the maximum change of a row's predictor in one step, which keeps a non-convex loss
        from jumping to a plateau.
    """
    theta = np.array(start, dtype=float)
    predictor = design.multiply(theta)
    row_derivatives = differentiate_loss(predictor)
    penalty_derivatives = differentiate_penalty(theta)
    for _ in range(_MAX_ITERATIONS):
        system = NewtonSystem(design, row_derivatives, penalty_derivatives, samples_hessian=True)
        step = -system.solve_equations(system.gradient)
        decrement = -compute_dot(system.gradient, step)
        if decrement < 2 * tolerance and max_step == math.inf:
            return theta + step, system
        change = design.multiply(step)
        step_size = min(1.0, max_step / max(float(change.max()), -float(change.min()), 1e-100))
        if decrement < 2 * tolerance:
            return theta + step_size * step, system
        # The line search uses only derivatives, which cost far less than the profit-aware losses.
        for _ in range(_MAX_LINE_SEARCH_STEPS):
            next_theta = theta + step_size * step
            next_predictor = predictor + step_size * change
            row_derivatives = differentiate_loss(next_predictor)
            penalty_derivatives = differentiate_penalty(next_theta)
            slope = float((row_derivatives[0] * change).sum())
            slope += compute_dot(penalty_derivatives[0], step)
            if slope < 0.5 * decrement:
                break
            step_size *= max(0.2, decrement / (decrement + slope)) if math.isfinite(slope) else 0.5
        else:
            break
        theta = next_theta
        predictor = next_predictor
    return theta, system
