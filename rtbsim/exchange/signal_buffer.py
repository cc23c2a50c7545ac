"""Per-request values for the current block, with a row for each prediction or bid."""

import numpy as np
from numpy.typing import NDArray

from rtbsim._core import numerics
from rtbsim.exchange.arrays import allocate_aligned, grow_array
from rtbsim.traffic.block import BLOCK_SIZE

_ROW_STRIDE = BLOCK_SIZE + 8  # padded, so that one column does not map to one cache set


class SignalBuffer:
    """Allocates rows, and fills all those that logistic models define in one compiled pass."""

    def __init__(self) -> None:
        self._values = np.zeros((0, _ROW_STRIDE))
        self._row_count = 0
        self._coefficients: dict[int, NDArray[np.float32]] = {}
        self._stacked_models: tuple[NDArray[np.float32], NDArray[np.int64]] | None = None
        self._pending_rows: dict[int, tuple[NDArray[np.float32], int]] = {}
        self._constant_rows: dict[float, int] = {}
        self._logits = allocate_aligned(BLOCK_SIZE, dtype=np.float32)

    @property
    def values(self) -> NDArray[np.float64]:
        """Rows × requests. `allocate_row` may replace the array."""
        if len(self._values) < self._row_count:
            self._values = grow_array(self._values, self._row_count, _ROW_STRIDE)
        while self._pending_rows:
            row_index, (dense, start) = self._pending_rows.popitem()
            model = self._coefficients[row_index][None], np.array([row_index])
            numerics.fill_logistic(*model, dense, start, self._values, self._logits)
        return self._values

    def allocate_row(self) -> int:
        """Return the index of a new row of zeros."""
        self._row_count += 1
        return self._row_count - 1

    def get_constant_row(self, value: float) -> int:
        """Return the index of a shared row that holds `value` for every request of every block."""
        if value not in self._constant_rows:
            row_index = self._constant_rows[value] = self.allocate_row()
            self.values[row_index] = value
        return self._constant_rows[value]

    def set_coefficients(
        self, row_index: int, coefficients: NDArray[np.floating] | None
    ) -> NDArray[np.float32] | None:
        """Set or remove the logistic model that fills a row, and return the previous one."""
        previous = self._coefficients.pop(row_index, None)
        self._pending_rows.pop(row_index, None)
        self._stacked_models = None
        if coefficients is not None:
            self._coefficients[row_index] = coefficients.astype(np.float32)
        return previous

    def request_predictions(self, dense: NDArray[np.float32], start: int, row_index: int) -> None:
        """Have one row's model predict from request `start` on, before `values` is next read.

        A row whose model is removed first is never written, and so occupies no memory.
        """
        self._pending_rows[row_index] = dense, start

    def fill_predictions(self, dense: NDArray[np.float32], start: int) -> None:
        """Predict from request `start` on, for all rows with a model."""
        self._pending_rows.clear()
        if self._coefficients:
            self._stacked_models = models = self._stacked_models or (
                np.array(list(self._coefficients.values())),
                np.array(list(self._coefficients)),
            )
            numerics.fill_logistic(*models, dense, start, self.values, self._logits)
