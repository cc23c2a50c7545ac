"""Reading a user's log: format variants, roles, features and invalid input."""

import gzip
import lzma
import re
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from rtbsim.errors import InputError
from rtbsim.logs import inspect_log, read_log, scan_log
from rtbsim.logs.raw_table import MAX_COLUMNS, MAX_LINE_BYTES

CLEAN_CSV = """time,click,price,site_id,age,device
2024-03-12 23:59:00,0,2.5,007,31.5,phone
2024-03-13 13:00:00,1,70,12,40,tv
2024-03-13 13:00:00,0,0.25,12,18,phone
"""
HEADER, *ROWS = CLEAN_CSV.splitlines()
EXPECTED = pl.DataFrame(
    {
        "click": pl.Series([0, 1, 0], dtype=pl.Int8),
        "price": [0.0025, 0.07, 0.00025],
        "time": [0.0, 46_860.0, 46_860.0],
        "calendar_time": [
            datetime(2024, 3, 12, 23, 59, tzinfo=UTC),
            *[datetime(2024, 3, 13, 13, tzinfo=UTC)] * 2,
        ],
        "site_id": ["007", "12", "12"],
        "age": [31.5, 40.0, 18.0],
        "device": ["phone", "tv", "phone"],
    }
)
CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "bars": CLEAN_CSV.replace(",", "|"),
    "decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "BOM and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "headers": CLEAN_CSV.replace(HEADER, " Timestamp ,Is Click,winPrice,Site ID,AGE,Device"),
    "title": "Price and click time report, March\nsep=,\n\n" + CLEAN_CSV,
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,,,,\n  \n"),
    "trailing commas": CLEAN_CSV.replace("\n", ",,\n"),
    "padding": CLEAN_CSV.replace(",", " , "),
    "quotes": "\n".join('"' + row.replace(",", '","') + '"' for row in CLEAN_CSV.splitlines()),
    "words": CLEAN_CSV.replace(",0,", ",FALSE,").replace(",1,", ",true,"),
    "unsorted": "\n".join([HEADER, ROWS[1], ROWS[2], ROWS[0]]),
    "row numbers": "\n".join(["," + HEADER, *(f"{i},{row}" for i, row in enumerate(ROWS))]),
    "date and time": CLEAN_CSV.replace("time", "date,time").replace(" ", ","),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_log(write_file, variant):
    assert_frame_equal(
        read_log(write_file(CSV_VARIANTS[variant]), unit="cpm"), EXPECTED, check_exact=True
    )


def test_every_source_gives_the_same_log(write_file, tmp_path):
    frame = pl.read_csv(
        CLEAN_CSV.encode(), try_parse_dates=True, schema_overrides={"site_id": pl.String}
    )
    (tmp_path / "parts").mkdir()
    frame[:2].write_parquet(tmp_path / "parts/0.parquet")
    frame[2:].write_parquet(tmp_path / "parts/1.parquet")
    frame.write_parquet(tmp_path / "log[1].parquet")
    pandas = pd.read_csv(write_file(CLEAN_CSV), parse_dates=["time"], dtype={"site_id": str})
    for source in (
        *(frame, frame.lazy(), pandas, pandas.set_index("time").convert_dtypes()),
        *(tmp_path / "parts", tmp_path / "log[1].parquet"),
        write_file("\ufeff" + frame.write_ndjson(), "log.jsonl"),
        write_file(frame.cast(pl.String).write_ndjson(), "text.jsonl"),
        write_file(gzip.compress(CLEAN_CSV.encode()), "log.csv.gz"),
        write_file(lzma.compress(CLEAN_CSV.encode()), "log.csv.xz"),
    ):
        assert_frame_equal(read_log(source, unit="cpm"), EXPECTED)
        assert_frame_equal(scan_log(source, unit="cpm").collect(), EXPECTED)


MOMENTS = [datetime(2024, 3, 12, 23, 59), datetime(2024, 3, 13, 13, 0)]


