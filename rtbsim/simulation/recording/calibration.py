"""Sums each learning bidder's pCTR and the true CTR, for the timeline's calibration columns."""

import numpy as np

from rtbsim.simulation.context import RunContext
from rtbsim.simulation.learning.model_runner import ModelRunner
from rtbsim.simulation.observer import Observer
from rtbsim.traffic.block import BLOCK_SIZE


class CalibrationStats(Observer):
    """Sums over all requests, whether won, lost or without a bid, and over each bidder's ads.

    The true CTR of an ad is computed once, for all the bidders that show it.
    """

    def __init__(self, context: RunContext) -> None:
        super().__init__(context.observers)
        self._stream = context.stream
        self._true_ctr = np.empty(BLOCK_SIZE)
        self._entries_by_ad: dict[str | None, list[tuple[int, list[float]]]] = {}
        """For each ad, the signal row and the `totals` of each bidder that shows it."""
        self._totals: dict[int, list[list[float]]] = {}
        """For each bidder and ad, the request count and the sums of pCTRs and of true CTRs."""

    def register_bidder(self, bidder_index: int, model_runner: ModelRunner) -> None:
        """Include the predictions of `model_runner` from the next request on."""
        self.flush_pending()
        self._totals[bidder_index] = []
        for ad, row in model_runner.signal_rows.items():
            totals = [0.0, 0.0, 0.0]
            self._totals[bidder_index].append(totals)
            self._entries_by_ad.setdefault(ad, []).append((row, totals))

    def process_batch(self, start: int, stop: int) -> None:
        """Add the requests `start` to `stop` to the totals."""
        block = self.engine.block
        signals = self.engine.signals.values
        true_ctr = self._true_ctr[: stop - start]
        for ad, entries in self._entries_by_ad.items():
            self._stream.fill_true_ctr(block, ad, True, true_ctr, start)
            true_ctr_sum = np.add.reduce(true_ctr)
            for row, totals in entries:
                totals[0] += stop - start
                totals[1] += np.add.reduce(signals[row, start:stop], dtype=float)
                totals[2] += true_ctr_sum

    def get_totals(self, bidder_count: int) -> dict[str, np.ndarray]:
        """Return the running totals of the first `bidder_count` bidders; 0 unless they learn."""
        self.flush_pending()
        sums = np.zeros((3, bidder_count))
        for bidder_index, totals in self._totals.items():
            sums[:, bidder_index] = [sum(values) for values in zip(*totals, strict=True)]
        return dict(zip(("prediction_count", "pctr_sum", "true_ctr_sum"), sums, strict=True))
