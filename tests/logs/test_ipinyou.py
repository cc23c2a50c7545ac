"""iPinYou's formats (Liao et al., 2014): synthetic rows, and the totals of the real files."""

import bz2
import csv
import gzip

import pandas as pd
import polars as pl
import pytest

from rtbsim.columns import feature_names
from rtbsim.errors import InputError
from rtbsim.logs import inspect_log, read_log, scan_log

STANDARD_FEATURES = {
    *("weekday", "hour", "region", "city", "adexchange", "domain", "slotid", "slotsize"),
    *("slotvisibility", "slotformat", "floor_bucket", "creative", "useragent", "advertiser"),
    "usertag",
}


def format_raw_row(
    bidid, timestamp="20130609070000500", creative="c1", floor=0, price=70, advertiser=11
):
    agent = 'Mozilla/5.0 (Linux; Android 4.0) "Mobile Safari'
    fields = [
        bidid,
        timestamp,
        1,
        "u",
        agent,
        "1.2.3.*",
        5,
        6,
        2,
        "null",
        "url",
        "null",
        "007",
        300,
    ]
    fields += [250, "Na", 1, floor, creative, 300, price, "k", advertiser, "10001,10002"]
    return "\t".join(map(str, fields)) + "\n"


def sum_billionths(prices):
    return (prices * 1e9).round().cast(pl.Int64).sum()


@pytest.mark.parametrize(
    ("suffix", "compress"), [("", bytes), (".bz2", bz2.compress), (".gz", gzip.compress)]
)
def test_raw_directory_joins_clicks_by_bid_and_creative(write_file, suffix, compress):
    files = {
        "imp": format_raw_row("a", "20130609070001000", floor=10)
        + format_raw_row("a", creative="c2", floor=101),
        "clk": format_raw_row("a", price=0) * 2 + format_raw_row("not shown"),
        "conv": format_raw_row("a", creative="c2"),
    }
    for event_type, rows in files.items():
        directory = write_file(compress(rows.encode()), f"{event_type}.20130609.txt{suffix}").parent
    log = read_log(directory)
    assert log.select("time", "click", "conversion", "price", "floor_bucket").rows() == [
        (0.0, 0, 1, 0.07, "4"),
        (0.5, 1, 0, 0.07, "1"),
    ]
    features = log.select("weekday", "hour", "useragent", "slotid", "slotsize", "domain", "usertag")
    assert features.row(0) == (
        "0",
        "7",
        "android_safari",
        "007",
        "300x250",
        None,
        ["10001", "10002"],
    )


def test_season_one_has_no_advertiser_or_tags(write_file):
    row = format_raw_row("a").rsplit("\t", 2)[0] + "\n"
    write_file(row, "clk.1.txt")
    log = read_log(write_file(row, "imp.1.txt").parent)
    assert set(feature_names(log)) == STANDARD_FEATURES - {"advertiser", "usertag"}


def test_test_log_counts_are_no_features(write_file):
    log = read_log(write_file("1\t0\t07\t" + format_raw_row("a").replace("\n", "\t2\t3\n")))
    assert set(feature_names(log)) == STANDARD_FEATURES
    assert log.select("click", "conversion", "hour").row(0) == (1, 1, "7")


@pytest.mark.parametrize("field_count", [22, 24])
def test_raw_test_files_have_clicks_as_counts(write_file, field_count):
    fields = format_raw_row("a").split("\t")[:field_count]
    path = write_file(
        "".join("\t".join(fields).strip() + f"\t{count}\t0\n" for count in (0, 2)), "t.txt"
    )
    for source in (path, path.parent):
        log = read_log(source)
        assert log.select("click", "conversion").rows() == [(0, 0), (1, 0)]
        assert set(feature_names(log)) <= STANDARD_FEATURES


@pytest.mark.parametrize("advertiser", [None, 11])
@pytest.mark.parametrize(
    "row",
    [
        format_raw_row("b")[:90],
        format_raw_row("b", creative="c\t1"),
        format_raw_row("b", price="x"),
    ],
)
def test_a_malformed_raw_row_is_reported(write_file, row, advertiser):
    for name in ("imp.1.txt", "clk.1.txt", "clk.2.txt"):
        write_file(format_raw_row("a"), name)
    with pytest.raises(InputError, match=r"imp\.2\.txt, line 3"):
        read_log(
            write_file(format_raw_row("c") + "\n" + row, "imp.2.txt").parent, advertiser=advertiser
        )


