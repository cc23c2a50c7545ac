import functools
import json
import re
import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import rtbsim as rtb
from rtbsim import models, report, strategies
from rtbsim.config.description import describe_value
from rtbsim.errors import ResultWarning
from rtbsim.results import manifest, parquet_buffer
from rtbsim.simulation.recording import auction_log

TRAFFIC = rtb.SyntheticTraffic(6000, features=2, ctr=0.05)
SPECIAL_NAME = "../=東京 <b>"
FORMAT_1 = Path(__file__).parent / "saved" / "format-1"


class CustomModel:
    learns = False

    def fit(self, log):
        return self

    def predict(self, log):
        return np.full(len(log), 0.05)


@pytest.fixture(scope="module")
def result():
    bidders = [
        rtb.Bidder("CE", retrain_every="8h"),
        rtb.Bidder(
            SPECIAL_NAME,
            CustomModel(),
            strategy=strategies.PerClick(lambda r: r.click_value),
            budget=20,
        ),
    ]
    exchange = rtb.Exchange([1, 0.5], quality=models.Constant(0.05))
    return rtb.Market(TRAFFIC, bidders, exchange).run(3, record=True, watch=["CE", SPECIAL_NAME])


@pytest.fixture(scope="module")
def other_result():
    return rtb.Market(TRAFFIC, [rtb.Bidder("a", models.Constant(0.05), value=0)]).run()


@pytest.fixture
def saved_directory(result, tmp_path):
    return result.save(tmp_path / "a [b] *=1")


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def edit_manifest(directory, **changes):
    path = directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def assert_results_equal(loaded, result):
    for name in ("summary", "timeline", "exchange"):
        assert_frame_equal(getattr(loaded, name), getattr(result, name), check_exact=True)
    for name in ("seed", "warnings", "settings", "version"):
        assert getattr(loaded, name) == getattr(result, name)
    assert (loaded.record is None) == (result.record is None)
    assert list(loaded.traces) == list(result.traces)
    if result.record is not None:
        assert_frame_equal(loaded.scan_auctions(), result.scan_auctions(), check_exact=True)
    for name in result.traces:
        assert_frame_equal(loaded.trace(name), result.trace(name), check_exact=True)


def test_a_result_round_trips(result, saved_directory):
    loaded = rtb.load(saved_directory)
    log = result.bid_log("CE")
    assert_results_equal(loaded, result)
    predicted = loaded.models["CE"].predict(log)
    assert predicted.std() > 0 and (predicted == result.models["CE"].predict(log)).all()
    assert loaded.quality.p == 0.05
    assert report.page(loaded).answer == report.page(result).answer


def test_a_custom_model_is_saved_by_name_only(saved_directory):
    assert (
        json.loads((saved_directory / "manifest.json").read_bytes())["models"][SPECIAL_NAME]["type"]
        == "CustomModel"
    )
    with pytest.raises(rtb.InputError, match="CustomModel was not restored"):
        rtb.load(saved_directory).models[SPECIAL_NAME].predict(pl.DataFrame())


def test_a_model_that_cannot_be_opened_here_survives_another_save(saved_directory, monkeypatch):
    def raise_input_error(path):
        raise rtb.InputError("its module is code")

    before = read_directory(saved_directory)
    monkeypatch.setattr(models, "load", raise_input_error)
    loaded = rtb.load(saved_directory)
    assert "its module is code" in loaded.models["CE"].reason
    assert read_directory(loaded.save(saved_directory)) == before


def test_a_loaded_result_saves_again_even_to_its_own_directory(result, saved_directory, tmp_path):
    loaded = rtb.load(saved_directory)
    page = loaded.report(saved_directory)
    for directory in (saved_directory, tmp_path / "copy"):
        assert_results_equal(rtb.load(loaded.save(directory)), result)
    assert_results_equal(loaded, result)
    assert page.exists()


def test_spilled_and_empty_records_are_saved(tmp_path, monkeypatch):
    for requests in (0, 40_000):
        market = rtb.Market(
            rtb.SyntheticTraffic(requests), [rtb.Bidder("a", models.Constant(0.002))]
        )
        with monkeypatch.context() as patched:
            for module in (parquet_buffer, auction_log):
                patched.setattr(module, "ROWS_PER_FILE", 100)
            result = market.run(record=True, watch=["a"])
        assert_results_equal(rtb.load(result.save(tmp_path / str(requests))), result)
        assert "auctions" not in vars(result)
        assert result.auctions.equals(market.run(record=True).auctions)


