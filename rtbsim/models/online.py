"""Per-row stochastic gradient descent (Ren et al., CIKM 2016, Algorithm 1)."""

import numpy as np

from rtbsim._core.jit import compile_loop
from rtbsim.models.array_log import Log
from rtbsim.models.encoding import Encoder
from rtbsim.models.objectives import Objective, compute_sigmoid
from rtbsim.models.training_data import Rows

# The pCTR and the error are recomputed on every row; the gradient weights, once a chunk.
CHUNK_SIZE = 512


def run_sgd_pass(
    objective: Objective,
    encoder: Encoder,
    impressions: Log,
    rows: Rows,
    theta: np.ndarray,
    fisher_diagonal: np.ndarray,
    penalty: float,
    rate: float | None,
) -> None:
    """Take one step for each of `rows`, updating `theta` and `fisher_diagonal` in place.

    impressions: the features of `rows`.
    rate: if given, θ ← θ − rate × gradient. Otherwise each coefficient's rate is 1/(`penalty` + its
        accumulated Fisher information), which suits both common and rare features.
    """
    from scipy import sparse

    numeric, categories = encoder.build_matrices(impressions)
    parts = [sparse.csr_array(np.column_stack([np.ones(len(rows)), numeric.T])), categories]
    matrix = sparse.hstack([chunk for chunk in parts if chunk is not None], format="csr")
    penalties = np.full(encoder.width, penalty, float)
    penalties[0] = 1.0
    for start in range(0, len(rows), CHUNK_SIZE):
        chunk_matrix = matrix[start : start + CHUNK_SIZE]
        chunk = rows[start : start + CHUNK_SIZE]
        logit = chunk_matrix @ theta
        pctr = compute_sigmoid(logit)
        gradient, curvature = objective.compute_derivatives(logit, chunk)
        slope = chunk.weight * curvature / (pctr * (1 - pctr))
        base = chunk.weight * gradient - slope * pctr
        starts = chunk_matrix.indptr.astype(np.intp)
        columns = chunk_matrix.indices.astype(np.intp)
        _apply_sgd_steps(
            starts,
            columns,
            chunk_matrix.data,
            base,
            slope,
            theta,
            fisher_diagonal,
            penalties,
            rate or 0.0,
        )


@compile_loop
def _apply_sgd_steps(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    base: np.ndarray,
    slope: np.ndarray,
    theta: np.ndarray,
    fisher_diagonal: np.ndarray,
    penalties: np.ndarray,
    rate: float,
) -> None:
    """Row i's gradient is base[i] + slope[i] × pCTR."""
    for i in range(len(base)):
        logit = 0.0
        variance = 0.0
        for k in range(starts[i], starts[i + 1]):
            j = columns[k]
            logit += theta[j] * values[k]
            variance += values[k] ** 2 / (penalties[j] + fisher_diagonal[j])
        pctr = 1 / (1 + np.exp(-logit))
        gradient = base[i] + slope[i] * pctr
        curvature = slope[i] * pctr * (1 - pctr)
        # One row moves its own logit by at most 1, whatever its weight.
        damped = gradient / max(1 + curvature * variance, abs(gradient) * variance)
        for k in range(starts[i], starts[i + 1]):
            j = columns[k]
            theta[j] -= values[k] * (
                rate * gradient if rate else damped / (penalties[j] + fisher_diagonal[j])
            )
            fisher_diagonal[j] += curvature * values[k] ** 2
