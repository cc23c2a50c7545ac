"""A directory of text files, read as one log."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from rtbsim.errors import InputError
from rtbsim.logs.formats.text import OPENERS
from rtbsim.logs.raw_table import FILE_INDEX_STRIDE, LINE, RawTable, truncate_repr

_SUFFIXES = (".csv", ".tsv", ".txt", ".log", ".jsonl", ".ndjson", ".json")


def list_text_files(directory: Path) -> list[Path]:
    """Return the non-empty log files at any depth, without hidden, marker and README files."""
    files: dict[Path, Path] = {}
    for path in sorted(directory.rglob("*")):
        uncompressed_path = path.with_suffix("") if path.suffix.lower() in OPENERS else path
        names = path.relative_to(directory).parts
        is_auxiliary = any(name.lower().startswith((".", "_", "readme")) for name in names)
        is_log = uncompressed_path.suffix.lower() in _SUFFIXES or uncompressed_path.name.startswith(
            "part-"
        )
        if is_log and not is_auxiliary and path.is_file() and path.stat().st_size:
            files.setdefault(uncompressed_path, path)  # a file precedes its compressed copy
    return list(files.values())


def concatenate_tables(
    directory: Path, paths: Sequence[Path], tables: Sequence[RawTable]
) -> RawTable:
    """Return `tables`, read from `paths`, as one. `key=value` subdirectories become columns."""
    first_table = tables[0]
    parts = []
    for index, (path, table) in enumerate(zip(paths, tables, strict=True)):
        # A JSON record omits its null fields, so those files may differ in their columns.
        unshared_headers = (
            set(table.get_headers()) ^ set(first_table.get_headers())
            if table.location_unit == "line"
            else set()
        )
        if unshared_headers or (table.location_unit, table.unit) != (
            first_table.location_unit,
            first_table.unit,
        ):
            cause = (
                f"the columns {truncate_repr(sorted(unshared_headers))}"
                if unshared_headers
                else "format"
            )
            raise InputError(
                f"{table.name} and {first_table.name} differ in {cause}; keep only the "
                f"files of one log in {directory}, or pass the path of one file"
            )
        pairs = (name.partition("=") for name in path.relative_to(directory).parent.parts)
        partition_columns = {
            key: pl.lit(value)
            for key, separator, value in pairs
            if separator and key not in table.get_headers()
        }
        parts.append(
            table.rows.with_columns(pl.col(LINE) + index * FILE_INDEX_STRIDE, **partition_columns)
        )
    return replace(
        first_table,
        name=str(directory),
        format=f"{len(tables):,} files of {first_table.format}",
        rows=pl.concat(parts, how="diagonal_relaxed"),
        file_names=tuple(table.name for table in tables),
    )
