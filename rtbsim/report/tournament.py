"""The page and plots of a tournament."""

from typing import TYPE_CHECKING

from rtbsim.report import style
from rtbsim.report.model import Page
from rtbsim.report.studies import create_ranking_page, plot_ranking

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from rtbsim.studies import Tournament


def create_page(result: Tournament) -> Page:
    """Return the page of a tournament."""
    figures = {"Ranking": plot_ranking} | ({"Payoff matrix": plot_payoffs} if result.game else {})
    page = create_ranking_page("Tournament", result, figures)
    page.details |= {"Differences": result.differences, "Matches": result.matches}
    (page.tables if len(result.forfeits) else page.details)["Forfeits"] = result.forfeits
    if (game := result.game) is None:
        return page
    page.tables["Equilibrium"] = game.equilibrium
    page.details["Payoff matrix"] = game.payoffs
    strategy_mix = game.equilibrium.sort("share", descending=True, maintain_order=True)
    shares = [
        f"{name} {share:.0%}" for name, share, *_ in strategy_mix.iter_rows() if share >= 0.005
    ]
    page.answer.append(f"Replicator dynamics on the mean payoffs lead to: {', '.join(shares)}.")
    if not game.settled:
        page.warnings.append("The replicator dynamics did not settle: see each agent's gain.")
    return page


def plot_payoffs(result: Tournament, ax: Axes | None = None) -> Axes:
    """The mean payoff of each row's agent in duels with each column's."""
    ax = style.axes(ax, "rival")
    if result.game is None:
        return style.show_message(ax, 'A payoff matrix needs format="duels".')
    positions = style.label_rows(ax, result.game.agents)
    image = ax.imshow(result.game.matrix, cmap="cividis", aspect="auto")
    ax.set_xticks(positions, style.format_labels(result.game.agents), rotation=45, ha="right")
    ax.grid(False)
    style.set_figure_height(ax, min(max(4.5, 1.2 + 0.22 * len(positions)), 60))
    ax.figure.colorbar(image, ax=ax, label=style.label(result.measure))
    return ax
