"""The plots that explain a study's ranking: spend, prices, calibration and why bids lost.

Each takes a summary with `label, measure, mean, low, high`, its groups in the order to show.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from rtbsim.report import plots, style
from rtbsim.report.model import Page
from rtbsim.studies.replication.delivery_metrics import COUNTS

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_plan(summary: pl.DataFrame, ax: Axes | None = None) -> Axes:
    """Spend over the plan, at the end of the run and midway."""
    ax = _plot_measure(summary, "spend_over_plan", ax, "Spend / planned spend", 1)
    ax.lines[-1].set_label("at the end")
    midway = style.convert_to_floats(summary.filter(measure="midway_over_plan")["mean"])
    marker_style: dict[str, Any] = {"color": style.COLORS[1], "fillstyle": "none", "markersize": 8}
    ax.plot(midway, np.arange(len(midway)), "D", label="midway", **marker_style)
    style.add_legend(ax)
    return ax


def plot_prices(summary: pl.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot the CPM paid by each group of `summary`, on `ax` or new axes."""
    return _plot_measure(summary, "cpm", ax, "Price paid (CPM)")


def plot_calibration(summary: pl.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot predicted over actual clicks on wins for each group of `summary`, on `ax`."""
    return _plot_measure(summary, "calibration", ax, "Predicted clicks / clicks, on wins", 1)


def plot_losses(summary: pl.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot the outcomes of the requests of each group of `summary`, on `ax` or new axes."""
    means = {name: summary.filter(measure=name)["mean"] for name in ("impressions", *COUNTS)}
    names = summary.filter(measure="requests")["label"]
    return plots.draw_outcomes(pl.DataFrame({"label": names, **means}), ax)


_FIGURES = {
    "Spend against plan": (
        "spend_over_plan",
        plot_plan,
        "Above 1 midway, the budget was spent early. Below 1 at the end, some was left.",
    ),
    "Prices": ("cpm", plot_prices, "The mean paid, over all the slots won."),
    "Calibration on wins": (
        "calibration",
        plot_calibration,
        "Below 1 the wins bring more clicks than the model predicts. Clicks are expected ones "
        "where the truth is known.",
    ),
    "Why bids lost": ("requests", plot_losses, "Every request met, by outcome."),
}


def add_figures(page: Page, summary: pl.DataFrame, suffix: str = "") -> None:
    """Add those plots for which `summary` has values."""
    for title, (measure, plot, caption) in _FIGURES.items():
        if summary.filter(measure=measure)["mean"].count():
            page.figures[title + suffix] = partial(plot, summary)
            page.captions[title + suffix] = caption


def _plot_measure(
    summary: pl.DataFrame,
    measure: str,
    ax: Axes | None,
    xlabel: str,
    reference: float | None = None,
) -> Axes:
    names, mean, low, high = summary.filter(measure=measure)["label", "mean", "low", "high"]
    return style.plot_intervals(
        names.to_list(), mean, low, high, ax, xlabel=xlabel, reference=reference
    )
