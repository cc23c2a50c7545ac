"""The profit of IV against that of CE, EU and RR in the same seat, each from a cold start."""

from functools import partial

import polars as pl

import rtbsim as rtb
from rtbsim import models, pacing, studies
from rtbsim.report import Page, style
from rtbsim.report.accuracy import with_margins

LEARNERS = ("CE", "EU", "RR", "IV")
# Each `price` is set so that the best bids win about the share in the world's name.
WORLDS = {
    "wins 90%": {"price": 0.19},
    "wins 65%": {"price": 0.45},
    "wins 45%": {"price": 0.75},
    "wins 25%": {"price": 1.2},
    "wins 1%": {"price": 6.0},
    "uniform": {"hidden_shape": "uniform"},
    "skewed": {"hidden_shape": "skewed"},
    "two groups": {"hidden_shape": "two_groups"},
    "no confounding": {"correlation": 0.0},
    "two slots": {"slots": (1.0, 0.6)},
    "two slots, no confounding": {"correlation": 0.0, "slots": (1.0, 0.6)},
    "rivals": {"price": 0.5, "correlation": 0.3, "rivals": True, "slots": (1.0, 0.6)},
    "rivals, no confounding": {
        "price": 0.5,
        "correlation": 0.0,
        "rivals": True,
        "slots": (1.0, 0.6),
    },
    "rivals, one slot": {"price": 0.5, "rivals": True},
}


def market(
    price=0.75,
    correlation=0.5,
    hidden_shape="normal",
    rivals=False,
    slots=(1.0,),
    requests_per_day=400_000,
    ctr=0.003,
    days=8,
    retrain_every="8h",
):
    """A click's value is 1. `price` is the outside demand's median divided by the mean CTR.

    With `rivals`, CE, EU and RR bidders compete too, and all four pace equal budgets.
    """
    outside = rtb.Outside(price * ctr, correlation=correlation)
    traffic = rtb.SyntheticTraffic(
        requests_per_day, ctr=ctr, outside=outside, hidden_shape=hidden_shape
    )
    budget = 0.06 * ctr * requests_per_day * days
    pacing_settings = {"budget": budget, "pacer": pacing.Dual()} if rivals else {}
    model_names = {"seat": "IV"} | {name: name for name in LEARNERS[:3] if rivals}
    bidders = [
        rtb.Bidder(
            name, getattr(models, class_name)(), retrain_every=retrain_every, **pacing_settings
        )
        for name, class_name in model_names.items()
    ]
    duration = days * 86_400
    return rtb.Market(traffic, bidders, rtb.Exchange(slots), duration, report_every=duration / 24)


def compute_final_metrics(result):
    """Return the seat's metrics in the last quarter, and its model's diagnostics."""
    last_quarter = result.timeline.filter(bidder="seat").tail(6)
    ratio = last_quarter["mean_pctr"] / last_quarter["mean_true_ctr"]
    model = result.models["seat"]
    return {
        "late_profit": last_quarter["expected_profit"].sum(),
        "late_calibration": ratio.mean(),
        "largest_jump": ratio.diff().abs().max(),
        "strength": getattr(model, "strength", None),
        "kappa": getattr(model, "kappa", None),
        "fallback_weight": model.specification.fallback_weight
        if isinstance(model, models.IV)
        else None,
    }


def compare_models(base_market, runner, seed, replications):
    """Return rows by variant and replication. Ratios use mean profits: one run's may be near 0."""
    has_known_optimum = len(base_market.bidders) == 1 and len(base_market.exchange.slots) == 1
    variants = {name: {"model": getattr(models, name)()} for name in LEARNERS}
    if has_known_optimum:
        variants["best"] = {
            "model": models.Constant(0),
            "strategy": studies.best_bid(base_market.traffic),
        }
    else:
        del variants["EU"], variants["RR"]
    rows = rtb.compare(
        base_market,
        variants,
        "seat",
        replications,
        seed,
        measures=compute_final_metrics,
        runner=runner,
    ).rows
    profit = pl.col("expected_profit")
    late_profit = pl.col("late_profit")
    variant = pl.col("variant")
    ce_profit = profit.filter(variant == "CE")
    return rows.with_columns(
        gain_over_ce=(profit - ce_profit.first().over("replication")) / ce_profit.mean().abs(),
        calibration="late_calibration",
        share_of_best=profit / profit.filter(variant == "best").mean(),
        last_quarter=late_profit / late_profit.filter(variant == "best").mean(),
    ).drop("late_calibration")


def describe_gains(gains):
    """List the worlds in which IV's profit differs significantly from CE's."""
    better_worlds, worse_worlds = (
        "; ".join(gains.filter(is_significant)["world"]) or "none"
        for is_significant in (pl.col("low") > 0, pl.col("high") < 0)
    )
    return (
        f"By paired 95% intervals, IV earns more than CE in: {better_worlds}. "
        f"It earns less in: {worse_worlds}."
    )


def study(runner, seed=0, quick=False, replications=None, worlds=None, **parameters):
    """Run the study, and return its report page."""
    if quick:
        parameters = {"requests_per_day": 40_000, "days": 4, "retrain_every": "12h"} | parameters
        worlds = worlds or ("wins 45%", "no confounding", "rivals")
    worlds = [worlds] if isinstance(worlds, str) else worlds or list(WORLDS)
    if unknown := set(worlds) - set(WORLDS):
        raise rtb.InputError(f"there is no world {min(unknown)!r}: choose from {list(WORLDS)}")
    replication_count = replications or (2 if quick else 8)
    rows = pl.concat(
        (
            compare_models(
                market(**WORLDS[name] | parameters), runner, seed, replication_count
            ).select(pl.lit(name).alias("world"), pl.all())
            for name in worlds
        ),
        how="diagonal_relaxed",
    )
    metrics = ["expected_profit", "win_rate", "gain_over_ce", "share_of_best", "last_quarter"]
    metrics += ["calibration", "largest_jump", "strength", "kappa", "fallback_weight"]
    means = studies.summarise(rows, ["world", "variant"], metrics)
    table = with_margins(means, ["world", "variant"])
    iv_means = means.filter(variant="IV")
    gains = iv_means.filter(measure="gain_over_ce")
    profit_columns = ["world", "variant", *metrics[:3], "gain_over_ce ±", *metrics[3:5]]
    tables = {
        "Profit": table.select(profit_columns),
        "Models at the end": table.filter(pl.col("variant").is_in(["CE", "IV"])).select(
            "world", "variant", "calibration", "calibration ±", *metrics[6:]
        ),
    }
    figure = partial(
        style.plot_intervals,
        *gains.select("world", "mean", "low", "high"),
        xlabel="IV's expected profit relative to CE's, minus 1",
        reference=0,
    )
    captions = {
        "Profit": "best bids by the world's true parameters, without seeing the hidden factor. "
        "last_quarter is the share of its profit there.",
        "Models at the end": "calibration is mean pCTR over true CTR on all requests of the last "
        "quarter, and largest_jump its largest change between intervals. strength is the first "
        "stage's Wald statistic: under 30, IV is plain CE. fallback_weight is the share of its "
        "correction that the specification test moved to a spline.",
    }
    details = {"Intervals": means, "Replications": rows}
    return Page(
        "IV as a bidder",
        [describe_gains(gains)],
        tables,
        {"IV over CE": figure},
        details,
        [],
        captions,
    )
