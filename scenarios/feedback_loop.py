"""Thirty days of models retrained on the impressions that they won, with and without exploration.

Emori et al. (2024) leave this as future work. One bidder selects ads and bids with its own
model, against outside demand that observes a hidden factor, while new ads enter.

The paper defines no refit, so the networks use their default training, with warm starts.
"""

from functools import partial

import numpy as np
import polars as pl

import rtbsim as rtb
from rtbsim import models, strategies, studies
from rtbsim.report import Page
from rtbsim.report.accuracy import plot_lines, with_margins

DAY = 86_400
LINEAR_MODELS = ("CE", "SE", "EU", "RR", "IV")
NETWORKS = ("Naive", "IVBS", "IVFS", "IVSSFS", "UBIPS")
CONVERGENCE_TOLERANCE = 0.2
"""An ad has converged once its log bias stays within this distance of the initial ads' mean."""
METRICS = ("calibration", "profit", "effective_ads", "days_to_level", "found_level")


def market(
    model="CE",
    explore=0.0,
    days=30,
    retrain_days=2,
    old_ads=3,
    new_ads=5,
    requests_per_day=3_000,
    ctr=0.05,
    correlation=0.5,
    world_seed=0,
    processes=(),
):
    """`explore` is the fraction of requests with a random ad, and also that with a jittered bid.

    New ads enter at equal intervals over the first half of the run.
    """
    outside = rtb.Outside(1.5 * ctr, correlation=correlation)
    traffic = rtb.SyntheticTraffic(
        requests_per_day, ctr=ctr, outside=outside, world_seed=world_seed, ad_spread=0.5
    )
    starts = [0] * old_ads + [(i + 1) * days / 2 // new_ads for i in range(new_ads)]
    bidder = rtb.Bidder(
        "bidder",
        models.Oracle(hidden=False) if model == "Oracle" else getattr(models, model)(prior=ctr),
        ad=[rtb.Ad(f"ad {i}", start * DAY) for i, start in enumerate(starts)],
        retrain_every=retrain_days * DAY,
        choice=strategies.Epsilon(explore),
        jitter=rtb.Jitter(explore, fade=None),
    )
    return rtb.Market(traffic, [bidder], duration=days * DAY, processes=processes)


def record_predictions(seed, snapshots, sim):
    """A process that appends each ad's mean pCTR and true CTR to `snapshots` at each retraining."""
    bidder = sim.market.bidders[0]
    starts = {ad.name: ad.start / DAY for ad in bidder.ads}
    test = studies.shown_at_random(sim.market.traffic, 300, list(starts), seed)
    truth = test.select("ad", truth="pctr", start=pl.col("ad").replace_strict(starts))
    yield sim.wait(1)
    while True:
        yield sim.wait(bidder.retrain_every)
        model = sim.bidders[bidder.name].model
        pctr = test["pctr"] if isinstance(model, models.Oracle) else model.predict(test)
        means = truth.with_columns(pctr=pctr).group_by("ad", "start", maintain_order=True).mean()
        snapshots.append(means.with_columns(day=sim.env.now // DAY))


def compute_convergence_times(snapshots, horizon):
    """Return each new ad's age at convergence, or `horizon` if it has not converged by then.

    All ads have the same selection bias, so a new ad is compared with the initial ads.
    """
    bias = (pl.col("pctr") / pl.col("truth")).log()
    age = pl.col("day") - pl.col("start")
    is_biased = (
        bias - bias.filter(pl.col("start") == 0).mean().over("day")
    ).abs() > CONVERGENCE_TOLERANCE
    new_ads = snapshots.with_columns(is_biased=is_biased, age=age).filter(pl.col("start") > 0)
    is_converged = pl.col("is_biased").cum_sum(reverse=True) == 0
    ages = new_ads.filter(pl.col("age").is_between(0, horizon)).group_by("ad", maintain_order=True)
    return ages.agg(pl.col("age").filter(is_converged).min()).select(
        days_to_level=pl.col("age").fill_null(horizon), found_level=pl.col("age").is_not_null()
    )


def run_replication(parameters, task):
    """Return the metrics and the daily calibration of one run, in its own world."""
    model, explore, replication, seed = task
    snapshots = []
    simulated_market = market(
        model,
        explore,
        world_seed=seed,
        processes=[partial(record_predictions, seed, snapshots)],
        **parameters,
    )
    result = simulated_market.run(seed, record=True)
    snapshots = pl.concat(snapshots)
    active_ads = snapshots.filter(pl.col("start") <= pl.col("day")).group_by(
        "day", maintain_order=True
    )
    daily = active_ads.agg(calibration=pl.col("pctr").sum() / pl.col("truth").sum())
    late_auctions = result.auctions.filter(
        pl.col("time") >= 0.75 * simulated_market.end, bidder="bidder"
    )
    shares = late_auctions["ad"].unique_counts().to_numpy() / max(late_auctions.height, 1)
    key = {"model": model, "explore": explore, "replication": replication}
    row = key | {
        "calibration": daily["calibration"][-1],
        "expected_profit": result.summary["expected_profit"][0],
        "effective_ads": 1 / np.sum(shares**2) if late_auctions.height else 0.0,
        **compute_convergence_times(snapshots, simulated_market.end / DAY / 2)
        .mean()
        .row(0, named=True),
    }
    return row, daily.with_columns(**{name: pl.lit(value) for name, value in key.items()})


def compute_exploration_gains(rows):
    """Return differences paired by replication, with intervals that hold for each model alone."""
    return pl.concat(
        studies.differences(model_rows, "explore", measure, baseline=0.0).select(
            "measure", "low", "high", mean="difference", model=pl.lit(name)
        )
        for (name,), model_rows in rows.group_by("model", maintain_order=True)
        for measure in METRICS
    )


def describe_best_models(rows):
    """Name the learner with the highest mean profit, over the worlds in which all of them ran."""
    learners = rows.filter(pl.col("model") != "Oracle")
    world_count = learners.group_by("explore", "model").len()["len"].min()
    shared_rows = learners.filter(pl.col("replication") < world_count)
    means = shared_rows.group_by("explore", "model", maintain_order=True).agg(
        pl.col("profit").mean()
    )
    best = means.group_by("explore", maintain_order=True).agg(pl.all().sort_by("profit").last())
    lines = [
        f"With {share:.0%} exploration {name} earned most: {mean:.0%} of the Oracle's profit."
        for share, name, mean in best.iter_rows()
    ]
    if shared_rows.height < learners.height:
        lines.append(
            f"This uses the first {world_count} worlds, in which the networks also ran. The tables "
            "use more worlds for the linear models, so compare those only with each other."
        )
    return " ".join(lines)


def study(
    runner,
    seed=0,
    quick=False,
    replications=None,
    network_replications=None,
    explore=0.1,
    names=None,
    **parameters,
):
    """Run the study. Networks cost far more than linear models, so they get fewer replications."""
    if quick:
        quick_defaults = {"requests_per_day": 400, "retrain_days": 7, "old_ads": 1, "new_ads": 2}
        parameters = quick_defaults | parameters
        names = names or ("CE", "IV", "Naive")
    if not explore > 0:
        raise rtb.InputError(
            f"explore={explore!r} must be above 0: the study always includes explore=0"
        )
    counts = {False: replications or (2 if quick else 12)}
    counts[True] = min(counts[False], network_replications or 3)
    tasks = [
        (name, share, replication, replication_seed)
        for share in (0.0, float(explore))
        for name in (*(names or LINEAR_MODELS + NETWORKS), "Oracle")
        for replication, replication_seed in enumerate(
            studies.replication_seeds(seed, counts[name in NETWORKS])
        )
    ]
    runs = runner.map(partial(run_replication, parameters), tasks)
    rows = pl.DataFrame([row for row, _ in runs])
    daily = pl.concat(days for _, days in runs)
    profit = pl.col("expected_profit")
    is_oracle = (pl.col("model") == "Oracle") & (pl.col("explore") == 0)
    rows = rows.with_columns(profit=profit / profit.filter(is_oracle).first().over("replication"))
    means = studies.summarise(rows, ["explore", "model"], METRICS)
    curves = studies.summarise(daily, ["explore", "model", "day"], "calibration")
    settings = {"Without exploration": 0.0, "With exploration": explore}
    tables = {
        title: with_margins(means.filter(explore=share), "model")
        for title, share in settings.items()
    }
    tables["Change from exploring"] = with_margins(compute_exploration_gains(rows), "model")
    figures = {
        f"Calibration {title.lower()}": partial(
            plot_lines, curves.filter(explore=share), "day", xlabel="day", ylabel="mean pCTR / CTR"
        )
        for title, share in settings.items()
    }
    conclusions = [
        describe_best_models(rows),
        "calibration: mean pCTR over the true CTR, on ads shown at random at the last retraining. "
        "profit: expected, as a share of the Oracle's, which bids the true mean CTR and does not "
        "explore. effective_ads: one over the sum of squared "
        "impression shares in the last quarter. days_to_level: until a new ad's pCTR stays within "
        f"{CONVERGENCE_TOLERANCE:.0%} of the initial ads' bias, censored at half the run; "
        "found_level is the fraction of new ads that converge.",
    ]
    details = {"Intervals": means, "Replications": rows, "Calibration by day": curves}
    return Page("Models in a feedback loop", conclusions, tables, figures, details)
