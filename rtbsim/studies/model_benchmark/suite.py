"""The model suite: every model in every world, with the same seeds."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from rtbsim._core.validation import validate_choice, validate_flag, validate_integer
from rtbsim.errors import InputError
from rtbsim.results.result import Reportable
from rtbsim.stats.intervals import summarise
from rtbsim.studies.model_benchmark.candidates import BASELINE, ModelSources, create_candidates
from rtbsim.studies.model_benchmark.scoring import Task, score_replication
from rtbsim.studies.model_benchmark.worlds import (
    FITTED_WORLD,
    WORLDS,
    create_world,
    find_default_log,
    fit_world_traffic,
)
from rtbsim.studies.replication.run_warnings import (
    format_with_warnings,
    issue_warnings,
    merge_warnings,
)
from rtbsim.studies.replication.runs import FEW_REPLICATIONS_WARNING, MIN_RELIABLE_REPLICATION_COUNT
from rtbsim.studies.runner import Runner
from rtbsim.traffic import SyntheticTraffic
from rtbsim.traffic.sampling import LogSource

FIRST_REPORT_SEED = 1000
WORLD_METRICS = (
    "share",
    "gain",
    "gap_closed",
    "whole_run_share",
    "whole_run_gain",
    "calibration",
    "calibration_error",
    "roi",
    "control_roi",
    "roi_over_control",
    "win_rate",
)


@dataclass(eq=False, repr=False)
class ModelSuite(Reportable):
    """The result of `run_model_suite`. docs/model-suite.md defines the metrics.

    rows: one for each world, replication and model.
    notes: warnings about the result.
    """

    rows: pl.DataFrame
    notes: list[str]

    @functools.cached_property
    def worlds(self) -> pl.DataFrame:
        """The mean and 95% interval of each metric, by world and model."""
        rows = _compare_with_baseline(self.rows).with_columns(
            calibration_error=(pl.col("calibration") - 1).abs(),
            roi_over_control=pl.col("roi") - pl.col("control_roi"),
        )
        return summarise(rows, ["world", "model"], WORLD_METRICS)

    @functools.cached_property
    def overall(self) -> pl.DataFrame:
        """The mean and 95% interval, by model, of the metrics of shares averaged over worlds."""
        shares = self.rows.group_by("model", "replication", maintain_order=True).agg(
            pl.col("share", "whole_run_share").mean(), world=pl.lit("all")
        )
        return summarise(_compare_with_baseline(shares), "model", WORLD_METRICS[:5])

    @functools.cached_property
    def summary(self) -> pl.DataFrame:
        """One row per model, best first: its share, the gap closed, and its lowest gain over CE."""
        table = self.overall.filter(measure="share").select("model", "low", "high", share="mean")
        others = self.overall.pivot("measure", index="model", values="mean").drop("share")
        gains = self.worlds.filter(measure="gain").drop_nulls("mean")
        worst = gains.group_by("model").agg(
            worst_gain=pl.col("mean").min(), worst_world=pl.col("world").sort_by("mean").first()
        )
        for columns in (others, worst.filter(pl.col("model") != BASELINE)):
            table = table.join(columns, on="model", how="left", maintain_order="left")
        table = table.select("model", "share", pl.exclude("model", "share"))
        return table.sort("share", descending=True, nulls_last=True, maintain_order=True)

    def __repr__(self) -> str:
        return format_with_warnings(f"ModelSuite\n{self.summary}", self.notes)


def run_model_suite(
    models: ModelSources = (),
    *,
    built_in: bool = True,
    worlds: Sequence[str] | None = None,
    log: LogSource | SyntheticTraffic | None = None,
    scale: float = 1.0,
    replications: int = 5,
    seed: int = 0,
    tuning: bool = False,
    workers: int | None = None,
    runner: Runner | None = None,
) -> ModelSuite:
    """Run `models`, and the built-in ones, as the same bidder in each world, with paired seeds.

    models: a list, or a dict by name, of models, functions that return one, files that define
        `model()`, or names of built-in ones.
    built_in: whether to run EU, RR, IV and Recommended too. CE, the baseline, always runs.
    worlds: the names of the worlds; by default all.
    log: for the world "fitted", a log or the result of `SyntheticTraffic.fit`. By default it is the
        iPinYou sample under $RTBSIM_DATA; without that the world is skipped.
    scale: a multiplier of the number of requests in each run.
    replications: the number of world seeds.
    seed: selects the world seeds: replication i has 1000 + `seed` × `replications` + i.
    tuning: whether to count the world seeds from 0 instead, which keeps the others for reporting.
    workers, runner: where the runs execute; by default in this process. See `Runner`.
    """
    runner = Runner.from_value(runner, workers)
    seeds = _list_world_seeds(seed, replications, tuning)
    candidates = create_candidates(models, validate_flag("built_in", built_in))
    names, notes = _select_worlds(worlds, log)
    logs = {FITTED_WORLD: fit_world_traffic(log)} if FITTED_WORLD in names else {}
    tasks = [
        Task(name, index, each, create_world(name, each, scale=scale, log=logs.get(name)))
        for name in names
        for index, each in enumerate(seeds)
    ]
    outcomes = runner.map(functools.partial(score_replication, candidates), tasks)
    suite = ModelSuite(pl.concat(rows for rows, _ in outcomes), notes)
    if len(seeds) < MIN_RELIABLE_REPLICATION_COUNT:
        notes.append(FEW_REPLICATIONS_WARNING)
    notes += _find_benchmark_faults(suite)
    notes += merge_warnings([run for _, runs in outcomes for run in runs])
    issue_warnings(notes)
    return suite


def _list_world_seeds(seed: int, replications: int, tuning: bool) -> range:
    count = validate_integer("replications", replications, 1, 10_000)
    start = validate_integer("seed", seed) * count
    if not validate_flag("tuning", tuning):
        start += FIRST_REPORT_SEED
    elif start + count > FIRST_REPORT_SEED:
        raise InputError(
            f"tuning=True requires world seeds below {FIRST_REPORT_SEED}, but seed={seed} and "
            f"replications={replications} reach {start + count - 1}"
        )
    return range(start, start + count)


def _select_worlds(worlds: Sequence[str] | None, log: object) -> tuple[list[str], list[str]]:
    """Return the names of the worlds to run, and a note if the fitted one is skipped."""
    if worlds is None:
        if log is None and find_default_log() is None:
            note = f"The world {FITTED_WORLD!r} was skipped: pass log, or set RTBSIM_DATA."
            return [name for name in WORLDS if name != FITTED_WORLD], [note]
        return list(WORLDS), []
    selected = worlds if isinstance(worlds, list | tuple) else [worlds]
    names = list(
        dict.fromkeys(validate_choice("each of worlds", name, *WORLDS) for name in selected)
    )
    if not names:
        raise InputError(f"worlds={worlds!r} must name at least one world")
    if log is not None and FITTED_WORLD not in names:
        raise InputError(f"log has no effect unless worlds includes {FITTED_WORLD!r}: {names}")
    return names, []


def _compare_with_baseline(rows: pl.DataFrame) -> pl.DataFrame:
    """Add paired differences from CE. They are divided by means, as one run's may be near 0."""

    def select_baseline(metric: str) -> pl.Expr:
        return pl.col(metric).filter(pl.col("model") == BASELINE)

    def compute_difference(metric: str) -> pl.Expr:
        return pl.col(metric) - select_baseline(metric).first().over("world", "replication")

    def compute_gain(metric: str) -> pl.Expr:
        return compute_difference(metric) / select_baseline(metric).mean().over("world").abs()

    gap = 1 - select_baseline("share").mean().over("world")
    return rows.with_columns(
        gain=compute_gain("share"),
        whole_run_gain=compute_gain("whole_run_share"),
        gap_closed=pl.when(gap > 0).then(compute_difference("share") / gap),
    )


def _find_benchmark_faults(suite: ModelSuite) -> list[str]:
    shares = suite.worlds.filter(measure="share")
    unscored = suite.rows.filter(pl.col("share").is_null())["world"].unique(maintain_order=True)
    return [
        f"Model {model!r} exceeds the best attainable profit in the world {world!r}: either it "
        "reads the ground truth, or the shares in that world are too high."
        for world, model in shares.filter(pl.col("low") > 1).select("world", "model").rows()
    ] + [
        f"In the world {world!r}, replications in which the best attainable bidder makes no profit "
        "have no share: raise scale."
        for world in unscored
    ]
