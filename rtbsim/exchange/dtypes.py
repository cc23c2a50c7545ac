"""The constants, record types and array bundles of the clearing kernel.

Money is in billionths and counts are in millionths of a request. Scores are whole billionths held
in float64, which is exact up to `MAX_SCORE` and lets the scoring loops vectorise.

A block's requests are cleared in tiles of up to `TILE_SIZE`. In the kernels, `request_index` is a
request's index in its block, `column` its index in its tile, and `request_id` its index in the run.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtbsim.units import BILLION, MAX_AMOUNT, MAX_SCORE

MAX_BIDDERS = 10_000
MAX_SLOTS = 64
CACHE_LINE_BYTES = 64
TILE_SIZE = 256
TILE_STRIDE = TILE_SIZE + 64
"""The length of a tile's rows, padded so that one column does not map to one cache set."""
RANKS_PER_PASS = 5
"""The ranks of the shortlist that one pass over a bidder's scores updates."""
MAX_SPARSE_COLUMNS = 32
"""A bidder that targets more requests of a tile is scored on all of them, in vector loops."""

SCORE_LIMIT = MAX_SCORE * BILLION
LEDGER_LIMIT = int(MAX_AMOUNT) * BILLION
NO_LIMIT = 2**63 - 1
NO_ROW = -1

# Special values of a bidder index.
OUTSIDE = -1
UNSOLD = -2

# Why a bid was capped or withheld. Where several reasons apply, the highest value is reported.
NOT_EXCLUDED = np.uint8(0)
OUT_OF_BUDGET = np.uint8(1)
THROTTLED = np.uint8(2)
CAPPED = np.uint8(3)
NOT_TARGETED = np.uint8(4)

# Values of `EXCHANGE_STATE.error_code`.
SCORE_TOO_HIGH = 1
LEDGER_OVERFLOW = 2
INVALID_BID = 3
UNIMPLEMENTED_RULE = 4

# Values of `BIDDER_STATE.pctr_source`.
PCTR_FROM_ROW = 0
PCTR_LOGISTIC = 1
PCTR_TRUE_CTR = 2


def _list_fields(**names_by_format: str) -> list[tuple[str, str]]:
    return [(name, code) for code, names in names_by_format.items() for name in names.split()]


def _define_record(**names_by_format: str) -> np.dtype:
    return np.dtype(_list_fields(**names_by_format), align=True)


BIDDER_STATS = _define_record(
    i8="requests bids impressions clicks conversions in_flight "
    "not_targeted capped throttled out_of_budget below_reserve outbid "
    "reported_clicks reported_conversions",
    f8="value predicted_clicks predicted_value expected_clicks expected_value conversion_value "
    "expected_charge reported_value reported_conversion_value",
)
"""A bidder's running totals. The `reported_` ones increase only when feedback is delivered."""

BIDDER_STATE = _define_record(
    i8="pctr_row bid_ctr_row quality_row weight_row bid_row throttle_row ad_row "
    "score_row click_value_row jitter_row targeting_row value_row "
    "ad limit spend period_budget_index cap cap_index pctr_source",
    f8="value multiplier scale throttle jitter_share jitter_shift jitter_spread "
    "stop_latency stop_at",
    u8="tie_break_key throttle_key jitter_key",
    b1="active per_click is_weighted is_truthful",
)
"""A bidder's policy. Its score is `scale` × `bid_row`, times `weight_row` if `is_weighted`.

With a `value_row`, each request has its own click value, and `value` is their mean. If the bidder
`is_truthful`, that click value × `multiplier` then replaces `scale`.

`targeting_row` indexes `State.targeting_masks`, and the other `_row` fields `State.signals`. The
kernel writes `score_row`, `click_value_row` and `jitter_row`, and reads the others. Unless
`pctr_source` is `PCTR_FROM_ROW`, `pctr_row` is not filled and the kernel predicts for each tile.
"""

EXCHANGE_STATE = _define_record(
    i8="pricing_code billing_code interval feedback_count "
    "error_code error_bidder_index error_request_index "
    "requests sold outside_sold outside_revenue",
    f8="reserve click_reserve explore outside_value fatigue recovery "
    "click_delay_scale click_delay_limit conversion_delay_scale conversion_delay_limit "
    "conversion_window conversion_value conversion_spread",
    u8="click_key delay_key explore_key conversion_key",
    b1="is_squashed win_ties record_sales",
)
"""The exchange's settings, running totals and error state."""

PERIOD_BUDGET = _define_record(i8="limit spend")
"""One bidder's budget for one period."""

DEFERRED_CHARGE = _define_record(i8="spend over_delivery")
"""The cost of one bidder's clicks, for the reporting interval of their impressions."""

FEEDBACK = _define_record(
    f8="due_time value",
    i8="sequence_number bidder_index period_budget_index interval charge weight",
    b1="is_conversion",
)
"""A click or conversion that is not yet reported. `sequence_number` orders equal `due_time`s."""

SALE = _define_record(
    f8="score price pctr ctr click_time conversion_time conversion_value",
    i8="cost weight",
    i4="bidder_index",
    i2="bid_count",
    b1="click explored",
)
"""One slot's outcome. `bid_count`, the number of eligible bids, is set only if `explored`."""

