"""The interface through which a run reads its requests and their ground truth."""

from abc import ABC, abstractmethod

import numpy as np

from rtbsim.errors import InputError
from rtbsim.traffic.block import Block


class Stream(ABC):
    """The requests of one run, in blocks. `Traffic.open` creates it.

    The attributes are valid after the first call of `read_block`.

    has_true_ctr: whether `Block.ctr` is a probability. Otherwise it is a logged click.
    has_linear_ad_effects: whether `get_ad_effect` defines a named ad's CTR. Otherwise only
        `fill_true_ctr` does.
    weighted: whether a request may have a weight other than 1.
    names: the feature names if `Block.dense` holds exactly the features, and otherwise None.
    """

    has_true_ctr: bool = False
    has_linear_ad_effects: bool = True
    weighted: bool = False
    names: tuple[str, ...] | None = None

    @abstractmethod
    def read_block(self) -> Block | None:
        """Return the next block, or None after the last one.

        An unbounded stream never returns None: requests after the end of the run have that end
        as their time.
        """

    def redraw_at_rate(self, block: Block, cleared_count: int, now: float, rate: float) -> Block:
        """Return `block` with arrivals at `rate` times the base rate from the time `now`.

        The first `cleared_count` requests keep their times.
        """
        raise InputError(f"the rate of recorded traffic cannot be changed (rate={rate:g})")

    def get_ad_effect(self, ad: str | None) -> np.ndarray:
        """Return the shift of the click logit for `ad`: an intercept, then slopes on `dense`."""
        return np.zeros(1, np.float32)

    def compute_true_ctr(self, block: Block, ad: str | None, hidden: bool = True) -> np.ndarray:
        """Return what `fill_true_ctr` computes, for the whole `block`."""
        ctr = np.empty(len(block))
        self.fill_true_ctr(block, ad, hidden, ctr)
        return ctr

    def fill_true_ctr(
        self, block: Block, ad: str | None, hidden: bool, out: np.ndarray, start: int = 0
    ) -> None:
        """Fill `out` with the click probability of `ad`, before fatigue, from request `start` on.

        hidden: include the latent factor and the user's taste. Otherwise average over them.
        """
        if not self.has_true_ctr:
            raise InputError("a log holds no true CTR, so Oracle cannot be used with it")
        out[:] = block.ctr[start : start + len(out)]
