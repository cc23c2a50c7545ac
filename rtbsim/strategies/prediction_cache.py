"""Evaluates a strategy's own model for many batches at once."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from rtbsim.strategies.requests import Requests
from rtbsim.traffic.block import Block

_MIN_ROW_COUNT = 2048


class PredictionCache:
    """Predictions for upcoming requests. A model's cost per call exceeds that of a small batch."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Discard the predictions, after a fit."""
        self._model: object = None
        self._requests: Requests | None = None
        self._pctr = np.zeros(0)
        self._predictions = np.zeros(0)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PredictionCache, ()

    def get_predictions(
        self, requests: Requests, model: object, predict: Callable[[Requests], ArrayLike]
    ) -> np.ndarray:
        """Return `predict(requests)`, each of which depends only on `model` and its own request."""
        if type(requests) is not Requests:  # a delegating strategy's proxy has no later requests
            return np.asarray(predict(requests), float)
        if model is self._model and self._requests is not None:
            span = self._requests._locate_batch(requests)
            if span is not None and (self._pctr[span] == requests.pctr).all():
                return self._predictions[span]
        extended = requests._extend_batch(_MIN_ROW_COUNT)
        self._predictions = np.broadcast_to(np.array(predict(extended), float), len(extended))
        self._pctr = extended.pctr.copy()
        self._requests = extended
        self._model = model
        return self._predictions[: len(requests)]


class BlockCache:
    """Values that depend only on the requests, computed once for each block."""

    def __init__(self) -> None:
        self._block: Block | None = None
        self._values = np.zeros(0)

    def get_values(self, requests: Requests, compute: Callable[[Block], np.ndarray]) -> np.ndarray:
        """Return the entries of `compute(block)` that belong to `requests`."""
        if requests._block is not self._block:
            self._values = compute(requests._block)
            self._block = requests._block
        return self._values[requests._span]
