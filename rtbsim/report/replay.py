"""The page of a replay."""

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from rtbsim._core.validation import validate_choice
from rtbsim.columns import feature_names
from rtbsim.report import plots, style
from rtbsim.report.formatting import format_value
from rtbsim.report.model import Page
from rtbsim.studies.offline.log_replay import Replay
from rtbsim.studies.offline.log_split import MIN_RELIABLE_CLICK_COUNT

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_HEADLINE = {"profit": "Profit", "roi": "ROI", "auc": "AUC"}


def create_page(replay: Replay) -> Page:
    """Return the page of a replay."""
    headline = replay.summary.select("model").with_columns(
        pl.Series(
            m,
            [
                _format_estimate(*row)
                for row in _select_metric(replay.intervals, m, "mean")[:, 1:].rows()
            ],
        )
        for m in _HEADLINE
    )
    figures = {name: partial(plot_measure, replay, measure=m) for m, name in _HEADLINE.items()}
    if len(replay.results) > 1:
        figures["Profit against the baseline"] = partial(plot_difference, replay)
    figures |= {
        "Spend": partial(plot_spend, replay),
        "Prices": partial(plot_measure, replay, measure="cpm"),
        "Calibration on wins": partial(plot_calibration, replay),
        "Why bids lost": partial(plot_losses, replay),
    }
    return Page(
        "Replay",
        list(_create_conclusions(replay)),
        {"Measures": replay.summary, "With 95% intervals": headline},
        dict(figures),
        {"Intervals": replay.intervals, "Paired differences": replay.differences},
        replay.warnings,
        {
            "Measures": "Money is in the log's currency. The win rate is of all requests.",
            "With 95% intervals": "From a block bootstrap of the replayed rows, with the fitted "
            "models and their bids held fixed. Paired differences are more precise.",
            "Calibration on wins": "Below 1 a model's wins brought more clicks than it predicted. "
            "The 95% interval is for click noise alone. In a down-sampled log, a few heavy rows "
            "can move the ratio further.",
        },
    )


def plot_measure(replay: Replay, ax: Axes | None = None, measure: str = "profit") -> Axes:
    """Each model's `measure`, with its 95% interval."""
    _validate_measure(replay, measure)
    label = (_HEADLINE | {"cpm": "Price paid (CPM)"}).get(measure, measure)
    names, mean, low, high = _select_metric(replay.intervals, measure, "mean")
    return style.plot_intervals(list(names), mean, low, high, ax, xlabel=label)


def plot_difference(replay: Replay, ax: Axes | None = None, measure: str = "profit") -> Axes:
    """Each model's paired difference from the baseline."""
    _validate_measure(replay, measure)
    label = f"{measure} minus that of {replay.baseline}"
    names, difference, low, high = _select_metric(replay.differences, measure, "difference")
    return style.plot_intervals(list(names), difference, low, high, ax, xlabel=label, reference=0)


def plot_spend(replay: Replay, ax: Axes | None = None) -> Axes:
    """Each model's spend so far, against the even plan."""
    ax = style.axes(ax, "rows replayed", "spend so far")
    for i, (name, result) in enumerate(replay.results.items()):
        ends = result.timeline["end"]
        spend = result.timeline["spend"].cum_sum()
        style.plot_band(ends, spend, ax=ax, name=name, index=i)
    if replay.budget < math.inf:
        rows = replay.facts["test"]["rows"]
        ax.plot([0, rows], [0, replay.budget], ":", color=style.GREY, label="budget")
    style.add_legend(ax)
    return ax


def plot_calibration(replay: Replay, ax: Axes | None = None) -> Axes:
    """Predicted over realised clicks on each model's wins, from the tenth click."""
    runs = _concatenate_summaries(replay)
    test = replay.facts["test"]
    clicks = style.convert_to_floats(runs["clicks"])
    click_row_count = (
        clicks * test["clicks"] / (test["weighted_clicks"] or 1)
    )  # as rows, not by weight
    click_row_count = np.where(click_row_count >= plots.MIN_CLICKS, click_row_count, np.nan)
    if np.isnan(click_row_count).all():
        return style.show_message(style.axes(ax), f"No model won {plots.MIN_CLICKS} clicks.")
    ratio = style.convert_to_floats(runs["predicted_clicks"]) / np.where(
        np.isnan(click_row_count), np.nan, clicks
    )
    interval_factor = np.exp(1.96 / np.sqrt(click_row_count))
    return style.plot_intervals(
        list(replay.results),
        ratio,
        ratio / interval_factor,
        ratio * interval_factor,
        ax,
        xlabel="predicted / realised clicks",
        reference=1,
    )


def plot_losses(replay: Replay, ax: Axes | None = None) -> Axes:
    """The outcome of the replayed rows for each model: won, or the reason for the loss."""
    return plots.draw_outcomes(_concatenate_summaries(replay).with_columns(label="bidder"), ax)


def _validate_measure(replay: Replay, measure: str) -> None:
    validate_choice("measure", measure, *replay.intervals["measure"].unique(maintain_order=True))


def _concatenate_summaries(replay: Replay) -> pl.DataFrame:
    return pl.concat(result.summary for result in replay.results.values())


def _select_metric(table: pl.DataFrame, measure: str, estimate: str) -> pl.DataFrame:
    return table.filter(measure=measure).select("model", estimate, "low", "high")


def _format_estimate(
    estimate: float | None, low: float | None, high: float | None, sign: str = ""
) -> str:
    prefix = sign if estimate is not None and estimate > 0 else ""
    return (
        prefix
        + format_value(estimate)
        + ("" if low is None else f" ({format_value(low)} to {format_value(high)})")
    )


def _create_conclusions(replay: Replay) -> Iterator[str]:
    train = replay.facts["train"]
    test = replay.facts["test"]
    if test["clicks"] < MIN_RELIABLE_CLICK_COUNT:
        yield (
            f"Clicks in the replayed rows: only {test['clicks']}. That is too few to rank the "
            "models, or to trust an interval: use a longer log."
        )
    else:
        best = replay.intervals.filter(measure="profit").sort("mean", maintain_order=True)[-1]
        name, _, *profit = best.row(0)
        conclusion = (
            "made the most profit" if profit[0] > 0 else "did best, but no model made a profit"
        )
        yield f"{name} {conclusion}: {_format_estimate(*profit)}."
        yield from _describe_differences(replay)
    if not feature_names(replay.train):
        yield "The log has no features, so each fitted model predicts one CTR for all rows."
    budget = (
        "no budget" if replay.budget == math.inf else f"a budget of {format_value(replay.budget)}"
    )
    yield (
        f"Trained on {train['rows']:,} rows ({train['clicks']:,} clicked). Replayed "
        f"{test['rows']:,} ({test['clicks']:,} clicked, logged cost "
        f"{format_value(test['spend'])}) with "
        f"{budget} and a click worth {format_value(replay.value)}."
    )


def _describe_differences(replay: Replay) -> Iterator[str]:
    for measure, label in _HEADLINE.items():
        differences = replay.differences.filter(measure=measure)
        significant = differences.filter("significant").select("model", "difference", "low", "high")
        parts = [
            f"{name} {_format_estimate(difference, low, high, '+')}"
            for name, difference, low, high in significant.rows()
        ]
        if insignificant_models := differences.filter(~pl.col("significant"))["model"].to_list():
            parts.append(f"no difference found for {', '.join(insignificant_models)}")
        if parts:
            yield f"{label} against {replay.baseline}, paired: {'; '.join(parts)}."
