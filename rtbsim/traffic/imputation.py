"""Imputation of the prices and clicks that a log censors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from rtbsim.models import CE, ConditionalLandscape
from rtbsim.models.censoring import read_flag_column, read_numeric_column, read_weights
from rtbsim.models.conditional_landscape import fit_censored_regression, require_price_bounds
from rtbsim.models.encoding import Encoder
from rtbsim.models.training_data import find_labeled_rows
from rtbsim.traffic.sampling import Log, get_role_expression
from rtbsim.units import BILLION, MAX_SCORE

PRICE_RESIDUAL = "#surprise"
"""The name of a feature of the click model: the standardized residual of the log price."""
_PRICE_PENALTY = 10.0
_MIN_IDENTIFICATION_STRENGTH = 30.0
_MAX_ABSOLUTE_RESIDUAL = 4.0


class CensoredRows(NamedTuple):
    """The masks of the rows whose price to beat, and of those whose click, is not in the log."""

    price: np.ndarray
    click: np.ndarray


def is_price_censored(log: Log) -> pl.Expr:
    """Return the predicate of the rows of `log` whose `price` is not the price to beat."""
    is_won = get_role_expression(log, "won", True)
    is_own_bid = get_role_expression(log, "first_price", False) & is_won
    return pl.col("price").is_null() | is_own_bid | get_role_expression(log, "explored", False)


def is_click_censored(log: Log) -> pl.Expr:
    """Return the predicate of the rows of `log` whose click was not observed."""
    return pl.col("click").is_null() | ~get_role_expression(log, "won", True)


def find_censored_rows(rows: pl.DataFrame) -> CensoredRows:
    """Evaluate both censoring predicates on `rows`."""
    masks = rows.select(price=is_price_censored(rows), click=is_click_censored(rows))
    return CensoredRows(masks["price"].to_numpy(), masks["click"].to_numpy())


def fit_price_landscape(log: pl.DataFrame) -> tuple[ConditionalLandscape, bool]:
    """Return the bid landscape of `log`, and whether the bids and prices identify its spread."""
    encoder, design = Encoder.fit_design(log)
    bounds = require_price_bounds(log)
    # The penalty and the strength must count a row as one observation, whatever its weight.
    bounds = bounds._replace(weight=bounds.weight / bounds.weight[bounds.weight > 0].mean())
    regression = fit_censored_regression(design, bounds, _PRICE_PENALTY)
    landscape = ConditionalLandscape(encoder, regression.theta, regression.spread)
    return landscape, regression.strength >= _MIN_IDENTIFICATION_STRENGTH


def impute_prices(
    landscape: ConditionalLandscape, rows: pl.DataFrame, uniforms: np.ndarray
) -> np.ndarray:
    """Return each price to beat: as logged, or drawn above a lost bid or below a winning one."""
    price = np.array(rows["price"].cast(pl.Float64))
    is_censored = find_censored_rows(rows).price
    if is_censored.any():
        rows = rows.filter(is_censored)
        bid = read_numeric_column(rows, "bid", 0.0)
        payment = read_numeric_column(rows, "price", 0.0)
        floor = read_numeric_column(rows, "floor", 0.0)
        is_ranked = ~read_flag_column(rows, "explored", False)
        is_won = read_flag_column(rows, "won", True)
        ceiling = np.where(payment > 0, payment, np.where(bid > 0, bid, MAX_SCORE))
        upper = np.where(is_ranked & is_won, np.maximum(ceiling - 1 / BILLION, floor), MAX_SCORE)
        lower = np.maximum(floor, bid * (is_ranked & ~is_won))
        price[is_censored] = landscape.sample(rows, lower, upper, uniforms[is_censored])
    return price


@dataclass
class Imputer:
    """Prices are log-normal given the features, and clicks logistic given features and price.

    Rivals who outbid the log's owner may have had information about the click. The click model
    therefore has the price's residual as a feature (a control function), and is fitted on the rows
    whose price was observed.

    is_identified: whether the log identifies the spread of prices.
    click_model: None if the log has no clicks.
    """

    landscape: ConditionalLandscape
    is_identified: bool
    click_model: CE | None = None
    conversion_rate: float = 0.0

    @classmethod
    def from_log(cls, log: pl.DataFrame) -> Imputer:
        """Fit the price and click models to `log`, accounting for its censoring."""
        imputer = cls(*fit_price_landscape(log))
        clicks = read_weights(log) * read_numeric_column(log, "click", 0.0) * find_labeled_rows(log)
        if clicks.any():
            observed_price = log.select(pl.when(~is_price_censored(log)).then("price")).to_series()
            imputer.click_model = CE().fit(imputer._add_residual(log, observed_price.to_numpy()))
            conversions = clicks @ read_numeric_column(log, "conversion", 0.0)
            imputer.conversion_rate = float(conversions / clicks.sum())
        return imputer

    def impute_rows(self, rows: pl.DataFrame, uniforms: np.ndarray) -> pl.DataFrame:
        """Return `rows` with censored prices drawn, and censored clicks as probabilities."""
        price = impute_prices(self.landscape, rows, uniforms)
        is_censored = find_censored_rows(rows).click
        click = np.array(rows["click"].cast(pl.Float64))
        click[is_censored] = 0.0
        if self.click_model and is_censored.any():
            censored_rows = self._add_residual(rows.filter(is_censored), price[is_censored])
            click[is_censored] = self.click_model.predict(censored_rows)
        columns = {"price": price, "click": click}
        if "conversion" in rows.columns:
            conversion = read_numeric_column(rows, "conversion", 0.0)
            columns["conversion"] = np.where(is_censored, self.conversion_rate, conversion)
        if "first_price" in rows.columns:  # the payment of a first-price win is its bid
            is_won = read_flag_column(rows, "won", True)
            is_own_bid = read_flag_column(rows, "first_price", False) & is_won
            bid = np.nan_to_num(read_numeric_column(rows, "bid", np.nan))
            columns["bid"] = np.where(is_own_bid, read_numeric_column(rows, "price", 0.0), bid)
        return rows.with_columns(pl.Series(name, values) for name, values in columns.items())

    def _add_residual(self, rows: pl.DataFrame, price: np.ndarray) -> pl.DataFrame:
        mean = self.landscape.mean(rows)
        residual = (np.log(np.maximum(price, 1 / BILLION)) - mean) / self.landscape.spread
        residual = np.clip(residual, -_MAX_ABSOLUTE_RESIDUAL, _MAX_ABSOLUTE_RESIDUAL)
        return rows.with_columns(pl.Series(PRICE_RESIDUAL, residual))
