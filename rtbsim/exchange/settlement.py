"""Settles one slot: the charge, the user's response and the winner's totals."""

import math

import numpy as np
from numpy.typing import NDArray

from rtbsim._core.jit import compile_inline, compile_subroutine
from rtbsim._core.numerics import INDEX
from rtbsim.exchange import user_response
from rtbsim.exchange.dtypes import (
    LEDGER_LIMIT,
    LEDGER_OVERFLOW,
    NO_ROW,
    NOT_EXCLUDED,
    OUTSIDE,
    PCTR_LOGISTIC,
    PCTR_TRUE_CTR,
    UNIMPLEMENTED_RULE,
    Arrivals,
    Ledger,
    State,
)
from rtbsim.exchange.fixed_point import multiply_by_weight
from rtbsim.exchange.ledger import (
    CLICK_BILLING,
    IMPRESSION_BILLING,
    add_spend,
    charge_within_budget,
    compute_remaining_budget,
    enqueue_feedback,
    get_staging_entry,
    set_error,
)
from rtbsim.units import BILLION, MILLION


@compile_inline
def get_ad_index(bidder: np.record, signals: NDArray[np.float64], request_index: int) -> np.int64:
    """Return the index of the ad that the bidder entered for a request."""
    return bidder.ad if bidder.ad_row == NO_ROW else np.int64(signals[bidder.ad_row, request_index])


@compile_inline
def settle_outside_win(
    exchange: np.record, ranked: np.record, column: int, position: int, weight: int, sale: np.record
) -> None:
    """Settle a slot that the outside demand won. `position` is its effect in billionths."""
    sale.cost = multiply_by_weight(ranked.payment[column], weight)
    sale.weight = weight
    sale.click = False
    exchange.sold += weight
    exchange.outside_sold += weight
    exchange.outside_revenue += sale.cost
    exchange.outside_value += ranked.score[column] * (position * (1 / BILLION)) * weight
    if exchange.outside_revenue > LEDGER_LIMIT:
        set_error(exchange, LEDGER_OVERFLOW, np.int64(OUTSIDE))


@compile_subroutine
def _record_click(
    ledger: Ledger,
    normal_quantiles: NDArray[np.float32],
    sale: np.record,
    time: float,
    value: float,
    cvr: float,
    impression_id: int,
) -> None:
    """Count a click, and queue it and any conversion. Under click billing it costs `sale.cost`."""
    exchange = ledger.exchange_state[0]
    bidder = ledger.bidder_states[sale.bidder_index]
    stats = ledger.bidder_stats[sale.bidder_index]
    click_count = sale.weight / MILLION
    sale.click_time = time + user_response.draw_click_delay(exchange, impression_id)
    stats.clicks += sale.weight
    stats.value += value * click_count

    entry = get_staging_entry(ledger)
    entry.due_time = sale.click_time
    entry.sequence_number = 2 * impression_id
    entry.is_conversion = False
    entry.bidder_index = sale.bidder_index
    entry.period_budget_index = bidder.period_budget_index
    entry.interval = exchange.interval
    entry.weight = sale.weight
    entry.value = value
    entry.charge = sale.cost if exchange.billing_code == CLICK_BILLING else 0
    stats.in_flight += entry.charge
    if stats.in_flight > LEDGER_LIMIT:
        set_error(exchange, LEDGER_OVERFLOW, entry.bidder_index)
    enqueue_feedback(ledger)

    delay, sale.conversion_value = user_response.draw_conversion(
        exchange, normal_quantiles, cvr, impression_id
    )
    sale.conversion_time = sale.click_time + delay
    if delay < math.inf:
        stats.conversions += sale.weight
        stats.conversion_value += sale.conversion_value * click_count
        entry.due_time = sale.conversion_time
        entry.sequence_number = 2 * impression_id + 1
        entry.is_conversion = True
        entry.value = sale.conversion_value
        entry.charge = 0
        enqueue_feedback(ledger)


