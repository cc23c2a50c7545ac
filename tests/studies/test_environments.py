import importlib.util
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AsyncVectorEnv

import rtbsim as rtb
from rtbsim import models, strategies
from rtbsim.simulation.simulation import Simulation
from rtbsim.studies import hindsight
from rtbsim.studies.environments import OBSERVATION, BiddingEnv, ParallelBiddingEnv

needs_pettingzoo = pytest.mark.skipif(
    importlib.util.find_spec("pettingzoo") is None,
    reason="PettingZoo has no release for Python 3.15",
)


def create_market(exchange=None, **settings):
    bidder = rtb.Bidder("me", **{"model": models.Oracle(), "budget": 8.0} | settings)
    rival = rtb.Bidder("rival", models.Oracle(), ad="rival")
    return rtb.Market(
        rtb.SyntheticTraffic(3000, ctr=0.02), [bidder, rival], exchange or rtb.Exchange()
    )


def run_episode(env, seed, multiplier=0.5):
    observations = [env.reset(seed=seed)[0]]
    rewards = []
    terminated = False
    while not terminated:
        observation, reward, terminated, _, _ = env.step([multiplier])
        observations.append(observation)
        rewards.append(reward)
    return np.array(observations), np.array(rewards)


@pytest.mark.filterwarnings("error", "ignore:.*symmetric and normalized")
def test_the_environment_passes_the_gymnasium_checker():
    check_env(BiddingEnv(create_market(), "me", "4h"), skip_render_check=True)


@needs_pettingzoo
@pytest.mark.filterwarnings("error")
def test_the_parallel_environment_passes_the_pettingzoo_checkers():
    from pettingzoo.test import parallel_api_test, parallel_seed_test

    parallel_api_test(ParallelBiddingEnv(create_market(start="5h", end="13h"), interval="4h"))
    parallel_seed_test(lambda: ParallelBiddingEnv(create_market(), interval="4h"))


def test_a_reset_environment_equals_a_new_one():
    learning_market = create_market(model=models.CE(), retrain_every="6h")
    reused_env = BiddingEnv(learning_market, "me", "5h")
    new_env = BiddingEnv(learning_market, "me", "5h")
    other = run_episode(reused_env, 1)
    reused_env.reset()
    reused_env.step([2.0])
    first = run_episode(reused_env, 7)
    second = run_episode(new_env, 7)
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))
    assert not np.array_equal(first[1], other[1])


@pytest.mark.parametrize("reward", ["profit", "expected_profit", "clicks", "predicted_clicks"])
def test_a_constant_action_is_the_plain_market(reward):
    env = BiddingEnv(create_market(), "me", "5h", reward)
    _, rewards = run_episode(env, 3)
    expected = create_market(strategy=strategies.Linear(0.5)).run(3).summary
    assert len(rewards) == 5
    assert rewards.sum() == pytest.approx(expected[reward][0])
    assert env.result.summary["spend"].to_list() == pytest.approx(expected["spend"].to_list())


def test_rewards_include_clicks_billed_after_the_end():
    click_billed_market = create_market(
        rtb.Exchange(quality=models.Oracle(), billing="click"), budget=None
    )
    env = BiddingEnv(
        replace(
            click_billed_market, traffic=replace(click_billed_market.traffic, click_delay="3h")
        ),
        "me",
    )
    assert run_episode(env, 0, 1.0)[1].sum() == pytest.approx(env.result.summary["profit"][0])


def test_the_result_is_built_only_when_it_is_read(monkeypatch):
    env = BiddingEnv(create_market(), "me", "12h")
    assert env.result is None
    with monkeypatch.context() as patch:
        patch.setattr(Simulation, "finish", lambda _: pytest.fail("the result was built"))
        _, rewards = run_episode(env, 0)
    assert env.result is env.result
    assert env.result.summary["profit"][0] == pytest.approx(rewards.sum())
    env.reset()
    assert env.result is None


def test_an_agent_sees_spend_only_as_reported():
    def observe_budget_left(lag):
        env = BiddingEnv(create_market(rtb.Exchange(report_lag=lag)), "me", "4h")
        return run_episode(env, 0)[0][:-1, OBSERVATION.index("budget_left")]

    immediate = observe_budget_left(0)
    delayed = observe_budget_left("4h")
    assert immediate[1] < 1
    assert delayed[1:] == pytest.approx(immediate[:-1])


