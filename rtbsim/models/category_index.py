"""The mapping from one feature's vocabulary codes to a model's categories."""

from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from rtbsim.models.categories import IGNORED_PREFIX, TAG_SEPARATOR, CategoryColumn, Vocabulary


class CategoryIndex:
    """The index of each of `categories`. Lookups are cached, as a vocabulary only grows.

    crosses_tags: whether a tag's category includes its advertiser.
    """

    def __init__(self, categories: pl.Series, crosses_tags: bool) -> None:
        self._indices = {label: index for index, label in enumerate(categories.to_list())}
        self._crosses_tags = crosses_tags
        self._lookups: WeakKeyDictionary[Vocabulary, np.ndarray] = WeakKeyDictionary()

    def find_labels(self, labels: list[str]) -> np.ndarray:
        """Return the int32 index of each of `labels`, or −1 for one that is no category."""
        get_index = self._indices.get
        return np.array([get_index(label, -1) for label in labels], np.int32)

    def get_lookup(self, column: CategoryColumn) -> np.ndarray:
        """Return the index, or −1, for each code in the vocabulary of `column`."""
        vocabulary = column.vocabulary
        lookup = self._lookups.get(vocabulary, _EMPTY_LOOKUP)
        if len(lookup) < len(vocabulary):
            labels = _convert_keys(vocabulary.keys[len(lookup) :], column, self._crosses_tags)
            lookup = self._lookups[vocabulary] = np.concatenate([lookup, self.find_labels(labels)])
        return lookup


_EMPTY_LOOKUP = np.zeros(0, np.int32)


def list_categories(column: CategoryColumn, crosses_tags: bool) -> pl.Series:
    """Return the categories that occur in `column`, sorted, so that its codes do not matter."""
    keys = column.vocabulary.keys
    used_keys = [keys[code] for code in np.flatnonzero(np.bincount(column.codes)).tolist()]
    labels = _convert_keys(used_keys, column, crosses_tags)
    if column.offsets is not None:
        labels = list(set(labels) - {IGNORED_PREFIX})
    return pl.Series(sorted(labels), dtype=pl.String)


def _convert_keys(keys: list[str], column: CategoryColumn, crosses_tags: bool) -> list[str]:
    """Return the category of each vocabulary key; `IGNORED_PREFIX` for a tag with no effect."""
    if column.offsets is None:
        return keys
    labels = keys if crosses_tags else [key.partition(TAG_SEPARATOR)[2] for key in keys]
    return [
        IGNORED_PREFIX if key.startswith(IGNORED_PREFIX) else label
        for key, label in zip(keys, labels, strict=True)
    ]
