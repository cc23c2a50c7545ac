"""Time and peak memory as the work grows, each case in a process of its own."""

from timing import run_python

PROGRAM = """
import learning, timing, rtbsim as rtb
from markets import create_wide_market
from rtbsim import pacing
create_wide_market(1e4).run()
market = {}
times = [timing.time_call(market.run)]
megabytes = timing.read_peak_megabytes()
while len(times) < 3 and sum(times) < 3:
    times.append(timing.time_call(market.run))
print(min(times), megabytes)
"""
CAPPED_USERS = "traffic_settings={{'users': rtb.Users({})}}, cap=rtb.FrequencyCap(3)"
GROWTH_CASES = {
    "requests, 5M to 50M": ("", "5e7"),
    "bidders, 48 to 480": ("", "bidder_count=480"),
    "features, 8 to 80": ("", "feature_count=80"),
    "events, pacing every 10 min to every minute": (
        "pacer=pacing.Dual(600)",
        "pacer=pacing.Dual(60)",
    ),
    "users under caps, 1M to 10M": (CAPPED_USERS.format(10**6), CAPPED_USERS.format(10**7)),
}
LARGE_MARKETS = {
    "Wide market, 200M requests": "create_wide_market(2e8)",
    "500 paced learners, 1M requests in a day": (
        "rtb.Market(rtb.SyntheticTraffic(), learning.create_learners(500, budget=4))"
    ),
    "10,000 targeted, paced campaigns, 200,000 requests in a day": (
        "rtb.Market(t := rtb.SyntheticTraffic(2e5), learning.create_targeted_bidders(t, 10_000, 1))"
    ),
}


def measure_market(expression):
    """Return the seconds and peak megabytes of the market that `expression` builds."""
    seconds, megabytes = map(float, run_python("-c", PROGRAM.format(expression)).split())
    return seconds, megabytes


def measure_all():
    for name, cases in GROWTH_CASES.items():
        small, large = (measure_market(f"create_wide_market({case})") for case in cases)
        yield (
            f"Ten times the {name}",
            f"{large[0] / small[0]:.1f}x the time; {small[1]:.0f} to {large[1]:.0f} MB",
        )
    for name, expression in LARGE_MARKETS.items():
        seconds, megabytes = measure_market(expression)
        yield name, f"{seconds:.1f} s, {megabytes:,.0f} MB"
