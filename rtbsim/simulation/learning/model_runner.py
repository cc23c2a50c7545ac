"""Runs one pCTR model in a market: its cold start, its predictions and its refits."""

import copy
from collections.abc import Callable
from typing import cast

import numpy as np
import polars as pl

from rtbsim import models
from rtbsim._core import randomness
from rtbsim.errors import InputError
from rtbsim.models.array_log import ArrayLog
from rtbsim.models.protocol import (
    DEFAULT_PRIOR,
    CTRModel,
    can_refit,
    fit_model,
    get_model_capabilities,
)
from rtbsim.simulation.ad_registry import get_ad_label
from rtbsim.simulation.context import RunContext
from rtbsim.simulation.learning.history import History, HistoryDetail
from rtbsim.simulation.learning.snapshot import HistorySnapshot
from rtbsim.simulation.learning.warm_start import load_warm_start
from rtbsim.simulation.user_code import UserCodeInvoker

WEIGHTED_HISTORY_ROWS = 20_000
EVEN_HISTORY_ROWS = 250_000
"""Default `history_rows`. An even sample needs more rows, because it drops clicks too."""


class ModelRunner:
    """Keeps a row of the signal buffer filled with the model's pCTR for each ad.

    During the cold start every request gets `base_rate`: the clicks so far, smoothed by one
    pseudo-click at the prior. A model is in its cold start until its first fit if it declares
    `fitted = False`, or if it declares nothing and predicts a constant or cannot predict.

    name: the bidder's name, or None for the exchange. with_ad: whether `ad` is a feature.
    retrains: whether `update_model` will be called.
    """

    def __init__(
        self, context: RunContext, name: str | None, model: CTRModel, with_ad: bool, retrains: bool
    ) -> None:
        self._context = context
        self._with_ad = with_ad
        self.invoker = UserCodeInvoker(context.env, name)
        self.model: CTRModel = self.invoker.call("model", copy.deepcopy, model)
        self._trainer = self.model
        """The object whose `fit` is called: `model`, unless `fit` returned one that is fixed."""
        self.capabilities = self.invoker.call("model", get_model_capabilities, self.model)
        if self.capabilities.reseed:
            seed = int(randomness.derive_key(context.seed, "model", name or "")) >> 33
            self.invoker.call("model", self.capabilities.reseed, seed)
        self._trainer_capabilities = self.capabilities
        fitted = self.capabilities.fitted
        self.learns: bool = self.capabilities.learns
        self.fit_count = 0
        self.click_count = 0
        """The clicks in the log that was available to the model at the last retraining."""
        self.dropped_click_count = 0
        """The further clicks that were in the history then, but not in its even sample."""
        # A fitted model is not replaced by a fit on fewer clicks than it was trained on.
        trained_click_count = self.capabilities.click_count if fitted else 0
        self.min_click_count = max(self.capabilities.min_clicks, trained_click_count)
        self.prior = self.capabilities.prior or DEFAULT_PRIOR
        self.base_rate: float | None = self.prior if self.learns and fitted is False else None
        self._infers_cold_start = self.learns and retrains and fitted is None
        self._initial_pctr: float | None = None
        self.signal_rows: dict[str | None, int] = {}
        self._nonlinear_ads: list[str | None] = []
        """The ads whose predictions are neither constant nor computed by the signal buffer."""
        self._has_partial_rows = False
        """Whether a constant pCTR has yet to be written to whole rows, valid for all blocks."""
        self._bid_ctr_function: Callable[[float | np.ndarray, int], np.ndarray] | None = None
        """The result of `prepare_bid_ctr` for the current block and fit."""

    @property
    def needs_each_block(self) -> bool:
        """Whether `predict_block` must be called for a new block."""
        return bool(
            self._nonlinear_ads
            or self._has_partial_rows
            or self._infers_cold_start
            or self._bid_ctr_function
        )

    def get_signal_row(self, ad: str | None) -> int:
        """Return the row that holds the pCTR of `ad`, and allocate it on first use."""
        if type(self._trainer) is models.Constant:
            self.signal_rows[ad] = self._context.engine.signals.get_constant_row(self._trainer.p)
        elif ad not in self.signal_rows:
            self._infer_cold_start(ad)
            self.signal_rows[ad] = self._context.engine.signals.allocate_row()
            self._refresh_ad(ad)
        return self.signal_rows[ad]

    def delegate_predictions(self, bidder_index: int) -> None:
        """Have the engine compute a fixed model's pCTR for one ad while it clears, if it can."""
        engine = self._context.engine
        stream = self._context.stream
        is_linear = stream.names is not None and stream.has_linear_ad_effects
        if is_linear and type(self.model) is models.Oracle and self.model.hidden:
            self._nonlinear_ads = []
            engine.predict_true_ctr_by_tile(bidder_index, self._refresh_predictions)
        else:
            engine.predict_by_tile(bidder_index)

    def compute_mean_pctr(self) -> float:
        """Return the first ad's mean pCTR over the uncleared requests of the current block."""
        engine = self._context.engine
        row = next(iter(self.signal_rows.values()))
        pctr = engine.signals.values[row, engine.cleared_count : len(engine.block)]
        return float(pctr.mean()) if len(pctr) else self.prior

    def predict_block(self, start: int) -> None:
        """Predict from index `start` of a new block. The buffer fills logistic rows itself."""
        self._bid_ctr_function = None
        if self._infers_cold_start:
            for ad in self.signal_rows:
                self._infer_cold_start(ad)
        if self._has_partial_rows and (pctr := self._get_constant_pctr()) is not None:
            self._context.engine.signals.values[list(self.signal_rows.values())] = pctr
        self._has_partial_rows = False
        for ad in self._nonlinear_ads:
            self._predict_ad(ad, start)

    def predict_bid_ctr(
        self,
        pctr: np.ndarray,
        click_value: float | np.ndarray,
        ad_indices: np.ndarray | None,
        start: int,
    ) -> np.ndarray:
        """Return the CTR to bid on, from index `start` to the end of the current block.

        pctr: the block's predictions, which are the result during the cold start, and where
            `click_value` is 0.
        click_value: the value of a click after pacing, or one for each of the block's requests.
        ad_indices: the ad of each of the block's requests, if the bidder has several.
        """
        if self.base_rate is not None:
            return pctr[start:]
        if isinstance(click_value, float):
            return (
                self._call_bid_ctr(click_value, ad_indices, start) if click_value else pctr[start:]
            )
        has_value = click_value > 0
        bid_ctr = self._call_bid_ctr(np.where(has_value, click_value, 1.0), ad_indices, start)
        return np.where(has_value[start:], bid_ctr, pctr[start:])

    def create_history(
        self,
        has_warm_start: bool,
        min_detail: HistoryDetail = HistoryDetail.CLICKS,
        max_rows: int | None = None,
        max_age: float | None = None,
    ) -> History:
        """Return an empty history for this model. `History` documents the parameters.

        min_detail: what other consumers of the history read.
        """
        needs_even_sample = self.learns and not self._trainer_capabilities.uses_weights
        default_rows = EVEN_HISTORY_ROWS if needs_even_sample else WEIGHTED_HISTORY_ROWS
        return History(
            self._context,
            max(min_detail, self._get_history_detail()),
            max_rows or default_rows,
            max_age,
            self._with_ad,
            has_warm_start,
        )

    def fit_warm_start(self, source: object) -> pl.DataFrame | None:
        """Fit on the log `source`, a path, a frame or None. Return the checked log."""
        if source is None:
            return None
        schema = self._context.engine.block.frame.schema
        log = self.invoker.call("warm_start", load_warm_start, source, schema, self._with_ad)
        if self.learns:
            self._fit(log)
        return log

    def update_model(
        self,
        snapshot: HistorySnapshot,
        refit: bool = True,
        with_jitter: bool = False,
        min_base_rate: float = 0.0,
    ) -> None:
        """Refit if `refit` is set and `snapshot` has enough clicks, or else revise the base rate.

        with_jitter: include the column `jitter` even if the model does not declare `wants_jitter`.
        min_base_rate: the lower bound of the revised base rate.
        """
        if not snapshot or not self.learns:
            return
        capabilities = self._trainer_capabilities
        sample = snapshot if capabilities.uses_weights else snapshot.equalize_rates()
        self.click_count = sample.click_count
        self.dropped_click_count = snapshot.click_count - self.click_count
        if refit and self.click_count >= min(self.min_click_count, snapshot.max_rows // 2):
            with_jitter |= capabilities.wants_jitter is not None
            if capabilities.accepts_array_log:
                self._fit(sample.to_array_log(with_jitter))
            else:
                self._fit(sample.to_frame(with_jitter))
        elif self.base_rate is not None:
            clicks = snapshot.compute_weighted_sum("click")
            exposure = snapshot.compute_weighted_sum("position")
            self.base_rate = min(
                1.0, max((1 + clicks) / (1 / self.prior + exposure), min_base_rate)
            )
            self._refresh_predictions()

    def _get_history_detail(self) -> HistoryDetail:
        capabilities = self._trainer_capabilities
        if not self.learns:
            return HistoryDetail.CLICKS
        if not (capabilities.accepts_array_log and capabilities.uses_weights):
            return HistoryDetail.ALL
        if capabilities.wants_jitter is not None:
            return HistoryDetail.JITTER
        return HistoryDetail.PRICES if capabilities.reads_prices else HistoryDetail.CLICKS

    def _fit(self, log: pl.DataFrame | ArrayLog) -> None:
        self.model = self.invoker.call("model", fit_model, self._trainer, log)
        had_bid_ctr = self.capabilities.bid_ctr is not None
        self.capabilities = self.invoker.call("model", get_model_capabilities, self.model)
        if self.signal_rows and had_bid_ctr != (self.capabilities.bid_ctr is not None):
            raise self.invoker.create_error(
                f"its model's fit returned a {type(self.model).__name__}: either both models or "
                "neither must define bid_ctr"
            )
        if self.invoker.call("model", can_refit, self.model):
            self._trainer = self.model
            self._trainer_capabilities = self.capabilities
        self.fit_count += 1
        self.base_rate = None
        self._infers_cold_start = False
        self._refresh_predictions()

    def _infer_cold_start(self, ad: str | None) -> None:
        """Decide from its predictions whether a model that does not declare `fitted` is trained.

        A constant prediction becomes the prior. Any other value, on this block or a later one,
        shows that the model is pretrained, and ends the cold start.
        """
        if not self._infers_cold_start or not len(self._context.engine.block):
            return
        try:
            pctr = self._call_predict(ad)
        except InputError as error:
            if (cause := error.__cause__) is None or self._initial_pctr is not None:
                raise
            # Before its first fit, a model may lack the attributes that `fit` sets.
            if not isinstance(cause, AttributeError | TypeError):
                remedy = "if it must be fitted first, give it `fitted = False`"
                raise self.invoker.create_error(f"its model raised {cause!r}; {remedy}") from cause
            self.base_rate = self.prior
            self._infers_cold_start = False
            return
        if self._initial_pctr is None and (pctr == pctr[0]).all():
            self._initial_pctr = float(pctr[0])
            self.prior = self._initial_pctr or self.prior
            self.base_rate = self.prior
        elif (pctr != self._initial_pctr).any():
            self.base_rate = None
            self._infers_cold_start = False
            self._refresh_predictions()

    def _get_constant_pctr(self) -> float | None:
        if self.base_rate is None and type(self.model) is models.Constant:
            return self.model.p
        return self.base_rate

    def _refresh_predictions(self) -> None:
        self._nonlinear_ads = []
        self._bid_ctr_function = None
        for ad in self.signal_rows:
            self._refresh_ad(ad)

    def _refresh_ad(self, ad: str | None) -> None:
        engine = self._context.engine
        names = self._context.stream.names
        row = self.signal_rows[ad]
        coefficients = None
        if self.base_rate is None and names is not None and self.capabilities.linear:
            label = get_ad_label(ad) if self._with_ad else None
            coefficients = self.invoker.call("model", self.capabilities.linear, list(names), label)
        engine.signals.set_coefficients(row, coefficients)
        if coefficients is not None:
            engine.signals.request_predictions(engine.block.dense, engine.cleared_count, row)
        elif (pctr := self._get_constant_pctr()) is not None:
            # Observers may not have read the cleared requests' predictions yet.
            engine.signals.values[row, engine.cleared_count :] = pctr
            self._has_partial_rows = True
        else:
            self._nonlinear_ads.append(ad)
            self._predict_ad(ad, engine.cleared_count)

    def _predict_ad(self, ad: str | None, start: int) -> None:
        """Whole blocks are predicted, so that no value depends on the time of an event."""
        block = self._context.engine.block
        if start == len(block):
            return
        output = self._context.engine.signals.values[self.signal_rows[ad], start : len(block)]
        if isinstance(self.model, models.Oracle):
            self._context.stream.fill_true_ctr(block, ad, self.model.hidden, output, start)
        else:
            output[:] = self._call_predict(ad)[start:]

    def _call_bid_ctr(
        self, click_value: float | np.ndarray, ad_indices: np.ndarray | None, start: int
    ) -> np.ndarray:
        capabilities = self.capabilities
        block = self._context.engine.block
        if capabilities.prepare_bid_ctr:
            if self._bid_ctr_function is None or ad_indices is not None:
                log = self._create_array_log(ad_indices)
                self._bid_ctr_function = self.invoker.call(
                    "model", capabilities.prepare_bid_ctr, log
                )
            values = click_value if isinstance(click_value, float) else click_value[start:]
            return self._bid_ctr_function(values, start)
        assert capabilities.bid_ctr is not None
        frame = block.frame.with_columns(click_value=pl.lit(click_value, pl.Float64))
        if ad_indices is not None:
            frame = frame.with_columns(ad=self._context.ads.labels.gather(ad_indices))
        result = self.invoker.call("model", capabilities.bid_ctr, frame)
        return self.invoker.validate_numbers("model", result, block.time, 1.0)[start:]

    def _create_array_log(self, ad_indices: np.ndarray | None) -> ArrayLog:
        ads = None if ad_indices is None else self._context.ads.create_column(ad_indices)
        return ArrayLog({}, self._context.engine.block.feature_table, ads=ads)

    def _call_predict(self, ad: str | None) -> np.ndarray:
        block = self._context.engine.block
        log: pl.DataFrame | ArrayLog
        if self.capabilities.accepts_array_log:
            ad_index = self._context.ads.get_index(ad)
            log = self._create_array_log(np.full(len(block), ad_index) if self._with_ad else None)
        elif self._with_ad:
            log = block.frame.with_columns(ad=pl.lit(get_ad_label(ad)))
        else:
            log = block.frame.clone()
        result = self.invoker.call("model", self.model.predict, cast(pl.DataFrame, log))
        return self.invoker.validate_numbers("model", result, block.time, 1.0)
