"""Each parameter of the studies changes the result or is refused, in each kind of market.

A case calls a function with its baseline arguments and one change. The completeness tests fail
when a function, parameter or command-line option has no case.
"""

import dataclasses
import functools
import inspect
import itertools
import math
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
import typer
from typer.testing import CliRunner

import rtbsim as rtb
from rtbsim import models, pacing, strategies, studies
from rtbsim.cli import app
from rtbsim.execution.cache_key import compute_fingerprint
from rtbsim.stats.estimation import Bootstrap

pytestmark = pytest.mark.filterwarnings("ignore::rtbsim.errors.ResultWarning")

MARKET_KINDS = ("synthetic", "log", "custom")
RESULT_CLASSES = {
    *("Comparison", "Equilibrium", "Experiment", "Hindsight", "PacingSuite", "Regret", "Replay"),
    *("Replications", "ShipCheck", "Sweep", "Tournament", "ModelSuite"),
}
SLOW_CASES = {
    ("ship_check", "synthetic"),
    ("run_model_suite", "data"),
    ("experiment", "custom"),
    *itertools.product(("tournament", "check"), ("log", "custom")),
}


class Change(NamedTuple):
    """Arguments that replace the baseline's, and the error's pattern if they are refused."""

    arguments: dict
    error_pattern: str | None = None


def expect_refusal(error_pattern, **arguments):
    return Change(arguments, error_pattern)


def create_log(seed=0, row_count=1500):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    ctr = 1 / (1 + np.exp(2.5 - x))
    return pl.DataFrame(
        {
            "time": np.linspace(0, 86_399, row_count),
            "click": (rng.random(row_count) < ctr).astype(np.int8),
            "price": rng.lognormal(-3, 0.8, row_count).round(2) + 0.01,
            "pctr": ctr,
            "x": x,
        }
    )


class CustomTraffic(rtb.Traffic):
    span = 86_400

    def frames(self, seed):
        yield create_log(seed).drop("click").rename({"pctr": "true_ctr"})


@functools.cache
def create_market(kind, value=1.0):
    traffic = {
        "synthetic": rtb.SyntheticTraffic(1500, ctr=0.1),
        "log": rtb.LogTraffic(create_log()),
        "custom": CustomTraffic(),
    }[kind]
    bidders = [
        rtb.Bidder("a", models.Constant(0.1), value, budget=30),
        rtb.Bidder("b", models.Constant(0.06)),
        rtb.Bidder("c", models.Constant(0.02), 2),
    ]
    return rtb.Market(traffic, bidders, report_every="2h")


def create_agent(factor):
    strategy = strategies.PerClick(lambda requests: factor * requests.click_value)
    return rtb.Bidder(f"factor {factor}", models.Constant(0.1), strategy=strategy)


def raise_callback_error(_):
    raise rtb.InputError("callback called")


def bid_under_value(requests):
    return np.sqrt(requests.click_value - 0.9)


RUNNER_CASES = {
    "workers": expect_refusal("workers must be", workers=0),
    "runner": expect_refusal(
        "callback called", runner=studies.Runner(1, progress=raise_callback_error)
    ),
}
STUDY_CASES = RUNNER_CASES | {
    "scheduler": expect_refusal("or a scheduler", scheduler="unused", runner=studies.Runner(1)),
    "replications": 3,
    "seed": 1,
    "level": 0.8,
}


