"""The bidders' running totals at each reporting time, stored by column."""

from collections.abc import Mapping

import numpy as np


class SnapshotTable:
    """For each total, an array of reporting times × bidders. It is 0 before a bidder is added.

    Reading a column removes it, so that building the timeline needs little additional memory.

    time_count: the number of reporting times, including time 0.
    """

    def __init__(self, time_count: int) -> None:
        self._time_count = time_count
        self._next_row = 1
        self._capacity = 0
        self._bidder_count = 0
        self._columns: dict[str, np.ndarray] = {}

    def append_snapshot(self, totals: Mapping[str, np.ndarray], bidder_count: int) -> None:
        """Store `totals`, each with `bidder_count` values, for the next reporting time."""
        self._bidder_count = bidder_count
        if bidder_count > self._capacity:
            self._capacity = max(bidder_count, self._capacity * 5 // 4)
            for name, column in self._columns.items():
                padding = self._capacity - column.shape[1]
                self._columns[name] = np.pad(column, ((0, 0), (0, padding)))
        for name, values in totals.items():
            if name not in self._columns:
                self._columns[name] = np.zeros((self._time_count, self._capacity), values.dtype)
            self._columns[name][self._next_row, :bidder_count] = values
        self._next_row += 1

    def pop_column(self, name: str) -> np.ndarray:
        """Remove and return the column `name`. A total that was never stored is 0."""
        if name not in self._columns:
            return np.zeros((self._time_count, self._bidder_count))
        return self._columns.pop(name)[:, : self._bidder_count]