@needs_pettingzoo
def test_agents_compete_and_the_result_supports_hindsight():
    def run_first_step(rival):
        env = ParallelBiddingEnv(
            create_market(), interval="1d", reward="expected_profit", watch=True
        )
        env.reset(0)
        rewards = env.step({"me": 1.0, "rival": rival})[1]
        assert env.agents == []
        assert hindsight(env.result, "me").achieved == pytest.approx(rewards["me"], rel=1e-5)
        return rewards["me"]

    assert run_first_step(0.0) > run_first_step(2.0)


def test_misuse_is_refused():
    with pytest.raises(rtb.InputError, match="different bidders"):
        BiddingEnv(create_market(), "you")
    env = BiddingEnv(create_market(), "me", "1d")
    with pytest.raises(rtb.InputError, match="reset"):
        env.step([1.0])
    env.reset(seed=0)
    with pytest.raises(rtb.InputError, match="finite"):
        env.step([np.nan])
    env.step([1.0])
    with pytest.raises(rtb.InputError, match="reset"):
        env.step([1.0])


def test_without_pettingzoo_only_the_parallel_environment_is_unavailable(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    spec = importlib.util.find_spec("rtbsim.studies.environments")
    environments = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(environments)
    assert len(run_episode(environments.BiddingEnv(create_market(), "me", "12h"), 0)[1]) == 2
    remedy = "no release for Python 3.15" if sys.version_info >= (3, 15) else "pip install"
    with pytest.raises(ImportError, match=f"needs PettingZoo.*{remedy}"):
        environments.ParallelBiddingEnv(create_market())


def describe_episode(environment_type, **parameters):
    parameters = {"interval": "12h"} | parameters
    if environment_type is BiddingEnv:
        env = BiddingEnv(create_market(), **{"bidder": "me"} | parameters)
        rewards = run_episode(env, 0, 0.5)[1].tolist()
    else:
        if "bidder" in parameters:
            parameters["bidders"] = [parameters.pop("bidder")]
        env = ParallelBiddingEnv(create_market(), **parameters)
        env.reset(0)
        rewards = []
        while env.agents:
            rewards.append(env.step(dict.fromkeys(env.agents, 0.5))[1])
    try:
        return rewards, len(env.result.trace("me").collect())
    except rtb.InputError:
        return rewards, None


@pytest.mark.parametrize(
    "environment_type", [BiddingEnv, pytest.param(ParallelBiddingEnv, marks=needs_pettingzoo)]
)
@pytest.mark.parametrize(
    "name, valid, invalid",
    [
        ("bidder", "rival", "absent"),
        ("interval", "8h", 0),
        ("reward", "predicted_clicks", "conversions"),
        ("max_multiplier", 0.1, 0),
        ("watch", True, ["rival"]),
    ],
)
def test_each_parameter_acts_or_is_refused(environment_type, name, valid, invalid):
    default = describe_episode(environment_type)
    assert describe_episode(environment_type, **{name: valid}) != default
    with pytest.raises(rtb.InputError, match=name):
        describe_episode(environment_type, **{name: invalid})


def test_reset_options_are_refused():
    with pytest.raises(rtb.InputError, match="options"):
        BiddingEnv(create_market(), "me").reset(options={"budget": 1})


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
def test_a_forking_vector_environment_is_refused():
    with pytest.raises(rtb.InputError, match='context="spawn"'):
        AsyncVectorEnv([lambda: BiddingEnv(create_market(), "me")], context="fork")


VECTOR_SCRIPT = """
import gymnasium, numpy as np, polars as pl, rtbsim as rtb
from rtbsim.studies.environments import BiddingEnv

index = np.arange(5000)
log = rtb.read_log(pl.DataFrame({"time": 10.0 * index, "click": index % 20 == 0, "price_cpm": 1}))

def create_env():
    bidder = rtb.Bidder("a", rtb.models.Constant(0.05))
    return BiddingEnv(rtb.Market(rtb.LogTraffic(log), [bidder]), "a", "6h", "clicks")

if __name__ == "__main__":
    vector = gymnasium.vector.AsyncVectorEnv([create_env])
    vector.reset(seed=0)
    print(vector.step(np.ones((1, 1)))[1][0])
    vector.close()
"""


@pytest.mark.slow
def test_a_default_vector_environment_runs_on_a_log(tmp_path):
    (tmp_path / "train.py").write_text(VECTOR_SCRIPT)
    output = subprocess.check_output([sys.executable, tmp_path / "train.py"], timeout=300)
    assert float(output) == 6 * 3600 / 10 / 20
