"""The features of some requests as arrays, encoded once for all models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from rtbsim.columns import feature_names
from rtbsim.models.arrays import require_kernel_array, take_columns
from rtbsim.models.categories import CategoryColumn, Vocabularies

__all__ = ["CategoryColumn", "FeatureTable", "Vocabularies"]

_SINGLE_PRECISION_DTYPES = (pl.Float32, pl.Int8, pl.Int16, pl.UInt8, pl.UInt16)


@dataclass(frozen=True, slots=True)
class FeatureTable:
    """Immutable feature columns.

    dtypes: the polars type of each feature, in the order of the original columns.
    dense_names: the numeric features.
    dense: their values, as C-contiguous features × rows with NaN for null. It is float32 unless a
        feature's type needs float64.
    categories: the other features, encoded with `vocabularies`.
    """

    dtypes: Mapping[str, pl.DataType]
    dense_names: tuple[str, ...]
    dense: np.ndarray
    categories: Mapping[str, CategoryColumn] = field(default_factory=dict)
    vocabularies: Vocabularies = field(default_factory=Vocabularies)

    @classmethod
    def from_dense(cls, names: Sequence[str], dense: np.ndarray) -> FeatureTable:
        """Wrap `dense`, of features × rows, with one row for each of `names`."""
        dtype = pl.Float32() if dense.dtype == np.float32 else pl.Float64()
        return cls(
            dict.fromkeys(names, dtype), tuple(names), require_kernel_array(dense, dense.dtype)
        )

    @classmethod
    def from_frame(
        cls, frame: pl.DataFrame, vocabularies: Vocabularies | None = None
    ) -> FeatureTable:
        """Encode the feature columns of `frame`, adding new categories to `vocabularies`."""
        vocabularies = Vocabularies() if vocabularies is None else vocabularies
        schema = frame.schema
        dtypes = {name: schema[name] for name in feature_names(frame)}
        dense_names = tuple(name for name, dtype in dtypes.items() if dtype.is_numeric())
        is_single = all(dtypes[name] in _SINGLE_PRECISION_DTYPES for name in dense_names)
        dense = np.empty((len(dense_names), frame.height), np.float32 if is_single else np.float64)
        for name, values in zip(dense_names, dense, strict=True):
            series = frame[name]
            values[:] = (series if series.dtype.is_float() else series.cast(pl.Float64)).to_numpy()
        advertiser = frame.get_column("advertiser", default=None)
        categories = {
            name: CategoryColumn.from_series(frame[name], vocabularies[name], advertiser)
            for name, dtype in dtypes.items()
            if not dtype.is_numeric()
        }
        return cls(dtypes, dense_names, dense, categories, vocabularies)

    @classmethod
    def concatenate(cls, tables: Sequence[FeatureTable]) -> FeatureTable:
        """Return the rows of `tables` in order, in the vocabularies of the last one.

        Tables with other columns, types or vocabularies are encoded again, which is slow.
        """
        last = tables[-1]
        if not all(last._has_same_encoding(table) for table in tables):
            frame = pl.concat([table.to_frame() for table in tables], how="diagonal_relaxed")
            return cls.from_frame(frame, last.vocabularies)
        categories = {
            name: CategoryColumn.concatenate([table.categories[name] for table in tables])
            for name in last.categories
        }
        dense = np.concatenate([table.dense for table in tables], axis=1)
        return replace(last, dense=np.ascontiguousarray(dense), categories=categories)

    def __len__(self) -> int:
        return self.dense.shape[1]

    @property
    def nbytes(self) -> int:
        """The size of the arrays, without the vocabularies."""
        return self.dense.nbytes + sum(column.nbytes for column in self.categories.values())

    def take(self, indices: np.ndarray) -> FeatureTable:
        """Return a copy of the rows `indices`."""
        categories = {name: column.take(indices) for name, column in self.categories.items()}
        dense = take_columns(self.dense, indices)
        return FeatureTable(self.dtypes, self.dense_names, dense, categories, self.vocabularies)

    def to_frame(self) -> pl.DataFrame:
        """Return the original columns. A numeric NaN becomes null."""
        dense = dict(zip(self.dense_names, self.dense, strict=True))
        columns = {
            name: pl.Series(dense[name], nan_to_null=True).cast(dtype)
            if name in dense
            else self.categories[name].to_series(dtype)
            for name, dtype in self.dtypes.items()
        }
        return pl.DataFrame(columns or None, height=len(self))

    def _has_same_encoding(self, other: FeatureTable) -> bool:
        if self.categories and self.vocabularies is not other.vocabularies:
            return False
        return self.dtypes is other.dtypes or [*self.dtypes.items()] == [*other.dtypes.items()]
