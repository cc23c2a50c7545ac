"""Algorithm 1 of Emori et al. (2024) as written: networks scored by quantile of the hidden factor.

Its auctions do not depend on the hidden factor, so there is no confounding to remove. The scenario
`confounding` makes the same comparison where there is.
"""

from functools import partial

import numpy as np
import polars as pl
from scipy.special import expit

import rtbsim as rtb
from rtbsim import models, report
from rtbsim.studies import accuracy

FEATURE_NAMES = [f"x{i}" for i in range(25)]
AD_COUNT = 20
MAX_HIDDEN = 5


def draw_rows(rng, coefficients, row_count):
    """Return rows of features, the hidden factor, a bid per click, `won` and `click`."""
    features = np.hstack(
        [
            rng.uniform(-5, 5, (row_count, 10)),
            rng.integers(2, size=(row_count, 10)),
            rng.uniform(-2, 2, (row_count, 5)),
        ]
    )
    hidden = rng.uniform(-MAX_HIDDEN, MAX_HIDDEN, row_count)
    (win_logit, click_logit, bid_logit) = coefficients @ features.T
    mean_bid = expit(bid_logit).clip(0.01, 0.99)
    return pl.DataFrame(features, FEATURE_NAMES).with_columns(
        hidden=hidden,
        bid=rng.beta(2 * mean_bid, 2 * (1 - mean_bid)),
        won=rng.random(row_count) < expit(win_logit + hidden),
        click=(rng.random(row_count) < expit(click_logit + hidden)).astype(np.int8),
        # The click probability averaged over the hidden factor: the Bayes-optimal prediction.
        pctr=(np.logaddexp(0, click_logit + MAX_HIDDEN) - np.logaddexp(0, click_logit - MAX_HIDDEN))
        / (2 * MAX_HIDDEN),
    )


def simulate_auctions(rng, coefficients, auction_count):
    """Steps 1 and 2: a first pCTR, then auctions won by the highest bid × pCTR.

    Returns every bid, with its score as `bid`, and the bids per click.
    """
    impressions = draw_rows(rng, coefficients, auction_count).filter("won")
    while impressions.height < auction_count:
        impressions = impressions.vstack(draw_rows(rng, coefficients, auction_count).filter("won"))
    initial_model = models.CE().fit(impressions.head(auction_count).select(*FEATURE_NAMES, "click"))
    bids = draw_rows(rng, coefficients, auction_count * AD_COUNT)
    scores = bids["bid"].to_numpy() * initial_model.predict(bids)
    outcome = rtb.Exchange().clear(scores.reshape(auction_count, AD_COUNT))
    log = bids.select(*FEATURE_NAMES, "click").with_columns(
        bid=scores,
        won=(outcome.winner == np.arange(AD_COUNT)).ravel(),
        price=outcome.price.repeat(AD_COUNT),
    )
    return log.with_columns(pl.when("won").then(pl.col("price", "click"))), bids["bid"]


def run_replication(
    seed,
    auctions=5_000,
    test_rows=50_000,
    networks=("Naive", "IV-BS", "UBIPS"),
    as_published=True,
    **training,
):
    """Return the accuracy of each model in one replication, which draws its own coefficients.

    `as_published` and `training` are parameters of every network.
    """
    rng = np.random.default_rng(seed)
    coefficients = rng.normal(0.1, 1, (3, len(FEATURE_NAMES)))
    log, bids_per_click = simulate_auctions(rng, coefficients, auctions)
    test = draw_rows(rng, coefficients, test_rows).drop("won")
    per_click_log = log.with_columns(bid=bids_per_click).drop("price")
    predictions = accuracy.network_predictions(
        per_click_log, test, networks, seed=seed, as_published=as_published, **training
    )
    predictions |= {
        "Logistic (CE)": models.CE().fit(log).predict(test),
        "IV": models.IV().fit(log).predict(test),
        "Oracle": test["pctr"].to_numpy(),
    }
    return accuracy.slice_scores(test, predictions, accuracy.outermost(test["hidden"]))


def study(runner, seed=0, quick=False, replications=None, **parameters):
    """Run the study, and return its report page."""
    if quick:
        parameters = {"auctions": 1_000, "test_rows": 5_000, "max_epochs": 5} | parameters
    result = accuracy.Accuracy.replicate(
        "Algorithm 1 of Emori et al.",
        "outer quantile of the hidden factor, %",
        partial(run_replication, **parameters),
        runner,
        seed,
        replications or (2 if quick else 20),
    )
    return report.page(result)
