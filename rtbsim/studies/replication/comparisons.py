"""Replications of one market, and paired comparisons of variants."""

from dataclasses import dataclass

import polars as pl

from rtbsim.errors import InputError
from rtbsim.execution.cluster import Scheduler
from rtbsim.stats.estimation import CONFIDENCE_LEVEL
from rtbsim.stats.intervals import differences, summarise
from rtbsim.studies.replication.run_warnings import issue_warnings
from rtbsim.studies.replication.runs import CustomMetrics, Scenario, resolve_market, run_trials
from rtbsim.studies.replication.study import (
    Study,
    create_study,
    get_default_metric,
    label_groups,
    select_bidder_rows,
    validate_study_arguments,
)
from rtbsim.studies.replication.variants import (
    Seat,
    Variants,
    create_variant_markets,
    name_variants,
)
from rtbsim.studies.runner import Runner


@dataclass(eq=False, repr=False)
class Replications(Study):
    """The result of `replicate`: a `Study` in which each group is a bidder.

    differences: the paired differences between bidders in `measure`.
    totals: the intervals of the whole market's metrics.
    """

    differences: pl.DataFrame
    totals: pl.DataFrame


@dataclass(eq=False, repr=False)
class Comparison(Study):
    """The result of `compare`: a `Study` in which each group is a variant.

    differences: the paired differences between variants in `measure`.
    """

    differences: pl.DataFrame


def replicate(
    market: Scenario,
    replications: int | None = None,
    seed: int = 0,
    *,
    measure: str | None = None,
    measures: CustomMetrics | None = None,
    level: float = CONFIDENCE_LEVEL,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    runner: Runner | None = None,
) -> Replications:
    """Run a market on several seeds, and rank its bidders.

    market: a `Market`, a function that returns one, or a scenario's file or bundled name.
    replications: the number of runs; by default ten, or one for a log.
    seed: the seed from which the runs' seeds are derived.
    measure: the metric that ranks the bidders; by default expected profit, or profit on a log.
    measures: a function from a run's `Result` to additional metrics by name.
    level: the confidence level of the intervals and tests.
    workers, scheduler, runner: where the runs execute; by default in this process. See `Runner`.
    """
    validate_study_arguments(level, measure, measures)
    market = resolve_market(market)
    if not market.bidders:
        raise InputError("market has no bidders to report on")
    runner = Runner.from_value(runner, workers, scheduler)
    trials = run_trials([market], seed, replications, runner, measures)
    by_bidder = trials.map_rows(lambda rows: rows.drop_nulls("bidder").drop("group"))
    measure = measure or get_default_metric(market, by_bidder)
    metrics = by_bidder.list_metrics(include_empty=True)
    study = create_study(by_bidder, ["bidder"], metrics, measure, level)
    total = trials.map_rows(lambda rows: select_bidder_rows(rows, None))
    totals = summarise(total.rows, "group", total.list_metrics(), level, total.bootstrap)
    paired = differences(by_bidder.rows, "bidder", measure, None, level, by_bidder.bootstrap)
    issue_warnings(study.warnings)
    return Replications(**vars(study), differences=paired, totals=totals.drop("group"))


def compare(
    market: Scenario,
    variants: Variants,
    seat: Seat | None = None,
    replications: int | None = None,
    seed: int = 0,
    *,
    measure: str | None = None,
    baseline: str | None = None,
    measures: CustomMetrics | None = None,
    level: float = CONFIDENCE_LEVEL,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    runner: Runner | None = None,
) -> Comparison:
    """Run each variant as the same bidder, against the same rivals and users.

    market: a `Market`, a function that returns one, or a scenario's file or bundled name.
    variants: a list of Bidders, or by name: Bidders, dicts of changed settings, or Markets. Value,
        budget, ad, flight, targeting and cap are the replaced bidder's unless a variant sets them.
    seat: the name or index of the bidder to replace. By default it is the bidder that has a
        variant's name; if there is none, each variant is added as one more bidder. Markets without
        `seat` are compared by their totals.
    replications: the number of runs of each variant; by default ten, or one for a log.
    seed: the seed from which the runs' seeds are derived.
    measure: the metric that ranks the variants; by default expected profit, or profit on a log.
    baseline: the variant from which differences are taken; by default all pairs are compared.
    measures: a function from a run's `Result` to additional metrics by name.
    level: the confidence level of the intervals and tests.
    workers, scheduler, runner: where the runs execute; by default in this process. See `Runner`.
    """
    validate_study_arguments(level, measure, measures)
    market = resolve_market(market)
    variants_by_name = name_variants(variants)
    if baseline is not None and baseline not in variants_by_name:
        raise InputError(f"baseline must be one of {list(variants_by_name)}, not {baseline!r}")
    bidder_name, markets = create_variant_markets(market, list(variants_by_name.values()), seat)
    runner = Runner.from_value(runner, workers, scheduler)
    labels = pl.DataFrame({"variant": list(variants_by_name)})
    trials = run_trials(markets, seed, replications, runner, measures)
    trials = trials.map_rows(
        lambda rows: label_groups(select_bidder_rows(rows, bidder_name), labels)
    )
    measure = measure or get_default_metric(markets[0], trials)
    study = create_study(trials, ["variant"], trials.list_metrics(), measure, level)
    paired = differences(trials.rows, "variant", measure, baseline, level, trials.bootstrap)
    issue_warnings(study.warnings)
    return Comparison(**vars(study), differences=paired)
