"""Nonlinear terms: products of functions of the features, summed into one further feature."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from rtbsim._core.jit import compile_loop
from rtbsim._core.numerics import F32
from rtbsim.models.array_log import ArrayLog, Log
from rtbsim.models.arrays import CHUNK_SIZE
from rtbsim.models.categories import TAG_SEPARATOR
from rtbsim.models.category_index import CategoryIndex
from rtbsim.models.censoring import read_numeric_column
from rtbsim.models.encoding import Encoder, match_feature_types
from rtbsim.models.encoding_kernels import add_category_terms
from rtbsim.models.feature_types import NULL_CATEGORY
from rtbsim.models.training_data import find_labeled_rows

FEATURE_NAME = "sum of nonlinear terms"
MAX_FACTORS = 3
_NO_OFFSETS = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Factor:
    """(f(`feature`) − `center`) / `scale`, or 0 for a null number. `form` determines f.

    form: "linear" and "hinge" clip a number to `low` and `high`, so that no term extrapolates; a
        hinge's `low` is its knot. "step" indicates a number above `low`. "category" indicates the
        category or tag `category`.
    """

    feature: str
    form: Literal["linear", "hinge", "step", "category"]
    low: float = 0.0
    high: float = 0.0
    category: str = ""
    center: float = 0.0
    scale: float = 1.0

    def __str__(self) -> str:
        if self.form == "category":
            label = self.category.replace(TAG_SEPARATOR, "/").replace(NULL_CATEGORY, "null")
            return f"[{self.feature} = {label}]"
        if self.form == "step":
            return f"[{self.feature} > {self.low:.3g}]"
        return self.feature if self.form == "linear" else f"max({self.feature}, {self.low:.3g})"

    def fill_values(self, log: ArrayLog, crosses_tags: bool, out: np.ndarray) -> None:
        """Write the value for each row of `log`, a result of `Encoder.encode_log`, to `out`.

        crosses_tags: that of the encoder.
        """
        if self.form == "category":
            column = log.get_category(self.feature)
            offsets = _NO_OFFSETS if column.offsets is None else column.offsets
            lookup = _get_category_index(self.category, crosses_tags).get_lookup(column)
            out[:] = -self.center / self.scale
            add_category_terms(offsets, column.codes, lookup, np.array([1 / self.scale]), out)
        else:
            parameters = (self.low, self.high, self.center, 1 / self.scale)
            values = get_numeric_feature(log, self.feature)
            _fill_factor(values, self.form == "step", *parameters, out)


type Term = tuple[Factor, ...]
"""The product of up to `MAX_FACTORS` factors."""


@dataclass(frozen=True)
class TermSum:
    """The sum of `coefficients` × `terms`, which is one further feature of a linear model.

    encoder: the encoder of the log that it was fitted to.
    z_scores: the Wald statistic of each term, or NaN for one that entered with a group.
    optimism: by how much the sum on that log's clicks exceeds the sum expected on new clicks, in
        total. A model that ignored this would undo the shrinkage of `coefficients`.
    """

    encoder: Encoder
    terms: tuple[Term, ...]
    coefficients: np.ndarray
    z_scores: np.ndarray
    optimism: float

    def append_feature(self, log: Log, is_training: bool = False) -> Log:
        """Return `log` with the feature `FEATURE_NAME`, unless there are no `terms`.

        is_training: whether to subtract `optimism` from the clicks, in equal parts. Otherwise each
            row's value depends on its own features only.
        """
        log = match_feature_types(log, self.encoder)
        if not self.terms:
            return log
        encoded = self.encoder.encode_log(log)
        values = self._compute_values(encoded)
        if is_training:
            is_click = find_labeled_rows(log) & (read_numeric_column(log, "click", 0.0) > 0)
            values[is_click] -= F32(self.optimism / np.count_nonzero(is_click))
        if isinstance(log, pl.DataFrame):
            return log.with_columns(pl.Series(FEATURE_NAME, values))
        table = replace(
            encoded.features,
            dtypes={**encoded.features.dtypes, FEATURE_NAME: pl.Float32()},
            dense_names=(*encoded.features.dense_names, FEATURE_NAME),
            dense=np.vstack([encoded.features.dense, values]),
        )
        return replace(encoded, features=table)

    def _compute_values(self, log: ArrayLog) -> np.ndarray:
        factors, indices = _index_factors(self.terms)
        factor_values = np.empty((1 + len(factors), len(log)), F32)
        factor_values[0] = 1
        for factor, values in zip(factors, factor_values[1:], strict=True):
            factor.fill_values(log, self.encoder.crosses_tags, values)
        total = np.zeros(len(log), F32)
        _add_products(factor_values, indices, self.coefficients.astype(F32), total)
        return total


def format_term(term: Term) -> str:
    """Return `term` as text, such as "[site = a] * x0"."""
    return " * ".join(map(str, term))


def get_numeric_feature(log: ArrayLog, name: str) -> np.ndarray:
    """Return the feature `name` of `log`, which has a table of its own rows."""
    return log.features.dense[log.features.dense_names.index(name)]


@functools.lru_cache(maxsize=256)
def _index_factors(terms: tuple[Term, ...]) -> tuple[list[Factor], np.ndarray]:
    """Return the distinct factors, and those of each term as indices from 1, padded with 0."""
    factors = list(dict.fromkeys(factor for term in terms for factor in term))
    indices = np.zeros((len(terms), MAX_FACTORS), np.int64)
    for term, term_indices in zip(terms, indices, strict=True):
        term_indices[: len(term)] = [1 + factors.index(factor) for factor in term]
    return factors, indices


@functools.lru_cache(maxsize=1024)
def _get_category_index(category: str, crosses_tags: bool) -> CategoryIndex:
    """Cached, so that a market's vocabulary is searched once and not for each block."""
    return CategoryIndex(pl.Series([category]), crosses_tags)


@compile_loop
def _fill_factor(
    values: np.ndarray,
    is_step: bool,
    low: float,
    high: float,
    center: float,
    inverse_scale: float,
    out: np.ndarray,
) -> None:
    for i in range(len(out)):
        value = np.float64(values[i])
        transformed = np.float64(value > low) if is_step else min(max(value, low), high)
        out[i] = 0.0 if math.isnan(value) else (transformed - center) * inverse_scale


@compile_loop
def _add_products(
    factors: np.ndarray, indices: np.ndarray, coefficients: np.ndarray, out: np.ndarray
) -> None:
    """Add `coefficients[j]` × the product of the three rows `factors[indices[j]]` to `out`."""
    for start in range(0, len(out), CHUNK_SIZE):
        chunk = out[start : start + CHUNK_SIZE]
        for j in range(len(indices)):
            coefficient = coefficients[j]
            first = factors[indices[j, 0]][start:]
            second = factors[indices[j, 1]][start:]
            third = factors[indices[j, 2]][start:]
            for i in range(len(chunk)):
                chunk[i] += coefficient * first[i] * second[i] * third[i]
