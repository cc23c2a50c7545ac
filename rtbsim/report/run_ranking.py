"""The ranking of a single run's bidders, with confidence intervals for click noise."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from rtbsim.auction import get_billing_basis
from rtbsim.report.formatting import format_value

if TYPE_CHECKING:
    from rtbsim.results.result import Result

CONFIDENCE_LEVEL = 0.95


def compute_ranking(result: Result) -> pl.DataFrame:
    """The summary, best first, with a `label` and the `low` and `high` that click noise allows.

    Given its wins, a bidder's clicks are a sum of rare independent events, so nearly Poisson. The
    interval is Garwood's exact one for their mean, times the value of a click, less the spend.
    """
    from scipy.special import gammaincinv

    table = result.summary
    tail = (1 - CONFIDENCE_LEVEL) / 2
    clicks = table["clicks"].to_numpy()
    click_values = _compute_click_values(result)
    min_clicks = np.nan_to_num(gammaincinv(clicks, tail))
    max_clicks = np.where(table["impressions"].to_numpy() > 0, gammaincinv(clicks + 1, 1 - tail), 0)
    oracle = pl.col("model").str.starts_with("Oracle (")
    needs_oracle_suffix = oracle & ~pl.col("bidder").str.contains("(?i)oracle")
    return table.with_columns(
        low=pl.col("profit") + pl.Series(click_values * (min_clicks - clicks)),
        high=pl.col("profit") + pl.Series(click_values * (max_clicks - clicks)),
        oracle=oracle,
        label=pl.when(needs_oracle_suffix).then(pl.col("bidder") + " (oracle)").otherwise("bidder"),
    ).sort(get_ranking_metric(result), "bidder", descending=[True, False])


def get_ranking_metric(result: Result) -> str:
    """The column to rank by."""
    return "expected_profit" if "expected_profit" in result.summary else "profit"


def create_conclusions(result: Result) -> list[str]:
    """Return sentences that give the leader, its margin and the uncertainty of one run."""
    table = compute_ranking(result)
    if table.is_empty():
        return ["The market had no bidders."]
    if not table["impressions"].sum():
        return ["No bidder won an impression, so there is nothing to rank."]
    lines = [_describe_realised_profit(table.sort("profit", descending=True, maintain_order=True))]
    if get_ranking_metric(result) == "expected_profit":
        lines.insert(
            0, f"By expected profit, which excludes click noise, {_describe_leader(table)}."
        )
    if table["oracle"].any():
        lines.append("An oracle bids on the true CTR, which no real bidder knows.")
    if table["oracle"][0] and not table["oracle"].all():
        others = table.filter(~pl.col("oracle"))
        lines.append(f"Of the others, {_describe_leader(others, get_ranking_metric(result))}.")
    return [*lines, " ".join(_describe_limitations(result))]


def compute_difference_interval(
    first: dict[str, Any], second: dict[str, Any]
) -> tuple[float, float]:
    """Limits for the difference of two profits, from their own (Zou and Donner's MOVER).

    No two bidders win the same slot, so their clicks are independent.
    """
    difference = first["profit"] - second["profit"]
    lower_margin = math.hypot(first["profit"] - first["low"], second["high"] - second["profit"])
    upper_margin = math.hypot(first["high"] - first["profit"], second["profit"] - second["low"])
    return difference - lower_margin, difference + upper_margin


def _describe_leader(table: pl.DataFrame, column: str = "expected_profit") -> str:
    names = table["label"]
    amounts = table[column]
    if len(table) == 1:
        return f"{names[0]} made {format_value(amounts[0])}"
    if amounts[0] == amounts[1]:
        return f"{names[0]} and {names[1]} are tied at {format_value(amounts[0])}"
    difference = amounts[0] - amounts[1]
    percentage = f" ({difference / amounts[1]:.1%})" if 0 < difference < 10 * amounts[1] else ""
    comparison = f"{format_value(amounts[0])} against {format_value(amounts[1])}"
    return (
        f"{names[0]} leads {names[1]} by {format_value(difference)}{percentage}, with {comparison}"
    )


def _describe_realised_profit(table: pl.DataFrame) -> str:
    leader_sentence = f"By realised profit, {_describe_leader(table, 'profit')}."
    first = table.row(0, named=True)
    is_single_bidder = len(table) == 1
    low, high = (
        (first["low"], first["high"])
        if is_single_bidder
        else compute_difference_interval(first, table.row(1, named=True))
    )
    if math.isnan(low + high):
        return f"{leader_sentence} There were too few clicks for a confidence interval."
    interval_sentence = (
        f"{leader_sentence} Click noise alone allows "
        f"{'a profit' if is_single_bidder else 'a lead'} from "
    )
    interval_sentence += f"{format_value(low)} to {format_value(high)} ({CONFIDENCE_LEVEL:.0%})"
    if is_single_bidder:
        return f"{interval_sentence}."
    return (
        f"{interval_sentence}, so that lead "
        f"{'is more than click noise' if low > 0 else 'may be click noise'}."
    )


def _describe_limitations(result: Result) -> list[str]:
    limitations = [
        f"This is one run (seed {result.seed}). Click noise excludes how other requests and "
        "clicks would have changed what bidders learnt, bid and won: for that, replicate with "
        "rtb.compare or rtb.tournament."
    ]
    values_and_budgets = [
        (bidder["value"], bidder["budget"]) for bidder in result.settings["bidders"]
    ]
    if any(other != values_and_budgets[0] for other in values_and_budgets):
        limitations.append(
            "Bidders differ in budget or click value, so profit reflects more than strategy."
        )
    if len(_get_constant_values(result)) < len(values_and_budgets):
        limitations.append(
            "A click's value depends on the request, so the interval, which gives each click the "
            "mean value, is narrow."
        )
    if result.summary["clicks"].dtype.is_float():
        limitations.append("Rows are weighted, and the noise of sampling them is excluded too.")
    if get_billing_basis(result.settings["exchange"]["billing"]).is_deferred:
        limitations.append(
            "Billing is per click, so the interval, which holds spend fixed, is wide."
        )
    return limitations


def _get_constant_values(result: Result) -> dict[str, float]:
    """The `value` setting of each bidder whose value does not depend on the request."""
    return {
        bidder["name"]: bidder["value"]
        for bidder in result.settings["bidders"]
        if isinstance(bidder["value"], int | float)
    }


def _compute_click_values(result: Result) -> np.ndarray:
    """The mean value of each bidder's clicks or, where it had none, its setting."""
    configured_values = _get_constant_values(result)
    rows = result.summary.select("bidder", "value", "clicks", "impressions").iter_rows()
    return np.array(
        [
            value / clicks if clicks else configured_values.get(name, np.nan if wins else 0.0)
            for name, value, clicks, wins in rows
        ],
        float,
    )
