import collections
import itertools
import math
import os
import signal
import sys
import threading
import time
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats
from typer.testing import CliRunner

import rtbsim as rtb
from rtbsim import models, pacing, strategies, studies
from rtbsim._core.resources import list_bundled_files
from rtbsim.cli import app
from rtbsim.execution import watchdog
from rtbsim.studies.replication.runs import resolve_market
from rtbsim.studies.tournaments import empirical_game, matches, schedule


def create_agent(bid_function, name="agent"):
    return rtb.Bidder(name, models.Constant(0.01), strategy=strategies.PerClick(bid_function))


def create_scaled_agent(factor):
    return create_agent(lambda requests: factor * requests.click_value)


def create_market(values=(1.0, 0.7), request_count=2000):
    seats = [rtb.Bidder(f"seat {value}", models.Constant(0.01), value=value) for value in values]
    return rtb.Market(rtb.SyntheticTraffic(request_count, ctr=0.01), seats, report_every="1d")


def create_faulty_agent(fault):
    """Return an agent that calls `fault` only in the second seat, which is not checked."""

    def compute_bids(requests):
        return fault() if requests.click_value[0] < 1 else 1.0

    return create_agent(compute_bids)


@pytest.mark.parametrize(
    "agent_count, seat_count", [(30, 4), (12, 4), (5, 5), (3, 2), (2, 4), (3, 8)]
)
def test_every_agent_takes_every_seat_equally_often(agent_count, seat_count):
    lineups = schedule.schedule_free_for_all(
        [str(i) for i in range(agent_count)], seat_count, seed=1
    )
    assignment_counts = collections.Counter(
        item for lineup in lineups for item in enumerate(lineup) if item[1]
    )
    assert (
        len(assignment_counts) == agent_count * seat_count
        and len(set(assignment_counts.values())) == 1
    )
    assert all(len(set(lineup) - {None}) == min(agent_count, seat_count) for lineup in lineups)


def test_no_pair_of_thirty_agents_meets_twice_in_a_replication():
    lineups = schedule.schedule_free_for_all([str(i) for i in range(30)], 4, seed=1)
    pairs = [pair for lineup in lineups for pair in itertools.combinations(sorted(lineup), 2)]
    assert len(lineups) == 30 and len(set(pairs)) == len(pairs)


@pytest.mark.parametrize(
    "matrix, expected_shares",
    [
        ([[3, 0], [5, 1]], [0, 1]),
        ([[-2, 2], [0, 1]], [1 / 3, 2 / 3]),
        ([[0, -1, 2], [1, 0, -1], [-2, 1, 0]], [0.25, 0.5, 0.25]),
    ],
    ids=["prisoners", "hawk and dove", "rock-paper-scissors"],
)
def test_known_equilibria(matrix, expected_shares):
    game = empirical_game.solve_empirical_game(
        list("abc"[: len(expected_shares)]), np.array(matrix)
    )
    assert game.equilibrium["share"].to_list() == pytest.approx(expected_shares, abs=0.01)
    assert game.settled and game.equilibrium["gain"].max() < 0.01


def test_identical_agents_tie_and_rank_above_an_overbidder():
    result = rtb.tournament(
        {
            "a": create_scaled_agent(1),
            "copy": create_scaled_agent(1),
            "overbidder": create_scaled_agent(9),
        },
        create_market(),
        4,
    )
    assert result.ranking["rank"].to_list() == [1, 1, 3]
    assert result.ranking["chance_first"].to_list() == pytest.approx([0.5, 0.5, 0], abs=0.01)
    assert result.differences["significant"].to_list() == [False, True, True]


def test_truthful_bids_are_the_equilibrium_of_second_price_duels(tmp_path):
    agents = {
        "low": create_scaled_agent(0.4),
        "true": create_scaled_agent(1),
        "high": create_scaled_agent(3),
    }
    result = rtb.tournament(agents, create_market(), 2, format="duels")
    assert result.game.equilibrium.filter(agent="true")["share"][0] > 0.99
    assert "Payoff matrix" in result.report(tmp_path).read_text()


