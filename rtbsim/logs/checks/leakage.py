"""Detect features that reveal a click or a win, and so cannot have been known before the bid."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from rtbsim.errors import format_parameter
from rtbsim.logs.raw_table import LINE, truncate_repr
from rtbsim.logs.schema.features import get_feature_type

SAMPLE_ROWS = 5_000  # of each class
MIN_NEGATIVE_ROWS = 30
MIN_RECALL = 0.1
MIN_PRECISION = 0.8
MIN_LIKELIHOOD_RATIO = 50
# A value that nearly all clicks and few non-clicks have is a leak at any precision.
FULL_RECALL = 0.95


def find_win_leaks(
    rows: pl.LazyFrame, names: Sequence[str], won: pl.Expr, win_count: int, loss_count: int
) -> list[str]:
    """Return the features that separate half of the wins or more from all lost bids."""
    if not (names and win_count and loss_count >= MIN_NEGATIVE_ROWS):
        return []
    wins, losses = _sample_classes(rows, names, won, win_count, loss_count)
    return [name for name in names if _is_separated(wins[name], losses[name])]


def find_click_leaks(
    rows: pl.LazyFrame, names: Sequence[str], weight: pl.Expr, click_count: int, nonclick_count: int
) -> list[str]:
    """Return the features that separate clicks from non-clicks, wholly or on some values.

    rows: the wins, with a `LINE` column. weight: the number of requests that each row represents.
    """
    if not (names and click_count and nonclick_count >= MIN_NEGATIVE_ROWS):
        return []
    clicks, nonclicks = _sample_classes(
        rows.with_columns(weight.alias("#weight")),
        [*names, "#weight"],
        pl.col("click").cast(pl.Boolean),
        click_count,
        nonclick_count,
    )
    if clicks.is_empty():
        return []
    click_weight = click_count * clicks["#weight"].to_numpy().mean()
    nonclick_weight = nonclick_count * nonclicks["#weight"].to_numpy().mean()

    def is_leak(clicked_matches: int, unclicked_matches: int) -> bool:
        recall = clicked_matches / len(clicks)
        likelihood_ratio = recall * len(nonclicks) / (unclicked_matches + 1)
        if clicked_matches < 10 or recall < MIN_RECALL or likelihood_ratio < MIN_LIKELIHOOD_RATIO:
            return False
        true_weight = recall * click_weight
        false_weight = unclicked_matches / len(nonclicks) * nonclick_weight
        return recall >= FULL_RECALL or true_weight >= MIN_PRECISION * (true_weight + false_weight)

    return [
        name
        for name in names
        if _is_separated(clicks[name], nonclicks[name])
        or any(is_leak(*counts) for counts in _count_matches(clicks[name], nonclicks[name]))
    ]


def format_leak_error(log_name: str, header: str, dtype: pl.DataType, event: str) -> str:
    """Return the error message for a feature that reveals `event`."""
    feature_type = get_feature_type(dtype)
    return (
        f"{log_name}: {truncate_repr(header)} gives the {event} away (target leakage); pass "
        f"{format_parameter('columns', {header: 'ignore'})}, or "
        f"{format_parameter('columns', {header: feature_type})} if it is known before the bid"
    )


def _sample_classes(
    rows: pl.LazyFrame,
    names: Sequence[str],
    event: pl.Expr,
    positive_count: int,
    negative_count: int,
) -> tuple[pl.DataFrame, pl.DataFrame]:
    positive_step = positive_count // SAMPLE_ROWS + 1
    step = pl.when(event).then(positive_step).otherwise(negative_count // SAMPLE_ROWS + 1)
    sampled = rows.filter(pl.col(LINE).hash() % step.cast(pl.UInt64) == 0)
    sample = sampled.select(event.alias("#event"), *names).collect(engine="streaming").rechunk()
    return sample.filter("#event"), sample.filter(~pl.col("#event"))


def _is_separated(positives: pl.Series, negatives: pl.Series) -> bool:
    """Return whether half of `positives`, and at least five, are outside those of `negatives`."""
    if negatives.null_count() == len(negatives):
        count = positives.count()
    else:
        count = 0 if negatives.has_nulls() else positives.null_count()
        if negatives.dtype.is_numeric():
            count += int(((positives < negatives.min()) | (positives > negatives.max())).sum())
        # With many categories, unseen ones are expected.
        elif negatives.dtype == pl.String and negatives.n_unique() * 10 <= len(negatives):
            count += int((~positives.is_in(negatives.implode())).sum())
    return count >= max(5, len(positives) / 2)


def _count_matches(positives: pl.Series, negatives: pl.Series) -> Iterator[tuple[int, int]]:
    """Yield, for each candidate rule, how many rows of each class it matches."""
    positive_hashes = _hash_values(positives)
    negative_hashes = _hash_values(negatives)
    hashes, counts = np.unique(negative_hashes, return_counts=True)
    mode = hashes[counts.argmax()]
    mode_fraction = counts.max() / len(negatives)
    positives_at_mode = int(np.sum(positive_hashes == mode))
    hashes, counts = np.unique(positive_hashes, return_counts=True)
    for index in np.flatnonzero(counts >= MIN_RECALL * len(positives)):
        # The positives that a leak misses resemble the negatives, unlike a strong feature's.
        if positives_at_mode + 2 >= 0.5 * mode_fraction * (len(positives) - counts[index]):
            yield counts[index], int(np.sum(negative_hashes == hashes[index]))
    if positives.dtype.is_nested():
        yield _count_nonempty(positives), _count_nonempty(negatives)
        return
    yield len(positives) - positives_at_mode, int(np.sum(negative_hashes != mode))
    if positives.dtype.is_numeric():
        positive_values = positives.cast(pl.Float64).drop_nulls().to_numpy()
        negative_values = negatives.cast(pl.Float64).drop_nulls().to_numpy()
        if len(negative_values) >= MIN_NEGATIVE_ROWS:
            yield from _count_detached_tails(positive_values, np.sort(negative_values))
            yield from _count_detached_tails(-positive_values, np.sort(-negative_values))


def _count_detached_tails(
    positives: np.ndarray, sorted_negatives: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Yield the counts above high thresholds, where the positives below resemble the negatives.

    A strong legitimate feature also fills the upper tail with positives, but gradually: the top
    decile below the threshold then holds most of the others.
    """
    top_decile = sorted_negatives[int(0.9 * len(sorted_negatives))]
    for quantile in (0.99, 0.997, 1.0):
        threshold = sorted_negatives[int(quantile * (len(sorted_negatives) - 1))]
        below = positives[positives <= threshold]
        if np.sum(below > top_decile) <= 0.2 * len(below):
            yield len(positives) - len(below), np.sum(sorted_negatives > threshold)


def _hash_values(column: pl.Series) -> np.ndarray:
    return (column.explode() if column.dtype.is_nested() else column).hash().to_numpy()


def _count_nonempty(tags: pl.Series) -> int:
    return int((tags.cast(pl.List(pl.String)).list.len() > 0).sum())
