"""Exploration bids: a bidder's jitter, and the probes that correct a pCTR that is too low."""

import math

import numpy as np

from rtbsim._core.durations import to_seconds
from rtbsim.config.bidder import Jitter
from rtbsim.exchange.dtypes import NO_ROW
from rtbsim.exchange.engine import Engine
from rtbsim.simulation.learning.model_runner import ModelRunner
from rtbsim.simulation.learning.snapshot import HistorySnapshot
from rtbsim.units import BILLION, MILLION

NO_JITTER = Jitter(0)
_DEFAULT_JITTER = Jitter()
_PROBE_SPREAD = 0.4
_MAX_DOUBLINGS = 5
_MAX_PROBE_SHARE = 0.5
_STARVED_WIN_RATE_UNFITTED = 0.1
_STARVED_WIN_RATE_FITTED = 0.02
_MAX_PROBING_CLICKS = 100
_PROBE_TOTAL_IN_CLICKS = 10
_MAX_LOSS_IN_CLICKS = 5
_REPRESENTATIVE_WIN_RATE = 0.5
_MIN_TRUTHFUL_FRACTION = 0.9
"""Under 1, because a budget may cut some bids."""


class Explorer:
    """Sets a bidder's jitter. A model whose pCTR is too low wins too little to correct it.

    While a truthful bidder has under 100 clicks, is unpaced and wins under 10% of its bids (2% once
    fitted), it probes: it raises a share of its bids by a factor that doubles at each retraining,
    up to 32. These bids total 10 x `value` per interval. Probing ends permanently once its loss
    exceeds 5 x `value` plus two standard deviations of the clicks' value.

    jitter: the bidder's own setting. may_probe: whether the market lets this bidder's pCTR set its
    score. is_truthful: True if known in advance; otherwise `detect_truthful_bids` decides.
    """

    def __init__(
        self,
        engine: Engine,
        bidder_index: int,
        model_runner: ModelRunner,
        jitter: Jitter | None,
        may_probe: bool,
        is_truthful: bool,
    ) -> None:
        self._signals = engine.signals
        self._state = engine.bidder_states[bidder_index]
        self._stats = engine.bidder_stats[bidder_index]
        self._model_runner = model_runner
        self._jitter = jitter
        self._may_probe = may_probe
        self._bids_on_base_rate = may_probe
        self._is_truthful = is_truthful
        self._detects_truthful = not is_truthful
        self._doublings = 0
        self._loss = 0.0
        self._clicks = 0.0
        self._last_totals = np.zeros(5)

    @property
    def jitter(self) -> Jitter:
        """The bidder's own setting, or else what its model requests now."""
        return self._jitter or (
            _DEFAULT_JITTER if self._model_runner.capabilities.wants_jitter else NO_JITTER
        )

    def detect_truthful_bids(
        self, snapshot: HistorySnapshot, start: float, pctr_exponent: float
    ) -> None:
        """Note whether the scores since `start` were click value x pCTR ** `pctr_exponent`.

        Call it before the refit. The history does not record `bid_ctr`, so a fitted model that
        has one keeps the result from its cold start.
        """
        model_runner = self._model_runner
        uses_bid_ctr = model_runner.capabilities.bid_ctr and model_runner.base_rate is None
        if not (self._may_probe and self._detects_truthful) or uses_bid_ctr:
            return
        is_recent = snapshot.get_column("time") >= start
        if is_recent.any():
            bid, click_value, pctr, jitter = (
                snapshot.get_column(name)[is_recent]
                for name in ("bid", "click_value", "pctr", "jitter")
            )
            expected = click_value * pctr**pctr_exponent * np.exp(jitter)
            matches = np.isclose(bid, expected, rtol=1e-4, atol=1 / BILLION)
            self._is_truthful = bool(matches.mean() >= _MIN_TRUTHFUL_FRACTION)

    def compute_min_base_rate(self) -> float:
        """Return the prior while the bidder wins under half of its bids and has lost little, or 0.

        Low bids win the cheapest requests, which may have the lowest CTR. A base rate that followed
        them would lower the bids again, until they win nothing else.
        """
        stats = self._stats
        is_selective = stats["impressions"] < _REPRESENTATIVE_WIN_RATE * stats["bids"]
        is_affordable = self._get_total_loss() <= _MAX_LOSS_IN_CLICKS * self._state["value"]
        holds_prior = self._bids_on_base_rate and is_selective and is_affordable
        return self._model_runner.prior if holds_prior else 0.0

    def update_jitter(self, age: float) -> None:
        """Set the jitter for the next interval. `age` is the time since the flight began."""
        state = self._state
        bid_count = self._update_probing()
        if self._doublings:
            total_in_clicks = (
                bid_count * self._model_runner.compute_mean_pctr() * 2**self._doublings
            )
            minimum = _PROBE_TOTAL_IN_CLICKS / _MAX_PROBE_SHARE
            state["jitter_share"] = _PROBE_TOTAL_IN_CLICKS / max(total_in_clicks, minimum)
            state["jitter_spread"] = _PROBE_SPREAD
        else:
            jitter = self.jitter
            fade = to_seconds(jitter.fade)
            state["jitter_share"] = jitter.share / (1 + age / fade if fade else 1)
            state["jitter_spread"] = jitter.spread
        state["jitter_shift"] = self._doublings * math.log(2)
        if state["jitter_share"] and state["jitter_row"] == NO_ROW:
            state["jitter_row"] = self._signals.allocate_row()

    def _get_total_loss(self) -> float:
        return float(self._state["spend"] / BILLION - self._stats["reported_value"])

    def _update_probing(self) -> float:
        """Set the size of the probes from the last interval, and return its number of bids."""
        state = self._state
        names = ("bids", "impressions", "out_of_budget", "reported_clicks")
        totals = np.array(
            [*(self._stats[name] / MILLION for name in names), self._get_total_loss()]
        )
        bids, wins, out_of_budget, clicks, loss = totals - self._last_totals
        self._last_totals = totals
        if self._doublings:
            self._loss += loss
            self._clicks += clicks
        max_loss = (_MAX_LOSS_IN_CLICKS + 2 * math.sqrt(self._clicks)) * state["value"]
        self._may_probe &= bool(totals[3] < _MAX_PROBING_CLICKS and self._loss <= max_loss)
        is_fitted = self._model_runner.base_rate is None
        min_win_rate = _STARVED_WIN_RATE_FITTED if is_fitted else _STARVED_WIN_RATE_UNFITTED
        is_starved = wins < min_win_rate * bids and not out_of_budget and state["multiplier"] > 0.9
        doublings = min(max(self._doublings + (1 if is_starved else -1), 0), _MAX_DOUBLINGS)
        self._doublings = doublings if self._may_probe and self._is_truthful and bids else 0
        return float(bids)
