"""A saved run is reused exactly while its code, task, packages and inputs are unchanged."""

import functools
import itertools
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim.execution.cache_key import compute_fingerprint
from rtbsim.execution.script_loader import Script
from rtbsim.studies import Runner


def write_data(directory, value):
    directory.mkdir(exist_ok=True)
    pl.DataFrame({"value": [value]}).write_parquet(directory / "0.parquet")
    np.save(directory / "0.npy", value)
    (directory / "0.txt").write_text(str(value))
    with closing(sqlite3.connect(directory / "0.db")) as connection:
        connection.execute(f"pragma user_version = {value}")


def read_database(directory, index):
    with closing(sqlite3.connect(database=f"{directory}/{index}.db")) as connection:
        return connection.execute("pragma user_version").fetchone()[0]


@functools.cache
def read_cached(directory):
    return int((directory / "0.txt").read_text())


READERS = {
    "polars": lambda directory, index: pl.read_parquet(f"{directory}/{index}.parquet").item(),
    "keyword": lambda directory, index: pl.read_parquet(source=directory / "0.parquet").item(),
    "list": lambda directory, index: pl.read_parquet([directory / "0.parquet"]).item(),
    "glob": lambda directory, index: pl.scan_parquet(directory / "*.parquet").collect().item(),
    "numpy": lambda directory, index: int(np.load(directory / f"{index}.npy")),
    "text": lambda directory, index: int((directory / f"{index}.txt").read_text()),
    "expression": lambda directory, index: (
        pl.scan_parquet(directory / "0.parquet").select(pl.col("value")).collect().item()
    ),
    "sqlite": read_database,
    "cached": lambda directory, index: read_cached(directory),
}


@pytest.mark.parametrize("reader", READERS)
def test_runs_are_reused_until_a_file_that_they_read_changes(tmp_path, reader):
    runner = Runner(1, folder=tmp_path / "runs")
    read = functools.partial(READERS[reader], tmp_path / "data")
    write_data(tmp_path / "data", 1)
    assert runner.map(read, [0, 0]) == runner.map(read, [0, 0]) == [1, 1]
    assert runner.reused_run_count == 2
    write_data(tmp_path / "data", 2)
    assert runner.map(read, [0, 0]) == [2, 2]
    assert runner.reused_run_count == 2


class FileTraffic(rtb.Traffic):
    def __init__(self, directory):
        self.directory = directory

    @functools.cached_property
    def requests(self):
        return pl.read_parquet(self.directory / "requests.parquet")

    def frames(self, seed):
        yield self.requests


def test_a_changed_traffic_file_invalidates_runs(tmp_path, caplog):
    def compute_spend(price):
        requests = pl.DataFrame({"true_ctr": [0.01] * 2000, "price": price})
        requests.write_parquet(tmp_path / "requests.parquet")
        market = rtb.Market(FileTraffic(tmp_path), [rtb.Bidder("a", rtb.models.Constant(0.01))])
        study = rtb.replicate(market, 2, runner=Runner(1, folder=tmp_path / "runs"))
        return study.rows.filter(bidder="a")["spend"].to_list()

    for price in (0.001, 0.001, 0.005):
        assert compute_spend(price) == pytest.approx([2000 * price] * 2)
    reports = [text.partition(" from")[0] for text in caplog.messages if "Reused" in text]
    assert reports == ["Reused 0 of 2 runs", "Reused 2 of 2 runs", "Reused 0 of 2 runs"]


@pytest.mark.parametrize("name", ["logs", "logs/day.parquet"])
def test_a_changed_warm_start_log_invalidates_runs(tmp_path, name):
    (tmp_path / "logs").mkdir()
    traffic = rtb.SyntheticTraffic(2000, ctr=0.05)
    watched = rtb.Market(traffic, [rtb.Bidder("a", rtb.models.Constant(0.05))])
    bidder = rtb.Bidder("a", rtb.models.CE(), warm_start=str(tmp_path / name))
    runner = Runner(1, folder=tmp_path / "runs")
    for seed in (0, 1):
        rtb.write_log(watched.run(seed, watch="a").bid_log("a"), tmp_path / "temporary.parquet")
        (tmp_path / "temporary.parquet").replace(tmp_path / "logs/day.parquet")
        for _ in range(2):
            rtb.replicate(rtb.Market(traffic, [bidder]), 1, runner=runner)
        assert runner.reused_run_count == seed + 1


