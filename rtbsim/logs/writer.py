"""Write a log that `read_log` reads without options."""

import os
from pathlib import Path

import polars as pl

from rtbsim._core.files import write_user_file
from rtbsim.errors import InputError
from rtbsim.logs.formats.detection import METADATA, has_log_metadata
from rtbsim.logs.formats.text import TYPED_HEADER, TextFile, split_cells
from rtbsim.logs.raw_table import convert_read_errors, truncate_repr, validate_headers
from rtbsim.logs.schema.headers import MONEY_ROLES

_ESCAPED_PREFIX_PATTERN = (
    r"^([-=+@\s']|$)"  # text that a spreadsheet would evaluate, or that would parse as missing
)


def write_log(
    log: pl.DataFrame | pl.LazyFrame, path: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Stream `log`, with money per one impression, to a `.parquet` or `.csv` file.

    Parquet keeps every type. CSV states units and feature types in its headers, and its numeric
    features are read back as Float64. The file appears only once it is complete.

    log: a frame in the form that `read_log` returns.
    path: the file to write. A log that `write_log` wrote there is replaced.
    overwrite: replace any other file at `path` too.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in (".parquet", ".csv"):
        raise InputError(f"{path}: the name of a log must end in .parquet or .csv")
    if not isinstance(log, pl.DataFrame | pl.LazyFrame):
        raise InputError(f"write_log takes a polars frame, not {type(log).__name__}; see read_log")
    if not {"click", "price"} <= set(log.collect_schema()):
        raise InputError("a log to write needs the columns click and price; see read_log")
    validate_headers("the log", log.collect_schema().names())
    with (
        convert_read_errors(str(path)),
        write_user_file(path, "log", _is_written_log, overwrite) as temporary_path,
    ):
        if suffix == ".csv":
            _format_csv_columns(log.lazy()).sink_csv(temporary_path)
        else:
            log.lazy().sink_parquet(temporary_path, metadata=METADATA)


def _is_written_log(path: Path) -> bool:
    if path.suffix.lower() == ".parquet":
        return has_log_metadata(path)
    names = split_cells(TextFile.from_path(path).first_line, ",")
    return "price_per_impression" in names and all(
        TYPED_HEADER.fullmatch(name) or name.removesuffix("_per_impression") in MONEY_ROLES
        for name in names
    )


def _format_csv_columns(log: pl.LazyFrame) -> pl.LazyFrame:
    columns = []
    for name, dtype in log.collect_schema().items():
        column = pl.col(name)
        type_tag = "number"
        if dtype.is_nested():
            column = column.cast(pl.List(pl.String))
            type_tag = "tags"
            _refuse_unrepresentable(
                log, name, column.list.eval(pl.element().str.contains(",|^$")).list.any()
            )
            column = column.list.join(",")
        elif isinstance(dtype, pl.Datetime) and dtype.time_zone:  # RFC 9557
            column = column.dt.to_string("%Y-%m-%dT%H:%M:%S%.f%:z") + f"[{dtype.time_zone}]"
            type_tag = "text"
        elif not dtype.is_numeric():
            column = column.cast(pl.String)
            type_tag = "text"
        elif dtype == pl.Float32:
            column = column.cast(pl.Float64)
        if type_tag != "number":
            _refuse_unrepresentable(log, name, column.str.contains("[\r\n]"))
            column = column.str.replace(_ESCAPED_PREFIX_PATTERN, "'$1")
        header = f"{name}_per_impression" if name in MONEY_ROLES else f"{name}:{type_tag}"
        columns.append(column.alias(header if header[0].isalnum() else f"'{header}"))
    return log.select(columns)


def _refuse_unrepresentable(log: pl.LazyFrame, name: str, is_unrepresentable: pl.Expr) -> None:
    if log.select(is_unrepresentable.any()).collect(engine="streaming").item():
        raise InputError(
            f"{truncate_repr(name)} holds a line break, or a tag that is empty or has a comma; "
            "write a .parquet file instead"
        )
