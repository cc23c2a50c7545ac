"""Small generated markets that combine all features, and amounts so coarse that scores tie."""

import numpy as np
import polars as pl
from hypothesis import strategies as st

import rtbsim as rtb
from rtbsim import models, pacing, strategies

DURATION = 600
MARKET_TYPES = ["impressions", "clicks", "log", "own traffic"]


def draw_rarely(strategy, default=None):
    return st.integers(0, 3).flatmap(lambda index: strategy if index == 3 else st.just(default))


class ChecksumPacer:
    """A pacer that records every status, and whose output depends on the integer fields."""

    def __init__(self, interval, throttles, itemised=False):
        self.interval = interval
        self.throttles = throttles
        self.itemised = itemised
        self.statuses = []

    def update(self, status):
        self.statuses.append(status)
        checksum = round(status.cost * 1e9) + round(
            status.bids + 3 * status.wins + 5 * status.clicks + 7 * status.conversions
        )
        multiplier = [1.0, 0.5, 0.8, 1.3, 0.0, 1.0, 0.9][checksum % 7]
        if not self.throttles:
            return multiplier
        return pacing.Control(
            multiplier, [1.0, 0.6, lambda pctr: 0.3 + 0.7 * (pctr > 0.2)][checksum % 3]
        )


def bid_on_last_outcome(state, auction):
    state[0] = min(
        0.5, max(0.05, state[0] + (-auction.last_cost / 8 if auction.last_won else 0.01))
    )
    return state[0] + auction.pctr * auction.random / 10


def bid_on_every_auction_field(state, auction):
    """Return a bid that is discontinuous in the fields that `bid_on_last_outcome` ignores."""
    checksum = auction.time + 3 * auction.time_left + 7 * auction.seen + 11 * auction.is_targeted
    checksum += 13 * min(auction.budget, 99.0) + 170 * min(auction.remaining, 99.0)
    checksum += 19 * auction.value + 230 * auction.floor
    return 0.1 + int(checksum + 0.123456) % 29 / 100


def bid_on_every_request_field(requests):
    checksum = requests.time + 3 * requests.user + 70 * requests.pctr + 110 * requests.quality
    checksum += 130 * requests.floor + 17 * requests.click_value + 19 * requests.random
    checksum += 23 * requests.features[:, 0].astype(float) + 31 * requests.frame[
        "x1"
    ].to_numpy().astype(float)
    return np.full(len(requests), 0.1) + np.floor(checksum) % 29 / 100


PER_CLICK_STRATEGIES = [
    strategies.Truthful(),
    strategies.Truthful(),
    strategies.PerClick(lambda requests: requests.click_value * (requests.random > 0.1)),
    strategies.PerClick(lambda requests: np.ceil(3 * requests.random) / 2),
    strategies.PerClick(
        lambda requests: 4 * bid_on_every_request_field(requests), paces_click_value=True
    ),
]
PER_IMPRESSION_STRATEGIES = [
    strategies.PerImpression(lambda requests: 0.2),
    strategies.PerImpression(
        lambda requests: requests.click_value * requests.pctr + requests.floor
    ),
    strategies.PerImpression(lambda requests: 0.2 + np.floor(requests.random * 3) * 1e-9),
    strategies.PerImpression(
        lambda requests: np.round(requests.features[:, 0].astype(float), 1) ** 2 / 4
    ),
    strategies.PerAuction(bid_on_last_outcome, [0.2]),
    strategies.PerAuction(bid_on_last_outcome, [0.3], compile=True),
    strategies.PerAuction(bid_on_every_auction_field),
    strategies.PerImpression(bid_on_every_request_field),
]
FIXED_MODELS = [
    models.Constant(0.2),
    models.Constant(0.2),
    models.Constant(1.0),
    models.Constant(0.0),
    models.Logistic([-1.5, 0.8, 0.1]),
    models.Logistic([-1.0, -0.3, 0.9]),
]
IS_IN_DAYPART = pl.col("time") % 200 < 120
TARGETINGS = [pl.col("x1") > -0.5, IS_IN_DAYPART, IS_IN_DAYPART & (pl.col("x1") > -0.5)]
# It selects about as many requests as the kernel scores one by one, so both paths are used.
NARROW_TARGETING = pl.col("x1") > 1.15
REQUEST_VALUES = [
    ((pl.col("x0").abs() + pl.col("time") / DURATION) * 8).ceil() / 8,
    pl.when(pl.col("x1") > 0).then(3).otherwise(0),
    lambda requests: (
        requests.user % 3
        + (requests.floor > 0) / 2
        + (requests.features[:, 1].astype(float) > 0) / 4
    ),
]
PLANS = ["traffic", "even", rtb.Curve([2, 0, 1], 45)]
# Multiples of 50 coincide with pacer updates, period resets and a log's requests.
times = st.one_of(
    st.sampled_from(range(0, DURATION, 50)),
    st.integers(0, DURATION - 1),
    st.floats(0, DURATION - 1),
)
pacers = st.builds(ChecksumPacer, st.sampled_from([50, 7.3]), st.booleans(), st.booleans())
amounts = st.sampled_from([2.5, 1, 7.000000001, 0.3, 20, 60, 0, 1e-10, 3e-9])
periods = st.sampled_from([100, 37.5])
budgets = st.one_of(
    st.builds(rtb.Budget, draw_rarely(amounts), amounts, periods),
    amounts,
    st.none(),
    st.builds(rtb.Budget, draw_rarely(amounts), amounts, periods, stop_latency=st.just(20)),
    st.builds(rtb.Budget, amounts, stop_latency=st.just(0.5)),
    st.builds(rtb.Budget, amounts, enforce=st.just(False)),
)
click_delays = st.sampled_from([rtb.Delay(20, 90), 30, 0])


