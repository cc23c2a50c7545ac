"""Parse and validate the role columns, which have a fixed meaning."""

from collections.abc import Iterator, Mapping

import polars as pl

from rtbsim.errors import format_parameter
from rtbsim.logs.options import MONEY_DIVISORS
from rtbsim.logs.raw_table import RawTable, RowCheck
from rtbsim.logs.schema import scalars
from rtbsim.logs.schema.headers import MONEY_ROLES

MAX_PRICE = 1e6  # of one impression
BOOLEAN_ROLES = ("click", "won", "conversion", "first_price", "explored")
STRING_ROLES = ("user", "bidder")
# OpenRTB's `at` is 1 for first price, 2 for second price and 3 for a deal at a fixed price.
AUCTION_TYPES = {
    **dict.fromkeys(("1", "first", "1st", "fp", "fpa", "gfp", "3", "fixed"), True),
    **dict.fromkeys(("2", "second", "2nd", "sp", "spa", "gsp", "vickrey", "vcg"), False),
}
_BOUNDS = {
    **dict.fromkeys(("pctr", "true_ctr", "position", "propensity"), (0.0, 1.0)),
    "click_value": (0.0, 1e12),
    "request": (0.0, 2.0**53),
    "weight": (1e-12, 1e12),
}


def get_parsed_column(role: str) -> pl.Expr:
    """Return the internal column that holds the parsed values of `role` during validation."""
    return pl.col(f"#{role}")


def parse_auction_type(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return whether each auction type, such as 1 or "FIRST_PRICE", charges the winner's bid."""
    word = scalars.parse_string(column, dtype).str.to_lowercase()
    word = word.str.replace_all(r"price|auction|plus|\.0$|[-_ +]", "")
    return word.replace_strict(AUCTION_TYPES, default=None, return_dtype=pl.Boolean)


def _parse_user(table: RawTable, header: str) -> pl.Expr:
    """Return the user ids, with null for placeholders. So is 0, if it is overrepresented."""
    user = scalars.parse_string(pl.col(header), table.schema[header])
    if table.is_native or table.schema[header].is_nested():
        return user
    is_placeholder = scalars.is_placeholder_id(user, pl.String())
    sample = table.sample.select(user.filter(~is_placeholder)).to_series()
    zero_count = (sample == "0").sum()
    if zero_count >= 5 and (sample.filter(sample != "0").unique_counts() * 3 < zero_count).all():
        is_placeholder |= user == "0"
    return pl.when(~is_placeholder).then(user)


def parse_role(
    table: RawTable, role: str, header: str, unit: str | None, decimal: str, rate: pl.Expr | None
) -> tuple[pl.Expr, list[RowCheck]]:
    """Return the parsed values of `role`, and their checks.

    unit: the unit of a money role; None leaves the amounts unconverted.
    rate: the exchange rate of each row, if the role is money that is to be converted.
    """
    column = pl.col(header)
    dtype = table.schema[header]
    remedy = f"pass {format_parameter('columns', {header: 'ignore'}):.200}"
    if role in STRING_ROLES:
        is_corrupted = get_parsed_column(role).str.contains(scalars.CORRUPTED_PATTERN)
        check = RowCheck(is_corrupted, header, f"{scalars.CORRUPTION_MESSAGE}, or {remedy}")
        value = (
            _parse_user(table, header) if role == "user" else scalars.parse_string(column, dtype)
        )
        return value, [] if header in table.verbatim_columns else [check]
    if role in BOOLEAN_ROLES:
        value = scalars.parse_boolean(column, dtype, decimal)
        is_valid = get_parsed_column(role).is_not_null()
        expected = "0 or 1, or true or false, with one row a request"
        if role == "first_price" and dtype != pl.Boolean:
            value = value.fill_null(parse_auction_type(column, dtype))
    else:
        minimum, maximum = _BOUNDS.get(role, (-1e300, 1e300))
        if role in MONEY_ROLES:
            minimum = 0.0
            maximum = MAX_PRICE * MONEY_DIVISORS[unit or "micros"]
        expected = f"a plain number from {minimum:g} to {maximum:g}, with "
        expected += format_parameter("decimal", decimal)
        value = scalars.parse_number(column, dtype, decimal)
        if rate is not None:
            value *= rate.fill_null(1.0)  # a row without a rate is reported by the caller
        if unit in ("cpm", "micros") or (unit and rate is not None):
            # Round to integer billionths, since the division is inexact.
            value = (value / MONEY_DIVISORS[unit]).round(9)
            maximum = MAX_PRICE
        is_valid = get_parsed_column(role).is_between(minimum, maximum).fill_null(False)
    is_invalid = (
        ~is_valid if role in ("won", "weight") else ~is_valid & scalars.is_present(column, dtype)
    )
    message = f"the {role} must be {expected}"
    if role not in ("click", "price"):
        message += f"; if the column has another meaning, {remedy}"
    return value, [RowCheck(is_invalid, header, message)]


def create_consistency_checks(roles: Mapping[str, str]) -> Iterator[RowCheck]:
    """Yield the checks that each row's click, price, position and win are consistent."""
    click = get_parsed_column("click")
    price = get_parsed_column("price")
    is_implied_win = price.is_not_null() if "bid" in roles else pl.lit(True)
    won = get_parsed_column("won") if "won" in roles else is_implied_win
    yield RowCheck(
        won & price.is_null(),
        roles["price"],
        "a win needs a price; mark lost bids in a `won` column",
    )
    yield RowCheck(
        ~won & click, roles["click"], "a bid that was lost, or has no price, has no click"
    )
    if "position" in roles:
        message = "a position effect must be above 0; for a rank or a code, pass "
        message += format_parameter("columns", {roles["position"]: "category"})
        yield RowCheck(won & (get_parsed_column("position") == 0), roles["position"], message)
    if "won" not in roles:
        yield RowCheck(won & click.is_null(), roles["click"], "write 0 for no click")


def finalize_roles(
    roles: Mapping[str, str], has_lost_bids: bool, is_native: bool, is_first_price: bool
) -> dict[str, pl.Expr]:
    """Return the roles in their final types, with null for what a lost bid cannot observe."""
    columns = {role: pl.col(role) for role in roles}
    click = columns["click"]
    price = columns["price"]
    if has_lost_bids:
        won = columns.setdefault("won", price.is_not_null())
        columns["click"] = pl.when(won).then(click)
        if not is_native:  # a lost row's price that is not above the bid is the bid or a filler
            if is_first_price:
                columns.setdefault("bid", pl.when(price > 0).then(price))
            is_disclosed = price > columns.get("bid", pl.lit(0.0)).fill_null(0.0)
            columns["price"] = pl.when(won | is_disclosed).then(price)
    for role in columns.keys() & {"click", "conversion"}:
        columns[role] = columns[role].cast(pl.Int8)
    for role in columns.keys() & {"first_price", "explored"}:
        columns[role] = columns[role].fill_null(False)
    if "floor" in columns:
        columns["floor"] = columns["floor"].fill_null(0.0)
    if "request" in columns:
        columns["request"] = columns["request"].cast(pl.Int64)
    return columns
