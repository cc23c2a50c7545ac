"""The ship check: a new pacer against a baseline, evaluated by its worst day."""

import functools
from dataclasses import asdict, dataclass, field

import polars as pl

from rtbsim._core.validation import validate_float, validate_type
from rtbsim.errors import InputError
from rtbsim.logs.formats.detection import LogSource
from rtbsim.pacing import Goal
from rtbsim.results.result import Reportable
from rtbsim.stats.estimation import Interval
from rtbsim.stats.intervals import interval
from rtbsim.stats.seeds import replication_seeds
from rtbsim.studies.pacing_benchmark.candidates import Candidate, PacerSource, score_run
from rtbsim.studies.pacing_benchmark.cases import (
    TESTED_BIDDER,
    Case,
    PacingSetting,
    create_synthetic_cases,
)
from rtbsim.studies.pacing_benchmark.log_cases import create_log_cases
from rtbsim.studies.pacing_benchmark.metrics import pacing_measures
from rtbsim.studies.replication.run_warnings import (
    format_with_warnings,
    issue_warnings,
    merge_warnings,
)
from rtbsim.studies.runner import Runner
from rtbsim.traffic import LogTraffic
from rtbsim.units import Duration


@dataclass(frozen=True)
class Thresholds:
    """The limits on the new pacer's worst day.

    loss: the baseline's share of the optimum minus the new pacer's.
    underspend: the fraction of a binding budget that it spends less than the baseline.
    overspend: the fraction by which it exceeds the budget, when that is not enforced.
    violation: the fraction by which it exceeds the goal's limit, if there is one.
    """

    loss: float = 0.03
    underspend: float = 0.03
    overspend: float = 0.03
    violation: float = 0.1

    def __post_init__(self) -> None:
        for name, threshold in asdict(self).items():
            validate_float(f"the threshold on {name}", threshold)


@dataclass(eq=False, repr=False)
class ShipCheck(Reportable):
    """The result of `ship_check`.

    rows: one for each day and `role`, "new" or "baseline". `overspend` is from the run in which the
        budget is not enforced.
    new, baseline: the pacers' names.
    thresholds: the limits that were applied.
    warnings: those of the runs on a log, one example of each kind.
    """

    rows: pl.DataFrame
    new: str
    baseline: str
    thresholds: Thresholds
    warnings: list[str] = field(default_factory=list)

    @functools.cached_property
    def days(self) -> pl.DataFrame:
        """One row per day, with the metrics that the thresholds apply to."""
        new = self.rows.filter(role="new")
        baseline = self.rows.filter(role="baseline")
        return new.select(
            "day",
            "share",
            baseline_share=baseline["share"],
            loss=baseline["share"] - new["share"],
            underspend=(baseline["budget_used"].clip(0, 1) - new["budget_used"]) * new["binding"],
            overspend="overspend",
            baseline_overspend=baseline["overspend"],
            violation="violation",
        )

    @functools.cached_property
    def checks(self) -> pl.DataFrame:
        """One row per threshold: the worst value, its day, and whether it passed."""
        rows = []
        for name, threshold in asdict(self.thresholds).items():
            days = self.days.drop_nulls(name).sort(name, maintain_order=True)
            if len(days):
                worst = days[name][-1]
                rows.append((name, worst, days["day"][-1], float(threshold), worst <= threshold))
        return pl.DataFrame(rows, ["check", "worst", "day", "threshold", "passed"], orient="row")

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return bool(self.checks["passed"].all())

    @property
    def gain(self) -> Interval:
        """The mean gain in the share of the optimum, taking the days as independent."""
        return interval(-self.days["loss"].to_numpy())

    def __repr__(self) -> str:
        title = f"ShipCheck(passed={self.passed})"
        return format_with_warnings(f"{title}\n{self.checks}", self.warnings)