@st.composite
def draw_synthetic_traffic(draw):
    ctr = draw(st.sampled_from([0.2, 0.2, 0.0, 1.0]))
    categorical = {
        "categories": [rtb.Category("site", 5, price_signal=0.5)],
        "segments": rtb.Segments(2, 0.5, 3),
    }
    return rtb.SyntheticTraffic(
        draw(st.sampled_from([400, 100, 900])) * 86400 / DURATION,
        features=2,
        curve=draw(st.sampled_from([rtb.Curve([1, 3, 0.5], 70), rtb.Curve.flat()])),
        ctr=ctr,
        bots=draw(draw_rarely(st.just(rtb.Bots(0.3, 0.2)))) if ctr < 1 else None,
        nonlinearity=draw(draw_rarely(st.just(rtb.Nonlinearity(0.5, 0.3, 0.5, -0.5)))),
        **draw(draw_rarely(st.just(categorical), {})),
        outside=draw(st.sampled_from([None, rtb.Outside(0.15, 1, 0.5), rtb.Outside(0.2, 0)])),
        floors=draw(draw_rarely(st.sampled_from([rtb.Floors(0.1, share=0.5), rtb.Floors(0.2, 0)]))),
        users=draw(
            st.sampled_from([None, rtb.Users(30), rtb.Users(200, fatigue=0.4, recovery=100)])
        ),
        conversions=draw(
            draw_rarely(st.just(rtb.Conversions(0.5, delay=rtb.Delay(60), window=90)))
        ),
        click_delay=draw(click_delays),
    )


@st.composite
def draw_log_traffic(draw):
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    row_count = 600
    click = rng.random(row_count) < 0.3
    log = pl.DataFrame(
        {
            "time": np.sort(rng.integers(0, DURATION, row_count)),
            "click": click,
            "won": True,
            "price": rng.integers(0, 5, row_count) / 10,
            "floor": rng.integers(0, 3, row_count) / 10,
            "weight": np.where(click, 1, draw(st.sampled_from([2.7, 1]))),
            "user": rng.integers(0, 40, row_count).astype(str),
            "x0": rng.normal(size=row_count),
            "x1": rng.normal(size=row_count),
        }
    )
    return rtb.LogTraffic(log, draw(st.booleans()), click_delay=draw(click_delays))


class OwnTraffic(rtb.Traffic):
    """A user's traffic, in which an ad's effect is not a linear shift of the log odds."""

    def __init__(self, users, click_delay, row_count=500):
        self.users = users
        self.click_delay = click_delay
        self.row_count = row_count

    def frames(self, seed):
        rng = np.random.default_rng(seed)
        x0, x1, hidden = rng.normal(size=(3, self.row_count))
        yield pl.DataFrame(
            {
                "time": np.sort(rng.uniform(0, DURATION, self.row_count)),
                "x0": x0,
                "x1": x1,
                "user": rng.integers(0, 40, self.row_count),
                "hidden": hidden,
                "true_ctr": 0.1 + 0.2 * (hidden > 0),
                "price": np.round(0.1 * np.exp(hidden), 2),
            }
        )

    def compute_ad_ctr(self, requests, ad):
        return requests["true_ctr"] * self.compute_factor(requests, ad)

    def compute_mean_ctr(self, requests, ad):
        return 0.2 * self.compute_factor(requests, ad) if ad else np.full(len(requests), 0.2)

    def compute_factor(self, requests, ad):
        return 1 + (requests["x0"] * requests["x1"] * ord(ad)).sin()


def list_fixed_models(traffic):
    """Omit the logistic models where a feature is not numeric."""
    return FIXED_MODELS[:-2] if getattr(traffic, "categories", ()) else FIXED_MODELS


own_traffics = st.builds(
    OwnTraffic,
    st.sampled_from([rtb.Users(), rtb.Users(fatigue=0.4, recovery=100)]),
    st.just(rtb.Delay(20, 90)),
)


