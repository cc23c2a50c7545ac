"""The page of a single run."""

import json
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from rtbsim.report import plots
from rtbsim.report.model import Page
from rtbsim.report.run_ranking import compute_ranking, create_conclusions

if TYPE_CHECKING:
    from rtbsim.results.result import Result

_MAIN_COLUMNS = ("impressions", "clicks", "spend", "profit", "expected_profit", "roi", "win_rate")
_FIGURES = {
    "Spend against plan": (
        plots.plot_spend,
        "A dotted line is the plan of a bidder with a budget. Lines that agree hide each other.",
    ),
    "Pacing": (plots.plot_pacing, "Above 0 a bidder has spent more than it had planned by then."),
    "Profit": (
        plots.plot_profit,
        "The interval holds each bidder's wins and spend fixed. Another run would vary them too.",
    ),
    "Prices": (plots.plot_prices, "The mean paid in each interval, over all the slots won."),
    "Calibration": (
        plots.plot_calibration,
        "Over all requests, won or not. Above 1 a model predicts too high a CTR on average.",
    ),
    "Calibration on wins": (
        plots.plot_win_calibration,
        "Below 1 a bidder's wins bring more clicks than its model predicts. A model can be right "
        "on average and wrong here, because wins are no random sample of requests. Points that "
        "would rest on very few wins or clicks are left out.",
    ),
    "Multipliers": (plots.plot_multipliers, "The factor that each bidder's pacer put on its bids."),
    "Why bids lost": (
        plots.plot_losses,
        "Every request that a bidder met, by outcome. The summary under Details has the counts.",
    ),
}


def create_page(result: Result) -> Page:
    """Return the page of a single run."""
    table = compute_ranking(result)
    timeline = result.timeline
    is_applicable = {
        **dict.fromkeys(["Profit", "Calibration on wins"], table["impressions"].sum() > 0),
        "Pacing": table["planned_spend"].sum() > 0,
        "Calibration": "mean_pctr" in timeline and timeline["mean_pctr"].count() > 0,
        "Multipliers": (timeline.filter(pl.col("requests") > 0)["multiplier"] != 1).any(),
    }
    titles = [t for t in _FIGURES if is_applicable.get(t, True)] if len(table) else ["Prices"]
    request_count = result.exchange["requests"].sum()
    bidder_count = len(table)
    main_table = table.select(
        pl.col("label").alias("bidder"), *(n for n in _MAIN_COLUMNS if n in table)
    )
    return Page(
        f"A run of {bidder_count:,} bidder{'s' * (bidder_count != 1)} on "
        f"{request_count:,.0f} requests",
        answer=create_conclusions(result),
        tables={"Bidders": main_table} if bidder_count else {},
        figures={title: partial(_FIGURES[title][0], result) for title in titles},
        details={
            "Summary": result.summary,
            "Timeline": timeline,
            "Exchange": result.exchange,
            "Settings": _create_settings_table(result),
        },
        warnings=list(result.warnings),
        captions={title: _FIGURES[title][1] for title in titles},
    )


def _create_settings_table(result: Result) -> pl.DataFrame:
    market = {name: value for name, value in result.settings.items() if name != "type"}
    bidders = [(f"bidder {bidder['name']}", bidder) for bidder in market.pop("bidders")]
    settings = [("seed", result.seed), *market.items(), *bidders]
    rows = [(name, json.dumps(value, ensure_ascii=False)) for name, value in settings]
    return pl.DataFrame([("rtbsim", result.version), *rows], ["setting", "value"], orient="row")
