"""A bid log as arrays, which the built-in linear models read without a polars frame."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rtbsim.models.categories import CategoryColumn
from rtbsim.models.feature_table import FeatureTable

type Log = pl.DataFrame | ArrayLog
"""A log of either type. Both have `columns` and a length, and are indexed by an array of rows."""


@dataclass(frozen=True, slots=True)
class ArrayLog:
    """Role columns as arrays, and features as rows of a table that many logs may share.

    roles: an array for each role column: floats with NaN for null, or Booleans. They are not
        validated, and each is fetched only when it is read.
    features: the table of features.
    feature_rows: each row's index in `features`. By default, the log has all of its rows.
    ads: each row's value of the feature `ad`, which replaces any in `features`.
    """

    roles: Mapping[str, np.ndarray]
    features: FeatureTable
    feature_rows: np.ndarray | None = None
    ads: CategoryColumn | None = None

    def __len__(self) -> int:
        return len(self.features if self.feature_rows is None else self.feature_rows)

    def __getitem__(self, indices: np.ndarray) -> ArrayLog:
        rows = indices if self.feature_rows is None else self.feature_rows.take(indices)
        ads = None if self.ads is None else self.ads.take(indices)
        return ArrayLog(_RowSelection(self.roles, indices), self.features, rows, ads)

    @property
    def columns(self) -> list[str]:
        """The names of the roles and the features."""
        return [*self.roles, *self.feature_dtypes]

    @property
    def feature_dtypes(self) -> Mapping[str, pl.DataType]:
        """The polars type of each feature, in column order."""
        dtypes = self.features.dtypes
        return dtypes if self.ads is None else {**dtypes, "ad": pl.String()}

    def get_category(self, name: str) -> CategoryColumn:
        """Return the categorical feature `name` of this log's rows."""
        if name == "ad" and self.ads is not None:
            return self.ads
        return self.gather_features().features.categories[name]

    def gather_features(self) -> ArrayLog:
        """Return this log with a table of its own rows only."""
        if self.feature_rows is None:
            return self
        return replace(self, features=self.features.take(self.feature_rows), feature_rows=None)

    def to_frame(self) -> pl.DataFrame:
        """Return the roles, with null for NaN, followed by the features."""
        columns = {name: pl.Series(values, nan_to_null=True) for name, values in self.roles.items()}
        columns |= self.gather_features().features.to_frame().to_dict()
        if self.ads is not None:
            columns["ad"] = self.ads.to_series(pl.String())
        return pl.DataFrame(columns or None, height=len(self))


def convert_to_frame(log: Log) -> pl.DataFrame:
    """Return `log` as a polars frame."""
    return log.to_frame() if isinstance(log, ArrayLog) else log


class _RowSelection(Mapping[str, np.ndarray]):
    """The rows `indices` of `columns`, gathered when a column is read."""

    def __init__(self, columns: Mapping[str, np.ndarray], indices: np.ndarray) -> None:
        self._columns = columns
        self._indices = indices

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name].take(self._indices)

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)
