"""The plots of a single run. Each takes and returns matplotlib axes.

`bidders` names those to show. By default the plots over time name the seven most profitable and
draw the rest in grey, and those with a row a bidder show the first 20 and the last 10.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from rtbsim._core.validation import validate_type
from rtbsim.errors import InputError
from rtbsim.report import style
from rtbsim.report.run_ranking import CONFIDENCE_LEVEL, compute_ranking, get_ranking_metric
from rtbsim.results.aggregation import LOSS_REASONS
from rtbsim.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BidderNames = Sequence[str] | None
MAX_NAMED_BIDDERS = len(style.COLORS)
FIRST_ROW_COUNT = 20
LAST_ROW_COUNT = 10
MIN_CLICKS = 10
MIN_WINS = 100
"""Ratios from fewer are mostly noise, and would set the scale of their plot."""
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
_HATCHES = ("", "\\\\\\", "...", "xxx", "///", "|||", "---", "")


def plot_spend(result: Result, ax: Axes | None = None, *, bidders: BidderNames = None) -> Axes:
    """Each bidder's spend so far, with its plan dotted."""
    chart = _TimeSeriesChart(result, ax, bidders, "Spend so far")
    chart.draw_lines(pl.col("spend").cum_sum(), is_cumulative=True)
    plans = chart.compute_values(pl.col("planned_spend").fill_null(0).cum_sum())
    planned = [(i, plan) for i, plan in enumerate(plans[: chart.named_count]) if plan[-1] > 0]
    for i, plan in planned:
        chart.ax.plot(chart.bounds, [0, *plan], ":", color=style.series(i)["color"], linewidth=1)
    if planned:
        chart.ax.plot([], [], ":", color=style.GREY, label="plan")
    return chart.finish_axes()


def plot_pacing(result: Result, ax: Axes | None = None, *, bidders: BidderNames = None) -> Axes:
    """How far spend so far is ahead of the plan, as a share of the whole plan."""
    chart = _TimeSeriesChart(result, ax, bidders, "Spend ahead of plan (% of whole plan)")
    plan = pl.col("planned_spend").fill_null(0)
    chart.draw_lines(100 * (pl.col("spend") - plan).cum_sum() / plan.sum(), is_cumulative=True)
    return chart.finish_axes("No bidder had a budget.", reference=0)


def plot_prices(result: Result, ax: Axes | None = None, *, bidders: BidderNames = None) -> Axes:
    """What each bidder, and the outside demand, paid for 1,000 impressions."""
    chart = _TimeSeriesChart(result, ax, bidders, "Price paid (CPM)")
    chart.draw_lines(pl.col("cpm"))
    outside = 1000 * result.exchange["outside_revenue"] / result.exchange["outside_impressions"]
    if outside.is_finite().any():
        chart.draw_line(outside.to_numpy(), color=style.GREY, linestyle=":", label="outside demand")
    chart.ax.set_ylim(0, 1.04 * chart.ax.get_ylim()[1])
    return chart.finish_axes("Nothing was sold.")


def plot_calibration(
    result: Result, ax: Axes | None = None, *, bidders: BidderNames = None
) -> Axes:
    """Mean pCTR over mean true CTR, on all requests, for the bidders that learn."""
    chart = _TimeSeriesChart(result, ax, bidders, "Mean pCTR / mean true CTR")
    if "mean_pctr" in result.timeline:
        chart.draw_lines(pl.col("mean_pctr") / pl.col("mean_true_ctr"))
    return chart.finish_axes("This needs the true CTR, and a bidder that learns.", reference=1)


def plot_win_calibration(
    result: Result, ax: Axes | None = None, *, bidders: BidderNames = None
) -> Axes:
    """Predicted over expected clicks on wins. A log has only real clicks: those accumulate."""
    validate_type("result", result, Result)
    predicted = pl.col("predicted_clicks")
    clicks = pl.col("clicks").cum_sum()
    if "expected_clicks" in result.timeline:
        chart = _TimeSeriesChart(result, ax, bidders, "Predicted / expected clicks")
        has_enough_wins = pl.col("impressions") >= MIN_WINS
        chart.draw_lines(pl.when(has_enough_wins).then(predicted / pl.col("expected_clicks")))
        return chart.finish_axes(
            f"No bidder won {MIN_WINS} impressions in an interval.", reference=1
        )
    chart = _TimeSeriesChart(result, ax, bidders, "Predicted / realised clicks so far")
    chart.draw_lines(pl.when(clicks >= MIN_CLICKS).then(predicted.cum_sum() / clicks), at_end=True)
    return chart.finish_axes(f"No bidder had {MIN_CLICKS} clicks.", reference=1)