def test_a_save_without_overwrite_replaces_nothing(result, other_result, saved_directory, tmp_path):
    before = read_directory(saved_directory)
    for different_result in (other_result, replace(result, record=None), replace(result, seed=4)):
        with pytest.raises(rtb.InputError, match="overwrite"):
            different_result.save(saved_directory)
    assert read_directory(saved_directory) == before
    (user_path := tmp_path / "summary.parquet").write_text("mine")
    for path, message in ((tmp_path, "other files"), (user_path, "not a directory")):
        with pytest.raises(rtb.InputError, match=message):
            other_result.save(path)
    assert user_path.read_text() == "mine"


def test_overwriting_leaves_the_users_files_and_nothing_stale(
    other_result, saved_directory, tmp_path
):
    report.save_page(report.Page("old", tables={"Old": other_result.summary}), saved_directory)
    report.write_html(report.Page("older"), saved_directory)
    (saved_directory / "trace-9.parquet").write_text("mine")
    other_result.save(saved_directory, overwrite=True)
    fresh = read_directory(other_result.save(tmp_path / "fresh"))
    assert read_directory(saved_directory) == fresh | {"trace-9.parquet": b"mine"}


@pytest.mark.parametrize("name", ["summary.parquet", "auctions.parquet", "manifest.json"])
def test_an_edited_file_is_never_replaced_or_removed(result, other_result, saved_directory, name):
    edited_content = (saved_directory / name).read_bytes() + b"\n"
    (saved_directory / name).write_bytes(edited_content)
    before = read_directory(saved_directory)
    with pytest.raises(rtb.InputError, match=f"{name} exists, and was edited"):
        result.save(saved_directory)
    assert read_directory(saved_directory) == before
    with warnings.catch_warnings(action="ignore"):
        other_result.save(saved_directory, overwrite=True)
    assert edited_content in read_directory(saved_directory).values()
    assert_results_equal(rtb.load(saved_directory), other_result)


def test_a_loaded_result_refuses_rows_that_were_overwritten(result, saved_directory):
    loaded = rtb.load(saved_directory)
    result.market.run(4, record=True).save(saved_directory, overwrite=True)
    with pytest.raises(rtb.InputError, match="replaced"):
        loaded.scan_auctions()


def test_a_failed_write_leaves_the_earlier_result(
    result, other_result, saved_directory, monkeypatch
):
    def raise_disk_full(model, path):
        raise rtb.InputError("cannot write") from OSError("disk full")

    monkeypatch.setattr(models, "save", raise_disk_full)
    with pytest.raises(rtb.InputError, match="cannot write"):
        other_result.save(saved_directory, overwrite=True)
    assert_results_equal(rtb.load(saved_directory), result)
    assert not list(saved_directory.glob("*.draft"))


def test_an_interrupted_save_does_not_load_and_can_be_repeated(
    other_result, saved_directory, monkeypatch
):
    move = Path.replace

    def interrupt_replace(path, target):
        if target.name == "timeline.parquet":
            raise KeyboardInterrupt
        return move(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_replace)
        other_result.save(saved_directory, overwrite=True)
    with pytest.raises(rtb.InputError, match="did not finish"):
        rtb.load(saved_directory)
    assert_results_equal(rtb.load(other_result.save(saved_directory)), other_result)
    assert not (saved_directory / "auctions.parquet").exists()


def test_damage_to_any_file_is_named(saved_directory):
    for path in saved_directory.glob("[!.]*"):
        original_content = path.read_bytes()
        path.write_bytes(original_content[:20] + b"\xff" + original_content[21:])
        with pytest.raises(rtb.InputError, match=f"{path.name} is damaged"):
            rtb.load(saved_directory)
        path.unlink()
        with pytest.raises(rtb.InputError, match=path.name):
            rtb.load(saved_directory)
        path.write_bytes(original_content)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": manifest.FORMAT + 1}, "upgrade"),
        ({"format": "one"}, "damaged: see its 'format'"),
        ({"kind": "web app"}, "not a saved result"),
        ({"seed": None}, "damaged: see its 'seed'"),
        ({"settings": {}}, "damaged"),
        ({"models": {"a": 1}}, "damaged"),
        ({"traces": {"a": "../other.parquet"}}, "damaged"),
        ({"files": {"../summary.parquet": ""}}, "not a file of a result"),
    ],
)
def test_a_newer_foreign_or_edited_manifest_is_refused(saved_directory, changes, message):
    edit_manifest(saved_directory, **changes)
    with pytest.raises(rtb.InputError, match=message):
        rtb.load(saved_directory)


