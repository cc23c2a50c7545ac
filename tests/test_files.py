import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import InputError, report
from rtbsim._core.escaping import escape_line, escape_text
from rtbsim._core.files import write_user_file
from rtbsim.results import parquet_buffer
from rtbsim.simulation.recording import auction_log


def is_settings_file(path):
    return "rate" in json.loads(path.read_text())


def write_settings(path, rate, overwrite=False):
    with write_user_file(path, "settings file", is_settings_file, overwrite) as temporary_path:
        temporary_path.write_text(json.dumps({"rate": rate}))


@pytest.mark.parametrize("content", ["notes", '{"other": 1}'])
def test_an_unrelated_file_is_replaced_only_with_overwrite(tmp_path, content):
    path = tmp_path / "file"
    path.write_text(content)
    for overwrite in (False, "no"):
        with pytest.raises(InputError, match="overwrite"):
            write_settings(path, 1, overwrite)
    assert path.read_text() == content
    write_settings(path, 1, overwrite=True)
    assert path.read_text() == '{"rate": 1}'


def test_an_empty_file_or_one_of_the_same_type_is_replaced(tmp_path):
    path = tmp_path / ("字" * 85)  # 255 bytes, the longest valid name
    path.touch()
    write_settings(path, 1)
    write_settings(path, 2)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == '{"rate": 2}'


def test_a_directory_is_never_replaced(tmp_path):
    with pytest.raises(InputError, match="is a directory"):
        write_settings(tmp_path, 1, overwrite=True)


@pytest.mark.parametrize("method", ["sink_parquet", "sink_csv"])
def test_a_failed_write_names_the_cause_and_keeps_the_file(tmp_path, limit_file_size, method):
    path = tmp_path / "file"
    write_settings(path, 1)
    frame = pl.LazyFrame({"x": pl.int_range(100_000, eager=True).hash()})
    with (
        pytest.raises(InputError, match=r"cannot write to .*file': File too large$"),
        limit_file_size(10_000),
        write_user_file(path, "settings file", is_settings_file, False) as temporary_path,
    ):
        getattr(frame, method)(temporary_path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == '{"rate": 1}'


def test_a_write_leaves_the_signal_handler_as_it_was(tmp_path):
    original_handler = signal.getsignal(signal.SIGTERM)
    try:
        for handler in (signal.SIG_IGN, signal.SIG_DFL):
            signal.signal(signal.SIGTERM, handler)
            write_settings(tmp_path / "file", 1)
            assert signal.getsignal(signal.SIGTERM) == handler
    finally:
        signal.signal(signal.SIGTERM, original_handler)


@pytest.fixture
def market(monkeypatch, tmp_path):
    """A market whose record spans several files, with temporary ones in `tmp_path`."""
    for module in (parquet_buffer, auction_log):
        monkeypatch.setattr(module, "ROWS_PER_FILE", 1000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return rtb.Market(rtb.SyntheticTraffic(5000), [rtb.Bidder("a", rtb.models.Constant(0.01))])


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


@pytest.mark.parametrize("is_temporary", [False, True])
def test_a_record_can_be_repeated_after_a_failed_write(
    market, tmp_path, limit_file_size, is_temporary
):
    expected = market.run(record=True).auctions
    gc.collect()
    record = is_temporary or tmp_path / "record"
    with (
        pytest.raises(InputError, match=r"cannot write to .*: File too large"),
        limit_file_size(1000),
    ):
        market.run(record=record)
    assert not list_files(tmp_path)
    assert market.run(record=record).auctions.equals(expected)
    if not is_temporary:
        assert len(pl.read_parquet(record)) == len(expected)
        with pytest.raises(InputError, match="new or empty directory"):
            market.run(record=record)


def test_a_record_can_be_repeated_after_a_failed_run(market, tmp_path):
    def raise_after_23_hours(sim):
        yield sim.wait("23h")
        raise InputError("stop")

    with pytest.raises(InputError, match="stop"):
        rtb.Market(market.traffic, market.bidders, processes=[raise_after_23_hours]).run(
            record=tmp_path
        )
    assert market.run(record=tmp_path).auctions.equals(market.run(record=True).auctions)


def test_temporary_files_last_as_long_as_a_scan_of_them(market, tmp_path):
    result = market.run(record=True)
    expected = result.auctions.filter(click=1).select("cost").head(3)
    auctions = result.scan_auctions()
    del result
    gc.collect()
    assert auctions.filter(click=1).select("cost").head(3).collect().equals(expected)
    assert auctions.select(pl.len()).collect().item() > 1000
    del auctions
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("byte_count", [10, 3000])
def test_a_save_can_be_repeated_after_a_failed_write(market, tmp_path, limit_file_size, byte_count):
    result = market.run()
    page = report.Page("t", tables={"Timeline": result.timeline})
    for name, save in {
        "result": result.save,
        "page": lambda directory: report.save_page(page, directory),
    }.items():
        with pytest.raises(InputError, match="cannot write to"), limit_file_size(byte_count):
            save(tmp_path / name)
        assert {path.name for path in (tmp_path / name).iterdir()} <= {".rtbsim.json"}
        assert save(tmp_path / name).exists()


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_sigterm_removes_every_temporary_file(tmp_path):
    code = """
import os, pathlib, signal, polars as pl
from rtbsim._core import files, output_directory
from rtbsim.results import parquet_buffer
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
rows = pl.DataFrame({"x": pl.int_range(parquet_buffer.ROWS_PER_FILE, eager=True)})
buffers = [parquet_buffer.ParquetBuffer(rows[:0], path) for path in (None, pathlib.Path("record"))]
for buffer in buffers:
    buffer.add(rows)
with output_directory.lock_directory("out") as out, out.stage_files() as staging_path:
    with files.write_atomically("log") as temporary_path:
        temporary_path.touch()
        (staging_path / "part").touch()
        assert len([path for path in pathlib.Path().rglob("*") if path.is_file()]) == 6
        os.kill(os.getpid(), signal.SIGTERM)
"""
    environment = os.environ | {
        "TMPDIR": str(tmp_path),
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == -signal.SIGTERM, process.stderr
    assert "terminated by SIGTERM" in process.stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["out", "record"]


def test_control_characters_are_escaped_and_scripts_are_not():
    assert escape_line("a\x1b[2J\r\n\x9b\u202e") == r"a\x1b[2J\r\n\x9b\u202e"
    assert escape_text("a\x07\nb") == "a\\x07\nb"
    assert escape_line("春\u3000広告 می\u200cخواهم") == "春\u3000広告 می\u200cخواهم"


@pytest.fixture
def limit_file_size():
    """A context manager in which a write past `byte_count` fails, as on a full disk."""
    resource = pytest.importorskip("resource")

    @contextlib.contextmanager
    def apply_limit(byte_count):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return apply_limit
