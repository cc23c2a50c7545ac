"""The rows of one history as compact columns, with stratified bottom-k sampling.

Every request has a keyed sampling uniform. Of the clicks, the wins and the losses, the buffer keeps
those with the lowest uniforms. A stratum's sampling rate is its lowest dropped uniform. Weighted by
the inverse of that rate, totals are unbiased, and the sample is independent of when it is trimmed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rtbsim._core.jit import compile_loop
from rtbsim._core.numerics import INDEX
from rtbsim.simulation.bid_records import BID, FLOAT_FIELDS, SamplingRates

_LOSS, _WIN, _CLICK, _UNLABELED_WIN = range(4)
_UNIFORM, _WEIGHT = range(2)
_REQUIRED_COLUMNS = ("sampling_uniform", "weight")
_MIN_SPARE_ROW_COUNT = 2048
_EARLY_GROWTH_FACTOR = 8
SPARE_FRACTION = 0.25
"""The spare capacity relative to the rows kept. Rows are dropped when it has been filled."""


class Sample(NamedTuple):
    """Some rows of a `HistoryBuffer`. `click` is NaN where unknown; `weight` includes sampling."""

    indices: np.ndarray
    feature_rows: np.ndarray
    won: np.ndarray
    click: np.ndarray
    weight: np.ndarray


class HistoryBuffer:
    """Bids in time order. Features are not stored: each row has the index of its request's.

    column_names: the fields of `BID` to store, apart from `won`, `click` and `weight`.
    max_rows: the maximum number each of clicks, other wins and losses in a sample.
    rates: the initial sampling rates.
    """

    def __init__(self, column_names: Sequence[str], max_rows: int, rates: SamplingRates) -> None:
        self.column_names = (*_REQUIRED_COLUMNS, *column_names)
        self.max_rows = max_rows
        self.rates = rates
        self.row_count = 0
        self._field_indices = np.array([FLOAT_FIELDS.index(name) for name in self.column_names])
        self._values = np.empty((len(self.column_names), 0))
        self._outcomes = np.empty(0, np.uint8)
        self._feature_rows = np.empty(0, np.int32)

    @property
    def feature_rows(self) -> np.ndarray:
        """A writable view of each row's index in the feature store."""
        return self._feature_rows[: self.row_count]

    def read_column(self, name: str, indices: np.ndarray) -> np.ndarray:
        """Return a copy of the column `name` at the rows `indices`."""
        return self._values[self.column_names.index(name)].take(indices)

    def append(self, bids: np.ndarray, feature_rows: np.ndarray) -> int:
        """Append as many of the `BID` records `bids` as the capacity allows. Return their number.

        feature_rows: the index in the feature store for each of `bids`.
        """
        count = min(len(bids), len(self._outcomes) - self.row_count)
        _append_rows(
            bids[:count],
            np.ndarray((count, BID.itemsize // 8), float, bids),
            self._field_indices,
            feature_rows,
            self._values,
            self._outcomes,
            self._feature_rows,
            self.row_count,
        )
        self.row_count += count
        return count

    def update_rates(self, first_pending: int) -> None:
        """Lower the rates until they sample at most `max_rows` of each stratum.

        first_pending: the first row whose click, if it has one, may not have arrived yet.
        """
        if self.row_count > self.max_rows:
            uniforms = np.empty((3, self.row_count))
            counts = _group_uniforms(
                self._values[_UNIFORM], self._outcomes, first_pending, uniforms
            )
            rates = list(self.rates)
            for stratum, count in enumerate(counts):
                if count > self.max_rows:
                    members = uniforms[stratum, :count]
                    members.partition(self.max_rows)
                    rates[stratum] = min(rates[stratum], float(members[self.max_rows]))
            self.rates = SamplingRates(*rates)

    def drop_rows(self, first_retained: int = 0) -> None:
        """Drop the rows before `first_retained`, and those that can never be sampled again."""
        clicks, wins, losses = self.rates
        self.row_count = _drop_rows(
            self._values,
            self._outcomes,
            self._feature_rows,
            np.array([losses, wins, max(clicks, wins), wins]),
            first_retained,
            np.empty(self.row_count, np.uint32),
        )

    def reserve_spare_rows(self) -> None:
        """Grow the arrays unless they have about half of the spare capacity left."""
        count = self.row_count
        spare_count = max(int(count * SPARE_FRACTION), _MIN_SPARE_ROW_COUNT)
        if len(self._outcomes) < count + spare_count // 2:
            # Below max_rows, large steps save copies, and unwritten pages occupy no memory.
            early_capacity = min(_EARLY_GROWTH_FACTOR * count, self.max_rows * (1 + SPARE_FRACTION))
            self._reallocate(max(count + spare_count, int(early_capacity)))

    def select_sample(self, rates: SamplingRates, first_pending: int) -> Sample:
        """Return the rows that `rates` sample. From `first_pending` on, clicks are unknown."""
        dtypes = (np.int64, np.int64, bool, float, float)
        sample = Sample(*(np.empty(self.row_count, dtype) for dtype in dtypes))
        count = _select_rows(
            self._values,
            self._outcomes,
            self.feature_rows,
            np.array([rates.losses, rates.wins, rates.clicks, rates.wins]),
            first_pending,
            sample,
        )
        return Sample(*(column[:count] for column in sample))

    def clear(self) -> None:
        """Drop all rows, and release their memory."""
        self.row_count = 0
        self._reallocate(0)

    def _reallocate(self, capacity: int) -> None:
        count = self.row_count
        values = np.empty((len(self._values), capacity))
        values[:, :count] = self._values[:, :count]
        self._values = values
        self._outcomes = np.resize(self._outcomes, capacity)
        self._feature_rows = np.resize(self._feature_rows, capacity)


@compile_loop
def _append_rows(
    bids: np.ndarray,
    fields: np.ndarray,
    field_indices: np.ndarray,
    new_feature_rows: np.ndarray,
    values: np.ndarray,
    outcomes: np.ndarray,
    feature_rows: np.ndarray,
    first_row: int,
) -> None:
    """`fields` is `bids` viewed as floats, and `field_indices` its column for each of `values`."""
    for i in range(len(bids)):
        bid = bids[i]
        row = INDEX(first_row + i)
        outcome = _UNLABELED_WIN if np.isnan(bid.click) else _WIN + (bid.click == 1)
        outcomes[row] = outcome if bid.won else _LOSS
        feature_rows[row] = new_feature_rows[i]
        for j in range(len(field_indices)):
            values[j, row] = fields[i, INDEX(field_indices[j])]


@compile_loop
def _group_uniforms(
    uniforms: np.ndarray, outcomes: np.ndarray, first_pending: int, groups: np.ndarray
) -> tuple[int, int, int]:
    """Copy the uniforms of known clicks, wins and losses to `groups`. Return their counts."""
    click_count = win_count = loss_count = 0
    for i in range(groups.shape[1]):  # no branches: outcomes are unpredictable
        uniform = uniforms[i]
        outcome = outcomes[i]
        groups[0, INDEX(click_count)] = uniform
        groups[1, INDEX(win_count)] = uniform
        groups[2, INDEX(loss_count)] = uniform
        click_count += (outcome == _CLICK) & (i < first_pending)
        win_count += outcome != _LOSS
        loss_count += outcome == _LOSS
    return click_count, win_count, loss_count


@compile_loop
def _drop_rows(
    values: np.ndarray,
    outcomes: np.ndarray,
    feature_rows: np.ndarray,
    outcome_rates: np.ndarray,
    first_retained: int,
    kept: np.ndarray,
) -> int:
    """Compact the rows in place and return their number. `kept` is scratch, one entry a row."""
    count = 0
    for i in range(INDEX(first_retained), INDEX(len(kept))):
        outcome = outcomes[i]
        kept[INDEX(count)] = i
        outcomes[INDEX(count)] = outcome
        feature_rows[INDEX(count)] = feature_rows[i]
        count += values[_UNIFORM, i] < outcome_rates[outcome]
    for j in range(len(values)):
        for i in range(count):
            values[j, i] = values[j, kept[i]]
    return count


@compile_loop
def _select_rows(
    values: np.ndarray,
    outcomes: np.ndarray,
    feature_rows: np.ndarray,
    outcome_rates: np.ndarray,
    first_pending: int,
    sample: Sample,
) -> int:
    outcome_clicks = (np.nan, 0.0, 1.0, np.nan)
    count = 0
    for i in range(len(feature_rows)):
        outcome = outcomes[i]
        if i >= first_pending and outcome != _LOSS:
            outcome = np.uint8(_UNLABELED_WIN)
        rate = outcome_rates[outcome]
        row = INDEX(count)
        sample.indices[row] = i
        sample.feature_rows[row] = feature_rows[i]
        sample.won[row] = outcome != _LOSS
        sample.click[row] = outcome_clicks[outcome]
        sample.weight[row] = values[_WEIGHT, i] / rate
        count += values[_UNIFORM, i] < rate
    return count
