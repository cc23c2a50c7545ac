"""Infer the time and auction type columns from their values, where no header names them."""

import re
from collections.abc import Mapping

import polars as pl

from rtbsim.errors import InputError, format_parameter
from rtbsim.logs.options import SECONDS_PER_UNIT
from rtbsim.logs.raw_table import RawTable, truncate_repr
from rtbsim.logs.schema import headers, roles, timestamps

_AUCTION_TYPE_HEADER = r"at|.*auction(type|mode|model|mechanism)|pricing(type|rule)?|auction"
_TIME_HEADER = (
    r".*(time|date|hour|stamp|epoch|ymd|mmdd).*|(.*_)?(day|dt|ts|t|at|when|created)(_.*)?"
)
# The time of something other than the request, such as the user's registration.
_OTHER_TIME_HEADER = (
    r"birth|dob|sign_?up|install|regist|last|first|prev|since|start|(^|_)end|expir|updat|modif"
    r"|launch|publish|user|account|campaign|flight|creative|click|conv"
)
_DATETIME_TEXT = (
    rf"^{timestamps.DATE_PATTERN}([T ]\d\d?(:.*)?|-\d\d)?$|^20\d{{6}}[T ]\d\d:?\d\d"
    r"|^[\w ,/-]{0,16}(20\d\d[ :]\d\d:\d\d:\d\d|\d\d:\d\d:\d\d (\w+ )?20\d\d$)"
)


def infer_meanings(table: RawTable, declared: Mapping[str, str]) -> RawTable:
    """Return `table` with its time and auction type columns annotated, and other times excluded."""
    if table.is_native:
        return table
    named_roles = {
        header: declared.get(header) or table.meanings.get(header) or headers.get_role(header)
        for header in table.get_headers()
    }
    unassigned = [
        table.sample[header]
        for header, role in named_roles.items()
        if not (role or table.is_declared(header) or header in table.excluded_columns)
    ]
    meanings: dict[str, str] = {}
    if "first_price" not in named_roles.values():
        auction_types = [column.name for column in unassigned if _is_auction_type(column)]
        meanings |= dict.fromkeys(auction_types, "first_price")
    time_columns = [column for column in unassigned if is_request_time(column)]
    if "time" not in named_roles.values():
        dates = [column for column in unassigned if headers.get_key(column.name) == "date"]
        dates += [
            table.sample[header] for header, role in named_roles.items() if role == "calendar_time"
        ]
        if header := _select_time(table, time_columns or dates, unassigned):
            meanings[header] = "time"
    excluded_columns = dict.fromkeys((column.name for column in time_columns), headers.DATE_REASON)
    return table.add_annotations(meanings, excluded_columns)


def _is_auction_type(column: pl.Series) -> bool:
    if column.dtype.is_nested() or not re.fullmatch(
        _AUCTION_TYPE_HEADER, headers.get_key(column.name)
    ):
        return False
    auction_types = (
        column.drop_nulls().to_frame().select(roles.parse_auction_type(pl.first(), column.dtype))
    )
    return len(auction_types) > 0 and not auction_types.to_series().has_nulls()


def is_request_time(column: pl.Series) -> bool:
    """Return whether the sample of a column holds dates that may be those of the requests."""
    name = headers.normalize_header(column.name)
    if column.is_empty() or column.null_count() * 10 > len(column):
        return False
    if headers.get_exclusion_reason(column.name) == headers.IDENTIFIER_REASON or not _holds_dates(
        name, column
    ):
        return False
    if re.search(_OTHER_TIME_HEADER, name):
        return column.is_sorted() and column.n_unique() > max(2, len(column) / 10)
    return True


def _holds_dates(name: str, column: pl.Series) -> bool:
    if column.dtype in (pl.Datetime, pl.Date):
        return True
    if column.dtype == pl.String:
        if _matches_mostly(column, _DATETIME_TEXT):
            return True
    elif not column.dtype.is_numeric():
        return False
    has_time_header = re.fullmatch(_TIME_HEADER, name)
    numbers = column.cast(pl.Float64, strict=False).drop_nulls().to_numpy()
    if len(numbers) < 0.9 * len(column):
        return False
    if not numbers.min() >= 1e5:
        return bool(has_time_header) and timestamps.are_spreadsheet_days(
            numbers.min(), numbers.max()
        )
    if not (formats := timestamps.find_numeric_formats(name, column)) or has_time_header:
        return bool(formats)
    # Under any other header, a few values or consecutive ones may be ids.
    if headers.infer_feature_type(name) or column.n_unique() < 10:
        return False
    span = numbers.max() - numbers.min()
    if formats[0] in SECONDS_PER_UNIT:
        return bool(span > 2 * len(numbers) and span * SECONDS_PER_UNIT[formats[0]] < 366 * 86_400)
    return bool(span >= column.n_unique())


def _matches_mostly(column: pl.Series, pattern: str) -> bool:
    """Test a few values first with `re`, since compiling a pattern in polars is slow."""
    if not any(re.search(pattern, value) for value in column.head(5).drop_nulls()):
        return False
    return column.str.contains(pattern).sum() >= 0.8 * len(column)


def _select_time(
    table: RawTable, candidates: list[pl.Series], columns: list[pl.Series]
) -> str | None:
    """Return the candidate with a time of day, else a clock column beside a date, else the date."""
    if not candidates:
        return None
    datetime_names = [column.name for column in candidates if not _is_date_only(column)]
    clock_names = [
        column.name
        for column in columns
        if column.dtype == pl.Time
        or (column.dtype == pl.String and _matches_mostly(column, timestamps.CLOCK_PATTERN))
    ]
    names = datetime_names or clock_names or [column.name for column in candidates]
    names = [
        name for name in names if headers.get_exclusion_reason(name) != headers.OUTCOME_REASON
    ] or names
    names = [name for name in names if headers.get_key(name) == "date"] or names
    if len(names) > 1:
        raise InputError(
            f"{table.name}: each of {truncate_repr(names, 200)} could be the time; choose with "
            f"{format_parameter('columns', {names[0]: 'time'})}"
        )
    return names[0]


def _is_date_only(column: pl.Series) -> bool:
    if column.dtype.is_temporal():
        return column.dtype == pl.Date
    if column.dtype == pl.String and _matches_mostly(column, f"^{timestamps.DATE_PATTERN}$"):
        return True
    formats = (
        [] if column.dtype.is_nested() else timestamps.find_numeric_formats(column.name, column)
    )
    return len(formats) == 1 and formats[0].endswith("%d")