def test_a_forfeit_gives_the_result_of_a_tournament_without_that_agent():
    agents = {"a": create_scaled_agent(1), "b": create_scaled_agent(0.5)}
    faulty = {
        "raises": create_faulty_agent(lambda: 1 / 0),
        "invalid": create_faulty_agent(lambda: np.nan),
    }
    faulty["quits"] = create_faulty_agent(sys.exit)
    faulty["signals"] = create_faulty_agent(lambda: signal.default_int_handler(2, None))
    result = rtb.tournament(agents | faulty, create_market(), 2)
    assert_frame_equal(result.ranking, rtb.tournament(agents, create_market(), 2).ranking)
    invalid, quits, raises, signals = result.forfeits["reason"]
    assert "SystemExit" in quits and "KeyboardInterrupt" in signals
    assert "ZeroDivisionError" in raises and "returned nan" in invalid


def test_an_agent_that_hangs_or_exits_forfeits_without_a_time_limit(monkeypatch):
    monkeypatch.setattr(matches, "CALL_TIMEOUT_SECONDS", 3.0)
    monkeypatch.setattr(watchdog, "_STALL_REPORT_SECONDS", 1.0)
    faulty = {
        "exits": create_faulty_agent(lambda: os._exit(1)),
        "hangs": create_faulty_agent(lambda: time.sleep(9999)),
    }
    messages = []
    result = rtb.tournament(
        {"a": create_scaled_agent(1)} | faulty, create_market(), 1, announce=messages.append
    )
    reasons = dict(result.forfeits.iter_rows())
    assert "ended the process" in reasons["exits"]
    assert "time limit of 3 s" in reasons["hangs"]
    assert any(message.startswith("Waiting for hangs") for message in messages)
    assert_frame_equal(
        result.matches, rtb.tournament({"a": create_scaled_agent(1)}, create_market(), 1).matches
    )


@pytest.mark.slow
def test_a_hang_in_the_compiled_loop_is_attributed_to_its_agent(monkeypatch):
    def bid_value(state, auction):
        return auction.value * auction.pctr

    def hang_in_second_seat(state, auction):
        while auction.value < 1 and state[0] >= 0:
            state[0] = (state[0] + 1) % 7
        return auction.value * auction.pctr

    monkeypatch.setattr(matches, "CALL_TIMEOUT_SECONDS", 3.0)
    agents = {
        rule.__name__: replace(
            create_scaled_agent(1), strategy=strategies.PerAuction(rule, [0], compile=True)
        )
        for rule in (bid_value, hang_in_second_seat)
    }
    result = rtb.tournament(agents, create_market(), 1)
    assert result.forfeits["agent"].to_list() == ["hang_in_second_seat"]


def test_the_default_market_has_a_new_world_in_each_replication():
    """The slopes of world 0 give a linear model its full advantage in that world alone."""
    coefficients = rtb.SyntheticTraffic(ctr=0.004).coefficients()
    informed = rtb.Bidder("informed", models.Logistic(coefficients))
    agents = [informed, rtb.Bidder("constant", models.Constant(0.004))]
    parameters = {"requests_per_day": 3000, "budget": 100}

    def compute_advantage(**world):
        arena = resolve_market("arena", parameters | world)
        rows = rtb.tournament(agents, replace(arena, bidders=arena.bidders[:1]), 6).rows
        informed, constant = (rows.filter(agent=agent.name)["payoff"] for agent in agents)
        return informed / constant

    assert compute_advantage().max() < compute_advantage(world_seed=0).min()


