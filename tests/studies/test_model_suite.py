"""The model suite: its worlds, its benchmark, the ROI control, its statistics and its inputs."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import rtbsim as rtb
from rtbsim import models, report, strategies, studies
from rtbsim.cli import app
from rtbsim.studies.model_benchmark import scoring
from rtbsim.studies.model_benchmark.worlds import FITTED_WORLD, WORLDS

pytestmark = pytest.mark.filterwarnings("ignore::rtbsim.errors.ResultWarning")

SMALL = {"built_in": False, "worlds": "logistic", "scale": 0.03, "replications": 2, "tuning": True}


@pytest.fixture(scope="module")
def suite():
    added = {
        "truth": models.Oracle(hidden=False),
        "cheat": models.Oracle(),
        "copy": models.CE,
        "silent": lambda: models.Constant(0),
    }
    return studies.run_model_suite(added, **SMALL | {"replications": 3})


@pytest.mark.parametrize("name", [name for name in WORLDS if name != FITTED_WORLD])
def test_each_world_seed_gives_another_world(name):
    first, other = (studies.create_world(name, seed).traffic for seed in (0, 2))
    assert (first.world_seed, other.world_seed) == (0, 2)
    if first.features > 1:  # a single slope can only change its sign
        assert not np.allclose(first.coefficients(), other.coefficients())


def test_shares_are_of_the_best_bidder_that_sees_only_the_features(suite):
    shares = suite.rows.pivot("model", index="world_seed", values="share")
    assert shares["world_seed"].to_list() == [0, 1, 2]
    assert shares["truth"].is_between(0.99, 1).all()
    assert (shares["CE"] < shares["truth"]).all()
    assert (shares["silent"] == 0).all()
    assert (shares["cheat"] > 1.05).all()
    assert [note for note in suite.notes if "exceeds the best" in note] == [
        "Model 'cheat' exceeds the best attainable profit in the world 'logistic': either it "
        "reads the ground truth, or the shares in that world are too high."
    ]


def test_a_users_model_has_the_same_seeds_and_treatment_as_the_baseline(suite):
    baseline, copy = (suite.rows.filter(model=name).drop("model") for name in ("CE", "copy"))
    assert baseline.equals(copy)
    result = studies.create_world("logistic", 1, scale=SMALL["scale"]).run(1)
    row = baseline.row(1, named=True)
    assert row["expected_profit"] == pytest.approx(result.timeline["expected_profit"][1:].sum())
    last_day = result.timeline.row(-1, named=True)
    assert row["calibration"] == last_day["mean_pctr"] / last_day["mean_true_ctr"]
    assert row["control_roi"] == pytest.approx(row["roi"], rel=1e-3)


@pytest.mark.parametrize("world", ["confounded", "several slots", "first price"])
def test_the_control_equals_a_market_with_scaled_bids(world):
    def run_with_factor(factor):
        market = studies.create_world(world, 0, scale=0.03)
        strategy = strategies.PerImpression(lambda requests: factor * requests.pctr)
        bidder = rtb.Bidder("seat", models.Oracle(hidden=False), strategy=strategy)
        return replace(market, bidders=[bidder, *market.bidders[1:]]).run(watch=["seat"])

    curve = scoring.SpendCurve.from_result(run_with_factor(0.7))
    for factor in (0.4, 0.9):
        scored = run_with_factor(factor).timeline.filter(bidder="seat")[1:]
        spend = scored["spend"].sum()
        expected_roi = scored["expected_profit"].sum() / spend
        assert curve.compute_roi(spend) == pytest.approx(expected_roi, abs=2e-3)
    assert curve.compute_roi(0) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "world", ["confounded, bots", "several slots", "first price", "rival learners"]
)
def test_no_multiple_of_the_true_ctr_beats_the_benchmark(world):
    market = studies.create_world(world, 0, scale=0.25)
    _, best_profit = scoring.compute_best_profits(market, 0)
    for factor in (0.3, 0.5, 0.7, 0.85, 1.2):
        strategy = strategies.PerImpression(lambda requests, factor=factor: factor * requests.pctr)
        bidder = rtb.Bidder("seat", models.Oracle(hidden=False), strategy=strategy)
        result = replace(market, bidders=[bidder, *market.bidders[1:]]).run(0)
        assert result.summary["expected_profit"][0] < 1.005 * best_profit


def test_gains_and_gaps_on_known_shares():
    shares = {
        ("logistic", "CE"): [0.9, 0.7],
        ("logistic", "new"): [0.86, 0.70],
        ("nonlinear", "CE"): [0.5, 0.3],
        ("nonlinear", "new"): [0.9, 0.5],
    }
    rows = pl.DataFrame(
        {"world": world, "model": model, "replication": index, "share": share}
        for (world, model), values in shares.items()
        for index, share in enumerate(values)
    ).with_columns(whole_run_share="share", calibration=0.9, roi=2.0, control_roi=1.5, win_rate=0.5)
    result = studies.ModelSuite(rows, [])
    by_measure = result.worlds.filter(world="nonlinear", model="new").rows_by_key(
        "measure", named=True, unique=True
    )
    assert by_measure["gain"]["mean"] == pytest.approx(0.3 / 0.4)
    assert by_measure["gain"]["high"] == pytest.approx((0.3 + 12.706 * 0.1) / 0.4, rel=1e-4)
    assert by_measure["gap_closed"]["mean"] == pytest.approx(0.3 / 0.6)
    assert by_measure["calibration_error"]["mean"] == pytest.approx(0.1)
    assert by_measure["roi_over_control"]["mean"] == pytest.approx(0.5)
    best = result.summary.row(0, named=True)
    assert (best["model"], best["worst_world"]) == ("new", "logistic")
    assert best["share"] == pytest.approx(0.74)
    assert best["gap_closed"] == pytest.approx(0.14 / 0.4)
    assert best["worst_gain"] == pytest.approx(-0.02 / 0.8)


def test_the_page_shows_roi_only_beside_its_control(suite):
    page = report.page(suite)
    tables = [table for table in (page.tables | page.details).values() if "roi" in table.columns]
    assert tables
    assert all("control_roi" in table.columns for table in tables)
    assert any(line.startswith("silent earns 0.0%") for line in page.answer)


def test_the_command_adds_a_model_from_a_file(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("from rtbsim import models\ndef model():\n    return models.Constant(0.01)\n")
    settings = [f"models={path},SE", "built_in=False", "worlds=logistic", "scale=0.02"]
    options = [word for setting in [*settings, "replications=1"] for word in ("--set", setting)]
    output_directory = tmp_path / "out"
    command = ["study", "model_suite", "--workers", "1", "--out", str(output_directory), *options]
    assert CliRunner().invoke(app, command).exit_code == 0
    rows = pl.read_csv(output_directory / "runs.csv")
    assert rows.select("model", "world_seed").rows() == [("CE", 1000), ("mine", 1000), ("SE", 1000)]


@pytest.mark.slow
def test_the_fitted_world_runs_on_a_log_and_resumes(tmp_path):
    traffic = rtb.SyntheticTraffic(4000, features=2, ctr=0.1, categories=[rtb.Category("site", 9)])
    result = rtb.Market(traffic, [rtb.Bidder("a", models.Constant(1), 99)]).run(watch=["a"])
    log = result.bid_log("a").select("time", "price", "click", "x0", "x1", "site")
    runner = studies.Runner(1, folder=tmp_path)
    arguments = SMALL | {"worlds": FITTED_WORLD, "log": log, "runner": runner}
    first, second = (studies.run_model_suite(**arguments) for _ in range(2))
    assert first.rows["share"].is_between(0, 1, closed="none").all()
    assert first.rows.equals(second.rows)
    assert runner.reused_run_count == 2
    market = studies.create_world(FITTED_WORLD, 0, log=log)
    assert market.bidders[0].value == pytest.approx(log["price"].mean() / 0.01)


class FailingModel:
    fitted = False

    def fit(self, log):
        raise ValueError("singular design")

    def predict(self, log):
        return np.full(len(log), 0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": "absent.py"}, "'absent.py', which is neither a file"),
        ({"models": [models.CE(penalty=3)]}, "two models have the name 'CE'"),
        ({"models": {"number": 3}}, "model 'number' needs the methods"),
        ({"models": "Constant"}, "model 'Constant': .*missing"),
        ({"models": FailingModel}, "'FailingModel' in the world 'logistic' .*singular design"),
        ({"worlds": ["linear"]}, "worlds must be one of .*'linear'"),
        ({"worlds": []}, "at least one world"),
        ({"worlds": FITTED_WORLD}, "requires log"),
        ({"worlds": FITTED_WORLD, "log": rtb.SyntheticTraffic()}, "log must be a log"),
        ({"log": "bids.csv"}, "log has no effect"),
        ({"seed": 500}, "below 1000, but seed=500"),
        ({"scale": 0}, "scale must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, monkeypatch):
    monkeypatch.delenv("RTBSIM_DATA", raising=False)
    with pytest.raises(rtb.InputError, match=message):
        studies.run_model_suite(**SMALL | arguments)
