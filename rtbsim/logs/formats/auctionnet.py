"""The log layout of AuctionNet (arXiv 2412.10798): a row for each opportunity and advertiser."""

from dataclasses import replace

import polars as pl

from rtbsim.logs.raw_table import RawTable
from rtbsim.logs.schema import headers, scalars

SECONDS_PER_STEP = 1_800  # a delivery period is a day of 48 steps
_REQUIRED_KEYS = {
    *("deliveryperiodindex", "timestepindex", "pvindex", "advertisernumber", "pvalue", "bid"),
    *("xi", "cost", "isexposed", "conversionaction", "leastwinningcost"),
}
_MEANINGS = {
    "xi": "won",
    "pvalue": "pctr",
    "conversionaction": "click",
    "advertisernumber": "advertiser",
    "advertisercategoryindex": "category",
    "pvaluesigma": "number",
}
_EXCLUDED_COLUMNS = {
    **dict.fromkeys(("deliveryperiodindex", "timestepindex"), "merged into time"),
    "pvindex": headers.IDENTIFIER_REASON,
    **dict.fromkeys(("isexposed", "leastwinningcost"), "merged into price"),
    **dict.fromkeys(("adslot", "isend"), "known only after the auction"),
    **dict.fromkeys(("budget", "remainingbudget", "cpaconstraint"), "bidder state"),
}


def has_headers(table: RawTable) -> bool:
    """Return whether `table` has AuctionNet's columns."""
    return not table.is_native and set(map(headers.get_key, table.get_headers())) >= _REQUIRED_KEYS


def adapt_table(table: RawTable) -> RawTable:
    """Return `table` with its roles. A win that was not exposed has a price of 0."""
    names = {headers.get_key(header): header for header in table.get_headers()}

    def parse_number(key: str) -> pl.Expr:
        return scalars.parse_number(pl.col(names[key]), table.schema[names[key]], ".")

    period = parse_number("deliveryperiodindex")
    step = parse_number("timestepindex")
    won = parse_number("xi") == 1
    totals = table.rows.select(period=period.min(), exposed=(parse_number("isexposed") == 1).sum())
    first_period, exposed_count = totals.collect(engine="streaming").row(0)
    charge = parse_number("cost") * parse_number("isexposed")
    identifiers = ("advertisernumber", "advertisercategoryindex")
    rows = table.rows.with_columns(
        pl.when(won).then(charge).otherwise(parse_number("leastwinningcost")).alias(names["cost"]),
        *(
            parse_number(key).cast(pl.Int64).alias(names[key])
            for key in identifiers
            if key in names
        ),
        time_s=(period - first_period) * 86_400 + step * SECONDS_PER_STEP,
        auction_id=pl.struct(period, step, parse_number("pvindex")).hash(),
    )
    return replace(
        table,
        format=f"AuctionNet, {table.format}",
        rows=rows,
        unit="impression",
        meanings={names[key]: meaning for key, meaning in _MEANINGS.items() if key in names},
        excluded_columns={
            names[key]: reason for key, reason in _EXCLUDED_COLUMNS.items() if key in names
        },
        notes=(*table.notes, f"wins that were exposed, and so charged: {exposed_count:,}"),
    )
