"""The pacing metrics, the suite, the ship check and their command."""

import datetime

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import rtbsim as rtb
from rtbsim import InputError, models, pacing, report, studies
from rtbsim.cli import app
from rtbsim.studies.pacing_benchmark.cases import DAY
from rtbsim.studies.pacing_benchmark.log_cases import create_log_cases

SMALL_SETTING = studies.PacingSetting(requests_per_day=5000)
UNPACED_SOURCE = """
class Unpaced:
    interval = "1h"

    def update(self, status):
        return 1.0

def pacer():
    return Unpaced()
"""


def run_steady_market(pacer=None, budget=None, hours=24, **market):
    """A request a minute, each won at a price of 1 if the bid allows, and each clicked."""
    row_count = 60 * hours
    log = pl.DataFrame(
        {
            "time": 60.0 * np.arange(row_count),
            "click": np.ones(row_count, "i1"),
            "price": [1.0] * row_count,
        }
    )
    bidder = rtb.Bidder("a", models.Constant(1.0), 4.0, pacer=pacer, budget=budget)
    return rtb.Market(
        rtb.LogTraffic(log, True), [bidder], duration=3600 * hours, report_every="1h", **market
    ).run()


class ScriptedPacer:
    interval = "1h"

    def __init__(self, get_multiplier):
        self.get_multiplier = get_multiplier

    def update(self, status):
        return self.get_multiplier(int(status.time // 3600))


def create_log(days=2, row_count=4000):
    rng = np.random.default_rng(0)
    pctr = rng.uniform(0.01, 0.1, row_count)
    return pl.DataFrame(
        {
            "time": np.sort(rng.uniform(0, days * DAY, row_count)),
            "price": rng.lognormal(-3, 1, row_count),
            "click": (rng.random(row_count) < pctr).astype("i1"),
            "pctr": pctr,
        }
    )


def test_measures_of_a_budget_spent_in_half_the_time():
    measures = studies.pacing_measures(run_steady_market(budget=720), "a", pacing.Goal(cpc=0.8))
    assert measures == pytest.approx(
        {
            "budget_used": 1,
            "plan_deviation": 0.25,
            "exhausted_at": 0.5,
            "violation": 0.25,
            "over_delivery": 0,
            "volatility": 0,
            "settling_time": DAY,
            "overshoot": 12,  # the twelfth hour spends all that was left for thirteen
        }
    )


def test_settling_and_volatility():
    late_pacer = ScriptedPacer(lambda hour: 0.1 if hour < 2 else 1.0)
    measures = studies.pacing_measures(run_steady_market(late_pacer, budget=1320), "a", since="1h")
    assert measures["settling_time"] == 3600
    assert measures["overshoot"] == pytest.approx(0)
    assert measures["volatility"] == pytest.approx(np.log(10) / np.sqrt(23))


def test_over_delivery_is_that_of_the_worst_period():
    second_day_pacer = ScriptedPacer(lambda hour: float(hour >= 24))
    result = run_steady_market(
        second_day_pacer, rtb.Budget(per_period=1000, enforce=False), hours=48
    )
    measures = studies.pacing_measures(result, "a")
    assert (measures["over_delivery"], measures["budget_used"]) == pytest.approx((0.44, 0.72))


def test_a_cut_budget_is_measured_against_its_final_value():
    def cut_budget(sim):
        yield sim.wait("12h")
        sim.bidders["a"].budget = 1080

    pacer = ScriptedPacer(lambda hour: float(hour < 12 or hour % 2))
    measures = studies.pacing_measures(
        run_steady_market(pacer, 1440, processes=[cut_budget]), "a", since="12h"
    )
    assert measures["budget_used"] == pytest.approx(1)
    assert measures["plan_deviation"] == pytest.approx(30 / 1080 / 4)


def test_a_bidder_without_a_budget_has_no_measures():
    with pytest.raises(InputError, match="no budget"):
        studies.pacing_measures(run_steady_market(), "a")


def test_a_log_day_is_planned_from_the_day_before_only():
    log = create_log().filter((pl.col("time") >= DAY) | (pl.col("time") < DAY / 2))
    first, second = (case.market for case in create_log_cases(log, 5, 0.25))
    assert first.bidders[0].plan == rtb.Curve.flat()
    assert second.bidders[0].plan.integrate_until(DAY / 2) > 0.95 * DAY
    assert (first.burn_in, second.burn_in) == (0, DAY)


def test_a_short_last_day_has_its_part_of_the_budget():
    assert len(create_log_cases(create_log(2.1), 5, 0.25)) == 2
    check = studies.ship_check("Dual", "Dual", create_log(1.5, 12_000), budget=20.0)
    assert check.rows["budget_used"].to_list() == pytest.approx([1] * 4, abs=0.02)
    case = create_log_cases(create_log(1.5, 12_000), 5, 0.25, budget=20.0)[1]
    spent = case.create_market(lambda bidder: bidder, [20.0], True).run().summary["spend"][0]
    assert spent == pytest.approx(10, rel=0.05)


def test_log_days_begin_at_local_midnight():
    start = datetime.datetime(2026, 1, 5, 16, tzinfo=datetime.UTC)
    log = create_log(1 + 1 / 3).with_columns(calendar_time=start + pl.duration(seconds="time"))
    evening, full_day = create_log_cases(log, 5, 0.25, budget=24.0)
    assert (evening.budget, full_day.budget) == pytest.approx((8, 24))
    expected_count = (log["calendar_time"].dt.day() == 6).sum()
    assert full_day.market.run().summary["requests"][0] == expected_count
    check = studies.ship_check("Dual", "Dual", log, budget=6.0)
    assert check.rows["budget_used"].to_list() == pytest.approx([1] * 4, abs=0.05)


def test_a_first_price_log_runs_at_first_price_with_shaded_bids():
    bid = pl.Series(np.random.default_rng(1).lognormal(-3, 0.6, 4000))
    log = create_log().with_columns(bid=bid, won=bid > pl.col("price"))
    log = log.with_columns(
        price=pl.when("won").then("bid"), click=pl.when("won").then("click"), first_price="won"
    )
    for case in create_log_cases(log, 5, 0.25):
        result = case.market.run(watch=["paced"])
        wins = result.bid_log("paced").filter("won")
        assert result.market.exchange.pricing == "first"
        assert wins["price"].to_numpy() == pytest.approx(wins["bid"].to_numpy())
        assert wins["bid"].sum() < 0.9 * (wins["pctr"] * wins["click_value"]).sum()
    check = studies.ship_check("Dual", "Dual", log)
    assert check.rows["share"].min() > 0.5
    assert any("imputed" in warning for warning in check.warnings)


def test_the_default_click_value_leaves_out_the_disclosed_prices_of_lost_bids():
    log = create_log(1).with_columns(won=pl.col("price") < 0.05, bid=0.05)
    log = log.with_columns(click=pl.when("won").then("click"))
    (case,) = create_log_cases(log, 5, 0.25)
    expected_value = log.filter("won")["price"].sum() / log["click"].sum()
    assert case.market.bidders[0].value == pytest.approx(expected_value)


def test_an_untimed_log_is_cut_into_days_without_losing_a_row():
    cases = create_log_cases(create_log().drop("time"), 4, 0.25)
    assert [case.market.run().summary["requests"][0] for case in cases] == [1000] * 4


def test_the_suite_pairs_its_pacers_and_numbers_duplicate_names(tmp_path, monkeypatch):
    monkeypatch.delenv("RTBSIM_DATA", raising=False)
    suite = studies.pacing_suite(
        ["Dual", pacing.Dual(), "AsFastAsPossible"],
        built_in=False,
        setting=SMALL_SETTING,
        cases=["calm day", "slack budget", "real log"],
        replications=2,
    )
    assert suite.summary["pacer"].to_list() == ["Dual", "Dual (2)", "AsFastAsPossible"]
    assert suite.summary["tied_for_best"].to_list() == [True, True, False]
    assert suite.differences()["difference"][0] == 0
    assert suite.summary["share"][0] == pytest.approx(
        suite.rows.filter(pacer="Dual")["share"].mean()
    )
    slack = suite.rows.filter(case="slack budget", pacer="AsFastAsPossible")
    assert slack["share"].to_list() == pytest.approx([1, 1])
    assert suite.rows["binding"].to_list() == [True] * 6 + [False] * 6
    assert "skipped" in report.page(suite).warnings[0]


def test_a_function_is_given_the_goal():
    goal = pacing.Goal("clicks", cpc=0.05)
    suite = studies.pacing_suite(
        {"with goal": lambda goal: pacing.Dual(goal=goal), "without goal": pacing.Dual()},
        built_in=False,
        setting=studies.PacingSetting(20_000, ctr=0.1, goal=goal),
        cases="calm day",
        replications=1,
    )
    with_goal, without_goal = suite.rows["violation"]
    assert with_goal < 0.15 and without_goal > 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pacers": ["nothing.py"]}, "no file nothing.py"),
        ({"pacers": [lambda: 3], "built_in": False}, "has an `interval`"),
        ({"built_in": False}, "no pacers"),
        ({"cases": ["storm"]}, "a case must be one of"),
    ],
)
def test_invalid_suite_arguments_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        studies.pacing_suite(setting=SMALL_SETTING, **settings)


