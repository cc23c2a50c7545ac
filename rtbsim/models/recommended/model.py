"""The pCTR model for a market whose structure is unknown."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import polars as pl

from rtbsim.columns import feature_names
from rtbsim.models.array_log import ArrayLog, Log
from rtbsim.models.control_function import BidCTRFunction
from rtbsim.models.encoding import Encoder, match_feature_types
from rtbsim.models.iv import IV
from rtbsim.models.linear import EU
from rtbsim.models.protocol import DEFAULT_MIN_CLICKS, DEFAULT_PRIOR, accepts_array_log
from rtbsim.models.recommended.loss_selection import is_misspecified_near_prices
from rtbsim.models.recommended.term_search import search_terms
from rtbsim.models.recommended.terms import TermSum, format_term
from rtbsim.models.training_data import select_training_rows

MIN_SHARED_CLICKS = 0.6
"""A fit repeats the tests unless its log shares this fraction of clicks with the tested one."""


class Recommended:
    """A logistic model with the nonlinear terms, correction and loss that the log supports.

    Score tests select interactions, hinges, steps and slopes by category. Their sum is a further
    feature of an `IV`, which corrects for selection where prices identify it. If it does not, and
    the fit is significantly wrong where bids meet prices, the model bids with an `EU`. If no test
    is significant, it equals `CE`. It requests no jitter.

    `predict` is the mean CTR of an ad shown at random, and `bid_ctr` is the CTR to bid on. `terms`,
    `corrected` and `loss` say what the last fit chose; `iv` and `eu` are the underlying models.

    prior: the pCTR before any fit.
    min_clicks: a market does not fit on fewer clicks.
    """

    uses_weights = True
    wants_jitter = False

    def __init__(
        self, *, prior: float = DEFAULT_PRIOR, min_clicks: int = DEFAULT_MIN_CLICKS
    ) -> None:
        self.iv = IV(prior=prior, min_clicks=min_clicks)
        self.eu: EU | None = None
        self._term_sum: TermSum | None = None
        self._tested_clicks = np.zeros(0)
        self._is_misspecified: bool | None = None

    def __repr__(self) -> str:
        choices = (
            f"fitted on {self.clicks} clicks: {len(self.terms)} terms, "
            f"corrected={self.corrected}, loss={self.loss!r}"
        )
        return f"{type(self).__name__}({choices if self.fitted else ''})"

    @property
    def prior(self) -> float:
        """The pCTR before any fit."""
        return self.iv.prior

    @property
    def min_clicks(self) -> int:
        """The minimum number of clicks on which a market fits the model."""
        return self.iv.min_clicks

    @property
    def clicks(self) -> int:
        """The number of clicks in the last fit."""
        return self.iv.clicks

    @property
    def fitted(self) -> bool:
        """Whether a fit has succeeded."""
        return self.iv.fitted

    @property
    def corrected(self) -> bool:
        """Whether the last fit was corrected for selection."""
        return self.iv.corrected

    @property
    def loss(self) -> str:
        """The loss behind `bid_ctr`: "CE" or "EU". That of `predict` is always cross entropy."""
        return "CE" if self.eu is None else "EU"

    @property
    def terms(self) -> pl.DataFrame:
        """Each nonlinear `term`, its `coefficient` and its `z_score`, most significant first.

        A coefficient is in logits, with each factor of the term standardised. A term that entered
        with a group was not tested by itself, and has a null `z_score`.
        """
        schema = {"term": pl.String, "coefficient": pl.Float64, "z_score": pl.Float64}
        if (term_sum := self._term_sum) is None:
            return pl.DataFrame(schema=schema)
        columns = [list(map(format_term, term_sum.terms)), term_sum.coefficients, term_sum.z_scores]
        frame = pl.DataFrame(dict(zip(schema, columns, strict=True)), schema).fill_nan(None)
        magnitudes = pl.col("z_score", "coefficient").abs()
        return frame.sort(magnitudes, descending=True, nulls_last=True, maintain_order=True)

    @accepts_array_log
    def fit(self, log: Log) -> Self:
        """Train on the bids of `log`, won or lost, starting from the last fit."""
        term_sum = self._term_sum
        log = match_feature_types(log, None if term_sum is None else term_sum.encoder)
        impressions, rows = select_training_rows(log)
        clicks = impressions[np.flatnonzero(rows.click > 0)]
        is_new_log = term_sum is None or not self._matches_tested_log(term_sum.encoder, clicks)
        if term_sum is None or is_new_log:
            term_sum = search_terms(impressions, rows, self.iv.chosen_penalty)
        log = term_sum.append_feature(log, is_training=True)
        self.iv = copy.copy(self.iv).fit(log)  # a fit that raises leaves `iv` and terms matched
        if is_new_log:
            self._term_sum = term_sum
            self._tested_clicks = _compute_fingerprints(term_sum.encoder, clicks)
            self._is_misspecified = None
        self._fit_profit_model(log)
        return self

    @accepts_array_log
    def predict(self, log: Log) -> np.ndarray:
        """Return the CTR at position effect 1 for each row of `log`."""
        return self.iv.predict(self._append_terms(log))

    @accepts_array_log
    def bid_ctr(self, log: Log) -> np.ndarray:
        """Return the most profitable second-price bid over `click_value`, for each row of `log`."""
        log = self._append_terms(log)
        return self.iv.bid_ctr(log) if self.eu is None else self.eu.predict(log)

    @accepts_array_log
    def prepare_bid_ctr(self, log: Log) -> BidCTRFunction:
        """Return `bid_ctr` of `log` as a function of the click value, valid until the next fit."""
        if self.eu is None:
            return self.iv.prepare_bid_ctr(self._append_terms(log))
        ctr = self.bid_ctr(log)
        return lambda _click_value, start: ctr[start:]

    def linear(self, names: Sequence[str], ad: str | None = None) -> np.ndarray | None:
        """Return `Linear.linear(names, ad)`, or None if the model has terms or categories."""
        return self.iv.linear(names, ad)

    def _append_terms(self, log: Log) -> Log:
        return log if self._term_sum is None else self._term_sum.append_feature(log)

    def _matches_tested_log(self, encoder: Encoder, clicks: Log) -> bool:
        """Return whether the rows `clicks` are mostly those last tested, with `encoder`."""
        names = clicks.feature_dtypes if isinstance(clicks, ArrayLog) else feature_names(clicks)
        if set(names) != {*encoder.numeric_features, *encoder.categories}:
            return False
        current, current_counts = np.unique(
            _compute_fingerprints(encoder, clicks), return_counts=True
        )
        tested_counts = np.searchsorted(self._tested_clicks, current, "right")
        tested_counts -= np.searchsorted(self._tested_clicks, current, "left")
        shared_count = np.minimum(current_counts, tested_counts).sum()
        return bool(shared_count >= MIN_SHARED_CLICKS * max(len(clicks), len(self._tested_clicks)))

    def _fit_profit_model(self, log: Log) -> None:
        """Fit `eu` if it is better, unless `iv` corrects: the test takes selection for misfit."""
        eu = self.eu
        self.eu = None
        if self.corrected:
            return
        if self._is_misspecified is None:
            self._is_misspecified = is_misspecified_near_prices(self.iv, log)
        if self._is_misspecified:
            self.eu = (eu or EU()).fit(log)


def _compute_fingerprints(encoder: Encoder, log: Log) -> np.ndarray:
    """Return a fixed random projection of the features of each row of `log`, sorted."""
    return np.sort(encoder.compute_predictor(log, np.random.default_rng(0).random(encoder.width)))
