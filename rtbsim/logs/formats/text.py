"""Scan text files, and detect the header and the separator of a CSV."""

import bz2
import codecs
import csv
import gzip
import lzma
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path

import polars as pl

from rtbsim.errors import InputError, format_parameter
from rtbsim.logs.raw_table import (
    LINE,
    MAX_LINE_BYTES,
    RawTable,
    add_line_numbers,
    find_first_line,
    truncate_repr,
    validate_headers,
)
from rtbsim.logs.schema import headers

SEPARATORS = ",\t;| "
OPENERS: dict[str, Callable[..., BufferedIOBase]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
NULL_MARKERS = ["", "null", "NULL", r"\N"]
TYPED_HEADER = re.compile(r"(?s)'?(.*):(text|number|tags)")  # a header of write_log
_LINE_LENGTH_MESSAGE = (
    f"it is longer than the limit of {MAX_LINE_BYTES:,} bytes; a log has one row a line"
)


@dataclass(frozen=True)
class TextFile:
    """A `source` for polars, and its first lines in `head`, which identify the format."""

    name: str
    source: Path | bytes
    head: list[str]

    @classmethod
    def from_path(cls, path: Path) -> TextFile:
        """Return the file at `path`, decompressed in memory only if polars cannot scan it."""
        suffix = path.suffix.lower()
        with OPENERS.get(suffix, open)(path, "rb") as file:
            prefix = file.read(MAX_LINE_BYTES + 1)
            head = re.split("\r\n?|\n", prefix.decode("utf-8-sig", "replace"), maxsplit=50)[:50]
            if b"\0" in prefix:
                raise InputError(f"{path} is not UTF-8 text; save it as CSV in UTF-8")
            if len(prefix) > MAX_LINE_BYTES and len(head) == 1:
                raise InputError(f"{path}, line 1: {_LINE_LENGTH_MESSAGE}")
            # polars cannot scan bz2, xz, CR line endings, or JSON after a BOM.
            has_cr_endings = b"\n" not in prefix and b"\r" in prefix
            if (
                suffix in (".bz2", ".xz")
                or has_cr_endings
                or prefix.startswith(codecs.BOM_UTF8 + b"{")
            ):
                data = (prefix + file.read()).removeprefix(codecs.BOM_UTF8)
                return cls(str(path), data.replace(b"\r", b"\n") if has_cr_endings else data, head)
        return cls(str(path), path, head)

    @property
    def first_line(self) -> str:
        """The first line that is not blank."""
        return next((line for line in self.head if line.strip()), "")

    def scan_lines(self) -> pl.LazyFrame:
        """Return the lines in the column `line`, with their numbers."""
        return add_line_numbers(pl.scan_lines(self.source, glob=False))

    def scan_fields(
        self,
        names: list[str],
        skipped_line_count: int,
        separator: str,
        quote: str | None = '"',
        null_values: list[str] | None = None,
    ) -> pl.LazyFrame:
        """Return the fields after `skipped_line_count` lines, as the text columns `names`."""
        rows = pl.scan_csv(
            self.source,
            has_header=False,
            skip_lines=skipped_line_count,
            schema=dict.fromkeys(names, pl.String),
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
            glob=False,
            separator=separator,
            quote_char=quote,
            null_values=null_values,
        )
        return add_line_numbers(rows, skipped_line_count + 1)

    def validate_lines(self, conditions: dict[str, pl.Expr], skipped_line_count: int = 0) -> None:
        """Refuse the first line that is too long or meets one of `conditions`, keyed by message."""
        conditions = {
            _LINE_LENGTH_MESSAGE: pl.col("line").str.len_bytes() > MAX_LINE_BYTES,
            **conditions,
        }
        first_lines = (
            self.scan_lines()
            .slice(skipped_line_count)
            .select(
                **{message: find_first_line(condition) for message, condition in conditions.items()}
            )
        )
        for message, line in first_lines.collect(engine="streaming").row(0, named=True).items():
            if line is not None:
                raise InputError(f"{self.name}, line {line}: {message}")


def split_cells(line: str, separator: str) -> list[str]:
    """Return the fields of a CSV `line`, or the whole line if it is malformed."""
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]


