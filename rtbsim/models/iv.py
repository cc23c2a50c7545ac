"""A pCTR model for markets in which rivals observe a factor that the bidder does not."""

from typing import Self

import numpy as np

from rtbsim._core.validation import validate_float
from rtbsim.errors import InputError
from rtbsim.models.array_log import Log
from rtbsim.models.censoring import read_flag_column, read_numeric_column
from rtbsim.models.control_function import BidCTRFunction, BidTable, compute_nonzero_probability
from rtbsim.models.design import Design
from rtbsim.models.encoding import Encoder, match_feature_types
from rtbsim.models.iv_correction import CorrectionData, LogSummary
from rtbsim.models.iv_specification import SpecificationTest
from rtbsim.models.iv_stages import fit_first_stage
from rtbsim.models.linear import Linear
from rtbsim.models.objectives import compute_sigmoid
from rtbsim.models.protocol import accepts_array_log
from rtbsim.models.slot_bidding import MIN_SHADING_CLICKS, SlotPolicy
from rtbsim.models.slots import MAX_SLOT_COUNT, SlotLog
from rtbsim.models.training_data import Rows, find_labeled_rows, select_training_rows

MIN_KAPPA = 0.01
"""A smaller κ is treated as 0."""
_MIN_BIDDING_KAPPA = 0.1
"""With a smaller κ and no shading, the best bids for several slots are close to those of CE."""


