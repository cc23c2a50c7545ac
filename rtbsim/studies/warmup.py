"""Compiling the engine before work that must not wait for the compiler."""

import functools
import warnings

from rtbsim.config.bidder import Bidder
from rtbsim.errors import ResultWarning
from rtbsim.market import Market
from rtbsim.traffic import SyntheticTraffic


@functools.cache
def compile_engine() -> None:
    """Run a small learning market, so that this process and its workers find the kernels cached."""
    market = Market(SyntheticTraffic(100_000, ctr=0.1), [Bidder("first", value=100)], duration=4000)
    with warnings.catch_warnings(action="ignore", category=ResultWarning):
        market.run()
