"""Bids that do not depend on a prediction: manual bids, and those of a replayed log."""

from dataclasses import dataclass

import numpy as np

from rtbsim._core.validation import validate_float
from rtbsim.strategies.base import Strategy
from rtbsim.strategies.requests import Requests


@dataclass(frozen=True)
class Manual(Strategy):
    """Log-normal bids per click.

    level: the mean bid.
    spread: the standard deviation of the log bid.
    """

    level: float
    spread: float = 0.2
    per_click = True

    def __post_init__(self) -> None:
        validate_float("Manual's level", self.level)
        validate_float("Manual's spread", self.spread, 0, 10)

    def bids(self, requests: Requests) -> np.ndarray:
        """Return a random bid for each of `requests`."""
        from scipy.special import ndtri

        return self.level * np.exp(self.spread * ndtri(requests.random) - self.spread**2 / 2)


class Logged(Strategy):
    """The bids of the replayed log, which reproduce its wins and spend.

    On a won row whose price is not below the logged bid, it bids just above the price.
    """

    per_click = False

    def __repr__(self) -> str:
        return "Logged()"
