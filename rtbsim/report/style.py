"""The style that all plots share. Nothing here touches pyplot, its backend or its settings."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from rtbsim.errors import InputError
from rtbsim.report.labels import format_labels as format_labels
from rtbsim.report.labels import label as label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from numpy.typing import ArrayLike

    from rtbsim.report.figure import Canvas

# Okabe and Ito's colours for colour-blind readers, without yellow, which is faint on white.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#767676"
LINES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")


def axes(ax: Axes | None = None, xlabel: str = "", ylabel: str = "") -> Axes:
    """`ax`, or the axes of a new figure, in the shared style."""
    from matplotlib.axes import Axes

    if ax is None:
        from rtbsim.report.figure import Canvas

        ax = Canvas().add_subplot()
    elif not isinstance(ax, Axes):
        raise InputError(f"ax must be matplotlib axes or None, not {ax!r:.80}")
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="#e4e4e4", linewidth=0.6)
    ax.set_axisbelow(True)
    if xlabel:
        ax.set_xlabel(label(xlabel, 100))
    if ylabel:
        ax.set_ylabel(label(ylabel, 60))
    return ax


def series(index: int) -> dict[str, Any]:
    """The colour and line style of the `index`th line: the first 28 all differ."""
    return {"color": COLORS[index % len(COLORS)], "linestyle": LINES[index % len(LINES)]}


def draw_figure(draw: Callable[[Axes], object]) -> Canvas:
    """Return a new figure in the shared style, on whose axes `draw` has drawn."""
    ax = axes()
    draw(ax)
    return cast("Canvas", ax.figure)


def add_legend(ax: Axes, title: str = "") -> None:
    """A legend beside the plot, where it hides no data."""
    if count := len(ax.get_legend_handles_labels()[0]):
        ax.legend(
            loc="upper left",
            bbox_to_anchor=(1.01, 1),
            frameon=False,
            fontsize="small",
            handlelength=3,
            ncols=1 + (count - 1) // 18,
            alignment="left",
            title=label(title, 40) or None,
            title_fontsize="small",
        )


def show_message(ax: Axes, text: str) -> Axes:
    """Show `text`, the reason that there is nothing to plot, on empty axes."""
    ax.text(0.5, 0.5, label(text, 100), ha="center", color=GREY, transform=ax.transAxes)
    ax.set_axis_off()
    set_figure_height(ax, 0.8)
    return ax


def label_rows(ax: Axes, names: Sequence[object], row_height_inches: float = 0.22) -> np.ndarray:
    """Name a row for each of `names`, from the top down, and return their positions."""
    positions = np.arange(len(names))
    ax.set_yticks(
        positions, format_labels(names, 36), fontsize="small" if len(names) > 15 else None
    )
    ax.set_ylim(max(len(names), 1) - 0.4, -0.6)
    ax.grid(False, axis="y")
    set_figure_height(ax, min(max(2.2, 1.2 + row_height_inches * len(names)), 60))
    return positions


def plot_intervals(
    names: Iterable[object],
    estimate: ArrayLike,
    low: ArrayLike | None = None,
    high: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    xlabel: str = "",
    reference: float | None = None,
) -> Axes:
    """A row for each name: a dot at its estimate, on a line from `low` to `high`."""
    names = list(names)
    _validate_series(len(names), "names", estimate=estimate, low=low, high=high)
    ax = axes(ax, xlabel)
    positions = label_rows(ax, names)
    if reference is not None:
        ax.axvline(reference, color=GREY, linewidth=1)
    if low is not None and high is not None:
        ax.hlines(
            positions, convert_to_floats(low), convert_to_floats(high), color=COLORS[0], linewidth=2
        )
    ax.plot(convert_to_floats(estimate), positions, "o", color=COLORS[0])
    return ax


def plot_band(
    x: ArrayLike,
    y: ArrayLike,
    low: ArrayLike | None = None,
    high: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    name: object = None,
    index: int = 0,
    xlabel: str = "",
    ylabel: str = "",
) -> Axes:
    """The `index`th line of a plot, in a band from `low` to `high`. A `name` joins the legend."""
    _validate_series(np.size(x), "x", y=y, low=low, high=high)
    ax = axes(ax, xlabel, ylabel)
    line_style = series(index)
    if low is not None and high is not None:
        ax.fill_between(
            x,
            convert_to_floats(low),
            convert_to_floats(high),
            color=line_style["color"],
            alpha=0.15,
            lw=0,
        )
    marker = MARKERS[index % len(MARKERS)] if np.size(x) <= 25 else None
    text = None if name is None else label(name)
    ax.plot(x, convert_to_floats(y), marker=marker, markersize=4, label=text, **line_style)
    add_legend(ax)
    return ax


def convert_to_floats(values: ArrayLike) -> np.ndarray:
    """Missing and infinite values become gaps."""
    numbers = np.asarray(values, dtype=float)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _validate_series(length: int, length_source: str, **series_by_name: ArrayLike | None) -> None:
    if (series_by_name["low"] is None) != (series_by_name["high"] is None):
        raise InputError("low and high must be given together")
    for name, values in series_by_name.items():
        if values is not None and (size := convert_to_floats(values).size) != length:
            raise InputError(f"{name} has {size} values, but {length_source} has {length}")


def set_figure_height(ax: Axes, height: float) -> None:
    """Set the figure's height in inches, unless it is the user's own or holds other plots."""
    from rtbsim.report.figure import Canvas

    if isinstance(ax.figure, Canvas) and len(ax.figure.axes) == 1:
        ax.figure.set_figheight(height)
