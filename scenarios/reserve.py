"""The revenue-maximising reserve for bidders that learn their pCTR and pace a budget."""

from functools import partial

import polars as pl

import rtbsim as rtb
from rtbsim import models, pacing, studies
from rtbsim.report import Page, style
from rtbsim.studies.replication.run_warnings import suppress_run_warnings

RESERVES = (0.0, 0.0005, 0.001, 0.0015, 0.002, 0.003, 0.0045, 0.007)


def market(
    reserve=0.0,
    budgets=(0.25, 0.5, 1.0, 2.0),
    requests_per_day=100_000,
    ctr=0.003,
    duration="3d",
    burn_in="1d",
    retrain_every="4h",
):
    """`budgets` are daily, for each 1000 requests, so that they scale with the volume."""
    bidders = [
        rtb.Bidder(
            f"bidder {i + 1}",
            model=models.CE(),
            budget=rtb.Budget(per_period=budget * requests_per_day / 1000),
            pacer=pacing.Dual("10min"),
            ad=f"ad {i + 1}",
            retrain_every=retrain_every,
        )
        for i, budget in enumerate(budgets)
    ]
    traffic = rtb.SyntheticTraffic(requests_per_day, ctr=ctr, outside=None)
    return rtb.Market(traffic, bidders, rtb.Exchange(reserve=reserve), duration, burn_in)


def run_replication(parameters, reserves, task):
    """Return one run's metrics and, at the lowest reserve, its bids' revenue at each reserve."""
    reserve, replication, seed = task
    with suppress_run_warnings():  # The column `stalled` reports bidders with too few clicks.
        result = market(reserve, **parameters).run(seed, record=reserve == reserves[0])
    exchange = result.exchange
    scale = 1000 / exchange["requests"].sum()
    metrics = {
        "reserve": reserve,
        "replication": replication,
        "revenue": scale * exchange["revenue"].sum(),
        "profit": scale * result.summary["expected_profit"].sum(),
        "fill_rate": exchange["impressions"].sum() / exchange["requests"].sum(),
        "stalled": float((result.summary["clicks"] < models.CE().min_clicks).mean()),
    }
    if result.auctions is None:
        return metrics, []
    sold = result.auctions.filter(pl.col("time") >= result.market.burn_in)
    revenues = [
        sold.filter(pl.col("score") >= other_reserve)["price"].clip(other_reserve).sum()
        for other_reserve in reserves
    ]
    return metrics, [
        {"reserve": other_reserve, "replication": replication, "replayed_revenue": scale * amount}
        for other_reserve, amount in zip(reserves, revenues, strict=True)
    ]


def find_best_reserve(rows, metric):
    """Return the reserve with the highest mean of `metric`."""
    means = rows.group_by("reserve", maintain_order=True).agg(pl.col(metric).mean())
    return means["reserve"][means[metric].arg_max()]


def describe_best_reserve(rows, metric, lowest):
    """Select a reserve by `metric` on even replications, and evaluate it on odd ones."""
    is_odd = pl.col("replication") % 2 == 1
    chosen = find_best_reserve(rows.filter(~is_odd), metric)
    holdout = rows.filter(is_odd)
    baseline = holdout.filter(reserve=lowest)["revenue"]
    gain = studies.interval(
        (holdout.filter(reserve=chosen)["revenue"] - baseline) / baseline.mean()
    )
    if chosen == lowest:
        return f"the lowest, {chosen:g}."
    if gain.low is None:
        return f"{chosen:g}; there are too few replications to estimate its gain."
    return (
        f"{chosen:g}. On other seeds it changes revenue by {gain.mean:+.1%} "
        f"({gain.low:+.1%} to {gain.high:+.1%}) from a reserve of {lowest:g}."
    )


def plot_revenue(means, ax):
    """Plot simulated and replayed revenue against the reserve."""
    for index, metric in enumerate(["revenue", "replayed_revenue"]):
        style.plot_band(
            *means.filter(measure=metric).select("reserve", "mean", "low", "high"),
            ax,
            name=["bidders react", "bids held fixed"][index],
            index=index,
            xlabel="reserve",
            ylabel="revenue for each 1000 requests",
        )


def study(runner, seed=0, quick=False, replications=None, reserves=None, **parameters):
    """Run the study, and return its report page."""
    if "reserve" in parameters:
        raise rtb.InputError(
            f"the study varies reserve: pass reserves=[{parameters['reserve']!r}, ...]"
        )
    if quick:
        quick_defaults = {"requests_per_day": 20_000, "duration": "2d", "retrain_every": "12h"}
        parameters = quick_defaults | parameters
    reserves = sorted(
        {float(reserve) for reserve in reserves or (RESERVES[::2] if quick else RESERVES)}
    )
    seeds = studies.replication_seeds(seed, replications or (4 if quick else 12))
    tasks = [(reserve, *pair) for reserve in reserves for pair in enumerate(seeds)]
    runs = runner.map(partial(run_replication, parameters, reserves), tasks)
    replayed = pl.DataFrame([row for _, rows in runs for row in rows])
    rows = pl.DataFrame([metrics for metrics, _ in runs])
    rows = rows.join(replayed, on=["reserve", "replication"], maintain_order="left")
    means = studies.summarise(rows, "reserve", rows.columns[2:])
    conclusions = [
        "The tested reserve with the highest revenue is "
        + describe_best_reserve(rows, "revenue", reserves[0]),
        "Replaying fixed bids would have chosen "
        + describe_best_reserve(rows, "replayed_revenue", reserves[0]),
    ]
    return Page(
        "The revenue-maximising reserve",
        conclusions,
        {"For each 1000 requests": means.pivot("measure", index="reserve", values="mean")},
        {"Revenue by reserve": partial(plot_revenue, means)},
        {"Intervals": means, "Replications": rows},
    )
