"""Pages and plots for the pacing suite and the ship check."""

import functools
from typing import TYPE_CHECKING

import polars as pl

from rtbsim._core.validation import validate_choice
from rtbsim.report import conduct, style
from rtbsim.report.model import Page
from rtbsim.stats.intervals import summarise
from rtbsim.studies.pacing_benchmark.suite import DELIVERY_METRICS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from rtbsim.studies import PacingSuite, ShipCheck

_FAILURE_TEMPLATES = {
    "loss": "lost {:.1%} of the optimum against the baseline",
    "underspend": "left {:.1%} more of the budget unspent than the baseline",
    "overspend": "overspent by {:.1%} without budget enforcement",
    "violation": "exceeded its cost limit by {:.1%}",
}


def create_suite_page(suite: PacingSuite) -> Page:
    """Return the page of a pacing suite."""
    summary = suite.summary
    names = suite.rows["case"].unique(maintain_order=True)
    measures = summary.drop("share", "low", "high", "tied_for_best", "worst", "worst_case")
    figures = {"Share of the optimum": plot_shares, "Regret by case": plot_cases}
    page = Page(
        "Pacing suite",
        _create_suite_conclusions(suite),
        {
            "Pacers": summary[:, :7],
            "Measures": measures if suite.setting.goal.limited else measures.drop("violation"),
            "Cases": _pivot_shares_by_case(suite),
        },
        {title: functools.partial(plot, suite) for title, plot in figures.items()},
        {"Differences": suite.differences(), "Intervals": suite.cases, "Runs": suite.rows},
        list(suite.notes),
    )
    for name in names:
        page.figures[f"Spend, {name}"] = functools.partial(plot_spend, suite, case=name)
    page.figures[f"Multipliers, {names[0]}"] = functools.partial(plot_multipliers, suite)
    page.captions = {
        "Pacers": "The share of the hindsight optimum, averaged over the cases, with its 95% "
        "interval; and the mean share in the pacer's worst case.",
        "Measures": "Means over all runs; budget_used over those whose optimum spends the budget. "
        "settling_time is in seconds, and the rest are shares.",
        "Regret by case": "Further left is better. The lines are 95% intervals.",
        "Cases": "The mean share of the hindsight optimum.",
    }
    if "budget cut" in names:
        page.captions["Spend, budget cut"] = (
            "The plan follows the budget in force at each moment, so it ends above the budget "
            "that is left after the cut."
        )
    ranked = summary.select("pacer").join(suite.rows, "pacer", maintain_order="left_right")
    delivery_metrics = summarise(ranked.filter(case=names[0]), "pacer", DELIVERY_METRICS)
    conduct.add_figures(page, delivery_metrics.rename({"pacer": "label"}), f", {names[0]}")
    return page


def _create_suite_conclusions(suite: PacingSuite) -> list[str]:
    best = suite.summary.row(0, named=True)
    if best["share"] is None:
        return ["The hindsight optimum buys nothing in any case, so no pacer can be scored."]
    bounds = (
        "" if best["low"] is None else f" (95% interval {best['low']:.1%} to {best['high']:.1%})"
    )
    lines = [
        f"{best['pacer']} leads with {best['share']:.1%} of the hindsight optimum{bounds}; "
        f"its worst case is {best['worst_case']}, at {best['worst']:.1%}."
    ]
    tied = suite.summary[1:].filter("tied_for_best")["pacer"].to_list()
    if best["low"] is None:
        lines.append("One replication gives no interval: run more before trusting the order.")
    elif tied:
        lines.append(f"No difference from it was found for {', '.join(tied)}.")
    elif len(suite.summary) > 1:
        lines.append("Every other pacer is significantly behind on the same seeds.")
    return lines


def _pivot_shares_by_case(suite: PacingSuite) -> pl.DataFrame:
    shares = suite.cases.filter(measure="share")
    columns = [
        shares.filter(pacer=name)["mean"].alias(f"{name} " if name == "case" else name)
        for name in suite.summary["pacer"]
    ]
    return pl.DataFrame([shares["case"].unique(maintain_order=True), *columns])


def plot_shares(suite: PacingSuite, ax: Axes | None = None) -> Axes:
    """Each pacer's mean share of the hindsight optimum, with its interval."""
    names, mean, low, high = (suite.summary[c].to_list() for c in ("pacer", "share", "low", "high"))
    return style.plot_intervals(names, mean, low, high, ax, xlabel="share of the optimum")


