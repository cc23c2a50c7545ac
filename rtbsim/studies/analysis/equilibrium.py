"""Pacing equilibria of bidders with budgets (Conitzer et al., 2022)."""

import math
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from rtbsim import models
from rtbsim._core.validation import validate_choice
from rtbsim.config.bidder import Bidder, Budget
from rtbsim.errors import InputError
from rtbsim.results.result import Result
from rtbsim.studies.analysis import traces
from rtbsim.studies.replication.run_warnings import suppress_run_warnings

_TEMPERATURES = np.geomspace(0.5, 1e-7, 24)
_TOLERANCE = 1e-6
_MAX_ITERATIONS = 400
_MIN_VALUE = 1e-200


@dataclass(frozen=True, eq=False)
class Equilibrium:
    """The result of `pacing_equilibrium`.

    multipliers, spend: one for each bidder.
    allocation: goods × bidders, the fraction of each good that each bidder wins.
    """

    multipliers: np.ndarray
    spend: np.ndarray
    allocation: np.ndarray


def pacing_equilibrium(
    values: ArrayLike, budgets: ArrayLike, pricing: str = "second", reserves: ArrayLike = 0.0
) -> Equilibrium:
    """Find multipliers in [0, 1] at which no bidder overspends, and any that underspends has 1.

    values: goods × bidders. Each good goes to the highest multiplier × value, if that reaches its
        reserve, and tied bidders share it.
    budgets: one for each bidder; infinite for none.
    pricing: "first" or "second".
    reserves: one number, or one for each good.

    At first price the multipliers are unique. At second price there may be several equilibria, and
    finding one is PPAD-hard. The solver smooths the auction with a softmax, moves the multipliers
    against overspend, and lowers the temperature. It raises `InputError` if they do not converge.
    """
    validate_choice("pricing", pricing, "first", "second")
    values = np.asarray(values, dtype=float)
    budgets = np.asarray(budgets, dtype=float)
    reserves = np.asarray(reserves, dtype=float)
    _validate_instance(values, budgets, reserves)

    has_budget = budgets > 0
    values_and_reserves = np.vstack([values.T[has_budget], np.broadcast_to(reserves, len(values))])
    log_values = np.log(np.maximum(values_and_reserves, _MIN_VALUE))
    # A value of 0 is no bid, so it must lose even to a reserve of 0.
    log_values[-1] = np.maximum(log_values[-1], math.log(_MIN_VALUE) / 2)
    multipliers = np.zeros(len(budgets))
    spend = np.zeros(len(budgets))
    allocation = np.zeros_like(values)
    if has_budget.any():
        log_multipliers = np.zeros(has_budget.sum())
        for temperature in _TEMPERATURES:
            log_multipliers, has_converged = _solve_fixed_point(
                log_values, budgets[has_budget], log_multipliers, temperature, pricing
            )
        if not has_converged:
            raise InputError(
                f"no equilibrium was found: with pricing={pricing!r}, the multipliers did not "
                f"converge in {_MAX_ITERATIONS} iterations on these values and budgets"
            )
        spend[has_budget], _, fractions_won = _clear_smoothed_auction(
            log_values, log_multipliers, _TEMPERATURES[-1], pricing
        )
        multipliers[has_budget] = np.exp(np.minimum(log_multipliers, 0))
        allocation[:, has_budget] = fractions_won.T
    return Equilibrium(multipliers, spend, allocation)


def _validate_instance(values: np.ndarray, budgets: np.ndarray, reserves: np.ndarray) -> None:
    if values.ndim != 2 or budgets.shape != values.shape[1:]:
        raise InputError(
            f"values (shape {values.shape}) must be goods × bidders, and budgets (shape "
            f"{budgets.shape}) must have one entry for each bidder"
        )
    if reserves.shape not in ((), values.shape[:1]):
        raise InputError(
            f"reserves (shape {reserves.shape}) must be one number, or one for each of the "
            f"{len(values)} goods"
        )
    for name, amounts in (("values", values), ("reserves", reserves)):
        if (invalid := amounts[~(np.isfinite(amounts) & (amounts >= 0))]).size:
            raise InputError(f"{name} must be finite and at least 0, not {invalid[0]}")
    if (invalid := budgets[~(budgets >= 0)]).size:
        raise InputError(f"budgets must be at least 0, not {invalid[0]}")


def market_equilibrium(result: Result) -> pl.DataFrame:
    """Compare a run's multipliers with the pacing equilibrium of its own requests and pCTRs.

    result: a run with one slot, billing by impression, total budgets and no processes.

    There is one row per bidder. `settled` is its median multiplier over the second half of the run,
    and `spend` is what it paid. The equilibrium takes every bid to be multiplier × value × pCTR, so
    it excludes shading.
    """
    traces.validate_has_market(result)
    market = result.market
    budgets = _get_total_budgets(result)
    value = pl.col("own_value") * pl.col("pctr") * pl.col("eligible") * pl.col("request_weight")
    rows_by_bidder = [
        trace.select("cost", value=value.fill_null(0)).collect()
        for trace in traces.load_traces(result, *result.bidders)
    ]
    equilibrium = pacing_equilibrium(
        np.column_stack([rows["value"] for rows in rows_by_bidder]),
        budgets,
        market.exchange.rules.pricing.equilibrium_pricing,
        _measure_outside_prices(result),
    )
    second_half = result.timeline.filter(pl.col("end") > market.end / 2)
    medians = dict(second_half.group_by("bidder").agg(pl.col("multiplier").median()).iter_rows())
    return pl.DataFrame(
        {
            "bidder": list(result.bidders),
            "budget": budgets,
            "equilibrium": equilibrium.multipliers,
            "settled": [medians[name] for name in result.bidders],
            "equilibrium_spend": equilibrium.spend,
            "spend": [rows["cost"].sum() for rows in rows_by_bidder],
        }
    )


