"""Evaluates all bidders' targeting expressions together, into the engine's bit masks.

A polars call for each bidder and block would cost more than the clearing. Each distinct conjunct is
therefore evaluated once: a range test by a kernel, and any other in one polars call for all.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rtbsim.exchange.engine import Engine
from rtbsim.exchange.targeting import MASK_WORD_COUNT, fill_range_masks, intersect_masks, pack_mask
from rtbsim.simulation.bidder.eligibility import evaluate_targeting
from rtbsim.simulation.bidder.predicates import RangeTest, parse_range_test, split_conjunction
from rtbsim.simulation.user_code import UserCodeInvoker
from rtbsim.traffic.block import BLOCK_SIZE, Block

_MAX_PLAN_BIDDERS = 1024
"""Limits the memory of one plan's intermediate columns."""


def _get_key(expression: pl.Expr) -> Hashable:
    # `meta` compares expressions exactly, but its hash omits literals; the text includes them.
    return str(expression), expression.meta


class _TargetedBidder(NamedTuple):
    bidder_index: int
    mask_row: int
    expression: pl.Expr
    conjunct_indices: list[int]
    invoker: UserCodeInvoker


class _Plan:
    """Computes the masks of `bidders` from the parsed `conjuncts` that they index."""

    def __init__(
        self, bidders: Sequence[_TargetedBidder], conjuncts: dict[int, RangeTest | pl.Expr]
    ) -> None:
        tests = {i: each for i, each in conjuncts.items() if isinstance(each, RangeTest)}
        others = {i: each for i, each in conjuncts.items() if isinstance(each, pl.Expr)}
        term_keys = [_get_key(test.term) for test in tests.values()]
        terms = dict(zip(term_keys, (test.term for test in tests.values()), strict=True))
        term_indices = {key: index for index, key in enumerate(terms)}
        self._term_count = len(terms)
        self._term_indices = np.array([term_indices[key] for key in term_keys], np.int64)
        self._bounds = np.array([(test.lower, test.upper) for test in tests.values()])
        columns = [term.cast(pl.Float64).fill_nan(np.inf) for term in terms.values()]
        columns += others.values()
        # The prefix keeps the names distinct from the features'.
        self._columns = [column.alias(f"\0{index}") for index, column in enumerate(columns)]
        conjunct_rows = {index: row for row, index in enumerate([*tests, *others])}
        self._conjunct_masks = np.zeros((len(conjunct_rows), MASK_WORD_COUNT), np.uint64)
        self._row_pairs = np.array(
            [
                (bidder.mask_row, conjunct_rows[index])
                for bidder in bidders
                for index in bidder.conjunct_indices
            ]
        )

    def fill_masks(self, frame: pl.DataFrame, masks: NDArray[np.uint64]) -> None:
        """Write the bidders' rows of `masks` for the requests in `frame`."""
        # `with_columns` broadcasts a scalar result to the frame's height.
        columns = frame.with_columns(self._columns).get_columns()[frame.width :]
        if self._term_count:
            values = np.full((self._term_count, BLOCK_SIZE), np.nan)
            for row, column in zip(values, columns, strict=False):
                row[: frame.height] = column.to_numpy()  # null becomes NaN, which fails any test
            fill_range_masks(values, self._term_indices, self._bounds, self._conjunct_masks)
        other_masks = self._conjunct_masks[len(self._term_indices) :]
        for mask, column in zip(other_masks, columns[self._term_count :], strict=True):
            if column.dtype != pl.Boolean:
                raise TypeError(f"a conjunct has the type {column.dtype}, not Boolean")
            pack_mask((column.fill_null(False) if column.has_nulls() else column).to_numpy(), mask)
        intersect_masks(self._conjunct_masks, self._row_pairs, masks)