def plot_multipliers(
    result: Result, ax: Axes | None = None, *, bidders: BidderNames = None
) -> Axes:
    """The factor that each pacer put on bids, at the end of each interval."""
    chart = _TimeSeriesChart(result, ax, bidders, "Bid multiplier")
    chart.draw_lines(pl.when(pl.col("requests") > 0).then("multiplier"), at_end=True)
    chart.ax.set_ylim(0, 1.04 * chart.ax.get_ylim()[1])
    return chart.finish_axes("No bidder met a request.")


def plot_profit(result: Result, ax: Axes | None = None, *, bidders: BidderNames = None) -> Axes:
    """Profit with the interval that click noise allows, and expected profit where it is known."""
    table = _select_rows(result, bidders)
    if table.is_empty():
        return style.show_message(style.axes(ax), "There were no bidders.")
    profit, low, high = table["profit", "low", "high"]
    ax = style.plot_intervals(table["label"].to_list(), profit, low, high, ax, xlabel="Profit")
    ax.lines[-1].set_label(f"realised, with {CONFIDENCE_LEVEL:.0%}\nfor click noise")
    if get_ranking_metric(result) == "expected_profit":
        expected = table["expected_profit"].to_numpy()
        artist_style: dict[str, Any] = {
            "color": style.COLORS[1],
            "fillstyle": "none",
            "markersize": 8,
        }
        ax.plot(expected, np.arange(len(table)), "D", label="expected", **artist_style)
    style.add_legend(ax)
    return ax


def plot_losses(result: Result, ax: Axes | None = None, *, bidders: BidderNames = None) -> Axes:
    """The outcome of each bidder's requests: won, or the reason for the loss."""
    return draw_outcomes(_select_rows(result, bidders), ax)


def draw_outcomes(table: pl.DataFrame, ax: Axes | None) -> Axes:
    """`plot_losses` for rows of summaries, each with a `label`."""
    ax = style.axes(ax, "Share of requests (%)")
    if not table["requests"].sum():
        return style.show_message(ax, "No bidder met a request.")
    positions = style.label_rows(ax, table["label"].to_list())
    left = np.zeros(len(table))
    outcomes = ("impressions", *LOSS_REASONS[1:-1][::-1], LOSS_REASONS[0], LOSS_REASONS[-1])
    for name, color, hatch in zip(outcomes, (*style.COLORS, "#cccccc"), _HATCHES, strict=True):
        percentage = np.nan_to_num((100 * table[name] / table["requests"]).to_numpy())
        if percentage.any():
            text = "won" if name == "impressions" else name.replace("_", " ")
            artist_style: dict[str, Any] = {"color": color, "hatch": hatch, "edgecolor": "white"}
            ax.barh(positions, percentage, 0.75, left, label=text, linewidth=0, **artist_style)
            left = left + percentage
    ax.set_xlim(0, 100)
    style.add_legend(ax)
    return ax


def _select_bidders(result: Result, bidders: BidderNames) -> pl.DataFrame:
    validate_type("result", result, Result)
    table = compute_ranking(result)
    if bidders is None:
        return table
    names = [bidders] if isinstance(bidders, str) else list(bidders)
    index_by_name = {name: i for i, name in enumerate(table["bidder"])}
    if unknown_names := [name for name in names if name not in index_by_name]:
        raise InputError(
            f"bidders includes {unknown_names[0]!r}, but the result has no such bidder"
        )
    return table[[index_by_name[name] for name in dict.fromkeys(names)]] if names else table.clear()


