"""The commands that take scenario files, run through `cli.main`."""

import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import rtbsim as rtb
from rtbsim import cli
from rtbsim._core.resources import list_bundled_files
from rtbsim.cli import console

SMALL_SETTINGS = ["--set", "requests_per_day=5000", "--set", "duration=6h", "--set", "budget=1"]
FIXTURE_DIRECTORY = Path(__file__).parent / "market" / "saved"
SCENARIO = """import rtbsim as rtb
from rtbsim import models, strategies

def market(bid=0.01):
    strategy = strategies.PerImpression(lambda requests: 1 / bid)
    bidder = rtb.Bidder("[red]a/b", models.Constant(0.01), strategy=strategy)
    return rtb.Market(rtb.SyntheticTraffic(500), [bidder])
"""


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RTBSIM_TRACEBACK", raising=False)
    (tmp_path / "mine.py").write_text(SCENARIO)

    def invoke_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["rtbsim", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return invoke_main


def test_a_copied_scenario_matches_the_bundled_one(run_command):
    assert run_command("new", "campaign", "copy.py")[0] == 0
    code, table, _ = run_command("run", "copy.py", "--seed", "3", *SMALL_SETTINGS)
    assert code == 0
    assert table == run_command("run", "--seed", "3", *SMALL_SETTINGS)[1]
    assert table != run_command("run", "--seed", "4", *SMALL_SETTINGS)[1]


def test_list_names_everything_bundled(run_command):
    listed = {line.split()[0] for line in run_command("list")[1].splitlines()}
    assert listed >= {*list_bundled_files("agents"), *list_bundled_files("scenarios")}


def test_out_holds_a_result_that_only_the_same_command_replaces(run_command, tmp_path):
    arguments = "run", "mine.py", "--out", "out", "--record", "--watch", "[red]a/b"
    code, table, _ = run_command(*arguments)
    assert code == 0
    assert "[red]a/b" in table
    result = rtb.load("out")
    (bids,) = (tmp_path / "out").glob("bids-*.parquet")
    assert rtb.read_log(bids)["won"].sum() == result.summary["impressions"][0] > 0
    code, _, error = run_command(*arguments, "--seed", "1")
    assert code == 2
    assert "--overwrite" in error
    assert rtb.load("out").auctions.equals(result.auctions)


@pytest.fixture
def omit_figures(monkeypatch):
    """Omit a run's figures, which take most of a command's time."""
    create_page = rtb.report.page
    monkeypatch.setattr(
        rtb.report, "page", lambda result: replace(create_page(result), figures={}, captions={})
    )


def test_a_second_command_is_refused_until_the_first_is_killed(run_command, tmp_path, omit_figures):
    code = (
        "from rtbsim._core.output_directory import lock_directory\n"
        "with lock_directory('out') as directory, directory.stage_files() as staging_path:\n"
        "    (staging_path / 'part').touch(); print(flush=True); input()"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
    ) as lock_process:
        lock_process.stdout.readline()
        exit_status, _, error = run_command("run", "mine.py", "--out", "out", "--overwrite")
        lock_process.kill()
    assert exit_status == 2
    assert "in use by another rtbsim command" in error
    assert run_command("run", "mine.py", "--out", "out")[0] == 0
    assert [path.name for path in (tmp_path / "out").glob(".*")] == [".rtbsim.json"]


def test_a_command_holds_the_lock_until_its_report_is_saved(run_command, monkeypatch):
    def save_from_another_thread(page, out):
        with ThreadPoolExecutor() as executor:
            executor.submit(rtb.report.save_page, page, out).result()

    monkeypatch.setattr(console, "show", save_from_another_thread)
    assert "in use" in run_command("run", "mine.py", "--out", "out")[2]


@pytest.mark.parametrize("pattern", ["bidders.csv", "report.html", "bids-*", "summary.parquet"])
def test_an_edited_file_is_kept(run_command, tmp_path, omit_figures, pattern):
    arguments = ("run", "mine.py", "--out", "out", "--watch", "[red]a/b")
    assert run_command(*arguments)[0] == run_command(*arguments)[0] == 0
    (path,) = (tmp_path / "out").glob(pattern)
    path.write_text("notes")
    exit_status, _, error = run_command(*arguments)
    assert (exit_status, path.read_text()) == (2, "notes")
    assert f"{path.name} exists, and was edited" in error
    exit_status, _, error = run_command(*arguments, "--overwrite")
    backup_path = path.with_stem(f"{path.stem}.backup-1")
    assert (exit_status, backup_path.read_text()) == (0, "notes")
    assert f"kept as {backup_path.name}" in error


def test_a_command_can_be_repeated_after_a_failed_save(run_command, monkeypatch, omit_figures):
    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    arguments = ("run", "mine.py", "--out", "out", "--watch", "[red]a/b")
    with monkeypatch.context() as patch:
        patch.setattr(rtb.logs, "write_log", raise_disk_full)
        assert "cannot write to 'out': No space left on device" in run_command(*arguments)[2]
    assert run_command(*arguments)[0] == 0


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_directory_written_by_version_0_1_is_reused(
    run_command, tmp_path, omit_figures, is_edited
):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "run-command-0.1.0", tmp_path / "out")
    loaded = rtb.load(directory)
    assert len(loaded.auctions) == loaded.exchange["requests"].sum()
    assert loaded.bid_log("東京 a")["won"].sum() == loaded.summary["impressions"][0] > 0
    report_path = directory / "report.html"
    if is_edited:
        report_path.write_bytes(report_path.read_bytes().replace(b"Bidders", b"Mine"))
    scenario = str(FIXTURE_DIRECTORY / "run_command_scenario.py")
    exit_status, _, error = run_command(
        "run", scenario, "--out", "out", "--record", "--watch", "東京 a"
    )
    assert exit_status == (2 if is_edited else 0), error
    assert run_command("run", "mine.py", "--out", "out", "--overwrite")[0] == 0
    assert run_command("run", "mine.py", "--out", "fresh")[0] == 0
    extra_names = set(os.listdir("out")) ^ set(os.listdir("fresh"))
    assert extra_names == ({"report.backup-1.html"} if is_edited else set())