def list_market_cases(kind):
    """Return (baseline arguments, cases by parameter) by function name, on one kind of market."""
    market = create_market(kind)
    other_market = create_market(kind, 2.0)
    result = market.run(watch=["a", "b", "c"])
    other_result = other_market.run(watch=["a", "b", "c"])
    measure_cases = {
        "measure": "clicks",
        "measures": [
            lambda run: {"one": 1},
            expect_refusal("already", measures=lambda run: {"spend": 1}),
        ],
    }
    variants = {"low": {"value": 0.7}, "high": {"value": 1.5}}
    agents = [create_agent(1), create_agent(0.5)]
    experiment_cases = STUDY_CASES | {
        "market": other_market,
        "treatment": 1.5,
        "designs": "user",
        "campaigns": "a",
        "measure": "clicks",
        "period": ["2h", expect_refusal("requires 'switchback'", period="2h", designs="user")],
    }
    regret_cases = {"result": other_result, "bidder": "b"}
    if kind == "log":
        experiment_cases = dict.fromkeys(
            experiment_cases, expect_refusal("needs simulated traffic")
        )
        regret_cases = dict.fromkeys(regret_cases, expect_refusal("needs the true CTR"))
    truth_traffic = dataclasses.replace(create_market("synthetic").traffic, world_seed=1)
    sample_cases = {"traffic": truth_traffic, "rows": 20, "ads": "shoes", "seed": 1}
    best_bid_cases = {
        "traffic": dataclasses.replace(truth_traffic, ctr=0.2),
        "value": 2,
        "ad": Change({"ad": "shoes", "rows": 1000}),
        "exchange": Change({"exchange": rtb.Exchange(pricing="first"), "rows": 1000}),
        "rivals": Change({"rivals": market.bidders[:1], "rows": 1000}),
        "duration": expect_refusal("duration", duration=0),
        "rows": [1000, expect_refusal("rows must be", rows=10)],
    }
    if kind != "synthetic":
        refusal = expect_refusal("needs the ground truth")
        sample_cases = dict.fromkeys(sample_cases, refusal)
        best_bid_cases = dict.fromkeys(best_bid_cases, refusal)
    return {
        "replicate": (
            {"market": market, "replications": 2},
            STUDY_CASES | measure_cases | {"market": other_market},
        ),
        "compare": (
            {"market": market, "variants": variants, "seat": "a", "replications": 2},
            STUDY_CASES
            | measure_cases
            | {
                "market": dataclasses.replace(market, bidders=market.bidders[:1]),
                "variants": {"low": {"value": 0.7}},
                "seat": "b",
                "baseline": "low",
            },
        ),
        "sweep": (
            {
                "scenario": functools.partial(create_market, kind),
                "grid": {"value": [0.7, 1.5]},
                "replications": 2,
            },
            STUDY_CASES
            | measure_cases
            | {
                "scenario": lambda value: create_market(kind, 2 * value),
                "grid": {"value": [0.7, 2]},
                "bidder": "b",
                "highest": [False, expect_refusal("highest must be", highest="lowest")],
            },
        ),
        "tournament": (
            {"agents": agents, "market": market, "replications": 2, "seats": ["a", "b"]},
            STUDY_CASES
            | {
                "agents": Change({"agents": agents[:1]}),
                "market": other_market,
                "format": "duels",
                "payoff": "clicks",
                "seats": ["a", expect_refusal("two seats", seats=["a", "b", "c"], format="duels")],
                "time_limit": expect_refusal("time_limit must be", time_limit=0),
                "announce": expect_refusal("callback called", announce=raise_callback_error),
            },
        ),
        "check": (
            {
                "agent": dataclasses.replace(
                    agents[0], strategy=strategies.PerClick(bid_under_value)
                ),
                "market": market,
            },
            {
                "agent": create_agent(-1),
                "market": create_market(kind, 0.5),
                "time_limit": expect_refusal("time_limit must be", time_limit=0),
            },
        ),
        "experiment": (
            {"market": market, "treatment": 1.2, "replications": 2, "designs": "switchback"},
            experiment_cases,
        ),
        "hindsight": (
            {"result": result, "bidder": "a"},
            {
                "result": other_result,
                "bidder": "b",
                "goal": [
                    "clicks",
                    expect_refusal("needs traffic with conversions", goal="conversions"),
                ],
                "budget": 5,
                "limit": 0.3,
                "truth": True,
            },
        ),
        "regret": ({"result": result, "bidder": "a"}, regret_cases),
        "market_equilibrium": ({"result": result}, {"result": other_result}),
        "pacing_measures": (
            {"result": result, "bidder": "a"},
            {
                "result": other_result,
                "bidder": expect_refusal("no budget", bidder="b"),
                "goal": pacing.Goal(cpc=0.1),
                "since": ["4h", expect_refusal("less than the duration", since="2d")],
            },
        ),
        "shown_at_random": ({"traffic": market.traffic, "rows": 10}, sample_cases),
        "best_bid": ({"traffic": market.traffic}, best_bid_cases),
    }


