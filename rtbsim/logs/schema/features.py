"""Infer the type of each feature column, parse it, and detect corrupted values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from rtbsim.columns import ROLES, feature_names
from rtbsim.errors import InputError, format_parameter
from rtbsim.logs.raw_table import RawTable, find_first_line, truncate_repr
from rtbsim.logs.schema import headers, scalars

# Digits that would lose a leading zero, or precision, as a number.
_CODE_PATTERN = r"^(0[0-9]+|[0-9]{16,})$"
_NUMBER_PATTERN = r"^[-+−(]?[$€£¥]? ?[0-9][0-9.,'’\s]*([eE][-+]?[0-9]+)?[-%)$€£]?$"
_TAG_PATTERN = r"""[^,;|\s\[\]"']([^,;|\[\]"]*[^,;|\s\[\]"'])?"""
MIN_HASH = 10_000


@dataclass(frozen=True)
class FeatureProfile:
    """The values of `Feature.create_aggregations` over the whole column."""

    first_nonnumeric_line: int | None = None
    first_corrupted_line: int | None = None
    is_mostly_numeric: bool = False
    has_codes: bool = False
    is_boolean: bool = False


@dataclass(frozen=True)
class Feature:
    """A feature column: its `header` and `dtype` in the source, and its `name` in the log."""

    header: str
    name: str
    dtype: pl.DataType
    feature_type: str | None  # None if only the profile of the whole column determines it
    decimal: str
    is_verbatim: bool
    is_declared: bool  # in the `columns` option
    is_integer_code: bool  # a category that is written as integers

    @classmethod
    def from_column(
        cls, table: RawTable, header: str, declared_type: str | None, decimal: str
    ) -> Feature:
        """Return the feature `header`, typed by `declared_type`, the format, name or sample."""
        dtype = table.schema[header]
        name = f"{header}_feature" if header in ROLES else header
        is_verbatim = header in table.verbatim_columns
        feature_type = declared_type or table.meanings.get(header)
        is_advertiser_id = headers.get_key(header) == "advertiserid" and not is_verbatim
        if feature_type == "advertiser" or is_advertiser_id:
            name = header if "advertiser" in table.get_headers() else "advertiser"
            feature_type = "category"
        elif feature_type == "currency":
            feature_type = "category"
        if isinstance(dtype, pl.List | pl.Array) and not dtype.inner.is_nested():
            feature_type = "tags"
        elif dtype.is_nested() or dtype in (pl.Object, pl.Binary):
            raise InputError(
                f"{table.name}: {truncate_repr(header)} holds nested lists, several objects a row "
                f"or binary values; flatten it, or {_format_remedy(header, 'ignore')}"
            )
        elif not feature_type and not is_verbatim:
            feature_type = _infer_type_from_header(table, header)
        is_integer_code = (
            not feature_type
            and not is_verbatim
            and _holds_integer_codes(header, table.sample[header])
        )
        if is_integer_code:
            feature_type = "category"
        if not feature_type and (table.is_typed or dtype != pl.String):
            feature_type = "number" if dtype.is_numeric() else "category"
        is_declared = declared_type is not None
        return cls(
            header, name, dtype, feature_type, decimal, is_verbatim, is_declared, is_integer_code
        )

    def create_aggregations(self) -> dict[str, pl.Expr]:
        """Return the aggregation of each field of `FeatureProfile` that this feature needs."""
        column = pl.col(self.name)
        aggregations = {}
        if self.feature_type in (None, "number") and not self.dtype.is_integer():
            is_present = scalars.is_present(column, self.dtype)
            number = scalars.parse_number(column, self.dtype, self.decimal)
            is_finite = number.is_finite().fill_null(False)
            aggregations["first_nonnumeric_line"] = find_first_line(is_present & ~is_finite)
            if self.feature_type is None:
                numeric_count = column.str.contains(_NUMBER_PATTERN).sum()
                aggregations["is_mostly_numeric"] = numeric_count * 2 > is_present.sum()
                aggregations["has_codes"] = column.str.contains(_CODE_PATTERN).any()
                aggregations["is_boolean"] = column.str.contains("^(?i)(true|false)$").all()
        if self.feature_type != "number" and self.dtype == pl.String and not self.is_verbatim:
            is_corrupted = column.str.contains(scalars.CORRUPTED_PATTERN)
            aggregations["first_corrupted_line"] = find_first_line(is_corrupted)
        return aggregations

    def check_values(self, table: RawTable, profile: FeatureProfile) -> Iterator[str]:
        """Yield an error for text among numbers, or for a value that a spreadsheet corrupted."""
        if self._resolve_type(profile) == "number":
            if profile.first_nonnumeric_line is not None:
                message = (
                    "other rows hold numbers; write a plain finite one "
                    f"({format_parameter('decimal', self.decimal)}), "
                    f"or {_format_remedy(self.header, 'category')}"
                )
                yield table.format_row_error(profile.first_nonnumeric_line, self.header, message)
        elif profile.first_corrupted_line is not None and not self.is_declared:
            message = f"{scalars.CORRUPTION_MESSAGE}, or {_format_remedy(self.header, 'ignore')}"
            yield table.format_row_error(profile.first_corrupted_line, self.header, message)

    def parse_column(self, table: RawTable, profile: FeatureProfile) -> pl.Expr:
        """Return the column in its final type."""
        column = pl.col(self.name)
        if table.is_native and table.is_typed and not self.is_declared:
            return column
        if profile.is_boolean:
            column = column.str.to_lowercase()
        feature_type = self._resolve_type(profile)
        if feature_type == "number":
            if self.dtype.is_integer() or self.dtype.is_float():
                return column.fill_nan(None)
            return scalars.parse_number(column, self.dtype, self.decimal)
        text = scalars.parse_string(column, self.dtype)
        if feature_type == "category":
            is_named_code = not self.is_verbatim and headers.infer_feature_type(self.name)
            if self.is_integer_code or is_named_code:  # pandas writes the id 12 as 12.0
                return text.str.replace(r"^([0-9]+)\.0$", "$1")
            return text
        if self.dtype.is_nested():
            return column.cast(pl.List(pl.String)).fill_null([])
        if self.is_verbatim:
            return pl.when(text != "").then(text).str.split(",").fill_null([])
        return text.fill_null("").str.extract_all(_TAG_PATTERN)

    def _resolve_type(self, profile: FeatureProfile) -> str:
        if self.feature_type:
            return self.feature_type
        is_numeric = profile.is_mostly_numeric or profile.first_nonnumeric_line is None
        return "number" if is_numeric and not profile.has_codes else "category"


def get_feature_type(dtype: pl.DataType) -> str:
    """Return "tags", "number" or "category" for the `dtype` of a parsed feature."""
    return "tags" if dtype.is_nested() else "number" if dtype.is_numeric() else "category"


def _format_remedy(header: str, meaning: str) -> str:
    return f"pass {format_parameter('columns', {header: meaning}):.200}"


def _infer_type_from_header(table: RawTable, header: str) -> str | None:
    feature_type = headers.infer_feature_type(header)
    if feature_type and table.schema[header].is_float():
        # pandas converts ids to floats if one is missing, so only fractions rule out ids.
        is_integral = table.rows.select((pl.col(header).fill_nan(None) % 1 == 0).all())
        return feature_type if is_integral.collect(engine="streaming").item() else None
    return feature_type


def align_feature_types[Frame: (pl.DataFrame, pl.LazyFrame)](
    log: Frame, reference: Mapping[str, pl.DataType]
) -> Frame:
    """Return `log` with each numeric feature as a category where `reference` has it as text.

    A column of codes is numeric in a file where no code has a letter or a leading zero. To align
    two logs, call this function on each with the schema of the other.

    log: a log in the form that `read_log` returns.
    reference: the schema of the log that `log` is used with.
    """
    schema = log.collect_schema()
    return log.with_columns(
        scalars.parse_string(pl.col(name), schema[name])
        for name in feature_names(log)
        if schema[name].is_numeric() and reference.get(name) == pl.String
    )


def _holds_integer_codes(header: str, sample: pl.Series) -> bool:
    """Return whether a sample of a column holds integers that are labels and not quantities.

    They are under the name of an enumeration, or where large values that are not round repeat, as
    hashes and ids do.
    """
    if not (sample.dtype.is_numeric() or sample.dtype == pl.String):
        return False
    present = sample.drop_nulls()
    if present.dtype == pl.String:
        present = present.filter(~present.is_in(scalars.MISSING_MARKERS))
    numbers = present.cast(pl.Float64, strict=False).drop_nans().to_numpy()
    if not len(numbers) or not np.isfinite(numbers).all() or (numbers % 1).any():
        return False
    if headers.is_integer_code(header):
        return True
    distinct = np.unique(numbers)
    return bool(
        np.median(np.abs(numbers)) >= MIN_HASH
        and 2 <= len(distinct) <= 0.8 * len(numbers)
        and len(numbers) >= 20
        and np.mean(distinct % 10 == 0) <= 0.5
    )
