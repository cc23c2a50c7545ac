"""The metrics of Ren et al. (CIKM 2016) for replays, on the log and on bootstrap resamples.

A log is split into periods, and every metric is a function of totals over them. A resample is
therefore a set of weights on the periods, the same for all models, and needs no further replay.
"""

import numpy as np
import polars as pl

from rtbsim import models
from rtbsim._core import randomness
from rtbsim.columns import feature_names
from rtbsim.errors import InputError
from rtbsim.metrics import BASIC_RATIOS, compute_ratio, divide_or_nan
from rtbsim.models.censoring import read_weights
from rtbsim.models.protocol import CTRModel
from rtbsim.models.training_data import find_labeled_rows
from rtbsim.results.result import Result
from rtbsim.stats.bootstrap import draw_block_weights
from rtbsim.stats.estimation import Bootstrap
from rtbsim.stats.intervals import differences, summarise

METRICS = ("auc", "rmse", "profit", *BASIC_RATIOS, "impressions", "clicks", "spend")
_RANK_BIN_COUNT = 1024


def score_models(
    results: dict[str, Result], test: pl.DataFrame, value: float, click_weight: float, seed: int
) -> tuple[pl.DataFrame, Bootstrap]:
    """Return one row of `METRICS` per model, and the same for each resample.

    test: a sample of the replayed rows.
    click_weight: the mean weight of a clicked row.

    Two models that won the same clicks by chance would differ only in spend, with a very narrow
    interval. Each model's resamples therefore get independent noise with a standard deviation of
    one click, which allows for a difference of about three clicks where none was observed.
    """
    period_starts = next(iter(results.values())).timeline["time"].to_numpy()
    resample_weights, degrees_of_freedom = draw_block_weights(len(period_starts), seed)
    # Row 0 is the log itself, and the other rows are the resamples.
    period_weights = np.vstack([np.ones(len(period_starts)), resample_weights])
    labeled_rows = test.filter(find_labeled_rows(test))
    period = period_starts.searchsorted(labeled_rows["request"].to_numpy(), side="right") - 1
    frames = []
    for name, result in results.items():
        pctr = predict_sampled_rows(name, result.models[name], labeled_rows)
        noise_key = randomness.derive_key(seed, "one click", name)
        click_noise = randomness.draw_tabulated(noise_key, 0, len(resample_weights))
        period_totals = result.timeline["requests", "impressions", "clicks", "spend"].to_numpy()
        requests, impressions, clicks, spend = (period_weights @ period_totals).T
        clicks[1:] += click_weight * click_noise * (impressions[1:] > 0)
        columns = {
            "bids": requests,  # the paper's win rate is over all requests
            "impressions": impressions,
            "clicks": clicks,
            "spend": spend,
            "profit": value * clicks - spend,
        }
        columns |= {ratio: compute_ratio(ratio, columns) for ratio in BASIC_RATIOS}
        columns |= _compute_accuracy(labeled_rows, pctr, period, period_weights)
        frame = pl.DataFrame({metric: columns[metric] for metric in METRICS}, nan_to_null=True)
        frames.append(frame.select(pl.lit(name).alias("model"), pl.all()))
    resamples = pl.concat(frame[1:].with_row_index("replication") for frame in frames)
    return pl.concat(frame[0] for frame in frames), Bootstrap(resamples, degrees_of_freedom)


def compute_intervals(
    summary: pl.DataFrame, bootstrap: Bootstrap, baseline: str
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return each metric's interval, clipped to its range, and the differences from `baseline`."""
    rows = summary.with_columns(replication=0)
    minimum = pl.col("measure").replace_strict({"profit": -np.inf, "roi": -1.0}, default=0.0)
    is_fraction = pl.col("measure").is_in(["auc", "rmse", "ctr", "win_rate"])
    maximum = pl.when(is_fraction).then(1.0).otherwise(np.inf)
    intervals = summarise(rows, "model", METRICS, bootstrap=bootstrap).drop("replications")
    paired = pl.concat(
        differences(rows, "model", metric, baseline, bootstrap=bootstrap) for metric in METRICS
    )
    return intervals.with_columns(pl.col("low", "high").clip(minimum, maximum)), paired


def predict_sampled_rows(name: str, model: CTRModel, rows: pl.DataFrame) -> np.ndarray:
    """Return the pCTR of `model` for `rows`, given only the columns that a market would pass."""
    columns = [column for column in ("pctr", *feature_names(rows)) if column in rows.columns]
    requests = rows.select(pl.col("request").cast(pl.Float64).alias("time"), *columns)
    pctr = np.asarray(model.predict(requests) if len(rows) else [], float)
    if pctr.shape not in ((), (len(rows),)) or not np.isfinite(pctr).all():
        raise InputError(
            f"model {name!r} must predict one finite number for each of {len(rows):,} rows, but "
            f"returned shape {pctr.shape} with {(~np.isfinite(pctr)).sum():,} non-finite values"
        )
    return np.full(len(rows), pctr)


def compute_test_weights(test: pl.DataFrame) -> np.ndarray:
    """Return each row's `weight`, divided by its `propensity` if all rows are exploration wins.

    Those rows are a sample of the requests with unequal probabilities, which this corrects for.
    """
    if "propensity" not in test.columns or test["propensity"].has_nulls():
        return read_weights(test)
    return read_weights(test) / test["propensity"].to_numpy()


def _compute_accuracy(
    labeled_rows: pl.DataFrame, pctr: np.ndarray, period: np.ndarray, period_weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Return AUC and RMSE for each row of `period_weights`.

    The AUC of row 0, the log itself, is exact. That of a resample uses binned ranks.
    """
    click = labeled_rows["click"].cast(pl.Float64).to_numpy()
    weight = compute_test_weights(labeled_rows)
    period_count = period_weights.shape[1]
    rank_bin = np.sort(pctr).searchsorted(pctr) * _RANK_BIN_COUNT // max(len(pctr), 1)
    cell = period * _RANK_BIN_COUNT + rank_bin
    positives, negatives = (
        period_weights
        @ np.bincount(cell, weight * label, period_count * _RANK_BIN_COUNT).reshape(
            period_count, -1
        )
        for label in (click, 1 - click)
    )
    concordant_pairs = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)
    auc = divide_or_nan(concordant_pairs, positives.sum(axis=1) * negatives.sum(axis=1))
    auc[0] = models.auc(click, pctr, weight)
    squared_error = period_weights @ np.bincount(period, weight * (click - pctr) ** 2, period_count)
    rmse = np.sqrt(divide_or_nan(squared_error, (positives + negatives).sum(axis=1)))
    return {"auc": auc, "rmse": rmse}
