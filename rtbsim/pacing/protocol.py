"""The contract of a pacer. No other module reads a pacer's optional attributes."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol, TypeIs

from rtbsim.errors import InputError
from rtbsim.models.protocol import declares_weights
from rtbsim.pacing.goal import Goal
from rtbsim.pacing.status import Control, Status
from rtbsim.strategies.protocol import LearnCallback, get_learn_callback, validate_instance
from rtbsim.units import parse_duration


class Pacer(Protocol):
    """The required members of a pacer. `PacerCapabilities` lists the optional ones."""

    @property
    def interval(self) -> float | str | timedelta:
        """The time between updates."""

    def update(self, status: Status, /) -> float | Control:
        """Return the bid multiplier, or a `Control`, for the interval that starts at `status`."""


@dataclass(frozen=True, slots=True)
class PacerCapabilities:
    """The members of a pacer other than `update`.

    interval: the time between updates, in seconds.
    itemised: True if `Status.won` must list the wins.
    learn: receives the bidder's log at each retraining. None if undefined.
    uses_weights: True if `learn` weights rows by `weight`. Otherwise it gets an even sample.
    goal: the `Goal` that the market is validated against. None if undeclared.
    """

    interval: float
    itemised: bool
    learn: LearnCallback | None
    uses_weights: bool
    goal: Goal | None


def get_pacer_capabilities(pacer: Pacer) -> PacerCapabilities:
    """Read the interval and the optional members of `pacer`."""
    return PacerCapabilities(
        interval=parse_duration("the pacer's interval", pacer.interval, zero=False),
        itemised=bool(getattr(pacer, "itemised", False)),
        learn=get_learn_callback(pacer),
        uses_weights=declares_weights(pacer),
        goal=get_goal(pacer),
    )


def get_goal(component: object) -> Goal | None:
    """Return the `goal` of a pacer or a strategy, or None if it has no such `Goal`."""
    goal = getattr(component, "goal", None)
    return goal if isinstance(goal, Goal) else None


def is_pacer(value: object) -> TypeIs[Pacer]:
    """Return whether `value` is an instance with the required members of a `Pacer`."""
    return not isinstance(value, type) and hasattr(value, "interval") and hasattr(value, "update")


def validate_pacer(owner: str, pacer: object) -> None:
    """Raise an `InputError` that names `owner` unless `pacer` is a valid `Pacer`."""
    validate_instance(owner, pacer)
    if not is_pacer(pacer):
        raise InputError(
            f"{owner} needs an `interval` and a method update(status); got {pacer!r:.60}"
        )
    parse_duration(f"{owner}'s interval", pacer.interval, zero=False)
