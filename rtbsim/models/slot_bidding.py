"""The bid of `IV` with several slots: the one with the highest expected profit over all of them.

Slot k has the position effect a[k] and the price to beat z[k]. Raising the bid b past z[k] gains
a[k] − a[k+1] of a click, and under GSP it changes the payment from a[k+1]·z[k+1] to a[k]·b. So the
derivative of the expected profit in b is the sum over the slots of

    density of z[k] at b × ((a[k] − a[k+1]) × value × CTR(z[k] = b) − a[k]·b + a[k+1]·E z[k+1]).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from rtbsim._core.jit import compile_loop
from rtbsim._core.numerics import F32, exp32, sigmoid32
from rtbsim.models import fitting
from rtbsim.models.arrays import compute_dot
from rtbsim.models.censoring import Bounds
from rtbsim.models.conditional_landscape import compute_log_prices, fit_censored_regression
from rtbsim.models.control_function import (
    KAPPA_PENALTY,
    BidCTRFunction,
    compute_nonzero_probability,
    find_max_residual,
)
from rtbsim.models.design import Design
from rtbsim.models.iv_stages import compute_influence, compute_typical_weight
from rtbsim.models.loss_kernels import LOGIT_LIMIT
from rtbsim.models.objectives import CrossEntropy
from rtbsim.models.slots import SlotLog
from rtbsim.models.training_data import Rows

_MIN_PRICE_COUNT = 30
_MIN_CLICK_COUNT = 10
MIN_SHADING_CLICKS = 100
_FULL_SHADING_CLICKS = 300
"""Shading is phased in between these click counts, because lower bids delay learning."""
_MARGINAL_FRACTION = 0.15
"""A win is marginal if its price is in this top fraction of the modelled prices below the bid."""
_REQUEST_COUNT = 256
_LOG_VALUE_RANGE = (-0.4, 1.0)
"""The range of log(value × pCTR / logged bid) over which the policy is fitted."""
_LOG_BID_FACTORS = np.linspace(-1.6, 1.2, 71, dtype=F32)
"""The candidates for log(bid / (value × pCTR))."""
_TRUTHFUL_DENSITY = 0.01
"""A prior density of the log price in one second-price slot: without evidence, bid the value."""
_RIDGE = 0.005
"""Keeps the slopes of the policy finite where its inputs are collinear."""


class SlotRows(NamedTuple):
    """Rows of a log, and their design: 1, the logit of the pCTR and the mean log price.

    spread: the first stage's standard deviation of the log price.
    """

    outcomes: SlotLog
    design: Design
    spread: float


class _PriceModel(NamedTuple):
    """The log price to beat of one slot is design·`theta` + `spread`·u.

    density_factor: the observed number of marginal wins over the number that this model expects.
    max_residual: the 99th percentile of u among the wins.
    """

    theta: np.ndarray
    spread: float
    density_factor: float
    max_residual: float


class _SlotTerms(NamedTuple):
    """One slot's constants in the derivative of the expected profit.

    precision: 1 over the standard deviation of its log price.
    click_intercept, click_slope: its wins add `click_intercept` + `click_slope` × u to the logit.
    effect, next_effect: its position effect, and that of the next slot.
    next_price_ratio: the part of the next slot's price that is proportional to the bid.
    """

    precision: float
    density_factor: float
    max_residual: float
    click_intercept: float
    click_slope: float
    effect: float
    next_effect: float
    next_price_ratio: float


@dataclass
class SlotPolicy:
    """The log odds ratio of `bid_ctr` to the pCTR, as a linear function.

    coefficients: of 1, the logit of the pCTR, the mean log price and the log click value.
    min_value, max_value: the range to which the click value is clipped.
    """

    coefficients: np.ndarray
    min_value: float
    max_value: float

    def combine_coefficients(self, theta: np.ndarray, price_theta: np.ndarray) -> np.ndarray:
        """Return the coefficients of `bid_ctr` at a click value of 1, from those of its inputs."""
        intercept, logit_slope, price_slope, _ = self.coefficients
        combined = (1 + logit_slope) * theta + price_slope * price_theta
        combined[0] += intercept
        return combined

    def prepare_bid_ctr(self, logit: np.ndarray) -> BidCTRFunction:
        """Return `bid_ctr` as a function of the click value, given its `logit` at a value of 1."""
        odds = np.exp(logit.astype(F32).clip(-LOGIT_LIMIT, LOGIT_LIMIT))
        value_slope = self.coefficients[-1]

        def compute_bid_ctr(click_value: np.ndarray | float, start: int) -> np.ndarray:
            value = np.minimum(np.maximum(click_value, self.min_value), self.max_value)
            denominator = odds[start:] + (value**-value_slope).astype(F32)
            return np.divide(odds[start:], denominator, out=denominator).astype(float)

        return compute_bid_ctr


def fit_slot_policy(sample: SlotRows, impressions: SlotRows, rows: Rows) -> SlotPolicy | None:
    """Return the policy closest to the most profitable bids; None if no slot has enough prices.

    sample: a random sample of the log's bids, won and lost. Each `bid` is positive.
    impressions, rows: the log's labeled wins.
    """
    outcomes = sample.outcomes
    bounds = [outcomes.compute_bounds(slot) for slot in range(len(outcomes.effects))]
    if not (price_models := _fit_price_models(sample, bounds)):
        return None
    # Under VCG the slot already held keeps its price, and few top-slot prices are near the bid.
    top_model = price_models.get(0)
    gsp_weight = min(max(3 * top_model.density_factor - 1, 0), 1) if top_model else 1
    gsp_weight *= float(np.interp(rows.clicks, [MIN_SHADING_CLICKS, _FULL_SHADING_CLICKS], [0, 1]))

    indices = _select_requests(outcomes.bounds.weight)
    requests = sample.design[indices]
    offsets = np.random.default_rng(0).uniform(*_LOG_VALUE_RANGE, len(indices))
    log_expected_value = (np.log(outcomes.bid.take(indices)) + offsets).astype(F32)
    # Requests × candidates, in units of each request's value × pCTR.
    marginal_profit = np.tile(_TRUTHFUL_DENSITY * (1 - np.exp(_LOG_BID_FACTORS)), (len(indices), 1))
    density = np.full_like(marginal_profit, _TRUTHFUL_DENSITY)
    effects = np.append(outcomes.effects, 0.0)
    for slot, model in price_models.items():
        price_ratio, reserve = _estimate_next_price(outcomes, bounds, slot)
        terms = _SlotTerms(
            1 / model.spread,
            model.density_factor,
            model.max_residual,
            *_fit_click_response(impressions, rows, slot, model),
            effects[slot],
            effects[slot + 1],
            1 - gsp_weight * (1 - price_ratio),
        )
        _add_marginal_profit(
            _SlotTerms._make(map(F32, terms)),
            (log_expected_value - requests.multiply(model.theta)) / F32(model.spread),
            requests.dense[1],
            F32(gsp_weight * reserve) * np.exp(-log_expected_value),
            marginal_profit,
            density,
        )
    best = marginal_profit.cumsum(axis=1).argmax(axis=1)
    # The profit peaks between the last candidate that adds to it and the next one.
    log_factor = _LOG_BID_FACTORS[best] + (_LOG_BID_FACTORS[1] - _LOG_BID_FACTORS[0]) / 2
    return _fit_linear_policy(
        requests, log_expected_value, log_factor, density[np.arange(len(best)), best]
    )


def _select_requests(weight: np.ndarray) -> np.ndarray:
    """Return `_REQUEST_COUNT` row indices, in proportion to `weight`."""
    cumulative = np.cumsum(weight)
    quantiles = (np.arange(_REQUEST_COUNT) + 0.5) / _REQUEST_COUNT
    return cumulative.searchsorted(quantiles * cumulative[-1])


def _fit_price_models(sample: SlotRows, bounds: list[Bounds]) -> dict[int, _PriceModel]:
    """Return the model of each slot that has enough exact prices among its `bounds`."""
    outcomes = sample.outcomes
    slot_wins = [
        np.flatnonzero((slot_bounds.side == 0) & (outcomes.position == effect))
        for slot_bounds, effect in zip(bounds, outcomes.effects, strict=True)
    ]
    slots = [slot for slot, wins in enumerate(slot_wins) if len(wins) >= _MIN_PRICE_COUNT]
    if not slots:
        return {}
    center = sample.design.dense.mean(axis=1)
    center[0] = 0
    design = Design(sample.design.dense - center[:, None])
    log_bid = np.log(outcomes.bid)
    weight = outcomes.bounds.weight
    typical_weight = compute_typical_weight(weight)
    # The first stage is that of a low slot, and each slot's prices are close to the next one's.
    theta = np.array([center[2], 0.0, 1.0])
    spread = sample.spread
    models = {}
    for slot in reversed(slots):
        theta, spread, _ = fit_censored_regression(
            design, bounds[slot], typical_weight, (theta, spread), 10 * typical_weight
        )
        mean = design.multiply(theta)
        win_probability = ndtr((log_bid - mean) / spread)
        wins = slot_wins[slot]
        residual = (compute_log_prices(bounds[slot].price.take(wins)) - mean.take(wins)) / spread
        is_marginal = ndtr(residual) > (1 - _MARGINAL_FRACTION) * win_probability.take(wins)
        observed = compute_dot(weight.take(wins), is_marginal)
        expected = _MARGINAL_FRACTION * compute_dot(weight, win_probability)
        models[slot] = _PriceModel(
            np.append(theta[0] - compute_dot(theta, center), theta[1:]),
            spread,
            (observed + typical_weight) / (expected + typical_weight),
            find_max_residual(residual),
        )
    return models


def _estimate_next_price(outcomes: SlotLog, bounds: list[Bounds], slot: int) -> tuple[float, float]:
    """Return (r, c) such that the mean price paid in the slot after `slot` is r × bid + c."""
    if slot + 1 == len(bounds):
        return 1.0, 0.0
    price, side, weight = bounds[slot + 1]
    wins = np.flatnonzero(outcomes.position == outcomes.effects[slot + 1])
    if not len(wins):
        return 1.0, 0.0
    share = weight.take(wins) / weight.take(wins).sum()
    is_exact = side.take(wins) == 0
    price = price.take(wins)
    price_ratio = compute_dot(share * is_exact, price / outcomes.bid.take(wins))
    return price_ratio, compute_dot(share * ~is_exact, price)


def _fit_click_response(
    impressions: SlotRows, rows: Rows, slot: int, model: _PriceModel
) -> tuple[float, float]:
    """Return the intercept and the slope in u that a marginal win of `slot` adds to the logit.

    Below the top slot, a win also means that a rival outbid the bidder, which is more informative
    the higher the bid. The u of the bid is then a second regressor; at the margin both are equal.
    """
    outcomes = impressions.outcomes
    price, side, _ = outcomes.bounds
    is_in_slot = (outcomes.position == outcomes.effects[slot]) & (outcomes.bid > 0)
    wins = np.flatnonzero(is_in_slot & (side == 0) & (price > 0))
    rows = rows[wins]
    if min(rows.clicks, len(rows) - rows.clicks) < _MIN_CLICK_COUNT:
        return 0.0, 0.0
    features = impressions.design[wins]
    mean_log_price = features.multiply(model.theta)
    amounts = [price, outcomes.bid] if slot else [price]
    columns = np.ones((1 + len(amounts), len(wins)), F32)
    for column, amount in zip(columns[1:], amounts, strict=True):
        column[:] = ((np.log(amount.take(wins)) - mean_log_price) / model.spread).clip(-5, 5)
    # Centring on the clicks makes the intercept nearly independent of the slopes.
    center = columns[1:].compress(rows.click > 0, axis=1).mean(axis=1)
    columns[1:] -= center[:, None]
    design = Design(columns)
    logit = features.dense[1]
    penalties = np.full(design.width, KAPPA_PENALTY)
    coefficients, system = fitting.fit_coefficients(
        CrossEntropy(), design, rows, penalties, np.zeros(design.width), logit, tolerance=2.0
    )
    gradient, _ = CrossEntropy().bind_rows(rows)(design.multiply(coefficients) + logit)
    # The bid matters only if the price does, so both slopes take the probability of the first.
    for index, span in enumerate([slice(1), slice(1, None)]):
        covariance, influence = compute_influence(design, system, gradient, index)
        variance = max(compute_dot(influence, influence), covariance[index])
        coefficients[span] *= compute_nonzero_probability(coefficients[index], variance**0.5)
    return coefficients[0] - compute_dot(coefficients[1:], center), coefficients[1:].sum()


def _fit_linear_policy(
    requests: Design, log_expected_value: np.ndarray, log_factor: np.ndarray, density: np.ndarray
) -> SlotPolicy:
    """Fit the best bids by least squares, weighted by the profit that a relative error costs.

    log_expected_value: each request's log of value × pCTR.
    log_factor: the log of its best bid over that.
    density: the density of the log price at that bid.
    """
    logit = requests.dense[1].astype(float)
    log_ctr = -np.logaddexp(0, -logit)
    log_bid_ctr = np.minimum(log_ctr + log_factor, -0.01)
    target = log_bid_ctr - np.log(-np.expm1(log_bid_ctr)) - logit
    log_value = log_expected_value - log_ctr
    columns = np.vstack([requests.dense[1:], log_value])
    weight = density * np.exp(log_expected_value + log_factor, dtype=float)
    weight /= weight.sum()
    center = np.einsum("ji,i", columns, weight)
    centered = columns - center[:, None]
    gram = np.einsum("ji,i,ki", centered, weight, centered) + _RIDGE * np.eye(len(columns))
    slopes = np.linalg.solve(gram, np.einsum("ji,i,i", centered, weight, target))
    intercept = compute_dot(weight, target) - compute_dot(slopes, center)
    return SlotPolicy(
        np.append(intercept, slopes), *np.exp([log_value.min(), log_value.max()]).tolist()
    )


@compile_loop
def _add_marginal_profit(
    terms: _SlotTerms,
    truthful_residual: np.ndarray,
    logit: np.ndarray,
    reserve: np.ndarray,
    marginal_profit: np.ndarray,
    density: np.ndarray,
) -> None:
    """Add one slot's `terms` to `marginal_profit` and `density`, which are requests × candidates.

    truthful_residual: the u of a price equal to each request's value × pCTR.
    reserve: the constant part of the next slot's price, in units of that value × pCTR.
    """
    scale = F32(0.3989422804014327) * terms.density_factor * terms.precision
    for i in range(len(logit)):
        click_gain = (terms.effect - terms.next_effect) / sigmoid32(logit[i])
        click_logit = logit[i] + terms.click_intercept
        for j in range(len(_LOG_BID_FACTORS)):
            bid = exp32(_LOG_BID_FACTORS[j])
            residual = truthful_residual[i] + terms.precision * _LOG_BID_FACTORS[j]
            ctr = sigmoid32(click_logit + terms.click_slope * min(residual, terms.max_residual))
            next_price = min(terms.next_price_ratio * bid + reserve[i], bid)
            slot_density = scale * exp32(max(F32(-0.5) * residual * residual, F32(-50)))
            profit = click_gain * ctr - terms.effect * bid + terms.next_effect * next_price
            marginal_profit[i, j] += slot_density * profit
            density[i, j] += slot_density * terms.effect
