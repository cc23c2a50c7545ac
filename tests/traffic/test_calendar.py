"""Budgets, caps, plans and fitted volumes follow the calendar of a dated log."""

import itertools
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models
from rtbsim.traffic.calendar import Calendar

# A Saturday. Clocks go forward an hour at 02:00 on the next day.
BEFORE_DST = Calendar(datetime(2025, 3, 8, 18, tzinfo=ZoneInfo("America/New_York")))


def create_log(row_count, **columns):
    rng = np.random.default_rng(0)
    outcomes = {"click": rng.random(row_count) < 0.2, "price_cpm": rng.uniform(1, 2, row_count)}
    return pl.DataFrame(outcomes | columns)


def create_times(start, step, row_count):
    return pl.Series([start + index * step for index in range(row_count)])


def create_evening_traffic(timezone):
    """Three days from 18:00 UTC, with one user."""
    times = create_times(
        datetime(2025, 3, 3, 18, tzinfo=ZoneInfo("UTC")), timedelta(minutes=5), 864
    )
    return rtb.LogTraffic(create_log(864, time=times, user="u"), timezone=timezone)


@pytest.mark.parametrize(
    ("period", "after", "expected_hours"),
    [
        (24, 0, [6, 29, 53]),
        (24, 29, [53, 77, 101]),
        (12, 0, [6, 17, 29]),
        (1, 6.5, [7, 8, 9]),
        (48, 0, [29, 77, 125]),
        (5, 0, [5, 10, 15]),
    ],
)
def test_period_boundaries_follow_daylight_saving_time(period, after, expected_hours):
    boundaries = BEFORE_DST.iterate_period_ends(3600 * period, 3600 * after)
    assert [time / 3600 for time in itertools.islice(boundaries, 3)] == expected_hours


def test_a_weekly_curve_starts_at_local_monday_midnight():
    mondays = BEFORE_DST.align_curve(rtb.Curve([1, 0, 0, 0, 0, 0, 0], "1d"), 3 * 86_400)
    areas = np.array([mondays.integrate_until(3600 * hour) for hour in (29, 41, 53, 72)])
    assert areas / areas[-1] == pytest.approx([0, 0.5, 1, 1])


@pytest.mark.parametrize(("timezone", "first_midnight"), [("UTC", 6), ("Asia/Tokyo", 21)])
@pytest.mark.parametrize(
    "limit", [{"budget": rtb.Budget(per_period=0.02)}, {"cap": rtb.FrequencyCap(2)}]
)
def test_daily_limits_reset_at_local_midnight(limit, timezone, first_midnight):
    bidder = rtb.Bidder("a", models.Constant(0.5), **limit)
    result = rtb.Market(create_evening_traffic(timezone), [bidder]).run(record=True)
    hours = result.auctions.filter(bidder="a")["time"].to_numpy() / 3600
    _, first_indices = np.unique((hours - first_midnight) // 24, return_index=True)
    assert hours[first_indices].tolist() == [0, *range(first_midnight, 72, 24)]


def test_a_plan_follows_local_hours():
    afternoons = rtb.Curve([0, 1], "12h")
    bidder = rtb.Bidder("a", models.Constant(0.5), budget=36, plan=afternoons)
    market = rtb.Market(create_evening_traffic("UTC"), [bidder], duration="3d", report_every="6h")
    planned_spend = market.run().timeline["planned_spend"].to_list()
    assert planned_spend == pytest.approx([6, 0, 0, 6] * 3)


@pytest.mark.parametrize("step", [timedelta(hours=1), timedelta(days=1)])
def test_the_volume_of_truncated_times_counts_the_last_interval(step):
    times = create_times(datetime(2025, 3, 3), step, 48).gather(np.arange(480) // 10)
    traffic = rtb.SyntheticTraffic.fit(create_log(480, time=times))
    assert traffic.requests_per_day == pytest.approx(10 * timedelta(days=1) / step)
    assert traffic.curve.rates == pytest.approx([1] * len(traffic.curve.rates))


def test_a_fitted_curve_starts_at_local_midnight():
    times = create_times(datetime(2025, 3, 5, 18), timedelta(minutes=5), 576)
    weights = np.where(times.dt.hour() >= 12, 3.0, 1.0)
    traffic = rtb.SyntheticTraffic.fit(create_log(576, time=times, weight=weights))
    assert traffic.curve.rates == pytest.approx([0.5] * 12 + [1.5] * 12)


@pytest.mark.parametrize(
    ("name", "days"),
    [
        ("day_of_week", range(7)),
        ("dow", ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]),
        ("day", range(1, 11)),
    ],
)
def test_calendar_features_count_the_days_of_a_log_without_times(name, days):
    columns = {name: np.repeat(days, 48), "hour_of_day": np.arange(48 * len(days)) % 24}
    traffic = rtb.SyntheticTraffic.fit(create_log(48 * len(days), **columns))
    assert traffic.requests_per_day == 48
    assert len(traffic.curve.rates) == (168 if len(days) == 7 else 24)
