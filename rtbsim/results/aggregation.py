"""Computes a result's summary, timeline and exchange tables from snapshots of running totals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from rtbsim import models
from rtbsim._core.durations import to_seconds
from rtbsim.config.market import MarketConfig
from rtbsim.exchange.dtypes import EXCHANGE_STATE
from rtbsim.metrics import BASIC_RATIOS, compute_ratio, divide_or_nan
from rtbsim.models.protocol import CTRModel
from rtbsim.results.snapshots import SnapshotTable
from rtbsim.units import BILLION, MILLION

LOSS_REASONS = (
    "not_targeted",
    "capped",
    "throttled",
    "no_bid",
    "out_of_budget",
    "below_reserve",
    "outbid",
)
"""The reasons for which a request was not won. With `impressions` they add up to `requests`."""

_OUTCOMES = ("impressions", *(reason for reason in LOSS_REASONS if reason != "no_bid"))
REPORTED_STATS = (
    "requests",
    "bids",
    "clicks",
    "conversions",
    "value",
    "predicted_clicks",
    "expected_clicks",
    "expected_value",
    "conversion_value",
    "expected_charge",
    *_OUTCOMES,
)
"""The fields of the engine's bidder statistics whose increments the tables use."""

type _Columns = dict[str, np.ndarray]


class BidderSnapshot(NamedTuple):
    """A bidder at the end of a run."""

    name: str
    model: CTRModel
    has_budget: bool


@dataclass(frozen=True)
class RunTotals:
    """The data from which the tables of a result are computed.

    snapshots: `REPORTED_STATS`, `in_flight`, `spend`, `planned_spend`, `multiplier` and the
        calibration sums. `build_tables` consumes it.
    exchange_states: the exchange's totals at each reporting time after 0.
    deferred_charges: intervals × bidders, the cost of clicks by the interval of their impression.
    has_true_ctr: whether the traffic supplied click probabilities.
    is_weighted: whether requests had weights, so that counts may be fractional.
    """

    config: MarketConfig
    bidders: Sequence[BidderSnapshot]
    snapshots: SnapshotTable
    exchange_states: Sequence[np.void]
    deferred_charges: np.ndarray
    has_true_ctr: bool
    is_weighted: bool