@st.composite
def draw_bidder(draw, name, traffic, exchange):
    has_truth = not isinstance(traffic, rtb.LogTraffic)
    start = draw(draw_rarely(times, 0))
    multiple_ads = ["a", rtb.Ad("b", start=200), None]
    return rtb.Bidder(
        name,
        model=draw(
            st.sampled_from(
                list_fixed_models(traffic) + has_truth * [models.Oracle(), models.Oracle(False)]
            )
        ),
        value=draw(st.sampled_from([1.0, 1.0, 0.5, 3.0, 0.0, *REQUEST_VALUES])),
        strategy=draw(
            st.sampled_from(
                PER_CLICK_STRATEGIES + PER_IMPRESSION_STRATEGIES * (exchange.billing != "click")
            )
        ),
        pacer=draw(st.one_of(pacers, st.none())),
        plan=draw(st.sampled_from(PLANS)),
        budget=draw(budgets),
        ad=draw(st.sampled_from([None, None, "a", "c", *has_truth * [multiple_ads]])),
        start=start,
        end=draw(draw_rarely(st.just(start + 250))),
        targeting=draw(draw_rarely(st.sampled_from([NARROW_TARGETING, *TARGETINGS]))),
        cap=draw(
            draw_rarely(st.builds(rtb.FrequencyCap, st.integers(1, 3), draw_rarely(st.just(128))))
        )
        if traffic.users or not has_truth
        else None,
        jitter=draw(draw_rarely(st.just(rtb.Jitter(0.5, fade=None)))),
    )


@st.composite
def draw_market(draw, market_type=None):
    market_type = market_type or draw(st.sampled_from(MARKET_TYPES))
    traffics = {"log": draw_log_traffic(), "own traffic": own_traffics}
    traffic = draw(traffics.get(market_type, draw_synthetic_traffic()))
    has_truth = market_type != "log"
    is_synthetic = isinstance(traffic, rtb.SyntheticTraffic)
    # With squash, a truthful bid over a quality near 0 exceeds the score limit, and is refused.
    has_positive_ctr = has_truth and not (is_synthetic and traffic.ctr == 0)
    qualities = [
        FIXED_MODELS[0],
        list_fixed_models(traffic)[-1],
        *has_positive_ctr * [models.Oracle()],
        *(market_type != "clicks") * [None] * 3,
    ]
    quality = draw(st.sampled_from(qualities))
    bills_clicks = market_type == "clicks" or (
        market_type != "impressions" and quality and draw(st.booleans())
    )
    exchange = rtb.Exchange(
        slots=draw(
            st.sampled_from([[1.0], [0.7], *has_truth * [[1, 0.6], [0.9, 0.29, 0.29, 0.1]]])
        ),
        reserve=draw(st.sampled_from([0, 0.05, 0.2])),
        pricing=draw(st.sampled_from(["gsp", "first", "vcg"])),
        quality=quality,
        billing="click" if bills_clicks else "impression",
        click_reserve=draw(draw_rarely(st.sampled_from([0.6, 1.0]), 0)),
        squash=draw(draw_rarely(st.sampled_from([0, 0.5]), 1)),
        explore=draw(draw_rarely(st.just(0.2), 0)),
        report_lag=draw(draw_rarely(st.sampled_from([11.17, 20]), 0)),
    )
    names = [f"b{index}" for index in range(draw(st.sampled_from([4, 6, 3, 2, 1, 0])))]
    changes = [st.tuples(st.just("reserve"), st.none(), st.sampled_from([0, 0.1, 0.3]))]
    changes.append(st.tuples(st.just("add"), st.none(), draw_bidder("late", traffic, exchange)))
    if is_synthetic:
        changes.append(st.tuples(st.just("rate"), st.none(), st.sampled_from([0, 0.5, 2])))
    if names:
        click_values = st.one_of(amounts, st.sampled_from(REQUEST_VALUES))
        for action, values in {
            "budget": budgets,
            "value": click_values,
            "remove": st.none(),
        }.items():
            changes.append(st.tuples(st.just(action), st.sampled_from(names), values))
    events = draw(st.lists(st.tuples(times, st.one_of(changes)), max_size=5))
    return rtb.Market(
        traffic,
        [draw(draw_bidder(name, traffic, exchange)) for name in names],
        exchange,
        DURATION,
        processes=[ScheduledChange(time, *change) for time, change in events],
        report_every=draw(st.sampled_from([600, 170])),
        allow_unused=True,
    )


class ScheduledChange:
    def __init__(self, time, action, name, value):
        self.time = time
        self.action = action
        self.name = name
        self.value = value

    def __call__(self, sim):
        yield sim.env.timeout(self.time)
        if self.action == "remove":
            sim.remove(self.name)
        elif self.action == "add":
            if self.value.name not in sim.bidders:
                sim.add(self.value)
        elif not self.is_ambiguous(sim):
            target = {"reserve": sim.exchange, "rate": sim.traffic}.get(self.action)
            setattr(target or sim.bidders[self.name], self.action, self.value)

    def is_ambiguous(self, sim):
        """Whether this assigns a number to a budget with two amounts, which is refused."""
        if self.action != "budget" or not isinstance(self.value, int | float):
            return False
        budget = rtb.Budget.from_value(sim.bidders[self.name].budget)
        return None not in (budget.total, budget.per_period)

    def __repr__(self):
        return f"Change{tuple(vars(self).values())}"