def test_a_notebook_class_still_reads_its_globals_after_a_tournament():
    notebook_globals = {"__name__": "__main__"}
    exec(
        "class Fixed:\n interval = 3600\n def update(self, status): return LEVEL", notebook_globals
    )
    agent = rtb.Bidder("a", models.Constant(0.01), pacer=notebook_globals["Fixed"]())
    spend = []
    for notebook_globals["LEVEL"] in (1.0, 0.0):
        spend.append(rtb.tournament(agent, create_market([1.0]), 1).rows["spend"][0])
    assert spend[0] > spend[1] == 0


def test_oracle_is_refused():
    with pytest.raises(rtb.InputError, match="Oracle"):
        rtb.tournament(
            [rtb.Bidder("oracle", models.Oracle()), create_scaled_agent(1)], create_market()
        )


def test_a_tournament_on_a_log_has_bootstrap_intervals():
    rng = np.random.default_rng(0)
    log = pl.DataFrame({"click": rng.binomial(1, 0.01, 9000), "price": rng.uniform(0, 0.02, 9000)})
    replay = rtb.Market(rtb.LogTraffic(log), [rtb.Bidder("seat")])
    ranking = rtb.tournament([create_scaled_agent(1), create_scaled_agent(0.5)], replay).ranking
    assert ((ranking["low"] < ranking["payoff"]) & (ranking["payoff"] < ranking["high"])).all()


class BatchDependentModel:
    learns = False

    def fit(self, log):
        return self

    def predict(self, log):
        return np.full(len(log), 0.01) * (log["x0"] > log["x0"].mean()).to_numpy()


def create_agent_with_unseeded_factor():
    factor = np.random.default_rng().uniform(0.5, 1)
    return create_agent(lambda requests: factor)


@pytest.mark.parametrize(
    "agent, problem",
    [
        (
            create_agent(lambda requests: np.exp(np.roll(requests.features[:, 0], -1))),
            "strategy depends on other",
        ),
        (
            create_agent(lambda requests: requests.random / requests.random.mean()),
            "strategy depends on other",
        ),
        (rtb.Bidder("batch_dependent", BatchDependentModel()), "model depends on other"),
        (create_agent(lambda requests: np.random.random(len(requests))), "unseeded"),
        (create_agent_with_unseeded_factor, "unseeded"),
        (create_agent(lambda requests: -1.0), "not negative"),
        (create_agent(lambda requests: sys.exit(0)), "SystemExit"),
        (create_agent(lambda requests: 1 / 0), "by zero (test_tournaments.py, line"),
        (lambda: signal.default_int_handler(2, None), "KeyboardInterrupt"),
        (lambda: 3, "must be Bidder"),
    ],
)
def test_the_checker_names_the_fault(agent, problem):
    (message,) = studies.check(agent, create_market())
    assert problem in message


