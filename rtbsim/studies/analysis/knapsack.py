"""The purchases available to a bidder, as the items of a fractional knapsack."""

from typing import NamedTuple

import numpy as np

from rtbsim.auction import PricingRule

_MIN_ROWS_PER_BAND = 4000
_MAX_BAND_COUNT = 24


class Opportunities(NamedTuple):
    """Requests. Slot k yields `value` × its position effect to a bid above `scores[:, k]`."""

    value: np.ndarray
    scores: np.ndarray
    weight: np.ndarray
    period: np.ndarray

    def select_rows(self, indices: np.ndarray) -> Opportunities:
        """Return the requests at `indices`."""
        return Opportunities(*(column.take(indices, axis=0) for column in self))


class Items(NamedTuple):
    """Incremental purchases. A bidder that pays up to `unit_cost` per unit of value makes one."""

    unit_cost: np.ndarray
    value: np.ndarray
    cost: np.ndarray
    period: np.ndarray

    def select_rows(self, indices: np.ndarray) -> Items:
        """Return the items at `indices`."""
        return Items(*(column[indices] for column in self))


def create_items(opportunities: Opportunities, slots: np.ndarray, pricing: PricingRule) -> Items:
    """Return the purchases that `opportunities` offer for the position effects `slots`."""
    if pricing.pays_own_bid and len(opportunities.value):
        return _create_shaded_items(opportunities, slots)
    return _create_slot_items(opportunities, slots, pricing)


def _create_slot_items(
    opportunities: Opportunities, slots: np.ndarray, pricing: PricingRule
) -> Items:
    """Return an item for each move to a better slot, for a rule whose prices the rivals set.

    If the winner pays its externality, each gain in position effect costs the displaced score.
    Otherwise the items follow the lower convex hull of (position effect, payment), which is the LP
    relaxation of the multiple-choice knapsack.
    """
    # Worst slot first. Of slots with equal position effects, only the cheapest is kept.
    slot_indices = np.flatnonzero(np.diff(slots, append=0) < 0)[::-1]
    effects = np.append(0, slots[slot_indices])
    if pricing.pays_externality or len(slot_indices) == 1:
        marginal_price = opportunities.scores.T[slot_indices]
    else:
        payments = pricing.compute_slot_payments(opportunities.scores, slots).T[slot_indices]
        marginal_price = _compute_hull_slopes(effects, payments)
    exposure = np.diff(effects)[:, None] * opportunities.weight
    return Items(
        (marginal_price / opportunities.value).ravel(),
        (exposure * opportunities.value).ravel(),
        (exposure * marginal_price).ravel(),
        np.tile(opportunities.period, len(slot_indices)),
    )


def _compute_hull_slopes(effects: np.ndarray, payments: np.ndarray) -> np.ndarray:
    """Return the slope of the lower convex hull between consecutive `effects`, which start at 0.

    payments: slots × requests, for `effects[1:]`.
    """
    slopes = np.zeros(payments.shape)
    payments = np.vstack([np.zeros(payments.shape[1]), payments])
    for start in range(len(slopes)):
        widths = effects[start + 1 :, None] - effects[start]
        chords = (payments[start + 1 :] - payments[start]) / widths
        slopes[start:] = np.maximum(slopes[start:], np.minimum.accumulate(chords[::-1])[::-1])
    return slopes


