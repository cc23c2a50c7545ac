"""Ren et al. (CIKM 2016): pCTR models trained for profit, replayed campaign by campaign.

`data`, or else $RTBSIM_DATA, is a make-ipinyou-data directory (CAMPAIGN/train.log.txt and
test.log.txt) or holds ipinyou/nine-campaigns.csv (iPinYou; Liao et al. 2014). With neither, the
campaigns are synthetic. EU and RR have a price density for each request; their marginal forms are
the paper's.
"""

import copy
import math
import os
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import rtbsim as rtb
from rtbsim import logs, models, strategies, studies
from rtbsim.report import Page, style

MODEL_FACTORIES = {
    "SE": models.SE,
    "CE": models.CE,
    "EU": models.EU,
    "RR": models.RR,
    "EU marginal": partial(models.EU, landscape="marginal"),
    "RR marginal": partial(models.RR, landscape="marginal"),
}
PROFIT_AWARE_MODELS = ("EU", "RR", "EU marginal", "RR marginal")
CONTROL_PREFIX = "CE at the spend of "
PAPER_METRICS = ["auc", "rmse", "profit", "roi", "ctr", "ecpc", "cpm", "win_rate"]
SAMPLE_PATH = "ipinyou/nine-campaigns.csv"
NONCLICK_WEIGHT = 84.3
SYNTHETIC_CTRS = (0.002, 0.003, 0.005, 0.002, 0.003, 0.005)


def find_campaigns(data, quick):
    """Return a description of the data, and each campaign's name, source type and location."""
    if directory := data or os.environ.get("RTBSIM_DATA"):
        directory = Path(str(directory))
        if paths := sorted(directory.glob("[0-9]*/train.log.txt")):
            return "make-ipinyou-data", [
                (log_path.parent.name, "directory", str(log_path.parent)) for log_path in paths
            ]
        if (path := directory / SAMPLE_PATH).exists():
            names = rtb.read_log(path)["advertiser"].unique().sort()
            return "a sample of iPinYou", [(name, "sample", str(path)) for name in names]
        raise rtb.InputError(
            f"{directory} contains neither CAMPAIGN/train.log.txt nor {SAMPLE_PATH}"
        )
    row_count = 40_000 if quick else 300_000
    worlds = [(f"world {i + 1}", "synthetic", (i, row_count)) for i in range(len(SYNTHETIC_CTRS))]
    return "synthetic traffic", worlds