def plot_cases(suite: PacingSuite, ax: Axes | None = None) -> Axes:
    """Regret by case, on a log scale, since the good pacers differ by parts of a percent."""
    ax = style.axes(ax, "regret: 1 − share (0.1% at least)")
    shares = suite.cases
    rows = style.label_rows(ax, shares["case"].unique(maintain_order=True).to_list(), 0.5)
    for row in rows[::2]:
        ax.axhspan(row - 0.5, row + 0.5, color="#f2f2f2", linewidth=0, zorder=0)
    for i, (name, label) in enumerate(_get_pacer_labels(suite)):
        pacer_shares = shares.filter(measure="share", pacer=name)
        mean, low, high = (
            (1 - style.convert_to_floats(pacer_shares[c])).clip(1e-3)
            for c in ("mean", "low", "high")
        )
        positions = rows + 0.9 * ((i + 0.5) / len(suite.summary) - 0.5)
        color = style.series(i)["color"]
        ax.hlines(positions, high, low, color=color, linewidth=0.8)
        marker = style.MARKERS[i % len(style.MARKERS)]
        ax.plot(mean, positions, marker, color=color, markersize=4, label=label)
    ax.set_xscale("log")
    style.add_legend(ax)
    return ax


def plot_spend(suite: PacingSuite, ax: Axes | None = None, case: str | None = None) -> Axes:
    """Spend so far against the plan, in the first replication of a case."""
    lines = _select_timelines(suite, case)
    ax = _plot_lines(
        suite, lines, pl.col("spend").cum_sum(), style.axes(ax, "hour", "spend so far")
    )
    first = lines.filter(pacer=lines["pacer"][0])
    plan = first["planned_spend"].cum_sum()
    ax.plot(first["end"] / 3600, plan, ":", color=style.GREY, linewidth=3, label="plan")
    style.add_legend(ax)
    return ax


def plot_multipliers(suite: PacingSuite, ax: Axes | None = None, case: str | None = None) -> Axes:
    """Pacers' multipliers in the first replication of a case. A strategy's own does not show."""
    ax = style.axes(ax, "hour", "multiplier")
    style.add_legend(_plot_lines(suite, _select_timelines(suite, case), pl.col("multiplier"), ax))
    return ax


def _get_pacer_labels(suite: PacingSuite) -> list[tuple[str, str]]:
    names = suite.summary["pacer"].to_list()
    return list(zip(names, style.format_labels(names), strict=True))


def _select_timelines(suite: PacingSuite, case: str | None) -> pl.DataFrame:
    case_names = suite.timelines["case"].unique(maintain_order=True)
    return suite.timelines.filter(case=validate_choice("case", case or case_names[0], *case_names))


def _plot_lines(suite: PacingSuite, lines: pl.DataFrame, y: pl.Expr, ax: Axes) -> Axes:
    for i, (name, label) in enumerate(_get_pacer_labels(suite)):
        points = lines.filter(pacer=name).select(pl.col("end") / 3600, y)
        ax.plot(*points, linewidth=1.2, label=label, **style.series(i))
    return ax


def create_ship_check_page(check: ShipCheck) -> Page:
    """Return the page of a ship check."""
    day_count = len(check.days)
    gain = check.gain
    conclusion = "Passed" if check.passed else "Do not ship"
    lines = [
        f"{conclusion}: {check.new} against {check.baseline}, on {day_count} "
        f"day{'s' * (day_count > 1)}."
    ]
    for name, worst, day, threshold, _ in check.checks.filter(~pl.col("passed")).iter_rows():
        lines.append(
            f"On {day} it {_FAILURE_TEMPLATES[name].format(worst)}; the threshold is "
            f"{threshold:.1%}."
        )
    bounds = "" if gain.low is None else f" (95% interval {gain.low:+.2%} to {gain.high:+.2%})"
    lines.append(f"On the average day it gains {gain.mean:+.2%} of the optimum{bounds}.")
    worst_days = check.rows.group_by("role", maintain_order=True).agg(
        pl.col("share", "budget_used", "exhausted_at").min(),
        pl.col("overspend", "plan_deviation", "volatility").max(),
    )
    return Page(
        "Is it safe to ship?",
        lines,
        {"Checks": check.checks, "Worst day of each measure": worst_days},
        {"Share by day": functools.partial(plot_days, check)},
        {"Days": check.days, "Runs": check.rows},
        [
            *check.warnings,
            *["Fewer than five days is too small a sample of the worst day."] * (day_count < 5),
        ],
    )


def plot_days(check: ShipCheck, ax: Axes | None = None) -> Axes:
    """Both pacers' shares of the optimum, day by day."""
    ax = style.axes(ax, "share of the optimum")
    rows = style.label_rows(ax, check.days["day"].to_list())
    label_by_column = {
        "share": f"new: {check.new}",
        "baseline_share": f"baseline: {check.baseline}",
    }
    for i, (column, name) in enumerate(label_by_column.items()):
        shares = style.convert_to_floats(check.days[column])
        marker = style.MARKERS[i]
        ax.plot(shares, rows, marker, color=style.COLORS[i], alpha=0.8, label=style.label(name))
    style.add_legend(ax)
    return ax
