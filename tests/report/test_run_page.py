from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy import stats

import rtbsim as rtb
from rtbsim import models, pacing, report
from rtbsim.cli import console
from rtbsim.report import plots
from rtbsim.report.run_ranking import compute_difference_interval, compute_ranking
from rtbsim.report.style import draw_figure

PLOTS = [plot for name, plot in vars(plots).items() if name.startswith("plot_")]
TRAFFIC = rtb.SyntheticTraffic(20_000, ctr=0.01)


def create_constant_bidder(name, **settings):
    return rtb.Bidder(name, models.Constant(0.01), **settings)


def create_log_traffic(**columns):
    rng = np.random.default_rng(0)
    log = {"click": rng.binomial(1, 0.02, 3000), "price": rng.lognormal(-5, 1, 3000)}
    return rtb.LogTraffic(pl.DataFrame(log).with_columns(**columns))


def add_late_bidder(sim):
    yield sim.env.timeout(40_000)
    sim.add(create_constant_bidder("late", value=2))


MARKETS = {
    "no bidders": lambda: rtb.Market(TRAFFIC, []),
    "no requests": lambda: rtb.Market(rtb.SyntheticTraffic(0), [create_constant_bidder("a")]),
    "no wins": lambda: rtb.Market(
        TRAFFIC, [create_constant_bidder("a", value=0), create_constant_bidder("b", budget=0)]
    ),
    "one interval": lambda: rtb.Market(TRAFFIC, [create_constant_bidder("a")], report_every="2d"),
    "late entry": lambda: rtb.Market(
        TRAFFIC, [create_constant_bidder("a")], burn_in="1h", processes=[add_late_bidder]
    ),
    "log": lambda: rtb.Market(
        create_log_traffic(),
        [create_constant_bidder("a", budget=1), create_constant_bidder("b", value=0.9)],
    ),
    "weighted": lambda: rtb.Market(create_log_traffic(weight=2.5), [create_constant_bidder("a")]),
    "per click": lambda: rtb.Market(
        TRAFFIC,
        [create_constant_bidder("a")],
        rtb.Exchange(quality=models.Constant(0.01), billing="click"),
    ),
    "crowd": lambda: rtb.Market(
        TRAFFIC, [create_constant_bidder(f"b{i}", budget=0.5) for i in range(200)]
    ),
}


@pytest.fixture(scope="module")
def result():
    bidders = [
        rtb.Bidder("learner", budget=1, pacer=pacing.Dual(), retrain_every="6h"),
        rtb.Bidder("seer", models.Oracle()),
        create_constant_bidder("flat", budget=5),
    ]
    return rtb.Market(TRAFFIC, bidders, rtb.Exchange([1, 0.6])).run(seed=1)


def get_curves(ax):
    return {line.get_label(): line.get_ydata() for line in ax.lines}


def test_the_answer_names_the_leader_and_the_oracle(result):
    page = report.page(result)
    best, second = result.summary.sort("expected_profit", descending=True)[:2].iter_rows(named=True)
    gap = best["expected_profit"] - second["expected_profit"]
    assert f"seer (oracle) leads {second['bidder']} by {gap:.4g}" in page.answer[0]
    assert f"Of the others, {second['bidder']} leads" in " ".join(page.answer)
    assert "one run (seed 1)" in page.answer[-1]
    assert page.tables["Bidders"]["bidder"][0] == "seer (oracle)"
    assert page.answer[0] in result._repr_html_()


def test_the_terminal_table_fits_80_columns(result, capsys):
    table = report.page(result).tables["Bidders"].filter(pl.col("bidder") == "flat")
    console.show(report.Page("t", tables={"Bidders": table}))
    assert 40 < max(map(len, capsys.readouterr().out.splitlines())) <= 80


def test_a_report_has_every_figure_and_repeats_exactly(result, tmp_path):
    path = report.save_page(report.page(result), tmp_path / "all")
    assert len(list(path.parent.glob("*.png"))) == len(PLOTS)
    assert pl.read_csv(path.parent / "summary.csv").equals(result.summary)
    assert result.report(tmp_path / "again.html").read_bytes() == path.read_bytes()


