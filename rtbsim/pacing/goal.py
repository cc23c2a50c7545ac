"""A pacer's objective and cost limit."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Self

from rtbsim._core.validation import validate_choice, validate_float
from rtbsim.errors import InputError

MAX_MULTIPLIER = 1000.0


@dataclass(frozen=True)
class Goal:
    """What a pacer maximises under its budget, with at most one cost limit.

    maximise: "profit" never bids above the click value. "clicks", "value" and "conversions" bid as
        high as the budget and the limit allow. A multiplier only scales bids, so "clicks" needs a
        constant click value, and "conversions" a strategy that bids on them (`TargetCPA`).
    cpc, cpa: the maximum average cost of a click or a conversion over the flight.
    ros: the minimum value per unit of spend; conversion value if conversions are maximised.
    """

    maximise: str = "profit"
    _: KW_ONLY
    cpc: float | None = None
    cpa: float | None = None
    ros: float | None = None

    def __post_init__(self) -> None:
        validate_choice(
            "a Goal's maximise", self.maximise, "profit", "clicks", "value", "conversions"
        )
        settings = {"cpc": self.cpc, "cpa": self.cpa, "ros": self.ros}
        limits = {name: value for name, value in settings.items() if value is not None}
        if len(limits) > 1:
            listing = " and ".join(f"{name}={value!r}" for name, value in limits.items())
            raise InputError(f"a Goal takes one limit, not {listing}")
        for name, value in limits.items():
            validate_float(f"a Goal's {name}", value, 1e-12)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # immutable

    @property
    def max_multiplier(self) -> float:
        """The upper bound of the bid multiplier."""
        return 1.0 if self.maximise == "profit" else MAX_MULTIPLIER

    @property
    def limited(self) -> bool:
        """Whether the goal has a cost limit."""
        return bool(self.cpc or self.cpa or self.ros)

    @property
    def maximises_conversions(self) -> bool:
        """Whether `ros` refers to conversion value."""
        return self.maximise == "conversions"

    def compute_allowed_spend(
        self, clicks: float, value: float, conversions: float = 0.0, conversion_value: float = 0.0
    ) -> float:
        """Return the spend that the limit allows for these outcomes; infinite without a limit."""
        if self.cpc:
            return self.cpc * clicks
        if self.cpa:
            return self.cpa * conversions
        if self.ros:
            return (conversion_value if self.maximises_conversions else value) / self.ros
        return math.inf


PROFIT = Goal()
