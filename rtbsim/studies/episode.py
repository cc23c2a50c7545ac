"""Runs of a market that agents advance in steps, by setting bid multipliers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from rtbsim._core.validation import (
    validate_choice,
    validate_float,
    validate_sequence,
    validate_type,
)
from rtbsim.errors import InputError
from rtbsim.market import Market
from rtbsim.pacing import Status
from rtbsim.results.result import Result
from rtbsim.simulation.simulation import Simulation
from rtbsim.studies.replication.run_warnings import suppress_run_warnings
from rtbsim.units import Duration, parse_duration

OBSERVATION = (
    "time_left",
    "plan_left",
    "budget_left",
    "multiplier",
    "pace",
    "win_rate",
    "cost_share",
)
"""The entries of an observation. Each is between 0 and 1."""

# For each reward: the bidder's running total, and whether spend is subtracted from it.
_REWARDS = {
    "profit": ("value", True),
    "expected_profit": ("expected_value", True),
    "predicted_profit": ("predicted_value", True),
    "clicks": ("clicks", False),
    "expected_clicks": ("expected_clicks", False),
    "predicted_clicks": ("predicted_clicks", False),
    "conversions": ("conversions", False),
}


@dataclass
class _StatusRecorder:
    """Replaces the bidder's pacer, so that an agent observes exactly what a pacer would."""

    interval: float
    status: Status | None = None

    def update(self, status: Status) -> float:
        """Store `status`, and leave the multiplier unchanged."""
        self.status = status
        return status.multiplier


class EpisodeRunner:
    """The logic that both environments share. The parameters are as in `ParallelBiddingEnv`.

    names: the names of the bidders that agents control.
    is_terminated: whether the current episode has reached the market's end.
    """

    def __init__(
        self,
        market: Market,
        names: Sequence[str] | None,
        interval: Duration,
        reward: str,
        max_multiplier: float,
        watch: bool,
    ) -> None:
        validate_type("market", market, Market)
        if not isinstance(watch, bool | np.bool_):
            raise InputError(f"watch must be True or False, not {watch!r:.60}")
        valid_names = [bidder.name for bidder in market.bidders]
        names = valid_names if names is None else list(validate_sequence("bidders", names))
        if not names or len(set(names)) < len(names) or not set(names) <= set(valid_names):
            raise InputError(
                f"the agents must be different bidders out of {valid_names}, not {names}"
            )
        self.names = names
        self.is_terminated = False
        self._watched_names = names if watch else []
        self._interval = parse_duration("interval", interval, zero=False)
        self._max_multiplier = validate_float("max_multiplier", max_multiplier, 1e-9, 1e9)
        self._reward = validate_choice("reward", reward, *_REWARDS)
        if reward == "conversions" and not market.traffic.conversions:
            raise InputError('reward="conversions" needs traffic with conversions')
        recorder = _StatusRecorder(self._interval)
        bidders = [
            replace(bidder, pacer=recorder) if bidder.name in names else bidder
            for bidder in market.bidders
        ]
        self._market = replace(market, bidders=bidders, allow_unused=True)
        self._simulation: Simulation | None = None
        self._step_count = 0
        self._total_rewards: dict[str, float] = {}

    def get_result(self) -> Result | None:
        """Return the episode's result, built on the first call, or None until it terminates."""
        if self._simulation is None or not self.is_terminated:
            return None
        # Training would issue the warnings for every episode. They remain in `Result.warnings`.
        with suppress_run_warnings():
            return self._simulation.finish()

    def start_episode(self, seed: int) -> dict[str, np.ndarray]:
        """Start a new run on `seed`, and return each agent's first observation."""
        simulation = self._market.create_simulation(seed, watch=self._watched_names)
        if self._reward.startswith("expected") and not simulation.has_true_ctr:
            raise InputError(
                f"reward={self._reward!r} needs the true CTR, but a log has no true CTR: use a "
                "predicted reward"
            )
        simulation.advance(0)
        self._simulation = simulation
        self.is_terminated = False
        self._step_count = 0
        self._total_rewards = dict.fromkeys(self.names, 0.0)
        return {name: self._create_observation(simulation, name) for name in self.names}

    def run_step(
        self, actions: Mapping[str, ArrayLike]
    ) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        """Apply each agent's action for one interval, and return the observations and rewards."""
        simulation = self._simulation
        if simulation is None or self.is_terminated:
            raise InputError("no episode is running: call reset()")
        if set(actions) != set(self.names):
            raise InputError(
                f"a step needs one action for each of {self.names}, not for {list(actions)}"
            )
        multipliers = {name: self._parse_action(action) for name, action in actions.items()}
        for name, multiplier in multipliers.items():
            simulation.bidders[name].apply_control(multiplier)
        self._step_count += 1
        time = self._step_count * self._interval
        if time < simulation.end:
            simulation.advance(time)
        else:
            simulation.run_to_end()
            self.is_terminated = True
        rewards = {name: self._collect_reward(simulation, name) for name in self.names}
        return {name: self._create_observation(simulation, name) for name in self.names}, rewards

    def _parse_action(self, action: ArrayLike) -> float:
        numbers = np.asarray(action)
        is_number = numbers.size == 1 and numbers.dtype.kind in "fiu"
        if not is_number or not math.isfinite(multiplier := float(numbers.item())):
            raise InputError(f"an action must be one finite multiplier, not {action!r:.60}")
        return min(max(multiplier, 0.0), self._max_multiplier)

    def _collect_reward(self, simulation: Simulation, name: str) -> float:
        """Return the reward of bidder `name` since the previous call."""
        bidder = simulation.bidders[name]
        total_name, subtracts_spend = _REWARDS[self._reward]
        total = bidder.get_total(total_name)
        if subtracts_spend:
            total -= bidder.get_total("spend")
        reward = total - self._total_rewards[name]
        self._total_rewards[name] = total
        return reward

    def _create_observation(self, simulation: Simulation, name: str) -> np.ndarray:
        status = cast(_StatusRecorder, simulation.bidders[name].pacer).status
        now = simulation.now
        # Outside its flight, and after the run, a bidder has no current status.
        if status is None or self.is_terminated or now - status.time > self._interval * (1 - 1e-9):
            return np.zeros(len(OBSERVATION), np.float32)
        has_budget = status.budget < math.inf
        planned_spend = status.budget * status.share_last if has_budget else status.cost
        entries = (
            1 - now / simulation.end,
            1 - status.share_done,
            _divide_or_default(status.remaining, status.budget) if has_budget else 1.0,
            status.multiplier / self._max_multiplier,
            _divide_or_default(status.cost, status.cost + planned_spend, 0.5),
            _divide_or_default(status.wins, status.bids),
            _divide_or_default(status.cost, status.cost + status.predicted_value),
        )
        return np.array([min(max(entry, 0.0), 1.0) for entry in entries], np.float32)


def _divide_or_default(numerator: float, denominator: float, default: float = 0.0) -> float:
    return numerator / denominator if denominator else default
