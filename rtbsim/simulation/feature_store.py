"""The features of the requests in any training history, stored once for all histories."""

from typing import Protocol

import numpy as np
import polars as pl

from rtbsim._core.jit import compile_loop
from rtbsim.models.feature_table import FeatureTable
from rtbsim.simulation.feature_buffer import FeatureBuffer, write_at
from rtbsim.traffic.block import BLOCK_SIZE, Block

SPARE_FRACTION = 0.5
MIN_SPARE_BYTES = 16_000_000
"""The store is compacted once it has grown by `SPARE_FRACTION`, and by at least this size."""

_NOT_STORED = -1


class StoreClient(Protocol):
    """A holder of row indices into a `FeatureStore`."""

    @property
    def feature_rows(self) -> np.ndarray:
        """The indices, which a compaction updates in place."""


class FeatureStore:
    """Holds each request's features and time, and the traffic's own pCTR if it supplies one.

    Adding rows may remove those that no client references, and so invalidates any other index.
    """

    def __init__(self) -> None:
        self._clients: list[StoreClient] = []
        self._features: FeatureBuffer | None = None
        self._times = np.empty(0)
        self._logged_pctr: np.ndarray | None = None
        self._stored_count = 0
        self._row_count = 0
        """`_stored_count`, plus the requests that have a row but have not been copied yet."""
        self._compaction_row_count = 0
        self._block: Block | None = None
        self._block_rows = np.empty(BLOCK_SIZE, np.int32)
        """The row of each request of `_block`, or `_NOT_STORED`."""
        self._uncopied_requests = np.empty(BLOCK_SIZE, np.int64)

    def add_client(self, client: StoreClient) -> None:
        """Retain the rows that `client` references."""
        self._clients.append(client)

    def add_requests(self, block: Block, indices: np.ndarray) -> np.ndarray:
        """Return the row of each request `indices` of `block`, adding those not yet stored."""
        if block is not self._block:
            self._start_block(block)
        rows = np.empty(len(indices), np.int32)
        self._row_count = _assign_rows(
            indices,
            self._block_rows,
            self._stored_count,
            self._row_count,
            self._uncopied_requests,
            rows,
        )
        return rows

    def add_log(self, log: pl.DataFrame, time: float, block: Block) -> np.ndarray:
        """Add all rows of `log` at `time`, encoded like `block`. Return their indices."""
        self._start_block(block)
        reference = block.feature_table
        # Cast, so that the traffic's features do not all have to be stored in double precision.
        features = [
            log[name].cast(dtype) if dtype.is_float() else log[name]
            for name, dtype in reference.dtypes.items()
        ]
        frame = pl.DataFrame(features or None, height=len(log))
        table = FeatureTable.from_frame(frame, reference.vocabularies)
        pctr = log.get_column("pctr", default=pl.repeat(None, len(log), eager=True))
        start = self._stored_count
        self._append(table, np.full(len(log), time), pctr)
        return np.arange(start, self._stored_count, dtype=np.int32)

    def get_table(self) -> FeatureTable:
        """Return the features without copying them. Rows that were never assigned are invalid."""
        self._copy_requests()
        assert self._features is not None
        return self._features.table

    def get_times(self) -> np.ndarray:
        """Return the time of each row without copying."""
        self._copy_requests()
        return self._times

    def read_columns(self, rows: np.ndarray) -> dict[str, pl.Series]:
        """Return the traffic's `pctr`, if it has one, and the features of `rows`."""
        table = self.get_table()
        features = table.take(rows).to_frame().to_dict() if table.dtypes else {}
        if self._logged_pctr is None:
            return features
        return {"pctr": pl.Series(self._logged_pctr.take(rows), nan_to_null=True)} | features

    def close(self) -> None:
        """Release the rows."""
        self._features = self._logged_pctr = self._block = None
        self._times = np.empty(0)

    def _start_block(self, block: Block) -> None:
        self._copy_requests()
        self._block = block
        self._block_rows.fill(_NOT_STORED)
        if self._features is None:
            self._features = FeatureBuffer(block.feature_table)
            self._logged_pctr = np.empty(0) if "pctr" in block.frame else None
        if self._row_count >= self._compaction_row_count:
            self._remove_unreferenced_rows(self._features)
            row_bytes = self._times.itemsize + block.feature_table.nbytes / max(len(block), 1)
            spare_count = max(self._row_count * SPARE_FRACTION, MIN_SPARE_BYTES / row_bytes)
            self._compaction_row_count = self._row_count + int(spare_count)

    def _copy_requests(self) -> None:
        if self._block is not None and (count := self._row_count - self._stored_count):
            block = self._block
            indices = self._uncopied_requests[:count]
            pctr = None if self._logged_pctr is None else block.frame["pctr"].gather(indices)
            self._append(block.feature_table.take(indices), block.time.take(indices), pctr)

    def _append(self, table: FeatureTable, times: np.ndarray, pctr: pl.Series | None) -> None:
        assert self._features is not None
        start = self._stored_count
        self._features.append(table)
        self._times = write_at(self._times, start, times)
        if self._logged_pctr is not None and pctr is not None:
            self._logged_pctr = write_at(self._logged_pctr, start, pctr.cast(pl.Float64).to_numpy())
        self._row_count = self._stored_count = start + len(times)

    def _remove_unreferenced_rows(self, features: FeatureBuffer) -> None:
        is_referenced = np.zeros(self._row_count, bool)
        for client in self._clients:
            is_referenced[client.feature_rows] = True
        retained = np.flatnonzero(is_referenced)
        if len(retained) == self._row_count:
            return
        new_rows = np.cumsum(is_referenced, dtype=np.int32)
        new_rows -= 1
        for client in self._clients:
            client.feature_rows[:] = new_rows.take(client.feature_rows)
        features.retain_rows(retained)
        for values in (self._times, self._logged_pctr):
            if values is not None:
                write_at(values, 0, values.take(retained))
        self._row_count = self._stored_count = len(retained)


@compile_loop
def _assign_rows(
    requests: np.ndarray,
    block_rows: np.ndarray,
    stored_count: int,
    row_count: int,
    uncopied_requests: np.ndarray,
    rows: np.ndarray,
) -> int:
    """Fill `rows`, giving each request without a row the next one. Return the new row count."""
    for i in range(len(requests)):
        request = requests[i]
        if block_rows[request] == _NOT_STORED:
            block_rows[request] = row_count
            uncopied_requests[row_count - stored_count] = request
            row_count += 1
        rows[i] = block_rows[request]
    return row_count
