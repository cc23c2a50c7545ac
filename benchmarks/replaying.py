"""The speed and memory of replaying generated logs."""

import tempfile
import time
from pathlib import Path

from reading import write_parquet
from timing import run_python, time_best_call

import rtbsim as rtb
from rtbsim import models

COMMAND_PROGRAM = """
import atexit, timing
from rtbsim.cli import main
atexit.register(lambda: print(timing.read_peak_megabytes()))
main()
"""


def measure_command(path):
    """Time `rtbsim replay` with its six default models, from start-up to the printed tables."""
    start = time.perf_counter()
    output = run_python("-c", COMMAND_PROGRAM, "replay", path, "--unit", "cpm")
    return f"{time.perf_counter() - start:.1f} s, {float(output.split()[-1]):,.0f} MB peak"


def measure_one_bidder(path):
    log = rtb.read_log(path, unit="cpm")
    bidder = rtb.Bidder("logged", models.Logged(), value=100, budget=log["price"].sum() / 8)
    seconds, _ = time_best_call(rtb.Market(rtb.LogTraffic(log), [bidder]).run)
    return f"{len(log) / seconds:,.0f} rows/s"


def measure_all():
    workloads = [
        ("One bidder with the logged pCTR, {:,} rows in memory", measure_one_bidder, 5_000_000),
        ("`rtbsim replay`, {:,} Parquet rows", measure_command, 100_000),
        ("`rtbsim replay`, {:,} Parquet rows", measure_command, 20_000_000),
    ]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log.parquet")
        for name, measure_workload, row_count in workloads:
            write_parquet(path, row_count)
            yield name.format(row_count), measure_workload(path)
