"""`rtb.replay` and its commands, against plain arithmetic on the log."""

import dataclasses
import math
import runpy

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import rtbsim as rtb
from rtbsim import models, report, studies
from rtbsim._core.resources import list_bundled_files
from rtbsim.cli import app


def create_log(row_count=30_000, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    ctr = 1 / (1 + np.exp(4.5 - x))
    click = (rng.random(row_count) < ctr).astype(int)
    price = rng.lognormal(-3, 0.8, row_count).round(4)
    return pl.DataFrame({"click": click, "price": price, "pctr": ctr, "x": x})


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def run_study(name, **settings):
    return runpy.run_path(str(list_bundled_files("scenarios")[name]))["study"](
        studies.Runner(1), **settings
    )


@pytest.fixture(scope="module")
def log():
    return create_log()


def test_lost_rows_without_bids_give_a_warning(log):
    won = pl.col("price") < 0.05
    censored_log = log[:3000].with_columns(
        pl.when(won).then(pl.col("price", "click")), won=won, bid=0.05
    )
    for part, warned in ((censored_log, False), (censored_log.drop("bid"), True)):
        assert ("without the bid" in str(rtb.replay(part, ["Logged"]).warnings)) == warned


def test_a_frame_gets_the_same_leak_checks_as_a_file(log):
    with pytest.raises(rtb.InputError, match="'z' gives the click away"):
        rtb.replay(log.with_columns(z="click"), ["CE"])
    with_revenue = log.with_columns(revenue=2.0 * pl.col("click"))
    assert rtb.replay(with_revenue, ["CE"]).summary.equals(rtb.replay(log, ["CE"]).summary)


def test_a_pandas_frame_is_asked_for_its_unit(log):
    with pytest.raises(rtb.InputError, match="pass unit="):
        rtb.replay(pd.DataFrame(log[:100].to_dict(as_series=False)))


@pytest.mark.parametrize("text_part", [0, 1])
def test_a_feature_that_is_text_in_only_one_log_is_read_as_text_in_both(log, text_part):
    log = log.select("click", "price", channel=(2 * pl.col("x")).round().cast(int) + 100)
    as_text = [part.cast({"channel": pl.String}) for part in (log[:20_000], log[20_000:])]
    parts = [log[:20_000], log[20_000:]]
    parts[text_part] = as_text[text_part]
    expected = rtb.replay(as_text[1], ["CE"], train=as_text[0]).summary
    assert expected["auc"][0] > 0.7
    assert rtb.replay(parts[1], ["CE"], train=parts[0]).summary.equals(expected)


@dataclasses.dataclass(frozen=True)
class ImmutableMean:
    """Ignores `weight`, and returns a new object from `fit`."""

    ctr: float = 0.5

    def fit(self, log):
        return ImmutableMean(log["click"].mean())

    def predict(self, log):
        return np.full(len(log), self.ctr)


def test_replay_bids_with_the_model_that_fit_returns(log):
    result = rtb.replay(log, {"mean": ImmutableMean()}, value=3, budget=math.inf)
    expected_ctr = log[:20_000]["click"].mean()
    assert result.models["mean"].ctr == pytest.approx(expected_ctr)
    assert result.summary["impressions"][0] == (log[20_000:]["price"] < 3 * expected_ctr).sum()


def test_a_model_without_uses_weights_is_fitted_on_an_even_sample(log):
    result = rtb.replay(log, {"mean": ImmutableMean()}, sample_rows=2000)
    expected_ctr = log[:20_000]["click"].mean()
    assert result.train["click"].mean() > 5 * expected_ctr
    assert result.models["mean"].ctr == pytest.approx(expected_ctr, rel=0.2)


def test_replay_uses_the_auction_type_of_the_log(log):
    first_price_log = log[:6000].with_columns(bid="price", first_price=True)
    for source, expected in ((log[:6000], "gsp"), (first_price_log, "first")):
        assert rtb.replay(source, ["CE"]).results["CE"].market.exchange.pricing == expected
    with pytest.raises(rtb.InputError, match="both first-price and second-price"):
        rtb.replay(first_price_log.with_columns(first_price=pl.col("x") > 0), ["CE"])


def test_the_page_shows_prices_calibration_and_losses(log):
    result = rtb.replay(log, {"true": models.Logged(), "high": models.Constant(0.1)})
    figures = report.page(result).figures
    true, high = figures["Calibration on wins"]().lines[-1].get_xdata()
    assert 0.8 < true < 1.2 < 3 < high
    assert list(figures["Prices"]().lines[-1].get_xdata()) == result.summary["cpm"].to_list()
    won = figures["Why bids lost"]().containers[0].datavalues
    np.testing.assert_allclose(won, 100 * result.summary["win_rate"])


def test_every_measure_is_plain_arithmetic_on_the_later_rows(log):
    log = log.with_columns(weight=pl.when(pl.col("click") == 1).then(1.0).otherwise(3.0))
    result = rtb.replay(log, ["EU"], budget=math.inf)
    train = log[:20_000]
    test = log[20_000:]
    value = (train["price"] * train["weight"]).sum() / train["click"].sum()
    pctr = models.EU().fit(train).predict(test)
    click, price, weight = test["click", "price", "weight"].to_numpy().T
    won = weight * (value * pctr > price)
    spend = won @ price
    clicks = won @ click
    expected = {
        "model": "EU",
        "auc": roc_auc_score(click, pctr, sample_weight=weight),
        "rmse": np.average((click - pctr) ** 2, weights=weight) ** 0.5,
        "profit": value * clicks - spend,
        "roi": value * clicks / spend - 1,
        "ctr": clicks / won.sum(),
        "ecpc": spend / clicks,
        "cpm": 1000 * spend / won.sum(),
        "win_rate": won.sum() / weight.sum(),
        "impressions": won.sum(),
        "clicks": clicks,
        "spend": spend,
    }
    assert result.summary.row(0, named=True) == pytest.approx(expected)


def test_a_binding_budget_is_spent_evenly_without_lookahead(log):
    result = rtb.replay(log, ["CE"], budget_share=1 / 16)
    spend = result.results["CE"].timeline["spend"]
    assert result.budget == pytest.approx(log[20_000:]["price"].sum() / 16)
    assert 0.97 * result.budget < spend.sum() <= result.budget + 1e-9
    assert spend[:100].sum() == pytest.approx(result.budget / 2, rel=0.1)
    other = rtb.replay(pl.concat([log[:25_000], create_log(5000, 9)]), ["CE"], budget=result.budget)
    assert other.results["CE"].timeline["spend"][:100].equals(spend[:100])


def test_a_model_with_its_own_budget_bids_at_its_fitted_scale(log):
    model = models.EU(budget=log[:20_000]["price"].sum() / 16)
    result = rtb.replay(log, {"joint": model}, budget=math.inf)
    assert not model.fitted
    assert result.models["joint"].bid_scale < 0.7
    assert result.summary["spend"][0] == pytest.approx(log[20_000:]["price"].sum() / 16, rel=0.1)


def test_streaming_changes_nothing(log, tmp_path, monkeypatch):
    rtb.write_log(log, tmp_path / "log.parquet")
    in_memory = rtb.replay(log, ["CE"], sample_rows=2000)
    monkeypatch.setattr("rtbsim.studies.offline.log_split._MAX_CELLS_IN_MEMORY", 0)
    streamed = rtb.replay(tmp_path / "log.parquet", ["CE"], sample_rows=2000)
    assert len(streamed.train) < 2600
    for measure in in_memory.summary.columns[1:]:
        assert streamed.summary[measure][0] == pytest.approx(
            in_memory.summary[measure][0], rel=1e-6
        )


@pytest.mark.slow
def test_intervals_cover_the_true_values(log):
    models_by_name = {"a": models.Logged(), "b": models.Logistic([-4.4, 0.9])}
    large_log = create_log(3_000_000, 999)
    profit = {
        name: 8000
        * (
            (3 * large_log["pctr"] - large_log["price"])
            * (large_log["price"] < 3 * model.predict(large_log))
        ).mean()
        for name, model in models_by_name.items()
    }
    true_values = [
        models.auc(large_log["click"], large_log["pctr"]),
        profit["a"],
        profit["b"] - profit["a"],
    ]
    covered = []
    for seed in range(1, 101):
        result = rtb.replay(
            create_log(8000, seed), models_by_name, train=log[:2000], value=3, budget=math.inf
        )
        rows = [result.intervals.filter(model="a", measure=metric) for metric in ("auc", "profit")]
        rows.append(result.differences.filter(measure="profit"))
        covered.append(
            [
                row["low"][0] < true_value < row["high"][0]
                for row, true_value in zip(rows, true_values, strict=True)
            ]
        )
    print("coverage of AUC, profit and a paired difference:", np.mean(covered, axis=0))
    assert (np.mean(covered, axis=0) >= 0.89).all()
    assert np.mean(covered) < 0.995


def test_a_difference_of_under_one_click_is_not_significant(log):
    log = log.with_columns(price=pl.when(pl.col("click") == 1).then(0.001).otherwise("price"))
    models_by_name = {"a": models.Constant(0.0100), "b": models.Constant(0.0101)}
    difference = rtb.replay(log, models_by_name, value=3, budget=math.inf).differences.filter(
        measure="profit"
    )
    assert -3 < difference["difference"][0] < 0
    assert not difference["significant"][0]


@pytest.mark.parametrize("first_price", [False, True])
def test_a_censored_log_shows_what_was_imputed(log, first_price):
    bid = pl.Series(np.random.default_rng(5).lognormal(-3, 0.6, len(log)))
    log = log.with_columns(bid=bid, won=bid > log["price"], first_price=first_price)
    paid = pl.when("won").then("bid" if first_price else "price")
    result = rtb.replay(log.with_columns(price=paid, click=pl.when("won").then("click")), ["CE"])
    row = result.summary.row(0, named=True)
    assert 0.1 < row["imputed_spend_share"] < 0.9 and 0.1 < row["imputed_click_share"] < 0.9
    assert row["profit"] > 0
    assert any("of its clicks are imputed" in warning for warning in result.warnings)


def test_a_shift_in_ctr_gives_a_warning(log):
    assert not any("The CTR is" in warning for warning in rtb.replay(log, ["CE"]).warnings)
    sorted_result = rtb.replay(log.sort("click", descending=True), ["CE"])
    assert any("The CTR is" in warning for warning in sorted_result.warnings)
    assert "too few to rank" in report.page(sorted_result).answer[0]


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"budget": 1, "budget_share": 0.5}, "not both"),
        ({"budget": float("nan")}, "budget must be finite"),
        ({"value": -1}, "value must be finite"),
        ({"train_share": 1}, "0 to replay"),
        ({"models": ["XGB"]}, "no model 'XGB'"),
        ({"models": ["CE", "ce"]}, "each once"),
        ({"models": [models.Oracle()]}, "no true CTR"),
        ({"train": create_log(500).with_columns(click=0)}, "no clicks to learn from"),
        ({"train": create_log(500).with_columns(price=math.nan)}, "'price' is nan"),
        ({"train": create_log(500).drop("x")}, "feature 'x'"),
    ],
)
def test_invalid_arguments_are_refused(log, settings, message):
    with pytest.raises(rtb.InputError, match=message):
        rtb.replay(log, **settings)


