"""Selection of the rows of a log that a click model is trained on."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from rtbsim._core.numerics import F32
from rtbsim.errors import InputError
from rtbsim.models.array_log import ArrayLog, Log
from rtbsim.models.arrays import compute_dot
from rtbsim.models.censoring import read_flag_column, read_numeric_column, read_weights
from rtbsim.models.design import Design
from rtbsim.models.encoding import Encoder
from rtbsim.models.landscape import Landscape
from rtbsim.models.loss_kernels import DensityTable
from rtbsim.models.price_model import (
    LandscapeType,
    PriceModel,
    ScaledLandscape,
    fit_conditional_model,
    fit_marginal_model,
)


@dataclass(frozen=True)
class PriceStatistics:
    """A log's price statistics, computed on first use, since CE and SE need none.

    impressions: the rows of `log` that `scales` describes.
    landscape_type: whether the price distribution depends on the features.
    encoding: `Encoder.fit_design(impressions)`, if the caller has it.
    initial_model: an earlier fit, from which the fit of `model` starts.
    fixed_model: used as `model` instead of a fit.
    uses_all_rows: whether a conditional `model` is fitted to all of `log`, or to a sample.
    """

    log: Log
    impressions: Log
    landscape_type: LandscapeType
    encoding: tuple[Encoder, Design] | None = None
    initial_model: PriceModel | None = None
    fixed_model: PriceModel | None = None
    uses_all_rows: bool = False

    @cached_property
    def model(self) -> PriceModel:
        """The distribution of the log's prices."""
        if self.fixed_model is not None:
            return self.fixed_model
        if self.landscape_type == "marginal":
            return fit_marginal_model(self.log)
        encoder = Encoder.fit(self.impressions) if self.encoding is None else self.encoding[0]
        return fit_conditional_model(self.log, encoder, self.initial_model, self.uses_all_rows)

    @cached_property
    def scales(self) -> np.ndarray | None:
        """The price scale of each of `impressions`, or None if `model` is marginal."""
        if self.encoding is None or self.fixed_model is not None:
            return self.model.compute_scales(self.impressions)
        return self.model.compute_design_scales(self.encoding[1])

    @cached_property
    def density_table(self) -> DensityTable:
        """The density of the price divided by its scale, for the compiled losses."""
        return self.model.residual.build_density_table()

    @cached_property
    def cost_per_click(self) -> float:
        """The weighted cost of the labeled impressions, divided by their clicks."""
        if "price" not in self.log.columns:
            raise InputError("the log needs a `click_value` or a `price` column to value a click")
        weight = read_weights(self.log) * find_labeled_rows(self.log)
        if not (clicks := compute_dot(weight, read_numeric_column(self.log, "click", 0.0))):
            raise InputError("the log has no clicks, so no cost per click; set the model's `value`")
        price = read_numeric_column(self.log, "price", 0.0)
        return compute_dot(weight, price * read_numeric_column(self.log, "position", 1.0)) / clicks


@dataclass(frozen=True)
class Rows:
    """Impressions whose click is known, as passed to a loss. Indexing selects a batch.

    click: 1 or 0 for each row.
    weight: the number of requests that each row represents.
    position: the position effect of each row's slot.
    logged_click_value: each row's `click_value`, or NaN.
    prices: the statistics of the whole log, losses included.
    bid_scale: the factor on `click_value` under a budget.
    impression_indices: each row's index in `prices.impressions`. By default, all rows in order.
    """

    click: np.ndarray
    weight: np.ndarray
    position: np.ndarray
    logged_click_value: np.ndarray
    prices: PriceStatistics
    bid_scale: float = 1.0
    impression_indices: np.ndarray | None = None

    @cached_property
    def click_value(self) -> np.ndarray:
        """The value of a click on each row; where the log gives none, its cost per click."""
        value = self.logged_click_value
        missing = np.isnan(self.logged_click_value)
        if missing.any():
            value = np.where(missing, self.prices.cost_per_click, value)
        return self.bid_scale * value

    @cached_property
    def price_scale(self) -> np.ndarray | None:
        """The factor by which each row's features scale its price; None if they have no effect."""
        scales = self.prices.scales
        if scales is None or self.impression_indices is None:
            return scales
        return scales.take(self.impression_indices)

    @cached_property
    def landscape(self) -> Landscape | ScaledLandscape:
        """The distribution of each row's market price, fitted to the log's wins and losses."""
        residual = self.prices.model.residual
        if self.price_scale is None:
            return residual
        return ScaledLandscape(residual, self.price_scale.astype(float))

    @cached_property
    def clicks(self) -> int:
        """The number of rows with a click."""
        return int(np.count_nonzero(self.click > 0))

    @cached_property
    def kernel_inputs(self) -> np.ndarray:
        """`click`, `weight` and `position` as float32, and three vectors for a loss to fill."""
        inputs = np.empty((6, len(self)), F32)
        np.stack([self.click, self.weight, self.position], out=inputs[:3])
        inputs[3:] = 0
        return inputs

    @cached_property
    def click_weight(self) -> float:
        """The mean weight of a click: the factor by which weights overstate the sample size."""
        return float(compute_dot(self.weight, self.click) / self.click.sum())

    @property
    def is_down_sampled(self) -> bool:
        """Whether a row without a click outweighs a row with one, on average."""
        return bool(self.weight.mean() > 1.01 * self.click_weight)

    @property
    def base_logit(self) -> float:
        """The logit of the average CTR at position effect 1."""
        exposure = compute_dot(self.weight, self.position)
        rate = min(compute_dot(self.weight, self.click) / exposure, 1 - 1e-6)
        return float(np.log(rate / (1 - rate)))

    def __len__(self) -> int:
        return len(self.click)

    def __getitem__(self, index: np.ndarray | slice) -> Rows:
        names = ("click", "weight", "position", "logged_click_value")
        columns = {name: getattr(self, name)[index] for name in names}
        if self.impression_indices is not None:
            indices = self.impression_indices[index]
        elif isinstance(index, slice):
            indices = np.arange(*index.indices(len(self)))
        else:
            indices = np.flatnonzero(index) if index.dtype == bool else index
        return replace(self, impression_indices=indices, **columns)