@pytest.mark.filterwarnings("error::UserWarning")
def test_long_and_non_latin_names_work_throughout(run_command, tmp_path):
    names = ["春の新生活応援\u3000キャンペーン" * 9 + suffix for suffix in ("1", "2\x1b[2J")]
    (tmp_path / "long.py").write_text(
        "import rtbsim as rtb\n"
        f"bidders = [rtb.Bidder(name, rtb.models.Constant(0.01)) for name in {names!a}]\n"
        "def market(): return rtb.Market(rtb.SyntheticTraffic(500), bidders)"
    )
    exit_status, table, error = run_command(
        "run", "long.py", "--out", "out", "--watch", names[0], "--watch", names[1]
    )
    assert exit_status == 0, error
    assert names[0] in table
    assert "\x1b" not in table + error
    assert len(list((tmp_path / "out").glob("bids-春の*.parquet"))) == 2
    assert names[0] in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_warning_is_printed_once(run_command, tmp_path):
    (tmp_path / "sparse.py").write_text(
        "import rtbsim as rtb\n"
        "def market(): return rtb.Market(rtb.SyntheticTraffic(100), [rtb.Bidder('a')])"
    )
    warning_lines = [
        line for line in run_command("run", "sparse.py")[2].splitlines() if "'a'" in line
    ]
    assert len(warning_lines) == len(set(warning_lines)) > 0


def test_each_option_of_study_reaches_the_scenario(run_command, tmp_path):
    (tmp_path / "echo.py").write_text(
        "from rtbsim.report import Page\n"
        "def study(runner, quick, seed, size=0):\n"
        "    return Page('t', [f'{quick} {seed} {size} {runner.workers} {runner.folder}'])"
    )
    output = run_command(
        "study", "echo.py", *shlex.split("--quick --seed 2 --set size=3 --workers 4 --out o")
    )[1]
    assert output.split() == ["True", "2", "3", "4", str(Path("o", "runs"))]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run nowhere.py", "nowhere.py"),
        ("run --set budgte=3", "budgte"),
        ("run --set budget", "NAME=VALUE"),
        ("run --set budget=-1", "budget"),
        ("run --set budget=nan", "budget"),
        ("run --set duration=soon", "soon"),
        ("run mine.py --set bid=0", "ZeroDivisionError: division by zero (mine.py, line 5)"),
        ("run mine.py --set bid=0 --replications 2 --workers 2", "by zero (mine.py, line 5)"),
        ("run mine.py --set bid=-1", "[red]a/b"),
        ("run mine.py --watch a", "--out"),
        ("run mine.py --record", "--out"),
        ("run mine.py --overwrite", "--out"),
        ("run mine.py --workers 2", "--replications"),
        ("run mine.py --scheduler tcp://127.0.0.1:1", "--replications"),
        ("run mine.py --record --out out --replications 2", "--replications 2"),
        ("run mine.py --out mine.py --overwrite", "not a directory"),
        ("run \x1b[2J.py", r"\x1b[2J.py"),
        ("study mine.py", "study"),
        ("study reserve --set seed=1", "--seed"),
        ("study reserve --set quick=true", "--quick"),
        ("new campaign absent/copy.py", "cannot write to 'absent/copy.py'"),
        ("new campaign mine.py", "exists already"),
        ("new nothing", "rtbsim list"),
        ("replay nowhere.csv", "nowhere.csv"),
    ],
)
def test_an_error_is_one_line_that_names_the_cause(run_command, tmp_path, arguments, cause):
    code, _, error = run_command(*arguments.split())
    assert code == 2
    assert error.splitlines()[-1].startswith("error: ")
    assert cause in error.splitlines()[-1]
    assert (tmp_path / "mine.py").read_text() == SCENARIO
