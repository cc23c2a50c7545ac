"""The five networks of Emori et al. (2024), scored by an ad's past impressions as new ads enter."""

from functools import partial

import numpy as np
import polars as pl

import rtbsim as rtb
from rtbsim import models, report, strategies
from rtbsim.studies import accuracy, shown_at_random

DAY = 86_400
LOSS_SAMPLING_INTERVAL = 10
"""One in this many lost bids is sampled, with this weight."""


def market(ads=40, days=7, requests_per_day=8_000, ctr=0.03, correlation=0.5, world_seed=0):
    """A fifth of the ads start at time 0, and the others at equal intervals.

    Each has its own mean bid per click. The exchange ranks by bid × a CE model's pCTR.
    """
    traffic = rtb.SyntheticTraffic(
        requests_per_day,
        ctr=ctr,
        outside=rtb.Outside(2 * ctr, correlation=correlation),
        world_seed=world_seed,
        ad_spread=0.5,
    )
    starts = days * DAY * np.linspace(-0.25, 1, ads, endpoint=False).clip(0)
    mean_bids = np.random.default_rng(world_seed).lognormal(0, 0.3, ads)
    bidders = [
        rtb.Bidder(
            f"ad {i}",
            models.Constant(ctr),
            strategy=strategies.Manual(mean_bid, spread=0.4),
            ad=rtb.Ad(f"ad {i}", start),
        )
        for i, (mean_bid, start) in enumerate(zip(mean_bids, starts, strict=True))
    ]
    exchange = rtb.Exchange(quality=models.CE(prior=ctr), billing="click", retrain_every="12h")
    return rtb.Market(traffic, bidders, exchange, days * DAY)


def build_exchange_log(result, names):
    """Return every win and a sample of the losses. `pctr` is the exchange's quality score."""
    is_sampled = pl.col("won") | (pl.col("request") % LOSS_SAMPLING_INTERVAL == 0)
    return pl.concat(
        result.trace(name)
        .filter(is_sampled, pl.col("bid") > 0)
        .select(
            "^x[0-9]+$",
            "bid",
            "won",
            "price",
            "click",
            pctr="quality",
            ad=pl.lit(name),
            weight=pl.when("won").then(1).otherwise(LOSS_SAMPLING_INTERVAL),
        )
        .collect()
        for name in names
    )


def run_replication(seed, test_rows=1_000, as_published=True, training=None, **parameters):
    """Return the accuracy in one world, on `test_rows` randomised impressions of each ad.

    `as_published` and the dict `training` are parameters of every network.
    """
    simulated_market = market(world_seed=seed, **parameters)
    names = [bidder.name for bidder in simulated_market.bidders]
    log = build_exchange_log(simulated_market.run(seed, watch=names), names)
    test = shown_at_random(simulated_market.traffic, test_rows, names, seed).with_columns(
        click="true_ctr"
    )
    per_click_log = log.with_columns(pl.col("bid") / pl.col("pctr")).drop("price")
    predictions = accuracy.network_predictions(
        per_click_log, test, seed=seed, as_published=as_published, **(training or {})
    )
    predictions |= {
        model_class.__name__: model_class().fit(log).predict(test)
        for model_class in (models.CE, models.IV)
    }
    predictions["Oracle"] = test["pctr"].to_numpy()
    win_counts = dict(log.group_by("ad").agg(pl.col("won").sum()).iter_rows())
    impressions = test["ad"].replace_strict(win_counts, default=0)
    return accuracy.slice_scores(test, predictions, accuracy.lowest(impressions, 5))


def study(runner, seed=0, quick=False, replications=None, **parameters):
    """Run the study, and return its report page."""
    if quick:
        quick_defaults = {"ads": 10, "requests_per_day": 1_000, "test_rows": 200}
        parameters = quick_defaults | {"training": {"max_epochs": 1}} | parameters
    result = accuracy.Accuracy.replicate(
        "Cold start: accuracy on ads shown at random",
        "quantile of the ad's past impressions, %",
        partial(run_replication, **parameters),
        runner,
        seed,
        replications or (2 if quick else 6),
    )
    return report.page(result)
