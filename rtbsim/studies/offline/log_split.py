"""The training and test parts of a replayed log, their totals, and warnings about them."""

import math
from typing import Any

import polars as pl

from rtbsim._core.validation import validate_float
from rtbsim.columns import feature_names
from rtbsim.errors import InputError, format_parameter
from rtbsim.logs import align_feature_types, load_log
from rtbsim.logs.formats.detection import LogSource
from rtbsim.traffic import LogTraffic
from rtbsim.traffic.sampling import Log, compute_totals, get_role_expression

type LogStatistics = dict[str, Any]

MIN_RELIABLE_CLICK_COUNT = 20
_MAX_CELLS_IN_MEMORY = 5_000_000
"""A smaller part of a log is parsed once and kept; a larger one is streamed for each model."""


def split_log(
    log: LogSource, train: LogSource | None, train_share: float, read_options: dict[str, Any]
) -> tuple[Log, Log]:
    """Return the rows to train on and the rows to replay, with the same features.

    Without `train`, the training rows are the first `train_share` of `log`.
    """
    test_log = load_log(log, **read_options).lazy()
    test_row_count = compute_totals(test_log, rows=pl.len())["rows"]
    if train is None:
        train_row_count = int(validate_float("train_share", train_share, 0, 1) * test_row_count)
        train_log = test_log.head(train_row_count)
        test_log = test_log.slice(train_row_count)
        test_row_count -= train_row_count
    else:
        train_log = load_log(train, **read_options).lazy()
        train_row_count = compute_totals(train_log, rows=pl.len())["rows"]
    if not (train_row_count and test_row_count):
        raise InputError(
            f"there are {train_row_count:,} rows to train on and {test_row_count:,} to replay: "
            "each part needs at least one"
        )
    if unmatched := sorted(set(feature_names(train_log)) ^ set(feature_names(test_log))):
        raise InputError(
            f"only one of log and train has the feature {unmatched[0]!r}: drop it, or add it to "
            "the other"
        )
    train_log = align_feature_types(train_log, test_log.collect_schema())
    test_log = align_feature_types(test_log, train_log.collect_schema())
    return _prepare_part(train_log, train_row_count), _prepare_part(test_log, test_row_count)


def _prepare_part(log: pl.LazyFrame, row_count: int) -> Log:
    """Drop the columns that a replay ignores, and collect `log` if it is small."""
    log = log.drop("time", "calendar_time", "user", "request", strict=False)
    is_small = row_count * len(log.collect_schema()) <= _MAX_CELLS_IN_MEMORY
    return log.collect(engine="streaming") if is_small else log


def validate_single_pricing(traffic: LogTraffic) -> None:
    """Refuse a log that has both first-price and second-price wins."""
    if traffic.has_mixed_pricing:
        raise InputError(
            "the log has both first-price and second-price wins, but a replay uses one auction "
            "type: filter the log by its first_price column, or set the type of all rows with "
            f"{format_parameter('first_price')}"
        )


def compute_log_statistics(log: Log) -> LogStatistics:
    """Return the totals of `log` that set a replay's defaults and warnings."""
    weight = get_role_expression(log, "weight", 1.0)
    position = get_role_expression(log, "position", 1.0)
    click = pl.col("click").cast(pl.Float64)
    cost = pl.col("price") * position * get_role_expression(log, "won", True)
    statistics = compute_totals(
        log,
        rows=pl.len(),
        labelled=click.count(),
        clicks=(click > 0).sum(),
        weighted_clicks=(weight * click).sum(),
        shown=(weight * click.is_not_null()).sum(),
        spend=(weight * cost).sum(),
        weighted=(weight != 1).any(),
        lower_slots=(position < 1).any(),
        unbounded=(pl.col("price").is_null() & (get_role_expression(log, "bid", 0.0) == 0)).mean(),
        has_pctr=(get_role_expression(log, "pctr", -1.0) >= 0).all(),
    )
    if not 0 <= statistics["spend"] + statistics["weighted_clicks"] < math.inf:
        raise InputError(
            f"the log's spend ({statistics['spend']}) and clicks ({statistics['weighted_clicks']}) "
            "must be finite and at least 0: check its price, click and weight with read_log"
        )
    # The last digits of a streamed sum depend on the order in which threads finish.
    return {
        name: float(f"{value:.11g}") if isinstance(value, float) else value
        for name, value in statistics.items()
    }


def compute_mean_ctr(statistics: LogStatistics) -> float:
    """Return the weighted CTR of the rows whose click is known."""
    return statistics["weighted_clicks"] / (statistics["shown"] or 1)


def collect_log_warnings(
    train: LogStatistics, test: LogStatistics, traffic: LogTraffic
) -> list[str]:
    """Return a warning for each property of the logs that biases a replay."""
    warnings = []
    train_ctr = compute_mean_ctr(train)
    expected_clicks = test["shown"] * train_ctr * train["clicks"] / train["weighted_clicks"]
    standard_error = math.sqrt(expected_clicks * (1 + expected_clicks / train["clicks"]))
    if abs(test["clicks"] - expected_clicks) > max(4 * standard_error, expected_clicks / 3):
        warnings.append(
            f"The CTR is {train_ctr:.3%} in training but {compute_mean_ctr(test):.3%} in the "
            "replay, so every model is miscalibrated. Check whether the rows are sorted by click, "
            "or come from different periods."
        )
    if train["clicks"] < MIN_RELIABLE_CLICK_COUNT:
        warnings.append(
            f"Clicks to learn from: only {train['clicks']}. The models and the default click value "
            "are mostly noise."
        )
    if test["clicks"] > 0.02 * test["labelled"] and not test["weighted"]:
        warnings.append(
            f"{test['clicks'] / test['labelled']:.1%} of the wins were clicked. If non-clicks were "
            f"down-sampled, give their weight ({format_parameter('nonclick_weight')}), or totals "
            "and rates are wrong."
        )
    if test["lower_slots"]:
        warnings.append(
            "The log has wins in lower slots. The replay sells each row as a top slot, with the "
            "logged price and click."
        )
    if traffic.wins_only and not traffic.has_bids:
        warnings.append(
            "The log holds wins only, and not its own bids. It lacks the more expensive auctions "
            "that higher bids would also have won."
        )
    if test["unbounded"] >= 0.01:
        warnings.append(
            f"{test['unbounded']:.0%} of the rows are lost bids without the bid. Their prices have "
            "no lower bound, so they are imputed too low and profit is overstated: add a `bid` "
            "column."
        )
    if traffic.imputes:
        warnings.append(
            "The intervals exclude the error of the models that impute prices and clicks. Those "
            "are log-normal and logistic, which favours models of that form."
        )
    return warnings
