"""A run gives the same result in every process, or is refused in every process."""

import itertools
import random

import numpy as np
import pytest

import rtbsim as rtb
from rtbsim.execution.script_loader import Script
from rtbsim.studies import Runner

WORKER_COUNTS = [1, pytest.param(2, marks=pytest.mark.slow)]
STATEFUL_SOURCES = {
    "rng": "import numpy\nrng = numpy.random.default_rng(0)\ndef run(task): return rng.random()",
    "count": "count = 0\ndef run(task):\n    global count\n    count += 1",
    "Pacer.seen": "class Pacer:\n    seen = []\ndef run(task): Pacer.seen.append(task)",
    "memo": "def create(memo):\n    return lambda task: memo.setdefault(0, task)\nrun = create({})",
}


@pytest.mark.parametrize("worker_count", WORKER_COUNTS)
def test_a_modified_variable_is_refused_by_name(tmp_path, worker_count):
    for name, source in STATEFUL_SOURCES.items():
        (tmp_path / "stateful.py").write_text(source)
        run = Script.from_name(tmp_path / "stateful.py", "agents").load_function("run")
        with pytest.raises(rtb.InputError, match=f"a run modified {name}"):
            Runner(worker_count, folder=tmp_path / "runs").map(run, range(2))
    assert not list(tmp_path.glob("runs/*.run"))


@pytest.mark.parametrize("worker_count", WORKER_COUNTS)
def test_a_strategy_that_draws_from_a_shared_generator_is_refused(worker_count):
    noise = np.random.default_rng(0)
    strategy = rtb.strategies.PerImpression(lambda r: r.pctr * noise.uniform(0.2, 2))
    bidder = rtb.Bidder("a", rtb.models.Constant(0.003), strategy=strategy)
    with pytest.raises(rtb.InputError, match=r"modified .*noise"):
        rtb.replicate(rtb.Market(rtb.SyntheticTraffic(500), [bidder]), 2, workers=worker_count)


def test_a_run_may_modify_an_object_of_its_own_task():
    expected = [np.random.default_rng(seed).random() for seed in range(3)]
    generators = [np.random.default_rng(seed) for seed in range(3)]
    assert Runner(1).map(lambda generator: generator.random(), generators) == expected


def test_a_shared_iterator_is_refused():
    levels = itertools.cycle([1, 2])
    with pytest.raises(rtb.InputError, match="share the iterator levels"):
        Runner(1).map(lambda task: next(levels), range(2))


@pytest.mark.parametrize("worker_count", WORKER_COUNTS)
def test_global_generators_give_each_run_its_own_repeatable_noise(worker_count):
    def draw_noise(task):
        return np.random.random(), random.random()

    np.random.seed(0)
    expected = Runner(1).map(draw_noise, [0, 1, 1])
    assert np.random.random() == np.random.RandomState(0).random()
    assert Runner(worker_count).map(draw_noise, [0, 1, 1]) == expected
    assert len(set(np.ravel(expected))) == 6


@pytest.mark.slow
def test_a_tournament_refuses_a_market_that_draws_from_a_shared_generator():
    noise = np.random.default_rng(0)

    def set_reserve(sim):
        sim.exchange.reserve = noise.uniform(0, 0.001)
        yield sim.wait("1h")

    market = rtb.Market(rtb.SyntheticTraffic(500), [rtb.Bidder("seat")], processes=[set_reserve])
    with pytest.raises(rtb.InputError, match=r"modified .*noise"):
        rtb.tournament([rtb.Bidder("agent", rtb.models.Constant(0.01))], market, 2)
