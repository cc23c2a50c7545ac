"""Detect the format of a source, and open it as a `RawTable`."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from rtbsim.errors import InputError
from rtbsim.logs.formats import auctionnet, directories, ipinyou, nested, text
from rtbsim.logs.raw_table import RawTable, add_line_numbers, validate_headers

if TYPE_CHECKING:
    import pandas as pd

type LogSource = str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | pd.DataFrame

METADATA = {"rtbsim.log": "money per impression, time in seconds"}


def get_source_name(source: LogSource) -> str:
    """Return the name of `source` in error messages."""
    return str(source) if isinstance(source, str | os.PathLike) else "the log"


def open_table(source: LogSource, declared_headers: Collection[str]) -> RawTable:
    """Return the rows of `source`. `declared_headers` are those of the `columns` option."""
    if isinstance(source, str | os.PathLike):
        table = _open_path(Path(source).expanduser(), declared_headers)
    elif isinstance(source, pl.DataFrame | pl.LazyFrame):
        table = _open_frame("the log", "polars frame", source.lazy(), declared_headers)
    elif hasattr(source, "iloc") and hasattr(source, "columns"):
        table = _open_frame(
            "the log", "pandas frame", _convert_pandas_frame(source).lazy(), declared_headers
        )
    else:
        type_name = type(source).__name__
        raise InputError(f"a log must be a path or a polars or pandas frame, not {type_name}")
    if auctionnet.has_headers(table):
        return auctionnet.adapt_table(table)
    return ipinyou.adapt_table(table) if ipinyou.has_headers(table) else table


def _open_path(path: Path, declared_headers: Collection[str]) -> RawTable:
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if path.is_dir():
        return _open_directory(path, declared_headers)
    if not path.is_file():
        raise InputError(
            f"{path} must be a regular file, since it is read more than once; save it first"
        )
    with path.open("rb") as binary_file:
        if binary_file.read(4) == b"PAR1":
            return _open_parquet(path, [path], declared_headers)
    file = text.TextFile.from_path(path)
    if not file.first_line:
        raise InputError(f"{path} is empty")
    if file.first_line.lstrip().startswith(("{", "[{")) or file.first_line.strip() == "[":
        return nested.open_json_lines(file, declared_headers)
    return ipinyou.open_headerless_file(file) or text.open_delimited_file(file, declared_headers)


def _open_directory(directory: Path, declared_headers: Collection[str]) -> RawTable:
    if parts := sorted([*directory.glob("*.parquet"), *directory.glob("*=*/**/*.parquet")]):
        return _open_parquet(directory, parts, declared_headers)
    if ipinyou.is_raw_directory(directory):
        return ipinyou.open_raw_directory(directory)
    if not (paths := directories.list_text_files(directory)):
        raise InputError(f"{directory} holds no Parquet, CSV, JSON Lines or iPinYou files")
    return directories.concatenate_tables(
        directory, paths, [_open_path(path, declared_headers) for path in paths]
    )


def open_normalized_frame(frame: pl.DataFrame | pl.LazyFrame) -> RawTable:
    """Return a frame that is already in the form of `read_log`, as a native table."""
    validate_headers("the log", frame.collect_schema().names())
    table = RawTable(
        "the log",
        "polars frame",
        add_line_numbers(frame.lazy()),
        location_unit="row",
        is_typed=True,
    )
    return replace(
        table, is_native=True, unit="impression", verbatim_columns=frozenset(table.get_headers())
    )


def has_log_metadata(path: Path) -> bool:
    """Return whether `write_log` wrote the Parquet file at `path`."""
    return METADATA.items() <= pl.read_parquet_metadata(path).items()


def _open_parquet(path: Path, parts: list[Path], declared_headers: Collection[str]) -> RawTable:
    is_partitioned = any(path not in (part, part.parent) for part in parts)
    rows = pl.scan_parquet(parts, glob=False, hive_partitioning=is_partitioned)
    table = _open_frame(str(path), "Parquet", rows, declared_headers)
    if all(map(has_log_metadata, parts)):
        return replace(
            table,
            is_native=True,
            unit="impression",
            verbatim_columns=frozenset(table.get_headers()),
        )
    return table


def _open_frame(
    name: str, format_name: str, rows: pl.LazyFrame, declared_headers: Collection[str]
) -> RawTable:
    return RawTable(
        name,
        format_name,
        add_line_numbers(nested.flatten_columns(name, rows, declared_headers)),
        location_unit="row",
        is_typed=True,
    )


def _convert_pandas_frame(frame: pd.DataFrame) -> pl.DataFrame:
    """Convert `frame` column by column, since `polars.from_pandas` needs pyarrow for text."""
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    elif frame.index.dtype.kind == "M":
        frame = frame.reset_index(names="time", allow_duplicates=True)
    columns = []
    for name, column in frame.items():
        values = column.to_numpy()
        # A nullable integer column converts to floats, which merge ids above 2**53.
        if values.dtype.kind not in "biuf" or values.dtype.kind != column.dtype.kind:
            values = column.astype(object).where(column.notna(), None).tolist()
        series = pl.Series(str(name), values, strict=False, nan_to_null=True)
        columns.append(series.cast(pl.String) if column.dtype == "category" else series)
    return pl.DataFrame(columns)
