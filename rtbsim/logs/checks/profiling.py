"""The statistics of a whole log, computed with its row checks in one streamed pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from rtbsim.errors import InputError
from rtbsim.logs.checks.duplicates import ROW_ID
from rtbsim.logs.raw_table import RowCheck, find_first_line
from rtbsim.logs.schema.features import FeatureProfile
from rtbsim.logs.schema.mapping import ColumnMapping
from rtbsim.logs.schema.timestamps import MIN_UNIX_TIME

UTC_OFFSET = "#utc offset"


@dataclass(frozen=True)
class LogProfile:
    """Unweighted statistics of a parsed log. A field keeps its default if its column is absent."""

    features: dict[str, FeatureProfile]
    currencies: frozenset[str]  # at least two if the log has several
    row_count: int
    win_count: int
    click_count: int
    nonclick_count: int
    zero_price_count: int
    start_time: float | None = None
    end_time: float | None = None
    has_weights: bool = False
    near_bid_count: int = 0  # wins with a price within 1% of the bid
    exact_bid_count: int = 0  # wins with a price equal to the bid and above the floor
    bid_mismatch_count: int = 0  # wins whose price and bid seem to be in different units
    floor_mismatch_count: int = 0  # the same for the price and the floor
    first_price_win_count: int = 0
    second_price_win_count: int = 0
    repeated_id_count: int = 0
    min_utc_offset: str | None = None
    max_utc_offset: str | None = None

    @property
    def has_unix_times(self) -> bool:
        """Whether `time` holds dates, and not offsets from the start of the log."""
        return (self.start_time or 0) >= MIN_UNIX_TIME

    @property
    def time_span(self) -> float | None:
        """Seconds from the earliest row to the latest; None without times."""
        if self.start_time is None or self.end_time is None:
            return None
        return self.end_time - self.start_time


def get_check_column(check_index: int) -> str:
    """Return the name of the internal column that flags the rows that fail a check."""
    return f"#{check_index}"


def get_currency_column(role: str) -> str:
    """Return the name of the internal column that holds the currency of `role`."""
    return f"#{role} currency"


def profile_log(
    mapping: ColumnMapping, rows: pl.LazyFrame, checks: Sequence[RowCheck]
) -> LogProfile:
    """Return the profile of the parsed `rows`, or refuse the first that fails one of `checks`."""
    groups = {feature.name: feature.create_aggregations() for feature in mapping.features}
    groups["#log"] = _create_aggregations(mapping, rows.collect_schema())
    groups["#checks"] = {
        str(index): find_first_line(pl.col(get_check_column(index))) for index in range(len(checks))
    }
    groups["#currencies"] = {}
    for role in mapping.currencies:
        currency = pl.col(get_currency_column(role))
        groups["#currencies"] |= {f"min {role}": currency.min(), f"max {role}": currency.max()}
    results = _aggregate_groups(rows, groups)
    failures = [
        (line, int(index)) for index, line in results["#checks"].items() if line is not None
    ]
    table = mapping.table
    if failures:
        line, index = min(failures)
        raise InputError(table.format_row_error(line, checks[index].column, checks[index].message))
    if not results["#log"]["row_count"] and not (table.is_native or mapping.is_frame_input):
        raise InputError(f"{table.name} has no rows")
    return LogProfile(
        {feature.name: FeatureProfile(**results[feature.name]) for feature in mapping.features},
        frozenset(results["#currencies"].values()) - {None},
        **results["#log"],
    )


def _create_aggregations(mapping: ColumnMapping, schema: pl.Schema) -> dict[str, pl.Expr]:
    """Return the aggregation of each scalar field of `LogProfile` whose column is in `schema`."""
    won = mapping.get_win_flag()
    click = pl.col("click")
    price = pl.col("price")
    bid = pl.col("bid")
    is_charged = won & (price > 0)
    floor = pl.col("floor").fill_null(0) if "floor" in mapping.roles else 0
    row_id = pl.col(ROW_ID).drop_nulls()
    has_plausible_bid = (price / bid).is_between(1 / 300, 3)
    aggregations_by_column = {
        "click": {
            "row_count": pl.len(),
            "win_count": won.sum(),
            "click_count": click.sum(),
            "nonclick_count": (won & ~click).sum(),
        },
        "price": {"zero_price_count": (won & (price == 0)).sum()},
        "time": {"start_time": pl.col("time").min(), "end_time": pl.col("time").max()},
        "weight": {"has_weights": (pl.col("weight") != 1).any()},
        "bid": {
            "near_bid_count": (won & price.is_close(bid, rel_tol=0.01)).sum(),
            "exact_bid_count": (is_charged & (price == bid) & (price > floor)).sum(),
            "bid_mismatch_count": (is_charged & (bid > 0) & ~has_plausible_bid).sum(),
        },
        "floor": {"floor_mismatch_count": (is_charged & (pl.col("floor") > 3 * price)).sum()},
        "first_price": {
            "first_price_win_count": (won & pl.col("first_price")).sum(),
            "second_price_win_count": (won & ~pl.col("first_price")).sum(),
        },
        ROW_ID: {"repeated_id_count": row_id.len() - row_id.n_unique()},
        UTC_OFFSET: {
            "min_utc_offset": pl.col(UTC_OFFSET).min(),
            "max_utc_offset": pl.col(UTC_OFFSET).max(),
        },
    }
    return {
        name: aggregation
        for column, aggregations in aggregations_by_column.items()
        if column in schema
        for name, aggregation in aggregations.items()
    }


def _aggregate_groups(
    rows: pl.LazyFrame, groups: Mapping[str, Mapping[str, pl.Expr]]
) -> dict[str, dict[str, Any]]:
    """Return `groups` with each aggregation replaced by its value, from one pass over `rows`."""
    aggregations = [aggregation for group in groups.values() for aggregation in group.values()]
    query = rows.select(aggregation.alias(str(i)) for i, aggregation in enumerate(aggregations))
    values = iter(query.collect(engine="streaming").row(0))
    return {key: {name: next(values) for name in group} for key, group in groups.items()}