def _select_rows(result: Result, bidders: BidderNames) -> pl.DataFrame:
    table = _select_bidders(result, bidders)
    if bidders is not None or (omitted_count := len(table) - FIRST_ROW_COUNT - LAST_ROW_COUNT) <= 1:
        return table
    gap = table.clear(1).with_columns(label=pl.lit(f"… {omitted_count:,} more …"))
    return pl.concat([table.head(FIRST_ROW_COUNT), gap, table.tail(LAST_ROW_COUNT)])


def _find_isolated_points(y: np.ndarray) -> np.ndarray:
    """The points between two gaps, which no line shows."""
    is_finite = np.pad(np.isfinite(y), 1)
    return is_finite[1:-1] & ~is_finite[:-2] & ~is_finite[2:]


class _TimeSeriesChart:
    """Lines over time, in which a bidder has the same style on every plot."""

    def __init__(self, result: Result, ax: Axes | None, bidders: BidderNames, ylabel: str) -> None:
        self.table = _select_bidders(result, bidders)
        self._timeline = result.timeline
        self.named_count = MAX_NAMED_BIDDERS if bidders is None else len(self.table)
        bounds = np.append(result.exchange["time"].to_numpy(), result.exchange["end"][-1])
        unit, length = next((u for u in _UNITS if bounds[-1] >= 3 * u[1]), _UNITS[-1])
        self.bounds = bounds / length
        self.ax = style.axes(ax, f"Time ({unit})", ylabel)
        self._midpoints = (self.bounds[1:] + self.bounds[:-1]) / 2
        self._has_data = False

    def compute_values(self, value: pl.Expr) -> np.ndarray:
        """Bidders × intervals."""
        lists = dict(self._timeline.group_by("bidder").agg(value.alias("value")).iter_rows())
        values = np.array([lists[name] for name in self.table["bidder"]], float)
        return style.convert_to_floats(values).reshape(len(self.table), len(self._midpoints))

    def draw_lines(self, value: pl.Expr, is_cumulative: bool = False, at_end: bool = False) -> None:
        """Draw a line per bidder: from 0 if `is_cumulative`, else at midpoints or `at_end`."""
        from matplotlib.collections import LineCollection

        values = self.compute_values(value)
        x = self.bounds[1:] if at_end else self._midpoints
        if is_cumulative:
            values = np.column_stack([0 * values[:, 0], values])
            x = self.bounds
        for i, name in enumerate(style.format_labels(self.table["label"][: self.named_count])):
            self.draw_line(values[i], x, label=name, **style.series(i))
        if unnamed_lines := [
            np.column_stack([x, y]) for y in values[self.named_count :] if np.isfinite(y).any()
        ]:
            name = f"{len(unnamed_lines):,} more"
            collection = LineCollection(
                unnamed_lines, colors="#c4c4c4", linewidths=0.6, zorder=1, label=name
            )
            self.ax.add_collection(collection)
            isolated = np.concatenate(
                [points[_find_isolated_points(points[:, 1])] for points in unnamed_lines]
            )
            self.ax.plot(*isolated.T, ".", color="#c4c4c4", markersize=2, zorder=1)
            self.ax.autoscale_view()
            self._has_data = True

    def draw_line(self, y: np.ndarray, x: np.ndarray | None = None, **artist_style: Any) -> None:
        """Draw `y` against `x`, by default the midpoints, with a dot on each isolated point."""
        if np.isfinite(y).any():
            isolated = _find_isolated_points(y)
            marker_style: dict[str, Any] = (
                {"marker": ".", "markevery": isolated} if isolated.any() else {}
            )
            self.ax.plot(
                self._midpoints if x is None else x,
                y,
                linewidth=1.4,
                **marker_style,
                **artist_style,
            )
            self._has_data = True

    def finish_axes(
        self, empty_message: str = "There were no bidders.", reference: float | None = None
    ) -> Axes:
        """Return the finished axes, which show `empty_message` if nothing was drawn."""
        if not self._has_data:
            return style.show_message(self.ax, empty_message)
        if reference is not None:
            self.ax.axhline(reference, color=style.GREY, linewidth=1, zorder=1.5)
        self.ax.set_xlim(self.bounds[0], self.bounds[-1])
        style.add_legend(self.ax)
        return self.ax
