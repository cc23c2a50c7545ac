"""Bids that are a fixed function of pCTR."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import polars as pl

from rtbsim._core.validation import set_frozen_fields, validate_float
from rtbsim.errors import InputError
from rtbsim.models import Landscape
from rtbsim.models.censoring import compute_price_bounds
from rtbsim.strategies.base import Strategy
from rtbsim.strategies.requests import Requests


@dataclass(frozen=True)
class Linear(Strategy):
    """A bid per impression that is proportional to pCTR.

    With the right scale, this is the optimal bid under second prices and a budget.

    scale: the bid is `scale` × click value × pCTR.
    base, mean_ctr: if both are set, the bid is `scale` × `base` × pCTR / `mean_ctr`.
    tick: the bid is rounded down to a multiple of this.
    cap: the maximum bid, applied after rounding.
    """

    scale: float = 1.0
    _: KW_ONLY
    base: float | None = None
    mean_ctr: float | None = None
    tick: float | None = None
    cap: float | None = None
    per_click = False

    def __post_init__(self) -> None:
        validate_float("Linear's scale", self.scale)
        if (self.base is None) != (self.mean_ctr is None):
            raise InputError(
                "Linear's base is the bid at mean_ctr, so pass both or neither; "
                f"got base={self.base!r} and mean_ctr={self.mean_ctr!r}"
            )
        for name, value in (("base", self.base), ("tick", self.tick), ("cap", self.cap)):
            if value is not None:
                validate_float(f"Linear's {name}", value, 1e-12)
        if self.mean_ctr is not None:
            validate_float("Linear's mean_ctr", self.mean_ctr, 1e-12, 1)
        set_frozen_fields(self, paces_click_value=self.base is None)

    def bids(self, requests: Requests) -> np.ndarray:
        """Return the bid for each of `requests`."""
        if self.base is None or self.mean_ctr is None:
            bids = self.scale * requests.click_value * requests.pctr
        else:
            bids = self.scale * self.base * requests.pctr / self.mean_ctr
        if self.tick is not None:
            bids = np.floor(bids / self.tick * (1 + 1e-12)) * self.tick  # 0.3 / 0.1 is below 3
        return bids if self.cap is None else np.minimum(bids, self.cap)


class ORTB(Strategy):
    """√(c·pCTR/λ + c²) − c per impression (Zhang, Yuan and Wang, 2014).

    This maximises clicks for a budget if a bid b wins with probability b/(c + b) and costs b.
    Under second prices it therefore bids less than the optimum.

    c: by default the median price to beat, estimated at each retraining. Until the first, the bid
        is the formula's limit for large c, pCTR/(2λ).
    lam: λ. By default 1 / click value, which a pacer's multiplier then scales.
    """

    per_click = False
    uses_weights = True

    def __init__(self, c: float | None = None, lam: float | None = None) -> None:
        self.c = None if c is None else validate_float("ORTB's c", c, 1e-12)
        self.lam = None if lam is None else validate_float("ORTB's lam", lam, 1e-300)
        self._learns_c = c is None
        self.paces_click_value = lam is None

    def bids(self, requests: Requests) -> np.ndarray:
        """Return the bid for each of `requests`."""
        value = requests.pctr * (requests.click_value if self.lam is None else 1 / self.lam)
        # The published form has catastrophic cancellation where the value is far below c.
        return value / (1 + np.sqrt(1 + value / (self.c or np.inf)))

    def learn(self, log: pl.DataFrame, time: float) -> None:
        """Set `c` to the median price to beat in `log`, unless `c` was passed."""
        if self._learns_c and compute_price_bounds(log).weight.any():
            self.c = max(float(Landscape.fit(log).sample(0, np.inf, 0.5)), 1e-12)

    def __repr__(self) -> str:
        return f"ORTB(c={self.c}, lam={self.lam})"
