"""The worlds of the model suite. Changing one invalidates the published results."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl

from rtbsim import models
from rtbsim._core import randomness
from rtbsim._core.validation import validate_choice, validate_float, validate_integer
from rtbsim.config.bidder import Bidder, Jitter
from rtbsim.config.exchange import Exchange
from rtbsim.errors import InputError
from rtbsim.market import Market
from rtbsim.models.protocol import CTRModel
from rtbsim.strategies import Shading
from rtbsim.traffic import Bots, Category, Nonlinearity, Outside, Segments, SyntheticTraffic
from rtbsim.traffic.sampling import LogSource
from rtbsim.traffic.synthetic import FittedTraffic

BIDDER_NAME = "seat"
"""The name of the bidder whose model is tested."""
FITTED_WORLD = "fitted"
CTR = 0.01
"""A high CTR gives a short run as many clicks as 2 million requests have at 0.3%."""
REQUESTS_PER_DAY = 150_000
DURATION = "4d"
RETRAIN_EVERY = "12h"
REPORT_EVERY = "1d"

_RARE_CTR = 0.0005
_WARM_START_DURATION = "6h"
_SAMPLE_PATH = "ipinyou/nine-campaigns.csv"
_SAMPLE_NONCLICK_WEIGHT = 84.3


@dataclass(frozen=True)
class SuiteWorld:
    """A market without the bidder under test.

    description: one sentence for reports.
    traffic: the traffic, whose `world_seed` each replication replaces. None if it is fitted.
    exchange: the auction rules.
    create_rivals: returns the other bidders.
    has_warm_start: whether the tested model starts from the log of a bidder with a constant pCTR.
    """

    description: str
    traffic: SyntheticTraffic | None
    exchange: Exchange = field(default_factory=Exchange)
    create_rivals: Callable[[], Sequence[Bidder]] = tuple
    has_warm_start: bool = False


def _create_informed_rivals() -> list[Bidder]:
    """Return bidders that know the hidden factor, and whose bids have log-normal noise."""
    jitter = Jitter(1, spread=0.8, fade=None)
    return [Bidder(f"rival {index}", models.Oracle(), 0.5, jitter=jitter) for index in (1, 2)]


def _create_learning_rivals() -> list[Bidder]:
    """Return CE bidders with their own ads, so that their CTRs differ from the tested bidder's."""
    return [
        Bidder(name, models.CE(), 0.8, ad=name, retrain_every=RETRAIN_EVERY)
        for name in ("rival 1", "rival 2")
    ]


_LOGISTIC = SyntheticTraffic(REQUESTS_PER_DAY, ctr=CTR)
_CONFOUNDED = replace(_LOGISTIC, outside=Outside(0.75 * CTR, correlation=0.5))

WORLDS = {
    "logistic": SuiteWorld("A logistic CTR and independent prices: CE's assumptions.", _LOGISTIC),
    "nonlinear": SuiteWorld(
        "The click logit is mostly a small tanh network and pairwise interactions.",
        replace(_LOGISTIC, signal=0.4, nonlinearity=Nonlinearity(interactions=0.5, network=0.8)),
    ),
    "segmented prices": SuiteWorld(
        "Four segments with their own slopes and price levels, and 200 sites that shift both.",
        replace(
            _LOGISTIC,
            signal=0.5,
            segments=Segments(4, signal=0.6, price_ratio=4),
            categories=[Category("site", 200, signal=0.4, price_signal=0.3)],
            outside=Outside(0.75 * CTR, spread=0.7, signal_correlation=0.27),
        ),
    ),
    "two inventories": SuiteWorld(
        "Two segments with unrelated slopes, one 12 times as expensive as the other.",
        replace(
            _LOGISTIC,
            signal=0,
            segments=Segments(2, signal=1.0, price_ratio=12),
            outside=Outside(0.75 * 12**0.5 * CTR, spread=0.7),
        ),
    ),
    "confounded": SuiteWorld(
        "The log price has a correlation of 0.5 with a normal hidden factor.", _CONFOUNDED
    ),
    "confounded, skewed": SuiteWorld(
        "As confounded, with a skewed hidden factor.", replace(_CONFOUNDED, hidden_shape="skewed")
    ),
    "confounded, bots": SuiteWorld(
        "As confounded, and 10% of requests never click and cost 0.07 times as much.",
        replace(_CONFOUNDED, bots=Bots(0.1, price_factor=0.07)),
    ),
    "cheap junk": SuiteWorld(
        "No hidden factor, but 20% of requests never click and cost 0.14 times as much.",
        replace(
            _LOGISTIC,
            features=1,
            signal=0.6,
            hidden=0,
            outside=Outside(CTR, spread=0.6),
            bots=Bots(0.2, price_factor=0.135),
        ),
        has_warm_start=True,  # bids at the default prior win only junk, and so never get clicks
    ),
    "quadratic": SuiteWorld(
        "No hidden factor; the square of the one feature raises the CTR and lowers the price.",
        replace(
            _LOGISTIC,
            features=1,
            signal=0.6,
            hidden=0,
            outside=Outside(0.55 * CTR, spread=0.87),
            nonlinearity=Nonlinearity(curvature=0.495, price_slope=-1),
        ),
    ),
    "several slots": SuiteWorld(
        "As confounded, with two GSP slots and two rivals that know the hidden factor.",
        _CONFOUNDED,
        Exchange([1.0, 0.6]),
        _create_informed_rivals,
    ),
    "rival learners": SuiteWorld(
        "As confounded, with lower outside demand and two rivals that learn by CE.",
        replace(_LOGISTIC, outside=Outside(0.5 * CTR, correlation=0.5), ad_spread=0.5),
        create_rivals=_create_learning_rivals,
    ),
    "first price": SuiteWorld(
        "As confounded, at first price: a winner does not see the price to beat.",
        _CONFOUNDED,
        Exchange(pricing="first"),
    ),
    "rare clicks": SuiteWorld(
        "The realistic world at a CTR of 0.05%, with three times the requests.",
        SyntheticTraffic.realistic(3 * REQUESTS_PER_DAY, _RARE_CTR),
    ),
    "realistic": SuiteWorld(
        "Categories, users, prices and bots at the levels of iPinYou.",
        SyntheticTraffic.realistic(REQUESTS_PER_DAY, CTR),
    ),
    FITTED_WORLD: SuiteWorld("The features, prices and floors of a real log.", None),
}


