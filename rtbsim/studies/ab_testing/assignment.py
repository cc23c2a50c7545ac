"""Assign requests to the arms of an A/B test, and bid by each request's arm."""

from collections.abc import Callable

import numpy as np
import polars as pl

from rtbsim import strategies
from rtbsim._core import randomness
from rtbsim.auction import AuctionRules
from rtbsim.errors import InputError
from rtbsim.models.resampling import sample_evenly
from rtbsim.strategies import Requests, Strategy
from rtbsim.strategies.protocol import get_strategy_capabilities

type Assignment = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""A function from the users and times of requests to a mask of the treated ones."""


def assign_all(is_treated: bool, user: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Assign every request to the same arm."""
    return np.full(len(time), is_treated)


def assign_by_user(key: np.uint64, user: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Treat a random half of the users, drawn from the random stream `key`."""
    return randomness.draw_normals(key, user.astype(np.int64)) > 0


def assign_by_period(
    key: np.uint64, period: float, user: np.ndarray, time: np.ndarray
) -> np.ndarray:
    """Treat one random period of each consecutive pair, so the arms have similar times of day."""
    pair_index, index_in_pair = np.divmod(time // period, 2)
    return assign_by_user(key, pair_index, time) ^ (index_in_pair > 0)


class SplitStrategy(Strategy):
    """Bids by the control strategy or by the treatment, according to each request's arm.

    control: the campaign's own strategy.
    treatment: a strategy, or a factor on the bids of `control`.
    factors: multipliers on the control and treated bids. A factor of 0 skips that arm's requests.
    """

    uses_weights = True
    paces_click_value = True

    def __init__(
        self,
        control: Strategy,
        treatment: Strategy | float,
        rules: AuctionRules,
        assignment: Assignment,
        factors: tuple[float, float],
    ) -> None:
        self._control_factor, self._treated_factor = factors
        if isinstance(treatment, Strategy):
            self._arms = [control, treatment]
        else:
            self._arms = [control, control]
            self._treated_factor *= treatment
        for arm in self._arms:
            if isinstance(arm, strategies.PerAuction | strategies.Logged):
                raise InputError(
                    "an experiment cannot split a per-auction or logged strategy, such as "
                    f"{type(arm).__name__}"
                )
        self._assignment = assignment
        self._rules = rules
        self.per_click = all(arm.per_click for arm in self._arms)

    def bids(self, requests: Requests) -> np.ndarray:
        """Return the bid of each request's arm."""
        control, treated = (self._compute_paced_bids(arm, requests) for arm in self._arms)
        is_treated = self._assignment(requests.user, requests.time)
        return np.where(is_treated, treated * self._treated_factor, control * self._control_factor)

    def learn(self, log: pl.DataFrame, time: float) -> None:
        """Pass `log` once to each distinct strategy that learns."""
        for arm in {id(arm): arm for arm in self._arms}.values():
            capabilities = get_strategy_capabilities(arm)
            if capabilities.learn is not None:
                capabilities.learn(log if capabilities.uses_weights else sample_evenly(log), time)

    def _compute_paced_bids(self, arm: Strategy, requests: Requests) -> np.ndarray | float:
        """Return the bids of `arm` in the common unit, with the multiplier applied once."""
        if type(arm) is strategies.Truthful:
            bids = self._rules.billing.compute_truthful_bid(
                requests.click_value, requests.pctr, requests.quality
            )
        else:
            bids = requests.compute_paced_bids(arm)
        if arm.per_click and not self.per_click:
            return bids * requests.quality**self._rules.squash
        return bids
