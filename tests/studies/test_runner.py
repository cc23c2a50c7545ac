import errno
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import rtbsim as rtb
from rtbsim.execution.cache_key import Fingerprinter, compute_fingerprint
from rtbsim.execution.cluster import Cluster
from rtbsim.execution.pickling import pickle_by_value
from rtbsim.execution.script_loader import Script
from rtbsim.execution.tracebacks import format_exception
from rtbsim.studies import Runner

SCENARIO = """
import dataclasses, numpy as np, polars as pl, rtbsim as rtb
from shading_factor import SHADE
WORDS = {"a", "b", "c", "d"}

@dataclasses.dataclass
class Pacer:
    interval: float = 600
    def update(self, status):
        return 0.9 * len(WORDS) / 4

def market():
    strategy = rtb.strategies.PerClick(lambda r: SHADE * r.click_value)
    bidder = rtb.Bidder("a", strategy=strategy, pacer=Pacer(), targeting=pl.col("x0") > -1)
    traffic = rtb.SyntheticTraffic(20_000, ctr=0.02)
    return rtb.Market(traffic, [bidder, rtb.Bidder("b")], duration="6h")
"""


@pytest.fixture
def scenario_path(tmp_path):
    (tmp_path / "shading_factor.py").write_text("SHADE = 0.8\n")
    (tmp_path / "mine.py").write_text(SCENARIO)
    return tmp_path / "mine.py"


def load_market(path):
    return Script.from_name(path, "scenarios").call_function("market")


def create_logged_square(log):
    def compute_square(value):
        with open(log, "a") as file:
            file.write("x")
        return value * value

    return compute_square


def test_saved_runs_are_not_repeated_unless_damaged(tmp_path):
    log = tmp_path / "log"
    fractions = []
    runner = Runner(1, folder=tmp_path / "runs", progress=fractions.append)
    assert runner.map(create_logged_square(log), range(2)) == [0, 1]
    assert runner.map(create_logged_square(log), range(4)) == [0, 1, 4, 9]
    assert log.read_text() == "xxxx" and fractions == [0.5, 1, 0.75, 1]
    next((tmp_path / "runs").iterdir()).write_text('["frame", "AAAA"]')
    assert runner.map(create_logged_square(log), range(4)) == [0, 1, 4, 9]
    assert log.read_text() == "xxxxx"


@pytest.mark.parametrize(
    "parameters, message",
    [
        ({"workers": 0}, "workers must be"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "workers=2 has no effect"),
        ({"scheduler": 8786}, "scheduler must be"),
        ({"scheduler": ""}, "scheduler must be"),
        ({"folder": True}, "folder must be"),
        ({"folder": __file__}, "is a file"),
        ({"progress": True}, "progress must be"),
    ],
)
def test_a_parameter_without_effect_is_refused(parameters, message):
    with pytest.raises(rtb.InputError, match=message):
        Runner(**parameters)


@pytest.mark.slow
def test_workers_are_other_processes_limited_to_one_thread():
    def describe_process(task):
        return os.getpid(), os.environ["VECLIB_MAXIMUM_THREADS"], pl.thread_pool_size()

    for process_id, *thread_limits in Runner(2).map(describe_process, range(2)):
        assert process_id != os.getpid()
        assert thread_limits == ["1", 1]


TYPED_AGENT = """
import dataclasses, typing
if typing.TYPE_CHECKING:
    from rtbsim.pacing import Status
type Multiplier = float
type History[T] = list[tuple[Status, T]]
type Tree = list[Tree] | Multiplier
type Mode = typing.Literal["slow", "fast"]

class Entry(typing.NamedTuple):
    status: Status | None = None

@dataclasses.dataclass
class Pacer[T]:
    previous: Status | None = None
    history: History[T] = ()
    tree: Tree = 0.5
    def update(self, status: Status) -> Multiplier:
        return self.tree * len(typing.get_args(Mode.__value__)) + len(Entry())

def create():
    return Pacer()
"""


