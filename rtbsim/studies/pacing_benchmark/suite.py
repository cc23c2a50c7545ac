"""The pacing suite: every pacer on every case, with the same seeds."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from rtbsim._core.escaping import escape_text
from rtbsim._core.validation import validate_choice, validate_type
from rtbsim.errors import InputError
from rtbsim.logs.formats.detection import LogSource
from rtbsim.pacing import Goal
from rtbsim.results.result import Reportable
from rtbsim.stats.intervals import differences, summarise
from rtbsim.stats.ranking import standings
from rtbsim.stats.seeds import replication_seeds
from rtbsim.studies.pacing_benchmark.candidates import (
    Candidate,
    PacerSources,
    create_candidates,
    score_run,
)
from rtbsim.studies.pacing_benchmark.cases import (
    TESTED_BIDDER,
    Case,
    PacingSetting,
    create_synthetic_cases,
)
from rtbsim.studies.pacing_benchmark.log_cases import create_log_cases
from rtbsim.studies.replication.delivery_metrics import COUNTS, compute_delivery_ratios
from rtbsim.studies.replication.run_warnings import issue_warnings, merge_warnings
from rtbsim.studies.replication.runs import FEW_REPLICATIONS_WARNING, MIN_RELIABLE_REPLICATION_COUNT
from rtbsim.studies.runner import Runner

LOG_CASE = "real log"
_CONTROL_METRICS = (
    "plan_deviation",
    "exhausted_at",
    "violation",
    "over_delivery",
    "volatility",
    "settling_time",
    "overshoot",
)
METRICS = ("share", "budget_used", *_CONTROL_METRICS)
DELIVERY_METRICS = ("cpm", "calibration", "impressions", *COUNTS)


@dataclass(eq=False, repr=False)
class PacingSuite(Reportable):
    """The result of `pacing_suite`.

    rows: one for each case, replication and pacer. `share` is of the hindsight optimum, and
        `pacing_measures` defines the other metrics.
    timelines: spend, plan and multiplier in the first replication of each case.
    setting: the parameters of the cases.
    notes: warnings about the result.
    """

    rows: pl.DataFrame
    timelines: pl.DataFrame
    setting: PacingSetting
    notes: list[str]

    @functools.cached_property
    def cases(self) -> pl.DataFrame:
        """The mean and interval of each metric, by case and pacer."""
        return summarise(self.rows, ["case", "pacer"], METRICS)

    @functools.cached_property
    def summary(self) -> pl.DataFrame:
        """One row per pacer, best first: its mean share, its worst case and its mean metrics.

        `budget_used` is averaged over the runs in which the optimum spends the whole budget.
        """
        shares_by_case = self.cases.filter(measure="share").drop_nulls("mean")
        worst_cases = shares_by_case.group_by("pacer").agg(
            worst=pl.col("mean").min(), worst_case=pl.col("case").sort_by("mean").first()
        )
        means = self.rows.group_by("pacer").agg(
            pl.col("budget_used").filter("binding").mean(), pl.col(_CONTROL_METRICS).mean()
        )
        shares = summarise(self._mean_shares, "pacer", "share")
        ties = standings(self._mean_shares, "pacer", "share").select("pacer", "tied_for_best")
        table = shares.select("pacer", pl.col("mean").alias("share"), "low", "high")
        for columns in (ties, worst_cases, means):
            table = table.join(columns, on="pacer", how="left", maintain_order="left")
        return table.sort("share", descending=True, nulls_last=True, maintain_order=True)

    def differences(self, baseline: str | None = None) -> pl.DataFrame:
        """Return paired differences in mean share from `baseline`, by default the best pacer."""
        baseline = baseline or self.summary["pacer"][0]
        return differences(self._mean_shares, "pacer", "share", baseline)

    @functools.cached_property
    def _mean_shares(self) -> pl.DataFrame:
        """The mean share over the cases, by pacer and replication.

        A log's days are assigned to the replications in rotation. A replication without a day gets
        the pacer's mean over the days.
        """
        synthetic_rows = self.rows.filter(pl.col("case") != LOG_CASE)
        replication_count = synthetic_rows["replication"].n_unique() or len(self.rows)
        shares = self.rows.with_columns(pl.col("replication") % replication_count).pivot(
            "case", index=["pacer", "replication"], values="share", aggregate_function="mean"
        )
        cases = pl.exclude("pacer", "replication")
        shares = shares.with_columns(cases.fill_null(cases.mean().over("pacer")))
        return shares.select("pacer", "replication", share=pl.mean_horizontal(cases))

    def __repr__(self) -> str:
        return escape_text(f"PacingSuite\n{self.summary[:, :8]}")


def pacing_suite(
    pacers: PacerSources = (),
    *,
    built_in: bool = True,
    cases: Sequence[str] | None = None,
    setting: PacingSetting | None = None,
    log: LogSource | None = None,
    replications: int = 5,
    seed: int = 0,
    workers: int | None = None,
    runner: Runner | None = None,
) -> PacingSuite:
    """Run `pacers`, and the built-in ones, on the standard cases with paired seeds.

    pacers: a list, or a dict by name, of pacers, functions that return one, files that define
        `pacer()`, or names of built-in ones.
    built_in: whether to run the built-in pacers too.
    cases: the names of the cases to run; by default all.
    setting: the parameters that the cases share.
    log: a frame or path for the "real log" case, whose days are its replications. By default it is
        iPinYou's campaign 2997 under $RTBSIM_DATA; without that the case is skipped.
    replications: the number of seeds for each case.
    seed: the seed from which those are derived.
    workers, runner: where the runs execute; by default in this process. See `Runner`.
    """
    validate_type("setting", setting, PacingSetting, optional=True)
    setting = setting or PacingSetting()
    seeds = replication_seeds(seed, replications)
    candidates = create_candidates(pacers, built_in, setting.goal)
    cases_by_name, notes = _select_cases(cases, setting, log, len(seeds))
    if 1 < replications < MIN_RELIABLE_REPLICATION_COUNT:
        notes.append(FEW_REPLICATIONS_WARNING)
    tasks = [
        (name, replication, case, seeds[replication % len(seeds)])
        for name, replicated_cases in cases_by_name.items()
        for replication, case in enumerate(replicated_cases)
    ]
    run_case = functools.partial(_run_case, candidates, setting.goal)
    outcomes = Runner.from_value(runner, workers).map(run_case, tasks)
    rows, timelines, warnings_by_task = zip(*outcomes, strict=True)
    log_warnings = merge_warnings([run for runs in warnings_by_task for run in runs])
    notes += [f"Case {LOG_CASE!r}. {warning}" for warning in log_warnings]
    issue_warnings(notes)
    timeline = pl.concat(frame for frames in timelines for frame in frames)
    return PacingSuite(pl.concat(rows), timeline, setting, notes)


def _select_cases(
    names: Sequence[str] | None,
    setting: PacingSetting,
    log: LogSource | None,
    replication_count: int,
) -> tuple[dict[str, list[Case]], list[str]]:
    """Return each selected case once per replication, and a note if the log's case is skipped."""
    synthetic_cases = create_synthetic_cases(setting)
    valid_names = [*synthetic_cases, LOG_CASE]
    names = valid_names if names is None else [names] if isinstance(names, str) else names
    names = list(dict.fromkeys(validate_choice("a case", name, *valid_names) for name in names))
    if log is not None and LOG_CASE not in names:
        raise InputError(
            f"log has no effect unless cases includes {LOG_CASE!r}, but cases is {names}"
        )
    if names == [LOG_CASE]:
        setting.validate_for_log()
    cases = {
        name: [synthetic_cases[name]] * replication_count for name in names if name != LOG_CASE
    }
    notes = []
    if LOG_CASE in names:
        log = _find_default_log() if log is None else log
        if log is None:
            notes.append("The real-log case was skipped: give a log, or set RTBSIM_DATA.")
        else:
            cases[LOG_CASE] = create_log_cases(log, replication_count, setting.tightness)
    if not cases:
        raise InputError(
            f"cases={names} selects no cases to run: name at least one, and give a log for the "
            f"case {LOG_CASE!r}"
        )
    return cases, notes


