"""Logs whose plain reading gives a wrong number: each is read correctly or refused."""

import gzip
import json
from dataclasses import fields
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

from rtbsim.cli import app
from rtbsim.columns import feature_names
from rtbsim.errors import InputError
from rtbsim.logs import (
    align_feature_types,
    get_time_origin,
    inspect_log,
    load_log,
    read_log,
    scan_log,
    write_log,
)
from rtbsim.logs.options import ReadOptions

START = datetime(2025, 3, 3, 18)
MOMENTS = [START + timedelta(hours=hours) for hours in range(60)]


def create_frame(**columns):
    return pl.DataFrame(columns).with_columns(click=0, price_cpm=1.0)


@pytest.mark.parametrize("header", ["auction_id", "ImpressionID", "bid_request_id", "id", "uuid"])
def test_identical_rows_with_one_id_count_once(write_file, header):
    path = write_file(f"{header},click,cpm\na,1,2\nb,0,3\na,1,2\n,0,4\n,0,4\nb,0,3\n")
    expected = [(1, 0.002), (0, 0.003), (0, 0.004), (0, 0.004)]
    assert read_log(path).rows() == scan_log(path).collect().rows() == expected
    assert "rows that repeat an id, dropped: 2" in inspect_log(path).oddities
    assert len(read_log(path, duplicates="keep")) == 6


def test_differing_rows_with_one_id_need_the_duplicates_option(write_file):
    path = write_file("auction_id,click,cpm,tags\na,0,2,x\nb,0,3,x\na,1,2,x\n")
    with pytest.raises(InputError, match=r"line 4: 'auction_id' is 'a'.*line 2.*duplicates="):
        read_log(path)
    assert read_log(path, duplicates="first")["click"].to_list() == [0, 0]
    assert read_log(path, duplicates="last")["click"].to_list() == [0, 1]


@pytest.mark.parametrize("scope", ["advertiser", "slot_id", "imp_id"])
def test_one_auction_may_have_several_impressions(scope):
    assert len(read_log(create_frame(id=["a", "a", "b"], **{scope: [1, 2, 1]}))) == 3


def test_a_row_number_does_not_hide_a_repeated_impression_id():
    assert len(read_log(create_frame(id=[1, 2], impression_id=["abc", "abc"]))) == 1


def test_mixed_currencies_need_exchange_rates(write_file):
    path = write_file("click,price_cpm,currency\n0,300,JPY\n1,3,usd\n")
    with pytest.raises(InputError, match=r"several currencies.*exchange_rates="):
        read_log(path)
    with pytest.raises(InputError, match=r"line 2.*not in exchange_rates"):
        read_log(path, exchange_rates={"USD": 1})
    assert read_log(path, exchange_rates={"USD": 1, "JPY": 1 / 150}).rows() == [
        (0, 0.002),
        (1, 0.003),
    ]


def test_each_money_column_may_have_its_own_currency(write_file):
    path = write_file("click,price_usd,bidfloor,bidfloorcur\n0,3,2,EUR\n")
    with pytest.raises(InputError, match="several currencies"):
        read_log(path, unit="cpm")
    log = read_log(path, unit="cpm", exchange_rates={"USD": 1, "EUR": 1.25})
    assert log.select("price", "floor").row(0) == (0.003, 0.0025)


@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("LogEntryTime", "%Y-%m-%d %H:%M:%S"),
        ("seen", "%Y%m%dT%H%M%SZ"),
        ("slice", "%Y-%m-%d-%H"),
        ("hour", "%y%m%d%H"),
        ("dt", "%Y%m%d%H"),
        ("k", "%y%m%d%H%M"),
        ("k", "%Y%m%d%H%M%S"),
        ("k", None),
    ],
)
def test_times_are_found_under_any_header(write_file, header, pattern):
    times = [
        moment.strftime(pattern) if pattern else int(moment.replace(tzinfo=UTC).timestamp())
        for moment in MOMENTS
    ]
    log = read_log(write_file(create_frame(**{header: times}).write_csv()))
    assert log["time"].to_list() == [3600 * hours for hours in range(60)]
    assert get_time_origin(log) == START.replace(tzinfo=UTC)
    assert not feature_names(log)


@pytest.mark.parametrize(("header", "pattern"), [("clock", "%H:%M:%S"), ("hour_of_day", "%H")])
def test_a_date_is_joined_with_a_time_of_day_under_any_header(header, pattern):
    dates = [moment.strftime("%Y-%m-%d") for moment in MOMENTS]
    log = read_log(
        create_frame(day=dates, **{header: [moment.strftime(pattern) for moment in MOMENTS]})
    )
    assert log["time"].to_list() == [3600 * hours for hours in range(60)]


