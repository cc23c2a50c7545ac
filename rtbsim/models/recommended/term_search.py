"""The selection and the fit of nonlinear terms for a logistic model.

A term that is significant by itself enters by forward selection. A group of terms that is only
significant together enters whole, under a ridge penalty that is estimated from its scores.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from rtbsim._core.numerics import F32
from rtbsim.models import fitting
from rtbsim.models.array_log import ArrayLog, Log
from rtbsim.models.arrays import compute_dot, take_columns
from rtbsim.models.design import Design
from rtbsim.models.encoding import Encoder
from rtbsim.models.objectives import CrossEntropy
from rtbsim.models.recommended.factors import (
    TermColumns,
    list_category_factors,
    list_numeric_factors,
    refine_step,
    standardize_factors,
)
from rtbsim.models.recommended.score_tests import Residuals, sample_rows
from rtbsim.models.recommended.terms import MAX_FACTORS, Factor, Term, TermSum
from rtbsim.models.training_data import Rows

MIN_CLICKS = 100
MAX_NUMERIC_FEATURES = 16
MAX_SINGLE_TERMS = 24
MAX_GROUPED_TERMS = 160
_MAX_ROUNDS = 6
_CANDIDATES_PER_FAMILY = 6
_MIN_GROUP_SIZE = 3
_SELECTION_BIAS = 2.0
"""The part of a selected term's χ² that is attributed to noise, and removed by shrinkage."""


class _Candidate(NamedTuple):
    """A `term`, its `values`, its `family`, its ridge `penalty` and, if single, its `z_score`."""

    term: Term
    values: np.ndarray
    family: str
    family_size: int
    penalty: float = 1.0
    z_score: float = math.nan


def search_terms(impressions: Log, rows: Rows, penalty: float) -> TermSum:
    """Return the terms that a logistic model of `rows` significantly lacks, and their fit.

    impressions: the log of `rows`.
    penalty: the ridge penalty of that model's coefficients.
    """
    if rows.clicks < MIN_CLICKS or rows.clicks > len(rows) - MIN_CLICKS:
        return TermSum(Encoder.fit(impressions), (), np.zeros(0), np.zeros(0), 0.0)
    encoder, design = Encoder.fit_design(impressions)
    start = np.append(rows.base_logit, np.zeros(design.width - 1))
    theta, system = fitting.fit_coefficients(
        CrossEntropy(), design, rows, design.build_penalties(penalty), start, tolerance=1.0
    )
    logit = design.multiply(theta)
    indices, sample = sample_rows(rows, logit)
    log = encoder.encode_log(impressions[indices])
    columns = _select_dense_columns(theta[: len(design.dense)])
    search = _Search(take_columns(design.dense, indices)[columns], logit[indices], sample)
    factors = list_category_factors(encoder, system.fisher_diagonal / rows.click_weight)
    for column in columns[1:]:
        factors += list_numeric_factors(log, encoder, column - 1)
    factor_columns = {
        form: standardize_factors(
            [factor for factor in factors if factor.form == form],
            log,
            encoder.crosses_tags,
            search.residuals.curvature,
        )
        for form in ("linear", "hinge", "step", "category")
    }
    search.add_single_terms(factor_columns, log)
    search.prune_terms()
    search.add_groups(factor_columns)
    return search.build_term_sum(encoder)


def compute_threshold(family_size: int, selected_count: int, click_count: int) -> float:
    """Return the χ² that a single term must exceed to enter.

    The best of `family_size` null candidates has a χ² near 2·log(`family_size`). As in control of
    the false discovery rate, the threshold falls with the family's `selected_count`. A false term
    adds about χ²/`click_count` to the variance of the logit, so few clicks need a wider margin.
    """
    multiplicity = max(family_size / (1 + selected_count), 4)
    return 2 * math.log(multiplicity) + 4 + 1000 / click_count


def estimate_group_penalty(statistics: np.ndarray, variances: np.ndarray) -> float:
    """Return the reciprocal variance of a group's coefficients, or infinity if it may be 0.

    statistics: the χ² of each term. With that variance τ², its mean is 1 + τ² × its `variances`.
    """
    excess = float(statistics.sum()) - len(statistics)
    if len(statistics) < _MIN_GROUP_SIZE or excess < 2 + 2 * math.sqrt(2 * len(statistics)):
        return math.inf
    return float(variances.sum()) / excess


