"""rtbsim: a discrete-event simulator of real-time-bidding ad markets."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rtbsim import models as models
    from rtbsim import pacing as pacing
    from rtbsim import strategies as strategies
    from rtbsim.config.bidder import Ad as Ad
    from rtbsim.config.bidder import Bidder as Bidder
    from rtbsim.config.bidder import Budget as Budget
    from rtbsim.config.bidder import FrequencyCap as FrequencyCap
    from rtbsim.config.bidder import Jitter as Jitter
    from rtbsim.config.exchange import Exchange as Exchange
    from rtbsim.errors import BidderError as BidderError
    from rtbsim.errors import InputError as InputError
    from rtbsim.errors import ResultWarning as ResultWarning
    from rtbsim.logs import read_log as read_log
    from rtbsim.logs import write_log as write_log
    from rtbsim.market import Market as Market
    from rtbsim.results.result import Result as Result
    from rtbsim.results.storage import load as load
    from rtbsim.studies import compare as compare
    from rtbsim.studies import replay as replay
    from rtbsim.studies import replicate as replicate
    from rtbsim.studies import sweep as sweep
    from rtbsim.studies import tournament as tournament
    from rtbsim.traffic import *  # noqa: F403
    from rtbsim.units import cpm as cpm

__version__ = "0.1.0"

# Names are imported on first use, so that `import rtbsim` and `rtbsim --help` are instant.
_PACKAGES = ("logs", "models", "pacing", "report", "strategies", "studies")
_NAMES = {
    "errors": "BidderError InputError ResultWarning",
    "config.bidder": "Ad Bidder Budget FrequencyCap Jitter",
    "config.exchange": "Exchange",
    "logs": "read_log write_log",
    "market": "Market",
    "results.result": "Result",
    "results.storage": "load",
    "studies": "compare replay replicate sweep tournament",
    "traffic": "Bots Burst Category Conversions Curve Delay Drift Floors LogTraffic Nonlinearity "
    "Outside Segments SyntheticTraffic Traffic Users",
    "units": "cpm",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
__all__ = sorted([*_HOMES, "models", "pacing", "strategies"])


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"rtbsim.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'rtbsim' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rtbsim.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