@pytest.mark.parametrize(
    "time_encoding",
    [
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f+02:00", "%d.%m.%Y %H:%M", "%d/%m/%y %H:%M"),
        *("%m/%d/%Y %I:%M %p", "%d %b %Y %H:%M:%S", "%Y%m%d%H%M%S", "%Y%m%d%H%M%S000", 1, 10**3),
        *(10**6, 10**9),
    ],
)
def test_time_formats_are_inferred(write_file, time_encoding):
    if isinstance(time_encoding, int):
        times = [
            (moment - datetime(1970, 1, 1)) // timedelta(seconds=1) * time_encoding
            for moment in MOMENTS
        ]
    else:
        times = [moment.strftime(time_encoding) for moment in MOMENTS]
    path = write_file("click,price_cpm,time\n" + "".join(f"0,1,{time}\n" for time in times))
    assert read_log(path)["time"].to_list() == [0, 46_860]


@pytest.mark.parametrize(
    ("times", "time_format", "span"),
    [
        (["01/02/2024", "02/02/2024"], "%d/%m/%Y", 86_400),
        (["45363.25", "45363.75"], "days", 43_200),
        (["20120111", "20120112"], "%y%m%d%H", 3_600),
    ],
)
def test_ambiguous_times_need_a_format(write_file, times, time_format, span):
    path = write_file("click,price_cpm,time\n" + "".join(f"0,1,{time}\n" for time in times))
    with pytest.raises(InputError, match="time_format"):
        read_log(path)
    assert read_log(path, time_format=time_format)["time"].to_list() == [0, span]


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("time", ["01/02/2024 10:00", "01/02/2024 11:00"]),
        ("time", ["01-02-24 10:00", "01-02-24 11:00:00"]),
        ("time", ["01/02/2024", "02/01/2024"]),
        ("seen", ["1/2/2024"]),
        ("date,time", ["01/02/2024,10:00", "01/02/2024,11:00"]),
    ],
)
def test_day_and_month_order_is_not_assumed_for_equal_spans(write_file, header, times):
    path = write_file(f"click,cpm,{header}\n" + "".join(f"0,1,{time}\n" for time in times))
    with pytest.raises(InputError, match="day first or month first") as error:
        read_log(path)
    day_first, month_first = re.findall("time_format='(.*?)'", str(error.value))
    for time_format, expected in {
        day_first: date(2024, 2, 1),
        month_first: date(2024, 1, 2),
    }.items():
        log = read_log(path, time_format=time_format)
        assert expected in log["calendar_time"].dt.date().to_list()
        assert len(log) == len(times)


def test_dates_that_are_equal_in_both_orders_need_no_format(write_file):
    log = read_log(write_file("click,cpm,time\n0,1,03/03/2024\n0,1,04/04/2024\n"))
    assert log["calendar_time"].dt.date().to_list() == [date(2024, 3, 3), date(2024, 4, 4)]


def test_a_full_pattern_applies_to_a_date_beside_a_clock(write_file):
    path = write_file("click,cpm,date,time\n0,1,01/02/2024,10:30\n")
    log = read_log(path, time_format="%m/%d/%Y %H:%M")
    assert log["calendar_time"].to_list() == [datetime(2024, 1, 2, 10, 30, tzinfo=UTC)]


def test_offsets_are_kept_and_may_state_their_unit(write_file):
    assert read_log(write_file("click,cpm,time\n0,1,5\n0,1,2"))["time"].to_list() == [2, 5]
    assert read_log(write_file("click,cpm,time_ms\n0,1,500"))["time"].to_list() == [0.5]


def test_units_are_stated_never_guessed(write_file):
    path = write_file("click,Price (CPM),bid_micros,floor\n0,2,3000,0.001\n")
    with pytest.raises(InputError, match="unit of 'floor' is not known"):
        read_log(path)
    assert read_log(path, unit="impression").row(0) == (0, 0.002, 0.001, 0.003)
    with pytest.raises(InputError, match="known to be in 'cpm'"):
        read_log(write_file("click,price_cpm\n0,2\n"), unit="micros")


