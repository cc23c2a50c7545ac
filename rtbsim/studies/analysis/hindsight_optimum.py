"""The best result that a bidder could have had in a run, with its rivals' bids held fixed."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from rtbsim._core.validation import validate_choice, validate_float
from rtbsim.auction import AuctionRules
from rtbsim.config.bidder import Bidder, Budget
from rtbsim.errors import InputError
from rtbsim.results.result import Result
from rtbsim.studies.analysis import knapsack, traces


@dataclass(frozen=True)
class Hindsight:
    """The result of `hindsight`.

    goal: "profit", "clicks", "value" or "conversions".
    benchmark, achieved: the amount of the goal that the optimum and the bidder obtained.
    benchmark_spend, spend: what the optimum and the bidder paid.
    threshold: the benchmark's maximum marginal cost of a click, a conversion or, for profit and
        value, a unit of value. For profit it is the best constant multiplier.
    """

    goal: str
    benchmark: float
    achieved: float
    benchmark_spend: float
    spend: float
    threshold: float

    @property
    def share(self) -> float:
        """`achieved` over `benchmark`; NaN if `benchmark` is 0."""
        return self.achieved / self.benchmark if self.benchmark > 0 else math.nan

    @property
    def regret(self) -> float:
        """`benchmark` minus `achieved`."""
        return self.benchmark - self.achieved


def hindsight(
    result: Result,
    bidder: str,
    goal: str = "profit",
    budget: Budget | float | None = None,
    *,
    limit: float | None = None,
    truth: bool = False,
) -> Hindsight:
    """Return the hindsight optimum for `bidder`, and what it achieved by the same metric.

    Requests are bought in order of value over price until the budget is spent or, for profit, the
    value falls to the price. That is the optimum of the linear programme in which a request may be
    bought fractionally. At first price no policy pays exactly the price to beat, so the benchmark
    is the best multiplier with shading on the run's own landscape, which is not an upper bound.

    result: a finished run. If `bidder` was not watched, the run is repeated.
    bidder: the bidder's name.
    goal: "profit", "clicks", "value" or "conversions". Clicks are expected ones, at the pCTR that
        the bidder had at the time, which separates pacing from prediction. pCVR is the true one.
    budget: a total or a `Budget`; by default the bidder's at the end of the run.
    limit: the maximum average cost of a click, or for "conversions" of a conversion.
    truth: count clicks by the true CTR, or on a log by its clicks, instead of by pCTR.

    The burn-in and explored requests are excluded from both figures, and their cost is subtracted
    from the budget. The benchmark ignores frequency caps.
    """
    validate_choice("goal", goal, "profit", "clicks", "value", "conversions")
    settings = traces.get_bidder(result, bidder)
    budget = Budget.from_value(settings.budget if budget is None else budget)
    rules = result.market.exchange.rules
    rows = _read_requests(result, rules, settings, goal, truth)
    if limit is not None:
        limit = validate_float("limit", limit)
        if goal in ("profit", "value"):
            limit /= _get_constant_click_value(rows, bidder)
    period = np.zeros(len(rows), np.int64)
    if budget.per_period is not None:
        period = (rows["time"] / budget.period).floor().rle_id().to_numpy().astype(np.int64)

    is_evaluated = rows["is_evaluated"].to_numpy()
    payment = rows["payment"].to_numpy()
    excluded_spend = np.bincount(period, payment * ~is_evaluated)
    items, fractions = knapsack.solve_knapsack(
        _create_items(rules, rows, period, goal),
        math.inf if budget.total is None else max(0.0, budget.total - excluded_spend.sum()),
        None if budget.per_period is None else np.maximum(0, budget.per_period - excluded_spend),
        limit,
    )
    benchmark = float(fractions @ items.value)
    benchmark_spend = float(fractions @ items.cost)
    achieved = float(rows["value_won"].to_numpy() @ is_evaluated)
    spend = float(payment @ is_evaluated)
    threshold = float(items.unit_cost.max(where=fractions > 0, initial=0))
    if goal == "profit":
        benchmark -= benchmark_spend
        achieved -= spend
        threshold = 1.0 if (fractions == 1).all() else threshold
    return Hindsight(goal, benchmark, achieved, benchmark_spend, spend, threshold)


def _read_requests(
    result: Result, rules: AuctionRules, bidder: Bidder, goal: str, truth: bool
) -> pl.DataFrame:
    """Return each request's value in the unit of `goal`, its prices, and its outcome."""
    (trace,) = traces.load_traces(result, bidder.name)
    columns = trace.collect_schema()
    if goal == "conversions" and "true_cvr" not in columns:
        raise InputError('goal="conversions" needs traffic with conversions')
    ctr = pl.col("pctr")
    if truth:
        ctr = pl.col("true_ctr" if "true_ctr" in columns else "logged_click")
    value_per_click = {
        "profit": pl.col("own_value"),
        "clicks": pl.lit(1),
        "value": pl.col("own_value"),
        "conversions": pl.col("true_cvr"),
    }
    value = (ctr * value_per_click[goal]).fill_null(0)
    is_available = pl.col("eligible") & (pl.col("request_weight") > 0)
    return trace.select(
        "time",
        "own_value",
        "rivals",
        "request_weight",
        value=pl.when(is_available).then(value).otherwise(0),
        payment_factor=traces.compute_payment_factor(rules, bidder, ctr),
        min_score=traces.compute_min_score(rules, bidder),
        is_evaluated=traces.select_evaluated_requests(result),
        value_won=value * traces.EXPOSURE,
        payment=traces.compute_payment(rules, bidder, ctr),
    ).collect()


def _get_constant_click_value(rows: pl.DataFrame, bidder: str) -> float:
    click_values = rows.filter(pl.col("value") > 0)["own_value"].unique()
    if len(click_values) > 1:
        raise InputError(
            f"limit requires a constant click value, but bidder {bidder!r} had "
            f'{len(click_values)} values: pass goal="clicks"'
        )
    return float(click_values[0]) if len(click_values) else 1.0


def _create_items(
    rules: AuctionRules, rows: pl.DataFrame, period: np.ndarray, goal: str
) -> knapsack.Items:
    """Return the purchases that add to `goal`."""
    value = rows["value"].to_numpy()
    scores = rows["rivals"].to_numpy()
    factor = rows["payment_factor"].to_numpy()
    is_candidate = (
        rows["is_evaluated"].to_numpy() & np.isfinite(factor) & (factor > 0) & (value > 0)
    )
    if not rules.is_quality_independent:
        scores = np.maximum(scores, rows["min_score"].to_numpy()[:, None])
        scores *= np.where(is_candidate, factor, 1)[:, None]
    if goal == "profit" and not rules.pricing.pays_own_bid:
        is_candidate &= value > scores[:, -1]
    opportunities = knapsack.Opportunities(value, scores, rows["request_weight"].to_numpy(), period)
    items = knapsack.create_items(
        opportunities.select_rows(np.flatnonzero(is_candidate)),
        np.array(rules.slots),
        rules.pricing,
    )
    max_unit_cost = 1 if goal == "profit" else np.inf
    is_useful = (items.cost + items.value > 0) & (items.unit_cost < max_unit_cost)
    return items.select_rows(np.flatnonzero(is_useful))
