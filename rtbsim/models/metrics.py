"""Weighted accuracy metrics of a pCTR against clicks."""

import numpy as np
from numpy.typing import ArrayLike

from rtbsim.errors import InputError


def _validate_arrays(
    click: ArrayLike, pctr: ArrayLike, weight: ArrayLike | None
) -> list[np.ndarray]:
    inputs = (click, pctr, np.ones(np.shape(click)) if weight is None else weight)
    arrays = [np.asarray(values, dtype=float) for values in inputs]
    if len({array.shape for array in arrays}) > 1 or not all(
        np.isfinite(array).all() for array in arrays
    ):
        raise InputError(
            f"click, pctr and weight must be finite and of one length (the shapes are "
            f"{[array.shape for array in arrays]}); drop rows with no known click"
        )
    return arrays


def _compute_weighted_mean(values: np.ndarray, weight: np.ndarray) -> float:
    return float(np.average(values, weights=weight)) if weight.any() else np.nan


def auc(click: ArrayLike, pctr: ArrayLike, weight: ArrayLike | None = None) -> float:
    """Return the probability that a click outranks a non-click, with ties as ½; NaN without both.

    click: 1 or 0 for each row.
    pctr: each row's predicted CTR.
    weight: each row's weight; 1 by default.
    """
    click, pctr, weight = _validate_arrays(click, pctr, weight)
    _, rank = np.unique(pctr, return_inverse=True)
    click_weight = np.bincount(rank, weight * click)
    non_click_weight = np.bincount(rank, weight * (1 - click))
    return (
        _compute_weighted_mean(
            (np.cumsum(non_click_weight) - non_click_weight / 2) / non_click_weight.sum(),
            click_weight,
        )
        if non_click_weight.any()
        else np.nan
    )


def rmse(click: ArrayLike, pctr: ArrayLike, weight: ArrayLike | None = None) -> float:
    """Return the root of the weighted mean squared error.

    click: 1 or 0 for each row.
    pctr: each row's predicted CTR.
    weight: each row's weight; 1 by default.
    """
    click, pctr, weight = _validate_arrays(click, pctr, weight)
    return float(np.sqrt(_compute_weighted_mean((click - pctr) ** 2, weight)))


def log_loss(click: ArrayLike, pctr: ArrayLike, weight: ArrayLike | None = None) -> float:
    """Return the mean cross entropy in nats, with `pctr` clipped to 1e-15 from 0 and 1.

    click: 1 or 0 for each row.
    pctr: each row's predicted CTR.
    weight: each row's weight; 1 by default.
    """
    click, pctr, weight = _validate_arrays(click, pctr, weight)
    pctr = np.clip(pctr, 1e-15, 1 - 1e-15)
    return _compute_weighted_mean(-click * np.log(pctr) - (1 - click) * np.log1p(-pctr), weight)