def create_world(
    name: str,
    world_seed: int,
    model: CTRModel | None = None,
    *,
    scale: float = 1.0,
    log: LogSource | SyntheticTraffic | None = None,
) -> Market:
    """Return the market of one of the suite's worlds, in which the bidder "seat" uses `model`.

    name: a key of `WORLDS`.
    world_seed: the seed of the world's coefficients. The suite reports on seeds from 1000 up.
    model: by default `models.CE()`.
    scale: a multiplier of the number of requests.
    log: for the fitted world, a log or the result of `SyntheticTraffic.fit`. By default it is the
        iPinYou sample under $RTBSIM_DATA.
    """
    world = WORLDS[validate_choice("world", name, *WORLDS)]
    if world.traffic is not None and log is not None:
        raise InputError(f"log has no effect in the world {name!r}, only in {FITTED_WORLD!r}")
    traffic = world.traffic or fit_world_traffic(log)
    value = _compute_cost_per_click(traffic) if isinstance(traffic, FittedTraffic) else 1.0
    traffic = replace(
        traffic,
        requests_per_day=validate_float("scale", scale, 1e-3, 1e4) * traffic.requests_per_day,
        world_seed=validate_integer("world_seed", world_seed),
    )
    bidder = Bidder(
        BIDDER_NAME, models.CE() if model is None else model, value, retrain_every=RETRAIN_EVERY
    )
    if world.exchange.pricing == "first":
        bidder = replace(bidder, strategy=Shading())
    if world.has_warm_start:
        bidder = replace(bidder, warm_start=_create_warm_start(traffic))
    return Market(
        traffic,
        [bidder, *world.create_rivals()],
        world.exchange,
        DURATION,
        report_every=REPORT_EVERY,
        allow_unused=world.has_warm_start,  # a model that does not learn ignores it
    )


def find_default_log() -> Path | None:
    """Return the path of the iPinYou sample under $RTBSIM_DATA, or None if it is absent."""
    directory = os.environ.get("RTBSIM_DATA")
    path = Path(directory or "", _SAMPLE_PATH)
    return path if directory and path.is_file() else None


def fit_world_traffic(log: LogSource | SyntheticTraffic | None) -> SyntheticTraffic:
    """Return the traffic of the fitted world: that of `log`, at the suite's volume and CTR."""
    if log is None:
        if (path := find_default_log()) is None:
            raise InputError(
                f"the world {FITTED_WORLD!r} requires log, or {_SAMPLE_PATH} under $RTBSIM_DATA"
            )
        log = _fit_sample(path)
    traffic = log if isinstance(log, SyntheticTraffic) else SyntheticTraffic.fit(log)
    if not isinstance(traffic, FittedTraffic):
        raise InputError(f"log must be a log or the result of SyntheticTraffic.fit: {log!r:.60}")
    return replace(traffic, requests_per_day=REQUESTS_PER_DAY, ctr=CTR)


def _create_warm_start(traffic: SyntheticTraffic) -> pl.DataFrame:
    """Return the log of a bidder that bids the mean CTR, on other requests than those of a run."""
    seed = int(randomness.derive_key(traffic.world_seed or 0, "warm start")) >> 33
    bidder = Bidder(BIDDER_NAME, models.Constant(traffic.ctr))
    traffic = replace(traffic, requests_per_day=REQUESTS_PER_DAY)
    market = Market(traffic, [bidder], duration=_WARM_START_DURATION)
    return market.run(seed, watch=[BIDDER_NAME]).bid_log(BIDDER_NAME)


@functools.cache
def _fit_sample(path: Path) -> FittedTraffic:
    traffic = SyntheticTraffic.fit(path, nonclick_weight=_SAMPLE_NONCLICK_WEIGHT)
    assert isinstance(traffic, FittedTraffic)
    return traffic


def _compute_cost_per_click(traffic: FittedTraffic) -> float:
    """Return the cost per click of winning every request, which is the value of a click."""
    prices = traffic.pool.prices
    cost = np.maximum(prices.price, prices.floor)
    return float(np.average(cost, weights=traffic.pool.weight)) / traffic.ctr
