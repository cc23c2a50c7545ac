"""Runs the Python part of bidding before each batch of requests is cleared."""

from rtbsim.exchange.engine import Engine
from rtbsim.simulation.bidder.bid_pipeline import BidPipeline
from rtbsim.simulation.bidder.per_auction import PerAuctionRunner
from rtbsim.simulation.bidder.runtime import BidderRuntime
from rtbsim.simulation.bidder.targeting import TargetingEvaluator
from rtbsim.strategies import PerAuction


class BidScheduler:
    """Tracks which bidders need Python in a batch, so that the others cost nothing."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pipelines: list[BidPipeline] = []
        self._scheduled_pipelines: list[BidPipeline] | None = None
        self._targeting = TargetingEvaluator(engine)
        self._has_stale_masks = True
        self._per_auction_runner: PerAuctionRunner | None = None

    def add_bidder(self, runtime: BidderRuntime) -> None:
        """Include the bidder `runtime` in later batches."""
        self._pipelines.append(runtime.pipeline)
        if (targeting := runtime.bidder.targeting) is not None:
            self._targeting.add_bidder(runtime.index, targeting, runtime.model_runner.invoker)
        if isinstance(runtime.strategy, PerAuction):
            self._per_auction_runner = self._per_auction_runner or PerAuctionRunner(self._engine)
            self._per_auction_runner.add_bidder(runtime, runtime.strategy)

    def invalidate_schedule(self) -> None:
        """Note that the set of bidders that are active or need Python may have changed."""
        self._has_stale_masks = True
        self._scheduled_pipelines = None

    def mark_bids_stale(self) -> None:
        """Make every bidder recompute the signals that derive from the block or predictions."""
        self._has_stale_masks = True
        for pipeline in self._pipelines:
            pipeline.mark_stale()

    def clear_requests(self, stop: int) -> None:
        """Compute the bids for, and clear, the current block's requests before index `stop`."""
        start = self._engine.cleared_count
        if stop <= start:
            return
        if self._has_stale_masks:
            self._has_stale_masks = False
            self._targeting.update_masks()
        if self._scheduled_pipelines is None:
            self._scheduled_pipelines = [each for each in self._pipelines if each.needs_python]
        for pipeline in self._scheduled_pipelines:
            pipeline.fill_signals(start, stop)
        if self._per_auction_runner:
            self._per_auction_runner.clear_requests(stop)
        else:
            self._engine.clear(stop)