def test_the_commands_read_a_users_file(log, tmp_path):
    path = tmp_path / "mine.csv"
    log.select(tapped="click", paid=1000 * pl.col("price"), x="x", revenue=1).write_csv(path)
    read_arguments = [path, "--column", "tapped=click", "--column", "paid=price"]
    assert "is not known" in invoke_cli("inspect", *read_arguments)
    with pytest.raises(rtb.InputError, match="pass --unit cpm"):
        invoke_cli("replay", *read_arguments)
    printed = invoke_cli(
        "replay", *read_arguments, "--unit=cpm", "--model=CE,rr", "--out", tmp_path / "out"
    )
    assert "Profit against CE, paired" in printed
    assert f"Warning: {path}: left out ['revenue']" in printed and "in --column" in printed
    saved = pl.read_csv(tmp_path / "out/measures.csv")
    assert saved["profit"].to_numpy() == pytest.approx(
        rtb.replay(log, ["CE", "RR"]).summary["profit"]
    )
    assert (tmp_path / "out/profit-against-the-baseline.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, expected",
    [
        ("nine-campaigns.csv", "--nonclick-weight"),
        ("2997.train.yzx.txt", "Profit against CE"),
        ("2997.test.theta.txt", "AUC against CE, paired: Logged +"),
        ("raw", "too few to rank"),
        ("2259.train.log.txt", "too few to rank"),
    ],
)
def test_each_real_log_replays_with_no_options(data, name, expected):
    assert expected in invoke_cli("replay", data / "ipinyou" / name)


