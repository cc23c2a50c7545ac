"""Samples a market's requests, with their true CTR and the scores to beat."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rtbsim import models
from rtbsim.config.bidder import Bidder
from rtbsim.config.click_value import ClickValue
from rtbsim.market import Market
from rtbsim.strategies import Linear
from rtbsim.studies.analysis.ground_truth import iterate_runs
from rtbsim.studies.replication.run_warnings import suppress_run_warnings
from rtbsim.traffic import SyntheticTraffic
from rtbsim.traffic.block import Block
from rtbsim.units import BILLION, MILLION

_MAX_RUN_COUNT = 200
_FIRST_PRICE_SCALE = 0.5
_OBSERVER_NAME = "(best bid)"


class SampledBlock(NamedTuple):
    """The requests of `block` and their ground truth.

    ctr, mean_ctr: the true CTR, and its mean given the features.
    scores: requests × slots, the score to beat for each slot, with the floor and the reserve.
    weight: 0 for a request that is explored, or arrives after the end of the market.
    """

    block: Block
    ctr: np.ndarray
    mean_ctr: np.ndarray
    scores: np.ndarray
    weight: np.ndarray


def sample_market(
    market: Market, value: ClickValue, ad: str | None, row_count: int
) -> list[SampledBlock]:
    """Return about `row_count` requests or more, from whole runs of `market`.

    The scores to beat are those of a bidder that joins `market` with `value` and `ad`.
    """
    traffic = market.traffic
    if isinstance(traffic, SyntheticTraffic) and not market.bidders and traffic.requests_per_day:
        # The volume matters only to rivals, so one run of the right size suffices.
        factor = 1.02 * row_count / max(traffic.estimate_request_count(market.end), 1e-9)
        traffic = replace(traffic, requests_per_day=min(factor * traffic.requests_per_day, 1e12))
    sample: list[SampledBlock] = []
    runs = iterate_runs(traffic, market.end, 0, "best bid")
    for seed, stream, blocks in itertools.islice(runs, _MAX_RUN_COUNT):
        rival_scores = _record_scores(market, value, ad, seed) if market.bidders else None
        for block in _thin_blocks(blocks, market.end, row_count):
            if rival_scores is None:
                scores = _compute_outside_scores(market, block)
            else:
                scores = np.full((len(block), rival_scores.shape[1]), np.nan)
                recorded = rival_scores[block.start : block.start + len(block)]
                scores[: len(recorded)] = recorded
            is_contested = (block.time < market.end) & ~np.isnan(scores[:, 0])
            sample.append(
                SampledBlock(
                    block,
                    ctr=stream.compute_true_ctr(block, ad),
                    mean_ctr=stream.compute_true_ctr(block, ad, hidden=False),
                    scores=scores,
                    weight=block.weight[: len(block)] / MILLION * is_contested,
                )
            )
        if sum(np.count_nonzero(each.weight) for each in sample) >= row_count:
            break
    return sample


def _thin_blocks(blocks: Iterator[Block], end: float, row_count: int) -> list[Block]:
    """Return the blocks before `end`, or evenly spaced ones with at least `row_count` requests."""
    retained: list[Block] = []
    stride = 1
    for index, block in enumerate(blocks):
        if block.time[0] >= end:
            break
        if index % stride == 0:
            retained.append(block)
        if len(retained) > 16 and sum(map(len, retained[:-1:2])) >= row_count:
            retained = retained[::2]
            stride *= 2
    return retained


def _compute_outside_scores(market: Market, block: Block) -> np.ndarray:
    reserve = np.maximum(block.floor[: len(block)] / BILLION, market.exchange.reserve)
    scores = np.repeat(reserve[:, None], len(market.exchange.slots), axis=1)
    scores[:, 0] = np.maximum(reserve, block.outside[: len(block)] / BILLION)
    return scores


def _record_scores(market: Market, value: ClickValue, ad: str | None, seed: int) -> np.ndarray:
    """Return the scores to beat in a run on `seed`, as requests × slots; NaN where explored.

    What rivals learn and spend depends on what they win, so the observer bids like the best bidder.
    """
    scale = _FIRST_PRICE_SCALE if market.exchange.rules.pricing.pays_own_bid else 1.0
    observer = Bidder(_OBSERVER_NAME, models.Oracle(hidden=False), value, Linear(scale), ad=ad)
    observed_market = replace(market, bidders=[*market.bidders, observer])
    with suppress_run_warnings():
        trace = observed_market.run(seed, watch=[_OBSERVER_NAME]).trace(_OBSERVER_NAME)
    if "rivals" not in trace.collect_schema():
        return np.zeros((0, len(market.exchange.slots)))
    return trace.select("rivals").collect()["rivals"].to_numpy()
