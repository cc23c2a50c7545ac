"""The page and plot of an A/B experiment."""

from functools import partial
from typing import TYPE_CHECKING, Any

from rtbsim.report import style
from rtbsim.report.model import Page

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from rtbsim.studies import Experiment


def create_page(result: Experiment) -> Page:
    """Return the page of an A/B experiment."""
    truth, *designs = result.summary.iter_rows(named=True)
    answer = [f"A full launch changes {result.measure} by {_format_lift(truth)}."]
    for row in designs:
        if row["bias_low"] is None:
            conclusion = "there is too little data to judge it"
        else:
            conclusion = (
                "no bias was found" if row["bias_low"] <= 0 <= row["bias_high"] else "biased"
            )
        answer.append(f"The {row['design']} design shows {_format_lift(row)}: {conclusion}.")
    return Page(
        "A/B designs",
        answer=answer,
        tables={"Designs": result.summary},
        figures={"Designs": partial(plot_designs, result)},
        details={"By replication": result.rows},
        warnings=list(result.warnings),
    )


def plot_designs(result: Experiment, ax: Axes | None = None) -> Axes:
    """The lift that each design shows, against a line at the true one."""
    table = result.summary
    lift, low, high = (100 * table[name] for name in ("lift", "low", "high"))
    label = f"change in {result.measure} (%)"
    return style.plot_intervals(
        table["design"], lift, low, high, ax, xlabel=label, reference=lift[0]
    )


def _format_lift(row: dict[str, Any]) -> str:
    if row["lift"] is None:
        return "an unknown share, since the control had none"
    bounds = "" if row["low"] is None else f" ({row['low']:+.1%} to {row['high']:+.1%})"
    return f"{row['lift']:+.1%}{bounds}"
