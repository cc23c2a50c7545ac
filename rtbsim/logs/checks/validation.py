"""Checks of a profiled log as a whole. Each yields error messages."""

from collections.abc import Iterator, Sequence

import polars as pl

from rtbsim.errors import format_parameter
from rtbsim.logs.checks import leakage
from rtbsim.logs.checks.profiling import LogProfile
from rtbsim.logs.raw_table import truncate_repr
from rtbsim.logs.schema import headers
from rtbsim.logs.schema.mapping import ColumnMapping

MAX_SPAN_SECONDS = 10 * 365 * 86_400


def check_units(mapping: ColumnMapping) -> Iterator[str]:
    """Yield an error if the unit of a money column is unknown."""
    if unitless := [mapping.roles[role] for role, unit in mapping.units.items() if not unit]:
        yield (
            f"{mapping.table.name}: the unit of {', '.join(map(truncate_repr, unitless))} is not "
            f"known; pass {format_parameter('unit', 'cpm')} (per 1000 impressions), 'impression' "
            "or 'micros' (millionths, per impression)"
        )


def check_options(
    mapping: ColumnMapping, profile: LogProfile, id_columns: Sequence[str]
) -> Iterator[str]:
    """Yield an error for each option that has no effect on the log, or contradicts it."""
    table = mapping.table
    options = mapping.options
    numeric_headers = mapping.list_numeric_role_headers()
    numeric_headers += [
        feature.header for feature in mapping.features if feature.feature_type != "category"
    ]
    has_text = any(table.schema[header] == pl.String for header in numeric_headers)
    time_dtypes = [table.schema[mapping.roles[role]] for role in mapping.times]
    parses_times = not table.is_native and not all(dtype.is_temporal() for dtype in time_dtypes)
    has_dates = "calendar_time" in mapping.roles or (profile.has_unix_times and not table.is_native)
    has_naive_times = any(time.is_naive for time in mapping.times.values())
    requirements = {
        "time_format": (parses_times, "times as text or numbers"),
        "timezone": (has_dates, "dates"),
        "source_timezone": (has_naive_times, "dates without a zone"),
        "decimal": (has_text, "numbers as text"),
        "exchange_rates": (mapping.currencies, "column with the meaning 'currency'"),
        "duplicates": (id_columns, "column with the meaning 'id'"),
    }
    for name, (is_met, requirement) in requirements.items():
        if (value := getattr(options, name)) is not None and not is_met:
            parameter = format_parameter(name, value)
            yield f"{table.name} has no {requirement}, so {parameter} has no effect; remove it"
    if profile.has_weights and options.nonclick_weight != 1:
        parameter = format_parameter("nonclick_weight", options.nonclick_weight)
        yield f"{table.name} has weights of its own; remove {parameter}"
    contradiction_count = (
        profile.second_price_win_count if options.first_price else profile.first_price_win_count
    )
    if options.first_price is not None and contradiction_count:
        header = mapping.roles["first_price"]
        yield (
            f"{table.name}: {truncate_repr(header)} contradicts "
            f"{format_parameter('first_price', options.first_price)}; remove that, or pass "
            f"{format_parameter('columns', {header: 'ignore'})}"
        )


def check_currencies(mapping: ColumnMapping, profile: LogProfile) -> Iterator[str]:
    """Yield an error if amounts in different currencies would be added."""
    if len(profile.currencies) > 1 and not mapping.options.exchange_rates:
        rates = dict.fromkeys(sorted(profile.currencies), "RATE")
        yield (
            f"{mapping.table.name} has amounts in several currencies; pass "
            f"{format_parameter('exchange_rates', rates):.200}, where RATE is the value of one "
            "unit in the currency of the results"
        )


def check_clicks(mapping: ColumnMapping, profile: LogProfile) -> Iterator[str]:
    """Yield an error if non-clicks seem to be written as empty values."""
    if not profile.nonclick_count and 0 < profile.click_count < profile.win_count:
        yield (
            f"{mapping.table.name}: clicks are 1 or empty, which means not yet known; "
            "write 0 for no click"
        )


