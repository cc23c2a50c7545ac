"""Any scikit-learn-style classifier as a pCTR model."""

from typing import Self

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from rtbsim._core.validation import validate_float, validate_integer
from rtbsim.errors import InputError
from rtbsim.models import estimators
from rtbsim.models.encoding import Encoder, match_feature_types
from rtbsim.models.estimators import Estimator, FeatureMatrix
from rtbsim.models.objectives import compute_sigmoid
from rtbsim.models.training_data import Rows, assign_folds, select_training_rows

MAX_DENSE_COLUMNS = 500
MAX_BATCH_ENTRIES = 2**24  # of a dense matrix in `predict`
MAX_EM_ROUNDS = 4
# An estimator whose odds on its training rows are off by more than this factor is cross-validated.
MAX_IN_SAMPLE_CORRECTION = 1.25
CALIBRATION_FOLD_COUNT = 3
MIN_CALIBRATION_ROWS = 15  # of each class


class Classifier:
    """A pCTR model from a scikit-learn-style classifier.

    Each fit trains a copy, `fitted_estimator`, on standardised numbers and a column for each
    category and tag. Its odds are multiplied by `odds_factor`, so that predicted clicks equal
    observed clicks. Row weights are passed as `sample_weight`, or applied by resampling if `fit`
    has no such parameter.

    estimator: an unfitted object with `fit(X, y)` and `predict_proba(X)`.
    sparse: whether X is a CSR matrix. By default it is if X has over 500 columns and the estimator
        accepts sparse input.
    seed: seeds every `random_state` that is None.
    prior: the pCTR before any fit.
    min_clicks: a market does not fit on fewer clicks.
    """

    uses_weights = True

    def __init__(
        self,
        estimator: Estimator,
        *,
        sparse: bool | None = None,
        seed: int = 0,
        prior: float = 0.002,
        min_clicks: int = 20,
    ) -> None:
        estimators.validate_estimator(estimator)
        if not isinstance(sparse, bool | np.bool_ | None):
            raise InputError(f"sparse must be True, False or None, not {sparse!r}")
        if sparse and not estimators.accepts_sparse_input(estimator):
            raise InputError(f"sparse=True, but {type(estimator).__name__} requires dense input")
        self.estimator = estimator
        self.sparse = sparse
        self.prior = validate_float("prior", prior, 1e-12, 1 - 1e-12)
        self.min_clicks = validate_integer("min_clicks", min_clicks, 1)
        self.seed = validate_integer("seed", seed)
        self._base_seed = self.seed
        self.fitted_estimator: Estimator | None = None
        self.encoder: Encoder | None = None
        self.odds_factor = 1.0
        self.clicks = 0

    def __repr__(self) -> str:
        state = f", fitted on {self.clicks} clicks" if self.fitted else ""
        return f"Classifier({type(self.estimator).__name__}{state})"

    @property
    def fitted(self) -> bool:
        """Whether `fit` has succeeded."""
        return self.encoder is not None

    def reseed(self, seed: int) -> None:
        """Seed later fits with `seed`, combined with the constructor's. The last fit is kept."""
        self.seed = validate_integer("seed", seed) ^ self._base_seed

    def fit(self, log: pl.DataFrame) -> Self:
        """Learn click = position × pCTR from the won rows whose click is known.

        A row without a click is weighted by the probability that its ad was examined. That depends
        on the pCTR, so the fit is repeated (EM) until it converges; once at real click rates.
        """
        impressions, rows = select_training_rows(match_feature_types(log, self.encoder))
        encoder = Encoder.fit(impressions)
        estimator = None
        odds_factor = 1.0
        if rows.click.min() < 1:  # estimators refuse a single class
            with threadpool_limits(1):
                matrix = self._build_matrix(impressions, encoder)
                estimator, odds_factor = self._fit_calibrated(matrix, rows)
        self.fitted_estimator = estimator
        self.odds_factor = odds_factor
        self.encoder = encoder
        self.clicks = rows.clicks
        return self

    def predict(self, log: pl.DataFrame) -> np.ndarray:
        """Return the CTR at position effect 1 for each row of `log`."""
        if self.encoder is None or not log.height:
            return np.full(log.height, self.prior)
        if self.fitted_estimator is None:
            return np.ones(log.height)
        batch_size = log.height
        if not self._uses_sparse_matrix(self.encoder):
            batch_size = max(MAX_BATCH_ENTRIES // self.encoder.width, 1)
        matrices = (self._build_matrix(rows, self.encoder) for rows in log.iter_slices(batch_size))
        with threadpool_limits(1):
            batches = [
                estimators.predict_clicks(self.fitted_estimator, matrix) for matrix in matrices
            ]
        return _scale_odds(np.concatenate(batches), self.odds_factor)

    def _uses_sparse_matrix(self, encoder: Encoder) -> bool:
        if self.sparse is not None:
            return self.sparse
        is_wide = bool(encoder.categories) and encoder.width > MAX_DENSE_COLUMNS + 1
        return is_wide and estimators.accepts_sparse_input(self.estimator)

    def _build_matrix(self, log: pl.DataFrame, encoder: Encoder) -> FeatureMatrix:
        from scipy import sparse

        dense, categories = encoder.build_matrices(log)
        if encoder.width == 1:
            raise InputError("the log has no features for a classifier; use models.CE")
        if self._uses_sparse_matrix(encoder):
            blocks = [dense.T] if categories is None else [dense.T, categories]
            return sparse.hstack([sparse.csr_matrix(block) for block in blocks], format="csr")
        return np.hstack([dense.T] if categories is None else [dense.T, categories.toarray()])

    def _fit_calibrated(self, matrix: FeatureMatrix, rows: Rows) -> tuple[Estimator, float]:
        """Return a fitted copy of the estimator, and the factor that calibrates its odds."""
        examination = _compute_examination(
            compute_sigmoid(np.array(rows.base_logit)), rows.position
        )
        for _ in range(MAX_EM_ROUNDS):
            estimator, sampling_factor = self._fit_estimator(matrix, rows, examination)
            pctr = _scale_odds(estimators.predict_clicks(estimator, matrix), sampling_factor)
            correction = _solve_odds_factor(pctr, rows)
            previous = examination
            examination = _compute_examination(_scale_odds(pctr, correction), rows.position)
            if np.average(np.abs(examination / previous - 1), weights=rows.weight) < 0.01:
                break
        # Class weights and the like shift the odds of new rows and training rows differently.
        is_miscalibrated = max(correction, 1 / correction) > MAX_IN_SAMPLE_CORRECTION
        if is_miscalibrated and min(rows.clicks, len(rows) - rows.clicks) >= MIN_CALIBRATION_ROWS:
            pctr = self._predict_out_of_fold(matrix, rows, examination)
            correction = _solve_odds_factor(pctr, rows)
        return estimator, sampling_factor * correction

    def _predict_out_of_fold(
        self, matrix: FeatureMatrix, rows: Rows, examination: np.ndarray
    ) -> np.ndarray:
        folds = assign_folds(rows, CALIBRATION_FOLD_COUNT)
        pctr = np.zeros(len(rows))
        for fold in range(CALIBRATION_FOLD_COUNT):
            train = np.flatnonzero(folds != fold)
            test = np.flatnonzero(folds == fold)
            estimator, factor = self._fit_estimator(matrix[train], rows[train], examination[train])
            pctr[test] = _scale_odds(estimators.predict_clicks(estimator, matrix[test]), factor)
        return pctr

    def _fit_estimator(
        self, matrix: FeatureMatrix, rows: Rows, examination: np.ndarray
    ) -> tuple[Estimator, float]:
        class_weights = rows.weight * (1 - rows.click) * examination, rows.weight * rows.click
        return estimators.fit_copy(self.estimator, matrix, class_weights, self.seed)


def _compute_examination(pctr: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Return P(examined | no click), where `position` is P(examined)."""
    no_click = np.maximum(1 - pctr, 1e-9)
    return position * no_click / (1 - position + position * no_click)


def _scale_odds(probability: np.ndarray, factor: float) -> np.ndarray:
    return factor * probability / (1 - probability + factor * probability)


def _solve_odds_factor(pctr: np.ndarray, rows: Rows) -> float:
    """Return the factor on the odds of `pctr` that predicts the observed clicks; 1 if none does."""
    from scipy.optimize import brentq

    def compute_excess_clicks(log_factor: float) -> float:
        predicted = rows.position * _scale_odds(pctr, np.exp(log_factor))
        return float(rows.weight @ (predicted - rows.click))

    if not compute_excess_clicks(-20) < 0 < compute_excess_clicks(20):
        return 1.0
    return float(np.exp(brentq(compute_excess_clicks, -20, 20, xtol=1e-9)))