PER_AUCTION_STATE = _define_record(
    i8="bidder_index random_row first_spend first_request spend impressions",
    f8="end budget",
)
"""A per-auction bidder's horizon, with its totals at the horizon's start and at its last bid."""


def _define_tile_record(header: np.dtype, **names_by_format: str) -> np.dtype:
    """Return a record with a row of `TILE_STRIDE` values for each name, then the `header` fields.

    Offsets in a record are compile-time constants, so its rows need one base register. Its size is
    an odd number of cache lines, which spreads consecutive records over all cache sets.
    """
    rows = [(name, code, (TILE_STRIDE,)) for name, code in _list_fields(**names_by_format)]
    size = np.dtype(rows + header.descr).itemsize
    line_count = (size // CACHE_LINE_BYTES + 1) | 1
    padding = ("padding", "u1", (line_count * CACHE_LINE_BYTES - size,))
    return np.dtype([*rows, *header.descr, padding], align=True)


TILE_REQUESTS = _define_tile_record(
    np.dtype(_list_fields(i8="start size first_id total_weight", b1="has_reduced_scores")),
    f8="reserve effective_reserve min_winning_score pending_score",
    i4="pending_key",
    u1="is_exploration needs_exact_ranking",
)
"""The requests of the current tile, which are `size` requests from index `start` of the block.

`reserve` includes the floor, and `effective_reserve` also the click reserve of a slot's winner.
`pending_score` and `pending_key` hold the bid that is being inserted into a ranking.
`has_reduced_scores` is set once a budget has reduced a score that may be ranked already.
"""

TILE_BIDS = _define_tile_record(
    np.dtype(
        [
            *_list_fields(f8="max_score", i8="reason_bits sparse_count"),
            *_list_fields(b1="is_dense budget_may_bind"),
            ("sparse_columns", "u1", (MAX_SPARSE_COLUMNS,)),
        ]
    ),
    f8="score true_ctr",
    f4="pctr",
    u1="exclusion_reason",
)
"""One bidder's bids in the current tile. A score under the click reserve is negated.

Unless `is_dense`, the bidder bids only on the first `sparse_count` of `sparse_columns`. Elsewhere
`score` is 0 and the other rows are undefined. `reason_bits` has a bit for each exclusion reason
that may occur. `true_ctr` and `pctr` hold the predictions of `PCTR_TRUE_CTR` and `PCTR_LOGISTIC`.
"""

RANKED_BID = _define_tile_record(
    np.dtype([]), f8="score price click_uniform", i8="payment", i4="bidder_index"
)
"""The bid at one rank of each request, the slot's price, and the draw that decides its click."""


class Arrivals(NamedTuple):
    """The columns of a `Block` that the kernel reads."""

    start: int
    time: NDArray[np.float64]
    floor: NDArray[np.float64]
    outside: NDArray[np.float64]
    weight: NDArray[np.int64]
    ctr: NDArray[np.float64]
    cvr: NDArray[np.float64]
    user: NDArray[np.int64]
    dense: NDArray[np.float32]


class Ledger(NamedTuple):
    """The state that billing reads and writes."""

    exchange_state: NDArray[np.record]  # one EXCHANGE_STATE
    bidder_states: NDArray[np.record]
    bidder_stats: NDArray[np.record]
    period_budgets: NDArray[np.record]
    deferred_charges: NDArray[np.record]  # reporting intervals × bidders
    feedback_queue: NDArray[np.record]  # a binary heap of `feedback_count` FEEDBACK records
    positions: NDArray[np.int64]  # the position effects in billionths, then a zero


class Audience(NamedTuple):
    """How users respond to ads, and what each user has been shown."""

    normal_quantiles: NDArray[np.float32]
    ad_effects: NDArray[np.float32]  # ads × (1 + features): linear shifts of a click's log odds
    ad_ctr_rows: NDArray[np.int64]  # for each ad, NO_ROW or the signal row that holds its true CTR
    fatigue_expiry_times: NDArray[np.float32]  # ads × users
    impression_counts: NDArray[np.uint16]  # frequency caps × users
    capped_bits: NDArray[np.uint64]  # words × users, with a bit for each frequency cap


class Tile(NamedTuple):
    """Scratch space for one tile."""

    requests: NDArray[np.record]  # one TILE_REQUESTS
    bids: NDArray[np.record]  # TILE_BIDS for each bidder
    ranked_bids: NDArray[np.record]  # RANKED_BID for each slot, and for the runner-up
    shortlist: NDArray[np.int32]  # ranks × TILE_STRIDE, flattened
    dense: NDArray[np.float32]  # features × columns, if the kernel predicts for any bidder
    capped_bits: NDArray[np.uint64]  # words × columns, as they were when the tile was scored


class State(NamedTuple):
    """Everything that the clearing kernel reads or writes, except the requests."""

    ledger: Ledger
    audience: Audience
    tile: Tile
    signals: NDArray[np.float64]  # rows × requests of the block
    targeting_masks: NDArray[np.uint64]  # rows × words, with a bit for each request of the block
    coefficients: NDArray[np.float32]  # bidders × (1 + features), for PCTR_LOGISTIC
    # Filled if `record_sales` is set:
    sales: NDArray[np.record]  # requests × slots
    runner_up: NDArray[np.float64]  # the highest score that won no slot
    reserves: NDArray[np.float64]  # the higher of the floor and the reserve
