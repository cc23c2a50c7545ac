"""The input of a strategy's `bids`, and of a function that values clicks."""

import copy
import functools
from typing import Protocol

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from rtbsim._core import randomness
from rtbsim.traffic.block import BLOCK_SIZE, Block
from rtbsim.units import BILLION


class _BidFunction(Protocol):
    @property
    def paces_click_value(self) -> bool: ...

    def bids(self, requests: Requests) -> ArrayLike: ...


def _make_read_only(array: np.ndarray) -> np.ndarray:
    array.setflags(write=False)
    return array


@functools.lru_cache(1024)
def _broadcast_value(value: float) -> np.ndarray:
    return _make_read_only(np.ndarray(BLOCK_SIZE, float, np.array(value, float), strides=(0,)))


class RequestBatch:
    """What a bidder observes of a batch of requests, as read-only arrays.

    The market creates it, and passes it to a function in `Bidder(value=...)`.
    """

    __slots__ = ("_block", "_span")

    def __init__(self, block: Block, span: slice) -> None:
        self._block = block
        self._span = span

    def __len__(self) -> int:
        return self._span.stop - self._span.start

    @property
    def time(self) -> np.ndarray:
        """Seconds from 0."""
        return _make_read_only(self._block.time[self._span])

    @property
    def features(self) -> np.ndarray:
        """The features, with one row for each request."""
        return _make_read_only(self._block.features[self._span])

    @property
    def frame(self) -> pl.DataFrame:
        """The time and the features, by name."""
        return self._block.frame[self._span]

    @property
    def user(self) -> np.ndarray:
        """The user's identifier."""
        return _make_read_only(self._block.user[self._span])

    @property
    def floor(self) -> np.ndarray:
        """The request's own reserve price."""
        return _make_read_only(self._block.floor[self._span] / BILLION)


class Requests(RequestBatch):
    """A batch of requests, as read-only arrays. Each bid must depend only on its own request.

    The market creates it, and passes it to `Strategy.bids`.
    """

    __slots__ = (
        "_click_value",
        "_key",
        "_multiplier",
        "_paces_click_value",
        "_pctr",
        "_quality",
    )

    def __init__(
        self,
        block: Block,
        span: slice,
        pctr: np.ndarray,
        quality: np.ndarray,
        key: np.uint64,
        click_value: float | np.ndarray,
        multiplier: float,
        paces_click_value: bool,
    ) -> None:
        self._block = block
        self._span = span
        self._pctr = pctr
        self._quality = quality
        self._key = key
        self._click_value = click_value
        self._multiplier = multiplier
        self._paces_click_value = paces_click_value

    def compute_paced_bids(self, strategy: _BidFunction) -> np.ndarray:
        """Return the bids of `strategy` with the pacer's multiplier applied once.

        For a strategy that delegates to others, and itself sets `paces_click_value`.
        """
        requests = copy.copy(self)
        requests._paces_click_value = strategy.paces_click_value
        bids = np.asarray(strategy.bids(requests), dtype=float)
        return bids if strategy.paces_click_value else bids * self._multiplier

    def _extend_batch(self, min_length: int) -> Requests:
        """Return these requests and those after them, up to `min_length` or the block's end."""
        extended = copy.copy(self)
        stop = min(max(self._span.stop, self._span.start + min_length), len(self._block))
        extended._span = slice(self._span.start, stop)
        return extended

    def _locate_batch(self, other: Requests) -> slice | None:
        """Return the indices of `other` in these requests, or None if they do not include it."""
        start = other._span.start - self._span.start
        if other._block is not self._block or start < 0 or other._span.stop > self._span.stop:
            return None
        return slice(start, start + len(other))

    @property
    def pctr(self) -> np.ndarray:
        """The bidder's own prediction: its model's `bid_ctr` if it has one."""
        return _make_read_only(self._pctr[self._span])

    @property
    def quality(self) -> np.ndarray:
        """The exchange's prediction, or `pctr` if it has no model of its own."""
        return _make_read_only(self._quality[self._span])

    @property
    def click_value(self) -> np.ndarray:
        """The value of a click: before pacing, unless the strategy sets `paces_click_value`."""
        multiplier = self._multiplier if self._paces_click_value else 1.0
        if isinstance(self._click_value, np.ndarray):
            return _make_read_only(self._click_value[self._span] * multiplier)
        return _broadcast_value(self._click_value * multiplier)[self._span]

    @property
    def random(self) -> np.ndarray:
        """Uniform noise, fixed by the seed, the bidder's name and the request."""
        first_index = self._block.start + self._span.start
        return _make_read_only(randomness.draw_uniforms(self._key, first_index, len(self)))
