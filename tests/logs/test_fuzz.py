"""For any input, the reader returns a valid log or raises a short InputError."""

import os

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtbsim.columns import feature_names
from rtbsim.errors import InputError
from rtbsim.logs import inspect_log, read_log

pytestmark = pytest.mark.filterwarnings("ignore:.*left out")
EXAMPLE_COUNT = int(os.environ.get("RTBSIM_FUZZ_EXAMPLES", 100))

IPINYOU_ROW = (
    "0\t1\t7\tb\t20130610070000500\t1\tu\tios_safari\tip\t5\t6\t2\td\tu\tnull\ts\t30\t25\t1\t1"
)
SEED_FILES = [
    b"time,click,price,bid,won,age,tags\n2024-03-12 10:00,0,2.5,3,1,31,a\n2024-03-13,,,2,0,4,b\n",
    b"title\nclick;price;time;x\n0;2,5;7;1,5\n1;3;5;2\n",
    b"click:number,price_per_impression,a:text,b:tags\n0,1,'=x,c\n1,2,y,\n",
    b'{"click":0,"price":1,"tags":["a"]}\n{"click":true,"price":2.5,"time":null}\n',
    b"0 70 4:1 13:1\n1 6 4:1\n",
    b"0 70 0.002\n1 6 0.3\n",
    (IPINYOU_ROW + "\t0\tc\t300\t70\tk\t11\t10001\n").encode() * 2,
]
FRAGMENTS = [
    *(bytes([byte]) for byte in b",;\t \n\r\"'-.:019e{}[]*#\x00\xff"),
    b"",
    b"nan",
    b"1e999",
    b"click",
]


@st.composite
def draw_corrupted_file(draw):
    content = draw(st.sampled_from(SEED_FILES))
    for _ in range(draw(st.integers(1, 3))):
        offset = draw(st.integers(0, len(content)))
        deleted_length = draw(st.sampled_from([0, 1, 2, 9, 999]))
        content = (
            content[:offset] + draw(st.sampled_from(FRAGMENTS)) + content[offset + deleted_length :]
        )
    return content


@st.composite
def draw_frame(draw):
    names = ["click", "price", "time", "bid", "won", "weight", "user", "floor", "x", "tags", "a_id"]
    value_strategies = [
        st.integers(-1, 2**62),
        st.floats(),
        st.booleans(),
        st.text(max_size=3),
        st.none(),
    ]
    value_strategies += [
        st.datetimes(),
        st.dates(),
        st.times(),
        st.lists(st.integers(0, 9)),
        st.binary(),
    ]
    columns = {"click": [0, 1], "price": [1.0, 2.0]}
    for name in draw(st.lists(st.sampled_from(names), max_size=2)):
        columns[name] = draw(
            st.lists(draw(st.sampled_from(value_strategies)), min_size=2, max_size=2)
        )
    return pl.DataFrame(columns)


def assert_valid_or_refused(source, **options):
    try:
        log = read_log(source, **options)
    except InputError as error:
        assert len(str(error)) < 800
        assert not isinstance(error.__cause__, pl.exceptions.PanicException)
        return
    wins = log.filter("won") if "won" in log else log
    assert wins["price"].null_count() == 0
    assert wins["price"].is_between(0, 1e6).all()
    assert log["click"].dtype == pl.Int8
    assert set(log["click"]) <= {0, 1, None}
    if "time" in log:
        assert log["time"].is_sorted()
        assert log["time"].is_finite().fill_null(False).all()
    for dtype in log.select(feature_names(log)).dtypes:
        assert dtype.is_numeric() or dtype in (pl.String, pl.List(pl.String))
    summary = inspect_log(source, **options)
    assert (summary.rows, summary.problems) == (len(log), ())


@settings(max_examples=EXAMPLE_COUNT)
@given(draw_corrupted_file())
def test_corrupted_files_are_valid_or_refused(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "corrupted.txt"
    path.write_bytes(content)
    assert_valid_or_refused(path, unit="impression" if b"per_impression" in content else "cpm")


@settings(max_examples=EXAMPLE_COUNT)
@given(draw_frame())
def test_frames_of_any_type_are_valid_or_refused(frame):
    assert_valid_or_refused(frame, unit="cpm")
