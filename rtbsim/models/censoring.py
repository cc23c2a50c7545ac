"""Validated arrays from a log's role columns, and each row's bound on the price to beat."""

from typing import NamedTuple

import numpy as np
import polars as pl

from rtbsim._core.jit import compile_loop
from rtbsim._core.numerics import select_value
from rtbsim.errors import InputError
from rtbsim.models.array_log import ArrayLog, Log
from rtbsim.models.arrays import require_kernel_array


def read_numeric_column(log: Log, name: str, default: float, high: float = np.inf) -> np.ndarray:
    """Return the role `name` as float64, with `default` where it is null or absent.

    The array may be the log's own, so it must not be modified.

    high: the maximum value in a frame; the minimum is 0.
    """
    if isinstance(log, ArrayLog):
        if (column := log.roles.get(name)) is None:
            return np.full(len(log), default)
        values = require_kernel_array(column, float)
        has_nulls = not np.isnan(default) and np.isnan(values.min(initial=0.0))
        return np.where(np.isnan(values), default, values) if has_nulls else values
    if name not in log.columns:
        return np.full(log.height, default)
    series = log[name]
    if not (series.dtype.is_numeric() or series.dtype in (pl.Boolean, pl.Null)):
        raise InputError(f"the log's `{name}` must hold numbers, not {series.dtype}")
    series = series.cast(pl.Float64)
    values = series.to_numpy(writable=True)
    is_valid = (values >= 0) & (values <= min(high, np.finfo(float).max))
    if np.count_nonzero(is_valid) + series.null_count() < len(values):
        row = int(np.argmax(~is_valid & series.is_not_null().to_numpy()))
        valid_range = "finite and at least 0" if high == np.inf else f"from 0 to {high:g}"
        raise InputError(
            f"the log's `{name}` must be {valid_range}, but row {row} has {values[row]}"
        )
    has_nulls = series.has_nulls() and not np.isnan(default)
    return series.fill_null(default).to_numpy(writable=True) if has_nulls else values


def read_flag_column(log: Log, name: str, default: bool) -> np.ndarray:
    """Return the Boolean role `name`, with `default` where it is null or absent."""
    if isinstance(log, ArrayLog):
        column = log.roles.get(name)
        return np.full(len(log), default) if column is None else require_kernel_array(column, bool)
    if name not in log.columns:
        return np.full(log.height, default)
    return log[name].cast(pl.Boolean).fill_null(default).to_numpy(writable=True)


def read_weights(log: Log) -> np.ndarray:
    """Return the number of requests that each row represents."""
    return read_numeric_column(log, "weight", 1.0)


class Bounds(NamedTuple):
    """The price to beat is `price` (side 0), above it (side 1) or below it (side −1).

    A row that gives no information has weight 0.
    """

    price: np.ndarray
    side: np.ndarray
    weight: np.ndarray

    def take(self, indices: np.ndarray) -> Bounds:
        """Return the rows `indices`."""
        return Bounds(*(column.take(indices) for column in self))


def compute_price_bounds(log: Log) -> Bounds:
    """Return exact prices for second-price wins and disclosed losses; else bounds at the bid."""
    bounds = Bounds(np.empty(len(log)), np.empty(len(log), np.int8), np.empty(len(log)))
    _fill_price_bounds(
        read_numeric_column(log, "price", np.nan),
        read_numeric_column(log, "bid", np.nan),
        read_weights(log),
        read_flag_column(log, "won", True),
        read_flag_column(log, "first_price", False),
        read_flag_column(log, "explored", False),
        bounds,
    )
    return bounds


# Booleans are combined without branches, which would be mispredicted on wins and losses.
@compile_loop
def _fill_price_bounds(
    price: np.ndarray,
    bid: np.ndarray,
    weight: np.ndarray,
    won: np.ndarray,
    is_first_price: np.ndarray,
    is_explored: np.ndarray,
    out: Bounds,
) -> None:
    out_price, out_side, out_weight = out
    for i in range(len(price)):
        is_hidden = np.isnan(price[i])
        is_above = is_hidden & ~won[i]
        is_below = won[i] & (is_hidden | is_first_price[i])
        bound = select_value(is_hidden, bid[i], price[i])
        is_informative = ((bound > 0) | ((bound == 0) & ~is_above)) & ~is_explored[i]
        out_price[i] = select_value(is_informative, bound, 0.0)
        out_side[i] = np.int8(is_above) - np.int8(is_below)
        out_weight[i] = select_value(is_informative, weight[i], 0.0)
