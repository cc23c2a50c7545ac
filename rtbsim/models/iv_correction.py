"""The corrections that `IV` derives from its two stages: to the mean CTR, and to the bid."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from rtbsim._core.numerics import F32
from rtbsim.models.array_log import Log
from rtbsim.models.arrays import compute_dot
from rtbsim.models.censoring import Bounds, read_flag_column, read_numeric_column, read_weights
from rtbsim.models.control_function import (
    CONTROL_GRID,
    BidTable,
    compute_quadrature_nodes,
    find_max_residual,
    integrate_control,
)
from rtbsim.models.design import Design
from rtbsim.models.encoding import Encoder
from rtbsim.models.iv_specification import Spline, compute_expected_shift, fit_spline
from rtbsim.models.iv_stages import FirstStage, KappaEstimate, SecondStage, read_jitter, sample_rows
from rtbsim.models.objectives import compute_sigmoid
from rtbsim.models.slot_bidding import SlotPolicy, SlotRows, fit_slot_policy
from rtbsim.models.slots import SlotLog
from rtbsim.models.training_data import Rows

MAX_LOG_GROWTH = 1.4
"""The growth of a log's clicks or requests from which the correction is estimated again."""
_MIN_REUSED_CLICKS = 100
"""A correction from fewer clicks changes too fast to be reused."""
_MEAN_SAMPLE_SIZE = 20_000
_SLOT_SAMPLE_SIZE = 4_000
_Z_SCORE_GRID = np.linspace(-2, 1.5, 8)


@dataclass(frozen=True)
class LogSummary:
    """Identifies a log, so that a later fit can recognise a slightly longer one.

    click_checksum: a sum over the bids and prices of its `click_count` clicks.
    """

    request_count: float
    click_count: int
    click_checksum: float

    @classmethod
    def from_log(cls, log: Log, click_indices: np.ndarray) -> Self:
        """Summarise `log`, whose clicks are the rows `click_indices`."""
        clicks = log[click_indices]
        amount = read_numeric_column(clicks, "bid", 0.0) + read_numeric_column(clicks, "price", 0.0)
        checksum = compute_dot(amount, np.arange(1, len(clicks) + 1))
        return cls(float(read_weights(log).sum()), len(clicks), checksum)

    def is_similar_to(self, log: Log, click_indices: np.ndarray) -> bool:
        """Return whether `log` begins with the same clicks, and is under `MAX_LOG_GROWTH` as long.

        click_indices: the rows of `log` with a click.
        """
        if self.click_count < _MIN_REUSED_CLICKS:
            return False
        if not self.click_count <= len(click_indices) < MAX_LOG_GROWTH * self.click_count:
            return False
        prefix = self.from_log(log, click_indices[: self.click_count])
        has_grown_slightly = 1 < prefix.request_count / self.request_count < MAX_LOG_GROWTH
        return has_grown_slightly and prefix.click_checksum == self.click_checksum


class Correction(NamedTuple):
    """A click model, σ(`click_theta`·x + `effect`(u)), whose mean over u is σ(`mean_theta`·x).

    effect: on `CONTROL_GRID`, and constant beyond the prices won.
    """

    click_theta: np.ndarray
    mean_theta: np.ndarray
    effect: np.ndarray

    def interpolate(self, other: Correction, weight: float) -> Correction:
        """Return the model that is the fraction `weight` of the way to `other`."""
        pairs = zip(self, other, strict=True)
        return Correction(*(start + weight * (end - start) for start, end in pairs))