def test_a_file_is_reset_for_each_run_and_a_changed_import_invalidates_saved_runs(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from gains import START\n"
        "class Fading:\n"
        "    interval, seen = 3600, []\n"
        "    def update(self, status):\n"
        "        self.seen.append(status.time)\n"
        "        return START / len(self.seen)\n"
        "def pacer(): return Fading()"
    )

    def compute_shares(start):
        (tmp_path / "gains.py").write_text(f"START = {start}")
        runner = studies.Runner(1, folder=tmp_path / "runs")
        pacer_path = tmp_path / "mine.py"
        check = studies.ship_check(pacer_path, pacer_path, create_log(1), runner=runner)
        return check.rows["share"].to_list()

    new, baseline = compute_shares(1)
    assert new == baseline > 0 and compute_shares(0) == [0, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("raise SystemExit(0)", "new.py called sys.exit"),
        ("def pacer(): raise SystemExit(0)", "pacer 'new': SystemExit.*new.py, line 1"),
        (UNPACED_SOURCE.replace("1.0", "1 / 0"), "pacer 'new'.*ZeroDivisionError.*new.py, line 6"),
    ],
)
def test_a_file_that_exits_or_raises_is_an_error_and_not_a_failed_check(tmp_path, text, message):
    (tmp_path / "new.py").write_text(text)
    with pytest.raises(InputError, match=message):
        studies.ship_check(tmp_path / "new.py", "Dual", create_log(1))


