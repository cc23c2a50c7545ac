"""The compiled loops of `Encoder`, each over one feature."""

import math

import numpy as np

from rtbsim._core.jit import compile_inline, compile_loop
from rtbsim._core.numerics import U64, unsigned_range

_LANE_COUNT = 256


def compute_moments(values: np.ndarray) -> tuple[float, float]:
    """Return the mean and the standard deviation of `values`, ignoring NaN and infinity."""
    lanes = np.zeros((3, _LANE_COUNT))
    origin = _accumulate_moments(values, lanes)
    count, total, total_squares = lanes.sum(axis=1).tolist()
    mean = total / max(count, 1)
    return origin + mean, math.sqrt(abs(total_squares / max(count, 1) - mean * mean))


@compile_loop
def _accumulate_moments(values: np.ndarray, lanes: np.ndarray) -> float:
    """Add the powers 0 to 2 of `values` − origin to the rows of `lanes`, and return the origin.

    The origin is the first value, so that a large mean causes no cancellation.
    """
    origin = 0.0
    for i in range(len(values)):
        if math.isfinite(values[i]):
            origin = np.float64(values[i])
            break
    for start in range(0, len(values), _LANE_COUNT):
        for lane in range(min(_LANE_COUNT, len(values) - start)):
            difference = values[U64(start + lane)] - origin
            is_null = not math.isfinite(difference)
            difference = 0.0 if is_null else difference
            lanes[0, lane] += 0.0 if is_null else 1.0
            lanes[1, lane] += difference
            lanes[2, lane] += difference * difference
    return origin


@compile_inline
def _standardize_value(value: float, mean: float, inverse_std: float) -> float:
    return 0.0 if math.isnan(value) else (value - mean) * inverse_std


@compile_loop
def fill_standardized(values: np.ndarray, mean: float, inverse_std: float, out: np.ndarray) -> bool:
    """Write the standardised `values` to `out`, and return whether any is infinite."""
    has_infinity = False
    for i in range(len(out)):
        has_infinity |= math.isinf(values[i])
        out[i] = _standardize_value(values[i], mean, inverse_std)
    return has_infinity


@compile_loop
def add_numeric_terms(
    values: np.ndarray, mean: float, inverse_std: float, slope: float, out: np.ndarray
) -> bool:
    """Add `slope` × the standardised `values` to `out`, and return whether any is infinite."""
    has_infinity = False
    for i in range(len(out)):
        has_infinity |= math.isinf(values[i])
        out[i] += slope * _standardize_value(values[i], mean, inverse_std)
    return has_infinity


@compile_loop
def add_category_terms(
    offsets: np.ndarray,
    codes: np.ndarray,
    indices: np.ndarray,
    coefficients: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add `coefficients[indices[code]]` to `out` for each code of a row, if its index is not −1.

    offsets: the start of each row's codes, or an empty array for one code a row.
    """
    if not len(offsets):
        for i in range(len(out)):
            index = indices[np.uint32(codes[i])]
            out[i] += coefficients[U64(max(index, 0))] * (index >= 0)
        return
    for i in range(len(out)):
        total = out[i]
        for k in unsigned_range(offsets[i], offsets[i + 1]):
            index = indices[np.uint32(codes[k])]
            total += coefficients[U64(max(index, 0))] * (index >= 0)
        out[i] = total


@compile_loop
def append_entries(
    offsets: np.ndarray,
    codes: np.ndarray,
    indices: np.ndarray,
    first_column: int,
    cursors: np.ndarray,
    columns: np.ndarray,
) -> None:
    """Write `first_column` + `indices[code]` to `columns` at each row's cursor, and advance it.

    A code whose index is −1 is skipped. With an empty `columns`, the entries are only counted.

    offsets: the start of each row's codes, or an empty array for one code a row.
    """
    if not len(offsets):
        for i in range(len(cursors)):
            cursors[i] = _append_entry(
                indices[np.uint32(codes[i])], first_column, cursors[i], columns
            )
        return
    for i in range(len(cursors)):
        cursor = cursors[i]
        for k in unsigned_range(offsets[i], offsets[i + 1]):
            cursor = _append_entry(indices[np.uint32(codes[k])], first_column, cursor, columns)
        cursors[i] = cursor


@compile_inline
def _append_entry(index: int, first_column: int, cursor: int, columns: np.ndarray) -> int:
    if len(columns) and index >= 0:
        columns[U64(cursor)] = first_column + index
    return cursor + (index >= 0)


@compile_loop
def append_slope_entries(
    ad_indices: np.ndarray,
    numeric: np.ndarray,
    scale: float,
    first_column: int,
    cursors: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    """Write `scale` × `numeric` at each row's cursor, in the columns of its ad, unless it is −1."""
    for i in range(len(cursors)):
        if ad_indices[i] >= 0:
            for j in range(len(numeric)):
                columns[U64(cursors[i] + j)] = first_column + ad_indices[i] * len(numeric) + j
                values[U64(cursors[i] + j)] = scale * numeric[j, i]