def test_two_time_columns_need_a_choice_and_other_dates_are_not_the_time():
    frame = create_frame(sent=MOMENTS, seen=MOMENTS[::-1])
    with pytest.raises(InputError, match=r"columns=\{'sent': 'time'\}"):
        read_log(frame)
    assert "time" in read_log(frame, columns={"seen": "time"})
    assert "time" not in read_log(create_frame(signup_date=MOMENTS[::-1]))
    assert "time" not in read_log(create_frame(n=range(1_700_000_000, 1_700_000_060)))


def test_spreadsheet_day_numbers_under_any_time_header_need_a_format():
    frame = create_frame(LogEntryTime=[45_719.75, 45_720.0])
    with pytest.raises(InputError, match="time_format='days'"):
        read_log(frame)
    assert get_time_origin(read_log(frame, time_format="days")) == START.replace(tzinfo=UTC)


def test_timezone_defines_calendar_days_and_the_zone_of_naive_times():
    zone = ZoneInfo("America/New_York")
    frame = create_frame(time=["2025-03-09 01:00:00", "2025-03-09 04:00:00"])  # clocks skip 02:00
    local = read_log(frame, timezone=zone.key)
    assert local["time"].to_list() == [0, 7_200]
    assert get_time_origin(local.tail(1)) == datetime(2025, 3, 9, 1, tzinfo=zone)
    converted = read_log(frame, timezone=zone.key, source_timezone="UTC")
    assert converted["calendar_time"].dt.hour().to_list() == [20, 23]
    reloaded = load_log(read_log(frame), timezone=zone.key)
    assert_frame_equal(reloaded, converted)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "Asia/Kolkata", "America/New_York"])
def test_utc_offsets_determine_calendar_days(tmp_path, zone):
    moments = [(START + timedelta(days=days)).replace(tzinfo=ZoneInfo(zone)) for days in range(9)]
    log = read_log(create_frame(time=[moment.isoformat() for moment in moments]))
    assert log["calendar_time"].dt.hour().to_list() == [18] * 9
    for name in ("log.csv", "log.parquet"):
        write_log(log, tmp_path / name)
        assert_frame_equal(read_log(tmp_path / name), log, check_exact=True)


@pytest.mark.parametrize(
    ("pattern", "times"),
    [
        ("%d/%m/%Y %H:%M:%S.%f", ["01/02/2024 10:00:00.0", "01/02/2024 10:00:00.250000"]),
        ("%Y%m%d%H%M%S%f", ["20240201100000000", "20240201100000250"]),
        ("%Y-%m-%d %H:%M:%S,%f %Z", ["2024-02-01 10:00:00,000 UTC", "2024-02-01 10:00:00,250 GMT"]),
    ],
)
def test_patterns_have_the_meanings_of_strptime(pattern, times):
    first, second = (datetime.strptime(time, pattern) for time in times)
    log = read_log(create_frame(time=times), time_format=pattern)
    assert log["time"].to_list() == [0, (second - first).total_seconds()]


def test_a_zone_abbreviation_is_refused():
    with pytest.raises(InputError, match="%Z reads only UTC"):
        read_log(create_frame(time=["2024-11-03 01:30 EDT"]), time_format="%Y-%m-%d %H:%M %Z")


def test_integer_codes_are_categories_and_quantities_are_numbers(write_file):
    rng = np.random.default_rng(0)
    codes = {name: rng.integers(1, 7, 500) for name in ("devicetype", "pos", "cat1", "c14")}
    codes["unnamed_hashes"] = rng.choice(rng.integers(0, 2**31, 12), 500)
    quantities = {
        "age": rng.integers(18, 80, 500),
        "income": rng.choice([25_000, 50_000, 75_000], 500),
        "bytes": rng.integers(10**5, 10**7, 500),
        "c2": rng.random(500),
    }
    frame = create_frame(**codes, **quantities)
    for source in (frame, write_file(frame.write_csv())):
        log = read_log(source)
        assert log.select(pl.col(pl.String)).columns == list(codes)


def test_feature_types_are_aligned_between_two_files(write_file):
    train = read_log(write_file("click,cpm,k\n0,1,007\n1,1,58\n", "train.csv"))
    test = read_log(write_file("click,cpm,k\n0,1,58\n", "test.csv"))
    assert align_feature_types(test, train.schema)["k"].to_list() == ["58"]
    assert align_feature_types(train, test.schema).equals(train)


