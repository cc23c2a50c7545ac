"""The summary and ranking that replications, comparisons, sweeps and tournaments share."""

from dataclasses import dataclass, field

import polars as pl

from rtbsim._core.validation import validate_choice
from rtbsim.errors import InputError
from rtbsim.market import Market
from rtbsim.metrics import LOWER_IS_BETTER
from rtbsim.results.result import Reportable
from rtbsim.stats.estimation import validate_level
from rtbsim.stats.intervals import summarise
from rtbsim.stats.ranking import standings
from rtbsim.studies.replication.run_warnings import format_with_warnings
from rtbsim.studies.replication.runs import BUILT_IN_METRICS, CustomMetrics, Trials, resolve_payoff


@dataclass(eq=False, repr=False)
class Study(Reportable):
    """The result of a study that ranks groups.

    rows: the metrics by replication.
    summary: `mean, low, high` for each group and metric.
    ranking: the groups ordered by `measure`, with `rank, chance_first, tied_for_best`.
    measure: the name of the metric that ranks the groups.
    level: the confidence level of the intervals and tests.
    warnings: one example of each kind of warning from the runs, and the study's own.
    reused_run_count: how many runs were loaded from the runner's `folder`, and not run again.
    """

    rows: pl.DataFrame
    summary: pl.DataFrame
    ranking: pl.DataFrame
    measure: str
    level: float
    warnings: list[str]
    reused_run_count: int = field(default=0, kw_only=True)

    def __repr__(self) -> str:
        title = f"{type(self).__name__} by {self.measure}"
        return format_with_warnings(f"{title}\n{self.ranking}", self.warnings)


def validate_study_arguments(
    level: float, measure: str | None, measures: CustomMetrics | None
) -> None:
    """Validate the arguments that are used only after all runs, before the first run starts."""
    validate_level(level)
    if measures is not None and not callable(measures):
        raise InputError(f"measures must be a function of a run's Result, not {measures!r:.60}")
    if measure is not None and measures is None:
        validate_choice("measure", measure.removeprefix("measured_"), *BUILT_IN_METRICS)


def create_study(
    trials: Trials,
    by: list[str],
    metrics: list[str],
    measure: str,
    level: float,
    highest: bool | None = None,
) -> Study:
    """Summarise `metrics` for each group of the columns `by`, and rank the groups by `measure`."""
    ranking = rank_groups(trials, by, measure, level, highest)
    summary = summarise(trials.rows, by, metrics, level, trials.bootstrap)
    ties = ranking.select(*by, "tied_for_best").with_columns(measure=pl.lit(measure))
    summary = summary.join(ties, [*by, "measure"], "left", nulls_equal=True, maintain_order="left")
    return Study(
        trials.rows,
        summary,
        ranking,
        measure,
        level,
        trials.warnings,
        reused_run_count=trials.reused_run_count,
    )


def rank_groups(
    trials: Trials, by: list[str], measure: str, level: float, highest: bool | None = None
) -> pl.DataFrame:
    """Return the groups, best first, with `rank, mean, low, high, chance_first, tied_for_best`."""
    highest = measure not in LOWER_IS_BETTER if highest is None else highest
    ranks = standings(trials.rows, by, measure, level, trials.bootstrap, highest)
    means = summarise(trials.rows, by, measure, level, trials.bootstrap)
    table = ranks.hstack(means.select("mean", "low", "high")).sort("rank", maintain_order=True)
    return table[[*by, "rank", "mean", "low", "high", "chance_first", "tied_for_best"]]


def get_default_metric(market: Market, trials: Trials) -> str:
    """Return the payoff of `market`, or "profit" if its traffic has no true CTR."""
    payoff = resolve_payoff(market)
    return payoff if payoff in trials.rows else "profit"


def select_bidder_rows(
    rows: pl.DataFrame, bidder: str | None, column: str = "bidder"
) -> pl.DataFrame:
    """Return the rows of `bidder`, or the market's totals if it is None, without `column`."""
    return rows.filter(pl.col(column).eq_missing(bidder)).drop(column)


def label_groups(rows: pl.DataFrame, labels: pl.DataFrame) -> pl.DataFrame:
    """Replace the `group` column of `rows` by the row of `labels` at that index."""
    return labels[rows["group"]].hstack(rows.drop("group"))