def read_campaign(name, source_type, location, seed):
    """Return the training rows and the test rows."""
    if source_type == "directory":
        return logs.scan_log(f"{location}/train.log.txt"), rtb.read_log(f"{location}/test.log.txt")
    if source_type == "sample":
        log = rtb.read_log(location, NONCLICK_WEIGHT, advertiser=name)
    else:
        world_seed, row_count = location
        traffic = rtb.SyntheticTraffic(
            row_count, ctr=SYNTHETIC_CTRS[world_seed], world_seed=world_seed
        )
        bidder = rtb.Bidder(
            "all", models.Constant(1), strategy=strategies.PerImpression(bid_maximum)
        )
        log = rtb.Market(traffic, [bidder]).run(seed, watch=["all"]).bid_log("all")
        log = log.select("click", "price", r"^x\d+$")
    return log[: 2 * len(log) // 3], log[2 * len(log) // 3 :]


def bid_maximum(requests):
    """Return a bid that wins every auction."""
    return 1000.0


def train_by_sgd(model, log, epochs):
    """Train as in the paper, by per-row SGD. Return a copy of `model` after each of `epochs`."""
    snapshots = {}
    for epoch in range(1, max(epochs) + 1):
        model.partial_fit(log.sample(fraction=1, shuffle=True, seed=epoch - 1))
        if epoch in epochs:
            snapshots[epoch] = ScaledModel(copy.deepcopy(model))
    return snapshots


def copy_with_budget(model, budget, landscape):
    """Return a copy of the fitted `model`, whose next fit keeps its penalty and meets `budget`."""
    model = copy.deepcopy(model)
    model.budget = budget
    model.landscape = landscape
    return model


class ScaledModel:
    """A fitted model whose pCTR, and so whose bid, is multiplied by `scale`."""

    learns = False

    def __init__(self, model, scale=1.0):
        self.model = model
        self.scale = scale

    def fit(self, log):
        """Ignore `log`: the model is already fitted."""
        return self

    def predict(self, log):
        """Return the scaled pCTR of each row of `log`."""
        return np.minimum(self.scale * self.model.predict(log), 1)


def create_controls(replay):
    """Return CE scaled to the spend of each profit-aware model. The scales use no test click."""
    baseline = replay.models["CE"]
    price = replay.test["price"].to_numpy()
    thresholds = price / (replay.value * baseline.predict(replay.test))
    order = thresholds.argsort()
    # A scale between two consecutive thresholds wins the rows up to the lower one.
    spends = np.cumsum(np.append(0, (price * replay.test["weight"].to_numpy())[order]))
    edges = np.concatenate([[0], thresholds[order], [2 * thresholds.max()]])
    scales = (edges[:-1] + edges[1:]) / 2
    controls = {}
    for name in PROFIT_AWARE_MODELS:
        spend = replay.summary.filter(model=name)["spend"].item()
        scale = scales[np.abs(spends - spend).argmin()]
        controls[CONTROL_PREFIX + name] = ScaledModel(baseline, scale)
    return controls


def replay_campaign(shares, epochs, settings, task):
    """Run all replays of a campaign. `replication` is −1 for the log, and from 0 for resamples."""
    (name, *source), seed = task
    train, test = read_campaign(name, *source, seed)
    factories = {
        model: partial(create_model, **settings) for model, create_model in MODEL_FACTORIES.items()
    }
    # `max_noise` has no effect on cross entropy, so CE refuses it.
    factories["CE"] = partial(factories["CE"], max_noise=None)
    unbudgeted_models = {model: create_model() for model, create_model in factories.items()}
    unbudgeted = rtb.replay(test, unbudgeted_models, train=train, budget=math.inf, seed=seed)
    replay_again = partial(rtb.replay, train=unbudgeted.train, value=unbudgeted.value, seed=seed)
    replays = {("unbudgeted", 0.0): unbudgeted}
    replays["control", 0.0] = replay_again(test, create_controls(unbudgeted), budget=math.inf)
    snapshots = {
        model: train_by_sgd(factories[model](), unbudgeted.train, epochs)
        for model in ("SE", "CE", "EU", "RR")
    }
    for count in epochs:
        learners = {model: snapshots[model][count] for model in snapshots}
        replays["epochs", float(count)] = replay_again(unbudgeted.test, learners, budget=math.inf)
    for share in shares:
        training_budget = share * unbudgeted.facts["train"]["spend"]
        jointly_fitted = {
            model_name: copy_with_budget(model, training_budget, model.landscape)
            for model_name, model in unbudgeted.models.items()
        }
        jointly_fitted["CE marginal"] = copy_with_budget(
            unbudgeted.models["CE"], training_budget, "marginal"
        )
        paced = {
            f"{model} paced": ScaledModel(unbudgeted.models[model]) for model in ("CE", "EU", "RR")
        }
        replays["budget", share] = replay_again(test, jointly_fitted | paced, budget_share=share)
    rows = [
        frame.select(
            pl.lit(name).alias("campaign"),
            pl.lit(experiment).alias("experiment"),
            pl.lit(setting).alias("x"),
            pl.col("replication").cast(pl.Int64),
            *("model", *PAPER_METRICS, "spend"),
            budget=pl.lit(replay.budget),
        )
        for (experiment, setting), replay in replays.items()
        for frame in (replay.summary.with_columns(replication=-1), replay.bootstrap.rows)
    ]
    return {
        "rows": pl.concat(rows),
        "degrees_of_freedom": unbudgeted.bootstrap.freedom,
        "bids": compute_bid_histograms(unbudgeted),
        "clicks": unbudgeted.facts["test"]["clicks"],
    }


def compute_bid_histograms(replay):
    """Return histograms over CPM of the test rows' prices and of each model's bids."""
    test = replay.test
    amounts = {"market price": test["price"].to_numpy()}
    amounts |= {name: replay.value * model.predict(test) for name, model in replay.models.items()}
    edges = 1000 * test["price"].mean() * 2 ** np.arange(-7, 5.1, 0.5)
    weight = test["weight"].to_numpy() / test["weight"].sum()
    shares = {
        name: np.histogram(np.clip(1000 * amount, edges[0], edges[-1]), edges, weights=weight)[0]
        for name, amount in amounts.items()
    }
    return pl.DataFrame({"cpm": np.sqrt(edges[:-1] * edges[1:])} | shares)


def pool_campaigns(rows):
    """Return total profit and spend, and mean AUC, over all campaigns."""
    groups = rows.group_by("experiment", "x", "model", "replication", maintain_order=True)
    sums = groups.agg(pl.col("profit", "spend", "budget").sum(), pl.col("auc").mean())
    return sums.with_columns(roi=pl.col("profit") / pl.col("spend"))


def add_gains(rows, baselines, baseline_name, suffix, *by):
    """Add profit and ROI relative to the row of `baselines` for the same resample and `by`.

    baseline_name: an expression for the name of each row's baseline model.
    """
    keys = [*by, "x", "replication"]
    metrics = ("profit", "roi")
    baselines = baselines.select(*keys, pl.col("model", *metrics).name.prefix("baseline_"))
    rows = rows.with_columns(baseline_model=baseline_name).join(
        baselines, [*keys, "baseline_model"], "left", maintain_order="left"
    )
    gains = {
        metric + suffix: (pl.col(metric) - pl.col(f"baseline_{metric}"))
        / pl.col(f"baseline_{metric}").abs()
        for metric in metrics
    }
    return rows.with_columns(**gains).drop("^baseline_.*$")


def add_relative_gains(rows, *by):
    """Add the gains over CE, and over the control. Under a budget, CE is scaled like the model."""
    model = pl.col("model")
    has_marginal_scale = model.str.ends_with("marginal") & (pl.col("experiment") == "budget")
    ce_name = (
        pl.when(model.str.ends_with("paced"))
        .then(pl.lit("CE paced"))
        .when(has_marginal_scale)
        .then(pl.lit("CE marginal"))
        .otherwise(pl.lit("CE"))
    )
    rows = add_gains(rows, rows, ce_name, "_gain", "experiment", *by)
    controls = rows.filter(experiment="control")
    return add_gains(rows, controls, CONTROL_PREFIX + model, "_over_control", *by)


def summarise_with_bootstrap(rows, degrees_of_freedom, by, metrics):
    """Return `metrics` for each group of `by`, with intervals from the resamples in `rows`."""
    observed = rows.filter(replication=-1)
    resamples = rows.filter(pl.col("replication") >= 0)
    bootstrap = studies.intervals.Bootstrap(resamples, degrees_of_freedom)
    return studies.summarise(observed, by, metrics, bootstrap=bootstrap).drop("replications")


def plot_curves(table, metric, xlabel, ax=None):
    """Plot `metric` against the experiment's setting, with one line for each model."""
    ax = style.axes(ax, xlabel, metric.replace("_gain", " relative to CE"))
    lines = table.filter(measure=metric).partition_by("model", as_dict=True)
    for i, ((model,), line) in enumerate(lines.items()):
        style.plot_band(*line["x", "mean", "low", "high"], ax, name=model, index=i)
    ax.set_xscale("log", base=2)
    return ax


def plot_bids(shares, ax=None):
    """Plot the histograms of prices and bids."""
    ax = style.axes(ax, "CPM (the outer bins hold the tails)", "share of requests")
    ax.fill_between(shares["cpm"], shares["market price"], color="#d0d0d0", label="market price")
    for i, model in enumerate(MODEL_FACTORIES):
        style.plot_band(shares["cpm"], shares[model], ax=ax, name=f"{model} bids", index=i)
    ax.set_xscale("log")
    return ax


def format_gain(row):
    """Format a relative gain with its interval."""
    if row["low"] is None:
        return "too few clicks for an interval"
    text = f"{row['mean']:+.1%} ({row['low']:+.1%} to {row['high']:+.1%})"
    return text if row["low"] * row["high"] > 0 else f"{text}, no difference found"


def describe_results(overall, controls, campaigns, sweep):
    """Yield the study's conclusions."""

    def format_row(table, model, metric):
        return format_gain(table.filter(model=model, measure=metric).row(0, named=True))

    for model in PROFIT_AWARE_MODELS:
        profit_gains = campaigns.filter(model=model)["profit_gain"].to_numpy()
        yield (
            f"Profit, {model} over CE, all campaigns together: "
            f"{format_row(overall, model, 'profit_gain')}. By campaign the mean is "
            f"{np.nanmean(profit_gains):+.1%} and the median {np.nanmedian(profit_gains):+.1%}."
        )
        yield (
            f"ROI, {model} over CE: {format_row(overall, model, 'roi_gain')}. Over CE with its "
            f"bids scaled to the same spend: {format_row(controls, model, 'roi_over_control')}."
        )
    share = sweep["x"].min()
    tightest = sweep.filter(x=share)
    for model in ("EU", "RR"):
        yield (
            f"Profit at 1/{1 / share:g} of the logged cost, {model} over CE. With jointly fitted "
            f"bid scales: {format_row(tightest, model, 'profit_gain')}. On the marginal landscape: "
            f"{format_row(tightest, f'{model} marginal', 'profit_gain')}. "
            f"With both paced instead: {format_row(tightest, f'{model} paced', 'profit_gain')}."
        )


def study(runner, seed=0, quick=False, data=None, **settings):
    """Run the study. `settings` are parameters of `models.Linear`, applied to every model."""
    for parameter in {"landscape", "budget", "online"} & settings.keys():
        raise rtb.InputError(
            f"{parameter}={settings[parameter]!r} has no effect: the study varies it itself"
        )
    source, campaigns = find_campaigns(data, quick)
    campaigns = campaigns[:2] if quick else campaigns
    shares = [2.0**-exponent for exponent in ((6, 0) if quick else (6, 4, 2, 0))]
    epochs = [1, 4] if quick else [1, 2, 4, 8, 16]
    seeds = studies.replication_seeds(seed, len(campaigns))
    tasks = zip(campaigns, seeds, strict=True)
    results = runner.map(partial(replay_campaign, shares, epochs, settings), tasks)
    results = {name: result for (name, *_), result in zip(campaigns, results, strict=True)}

    rows = pl.concat(result["rows"] for result in results.values())
    summarise = partial(
        summarise_with_bootstrap,
        degrees_of_freedom=min(result["degrees_of_freedom"] for result in results.values()),
    )
    pooled = add_relative_gains(pool_campaigns(rows))
    gains = ["profit_gain", "roi_gain"]
    metrics = ["auc", "profit", "roi", "spend", *gains]
    overall, curve, sweep = (
        summarise(pooled.filter(experiment=name), by=["x", "model"], metrics=metrics)
        for name in ("unbudgeted", "epochs", "budget")
    )
    controls = summarise(
        pooled.filter(pl.col("model").is_in(PROFIT_AWARE_MODELS), experiment="unbudgeted"),
        by=["model"],
        metrics=["roi_gain", "roi_over_control", "profit_over_control"],
    )
    campaign_rows = add_relative_gains(rows, "campaign").filter(experiment="unbudgeted")
    gains.append("roi_over_control")
    table = campaign_rows.filter(replication=-1).select("campaign", "model", *PAPER_METRICS, *gains)
    plotted_campaign = "2259" if "2259" in results else next(iter(results))  # the paper's choice
    profits = sweep.filter(measure="profit").pivot("model", index="x", values="mean")
    small_campaigns = [name for name, result in results.items() if result["clicks"] < 20]
    budget_label = "budget, as a share of the logged cost"
    epoch_label = "passes of SGD"
    return Page(
        f"Profit-aware pCTR, on {source}",
        [
            *describe_results(overall, controls, table, sweep),
            f"Data: {source}; campaigns: {', '.join(results)}.",
        ],
        {
            "By campaign": table,
            "All campaigns": overall.drop("x"),
            "Against CE at the same spend": controls,
            "Profit by budget": profits.rename({"x": "budget_share"}),
        },
        {
            "Learning curve of AUC": partial(plot_curves, curve, "auc", epoch_label),
            "Learning curve of profit": partial(plot_curves, curve, "profit", epoch_label),
            f"Bids against prices in {plotted_campaign}": partial(
                plot_bids, results[plotted_campaign]["bids"]
            ),
            "Profit under a budget": partial(plot_curves, sweep, "profit", budget_label),
            "Gain under a budget": partial(plot_curves, sweep, "profit_gain", budget_label),
        },
        {
            "Intervals by campaign": summarise(
                campaign_rows, by=["campaign", "model"], metrics=PAPER_METRICS + gains
            ),
            "Controls": pooled.filter(experiment="control", replication=-1).select(
                "model", "profit", "roi", "spend"
            ),
            "Learning curve": curve.rename({"x": "passes"}),
            "Budget sweep": sweep.rename({"x": "budget_share"}),
        },
        [f"Under 20 test clicks, too few for reliable estimates, in: {', '.join(small_campaigns)}."]
        * bool(small_campaigns),
        {
            "All campaigns": "Total profit and spend, and mean AUC, with 95% intervals from a "
            "block bootstrap of the test rows. Gains are over CE, and paired.",
            "Gain under a budget": "A paced model is compared with paced CE, and a marginal one "
            "with CE on the marginal landscape.",
            "Against CE at the same spend": "Lower bids alone raise ROI. The control is CE with "
            "its bids multiplied, in each campaign, by the factor that gives the model's spend.",
            "Profit by budget": "A paced model is fitted with no budget, and paced by pacing.Dual. "
            "The others fit their bid scale jointly on the training rows.",
        },
    )
