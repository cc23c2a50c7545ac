"""The uninterpreted rows of a log, with the line numbers that error messages cite."""

import lzma
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import polars as pl

from rtbsim.errors import InputError

MAX_COLUMNS = 2_000
MAX_LINE_BYTES = 1 << 20
LINE = "#line"  # file index * FILE_INDEX_STRIDE + line number in that file
FILE_INDEX_STRIDE = 1 << 40
SAMPLE_ROW_COUNT = 1_000  # number and date formats are inferred from these; all rows are validated


class RowCheck(NamedTuple):
    """A condition on rows. The error for the first invalid row quotes `column` and `message`."""

    is_invalid: pl.Expr
    column: str
    message: str


@dataclass(frozen=True)
class RawTable:
    """Rows with a `LINE` column, and the metadata that their format defines."""

    name: str
    format: str
    rows: pl.LazyFrame
    location_unit: str = "line"  # what `LINE` counts: "line", "record" or "row"
    file_names: tuple[str, ...] = ()  # by file index, if the source is a directory
    is_typed: bool = False  # a String column holds text, not unparsed numbers
    is_native: bool = False  # written by write_log
    unit: str | None = None
    meanings: dict[str, str] = field(default_factory=dict)  # header -> role or feature type
    excluded_columns: dict[str, str] = field(default_factory=dict)  # header -> reason
    verbatim_columns: frozenset[str] = frozenset()  # exempt from inference and validation
    allows_repeated_ids: bool = False  # the data set's published totals count them
    row_checks: tuple[RowCheck, ...] = ()
    notes: tuple[str, ...] = ()

    @cached_property
    def schema(self) -> pl.Schema:
        """The schema of `rows`."""
        return self.rows.collect_schema()

    @cached_property
    def sample(self) -> pl.DataFrame:
        """The first `SAMPLE_ROW_COUNT` rows."""
        return self.rows.head(SAMPLE_ROW_COUNT).collect()

    def get_headers(self) -> list[str]:
        """Return the names of the source's columns, without internal ones."""
        return [name for name in self.schema if not name.startswith("#")]

    def is_declared(self, header: str) -> bool:
        """Return whether the format defines the meaning of the column `header`."""
        return header in self.meanings or header in self.verbatim_columns

    def format_row_error(self, line: int, column: str, message: str) -> str:
        """Return `message`, prefixed with the location of `line` and its value of `column`."""
        row = self.rows.filter(pl.col(LINE) == line).select(column).head(1)
        value = row.collect(engine="streaming").row(0)[0]
        text = "empty" if value is None else truncate_repr(value)
        location = self.format_location(line)
        return f"{location}: {truncate_repr(column.lstrip('#'))} is {text}; {message}"

    def format_location(self, line: int) -> str:
        """Return the file and the line number of a `LINE` value."""
        file_index, line = divmod(line, FILE_INDEX_STRIDE)
        file_name = self.file_names[file_index] if self.file_names else self.name
        return f"{file_name}, {self.location_unit} {line}"

    def add_annotations(
        self, meanings: dict[str, str], excluded_columns: dict[str, str]
    ) -> RawTable:
        """Return the table with `meanings` and `excluded_columns` added, and the same sample."""
        table = replace(
            self,
            meanings=self.meanings | meanings,
            excluded_columns=self.excluded_columns | excluded_columns,
        )
        vars(table).update(schema=self.schema, sample=self.sample)
        return table


def add_line_numbers(rows: pl.LazyFrame, start: int = 1) -> pl.LazyFrame:
    """Return `rows` with a `LINE` column that counts from `start`."""
    return rows.with_row_index(LINE).with_columns(pl.col(LINE).cast(pl.Int64) + start)


def find_first_line(condition: pl.Expr) -> pl.Expr:
    """Return the minimum `LINE` at which `condition` holds, or null."""
    return pl.when(condition).then(pl.col(LINE)).min()


def truncate_repr(value: object, width: int = 60) -> str:
    """Return `repr(value)`, which escapes control characters, in at most `width` characters."""
    text = repr(value)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def validate_headers(name: str, headers: Sequence[str]) -> None:
    """Refuse `headers` that are too many, repeated or reserved in the log called `name`."""
    if len(headers) > MAX_COLUMNS:
        raise InputError(
            f"{name} has {len(headers):,} columns and the limit is {MAX_COLUMNS:,}; "
            "keep a category in one column, and sparse features in one column of tags"
        )
    for header, count in Counter(headers).items():
        if count > 1:
            raise InputError(
                f"{name}: {count} columns are named {truncate_repr(header)}; rename them"
            )
        # polars reads "*" and "^" as patterns, and "#" marks internal columns.
        if header == "*" or header.startswith(("^", "#")):
            raise InputError(f"{name}: a column cannot be named {truncate_repr(header)}; rename it")


@contextmanager
def convert_read_errors(name: str) -> Iterator[None]:
    """Convert polars, I/O and decompression errors to an `InputError` about the log `name`."""
    polars_errors = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
    try:
        yield
    except (*polars_errors, OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = str(error).partition("\n")[0]
        if "utf8" in cause.lower().replace("-", ""):
            raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from error
        raise InputError(f"{name} cannot be used: {truncate_repr(cause, 200)}") from error
