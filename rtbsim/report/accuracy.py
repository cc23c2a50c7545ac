"""The page of a study that scores pCTR models on slices of a test set."""

from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from rtbsim._core.validation import validate_choice
from rtbsim.report import style
from rtbsim.report.model import Page
from rtbsim.studies.accuracy import BASELINE, Accuracy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABELS = {
    "log_loss": "log loss",
    "auc": "AUC",
    "relative_log_loss": "relative log loss",
    "relative_auc": "relative AUC",
    "calibration": "mean pCTR / CTR",
}


def plot_lines(
    summary: pl.DataFrame, x: str, ax: Axes | None = None, xlabel: str = "", ylabel: str = ""
) -> Axes:
    """A line for each `model` of `summary`: its `mean` along `x`, between `low` and `high`."""
    ax = style.axes(ax, xlabel, ylabel)
    for index, ((name,), line) in enumerate(summary.group_by("model", maintain_order=True)):
        style.plot_band(
            line[x], line["mean"], line["low"], line["high"], ax, name=name, index=index
        )
    return ax


def plot_scores(
    result: Accuracy, ax: Axes | None = None, measure: str = "relative_log_loss"
) -> Axes:
    """One measure by quantile, with its 95% interval."""
    validate_choice("measure", measure, *_LABELS)
    unit = ", % better than Naive" * measure.startswith("relative")
    summary = result.summary.filter(measure=measure)
    return plot_lines(summary, "quantile", ax, result.slicing, _LABELS[measure] + unit)


def with_margins(summary: pl.DataFrame, index: str | list[str]) -> pl.DataFrame:
    """A column for each measure of `summary`, and after it the half-width of its interval."""
    margins = summary.with_columns(
        measure=pl.col("measure") + " ±", mean=pl.col("high") - pl.col("mean")
    )
    both = pl.concat([summary.with_row_index(), margins.with_row_index()])
    return both.sort("index", maintain_order=True).pivot("measure", index=index, values="mean")


def create_page(result: Accuracy) -> Page:
    """Return the page of an accuracy study."""
    summary = result.summary
    first = summary["quantile"][0]
    slices = {"All rows": 100, f"The first {first}%": first}
    summary_by_slice = {
        title: summary.filter(quantile=quantile) for title, quantile in slices.items()
    }
    return Page(
        result.title,
        [
            _describe_significance(title, slice_summary)
            for title, slice_summary in summary_by_slice.items()
        ],
        {
            title: with_margins(slice_summary, "model").drop("log_loss ±", "auc ±")
            for title, slice_summary in summary_by_slice.items()
        },
        {
            f"By quantile: {label}": partial(plot_scores, result, measure=measure)
            for measure, label in _LABELS.items()
        },
        {"Intervals": summary, "Replications": result.rows},
        captions={f"The first {first}%": f"Slices are by {result.slicing}."},
    )


def _describe_significance(title: str, summary: pl.DataFrame) -> str:
    gains = summary.filter(pl.col("model") != BASELINE, measure="relative_log_loss")
    better, worse = (
        "; ".join(gains.filter(is_significant)["model"]) or "none"
        for is_significant in (pl.col("low") > 0, pl.col("high") < 0)
    )
    return f"{title}, by 95% intervals of log loss. Better than Naive: {better}. Worse: {worse}."
