"""Run markets on shared seeds, and stack their metrics as rows by replication."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict, final

import numpy as np
import polars as pl

from rtbsim._core.validation import validate_type
from rtbsim.errors import InputError
from rtbsim.execution.script_loader import Script
from rtbsim.market import Market
from rtbsim.metrics import BASIC_RATIOS, build_ratio_expression
from rtbsim.results.result import Result
from rtbsim.stats.bootstrap import draw_block_weights
from rtbsim.stats.estimation import RESAMPLE_COUNT, Bootstrap
from rtbsim.stats.seeds import replication_seeds
from rtbsim.studies.replication import delivery_metrics
from rtbsim.studies.replication.run_warnings import merge_warnings, suppress_run_warnings
from rtbsim.studies.runner import Runner
from rtbsim.traffic import LogTraffic

type Scenario = Market | str | Path | Script | Callable[..., Market]
"""A market, a function that returns one, or a scenario's file or bundled name."""
type CustomMetrics = Callable[[Result], Mapping[str, float]]

DEFAULT_REPLICATION_COUNT = 10
MIN_RELIABLE_REPLICATION_COUNT = 5
FEW_REPLICATIONS_WARNING = (
    f"With fewer than {MIN_RELIABLE_REPLICATION_COUNT} replications, only large differences can "
    "be detected."
)
_BOOTSTRAP_WARNING = (
    "A log is the same on every seed, so intervals come from a block bootstrap over its periods. "
    "An interval is null where the log is too short to show any variation."
)

_INDEX_COLUMNS = ("group", "replication", "seed")
_REALISED_TOTALS = ("bids", "impressions", "clicks", "spend", "value", "profit", "conversions")
_EXPECTED_TOTALS = ("expected_clicks", "expected_profit")
EXCHANGE_METRICS = ("revenue", "outside_revenue", "welfare")
PAYOFFS = (*_EXPECTED_TOTALS, *_REALISED_TOTALS, *BASIC_RATIOS)
BUILT_IN_METRICS = (
    *PAYOFFS,
    *EXCHANGE_METRICS,
    *delivery_metrics.RATIOS,
    *delivery_metrics.COUNTS,
    *("predicted_clicks", "planned_spend", "over_delivery", "conversion_value", "cpa"),
    *("imputed_spend_share", "imputed_click_share", "bids_past_log"),
)
"""Every metric that the rows of some market can have."""


@final
class Outcome(TypedDict):
    """The part of one run's result that a study keeps.

    rows: the metrics of each bidder, and a last row for the market's total.
    period_totals: on a log, an array of periods × `rows` × `total_names` for the bootstrap.
    """

    rows: pl.DataFrame
    warnings: list[str]
    seed: int
    period_totals: NotRequired[np.ndarray]
    total_names: NotRequired[list[str]]


class Trials(NamedTuple):
    """The stacked outcomes of a study's runs.

    rows: `group, replication, seed, bidder`, then the metrics. A null bidder is the market's total.
    """

    rows: pl.DataFrame
    bootstrap: Bootstrap | None
    warnings: list[str]
    reused_run_count: int = 0

    def map_rows(self, transform: Callable[[pl.DataFrame], pl.DataFrame]) -> Trials:
        """Return a copy with `transform` applied to `rows` and to the bootstrap's resamples."""
        bootstrap = self.bootstrap and self.bootstrap._replace(rows=transform(self.bootstrap.rows))
        return self._replace(rows=transform(self.rows), bootstrap=bootstrap)

    def list_metrics(self, include_empty: bool = False) -> list[str]:
        """Return the metric columns; those with only nulls need `include_empty`."""
        return [
            column.name
            for column in self.rows
            if column.dtype.is_numeric()
            and column.name not in _INDEX_COLUMNS
            and (include_empty or column.count())
        ]


