"""The factors from which candidate terms are formed, and their values on a sample of rows."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rtbsim._core.numerics import F32
from rtbsim.models.array_log import ArrayLog
from rtbsim.models.encoding import Encoder
from rtbsim.models.objectives import CrossEntropy
from rtbsim.models.recommended.terms import Factor, Term, get_numeric_feature
from rtbsim.models.training_data import Rows

MAX_CATEGORIES = 16
MIN_CATEGORY_CLICKS = 20
_CLIP_QUANTILES = np.array([0.002, 0.998])
_STEP_QUANTILES = np.arange(1, 8) / 8
_HINGE_QUANTILES = np.array([0.15, 0.5, 0.85])
_MIN_STD = 1e-3


class TermColumns(NamedTuple):
    """Some `terms`, and their float32 `values` as terms × rows."""

    terms: list[Term]
    values: np.ndarray


def list_category_factors(encoder: Encoder, expected_clicks: np.ndarray) -> list[Factor]:
    """Return the indicators of the categories and tags that split the clicks most evenly.

    expected_clicks: the total for each of the columns of `encoder`.
    """
    balance = np.minimum(expected_clicks, expected_clicks[0] - expected_clicks)
    ranked = []
    for name, columns in encoder.get_category_slices().items():
        indices = np.flatnonzero(balance[columns] >= MIN_CATEGORY_CLICKS).tolist()
        labels = encoder.categories[name]
        if len(labels) == 2 and encoder.feature_types.get(name) != "tags":
            indices = indices[-1:]  # the other indicator is its complement
        if name != "ad":  # an ad has its own slopes already
            ranked += [(-balance[columns][index], name, labels[index]) for index in indices]
    return [
        Factor(name, "category", category=label)
        for _, name, label in sorted(ranked)[:MAX_CATEGORIES]
    ]


def list_numeric_factors(log: ArrayLog, encoder: Encoder, index: int) -> list[Factor]:
    """Return the factors of the numeric feature `index` of `encoder`, at quantiles of `log`."""
    name = encoder.numeric_features[index]
    values = np.sort(get_numeric_feature(log, name))
    values = values[~np.isnan(values)]
    if not len(values):
        return []

    def get_quantiles(fractions: np.ndarray) -> list[float]:
        return values[(fractions * len(values)).astype(int)].tolist()

    low, high = get_quantiles(_CLIP_QUANTILES)
    # Raw values may lose their differences in single precision.
    center = float(encoder.mean[index])
    linear = Factor(name, "linear", low, high, center=center, scale=float(encoder.scale[index]))
    if not ((values > low) & (values < high)).any():
        return [linear]
    steps = [Factor(name, "step", knot) for knot in get_quantiles(_STEP_QUANTILES)]
    knots = [knot for knot in get_quantiles(_HINGE_QUANTILES) if knot > low]
    hinges = [replace(linear, form="hinge", low=knot) for knot in knots]
    return list(dict.fromkeys([linear, *steps, *hinges]))


def standardize_factors(
    factors: list[Factor], log: ArrayLog, crosses_tags: bool, weight: np.ndarray
) -> TermColumns:
    """Return those of `factors` that vary on `log`, with mean 0 and variance 1 under `weight`.

    Their products are then nearly uncorrelated with the linear terms, as screening assumes.
    """
    weight = weight / weight.sum()
    terms: list[Term] = []
    values = np.empty((len(factors), len(log)), F32)
    for factor in factors:
        column = values[len(terms)]
        factor.fill_values(log, crosses_tags, column)
        mean = float((column * weight).sum())
        if (std := math.sqrt(((column - mean) ** 2 * weight).sum())) > _MIN_STD:
            center = factor.center + factor.scale * mean
            standardized = replace(factor, center=center, scale=factor.scale * std)
            standardized.fill_values(log, crosses_tags, column)  # a null number stays 0
            terms.append((standardized,))
    return TermColumns(terms, values[: len(terms)])


def refine_step(
    step: Factor, log: ArrayLog, rows: Rows, logit: np.ndarray, slope: np.ndarray
) -> Factor:
    """Return `step` with the knot that minimises the cross entropy, at fixed coefficients.

    logit: each row's logit with the current knot.
    slope: the derivative of each row's logit with respect to the value of `step`.
    """
    values = get_numeric_feature(log, step.feature)
    height = slope / step.scale
    lower_logit = logit - height * (values > step.low)
    loss = CrossEntropy().compute_loss
    gain = rows.weight * (loss(lower_logit + height, rows) - loss(lower_logit, rows))
    is_known = ~np.isnan(values)
    knots, indices = np.unique(values[is_known], return_inverse=True)
    total_gain = np.bincount(indices, gain[is_known]).cumsum()
    return replace(step, low=float(knots[total_gain[:-1].argmax()]))