class TargetingEvaluator:
    """Keeps the targeting masks of the engine's active bidders valid for its current block."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._bidders: dict[int, _TargetedBidder] = {}
        self._conjunct_indices: dict[Hashable, int] = {}
        self._conjuncts: list[pl.Expr] = []
        self._is_evaluated = np.zeros(0, bool)
        self._bidder_indices = np.zeros(0, np.int64)
        self._block: Block | None = None
        # The caches below are valid for one schema.
        self._schema: pl.Schema | None = None
        self._parsed_conjuncts: dict[int, RangeTest | pl.Expr] = {}
        self._term_dtypes: dict[Hashable, pl.DataType] = {}
        self._plans: dict[tuple[int, ...], _Plan] = {}

    def add_bidder(self, bidder_index: int, expression: pl.Expr, invoker: UserCodeInvoker) -> None:
        """Restrict a bidder to the requests that `expression` selects."""
        mask_row = self._engine.allocate_targeting_row()
        self._engine.bidder_columns["targeting_row"][bidder_index] = mask_row
        indices = [self._register_conjunct(each) for each in split_conjunction(expression)]
        bidder = _TargetedBidder(bidder_index, mask_row, expression, indices, invoker)
        self._bidders[bidder_index] = bidder
        self._bidder_indices = np.append(self._bidder_indices, bidder_index)
        self._is_evaluated = np.append(self._is_evaluated, False)

    def update_masks(self) -> None:
        """Evaluate the targeting of each active bidder that has no mask for the current block."""
        if not self._bidders:
            return
        engine = self._engine
        is_new_block = engine.block is not self._block
        if is_new_block:
            self._block = engine.block
            self._is_evaluated[:] = False
        is_pending = engine.bidder_columns["active"][self._bidder_indices] & ~self._is_evaluated
        if not is_pending.any():
            return
        self._is_evaluated |= is_pending
        frame = engine.block.frame
        if frame.schema != self._schema:
            self._schema = frame.schema
            self._parsed_conjuncts.clear()
            self._term_dtypes.clear()
            self._plans.clear()
        pending_indices = self._bidder_indices[is_pending].tolist()
        groups = list(itertools.batched(pending_indices, _MAX_PLAN_BIDDERS, strict=False))
        if is_new_block:  # keep only the plans that are still in use
            self._plans = {group: self._plans[group] for group in groups if group in self._plans}
        for group in groups:
            self._evaluate_group(group, frame)

    def _evaluate_group(self, group: tuple[int, ...], frame: pl.DataFrame) -> None:
        masks = self._engine.targeting_masks
        try:
            if group not in self._plans:
                self._plans[group] = self._create_plan(group, frame)
            self._plans[group].fill_masks(frame, masks)
        except Exception, SystemExit:  # evaluate each expression alone, to name its bidder
            for bidder in (self._bidders[index] for index in group):
                is_targeted = bidder.invoker.call(
                    "targeting", evaluate_targeting, bidder.expression, frame
                )
                pack_mask(is_targeted, masks[bidder.mask_row])

    def _register_conjunct(self, conjunct: pl.Expr) -> int:
        index = self._conjunct_indices.setdefault(_get_key(conjunct), len(self._conjuncts))
        if index == len(self._conjuncts):
            self._conjuncts.append(conjunct)
        return index

    def _create_plan(self, group: tuple[int, ...], frame: pl.DataFrame) -> _Plan:
        def get_dtype(term: pl.Expr) -> pl.DataType:
            if (key := _get_key(term)) not in self._term_dtypes:
                self._term_dtypes[key] = frame.lazy().select(term).collect_schema().dtypes()[0]
            return self._term_dtypes[key]

        bidders = [self._bidders[index] for index in group]
        indices = {index for bidder in bidders for index in bidder.conjunct_indices}
        for index in indices - self._parsed_conjuncts.keys():
            conjunct = self._conjuncts[index]
            self._parsed_conjuncts[index] = parse_range_test(conjunct, get_dtype) or conjunct
        return _Plan(bidders, {index: self._parsed_conjuncts[index] for index in indices})
