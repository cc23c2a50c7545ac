"""Bidding for a target cost per conversion."""

import copy

import numpy as np
import polars as pl

from rtbsim import models
from rtbsim._core.validation import validate_float
from rtbsim.columns import feature_names
from rtbsim.models.protocol import CTRModel, fit_model, get_model_capabilities, validate_model
from rtbsim.strategies.base import Strategy
from rtbsim.strategies.prediction_cache import PredictionCache
from rtbsim.strategies.requests import Requests


class TargetCPA(Strategy):
    """Bids `cpa` × pCVR per click, and learns pCVR from the bidder's clicks.

    Each click's exposure is the probability that its conversion would have been reported by now,
    under an exponential delay that is fitted jointly with the rate (Chapelle, 2014).

    cpa: the target cost of a conversion.
    prior: the initial pCVR. A smoothed conversion rate replaces it at the first retraining.
    model: predicts pCVR once the conversions reach its `min_clicks`. By default `models.CE()`.
    """

    per_click = True
    uses_weights = True

    def __init__(self, cpa: float, prior: float = 0.05, model: CTRModel | None = None) -> None:
        self.cpa = validate_float("TargetCPA's cpa", cpa)
        self.prior = validate_float("TargetCPA's prior", prior, 1e-9, 1)
        self.rate = self.prior
        self.model: CTRModel = models.CE() if model is None else copy.deepcopy(model)
        validate_model("TargetCPA's model", self.model)
        self.has_custom_model = model is not None
        self._is_fitted = False
        self._cache = PredictionCache()

    def bids(self, requests: Requests) -> np.ndarray | float:
        """Return `cpa` × pCVR for `requests`."""
        if not self._is_fitted:
            return self.cpa * self.rate
        return self.cpa * self._cache.get_predictions(
            requests, self.model, lambda batch: self.model.predict(batch.frame)
        )

    def learn(self, log: pl.DataFrame, time: float) -> None:
        """Estimate pCVR from the clicks in `log`, as reported at `time`."""
        clicks = log.filter(pl.col("click") == 1)
        if clicks.is_empty() or "conversion" not in clicks.columns:
            return
        clicks = clicks.with_columns(position=self._estimate_exposure(clicks, time))
        conversion_count = clicks["conversion"].dot(clicks["weight"]) or 0
        exposure = clicks["position"].dot(clicks["weight"]) or 0
        self.rate = min(1.0, (1 + conversion_count) / (1 / self.prior + exposure))
        if clicks["conversion"].sum() >= get_model_capabilities(self.model).min_clicks:
            features = [name for name in feature_names(clicks) if name != "ad"]
            rows = clicks.select(*features, "position", "weight", click="conversion")
            self.model = fit_model(self.model, rows)
            self._is_fitted = True
            self._cache.clear()

    def _estimate_exposure(self, clicks: pl.DataFrame, time: float) -> np.ndarray:
        """Return the probability that each click's conversion, if any, is reported by `time`."""
        from scipy.optimize import minimize

        age = np.maximum(time - clicks["time"].to_numpy(), 1e-3)
        weight = clicks["weight"].to_numpy()
        converted = clicks["conversion"].to_numpy() == 1
        delay = np.nan_to_num((clicks["conversion_time"] - clicks["time"]).to_numpy()[converted])

        def compute_loss(log_parameters: np.ndarray) -> float:
            rate, mean_delay = np.exp(log_parameters)
            censored = np.log1p(rate * np.expm1(-age[~converted] / mean_delay)) @ weight[~converted]
            observed = (np.log(rate / mean_delay) - delay / mean_delay) @ weight[converted]
            # With little data, rate and delay are identified only through the prior on the rate.
            return float(rate / self.prior - log_parameters[0] - censored - observed)

        initial = np.log([min(self.rate, 0.99), age.mean()])
        bounds = [(-21, -1e-6), (0, 20)]
        mean_delay = np.exp(minimize(compute_loss, initial, method="L-BFGS-B", bounds=bounds).x[1])
        return -np.expm1(-age / mean_delay)

    def __repr__(self) -> str:
        return f"TargetCPA({self.cpa:g})"