class _Search:
    """Adds terms to a fit whose logit on `rows` is `offset`.

    base: the columns that are refitted with the terms. Other coefficients stay fixed.
    """

    def __init__(self, base: np.ndarray, offset: np.ndarray, rows: Rows) -> None:
        self._selected: list[_Candidate] = []
        self._base = base
        self._offset = offset
        self._rows = rows
        self._theta = np.zeros(len(base))
        self._refit()

    def add_single_terms(self, factors: dict[str, TermColumns], log: ArrayLog) -> None:
        """Add products of `factors`, given by form, in rounds of tests and a refit.

        log: the features of the rows.
        """
        for _ in range(_MAX_ROUNDS):
            if not (added := self._select_candidates(self._screen_families(factors))):
                return
            self._selected += added
            self._refit()
            added_factors = dict.fromkeys(factor for item in added for factor in item.term)
            for step in [factor for factor in added_factors if factor.form == "step"]:
                self._move_knot(step, factors["step"], log)

    def prune_terms(self) -> None:
        """Remove the terms that later ones made redundant, and set the others' penalties."""
        while self._selected:
            coefficients, variances = self._get_term_estimates()
            statistics = coefficients**2 / variances
            weakest = int(np.argmin(statistics))
            if statistics[weakest] > 3 * _SELECTION_BIAS:
                penalties = _SELECTION_BIAS / (statistics - _SELECTION_BIAS) / variances
                z_scores = coefficients / np.sqrt(variances)
                self._selected = [
                    item._replace(penalty=penalties[index], z_score=z_scores[index])
                    for index, item in enumerate(self._selected)
                ]
                return
            del self._selected[weakest]
            self._theta = np.delete(self._theta, len(self._base) + weakest)
            self._refit()

    def add_groups(self, factors: dict[str, TermColumns]) -> None:
        """Add the significant groups: products of two numbers, and each feature's own slopes."""
        linear = factors["linear"]
        categories = factors["category"]
        groups = [(linear, linear)]
        for name in dict.fromkeys(term[0].feature for term in categories.terms):
            indices = [j for j, term in enumerate(categories.terms) if term[0].feature == name]
            terms = [categories.terms[j] for j in indices]
            groups.append((TermColumns(terms, categories.values[indices]), linear))
        known_terms = {item.term for item in self._selected}
        added: list[_Candidate] = []
        for left, right in groups:
            statistics, variances = self.residuals.screen_products(left.values, right.values)
            is_new = np.array([a + b not in known_terms for a in left.terms for b in right.terms])
            is_new = is_new.astype(bool).reshape(statistics.shape)
            is_new = np.triu(is_new) if left is right else is_new
            penalty = estimate_group_penalty(statistics[is_new], variances[is_new])
            if penalty < math.inf and len(added) + is_new.sum() <= MAX_GROUPED_TERMS:
                added += [
                    _multiply_columns(left, j, right, k, "group", 0)._replace(penalty=penalty)
                    for j, k in np.argwhere(is_new).tolist()
                ]
        self._selected += added
        if self._selected:
            self._refit()

    def build_term_sum(self, encoder: Encoder) -> TermSum:
        """Return the selected terms with their coefficients."""
        coefficients = self._theta[len(self._base) :]
        penalties = np.array([item.penalty for item in self._selected])
        z_scores = np.array([item.z_score for item in self._selected])
        # At the penalised optimum, this is the score of a common factor on all coefficients.
        optimism = compute_dot(penalties, coefficients**2)
        terms = tuple(item.term for item in self._selected)
        return TermSum(encoder, terms, coefficients, z_scores, optimism)

    def _move_knot(self, step: Factor, steps: TermColumns, log: ArrayLog) -> None:
        """Replace `step` by one with the best knot, in the selected terms and in `steps`."""
        index = steps.terms.index((step,))
        values = steps.values[index]
        cofactors = {
            term_index: np.divide(item.values, values, out=np.zeros_like(values), where=values != 0)
            for term_index, item in enumerate(self._selected)
            if step in item.term
        }
        coefficients = self._theta[len(self._base) :]
        slope = np.sum([coefficients[key] * cofactor for key, cofactor in cofactors.items()], 0)
        logit = self._offset + self._design.multiply(self._theta)
        refined = refine_step(step, log, self._rows, logit, slope)
        steps.terms[index] = (refined,)
        refined.fill_values(log, False, values)
        for term_index, cofactor in cofactors.items():
            item = self._selected[term_index]
            term = tuple(refined if factor == step else factor for factor in item.term)
            self._selected[term_index] = item._replace(term=term, values=cofactor * values)
        self._refit()

    def _get_term_estimates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the terms' coefficients, and their variances."""
        columns = range(len(self._base), len(self._theta))
        variances = [self._system.compute_inverse_column(index)[index] for index in columns]
        return self._theta[len(self._base) :], np.array(variances)

    def _refit(self) -> None:
        self._design = Design(np.vstack([self._base, *(item.values for item in self._selected)]))
        penalties = self._design.build_penalties(1.0)
        penalties[len(self._base) :] = [item.penalty for item in self._selected]
        start = np.append(self._theta, np.zeros(len(penalties) - len(self._theta)))
        self._theta, self._system = fitting.fit_coefficients(
            CrossEntropy(), self._design, self._rows, penalties, start, self._offset, tolerance=1.0
        )
        logit = self._offset + self._design.multiply(self._theta)
        self.residuals = Residuals.from_logits(logit, self._rows)

    def _screen_families(self, factors: dict[str, TermColumns]) -> list[_Candidate]:
        """Return the best few candidates of each family, by their approximate statistics."""
        constant = TermColumns([()], self._base[:1])
        products = [item for item in self._selected if 1 < len(item.term) < MAX_FACTORS]
        parents = TermColumns(
            [item.term for item in products],
            np.array([item.values for item in products], F32).reshape(-1, len(self._rows)),
        )
        families = {
            "hinge": (constant, factors["hinge"]),
            "step": (constant, factors["step"]),
            "product": (factors["linear"], factors["linear"]),
            "slope by range": (factors["linear"], factors["step"]),
            "slope by category": (factors["category"], factors["linear"]),
            "category pair": (factors["category"], factors["category"]),
            "third factor": (parents, factors["linear"]),
        }
        candidates = []
        for family, (left, right) in families.items():
            statistics, _ = self.residuals.screen_products(left.values, right.values)
            if left is right:  # the square of an indicator is no new column
                statistics = np.triu(statistics, k=int(family == "category pair"))
            size = int(np.count_nonzero(statistics))
            order = np.argsort(-statistics, axis=None, kind="stable")
            for flat_index in order[: min(size, _CANDIDATES_PER_FAMILY)].tolist():
                j, k = divmod(flat_index, len(right.terms))
                candidates.append(_multiply_columns(left, j, right, k, family, size))
        return candidates

    def _select_candidates(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """Return those of `candidates` that are significant, each given the ones before it."""
        width = self._design.width
        columns = np.vstack([self._design.dense, *(item.values for item in candidates)])
        self.residuals.project_out(columns, width)
        columns = columns[width:]
        added: list[_Candidate] = []
        min_statistic = 0.0
        while candidates and len(self._selected) + len(added) < MAX_SINGLE_TERMS:
            counts = Counter(item.family for item in self._selected + added)
            thresholds = [
                compute_threshold(item.family_size, counts[item.family], self._rows.clicks)
                for item in candidates
            ]
            statistics = self.residuals.compute_statistics(columns)
            best = int(np.argmax(statistics - thresholds))
            if statistics[best] < max(thresholds[best], min_statistic):
                break
            # Beside a large omitted term the tests are inexact, so weak ones wait for the refit.
            min_statistic = max(min_statistic, statistics[best] / 8)
            columns[[0, best]] = columns[[best, 0]]
            self.residuals.project_out(columns, 1)
            added.append(candidates[best])
            candidates[best] = candidates[0]
            candidates = candidates[1:]
            columns = columns[1:]
        return added


def _select_dense_columns(theta: np.ndarray) -> np.ndarray:
    """Return the indices of the intercept and of the largest slopes in `theta`, in order."""
    largest = np.argsort(-np.abs(theta[1:]), kind="stable")[:MAX_NUMERIC_FEATURES]
    return np.append(0, 1 + np.sort(largest))


def _multiply_columns(
    left: TermColumns, j: int, right: TermColumns, k: int, family: str, family_size: int
) -> _Candidate:
    """Return the product of the column `j` of `left` and the column `k` of `right`."""
    values = left.values[j] * right.values[k]
    return _Candidate(left.terms[j] + right.terms[k], values, family, family_size)