@pytest.mark.slow
def test_the_fitted_market_is_as_near_to_unseen_real_rows_as_other_real_rows_are(data):
    distances = run_study("fitted_market", quick=True).tables["Distances from the unseen rows"]
    _, fitted, real, plain = distances.filter(measure="price: Kolmogorov-Smirnov").row(0)
    assert fitted < 2 * real < plain / 3


def write_campaign(directory, seed):
    """Synthetic rows in the layout of make-ipinyou-data. One region has a far higher CTR."""
    header = (
        "click weekday hour bidid timestamp logtype ipinyouid useragent IP region city adexchange "
        "domain url urlid slotid slotwidth slotheight slotvisibility slotformat slotprice creative "
        "bidprice payprice keypage advertiser usertag"
    )
    directory.mkdir()
    rng = np.random.default_rng(seed)
    for part, extra in (("train", ""), ("test", " nclick nconversation")):
        lines = [header + extra]
        for i, region in enumerate(rng.integers(4, size=3000)):
            click = int(rng.random() < (0.05 if region == 0 else 0.004))
            request = f"4 00 b{i} {20130606000000000 + i * 10} 1 u{i} windows_ie 1.2.3.* {region}"
            sale = f"1 2 d u null s 300 250 0 0 0 c 300 {rng.integers(1, 200)} k {directory.name}"
            lines.append(f"{click} {request} {sale} 10006,13" + f" {click} 0" * bool(extra))
        (directory / f"{part}.log.txt").write_text("\n".join(lines).replace(" ", "\t") + "\n")


