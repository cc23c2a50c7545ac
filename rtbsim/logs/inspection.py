"""`inspect_log`: a summary of how a log is parsed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Unpack

import polars as pl

from rtbsim._core.escaping import escape_line
from rtbsim.columns import feature_names
from rtbsim.errors import format_parameter
from rtbsim.logs.formats.detection import LogSource, get_source_name
from rtbsim.logs.options import ReadKeywords, ReadOptions
from rtbsim.logs.pipeline import ParsedLog, parse_source
from rtbsim.logs.raw_table import SAMPLE_ROW_COUNT, convert_read_errors, truncate_repr
from rtbsim.logs.schema.features import get_feature_type

QUANTILES = (0.0, 0.05, 0.25, 0.5, 0.75, 0.95, 1.0)
PRICE_SAMPLE_SIZE = 1_000_000


@dataclass(frozen=True)
class LogSummary:
    """The result of `inspect_log`. `str()` formats it as plain text.

    source, format: the log's name and its detected format.
    columns: header -> its role, or "number", "category" or "tags".
    left_out: header -> the reason for its exclusion.
    unit: the unit of the source's prices; None if unknown.
    rows, wins, clicks: unweighted row counts.
    span: seconds from the first row to the last; None without times.
    prices: quantile -> a win's price per impression; unconverted if `unit` is None.
    oddities: anomalies that do not prevent reading.
    problems: the errors for which `read_log` would refuse the log with these options.
    """

    source: str
    format: str
    columns: dict[str, str]
    left_out: dict[str, str]
    unit: str | None
    rows: int
    wins: int
    clicks: int
    span: float | None
    prices: dict[float, float]
    oddities: tuple[str, ...]
    problems: tuple[str, ...]

    def __str__(self) -> str:
        prices = ", ".join(
            f"{quantile:.0%}: {price:.4g}" for quantile, price in self.prices.items()
        )
        time_span = (
            f"{self.span:,.0f} s ({self.span / 3600:,.1f} h)" if self.span is not None else ""
        )
        sections = {
            "log": [self.source],
            "format": [self.format],
            "unit": [self.unit or "unknown"],
            "rows": [f"{self.rows:,}, of which {self.wins:,} won"],
            "clicks": [f"{self.clicks:,} ({self.clicks / max(self.wins, 1):.3%} of rows won)"],
            "time span": [time_span or "no times"],
            "prices": [f"{prices} ({'per impression' if self.unit else 'as written'})"],
            "columns": [f"{header}: {meaning}" for header, meaning in self.columns.items()],
            "left out": [f"{header}: {reason}" for header, reason in self.left_out.items()],
            "oddities": list(self.oddities),
            "problems": list(self.problems),
        }
        return "\n".join(
            f"{'' if i else title:<11}{escape_line(line)}"
            for title, lines in sections.items()
            for i, line in enumerate(lines)
        )


def inspect_log(
    source: LogSource, nonclick_weight: float = 1, **options: Unpack[ReadKeywords]
) -> LogSummary:
    """Describe how `read_log` parses a log with the same arguments, in streamed passes.

    An unknown unit, a corrupted feature or a leak is listed under `problems` instead of raised.
    Above a million wins, the price quantiles come from an evenly spaced sample.

    source, nonclick_weight, options: as for `read_log`.
    """
    read_options = ReadOptions.from_keywords(nonclick_weight=nonclick_weight, **options)
    with convert_read_errors(get_source_name(source)):
        parsed = parse_source(source, read_options, sort=False)
        mapping = parsed.mapping
        profile = parsed.profile
        schema = parsed.log.collect_schema()
        wins = parsed.log.filter("won") if "won" in schema else parsed.log
        sample = wins.select("price").gather_every(profile.win_count // PRICE_SAMPLE_SIZE + 1)
        prices = sample.collect(engine="streaming").to_series()
        feature_types = {
            feature.header: get_feature_type(schema[feature.name]) for feature in mapping.features
        }
        return LogSummary(
            source=mapping.table.name,
            format=mapping.table.format,
            columns={header: role for role, header in mapping.roles.items()} | feature_types,
            left_out=mapping.excluded_columns,
            unit=mapping.units["price"],
            rows=profile.row_count,
            wins=profile.win_count,
            clicks=profile.click_count,
            span=profile.time_span,
            prices={
                quantile: price
                for quantile in QUANTILES
                if (price := prices.quantile(quantile)) is not None
            },
            oddities=(
                *mapping.table.notes,
                *_list_anomalies(parsed),
                *_count_anomalous_rows(parsed.log),
            ),
            problems=tuple(parsed.errors),
        )


def _list_anomalies(parsed: ParsedLog) -> Iterator[str]:
    mapping = parsed.mapping
    profile = parsed.profile
    schema = parsed.log.collect_schema()
    if mapping.decimal == ",":
        yield "numbers have a decimal comma"
    if parsed.dropped_row_count:
        yield f"rows that repeat an id, dropped: {parsed.dropped_row_count:,}"
    if parsed.is_first_price and mapping.options.first_price is None:
        yield "winners pay their own bid, so the log is first price"
    if isinstance(calendar_time := schema.get("calendar_time"), pl.Datetime):
        yield f"calendar days are in the time zone {calendar_time.time_zone}"
    if not parsed.is_sorted:
        yield "the rows are not in time order; reading sorts them"
    is_hourly = (pl.col("time") % 3600 == 0).all()
    if "time" in schema and parsed.log.head(SAMPLE_ROW_COUNT).select(is_hourly).collect().item():
        yield "times are whole hours or days, so rows arrive in bursts that no pacer can smooth"
    if "won" in schema and "won" not in mapping.roles:
        yield "rows without a price are read as lost bids"
    if not profile.click_count:
        yield "there are no clicks to learn from"
    if profile.click_count > 0.02 * profile.win_count and "weight" not in schema:
        parameter = format_parameter("nonclick_weight")
        yield f"over 2% of wins were clicked; if non-clicks were down-sampled, pass {parameter}"


def _count_anomalous_rows(log: pl.LazyFrame) -> Iterator[str]:
    schema = log.collect_schema()
    price = pl.col("price")
    won = pl.col("won") if "won" in schema else price.is_not_null()
    conditions = {"wins whose click is not yet known": won & pl.col("click").is_null()}
    conditions["wins with a price of 0"] = won & (price == 0)
    if "bid" in schema:
        conditions["wins that cost more than the bid"] = won & (price > pl.col("bid"))
    if "floor" in schema:
        conditions["wins that cost less than the floor"] = won & (price < pl.col("floor"))
    for name in (*feature_names(log), *(role for role in ("bid", "pctr") if role in schema)):
        conditions[f"rows without {truncate_repr(name)}"] = pl.col(name).is_null()
    counts = log.select(
        condition.sum().alias(str(i)) for i, condition in enumerate(conditions.values())
    )
    for description, count in zip(
        conditions, counts.collect(engine="streaming").row(0), strict=True
    ):
        if count:
            yield f"{description}: {count:,}"