def test_cpm_prices_round_to_integer_billionths():
    cents = np.arange(100_000)
    log = read_log(pl.DataFrame({"click": 0, "price": cents / 100}), unit="cpm")
    assert (np.round(log["price"].to_numpy() * 1e9) == cents * 10_000).all()


def test_an_ambiguous_comma_needs_the_decimal_mark(write_file):
    path = write_file("click;price_cpm\n0;1,234\n")
    with pytest.raises(InputError, match=r"line 2.*'1,234'.*decimal"):
        read_log(path)
    assert read_log(path, decimal=",")["price"][0] == 0.001234


@pytest.mark.parametrize(
    "text",
    [
        "click,price,bid\n1,2,3\n,,4\n0,,4\n",
        "click,price,bid,won\n1,2,3,yes\n0,0,4,no\nNA,4e-1,4,no\n",
    ],
)
def test_lost_bids_have_no_click_or_price(write_file, text):
    log = read_log(write_file(text), unit="impression")
    assert log.select("click", "price", "won").rows() == [(1, 2, True), *[(None, None, False)] * 2]


def test_a_disclosed_price_and_a_pending_click_are_kept(write_file):
    log = read_log(write_file("click,price,bid,won\n0,2,3,1\n,2,3,1\n,5,4,0\n"), unit="impression")
    assert log.select("click", "price").rows() == [(0, 2), (None, 2), (None, 5)]


def test_weights_come_from_the_column_or_the_option(write_file):
    assert "weight" not in read_log(write_file("click,cpm,weight\n0,1,1\n1,1,1\n"))
    assert read_log(write_file("click,cpm\n0,1\n1,1\n"), 10)["weight"].to_list() == [10, 1]
    with pytest.raises(InputError, match="weights of its own"):
        read_log(write_file("click,cpm,weight\n0,1,5\n"), 10)


def test_winners_that_pay_their_bid_determine_first_price():
    frame = pl.DataFrame({"click": 0, "price_cpm": range(1, 31), "bid_cpm": range(1, 31)})
    assert read_log(frame)["first_price"].all()
    assert read_log(frame, first_price=True)["first_price"].all()
    assert "first_price" not in read_log(frame, first_price=False)


@pytest.fixture
def bids():
    """Forty second-price wins and as many lost bids, in CPM."""
    won = pl.col("bid") % 2 == 0
    frame = pl.DataFrame({"bid": np.arange(1.0, 81.0), "click": 0})
    return frame.with_columns(won=won, price=pl.when(won).then(pl.col("bid") / 2))


def test_lost_bids_with_a_price_of_zero_are_not_read_as_free_wins(bids):
    zeros = bids.fill_null(0).rename({"won": "status"})
    with pytest.raises(InputError, match="40 rows have a price of 0"):
        read_log(zeros, unit="cpm")
    assert read_log(zeros, unit="cpm", columns={"status": "won"}).equals(read_log(bids, unit="cpm"))


@pytest.mark.parametrize("dropped", [[], ["bid"]])
def test_a_lost_row_that_repeats_its_bid_discloses_no_price(bids, dropped):
    log = read_log(bids.with_columns(price="bid").drop(dropped), unit="cpm", first_price=True)
    paid = bids.with_columns(price=pl.when("won").then("bid"))
    assert log.equals(read_log(paid, unit="cpm", first_price=True))


def test_rounded_prices_and_a_mix_of_auctions_are_detected_as_first_price(bids):
    own_bid = pl.when(pl.col("bid") > 30).then(pl.col("bid") + 0.005).otherwise("price")
    mixed = bids.with_columns(price=pl.when("won").then(own_bid))
    with pytest.raises(InputError, match="62% of winners pay their own bid"):
        read_log(mixed, unit="cpm")
    flagged = mixed.with_columns(first_price=pl.col("bid") > 30)
    assert read_log(flagged, unit="cpm")["first_price"].sum() == 50


