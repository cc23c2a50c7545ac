"""Rows that repeat an auction or impression id."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl

from rtbsim.errors import format_parameter
from rtbsim.logs.raw_table import LINE, RawTable
from rtbsim.logs.schema import headers, scalars

ROW_ID = "#id"
_GENERIC_ID = r"id|uuid|guid|(.*_)?event_?(id|uuid)"
_IMPRESSION_ID = r"(.*_)?imp(ression)?_?(id|uuid|guid|key)"
# One auction has a row for each of its slots, and for each ad that bid in it.
_SCOPE = (
    r"(advertiser|bidder|seat|campaign|lineitem|adgroup|creative|ad|(ad)?slot|placement|adunit"
    r"|(imp)?tag|position|pos|rank)(id|index|number)?"
)


class Duplicates(NamedTuple):
    """The lines to drop, and the first pair of lines with one id and different values, if any."""

    dropped_lines: pl.Series
    conflict: tuple[int, int] | None


def find_id_columns(table: RawTable, declared: Mapping[str, str]) -> list[str]:
    """Return the headers that together identify an auction or an impression."""
    if declared_headers := [header for header, meaning in declared.items() if meaning == "id"]:
        return declared_headers
    if table.is_native or table.allows_repeated_ids:
        return []
    names = {
        header: headers.normalize_header(header)
        for header in table.get_headers()
        if header not in declared
    }
    ids = [
        header
        for header, name in names.items()
        if (name == "request" or re.fullmatch(headers.ROW_ID_PATTERN, name))
        and not table.schema[header].is_nested()
    ]
    specific = [header for header in ids if not re.fullmatch(_GENERIC_ID, names[header])]
    # OpenRTB numbers impressions within their request, whose own id is then part of the key.
    is_index = [
        re.fullmatch(_IMPRESSION_ID, names[header])
        and (table.sample[header].cast(pl.String).str.len_bytes() <= 2).all()
        for header in specific
    ]
    return ids if all(is_index) else specific


def hash_row_id(table: RawTable, id_columns: Sequence[str]) -> pl.Expr:
    """Return a hash of each row's ids and scope; null where every id is missing."""
    schema = table.schema
    scope = [
        header
        for header in table.get_headers()
        if re.fullmatch(_SCOPE, headers.get_key(header)) and not schema[header].is_nested()
    ]
    has_id = (~scalars.is_placeholder_id(pl.col(header), schema[header]) for header in id_columns)
    key = pl.struct(list(dict.fromkeys([*id_columns, *scope]))).hash()
    return pl.when(pl.any_horizontal(has_id)).then(key)


def find_duplicates(
    rows: pl.LazyFrame, compared_columns: Sequence[str], keep_last: bool
) -> Duplicates:
    """Return the rows that repeat a `ROW_ID`, and the first conflict in `compared_columns`."""
    row_id = pl.col(ROW_ID)
    counts = rows.filter(row_id.is_not_null()).group_by(ROW_ID).agg(pl.len().alias("#count"))
    repeated_ids = counts.filter(pl.col("#count") > 1).collect(engine="streaming")[ROW_ID]
    repeated = rows.filter(row_id.is_in(repeated_ids.implode()))
    repeated = repeated.select(LINE, ROW_ID, content=pl.struct(compared_columns).hash())
    hashes = repeated.collect(engine="streaming").sort(LINE)
    conflicts = hashes.with_columns(first_line=pl.col(LINE).first().over(ROW_ID)).filter(
        pl.col("content") != pl.col("content").first().over(ROW_ID)
    )
    is_kept = row_id.is_last_distinct() if keep_last else row_id.is_first_distinct()
    conflict = (conflicts["first_line"][0], conflicts[LINE][0]) if len(conflicts) else None
    return Duplicates(hashes.filter(~is_kept)[LINE], conflict)


def format_conflict(table: RawTable, id_column: str, first_line: int, second_line: int) -> str:
    """Return the error message for two rows with one id and different values."""
    message = (
        f"{table.format_location(first_line)} has the same id but other values; pass "
        f"{format_parameter('duplicates', 'first')} or 'last' to keep one row for each id, "
        "or 'keep' if they are different impressions"
    )
    return table.format_row_error(second_line, id_column, message)