def test_annotations_and_type_aliases_are_not_evaluated_for_workers(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED_AGENT)
    pacer = Script.from_name(tmp_path / "typed.py", "agents").call_function("create")
    expected = compute_fingerprint(pacer)
    assert pickle.loads(pickle_by_value(pacer, detached=True)).update(None) == 2
    assert compute_fingerprint(pacer) == expected


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports are new in Python 3.15")
def test_a_lazy_import_of_a_sibling_file_is_sent_and_fingerprinted(tmp_path):
    (tmp_path / "agent.py").write_text(
        "lazy import middle\nlazy import absent\ndef run(): return middle.get_level()"
    )
    (tmp_path / "middle.py").write_text(
        "lazy from levels import LEVEL\ndef get_level(): return LEVEL"
    )
    fingerprints = set()
    for level in (1, 2):
        (tmp_path / "levels.py").write_text(f"LEVEL = {level}")
        run = Script.from_name(tmp_path / "agent.py", "agents").load_function("run")
        fingerprints.add(compute_fingerprint(run))
        assert pickle.loads(pickle_by_value(run))() == run() == level
    assert len(fingerprints) == 2


def test_saved_results_round_trip(tmp_path):
    frame = pl.DataFrame({"a": [0.1, None], "b": ["x", "y"]})
    long_frame = pl.DataFrame({"index": range(1000)})
    value = {1: (np.float32(0.1), float("inf"), None), "rest": [np.arange(3), frame, long_frame]}
    for _ in range(2):
        (loaded,) = Runner(1, folder=tmp_path).map(lambda task: value, [0])
    assert loaded is not value and repr(loaded) == repr(value)


def test_a_full_disk_loses_only_the_current_run(tmp_path, monkeypatch):
    log = tmp_path / "log"
    write_text = Path.write_text

    def write_until_full(path, text):
        write_text(path, text[:1])
        if len(log.read_text()) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_text(path, text)

    runner = Runner(1, folder=tmp_path / "runs")
    with monkeypatch.context() as patch, pytest.raises(rtb.InputError, match="No space"):
        patch.setattr(Path, "write_text", write_until_full)
        runner.map(create_logged_square(log), range(10, 14))
    assert runner.map(create_logged_square(log), range(10, 14)) == [100, 121, 144, 169]
    assert len(log.read_text()) == 5


@pytest.mark.parametrize(
    "file, old, new",
    [
        ("mine.py", "0.9", "0.7"),
        ("mine.py", '"d"', '"e"'),
        ("mine.py", "> -1", "> -2"),
        ("mine.py", "600", "300"),
        ("shading_factor.py", "0.8", "0.55"),
    ],
)
def test_any_change_of_code_changes_the_fingerprint(scenario_path, file, old, new):
    market = load_market(scenario_path)
    market.run()
    assert compute_fingerprint(market) == compute_fingerprint(load_market(scenario_path))
    path = scenario_path.with_name(file)
    path.write_text(path.read_text().replace(old, new))
    assert compute_fingerprint(market) != compute_fingerprint(load_market(scenario_path))


def test_mutually_recursive_functions_have_fingerprints_that_depend_on_both():
    def compute_fingerprints(step):
        scope = {}
        exec(f"def f(n): return g(n - {step})\ndef g(n): return n > 0 and f(n)", scope)
        digest = Fingerprinter()
        return digest(scope["f"]), digest(scope["g"])

    assert compute_fingerprints(1) == compute_fingerprints(1) and not set(
        compute_fingerprints(1)
    ) & set(compute_fingerprints(2))


