"""Read a bidder's trace, and compute what each request cost or would have cost it."""

import polars as pl

from rtbsim._core.validation import validate_type
from rtbsim.auction import AuctionRules
from rtbsim.config.bidder import Bidder
from rtbsim.errors import InputError
from rtbsim.results.result import Result
from rtbsim.studies.replication.run_warnings import suppress_run_warnings

EXPOSURE = pl.col("position").fill_null(0) * pl.col("weight")
"""The impressions won on a request, weighted by their position effects."""


def validate_has_market(result: Result) -> None:
    """Refuse a `result` that was loaded from disk, and so has no market."""
    validate_type("result", result, Result)
    if result.market is None:
        raise InputError(
            f"result was loaded from disk and has no market: run the market on seed {result.seed} "
            "again"
        )


def get_bidder(result: Result, name: str) -> Bidder:
    """Return the settings of bidder `name`, with the budget that it had at the end of the run."""
    validate_has_market(result)
    if name not in result.bidders:
        raise InputError(f"there is no bidder {name!r} in this run: it has {list(result.bidders)}")
    return result.bidders[name]


def load_traces(result: Result, *names: str) -> list[pl.LazyFrame]:
    """Return the traces of the bidders `names`. If any was not watched, the run is repeated."""
    if any(name not in result.traces for name in names):
        with suppress_run_warnings():
            repeated = result.market.run(result.seed, watch=names)
        if not repeated.summary.equals(result.summary):
            raise InputError(
                f"running the market again on seed {result.seed} gave a different result, so its "
                f"trace would not describe this run: run it with watch={list(names)}"
            )
        result = repeated
    traces = [result.trace(name) for name in names]
    if not traces or any("rivals" not in trace.collect_schema() for trace in traces):
        raise InputError(f"there is nothing to evaluate: no request reached {list(names)}")
    return traces


def select_evaluated_requests(result: Result) -> pl.Expr:
    """Return a mask of the requests after the burn-in whose outcome depended on the bids."""
    return (pl.col("time") >= result.market.burn_in) & ~pl.col("explored")


def compute_payment_factor(rules: AuctionRules, bidder: Bidder, ctr: pl.Expr) -> pl.Expr:
    """Return the expected payment for a price of 1 at position effect 1, given `ctr`."""
    return rules.compute_payment_factor(ctr, pl.col("quality"), bidder.strategy.per_click)


def compute_min_score(rules: AuctionRules, bidder: Bidder) -> pl.Expr:
    """Return the minimum score that the click reserve requires of `bidder`."""
    return rules.compute_click_reserve_score(pl.col("quality"), bidder.strategy.per_click)


def compute_payment(rules: AuctionRules, bidder: Bidder, ctr: pl.Expr) -> pl.Expr:
    """Return the payment, or under deferred billing its expectation, which has no click noise."""
    if not rules.billing.is_deferred:
        return pl.col("cost")
    expected_payment = pl.col("price") * EXPOSURE * compute_payment_factor(rules, bidder, ctr)
    return pl.when("won").then(expected_payment).otherwise(0.0)
