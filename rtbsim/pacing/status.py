"""A pacer's input and output."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rtbsim._core.validation import validate_float

type ThrottleSetting = float | Callable[[np.ndarray], np.ndarray]


def compute_remaining_budget(status: Status) -> float:
    """Return `budget` minus `spend`, or 0 if that is negative."""
    return status.budget - status.spend if status.spend < status.budget else 0.0


class Status(NamedTuple):
    """The input of a pacer's `update`: at the start of the flight, then every `interval`.

    The horizon is the budget's current period if it has one, and otherwise the flight.

    time, time_left: seconds from 0, and until the end of the horizon.
    period: a number that changes with the horizon.
    budget: for the horizon; infinite if there is none.
    spend, planned_spend: in the horizon so far. `spend` is as reported.
    share_done, share_last, share_next: the fraction of the horizon's plan up to now, in the last
        interval and in the next interval.
    multiplier, click_value: the current multiplier, and the value of a click before pacing.
    elapsed, requests, bids, wins: since the last update.
    cost, clicks, value, conversions, conversion_value: reported since the last update.
    predicted_clicks, predicted_value: of the wins since the last update, by the bidder's pCTR.
    won: each win's `time`, `pctr`, `cost` and `weight`, if the pacer sets `itemised = True`.
    relative_eligibility: the forecast fraction of `requests` that targeting selects, relative to
        its maximum.
    """

    time: float
    time_left: float
    period: int
    budget: float
    spend: float
    planned_spend: float
    share_done: float
    share_last: float
    share_next: float
    multiplier: float
    click_value: float
    elapsed: float
    requests: float
    bids: float
    wins: float
    cost: float
    clicks: float
    value: float
    conversions: float
    conversion_value: float
    predicted_clicks: float
    predicted_value: float
    won: np.ndarray | None = None
    relative_eligibility: float = 1.0

    @property
    def remaining(self) -> float:
        """The unspent budget of the horizon."""
        return compute_remaining_budget(self)


@dataclass(frozen=True)
class Control:
    """The output of a pacer that throttles.

    multiplier: the factor on the bids.
    throttle: the probability of entering an auction, or a function from an array of pCTRs to
        their probabilities.
    """

    multiplier: float = 1.0
    throttle: ThrottleSetting = 1.0

    def __post_init__(self) -> None:
        validate_float("a Control's multiplier", self.multiplier)
        if not callable(self.throttle):
            validate_float("a Control's throttle", self.throttle, 0, 1)
