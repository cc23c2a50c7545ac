"""Parse times in any common format into seconds."""

import re
from typing import NamedTuple

import polars as pl

from rtbsim.errors import InputError, format_parameter
from rtbsim.logs.options import SECONDS_PER_UNIT, ReadOptions
from rtbsim.logs.raw_table import LINE, SAMPLE_ROW_COUNT, RawTable, truncate_repr
from rtbsim.logs.schema import headers, scalars
from rtbsim.logs.schema.calendar import find_calendar_features

MIN_UNIX_TIME = 1e8  # three years; a smaller number is an offset from the start of the log
MAX_TIME = 1e11
SECONDS_PER_DAY = 86_400
SPREADSHEET_EPOCH = 25_569  # 1970-01-01 as a spreadsheet's day number
COMPACT_FORMATS = {  # by digit count
    6: ("%y%m%d",),
    8: ("%Y%m%d", "%y%m%d%H"),
    10: ("%Y%m%d%H", "%y%m%d%H%M"),
    12: ("%Y%m%d%H%M", "%y%m%d%H%M%S"),
    14: ("%Y%m%d%H%M%S",),
    15: ("%y%m%d%H%M%S%3f",),
    17: ("%Y%m%d%H%M%S%3f",),
}
DATE_FORMATS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d"),
    *(
        day + year
        for day in ("%d.%m.", "%d/%m/", "%m/%d/", "%d-%m-", "%m-%d-", "%d-%b-", "%d %B ", "%B %d, ")
        for year in ("%Y", "%y")
    ),
]
CLOCK_FORMATS = [
    *(" %H:%M:%S%.f", " %H:%M:%S%.f%#z", " %H:%M", " %H:%M%#z", " %I:%M:%S%.f %p", " %I:%M %p"),
    *(" %H%M%S", " %H%M%S%#z", " %H", "-%H", ""),
]
CLOCK_PATTERN = r"^\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[AaPp][Mm])?$"
DATE_PATTERN = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})"
)


class ParsedTime(NamedTuple):
    """A column of times.

    seconds: since 1970 if the column holds dates; null where a value cannot be parsed.
    is_naive: whether the values are dates without a zone.
    timezone: the zone that the column names, if any.
    utc_offset: each value's UTC offset as text, if the column has numeric offsets.
    """

    seconds: pl.Expr
    is_naive: bool = False
    timezone: str | None = None
    utc_offset: pl.Expr | None = None


def parse_time(table: RawTable, header: str, options: ReadOptions, decimal: str) -> ParsedTime:
    """Parse the column `header`, joined with an hour column if it holds dates only."""
    time = _parse_column(table, header, options.time_format, decimal)
    hour_header = find_calendar_features(
        [name for name in table.get_headers() if name != header]
    ).hour
    if time.is_naive and hour_header and not table.is_declared(hour_header):
        hour = scalars.parse_number(pl.col(hour_header), table.schema[hour_header], decimal)
        is_separate = (time.seconds % SECONDS_PER_DAY == 0) & hour.is_between(0, 24)
        if table.sample.select(is_separate.all() & is_separate.any()).item():
            time = time._replace(seconds=time.seconds + 3600 * hour)
    if "utc" in headers.normalize_header(header).split("_"):
        time = time._replace(is_naive=False)
    zone = options.source_timezone or options.timezone
    if time.is_naive and zone:
        local = to_datetime(pl.when(time.seconds.is_between(0, MAX_TIME)).then(time.seconds))
        moment = local.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
        time = time._replace(seconds=moment.dt.epoch("us") / 1e6)
    return time


def to_datetime(seconds: pl.Expr) -> pl.Expr:
    """Return `seconds` since 1970 as a datetime without a zone."""
    return (seconds * 1e6).round().cast(pl.Int64, strict=False).cast(pl.Datetime("us"))


def is_time_sorted(log: pl.LazyFrame) -> bool:
    """Return whether `time` is sorted, by batch: a `diff` would hold the whole log in memory."""
    previous_time = 0.0
    for batch in log.select("time").collect_batches():
        time = batch.to_series()
        if len(time) and (time[0] < previous_time or not time.is_sorted()):
            return False
        previous_time = time[-1] if len(time) else previous_time
    return True


