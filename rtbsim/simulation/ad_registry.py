"""The indices and labels of the ads in a run."""

import numpy as np
import polars as pl

from rtbsim.exchange.dtypes import NO_ROW
from rtbsim.exchange.engine import Engine
from rtbsim.models.feature_table import CategoryColumn
from rtbsim.traffic.base import Stream

DEFAULT_AD_LABEL = "(default)"


def get_ad_label(ad: str | None) -> str:
    """Return the value that represents `ad` in a log's `ad` column."""
    return DEFAULT_AD_LABEL if ad is None else ad


class AdRegistry:
    """Assigns each ad its index in the engine. The default ad, None, has index 0."""

    def __init__(self, engine: Engine, stream: Stream) -> None:
        self._engine = engine
        self._stream = stream
        self._indices: dict[str | None, int] = {}
        self._ctr_rows: dict[str, int] = {}
        """The signal row of each ad whose true CTR the kernel cannot compute."""
        self.labels = pl.Series([], dtype=pl.String)
        """The label of each ad, by index."""
        self._label_column: CategoryColumn | None = None
        self.get_index(None)

    def get_index(self, ad: str | None) -> int:
        """Return the index of `ad`, and register it on first use."""
        if ad not in self._indices:
            ctr_row = NO_ROW
            if ad is not None and not self._stream.has_linear_ad_effects:
                ctr_row = self._ctr_rows[ad] = self._engine.signals.allocate_row()
                self._fill_true_ctr_row(ad)
            self._indices[ad] = self._engine.add_ad(self._stream.get_ad_effect(ad), ctr_row)
            self.labels = pl.Series([get_ad_label(name) for name in self._indices])
        return self._indices[ad]

    def fill_true_ctr_rows(self) -> None:
        """Give the engine the true CTRs that it cannot compute, for a new block."""
        for ad in self._ctr_rows:
            self._fill_true_ctr_row(ad)

    def _fill_true_ctr_row(self, ad: str) -> None:
        block = self._engine.block
        if len(block):
            output = self._engine.signals.values[self._ctr_rows[ad], : len(block)]
            self._stream.fill_true_ctr(block, ad, True, output)

    def create_column(self, indices: np.ndarray) -> CategoryColumn:
        """Return the feature `ad` of the rows whose ads are `indices`."""
        if self._label_column is None or len(self._label_column) < len(self.labels):
            self._label_column = CategoryColumn.from_labels(
                self.labels, np.arange(len(self.labels))
            )
        return self._label_column.take(indices)
