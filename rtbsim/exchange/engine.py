"""Owns the clearing kernel's arrays: registers bidders, grows the arrays and runs the kernel."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from rtbsim._core import randomness
from rtbsim._core.binding import bind_kernel
from rtbsim.auction import AuctionRules
from rtbsim.errors import BidderError, InputError
from rtbsim.exchange import clearing, dtypes, ledger
from rtbsim.exchange.arrays import allocate_aligned, grow_array, to_kernel_array
from rtbsim.exchange.audience import AudienceStore
from rtbsim.exchange.signal_buffer import SignalBuffer
from rtbsim.exchange.targeting import MASK_WORD_COUNT, unpack_mask
from rtbsim.traffic import Traffic
from rtbsim.traffic.block import BLOCK_SIZE, Block
from rtbsim.units import BILLION, MAX_AMOUNT, MAX_SCORE, to_billionths

_BIDDER_FIELDS = dtypes.BIDDER_STATE.names or ()
_ROW_FIELDS = [name for name in _BIDDER_FIELDS if name.endswith("_row")]
_NO_USERS = np.zeros(0, np.int64)
_MIN_QUEUE_CAPACITY = 1024
_OVERFLOW_REMEDY = "use a larger currency unit"


class Engine:
    """The exchange's state in one run.

    `bidder_states`, `bidder_stats` and `exchange_state` are never reallocated, so a view of one of
    their records stays valid. `interval_count` is the number of reporting intervals.
    """

    def __init__(
        self, rules: AuctionRules, traffic: Traffic, seed: int, interval_count: int = 1
    ) -> None:
        self.rules = rules
        self.seed = seed
        self.bidder_names: list[str] = []
        self.bidder_states = np.zeros(dtypes.MAX_BIDDERS, dtypes.BIDDER_STATE)
        self.bidder_columns = {name: self.bidder_states[name] for name in _BIDDER_FIELDS}
        """`bidder_states` by field, which is five times as fast to index as a record."""
        self.bidder_stats = np.zeros(dtypes.MAX_BIDDERS, dtypes.BIDDER_STATS)
        self.period_budgets = np.zeros(0, dtypes.PERIOD_BUDGET)
        self.deferred_charges = np.zeros((interval_count, 0), dtypes.DEFERRED_CHARGE)
        self.signals = SignalBuffer()
        self.targeting_masks = np.zeros((0, MASK_WORD_COUNT), np.uint64)
        self.sales = np.empty((BLOCK_SIZE, len(rules.slots)), dtypes.SALE)
        self.runner_up = np.empty(BLOCK_SIZE)
        self.reserves = np.empty(BLOCK_SIZE)
        self.always_record_sales = False
        """Whether `sales` must be filled for every block."""
        self._exchange_states = _create_exchange_state(rules, traffic, seed)
        self.exchange_state = self._exchange_states[0]
        self._positions = np.array([*map(to_billionths, rules.slots), 0])
        self._period_budget_count = 0
        self._targeting_row_count = 0
        self._feedback_queue = np.zeros(0, dtypes.FEEDBACK)
        # Views of single fields are several times faster to read than a record.
        self._due_times = self._feedback_queue["due_time"]
        self._feedback_counts = self._exchange_states["feedback_count"]
        self._error_codes = self._exchange_states["error_code"]
        self._audience = AudienceStore(bool(self.exchange_state["fatigue"]))
        self._tile_coefficients: dict[int, NDArray[np.float32]] = {}
        self._resume_callbacks: dict[int, Callable[[], None]] = {}
        self._state: dtypes.State | None = None
        self.load_block(Block(0, np.zeros(0), np.zeros(0)))

    def add_bidder(self, name: str, cap: int = 0) -> int:
        """Register an inactive bidder without a budget, and return its index.

        cap: its frequency cap in impressions per user, or 0 for none.
        """
        bidder_index = len(self.bidder_names)
        if bidder_index == dtypes.MAX_BIDDERS:
            raise InputError(
                f"cannot add bidder {name!r}: a market holds at most {dtypes.MAX_BIDDERS:,} bidders"
            )
        bidder = self.bidder_states[bidder_index]
        for field in _ROW_FIELDS:
            bidder[field] = dtypes.NO_ROW
        bidder["tie_break_key"] = randomness.derive_key(self.seed, "lot", name)
        bidder["throttle_key"] = randomness.derive_key(self.seed, "throttle", name)
        bidder["jitter_key"] = randomness.derive_key(self.seed, "jitter", name)
        bidder["multiplier"] = bidder["scale"] = bidder["throttle"] = 1.0
        bidder["limit"] = dtypes.NO_LIMIT
        bidder["period_budget_index"] = self.add_period_budget()
        bidder["stop_at"] = math.inf
        bidder["cap"] = cap
        bidder["cap_index"] = self._audience.cap_count
        self._audience.cap_count += cap > 0
        self.bidder_names.append(name)
        self._state = None
        return bidder_index

    def add_period_budget(self) -> int:
        """Add an unlimited `PERIOD_BUDGET` record, and return its index."""
        index = self._period_budget_count
        self._period_budget_count += 1
        if index == len(self.period_budgets):
            self.period_budgets = grow_array(self.period_budgets, index + 1)
            self._state = None
        self.period_budgets[index]["limit"] = dtypes.NO_LIMIT
        return index

    def add_ad(self, effect: NDArray[np.float32], ctr_row: int) -> int:
        """Register an ad's `effect` on a click's log odds, and return its index; 0 has none.

        ctr_row: `NO_ROW`, or the signal row that holds the ad's true CTR and replaces `effect`.
        """
        self._audience.ad_ctr_rows.append(ctr_row)
        self._audience.ad_effects.append(effect)
        self._state = None
        return len(self._audience.ad_effects) - 1

    def allocate_targeting_row(self) -> int:
        """Return the index of a new row of `targeting_masks`, which may replace that array."""
        row_index = self._targeting_row_count
        self._targeting_row_count += 1
        self.targeting_masks = grow_array(self.targeting_masks, row_index + 1, MASK_WORD_COUNT)
        self._state = None
        return row_index

    def get_targeted_requests(self, bidder_index: int) -> NDArray[np.bool_]:
        """Return whether the bidder's targeting selects each request of the block."""
        row_index = self.bidder_states[bidder_index]["targeting_row"]
        if row_index == dtypes.NO_ROW:
            return np.ones(len(self.block), bool)
        return unpack_mask(self.targeting_masks[row_index])[: len(self.block)]

    def predict_by_tile(self, bidder_index: int) -> None:
        """Have the kernel compute the bidder's pCTR, if logistic, so that it stays in the cache."""
        bidder = self.bidder_states[bidder_index]
        coefficients = self.signals.set_coefficients(int(bidder["pctr_row"]), None)
        if coefficients is not None:
            self._tile_coefficients[bidder_index] = coefficients
            bidder["pctr_source"] = dtypes.PCTR_LOGISTIC
            self._state = None

    def predict_true_ctr_by_tile(self, bidder_index: int, resume_row: Callable[[], None]) -> None:
        """Have the kernel compute the true CTR of the bidder's ad, and use it as the pCTR.

        resume_row: called by `predict_by_block`; it must fill `pctr_row` from then on.
        """
        self.bidder_states[bidder_index]["pctr_source"] = dtypes.PCTR_TRUE_CTR
        self._resume_callbacks[bidder_index] = resume_row
        self._state = None

    def predict_by_block(self, bidder_index: int) -> None:
        """Stop predicting by tile, for code that reads the bidder's `pctr_row`."""
        bidder = self.bidder_states[bidder_index]
        bidder["pctr_source"] = dtypes.PCTR_FROM_ROW
        if resume_row := self._resume_callbacks.pop(bidder_index, None):
            resume_row()
        if (coefficients := self._tile_coefficients.pop(bidder_index, None)) is not None:
            row_index = int(bidder["pctr_row"])
            self.signals.set_coefficients(row_index, coefficients)
            self.signals.request_predictions(self.block.dense, self.cleared_count, row_index)

    def reset_cap(self, bidder_index: int) -> None:
        """Start a new period of the bidder's frequency cap."""
        self._audience.reset_cap(int(self.bidder_states[bidder_index]["cap_index"]))

    def load_block(self, block: Block, cleared_count: int = 0) -> None:
        """Make `block` current. Its first `cleared_count` requests are cleared already."""
        self.block = block
        self.cleared_count = cleared_count
        self._arrivals: dtypes.Arrivals | None = None
        self._sampling_uniforms: NDArray[np.float64] | None = None

    @property
    def sampling_uniforms(self) -> NDArray[np.float64]:
        """A keyed uniform draw for each request of the block, by which histories sample."""
        if self._sampling_uniforms is None:
            key = randomness.derive_key(self.seed, "history")
            block = self.block
            self._sampling_uniforms = randomness.draw_uniforms(key, block.start, len(block))
        return self._sampling_uniforms

    @property
    def state(self) -> dtypes.State:
        """The kernel's arrays, bundled again if any has been replaced."""
        if self._state is None or self._state.signals is not self.signals.values:
            self._state = self._build_state()
        return self._state

    def prepare_arguments(self, request_count: int) -> tuple[dtypes.State, dtypes.Arrivals]:
        """Return the kernel's arguments, with queue capacity for `request_count` requests."""
        needs_users = bool(self._audience.cap_count or self._audience.has_fatigue)
        if self._arrivals is None or (needs_users and self._arrivals.user is _NO_USERS):
            self._arrivals = self._build_arrivals(needs_users)
        feedback_count = self._feedback_counts.item()
        # A click and a conversion for each slot, and the staging entry.
        capacity = feedback_count + 2 * request_count * len(self.rules.slots) + 1
        if capacity > len(self._feedback_queue):
            queue = np.empty(max(2 * capacity, _MIN_QUEUE_CAPACITY), dtypes.FEEDBACK)
            queue[:feedback_count] = self._feedback_queue[:feedback_count]
            self._feedback_queue = queue
            self._due_times = queue["due_time"]
            self._state = None
        return self.state, self._arrivals

    def clear(self, stop: int) -> None:
        """Clear the block's requests from `cleared_count` to `stop`."""
        start = self.cleared_count
        arguments = *self.prepare_arguments(stop - start), start, stop
        bind_kernel(clearing.clear_requests, *arguments)(*arguments)
        self.raise_kernel_error()
        self.cleared_count = stop

    def has_due_feedback(self, now: float) -> bool:
        """Return whether a click or conversion is due by `now`."""
        return self._feedback_counts.item() > 0 and self._due_times.item(0) <= now

    def deliver_feedback(self, now: float) -> None:
        """Report and bill the clicks and conversions that are due by `now`."""
        if self.has_due_feedback(now):
            arguments = self.state.ledger, float(now)
            bind_kernel(ledger.deliver_feedback, *arguments)(*arguments)
            self.raise_kernel_error()

    def close(self) -> None:
        """Free the large buffers, which reference cycles would retain, and keep the totals."""
        self.load_block(Block(0, np.zeros(0), np.zeros(0)))
        self.signals = SignalBuffer()
        self.sales = self.sales[:0].copy()
        self._feedback_queue = self._feedback_queue[:0].copy()
        self._due_times = self._feedback_queue["due_time"]
        self._audience = AudienceStore(self._audience.has_fatigue)
        self._state = None

    def create_bidder_error(self, problem: str) -> BidderError:
        """Return an error that attributes `problem` to the bid at which the kernel stopped."""
        time = float(self.block.time[self.exchange_state["error_request_index"]])
        name = self.bidder_names[self.exchange_state["error_bidder_index"]]
        return BidderError(name, time, problem)

    def raise_kernel_error(self) -> None:
        """Raise the error that the kernel recorded, if any."""
        if not (error_code := self._error_codes.item()):
            return
        match error_code:
            case dtypes.SCORE_TOO_HIGH:
                raise self.create_bidder_error(
                    f"its score exceeds the limit of {MAX_SCORE:,.0f}: {_OVERFLOW_REMEDY}"
                )
            case dtypes.INVALID_BID:
                raise self.create_bidder_error(
                    "its rule returned a bid that is negative, infinite or NaN"
                )
            case dtypes.LEDGER_OVERFLOW:
                index = self.exchange_state["error_bidder_index"]
                is_outside = index == dtypes.OUTSIDE
                payer = "outside demand" if is_outside else f"bidder {self.bidder_names[index]!r}"
                raise InputError(
                    f"the spend of {payer} exceeds the ledger's limit of {MAX_AMOUNT:,.0f}: "
                    f"{_OVERFLOW_REMEDY}"
                )
        raise NotImplementedError(
            f"the clearing kernel has no branch for pricing={self.rules.pricing.name!r} with "
            f"billing={self.rules.billing.name!r}"
        )

    def _build_arrivals(self, needs_users: bool) -> dtypes.Arrivals:
        block = self.block
        users = block.user if needs_users else _NO_USERS
        if len(users) and (user_count := int(users.max()) + 1) > self._audience.user_count:
            self._audience.user_count = max(user_count, block.population or 2 * user_count)
            self._state = None
        return dtypes.Arrivals(
            int(block.start),
            to_kernel_array(block.time, np.float64),
            to_kernel_array(block.floor, np.float64),
            to_kernel_array(block.outside, np.float64),
            to_kernel_array(block.weight, np.int64),
            to_kernel_array(block.ctr, np.float64),
            to_kernel_array(block.cvr, np.float64),
            to_kernel_array(users, np.int64),
            to_kernel_array(block.dense, np.float32),
        )

    def _build_state(self) -> dtypes.State:
        bidder_count = len(self.bidder_names)
        interval_count = len(self.deferred_charges)
        self.deferred_charges = grow_array(self.deferred_charges, interval_count, bidder_count)
        audience = self._audience.build_audience()
        predicts_by_tile = self._tile_coefficients or self._resume_callbacks
        coefficient_count = audience.ad_effects.shape[1] if predicts_by_tile else 1
        coefficients = np.zeros((bidder_count, coefficient_count), np.float32)
        for bidder_index, row in self._tile_coefficients.items():
            coefficients[bidder_index] = row
        return dtypes.State(
            dtypes.Ledger(
                self._exchange_states,
                self.bidder_states[:bidder_count],
                self.bidder_stats[:bidder_count],
                self.period_budgets,
                self.deferred_charges,
                self._feedback_queue,
                self._positions,
            ),
            audience,
            self._allocate_tile(feature_count=coefficient_count - 1),
            self.signals.values,
            self.targeting_masks,
            coefficients,
            self.sales,
            self.runner_up,
            self.reserves,
        )

    def _allocate_tile(self, feature_count: int) -> dtypes.Tile:
        slot_count = len(self.rules.slots)
        # The shortlist holds the winners, the runner-up, and one more rank to detect a near-tie.
        pass_count = math.ceil((slot_count + 2) / dtypes.RANKS_PER_PASS)
        stride = dtypes.TILE_STRIDE
        return dtypes.Tile(
            requests=allocate_aligned(1, dtype=dtypes.TILE_REQUESTS),
            bids=allocate_aligned(len(self.bidder_names), dtype=dtypes.TILE_BIDS),
            ranked_bids=allocate_aligned(slot_count + 1, dtype=dtypes.RANKED_BID),
            shortlist=allocate_aligned(pass_count * dtypes.RANKS_PER_PASS * stride, dtype=np.int32),
            dense=allocate_aligned(feature_count, stride, dtype=np.float32),
            capped_bits=allocate_aligned(self._audience.cap_word_count, stride, dtype=np.uint64),
        )


def _create_exchange_state(rules: AuctionRules, traffic: Traffic, seed: int) -> NDArray[np.record]:
    state = np.zeros(1, dtypes.EXCHANGE_STATE)
    state["pricing_code"] = rules.pricing.kernel_code
    state["billing_code"] = rules.billing.kernel_code
    state["reserve"] = to_billionths(rules.reserve)
    state["click_reserve"] = rules.click_reserve * BILLION
    state["is_squashed"] = rules.squash != 1
    state["explore"] = rules.explore
    state["win_ties"] = traffic.win_ties
    state["click_delay_scale"] = traffic.click_delay.scale
    state["click_delay_limit"] = traffic.click_delay.limit
    if users := traffic.users:
        state["fatigue"] = users.fatigue
        state["recovery"] = users.recovery
    if conversions := traffic.conversions:
        state["conversion_delay_scale"] = conversions.delay_distribution.scale
        state["conversion_delay_limit"] = conversions.delay_distribution.limit
        state["conversion_window"] = conversions.window
        state["conversion_value"] = conversions.value
        state["conversion_spread"] = conversions.spread
    for purpose in ("click", "delay", "explore", "conversion"):
        state[f"{purpose}_key"] = randomness.derive_key(seed, purpose)
    return state