@pytest.mark.parametrize(
    "module, file", [("own", "own.py"), ("own", "own/__init__.py"), ("own.part", "own/part.py")]
)
def test_each_script_imports_its_own_sibling_or_is_refused(tmp_path, monkeypatch, module, file):
    def load_level(author, value):
        (tmp_path / author / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / author / file).write_text(f"def level(): return {value}")
        (tmp_path / author / "agent.py").write_text(f"from {module} import level")
        return Script.from_name(tmp_path / author / "agent.py", "agents").call_function("level")

    assert [load_level("ann", 1), load_level("bob", 2), load_level("bob", 3)] == [1, 2, 3]
    (tmp_path / "own.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(rtb.InputError, match="rename one"):
        load_level("ann", 1)


def test_a_cached_function_is_pickled_by_value(tmp_path):
    (file := tmp_path / "cached.py").write_text(
        "import functools\n@functools.cache\ndef f(n): return n and n + f(n - 1)"
    )
    assert (
        pickle.loads(pickle_by_value(Script.from_name(file, "agents").load_function("f")))(4) == 10
    )


def test_a_changed_log_changes_the_fingerprint(tmp_path):
    fingerprints = set()
    log = tmp_path / "log.parquet"
    for price in (1.0, 2.0):
        rtb.write_log(pl.DataFrame({"click": [0, 1], "price": [price, 3.0]}), log)
        fingerprints.add(compute_fingerprint(rtb.LogTraffic(log)))
    assert len(fingerprints) == 2


@pytest.mark.slow
def test_a_dead_worker_is_replaced_and_a_run_that_always_crashes_is_reported(tmp_path):
    def crash_once(task):
        if task == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return task

    assert Runner(2).map(crash_once, range(8)) == list(range(8))
    with pytest.raises(rtb.InputError, match="worker died"):
        Runner(2).map(os._exit, [1, 1])


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_a_script_without_a_main_guard_resumes_after_a_signal(scenario_path, name):
    directory = scenario_path.parent
    (directory / "script.py").write_text(
        "import os, time, rtbsim as rtb\n"
        "def progress(fraction):\n"
        "    print(fraction)\n"
        "    time.sleep(60 * (fraction > 0.3 and 'STALL' in os.environ))\n"
        "runner = rtb.studies.Runner(2, folder='runs', progress=progress)\n"
        "rtb.replicate('mine.py', 6, runner=runner).rows.write_parquet('rows.parquet')\n"
    )
    command = [sys.executable, "script.py"]
    first = subprocess.Popen(command, cwd=directory, env=os.environ | {"STALL": "1"})
    while len(list(directory.glob("runs/*.run"))) < 2 and first.poll() is None:
        time.sleep(0.05)
    first.send_signal(getattr(signal, name))
    assert first.wait(30) != 0
    second = subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True)
    assert len(second.stdout.split()) == 4
    rows = pl.read_parquet(directory / "rows.parquet")
    assert_frame_equal(rows, rtb.replicate(scenario_path, 6).rows, check_exact=True)


@pytest.fixture
def cluster():
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    ) as local_cluster:
        yield local_cluster


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_results(scenario_path, cluster):
    agents = {"own": load_market(scenario_path).bidders[0], "plain": rtb.Bidder("plain")}

    def run_tournament(**parameters):
        return rtb.tournament(agents, scenario_path, 2, time_limit=60, **parameters).matches

    cluster.scale(2)
    cluster.wait_for_workers(2)
    matches = run_tournament(scheduler=cluster.scheduler_address)
    assert_frame_equal(matches, run_tournament(), check_exact=True)


@pytest.mark.slow
def test_a_scheduler_is_an_address_a_cluster_or_a_client_that_stays_open(cluster):
    cluster.scale(1)
    with cluster.get_client() as client:
        client.wait_for_workers(1)
        expected = list(client.run(os.getpid).values())
        for scheduler in (cluster.scheduler_address, cluster, client):
            assert Runner(scheduler=scheduler).map(lambda task: os.getpid(), [0]) == expected
        assert client.submit(abs, -1).result() == 1


@pytest.mark.slow
def test_a_scheduler_without_workers_is_reported(cluster, monkeypatch, caplog):
    monkeypatch.setattr("rtbsim.execution.cluster.WORKER_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(rtb.InputError, match="had no workers"):
        Runner(scheduler=cluster.scheduler_address).map(abs, [1])
    assert "has no workers" in caplog.text


@pytest.mark.slow
def test_a_lost_scheduler_is_reported(cluster, monkeypatch):
    check_health = Cluster.check_health

    def close_then_check(connection):
        cluster.close()
        check_health(connection)

    monkeypatch.setattr(Cluster, "check_health", close_then_check)
    with pytest.raises(rtb.InputError, match="lost the Dask scheduler"):
        Runner(scheduler=cluster.scheduler_address).map(abs, [1])


def test_a_traceback_through_a_script_issues_no_deprecation_warning(tmp_path):
    (tmp_path / "failing.py").write_text("def run(): return 1 / 0")
    run = Script.from_name(tmp_path / "failing.py", "agents").load_function("run")
    for function in (run, pickle.loads(pickle_by_value(run))):
        with pytest.raises(ZeroDivisionError) as caught:
            function()
        assert "(failing.py, line 1)" in format_exception(caught.value)
