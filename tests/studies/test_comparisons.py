from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import rtbsim as rtb
from rtbsim import models, strategies, studies
from rtbsim.cli import app
from rtbsim.errors import ResultWarning


def create_bidder(name, pctr=0.01, **settings):
    return rtb.Bidder(name, models.Constant(pctr), **settings)


def create_market(reserve=0.0, value=1.0):
    bidders = [create_bidder("me", value=value, budget=1000), create_bidder("rival", 0.006)]
    traffic = rtb.SyntheticTraffic(3000, ctr=0.01)
    return rtb.Market(traffic, bidders, rtb.Exchange(reserve=reserve), report_every="1d")


def create_log_market(seed, row_count=4000):
    rng = np.random.default_rng(seed)
    log = pl.DataFrame(
        {"click": rng.binomial(1, 0.1, row_count), "price": rng.uniform(0, 0.2, row_count)}
    )
    return rtb.Market(rtb.LogTraffic(log), [create_bidder("me", 0.1)])


def test_a_replication_is_the_run_on_its_seed():
    rows = rtb.replicate(create_market(), 3, seed=5).rows.filter(replication=2)
    assert rows["profit"].equals(create_market().run(rows["seed"][0]).summary["profit"])


def test_a_resumed_study_counts_its_reused_runs(tmp_path):
    runner = studies.Runner(1, folder=tmp_path)
    results = [rtb.replicate(create_market(), count, runner=runner) for count in (2, 3, 3)]
    assert [result.reused_run_count for result in results] == [0, 2, 3]


def test_a_setting_is_refused_only_if_no_variant_uses_it():
    lagged = replace(create_market(), exchange=rtb.Exchange(report_lag="1h"))
    result = rtb.compare(lagged, {"unpaced": {}, "paced": {"pacer": rtb.pacing.Dual()}}, "me", 1)
    assert result.rows["variant"].to_list() == ["unpaced", "paced"]
    with pytest.raises(rtb.InputError, match="report_lag"):
        rtb.compare(lagged, {"low": {}, "high": {"value": 2}}, "me", 1)


def test_variants_are_paired_and_inherit_the_campaign_settings():
    variants = [create_bidder("a"), create_bidder("copy"), create_bidder("low", 0.002)]
    result = rtb.compare(
        create_market(value=2),
        variants,
        "me",
        4,
        measures=lambda run: {"won": run.summary["clicks"][0]},
    )
    same, better, _ = result.differences.iter_rows(named=True)
    assert same["difference"] == 0 and not same["significant"]
    assert better["low"] > 0
    assert (result.rows["value"] == 2 * result.rows["won"]).all()
    assert result.ranking["tied_for_best"].to_list() == [True, True, False]


def test_variants_may_be_settings_markets_or_added_bidders():
    by_settings = rtb.compare(create_market(), {"large": {}, "small": {"budget": 1}}, "me", 2)
    assert by_settings.rows.filter(variant="small")["spend"].max() <= 1
    by_market = rtb.compare(
        create_market(),
        {"no reserve": create_market(), "high reserve": create_market(1.0)},
        replications=2,
    )
    assert by_market.rows.filter(variant="high reserve")["revenue"].to_list() == [0, 0]
    with_added_bidder = rtb.compare(create_market(), [create_bidder("new", 0.008)], replications=2)
    assert with_added_bidder.rows["impressions"].to_list() == [0, 0]
    with pytest.raises(rtb.InputError, match="no bidder 'typo'"):
        rtb.compare(create_market(), [create_bidder("a")], "typo")


def test_a_sweep_finds_the_theoretical_optimal_reserve():
    def create_uniform_market(reserve):
        strategy = strategies.PerImpression(lambda requests: requests.random)
        bidders = [create_bidder(name, strategy=strategy) for name in "ab"]
        traffic = rtb.SyntheticTraffic(5000, outside=None)
        return rtb.Market(traffic, bidders, rtb.Exchange(reserve=reserve), report_every="1d")

    result = rtb.sweep(create_uniform_market, {"reserve": [0, 0.5, 0.8]}, 5)
    assert result.best["reserve"].to_list() == [0.5]
    assert 2 * result.best["mean"][0] / result.rows["bids"].mean() == pytest.approx(
        5 / 12, rel=0.02
    )


def create_shading_market(factor=1.0, reserve=0.0, name="me"):
    strategy = strategies.PerClick(lambda requests: factor * requests.click_value)
    bidders = [create_bidder(name, strategy=strategy), create_bidder("rival", 0.004)]
    return replace(create_market(reserve), bidders=bidders)


def test_a_sweep_of_one_bidder_ranks_by_its_profit():
    """Truthful bidding maximises profit at second price, and overbidding maximises revenue."""
    grid = {"factor": [0.3, 1, 5], "reserve": 0}
    result = rtb.sweep(create_shading_market, grid, 3)
    assert (result.bidder, result.measure) == ("me", "expected_profit")
    assert result.ranking["factor"][0] == 1
    own_rows = result.bidders.filter(bidder="me")
    assert result.rows["expected_profit"].equals(own_rows["expected_profit"])
    by_revenue = rtb.sweep(create_shading_market, grid, 3, measure="revenue")
    assert (by_revenue.bidder, by_revenue.ranking["factor"][0]) == (None, 5)


