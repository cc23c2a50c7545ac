"""The bid scale that spends a budget (Ren et al., CIKM 2016)."""

from dataclasses import replace

import numpy as np

from rtbsim.models.arrays import compute_dot
from rtbsim.models.censoring import read_numeric_column, read_weights
from rtbsim.models.training_data import Rows


def build_auction_rows(rows: Rows) -> Rows:
    """Return a row for every auction of the log of `rows`, won or lost. Its `click` is unknown.

    A missing position or click value is the mean of `rows`.
    """
    log = rows.prices.log
    total_weight = rows.weight.sum()
    mean_position = compute_dot(rows.weight, rows.position) / total_weight
    mean_click_value = compute_dot(rows.weight, rows.click_value) / total_weight
    return Rows(
        click=np.full(len(log), np.nan),
        weight=read_weights(log),
        position=read_numeric_column(log, "position", mean_position),
        logged_click_value=read_numeric_column(log, "click_value", mean_click_value),
        prices=replace(rows.prices, impressions=log, fixed_model=rows.prices.model),
    )


def solve_bid_scale(pctr: np.ndarray, rows: Rows, budget: float) -> float:
    """Return the φ = 1/(1 + μ) at which bids of φ·v·pCTR are expected to spend `budget`, or 1.

    The budget covers all auctions of the log, of which `rows` are treated as a sample.
    """
    bids = rows.click_value * pctr
    auction_counts = rows.weight * (read_weights(rows.prices.log).sum() / rows.weight.sum())

    def compute_excess_spend(scale: float) -> float:
        cost = rows.position * rows.landscape.expected_cost(scale * bids)
        return compute_dot(auction_counts, cost) - budget

    if compute_excess_spend(1.0) <= 0:
        return 1.0
    if compute_excess_spend(0.0) >= 0:
        return 0.0
    from scipy.optimize import brentq

    return float(brentq(compute_excess_spend, 0.0, 1.0, xtol=1e-15, rtol=1e-6))
