"""Logistic pCTR models, which differ in their loss (Ren et al., CIKM 2016)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from rtbsim._core.validation import validate_float, validate_integer
from rtbsim.errors import InputError
from rtbsim.models import fitting, online
from rtbsim.models.array_log import Log, convert_to_frame
from rtbsim.models.budget import build_auction_rows, solve_bid_scale
from rtbsim.models.design import Design
from rtbsim.models.encoding import Encoder, match_feature_types
from rtbsim.models.objectives import (
    DEFAULT_LANDSCAPE,
    DEFAULT_MAX_NOISE,
    CrossEntropy,
    Loss,
    NormalizedObjective,
    Objective,
    SquaredError,
    compute_sigmoid,
    normalize_objective,
    resolve_objective,
    validate_landscape,
    validate_max_noise,
    validate_value,
)
from rtbsim.models.price_model import LandscapeType, PriceModel
from rtbsim.models.protocol import accepts_array_log
from rtbsim.models.seen_rows import SeenRows
from rtbsim.models.training_data import Rows, refuse_unused_value, select_training_rows


class Linear:
    """pCTR = σ(θ·x), minimising Σ weight × loss + (penalty/2)‖θ‖² on standardised features.

    loss: "CE", "SE", "EU", "RR" or a function `loss(pctr, rows)`. It is rescaled to the units of
        cross entropy.
    penalty: by default selected on validation rows, and again when the clicks double or halve.
    value: the click value of rows without a `click_value`; by default, the cost per click.
    landscape: the price distribution that the loss and `budget` use: "conditional" on each row's
        features, or "marginal", which is one for all rows, as in the paper.
    budget: the maximum spend on the log's auctions. `fit` then solves for `bid_scale` jointly.
    online: whether every `fit` after the first is one SGD pass over the rows not yet seen.
    max_noise: the maximum that the loss may add to the relative standard error of the mean pCTR,
        beyond which cross entropy is mixed in; None for no limit.
    prior: the pCTR before any fit.
    min_clicks: a market does not fit on fewer clicks.
    """

    uses_weights = True
    default_loss = "CE"

    def __init__(
        self,
        loss: str | Objective | Loss | None = None,
        *,
        penalty: float | None = None,
        value: float | None = None,
        landscape: LandscapeType = DEFAULT_LANDSCAPE,
        budget: float | None = None,
        online: bool = False,
        max_noise: float | None = DEFAULT_MAX_NOISE,
        prior: float = 0.002,
        min_clicks: int = 20,
    ) -> None:
        self.objective = resolve_objective(self.default_loss if loss is None else loss)
        self.penalty = None if penalty is None else validate_float("penalty", penalty, 1e-9)
        self.budget = None if budget is None else validate_float("budget", budget)
        if budget is None or value is None:
            self.value = validate_value(value, self.objective)
        else:  # the bid scale depends on it under any loss
            self.value = validate_float("value", value)
        self.landscape = validate_landscape(landscape, self.objective, budget is not None)
        self.max_noise = validate_max_noise(max_noise, self.objective)
        self.prior = validate_float("prior", prior, 1e-12, 1 - 1e-12)
        self.min_clicks = validate_integer("min_clicks", min_clicks, 1)
        if online not in (True, False):
            raise InputError(f"online must be True or False, not {online!r}")
        self.online = bool(online)
        if self.online and budget is not None:
            raise InputError(f"budget={budget!r} requires the batch fit, but online=True")
        self.encoder: Encoder | None = None
        self.theta = np.zeros(0)
        self.clicks = 0
        self.chosen_penalty = self.penalty or fitting.DEFAULT_PENALTY
        self.bid_scale = 1.0
        self._click_count_at_tuning = 0
        self._normalized_objective: Objective = CrossEntropy()
        self._price_model: PriceModel | None = None
        self._mean_click_value: float | None = None
        self._fisher_diagonal = np.zeros(0)
        self._seen_rows: SeenRows | None = None
        self._logit_bias = 0.0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({f'fitted on {self.clicks} clicks' if self.fitted else ''})"

    @property
    def fitted(self) -> bool:
        """Whether a fit has succeeded."""
        return self.encoder is not None

    @property
    def reads_prices(self) -> bool:
        """Whether `fit` reads more than the features, click, weight and position of the wins."""
        is_price_free = type(self.objective) in (CrossEntropy, SquaredError)
        return not is_price_free or self.online or self.budget is not None

    @property
    def ce_share(self) -> float:
        """The fraction of the last fit's loss that was cross entropy."""
        objective = self._normalized_objective
        return objective.ce_share if isinstance(objective, NormalizedObjective) else 1.0

    @accepts_array_log
    def fit(self, log: Log) -> Self:
        """Train on the won rows of `log` whose click is known, starting from the last fit."""
        log = match_feature_types(log, self.encoder)
        impressions, rows = select_training_rows(log, self.value, landscape=self.landscape)
        if not self.fitted:
            refuse_unused_value(rows, self.value)
        encoding = None if self.online and self.fitted else Encoder.fit_design(impressions)
        is_update = encoding is None or self._can_warm_start(encoding[0], rows)
        prices = replace(
            rows.prices,
            encoding=encoding,
            initial_model=self._price_model if is_update else None,
            uses_all_rows=self.budget is not None,
        )
        rows = replace(rows, prices=prices)
        if self.objective.needs_prices or self.budget is not None:
            self._store_price_statistics(rows)
        if encoding is None:
            self._learn_new_rows(impressions, rows)
        else:
            self._fit_batch(*encoding, rows)
            self._seen_rows = (
                SeenRows.from_log(convert_to_frame(impressions)) if self.online else None
            )
            self.clicks = rows.clicks
        return self

    def partial_fit(self, log: Log, rate: float | None = None) -> Self:
        """Take one SGD step for each row of `log`, in order. The rows need not hold a click.

        The landscape and the default click value are those of the first call or the last `fit`.

        rate: a fixed learning rate. By default each coefficient's rate decays with its information.
        """
        rate = None if rate is None else validate_float("rate", rate, 1e-300)
        value = self._mean_click_value if self.value is None else self.value
        impressions, rows = select_training_rows(
            log, value, needs_clicks=False, landscape=self.landscape
        )
        if not self.fitted:
            refuse_unused_value(rows, self.value)
            if self.budget is not None:
                raise InputError(f"budget={self.budget!r} needs a call of fit before partial_fit")
        if len(rows):
            rows = replace(rows, prices=replace(rows.prices, fixed_model=self._price_model))
            if self.objective.needs_prices and self._price_model is None:
                self._store_price_statistics(rows)
            self._run_sgd(impressions, rows, rate)
            self.clicks += rows.clicks
        return self

    @accepts_array_log
    def predict(self, log: Log) -> np.ndarray:
        """Return the CTR at position effect 1 for each row of `log`."""
        if self.encoder is None:
            return np.full(len(log), self.prior)
        return compute_sigmoid(self.compute_logits(log))

    @accepts_array_log
    def compute_logits(self, log: Log) -> np.ndarray:
        """Return the logit of `predict` for each row of `log`."""
        if self.encoder is None:
            return np.full(len(log), np.log(self.prior / (1 - self.prior)))
        return self.encoder.compute_predictor(log, self.theta)

    def linear(self, names: Sequence[str], ad: str | None = None) -> np.ndarray | None:
        """Return the intercept and slopes whose sigmoid is `predict`; None if there are categories.

        names: the features to return a slope for, in their raw units.
        ad: the value of the feature `ad`, if the model has it.
        """
        if self.encoder is None:
            return np.append(np.log(self.prior / (1 - self.prior)), np.zeros(len(names)))
        return self.encoder.compute_raw_coefficients(self.theta, list(names), ad)

    def _store_price_statistics(self, rows: Rows) -> None:
        self._price_model = rows.prices.model
        self._mean_click_value = float(rows.click_value.mean())

    def _can_warm_start(self, encoder: Encoder, rows: Rows) -> bool:
        """Return whether the last fit had the features of `encoder`, and a similar click count."""
        if self.encoder is None or not encoder.has_same_features(self.encoder):
            return False
        return self._click_count_at_tuning / 2 < rows.clicks < 2 * self._click_count_at_tuning

    def _fit_batch(self, encoder: Encoder, design: Design, rows: Rows) -> None:
        is_warm_start = self._can_warm_start(encoder, rows)
        previous_encoder = self.encoder
        self.encoder = None  # stays unfitted if a user's loss raises
        if is_warm_start and previous_encoder is not None:
            self.theta = encoder.remap_coefficients(self.theta, previous_encoder)
        else:
            # The other losses are not convex, and stall unless the bids start near the prices.
            self.theta = np.append(rows.base_logit, np.zeros(encoder.width - 1))
            self.chosen_penalty = self.penalty or fitting.DEFAULT_PENALTY
            self._click_count_at_tuning = rows.clicks
            self._minimize_objective(CrossEntropy(), design, rows, tune=True)
        if self.budget is not None:
            self._fit_under_budget(encoder, design, rows, self.budget, tune=not is_warm_start)
        elif is_warm_start or not isinstance(self.objective, CrossEntropy):
            self._minimize_objective(self.objective, design, rows, tune=not is_warm_start)
        self.encoder = encoder

    def _minimize_objective(
        self, objective: Objective, design: Design, rows: Rows, tune: bool
    ) -> None:
        if not isinstance(objective, CrossEntropy):
            logit = design.multiply(self.theta)
            objective = normalize_objective(objective, logit, rows, self.max_noise, design)
        self._normalized_objective = objective
        if tune and self.penalty is None:
            self.chosen_penalty = fitting.select_penalty(
                objective, design, rows, self.theta, self.chosen_penalty
            )
        penalties = design.build_penalties(self.chosen_penalty)
        self.theta, system = fitting.fit_coefficients(
            objective, design, rows, penalties, self.theta
        )
        self._fisher_diagonal = system.fisher_diagonal.copy()
        if isinstance(objective, CrossEntropy) and self.penalty is None:
            if tune:
                self._logit_bias = fitting.estimate_logit_bias(
                    design, rows, self.theta, self.chosen_penalty
                )
            self.theta[0] -= self._logit_bias

    def _fit_under_budget(
        self, encoder: Encoder, design: Design, rows: Rows, budget: float, tune: bool
    ) -> None:
        """Alternate θ and the bid scale φ on the Lagrangian, in which the click value is φ·v."""
        auctions = rows
        auction_design = design
        if rows.price_scale is not None and len(rows) < len(rows.prices.log):
            # The wins have lower price scales than the other auctions, so are a biased sample.
            auctions = build_auction_rows(rows)
            auction_design = encoder.build_design(rows.prices.log)

        def solve_current_scale() -> float:
            pctr = compute_sigmoid(auction_design.multiply(self.theta))
            return solve_bid_scale(pctr, auctions, budget)

        self.bid_scale = solve_current_scale()
        for iteration in range(20):
            previous_scale = self.bid_scale
            self._minimize_objective(
                self.objective,
                design,
                replace(rows, bid_scale=previous_scale),
                tune and not iteration,
            )
            self.bid_scale = solve_current_scale()
            if abs(self.bid_scale - previous_scale) <= 0.002 * previous_scale:
                break

    def _learn_new_rows(self, impressions: Log, rows: Rows) -> None:
        """Run SGD on the rows that the last `fit` did not see, in request order."""
        if not isinstance(self.objective, CrossEntropy):
            logit = self.compute_logits(impressions)
            self._normalized_objective = normalize_objective(
                self.objective, logit, rows, self.max_noise
            )
        seen_rows = SeenRows.from_log(convert_to_frame(impressions))
        indices = seen_rows.find_new_rows(self._seen_rows)
        self._run_sgd(impressions[indices], rows[indices], None)
        self._seen_rows = seen_rows
        self.clicks += rows[indices].clicks

    def _run_sgd(self, impressions: Log, rows: Rows, rate: float | None) -> None:
        if self.encoder is None:
            encoder = Encoder.fit(impressions)
            start = rows.base_logit if rows.clicks else np.log(self.prior / (1 - self.prior))
            theta = np.append(start, np.zeros(encoder.width - 1))
            fisher_diagonal = np.zeros(encoder.width)
            self._normalized_objective = normalize_objective(
                self.objective, np.full(len(rows), start), rows, None
            )
        else:
            encoder = self.encoder.add_categories(impressions)
            theta, fisher_diagonal = (
                encoder.remap_coefficients(values, self.encoder)
                for values in (self.theta, self._fisher_diagonal)
            )
        rows = replace(rows, bid_scale=self.bid_scale)
        online.run_sgd_pass(
            self._normalized_objective,
            encoder,
            impressions,
            rows,
            theta,
            fisher_diagonal,
            self.chosen_penalty,
            rate,
        )
        self.encoder = encoder
        self.theta = theta
        self._fisher_diagonal = fisher_diagonal


class CE(Linear):
    """Logistic regression with cross entropy: the standard pCTR model.

    The parameters are those of `Linear`.
    """


class SE(Linear):
    """Logistic regression with squared error.

    The parameters are those of `Linear`.
    """

    default_loss = "SE"


class EU(Linear):
    """Maximises the expected profit of bidding value × pCTR.

    The parameters are those of `Linear`.
    """

    default_loss = "EU"


class RR(Linear):
    """Maximises the return on the amount that a bid risks.

    The parameters are those of `Linear`.
    """

    default_loss = "RR"
