"""Collects a bidder's individual wins for a pacer that sets `itemised`."""

import numpy as np

from rtbsim.simulation.bid_records import SamplingRates, enable_bid_recording
from rtbsim.simulation.context import RunContext
from rtbsim.simulation.observer import Observer

_WIN_FIELDS = ["time", "pctr", "cost", "weight"]
_WIN = np.dtype([(name, float) for name in _WIN_FIELDS])
_WINS_ONLY = SamplingRates(losses=0.0)


class WinCollector(Observer):
    """The wins of `bidder_index` since the last `drain_wins`.

    Under click billing `cost` is the expected cost: the actual one would reveal a future click.
    """

    def __init__(self, context: RunContext, bidder_index: int) -> None:
        super().__init__(context.observers)
        enable_bid_recording(self.engine, bidder_index)
        self._bid_reader = context.bid_reader
        self._bidder_index = bidder_index
        self._is_deferred = self.engine.rules.billing.is_deferred
        self._chunks = [np.zeros(0, _WIN)]

    def process_batch(self, start: int, stop: int) -> None:
        """Append the wins among the requests `start` to `stop`."""
        engine = self.engine
        wins = self._bid_reader.read_bids(self._bidder_index, start, stop, rates=_WINS_ONLY)
        if self._is_deferred:
            state = engine.bidder_states[self._bidder_index]
            weight = engine.signals.values[state["weight_row"], wins["index"]]
            quality = engine.signals.values[state["quality_row"], wins["index"]]
            wins["cost"] = wins["price"] / weight * quality * wins["position"] * wins["weight"]
        self._chunks.append(wins[_WIN_FIELDS].astype(_WIN))

    def drain_wins(self) -> np.ndarray:
        """Remove and return the collected wins, for `Status.won`."""
        self.flush_pending()
        wins = np.concatenate(self._chunks)
        del self._chunks[1:]
        return wins
