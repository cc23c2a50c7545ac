"""The page of the model suite."""

import functools
from typing import TYPE_CHECKING

import polars as pl

from rtbsim._core.validation import validate_choice
from rtbsim.report import style
from rtbsim.report.accuracy import with_margins
from rtbsim.report.model import Page
from rtbsim.studies.model_benchmark.candidates import BASELINE
from rtbsim.studies.model_benchmark.suite import WORLD_METRICS, ModelSuite
from rtbsim.studies.model_benchmark.worlds import WORLDS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHARE_TITLE = "Share of the best attainable profit"
_GAIN_TITLE = "Gain over CE"
_CALIBRATION_TITLE = "Calibration"
_ROI_TITLE = "ROI beside CE at the same spend"
_CAPTIONS = {
    "Models": "share is the expected profit after the first day over that of a bidder that knows "
    "the truth given the features, averaged over the worlds, with its 95% interval. gain is "
    "relative to CE's share, and gap_closed is the fraction of CE's shortfall that is removed. "
    "The whole_run columns include the first day.",
    _SHARE_TITLE: "Means over the replications.",
    _GAIN_TITLE: "Paired differences in share, relative to CE's share. ± is the half-width of a "
    "95% interval, without a correction for the number of comparisons.",
    _CALIBRATION_TITLE: "Mean pCTR over mean true CTR, on all requests of the last day.",
    _ROI_TITLE: "Lower bids raise any model's ROI. control_roi is that of CE's bids times the "
    "factor that gives the model's spend, so only roi_over_control is due to the model.",
}


def create_page(suite: ModelSuite) -> Page:
    """Return the page of a model suite."""
    others = suite.worlds.filter(pl.col("model") != BASELINE)
    tables = {
        "Models": suite.summary,
        _SHARE_TITLE: _pivot_models(suite.worlds, "share"),
        _CALIBRATION_TITLE: _pivot_models(suite.worlds, "calibration"),
    }
    names = suite.rows["world"].unique(maintain_order=True)
    details = {}
    if len(others):
        gains = others.filter(measure="gain").with_columns(measure="model")
        tables[_GAIN_TITLE] = with_margins(gains, "world")
        roi = others.filter(pl.col("measure").str.contains("roi"))
        details[_ROI_TITLE] = with_margins(roi, ["world", "model"]).drop("roi ±", "control_roi ±")
    details |= {
        "Worlds": names.to_frame().with_columns(
            description=pl.Series([WORLDS[name].description for name in names])
        ),
        "Intervals over all worlds": suite.overall,
        "Intervals": suite.worlds,
        "Runs": suite.rows,
    }
    figures = {
        "Share by world": functools.partial(plot_worlds, suite),
        "Calibration by world": functools.partial(plot_worlds, suite, measure="calibration"),
    }
    captions = {title: text for title, text in _CAPTIONS.items() if title in tables | details}
    conclusions = [_describe_model(suite, name) for name in suite.summary["model"]]
    return Page(
        "Model suite", conclusions, tables, dict(figures), details, list(suite.notes), captions
    )


def plot_worlds(suite: ModelSuite, ax: Axes | None = None, measure: str = "share") -> Axes:
    """Plot each model's mean `measure` in each world, with its 95% interval."""
    rows = suite.worlds.filter(measure=validate_choice("measure", measure, *WORLD_METRICS))
    model_count = rows["model"].n_unique()
    ax = style.axes(ax, _SHARE_TITLE.lower() if measure == "share" else measure)
    names = rows["world"].unique(maintain_order=True).to_list()
    positions = style.label_rows(ax, names, 0.12 + 0.07 * model_count)
    if measure in ("share", "whole_run_share", "calibration"):
        ax.axvline(1, color=style.GREY, linewidth=1)
    for index, ((name,), group) in enumerate(rows.group_by("model", maintain_order=True)):
        mean, low, high = (style.convert_to_floats(group[key]) for key in ("mean", "low", "high"))
        y = positions + 0.7 * ((index + 0.5) / model_count - 0.5)
        color = style.series(index)["color"]
        marker = style.MARKERS[index % len(style.MARKERS)]
        ax.hlines(y, low, high, color=color, linewidth=1)
        ax.plot(mean, y, marker, color=color, markersize=4, label=style.label(name))
    style.add_legend(ax)
    return ax


def _pivot_models(intervals: pl.DataFrame, measure: str) -> pl.DataFrame:
    return intervals.filter(measure=measure).pivot("model", index="world", values="mean")


def _describe_model(suite: ModelSuite, name: str) -> str:
    row = suite.summary.row(by_predicate=pl.col("model") == name, named=True)
    if row["share"] is None:
        return f"{name} has no share, as the best attainable bidder makes no profit."
    text = f"{name} earns {row['share']:.1%} of the best attainable profit"
    if row["low"] is None:
        return f"{text}; one replication gives no interval."
    text += f" (95% interval {row['low']:.1%} to {row['high']:.1%})"
    if name == BASELINE:
        return f"{text}."
    if row["gap_closed"] is not None:
        text += f", and closes {row['gap_closed']:.0%} of CE's gap"
    gains = suite.worlds.filter(model=name, measure="gain")
    better_worlds, worse_worlds = (
        "; ".join(gains.filter(is_significant)["world"]) or "none"
        for is_significant in (pl.col("low") > 0, pl.col("high") < 0)
    )
    return f"{text}. Above CE in: {better_worlds}. Below CE in: {worse_worlds}."