def test_plots_show_the_numbers_of_the_tables(result):
    timeline = result.timeline.filter(bidder="learner")
    expected = {
        plots.plot_spend: [0, *timeline["spend"].cum_sum()],
        plots.plot_pacing: [0, *(100 * (timeline["spend"] - timeline["planned_spend"]).cum_sum())],
        plots.plot_prices: 1000 * timeline["spend"] / timeline["impressions"],
        plots.plot_calibration: timeline["mean_pctr"] / timeline["mean_true_ctr"],
        plots.plot_multipliers: timeline["multiplier"],
    }
    for plot, values in expected.items():
        np.testing.assert_allclose(get_curves(plot(result))["learner"], values, atol=1e-9)
    on_wins = get_curves(plots.plot_win_calibration(result))["seer (oracle)"]
    np.testing.assert_allclose(on_wins[np.isfinite(on_wins)], 1, rtol=1e-5)
    bars = plots.plot_losses(result).containers
    np.testing.assert_allclose(sum(bar.datavalues for bar in bars), 100)


def test_unnamed_bidders_show_their_isolated_points():
    bidders = [create_constant_bidder(f"b{i}", budget=0.5) for i in range(10)]
    ax = plots.plot_prices(rtb.Market(TRAFFIC, bidders, report_every="2d").run())
    assert sum(len(line.get_xdata()) for line in ax.lines) == 10 + 1  # and the outside demand


@pytest.mark.parametrize("plot", PLOTS)
def test_bidders_selects_what_each_plot_shows(result, plot):
    def get_labels(**arguments):
        ax = plot(result, **arguments)
        labels = {*get_curves(ax), *(text.get_text() for text in ax.get_yticklabels())}
        return labels & {"learner", "seer (oracle)", "flat"}

    assert get_labels() - get_labels(bidders=["flat", "seer"]) <= {"learner"}
    assert "learner" not in get_labels(bidders=["flat", "seer"])
    assert get_labels(bidders=["learner"]) == get_labels() & {"learner"}
    with pytest.raises(rtb.InputError, match="'nobody'"):
        plot(result, bidders=["nobody"])


@pytest.mark.filterwarnings("error", "ignore::rtbsim.errors.ResultWarning")
@pytest.mark.parametrize("name", MARKETS)
def test_every_plot_takes_any_run(name):
    result = MARKETS[name]().run()
    for plot in PLOTS:
        ax = Figure().add_subplot()
        assert plot(result, ax) is ax
        assert ax.has_data() or ax.texts
        assert len(ax.get_legend_handles_labels()[0]) <= 9 and len(ax.get_yticks()) <= 31
    answer = " ".join(report.page(result).answer)
    assert "nan" not in answer
    ranked_on_truth = name in ("one interval", "late entry", "per click", "crowd")
    assert ("expected profit" in answer) == ranked_on_truth


@pytest.mark.slow
@pytest.mark.filterwarnings("error", "ignore::rtbsim.errors.ResultWarning")
@pytest.mark.parametrize("name", MARKETS)
def test_every_figure_of_any_run_renders(name):
    for draw in report.page(MARKETS[name]().run()).figures.values():
        assert draw_figure(draw).render_png().startswith(b"\x89PNG")


@pytest.mark.parametrize("clicks", [0, 7, 400])
def test_the_interval_is_the_exact_poisson_one(result, clicks):
    summary = result.summary.with_columns(clicks=clicks, value=1.0 * clicks, profit=clicks - 3.0)
    low, high = compute_ranking(replace(result, summary=summary))["low", "high"].row(0)
    assert stats.poisson.cdf(clicks, high + 3) == pytest.approx(0.025)
    assert stats.poisson.sf(clicks - 1, low + 3) == pytest.approx(0.025) if clicks else low == -3


@pytest.mark.slow
def test_the_interval_of_a_lead_covers_the_expected_lead():
    bidders = [create_constant_bidder("a", value=3), create_constant_bidder("b")]
    market = rtb.Market(TRAFFIC, bidders, rtb.Exchange([1, 0.6]), report_every="1d")
    runs, covered = 400, 0
    for seed in range(runs):
        a, b = compute_ranking(market.run(seed)).sort("bidder").iter_rows(named=True)
        low, high = compute_difference_interval(a, b)
        covered += low <= a["expected_profit"] - b["expected_profit"] <= high
    assert covered / runs == pytest.approx(0.95, abs=3 * (0.95 * 0.05 / runs) ** 0.5)


def test_a_ranked_study_says_by_how_much():
    market = rtb.Market(TRAFFIC, [create_constant_bidder("a")], duration="1h")
    study = rtb.compare(market, {"low": {"value": 0.1}, "high": {}}, replications=2, workers=1)
    best, second = study.ranking["mean"]
    assert (
        f"Next is low with {second:.4g}, a gap of {best - second:.4g}."
        in report.page(study).answer[0]
    )
