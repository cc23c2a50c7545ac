"""The currency of each money column, and its conversion by `exchange_rates`."""

import re
from collections.abc import Collection, Mapping

import polars as pl

from rtbsim.logs.raw_table import RawTable
from rtbsim.logs.schema import headers

_CURRENCY_HEADER = re.compile(r"(.*_)?(cur|curr|ccy)(_code)?|.*currency(_?(code|id))?|.*floorcur")


def find_currency_columns(table: RawTable, declared: Mapping[str, str]) -> list[str]:
    """Return the headers of the columns that name a currency."""
    declared_headers = [header for header, meaning in declared.items() if meaning == "currency"]
    return declared_headers or [
        header
        for header in table.get_headers()
        if is_currency(header, table.schema[header])
        and not (header in declared or table.is_declared(header))
    ]


def is_currency(header: str, dtype: pl.DataType) -> bool:
    """Return whether `header` names a column of currency codes."""
    return (
        bool(_CURRENCY_HEADER.fullmatch(headers.normalize_header(header))) and not dtype.is_nested()
    )


def get_currencies(roles: Mapping[str, str], columns: Collection[str]) -> dict[str, pl.Expr]:
    """Return the upper-case currency of each money role for which the log states one.

    The role's own header (`price_usd`) has priority, then a column for that role (`bidfloorcur`),
    then a column for all roles.
    """
    column_by_role: dict[str | None, str] = {}
    for header in columns:
        column_by_role.setdefault(_get_money_role(header), header)
    currencies = {}
    for role in headers.MONEY_ROLES:
        if role not in roles:
            continue
        fallback = column_by_role.get(None) or column_by_role.get("price")
        if code := headers.get_currency(roles[role]):
            currencies[role] = pl.lit(code)
        elif column := column_by_role.get(role) or fallback or column_by_role.get("bid"):
            currencies[role] = pl.col(column).cast(pl.String).str.strip_chars().str.to_uppercase()
    return currencies


def get_rate(currency: pl.Expr, exchange_rates: Mapping[str, float]) -> pl.Expr:
    """Return each row's exchange rate; null where its currency has none."""
    rates = {code.upper(): float(rate) for code, rate in exchange_rates.items()}
    return currency.replace_strict(rates, default=None, return_dtype=pl.Float64)


def _get_money_role(header: str) -> str | None:
    key = headers.get_key(header)
    words = {"floor": "floor", "reserve": "floor", "price": "price", "cost": "price", "bid": "bid"}
    return next((role for word, role in words.items() if word in key), None)
