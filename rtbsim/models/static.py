"""Models that do not learn. A market never refits them, and keeps no history for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from rtbsim._core.validation import set_frozen_fields, validate_float, validate_sequence
from rtbsim.columns import feature_names
from rtbsim.errors import InputError
from rtbsim.models.feature_types import convert_to_numeric


class StaticModel:
    """The base class of models that are never fitted."""

    learns = False

    def fit(self, log: pl.DataFrame) -> Self:
        """Ignore `log`, and return this model."""
        return self


def _read_column(log: pl.DataFrame, name: str, model_label: str) -> np.ndarray:
    if name not in log.columns:
        raise InputError(f"{model_label} reads the column {name!r}, which this log does not have")
    return convert_to_numeric(log[name]).cast(pl.Float64).to_numpy()


@dataclass(frozen=True)
class Constant(StaticModel):
    """The same pCTR for every request.

    p: the pCTR, from 0 to 1.
    """

    p: float

    def __post_init__(self) -> None:
        set_frozen_fields(self, p=validate_float("Constant's pCTR p", self.p, 0, 1))

    def predict(self, log: pl.DataFrame) -> np.ndarray:
        """Return `p` for each row of `log`."""
        return np.full(len(log), self.p)


@dataclass(frozen=True)
class Logged(StaticModel):
    """The pCTR recorded in the log's `pctr` column."""

    def predict(self, log: pl.DataFrame) -> np.ndarray:
        """Return the column `pctr` of `log`."""
        return _read_column(log, "pctr", "Logged()")


@dataclass(frozen=True)
class Oracle(StaticModel):
    """The true CTR before fatigue, which no real bidder has. Results label it as an oracle.

    hidden: whether the CTR includes the hidden factor. If False, it is the mean CTR given the
        features: the best that can be learnt from them, which only a market can compute.
    """

    hidden: bool = True

    def __post_init__(self) -> None:
        if self.hidden not in (True, False):
            raise InputError(f"hidden must be True or False, not {self.hidden!r}")

    def predict(self, log: pl.DataFrame) -> np.ndarray:
        """Return the column `true_ctr` of `log`."""
        if not self.hidden:
            raise InputError(
                "Oracle(hidden=False) predicts only in a market: a log's `true_ctr` includes the "
                "hidden factor. Use Oracle() to read that column"
            )
        return _read_column(log, "true_ctr", "Oracle()")


@dataclass(frozen=True)
class Logistic(StaticModel):
    """A logistic model with given coefficients.

    coefficients: the intercept, then a slope for each feature in the log's order.
    """

    coefficients: Sequence[float] | np.ndarray

    def __post_init__(self) -> None:
        values = validate_sequence("Logistic's coefficients", self.coefficients, 1)
        coefficients = (validate_float("a coefficient", value, -1e30, 1e30) for value in values)
        set_frozen_fields(self, coefficients=tuple(coefficients))

    def linear(self, names: Sequence[str], ad: str | None = None) -> np.ndarray:
        """Return `coefficients`, given one slope for each feature in `names`. `ad` is ignored."""
        if len(names) != len(self.coefficients) - 1:
            slope_count = len(self.coefficients) - 1
            raise InputError(
                f"Logistic has {slope_count} slopes, but there are {len(names)} features"
            )
        return np.array(self.coefficients)

    def predict(self, log: pl.DataFrame) -> np.ndarray:
        """Return the pCTR for each row of `log`."""
        names = [name for name in feature_names(log) if name != "ad"]
        intercept, *slopes = self.linear(names)
        logit = np.full(len(log), intercept)
        for name, slope in zip(names, slopes, strict=True):
            logit += slope * _read_column(log, name, "Logistic")
        return np.exp(-np.logaddexp(0, -logit))
