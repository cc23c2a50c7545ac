"""Categories and tags as integer codes into append-only vocabularies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from rtbsim._core.jit import compile_loop
from rtbsim.errors import InputError
from rtbsim.models.feature_types import NULL_CATEGORY

TAG_SEPARATOR = "\x1f"
"""A tag's key is its row's `advertiser`, this separator, and the tag."""
IGNORED_PREFIX = "\x1e"
"""Begins the key of a null or repeated tag, which is kept for decoding but has no effect."""
_NULL_LIST_PREFIX = 2 * IGNORED_PREFIX
_TAG_PREFIXES = ("", IGNORED_PREFIX, _NULL_LIST_PREFIX)


class Vocabulary:
    """The distinct values of one feature. A value's code is its index in `keys`."""

    def __init__(self) -> None:
        self.keys: list[str] = []
        self.codes: dict[str, int] = {}
        self._value_chunks: list[pl.DataFrame] = []

    def __len__(self) -> int:
        return len(self.keys)

    def encode_values(self, values: pl.Series, keys: list[str]) -> np.ndarray:
        """Return the int32 codes of `values`, identified by the distinct `keys`; add new ones."""
        old_size = len(self.keys)
        self.keys += [key for key in keys if key not in self.codes]
        self.codes.update(zip(self.keys[old_size:], range(old_size, len(self.keys)), strict=True))
        codes = np.array([self.codes[key] for key in keys], np.int32)
        if len(self.keys) > old_size:
            self._value_chunks.append(values[np.flatnonzero(codes >= old_size)].to_frame("value"))
        return codes

    def decode_values(self, codes: np.ndarray) -> pl.Series:
        """Return the original values of `codes`."""
        if not self._value_chunks:
            return pl.Series("value", [])
        if len(self._value_chunks) > 1:
            self._value_chunks = [pl.concat(self._value_chunks, how="vertical_relaxed")]
        return self._value_chunks[0].to_series().gather(codes)


class Vocabularies(dict[str, Vocabulary]):
    """A vocabulary for each feature name, created on first use."""

    def __missing__(self, name: str) -> Vocabulary:
        return self.setdefault(name, Vocabulary())


