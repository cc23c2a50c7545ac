"""Estimates the peak memory of a run, so that a market that cannot fit is refused at its start."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from rtbsim.config.bidder import Bidder
from rtbsim.config.click_value import depends_on_request
from rtbsim.config.market import MarketConfig
from rtbsim.errors import InputError
from rtbsim.models.protocol import ModelCapabilities, get_model_capabilities
from rtbsim.results.parquet_buffer import ROWS_PER_FILE
from rtbsim.simulation import feature_store
from rtbsim.simulation.learning.model_runner import EVEN_HISTORY_ROWS, WEIGHTED_HISTORY_ROWS
from rtbsim.strategies import Truthful
from rtbsim.traffic.block import BLOCK_SIZE

_CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")

# Sizes in bytes. tests/market/test_memory.py compares the estimate with measured peaks.
_BIDDER_BYTES = 12_000
_SIGNAL_ROW_BYTES = 8 * BLOCK_SIZE
_TIMELINE_ROW_BYTES = 330
_TRACE_ROW_BYTES = 150
_CLICK_HISTORY_ROW_BYTES = 35
_PRICE_HISTORY_ROW_BYTES = 70
_FIT_ROW_BYTES = 200
_STORE_CAPACITY_FACTOR = 1 + feature_store.SPARE_FRACTION
"""The capacity of the shared feature store, relative to the rows that histories reference."""
_FIT_COPY_COUNT = 1
"""The copies of a history's features that a fit adds to the peak, beyond the store's spare rows."""


class MemoryEstimate(NamedTuple):
    """The peak memory of each component of a run, in bytes."""

    bidders: float
    histories: float
    timeline: float
    traces: float


_REMEDIES = {
    "bidders": "use fewer bidders, or fewer ads for each",
    "histories": "lower history_rows, or use fewer learning bidders or features",
    "timeline": "raise report_every",
    "traces": "name fewer bidders in watch",
}


class _History(NamedTuple):
    """The maximum numbers of rows in one training history."""

    win_count: float
    loss_count: float


@functools.cache
def get_memory_limit() -> int:
    """Return the machine's physical memory in bytes, or its container's limit if that is lower."""
    total = psutil.virtual_memory().total
    text = _CGROUP_LIMIT_PATH.read_text().strip() if _CGROUP_LIMIT_PATH.exists() else "max"
    return min(total, int(text)) if text.isdecimal() else total


def validate_memory(config: MarketConfig, watch: Sequence[str]) -> None:
    """Raise an `InputError` if a run of `config` with `watch` would exceed the memory limit."""
    estimate = estimate_memory(config, watch)
    if (total := sum(estimate)) <= (limit := get_memory_limit()):
        return
    components = sorted(estimate._asdict().items(), key=lambda item: -item[1])
    lines = [
        f"{size / 1e9:,.1f} GB for {name}: {_REMEDIES[name]}"
        for name, size in components
        if size >= total / 20
    ]
    raise InputError(
        f"this market of {len(config.bidders):,} bidders needs about {total / 1e9:,.1f} GB of "
        f"memory, but the machine has {limit / 1e9:,.1f} GB\n" + "\n".join(lines)
    )


def estimate_memory(config: MarketConfig, watch: Sequence[str] = ()) -> MemoryEstimate:
    """Estimate the memory that a run adds to its process, if bidders bid on every request.

    It excludes bidders that a process adds, the internal state of a user's components, and the
    state of users, which has its own limit.
    """
    request_count = config.traffic.estimate_request_count(config.end)
    feature_bytes = config.traffic.estimate_feature_bytes()
    signal_row_count = 2 * len(watch)
    histories = []
    for bidder in config.bidders:
        capabilities = get_model_capabilities(bidder.model)
        signal_row_count += _count_signal_rows(config, bidder, capabilities)
        has_callback = bidder.has_learning_callback
        if bidder.retrain_every is not None and (capabilities.learns or has_callback):
            reads_losses = has_callback or _reads_losses(capabilities)
            signal_row_count += 2 * reads_losses
            row_count = min(bidder.history_rows or _get_default_rows(capabilities), request_count)
            histories.append(_History(row_count, row_count * reads_losses))
    if (quality := config.exchange.quality) is not None:
        capabilities = get_model_capabilities(quality)
        reads_losses = _reads_losses(capabilities)
        signal_row_count += len({ad.name for bidder in config.bidders for ad in bidder.ads})
        signal_row_count += 2 * reads_losses * len(config.bidders)
        if capabilities.learns:
            row_count = min(_get_default_rows(capabilities), request_count)
            histories.append(_History(row_count, row_count * reads_losses))
    # The signal buffer doubles when it is full, and both copies exist during the move.
    signal_capacity = 1 << max(signal_row_count - 1, 0).bit_length()
    return MemoryEstimate(
        bidders=len(config.bidders) * _BIDDER_BYTES + signal_capacity * _SIGNAL_ROW_BYTES,
        histories=_estimate_history_bytes(config, histories, request_count, feature_bytes),
        timeline=len(config.bidders) * len(config.report_times) * _TIMELINE_ROW_BYTES,
        traces=len(watch) * min(request_count, ROWS_PER_FILE) * (_TRACE_ROW_BYTES + feature_bytes),
    )


def _reads_losses(capabilities: ModelCapabilities) -> bool:
    return capabilities.learns and capabilities.reads_prices


def _get_default_rows(capabilities: ModelCapabilities) -> int:
    needs_even_sample = capabilities.learns and not capabilities.uses_weights
    return EVEN_HISTORY_ROWS if needs_even_sample else WEIGHTED_HISTORY_ROWS


def _count_signal_rows(
    config: MarketConfig, bidder: Bidder, capabilities: ModelCapabilities
) -> int:
    ad_count = len(bidder.ads)
    is_truthful = type(bidder.strategy) is Truthful
    is_fixed_logistic = capabilities.linear is not None and not capabilities.learns
    has_value_row = depends_on_request(bidder.value)
    is_plain = ad_count == 1 and config.exchange.squash == 1 and not has_value_row
    if is_fixed_logistic and is_truthful and is_plain:
        return 0  # the clearing kernel predicts for such a bidder
    return (
        ad_count
        + 2 * (ad_count > 1)
        + (capabilities.bid_ctr is not None)
        + (config.exchange.squash != 1)
        + (not is_truthful)
        + has_value_row
    )


def _estimate_history_bytes(
    config: MarketConfig, histories: Sequence[_History], request_count: float, feature_bytes: float
) -> float:
    if not histories:
        return 0.0
    # All bidders' wins together cannot exceed the slots sold, whereas each bidder has its losses.
    max_win_count = sum(history.win_count for history in histories)
    win_count = min(max_win_count, request_count * len(config.exchange.slots))
    win_fraction = win_count / max(max_win_count, 1)
    row_bytes = 0.0
    for history in histories:
        row_count = min(history.win_count * win_fraction + history.loss_count, request_count)
        size = _PRICE_HISTORY_ROW_BYTES if history.loss_count else _CLICK_HISTORY_ROW_BYTES
        row_bytes += row_count * size
    # Histories sample by the same uniforms, so their losses are mostly the same requests.
    stored_count = min(win_count + max(history.loss_count for history in histories), request_count)
    fitted_count = min(max(map(sum, histories)), request_count)
    return (
        row_bytes
        + stored_count * (8 + feature_bytes) * _STORE_CAPACITY_FACTOR
        + fitted_count * (_FIT_ROW_BYTES + feature_bytes * _FIT_COPY_COUNT)
    )
