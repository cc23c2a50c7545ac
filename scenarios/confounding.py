"""The networks of Emori et al. (2024) against CE and IV, where wins depend on a hidden factor.

By default the world is synthetic. With `--set log=PATH` the rows are real, such as iPinYou's (Liao
et al. 2014): their prices are the competition, bids are simulated, and models get no user tags.
"""

from functools import partial

import numpy as np
import polars as pl
from scipy.special import logit

import rtbsim as rtb
from rtbsim import models, report
from rtbsim.studies import accuracy, shown_at_random


def market(requests=80_000, ctr=0.03, correlation=0.5, hidden_shape="normal", jitter=0.6):
    """A bidder with the true coefficients and jittered bids, against better informed demand."""
    outside = rtb.Outside(0.6 * ctr, correlation=correlation)
    traffic = rtb.SyntheticTraffic(requests, ctr=ctr, outside=outside, hidden_shape=hidden_shape)
    model = models.Logistic(traffic.coefficients())
    return rtb.Market(traffic, [rtb.Bidder("bidder", model, jitter=rtb.Jitter(1, jitter, None))])


def generate_synthetic_data(seed, test_rows=30_000, **parameters):
    """Return the log, the test rows, and the predictions of a model without selection bias."""
    simulated_market = market(**parameters)
    log = simulated_market.run(seed, watch=["bidder"]).bid_log("bidder")
    test = shown_at_random(simulated_market.traffic, test_rows, seed=seed).with_columns(
        click="true_ctr"
    )
    return log, test, {"Oracle": test["pctr"].to_numpy()}


def read_real_data(seed, log, nonclick_weight=1, jitter=1.0, tags="usertag"):
    """As `generate_synthetic_data`. A third of the rows are the test set, whatever their price.

    Bids are log-normal around the median price. The hidden factor is what the tags add to the log
    odds of a model that uses them.
    """
    rows = rtb.read_log(log, nonclick_weight)
    rng = np.random.default_rng(seed)
    if tags not in rows.columns:
        raise rtb.InputError(f"the log has no column {tags!r} to hide: name one with tags=")
    is_test = rng.random(rows.height) < 1 / 3
    noise = jitter * rng.standard_normal(rows.height)
    rows = rows.with_columns(jitter=noise, bid=rows["price"].median() * np.exp(noise))
    train = rows.filter(~is_test)
    test = rows.filter(is_test)
    pctr_with_tags, pctr_without_tags = (
        models.CE().fit(training_rows).predict(test) for training_rows in (train, train.drop(tags))
    )
    bids = train.drop(tags).with_columns(won=pl.col("bid") > pl.col("price"))
    return (
        bids.with_columns(pl.when("won").then(pl.col("price", "click"))),
        test.drop(tags).with_columns(hidden=logit(pctr_with_tags) - logit(pctr_without_tags)),
        {"CE, lost clicks known": pctr_without_tags},
    )


def run_replication(seed, as_published=True, training=None, **parameters):
    """Return the accuracy of each model in one replication.

    `as_published` and the dict `training` are parameters of every network.
    """
    log, test, reference = (read_real_data if "log" in parameters else generate_synthetic_data)(
        seed, **parameters
    )
    predictions = accuracy.network_predictions(
        log, test, seed=seed, as_published=as_published, **(training or {})
    )
    predictions |= {
        "CE": models.CE().fit(log).predict(test),
        "IV": models.IV().fit(log).predict(test),
        # Like the networks, this model gets bids but no prices.
        "IV, prices unseen": models.IV().fit(log.drop("price")).predict(test),
    }
    return accuracy.slice_scores(test, predictions | reference, accuracy.outermost(test["hidden"]))


def study(runner, seed=0, quick=False, replications=None, **parameters):
    """Run the study, and return its report page."""
    has_log = "log" in parameters
    if quick:
        quick_defaults = {} if has_log else {"requests": 8_000, "test_rows": 2_000}
        parameters = quick_defaults | {"training": {"max_epochs": 1}} | parameters
    result = accuracy.Accuracy.replicate(
        f"Accuracy under confounding, on {'real rows' if has_log else 'synthetic traffic'}",
        "outer quantile of the hidden factor, %",
        partial(run_replication, **parameters),
        runner,
        seed,
        replications or (2 if quick else 6),
    )
    page = report.page(result)
    if has_log:
        page.warnings.append(
            "Replications split the same rows, so intervals cover the split, the bids and the "
            "training, and not the sampling of the log."
        )
    return page
