"""JSON Lines, and the flattening of nested objects in any source."""

import glob
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import polars as pl

from rtbsim.errors import InputError, format_parameter
from rtbsim.logs.formats.text import TextFile
from rtbsim.logs.raw_table import RawTable, add_line_numbers, truncate_repr, validate_headers
from rtbsim.logs.schema import headers


def open_json_lines(file: TextFile, declared_headers: Collection[str]) -> RawTable:
    """Return the records of `file`. `declared_headers` are those of the `columns` option."""
    line = pl.col("line").str.strip_chars()
    is_invalid = (line != "") & ~(
        line.str.starts_with("{") & line.str.json_path_match("$").is_not_null()
    )
    message = "it is not a JSON object; write one whole object a line, with null in place of NaN"
    file.validate_lines({message: is_invalid})
    source = glob.escape(str(file.source)) if isinstance(file.source, Path) else file.source
    rows = pl.scan_ndjson(source, infer_schema_length=None)
    try:
        schema = rows.collect_schema()
        rows = pl.scan_ndjson(source, schema=schema)
        # polars infers an object for a mix of objects and scalars, and fails only on reading it.
        if any(dtype == pl.Struct for dtype in schema.values()):
            rows.select(pl.col(pl.Struct).hash().max()).collect(engine="streaming")
    except pl.exceptions.SchemaError, pl.exceptions.ComputeError:
        rows = _read_irregular_records(file, declared_headers)
    return RawTable(
        file.name,
        "JSON Lines",
        add_line_numbers(flatten_columns(file.name, rows, declared_headers)),
        "record",
    )


def flatten_columns(
    log_name: str, rows: pl.LazyFrame, declared_headers: Collection[str]
) -> pl.LazyFrame:
    """Return `rows` with each field of a nested object as a column `parent_field`.

    A list of at most one object, as OpenRTB's `imp` usually is, counts as that object. Columns in
    `declared_headers`, and longer lists of objects, are unchanged.
    """
    declared_keys = set(map(headers.get_key, declared_headers))

    def flatten_column(name: str, column: pl.Expr, dtype: object) -> Iterator[tuple[str, pl.Expr]]:
        if dtype in (pl.Struct, pl.List) and headers.get_key(name) in declared_keys:
            yield name, column
        elif isinstance(dtype, pl.Struct):
            for index, field in enumerate(dtype.fields):
                yield from flatten_column(f"{name}_{field.name}", column.struct[index], field.dtype)
        elif (
            isinstance(dtype, pl.List)
            and dtype.inner == pl.Struct
            and rows.select((column.list.len() <= 1).all()).collect(engine="streaming").item()
        ):
            yield from flatten_column(name, column.list.first(), dtype.inner)
        else:
            yield name, column

    schema = rows.collect_schema()
    validate_headers(log_name, schema.names())
    if not any(dtype.is_nested() for dtype in schema.values()):
        return rows
    columns = [pair for name in schema for pair in flatten_column(name, pl.col(name), schema[name])]
    validate_headers(log_name, [name for name, _ in columns])
    return rows.select(column.alias(name) for name, column in columns)


def _read_irregular_records(file: TextFile, declared_headers: Collection[str]) -> pl.LazyFrame:
    """Read records that have no common schema, in memory, with each irregular field as JSON text.

    A field is irregular if it is an object, a list or a scalar in different records. It is refused
    unless it, or an object that contains it, is in `declared_headers`.
    """
    lines = file.scan_lines().collect()["line"]
    records = [json.loads(line) for line in lines if line.strip()]
    declared_keys = set(map(headers.get_key, declared_headers))

    def normalize_fields(objects: list[dict[str, Any]], prefix: str) -> None:
        for field in dict.fromkeys(name for item in objects for name in item):
            name = prefix + field
            parents = [item for item in objects if item.get(field) is not None]
            children = [item[field] for item in parents]
            shapes = set(map(_get_shape, children))
            while shapes == {"list"}:
                children = [
                    element for child in children for element in child if element is not None
                ]
                shapes = set(map(_get_shape, children))
            if headers.get_key(name) in declared_keys and (len(shapes) > 1 or shapes == {"object"}):
                for item in parents:
                    item[field] = json.dumps(item[field])
            elif len(shapes) > 1:
                types = " and ".join(sorted(shapes))
                raise InputError(
                    f"{file.name}: {truncate_repr(name)} mixes values of type {types}"
                    f"; give it one type, or pass {format_parameter('columns', {name: 'ignore'})}"
                )
            elif shapes == {"object"}:
                normalize_fields(children, f"{name}_")

    normalize_fields(records, "")
    text = "\n".join(map(json.dumps, records)).encode()
    return pl.read_ndjson(text, infer_schema_length=None).lazy()


def _get_shape(value: object) -> str:
    return "object" if isinstance(value, dict) else "list" if isinstance(value, list) else "scalar"
