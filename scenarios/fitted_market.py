"""A market calibrated to a log, compared with held-out rows.

`log` is a file of won rows whose unit `read_log` can infer. By default it is
$RTBSIM_DATA/ipinyou/nine-campaigns.csv (iPinYou; Liao et al. 2014), or else a synthetic log.
"""

import os
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import rtbsim as rtb
from rtbsim import columns, models, strategies
from rtbsim.report import Page, style

HOLDOUT = "unseen rows"
TRAINING = "rows fitted on"
FITTED = "fitted market"
LOG_NORMAL = "log-normal market"


def load_log(log, nonclick_weight, seed):
    """Return the name and the rows of `log`, or of the default log."""
    if log is None and nonclick_weight != 1:
        raise rtb.InputError(f"nonclick_weight={nonclick_weight!r} has no effect without log")
    if log is None and os.environ.get("RTBSIM_DATA"):
        log = Path(os.environ["RTBSIM_DATA"], "ipinyou/nine-campaigns.csv")
        nonclick_weight = 84.3
    if log is None:
        traffic = rtb.SyntheticTraffic(20_000, ctr=0.01, floors=rtb.Floors(0.005, share=0.5))
        return "a synthetic log", sample_requests(traffic, seed).drop("true_ctr")
    rows = rtb.read_log(log, nonclick_weight)
    if "won" in rows.columns and not rows["won"].all():
        raise rtb.InputError(
            f"log={str(log)!r} has lost bids, whose prices are unknown: pass only its wins"
        )
    return Path(log).name, rows


def sample_requests(traffic, seed):
    """Return a week of requests, as the log of a bidder that wins all of them."""
    bidder = rtb.Bidder("all", models.Constant(1), strategy=strategies.PerImpression(lambda _: 1e6))
    result = rtb.Market(traffic, [bidder], duration="7d").run(seed, watch=["all"])
    log = result.bid_log("all", truth=True)
    return log.select("time", "click", "price", "floor", "true_ctr", *columns.feature_names(log))