def resolve_market(scenario: Scenario, parameters: Mapping[str, Any] | None = None) -> Market:
    """Return the market of `scenario`, which is called with `parameters` unless it is a market."""
    if isinstance(scenario, str | Path):
        scenario = Script.from_name(scenario, "scenarios")
    if isinstance(scenario, Script):
        market = scenario.call_function("market", **(parameters or {}))
    elif callable(scenario):
        market = scenario(**(parameters or {}))
    elif parameters:
        raise InputError(
            f"the parameters {list(parameters)} need a scenario, or a function that returns a "
            f"Market, not {type(scenario).__name__}"
        )
    else:
        market = scenario
    validate_type("the market, or what a scenario returns,", market, Market)
    return market


def validate_variants(markets: Sequence[Market]) -> list[Market]:
    """Refuse a setting that all of `markets` leave unused. Return them with any other allowed."""
    unused_by_market = [
        [] if market.allow_unused else market.find_unused_settings() for market in markets
    ]
    for message in unused_by_market[0]:
        if all(message in unused for unused in unused_by_market):
            raise InputError(message)
    return [replace(market, allow_unused=True) for market in markets]


def derive_seeds(market: Market, seed: int, replications: int | None) -> list[int]:
    """Return one seed per replication: by default ten, or one if `market` replays a log."""
    default_count = 1 if isinstance(market.traffic, LogTraffic) else DEFAULT_REPLICATION_COUNT
    return replication_seeds(seed, default_count if replications is None else replications)


def resolve_payoff(market: Market) -> str:
    """Return the name of the metric that ranks the bidders of `market` by default."""
    return "profit" if isinstance(market.traffic, LogTraffic) else "expected_profit"


def run_replication(task: tuple[Market, int], measures: CustomMetrics | None = None) -> Outcome:
    """Run a (market, seed) pair, and return its metrics with those that `measures` adds."""
    market, seed = task
    with suppress_run_warnings():
        result = market.run(seed)
    summary = result.summary
    total_names = [name for name in (*_REALISED_TOTALS, *_EXPECTED_TOTALS) if name in summary]
    market_total = _add_ratios(summary.select(pl.col(*total_names, *delivery_metrics.COUNTS).sum()))
    rows = pl.concat([summary.drop("model"), market_total], how="diagonal_relaxed")
    rows = rows.hstack(delivery_metrics.compute_delivery_ratios(result))
    run_metrics = result.exchange.select(pl.col(EXCHANGE_METRICS).sum()).row(0, named=True)
    if measures is not None:
        custom_metrics = measures(result)
        validate_type("what `measures` returns", custom_metrics, Mapping)
        reserved_names = {*rows.columns, *run_metrics, *_INDEX_COLUMNS}
        if conflicts := sorted(custom_metrics.keys() & reserved_names):
            raise InputError(
                f"measures returns {conflicts[0]!r}, which is already a column of a study's rows: "
                "give it another name"
            )
        run_metrics |= custom_metrics
    rows = rows.with_columns(
        pl.lit(value, pl.Float64).alias(name) for name, value in run_metrics.items()
    )
    outcome = Outcome(rows=rows, warnings=result.warnings, seed=seed)
    if isinstance(market.traffic, LogTraffic):
        outcome["period_totals"] = _compute_period_totals(result, total_names)
        outcome["total_names"] = [*total_names, *EXCHANGE_METRICS]
    return outcome


def _compute_period_totals(result: Result, total_names: list[str]) -> np.ndarray:
    """Return periods × (bidders, then their total) × (`total_names`, then `EXCHANGE_METRICS`)."""
    shape = (len(result.exchange), len(result.summary), len(total_names))
    by_bidder = result.timeline.select(total_names).to_numpy().astype(float).reshape(shape)
    totals = np.concatenate([by_bidder, by_bidder.sum(axis=1, keepdims=True)], axis=1)
    exchange_totals = result.exchange.select(EXCHANGE_METRICS).to_numpy()[:, None]
    return np.dstack([totals, exchange_totals.repeat(totals.shape[1], axis=1)])


