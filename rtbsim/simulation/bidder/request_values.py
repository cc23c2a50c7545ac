"""Evaluates a click value that depends on the request into a row of the signal buffer."""

import copy
from typing import NamedTuple

import numpy as np
import polars as pl

from rtbsim.config.click_value import RequestValue, evaluate_click_value
from rtbsim.simulation.bidder.eligibility import evaluate_targeting
from rtbsim.simulation.context import RunContext
from rtbsim.simulation.user_code import UserCodeInvoker
from rtbsim.strategies.requests import RequestBatch
from rtbsim.traffic.block import Block
from rtbsim.units import BILLION, MAX_VALUE


class _Evaluation(NamedTuple):
    """The unvalidated `values` of a block's requests, and two masks of those requests."""

    values: np.ndarray
    is_valid: np.ndarray
    is_targeted: np.ndarray


class RequestValues:
    """One bidder's `value` for whole blocks, so that no result depends on the time of an event.

    An invalid value is an error only on a request that the bidder targets during its flight. On
    other requests it is replaced by 0.

    row_index: the signal row to fill.
    """

    def __init__(
        self,
        context: RunContext,
        value: RequestValue,
        targeting: pl.Expr | None,
        invoker: UserCodeInvoker,
        row_index: int,
    ) -> None:
        self._engine = context.engine
        self._end = context.config.end
        self._value = (
            value if isinstance(value, pl.Expr) else invoker.call("value", copy.deepcopy, value)
        )
        self._targeting = targeting
        self._invoker = invoker
        self.row_index = row_index
        self._values = np.zeros(0)
        self._invalid_indices = np.zeros(0, np.int64)

    def fill_row(self) -> float:
        """Fill the row for the current block's uncleared requests, and return the mean value.

        The mean is over the block's targeted requests or, if it has none, over all of them.
        """
        engine = self._engine
        block = engine.block
        if not len(block):
            return 0.0
        self._values, is_valid, is_targeted = self._evaluate(block)
        self._invalid_indices = np.flatnonzero(is_targeted & ~is_valid)
        values = np.where(is_valid, self._values, 0.0)
        span = slice(engine.cleared_count, len(block))
        engine.signals.values[self.row_index, span] = values[span]
        weights = block.weight[: len(block)] * (is_valid & (block.time < self._end))
        if (targeted_weights := weights * is_targeted).any():
            weights = targeted_weights
        return float(np.average(values, weights=weights)) if weights.any() else 0.0

    def validate_batch(self, start: int, stop: int) -> None:
        """Raise an error if a targeted request from `start` to `stop` has an invalid value."""
        indices = self._invalid_indices
        position = indices.searchsorted(start)
        if position < len(indices) and (index := indices[position]) < stop:
            problem = _describe_invalid_value(self._values[index])
            raise self._invoker.create_error(problem, self._engine.block.time[index])

    def evaluate_log(self, log: pl.DataFrame) -> np.ndarray:
        """Return the value of each row of the warm-start `log`."""
        count = len(log)
        time = log["time"].to_numpy() if "time" in log.columns else np.zeros(count)
        floor = log["floor"].fill_null(0).to_numpy() if "floor" in log.columns else np.zeros(count)
        names = [name for name in self._engine.block.frame.columns if name in log.columns]
        block = Block(0, time, np.zeros(count), floor=floor * BILLION, rows=log.select(names))
        values, is_valid, is_targeted = self._evaluate(block)
        if (is_invalid := is_targeted & ~is_valid).any():
            index = int(is_invalid.argmax())
            problem = _describe_invalid_value(values[index])
            raise self._invoker.create_error(f"on row {index + 1} of its warm_start, {problem}")
        return np.where(is_valid, values, 0.0)

    def _evaluate(self, block: Block) -> _Evaluation:
        invoker = self._invoker
        requests = RequestBatch(block, slice(0, len(block)))
        result = invoker.call("value", evaluate_click_value, self._value, requests)
        values = invoker.convert_to_numbers("value", result, block.time)
        is_targeted = np.ones(len(block), bool)
        if self._targeting is not None:
            is_targeted = invoker.call(
                "targeting", evaluate_targeting, self._targeting, block.frame
            )
        return _Evaluation(values, (values >= 0) & (values <= MAX_VALUE), is_targeted)


def _describe_invalid_value(value: float) -> str:
    text = "null or NaN" if np.isnan(value) else f"{value:g}"
    return f"its value is {text}: it must be finite and from 0 to {MAX_VALUE:g}"