def check_times(mapping: ColumnMapping, profile: LogProfile, is_sorted: bool) -> Iterator[str]:
    """Yield an error if the times span too long, or may restart each day."""
    name = mapping.table.name
    if (profile.time_span or 0) > MAX_SPAN_SECONDS:
        parameter = format_parameter("time_format")
        yield f"{name} spans more than ten years; correct the outlying times, or pass {parameter}"
    date_headers = [
        header
        for header, reason in mapping.excluded_columns.items()
        if reason == headers.DATE_REASON
    ]
    if date_headers and not is_sorted and not profile.has_unix_times:
        yield (
            f"{name}: {truncate_repr(mapping.roles['time'])} is unsorted and may restart on each "
            f"day of {truncate_repr(date_headers[0])}; combine them in one column, or pass "
            f"{format_parameter('columns', {date_headers[0]: 'ignore'})} if it counts across days"
        )


def check_prices(
    mapping: ColumnMapping, profile: LogProfile, is_first_price: bool
) -> Iterator[str]:
    """Yield an error if the prices suggest unmarked losses, mixed units or mixed auction types."""
    name = mapping.table.name
    win_count = profile.win_count
    may_have_losses = "won" not in mapping.roles and not mapping.table.unit  # iPinYou has only wins
    if may_have_losses and profile.zero_price_count >= max(20, 0.05 * win_count):
        yield (
            f"{name}: {profile.zero_price_count:,} rows have a price of 0 and may be lost bids; "
            f"add a `won` column, or name it with {format_parameter('columns', {'HEADER': 'won'})}"
        )
    mismatch_counts = {"bid": profile.bid_mismatch_count, "floor": profile.floor_mismatch_count}
    for role, mismatch_count in mismatch_counts.items():
        if mismatch_count >= max(20, win_count / 2) and mapping.units["price"]:
            header = mapping.roles[role]
            yield (
                f"{name}: {truncate_repr(header)} and {truncate_repr(mapping.roles['price'])} seem "
                "to be in different units; end each header in _cpm, _micros or _per_impression, "
                f"or pass {format_parameter('columns', {header: 'ignore'})}"
            )
    is_undeclared = mapping.options.first_price is None and "first_price" not in mapping.roles
    is_mixed = profile.near_bid_count >= max(20, win_count / 2) or (
        profile.exact_bid_count >= max(20, win_count / 5)
    )
    if is_undeclared and is_mixed and not is_first_price:
        yield (
            f"{name}: {profile.near_bid_count / win_count:.0%} of winners pay their own bid; flag "
            f"those rows in a `first_price` column, or pass "
            f"{format_parameter('first_price', True)} or {format_parameter('first_price', False)}"
        )


def check_leaks(mapping: ColumnMapping, profile: LogProfile, rows: pl.LazyFrame) -> Iterator[str]:
    """Yield an error for each undeclared feature of `rows` that leaks the click or the win."""
    header_by_name = {
        feature.name: feature.header
        for feature in mapping.features
        if mapping.is_undeclared(feature.header)
    }
    names = list(header_by_name)
    won = mapping.get_win_flag()
    weight = pl.col("weight") if "weight" in mapping.roles else mapping.get_downsampling_weight()
    loss_count = profile.row_count - profile.win_count
    win_leaks = leakage.find_win_leaks(rows, names, won, profile.win_count, loss_count)
    click_leaks = leakage.find_click_leaks(
        rows.filter(won), names, weight, profile.click_count, profile.nonclick_count
    )
    event_by_name = dict.fromkeys(win_leaks, "win") | dict.fromkeys(click_leaks, "click")
    for name, event in event_by_name.items():
        dtype = rows.collect_schema()[name]
        yield leakage.format_leak_error(mapping.table.name, header_by_name[name], dtype, event)
