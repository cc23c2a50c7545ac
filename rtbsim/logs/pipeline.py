"""Parse, profile and validate one log, and assemble its final columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from rtbsim.columns import ROLES
from rtbsim.errors import InputError, format_parameter
from rtbsim.logs.checks import duplicates, profiling, validation
from rtbsim.logs.checks.profiling import UTC_OFFSET, LogProfile
from rtbsim.logs.formats.detection import LogSource, open_table
from rtbsim.logs.options import ReadOptions
from rtbsim.logs.raw_table import LINE, RawTable, RowCheck, truncate_repr
from rtbsim.logs.schema import currencies, roles, scalars, timestamps
from rtbsim.logs.schema.calendar import find_timezone
from rtbsim.logs.schema.mapping import TIME_ROLES, ColumnMapping

_LEADING_ROLES = ("click", "price", "time", "floor", "pctr", "bid", "won", "position", "weight")
_ROLE_ORDER = tuple(dict.fromkeys((*_LEADING_ROLES, *ROLES)))


@dataclass(frozen=True)
class ParsedLog:
    """A parsed `log`, which is valid only if `errors` is empty."""

    log: pl.LazyFrame
    mapping: ColumnMapping
    profile: LogProfile
    errors: list[str]
    is_sorted: bool  # in the source
    is_first_price: bool
    dropped_row_count: int


def parse_source(
    source: LogSource,
    options: ReadOptions,
    *,
    in_memory: bool = False,
    sort: bool = True,
    is_frame_input: bool = False,
) -> ParsedLog:
    """Open `source` and return the result of `parse_table`."""
    declared_headers = [name for pair in (options.columns or {}).items() for name in pair]
    table = open_table(source, declared_headers)
    return parse_table(
        table, options, in_memory=in_memory, sort=sort, is_frame_input=is_frame_input
    )


def parse_table(
    table: RawTable,
    options: ReadOptions,
    *,
    in_memory: bool = False,
    sort: bool = True,
    is_frame_input: bool = False,
) -> ParsedLog:
    """Parse `table`. An invalid row raises; errors about the log as a whole are returned.

    in_memory: parse the source once and keep the rows, instead of streaming each pass.
    sort: put the rows in time order.
    is_frame_input: whether `table` is a frame passed to `load_log`.
    """
    mapping = ColumnMapping(table, options, is_frame_input)
    id_columns = duplicates.find_id_columns(mapping.table, mapping.declared)
    errors = list(validation.check_units(mapping))
    rows, checks = _parse_rows(mapping, id_columns)
    if in_memory:
        rows = rows.collect(engine="streaming").lazy()
    profile = profiling.profile_log(mapping, rows, checks)

    dropped_row_count = 0
    if profile.repeated_id_count:
        compared_columns = [*mapping.roles, *(feature.name for feature in mapping.features)]
        repeats = duplicates.find_duplicates(rows, compared_columns, options.duplicates == "last")
        if repeats.conflict and not options.duplicates:
            errors.append(duplicates.format_conflict(table, id_columns[0], *repeats.conflict))
        else:
            dropped_row_count = len(repeats.dropped_lines)
            rows = rows.filter(~pl.col(LINE).is_in(repeats.dropped_lines.implode()))
            profile = profiling.profile_log(mapping, rows, checks)

    is_first_price = _infer_first_price(mapping, profile)
    is_sorted = "time" not in mapping.roles or timestamps.is_time_sorted(rows)
    errors += validation.check_options(mapping, profile, id_columns)
    errors += validation.check_currencies(mapping, profile)
    if not table.is_native:
        errors += validation.check_clicks(mapping, profile)
        errors += validation.check_times(mapping, profile, is_sorted)
        errors += validation.check_prices(mapping, profile, is_first_price)

    role_columns = _finalize_roles(mapping, profile, rows, is_first_price)
    feature_columns = {}
    for feature in mapping.features:
        feature_profile = profile.features[feature.name]
        feature_columns[feature.name] = feature.parse_column(table, feature_profile)
        errors += feature.check_values(table, feature_profile)
    typed_rows = rows.with_columns(column.alias(name) for name, column in feature_columns.items())
    errors += validation.check_leaks(mapping, profile, typed_rows)
    if is_frame_input:  # targeting expressions use a frame's Boolean columns as they are
        feature_columns |= {
            feature.name: pl.col(feature.name)
            for feature in mapping.features
            if feature.dtype == pl.Boolean and not feature.is_declared
        }
    if sort and not is_sorted:
        rows = rows.sort("time", maintain_order=True)
    log = rows.select(
        *(role_columns[role].alias(role) for role in _ROLE_ORDER if role in role_columns),
        *(column.alias(name) for name, column in feature_columns.items()),
    )
    return ParsedLog(log, mapping, profile, errors, is_sorted, is_first_price, dropped_row_count)


def _parse_rows(
    mapping: ColumnMapping, id_columns: Sequence[str]
) -> tuple[pl.LazyFrame, list[RowCheck]]:
    """Return the parsed roles, the raw features and a flag for each row check; and the checks."""
    table = mapping.table
    rates = mapping.options.exchange_rates
    checks = list(table.row_checks)
    role_columns: dict[str, pl.Expr] = {}
    internal_columns: dict[str, pl.Expr] = {}
    for role, header in mapping.roles.items():
        if role in mapping.times:
            role_columns[role] = mapping.times[role].seconds
            checks.append(_create_time_check(role, header, mapping.options))
            continue
        rate = None
        if role in mapping.currencies:
            currency = mapping.currencies[role]
            is_nonzero = roles.get_parsed_column(role) > 0
            currency_column = profiling.get_currency_column(role)
            internal_columns[currency_column] = pl.when(is_nonzero).then(currency)
            if rates:
                rate = currencies.get_rate(currency, rates)
                message = f"its currency is empty or not in {format_parameter('exchange_rates')}"
                checks.append(RowCheck(is_nonzero & rate.is_null(), header, message))
        role_columns[role], role_checks = roles.parse_role(
            table, role, header, mapping.units.get(role), mapping.decimal, rate
        )
        checks += role_checks
    if id_columns and mapping.options.duplicates != "keep":
        internal_columns[duplicates.ROW_ID] = duplicates.hash_row_id(table, id_columns)
    calendar_time = mapping.times.get("calendar_time") or mapping.times.get("time")
    if calendar_time and calendar_time.utc_offset is not None:
        internal_columns[UTC_OFFSET] = calendar_time.utc_offset
    checks += roles.create_consistency_checks(mapping.roles)
    rows = _filter_advertiser(mapping).with_columns(
        column.alias(f"#{role}") for role, column in role_columns.items()
    )
    rows = rows.select(
        LINE,
        *(roles.get_parsed_column(role).alias(role) for role in role_columns),
        *(pl.col(feature.header).alias(feature.name) for feature in mapping.features),
        *(check.is_invalid.alias(profiling.get_check_column(i)) for i, check in enumerate(checks)),
        **internal_columns,
    )
    return rows, checks


def _create_time_check(role: str, header: str, options: ReadOptions) -> RowCheck:
    is_invalid = ~roles.get_parsed_column(role).is_between(0, timestamps.MAX_TIME).fill_null(False)
    if role != "time":
        is_invalid &= pl.col(header).is_not_null()
    message = "a time must be seconds from 0 or a date, in the format of the other rows"
    if "%Z" in (options.time_format or ""):
        message += "; %Z reads only UTC and GMT, so write an offset such as -0500 and use %z"
    elif zone := options.source_timezone or options.timezone:
        message += f", and must exist in {zone}"
    return RowCheck(is_invalid, header, f"{message}; see {format_parameter('time_format')}")


def _filter_advertiser(mapping: ColumnMapping) -> pl.LazyFrame:
    """Return the raw rows that the `advertiser` option selects."""
    table = mapping.table
    selected_id = mapping.options.advertiser
    if selected_id is None:
        return table.rows
    feature = next((feature for feature in mapping.features if feature.name == "advertiser"), None)
    if feature is None:
        raise InputError(
            f"{table.name} has no advertiser column; "
            f"name it with {format_parameter('columns', {'HEADER': 'advertiser'})}"
        )
    advertiser = scalars.parse_string(pl.col(feature.header), feature.dtype)
    is_selected = advertiser.is_in([f"{selected_id}", f"{selected_id}.0"])
    # Malformed rows are kept to be reported, since their advertiser may be in another field.
    rows = table.rows.filter(
        pl.any_horizontal(is_selected, *(check.is_invalid for check in table.row_checks))
    )
    if rows.select(LINE).head(1).collect(engine="streaming").is_empty():
        ids = table.rows.select(advertiser.unique().sort()).collect(engine="streaming").to_series()
        raise InputError(
            f"{table.name} has no advertiser {selected_id!r}, "
            f"only {truncate_repr(ids.to_list(), 200)}"
        )
    return rows


def _infer_first_price(mapping: ColumnMapping, profile: LogProfile) -> bool:
    """Return whether every row is first price: by the option, the column, or price equal to bid."""
    if mapping.options.first_price is not None:
        return bool(mapping.options.first_price)
    if mapping.table.is_native:
        return False
    if "first_price" in mapping.roles:
        return 0 < profile.win_count == profile.first_price_win_count
    return profile.near_bid_count >= max(5, 0.98 * profile.win_count)


def _resolve_timezone(
    mapping: ColumnMapping, profile: LogProfile, rows: pl.LazyFrame, role: str
) -> str:
    """Return the zone of calendar days: the option's, else the one that the times state."""
    options = mapping.options
    if zone := options.timezone or mapping.times[role].timezone or options.source_timezone:
        return zone
    offset = profile.min_utc_offset
    if offset is None or profile.start_time is None or profile.end_time is None:
        return "UTC"
    if offset == profile.max_utc_offset and role == "time":
        return find_timezone([(offset, profile.start_time), (offset, profile.end_time)])
    query = rows.group_by(UTC_OFFSET).agg(start=pl.col(role).min(), end=pl.col(role).max())
    spans = query.drop_nulls().collect(engine="streaming").rows()
    return find_timezone((offset, time) for offset, *span in spans for time in span)


def _finalize_roles(
    mapping: ColumnMapping, profile: LogProfile, rows: pl.LazyFrame, is_first_price: bool
) -> dict[str, pl.Expr]:
    """Return the final column of each role, those that the source only implies included."""
    is_native = mapping.table.is_native
    has_lost_bids = "won" in mapping.roles or profile.win_count < profile.row_count
    columns = roles.finalize_roles(mapping.roles, has_lost_bids, is_native, is_first_price)
    has_raw_dates = profile.has_unix_times and not is_native
    if "calendar_time" in mapping.roles or has_raw_dates:
        role = "calendar_time" if "calendar_time" in mapping.roles else "time"
        zone = _resolve_timezone(mapping, profile, rows, role)
        columns["calendar_time"] = timestamps.to_datetime(pl.col(role)).dt.convert_time_zone(zone)
    if has_raw_dates:
        for role in columns.keys() & TIME_ROLES:
            columns[role] = (pl.col(role) - profile.start_time).round(6)
    if not profile.has_weights:
        columns.pop("weight", None)
    if mapping.options.nonclick_weight != 1:
        columns["weight"] = mapping.get_downsampling_weight()
    if is_first_price:
        columns["first_price"] = pl.lit(True)
    return columns