def test_a_pacer_that_relies_on_budget_enforcement_fails():
    check = studies.ship_check(ScriptedPacer(lambda hour: 1.0), "Dual", create_log())
    assert not check.passed
    assert check.checks.filter(~pl.col("passed"))["check"].to_list() == ["loss", "overspend"]
    assert check.days["overspend"].mean() == pytest.approx(3, abs=0.1)  # the budget is a quarter


def test_the_exit_code_reports_whether_the_check_passed(tmp_path):
    (new := tmp_path / "new.py").write_text(UNPACED_SOURCE)
    create_log().write_parquet(log := tmp_path / "log.parquet")
    shared_arguments = [
        "--baseline",
        "Dual",
        "--log",
        str(log),
        "--unit",
        "impression",
        "--workers",
        "1",
    ]

    def invoke_ship_check(*arguments):
        return CliRunner().invoke(
            app, ["pacing", *arguments, *shared_arguments], catch_exceptions=False
        )

    failed = invoke_ship_check(str(new))
    assert failed.exit_code == 1 and "Do not ship" in failed.stdout
    assert invoke_ship_check(str(new), "--max-loss", "1", "--max-overspend", "5").exit_code == 0
    assert invoke_ship_check("Dual").exit_code == 0


@pytest.mark.parametrize("changed", ["gains.py", "log.parquet"])
def test_output_from_another_helper_or_log_is_not_overwritten(tmp_path, monkeypatch, changed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rtbsim.cli.console.show", lambda page, out: None)
    (tmp_path / "new.py").write_text("from gains import pacer")
    (tmp_path / "gains.py").write_text(UNPACED_SOURCE)
    create_log(1).write_parquet("log.parquet")
    command = ["pacing", "new.py", "--baseline", "new.py", "--log", "log.parquet", "--out", "out"]
    command += ["--unit", "impression", "--max-overspend", "9"]
    assert [CliRunner().invoke(app, command).exit_code for _ in range(2)] == [0, 0]
    if changed == "gains.py":
        (tmp_path / changed).write_text(UNPACED_SOURCE.replace("1.0", "0.5"))
    else:
        create_log(1, 3000).write_parquet(changed)
    assert "other settings" in str(CliRunner().invoke(app, command).exception)


@pytest.mark.slow
def test_the_command_writes_the_whole_suite(tmp_path, data):
    (pacer_path := tmp_path / "mine.py").write_text(UNPACED_SOURCE)
    command = ["pacing", str(pacer_path), "--replications", "2", "--set", "requests_per_day=5000"]
    command += ["--seed", "7", "--workers", "2", "--out", str(tmp_path / "out")]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    cases = pl.read_csv(tmp_path / "out" / "cases.csv")
    assert cases.shape == (13, 11)
    assert cases["Recommended"].mean() > 0.95
    assert cases["mine"].mean() < 0.5
    assert (tmp_path / "out" / "report.html").exists()