@pytest.fixture(scope="module")
def impressions():
    rng = np.random.default_rng(0)
    columns = {"click": (rng.random(60_000) < 0.01).astype(int), "price": 0.001}
    return pl.DataFrame(columns | {"u": rng.random(60_000), "x": rng.normal(size=60_000)})


CLICKED = pl.col("click") == 1
LEAKS = {
    "40% of clicks": (CLICKED & (pl.col("u") < 0.4)).cast(int),
    "continuous": pl.col("x") + 30 * (CLICKED & (pl.col("u") < 0.4)),
    "noise": (CLICKED | (pl.col("u") < 0.001)).cast(float),
    "many values": pl.when(CLICKED & (pl.col("u") < 0.3)).then(pl.col("x").cast(str)),
    "tag": pl.when(CLICKED).then(pl.lit(["sport", "clicker"])).otherwise(pl.lit(["sport"])),
}


@pytest.mark.parametrize("click_type", [pl.Int64, pl.Int8])
@pytest.mark.parametrize("leak", LEAKS)
def test_partial_and_noisy_leaks_are_refused(impressions, leak, click_type):
    frame = impressions.with_columns(pl.col("click").cast(click_type), z=LEAKS[leak])
    with pytest.raises(InputError, match="'z' gives the click away"):
        load_log(frame)
    assert "z" not in load_log(frame, columns={"z": "ignore"})


@pytest.mark.parametrize(("intercept", "slope"), [(-7, 1), (-6, 3), (0, 4)])
def test_strong_legitimate_features_are_accepted(impressions, intercept, slope):
    probability = 1 / (1 + (-intercept - slope * pl.col("x")).exp())
    frame = impressions.with_columns(
        click=pl.col("u") < probability, band=pl.col("x").round().cast(str), is_high=pl.col("x") > 2
    )
    assert feature_names(load_log(frame.drop("u"))) == ["x", "band", "is_high"]


@pytest.mark.parametrize("click_type", [pl.Int64, pl.Int8])
def test_a_frame_gets_the_checks_of_a_file(click_type):
    frame = pl.DataFrame({"click": pl.Series([0, 1], dtype=click_type), "price": 0.5})
    with pytest.raises(InputError, match="duplicates="):
        load_log(frame.with_columns(auction_id=7))
    with pytest.raises(InputError, match="exchange_rates="):
        load_log(frame.with_columns(currency=pl.Series(["USD", "JPY"])).lazy())
    dated = frame.with_columns(seen=pl.Series(MOMENTS[:2]).cast(str), is_mobile=True)
    assert load_log(dated).select("price", "time", "is_mobile").row(1) == (0.5, 3600, True)
    assert load_log(frame.clear()).is_empty()


def test_a_frame_that_was_read_is_unchanged():
    log = read_log(create_frame(price_band=[1, 2]), columns={"price_band": "number"})
    assert load_log(log) is log


@pytest.mark.parametrize(
    ("header", "types"), [("at", [1, 2]), ("Auction Type", ["FIRST_PRICE", "second price"])]
)
def test_an_auction_type_column_sets_first_price(header, types):
    frame = create_frame(**{header: types})
    assert read_log(frame)["first_price"].to_list() == [True, False]
    with pytest.raises(InputError, match="contradicts first_price=True"):
        read_log(frame, first_price=True)


def test_placeholder_ids_are_no_user():
    users = ["00000000-0000-0000-0000-000000000000", "unknown", "-1", "0", "u1"]
    assert read_log(create_frame(user_id=users))["user"].to_list() == [None, None, None, "0", "u1"]
    assert read_log(create_frame(user_id=[0] * 20 + [1, 2, 2]))["user"].null_count() == 20


def test_auctionnet_charges_exposed_wins_only(write_file):
    text = (
        "deliveryPeriodIndex,advertiserNumber,timeStepIndex,remainingBudget,pvIndex,pValue,bid,xi,"
        "adSlot,cost,isExposed,conversionAction,leastWinningCost\n"
        "7.0,0.0,0.0,9,0.0,0.1,0.5,1.0,1.0,0.4,1.0,1.0,0.3\n"
        "7.0,1.0,0.0,9,0.0,0.1,0.4,1.0,2.0,0.3,0.0,0.0,0.3\n"
        "8.0,1.0,2.0,9,0.0,0.1,0.1,0.0,0.0,0.0,0.0,0.0,0.2\n"
    )
    log = read_log(write_file(text))
    assert log.select("won", "click", "price", "time", "advertiser").rows() == [
        (True, 1, 0.4, 0, "0"),
        (True, 0, 0.0, 0, "1"),
        (False, None, 0.2, 86_400 + 3_600, "1"),
    ]
    assert feature_names(log) == ["advertiser"]
    assert len(read_log(write_file(text), advertiser=1)) == 2


