"""The formats of the iPinYou data (Liao et al., 2014). Prices are fen per 1000 impressions.

The features are the standard set of Zhang et al. (2014), "Real-time bidding benchmarking with
iPinYou dataset".
"""

import re
from dataclasses import replace
from pathlib import Path

import polars as pl

from rtbsim.errors import InputError
from rtbsim.logs.formats.text import NULL_MARKERS, OPENERS, TextFile, split_cells
from rtbsim.logs.raw_table import (
    FILE_INDEX_STRIDE,
    LINE,
    MAX_LINE_BYTES,
    RawTable,
    RowCheck,
    validate_headers,
)
from rtbsim.logs.schema import scalars
from rtbsim.logs.schema.headers import IDENTIFIER_REASON, get_key

RAW_FIELDS = [
    *("bidid", "timestamp", "logtype", "ipinyouid", "useragent", "ip", "region", "city"),
    *("adexchange", "domain", "url", "urlid", "slotid", "slotwidth", "slotheight"),
    *("slotvisibility", "slotformat", "slotprice", "creative", "bidprice", "payprice", "keypage"),
    *("advertiser", "usertag"),
]
PROCESSED_FIELDS = ["click", "weekday", "hour", *RAW_FIELDS, "nclick", "nconversation"]
COUNT_FIELDS = PROCESSED_FIELDS[-2:]  # the last fields in test files
LAYOUT_BY_FIELD_COUNT = {
    22: RAW_FIELDS[:22],
    24: RAW_FIELDS,
    25: PROCESSED_FIELDS[:25],
    26: RAW_FIELDS + COUNT_FIELDS,
    27: PROCESSED_FIELDS[:27],
    29: PROCESSED_FIELDS,
}
CATEGORIES = [
    *("weekday", "hour", "region", "city", "adexchange", "domain", "slotid", "slotvisibility"),
    *("slotformat", "creative", "advertiser", "useragent", "slotsize", "floor_bucket"),
]
MEANINGS = dict.fromkeys(CATEGORIES, "category") | {"usertag": "tags"}
EXCLUDED_COLUMNS = {
    **dict.fromkeys(("bidid", "ip", "url", "urlid"), IDENTIFIER_REASON),
    **dict.fromkeys(("logtype", "nclick", "nconversation"), "known only after the auction"),
    **dict.fromkeys(("slotwidth", "slotheight"), "merged into slotsize"),
    "keypage": "not among the standard features",
}
# The first match is used, in make-ipinyou-data's order, so that both formats agree.
OPERATING_SYSTEMS = ("windows", "ios", "mac", "android", "linux")
BROWSERS = ("chrome", "sogou", "maxthon", "safari", "firefox", "theworld", "opera", "ie")
FLOOR_EDGES = (0, 10, 50, 100)
CANONICAL_YZX_PATTERN = r"^[0-9]+ [0-9.]+( [0-9]+:1)*$"


def has_headers(table: RawTable) -> bool:
    """Return whether `table` has iPinYou's columns."""
    required = {"payprice", "slotprice", "slotwidth", "slotheight"}
    return not table.is_native and required <= set(map(get_key, table.get_headers()))


def adapt_table(table: RawTable) -> RawTable:
    """Return a `table` that has iPinYou's headers with its unit and the standard features."""
    rows = table.rows.rename(
        {name: get_key(name) for name in table.get_headers() if get_key(name) in PROCESSED_FIELDS}
    )
    schema = rows.collect_schema()
    fields = {
        name: scalars.parse_string(pl.col(name), schema[name])
        for name in schema
        if name in PROCESSED_FIELDS
    }
    if (
        not table.verbatim_columns
    ):  # saved again by pandas, which writes 1.0 for 1 if a value is missing
        fields = {name: column.str.strip_suffix(".0") for name, column in fields.items()}
    derived = _derive_features(fields)
    if "nclick" in fields and "click" not in fields:
        derived["click"] = fields["nclick"].cast(pl.Int32, strict=False) > 0
    if "nconversation" in fields:
        derived["conversion"] = fields["nconversation"] != "0"
    feature_names = [name for name in MEANINGS if name in derived]
    has_no_price = pl.col("payprice").is_null()
    return replace(
        table,
        format=f"iPinYou, {table.format}",
        rows=rows.with_columns(**derived).select(*feature_names, pl.exclude(feature_names)),
        unit="cpm",
        meanings={name: MEANINGS[name] for name in feature_names},
        excluded_columns=EXCLUDED_COLUMNS,
        allows_repeated_ids=True,
        row_checks=table.row_checks
        or (RowCheck(has_no_price, "payprice", "every iPinYou row has a price"),),
    )


