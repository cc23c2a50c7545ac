"""Pacing cases from a log, one for each of its days."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np
import polars as pl

from rtbsim import models, strategies
from rtbsim._core.validation import validate_float
from rtbsim.config.bidder import Bidder
from rtbsim.config.exchange import Exchange
from rtbsim.errors import InputError
from rtbsim.logs import load_log
from rtbsim.logs.formats.detection import LogSource
from rtbsim.market import Market
from rtbsim.simulation.handles import SimulationHandle
from rtbsim.studies.offline.log_split import validate_single_pricing
from rtbsim.studies.pacing_benchmark.cases import (
    DAY,
    HOUR,
    TESTED_BIDDER,
    Case,
    measure_spend,
    scale_tested_budget,
)
from rtbsim.traffic import Curve, LogTraffic
from rtbsim.traffic.sampling import get_role_expression
from rtbsim.units import Duration

_MIN_DAY_SECONDS = 6 * HOUR


def create_log_cases(
    source: LogSource,
    untimed_day_count: int,
    tightness: float,
    value: float | None = None,
    budget: float | None = None,
    report_lag: Duration = 0.0,
) -> list[Case]:
    """Return a case for each day of a log. The previous day is its burn-in and its forecast.

    source: the log. One without `pctr` gets that of `models.CE`, fitted to it once.
    untimed_day_count: the number of days over which a log without times is spread evenly.
    tightness: the daily budget, as a fraction of the mean daily spend without one.
    value: the value of a click; by default the log's cost per click.
    budget: the daily budget, which overrides `tightness`.
    report_lag: the exchange's `report_lag`.

    A first or last day of under six hours is too short to evaluate, and is omitted. The auction
    type is the log's; at first price the bidder shades its bids.
    """
    log = _add_time_and_pctr(load_log(source).lazy().collect(), untimed_day_count)
    traffic = LogTraffic(log)
    validate_single_pricing(traffic)
    # A day without wins would not show the auction type, so it is taken from the whole log.
    exchange = Exchange(pricing=traffic.pricing, report_lag=report_lag)
    value = _compute_cost_per_click(log) if value is None else value
    strategy = (
        strategies.Shading() if exchange.rules.pricing.pays_own_bid else strategies.Truthful()
    )
    bidder = Bidder(TESTED_BIDDER, models.Logged(), value, strategy, retrain_every="2h")
    start = log["time"][0] // HOUR * HOUR
    end = (log["time"][-1] // HOUR + 1) * HOUR
    if budget is None:
        unbudgeted_market = Market(traffic, [bidder], exchange, allow_unused=True)
        budget = tightness * measure_spend(unbudgeted_market, seed=0).item() * DAY / (end - start)
        if not budget:
            raise InputError(
                f"at value={value:g} no request in the log is profitable: check value and the "
                "unit of the prices"
            )
    budget = validate_float("budget", budget, 1e-9)
    rows_by_day = log.with_columns(_day=pl.col("time") // DAY).partition_by("_day", as_dict=True)
    cases = []
    short_cases = []
    for (day,), rows in rows_by_day.items():
        midnight = day * DAY
        flight = (max(start - midnight, 0.0), min(end - midnight, DAY))
        # A previous day that lacks six hours or more is not used as a forecast.
        has_forecast = start - (midnight - DAY) < _MIN_DAY_SECONDS
        previous_rows = rows_by_day.get((day - 1,)) if has_forecast else None
        case = _create_day_case(rows, previous_rows, flight, bidder, exchange, budget)
        if flight[1] - flight[0] >= _MIN_DAY_SECONDS:
            cases.append(case)
        else:
            short_cases.append(case)
    return cases or short_cases


def _compute_cost_per_click(log: pl.DataFrame) -> float:
    weight = get_role_expression(log, "weight", 1.0) * get_role_expression(log, "won", True)
    cost, clicks = log.select((pl.col("price", "click") * weight).sum()).row(0)
    if not (cost and clicks):
        raise InputError(
            f"the log has {clicks:g} clicks at a cost of {cost:g}, which gives no click value: "
            "pass value"
        )
    return cost / clicks


def _add_time_and_pctr(log: pl.DataFrame, untimed_day_count: int) -> pl.DataFrame:
    """Return `log` with `pctr`, sorted by a `time` whose multiples of `DAY` are midnights."""
    if log.is_empty():
        raise InputError("the log has no rows")
    if "pctr" not in log.columns:
        log = log.with_columns(pctr=models.CE().fit(log).predict(log))
    if "calendar_time" in log.columns:
        local_time = pl.col("calendar_time").dt.replace_time_zone(None)
        elapsed = local_time - local_time.min().dt.truncate("1d")
        log = log.with_columns(time=elapsed.dt.total_microseconds() / 1e6).drop("calendar_time")
    elif "time" not in log.columns:
        log = log.with_columns(time=pl.int_range(pl.len()) * (untimed_day_count * DAY) / len(log))
    return log.sort("time", maintain_order=True)


def _create_day_case(
    rows: pl.DataFrame,
    previous_rows: pl.DataFrame | None,
    flight: tuple[float, float],
    bidder: Bidder,
    exchange: Exchange,
    budget: float,
) -> Case:
    """Return one day's case. A `flight` shorter than the day has its fraction of `budget`.

    flight: the start and end of the log's hours on this day, in seconds from midnight.
    """
    plan = Curve.flat()
    burn_in = 0.0
    midnight = rows["_day"][0] * DAY
    if previous_rows is not None:
        hours = (previous_rows["time"] % DAY // HOUR).cast(pl.Int64).to_numpy()
        plan = Curve(1 + np.bincount(hours, minlength=24))
        burn_in = DAY
        rows = pl.concat([previous_rows, rows])
    traffic = LogTraffic(rows.drop("_day").with_columns(pl.col("time") - (midnight - burn_in)))
    start = flight[0]
    end = burn_in + flight[1]
    bidder = replace(bidder, plan=plan, start=start, end=end)
    market = Market(
        traffic, [bidder], exchange, end, burn_in, report_every="5min", allow_unused=True
    )
    fraction = (
        1.0
        if flight == (0, DAY)
        else (plan.integrate_until(end) - plan.integrate_until(burn_in + start)) / DAY
    )
    if fraction == 1 or previous_rows is None:
        return Case(market, 0.0, burn_in, budget=budget * fraction)

    def scale_budget(sim: SimulationHandle) -> Generator[object]:
        yield sim.wait(DAY - 1)
        scale_tested_budget(sim, fraction)

    return Case(market, 0.0, burn_in, scale_budget, budget)
