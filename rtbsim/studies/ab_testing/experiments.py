"""Marketplace A/B tests, compared with the true effect of a full launch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from rtbsim._core.durations import to_seconds
from rtbsim._core.validation import validate_choice, validate_float
from rtbsim.errors import InputError
from rtbsim.execution.cluster import Scheduler
from rtbsim.market import Market
from rtbsim.results.result import Reportable
from rtbsim.stats.estimation import CONFIDENCE_LEVEL, validate_level
from rtbsim.stats.intervals import interval
from rtbsim.stats.seeds import replication_seeds
from rtbsim.strategies import Strategy
from rtbsim.studies.ab_testing.designs import DESIGNS, FULL_LAUNCH, METRICS, ABTest
from rtbsim.studies.replication.run_warnings import (
    format_with_warnings,
    issue_warnings,
    merge_warnings,
)
from rtbsim.studies.replication.runs import (
    DEFAULT_REPLICATION_COUNT,
    Scenario,
    resolve_market,
    validate_variants,
)
from rtbsim.studies.runner import Runner
from rtbsim.traffic import LogTraffic
from rtbsim.units import Duration, parse_duration


@dataclass(eq=False, repr=False)
class Experiment(Reportable):
    """The result of `experiment`.

    rows: `design, replication, control, treated`, with each arm scaled up to the whole market.
    summary: each design's `lift` (0.1 is +10%) with `low, high`, and its `bias` against the full
        launch with `bias_low, bias_high`, which hold for all designs simultaneously.
    measure: the name of the metric.
    level: the confidence level of the intervals.
    warnings: those of the full launch's runs, one example of each kind.
    """

    rows: pl.DataFrame
    summary: pl.DataFrame
    measure: str
    level: float
    warnings: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        return format_with_warnings(f"Experiment on {self.measure}\n{self.summary}", self.warnings)


def experiment(
    market: Scenario,
    treatment: Strategy | float,
    replications: int = DEFAULT_REPLICATION_COUNT,
    seed: int = 0,
    *,
    designs: Sequence[str] | None = None,
    campaigns: Sequence[str] | None = None,
    measure: str = "spend",
    period: Duration | None = None,
    level: float = CONFIDENCE_LEVEL,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    runner: Runner | None = None,
) -> Experiment:
    """Estimate the effect of a change in bidding by several 50/50 designs, and by a full launch.

    market: a `Market`, a function that returns one, or a scenario's file or bundled name.
    treatment: the strategy that replaces each campaign's own, or a factor on its bids.
    replications: the number of seeds on which each design runs.
    seed: the seed from which those are derived.
    designs: by default all. "user" and "switchback" split each campaign's requests, and both arms
        share its budget, pacer and model. "campaign" treats half the campaigns. "budget-split"
        gives each half of the users its own copy of every campaign, with half the budget (Liu, Mao
        and Kang, 2021).
    campaigns: the names of the bidders in the test; by default all.
    measure: "spend", "clicks", "impressions" or "profit", summed over `campaigns`.
    period: the length of a switchback's periods; by default one hour.
    level: the confidence level of the intervals.
    workers, scheduler, runner: where the runs execute; by default in this process. See `Runner`.
    """
    validate_level(level)
    (market,) = validate_variants([resolve_market(market)])
    if isinstance(market.traffic, LogTraffic):
        raise InputError(
            "an experiment needs simulated traffic, which varies with the seed, not LogTraffic"
        )
    campaigns = _resolve_campaigns(market, campaigns)
    designs = _resolve_designs(designs, len(campaigns))
    if not isinstance(treatment, Strategy):
        treatment = validate_float("treatment, unless it is a strategy,", treatment)
    measure = validate_choice("measure", measure, *METRICS)
    test = ABTest(market, treatment, campaigns, measure, _resolve_period(market, designs, period))
    seeds = replication_seeds(seed, replications)
    designs = [FULL_LAUNCH, *designs]
    tasks = [(design, run_seed) for design in designs for run_seed in seeds]
    outcomes = Runner.from_value(runner, workers, scheduler).map(test, tasks)
    totals = np.array([arm_totals for arm_totals, _ in outcomes])
    warnings = merge_warnings([run for _, warnings_by_run in outcomes for run in warnings_by_run])
    issue_warnings(warnings)
    rows = pl.DataFrame(
        {
            "design": [design for design, _ in tasks],
            "replication": [*range(len(seeds))] * len(designs),
            "control": totals[:, 0],
            "treated": totals[:, 1],
        }
    )
    summary = _summarise_lifts(designs, totals.reshape(len(designs), -1, 2), level)
    return Experiment(rows, summary, measure, level, warnings)


def _resolve_campaigns(market: Market, campaigns: Sequence[str] | None) -> list[str]:
    bidder_names = [bidder.name for bidder in market.bidders]
    campaigns = [campaigns] if isinstance(campaigns, str) else campaigns
    names = bidder_names if campaigns is None else list(dict.fromkeys(campaigns))
    if not names or not set(names) <= set(bidder_names):
        raise InputError(f"campaigns must name some of the bidders {bidder_names}, not {names}")
    return names


def _resolve_designs(designs: Sequence[str] | None, campaign_count: int) -> list[str]:
    valid_designs = [design for design in DESIGNS if design != "campaign" or campaign_count > 1]
    if designs is None:
        return valid_designs
    designs = [designs] if isinstance(designs, str) else designs
    names = (validate_choice("each of designs", design, *valid_designs) for design in designs)
    return list(dict.fromkeys(names))


def _resolve_period(market: Market, designs: Sequence[str], period: Duration | None) -> float:
    if period is not None and "switchback" not in designs:
        raise InputError(f"period={period!r} requires 'switchback' in designs, not {designs}")
    seconds = parse_duration("period", "1h" if period is None else period, zero=False)
    measured_seconds = market.end - to_seconds(market.burn_in)
    if "switchback" in designs and seconds >= measured_seconds:
        raise InputError(
            f"a switchback needs two periods or more, so period ({seconds:g} s) must be less than "
            f"the duration after the burn-in ({measured_seconds:g} s)"
        )
    return seconds


def _summarise_lifts(designs: Sequence[str], totals: np.ndarray, level: float) -> pl.DataFrame:
    """Return each design's lift and bias, from `totals` of designs × replications × arms.

    A lift is a ratio of means, so the delta method linearises it to one value per replication.
    """
    control = totals[..., 0]
    treated = totals[..., 1]
    control_mean = control.mean(axis=1, keepdims=True)
    scale = np.where(control_mean == 0, np.nan, np.abs(control_mean))
    mean_lift = (treated - control).mean(axis=1, keepdims=True) / scale
    lifts = mean_lift + (treated - control - mean_lift * np.sign(control_mean) * control) / scale
    bonferroni_level = 1 - (1 - level) / max(1, len(designs) - 1)
    rows = []
    for design, design_lifts in zip(designs, lifts, strict=True):
        biases = [] if design == FULL_LAUNCH else design_lifts - lifts[0]
        rows.append((design, *interval(design_lifts, level), *interval(biases, bonferroni_level)))
    schema = dict.fromkeys(["lift", "low", "high", "bias", "bias_low", "bias_high"], pl.Float64)
    return pl.DataFrame(rows, {"design": pl.String} | schema, orient="row")
