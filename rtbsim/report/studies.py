"""Pages and plots for replications, comparisons and sweeps."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from rtbsim.report import conduct, style
from rtbsim.report.formatting import format_value
from rtbsim.report.model import Page

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from rtbsim.studies import Comparison, Replications, Sweep, Tournament
    from rtbsim.studies.replication.study import Study


_HEADLINE = ["expected_profit", "profit", "spend", "clicks", "roi", "ecpc"]


def create_replications_page(result: Replications) -> Page:
    """Return the page of the replications of a market."""
    page = create_ranking_page("Replications", result)
    page.tables["Summary"] = result.summary.filter(pl.col("measure").is_in(_HEADLINE)).drop(
        "tied_for_best"
    )
    page.details |= {"Differences": result.differences, "Market totals": result.totals}
    return page


def create_comparison_page(result: Comparison) -> Page:
    """Return the page of a comparison of variants."""
    figures = {"Ranking": plot_ranking, "Paired differences": plot_differences}
    page = create_ranking_page("Comparison", result, figures)
    page.tables["Differences"] = result.differences.drop("measure")
    return page


def create_sweep_page(result: Sweep) -> Page:
    """Return the page of a sweep."""
    page = create_ranking_page("Sweep", result, {"Sweep": plot_sweep})
    page.tables = {"Sweep": result.ranking.sort(result.parameters, maintain_order=True)}
    page.captions["Sweep"] = (
        f"Mean {_format_metric(result.measure)}, with {100 * result.level:g}% intervals."
    )
    if result.bidder is not None:
        page.answer.append(f"The measures are those of bidder {result.bidder!r}.")
    page.details["Bidders by replication"] = result.bidders
    return page


def create_ranking_page(
    title: str, result: Study, figures: Mapping[str, Callable[..., Axes]] | None = None
) -> Page:
    """What every ranked study shows. `figures`, by default the ranking's, come first."""
    first_figures = figures or {"Ranking": plot_ranking}
    page = Page(
        title,
        answer=_create_conclusions(result),
        tables={"Ranking": result.ranking},
        figures={name: partial(plot, result) for name, plot in first_figures.items()},
        details={"All measures": result.summary, "By replication": result.rows},
        warnings=list(result.warnings),
    )
    conduct.add_figures(page, labelled(result))
    return page


def labelled(result: Study) -> pl.DataFrame:
    """The summary as `label, measure, mean, low, high`, best first."""
    group_columns = result.ranking.columns[: result.ranking.columns.index("rank")]
    ranked = result.ranking.select(group_columns).with_columns(
        _label=pl.Series(_get_group_names(result.ranking))
    )
    summary = ranked.join(
        result.summary, group_columns, nulls_equal=True, maintain_order="left_right"
    )
    measure = pl.col("measure").replace({f"measured_{name}": name for name in group_columns})
    return summary.select(pl.col("_label").alias("label"), measure, "mean", "low", "high")


def plot_ranking(result: Study, ax: Axes | None = None) -> Axes:
    """Each group's mean with its interval, best first."""
    table = result.ranking
    label = f"{_format_metric(result.measure)}, with {100 * result.level:g}% intervals"
    return style.plot_intervals(
        _get_group_names(table),
        _get_estimates(table),
        table["low"],
        table["high"],
        ax,
        xlabel=label,
    )


def plot_differences(
    result: Comparison | Replications | Tournament, ax: Axes | None = None
) -> Axes:
    """Paired differences, with intervals that hold for all of them at once."""
    table = result.differences
    if table.is_empty():
        return style.show_message(style.axes(ax), "There is nothing to compare with.")
    names = [f"{row[0]} − {row[1]}" for row in table.iter_rows()]
    label = f"difference in {_format_metric(result.measure)}"
    return style.plot_intervals(
        names, table["difference"], table["low"], table["high"], ax, xlabel=label, reference=0
    )


def plot_sweep(result: Sweep, ax: Axes | None = None) -> Axes:
    """The measure along the first numeric parameter, a line for each setting of the others."""
    table = result.ranking
    varied = [name for name in result.parameters if table[name].n_unique() > 1]
    numeric = [n for n in varied if table[n].dtype.is_numeric() and not table[n].has_nulls()]
    if not numeric:
        return plot_ranking(result, ax)
    x = numeric[0]
    others = [name for name in varied if name != numeric[0]]
    lines = table.sort(*others, x).partition_by(others) if others else [table.sort(x)]
    ax = style.axes(ax)
    for index, line in enumerate(lines):
        name = ", ".join(f"{other}={format_value(line[other][0])}" for other in others) or None
        ax = style.plot_band(
            line[x],
            line["mean"],
            line["low"],
            line["high"],
            ax,
            name=name,
            index=index,
            xlabel=x,
            ylabel=_format_metric(result.measure),
        )
    return ax


def _format_metric(measure: str) -> str:
    return measure.replace("_", " ")


def _get_estimates(ranking: pl.DataFrame) -> pl.Series:
    return ranking.to_series(ranking.columns.index("rank") + 1)


def _get_group_names(ranking: pl.DataFrame) -> list[str]:
    labels = ranking[:, : ranking.columns.index("rank")]
    if labels.columns in (["agent"], ["bidder"], ["variant"]):
        return [str(name) for name in labels.to_series()]
    varied = [column.name for column in labels if column.n_unique() > 1]
    rows = labels[varied or labels.columns].iter_rows(named=True)
    return [", ".join(f"{name}={value}" for name, value in row.items()) for row in rows]


def _create_conclusions(result: Study) -> list[str]:
    table = result.ranking
    replication_count = result.rows["replication"].n_unique()
    names = _get_group_names(table)
    best = table.row(0, named=True)
    sentence = (
        f"{names[0]} leads on {_format_metric(result.measure)} with "
        f"{format_value(_get_estimates(table)[0])}"
    )
    if best["low"] is None:
        return [f"{sentence}, but there is too little data for a confidence interval."]
    sentence += (
        f" ({100 * result.level:g}% interval {format_value(best['low'])} to "
        f"{format_value(best['high'])}; "
        f"{replication_count:,} replication{'s' * (replication_count > 1)})."
    )
    if len(names) > 1 and (second := _get_estimates(table)[1]) is not None:
        difference = abs(_get_estimates(table)[0] - second)
        sentence += (
            f" Next is {names[1]} with {format_value(second)}, a gap of {format_value(difference)}."
        )
    tied = [name for name, is_tied in zip(names, table["tied_for_best"], strict=True) if is_tied][
        1:
    ]
    if tied:
        return [sentence, f"No difference was found between it and: {'; '.join(tied)}."]
    return [
        sentence,
        *["Paired tests find it significantly better than each of the others."] * (len(names) > 1),
    ]