@dataclass(frozen=True)
class CorrectionData:
    """A log with its first stage.

    labeled_indices, design, rows: the wins of `log` on which the click is fitted.
    bounds: the entry bounds of `slots`, to which `first_stage` was fitted.
    """

    log: Log
    labeled_indices: np.ndarray
    encoder: Encoder
    design: Design
    rows: Rows
    slots: SlotLog
    bounds: Bounds
    first_stage: FirstStage

    @cached_property
    def second_stage(self) -> SecondStage:
        """The click model of the labeled wins."""
        residuals = self.first_stage.compute_residuals(
            self.design, self.labeled_indices, self.bounds
        )
        return SecondStage(self.design, self.rows, residuals)

    def fit_spline(self, estimate: KappaEstimate) -> Spline:
        """Return the alternative against which the linear model `estimate` is tested."""
        bid = self.slots.bid.take(self.labeled_indices)
        log_bid = np.log(np.maximum(bid, 1e-30).astype(F32))
        log_bid -= read_jitter(self.log).take(self.labeled_indices)
        stage = self.second_stage
        threshold = (log_bid - stage.residuals.mean_log_price) / self.first_stage.spread
        return fit_spline(stage, estimate, threshold)

    def fit_linear_correction(
        self, penalties: np.ndarray, estimate: KappaEstimate, kappa: float
    ) -> Correction:
        """Return the model in which a standard normal u adds `kappa` × u to the logit."""
        click_theta = self.second_stage.fit_given_kappa(penalties, estimate, kappa)
        logit = self.design.multiply(click_theta)
        # The mean over u is almost exactly logistic in the features, so `linear` can return it.
        grid = float(logit.mean()) + (float(logit.std()) + 0.01) * _Z_SCORE_GRID
        shift, _ = integrate_control(grid, kappa, compute_quadrature_nodes(grid + np.inf))
        centered_grid = grid - grid.mean()
        shift_slope = (centered_grid * shift).sum() / (centered_grid**2).sum()
        mean_theta = (1 + shift_slope) * click_theta
        mean_theta[0] += shift.mean() - shift_slope * grid.mean()
        return Correction(click_theta, mean_theta, kappa * self._capped_grid)

    def fit_spline_correction(
        self, penalties: np.ndarray, start: np.ndarray, effect: np.ndarray
    ) -> Correction:
        """Return the model in which u adds `effect`, held constant beyond the prices won.

        The mean CTR is over a sample of the log, so u is taken as normal only where it is censored.

        start: the initial click coefficients.
        """
        effect = np.interp(self._capped_grid, CONTROL_GRID, effect)
        stage = self.second_stage
        shift = compute_expected_shift(effect, stage.residuals)
        click_theta = stage.fit_given_shift(penalties, start, shift)
        indices = sample_rows(self.bounds.weight > 0, _MEAN_SAMPLE_SIZE)
        design = self.encoder.build_design(self.log[indices])
        residuals = self.first_stage.compute_residuals(design, indices, self.bounds)
        logit = design.multiply(click_theta)
        weight = self.bounds.weight.take(indices)
        ctr = compute_sigmoid(logit + compute_expected_shift(effect, residuals))
        click_count = compute_dot(weight, ctr)
        mean_shift = 0.0
        for _ in range(4):
            mean_shift += math.log(
                click_count / compute_dot(weight, compute_sigmoid(logit + mean_shift))
            )
        mean_theta = click_theta.copy()
        mean_theta[0] += mean_shift
        return Correction(click_theta, mean_theta, effect)

    def build_bid_table(self, correction: Correction) -> BidTable:
        """Return the best bids for one slot under `correction`."""
        logit = self.design.multiply(correction.click_theta)
        max_ctr = float(compute_sigmoid(np.array(logit.mean() + 3 * logit.std())))
        first_price = read_flag_column(self.log, "first_price", False).take(self.labeled_indices)
        is_first_price = bool(first_price.mean() > 0.5)
        spread = self.first_stage.spread
        return BidTable.from_effect(correction.effect, spread, max_ctr, is_first_price)

    def fit_slot_policy(self, theta: np.ndarray) -> SlotPolicy | None:
        """Return the best bids for several slots, given the coefficients `theta` of the pCTR."""
        indices = sample_rows(
            (self.slots.bounds.weight > 0) & (self.slots.bid > 0), _SLOT_SAMPLE_SIZE
        )
        if not len(indices):
            return None
        return fit_slot_policy(
            self._build_slot_rows(self.encoder.build_design(self.log[indices]), indices, theta),
            self._build_slot_rows(self.design, self.labeled_indices, theta),
            self.rows,
        )

    def _build_slot_rows(self, design: Design, indices: np.ndarray, theta: np.ndarray) -> SlotRows:
        mean_log_price = self.first_stage.predict_log_price(design, indices)
        columns = np.stack([design.dense[0], design.multiply(theta), mean_log_price])
        return SlotRows(self.slots.take(indices), Design(columns), self.first_stage.spread)

    @cached_property
    def _capped_grid(self) -> np.ndarray:
        """`CONTROL_GRID`, limited to the 99th percentile of u or its bound among the wins."""
        return np.minimum(CONTROL_GRID, find_max_residual(self.second_stage.residuals.values))