class IV(Linear):
    """A control function: log price = m(x) + spread·u, and the click is σ(θ·x + κu), u ~ N(0, 1).

    The first stage is a censored regression of the price. A second price reveals u to the winner.
    Otherwise the first stage is a probit on the log bid, which must vary at random (the instrument
    of Emori et al., AdKDD 2024), and the click is integrated over the u below the bid.

    `predict` is the mean CTR of an ad shown at random, and `bid_ctr` is the CTR to bid on.
    `strength` is the first stage's Wald statistic, comparable to a first-stage F. `kappa` is the
    estimate `raw_kappa`, shrunk according to its standard error `kappa_error`.
    `specification` tests that the logit is linear in u. As the evidence against that grows, the
    model moves to a spline in u, which is constant beyond the prices won.

    min_strength: the `strength` below which the model is `weak`, and equals CE.
    penalty, prior, min_clicks: as in `Linear`.
    """

    def __init__(
        self,
        *,
        penalty: float | None = None,
        min_strength: float = 30.0,
        prior: float = 0.002,
        min_clicks: int = 20,
    ) -> None:
        super().__init__(penalty=penalty, prior=prior, min_clicks=min_clicks)
        self.min_strength = validate_float("min_strength", min_strength, 1)
        self.strength = self.kappa = self.raw_kappa = 0.0
        self.kappa_error = np.inf
        self.spread = 1.0
        self.specification = SpecificationTest.create_untested("The model is not fitted.")
        self._price_coefficients = np.zeros(0)
        self._uncorrected_coefficients = np.zeros(0)
        self._click_coefficients = np.zeros(0)
        self._bid_table: BidTable | None = None
        self._slot_policy: SlotPolicy | None = None
        self._corrected_log: LogSummary | None = None
        self._observes_prices = False

    @property
    def wants_jitter(self) -> bool:
        """Whether bids must vary at random: true once a fit has found no second price."""
        return self.fitted and not self._observes_prices

    @property
    def weak(self) -> bool:
        """Whether `strength` is below `min_strength`."""
        return self.strength < self.min_strength

    @property
    def corrected(self) -> bool:
        """Whether `predict` or `bid_ctr` differs from the pCTR of CE."""
        return bool(self.kappa) or self._slot_policy is not None

    @property
    def reads_prices(self) -> bool:
        """True: the first stage is fitted to the prices and the bids."""
        return True

    @accepts_array_log
    def fit(self, log: Log) -> Self:
        """Fit the price to all bids of `log`, won or lost, and then the click to its wins.

        If `log` extends by under 40% the log on which the correction was last estimated from at
        least 100 clicks, only the click coefficients are updated.
        """
        log = match_feature_types(log, self.encoder)
        labeled_indices = np.flatnonzero(find_labeled_rows(log))
        impressions, rows = select_training_rows(log, indices=labeled_indices)
        encoder, design = Encoder.fit_design(impressions)
        is_warm_start = self._remap_coefficients(encoder)
        previous_theta = self.theta
        previous_uncorrected = self._uncorrected_coefficients
        self.theta = previous_uncorrected
        self._fit_batch(encoder, design, rows)
        self._uncorrected_coefficients = self.theta
        self.clicks = rows.clicks
        click_indices = labeled_indices.compress(rows.click > 0)
        corrected_log = self._corrected_log if is_warm_start else None
        if corrected_log and corrected_log.is_similar_to(log, click_indices):
            if self.kappa:
                change = self.theta - previous_uncorrected
                self.theta = previous_theta + change
                self._click_coefficients = self._click_coefficients + change
            return self
        self._corrected_log = None
        has_price = read_numeric_column(impressions, "price", np.nan) >= 0
        is_first_price = read_flag_column(impressions, "first_price", False)
        self._observes_prices = bool((has_price & ~is_first_price).any())
        self._fit_correction(log, labeled_indices, encoder, design, rows, is_warm_start)
        return self

    def partial_fit(self, log: Log, rate: float | None = None) -> Self:
        """Raise `InputError`: both stages need the whole `log`, so no `rate` applies."""
        raise InputError("IV has no per-row update, as its two stages need the whole log; use fit")

    @accepts_array_log
    def bid_ctr(self, log: Log) -> np.ndarray:
        """Return the CTR to bid on for each row of `log`, which needs a `click_value`.

        Under second prices, with any number of slots, it is the most profitable bid over
        `click_value`. Under first price it is the CTR of the impression that such a bid just wins.
        """
        if self._bid_table is None and self._slot_policy is None:
            return self.prepare_bid_ctr(log)(1.0, 0)
        click_value = read_numeric_column(log, "click_value", np.nan)
        if missing_count := np.count_nonzero(np.isnan(click_value)):
            raise InputError(
                f"bid_ctr needs a `click_value` for every row, but {missing_count} have none"
            )
        ctr = self.prepare_bid_ctr(log)(click_value, 0)
        if self.kappa <= 0 or "floor" not in log.columns:
            return ctr
        # A win costs at least the floor, and with a positive κ its CTR is at most the mean CTR.
        mean_ctr = self.predict(log)
        is_unprofitable = click_value * mean_ctr < read_numeric_column(log, "floor", 0.0)
        return np.where(is_unprofitable, np.minimum(ctr, mean_ctr), ctr)

    @accepts_array_log
    def prepare_bid_ctr(self, log: Log) -> BidCTRFunction:
        """Return `bid_ctr` of `log` as a function of the click value, valid until the next fit."""
        encoder = self.encoder
        if not self.corrected or encoder is None:
            ctr = self.predict(log)
        elif policy := self._slot_policy:
            theta = policy.combine_coefficients(self.theta, self._price_coefficients)
            return policy.prepare_bid_ctr(encoder.compute_predictor(log, theta))
        elif self._bid_table is None:
            ctr = compute_sigmoid(encoder.compute_predictor(log, self._uncorrected_coefficients))
        else:
            features = encoder.encode_log(log)
            return self._bid_table.prepare_bid_ctr(
                encoder.compute_predictor(features, self._click_coefficients),
                encoder.compute_predictor(features, self._price_coefficients),
            )
        return lambda _click_value, start: ctr[start:]

    def _remap_coefficients(self, encoder: Encoder) -> bool:
        """Move the last fit to the columns of `encoder`. Return whether it is a usable start."""
        previous = self.encoder
        if self.weak or previous is None or not encoder.has_same_features(previous):
            return False
        self.theta = encoder.remap_coefficients(self.theta, previous)
        self._uncorrected_coefficients = encoder.remap_coefficients(
            self._uncorrected_coefficients, previous
        )
        self._price_coefficients = encoder.remap_coefficients(self._price_coefficients, previous)
        if self.kappa:
            self._click_coefficients = encoder.remap_coefficients(
                self._click_coefficients, previous
            )
        self.encoder = encoder
        return True

    def _fit_correction(
        self,
        log: Log,
        labeled_indices: np.ndarray,
        encoder: Encoder,
        design: Design,
        rows: Rows,
        is_warm_start: bool,
    ) -> None:
        """Estimate both stages, and correct `theta`, which is the fit of CE on `design`."""
        price_start = (self._price_coefficients, self.spread) if is_warm_start else None
        has_click_start = is_warm_start and self.kappa
        click_start = (self._click_coefficients, self.kappa) if has_click_start else (self.theta, 0)
        self.strength = self.kappa = self.raw_kappa = 0.0
        self.kappa_error = np.inf
        self._bid_table = None
        self._slot_policy = None
        slots = SlotLog.from_log(log)
        bounds = slots.compute_entry_bounds()
        first_stage = fit_first_stage(log, bounds, encoder, price_start, self.min_strength)
        if first_stage:
            self.strength = first_stage.strength
            self._price_coefficients = first_stage.theta
            self.spread = first_stage.spread
        if self.weak or not first_stage:
            self._skip_test(
                f"strength={self.strength:.1f} is below min_strength={self.min_strength:g}"
            )
            return
        if (outcome_count := min(rows.clicks, len(rows) - rows.clicks)) < self.min_clicks:
            self._skip_test(
                f"{outcome_count} clicks or non-clicks are below min_clicks={self.min_clicks}"
            )
            return
        data = CorrectionData(
            log, labeled_indices, encoder, design, rows, slots, bounds, first_stage
        )
        self._correct_clicks(data, *click_start)
        changes_bids = rows.clicks > MIN_SHADING_CLICKS or abs(self.kappa) >= _MIN_BIDDING_KAPPA
        if changes_bids and 1 < len(slots.effects) <= MAX_SLOT_COUNT:
            self._slot_policy = data.fit_slot_policy(self.theta)
        self._corrected_log = LogSummary.from_log(log, labeled_indices.compress(rows.click > 0))

    def _correct_clicks(self, data: CorrectionData, theta: np.ndarray, kappa: float) -> None:
        """Estimate κ from the initial `theta` and `kappa`, test the model, and correct it."""
        penalties = data.design.build_penalties(self.chosen_penalty)
        estimate = data.second_stage.estimate_kappa(penalties, theta, kappa)
        self.raw_kappa = estimate.kappa
        self.kappa_error = estimate.standard_error
        probability = compute_nonzero_probability(estimate.kappa, estimate.standard_error)
        if abs(kappa := probability * estimate.kappa) < MIN_KAPPA:
            self._skip_test(
                f"raw_kappa={self.raw_kappa:.2f} ± {self.kappa_error:.2f} is not significant"
            )
            return
        self.kappa = kappa
        spline = data.fit_spline(estimate)
        self.specification = spline.evaluate_test(estimate.kappa)
        correction = data.fit_linear_correction(penalties, estimate, kappa)
        if weight := self.specification.fallback_weight:
            effect = probability * spline.compute_shrunk_effect()
            fallback = data.fit_spline_correction(penalties, correction.click_theta, effect)
            correction = correction.interpolate(fallback, weight)
        # A down-sampled log biases these fits as it does that of CE.
        correction.mean_theta[0] -= self._logit_bias
        correction.click_theta[0] -= self._logit_bias
        self.theta = correction.mean_theta
        self._click_coefficients = correction.click_theta
        if len(data.slots.effects) <= 1:
            self._bid_table = data.build_bid_table(correction)

    def _skip_test(self, cause: str) -> None:
        self.specification = SpecificationTest.create_untested(f"`predict` is CE's: {cause}.")
