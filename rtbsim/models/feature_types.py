"""Conversion of a log's features to the types that they had when a model was fitted.

A reader infers each column's type from one file, so the same feature can be text in one log and
numeric in the next. It is converted where the values determine the result, and refused elsewhere.
"""

from typing import NoReturn

import polars as pl

from rtbsim.errors import InputError

NULL_CATEGORY = "\x00"
"""The category of a null value."""

_BOOLEAN_NUMERALS = {"true": "1", "false": "0"}


def get_feature_type(dtype: pl.DataType) -> str:
    """Return "numeric", "text", "tags", or for any other `dtype` its name in lower case."""
    if dtype.is_numeric():
        return "numeric"
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return "text"
    return "tags" if dtype == pl.List else dtype.base_type().__name__.lower()


def convert_to_numeric(series: pl.Series) -> pl.Series:
    """Return `series`, a feature that was numeric in the fit, as numbers."""
    feature_type = get_feature_type(series.dtype)
    if feature_type in ("numeric", "null"):
        return series
    if feature_type not in ("text", "boolean"):
        _refuse_conversion(series, "numeric", "the types are not convertible")
    numbers = _normalize_numerals(series).cast(pl.Float64)
    if len(invalid := series.filter(numbers.is_null()).drop_nulls()):
        _refuse_conversion(series, "numeric", f"the value {invalid[0]!r:.40} is not a number")
    return numbers


def convert_to_categories(
    series: pl.Series, fitted_type: str | None, categories: pl.Series
) -> pl.Series:
    """Return `series` with each value spelt as the one of `categories` that it equals.

    fitted_type: the feature's type in the fit, or None if the model's file did not record it.
    """
    feature_type = get_feature_type(series.dtype)
    if feature_type == fitted_type or series.null_count() == len(series):
        return series
    categories = categories.filter(categories != NULL_CATEGORY)
    if fitted_type is None and (feature_type != "numeric" or categories.is_empty()):
        return series
    fitted_type = fitted_type or "text"
    if not {feature_type, fitted_type} <= {"numeric", "text", "boolean"}:
        _refuse_conversion(series, fitted_type, "the types are not convertible")

    numerals = _normalize_numerals(series)
    if fitted_type == "boolean":
        invalid = series.filter(~numerals.is_in(["0", "1"]).fill_null(False)).drop_nulls()
        if len(invalid):
            _refuse_conversion(series, fitted_type, f"the value {invalid[0]!r:.40} is not Boolean")
        return numerals == "1"

    pairs = pl.DataFrame({"category": categories, "numeral": _normalize_numerals(categories)})
    pairs = pairs.drop_nulls()
    if pairs.is_empty() and len(categories):
        reason = f"no fitted category is a number (the first is {categories[0]!r:.40})"
        _refuse_conversion(series, fitted_type, reason)
    pairs = pairs.filter(pl.col("numeral").is_in(numerals.unique().implode()))
    if len(ambiguous := pairs.filter(pl.col("numeral").is_duplicated()).sort("numeral")):
        (first, numeral), (second, _) = ambiguous.head(2).rows()
        _refuse_conversion(series, fitted_type, f"{numeral} could be {first!r} or {second!r}")
    return numerals.replace(pairs["numeral"], pairs["category"])


def _normalize_numerals(series: pl.Series) -> pl.Series:
    """Return one spelling for each number, so "007" and 7.0 give "7"; null for other text."""
    text = series.cast(pl.String).str.strip_chars().str.to_lowercase().replace(_BOOLEAN_NUMERALS)
    # Integers above 2^53 would merge as floats.
    integers = text.cast(pl.Int128, strict=False).cast(pl.String)
    floats = text.cast(pl.Float64, strict=False).fill_nan(None).cast(pl.String)
    return integers.fill_null(floats.str.strip_suffix(".0"))


def _refuse_conversion(series: pl.Series, fitted_type: str, reason: str) -> NoReturn:
    raise InputError(
        f"feature {series.name!r} had the type {fitted_type} when the model was fitted, but has "
        f"the type {get_feature_type(series.dtype)} in this log, and {reason}. Give it one type "
        f"in both logs, for example with read_log(columns={{{series.name!r}: 'category'}})"
    )
