"""The columns of a log that have a fixed meaning. Every other column is a feature.

A numeric feature is dense; a text or Boolean one is a category; a list of text is a set of tags.
Money is per one impression, in score units.
"""

import polars as pl

ROLES = {
    "time": "seconds from 0",
    "calendar_time": "the date and time, in the time zone that defines the log's calendar days",
    "request": "the request's index in its run",
    "user": "the user's id",
    "bidder": "the name of the bidder",
    "floor": "the request's own reserve",
    "pctr": "the CTR predicted when the bid was made",
    "click_value": "the value of a click when the bid was made, after pacing",
    "bid": "the score entered",
    "jitter": "the log of the random factor in `bid`; 0 for most rows",
    "won": "whether the bid won; a log without this column holds wins only",
    "price": "the price paid; on a lost row null, or the price to beat if that was disclosed",
    "first_price": "true where `price` is the winner's own bid, which bounds the price to beat",
    "explored": "true where the ad was shown at random, regardless of bid and price",
    "propensity": "on an explored win, the probability that exploration showed this ad; else null",
    "position": "the position effect of the slot won",
    "click": "1 or 0; null if lost or not yet known",
    "conversion": "1 if a conversion has been attributed to the row",
    "conversion_time": "the time of that conversion",
    "weight": "the number of requests that the row represents",
    "true_ctr": "ground truth: the click probability at position effect 1",
    "true_price": "ground truth: the price to beat",
    "hidden": "ground truth: the latent factor, which bidders cannot observe",
}


def feature_names(log: pl.DataFrame | pl.LazyFrame) -> list[str]:
    """Return the names of the feature columns.

    log: a frame in the form that `read_log` returns.
    """
    return [name for name in log.collect_schema().names() if name not in ROLES]
