"""The auction engine's speed against rlbidder's, and with each feature enabled."""

from functools import partial

import numpy as np
import peer
import polars as pl
from markets import SLOTS, compute_binding_budgets, create_wide_market, measure_auction_rate
from timing import measure_interleaved, run_python, time_best_call

import rtbsim as rtb
from rtbsim import models, pacing, strategies


def format_rate(rate):
    return f"{rate / 1e6:.1f}M auctions/s"


def compare_with_peer(binding_budgets):
    markets = {
        "Wide market, slack budgets": create_wide_market(),
        "Wide market, binding budgets": create_wide_market(budgets=binding_budgets),
        "Wide market, `Oracle` bidders on 48 ads": create_wide_market(has_oracles=True),
    }

    def measure_peer():
        slack, binding = map(float, run_python(peer.__file__, **peer.ALLOCATOR_VARIABLES).split())
        return [slack, binding, slack]

    peer_rates, rates = measure_interleaved(
        measure_peer,
        lambda: [measure_auction_rate(market, 2) for market in markets.values()],
        round_count=3,
    )
    for name, peer_rate, rate in zip(markets, peer_rates, rates, strict=True):
        yield name, f"{format_rate(rate)}, {rate / peer_rate:.1f}x rlbidder's {peer_rate:,.0f}"


def create_click_billing_market(quality):
    return create_wide_market(
        exchange=rtb.Exchange(SLOTS, quality=quality, billing="click"),
        traffic_settings={"users": rtb.Users(1_000_000), "conversions": rtb.Conversions()},
        values=np.linspace(0.5, 1.5, 48),
        cap=rtb.FrequencyCap(3),
    )


def compare_features(binding_budgets):
    true_model = models.Logistic(rtb.SyntheticTraffic().coefficients())
    markets = {
        "Every bidder a user's NumPy function": create_wide_market(
            strategy=strategies.PerImpression(lambda requests: requests.click_value * requests.pctr)
        ),
        "Every bidder paced by `Dual` each minute": create_wide_market(
            budgets=binding_budgets, pacer=pacing.Dual("1min")
        ),
        "VCG, a reserve per click, floors and outside demand": create_wide_market(
            exchange=rtb.Exchange(SLOTS, pricing="vcg", click_reserve=0.1),
            traffic_settings={"outside": rtb.Outside(), "floors": rtb.Floors(0.0005)},
        ),
        "Click billing on a fixed quality model, conversions, caps, 1M users": (
            create_click_billing_market(true_model)
        ),
        "The same, with the quality model refitted hourly": create_click_billing_market(
            models.CE()
        ),
    }
    variants = {name: partial(measure_auction_rate, market, 1) for name, market in markets.items()}
    measure_plain = partial(measure_auction_rate, create_wide_market(), 1)
    variants["Every sold slot recorded to Parquet"] = partial(measure_plain, record=True)
    plain_rate, *rates = measure_interleaved(measure_plain, *variants.values(), round_count=2)
    for name, rate in zip(variants, rates, strict=True):
        yield name, f"{format_rate(rate)}, {rate / plain_rate:.2f} of the plain speed"


def adjust_bid(state, auction):
    state[0] *= 0.999 if auction.last_won else 1.001
    return state[0] * auction.pctr * auction.value


def generate_log(row_count):
    generator = np.random.default_rng(0)
    pctr = generator.beta(2, 600, row_count)
    click = generator.random(row_count) < pctr
    price = generator.lognormal(-6, 1, row_count)
    return pl.DataFrame({"click": click, "price": price, "pctr": pctr})


def measure_other_sizes():
    rate = measure_auction_rate(create_wide_market(bidder_count=6))
    yield "Wide market with 6 bidders", format_rate(rate)
    rate = measure_auction_rate(create_wide_market(1e6, bidder_count=1000), 1)
    yield "Wide market with 1,000 bidders", f"{1000 * rate / 1e6:.0f}M bids/s"
    for mode, row_count in (("compiled", 5_000_000), ("plain Python", 50_000)):
        strategy = strategies.PerAuction(adjust_bid, [1], compile=mode == "compiled")
        bidder = rtb.Bidder("a", models.Logged(), strategy=strategy)
        rate = measure_auction_rate(
            rtb.Market(rtb.LogTraffic(generate_log(row_count)), [bidder]), 1
        )
        yield f"A per-auction rule on a log, {mode}", f"{rate:,.0f} auctions/s"
    model_classes = (models.CE, models.EU, models.RR, models.IV)
    learners = [rtb.Bidder(cls.__name__, cls(), ad=cls.__name__) for cls in model_classes]
    small_markets = {
        "4 fixed models": create_wide_market(1000, bidder_count=4, pacer=None),
        "4 learners with hourly retraining": rtb.Market(rtb.SyntheticTraffic(1000), learners),
    }
    for name, market in small_markets.items():
        yield f"1,000 requests, {name}", f"{1000 * time_best_call(market.run, 20)[0]:.1f} ms"


def measure_all():
    binding_budgets = compute_binding_budgets()
    yield from compare_with_peer(binding_budgets)
    yield from compare_features(binding_budgets)
    yield from measure_other_sizes()