@pytest.mark.parametrize(
    ("role", "values"),
    [("bid", pl.col("bid") * 1000), ("bid", pl.col("bid") / 1000), ("floor", pl.col("bid") * 100)],
)
def test_money_columns_in_different_units_are_refused(bids, role, values):
    with pytest.raises(InputError, match=f"'{role}' and 'price' seem to be in different units"):
        read_log(bids.with_columns(values.alias(role)), unit="impression")


def test_each_header_may_state_its_own_unit(bids):
    mixed = bids.with_columns(bid_cpm="bid", spend_micros=pl.col("price") * 1000)
    assert read_log(mixed.drop("bid", "price")).equals(read_log(bids, unit="cpm"))


@pytest.mark.parametrize(
    "leak", [pl.when("won").then(pl.col("bid") % 3), pl.when("won").then(0).otherwise(102)]
)
def test_a_column_that_leaks_the_win_is_refused(bids, leak):
    with pytest.raises(InputError, match="'viewed' gives the win away"):
        read_log(bids.with_columns(viewed=leak), unit="cpm")


@pytest.mark.parametrize("name", ["min_bid_to_win", "highestOtherBid", "loss_reason"])
def test_an_auctions_feedback_is_no_feature(bids, name):
    with pytest.warns(UserWarning, match=name):
        assert name not in read_log(bids.with_columns(pl.lit(1).alias(name)), unit="cpm")


def test_a_partitioned_directory_is_read_with_its_keys(tmp_path):
    frame = pl.DataFrame({"click": [0, 1, 0], "cpm": [1, 2, 3], "advertiser": [7, 7, 8]})
    for (key,), part in frame.group_by("advertiser"):
        (directory := tmp_path / f"advertiser={key}").mkdir()
        part.drop("advertiser").write_parquet(directory / "part.parquet")
    assert read_log(tmp_path).equals(read_log(frame))


def test_ids_that_pandas_saved_as_floats_are_the_same_ids(write_file):
    path = write_file("click,cpm,site_id,advertiser\n0,1,12.0,7.0\n0,1,,\n")
    assert read_log(path, advertiser=7)[:, 2:].rows() == [("12", "7")]


def test_columns_name_roles_and_feature_types(write_file):
    path = write_file(
        "Tapped,Paid,price,position,brand,topics,n\n1,2,9,3,7,a|b c,1\n0,4,9,1,8,,2\n"
    )
    columns = {"Tapped": "click", "price": "paid", "position": "category", "n": "ignore"}
    columns |= {"brand": "advertiser", "topics": "tags"}
    assert read_log(path, unit="cpm", columns=columns, advertiser=7).to_dicts() == [
        {
            "click": 1,
            "price": 0.002,
            "position_feature": "3",
            "advertiser": "7",
            "topics": ["a", "b c"],
        }
    ]
    with pytest.raises(InputError, match=r"only \['7', '8'\]"):
        read_log(path, unit="cpm", columns=columns, advertiser=9)


def test_ids_stay_text(write_file):
    log = read_log(
        write_file("click,cpm,user_id,a,b,geo\n0,1,1,01,9007199254740993,NA\n0,1,2,2,3,EU\n")
    )
    assert log.row(0)[2:] == ("1", "01", "9007199254740993", "NA")


def test_ids_stay_text_when_they_come_as_numbers():
    ids = {"site_id": [12, None], "placementid": [3, 4], "line_item": [5, 6], "site": [0.5, 1.0]}
    log = read_log(pd.DataFrame({"click": 0, "cpm": 1, **ids}))
    assert log[:, 2:].rows() == [("12", "3", "5", 0.5), (None, "4", "6", 1.0)]