def test_impressions_without_their_click_log_are_refused(write_file):
    path = write_file(format_raw_row("a"), "imp.1.txt")
    with pytest.raises(InputError, match="pass its directory"):
        read_log(path)
    with pytest.raises(InputError, match=r"no clk\.1\.txt"):
        read_log(path.parent)


def test_yzx_in_any_spacing(write_file):
    log = read_log(write_file("\ufeff0 7 4:1 11:1\r\n\n1\t300  21:1.0 \n0 1\n"))
    assert log.rows() == [(0, 0.007, ["4", "11"]), (1, 0.3, ["21"]), (0, 0.001, [])]


@pytest.mark.parametrize("feature", ["5:0.5", "5:10", "5:1.5", "5:1.05", "5:1e3", "5", "a:1"])
def test_a_yzx_value_other_than_one_is_refused(write_file, feature):
    with pytest.raises(InputError, match=r"line 2.*index:1"):
        read_log(write_file(f"0 7 4:1\n0 7 4:1 {feature} 9:1\n"))


@pytest.mark.parametrize("row", ["0 7", "0 7 0.1 4", "0 7 1.5", "2 7 0.1", "0 -7 0.1"])
def test_an_invalid_pctr_row_is_reported(write_file, row):
    with pytest.raises(InputError, match="line 2"):
        read_log(write_file(f"0 7 0.1\n{row}\n"))


def test_nine_campaigns_match_the_csv_rows(data):
    path = data / "ipinyou/nine-campaigns.csv"
    log = read_log(path, nonclick_weight=84.3)
    with path.open() as file:
        rows = list(csv.DictReader(file))
    assert (len(log), log["click"].sum(), log["advertiser"].n_unique()) == (33_401, 1_979, 9)
    assert log["price"].to_list() == [int(row["payprice"]) / 1000 for row in rows]
    assert log["weight"].sum() == pytest.approx(1_979 + 84.3 * (33_401 - 1_979))
    assert set(feature_names(log)) == STANDARD_FEATURES
    assert set(log.select(STANDARD_FEATURES - {"usertag"}).dtypes) == {pl.String}
    assert read_log(path, 84.3, advertiser=2997).equals(log.filter(advertiser="2997"))
    assert read_log(pd.read_csv(path), 84.3).equals(log)


def test_pctr_and_yzx_files_match_their_totals(data):
    pctr_log = read_log(data / "ipinyou/2997.test.theta.txt")
    assert pctr_log.columns == ["click", "price", "pctr"]
    assert (len(pctr_log), pctr_log["click"].sum()) == (156_063, 530)
    assert sum_billionths(pctr_log["price"]) == 8_617_148 * 10**6
    for part, counts in {"train": (26_773, 255), "test": (21_150, 50)}.items():
        path = data / f"ipinyou/2997.{part}.yzx.txt"
        log = read_log(path)
        lines = path.read_text().splitlines()
        assert (len(log), log["click"].sum()) == counts
        assert log["tags"].to_list() == [
            [feature[:-2] for feature in line.split()[2:]] for line in lines
        ]


def test_processed_log_and_raw_directory_match_their_totals(data):
    processed_log = read_log(data / "ipinyou/2259.train.log.txt")
    assert (
        len(processed_log),
        processed_log["click"].sum(),
        processed_log["time"].is_sorted(),
    ) == (8_355, 5, True)
    log = read_log(data / "ipinyou/raw")
    assert (len(log), log["click"].sum(), log["time"][0]) == (12_000, 7, 0)
    assert sum_billionths(log["price"]) == 886_976 * 10**6
    assert set(feature_names(log)) == set(feature_names(processed_log)) == STANDARD_FEATURES
    assert scan_log(data / "ipinyou/raw").collect().equals(log)
    assert {"wins that cost more than the bid: 153", "wins that cost less than the floor: 168"} <= (
        set(inspect_log(data / "ipinyou/raw").oddities)
    )


def test_spreadsheet_corruption_is_reported(data):
    path = data / "ipinyou/saved-by-spreadsheet.csv"
    with pytest.raises(InputError, match=r"(?s)line 10: 'slotid'.*spreadsheet.*line 3: 'usertag'"):
        read_log(path)
    assert len(read_log(path, columns={"slotid": "ignore", "usertag": "ignore"})) == 1_610