def test_a_manifest_cannot_have_other_files_removed(other_result, saved_directory):
    user_path = [saved_directory / "notes.txt", saved_directory.parent / "auctions.parquet"]
    for path in user_path:
        path.write_text("mine")
    edit_manifest(saved_directory, files={"notes.txt": "", "../auctions.parquet": ""})
    with pytest.warns(UserWarning, match="manifest.json was edited"):
        other_result.save(saved_directory, overwrite=True)
    assert all(path.exists() for path in user_path)


def test_a_missing_directory_is_named(tmp_path):
    with pytest.raises(rtb.InputError, match="no such directory"):
        rtb.load(tmp_path / "absent")


def test_settings_are_readable_and_hold_no_addresses(result, tmp_path):
    assert result.settings["exchange"]["slots"] == [1, 0.5]
    assert result.settings["bidders"][1]["model"] == {"type": "CustomModel"}

    class CustomRepr:
        def __repr__(self):
            return f"CustomRepr({object()}, {str(tmp_path / 'weights.pt')!r})"

    custom_model = CustomModel()
    vars(custom_model).update(
        me=custom_model, rate=np.float32(0.5), limit=np.inf, file=tmp_path / "a.csv"
    )
    bidder = rtb.Bidder("a/b", warm_start=str(tmp_path / "log.csv"), targeting=pl.col("x0") > 0)
    described = describe_value(
        [
            custom_model,
            CustomRepr(),
            bidder,
            functools.partial(edit_manifest, seed=2),
            result.summary,
        ]
    )
    text = json.dumps(described, allow_nan=False)
    assert "0x" not in text and tmp_path.name not in text
    assert (
        described[0]["rate"] == 0.5 and described[1] == "CustomRepr(<object object>, 'weights.pt')"
    )
    assert (described[2]["name"], described[2]["warm_start"]) == ("a/b", "log.csv")
    assert described[3] == {"type": "edit_manifest", "args": [], "seed": 2}


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("truth", [False, True])
@pytest.mark.parametrize("has_optional_columns", [False, True])
def test_a_bid_log_round_trips(result, tmp_path, suffix, truth, has_optional_columns):
    if has_optional_columns:
        extras = {
            "users": rtb.Users(),
            "conversions": rtb.Conversions(),
            "floors": rtb.Floors(0.01),
        }
        bidder = rtb.Bidder(
            "CE", models.Constant(0.002), ad=["x", "y"], jitter=rtb.Jitter(), retrain_every=None
        )
        exchange = rtb.Exchange(pricing="first", explore=0.05, disclose="price")
        result = rtb.Market(replace(TRAFFIC, **extras), [bidder], exchange).run(watch=["CE"])
    log = result.bid_log("CE", truth=truth)
    assert 0 < log["won"].sum() < len(log) and ("true_ctr" in log) == truth
    rtb.write_log(log, tmp_path / f"log.{suffix}")
    reloaded = rtb.read_log(tmp_path / f"log.{suffix}")
    assert (log["weight"] == 1).all()  # and so read_log leaves it out
    log = log.drop("weight")
    assert_frame_equal(
        reloaded, log, check_column_order=False, check_dtypes=False, check_exact=True
    )


class Uninspectable:
    def __repr__(self):
        raise RuntimeError("no repr")

    def __getattr__(self, name):
        raise RuntimeError(f"no {name}")


class NamelessDescriptor:
    def __get__(self, instance, owner):
        return self


def create_cyclic_list():
    items = []
    items += [items] * 60
    return items


@pytest.mark.parametrize(
    "create_value",
    [
        lambda: functools.partial(functools.partial(max, 1), key=abs),
        lambda: functools.partialmethod(max, 1),
        Uninspectable,
        NamelessDescriptor,
        create_cyclic_list,
        mock.MagicMock,
        lambda: 10**5000,
        lambda: "\udcff",
        lambda: {(1, 2): np.longdouble("nan"), None: 1j},
        lambda: np.array([np.datetime64("2020-01-01")]),
        lambda: pl.LazyFrame({"a": [1]}).select("absent"),
    ],
)
def test_a_result_saves_with_any_attribute_on_its_models(other_result, tmp_path, create_value):
    value = create_value()
    json.dumps(describe_value(value), allow_nan=False, ensure_ascii=False).encode()
    user_model = CustomModel()
    user_model.setting = value
    built_in_model = models.CE()
    built_in_model.note = value
    market = rtb.Market(TRAFFIC, [rtb.Bidder("a", user_model)])
    result = replace(other_result, market=market, models={"a": user_model, "b": built_in_model})
    loaded = rtb.load(result.save(tmp_path))
    assert loaded.summary.equals(other_result.summary)
    assert loaded.settings["bidders"][0]["model"].keys() == {"type", "setting"}
    assert "setting" in report.page(loaded).details["Settings"]["value"][-1]