@dataclass(frozen=True, slots=True)
class CategoryColumn:
    """One categorical feature of some rows.

    codes: int32 codes into `vocabulary`.
    offsets: None for one code a row. For tags, row i has `codes[offsets[i]:offsets[i + 1]]`.
    """

    vocabulary: Vocabulary
    codes: np.ndarray
    offsets: np.ndarray | None = None

    @classmethod
    def from_labels(cls, labels: pl.Series | Sequence[str], codes: np.ndarray) -> CategoryColumn:
        """Return the column whose row i is `labels[codes[i]]`."""
        return cls.from_series(pl.Series(labels, dtype=pl.String), Vocabulary()).take(codes)

    @classmethod
    def from_series(
        cls, series: pl.Series, vocabulary: Vocabulary, advertiser: pl.Series | None = None
    ) -> Self:
        """Encode `series`. If it holds tags, each is keyed by its row's `advertiser`."""
        if series.dtype != pl.List:
            first_rows, keys, indices = _factorize_text(series)
            return cls(vocabulary, vocabulary.encode_values(series[first_rows], keys).take(indices))
        counts = series.list.len().fill_null(1).to_numpy().astype(np.int64)
        rows = np.repeat(np.arange(len(series)), counts)
        tags = series.filter(counts > 0).explode()
        _, tag_keys, tag_indices = _factorize_text(tags)
        advertiser_keys = [""]
        advertiser_indices = np.zeros(len(series), np.int64)
        if advertiser is not None:
            _, advertiser_keys, advertiser_indices = _factorize_text(advertiser)
        is_first = pl.Series(rows * len(tag_keys) + tag_indices).is_first_distinct()
        is_ignored = (tags.is_null() | ~is_first).to_numpy()
        # Each entry's prefix, advertiser and tag as one integer, so that few strings are built.
        prefix_indices = is_ignored + series.is_null().to_numpy().take(rows).astype(np.int64)
        shape = (len(_TAG_PREFIXES), max(len(advertiser_keys), 1), max(len(tag_keys), 1))
        entries = np.ravel_multi_index(
            (prefix_indices, advertiser_indices.take(rows), tag_indices), shape
        )
        distinct, first_entries, indices = np.unique(
            entries, return_index=True, return_inverse=True
        )
        keys = [
            _TAG_PREFIXES[prefix] + advertiser_keys[owner] + TAG_SEPARATOR + tag_keys[tag]
            for prefix, owner, tag in np.transpose(np.unravel_index(distinct, shape)).tolist()
        ]
        codes = vocabulary.encode_values(tags[first_entries], keys).take(indices)
        return cls(vocabulary, codes, compute_offsets(counts))

    @classmethod
    def concatenate(cls, columns: Sequence[CategoryColumn]) -> Self:
        """Return the rows of `columns`, which share one vocabulary, in order."""
        codes = np.concatenate([column.codes for column in columns])
        counts = [np.diff(column.offsets) for column in columns if column.offsets is not None]
        offsets = compute_offsets(np.concatenate(counts)) if counts else None
        return cls(columns[0].vocabulary, codes, offsets)

    def __len__(self) -> int:
        return len(self.codes) if self.offsets is None else len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        """The size of the arrays, without the vocabulary."""
        return self.codes.nbytes + (0 if self.offsets is None else self.offsets.nbytes)

    def take(self, indices: np.ndarray) -> CategoryColumn:
        """Return the rows `indices`."""
        if self.offsets is None:
            return CategoryColumn(self.vocabulary, self.codes.take(indices))
        offsets, codes = take_segments(self.offsets, self.codes, indices)
        return CategoryColumn(self.vocabulary, codes, offsets)

    def to_series(self, dtype: pl.DataType) -> pl.Series:
        """Return the original values, as `dtype`."""
        values = self.vocabulary.decode_values(self.codes)
        if self.offsets is None:
            return values.cast(dtype)
        rows = np.repeat(np.arange(len(self)), np.diff(self.offsets))
        entries = pl.DataFrame({"row": rows, "value": values})
        lists = entries.group_by(pl.col("row").set_sorted(), maintain_order=True).agg("value")
        empty_list = pl.Series([[]], dtype=dtype)
        indices = np.full(len(self), lists.height)
        indices[lists["row"].to_numpy()] = np.arange(lists.height)
        is_null = np.array(
            [key.startswith(_NULL_LIST_PREFIX) for key in self.vocabulary.keys], bool
        )
        indices[rows[is_null.take(self.codes)]] = lists.height + 1
        choices = lists["value"].cast(dtype).append(empty_list).extend_constant(None, 1)
        return choices.gather(indices)


def compute_offsets(counts: np.ndarray) -> np.ndarray:
    """Return the int64 start of each segment with the lengths `counts`, followed by their sum."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def take_segments(
    offsets: np.ndarray, values: np.ndarray, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets and the 4-byte `values` of the segments `indices`."""
    starts = offsets[:-1].take(indices)
    new_offsets = compute_offsets(offsets[1:].take(indices) - starts)
    new_values = np.empty(new_offsets[-1], values.dtype)
    _copy_segments(values.view(np.int32), starts, new_offsets, new_values.view(np.int32))
    return new_offsets, new_values


@compile_loop
def _copy_segments(
    values: np.ndarray, starts: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(starts)):
        for k in range(offsets[i + 1] - offsets[i]):
            out[np.uint64(offsets[i] + k)] = values[np.uint64(starts[i] + k)]


def _factorize_text(series: pl.Series) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Return the first row and the text of each distinct value, and each row's index among them."""
    if series.dtype.is_nested() or series.dtype == pl.Object:
        raise InputError(
            f"feature {series.name!r} must hold numbers, text or lists of text, not {series.dtype}"
        )
    text = series.cast(pl.String)
    text = text.fill_null(NULL_CATEGORY) if text.has_nulls() else text
    first_rows = text.arg_unique().to_numpy()
    distinct = text[first_rows]
    return first_rows, distinct.to_list(), text.cast(pl.Enum(distinct)).to_physical().to_numpy()
