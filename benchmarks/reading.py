"""How fast logs are read, and in how much memory, on generated files."""

import tempfile
from pathlib import Path

import polars as pl
from timing import run_python, time_call

from rtbsim.logs import read_log

USER_AGENT = (
    "Mozilla/5.0 (Windows NT 6.1) AppleWebKit/537.1 (KHTML, like Gecko) Chrome/21.0 Safari/537.1"
)
RAW_ROW_COUNT = 2_000_000
YZX_ROW_COUNT = 1_000_000
PARQUET_ROW_COUNT = 20_000_000
STREAM_PROGRAM = """
import sys, timing
from rtbsim.logs import scan_log
row_count = sum(len(batch) for batch in scan_log(sys.argv[1], unit="cpm").collect_batches())
print(row_count, timing.read_peak_megabytes())
"""
RAW_PROGRAM = """
import sys, timing
from rtbsim.logs import read_log
print(min(timing.time_call(read_log, sys.argv[1]) for _ in range(2)))
"""


def draw_integer(salt: int, value_count: int) -> pl.Expr:
    return pl.col("row").hash(salt) % value_count


def create_row_index(row_count: int) -> pl.LazyFrame:
    return pl.LazyFrame({"row": pl.int_range(row_count, eager=True)})


def write_raw(directory: Path, row_count: int) -> None:
    """Write a day in iPinYou's raw layout, unsorted, with fields as long as the real ones."""

    def draw_id(salt: int, value_count: int = 1 << 62) -> pl.Expr:
        return draw_integer(salt, value_count).cast(pl.String).str.pad_start(32, "a")

    timestamp = (
        (draw_integer(1, 86_400_000) + 1_370_476_800_000).cast(pl.Int64).cast(pl.Datetime("ms"))
    )
    tags = pl.concat_str([draw_integer(20 + i, 60) + 10_000 for i in range(6)], separator=",")
    fields = [
        *(draw_id(0), timestamp.dt.strftime("%Y%m%d%H%M%S%3f"), pl.lit(1), draw_integer(2, 10**15)),
        *(
            pl.lit(USER_AGENT),
            pl.lit("100.100.100.*"),
            draw_integer(3, 35),
            draw_integer(4, 370),
            draw_integer(5, 3),
        ),
        *(
            draw_id(6, 20_000),
            draw_id(7),
            pl.lit("null"),
            draw_id(8, 50_000),
            draw_integer(9, 9) * 100,
        ),
        *(
            draw_integer(10, 5) * 50,
            draw_integer(11, 3),
            draw_integer(12, 2),
            draw_integer(13, 120),
            draw_id(14, 100),
        ),
        *(pl.lit(300), draw_integer(15, 300), draw_id(16, 20), draw_integer(17, 9) + 1_000, tags),
    ]
    for log_type, is_included in (("imp", pl.lit(True)), ("clk", draw_integer(18, 1_000) == 0)):
        table = (
            create_row_index(row_count)
            .filter(is_included)
            .select(f.alias(str(i)) for i, f in enumerate(fields))
        )
        table.sink_csv(directory / f"{log_type}.20130606.txt", separator="\t", include_header=False)


def write_yzx(path: Path, row_count: int) -> None:
    pairs = [pl.format("{}:1", draw_integer(i, 130_000)) for i in range(2, 18)]
    click = (draw_integer(0, 1_000) == 0).cast(pl.Int8)
    lines = create_row_index(row_count).select(
        pl.concat_str(click, draw_integer(1, 300), *pairs, separator=" ")
    )
    lines.sink_csv(path, include_header=False)


def write_parquet(path: Path, row_count: int) -> None:
    log = create_row_index(row_count).select(
        time=pl.col("row") / 100,
        click=(draw_integer(0, 1_000) == 0).cast(pl.Int8),
        price=draw_integer(1, 300),
        pctr=draw_integer(2, 1_000) / 500_000,
        site=draw_integer(3, 1_000).cast(pl.String),
        **{f"x{i}": draw_integer(4 + i, 1_000) / 1_000 for i in range(4)},
    )
    log.sink_parquet(path)


def parse_yzx_in_python(path: Path) -> list[tuple[int, int, list[int]]]:
    """Parse the file with the loop that research code uses."""
    rows = []
    with path.open() as file:
        for line in file:
            click, price, *pairs = line.split()
            rows.append((int(click), int(price), [int(pair.split(":")[0]) for pair in pairs]))
    return rows


def time_raw_read(directory: Path, thread_count: int) -> float:
    return float(run_python("-c", RAW_PROGRAM, directory, POLARS_MAX_THREADS=str(thread_count)))


def measure_all():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_raw(directory, RAW_ROW_COUNT)
        for thread_count in (1, 2):
            rate = RAW_ROW_COUNT / time_raw_read(directory, thread_count)
            yield (
                f"Read {RAW_ROW_COUNT:,} raw iPinYou rows, threads: {thread_count}",
                f"{rate:,.0f} rows/s",
            )
        write_yzx(yzx_path := directory / "yzx.txt", YZX_ROW_COUNT)
        seconds = min(time_call(read_log, yzx_path) for _ in range(3))
        speedup = min(time_call(parse_yzx_in_python, yzx_path) for _ in range(2)) / seconds
        yield (
            f"Read {YZX_ROW_COUNT:,} yzx rows",
            f"{YZX_ROW_COUNT / seconds:,.0f} rows/s, {speedup:.1f}x a plain Python loop",
        )
        write_parquet(directory / "log.parquet", PARQUET_ROW_COUNT)
        output = run_python("-c", STREAM_PROGRAM, directory / "log.parquet")
        row_count, megabytes = map(float, output.split())
        yield f"Check and stream {row_count:,.0f} Parquet rows", f"{megabytes:,.0f} MB peak"