def test_the_manifest_holds_no_module_path_or_private_name(saved_directory):
    settings = json.loads((saved_directory / "manifest.json").read_bytes())["settings"]
    assert not re.search(r'rtbsim\.|"_', json.dumps(settings))
    user_model = CustomModel()
    user_model._cache = 1
    assert describe_value([user_model, list[rtb.Bidder]]) == [
        {"type": "CustomModel"},
        "list[Bidder]",
    ]


def test_printing_a_result_escapes_control_characters():
    bidder = rtb.Bidder("a\x1b[2J\n東京", models.Constant(0.05))
    result = replace(rtb.Market(TRAFFIC, [bidder]).run(), warnings=["\x07"])
    assert r"a\x1b[2J\n東京" in str(result)
    assert str(result).endswith(r"Warning: \x07")


def test_each_warning_is_issued_once_by_the_run_and_not_on_loading(tmp_path):
    def wait_one_second(sim):
        yield sim.wait(1)

    market = rtb.Market(rtb.SyntheticTraffic(100), [rtb.Bidder("a")], processes=[wait_one_second])
    with warnings.catch_warnings(record=True, action="always") as issued:
        result = market.run(watch=["absent"])
        rtb.load(result.save(tmp_path))
    assert "watch names 'absent'" in result.warnings[-1]
    assert [(str(warning.message), warning.category, warning.filename) for warning in issued] == [
        (message, ResultWarning, __file__) for message in result.warnings
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda result: result.save(None), "folder must be a path"),
        (lambda result: result.save(""), "folder must be a path"),
        (lambda result: result.save("new", overwrite="no"), "overwrite must be"),
        (lambda result: result.report(3), "path must be a path"),
        (lambda result: result.report("new", overwrite="no"), "overwrite must be"),
        (lambda result: result.trace("absent"), "not the name of a bidder"),
        (lambda result: result.trace(["CE"]), "not the name of a bidder"),
        (lambda result: replace(result, traces={}).bid_log("CE"), "watch="),
        (lambda result: result.bid_log("CE", truth="no"), "truth must be"),
        (lambda result: replace(result, record=None).scan_auctions(), "record=True"),
        (lambda result: result.market.run(record=""), "record must be"),
        (lambda result: result.market.run(record=5), "record.* must be"),
        (lambda result: rtb.load(None), "folder must be a path"),
    ],
)
def test_an_unusable_argument_is_refused(result, tmp_path, monkeypatch, call, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rtb.InputError, match=message):
        call(result)
    assert not list(tmp_path.iterdir())


def test_format_1_still_loads(tmp_path):
    """A snapshot: the directory was written once, by version 0.1.0, and is never regenerated."""
    loaded = rtb.load(FORMAT_1)
    assert (loaded.version, loaded.seed) == ("0.1.0", 1)
    assert loaded.summary["bidder", "impressions", "clicks"].rows() == [
        ("learner", 202, 90),
        ("own", 3, 2),
    ]
    cost = loaded.auctions.filter(bidder="learner")["cost"].sum()
    assert cost == pytest.approx(loaded.summary["spend"][0])
    log = loaded.bid_log("learner")
    assert log["won"].sum() == loaded.summary["impressions"][0]
    assert loaded.models["learner"].predict(log[:2]) == pytest.approx([0.380304, 0.2660411])
    assert (loaded.models["own"].kind, loaded.quality.p) == ("Mine", 0.3)
    assert "learner" in loaded.report(tmp_path).read_text(encoding="utf-8")
    assert_results_equal(
        rtb.load(loaded.save(shutil.copytree(FORMAT_1, tmp_path / "copy"))), loaded
    )


def test_records_include_the_rows_after_the_last_temporary_file(monkeypatch):
    market = rtb.Market(rtb.SyntheticTraffic(20_000), [rtb.Bidder("a", rtb.models.Oracle())])
    expected = market.run(record=True, watch=["a"])
    monkeypatch.setattr(parquet_buffer, "ROWS_PER_FILE", 10_000)
    result = market.run(record=True, watch=["a"])
    assert result.trace("a").collect().equals(expected.trace("a").collect())
    assert result.auctions.equals(expected.auctions)