def _derive_features(fields: dict[str, pl.Expr]) -> dict[str, pl.Expr]:
    features: dict[str, pl.Expr] = {
        name: pl.when(fields[name] != "Na").then(fields[name])
        for name in MEANINGS
        if name in fields
    }
    floor = fields["slotprice"].str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    features["floor_bucket"] = pl.sum_horizontal(floor > edge for edge in FLOOR_EDGES).cast(str)
    features["slotsize"] = pl.concat_str(fields["slotwidth"], fields["slotheight"], separator="x")
    if "weekday" not in fields and {"timestamp", "useragent"} <= fields.keys():  # raw format
        timestamp = fields["timestamp"]
        user_agent = fields["useragent"].str.to_lowercase()
        day = timestamp.str.head(8).str.to_date("%Y%m%d", strict=False)
        features["weekday"] = (day.dt.weekday() % 7).cast(pl.String)
        features["hour"] = timestamp.str.slice(8, 2)
        features["useragent"] = (
            _find_first_match(user_agent, OPERATING_SYSTEMS)
            + "_"
            + _find_first_match(user_agent, BROWSERS)
        )
    if "hour" in features:  # "07" in some formats, "7" in others
        features["hour"] = features["hour"].str.pad_start(2, "0").str.strip_prefix("0")
    return features


def _find_first_match(user_agent: pl.Expr, names: tuple[str, ...]) -> pl.Expr:
    matches = (
        pl.when(user_agent.str.contains(name, literal=True)).then(pl.lit(name)) for name in names
    )
    return pl.coalesce(*matches, pl.lit("other"))


def open_headerless_file(file: TextFile) -> RawTable | None:
    """Return `file` as yzx, `click price pctr` or an iPinYou log; None if it is none of them."""
    if re.fullmatch(r"\s*\d+\s+[\d.]+(\s+\d+:\S+)*\s*", file.first_line) and ":" in "".join(
        file.head
    ):
        return _open_yzx_file(file)
    if re.fullmatch(r"\s*\d+\s+[\d.,]+\s+[\d.,eE+-]+\s*", file.first_line):
        return _open_pctr_file(file)
    if layout := _detect_layout(file):
        if "click" not in layout and "nclick" not in layout:
            raise InputError(
                f"{file.name} is one raw iPinYou file; pass its directory, with the clk files"
            )
        format_name = "make-ipinyou-data log" if "click" in layout else "raw test file"
        return _open_tab_separated(file.name, format_name, [file], layout)
    if re.fullmatch(
        r"\s*[01]\s+[\d.,]+\s+([01]|[01]?[.,]\d+|[\d.,]+[eE]-\d+)(\s+\S+)+\s*", file.first_line
    ):
        return _open_pctr_file(file)
    return None


def _detect_layout(file: TextFile) -> list[str] | None:
    row = split_cells(file.first_line.replace('"', ""), "\t")
    layout = LAYOUT_BY_FIELD_COUNT.get(len(row))
    # Season 1's test files have 24 fields too, but end in counts: a user tag has five digits.
    if layout == RAW_FIELDS and re.fullmatch(r"\d{1,3}", row[-1].strip()):
        layout = RAW_FIELDS[:22] + COUNT_FIELDS
    is_time = layout and re.match(r"\d{14}|\d[.,]\d+E", row[layout.index("timestamp")])
    return layout if is_time else None


def _open_tab_separated(
    name: str, format_name: str, files: list[TextFile], layout: list[str]
) -> RawTable:
    rows = pl.concat(
        file.scan_fields([*layout, "#surplus field"], 0, "\t", None, NULL_MARKERS).with_columns(
            pl.col(LINE) + file_index * FILE_INDEX_STRIDE
        )
        for file_index, file in enumerate(files)
    )
    message = f"a row has {len(layout)} fields separated by tabs; correct or delete the row"
    checks = [
        RowCheck(pl.col("#surplus field").is_not_null(), "#surplus field", message),
        RowCheck(pl.col("payprice").is_null(), "payprice", message),
    ]
    if "advertiser" in layout:
        advertiser_id = pl.col("advertiser").cast(pl.Int32, strict=False)
        checks.append(RowCheck(advertiser_id.is_null(), "advertiser", message))
    return RawTable(
        name,
        format_name,
        rows.filter(pl.any_horizontal(pl.col(layout[0], "timestamp", "payprice").is_not_null())),
        file_names=tuple(file.name for file in files),
        # No check for spreadsheet corruption, which would have invalidated the timestamps too.
        verbatim_columns=frozenset([*MEANINGS, "ipinyouid"]),
        row_checks=tuple(checks),
    )


def is_raw_directory(directory: Path) -> bool:
    """Return whether `directory` holds impression logs in iPinYou's raw format."""
    return any(
        _detect_layout(TextFile.from_path(path))
        for path in list(_list_daily_files(directory, "imp").values())[:1]
    )


