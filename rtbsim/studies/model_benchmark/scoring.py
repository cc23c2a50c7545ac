"""One replication of one world: the best attainable bidder, each model, and the ROI control."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from rtbsim import models
from rtbsim.config.bidder import Bidder
from rtbsim.errors import InputError
from rtbsim.execution.tracebacks import format_exception
from rtbsim.market import Market
from rtbsim.results.result import Result
from rtbsim.strategies import PerClick
from rtbsim.studies.analysis.optimal_bidding.benchmark import best_bid
from rtbsim.studies.model_benchmark.candidates import BASELINE, Candidate
from rtbsim.studies.model_benchmark.worlds import BIDDER_NAME
from rtbsim.studies.replication.run_warnings import suppress_run_warnings

SCORED_FROM = 86_400.0
"""The time from which profit is scored. In the first day every model has its cold start."""
_FACTORS_AGAINST_LEARNERS = (1.25, 1.6)
METRICS = (
    "share",
    "whole_run_share",
    "calibration",
    "roi",
    "control_roi",
    "win_rate",
    "expected_profit",
    "best_profit",
    "spend",
    "clicks",
)


class Task(NamedTuple):
    """One replication of a world. `market` has a default model, and `seed` is its world seed."""

    world: str
    replication: int
    seed: int
    market: Market


class SpendCurve(NamedTuple):
    """A bidder's expected value against its spend, as one factor on all of its bids rises."""

    spend: np.ndarray
    value: np.ndarray

    @classmethod
    def from_result(cls, result: Result) -> SpendCurve:
        """Rescale the watched bidder's scored bids, with its rivals' scores held fixed."""
        exchange = result.market.exchange
        rows = (
            result.trace(BIDDER_NAME)
            .filter(pl.col("time") >= SCORED_FROM, pl.col("bid") > 0)
            .select("bid", "rivals", value=pl.col("own_value") * pl.col("true_ctr"))
            .collect()
        )
        bids = rows["bid"].to_numpy()[:, None]
        scores_to_beat = rows["rivals"].to_numpy().reshape(len(rows), len(exchange.slots))
        # The factor at which each bid reaches each slot, and what that adds to the slot below.
        factors = (scores_to_beat / bids).ravel()
        order = np.argsort(factors)
        positions = np.array(exchange.slots)
        position_steps = -np.diff(positions, append=0)

        def accumulate_steps(steps: np.ndarray) -> np.ndarray:
            return np.cumsum(steps.ravel()[order])

        if exchange.rules.pricing.pays_own_bid:
            spend = factors[order] * accumulate_steps(bids * position_steps)
        else:
            spend = accumulate_steps(-np.diff(scores_to_beat * positions, append=0))
        value = accumulate_steps(rows["value"].to_numpy()[:, None] * position_steps)
        return cls(np.append(0, spend), np.append(0, value))

    def compute_roi(self, spend: float) -> float | None:
        """Return the expected profit over `spend`, or None if no factor gives that spend."""
        if not 0 < spend <= self.spend[-1]:
            return None
        return float(np.interp(spend, self.spend, self.value)) / spend - 1


def score_replication(
    candidates: Sequence[Candidate], task: Task
) -> tuple[pl.DataFrame, list[list[str]]]:
    """Return a row and the warnings for each of `candidates`, of which the baseline is first."""
    best_profit, best_whole_run_profit = compute_best_profits(task.market, task.seed)
    rows = []
    warnings_by_run = []
    for candidate in candidates:
        is_baseline = candidate.name == BASELINE
        try:
            bidder = replace(task.market.bidders[0], model=candidate.create_model())
            result = _run_with_bidder(task.market, bidder, task.seed, watch=is_baseline)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"model {candidate.name!r} in the world {task.world!r} with world_seed="
                f"{task.seed}: {format_exception(error)}"
            ) from None
        if is_baseline:
            control = SpendCurve.from_result(result)
        profit, whole_run_profit = _sum_profits(result)
        scored = result.timeline.filter(pl.col("time") >= SCORED_FROM, bidder=BIDDER_NAME)
        spend = float(scored["spend"].sum())
        last_day = scored.row(-1, named=True)
        rows.append(
            {
                "world": task.world,
                "model": candidate.name,
                "replication": task.replication,
                "world_seed": task.seed,
                "share": _divide(profit, best_profit),
                "whole_run_share": _divide(whole_run_profit, best_whole_run_profit),
                "calibration": _divide(last_day.get("mean_pctr"), last_day.get("mean_true_ctr")),
                "roi": _divide(profit, spend),
                "control_roi": control.compute_roi(spend),
                "win_rate": _divide(
                    float(scored["impressions"].sum()), float(scored["requests"].sum())
                ),
                "expected_profit": profit,
                "best_profit": best_profit,
                "spend": spend,
                "clicks": scored["clicks"].sum(),
            }
        )
        prefix = f"Model {candidate.name!r}, world {task.world!r}. "
        warnings_by_run.append([prefix + warning for warning in result.warnings])
    return pl.DataFrame(rows, schema_overrides=dict.fromkeys(METRICS, pl.Float64)), warnings_by_run


def compute_best_profits(market: Market, seed: int) -> tuple[float, float]:
    """Return the best attainable expected profit on the scored days, and in the whole run.

    It is the larger of that of `best_bid`, which is estimated numerically, and that of bidding
    the mean CTR given the features, which is exact at second price without confounding. Rivals
    that learn get fewer clicks against higher bids, which `best_bid` ignores, so against them
    multiples of that mean CTR are tried too.
    """
    bidder, *rivals = market.bidders
    strategy = best_bid(
        market.traffic,
        bidder.value,
        exchange=market.exchange,
        rivals=rivals,
        duration=market.duration if rivals else None,
    )
    benchmarks = [Bidder(BIDDER_NAME, models.Constant(0), bidder.value, strategy=strategy)]
    if not market.exchange.rules.pricing.pays_own_bid:
        benchmarks.append(Bidder(BIDDER_NAME, models.Oracle(hidden=False), bidder.value))
    if any(rival.reads_history for rival in rivals):
        benchmarks += [
            Bidder(BIDDER_NAME, models.Oracle(hidden=False), bidder.value, _scale_bids(factor))
            for factor in _FACTORS_AGAINST_LEARNERS
        ]
    profits = [_sum_profits(_run_with_bidder(market, each, seed)) for each in benchmarks]
    scored_profits, whole_run_profits = zip(*profits, strict=True)
    return max(scored_profits), max(whole_run_profits)


def _scale_bids(factor: float) -> PerClick:
    return PerClick(lambda requests: factor * requests.click_value)


def _run_with_bidder(market: Market, bidder: Bidder, seed: int, watch: bool = False) -> Result:
    market = replace(market, bidders=[bidder, *market.bidders[1:]])
    with suppress_run_warnings():
        return market.run(seed, watch=[BIDDER_NAME] if watch else [])


def _sum_profits(result: Result) -> tuple[float, float]:
    timeline = result.timeline.filter(bidder=BIDDER_NAME)
    profits = timeline["expected_profit"]
    return float(profits.filter(timeline["time"] >= SCORED_FROM).sum()), float(profits.sum())


def _divide(numerator: float | None, denominator: float | None) -> float | None:
    if numerator is None or denominator is None or denominator <= 0:
        return None
    return numerator / denominator
