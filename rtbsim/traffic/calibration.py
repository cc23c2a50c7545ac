"""The calibration of synthetic traffic to a bid log."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import expit

from rtbsim._core import randomness
from rtbsim.columns import feature_names
from rtbsim.models import CE
from rtbsim.models.censoring import read_numeric_column, read_weights
from rtbsim.models.training_data import find_labeled_rows
from rtbsim.traffic import imputation
from rtbsim.traffic.curve import Curve
from rtbsim.traffic.log_traffic import clip_floors, infer_pricing
from rtbsim.traffic.resampling import PriceStrata, RequestPool, WeightedGroups
from rtbsim.traffic.sampling import Log, sample_log
from rtbsim.traffic.volume import fit_volume
from rtbsim.traffic.world import SATURATED_LOGIT

_MAX_NUMERIC_COVARIATES = 14


@dataclass(frozen=True)
class TrafficCalibration:
    """The estimates from a log, named after the parameters of `FittedTraffic`."""

    requests_per_day: float
    curve: Curve
    ctr: float
    signal: float
    hidden: float
    pricing: str | None
    pool: RequestPool


def calibrate_traffic(log: Log) -> TrafficCalibration:
    """Estimate the volume, price distribution and click model of `log`."""
    log = clip_floors(log)
    rows = sample_log(log).filter(pl.col("weight") > 0)
    volume = fit_volume(log)
    weight = read_weights(rows)
    prices, expected_log_price = _fit_price_strata(rows)
    logit, price_slope, ctr = _fit_click_model(rows, prices.normal_scores)
    numeric_names = [name for name in feature_names(rows) if rows[name].dtype.is_numeric()]
    numeric_columns = [
        rows[name].cast(pl.Float64).to_numpy() for name in numeric_names[:_MAX_NUMERIC_COVARIATES]
    ]
    covariates, deviations = zip(
        *(
            _standardize_values(term, weight)
            for term in (logit, expected_log_price, *numeric_columns)
        ),
        strict=True,
    )
    hours = rows.with_columns(hour=volume.hour)["hour"].to_numpy()
    pool = RequestPool(
        # `request` gives the frame its length where the log has no features.
        features=rows.select("request", *feature_names(rows)),
        covariates=np.array(covariates, np.float32),
        weight=weight,
        hour_groups=WeightedGroups.from_rows(hours, weight, len(volume.curve.rates)),
        prices=prices,
        price_effect_sign=1.0 if price_slope >= 0 else -1.0,
    )
    return TrafficCalibration(
        requests_per_day=float(volume.requests_per_day),
        curve=volume.curve,
        ctr=ctr,
        signal=deviations[0],
        hidden=abs(price_slope),
        pricing=infer_pricing(log),
        pool=pool,
    )


def solve_pool_intercept(pool: RequestPool, ctr: float, signal: float, noise_std: float) -> float:
    """Return the intercept for which the mean CTR over `pool` is `ctr`.

    The logit adds `signal` times the first covariate, and normal noise of `noise_std`.
    """
    from scipy.optimize import brentq

    if ctr in (0, 1):
        return SATURATED_LOGIT if ctr else -SATURATED_LOGIT
    # Rounding to thousandths bounds the number of distinct values.
    values, value_indices = np.unique(pool.covariates[0].round(3), return_inverse=True)
    probabilities = np.bincount(value_indices, pool.weight) / pool.weight.sum()
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(32)
    logits = signal * values.astype(float)[:, None] + noise_std * nodes

    def compute_ctr_error(intercept: float) -> float:
        mean = probabilities @ expit(intercept + logits) @ node_weights / node_weights.sum()
        return float(mean) - ctr

    return brentq(compute_ctr_error, -700, 700)


def _fit_price_strata(rows: pl.DataFrame) -> tuple[PriceStrata, np.ndarray]:
    """Return the prices to beat, with censored ones imputed once, and their expected logs."""
    landscape, _ = imputation.fit_price_landscape(rows)
    uniforms = randomness.draw_uniforms(randomness.derive_key(0, "imputed price"), 0, len(rows))
    price = imputation.impute_prices(landscape, rows, uniforms)
    floor = read_numeric_column(rows, "floor", 0.0)
    expected_log_price = landscape.mean(rows)
    strata = PriceStrata.from_rows(price, floor, expected_log_price, read_weights(rows))
    return strata, expected_log_price


def _fit_click_model(rows: pl.DataFrame, scores: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Return the features' term of the logit, the slope on the price `scores`, and the mean CTR."""
    is_observed = find_labeled_rows(rows) & ~imputation.find_censored_rows(rows).price

    def add_scores(values: np.ndarray) -> pl.DataFrame:
        return rows.with_columns(pl.Series(imputation.PRICE_RESIDUAL, values))

    model = CE().fit(add_scores(np.where(is_observed, scores, np.nan)))
    logit_at_zero = model.compute_logits(add_scores(np.zeros(len(rows))))
    logit_at_one = model.compute_logits(add_scores(np.ones(len(rows))))
    # The model is calibrated for new rows, so on its own rows it underpredicts. It only relates
    # the unlabeled rows to the labeled ones, whose clicks set the level.
    pctr = model.predict(add_scores(scores))
    weight = read_weights(rows)
    labeled_weight = weight * find_labeled_rows(rows)
    observed_clicks = labeled_weight @ read_numeric_column(rows, "click", 0.0)
    predicted_clicks = labeled_weight @ (pctr * read_numeric_column(rows, "position", 1.0))
    ctr = min(np.average(pctr, weights=weight) * observed_clicks / predicted_clicks, 1.0)
    return logit_at_zero, float(logit_at_one[0] - logit_at_zero[0]), float(ctr)


def _standardize_values(values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, float]:
    """Return `values` with mean 0 and variance 1, and their standard deviation.

    NaN and constant values become 0.
    """
    is_finite = np.isfinite(values)
    mean = np.average(values[is_finite], weights=weight[is_finite]) if is_finite.any() else 0.0
    centered = np.where(is_finite, values - mean, 0.0)
    deviation = float(np.sqrt(np.average(centered**2, weights=weight)))
    if deviation > 1e-9 * abs(mean):
        return centered / deviation, deviation
    return 0 * centered, 0.0