def _find_default_log() -> Path | None:
    directory = os.environ.get("RTBSIM_DATA")
    path = Path(directory or "", "ipinyou", "2997.test.theta.txt")
    return path if directory and path.is_file() else None


def _run_case(
    candidates: list[Candidate], goal: Goal, task: tuple[str, int, Case, int]
) -> tuple[pl.DataFrame, list[pl.DataFrame], list[list[str]]]:
    """Return each pacer's row, its timeline in replication 0, and its warnings on a log."""
    case_name, replication, case, seed = task
    budgets = case.compute_budgets(seed)
    rows = []
    timelines = []
    warnings_by_run = []
    for candidate in candidates:
        result = candidate.run_case(case, budgets, goal, seed)
        if case_name == LOG_CASE:
            warnings_by_run.append(result.warnings)
        index = list(result.bidders).index(TESTED_BIDDER)
        totals = result.summary.row(index, named=True)
        totals |= compute_delivery_ratios(result).row(index, named=True)
        rows.append(
            {"case": case_name, "pacer": candidate.name, "replication": replication}
            | score_run(result, case, goal)
            | {name: totals[name] for name in DELIVERY_METRICS}
        )
        if replication == 0:
            timeline = result.timeline.filter(bidder=TESTED_BIDDER)
            timeline = timeline.select("end", "spend", "planned_spend", "multiplier")
            timelines.append(
                timeline.with_columns(case=pl.lit(case_name), pacer=pl.lit(candidate.name))
            )
    schema = dict.fromkeys(METRICS + DELIVERY_METRICS, pl.Float64)
    return pl.DataFrame(rows, schema_overrides=schema), timelines, warnings_by_run
