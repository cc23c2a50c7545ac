"""Fills the rows of the signal buffer from which the engine computes one bidder's scores."""

import sys
from collections.abc import Callable

import numpy as np
import polars as pl

from rtbsim import strategies
from rtbsim._core import randomness
from rtbsim._core.durations import to_seconds
from rtbsim.config.bidder import Bidder
from rtbsim.config.click_value import ClickValue
from rtbsim.exchange.dtypes import NO_ROW
from rtbsim.simulation.ad_registry import get_ad_label
from rtbsim.simulation.bidder.request_values import RequestValues
from rtbsim.simulation.context import RunContext
from rtbsim.simulation.learning.model_runner import ModelRunner
from rtbsim.units import BILLION

type Throttle = float | Callable[[np.ndarray], np.ndarray]

_MAX_BID = sys.float_info.max


class BidPipeline:
    """One bidder's signals. A truthful bidder with a logistic model needs only the constructor.

    quality_model: the exchange's quality model, if it has one.
    invalidate_schedule: called when `needs_python` may have changed.
    """

    def __init__(
        self,
        context: RunContext,
        bidder_index: int,
        bidder: Bidder,
        strategy: strategies.Strategy,
        model_runner: ModelRunner,
        quality_model: ModelRunner | None,
        invalidate_schedule: Callable[[], None],
    ) -> None:
        self._context = context
        self._engine = context.engine
        self._rules = context.engine.rules
        self._bidder_index = bidder_index
        self._state = context.engine.bidder_states[bidder_index]
        self._bidder = bidder
        self._ads = bidder.ads
        self._strategy = strategy
        self._strategy_key = randomness.derive_key(context.seed, "strategy", bidder.name)
        self._model_runner = model_runner
        self._quality_model = quality_model
        self._invoker = model_runner.invoker
        self._invalidate_schedule = invalidate_schedule
        self.ad_click_counts: dict[str, float] = {}
        """The clicks in the bidder's history for each ad label, which the retrainer updates."""
        self._throttle_function: Callable[[np.ndarray], np.ndarray] | None = None
        self._value = 0.0
        """The click value or, with `_request_values`, its mean in the current block."""
        self._request_values: RequestValues | None = None
        self._value_row = NO_ROW
        self._bid_ctr_multiplier = 1.0
        """The multiplier at which `bid_ctr_row` was filled."""
        self._throttle_row = NO_ROW
        self._is_stale = True
        self.is_truthful = type(strategy) is strategies.Truthful
        self._has_bid_ctr = model_runner.capabilities.bid_ctr is not None
        self._replays_bids = isinstance(strategy, strategies.Logged)
        self._calls_strategy = not (
            self.is_truthful or self._replays_bids or isinstance(strategy, strategies.PerAuction)
        )
        self._has_derived_signals = (
            len(self._ads) > 1 or self._has_bid_ctr or self._rules.squash != 1 or self._replays_bids
        )
        self._allocate_rows()
        self._strategy_rows = [
            int(self._state[field]) for field in ("bid_ctr_row", "quality_row", "bid_row")
        ]
        is_pctr_row_read = (
            self._has_derived_signals
            or model_runner.learns
            or (self._rules.click_reserve and not quality_model)
        )
        if self.is_truthful and not is_pctr_row_read:
            model_runner.delegate_predictions(bidder_index)
        self.set_value(bidder.value)

    @property
    def needs_python(self) -> bool:
        """Whether `fill_signals` must be called before each batch."""
        return bool(self._state["active"]) and (
            self._has_derived_signals or self._calls_strategy or self._request_values is not None
        )

    @property
    def multiplier(self) -> float:
        """The pacing multiplier. Built-in pacers write it directly to the bidder's record."""
        return float(self._engine.bidder_columns["multiplier"][self._bidder_index])

    def mark_stale(self) -> None:
        """Make the next batch recompute the signals that derive from predictions."""
        self._is_stale = True

    def set_value(self, value: ClickValue) -> None:
        """Bid with the validated click `value` from the next request on."""
        self._is_stale = True
        self._invalidate_schedule()
        if isinstance(value, float):
            self._request_values = None
            self._state["value_row"] = NO_ROW
            self._write_value(value)
            return
        if self._value_row == NO_ROW:
            self._value_row = self._engine.signals.allocate_row()
            self._engine.predict_by_block(self._bidder_index)
        self._state["value_row"] = self._value_row
        self._request_values = RequestValues(
            self._context, value, self._bidder.targeting, self._invoker, self._value_row
        )
        self.load_values()

    def load_values(self) -> None:
        """Evaluate a click value that depends on the request, for a new block."""
        if self._request_values is not None:
            self._write_value(self._request_values.fill_row())

    def add_click_values(self, log: pl.DataFrame) -> pl.DataFrame:
        """Return the warm-start `log`, with the bidder's value where it has no `click_value`."""
        logged = pl.col("click_value") if "click_value" in log.columns else pl.lit(None, pl.Float64)
        if self._request_values is None or log.is_empty():
            return log.with_columns(click_value=logged.fill_null(self._value))
        values = pl.Series(self._request_values.evaluate_log(log))
        return log.with_columns(click_value=pl.coalesce(logged, values))

    def set_pacing(self, multiplier: float, throttle: Throttle) -> None:
        """Bid with the pacing `multiplier` and the `throttle` from now on."""
        state = self._state
        columns = self._engine.bidder_columns
        index = self._bidder_index
        columns["multiplier"][index] = multiplier
        columns["scale"][index] = self._value * multiplier if self.is_truthful else multiplier
        if callable(throttle):
            if self._throttle_row == NO_ROW:
                self._throttle_row = self._engine.signals.allocate_row()
                self._engine.predict_by_block(index)
            state["throttle_row"] = self._throttle_row
            self._is_stale = True
            self._has_derived_signals = True
            self._throttle_function = throttle
            self._invalidate_schedule()
        else:
            columns["throttle_row"][index] = NO_ROW
            columns["throttle"][index] = throttle
            self._throttle_function = None

    def fill_signals(self, start: int, stop: int) -> None:
        """Make the signals valid for the current block's requests `start` to `stop`."""
        if self._request_values is not None:
            self._request_values.validate_batch(start, stop)
        if self._has_bid_ctr and self.multiplier != self._bid_ctr_multiplier:
            self._bid_ctr_multiplier = self.multiplier
            self._is_stale = True
        if self._has_derived_signals and self._is_stale:
            self._fill_derived_signals(start)
        if self._calls_strategy:
            self._fill_strategy_bids(slice(start, stop))

    def _write_value(self, value: float) -> None:
        self._value = value
        self._state["value"] = value
        if self.is_truthful:
            self._state["scale"] = value * self.multiplier

    def _get_click_value(self) -> float | np.ndarray:
        """Return the click value before pacing: a number, or one for each request of the block."""
        return self._value if self._request_values is None else self._get_signal("value_row")

    def _allocate_rows(self) -> None:
        state = self._state
        allocate_row = self._engine.signals.allocate_row
        quality_model = self._quality_model
        is_squashed = self._rules.squash != 1
        for ad in self._ads:
            state["ad"] = self._context.ads.get_index(ad.name)
            state["pctr_row"] = self._model_runner.get_signal_row(ad.name)
            if quality_model:
                state["quality_row"] = quality_model.get_signal_row(ad.name)
        if len(self._ads) > 1:
            state["ad_row"] = allocate_row()
            state["pctr_row"] = allocate_row()
            state["quality_row"] = allocate_row() if quality_model else NO_ROW
        state["bid_ctr_row"] = allocate_row() if self._has_bid_ctr else state["pctr_row"]
        if not quality_model:
            state["quality_row"] = state["bid_ctr_row"]
        state["weight_row"] = allocate_row() if is_squashed else state["quality_row"]
        state["per_click"] = self._strategy.per_click
        state["is_truthful"] = self.is_truthful
        if not self.is_truthful:
            state["bid_row"] = allocate_row()
            state["is_weighted"] = self._strategy.per_click
        elif not self._rules.billing.truthful_bid_uses_pctr or not quality_model:
            state["bid_row"] = state["weight_row"]
        elif is_squashed:
            state["bid_row"] = allocate_row()
            state["is_weighted"] = True
        else:
            state["bid_row"] = state["bid_ctr_row"]

    def _get_signal(self, row_field: str) -> np.ndarray:
        return self._engine.signals.values[self._state[row_field], : len(self._engine.block)]

    def _fill_derived_signals(self, start: int) -> None:
        """Fill the signals that derive from predictions, from `start` to the end of the block."""
        block = self._engine.block
        get_signal = self._get_signal
        span = slice(start, len(block))
        self._is_stale = False
        ad_indices = self._select_ads(span) if len(self._ads) > 1 else None
        if self._has_bid_ctr:
            paced_value = self._get_click_value() * self._bid_ctr_multiplier
            get_signal("bid_ctr_row")[span] = self._model_runner.predict_bid_ctr(
                get_signal("pctr_row"), paced_value, ad_indices, start
            )
        if (squash := self._rules.squash) != 1:
            quality = get_signal("quality_row")
            get_signal("weight_row")[span] = np.where(quality > 0, quality**squash, 0)[span]
            if self.is_truthful and self._state["is_weighted"]:
                get_signal("bid_row")[span] = self._rules.billing.compute_truthful_bid(
                    1.0, get_signal("bid_ctr_row")[span], quality[span]
                )
        if self._replays_bids:
            assert block.rows is not None
            get_signal("bid_row")[span] = _compute_logged_bids(block.rows, block.outside)[span]
        if self._throttle_function is not None:
            pctr = get_signal("pctr_row")[span].copy()
            probabilities = self._invoker.call("throttle", self._throttle_function, pctr)
            self._invoker.validate_numbers(
                "throttle", probabilities, block.time[span], 1.0, get_signal("throttle_row")[span]
            )

    def _fill_strategy_bids(self, span: slice) -> None:
        block = self._engine.block
        signals = self._engine.signals.values
        bid_ctr_row, quality_row, bid_row = self._strategy_rows
        paces_click_value = self._strategy.paces_click_value
        multiplier = self.multiplier
        requests = strategies.Requests(
            block,
            span,
            signals[bid_ctr_row],
            signals[quality_row],
            self._strategy_key,
            self._get_click_value(),
            multiplier,
            paces_click_value,
        )
        bids = self._invoker.call("strategy", self._strategy.bids, requests)
        self._invoker.validate_numbers(
            "strategy", bids, block.time[span], _MAX_BID, signals[bid_row, span]
        )
        scale = float(multiplier > 0) if paces_click_value else multiplier
        self._engine.bidder_columns["scale"][self._bidder_index] = scale

    def _select_ads(self, span: slice) -> np.ndarray:
        """Select one ad for each request, so that the bidder never competes with itself.

        Returns the index of the selected ad for every request of the block.
        """
        context = self._context
        block = self._engine.block
        signals = self._engine.signals.values
        names = [ad.name for ad in self._ads if to_seconds(ad.start) <= context.env.now]
        keys = [
            randomness.derive_key(context.seed, "choice", self._bidder.name, name or "")
            for name in names
        ]
        noise = np.array([randomness.draw_uniforms(key, block.start, len(block)) for key in keys])
        pctr = signals[[self._model_runner.signal_rows[name] for name in names], : len(block)]
        clicks = np.array([self.ad_click_counts.get(get_ad_label(name), 0.0) for name in names])
        scores = self._invoker.call("choice", self._bidder.choice, pctr, clicks, noise)
        if np.shape(scores) != pctr.shape:
            raise self._invoker.create_error(
                f"its choice returned shape {np.shape(scores)}, not {pctr.shape}"
            )
        # The low digits of the noise break ties, since `choice` may have used the noise itself.
        selected = np.where(scores == scores.max(axis=0), noise * 2**20 % 1, -1).argmax(axis=0)
        ad_indices = np.array([context.ads.get_index(name) for name in names])[selected]
        signals[self._state["ad_row"], span] = ad_indices[span]
        for field, runner in (
            ("pctr_row", self._model_runner),
            ("quality_row", self._quality_model),
        ):
            if runner:
                rows = np.array([runner.signal_rows[name] for name in names])[selected]
                signals[self._state[field], span] = signals[rows, np.arange(len(block))][span]
        return ad_indices


def _compute_logged_bids(rows: pl.DataFrame, outside: np.ndarray) -> np.ndarray:
    """Return the logged bids, adjusted so that each has its logged outcome against `outside`."""
    won = rows["won"].to_numpy() if "won" in rows.columns else True
    bids = rows["bid"].cast(pl.Float64).fill_null(0).to_numpy() if "bid" in rows.columns else 0.0
    price = outside[: len(rows)]
    return np.where(
        won,
        np.maximum(bids, (price + 1) / BILLION),
        np.minimum(bids, np.maximum(price - 1, 0) / BILLION),
    )
