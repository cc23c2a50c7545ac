"""The rows of a log, indexed for weighted resampling."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from scipy.special import ndtr, ndtri

from rtbsim._core import randomness
from rtbsim._core.jit import compile_loop
from rtbsim.models.feature_table import FeatureTable
from rtbsim.traffic.block import Block
from rtbsim.traffic.calendar import HOUR_SECONDS

_ROWS_PER_STRATUM = 100
_MAX_STRATUM_COUNT = 512
_FLOOR_BAND_COUNT = 16


@dataclass(frozen=True, eq=False)
class WeightedGroups:
    """The inverse distribution function of weighted rows within each of several groups.

    order: the row indices, sorted by group.
    cumulative_weight: the running sum of the weights in that order.
    group_bounds: the cumulative weight at the start of each group, and then the total.
    guide: the position in `order` at each of `len(order)` equal steps of cumulative weight, from
        which a search takes constant expected time (a guide table; Chen and Asau, 1974).
    """

    order: np.ndarray
    cumulative_weight: np.ndarray
    group_bounds: np.ndarray
    guide: np.ndarray

    @classmethod
    def from_rows(
        cls, group: np.ndarray, weight: np.ndarray, group_count: int, *sort_keys: np.ndarray
    ) -> WeightedGroups:
        """Index rows by `group`, and within it by `sort_keys`, of which the last is primary."""
        order = np.lexsort((*sort_keys, group))
        cumulative_weight = np.cumsum(weight[order])
        group_starts = group[order].searchsorted(np.arange(group_count + 1))
        steps = np.linspace(0, cumulative_weight[-1], len(order), endpoint=False)
        guide = cumulative_weight.searchsorted(steps).astype(np.int32)
        return cls(order, cumulative_weight, np.append(0, cumulative_weight)[group_starts], guide)

    def select_rows(self, group: np.ndarray, quantile: np.ndarray) -> np.ndarray:
        """Return the row at each `quantile` of its `group` or, if that is empty, of all rows."""
        positions = np.empty(len(group), np.int64)
        _search_quantiles(
            self.cumulative_weight, self.group_bounds, self.guide, group, quantile, positions
        )
        return self.order.take(positions)

    def compute_quantiles(self, group: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return each row's mid-quantile in its group: the inverse of `select_rows`."""
        midpoint = np.empty(len(group))
        midpoint[self.order] = self.cumulative_weight - weight[self.order] / 2
        return (midpoint - self.group_bounds[group]) / np.diff(self.group_bounds)[group]


@compile_loop
def _search_quantiles(
    cumulative_weight: np.ndarray,
    group_bounds: np.ndarray,
    guide: np.ndarray,
    group: np.ndarray,
    quantile: np.ndarray,
    positions: np.ndarray,
) -> None:
    """Find the first position whose cumulative weight reaches each `quantile` of its `group`."""
    last = len(cumulative_weight) - 1
    total = cumulative_weight[last]
    for i in range(len(positions)):
        lower = group_bounds[group[i]]
        upper = group_bounds[group[i] + 1]
        target = lower + quantile[i] * (upper - lower) if upper > lower else quantile[i] * total
        # Starting one step early makes the search independent of the rounding of the step.
        position = guide[min(max(int(target / total * len(guide)) - 1, 0), last)]
        while position < last and cumulative_weight[position] < target:
            position += 1
        positions[i] = position