def test_agent_files_are_found_and_named_by_path(tmp_path):
    text = "import rtbsim as rtb\ndef agent():\n    return rtb.Bidder('x', rtb.models.Constant({}))"
    for name, body in {"ann/agent": 0.004, "bob/agent": 0.002, "bob/broken": "1 / 0"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.py").write_text(text.format(body))
    agents = [str(tmp_path / "ann/agent.py"), str(tmp_path / "bob")]
    settings = ["--set", "requests_per_day=2000", "--set", "duration=1h"]
    options = ["--replications", "2", "--workers", "1", "--out", str(tmp_path / "out")]
    invocation = CliRunner().invoke(
        app, ["tournament", *agents, *settings, *options], catch_exceptions=False
    )
    assert "24 runs" in invocation.output and "broken.py, line 3" in invocation.output
    ranking = pl.read_csv(tmp_path / "out/ranking.csv")
    assert ranking.columns[:5] == ["agent", "rank", "payoff", "low", "high"]
    assert set(ranking["agent"]) == {"ann/agent", "bob/agent"}
    assert CliRunner().invoke(app, ["check", *agents, *settings]).exit_code == 1


@pytest.mark.slow
def test_the_time_limit_stops_a_hang_and_contains_a_crash():
    agents = {"a": create_scaled_agent(1), "hangs": create_faulty_agent(lambda: time.sleep(9999))}
    agents |= {"crashes": create_faulty_agent(lambda: os._exit(1)), "b": create_scaled_agent(0.5)}
    result = rtb.tournament(agents, create_market(), 2, time_limit=1, workers=2)
    crashes, hangs = result.forfeits["reason"]
    assert "ended the process" in crashes and "time limit" in hangs
    expected = rtb.tournament({name: agents[name] for name in "ab"}, create_market(), 2)
    assert_frame_equal(result.matches, expected.matches, check_exact=True)


@pytest.mark.slow
def test_every_bundled_agent_and_built_in_passes_the_check():
    def create_bidders(parameter, *values):
        return [
            rtb.Bidder(type(value).__name__, retrain_every="8h", **{parameter: value})
            for value in values
        ]

    pacers = (pacing.ReturnOnSpend, pacing.AsFastAsPossible)
    rules = (strategies.RLB(), pacing.DualDescent(), strategies.Manual(1.0))
    others = [
        *create_bidders("pacer", *(cls() for cls in pacers)),
        *create_bidders("strategy", *rules),
    ]
    assert len(list_bundled_files("agents")) >= 10
    assert studies.check(None) + studies.check(others) == []


@pytest.mark.slow
def test_the_rankings_intervals_cover_the_true_payoff():
    """Against a uniform price to beat, a bid b gains (CTR − b/2) on a share b/0.02 of requests."""

    class Uniform(rtb.Traffic):
        def frames(self, seed):
            price = np.random.default_rng(seed).uniform(0, 0.02, 200)
            yield pl.DataFrame({"true_ctr": 0.01, "price": price})

    market = rtb.Market(Uniform(), [rtb.Bidder("seat")], duration=200, report_every=200)
    trial_count = 100
    covered_count = 0
    for seed in range(trial_count):
        row = rtb.tournament(create_scaled_agent(1), market, 3, seed, level=0.8).ranking.row(
            0, named=True
        )
        covered_count += row["low"] <= 200 * 0.5 * 0.005 <= row["high"]
    assert stats.binomtest(covered_count, trial_count, 0.8).pvalue > 0.001


@pytest.mark.slow
def test_local_workers_are_the_supervised_processes_and_give_the_same_results(tmp_path):
    def record_process(requests):
        (tmp_path / "processes" / f"{os.getppid()}-{os.getpid()}").touch()
        return requests.click_value

    def draw_reserve(sim):
        sim.exchange.reserve = np.random.uniform(0, 0.005)
        yield sim.wait("1h")

    (tmp_path / "processes").mkdir()
    agents = {"a": create_agent(record_process), "b": create_scaled_agent(0.5)}
    market = replace(create_market(), processes=[draw_reserve])
    runner = studies.Runner(2, folder=tmp_path / "runs")
    result = rtb.tournament(agents, market, 4, runner=runner)
    parent_ids = [path.name.partition("-")[0] for path in (tmp_path / "processes").iterdir()]
    assert parent_ids == [str(os.getpid())] * 2
    assert_frame_equal(result.matches, rtb.tournament(agents, market, 4).matches, check_exact=True)
    assert rtb.tournament(agents, market, 4, runner=runner).reused_run_count == 8


@pytest.mark.slow
def test_an_interrupt_stops_the_matches_that_are_running(monkeypatch):
    def interrupt(fraction):
        raise KeyboardInterrupt

    monkeypatch.setattr(matches, "CALL_TIMEOUT_SECONDS", math.inf)
    # The first match, with "hangs" in the second seat, ends only if its process is killed.
    agents = {"a": create_scaled_agent(1), "hangs": create_faulty_agent(lambda: time.sleep(9999))}
    with pytest.raises(KeyboardInterrupt):
        rtb.tournament(agents, create_market(), 1, runner=studies.Runner(2, progress=interrupt))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("supervisor")]