def list_pacing_cases(kind):
    """As `list_market_cases`, for the pacing suite on its own cases or on a log."""
    on_log = kind == "log"
    small = studies.PacingSetting() if on_log else studies.PacingSetting(1000, ctr=0.05)
    log = create_log().drop("time") if on_log else None
    pacer = pacing.Throttle("2h")
    suite_arguments = {"pacers": [pacer], "built_in": False, "setting": small, "log": log}
    suite_arguments |= {"cases": "real log" if on_log else "calm day", "replications": 1}
    ship_arguments = {"new": pacer, "baseline": pacing.Dual("2h"), "setting": small, "log": log}
    ship_arguments |= {"replications": 1}
    setting_values = {
        "requests_per_day": 2000,
        "tightness": 0.1,
        "value": 2,
        "ctr": 0.1,
        "price": 0.3,
        "spread": 0.5,
        "world_seed": 1,
        "goal": pacing.Goal("clicks"),
    }
    setting_cases = {
        name: Change(
            {"setting": dataclasses.replace(small, **{name: value})},
            "no effect on a log" if on_log and name not in ("tightness", "goal") else None,
        )
        for name, value in setting_values.items()
    }
    shared_cases = RUNNER_CASES | {"setting": setting_cases["tightness"], "seed": 1}
    shared_cases |= {"replications": 2}
    log_cases = {"budget": 2.0, "value": 2.0, "report_lag": "3h"}
    threshold_cases = {
        name: Change({"thresholds": studies.Thresholds(**{name: 0.5})})
        for name in ("loss", "underspend", "overspend")
    }
    threshold_cases["violation"] = expect_refusal(
        "no effect", thresholds=studies.Thresholds(violation=1)
    )
    other_log = create_log(1)
    ship_cases = shared_cases | {
        "new": pacing.Dual("3h"),
        "baseline": pacing.Dual("3h"),
        "thresholds": threshold_cases["loss"],
    }
    if on_log:
        ship_cases |= log_cases | {"log": other_log}
        ship_cases["budget"] = [
            2.0,
            expect_refusal("both set", budget=2, **setting_cases["tightness"][0]),
        ]
        ship_cases["setting"] = [setting_cases["tightness"], setting_cases["value"]]
    else:
        ship_cases |= {
            name: expect_refusal("give the log", **{name: v}) for name, v in log_cases.items()
        }
        ship_cases["log"] = expect_refusal("no effect on a log", log=other_log)
    cases = {
        "pacing_suite": (
            suite_arguments,
            shared_cases
            | {
                "pacers": pacing.Dual("3h"),
                "built_in": expect_refusal("no pacers", pacers=[]),
                "cases": expect_refusal("log has no effect", cases="spike") if on_log else "spike",
                "log": other_log if on_log else expect_refusal("log has no effect", log=other_log),
            },
        ),
        "PacingSetting": (suite_arguments, setting_cases),
        "ship_check": (ship_arguments, ship_cases),
    }
    return cases | {"Thresholds": (ship_arguments, threshold_cases)} if on_log else cases