def open_raw_directory(directory: Path) -> RawTable:
    """Return the impressions in `directory`, joined with click logs on (bidid, creative)."""
    paths_by_day = {
        event_type: _list_daily_files(directory, event_type)
        for event_type in ("imp", "clk", "conv")
    }
    if missing := sorted(paths_by_day["imp"].keys() - paths_by_day["clk"].keys()):
        raise InputError(
            f"{directory} has imp{missing[0]} but no clk{missing[0]}; add the click log"
        )
    files = [TextFile.from_path(path) for path in paths_by_day["imp"].values()]
    layout = _detect_layout(files[0])
    if not layout or "click" in layout:
        raise InputError(f"{files[0].name}, line 1: a raw iPinYou row has 22 or 24 fields and tabs")
    table = _open_tab_separated(str(directory), "raw directory", files, layout)
    impression_key = pl.concat_str("bidid", "creative")
    outcomes = {
        role: impression_key.is_in(_read_event_keys(paths_by_day[event_type], layout).implode())
        for role, event_type in (("click", "clk"), ("conversion", "conv"))
        if paths_by_day[event_type]
    }
    return replace(table, rows=table.rows.with_columns(**outcomes))


def _list_daily_files(directory: Path, event_type: str) -> dict[str, Path]:
    paths_by_day: dict[str, Path] = {}
    for path in sorted(directory.glob(f"{event_type}.*")):
        day = (path.stem if path.suffix in OPENERS else path.name).removeprefix(event_type)
        paths_by_day.setdefault(day, path)  # a file precedes its compressed copy
    return paths_by_day


def _read_event_keys(paths_by_day: dict[str, Path], layout: list[str]) -> pl.Series:
    """Return (bidid, creative) of click or conversion rows, whose other fields leak the label."""
    table = _open_tab_separated(
        "", "", [TextFile.from_path(path) for path in paths_by_day.values()], layout
    )
    rows = table.rows.select(LINE, event=pl.concat_str("bidid", "creative")).collect()
    for line in rows.filter(pl.col("event").is_null())[LINE]:
        raise InputError(table.format_row_error(line, "creative", table.row_checks[0].message))
    return rows["event"]


def _normalize_whitespace(line: pl.Expr) -> pl.Expr:
    return line.str.replace_all(r"[\s\ufeff]+", " ").str.strip_chars()


def _create_space_separated_table(
    file: TextFile,
    format_name: str,
    lines: pl.LazyFrame,
    remaining_columns: pl.Expr,
    check: RowCheck,
) -> RawTable:
    parts = pl.col("#row").str.splitn(" ", 3).struct.rename_fields(["click", "price", "#rest"])
    rows = lines.filter(pl.col("#row") != "").with_columns(parts=parts).unnest("parts")
    length_check = RowCheck(
        pl.col("#row").str.len_bytes() > MAX_LINE_BYTES,
        "#row",
        f"a row is limited to {MAX_LINE_BYTES:,} bytes",
    )
    return RawTable(
        file.name,
        format_name,
        rows.with_columns(remaining_columns),
        unit="cpm",
        verbatim_columns=frozenset(["tags"]),
        row_checks=(length_check, check),
    )


def _open_pctr_file(file: TextFile) -> RawTable:
    """Read `click price pctr`, with any further fields as the categories `column_4` and so on."""
    lines = file.scan_lines().select(LINE, _normalize_whitespace(pl.col("line")).alias("#row"))
    categories = [
        f"column_{advertiser_id}" for advertiser_id in range(4, len(file.first_line.split()) + 1)
    ]
    if not categories:
        check = RowCheck(pl.col("#rest").is_null(), "#row", "a row must be `click price pctr`")
        return _create_space_separated_table(
            file, "click price pctr", lines, pl.col("#rest").alias("pctr"), check
        )
    validate_headers(file.name, categories)
    field_count = len(categories) + 3
    is_ragged = pl.col("#row").str.count_matches(" ", literal=True) != field_count - 1
    check = RowCheck(is_ragged, "#row", f"a row must have {field_count} fields, like the first")
    fields = pl.col("#rest").str.splitn(" ", field_count - 2)
    columns = fields.struct.rename_fields(["pctr", *categories]).struct.unnest()
    table = _create_space_separated_table(file, "click price pctr", lines, columns, check)
    return replace(table, meanings=dict.fromkeys(categories, "category"))


def _open_yzx_file(file: TextFile) -> RawTable:
    line = pl.col("line")
    # Only lines that are not canonical go through the slow normalizing expressions.
    normalized = _normalize_whitespace(
        pl.when(~line.str.contains(CANONICAL_YZX_PATTERN)).then(line)
    )
    lines = file.scan_lines().with_columns(
        normalized.str.replace_all(r":1\.0*\b", ":1").alias("#normalized")
    )
    lines = lines.select(LINE, "#normalized", pl.coalesce("#normalized", line).alias("#row"))
    lines = lines.with_columns(
        pl.col("#normalized").str.replace_all(r"^\S+ \S+| [0-9]+:1\b", "").alias("#feature")
    )
    check = RowCheck(
        pl.col("#feature") != "",
        "#feature",
        "yzx holds `index:1` pairs only; keep features with other values as columns of a CSV",
    )
    tags = pl.col("#rest").str.strip_suffix(":1").str.split(":1 ").alias("tags")
    return _create_space_separated_table(file, "yzx", lines, tags, check)
