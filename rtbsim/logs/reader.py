"""The entry points that read a log: `read_log`, `scan_log` and `load_log`."""

import re
import warnings
from collections.abc import Collection
from typing import Any, Unpack

import polars as pl

from rtbsim.columns import feature_names
from rtbsim.errors import InputError, format_parameter
from rtbsim.logs.checks import leakage
from rtbsim.logs.formats.detection import LogSource, get_source_name, open_normalized_frame
from rtbsim.logs.options import ReadKeywords, ReadOptions
from rtbsim.logs.pipeline import ParsedLog, parse_source, parse_table
from rtbsim.logs.raw_table import (
    SAMPLE_ROW_COUNT,
    add_line_numbers,
    convert_read_errors,
    truncate_repr,
)
from rtbsim.logs.schema import currencies, headers, inference
from rtbsim.units import MAX_SECONDS

LAZY_CHECK_ROWS = 200_000
_RAW_TYPES = (pl.Datetime, pl.Date, pl.Struct)


def _get_valid_log(parsed: ParsedLog) -> pl.LazyFrame:
    if parsed.errors:
        raise InputError("\n".join(parsed.errors[:5]))
    excluded_columns = parsed.mapping.excluded_columns
    for reason in (headers.OUTCOME_REASON, headers.UNNAMED_REASON):
        if names := [header for header in excluded_columns if excluded_columns[header] == reason]:
            warnings.warn(
                f"{parsed.mapping.table.name}: left out {truncate_repr(names, 200)} ({reason}); "
                f"give each a meaning, or 'ignore', in {format_parameter('columns')}",
                stacklevel=3,
            )
    return parsed.log


def read_log(
    source: LogSource, nonclick_weight: float = 1, **options: Unpack[ReadKeywords]
) -> pl.DataFrame:
    """Return a bid log: the roles of `rtbsim.columns`, then the features, in time order.

    Money is per one impression and time is in seconds; a dated log counts from its first row.

    source: a file, a directory of files, or a polars or pandas frame.
    nonclick_weight: the sample weight of each row without a click, in a down-sampled log.
    unit: "cpm", "impression" or "micros". Needed unless the format or the headers state it.
    columns: header -> a role, "number", "category", "tags", "advertiser", "id", "currency" or
        "ignore".
    advertiser: keep this advertiser's rows only.
    first_price: whether winners paid their own bids, where the log does not show it.
    time_format: a strftime pattern, or the unit of numbers: "s", "ms", "us", "ns" or "days".
    decimal: "." or ",", if the numbers are ambiguous.
    timezone: the IANA zone of calendar days; by default the log's own, or UTC.
    source_timezone: the zone of times that are written without one; by default `timezone`.
    exchange_rates: currency -> the value of one unit in the currency of the results.
    duplicates: of differing rows that share an id, keep the "first" or the "last", or "keep" all.
    """
    read_options = ReadOptions.from_keywords(nonclick_weight=nonclick_weight, **options)
    with convert_read_errors(get_source_name(source)):
        log = _get_valid_log(parse_source(source, read_options, in_memory=True))
        return log.collect(engine="in-memory")  # it sorts faster, in less memory


def scan_log(
    source: LogSource, nonclick_weight: float = 1, **options: Unpack[ReadKeywords]
) -> pl.LazyFrame:
    """Return the result of `read_log` lazily. Every row is validated now, in streamed passes.

    The log is sorted, and so held in memory, only if its times are out of order.

    source, nonclick_weight, options: as for `read_log`.
    """
    read_options = ReadOptions.from_keywords(nonclick_weight=nonclick_weight, **options)
    with convert_read_errors(get_source_name(source)):
        return _get_valid_log(parse_source(source, read_options))


def load_log(source: LogSource, **options: Any) -> pl.DataFrame | pl.LazyFrame:
    """Return a checked log from any source: the entry point of everything that takes a log.

    A polars DataFrame gives a DataFrame, and any other source a LazyFrame. A polars frame is read
    like a file, except that its money is per impression unless `unit` or its headers say otherwise.
    One that is already in the form of `read_log` keeps its columns, and is checked for click leaks.

    source: as for `read_log`.
    options: those of `read_log`.
    """
    if not isinstance(source, pl.DataFrame | pl.LazyFrame):
        return scan_log(source, **options)
    read_options = ReadOptions.from_keywords(**options)
    is_eager = isinstance(source, pl.DataFrame)
    with convert_read_errors(get_source_name(source)):
        checked_rows = None if read_options.unit else _get_normalized_rows(source)
        if checked_rows is None:
            log = _get_valid_log(
                parse_source(source, read_options, in_memory=is_eager, is_frame_input=True)
            )
        else:
            table = open_normalized_frame(source)
            _refuse_click_leaks(
                checked_rows, headers.resolve_declared_columns(table, read_options.columns or {})
            )
            if read_options == ReadOptions():
                return source
            log = _get_valid_log(parse_table(table, read_options, in_memory=is_eager))
        return log.collect(engine="in-memory") if is_eager else log


def _get_normalized_rows(frame: pl.DataFrame | pl.LazyFrame) -> pl.DataFrame | None:
    """Return the rows to check if `frame` is as `read_log` or `Result.bid_log` returns it.

    Such a frame has their types, and nothing that reading converts or excludes: no id column, no
    dates in place of `time` and no second currency. Of a LazyFrame, only the first rows are used.
    """
    schema = frame.collect_schema()
    names = feature_names(frame)
    types = (schema.get("click"), schema.get("price"), schema.get("time", pl.Float64))
    if types != (pl.Int8, pl.Float64, pl.Float64) or any(
        re.fullmatch(headers.ROW_ID_PATTERN, headers.normalize_header(name))
        or schema[name] in _RAW_TYPES
        for name in names
    ):
        return None
    if isinstance(frame, pl.LazyFrame):
        frame = frame.head(LAZY_CHECK_ROWS).collect(engine="streaming")
    if "time" in frame:
        has_dates = (frame["time"].head(1) >= MAX_SECONDS).any()
    else:
        has_dates = any(
            inference.is_request_time(frame[name].head(SAMPLE_ROW_COUNT)) for name in names
        )
    codes = (frame[name] for name in names if currencies.is_currency(name, schema[name]))
    return (
        None if has_dates or any(column.drop_nulls().n_unique() > 1 for column in codes) else frame
    )


def _refuse_click_leaks(log: pl.DataFrame, declared: Collection[str]) -> None:
    # iPinYou's user tags are a published feature, although one tag predicts most clicks.
    names = [name for name in feature_names(log) if name not in (*declared, "usertag")]
    weight = pl.col("weight").fill_null(1) if "weight" in log else pl.lit(1.0)
    counts = (int((log["click"] == label).sum()) for label in (1, 0))
    if leaks := leakage.find_click_leaks(add_line_numbers(log.lazy()), names, weight, *counts):
        raise InputError(
            leakage.format_leak_error("the log", leaks[0], log.schema[leaks[0]], "click")
        )