def _get_total_budgets(result: Result) -> list[float]:
    """Return each bidder's total budget, and refuse a market that the equilibrium cannot model."""
    rules = result.market.exchange.rules
    is_plain_billing = rules.is_quality_independent and not rules.billing.is_deferred
    if len(rules.slots) > 1 or rules.explore or not is_plain_billing:
        raise InputError(
            "a pacing equilibrium needs one slot and billing by impression, without squash, "
            f"explore or click_reserve, but the exchange has slots={rules.slots}, "
            f"billing={rules.billing.name!r}, squash={rules.squash:g}, explore={rules.explore:g} "
            f"and click_reserve={rules.click_reserve:g}"
        )
    if process_count := len(result.market.processes):
        raise InputError(
            f"a pacing equilibrium needs a market without processes, but it has {process_count}"
        )
    totals = []
    for name, bidder in result.bidders.items():
        budget = Budget.from_value(bidder.budget)
        if budget.per_period is not None:
            raise InputError(
                f"a pacing equilibrium needs total budgets, but bidder {name!r} has "
                f"per_period={budget.per_period:g}"
            )
        totals.append(math.inf if budget.total is None else budget.total)
    return totals


def _measure_outside_prices(result: Result) -> pl.Series:
    """Return each request's weighted price to beat in the same market without its bidders."""
    observer = Bidder("observer", model=models.Constant(0))
    market = replace(result.market, bidders=[observer], allow_unused=True)
    with suppress_run_warnings():
        trace = market.run(result.seed, watch=[observer.name]).trace(observer.name)
    return trace.select(pl.col("true_price") * pl.col("request_weight")).collect().to_series()


def _solve_fixed_point(
    log_values: np.ndarray,
    budgets: np.ndarray,
    log_multipliers: np.ndarray,
    temperature: float,
    pricing: str,
) -> tuple[np.ndarray, bool]:
    """Return the log multipliers of the smoothed equilibrium, and whether they converged.

    Implicit Euler steps reduce the excess spend. The step size grows after each accepted step, so
    the iteration approaches Newton's method.
    """
    identity = np.eye(len(budgets))

    def compute_residual(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        spend, spend_jacobian, _ = _clear_smoothed_auction(log_values, point, temperature, pricing)
        budget_used = spend / budgets
        excess = (budget_used - 1) / (budget_used + 1)
        jacobian = spend_jacobian * (2 / budgets / (budget_used + 1) ** 2)[:, None]
        is_capped = point / temperature > excess
        jacobian[is_capped] = identity[is_capped] / temperature
        return np.where(is_capped, point / temperature, excess), jacobian

    residual, jacobian = compute_residual(log_multipliers)
    step_size = temperature
    for _ in range(_MAX_ITERATIONS):
        if np.abs(residual).max() < _TOLERANCE:
            return log_multipliers, True
        step = np.linalg.lstsq(identity / step_size + jacobian, -residual)[0]
        new_residual, new_jacobian = compute_residual(log_multipliers + step)
        linearisation_error = np.linalg.norm(new_residual - residual - jacobian @ step)
        if linearisation_error < 0.4 * np.linalg.norm(residual):
            log_multipliers = log_multipliers + step
            residual = new_residual
            jacobian = new_jacobian
            step_size = min(step_size * 4, 1e6)
        else:
            step_size /= 6
    return log_multipliers, False


def _clear_smoothed_auction(
    log_values: np.ndarray, log_multipliers: np.ndarray, temperature: float, pricing: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return spend, its Jacobian in `log_multipliers`, and the allocation as bidders × goods.

    Each good is shared in proportion to bid^(1 / `temperature`).

    log_values: bidders × goods, followed by a row of log reserves.
    """
    log_bids = log_values + np.append(log_multipliers, 0)[:, None]
    allocation, first_price = _compute_softmax(log_bids, temperature)
    if pricing == "first":
        payments = allocation * first_price
        price_jacobian = payments @ allocation.T
    else:
        is_top = np.arange(len(log_bids))[:, None] == log_bids.argmax(axis=0)
        runner_up_allocation, second_price = _compute_softmax(
            np.where(is_top, -np.inf, log_bids), temperature
        )
        rival_allocation = np.where(is_top, 1, 1 - allocation)
        price = np.where(is_top, second_price, first_price * rival_allocation**temperature)
        payments = allocation * price
        price_jacobian = (payments * ~is_top / rival_allocation) @ allocation.T
        price_jacobian += (payments * is_top) @ runner_up_allocation.T
        np.fill_diagonal(price_jacobian, 0)
    spend = payments.sum(axis=1)
    jacobian = (np.diag(spend) - payments @ allocation.T) / temperature + price_jacobian
    return spend[:-1], jacobian[:-1, :-1], allocation[:-1]


def _compute_softmax(log_bids: np.ndarray, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each bidder's softmax weight on each good, and each good's smoothed maximum bid."""
    maximum = log_bids.max(axis=0)
    weights = np.exp(np.maximum((log_bids - maximum) / temperature, -100))
    total = weights.sum(axis=0)
    return weights / total, np.exp(maximum) * total**temperature
