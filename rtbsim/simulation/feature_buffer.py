"""A feature table that grows and is compacted in place."""

from dataclasses import replace

import numpy as np
import polars as pl

from rtbsim._core.jit import compile_loop
from rtbsim._core.numerics import prefetch
from rtbsim.models.feature_table import CategoryColumn, FeatureTable

_PREFETCH_DISTANCE = 16
_COMPACTION_CHUNK_SIZE = 8192


class _RowMajorTable(FeatureTable):
    """A table whose `dense` is transposed in memory, so that taking a row is one cache miss."""

    __slots__ = ()

    def take(self, indices: np.ndarray) -> FeatureTable:
        """Return a copy of the rows `indices`, in the ordinary layout."""
        dense = np.empty((len(self.dense), len(indices)), self.dense.dtype)
        if dense.size:
            _take_transposed(self.dense.T, indices, dense)
        categories = {name: column.take(indices) for name, column in self.categories.items()}
        return FeatureTable(self.dtypes, self.dense_names, dense, categories, self.vocabularies)


class FeatureBuffer:
    """An empty table with the features and vocabularies of `template`.

    The first `row_count` rows of `table` are valid; the rest is spare capacity.
    """

    table: FeatureTable
    row_count: int

    def __init__(self, template: FeatureTable) -> None:
        self._reset(template)

    def append(self, rows: FeatureTable) -> None:
        """Append `rows`. A feature whose type differs is converted to the common supertype."""
        if rows.dtypes != self.table.dtypes:
            rows = self._convert_to_common_types(rows)
        table = self.table
        start = self.row_count
        categories = {}
        for name, column in table.categories.items():
            new_column = rows.categories[name]
            offsets = column.offsets
            first_code = start
            if offsets is not None and new_column.offsets is not None:
                first_code = offsets[start]
                offsets = write_at(offsets, start + 1, first_code + new_column.offsets[1:])
            codes = write_at(column.codes, first_code, new_column.codes)
            categories[name] = CategoryColumn(column.vocabulary, codes, offsets)
        dense = write_at(table.dense.T, start, rows.dense.T).T
        self.table = replace(table, dense=dense, categories=categories)
        self.row_count += len(rows)

    def retain_rows(self, indices: np.ndarray) -> None:
        """Keep only the rows `indices`, which ascend. Copying in parts bounds the peak memory."""
        dense_rows = self.table.dense.T
        for start in range(0, len(indices), _COMPACTION_CHUNK_SIZE):
            chunk = indices[start : start + _COMPACTION_CHUNK_SIZE]
            write_at(dense_rows, start, dense_rows.take(chunk, axis=0))
        for column in self.table.categories.values():
            retained = column.take(indices)
            write_at(column.codes, 0, retained.codes)
            if column.offsets is not None and retained.offsets is not None:
                write_at(column.offsets, 0, retained.offsets)
        self.row_count = len(indices)

    def _reset(self, template: FeatureTable) -> None:
        empty = template.take(np.arange(0))
        self.table = _RowMajorTable(
            empty.dtypes, empty.dense_names, empty.dense, empty.categories, empty.vocabularies
        )
        self.row_count = 0

    def _convert_to_common_types(self, rows: FeatureTable) -> FeatureTable:
        empty_frame = pl.DataFrame(schema=self.table.dtypes)
        frame = pl.concat([empty_frame, rows.to_frame()], how="diagonal_relaxed")
        rows = FeatureTable.from_frame(frame, self.table.vocabularies)
        if rows.dtypes != self.table.dtypes:
            existing_rows = self.table.take(np.arange(self.row_count))
            self._reset(rows)
            self.append(existing_rows)
        return rows


def write_at(array: np.ndarray, start: int, values: np.ndarray) -> np.ndarray:
    """Write `values` to `array` from index `start`. Return `array`, or a copy with more rows."""
    stop = start + len(values)
    if stop > len(array):
        larger = np.empty((2 * stop, *array.shape[1:]), array.dtype)
        larger[:start] = array[:start]
        array = larger
    array[start:stop] = values
    return array


@compile_loop
def _take_transposed(rows: np.ndarray, indices: np.ndarray, output: np.ndarray) -> None:
    for i in range(len(indices)):
        prefetch(rows, (indices[min(i + _PREFETCH_DISTANCE, len(indices) - 1)], 0))
        row = np.uint64(indices[i])
        for j in range(len(output)):
            output[j, i] = rows[row, j]