def test_a_sweep_of_the_exchange_ranks_by_revenue():
    for grid in ({"reserve": [0, 0.01]}, {"reserve": [0, 0.01], "factor": [1, 2]}):
        result = rtb.sweep(create_shading_market, grid, 1)
        assert (result.bidder, result.measure) == (None, "revenue")
    with pytest.raises(rtb.InputError, match="name varies"):
        rtb.sweep(create_shading_market, {"name": ["a", "b"]})


def test_a_sweep_that_cannot_compare_its_bidders_asks_which_to_measure():
    class OpaqueModel(models.Constant):
        def __reduce_ex__(self, protocol):
            raise TypeError("cannot be serialized")

    def create_opaque_market(value):
        bidder = rtb.Bidder("me", OpaqueModel(0.01), value)
        return replace(create_market(), bidders=[bidder])

    with pytest.raises(rtb.InputError, match="pass bidder= or measure='revenue'"):
        rtb.sweep(create_opaque_market, {"value": [1, 2]})


def test_the_sweep_command_ranks_by_the_profit_of_the_varied_bidder(tmp_path):
    (tmp_path / "scenario.py").write_text(
        "import rtbsim as rtb\n"
        "class Scaled(rtb.strategies.Strategy):\n"
        "    per_click = True\n"
        "    def __init__(self, factor): self.factor = factor\n"
        "    def bids(self, requests): return self.factor * requests.click_value\n"
        "def market(factor):\n"
        "    model = rtb.models.Constant(0.01)\n"
        "    factors = {'me': factor, 'rival': 0.4}\n"
        "    bidders = [rtb.Bidder(n, model, strategy=Scaled(f)) for n, f in factors.items()]\n"
        "    return rtb.Market(rtb.SyntheticTraffic(3000, ctr=0.01), bidders)\n"
    )
    command = ["sweep", str(tmp_path / "scenario.py"), "factor=1,5", "--workers=1"]
    output = CliRunner().invoke(app, [*command, "--replications=2"], catch_exceptions=False).output
    assert "factor=1 leads on expected profit" in output


@pytest.mark.parametrize(
    "run_study",
    [
        lambda market: rtb.replicate(market, 5),
        lambda market: rtb.compare(market, {"a": {}, "b": {"value": 2}}, "me", 2),
        lambda market: rtb.sweep(lambda x: market, {"x": [1, 2]}, 2),
        lambda market: studies.experiment(market, 1.2, 2, designs=["user"]),
    ],
)
def test_a_study_issues_each_warning_once(run_study):
    with pytest.warns(ResultWarning) as issued:
        result = run_study(create_market(reserve=100))
    assert any("sold almost nothing" in warning for warning in result.warnings)
    assert [str(warning.message) for warning in issued] == result.warnings


def test_an_experiment_counts_only_billed_spend():
    exchange = rtb.Exchange(quality=models.Constant(0.1), billing="click")
    traffic = rtb.SyntheticTraffic(5000, ctr=0.1, click_delay="3h")
    billed_per_click = rtb.Market(traffic, [create_bidder("me", 0.1, budget=10)], exchange)
    assert billed_per_click.run().summary["over_delivery"][0] > 1
    rows = studies.experiment(billed_per_click, 1.2, 1, designs=["user"]).rows
    assert ((rows["control"] + rows["treated"]) / 2).to_list() == pytest.approx([10, 10])


@pytest.mark.parametrize(
    "change, settings",
    [
        (lambda sim: setattr(sim.bidders["me"], "value", 2), {"designs": [], "measure": "profit"}),
        (lambda sim: setattr(sim.bidders["me"], "budget", 50), {"designs": "budget-split"}),
        (lambda sim: sim.remove("me"), {"designs": "budget-split"}),
    ],
)
def test_an_experiment_refuses_a_change_that_its_estimate_cannot_follow(change, settings):
    def apply_change(sim):
        yield sim.wait("6h")
        change(sim)

    scripted = replace(create_market(), processes=[apply_change])
    with pytest.raises(rtb.InputError, match="a process changed"):
        studies.experiment(scripted, 1.2, 1, **settings)
    result = studies.experiment(scripted, 1, 1, campaigns="rival", **settings)
    assert result.rows["control"][0] == result.rows["treated"][0]


def test_a_parameter_may_share_a_measures_name():
    result = rtb.sweep(create_market, {"value": [1, 2.5], "reserve": 0}, 2, bidder="me")
    assert (result.rows["measured_value"] == result.rows["value"] * result.rows["clicks"]).all()


