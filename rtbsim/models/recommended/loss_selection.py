"""The test of whether the profit-aware loss would improve on a cross-entropy fit."""

from dataclasses import replace

import numpy as np

from rtbsim.models.array_log import Log
from rtbsim.models.arrays import compute_dot
from rtbsim.models.censoring import compute_price_bounds, read_flag_column
from rtbsim.models.linear import Linear
from rtbsim.models.objectives import ExpectedUtility, measure_misspecification
from rtbsim.models.recommended.term_search import MIN_CLICKS
from rtbsim.models.training_data import select_training_rows

_MIN_EXACT_PRICES = 100
_NULL_SPREAD = 8.0
"""The statistic of a correct model varies more with fewer columns; this margin covers that."""


def is_misspecified_near_prices(model: Linear, log: Log) -> bool:
    """Return whether the optimum of `EU` differs significantly from `model`, a CE fit to `log`.

    Both losses are consistent for a correct model, and `EU` then only adds variance. The result is
    False without second prices, since `EU` is the profit of a truthful bid.
    """
    if model.clicks < MIN_CLICKS or read_flag_column(log, "first_price", False).any():
        return False
    bounds = compute_price_bounds(log)
    if np.count_nonzero((bounds.side == 0) & (bounds.weight > 0)) < _MIN_EXACT_PRICES:
        return False
    assert model.encoder is not None
    impressions, rows = select_training_rows(log, landscape="conditional")
    design = model.encoder.build_design(impressions)
    rows = replace(rows, prices=replace(rows.prices, encoding=(model.encoder, design)))
    pctr, weight = ExpectedUtility().evaluate_weights(design.multiply(model.theta), rows)
    expected_clicks = rows.weight * rows.position * pctr
    mean_weight = compute_dot(weight, expected_clicks) / float(expected_clicks.sum())
    if mean_weight < np.finfo(weight.dtype).tiny ** 0.5:
        return False
    factor = measure_misspecification(design, rows, pctr, weight / mean_weight - 1)
    return factor > 1 + _NULL_SPREAD / design.width