def _create_shaded_items(opportunities: Opportunities, slots: np.ndarray) -> Items:
    """Return an item for each raise of a first-price bid shaded on the run's own bid landscape.

    Requests in one value bin share a bid. Their landscape is the distribution of the competing
    scores over a band of bins, so it reflects how prices vary with the bidder's pCTR, but not any
    single price. The value and cost of an item are summed over the actual requests.
    """
    value_bin = _select_quantiles(opportunities.value).searchsorted(opportunities.value)
    row_count = len(value_bin)
    band_count = np.clip(row_count // _MIN_ROWS_PER_BAND, 1, _MAX_BAND_COUNT)
    bin_sizes = np.bincount(value_bin)
    middle_ranks = np.cumsum(bin_sizes) - bin_sizes / 2
    band = (middle_ranks * band_count // row_count).astype(np.int16)[value_bin]
    order = np.argsort(band, kind="stable")
    items_by_band = [
        _create_band_items(opportunities.select_rows(rows), value_bin[rows], slots)
        for rows in np.split(order, np.flatnonzero(np.diff(band[order])) + 1)
    ]
    return Items(*map(np.concatenate, zip(*items_by_band, strict=True)))


def _select_quantiles(values: np.ndarray) -> np.ndarray:
    """Return about 150 distinct quantiles, denser in both tails, that include the maximum."""
    fractions = np.append(1 / (1 + np.exp(-np.sinh(np.linspace(-3, 3, 150)))), 1)
    return np.unique(np.sort(values, axis=None)[(fractions * (values.size - 1)).astype(np.intp)])


def _create_band_items(
    opportunities: Opportunities, value_bin: np.ndarray, slots: np.ndarray
) -> Items:
    """Return an item for each period, value bin and vertex of the band's convex cost curve."""
    from scipy.optimize import isotonic_regression

    bids = _select_quantiles(opportunities.scores)
    winning_bid_index = bids.searchsorted(opportunities.scores)
    exposure = opportunities.weight[:, None] * -np.diff(slots, append=0)
    exposure_gain = np.bincount(winning_bid_index.ravel(), exposure.ravel(), len(bids))
    gaining = np.flatnonzero(exposure_gain)
    cost_increase = np.diff((bids * np.cumsum(exposure_gain))[gaining], prepend=0)
    hull = isotonic_regression(
        cost_increase / exposure_gain[gaining], weights=exposure_gain[gaining]
    )
    vertices = gaining[hull.blocks[1:] - 1]
    marginal_price = hull.x[hull.blocks[:-1]]

    bin_count = int(value_bin.max()) + 1
    cells, cell_index = np.unique(opportunities.period * bin_count + value_bin, return_inverse=True)
    vertex_index = np.minimum(vertices.searchsorted(winning_bid_index), len(vertices) - 1)
    item_index = (cell_index[:, None] * len(vertices) + vertex_index).ravel()

    def sum_by_item(amounts: np.ndarray) -> np.ndarray:
        totals = np.bincount(item_index, amounts.ravel(), len(cells) * len(vertices))
        return totals.reshape(len(cells), -1)

    total_value = np.bincount(cell_index, opportunities.value * opportunities.weight)
    mean_value = total_value / np.bincount(cell_index, opportunities.weight)
    return Items(
        (marginal_price / mean_value[:, None]).ravel(),
        sum_by_item(exposure * opportunities.value[:, None]).ravel(),
        np.diff(sum_by_item(exposure).cumsum(axis=1) * bids[vertices], prepend=0).ravel(),
        np.repeat(cells // bin_count, len(vertices)),
    )


def solve_knapsack(
    items: Items, total_budget: float, period_budgets: np.ndarray | None, limit: float | None
) -> tuple[Items, np.ndarray]:
    """Return `items` in order of unit cost, and the fraction of each that the optimum buys.

    limit: the maximum average cost of a unit of value.

    Periods nest within the total, and both `total_budget` and `limit` only set a maximum unit cost,
    so the greedy order is optimal.
    """
    items = items.select_rows(np.argsort(items.unit_cost))
    fractions = np.ones(len(items.cost))
    if period_budgets is not None:
        order = np.argsort(items.period, kind="stable")
        cost = items.cost[order]
        period = items.period[order]
        prior_cost = np.cumsum(cost) - cost
        prior_cost -= prior_cost[period.searchsorted(period)]
        fractions[order] = _compute_affordable_fraction(cost, period_budgets[period] - prior_cost)
    if total_budget < np.inf:
        cost = items.cost * fractions
        fractions *= _compute_affordable_fraction(cost, total_budget - (np.cumsum(cost) - cost))
    if limit is not None:
        excess = (items.cost - limit * items.value) * fractions
        cumulative_excess = np.cumsum(excess)
        feasible = np.flatnonzero(cumulative_excess <= 0)
        marginal_index = feasible[-1] + 1 if len(feasible) else 0
        if marginal_index < len(fractions):
            fractions[marginal_index] *= (
                1 - cumulative_excess[marginal_index] / excess[marginal_index]
            )
            fractions[marginal_index + 1 :] = 0
    return items, fractions


def _compute_affordable_fraction(cost: np.ndarray, remaining: np.ndarray) -> np.ndarray:
    """Return the fraction of each `cost` within its `remaining` budget; 1 if the cost is 0."""
    return np.divide(np.clip(remaining, 0, cost), cost, out=np.ones(len(cost)), where=cost > 0)