@dataclass(frozen=True, eq=False)
class PriceStrata:
    """Logged prices, in strata of rows with a similar floor and a similar expected price.

    A request takes the price and floor of a donor row from its stratum (predictive mean matching;
    Little, 1988). Prices keep their empirical distribution, point masses included, and their
    dependence on the features, while a model cannot memorize the price of a row.

    normal_scores: for each row, the score at which `draw_prices` returns its own price.
    """

    price: np.ndarray
    floor: np.ndarray
    stratum: np.ndarray
    groups: WeightedGroups
    normal_scores: np.ndarray

    @classmethod
    def from_rows(
        cls, price: np.ndarray, floor: np.ndarray, expected_price: np.ndarray, weight: np.ndarray
    ) -> PriceStrata:
        """Stratify rows by `floor`, and then by the rank of `expected_price`."""
        row_count = len(price)
        single_group = np.zeros(row_count, int)
        band = np.sort(floor).searchsorted(floor) * _FLOOR_BAND_COUNT // row_count
        ranking = WeightedGroups.from_rows(single_group, weight, 1, expected_price, band)
        quantile = ranking.compute_quantiles(single_group, weight)
        count = int(np.clip(row_count // _ROWS_PER_STRATUM, 1, _MAX_STRATUM_COUNT))
        _, stratum = np.unique(band * count + (quantile * count).astype(int), return_inverse=True)
        key = randomness.derive_key(0, "equal prices")
        tie_breaks = randomness.draw_uniforms(key, 0, row_count)
        stratum_count = int(stratum.max()) + 1
        groups = WeightedGroups.from_rows(stratum, weight, stratum_count, tie_breaks, price)
        scores = ndtri(np.clip(groups.compute_quantiles(stratum, weight), 1e-4, 1 - 1e-4))
        return cls(price, floor, stratum, groups, scores)

    def compute_mean_log_prices(self) -> np.ndarray:
        """Return each stratum's mean log of the larger of price and floor, where that is not 0."""
        amounts = np.maximum(self.price, self.floor)
        is_positive = amounts > 0
        weight = np.empty(len(amounts))
        weight[self.groups.order] = np.diff(self.groups.cumulative_weight, prepend=0)
        weight *= is_positive
        sums = np.bincount(self.stratum, weight * np.log(np.where(is_positive, amounts, 1)))
        return sums / np.maximum(np.bincount(self.stratum, weight), 1e-300)

    def draw_prices(self, rows: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the price and floor at the standard normal `scores` in the strata of `rows`."""
        donors = self.groups.select_rows(self.stratum[rows], ndtr(scores.astype(float)))
        return self.price[donors], self.floor[donors]


@dataclass(frozen=True, eq=False)
class RequestPool:
    """The logged rows from which fitted traffic draws its requests.

    features: the columns that bidders observe.
    covariates: standardized variables × rows. The first is the features' term of the click logit.
    weight: the sampling weight of each row.
    hour_groups: the rows, grouped by their hour in the traffic's cycle.
    prices: the price distribution of each row.
    price_effect_sign: 1 if the CTR rises with the price given the features, and otherwise -1.
    """

    features: pl.DataFrame
    covariates: np.ndarray
    weight: np.ndarray
    hour_groups: WeightedGroups
    prices: PriceStrata
    price_effect_sign: float

    @cached_property
    def feature_table(self) -> FeatureTable:
        """`features`, encoded once for all runs in this process."""
        return FeatureTable.from_frame(self.features)

    def __getstate__(self) -> dict[str, object]:
        """Omit `feature_table`, whose vocabularies are specific to the runs of a process."""
        return {name: value for name, value in vars(self).items() if name != "feature_table"}

    def draw_rows(self, time: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """Return, for each `time`, the index of a row from the same hour of the cycle."""
        hour_count = len(self.hour_groups.group_bounds) - 1
        hour = time.astype(np.int64) // HOUR_SECONDS % hour_count
        return self.hour_groups.select_rows(hour, uniforms)


@dataclass(eq=False, kw_only=True)
class ResampledBlock(Block):
    """A block with the features of the rows `pool_rows` of `pool`, which are gathered on demand."""

    pool: RequestPool
    pool_rows: np.ndarray

    @cached_property
    def feature_table(self) -> FeatureTable:
        """The features as arrays, with the category codes of the pool."""
        return self.pool.feature_table.take(self.pool_rows)

    @cached_property
    def log_price_shift(self) -> np.ndarray:
        """The features' term in the log of the price to beat, up to a constant."""
        prices = self.pool.prices
        return prices.compute_mean_log_prices()[prices.stratum[self.pool_rows]]

    @cached_property
    def _source_rows(self) -> pl.DataFrame:
        return self.pool.features[self.pool_rows]
