"""First against second price, with bidders that learn to shade their bids."""

from functools import partial

import polars as pl

import rtbsim as rtb
from rtbsim import models, strategies, studies
from rtbsim.report import Page, style
from rtbsim.studies.replication.run_warnings import merge_warnings, suppress_run_warnings

BASELINE = "second price"
DESIGNS = {
    BASELINE: {"pricing": "gsp", "shading": False},
    "first price, no shading": {"pricing": "first", "shading": False},
    "first price, shading": {"pricing": "first", "shading": True},
    "first price, shading, prices disclosed": {"pricing": "first", "disclose": "price"},
}
METRICS = ["revenue", "profit", "welfare"]


def market(
    pricing="first",
    shading=True,
    disclose="nothing",
    bidders=4,
    requests_per_day=50_000,
    duration="3d",
    burn_in="2d",
    retrain_every="2h",
    world_seed=0,
):
    """Bidders know their own ad's mean CTR given the features, so only the bidding is learnt."""
    participants = [
        rtb.Bidder(
            f"bidder {i + 1}",
            model=models.Oracle(hidden=False),
            strategy=strategies.Shading() if shading else strategies.Truthful(),
            ad=f"ad {i + 1}",
            retrain_every=retrain_every,
            memory="12h",
            history_rows=5000,
        )
        for i in range(bidders)
    ]
    traffic = rtb.SyntheticTraffic(requests_per_day, outside=None, world_seed=world_seed)
    exchange = rtb.Exchange(pricing=pricing, disclose=disclose)
    return rtb.Market(traffic, participants, exchange, duration, burn_in, allow_unused=not shading)


def run_replication(parameters, task):
    """Run one design in one world. Each replication draws new ads and new users."""
    design, replication, seed = task
    with suppress_run_warnings():
        result = market(**{"world_seed": seed} | parameters | DESIGNS[design]).run(seed)
    scale = 1000 / result.exchange["requests"].sum()
    return result.warnings, {
        "design": design,
        "replication": replication,
        "revenue": scale * result.exchange["revenue"].sum(),
        "profit": scale * result.summary["expected_profit"].sum(),
        "welfare": scale * result.exchange["welfare"].sum(),
    }


def study(runner, seed=0, quick=False, replications=None, **parameters):
    """Run the study, and return its report page."""
    if fixed := sorted(parameters.keys() & {"pricing", "shading", "disclose"}):
        raise rtb.InputError(f"the study's designs set the parameter {fixed[0]}: remove it")
    if quick:
        parameters = {"requests_per_day": 5000, "retrain_every": "6h"} | parameters
    seeds = studies.replication_seeds(seed, replications or (6 if quick else 24))
    tasks = [
        (design, replication, replication_seed)
        for design in DESIGNS
        for replication, replication_seed in enumerate(seeds)
    ]
    warnings_by_run, outcomes = zip(
        *runner.map(partial(run_replication, parameters), tasks), strict=True
    )
    rows = pl.DataFrame(list(outcomes))
    means = studies.summarise(rows, "design", METRICS)
    # Worlds differ in scale, so each is measured against its own second-price outcome.
    metrics = pl.col(METRICS)
    relative = rows.with_columns(metrics / metrics.first().over("replication"))
    changes = pl.concat(
        studies.differences(relative, "design", metric, BASELINE) for metric in METRICS
    )
    revenue = changes.filter(measure="revenue")
    conclusions = [
        f"Revenue under {row['design']}: {row['difference']:+.1%} against second price"
        + ("" if row["low"] is None else f" ({row['low']:+.1%} to {row['high']:+.1%})")
        + ("." if row["significant"] else "; no difference found.")
        for row in revenue.iter_rows(named=True)
    ]
    return Page(
        "First against second price",
        conclusions,
        {"For each 1000 requests": means, "Relative to second price": changes},
        {
            "Revenue against second price": partial(
                style.plot_intervals,
                *revenue.select("design", "difference", "low", "high"),
                xlabel="relative change in revenue",
                reference=0,
            )
        },
        {"Replications": rows},
        warnings=merge_warnings(warnings_by_run),
    )
