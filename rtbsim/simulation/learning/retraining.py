"""The retraining process of a bidder's model or of the exchange's quality model."""

import math
from collections.abc import Callable, Mapping

import polars as pl

from rtbsim._core.durations import to_seconds
from rtbsim.config.bidder import Bidder
from rtbsim.models.protocol import declares_weights
from rtbsim.models.resampling import sample_evenly
from rtbsim.simulation import environment
from rtbsim.simulation.context import Flight, RunContext
from rtbsim.simulation.environment import Process
from rtbsim.simulation.learning.exploration import NO_JITTER, Explorer
from rtbsim.simulation.learning.history import History, HistoryDetail
from rtbsim.simulation.learning.model_runner import ModelRunner
from rtbsim.simulation.learning.snapshot import HistorySnapshot
from rtbsim.strategies import Truthful
from rtbsim.strategies.protocol import get_learn_callback

_COLD_START_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
"""When, as fractions of the first retraining interval, an unfitted model's base rate is revised."""


class Retrainer:
    """Refits `model_runner` periodically, and calls `on_update` when predictions have changed."""

    def __init__(
        self, context: RunContext, model_runner: ModelRunner, on_update: Callable[[], None]
    ) -> None:
        self.model_runner = model_runner
        self._context = context
        self._on_update = on_update
        self._history: History | None = None

    def _run_retraining(self, process_label: str, flight: Flight, interval: float) -> Process:
        env = self._context.env
        env.check_event_count(process_label, interval)
        yield from self._run_cold_start(flight, interval)
        for time in environment.iterate_ticks(flight.start, interval):
            yield env.schedule_at(time, environment.LEARN)
            if env.now >= flight.end:
                return
            self._retrain(time, interval)

    def _run_cold_start(self, flight: Flight, interval: float) -> Process:
        """Revise the base rate early and often, since the prior may be far from the market's CTR.

        If `flight` is too short for a retraining, each revision also fits.
        """
        duration = min(flight.end, self._context.config.end) - flight.start
        if self._history is None or self.model_runner.base_rate is None or duration <= 0:
            return
        for fraction in _COLD_START_FRACTIONS:
            time = flight.start + fraction * min(interval, duration)
            yield self._context.env.schedule_at(time, environment.LEARN)
            self.model_runner.update_model(
                self._history.get_snapshot(),
                refit=interval >= duration,
                min_base_rate=self._get_min_base_rate(),
            )
            self._on_update()

    def _get_min_base_rate(self) -> float:
        return 0.0

    def _retrain(self, time: float, interval: float) -> None:
        if self._history:
            self.model_runner.update_model(self._history.get_snapshot())
            self._on_update()


class QualityRetrainer(Retrainer):
    """Trains the exchange's quality model on the bids of all bidders."""

    def __init__(self, context: RunContext, on_update: Callable[[], None]) -> None:
        exchange = context.config.exchange
        assert exchange.quality is not None
        interval = to_seconds(exchange.retrain_every)
        runner = ModelRunner(
            context, None, exchange.quality, with_ad=True, retrains=interval is not None
        )
        super().__init__(context, runner, on_update)
        warm_start_log = runner.fit_warm_start(exchange.warm_start)
        if runner.learns and interval is not None:
            self._history = runner.create_history(has_warm_start=warm_start_log is not None)
            if warm_start_log is not None:
                self._history.add_log(warm_start_log, "")
            flight = Flight(0.0, math.inf)
            context.env.process(self._run_retraining("the exchange's retraining", flight, interval))

    def register_bidder(self, bidder_index: int) -> None:
        """Include the bids of `bidder_index` in the training history."""
        if self._history:
            self._history.register_bidder(bidder_index)


class BidderRetrainer(Retrainer):
    """Trains one bidder's model and other learning components, and controls its exploration.

    components: this run's "strategy" and "pacer". Those that define `learn` receive the history.
    warm_start_log: the log that `model_runner` was fitted on, if any.
    ad_click_counts: receives the number of clicks in the history for each ad label.
    """

    def __init__(
        self,
        context: RunContext,
        bidder: Bidder,
        bidder_index: int,
        flight: Flight,
        model_runner: ModelRunner,
        components: Mapping[str, object],
        warm_start_log: pl.DataFrame | None,
        ad_click_counts: dict[str, float],
        on_update: Callable[[], None],
    ) -> None:
        super().__init__(context, model_runner, on_update)
        self._flight = flight
        self._ad_click_counts = ad_click_counts
        self._has_own_jitter = bidder.jitter is not None and bidder.jitter.share > 0
        self._learning_components = {
            name: (component, learn)
            for name, component in components.items()
            if (learn := get_learn_callback(component))
        }
        interval = to_seconds(bidder.retrain_every)
        retrains = interval is not None
        score_uses_pctr = context.engine.rules.billing.truthful_bid_uses_pctr
        may_probe = retrains and model_runner.learns and score_uses_pctr
        is_truthful = type(components["strategy"]) is Truthful
        needs_history = model_runner.learns or self._learning_components or len(bidder.ads) > 1
        if needs_history and (retrains or warm_start_log is not None):
            min_detail = HistoryDetail.JITTER if self._has_own_jitter else HistoryDetail.CLICKS
            if self._learning_components or (may_probe and not is_truthful):
                min_detail = HistoryDetail.ALL
            self._history = model_runner.create_history(
                has_warm_start=warm_start_log is not None,
                min_detail=min_detail,
                max_rows=bidder.history_rows,
                max_age=to_seconds(bidder.memory),
            )
            if retrains:
                self._history.register_bidder(bidder_index)
            if warm_start_log is not None:
                self._history.add_log(warm_start_log, bidder.name)
                self._notify_components(self._history.get_snapshot())
        self._explorer = Explorer(
            context.engine,
            bidder_index,
            model_runner,
            jitter=bidder.jitter if retrains else bidder.jitter or NO_JITTER,
            may_probe=may_probe,
            is_truthful=is_truthful,
        )
        if self._explorer.jitter.share > 0:
            self._explorer.update_jitter(0.0)
        if interval is not None and (self._history or self._explorer.jitter.share > 0):
            process_label = f"bidder {bidder.name!r}'s retraining"
            context.env.process(self._run_retraining(process_label, flight, interval))

    def _retrain(self, time: float, interval: float) -> None:
        if self._history:
            exchange = self._context.config.exchange
            pctr_exponent = exchange.squash if exchange.quality is None else 1.0
            snapshot = self._history.get_snapshot()
            self._explorer.detect_truthful_bids(snapshot, time - interval, pctr_exponent)
            self.model_runner.update_model(
                snapshot, with_jitter=self._has_own_jitter, min_base_rate=self._get_min_base_rate()
            )
            self._notify_components(snapshot)
        self._explorer.update_jitter(time - self._flight.start)

    def _get_min_base_rate(self) -> float:
        return self._explorer.compute_min_base_rate()

    def _notify_components(self, snapshot: HistorySnapshot) -> None:
        """Pass `snapshot` to the ad selection, and to the strategy's and the pacer's `learn`."""
        self._on_update()
        if not snapshot:
            return
        self._ad_click_counts.clear()
        self._ad_click_counts.update(snapshot.count_clicks_by_ad())
        for name, (component, learn) in self._learning_components.items():
            if declares_weights(component):
                log = snapshot.to_bid_log()
            else:
                log = sample_evenly(snapshot.equalize_rates().to_bid_log())
            self.model_runner.invoker.call(name, learn, log, self._context.env.now)
