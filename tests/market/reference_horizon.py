"""The reference simulator's event order, spending plan and budget horizon.

Written from the manual; it imports nothing from rtbsim.
"""

import heapq
import math
from typing import NamedTuple

import numpy as np
import polars as pl
import simpy

# Priorities within an instant. SimPy gives a user's process 0 when it starts, and 1 afterwards.
END = -3
RESET = -2
FEEDBACK = -1
PACER = 2
REQUEST = 3


class Environment(simpy.Environment):
    def schedule_at(self, time, priority):
        """Return a new event at exactly `time`."""
        event = simpy.Event(self)
        event._ok = True
        event._value = None
        heapq.heappush(self._queue, (time, priority, next(self._eid), event))
        return event


class PlanPerSecond:
    """A plan as one rate per second. Targeting may read `time`, and a lower bound on `x1`."""

    def __init__(self, bidder, market):
        seconds = np.arange(math.ceil(2 * market.end))
        is_eligible = np.ones(len(seconds), bool)
        if bidder.targeting is not None:
            probe = pl.DataFrame({"time": seconds + 0.5, "x1": math.inf})
            is_eligible = probe.select(bidder.targeting).to_series().to_numpy()
        rates = np.ones(len(seconds))
        if bidder.plan != "even":
            curve = market.traffic.curve if bidder.plan == "traffic" else bidder.plan
            rates = np.array(curve.rates)[seconds // int(curve.step) % len(curve.rates)]
        self.rates = rates * is_eligible
        self.is_eligible = is_eligible

    def integrate_rate(self, start, end):
        return sum_overlap(self.rates, start, end)

    def compute_eligibility(self, start, end):
        return sum_overlap(self.is_eligible, start, end) / (end - start) if end > start else 1.0


def sum_overlap(values, start, end):
    seconds = np.arange(math.floor(start), math.ceil(end))
    return float(values[seconds] @ (np.minimum(seconds + 1, end) - np.maximum(seconds, start)))


class Horizon(NamedTuple):
    start: float
    end: float
    budget: float


def compute_horizon(runtime):
    """Return the budget's current period if it has one, and otherwise the flight."""
    limits = runtime.limits
    flight_end = min(runtime.bidder.end or math.inf, runtime.sim.market.end)
    if limits.per_period is None:
        return Horizon(
            runtime.start, flight_end, math.inf if limits.total is None else limits.total
        )
    start = max(runtime.period_budget["opened_at"], runtime.start)
    end = min((start // limits.period + 1) * limits.period, runtime.bidder.end or math.inf)
    if limits.total is None:
        return Horizon(start, end, limits.per_period)
    unspent_total = max(0.0, limits.total - runtime.period_budget["prior_spend"] / 1e9)
    remaining_area = runtime.plan.integrate_rate(start, flight_end)
    fraction = (
        min(1.0, runtime.plan.integrate_rate(start, end) / remaining_area)
        if remaining_area
        else 1.0
    )
    return Horizon(start, end, min(limits.per_period, unspent_total * fraction))