def build_tables(run: RunTotals) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return the summary, the timeline and the exchange table of `run`, without its burn-in."""
    bidder_count = len(run.bidders)
    first_index = int(run.config.report_times.searchsorted(to_seconds(run.config.burn_in)))
    times = run.config.report_times[first_index:]
    is_deferred = run.config.exchange.rules.billing.is_deferred

    def pop_totals(name: str) -> np.ndarray:
        if is_deferred and name in ("spend", "over_delivery"):
            charges = run.deferred_charges[name][:, :bidder_count]
            return np.cumulative_sum(charges, axis=0, include_initial=True)[first_index:]
        return run.snapshots.pop_column(name)[first_index:]

    def pop_increments(name: str) -> np.ndarray:
        totals = pop_totals(name)
        return totals[1:] - totals[:-1]

    # Row 0 is the whole run and the others are its intervals, so one pass computes both tables.
    increments = {}
    for name in (*REPORTED_STATS, "spend", "planned_spend", *["over_delivery"] * is_deferred):
        totals = pop_totals(name)
        increments[name] = rows = np.empty(totals.shape, totals.dtype)
        np.subtract(totals[-1], totals[0], out=rows[0])
        np.subtract(totals[1:], totals[:-1], out=rows[1:])
    states = np.array([np.zeros((), EXCHANGE_STATE), *run.exchange_states], EXCHANGE_STATE)
    exchange = _compute_exchange_metrics(
        run, times, states[first_index:], {name: rows[1:] for name, rows in increments.items()}
    )
    metrics = _compute_metrics(run, increments)

    names = pl.Series("bidder", [bidder.name for bidder in run.bidders], pl.String)
    labels = pl.Series("model", [_get_model_label(each.model) for each in run.bidders], pl.String)
    # The copies let the timeline be freed while the summary is still referenced.
    run_metrics = {name: rows[0].copy() for name, rows in metrics.items()}
    summary = _create_frame({"bidder": names, **run_metrics, "model": labels})
    timeline: dict[str, np.ndarray | pl.Series] = {
        "time": np.repeat(times[:-1], bidder_count),
        "end": np.repeat(times[1:], bidder_count),
        "bidder": names.gather(np.tile(np.arange(bidder_count), len(times) - 1)),
        **{name: rows[1:] for name, rows in metrics.items()},
        "multiplier": pop_totals("multiplier")[1:],
    }
    if run.has_true_ctr:
        prediction_count = pop_increments("prediction_count")
        timeline["mean_pctr"] = divide_or_nan(pop_increments("pctr_sum"), prediction_count)
        timeline["mean_true_ctr"] = divide_or_nan(pop_increments("true_ctr_sum"), prediction_count)
    if is_deferred:
        timeline["in_flight"] = pop_totals("in_flight")[1:] / BILLION
    return summary, _create_frame(timeline), _create_frame(exchange)


def _compute_metrics(run: RunTotals, totals: _Columns) -> _Columns:
    """Return the metric columns. Each of `totals` is removed once it is no longer needed."""
    totals["no_bid"] = totals["requests"] - sum(totals[name] for name in _OUTCOMES)
    columns = {name: _to_count(run, totals.pop(name)) for name in ("bids", "impressions", "clicks")}
    spend = totals.pop("spend") / BILLION
    value = totals.pop("value")
    columns |= {"spend": spend, "value": value, "profit": value - spend}
    columns |= {name: compute_ratio(name, columns) for name in BASIC_RATIOS}
    if run.has_true_ctr:
        columns["expected_clicks"] = totals.pop("expected_clicks")
        expected_spend = spend
        if "over_delivery" in totals:  # billed per click, so spend contains click noise too
            expected_spend = (totals.pop("expected_charge") - totals["over_delivery"]) / BILLION
        columns["expected_profit"] = totals.pop("expected_value") - expected_spend
    columns["predicted_clicks"] = totals.pop("predicted_clicks")
    has_budget = np.array([bidder.has_budget for bidder in run.bidders], bool)
    has_plan = has_budget | (totals["planned_spend"] > 0)
    columns["planned_spend"] = np.where(has_plan, totals.pop("planned_spend"), np.nan)
    if "over_delivery" in totals:
        columns["over_delivery"] = totals.pop("over_delivery") / BILLION
    if run.config.traffic.conversions:
        columns["conversions"] = _to_count(run, totals.pop("conversions"))
        columns["conversion_value"] = totals.pop("conversion_value")
        columns["cpa"] = compute_ratio("cpa", columns)
    columns |= {name: _to_count(run, totals.pop(name)) for name in ("requests", *LOSS_REASONS)}
    totals.clear()
    return columns


def _compute_exchange_metrics(
    run: RunTotals, times: np.ndarray, states: np.ndarray, bidder_totals: _Columns
) -> _Columns:
    requests = np.diff(states["requests"])
    sold_slots = np.diff(states["sold"])
    values = bidder_totals["expected_value" if run.has_true_ctr else "value"]
    outside_value = np.diff(states["outside_value"]) / BILLION / MILLION
    return {
        "time": times[:-1],
        "end": times[1:],
        "requests": _to_count(run, requests),
        "revenue": bidder_totals["spend"].sum(axis=1, dtype=object).astype(float) / BILLION,
        "outside_revenue": np.diff(states["outside_revenue"]) / BILLION,
        "impressions": _to_count(run, bidder_totals["impressions"].sum(axis=1)),
        "outside_impressions": _to_count(run, np.diff(states["outside_sold"])),
        "fill_rate": divide_or_nan(sold_slots / len(run.config.exchange.slots), requests),
        # An exact sum, so that the last digit does not depend on the order of the bidders.
        "welfare": np.array([math.fsum(row) for row in values.tolist()]) + outside_value,
    }


def _get_model_label(model: CTRModel) -> str:
    return "Oracle (the truth)" if isinstance(model, models.Oracle) else type(model).__name__


def _to_count(run: RunTotals, millionths: np.ndarray) -> np.ndarray:
    return millionths / MILLION if run.is_weighted else millionths // MILLION


def _create_frame(columns: Mapping[str, np.ndarray | pl.Series]) -> pl.DataFrame:
    """Return the flattened `columns`, with null for NaN. Contiguous arrays are not copied."""
    series = [
        pl.Series(name, values.ravel(), nan_to_null=True)
        if isinstance(values, np.ndarray)
        else values.alias(name)
        for name, values in columns.items()
    ]
    return pl.DataFrame(series)