def test_an_outcome_name_is_excluded_with_a_warning(write_file):
    path = write_file("click,cpm,click_time,second_price,request_id\n0,1,2,3,4\n")
    with pytest.warns(UserWarning, match="click_time.*second_price"):
        assert read_log(path).columns == ["click", "price"]
    kept = read_log(path, columns={"click_time": "number", "second_price": "ignore"})
    assert kept.columns == ["click", "price", "click_time"]


@pytest.mark.parametrize(
    "leak",
    [
        pl.col("click") * pl.col("x").abs(),
        pl.when((pl.col("click") == 1) & (pl.col("x") > 0)).then("x"),
        pl.when(click=0).then("x"),
        pl.when(click=1).then(pl.lit("m")).otherwise((pl.col("x") > 0).cast(pl.String)),
    ],
)
def test_a_column_that_leaks_the_click_is_refused(leak):
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000)
    click = rng.random(len(x)) < 1 / (1 + np.exp(6 - 2 * x))  # x is strong, but no leak
    frame = pl.DataFrame({"click": click.astype(int), "cpm": 1, "x": x, "time": range(len(x))})
    frame = frame.with_columns(day=pl.col("time") // 1_000, page=pl.format("p{}", "time"))
    assert {"x", "day", "page"} <= set(read_log(frame).columns)
    with pytest.raises(InputError, match="'z' gives the click away"):
        read_log(frame.with_columns(z=leak))
    assert "z" in read_log(frame.with_columns(z=leak), columns={"z": "category"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("click,price\n", "no rows"),
        ("a,b\n1,2\n", "no header names a click"),
        ("click,b\n1,2\n", "no price column"),
        ("click,price,cost\n1,2,3\n", "both 'price' and 'cost'"),
        ("click,price,a,A\n1,2,3,4\n", "2 columns are named 'a'"),
        ("0,1\nclick,price\n1,2\n", "line 1: a row above the header"),
        ("title\nclick,price\n\n0,1\n0,-1\n", "line 5: 'price' is '-1'"),
        ("click,price\n0,inf\n", "line 2: 'price' is 'inf'"),
        ("click,price\n0,1\n0,NaN\n", "line 3.*a win needs a price"),
        ("click,price\n0,1\n2,1\n", "line 3: 'click' is '2'"),
        ("click,price\n1,1\n,1\n", "line 3.*write 0 for no click"),
        ("click,price,won\n1,1,1\n,1,1\n", "write 0 for no click"),
        ("click,price,won\n1,,0\n", "line 2.*lost"),
        ("click,price,weight\n1,1,0\n", "line 2: 'weight'"),
        ("click,price,position\n1,1,3\n", "line 2: 'position'"),
        ("click,price,position\n1,1,1\n1,1,0\n", "line 3: 'position'.*a rank or a code"),
        ("click,price,a\n0,1,x\n0,1\n", "line 3: it has fewer"),
        ("click,price\n0,1\n0,1,5\n", "line 3: it has more"),
        ('click,price,a\n0,1,"x\n0,1,y\n', "line 2: a quote"),
        ("click,price,a\n0,1,1\n0,1,2\n0,1,#REF!\n", "line 4: 'a' is '#REF!'"),
        ("click,price,site_id\n0,1,9.22E+18\n", "line 2.*spreadsheet"),
        ("click,price,user\n0,1,9.22E+18\n", "line 2.*spreadsheet"),
        ("click,price,time\n0,1,2024-01-01\n0,1,soon\n", "line 3: 'time' is 'soon'"),
        ("click,price,time\n0,1,23:59\n0,1,00:01\n", "line 2: 'time' is '23:59'"),
        ("click,price_cpm_micros\n0,1\n", "no price column"),
        ("click,price,time\n0,1,0\n0,1,1700000000\n", "ten years"),
        ('{"click":0,"price":1}\n{"click":\n', "line 2: it is not a JSON object"),
        ('{"click":0,"price":NaN}\n', "line 1.*null in place of NaN"),
        ('{"click":0,"price":1,"geo":[{"a":1},{"a":2}]}\n', "'geo' holds nested"),
        ("click,price,a\n0,1,é\n".encode("cp1252"), "not UTF-8"),
        ("click,price\n0,1\n".encode("utf-16"), "not UTF-8"),
        (b"PAR1 and no more", "cannot be used"),
        pytest.param("x" * (MAX_LINE_BYTES + 1), "line 1: it is longer", id="long header"),
        pytest.param(
            "click,price,a\n0,1," + "x" * MAX_LINE_BYTES, "line 2: it is longer", id="long row"
        ),
        pytest.param(
            "click,price," + ",".join(f"x{i}" for i in range(MAX_COLUMNS)), "limit is", id="wide"
        ),
    ],
)
def test_an_invalid_file_is_refused_with_its_name_and_cause(write_file, text, message):
    with pytest.raises(InputError, match=rf"log\.csv.*{message}"):
        read_log(write_file(text), unit="cpm")


@pytest.mark.parametrize(
    "options",
    [
        *({"nonclick_weight": weight} for weight in (0.01, float("nan"), "2")),
        *({"columns": columns} for columns in (["a"], {"age": "years"}, {"absent": "click"})),
        *({"unit": "usd"}, {"decimal": ";"}, {"time_format": "weeks"}, {"first_price": "no"}),
        {"advertiser": 1},
    ],
)
def test_invalid_options_are_refused(write_file, options):
    with pytest.raises(InputError):
        read_log(write_file(CLEAN_CSV), **{"unit": "cpm", **options})


@pytest.mark.parametrize("source", ["absent.csv", ".", 3, None])
def test_invalid_sources_are_refused(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError):
        read_log(source)


def test_only_an_unsorted_log_is_sorted(write_file):
    assert "SORT" not in scan_log(write_file(CLEAN_CSV), unit="cpm").explain()
    assert "SORT" in scan_log(write_file(CSV_VARIANTS["unsorted"]), unit="cpm").explain()


def test_inspect_works_without_a_unit(write_file):
    summary = inspect_log(write_file(CSV_VARIANTS["unsorted"]))
    assert (summary.unit, summary.rows, summary.clicks, summary.span) == (None, 3, 1, 46_860)
    assert (summary.prices[0.5], summary.columns["site_id"]) == (2.5, "category")
    assert "unit of 'price' is not known" in summary.problems[0]
    assert "not in time order" in str(summary)


def test_inspect_prints_no_control_characters():
    assert "\x1b" not in str(inspect_log(pl.DataFrame({"click": 0, "cpm": 1, "\x1b[2J": 1})))


def test_unsorted_times_across_files_are_detected(tmp_path):
    for name, times in {"a": [5, 6], "b": [1, 2]}.items():
        pl.DataFrame({"click": 0, "cpm": 1, "time": times}).write_parquet(
            tmp_path / f"{name}.parquet"
        )
    assert scan_log(tmp_path).collect()["time"].to_list() == [1, 2, 5, 6]


def test_a_time_that_restarts_on_each_date_is_refused(write_file):
    path = write_file("click,cpm,date,time\n0,1,2024-01-01,500\n0,1,2024-01-02,3\n")
    with pytest.raises(InputError, match="may restart on each day of 'date'"):
        read_log(path)
    assert read_log(path, columns={"date": "ignore"})["time"].to_list() == [3, 500]


def test_an_hour_beside_a_date_is_part_of_the_time(write_file):
    path = write_file(
        "click,cpm,date,hour\n0,1,2024-01-01,23\n1,1,2024-01-02,1\n0,1,2024-01-01,22\n"
    )
    assert read_log(path)["time"].to_list() == [0, 3600, 3 * 3600]
    assert any("whole hours" in anomaly for anomaly in inspect_log(path).oddities)
    timed = "click,cpm,date,hour\n0,1,2024-01-01 22:30,22\n1,1,2024-01-01 23:00,23\n"
    assert read_log(write_file(timed))["time"].to_list() == [0, 1800]