def add_default_columns(log):
    """Add `weight`, `floor` and `click_probability`: the true CTR if known, otherwise `click`."""
    defaults = {
        name: pl.lit(value) for name, value in (("weight", 1.0), ("floor", 0.0)) if name not in log
    }
    click_probability = pl.col("true_ctr" if "true_ctr" in log else "click").cast(pl.Float64)
    log = log.with_columns(**defaults, click_probability=click_probability)
    if "hour" not in log and "time" in log:
        log = log.with_columns(hour=(pl.col("time") // 3600 % 24).cast(int).cast(str))
    return log.with_columns(floor=pl.min_horizontal("floor", "price"))


def compute_weighted_mean(log, values):
    """Return the mean of the expression `values`, weighted by `weight`."""
    return log.select((values * pl.col("weight")).sum() / pl.col("weight").sum()).item()


def compute_cdf(log, name, amounts):
    """Return the fraction of requests whose column `name` is at most each of `amounts`."""
    log = log.select(pl.col(name).round(9), "weight").sort(name)
    shares = np.append(0, log["weight"].cum_sum()) / log["weight"].sum()
    return shares[log[name].to_numpy().searchsorted(np.round(amounts, 9), side="right")]


def aggregate_by_category(log, keys):
    """Return the share of requests and the mean price for each value of the columns `keys`."""
    weight = pl.col("weight")
    price = (pl.col("price") * weight).sum() / weight.sum()
    groups = log.group_by(keys).agg(share=weight.sum() / log["weight"].sum(), price=price)
    return groups.sort(keys)


def compute_distances(log, holdout):
    """Return distances between the distributions of `log` and `holdout`; 0 if they are equal."""
    distances = {}
    for name in ("floor", "price"):
        amounts = np.unique(np.concatenate([log[name], holdout[name]]))
        gaps = np.abs(compute_cdf(log, name, amounts) - compute_cdf(holdout, name, amounts))
        distances[f"{name}: Kolmogorov-Smirnov"] = gaps.max()
    distances["price: Wasserstein, CPM"] = 1000 * gaps[:-1] @ np.diff(amounts)
    time_columns = [name for name in ("weekday", "hour") if name in holdout]
    categorical_columns = [
        column
        for column in holdout.select(pl.col(str)).columns
        if 1 < holdout[column].n_unique() <= 40
    ]
    for keys in [time_columns] * bool(time_columns) + [
        [column] for column in categorical_columns if column not in time_columns
    ]:
        if set(keys) <= set(log.columns):
            joined = aggregate_by_category(holdout, keys).join(
                aggregate_by_category(log, keys), keys, how="left"
            )
            if keys == time_columns:
                overlap = np.minimum(joined["share"], joined["share_right"].fill_null(0)).sum()
                distances[f"volume by {' and '.join(keys)}: total variation"] = 1 - overlap
            else:
                gap = (joined["price"] - joined["price_right"]).abs() * joined["share"]
                distances[f"mean price by {keys[0]}: mean error, CPM"] = 1000 * gap.sum()
    return distances


def compute_metrics(log, model, value):
    """Return market statistics and, if `model` is set, the results of bidding with it."""
    price = pl.col("price")
    click_probability = pl.col("click_probability")
    metrics = {
        "CTR": compute_weighted_mean(log, click_probability),
        "mean CPM": 1000 * compute_weighted_mean(log, price),
    }
    metrics["share sold at the floor"] = compute_weighted_mean(log, price <= pl.col("floor") + 1e-9)
    if model is not None:
        pctr = model.predict(log)
        weights = [
            log["weight"] * log["click_probability"],
            log["weight"] * (1 - log["click_probability"]),
        ]
        labels = np.repeat([1, 0], len(log))
        metrics["CE: AUC"] = models.auc(labels, np.tile(pctr, 2), np.concatenate(weights))
        won = pl.Series(value * pctr) > price
        metrics["CE: win rate"] = compute_weighted_mean(log, won)
        metrics["CE: spend per 1000 requests"] = 1000 * compute_weighted_mean(log, won * price)
        metrics["CE: clicks per 1000 requests"] = 1000 * compute_weighted_mean(
            log, won * click_probability
        )
    return metrics


def build_table(metrics_by_source):
    """Return a table with a column for each source and a row for each metric."""
    names = list(next(iter(metrics_by_source.values())))
    values = {
        source: [metrics.get(name) for name in names]
        for source, metrics in metrics_by_source.items()
    }
    return pl.DataFrame({"measure": names} | values, strict=False)


def plot_prices(sources, ax=None):
    """Plot the price distribution of each source."""
    ax = style.axes(ax, "price, CPM", "share of requests at or below")
    amounts = np.linspace(0, sources[HOLDOUT]["price"].quantile(0.995), 300)
    for i, name in enumerate((HOLDOUT, FITTED, LOG_NORMAL)):
        shares = compute_cdf(sources[name], "price", amounts)
        style.plot_band(1000 * amounts, shares, ax=ax, name=name, index=i)
    return ax


def plot_hours(sources, metric, label, ax=None):
    """Plot `metric` by hour, for the held-out rows and the fitted market."""
    ax = style.axes(ax, "hour", label)
    for i, name in enumerate((HOLDOUT, FITTED)):
        hours = aggregate_by_category(
            sources[name].with_columns(pl.col("hour").cast(int)), ["hour"]
        )
        style.plot_band(hours["hour"], hours[metric], ax=ax, name=name, index=i)
    return ax


def study(runner, seed=0, quick=False, log=None, nonclick_weight=1):
    """Run the study, and return its report page."""
    name, rows = load_log(log, nonclick_weight, seed + 1)
    is_holdout = np.random.default_rng(seed).random(len(rows)) < 0.5
    train = rows.filter(~is_holdout)
    requests_per_day = 5_000 if quick else 40_000
    sources = {
        HOLDOUT: add_default_columns(rows.filter(is_holdout)),
        TRAINING: add_default_columns(train),
    }
    fitted = rtb.SyntheticTraffic.fit(train, requests_per_day=requests_per_day)
    prices = models.ConditionalLandscape.fit(sources[TRAINING].select("price", "weight"))
    outside = rtb.Outside(float(np.exp(prices.theta[0])), prices.spread)
    log_normal = rtb.SyntheticTraffic(requests_per_day, ctr=fitted.ctr, outside=outside)
    sources[FITTED] = add_default_columns(sample_requests(fitted, seed))
    sources[LOG_NORMAL] = add_default_columns(sample_requests(log_normal, seed))
    if "weekday" in rows:  # synthetic weeks start on Monday, which is 1 in iPinYou
        day = (pl.col("time") // 86400 + 1) % 7
        sources[LOG_NORMAL] = sources[LOG_NORMAL].with_columns(weekday=day.cast(int).cast(str))

    model = models.CE().fit(train)
    value = compute_weighted_mean(sources[TRAINING], pl.col("price")) / compute_weighted_mean(
        sources[TRAINING], pl.col("click_probability")
    )
    distances = {
        source_name: compute_distances(sources[source_name], sources[HOLDOUT])
        for source_name in (FITTED, TRAINING, LOG_NORMAL)
    }
    metrics = {
        source_name: compute_metrics(
            source_rows, None if source_name == LOG_NORMAL else model, value
        )
        for source_name, source_rows in sources.items()
    }
    ks_distances = {
        source_name: source_distances["price: Kolmogorov-Smirnov"]
        for source_name, source_distances in distances.items()
    }
    figures = {"Prices": partial(plot_prices, sources)}
    if "hour" in sources[HOLDOUT]:
        figures["Volume by hour"] = partial(plot_hours, sources, "share", "share of requests")
        figures["Price by hour"] = partial(plot_hours, sources, "price", "mean price")
    return Page(
        f"Real against simulated: {name}",
        [
            f"Fitted on a random half of {name}, and evaluated on the other half.",
            f"The fitted market's prices are {ks_distances[FITTED]:.3f} from the unseen rows' "
            f"(Kolmogorov-Smirnov). The two real halves are {ks_distances[TRAINING]:.3f} apart, "
            f"and a log-normal market is {ks_distances[LOG_NORMAL]:.3f} away.",
            f"A CE bidder trained on the first half has an AUC of {metrics[FITTED]['CE: AUC']:.3f}"
            f" in the fitted market, and {metrics[HOLDOUT]['CE: AUC']:.3f} on the unseen rows.",
        ],
        {
            "Distances from the unseen rows": build_table(distances),
            "Measures": build_table(metrics),
        },
        figures,
        captions={
            "Distances from the unseen rows": f"The column {TRAINING!r} shows how much of a "
            "distance is sampling noise."
        },
    )
