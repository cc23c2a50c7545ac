"""The statistical limits of a correct run, for `Result.warnings`. Wrong settings are refused."""

from collections.abc import Iterator, Sequence

import numpy as np

from rtbsim._core.durations import to_seconds
from rtbsim.exchange.engine import Engine
from rtbsim.simulation.bidder.runtime import BidderRuntime
from rtbsim.simulation.context import RunContext
from rtbsim.simulation.learning.model_runner import ModelRunner
from rtbsim.simulation.observer import Observer, ObserverGroup
from rtbsim.units import BILLION, MILLION

_STARVED_WIN_RATE = 0.001
_MIN_SALE_RATE = 0.005
_BURST_REQUEST_COUNT = 100
_WITHHOLDING_REASONS = ("out_of_budget", "not_targeted", "capped", "throttled")


class FirstBlockStats(Observer):
    """The highest score of any bidder, and its price to beat, for each request of block 0."""

    def __init__(self, group: ObserverGroup) -> None:
        super().__init__(group)
        self.scores = np.zeros(0)
        self.prices = np.zeros(0)
        self.has_hourly_bursts = False

    def process_batch(self, start: int, stop: int) -> None:
        """Append the requests `start` to `stop` if the current block is the first."""
        engine = self.engine
        block = engine.block
        if block.start != 0:
            return
        span = slice(start, stop)
        self.has_hourly_bursts = len(block) > _BURST_REQUEST_COUNT and not (block.time % 3600).any()
        outside = block.outside[span]
        ranked_scores = np.column_stack([engine.sales["score"][span], engine.runner_up[span]])
        scores = np.where(ranked_scores[:, 0] == outside, ranked_scores[:, 1], ranked_scores[:, 0])
        self.scores = np.append(self.scores, scores / BILLION)
        self.prices = np.append(self.prices, np.maximum(outside, engine.reserves[span]) / BILLION)


def collect_warnings(
    context: RunContext,
    bidders: Sequence[BidderRuntime],
    quality_model: ModelRunner | None,
    first_block: FirstBlockStats,
) -> list[str]:
    """Return the warnings about the market, the quality model, and each bidder in name order."""
    messages = list(_check_market(context.engine, bidders, first_block))
    if quality_model:
        config = context.config
        messages += _check_model(
            "The exchange's quality model",
            quality_model,
            to_seconds(config.exchange.retrain_every),
            config.end,
        )
    for runtime in sorted(bidders, key=lambda runtime: runtime.bidder.name):
        messages += _check_bidder(context, runtime)
    return messages


def _check_market(
    engine: Engine, bidders: Sequence[BidderRuntime], first_block: FirstBlockStats
) -> Iterator[str]:
    totals = engine.exchange_state
    stats = engine.bidder_stats[: len(bidders)]
    impressions = totals["sold"] - totals["outside_sold"]
    if first_block.has_hourly_bursts and any(runtime.bidder.pacer for runtime in bidders):
        yield "The log's times are whole hours or days: no pacer can act within such a burst."
    if not totals["requests"]:
        yield "No requests arrived."
    elif bidders and impressions < _MIN_SALE_RATE * totals["requests"]:
        counts = {name: stats[name].sum(dtype=float) for name in _WITHHOLDING_REASONS}
        advice = "check the units of value and prices"
        if sum(counts.values()) > stats["requests"].sum(dtype=float) / 2:
            advice = f"most bids were withheld, chiefly as `{max(counts, key=counts.__getitem__)}`"
        yield (
            f"The market sold almost nothing to its bidders: {impressions / MILLION:,.0f} "
            f"impressions in {totals['requests'] / MILLION:,.0f} requests. At the start the median "
            f"score was {np.median(first_block.scores):.3g} and the median price "
            f"{np.median(first_block.prices):.3g}: {advice}."
        )


def _check_bidder(context: RunContext, runtime: BidderRuntime) -> Iterator[str]:
    bidder = runtime.bidder
    stats = context.engine.bidder_stats[runtime.index]
    owner_label = f"Bidder {bidder.name!r}"
    contested_count = stats["impressions"] + stats["outbid"] + stats["below_reserve"]
    if stats["impressions"] < _STARVED_WIN_RATE * contested_count:
        yield (
            f"{owner_label} was starved: it won {stats['impressions'] / MILLION:,.0f} of "
            f"{stats['bids'] / MILLION:,.0f} bids."
        )
    run_end = context.config.end
    duration = min(to_seconds(bidder.end) or run_end, run_end) - to_seconds(bidder.start)
    yield from _check_model(
        owner_label, runtime.model_runner, to_seconds(bidder.retrain_every), duration
    )


def _check_model(
    owner_label: str, runner: ModelRunner, retrain_every: float | None, duration: float
) -> Iterator[str]:
    """`duration` is the time in seconds for which the model was in the market."""
    is_in_cold_start = runner.base_rate is not None
    # An undeclared model that predicts before any fit may be pretrained, or may still need a fit.
    is_undeclared = runner.learns and runner.capabilities.fitted is None
    if retrain_every is not None and (is_in_cold_start or (is_undeclared and not runner.fit_count)):
        outcome = "kept its initial predictions"
        if is_in_cold_start:
            outcome = "predicted one CTR for all"
        if retrain_every >= duration and not is_in_cold_start:
            yield (
                f"{owner_label} never retrained, because its {duration:g} s in the market ended "
                f"before retrain_every={retrain_every:g} s, and {outcome}."
            )
        else:
            remedy = (
                f" Even sampling dropped {runner.dropped_click_count:,} more: raise history_rows, "
                "or weight the rows and declare `uses_weights = True`."
            )
            yield (
                f"{owner_label} had too few clicks to fit its model ({runner.click_count} of "
                f"min_clicks={runner.min_click_count:g} at the last retraining), and {outcome}."
                f"{remedy if runner.dropped_click_count else ''}"
            )
    elif runner.capabilities.weak and not is_in_cold_start:
        yield (
            f"{owner_label} has an IV model whose instrument stayed weak, so it acted as plain CE."
        )
