"""Predicts the level of a request's price from what bidders observe."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from rtbsim.models import ConditionalLandscape
from rtbsim.studies.analysis.optimal_bidding.sampling import SampledBlock
from rtbsim.traffic import SyntheticTraffic, Traffic
from rtbsim.traffic.block import Block

_BIN_COUNT = 16
_BIN_LABELS = [str(index) for index in range(_BIN_COUNT)]
_BIN_SERIES = pl.Series(_BIN_LABELS, dtype=pl.Enum(_BIN_LABELS))
_MIN_CTR = 1e-9


class PriceLevel:
    """The mean log of the best slot's score to beat, up to a constant.

    Synthetic traffic knows how the features shift its outside demand. Floors, drift, rivals and a
    user's traffic need an additive regression on `sample`, with a step function for each term
    whose form is unknown.
    """

    def __init__(self, traffic: Traffic, has_rivals: bool, sample: Sequence[SampledBlock]) -> None:
        self._knows_shift = isinstance(traffic, SyntheticTraffic)
        self._reads_features = has_rivals or not self._knows_shift
        self._has_floors = any(each.block.floor.any() for each in sample)
        self._bin_edges: dict[str, np.ndarray] = {}
        self._regression: ConditionalLandscape | None = None
        if isinstance(traffic, SyntheticTraffic) and not (
            has_rivals or traffic.floors or traffic.drift.price
        ):
            return
        terms = pl.concat(
            [self._compute_terms(each.block, each.mean_ctr) for each in sample],
            how="vertical_relaxed",
        )
        price = np.concatenate([each.scores[:, 0] for each in sample])
        is_priced = (price > 0) & (np.concatenate([each.weight for each in sample]) > 0)
        terms = terms.filter(is_priced)
        levels = np.arange(1, _BIN_COUNT) / _BIN_COUNT
        for column in terms:
            is_binned = column.name.startswith("\0") or not self._knows_shift
            if is_binned and column.dtype.is_numeric():
                values = column.cast(pl.Float64).drop_nulls().drop_nans().to_numpy()
                if len(values):
                    self._bin_edges[column.name] = np.quantile(values[::7], levels)
        log = self._add_bins(terms).with_columns(price=price[is_priced])
        self._regression = ConditionalLandscape.fit(log)

    def predict(self, block: Block, mean_ctr: np.ndarray) -> np.ndarray:
        """Return the log level for each request of `block`, whose mean CTR is `mean_ctr`."""
        if self._regression is None:
            return _get_known_shift(block)
        terms = self._add_bins(self._compute_terms(block, mean_ctr))
        return self._regression.mean(terms).astype(float)

    def _compute_terms(self, block: Block, mean_ctr: np.ndarray) -> pl.DataFrame:
        # The prefix keeps the names distinct from the features'.
        terms = {
            "\0ctr": np.log(np.maximum(mean_ctr, _MIN_CTR)),
            "\0time": block.time,
            "\0shift": _get_known_shift(block),
        }
        if self._has_floors:
            floor = block.floor[: len(block)]
            terms |= {"\0floor": np.log(np.maximum(floor, 1)), "\0has floor": 1.0 * (floor > 0)}
        frame = pl.DataFrame(terms)
        if self._reads_features:
            return frame.with_columns(*block.frame.drop("time", "pctr", strict=False))
        return frame

    def _add_bins(self, terms: pl.DataFrame) -> pl.DataFrame:
        return terms.with_columns(
            _BIN_SERIES.gather(edges.searchsorted(terms[name].cast(pl.Float64).to_numpy())).alias(
                f"\0bin {name}"
            )
            for name, edges in self._bin_edges.items()
        )


def _get_known_shift(block: Block) -> np.ndarray:
    shift = getattr(block, "log_price_shift", None)
    return np.zeros(len(block)) if shift is None else shift.astype(float)