@pytest.mark.slow
def test_the_study_of_ren_et_al_runs_on_a_make_ipinyou_data_directory(tmp_path):
    for seed, name in enumerate(["11", "22", "all"]):
        write_campaign(tmp_path / name, seed)
    page = run_study("ren", quick=True, data=tmp_path)
    table = page.tables["By campaign"]
    assert table["campaign"].to_list() == ["11"] * 6 + ["22"] * 6
    logs = [tmp_path / f"22/{part}.log.txt" for part in ("test", "train")]
    direct = rtb.replay(logs[0], ["CE", "RR"], train=logs[1], budget=math.inf).summary["profit"]
    row = table.filter(campaign="22", model="RR")
    assert (row["profit"][0], row["profit_gain"][0]) == pytest.approx(
        (direct[1], direct[1] / direct[0] - 1)
    )
    total = page.tables["All campaigns"].filter(model="RR", measure="profit")["mean"][0]
    assert total == pytest.approx(table.filter(model="RR")["profit"].sum())
    control = page.details["Controls"].filter(model="CE at the spend of RR").row(0, named=True)
    totals = dict(page.tables["All campaigns"].filter(model="RR")["measure", "mean"].iter_rows())
    assert control["spend"] == pytest.approx(totals["spend"], rel=0.02)
    gains = page.tables["Against CE at the same spend"].filter(model="RR")
    assert gains.filter(measure="roi_over_control")["mean"][0] == pytest.approx(
        (totals["roi"] - control["roi"]) / abs(control["roi"])
    )
    with pytest.raises(rtb.InputError, match="landscape='marginal' has no effect"):
        run_study("ren", landscape="marginal")
    with pytest.raises(rtb.InputError, match="contains neither"):
        run_study("ren", data=tmp_path / "11")
