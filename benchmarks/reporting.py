"""The time to report, save and load a run."""

import tempfile
from pathlib import Path

from timing import run_python, time_call

import rtbsim as rtb
from rtbsim import pacing, report

REPORT_PROGRAM = "import sys, rtbsim; rtbsim.load(sys.argv[1]).report(sys.argv[1])"


def format_call_time(function, *arguments):
    return f"{time_call(function, *arguments):.2f} s"


def create_market(bidder_count, requests_per_day):
    settings = {"budget": requests_per_day / 200 / bidder_count, "retrain_every": "1d"}
    bidders = [
        rtb.Bidder(f"b{index}", pacer=pacing.Dual(interval="1h"), **settings)
        for index in range(bidder_count)
    ]
    return rtb.Market(rtb.SyntheticTraffic(requests_per_day), bidders, rtb.Exchange([1, 0.6]), "7d")


def measure_reports(bidder_count, directory):
    result = create_market(bidder_count, 100_000).run()
    result.save(directory)
    result.report(directory)  # imports matplotlib
    yield (
        f"report.html, a week of {bidder_count} bidders",
        format_call_time(result.report, directory),
    )
    yield (
        "The same with PNGs and CSVs",
        format_call_time(lambda: report.save_page(report.page(result), directory)),
    )
    yield (
        "Loaded and reported by a new process",
        format_call_time(run_python, "-c", REPORT_PROGRAM, directory),
    )


def measure_storage(directory):
    result = create_market(4, 1_000_000).run(record=True)
    row_count = result.exchange["impressions"].sum() + result.exchange["outside_impressions"].sum()
    yield (
        f"Save a result with a record of {row_count:,} rows",
        format_call_time(result.save, directory),
    )
    yield "Load it, checking every file", format_call_time(rtb.load, directory)


def measure_all():
    with tempfile.TemporaryDirectory() as directory:
        for bidder_count in (2, 200):
            yield from measure_reports(bidder_count, Path(directory, str(bidder_count)))
        yield from measure_storage(Path(directory, "record"))