def test_a_replayed_log_gets_the_sampling_error_of_its_rows():
    result = rtb.replicate(create_log_market(0), 3)
    (row,) = result.ranking.iter_rows(named=True)
    # Half the rows are won; each then gains a click (0.1) less a price uniform on (0, 0.1).
    variance = 0.5 * (0.09 + 0.01 / 12 + 0.05**2) - 0.025**2
    assert row["high"] - row["mean"] == pytest.approx(2 * np.sqrt(4000 * variance), rel=0.35)
    assert result.rows["profit"].n_unique() == 1 and "bootstrap" in result.warnings[-1]


def test_a_log_never_gives_a_zero_width_interval():
    result = rtb.compare(
        create_log_market(0),
        [create_bidder("a", 0.1), create_bidder("b", 0.1), create_bidder("c", 0.05)],
        "me",
    )
    assert result.differences["low"].is_null().to_list() == [True, False, False]
    assert (result.summary["high"] > result.summary["low"]).all()


def test_a_log_of_one_period_gives_no_chance_of_being_first():
    market = replace(create_log_market(0), report_every="1d")
    ranking = rtb.compare(market, [create_bidder("a", 0.1), create_bidder("b", 0.05)], "me").ranking
    assert ranking["chance_first"].is_null().all() and ranking["tied_for_best"].all()


def test_invalid_arguments_are_refused_before_any_run():
    market = rtb.Market(rtb.SyntheticTraffic(1000), [create_bidder("me", 0.1)], duration="1h")
    runner = rtb.studies.Runner(1, progress=lambda share: pytest.fail("it ran"))
    with pytest.raises(rtb.InputError, match="level"):
        rtb.replicate(market, level=95, runner=runner)
    with pytest.raises(rtb.InputError, match="twice"):
        rtb.sweep(lambda x: market, {"x": [1, 1]}, runner=runner)
    with pytest.raises(rtb.InputError, match="two periods"):
        rtb.studies.experiment(market, 1.2, runner=runner)


def test_only_budget_split_is_unbiased_under_a_binding_budget():
    def create_sampling_strategy(share):
        return strategies.PerImpression(lambda requests: 1.0 * (requests.random < share))

    bidder = create_bidder("me", strategy=create_sampling_strategy(0.4), budget=20)
    traffic = rtb.SyntheticTraffic(20_000, outside=None)
    budgeted_market = rtb.Market(traffic, [bidder], rtb.Exchange(reserve=0.01))
    result = studies.experiment(budgeted_market, create_sampling_strategy(0.8), 6, period="10min")
    lift = dict(result.summary.select("design", "lift").iter_rows())
    assert lift["full launch"] == pytest.approx(0, abs=1e-3)
    assert lift["budget-split"] == pytest.approx(0, abs=1e-3)
    assert lift["user"] == pytest.approx(1, abs=0.15)
    assert lift["switchback"] == pytest.approx(1, abs=0.2)
    assert result.summary.filter(design="user")["bias_low"][0] > 0.5


def test_a_full_launch_is_the_market_with_that_strategy_and_paces_once():
    def create_paced_market(strategy):
        bidder = create_bidder(
            "me", strategy=strategy, budget=2, pacer=rtb.pacing.Dual("1h"), value=2
        )
        return rtb.Market(rtb.SyntheticTraffic(5000), [bidder], report_every="1d")

    constant_strategy = strategies.PerImpression(lambda requests: 0.004)
    rows = studies.experiment(
        create_paced_market(None), constant_strategy, 1, designs=[], measure="impressions"
    ).rows
    expected = [
        rtb.replicate(create_paced_market(strategy), 1).rows["impressions"][0]
        for strategy in (None, constant_strategy)
    ]
    assert [rows["control"][0], rows["treated"][0]] == pytest.approx(expected, rel=0.01)


def test_without_interference_every_design_finds_the_true_lift():
    def create_campaign(name, targeting):
        return create_bidder(name, 0.004, targeting=targeting)

    disjoint_campaigns = [
        create_campaign("a", pl.col("x0") > 0),
        create_campaign("b", pl.col("x0") <= 0),
    ]
    result = studies.experiment(
        rtb.Market(rtb.SyntheticTraffic(20_000), disjoint_campaigns), 1.5, 6, measure="impressions"
    )
    true_lift, *lifts = result.summary["lift"]
    assert true_lift > 0.05 and lifts == pytest.approx([true_lift] * 4, abs=0.04)


@pytest.mark.parametrize(
    "command, table",
    [(["run"], "ranking.csv"), (["sweep", "--set", "pricing=gsp,first"], "sweep.csv")],
)
def test_commands_write_tables_resume_and_keep_other_output(tmp_path, command, table):
    small_market_arguments = [
        "arena",
        "--set",
        "requests_per_day=2000",
        "--set",
        "duration=2h",
        "--workers",
        "1",
    ]
    arguments = [*command, *small_market_arguments, "--replications", "2", "--out", str(tmp_path)]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert {"rank", "mean", "low", "high"} <= set(pl.read_csv(tmp_path / table).columns)
    assert "other settings" in str(CliRunner().invoke(app, [*arguments, "--seed", "1"]).exception)
