"""Sweeps over a grid of a scenario's parameters."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from rtbsim.errors import InputError, format_parameter
from rtbsim.execution.cache_key import Fingerprinter, FingerprintError
from rtbsim.execution.cluster import Scheduler
from rtbsim.market import Market
from rtbsim.stats.estimation import CONFIDENCE_LEVEL
from rtbsim.studies.replication.run_warnings import issue_warnings
from rtbsim.studies.replication.runs import (
    EXCHANGE_METRICS,
    CustomMetrics,
    Scenario,
    resolve_market,
    run_trials,
)
from rtbsim.studies.replication.study import (
    Study,
    create_study,
    get_default_metric,
    label_groups,
    select_bidder_rows,
    validate_study_arguments,
)
from rtbsim.studies.replication.variants import resolve_bidder_name
from rtbsim.studies.runner import Runner

_RESERVED_NAMES = {"replication", "seed", "measure", "mean", "low", "high", "replications", "rank"}


@dataclass(eq=False, repr=False)
class Sweep(Study):
    """The result of `sweep`: a `Study` in which each group is one point of the grid.

    parameters: the names of the grid's parameters.
    bidders: every bidder's rows by replication.
    bidder: the name of the measured bidder, or None if the metrics are totals over all bidders.
    """

    parameters: list[str]
    bidders: pl.DataFrame
    bidder: str | None = None

    def __repr__(self) -> str:
        subject = "" if self.bidder is None else f"\nMeasured bidder: {self.bidder!r}"
        return super().__repr__() + subject

    @property
    def best(self) -> pl.DataFrame:
        """The rows of `ranking` that are tied for best."""
        return self.ranking.filter("tied_for_best")


def sweep(
    scenario: Scenario,
    grid: Mapping[str, Any],
    replications: int | None = None,
    seed: int = 0,
    *,
    measure: str | None = None,
    bidder: str | None = None,
    highest: bool | None = None,
    measures: CustomMetrics | None = None,
    level: float = CONFIDENCE_LEVEL,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    runner: Runner | None = None,
) -> Sweep:
    """Run every combination of the values of `grid` on the same seeds.

    scenario: a function from parameters to a Market, or a scenario's file or bundled name.
    grid: values by parameter. A single value holds a parameter fixed.
    replications: the number of runs of each combination; by default ten, or one for a log.
    seed: the seed from which the runs' seeds are derived.
    measure: the metric that ranks the combinations; by default the measured bidder's expected
        profit (profit on a log), or the exchange's revenue if no bidder is measured.
    bidder: the bidder to measure. By default it is the only one that the parameters change, unless
        they also change the exchange or `measure` is the exchange's. If no bidder is measured,
        the metrics are totals over all bidders.
    highest: whether a higher `measure` is better; by default it is, except for eCPC, CPM and CPA.
    measures: a function from a run's `Result` to additional metrics by name.
    level: the confidence level of the intervals and tests.
    workers, scheduler, runner: where the runs execute; by default in this process. See `Runner`.
    """
    validate_study_arguments(level, measure, measures)
    if highest not in (None, True, False):
        raise InputError(f"highest must be True, False or None, not {highest!r}")
    points = _expand_grid(grid)
    parameters = list(grid)
    labels = _create_labels(points)
    markets = [resolve_market(scenario, point) for point in points]
    bidder = _resolve_measured_bidder(markets, bidder, measure)
    runner = Runner.from_value(runner, workers, scheduler)
    trials = run_trials(markets, seed, replications, runner, measures)
    # A parameter keeps its name, so a column with the same name is renamed.
    renames = {name: f"measured_{name}" for name in parameters if name in trials.rows.columns}
    renames.pop("group", None)
    trials = trials.map_rows(lambda rows: rows.rename(renames))
    bidder_column = renames.get("bidder", "bidder")
    measured = trials.map_rows(lambda rows: select_bidder_rows(rows, bidder, bidder_column))
    measure = measure or ("revenue" if bidder is None else get_default_metric(markets[0], measured))
    study = create_study(
        measured.map_rows(lambda rows: label_groups(rows, labels)),
        parameters,
        measured.list_metrics(),
        renames.get(measure, measure),
        level,
        highest,
    )
    bidders = label_groups(trials.rows.drop_nulls(bidder_column), labels)
    issue_warnings(study.warnings)
    return Sweep(**vars(study), parameters=parameters, bidders=bidders, bidder=bidder)


def _expand_grid(grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return every combination of the values of `grid`."""
    if not isinstance(grid, Mapping) or not grid:
        raise InputError(
            f'grid must give values by parameter, as {{"reserve": [0, 0.001]}}, not {grid!r:.60}'
        )
    axes = []
    for name, values in grid.items():
        is_sequence = np.iterable(values) and not isinstance(values, str | Mapping)
        axes.append(list(values) if is_sequence else [values])
        if not axes[-1]:
            raise InputError(f"grid gives no value for {name!r}")
        if name in _RESERVED_NAMES:
            raise InputError(f"{name!r} is a column of a sweep's tables: rename the parameter")
    return [dict(zip(grid, point, strict=True)) for point in itertools.product(*axes)]


def _create_labels(points: list[dict[str, Any]]) -> pl.DataFrame:
    labels = pl.DataFrame(
        [_create_label_column(name, [point[name] for point in points]) for name in points[0]]
    )
    if len(duplicates := labels.filter(labels.is_duplicated())):
        raise InputError(
            f"grid lists {duplicates.row(0, named=True)} twice, or has two values with that text"
        )
    return labels


def _create_label_column(name: str, values: Sequence[Any]) -> pl.Series:
    """Return `values` as a numeric column if all are numbers or None, and otherwise as text."""
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    if all(value is None or isinstance(value, Real) for value in values):
        return pl.Series(name, values, strict=False)
    return pl.Series(name, [getattr(value, "__name__", str(value)) for value in values])


def _resolve_measured_bidder(
    markets: Sequence[Market], bidder: str | None, measure: str | None
) -> str | None:
    if bidder is not None:
        if not any(market.processes for market in markets):  # a process may add the bidder
            for market in markets:
                resolve_bidder_name(market, bidder)
        return bidder
    if measure in EXCHANGE_METRICS:
        return None
    try:
        return _find_varied_bidder(markets)
    except FingerprintError as error:
        if measure is not None:
            return None
        raise InputError(
            f"cannot determine which bidders the parameters change ({error}): pass "
            f"{format_parameter('bidder')} or {format_parameter('measure', 'revenue')}"
        ) from error


def _find_varied_bidder(markets: Sequence[Market]) -> str | None:
    """Return the name of the only bidder that differs between `markets` with equal exchanges."""
    compute_fingerprint = Fingerprinter()

    def is_varied(values: Sequence[object]) -> bool:
        if all(value is values[0] for value in values):
            return False
        return len({compute_fingerprint(value) for value in values}) > 1

    if len({len(market.bidders) for market in markets}) > 1:
        return None
    if is_varied([market.exchange for market in markets]):
        return None
    versions_by_index = zip(*(market.bidders for market in markets), strict=True)
    varied = [versions for versions in versions_by_index if is_varied(versions)]
    if len(varied) != 1:
        return None
    names = list(dict.fromkeys(version.name for version in varied[0]))
    if len(names) > 1:
        raise InputError(
            f"the parameters change one bidder, whose name varies ({names[0]!r}, {names[1]!r}): "
            f"give it a constant name, or pass {format_parameter('measure', 'revenue')}"
        )
    return names[0]
