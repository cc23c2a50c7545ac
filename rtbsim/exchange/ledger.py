"""Budgets, charges, and the queue in which clicks and conversions wait until they are due."""

import numpy as np

from rtbsim._core.jit import compile_inline, compile_loop
from rtbsim._core.numerics import INDEX
from rtbsim.auction import billing
from rtbsim.exchange.dtypes import LEDGER_LIMIT, LEDGER_OVERFLOW, SCORE_LIMIT, Ledger
from rtbsim.exchange.fixed_point import divide_fixed_point
from rtbsim.units import MILLION

IMPRESSION_BILLING = billing.PER_IMPRESSION.kernel_code
CLICK_BILLING = billing.PER_CLICK.kernel_code


@compile_inline
def set_error(exchange: np.record, error_code: int, bidder_index: int) -> None:
    """Record an error, which stops the kernel and which `Engine` raises."""
    exchange.error_code = error_code
    exchange.error_bidder_index = bidder_index


@compile_inline
def compute_remaining_budget(ledger: Ledger, bidder: np.record, period_budget_index: int) -> int:
    """Return what is left of the lower of the bidder's total budget and a period's budget."""
    period_budget = ledger.period_budgets[INDEX(period_budget_index)]
    return max(0, min(bidder.limit - bidder.spend, period_budget.limit - period_budget.spend))


@compile_inline
def is_strict(bidder: np.record) -> bool:
    """Return whether the budget is enforced on every auction, and not after `stop_latency`."""
    return bidder.stop_latency == 0.0


@compile_inline
def compute_score_limit(ledger: Ledger, bidder: np.record) -> tuple[float, float]:
    """Return the highest score that the budget allows, and the time from which that applies."""
    remaining = compute_remaining_budget(ledger, bidder, bidder.period_budget_index)
    if remaining == 0:
        return 0.0, -np.inf if is_strict(bidder) else bidder.stop_at
    pays_immediately = ledger.exchange_state[0].billing_code == IMPRESSION_BILLING
    if remaining > SCORE_LIMIT or not pays_immediately or not is_strict(bidder):
        return np.inf, np.inf
    if float(remaining) * 1e9 > 2 * SCORE_LIMIT * ledger.positions[0]:  # the quotient may overflow
        return np.inf, np.inf
    return float(divide_fixed_point(remaining, ledger.positions[0])), -np.inf


@compile_inline
def add_spend(ledger: Ledger, bidder_index: int, period_budget_index: int, amount: int) -> None:
    """Charge `amount` without checking the budget."""
    bidder = ledger.bidder_states[bidder_index]
    bidder.spend += amount
    ledger.period_budgets[INDEX(period_budget_index)].spend += amount
    if bidder.spend > LEDGER_LIMIT:
        set_error(ledger.exchange_state[0], LEDGER_OVERFLOW, np.int64(bidder_index))


@compile_inline
def charge_within_budget(
    ledger: Ledger, bidder_index: int, period_budget_index: int, amount: int, time: float
) -> int:
    """Charge as much of `amount` as the budget allows at `time`, and return the charge."""
    bidder = ledger.bidder_states[bidder_index]
    if is_strict(bidder):
        amount = min(amount, compute_remaining_budget(ledger, bidder, period_budget_index))
    add_spend(ledger, bidder_index, period_budget_index, amount)
    remaining = compute_remaining_budget(ledger, bidder, bidder.period_budget_index)
    if not is_strict(bidder) and remaining == 0:
        bidder.stop_at = min(bidder.stop_at, time + bidder.stop_latency)
    return amount


@compile_inline
def _is_earlier(first: np.record, second: np.record) -> bool:
    if first.due_time == second.due_time:
        return first.sequence_number < second.sequence_number
    return first.due_time < second.due_time


@compile_inline
def get_staging_entry(ledger: Ledger) -> np.record:
    """Return the queue's spare last entry, which `enqueue_feedback` copies into the heap."""
    return ledger.feedback_queue[len(ledger.feedback_queue) - 1]


@compile_inline
def enqueue_feedback(ledger: Ledger) -> None:
    """Insert a copy of the staging entry into the queue."""
    queue = ledger.feedback_queue
    entry = get_staging_entry(ledger)
    index = ledger.exchange_state[0].feedback_count
    ledger.exchange_state[0].feedback_count += 1
    while index > 0 and _is_earlier(entry, queue[(index - 1) >> 1]):
        queue[index] = queue[(index - 1) >> 1]
        index = (index - 1) >> 1
    queue[index] = entry


@compile_inline
def _dequeue_feedback(ledger: Ledger) -> None:
    ledger.exchange_state[0].feedback_count -= 1
    queue = ledger.feedback_queue
    size = ledger.exchange_state[0].feedback_count
    index = 0
    while 2 * index + 1 < size:
        child = 2 * index + 1
        if child + 1 < size and _is_earlier(queue[child + 1], queue[child]):
            child += 1
        if not _is_earlier(queue[child], queue[size]):
            break
        queue[index] = queue[child]
        index = child
    queue[index] = queue[size]


@compile_inline
def is_feedback_due(ledger: Ledger, now: float) -> bool:
    """Return whether the queue's first entry is due by `now`."""
    return ledger.exchange_state[0].feedback_count > 0 and ledger.feedback_queue[0].due_time <= now


@compile_loop
def deliver_feedback(ledger: Ledger, now: float) -> bool:
    """Report and bill the feedback due by `now`. Return whether that exhausted a budget."""
    is_exhausted = False
    while is_feedback_due(ledger, now) and not ledger.exchange_state[0].error_code:
        entry = ledger.feedback_queue[0]
        bidder_index = INDEX(entry.bidder_index)
        bidder = ledger.bidder_states[bidder_index]
        stats = ledger.bidder_stats[bidder_index]
        if entry.is_conversion:
            stats.reported_conversions += entry.weight
            stats.reported_conversion_value += entry.value * (entry.weight / MILLION)
        else:
            stats.reported_clicks += entry.weight
            stats.reported_value += entry.value * (entry.weight / MILLION)
        if entry.charge:
            billed = charge_within_budget(
                ledger, bidder_index, entry.period_budget_index, entry.charge, entry.due_time
            )
            deferred = ledger.deferred_charges[entry.interval, bidder_index]
            deferred.spend += billed
            deferred.over_delivery += entry.charge - billed
            stats.in_flight -= entry.charge
            remaining = compute_remaining_budget(ledger, bidder, bidder.period_budget_index)
            is_exhausted |= remaining == 0
        _dequeue_feedback(ledger)
    return is_exhausted