def find_numeric_formats(header: str, column: pl.Series) -> list[str]:
    """Return the compact date patterns, or else the Unix time unit, that fit a sample column."""
    numbers = column.cast(pl.Float64, strict=False).drop_nulls().sort()
    if numbers.is_empty() or not 1e5 <= (median := numbers[len(numbers) // 2]) < 2e18:
        return []
    units = [
        unit for unit in ("s", "ms", "us", "ns") if 5e8 < median * SECONDS_PER_UNIT[unit] < 2e9
    ]
    digit_count = len(f"{median:.0f}")
    if digit_count == 6 and not re.search("date|day|dt|ymd", headers.get_key(header)):
        return []  # also a plausible offset in seconds
    sample = column.drop_nulls().to_frame("digits")
    digits = scalars.parse_string(pl.col("digits"), column.dtype)
    patterns = [
        pattern
        for pattern in COMPACT_FORMATS.get(digit_count, ())
        if ("%y" in pattern or str(int(median)).startswith("20"))
        and sample.select(_parse_pattern(digits, pattern).count()).item() >= 0.9 * len(sample)
    ]
    # A few Unix times, or those of one minute, can all be valid dates by chance.
    is_varied = numbers.n_unique() >= 20 and numbers[-1] - numbers[0] > 10_000
    if units and not (patterns and (is_varied or "%Y" in patterns[0])):
        return units
    if len(patterns) > 1 and re.search("hour|date|day", headers.get_key(header)):
        is_hourly = "hour" in headers.get_key(header)
        return [
            pattern for pattern in patterns if pattern.endswith("%H" if is_hourly else "%d")
        ] or patterns
    return patterns


def are_spreadsheet_days(minimum: float, maximum: float) -> bool:
    """Whether numbers from `low` to `high` may be a spreadsheet's day numbers, from 2000 on."""
    return bool(36_500 < minimum <= maximum < min(minimum + 400, 55_000))


def _parse_column(
    table: RawTable, header: str, time_format: str | None, decimal: str
) -> ParsedTime:
    column = pl.col(header)
    dtype = table.schema[header]
    if dtype == pl.Duration:
        return ParsedTime(column.dt.total_microseconds() / 1e6)
    if dtype in (pl.Datetime, pl.Date):
        zone = dtype.time_zone if isinstance(dtype, pl.Datetime) else None
        return ParsedTime(column.dt.epoch("us") / 1e6, zone is None, zone)
    sample = table.sample.filter(column.is_not_null())
    if sample.is_empty():
        sample = table.rows.filter(column.is_not_null()).head(SAMPLE_ROW_COUNT).collect()
    amount = scalars.parse_number(column, dtype, decimal)
    text = scalars.parse_string(column, dtype)
    numbers = sample.select(amount).to_series()
    if table.is_native and header != "calendar_time":
        time_format = "s"
    if time_format in DATE_FORMATS:  # it fixes the order of day and month; the clock is inferred
        return _parse_dates(table, header, text, sample, [time_format])
    time_format = time_format or headers.get_unit(header, headers.TIME_UNITS)
    if not time_format and numbers.null_count() * 2 <= len(numbers):
        digits = sample[header] if decimal == "." else numbers
        time_format = _infer_numeric_format(table, header, digits)
    if time_format == "days" and (numbers > 36_500).any():
        return ParsedTime((amount - SPREADSHEET_EPOCH) * SECONDS_PER_DAY, is_naive=True)
    if time_format in SECONDS_PER_UNIT:
        return ParsedTime(amount * SECONDS_PER_UNIT[time_format])
    if not time_format:
        return _parse_dates(table, header, text, sample, DATE_FORMATS)
    if time_format.startswith(tuple(DATE_FORMATS)):
        text = _join_date(header, text, sample)
    has_offset = re.search("%[:#]?z", time_format)
    return ParsedTime(
        _parse_strftime(text, time_format),
        is_naive=not (has_offset or re.search("%[Zs+]|Z$|UTC|GMT", time_format)),
        utc_offset=_get_utc_offset(text, sample) if has_offset else None,
    )


def _infer_numeric_format(table: RawTable, header: str, column: pl.Series) -> str:
    formats = find_numeric_formats(header, column)
    if len(formats) == 1:
        return formats[0]
    numbers = column.cast(pl.Float64, strict=False).drop_nulls().sort()
    median = numbers[len(numbers) // 2] if len(numbers) else 0
    is_spreadsheet_day = len(numbers) and are_spreadsheet_days(numbers[0], numbers[-1])
    if formats or median >= MIN_UNIX_TIME or is_spreadsheet_day:
        choices = formats or ["days" if is_spreadsheet_day else "ms", "s", "%Y%m%d%H"]
        raise InputError(
            f"{table.name}: {truncate_repr(header)} holds times such as {median:.15g}, in an "
            "ambiguous unit; pass "
            + " or ".join(format_parameter("time_format", choice) for choice in choices)
        )
    return "s"


def _parse_strftime(text: pl.Expr, pattern: str) -> pl.Expr:
    """Parse with Python's meanings of `%f` and `%z`, and with `%Z` as UTC only.

    polars reads `%f` as nanoseconds and skips `%Z`. Other zone abbreviations are ambiguous.
    """
    if "%Z" in pattern:
        text = text.str.replace("GMT", "UTC", literal=True)
    pattern = pattern.replace("%Z", "UTC").replace("%z", "%#z").replace(".%f", "%.f")
    patterns = dict.fromkeys(pattern.replace("%f", f"%{digits}f") for digits in (3, 6, 9))
    return pl.coalesce(_parse_pattern(text, pattern) for pattern in patterns)


def _parse_pattern(text: pl.Expr, pattern: str) -> pl.Expr:
    if pattern.endswith("%H"):  # polars cannot parse an hour without a minute
        text = text + ":00"
        pattern += ":%M"
    moment = text.str.to_datetime(pattern, time_unit="us", strict=False, cache=False)
    seconds = moment.dt.epoch("us") / 1e6
    return pl.when(seconds >= 0).then(seconds)  # %Y would parse "13" as the year 13


def _get_utc_offset(text: pl.Expr, sample: pl.DataFrame) -> pl.Expr | None:
    offsets = text.str.extract(r"\d ?([-+]\d\d(:?\d\d)?)$").drop_nulls()
    length = sample.select(offsets.str.len_bytes().max()).item()
    return text.str.tail(length) if length else None


def _join_date(header: str, text: pl.Expr, sample: pl.DataFrame) -> pl.Expr:
    """Prefix a column of clock times with the date column beside it."""
    if not sample.select(text.str.contains(r"^\d\d?:\d\d").all()).item():
        return text
    dates = [
        name
        for name, dtype in sample.schema.items()
        if name != header and not dtype.is_nested()
        if headers.get_key(name) == "date"
        or dtype == pl.Date
        or (
            dtype == pl.String
            and sample[name].str.contains(f"^{DATE_PATTERN}$").all(ignore_nulls=False)
        )
    ]
    dates.sort(key=lambda name: headers.get_key(name) != "date")
    return pl.col(dates[0]).cast(pl.String) + " " + text if dates else text


def _parse_dates(
    table: RawTable, header: str, text: pl.Expr, sample: pl.DataFrame, date_formats: list[str]
) -> ParsedTime:
    """Parse text in the one of `date_formats` that fits the whole column, or refuse it."""
    zones = sample.select(text.str.extract(r"\[([\w/+-]+)\]$").drop_nulls()).to_series()
    zone = zones[0] if len(zones) else None
    is_utc = sample.select(text.str.ends_with(" UTC").any()).item()
    text = text.str.replace(r"(\d)T(\d)", "$1 $2")
    text = text.str.strip_suffix(f"[{zone}]" if zone else " UTC")
    text = _join_date(header, text, sample)
    sample_text = sample.select(text.alias("text"))
    characters = set("".join(sample_text["text"].drop_nulls()))
    candidates = {
        date + clock: _parse_pattern(pl.col("text"), date + clock).count()
        for date in date_formats
        for clock in CLOCK_FORMATS
        if set(re.sub(r"%[.#]?\w", "", date + clock)) <= characters
    }
    counts = sample_text.select(**candidates).row(0, named=True) if candidates else {}
    patterns = {
        date: [date + clock for clock in CLOCK_FORMATS if counts.get(date + clock)]
        for date in date_formats
    }
    parsed = {
        date: pl.coalesce(_parse_pattern(text, pattern) for pattern in matching_patterns)
        for date, matching_patterns in patterns.items()
        if matching_patterns
    }
    if not parsed:
        return ParsedTime(_parse_pattern(text, date_formats[0]), is_naive=True)
    dates = _select_date_formats(table, parsed) if len(parsed) > 1 else list(parsed)
    if len(dates) > 1:
        choices = [format_parameter("time_format", date) for date in dates]
        raise InputError(
            f"{table.name}: dates such as {truncate_repr(sample_text['text'][0])} can be day "
            f"first or month first; pass {' or '.join(choices)}"
        )
    has_offset = any("%#z" in pattern for pattern in patterns[dates[0]])
    utc_offset = _get_utc_offset(text, sample) if has_offset and not zone else None
    return ParsedTime(parsed[dates[0]], not (has_offset or is_utc), zone, utc_offset)


def _select_date_formats(table: RawTable, parsed: dict[str, pl.Expr]) -> list[str]:
    """Return the formats that parse the most rows: one for each distinct result."""

    def compute_digest(time: pl.Expr) -> pl.Expr:
        # With the line number, since two formats can give the same dates in different orders.
        return ((time.hash() ^ pl.col(LINE).hash()) // 2**32).sum()

    outcomes = table.rows.select(
        pl.struct(count=time.count(), digest=compute_digest(time)).alias(date)
        for date, time in parsed.items()
    )
    results = outcomes.collect(engine="streaming").row(0, named=True)
    max_count = max(result["count"] for result in results.values())
    format_by_digest: dict[int, str] = {}
    for date, result in results.items():
        if result["count"] == max_count:
            format_by_digest.setdefault(result["digest"], date)
    return list(format_by_digest.values())