def test_fields_after_click_price_pctr_are_categories(write_file):
    assert read_log(write_file("1\t5\t0.1\t2\tb\n0 7 1e-3 3 a\n")).rows() == [
        (1, 0.005, 0.1, "2", "b"),
        (0, 0.007, 0.001, "3", "a"),
    ]
    with pytest.raises(InputError, match=r"line 2.*4 fields"):
        read_log(write_file("1 5 0.1 2\n0 7 0.1\n"))


def test_nested_objects_are_flattened(write_file):
    record = {"imp": [{"bidfloor": 0.5}], "site": {"domain": "a"}, "click": 0, "price_cpm": 2}
    expected = [{"click": 0, "price": 0.002, "floor": 0.0005, "site_domain": "a"}]
    write_file('{"click": 1, "cpm": 9}', "a1.jsonl")
    for source in (write_file(json.dumps(record), "a[1].jsonl"), pl.DataFrame([record])):
        assert read_log(source).to_dicts() == expected


@pytest.mark.parametrize("other", [3, [[4, 0.5]]])
def test_a_field_of_mixed_types_is_named(write_file, other):
    records = [{"click": 0, "cpm": 1, "ext": {"seg": value, "n": 1}} for value in ({"k": 1}, other)]
    path = write_file("\n".join(map(json.dumps, records)))
    with pytest.raises(InputError, match="'ext_seg' mixes"):
        read_log(path)
    assert feature_names(read_log(path, columns={"ext_seg": "ignore"})) == ["ext_n"]


def test_nullable_pandas_ids_stay_distinct():
    ids = pd.array([2**60 + 1, 2**60 + 2, None], dtype="Int64")
    log = read_log(pd.DataFrame({"site_id": ids, "click": 0, "cpm": 1}))
    assert log["site_id"].to_list() == [str(2**60 + 1), str(2**60 + 2), None]


def test_a_directory_of_text_files_is_one_log(write_file, tmp_path):
    write_file("auction_id,click,cpm\na,0,1\nb,1,2\n", "00.csv")
    write_file(gzip.compress(b"cpm,click,auction_id\n2,1,b\n3,0,c\n"), "01.csv.gz")
    write_file("Hourly exports", "README.txt")
    assert read_log(tmp_path).rows() == [(0, 0.001), (1, 0.002), (0, 0.003)]
    write_file("auction_id,click,cpm\nd,2,1\n", "02.csv")
    with pytest.raises(InputError, match=r"02\.csv, line 2"):
        read_log(tmp_path)
    write_file("auction_id,click,price\nd,0,1\n", "02.csv")
    with pytest.raises(InputError, match=r"differ in the columns \['cpm', 'price'\]"):
        read_log(tmp_path)


OPTION_VALUES = {
    "nonclick_weight": 2,
    "unit": "micros",
    "columns": {"absent": "ignore"},
    "advertiser": 1,
    "first_price": True,
    "time_format": "ms",
    "decimal": ",",
    "timezone": "Asia/Tokyo",
    "source_timezone": "Asia/Tokyo",
    "exchange_rates": {"USD": 1},
    "duplicates": "first",
}


@pytest.mark.parametrize("name", [field.name for field in fields(ReadOptions)])
def test_an_option_without_effect_is_refused(name):
    frame = create_frame(weight=[2.0], first_price=[False], site=["a"])
    with pytest.raises(InputError, match="absent" if name == "columns" else name):
        read_log(frame, **{name: OPTION_VALUES[name]})


def test_the_command_line_has_every_option_and_errors_name_its_flags(write_file):
    path = str(write_file("click,cpm,cur,time\n0,1,USD,2025-03-03\n0,300,JPY,2025-03-04\n"))
    runner = CliRunner()
    assert "--exchange-rate JPY=RATE" in runner.invoke(app, ["inspect", path]).output
    rates = ["--exchange-rate", "USD=1", "--exchange-rate", "JPY=0.01"]
    output = runner.invoke(app, ["inspect", path, *rates, "--timezone", "Asia/Tokyo"]).output
    assert "100%: 0.003" in output
    assert "Asia/Tokyo" in output
    error = runner.invoke(app, ["inspect", path, "--time-format", "%H"]).exception
    assert str(error).endswith("see --time-format")
    help_text = runner.invoke(app, ["inspect", "--help"], env={"COLUMNS": "200"}).output
    for field in fields(ReadOptions):
        assert field.name.replace("_", "-").removesuffix("s") in help_text
    with pytest.raises(InputError, match="exchange_rates="):
        read_log(path)