def ship_check(
    new: PacerSource,
    baseline: PacerSource,
    log: LogSource | None = None,
    *,
    thresholds: Thresholds | None = None,
    setting: PacingSetting | None = None,
    budget: float | None = None,
    value: float | None = None,
    report_lag: Duration = 0.0,
    replications: int = 5,
    seed: int = 0,
    workers: int | None = None,
    runner: Runner | None = None,
) -> ShipCheck:
    """Run both pacers on each day of `log`, once with the budget enforced and once without.

    new, baseline: pacers, functions, files or built-in names, as for `pacing_suite`.
    log: a frame or a path. Without it, the days are the suite's synthetic cases.
    thresholds: the limits on the new pacer's worst day.
    setting: the parameters of the synthetic cases. Only `tightness` and `goal` apply to a log.
    budget: for a log, the daily budget; by default it follows from the setting's `tightness`.
    value: for a log, the value of a click; by default the log's cost per click.
    report_lag: for a log, the delay of spend reports.
    replications: the number of seeds for each synthetic case, or of days in a log without times.
    seed: the seed from which the runs' seeds are derived.
    workers, runner: where the runs execute; by default in this process. See `Runner`.
    """
    validate_type("thresholds", thresholds, Thresholds, optional=True)
    validate_type("setting", setting, PacingSetting, optional=True)
    setting = setting or PacingSetting()
    thresholds = thresholds or Thresholds()
    seeds = replication_seeds(seed, replications)
    candidates = {"new": Candidate.from_source(new), "baseline": Candidate.from_source(baseline)}
    if thresholds.violation != Thresholds.violation and not setting.goal.limited:
        raise InputError(
            f"the threshold violation={thresholds.violation!r} has no effect, because the "
            "setting's goal has no cpc or ros limit"
        )
    if log is not None:
        setting.validate_for_log()
        if budget is not None and setting.tightness != PacingSetting.tightness:
            raise InputError(
                f"budget={budget!r} and tightness={setting.tightness!r} both set the daily budget: "
                "give one of them"
            )
        cases = create_log_cases(log, len(seeds), setting.tightness, value, budget, report_lag)
        tasks = [(f"day {i + 1}", case, seeds[i % len(seeds)]) for i, case in enumerate(cases)]
    elif budget is not None or value is not None or report_lag:
        raise InputError(
            f"budget={budget!r}, value={value!r} and report_lag={report_lag!r} apply only to a "
            "log: give the log too"
        )
    else:
        tasks = [
            (f"{name} {i + 1}", case, run_seed)
            for name, case in create_synthetic_cases(setting).items()
            for i, run_seed in enumerate(seeds)
        ]
    run_day = functools.partial(_run_day, candidates, setting.goal)
    outcomes = Runner.from_value(runner, workers).map(run_day, tasks)
    rows = pl.concat(day_rows for day_rows, _ in outcomes)
    if rows["share"].is_null().all():
        raise InputError(
            "the hindsight optimum buys nothing on any day: check value and the unit of the prices"
        )
    warnings = merge_warnings([run for _, warnings_by_run in outcomes for run in warnings_by_run])
    issue_warnings(warnings)
    return ShipCheck(
        rows, candidates["new"].name, candidates["baseline"].name, thresholds, warnings
    )


def _run_day(
    candidates: dict[str, Candidate], goal: Goal, task: tuple[str, Case, int]
) -> tuple[pl.DataFrame, list[list[str]]]:
    """Return each pacer's row and, on a log, the warnings of its run with the budget enforced."""
    day, case, seed = task
    budgets = case.compute_budgets(seed)
    rows = []
    warnings_by_run = []
    for role, candidate in candidates.items():
        result = candidate.run_case(case, budgets, goal, seed)
        if isinstance(case.market.traffic, LogTraffic):
            warnings_by_run.append(result.warnings)
        scores = score_run(result, case, goal)
        unenforced = candidate.run_case(case, budgets, goal, seed, enforce=False)
        metrics = pacing_measures(unenforced, TESTED_BIDDER, goal, case.disturbance_time)
        rows.append({"day": day, "role": role, **scores, "overspend": metrics["over_delivery"]})
    return pl.DataFrame(rows).cast({pl.Null: pl.Float64}), warnings_by_run