@compile_inline
def _bill_impression(
    ledger: Ledger, bids: np.record, bidder_index: int, payment: int, weight: int, time: float
) -> tuple[int, int, bool]:
    """Return the cost, the weight bought, and whether the budget may now limit the scores."""
    bidder = ledger.bidder_states[bidder_index]
    budget_index = bidder.period_budget_index
    uncapped_cost = multiply_by_weight(payment, weight)
    if not bids.budget_may_bind:
        add_spend(ledger, bidder_index, budget_index, uncapped_cost)
        return uncapped_cost, weight, False
    cost = charge_within_budget(ledger, bidder_index, budget_index, uncapped_cost, time)
    remaining = compute_remaining_budget(ledger, bidder, budget_index)
    is_budget_limited = cost > 0 and remaining < bids.max_score
    if cost == uncapped_cost:
        return cost, weight, is_budget_limited
    # A weighted request that crosses the budget is bought in part.
    bought_weight = np.int64(weight * (cost / uncapped_cost))
    ledger.bidder_stats[bidder_index].out_of_budget += weight - bought_weight
    return cost, int(bought_weight), is_budget_limited


@compile_inline
def settle_win(
    state: State, arrivals: Arrivals, request_index: int, column: int, slot: int, sale: np.record
) -> bool:
    """Settle a slot that `sale.bidder_index` won.

    Returns whether the remaining budget may now limit that bidder's scores.
    """
    ledger = state.ledger
    signals = state.signals
    exchange = ledger.exchange_state[0]
    bidder_index = INDEX(sale.bidder_index)
    bidder = ledger.bidder_states[bidder_index]
    stats = ledger.bidder_stats[bidder_index]
    bids = state.tile.bids[bidder_index]
    ranked = state.tile.ranked_bids[slot]
    time = arrivals.time[request_index]
    weight = arrivals.weight[request_index]
    bids.exclusion_reason[column] = NOT_EXCLUDED
    stats.outbid -= weight

    cost = 0
    is_budget_limited = False
    if exchange.billing_code == IMPRESSION_BILLING:
        payment = ranked.payment[column]
        if exchange.is_squashed and bidder.per_click:  # price per click × predicted clicks
            quality = signals[bidder.quality_row, request_index]
            payment = np.int64(payment * (quality / signals[bidder.weight_row, request_index]))
        cost, weight, is_budget_limited = _bill_impression(
            ledger, bids, bidder_index, payment, weight, time
        )
    elif exchange.billing_code != CLICK_BILLING:
        exchange.error_code = UNIMPLEMENTED_RULE
    stats.impressions += weight
    exchange.sold += weight
    if bidder.cap:
        user_response.count_capped_impression(bidder, state.audience, arrivals.user[request_index])

    ad_index = get_ad_index(bidder, signals, request_index)
    if bidder.pctr_source == PCTR_TRUE_CTR:
        pctr = bids.true_ctr[column]
        ctr = pctr
    else:
        is_logistic = bidder.pctr_source == PCTR_LOGISTIC
        pctr = bids.pctr[column] if is_logistic else signals[INDEX(bidder.pctr_row), request_index]
        ctr = user_response.compute_ad_ctr(
            state.audience, signals, arrivals, ad_index, request_index
        )
    if exchange.fatigue:
        user = arrivals.user[request_index]
        ctr = user_response.apply_fatigue(exchange, state.audience, ctr, ad_index, user, time)

    position = ledger.positions[slot] * (1 / BILLION)
    exposure = position * (weight * (1 / MILLION))
    value = bidder.value if bidder.value_row == NO_ROW else signals[bidder.value_row, request_index]
    predicted_clicks = exposure * pctr
    expected_clicks = exposure * ctr
    stats.predicted_clicks += predicted_clicks
    stats.predicted_value += predicted_clicks * value
    stats.expected_clicks += expected_clicks
    stats.expected_value += expected_clicks * value
    is_clicked = ranked.click_uniform[column] < ctr * position
    if exchange.billing_code == CLICK_BILLING:
        click_price = ranked.price[column] / signals[bidder.weight_row, request_index]
        stats.expected_charge += expected_clicks * click_price
        if is_clicked:
            cost = multiply_by_weight(np.int64(min(click_price, LEDGER_LIMIT + 1e9)), weight)

    if exchange.record_sales or is_clicked:
        sale.cost = cost
        sale.weight = weight
        sale.click = is_clicked
        sale.pctr = pctr
        sale.ctr = ctr
    if is_clicked:
        impression_id = user_response.get_impression_id(arrivals.start + request_index, slot)
        cvr = arrivals.cvr[request_index]
        quantiles = state.audience.normal_quantiles
        _record_click(ledger, quantiles, sale, time, value, cvr, impression_id)
    return is_budget_limited