def open_delimited_file(file: TextFile, declared_headers: Collection[str]) -> RawTable:
    """Return the rows of a CSV. `declared_headers` are those of the `columns` option."""
    header_index, separator = _find_header(file, declared_headers)
    header_cells = split_cells(file.head[header_index], separator)
    while header_cells and not header_cells[-1].strip():
        header_cells.pop()
    annotations = {
        i: match for i, cell in enumerate(header_cells) if (match := TYPED_HEADER.fullmatch(cell))
    }
    names = [
        annotations[i][1] if i in annotations else headers.normalize_header(cell) or f"unnamed_{i}"
        for i, cell in enumerate(header_cells)
    ]
    validate_headers(file.name, names)
    _validate_field_counts(file, header_index, separator, len(names))
    rows = file.scan_fields(names, header_index + 1, separator=separator).with_columns(
        _unescape_field(pl.nth(i + 1)) if i in annotations else _strip_field(pl.nth(i + 1))
        for i in range(len(names))
    )
    feature_types = {
        match[1]: match[2].replace("text", "category") for match in annotations.values()
    }
    return RawTable(
        file.name,
        f"text separated by {separator!r}",
        rows.filter(pl.any_horizontal(pl.exclude(LINE).is_not_null())),
        meanings={
            name: feature_type
            for name, feature_type in feature_types.items()
            if name not in headers.ROLES
        },
        verbatim_columns=frozenset(feature_types),
        is_native=feature_types.get("click") == "number",
        notes=(f"lines above the header, skipped: {header_index}",) if header_index else (),
    )


def _strip_field(field: pl.Expr) -> pl.Expr:
    field = field.str.strip_chars()
    return pl.when(~field.is_in(NULL_MARKERS)).then(field)


def _unescape_field(field: pl.Expr) -> pl.Expr:
    return field.str.strip_prefix("'")


def _find_header(file: TextFile, declared_headers: Collection[str]) -> tuple[int, str]:
    """Return the line index and separator that give the most known column names."""
    declared_keys = {headers.get_key(name) for name in declared_headers}

    def score_candidate(candidate: tuple[int, str]) -> tuple[int, int]:
        line_index, separator = candidate
        line = file.head[line_index]
        row = split_cells(line, separator)
        text_cells = (
            cell for cell in row[:10_000] if len(cell) < 200 and re.search(r"[^\W\d]", cell)
        )
        names = {TYPED_HEADER.sub(r"\1", cell) for cell in text_cells}
        known_names = {
            name
            for name in names
            if headers.get_role(name) or headers.get_key(name) in declared_keys
        }
        # Spaces also separate the words of a title, or of one name.
        is_plausible = separator != " " or not re.search("[,;|\t]", line)
        return (len(known_names), len(row) if known_names else 0) if is_plausible else (0, 0)

    candidates = [(i, separator) for i in range(len(file.head)) for separator in SEPARATORS]
    header_index, separator = best = max(candidates, key=score_candidate)
    if not score_candidate(best)[0]:
        raise InputError(
            f"{file.name}: no header names a click and a price (the file starts "
            f"{truncate_repr(file.first_line)}); add a header line, or name its columns with "
            f"{format_parameter('columns', {'HEADER1': 'click', 'HEADER2': 'price'})}"
        )
    for i, line in enumerate(file.head[:header_index]):
        if sum(bool(re.fullmatch(r"[\d.,]+", cell)) for cell in split_cells(line, separator)) > 1:
            raise InputError(f"{file.name}, line {i + 1}: a row above the header; move it below")
    return header_index, separator


def _validate_field_counts(
    file: TextFile, header_index: int, separator: str, field_count: int
) -> None:
    """Refuse rows with too few or too many fields, which polars would pad or truncate."""
    line = pl.col("line")
    is_unclosed = line.str.count_matches('"', literal=True) % 2 == 1
    unquoted = line.str.replace_all('"[^"]*"', "q")
    trimmed = unquoted.str.strip_chars_end(separator + " \t")
    has_too_few_fields = (trimmed != "") & (
        unquoted.str.count_matches(separator, literal=True) < field_count - 1
    )
    has_too_many_fields = trimmed.str.count_matches(separator, literal=True) >= field_count
    expected = f"the header's {field_count} fields"
    conditions = {
        "a quote is not closed; double a quote in text, and keep a row on one line": (is_unclosed),
        f"it has fewer than {expected}; complete the row or delete it": has_too_few_fields,
        f"it has more than {expected}; quote a value that holds {separator!r}": has_too_many_fields,
    }
    file.validate_lines(conditions, header_index)