def list_data_cases():
    """As `list_market_cases`, for the functions that take no market."""
    values = np.random.default_rng(0).normal(size=(2, 30))
    rows = pl.DataFrame(
        {"replication": np.arange(30) // 3, "group": [0, 1, 2] * 10, "x": values[0], "y": values[1]}
    ).with_columns(pl.col("x") + 0.45 * pl.col("group"), alias=pl.col("group") + 5)
    table_arguments = {"rows": rows, "by": "group"}
    table_cases = {
        "rows": rows.head(21),
        "by": "alias",
        "level": 0.5,
        "bootstrap": Bootstrap(rows, 5),
    }
    return {
        "replay": (
            {"log": create_log(), "models": {"m": models.Constant(0.1)}, "value": 1},
            {
                "log": create_log(1),
                "models": "CE",
                "train": create_log(1),
                "train_share": [
                    0.5,
                    expect_refusal("no effect", train_share=0.5, train=create_log(1)),
                ],
                "value": 2,
                "budget": math.inf,
                "budget_share": 0.1,
                "win_ties": True,
                "seed": 1,
                "sample_rows": 100,
                "progress": expect_refusal("callback called", progress=raise_callback_error),
                "reading": Change({"nonclick_weight": 2}),
            },
        ),
        "pacing_equilibrium": (
            {"values": np.array([[1, 0.6]]), "budgets": np.array([2, 2]), "pricing": "second"},
            {"values": np.eye(2), "budgets": np.ones(2) / 4, "pricing": "first", "reserves": 0.8},
        ),
        "create_world": (
            {"name": "logistic", "world_seed": 0},
            {
                "name": "nonlinear",
                "world_seed": 1,
                "model": models.EU(),
                "scale": 0.5,
                "log": [
                    Change({"name": "fitted", "log": create_log()}),
                    expect_refusal("log has no effect", log=create_log()),
                ],
            },
        ),
        "run_model_suite": (
            {"built_in": False, "worlds": "logistic", "scale": 0.01, "replications": 1},
            RUNNER_CASES
            | {
                "models": "EU",
                "built_in": True,
                "worlds": "quadratic",
                "log": Change({"worlds": "fitted", "log": create_log()}),
                "scale": 0.02,
                "replications": 2,
                "seed": 1,
                "tuning": True,
            },
        ),
        "replication_seeds": ({"seed": 0, "replications": 2}, {"seed": 1, "replications": 3}),
        "interval": ({"values": values[0]}, {"values": values[1], "level": 0.8}),
        "block_bootstrap": ({"values": values[0]}, {"values": values[1], "seed": 1, "level": 0.8}),
        "summarise": (table_arguments | {"measures": "x"}, table_cases | {"measures": "y"}),
        "differences": (
            table_arguments | {"measure": "x"},
            table_cases | {"measure": "y", "baseline": 1, "correct": False},
        ),
        "standings": (
            table_arguments | {"measure": "x"},
            table_cases | {"measure": "y", "highest": False},
        ),
    }


@functools.cache
def list_cases(kind):
    if kind == "data":
        return list_data_cases()
    return list_market_cases(kind) | ({} if kind == "custom" else list_pacing_cases(kind))


def compute_result_fingerprint(function_name, arguments):
    """Return a fingerprint of a result's figures, without the settings that it merely stores."""
    function_name = {"PacingSetting": "pacing_suite", "Thresholds": "ship_check"}.get(
        function_name, function_name
    )
    result = getattr(studies, function_name)(**arguments)
    names = ("rows", "summary", "ranking", "differences", "intervals", "checks", "matches")
    tables = [
        table for name in names if isinstance(table := getattr(result, name, 0), pl.DataFrame)
    ]
    return compute_fingerprint(tables or result)


def list_function_names():
    exported = vars(studies).items()
    names = {name for name, value in exported if callable(value) and not name.startswith("_")}
    return sorted(names - RESULT_CLASSES - {"Runner"})  # test_runner.py covers Runner.


@pytest.mark.parametrize("function_name", list_function_names())
def test_every_parameter_has_a_case(function_name):
    expected = set(inspect.signature(getattr(studies, function_name)).parameters)
    tables = [list_cases(kind) for kind in (*MARKET_KINDS, "data")]
    covered = [set(table[function_name][1]) for table in tables if function_name in table]
    assert covered
    assert all(names == expected for names in covered)


def list_functions_by_kind():
    for name in list_function_names():
        for kind in (*MARKET_KINDS, "data"):
            if name in list_cases(kind):
                is_slow = (name, kind) in SLOW_CASES
                yield pytest.param(name, kind, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("function_name, kind", list(list_functions_by_kind()))
def test_each_parameter_changes_the_result_or_is_refused(function_name, kind):
    baseline_arguments, cases = list_cases(kind)[function_name]
    get_baseline = functools.cache(
        lambda: compute_result_fingerprint(function_name, baseline_arguments)
    )
    ignored = []
    for parameter, values in cases.items():
        for value in values if isinstance(values, list) else [values]:
            change = value if isinstance(value, Change) else Change({parameter: value})
            arguments = baseline_arguments | change.arguments
            if change.error_pattern is not None:
                with pytest.raises(rtb.InputError, match=change.error_pattern):
                    compute_result_fingerprint(function_name, arguments)
            elif compute_result_fingerprint(function_name, arguments) == get_baseline():
                ignored.append(parameter)
    assert ignored == []


class StudyCalled(Exception):
    """Carries the arguments with which a command called its study."""


class Refused(NamedTuple):
    options: str
    error_pattern: str


COMMON_OPTIONS = {
    "replications": "--replications 3",
    "seed": "--seed 1",
    "workers": "--workers 2",
    "scheduler": "--scheduler unused",
    "out": "--out out",
    "overwrite": Refused("--overwrite", "requires --out"),
}
SHIP_OPTIONS = {
    "max_loss": "--max-loss 0.5",
    "max_underspend": "--max-underspend 0.5",
    "max_overspend": "--max-overspend 0.5",
    "max_violation": "--max-violation 0.5",
    "budget": "--budget 5",
    "value": "--value 5",
    "report_lag": "--report-lag 1h",
}
READER_OPTIONS = {
    "nonclick_weight": "--nonclick-weight 2",
    "unit": "--unit cpm",
    "columns": "--column x=ignore",
    "advertiser": "--advertiser 1",
    "first_price": "--first-price",
    "time_format": "--time-format ms",
    "decimal": "--decimal ,",
    "timezone": "--timezone Asia/Tokyo",
    "source_timezone": "--source-timezone Asia/Tokyo",
    "exchange_rates": "--exchange-rate EUR=1.1",
    "duplicates": "--duplicates first",
}
PACING_OPTIONS = COMMON_OPTIONS | {
    "log": "--log other.csv --unit cpm",
    "goal": "--goal clicks",
    "cpc": "--cpc 2",
    "ros": "--ros 2",
    "settings": "--set tightness=0.5",
}
COMMAND_CASES = {
    "sweep arena budget=1,2": COMMON_OPTIONS
    | {
        "scenario": ["sweep", "campaign", "budget=1,2"],
        "grid": "duration=1h",
        "settings": "--set duration=1h",
        "measure": "--measure clicks",
        "bidder": "--bidder a",
    },
    "tournament flat_dual": COMMON_OPTIONS
    | {
        "agents": "homemade",
        "bundled": "--bundled",
        "scenario": "--scenario campaign",
        "settings": "--set duration=1h",
        "format": "--format duels",
        "payoff": "--payoff clicks",
        "seat": "--seat a",
        "time_limit": "--time-limit 5",
    },
    "check flat_dual": {
        "agents": ["check", "homemade"],
        "scenario": "--scenario campaign",
        "settings": "--set duration=1h",
        "time_limit": "--time-limit 5",
    },
    "pacing Dual": PACING_OPTIONS
    | {name: Refused(options, "add --baseline") for name, options in SHIP_OPTIONS.items()}
    | {name: Refused(options, "--log") for name, options in READER_OPTIONS.items()}
    | {"files": "PID", "case": "--case spike", "alone": "--alone", "baseline": "--baseline PID"},
    "pacing Dual --baseline PID --log log.csv --cpc 1": PACING_OPTIONS
    | SHIP_OPTIONS
    | READER_OPTIONS
    | {
        "files": Refused("PID", "one pacer"),
        "case": Refused("--case spike", "no --case"),
        "alone": Refused("--alone", "no effect"),
        "baseline": "--baseline Smart",
        "ros": Refused("--ros 2", "one limit"),
    },
}


@pytest.mark.parametrize("command_line", COMMAND_CASES)
def test_each_option_reaches_its_study_or_is_refused(command_line, tmp_path, monkeypatch):
    def capture_arguments(*arguments, runner=None, announce=None, **keywords):
        execution = runner and (runner.workers, runner.scheduler, str(runner.folder))
        raise StudyCalled(compute_fingerprint([arguments, keywords, execution]))

    def invoke_command(words):
        error = CliRunner().invoke(app, words).exception
        assert isinstance(error, StudyCalled | rtb.InputError), (words, error)
        return error

    monkeypatch.chdir(tmp_path)
    for name in (
        "sweep",
        "tournament",
        "pacing_suite",
        "ship_check",
        "tournaments.agent_checker.validate_agent",
    ):
        monkeypatch.setattr(f"rtbsim.studies.{name}", capture_arguments)
    monkeypatch.setattr("rtbsim.logs.read_log", lambda path, **options: [str(path), options])
    words = command_line.split()
    cases = COMMAND_CASES[command_line]
    command = typer.main.get_command(app).commands[words[0]]
    assert set(cases) == {parameter.name for parameter in command.params}
    baseline = invoke_command(words)
    assert isinstance(baseline, StudyCalled)
    for name, case in cases.items():
        if isinstance(case, Refused):
            assert case.error_pattern in str(invoke_command(words + case.options.split())), name
        else:
            error = invoke_command(case if isinstance(case, list) else words + case.split())
            assert isinstance(error, StudyCalled), (name, error)
            assert error.args != baseline.args, name
