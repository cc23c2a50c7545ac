"""The bid that maximises a sample's profit, as a function of the request's expected value.

All amounts are relative to each request's price level. Requests with different levels and values
then share one distribution of prices, and the whole sample informs every bid. What that leaves
out is recovered by a separate distribution for each cell of similar requests, and cross-validation
selects the number of cells.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from rtbsim.auction import AuctionRules

_BID_QUANTILES = ndtr(np.linspace(-4, 4.5, 200))
_VALUE_COUNT = 500
_RANK_COUNT = 24
_SHAPES = ((1, 1, 1), (4, 1, 1), (1, 4, 1), (4, 4, 1), (8, 1, 1), (6, 6, 1), (1, 1, 8), (3, 3, 6))
"""The candidate numbers of cells along each of `Contexts.axes`. They divide `_RANK_COUNT`."""

type _Shape = tuple[int, ...]


class Contexts(NamedTuple):
    """What a bid may depend on, for each request.

    value: the click value × the mean CTR, relative to `level`.
    level: the price level, in currency units.
    axes: the mean CTR, `level` and the relative floor, by which requests form cells.
    """

    value: np.ndarray
    level: np.ndarray
    axes: np.ndarray


class _Outcomes(NamedTuple):
    """Requests × slots: the first bid that wins each slot, and what it adds to the slot below."""

    bid_index: np.ndarray
    exposure: np.ndarray
    clicks: np.ndarray  # in multiples of the mean CTR
    payment: np.ndarray  # unless the winner pays its own bid


class BidTable:
    """The best relative bid for each cell and relative value, fitted to a sample.

    scores: requests × slots, the scores to beat, relative to the level.
    lift: the true CTR divided by its mean given the features.
    weight: the number of requests that each row represents.
    """

    def __init__(
        self,
        rules: AuctionRules,
        contexts: Contexts,
        scores: np.ndarray,
        lift: np.ndarray,
        weight: np.ndarray,
    ) -> None:
        self._pays_own_bid = rules.pricing.pays_own_bid
        quantiles = np.quantile(scores[scores > 0], _BID_QUANTILES, method="inverted_cdf")
        # The first bid is no bid, and each other one just beats its score.
        self._bids = np.append([-1.0, 0.0], np.unique(quantiles) * (1 + 1e-6))
        self._log_values = np.linspace(
            math.log(self._bids[2]) - 2, math.log(self._bids[-1]) + 4, _VALUE_COUNT
        )
        levels = np.arange(1, _RANK_COUNT) / _RANK_COUNT
        # Cells hold equal shares of the value, so they are finest where the profit is.
        importance = (weight * contexts.value * contexts.level)[::3] + 1e-300
        self._rank_edges = [
            np.quantile(values[::3], levels, weights=importance, method="inverted_cdf")
            for values in contexts.axes
        ]
        slots = np.array(rules.slots)
        exposure = weight[:, None] * -np.diff(slots, append=0)
        payments = rules.pricing.compute_slot_payments(scores, slots)
        outcomes = _Outcomes(
            bid_index=self._bids.searchsorted(scores),
            exposure=exposure,
            clicks=exposure * lift[:, None],
            payment=weight[:, None] * -np.diff(payments, append=0),
        )
        ranks = self._compute_ranks(contexts)
        value_indices = self._locate_values(contexts.value)
        is_varying = np.ptp(ranks, axis=1) > 0
        folds = np.arange(len(weight)) % 2
        profits: dict[_Shape, float] = {}
        for shape in _SHAPES:
            shape = tuple(np.where(is_varying, shape, 1).tolist())
            if shape not in profits:
                cell_count = math.prod(shape)
                cells = _assign_cells(ranks, shape)
                tables = self._optimise_bids(outcomes, cells + folds * cell_count, 2 * cell_count)
                held_out_bids = self._bids[tables[cells + (1 - folds) * cell_count, value_indices]]
                profits[shape] = self._compute_profit(outcomes, contexts, scores, held_out_bids)
        self._shape = max(profits, key=profits.__getitem__)
        cells = _assign_cells(ranks, self._shape)
        self._table = self._optimise_bids(outcomes, cells, math.prod(self._shape))
        # At second price, the value itself is the best bid if the price says nothing of the CTR.
        truthful_profit = self._compute_profit(outcomes, contexts, scores, contexts.value)
        self._is_truthful = truthful_profit >= profits[self._shape] and not self._pays_own_bid

    def compute_bids(self, contexts: Contexts) -> np.ndarray:
        """Return the bid on each request, in currency units."""
        if self._is_truthful:
            return contexts.value * contexts.level
        cells = _assign_cells(self._compute_ranks(contexts), self._shape)
        bids = self._bids[self._table[cells, self._locate_values(contexts.value)]]
        # One more billionth beats a score that was rounded to billionths, or is 0.
        return np.where((bids >= 0) & (contexts.value > 0), bids * contexts.level + 1e-9, 0.0)

    def _compute_ranks(self, contexts: Contexts) -> np.ndarray:
        pairs = zip(self._rank_edges, contexts.axes, strict=True)
        return np.array([edges.searchsorted(values) for edges, values in pairs])

    def _locate_values(self, value: np.ndarray) -> np.ndarray:
        first, second = self._log_values[:2]
        positions = (np.log(np.maximum(value, 1e-300)) - first) / (second - first)
        return np.rint(positions.clip(0, _VALUE_COUNT - 1)).astype(int)

    def _optimise_bids(self, outcomes: _Outcomes, cells: np.ndarray, cell_count: int) -> np.ndarray:
        """Return the index of the best bid, as cells × values."""
        width = len(self._bids) + 1  # the last column holds the scores that no bid beats
        indices = (cells[:, None] * width + outcomes.bid_index).ravel()

        def accumulate(amounts: np.ndarray) -> np.ndarray:
            sums = np.bincount(indices, amounts.ravel(), cell_count * width)
            return sums.reshape(cell_count, width)[:, :-1].cumsum(axis=1)

        if self._pays_own_bid:
            costs = accumulate(outcomes.exposure) * self._bids
        else:
            costs = accumulate(outcomes.payment)
        values = np.exp(self._log_values)[:, None]
        pairs = zip(accumulate(outcomes.clicks), costs, strict=True)
        return np.array([(values * clicks - cost).argmax(axis=1) for clicks, cost in pairs])

    def _compute_profit(
        self, outcomes: _Outcomes, contexts: Contexts, scores: np.ndarray, bids: np.ndarray
    ) -> float:
        cost = outcomes.exposure * bids[:, None] if self._pays_own_bid else outcomes.payment
        profit = (outcomes.clicks * contexts.value[:, None] - cost) * (bids[:, None] >= scores)
        return float(contexts.level @ profit.sum(axis=1))


def _assign_cells(ranks: np.ndarray, shape: _Shape) -> np.ndarray:
    return np.ravel_multi_index(tuple(ranks * np.array(shape)[:, None] // _RANK_COUNT), shape)
