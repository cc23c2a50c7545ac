"""`best_bid`: the benchmark for a bidder that sees only the features."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from rtbsim._core.validation import validate_integer, validate_sequence, validate_type
from rtbsim.config.bidder import Bidder
from rtbsim.config.click_value import ClickValue, evaluate_click_value, validate_click_value
from rtbsim.config.exchange import Exchange
from rtbsim.errors import InputError
from rtbsim.market import Market
from rtbsim.strategies import PerImpression, RequestBatch, Requests
from rtbsim.strategies.prediction_cache import BlockCache
from rtbsim.studies.analysis.ground_truth import validate_truth
from rtbsim.studies.analysis.optimal_bidding.bid_table import BidTable, Contexts
from rtbsim.studies.analysis.optimal_bidding.price_level import PriceLevel
from rtbsim.studies.analysis.optimal_bidding.quadrature import integrate_best_bid, is_integrable
from rtbsim.studies.analysis.optimal_bidding.sampling import sample_market
from rtbsim.traffic import SyntheticTraffic, Traffic
from rtbsim.traffic.block import Block
from rtbsim.traffic.stream import Stream
from rtbsim.units import BILLION, MAX_VALUE, Duration

DEFAULT_ROW_COUNT = 200_000
MIN_ROW_COUNT = 1000


def best_bid(
    traffic: Traffic,
    value: ClickValue = 1.0,
    *,
    ad: str | None = None,
    exchange: Exchange | None = None,
    rivals: Sequence[Bidder] = (),
    duration: Duration | None = None,
    rows: int | None = None,
) -> PerImpression:
    """Return the most profitable strategy that sees the features but not the hidden factor.

    It is for a bidder without a budget. For one slot at second price, in a logistic world with no
    other option, it is exact. Otherwise it is estimated from a sample of requests with their
    ground truth, so its profit is a lower bound on the best.

    traffic: synthetic traffic, or your own if it defines `compute_mean_ctr`; without fatigue.
    value: the value of a click, as in `Bidder`.
    ad: the name of the bidder's ad; None is the default ad.
    exchange: the auction, with billing by impression. By default `Exchange()`.
    rivals: the other bidders. Their bids are those that they make against a truthful bidder.
    duration: that of the market, as in `Market`.
    rows: the minimum size of the sample. With None it is 200,000, or the bid is exact.
    """
    validate_truth(traffic, "best_bid", [ad])
    value = validate_click_value("value", value)
    validate_type("exchange", exchange, Exchange, optional=True)
    rivals = validate_sequence("rivals", rivals)
    market = Market(traffic, rivals, exchange or Exchange(), duration, allow_unused=True)
    _validate_market(market)
    rules = market.exchange.rules
    is_plain_auction = not (len(rules.slots) > 1 or rules.reserve or rules.pricing.pays_own_bid)
    if (
        rows is None
        and is_plain_auction
        and not (rivals or ad)
        and isinstance(value, float)
        and isinstance(traffic, SyntheticTraffic)
        and is_integrable(traffic)
    ):
        return integrate_best_bid(traffic, value)
    row_count = DEFAULT_ROW_COUNT if rows is None else validate_integer("rows", rows, MIN_ROW_COUNT)
    return PerImpression(EstimatedBestBid(market, value, ad, row_count))


def _validate_market(market: Market) -> None:
    traffic = market.traffic
    if isinstance(traffic, SyntheticTraffic) and traffic.world_seed is None:
        raise InputError(
            "the best bid needs one world, but traffic has world_seed=None: "
            "call resolve_world(seed) first"
        )
    if traffic.users and traffic.users.fatigue:
        raise InputError(
            "the best bid needs a CTR that earlier impressions do not change, but traffic has "
            f"Users fatigue={traffic.users.fatigue:g}"
        )
    rules = market.exchange.rules
    if not rules.is_quality_independent:
        raise InputError(
            "the best bid needs billing by impression, without squash or click_reserve, but "
            f"exchange has billing={rules.billing.name!r}, squash={rules.squash:g} and "
            f"click_reserve={rules.click_reserve:g}"
        )


class EstimatedBestBid:
    """A function from requests to bids, fitted to `row_count` requests of `market`."""

    def __init__(self, market: Market, value: ClickValue, ad: str | None, row_count: int) -> None:
        self._traffic = market.traffic
        self._end = market.end
        self._value = value
        self._ad = ad
        self._stream: Stream | None = None
        self._cache = BlockCache()
        sample = sample_market(market, value, ad, row_count)
        is_used = np.concatenate([np.zeros(0, bool), *(each.weight > 0 for each in sample)])
        if is_used.sum() < MIN_ROW_COUNT / 2:
            raise InputError(
                f"the best bid needs {MIN_ROW_COUNT} different requests, but the traffic gave "
                f"{is_used.sum()} within duration={market.end:g} s on all seeds"
            )
        _, *columns = zip(*sample, strict=True)
        ctr, mean_ctr, scores, weight = (np.concatenate(each)[is_used] for each in columns)
        if not scores.any():
            raise InputError(
                "the best bid needs a price to beat, but there is no outside demand, floor, "
                "reserve or rival"
            )
        self._price_level = PriceLevel(market.traffic, bool(market.bidders), sample)
        parts = [self._create_contexts(each.block, each.mean_ctr) for each in sample]
        contexts = Contexts(
            *(np.concatenate(each, axis=-1)[..., is_used] for each in zip(*parts, strict=True))
        )
        lift = np.divide(ctr, mean_ctr, out=np.ones(len(ctr)), where=mean_ctr > 0)
        relative_scores = scores / contexts.level[:, None]
        self._table = BidTable(market.exchange.rules, contexts, relative_scores, lift, weight)

    def __call__(self, requests: Requests) -> np.ndarray:
        """Return the bid on each of `requests`, which must be from the same world."""
        return self._cache.get_values(requests, self._compute_bids)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_stream": None, "_cache": BlockCache()}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return copy.copy(self)  # runs share the traffic and the tables, which never change

    def _compute_bids(self, block: Block) -> np.ndarray:
        if self._stream is None:
            self._stream = self._traffic.open(0, self._end)
            self._stream.read_block()  # a stream's attributes are valid after its first block
        mean_ctr = self._stream.compute_true_ctr(block, self._ad, hidden=False)
        return self._table.compute_bids(self._create_contexts(block, mean_ctr))

    def _create_contexts(self, block: Block, mean_ctr: np.ndarray) -> Contexts:
        level = np.exp(self._price_level.predict(block, mean_ctr))
        floor = block.floor[: len(block)] / BILLION
        value = self._compute_click_values(block) * mean_ctr / level
        return Contexts(value, level, np.array([mean_ctr, level, floor / level]))

    def _compute_click_values(self, block: Block) -> np.ndarray | float:
        if isinstance(self._value, float):
            return self._value
        requests = RequestBatch(block, slice(0, len(block)))
        try:
            result = np.asarray(evaluate_click_value(self._value, requests), float)
            values = np.broadcast_to(result, len(block))
        except Exception as error:
            raise InputError(f"value={self._value!r:.60} cannot be evaluated: {error}") from error
        if not (is_valid := (values >= 0) & (values <= MAX_VALUE)).all():
            index = is_valid.argmin()
            raise InputError(
                f"value must be from 0 to {MAX_VALUE:g}, but is {values[index]} at "
                f"{block.time[index]:g} s"
            )
        return values
