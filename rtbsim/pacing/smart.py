"""Throttling by layers of pCTR."""

import math
from dataclasses import dataclass

import numpy as np

from rtbsim._core.validation import validate_float, validate_integer
from rtbsim.errors import InputError
from rtbsim.pacing.compiled import must_stop
from rtbsim.pacing.status import Control, Status
from rtbsim.pacing.throttling import MIN_RATE
from rtbsim.units import Duration, parse_duration

_MIN_WINS_PER_LAYER = 10


@dataclass
class Smart:
    """Throttles by layers of pCTR, so that the best requests are entered first (Xu et al., 2015).

    Let R be the next interval's target spend minus the last interval's cost. A layer with rate r
    and cost c absorbs it by r ← clip(r(c + R)/c, 0, 1). Rates are raised from the top layer and
    lowered from the bottom layer. There is one layer until the wins suffice to form layers of equal
    size. Their boundaries are then fixed, which assumes that the pCTR model has converged.

    interval: the time between updates.
    layers: the number of layers.
    trial: the fraction of the target spend that tests the layer under the lowest open one.
    start: the initial rate.
    """

    interval: Duration = "5min"
    layers: int = 8
    trial: float = 0.01
    start: float = 0.1
    itemised = True

    def __post_init__(self) -> None:
        self._interval_seconds = parse_duration("Smart's interval", self.interval, zero=False)
        self.layers = validate_integer("Smart's layers", self.layers, 1, 1000)
        validate_float("Smart's trial", self.trial, 1e-6, 1)
        if self.layers == 1 and self.trial != Smart.trial:
            raise InputError(f"Smart's trial={self.trial:g} has no effect with layers=1")
        self.rates = [validate_float("Smart's start", self.start, MIN_RATE, 1)]
        self.edges = np.zeros(0)
        # For each layer: its cost per interval at rate 1, and the decayed sum of its rates.
        self._full_costs = [0.0]
        self._rate_sums = [0.0]
        self._won_pctrs = np.zeros(0)
        self._is_stopped = False

    def update(self, status: Status) -> float | Control:
        """Return a `Control` with each layer's rate, or 1 if `status` has no budget."""
        if status.budget == math.inf:
            return 1.0
        has_feedback = status.requests and not self._is_stopped and status.share_done < 1
        self._is_stopped = must_stop(status, self._interval_seconds)
        if self._is_stopped:
            return Control(throttle=0.0)
        if has_feedback and status.won is not None:
            if len(self.rates) < self.layers:
                self._form_layers(status.won)
            self._estimate_costs(status.won)
            self._adjust_rates(status.remaining * status.share_next / (1 - status.share_done))
        if len(self.rates) == 1:
            return Control(throttle=self.rates[0])
        edges = self.edges
        rates = np.array(self.rates)
        return Control(throttle=lambda pctr: rates[edges.searchsorted(pctr)])

    def _form_layers(self, won: np.ndarray) -> None:
        self._won_pctrs = np.union1d(self._won_pctrs, won["pctr"])
        if len(self._won_pctrs) >= _MIN_WINS_PER_LAYER * self.layers:
            self.edges = np.quantile(self._won_pctrs, np.arange(1, self.layers) / self.layers)
            self.rates = self.rates * self.layers
            self._full_costs = [0.0] * self.layers
            self._rate_sums = [0.0] * self.layers

    def _estimate_costs(self, won: np.ndarray) -> None:
        costs = np.bincount(self.edges.searchsorted(won["pctr"]), won["cost"], len(self.rates))
        # The more wins the last interval has, the less weight earlier intervals get.
        decay = math.exp(-max(len(won), 1) / len(self.rates) / 2)
        for layer, (cost, rate) in enumerate(zip(costs.tolist(), self.rates, strict=True)):
            if rate:
                self._rate_sums[layer] = decay * self._rate_sums[layer] + rate
                error = cost - rate * self._full_costs[layer]
                self._full_costs[layer] += error / self._rate_sums[layer]

    def _adjust_rates(self, target_spend: float) -> None:
        rates = self.rates
        costs = self._full_costs
        open_layers = [layer for layer, rate in enumerate(rates) if rate] or [len(rates) - 1]
        residual = target_spend - sum(rate * cost for rate, cost in zip(rates, costs, strict=True))
        for layer in reversed(open_layers) if residual > 0 else open_layers:
            old_rate = rates[layer]
            if costs[layer]:
                new_rate = old_rate + residual / costs[layer]
            else:
                new_rate = 2 * old_rate if residual > 0 else 0.0
            rates[layer] = min(max(new_rate, 0.0), 1.0)
            residual -= costs[layer] * (rates[layer] - old_rate)
        rates[-1] = max(rates[-1], MIN_RATE)
        lowest_open = next(layer for layer, rate in enumerate(rates) if rate > 1e-12)
        rates[:lowest_open] = [0.0] * lowest_open
        if lowest_open and (trial_cost := costs[lowest_open - 1] or max(costs)):
            trial_rate = min(self.trial * target_spend / trial_cost, 1.0)
            rates[lowest_open - 1] = trial_rate if trial_rate <= rates[lowest_open] else 0.0
