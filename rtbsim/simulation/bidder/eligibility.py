"""Forecasts how the fraction of requests that a targeting expression selects varies over time."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rtbsim.traffic import SyntheticTraffic, Traffic

_MAX_CELL_COUNT = 10_080
_RESOLUTIONS = (1, 10, 60, 300, 900, 3600, 6 * 3600, 86400)
_SAMPLE_ROW_COUNT = 16_384
"""The request sample has up to twice this many rows."""
_MAX_TERM_VALUE_COUNT = 32
_MAX_PROBE_ROW_COUNT = 262_144
_MIN_EXPECTED_MATCH_COUNT = 3
_Z_THRESHOLD = 5.0


def evaluate_targeting(targeting: pl.Expr, requests: pl.DataFrame) -> np.ndarray:
    """Return whether `targeting` selects each row of `requests`. Null is False."""
    is_selected = requests.with_columns(time=targeting)["time"]
    if is_selected.dtype != pl.Boolean:
        raise TypeError(f"it gives {is_selected.dtype}, not true or false")
    return is_selected.fill_null(False).to_numpy()


@dataclass(frozen=True)
class Eligibility:
    """The selected fraction of requests in each `step` seconds, relative to its maximum.

    `resolution` is the spacing in seconds at which it was evaluated, and divides `step`.
    """

    fractions: tuple[float, ...]
    step: int
    resolution: int

    @functools.cached_property
    def _cumulative_fractions(self) -> tuple[np.ndarray, np.ndarray]:
        sums = np.cumulative_sum(np.array(self.fractions), include_initial=True)
        return np.arange(len(sums)) * float(self.step), sums * self.step

    def compute_mean(self, start: float, end: float) -> float:
        """Return the mean from `start` to `end` seconds, or 1 if that interval is empty."""
        start_area, end_area = np.interp((start, end), *self._cumulative_fractions).tolist()
        return (end_area - start_area) / (end - start) if end > start else 1.0


class EligibilityEstimator:
    """Evaluates targeting expressions on one sample of `traffic`, drawn on first use."""

    def __init__(self, traffic: Traffic, run_end: float) -> None:
        self._traffic = traffic
        self._run_end = run_end
        self._has_stationary_features = type(traffic) is SyntheticTraffic
        self._estimates: dict[tuple[str, object, float], Eligibility | None] = {}

    def estimate(self, targeting: pl.Expr, end: float) -> Eligibility | None:
        """Return the eligibility from 0 to `end` seconds, or None if it is constant."""
        # `meta` compares expressions exactly, but its hash omits literals; the text includes them.
        key = str(targeting), targeting.meta, end
        if key not in self._estimates:
            self._estimates[key] = self._compute_eligibility(targeting, end)
        return self._estimates[key]

    def _compute_eligibility(self, targeting: pl.Expr, end: float) -> Eligibility | None:
        time_terms = _find_time_terms(targeting)
        if not time_terms and self._has_stationary_features:
            return None
        if self._sample.is_empty():
            return None
        resolution = next(step for step in _RESOLUTIONS if end / step <= _MAX_CELL_COUNT)
        times = (np.arange(math.ceil(end / resolution)) + 0.5) * resolution
        first_cells, groups = _group_times(time_terms, times)
        fractions = self._compute_fractions(targeting, times[first_cells])[groups]
        if not self._has_stationary_features and not _reads_only_time(targeting):
            fractions = self._adjust_for_feature_drift(targeting, fractions, groups, resolution)
        changes = np.flatnonzero(np.diff(fractions)) + 1
        if not len(changes):
            return None
        stride = int(np.gcd.reduce(changes))
        relative_fractions = fractions[::stride] / fractions.max()
        return Eligibility(tuple(relative_fractions.tolist()), stride * resolution, resolution)

    @functools.cached_property
    def _sample(self) -> pl.DataFrame:
        """A uniform sample of requests. Its seed is fixed, so a plan is the same in every run."""
        traffic = self._traffic
        if isinstance(traffic, SyntheticTraffic):
            row_count = _SAMPLE_ROW_COUNT * (0.25 if self._has_stationary_features else 2)
            requests_per_day = min(row_count * 86400 / self._run_end, 1e12)
            traffic = replace(traffic, requests_per_day=requests_per_day, bursts=())
        stream = traffic.open(0, self._run_end)
        generator = np.random.default_rng(0)
        sample = pl.DataFrame()
        sampling_rate = 1.0
        while (block := stream.read_block()) is not None:
            is_sampled = generator.random(len(block)) < sampling_rate
            rows = block.frame.filter(is_sampled & (block.time < self._run_end))
            sample = pl.concat([sample, rows], how="diagonal_relaxed")
            if sample.height > 2 * _SAMPLE_ROW_COUNT:
                sample = sample.filter(generator.random(sample.height) < 0.5).rechunk()
                sampling_rate /= 2
            if block.time[-1] >= self._run_end:
                break
        return sample.rechunk()

    def _compute_fractions(self, targeting: pl.Expr, times: np.ndarray) -> np.ndarray:
        """Return the selected fraction of the sample's features at each of `times`."""
        if _reads_only_time(targeting):
            return evaluate_targeting(targeting, pl.DataFrame({"time": times})).astype(float)
        stride = math.ceil(self._sample.height * len(times) / _MAX_PROBE_ROW_COUNT)
        rows = self._sample if stride == 1 else self._sample.gather_every(stride)
        probe = pl.concat([rows] * len(times), rechunk=False)
        probe = probe.with_columns(time=np.repeat(times, rows.height))
        return evaluate_targeting(targeting, probe).reshape(len(times), -1).mean(axis=1)

    def _adjust_for_feature_drift(
        self, targeting: pl.Expr, fractions: np.ndarray, groups: np.ndarray, resolution: int
    ) -> np.ndarray:
        """Use each hour's observed fraction if a chi-squared test finds that hours differ.

        Features such as `hour` and `weekday` depend on time. Runs under 6 hours use minutes.
        """
        cells_per_bin = max(1, (3600 if self._run_end >= 6 * 3600 else 60) // resolution)
        keys = np.arange(len(groups)) // cells_per_bin * (groups.max() + 1) + groups
        _, first_cells, strata = np.unique(keys, return_index=True, return_inverse=True)
        row_strata = strata[(self._sample["time"].to_numpy() / resolution).astype(int)]
        is_selected = evaluate_targeting(targeting, self._sample)
        row_counts = np.bincount(row_strata, minlength=len(first_cells))
        match_counts = np.bincount(row_strata[is_selected], minlength=len(first_cells))
        means = fractions[first_cells]
        variances = row_counts * means * (1 - means)
        is_random = variances > 0
        residuals = (match_counts - row_counts * means)[is_random]
        chi_squared = (residuals**2 / variances[is_random]).sum()
        # The exact variance of the statistic, which exceeds 2 per term when matches are rare.
        variance = (2 + 1 / variances[is_random] - 6 / row_counts[is_random]).sum()
        if chi_squared <= is_random.sum() + _Z_THRESHOLD * math.sqrt(max(variance, 2.0)):
            return fractions
        is_measured = (match_counts > 0) | (row_counts * means >= _MIN_EXPECTED_MATCH_COUNT)
        return np.where(is_measured, match_counts / np.maximum(row_counts, 1), means)[strata]


def _reads_only_time(expression: pl.Expr) -> bool:
    return set(expression.meta.root_names()) == {"time"}


def _find_time_terms(expression: pl.Expr) -> list[pl.Expr]:
    """Return the largest subexpressions that read `time` and no feature."""
    column_names = set(expression.meta.root_names())
    if column_names == {"time"}:
        return [expression]
    if "time" not in column_names:
        return []
    return [term for operand in expression.meta.pop() for term in _find_time_terms(operand)]


def _group_times(time_terms: list[pl.Expr], times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group `times` by the values of `time_terms`, with continuous values in quantile bins.

    Returns the index of one time in each group, and each time's group.
    """
    frame = pl.DataFrame({"time": times})
    keys = np.zeros(len(times), np.int64)
    for term in time_terms:
        values = frame.with_columns(time=term)["time"]
        if values.dtype == pl.Boolean:
            codes = values.cast(pl.Int64).fill_null(2).to_numpy()
        else:
            ranks = values.rank("dense").fill_null(0).to_numpy().astype(np.int64)
            codes = ranks * _MAX_TERM_VALUE_COUNT // (ranks.max() + 1)
        keys = keys * (_MAX_TERM_VALUE_COUNT + 1) + codes  # an overflow only rehashes the keys
    # Keys are constant over long runs of times, so only the first of each run is sorted.
    run_starts = np.append(0, np.flatnonzero(np.diff(keys)) + 1)
    _, first_runs, run_groups = np.unique(keys[run_starts], return_index=True, return_inverse=True)
    return run_starts[first_runs], np.repeat(run_groups, np.diff(run_starts, append=len(times)))