def run_trials(
    markets: Sequence[Market],
    seed: int,
    replications: int | None,
    runner: Runner,
    measures: CustomMetrics | None = None,
) -> Trials:
    """Run every market on the same seeds. A row's `group` is its market's index in `markets`."""
    if len({isinstance(market.traffic, LogTraffic) for market in markets}) > 1:
        raise InputError(
            "some markets replay a log and others have simulated traffic, so their replications "
            "cannot be paired"
        )
    seeds = derive_seeds(markets[0], seed, replications)
    markets = validate_variants(markets)
    tasks = [(market, run_seed) for run_seed in seeds for market in markets]
    previously_reused_count = runner.reused_run_count
    outcomes = runner.map(functools.partial(run_replication, measures=measures), tasks)
    indices = [
        (group, replication) for replication in range(len(seeds)) for group in range(len(markets))
    ]
    trials = stack_outcomes(outcomes, indices, seed)
    return trials._replace(reused_run_count=runner.reused_run_count - previously_reused_count)


def stack_outcomes(
    outcomes: Sequence[Outcome], indices: Sequence[tuple[int, int]], seed: int
) -> Trials:
    """Stack `outcomes`, labelled by their (group, replication) `indices`.

    seed: of the block bootstrap, which is drawn if the runs replayed a log.
    """
    replication_count = 1 + max(replication for _, replication in indices)
    indexed_outcomes = list(zip(indices, outcomes, strict=True))
    labels = [(*index, outcome["seed"]) for index, outcome in indexed_outcomes]
    frames = [outcome["rows"] for outcome in outcomes]
    row_labels = np.repeat(labels, [len(frame) for frame in frames], axis=0)
    rows = pl.DataFrame(row_labels, _INDEX_COLUMNS, orient="row").hstack(
        pl.concat(frames, how="diagonal_relaxed", rechunk=True)
    )
    warnings = merge_warnings([outcome["warnings"] for outcome in outcomes])
    if "period_totals" in outcomes[0]:
        resamples, degrees_of_freedom = zip(
            *(
                _resample_periods(outcome, *index, replication_count, seed)
                for index, outcome in indexed_outcomes
            ),
            strict=True,
        )
        resampled_rows = pl.concat([rows.clear(), *resamples], how="diagonal_relaxed")
        bootstrap = Bootstrap(resampled_rows, min(degrees_of_freedom))
        return Trials(rows, bootstrap, [*warnings, _BOOTSTRAP_WARNING])
    distinct_row_count = rows.select("group", "bidder", "bids", "spend").n_unique()
    if replication_count == 1:
        warnings.append("One replication gives no intervals: increase replications.")
    elif distinct_row_count * replication_count == len(rows):
        warnings.append("Every seed gave the same result, so the intervals show no sampling error.")
    elif replication_count < MIN_RELIABLE_REPLICATION_COUNT:
        warnings.append(FEW_REPLICATIONS_WARNING)
    return Trials(rows, None, warnings)


def _resample_periods(
    outcome: Outcome, group: int, replication: int, replication_count: int, seed: int
) -> tuple[pl.DataFrame, float]:
    """Return this replication's fraction of the resamples, and their degrees of freedom.

    A resample has the same periods in every group, so that groups stay paired.
    """
    weights, degrees_of_freedom = draw_block_weights(len(outcome["period_totals"]), seed)
    resample_indices = np.arange(replication, RESAMPLE_COUNT, replication_count)
    bidders = outcome["rows"]["bidder"]
    totals = np.einsum("rp,pbt->rbt", weights[resample_indices], outcome["period_totals"])
    frame = pl.DataFrame(totals.reshape(-1, totals.shape[2]), outcome["total_names"], orient="row")
    frame = frame.with_columns(
        group=pl.lit(group, pl.Int64),
        replication=resample_indices.repeat(len(bidders)),
        bidder=bidders.gather(np.tile(np.arange(len(bidders)), len(resample_indices))),
    )
    return _add_ratios(frame), degrees_of_freedom


def _add_ratios(totals: pl.DataFrame) -> pl.DataFrame:
    return totals.with_columns(build_ratio_expression(name) for name in BASIC_RATIOS)
