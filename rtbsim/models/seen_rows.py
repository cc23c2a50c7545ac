"""The record of the rows that an online model has learnt, by which it finds the new ones."""

import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from rtbsim._core.numerics import hash_counter
from rtbsim.columns import feature_names
from rtbsim.models.censoring import read_numeric_column

# The fraction of rows that must be distinct for their values to identify them.
MIN_DISTINCT_FRACTION = 0.99


@dataclass(frozen=True)
class SeenRows:
    """The impressions of one log.

    request_ids: each row's `request`, or a substitute in a log without that column.
    is_click: whether each row was clicked.
    content_hashes: a hash of each row's features, position and price; None if not recorded.
    """

    request_ids: np.ndarray
    is_click: np.ndarray
    content_hashes: np.ndarray | None

    @classmethod
    def from_log(cls, impressions: pl.DataFrame) -> Self:
        """Record `impressions`, the won rows of a log whose click is known."""
        content_hashes = _hash_rows(impressions)
        request_ids = _get_request_ids(impressions, content_hashes)
        return cls(request_ids, read_numeric_column(impressions, "click", 0.0) > 0, content_hashes)

    def find_new_rows(self, previous: SeenRows | None) -> np.ndarray:
        """Return the indices of the rows that `previous` lacks, in request order."""
        order = np.argsort(self.request_ids, kind="stable")
        if previous is None:
            return order
        use_content = previous.content_hashes is not None
        identities, keys = self._compute_keys(use_content)
        previous_identities, previous_keys = previous._compute_keys(use_content)
        # Two logs can both number their requests from 0, and rows with few distinct feature values
        # then match by chance. Clicks are rare, so they match only if the log is the same one.
        is_comparable = previous.is_click & np.isin(previous_identities, identities)
        is_repeated = np.isin(previous_keys[is_comparable], keys)
        if 2 * np.count_nonzero(is_repeated) < len(is_repeated):
            return order
        return order[~np.isin(keys[order], previous_keys)]

    def _compute_keys(self, use_content: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's hash without its click, and a unique key that includes the click.

        Equal rows are numbered in the key, so that each copy is learnt once.
        """
        content = self.content_hashes if use_content else np.zeros_like(self.is_click)
        identities = hash_counter.py_func(self.request_ids.view(np.uint64), content)
        keys = hash_counter.py_func(identities, self.is_click)
        occurrences = pl.DataFrame({"key": keys}).select(pl.int_range(pl.len()).over("key"))
        return identities, hash_counter.py_func(keys, occurrences.to_series().to_numpy())


def _get_request_ids(impressions: pl.DataFrame, content_hashes: np.ndarray) -> np.ndarray:
    """Return `request`, or else a constant, `time` or the index: the first to make rows unique.

    A market's history has no `request`, drops old rows, and changes the times of a warm start.
    """
    if "request" in impressions.columns:
        return read_numeric_column(impressions, "request", -1.0)
    candidates = [np.zeros(impressions.height)]
    if "time" in impressions.columns:
        times = impressions["time"].to_physical().cast(pl.Float64, strict=False)
        candidates.append(times.fill_null(0.0).to_numpy())
    for ids in candidates:
        distinct_count = pl.Series(
            hash_counter.py_func(ids.view(np.uint64), content_hashes)
        ).n_unique()
        if distinct_count >= MIN_DISTINCT_FRACTION * impressions.height:
            return ids
    return np.arange(impressions.height, dtype=float)


def _hash_rows(impressions: pl.DataFrame) -> np.ndarray:
    """Hash each row. The hashes are saved, so polars' own, which vary by version, are not used."""
    # A market's history fills in `position`, and may hold numbers in single precision.
    position = pl.Series(read_numeric_column(impressions, "position", 1.0))
    price = pl.Series(read_numeric_column(impressions, "price", -1.0))
    hashes = np.zeros(impressions.height, np.uint64)
    for series in (position, price, *impressions.select(sorted(feature_names(impressions)))):
        hashes = hash_counter.py_func(hashes, _hash_values(series))
    return hashes


def _hash_values(series: pl.Series) -> np.ndarray:
    if series.dtype.is_numeric():
        return series.cast(pl.Float32).fill_nan(None).fill_null(np.inf).to_numpy().view(np.uint32)
    if series.dtype == pl.List:
        series = series.cast(pl.List(pl.String)).list.join(",")
    text = series.cast(pl.String).fill_null("")
    values = text.unique()
    checksums = [zlib.crc32(value.encode()) for value in values]
    return text.replace_strict(values, checksums, return_dtype=pl.UInt32).to_numpy()