@pytest.mark.parametrize("worker_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_only_the_environment_variables_that_a_run_read_matter(tmp_path, monkeypatch, worker_count):
    runner = Runner(worker_count, folder=tmp_path)

    def read_variable():
        return runner.map(lambda task: os.environ.get("BID_SCALE"), range(2))

    assert read_variable() == [None, None]
    monkeypatch.setenv("BID_SCALE", "confidential")
    assert read_variable() == ["confidential"] * 2
    monkeypatch.setenv("UNRELATED", "1")
    assert read_variable() == ["confidential"] * 2
    assert runner.reused_run_count == 2


def test_what_rtbsim_itself_reads_and_writes_in_a_run_does_not_prevent_reuse(tmp_path, monkeypatch):
    market = rtb.Market(rtb.SyntheticTraffic(500), [rtb.Bidder("a", rtb.models.Constant(0.01))])
    runner = Runner(1, folder=tmp_path)
    for value in ("first", "second"):
        monkeypatch.setenv("UNRELATED", value)
        runner.map(lambda seed: market.run(seed, record=True).auctions, range(2))
    assert runner.reused_run_count == 2


def test_a_new_file_invalidates_a_run_that_looked_for_it(tmp_path):
    runner = Runner(1, folder=tmp_path / "runs")
    path = tmp_path / "override.json"
    assert runner.map(lambda task: path.exists(), [0]) == [False]
    path.touch()
    assert runner.map(lambda task: path.exists(), [0]) == [True]


def test_a_run_that_starts_a_program_is_not_saved(tmp_path):
    with pytest.warns(UserWarning, match="will not resume.*cannot be validated"):
        Runner(1, folder=tmp_path).map(lambda task: subprocess.call([sys.executable, "-V"]), [0])
    assert not list(tmp_path.iterdir())


def test_a_run_that_holds_an_unhashable_object_is_not_reused(tmp_path):
    runner = Runner(1, folder=tmp_path)
    for level in (1, 2):
        with pytest.warns(UserWarning, match="will not resume.*itertools.cycle"):
            assert runner.map(next, [itertools.cycle([level])]) == [level]


def test_a_dict_view_is_hashed_by_content():
    assert compute_fingerprint({1: 2}.values()) == compute_fingerprint({1: 2}.values())
    assert compute_fingerprint({1: 2}.values()) != compute_fingerprint({1: 3}.values())


PACER = """
import dataclasses

@dataclasses.dataclass
class Outer:
    interval: float = 600
    def update(self, status) -> float:
        return 0.9

def create():
    @dataclasses.dataclass
    class Inner:
        scale: float = 1
    return Outer(), Inner()
"""


def test_comments_do_not_change_the_fingerprint(tmp_path):
    def compute_source_fingerprint(source):
        (tmp_path / "pacer.py").write_text(source)
        create = Script.from_name(tmp_path / "pacer.py", "agents").load_function("create")
        return compute_fingerprint([create, create()])

    expected = compute_source_fingerprint(PACER)
    assert compute_source_fingerprint("# comment\n" * 300 + PACER) == expected
    assert compute_source_fingerprint(PACER.replace("= 1", "= 2")) != expected


def test_an_upgrade_of_any_package_changes_the_fingerprint(tmp_path, monkeypatch):
    fingerprints = set()
    for version in ("1.0", "1.1"):
        metadata = tmp_path / version / f"scikit_learn-{version}.dist-info" / "METADATA"
        metadata.parent.mkdir(parents=True)
        metadata.write_text(f"Name: scikit-learn\nVersion: {version}\n")
        with monkeypatch.context() as patch:
            patch.syspath_prepend(tmp_path / version)
            fingerprints.add(compute_fingerprint(None))
    assert len(fingerprints) == 2


def test_a_lazy_torch_layer_has_a_fingerprint():
    from torch import nn

    assert compute_fingerprint(nn.LazyLinear(4)) == compute_fingerprint(nn.LazyLinear(4))
    assert compute_fingerprint(nn.LazyLinear(4)) != compute_fingerprint(nn.LazyLinear(5))
    assert compute_fingerprint(nn.Linear(4, 4)) != compute_fingerprint(nn.Linear(4, 4))


@pytest.mark.slow
def test_a_changed_file_that_an_agent_reads_invalidates_matches(tmp_path):
    def compute_bids(requests):
        return np.full(len(requests), float((tmp_path / "bid.txt").read_text()))

    model = rtb.models.Constant(0.01)
    agents = {
        "reader": rtb.Bidder("reader", model, strategy=rtb.strategies.PerImpression(compute_bids))
    }
    market = rtb.Market(rtb.SyntheticTraffic(500), [rtb.Bidder("seat")])

    def run_tournament():
        result = rtb.tournament(agents, market, 2, runner=Runner(1, folder=tmp_path / "runs"))
        return result.matches["impressions"].sum() > 0, result.reused_run_count

    (tmp_path / "bid.txt").write_text("1")
    assert [run_tournament(), run_tournament()] == [(True, 0), (True, 2)]
    (tmp_path / "bid.txt").write_text("0")
    assert run_tournament() == (False, 0)


def test_a_module_imported_inside_a_function_is_fingerprinted(tmp_path, monkeypatch):
    def get_level():
        from imported_levels import LEVEL

        return LEVEL

    (tmp_path / "imported_levels.py").write_text("LEVEL = 1")
    monkeypatch.syspath_prepend(tmp_path)
    before = compute_fingerprint(get_level)
    assert get_level() == 1
    assert compute_fingerprint(get_level) == before
    sys.modules["imported_levels"].LEVEL = 2
    assert compute_fingerprint(get_level) != before
    del sys.modules["imported_levels"]