def find_labeled_rows(log: Log) -> np.ndarray:
    """Return the mask of the won rows with a known click, and a positive weight and position."""
    if not isinstance(log, pl.DataFrame | ArrayLog):
        raise InputError(f"a log must be a polars DataFrame, not {type(log).__name__}")
    if "click" not in log.columns:
        raise InputError("the log has no `click` column to learn from")
    is_known = read_numeric_column(log, "click", np.nan, high=1.0) >= 0
    is_visible = read_numeric_column(log, "position", np.nan, high=1.0) != 0
    return is_known & is_visible & read_flag_column(log, "won", True) & (read_weights(log) > 0)


def select_training_rows[LogType: (pl.DataFrame, Log)](
    log: LogType,
    value: float | None = None,
    needs_clicks: bool = True,
    indices: np.ndarray | None = None,
    landscape: LandscapeType = "marginal",
) -> tuple[LogType, Rows]:
    """Return the labeled rows of `log`, as a log and as `Rows`.

    value: the click value of rows without a `click_value`.
    needs_clicks: whether to refuse a log without clicks.
    indices: the indices of `find_labeled_rows(log)`, if the caller has them.
    landscape: the type of `Rows.landscape`.
    """
    indices = np.flatnonzero(find_labeled_rows(log)) if indices is None else indices
    impressions = log if len(indices) == len(log) else log[indices]
    default_value = np.nan if value is None else value
    rows = Rows(
        click=read_numeric_column(impressions, "click", 0.0),
        weight=read_weights(impressions),
        position=read_numeric_column(impressions, "position", 1.0),
        logged_click_value=read_numeric_column(impressions, "click_value", default_value),
        prices=PriceStatistics(log, impressions, landscape),
    )
    if needs_clicks and not rows.clicks:
        raise InputError(
            f"the log has no clicks to learn from in {len(rows):,} impressions; use a longer one"
        )
    return impressions, rows


def refuse_unused_value(rows: Rows, value: float | None) -> None:
    """Refuse a model's `value` if each of `rows`, selected with it, has another `click_value`."""
    if value is None or not len(rows):
        return
    if not np.isclose(rows.logged_click_value, value, rtol=1e-6, atol=0).any():
        raise InputError(
            f"value={value!r} has no effect, because every row of the log has a `click_value`: "
            "remove the model's value (a market uses the bidder's), or drop that column"
        )


def assign_folds(rows: Rows, fold_count: int) -> np.ndarray:
    """Return a fixed random fold index for each row, stratified by click."""
    folds = np.zeros(len(rows), dtype=np.intp)
    rng = np.random.default_rng(0)
    for indices in (np.flatnonzero(rows.click > 0), np.flatnonzero(rows.click == 0)):
        folds[indices] = rng.permutation(len(indices)) % fold_count
    return folds


def select_validation_rows(rows: Rows, fraction: float = 0.25, seed: int = 0) -> np.ndarray:
    """Return a fixed random mask that selects `fraction` of the clicks and of the other rows."""
    mask = np.zeros(len(rows), dtype=bool)
    rng = np.random.default_rng(seed)
    for group in (np.flatnonzero(rows.click > 0), np.flatnonzero(rows.click == 0)):
        mask[rng.permutation(group)[: int(fraction * len(group))]] = True
    return mask
