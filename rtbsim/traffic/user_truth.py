"""Calls the methods by which a user's traffic gives its true CTRs, and validates their results."""

from collections.abc import Callable

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from rtbsim.errors import InputError
from rtbsim.traffic.block import Block


class UserTruth:
    """The true CTRs of one stream. Each is computed once for each block.

    traffic_name: the name of the traffic's class, for errors.
    compute_ad_ctr, compute_mean_ctr: the traffic's methods, or None where it defines none.
    """

    def __init__(
        self,
        traffic_name: str,
        compute_ad_ctr: Callable[[pl.DataFrame, str], ArrayLike] | None,
        compute_mean_ctr: Callable[[pl.DataFrame, str | None], ArrayLike] | None,
    ) -> None:
        self._traffic_name = traffic_name
        self.compute_ad_ctr = compute_ad_ctr
        self._compute_mean_ctr = compute_mean_ctr
        self._block: Block | None = None
        self._cache: dict[tuple[str | None, bool], np.ndarray] = {}

    def get_ctr(self, block: Block, ad: str | None, hidden: bool) -> np.ndarray:
        """Return the CTR of `ad` on `block`. Unless `hidden`, it is the mean given the features."""
        if block is not self._block:
            self._block = block
            self._cache = {}
        key = (ad if self.compute_ad_ctr else None), hidden
        if key not in self._cache:
            self._cache[key] = self._compute_ctr(block, *key)
        return self._cache[key]

    def _compute_ctr(self, block: Block, ad: str | None, hidden: bool) -> np.ndarray:
        if not hidden:
            return self._call_method(
                "compute_mean_ctr", self._compute_mean_ctr, block.frame, ad, block
            )
        if ad is None:
            return block.ctr
        assert block.rows is not None
        requests = block.rows.with_columns(time=block.time)
        return self._call_method("compute_ad_ctr", self.compute_ad_ctr, requests, ad, block)

    def _call_method[Ad](
        self,
        name: str,
        method: Callable[[pl.DataFrame, Ad], ArrayLike] | None,
        requests: pl.DataFrame,
        ad: Ad,
        block: Block,
    ) -> np.ndarray:
        if method is None:
            raise InputError(f"{self._traffic_name} must define {name}(self, requests, ad)")
        label = f"{self._traffic_name}.{name}(requests, ad={ad!r})"
        try:
            result = method(requests.clone(), ad)
        except Exception as error:
            raise InputError(
                f"{label} raised {type(error).__name__} on requests with the columns "
                f"{requests.columns}: {error}"
            ) from error
        try:
            ctr = np.broadcast_to(np.array(result, float), len(block))
        except TypeError, ValueError:
            raise InputError(
                f"{label} must return one number for each of {len(block)} requests, not "
                f"{result!r:.60}"
            ) from None
        if not (is_valid := (ctr >= 0) & (ctr <= 1)).all():
            index = int(is_valid.argmin())
            raise InputError(
                f"row {block.start + index + 1} of the traffic: {label} must be from 0 to 1, not "
                f"{ctr[index]}"
            )
        return ctr
