"""The memory estimate, compared with measured peaks, and the refusal that it causes."""

import subprocess
import sys
import textwrap

import pytest

import rtbsim as rtb
from rtbsim import models
from rtbsim.simulation import memory

MARKETS = {
    "learners": """
        traffic = rtb.SyntheticTraffic(60_000, ctr=0.02)
        classes = [models.CE, models.EU, models.RR, models.IV] * (40 if is_large else 1)
        bidders = [
            rtb.Bidder(str(index), cls(), ad=str(index), retrain_every="12h")
            for index, cls in enumerate(classes)
        ]
    """,
    "features": """
        traffic = rtb.SyntheticTraffic(100_000 if is_large else 4000, 300, 0.02, outside=None)
        bidders = [rtb.Bidder(name, ad=name, retrain_every="12h") for name in "abcd"]
    """,
    "ads": """
        traffic = rtb.SyntheticTraffic(9000)
        ads = list(map(str, range(100 if is_large else 2)))
        bidders = [
            rtb.Bidder(str(index), models.Oracle(), ad=ads, retrain_every=None)
            for index in range(30)
        ]
    """,
    "timeline": """
        traffic = rtb.SyntheticTraffic(5000)
        model = models.Logistic(traffic.coefficients())
        bidders = [rtb.Bidder(str(index), model) for index in range(2000 if is_large else 2)]
        report_every = "8min"
    """,
    "traces": """
        traffic = rtb.SyntheticTraffic(200_000 if is_large else 100)
        watch = list("abcdef")
        bidders = [rtb.Bidder(name, models.Constant(0.01)) for name in watch]
    """,
}
MEASUREMENT_SCRIPT = """
import re
from pathlib import Path

import rtbsim as rtb
from rtbsim import models
from rtbsim.simulation.memory import estimate_memory

def read_status_bytes(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

watch = []
report_every = None
for is_large in (False, True):  # the small run loads the libraries and kernels
{settings}
    market = rtb.Market(traffic, bidders, report_every=report_every)
    initial_bytes = read_status_bytes("VmRSS")
    market.run(watch=watch)
print(read_status_bytes("VmHWM") - initial_bytes, sum(estimate_memory(market, watch)))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("name", MARKETS)
def test_the_estimate_is_close_to_the_measured_peak(name):
    settings = textwrap.indent(textwrap.dedent(MARKETS[name]), "    ")
    command = [sys.executable, "-c", MEASUREMENT_SCRIPT.format(settings=settings)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    measured, estimated = map(float, output.split())
    assert 0.75 * measured < estimated < 1.6 * measured


def create_market(bidder_count, requests_per_day=1e8, report_every=None, **settings):
    bidders = [rtb.Bidder(str(index), **settings) for index in range(bidder_count)]
    return rtb.Market(rtb.SyntheticTraffic(requests_per_day), bidders, report_every=report_every)


@pytest.mark.parametrize(
    ("settings", "watch_count", "remedy"),
    [
        ({"model": models.EU(), "history_rows": 10**7}, 0, "histories: lower history_rows"),
        ({"model": models.Oracle(), "ad": list(map(str, range(1000)))}, 0, "bidders: .*fewer ads"),
        ({"model": models.Oracle(), "report_every": 1}, 0, "timeline: raise report_every"),
        ({"model": models.Oracle()}, 50, "traces: .* in watch"),
    ],
)
def test_a_market_that_cannot_fit_is_refused(monkeypatch, settings, watch_count, remedy):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 10**9)
    market = create_market(50, **settings)
    message = rf"50 bidders needs about [\d.]+ GB .* has 1.0 GB\n[\d.]+ GB for {remedy}"
    with pytest.raises(rtb.InputError, match=message):
        market.start(watch=list(map(str, range(watch_count))))


def test_a_large_history_rows_is_accepted_when_few_requests_arrive():
    market = create_market(1, 100, model=models.EU(), history_rows=10**12)
    assert market.run().summary["requests"][0] > 0


@pytest.mark.parametrize(("text", "is_limited"), [("1000000\n", True), ("max\n", False)])
def test_the_limit_of_a_container_applies(tmp_path, monkeypatch, text, is_limited):
    (path := tmp_path / "memory.max").write_text(text)
    monkeypatch.setattr(memory, "_CGROUP_LIMIT_PATH", path)
    assert (memory.get_memory_limit.__wrapped__() == 10**6) == is_limited
