"""The contracts of a strategy and an ad selector. No other module reads optional attributes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import polars as pl

from rtbsim.errors import InputError
from rtbsim.models.protocol import declares_weights
from rtbsim.strategies.base import PerAuction, Strategy
from rtbsim.traffic import Curve

type LearnCallback = Callable[[pl.DataFrame, float], object]
"""The method `learn(log, time)` of a strategy or a pacer."""


class AdSelector(Protocol):
    """Selects the ad that a bidder with several ads enters. It has no optional members."""

    def __call__(self, pctr: np.ndarray, clicks: np.ndarray, noise: np.ndarray, /) -> np.ndarray:
        """Return a score for each ad and request. The ad with the highest score is entered.

        pctr: the bidder's predictions, ads × requests.
        clicks: the number of reported clicks of each ad.
        noise: uniform random numbers, ads × requests.
        """


@dataclass(frozen=True, slots=True)
class StrategyCapabilities:
    """The members of a `Strategy` other than `bids`.

    per_click: True for bids per click, False for bids per impression.
    paces_click_value: True if a pacer's multiplier scales the click value instead of the bids.
    learn: receives the bidder's log at each retraining. None if undefined.
    uses_weights: True if `learn` weights rows by `weight`. Otherwise it gets an even sample.
    set_plan: receives the bidder's plan. None unless a subclass of `PerAuction` overrides it.
    """

    per_click: bool
    paces_click_value: bool
    learn: LearnCallback | None
    uses_weights: bool
    set_plan: Callable[[Curve], object] | None


def get_strategy_capabilities(strategy: Strategy) -> StrategyCapabilities:
    """Read the optional members of `strategy`."""
    set_plan = None
    if isinstance(strategy, PerAuction) and type(strategy).set_plan is not PerAuction.set_plan:
        set_plan = strategy.set_plan
    return StrategyCapabilities(
        per_click=bool(strategy.per_click),
        paces_click_value=bool(strategy.paces_click_value),
        learn=get_learn_callback(strategy),
        uses_weights=declares_weights(strategy),
        set_plan=set_plan,
    )


def get_learn_callback(component: object) -> LearnCallback | None:
    """Return the `learn` method of a strategy or a pacer, or None if it has none."""
    learn = getattr(component, "learn", None)
    return learn if callable(learn) else None


def validate_instance(owner: str, component: object) -> None:
    """Raise an `InputError` that names `owner` if `component` is a class."""
    if isinstance(component, type):
        name = component.__name__
        raise InputError(f"{owner} is a class: call it, as {name}()")


def validate_strategy(owner: str, strategy: object) -> None:
    """Raise an `InputError` that names `owner` unless `strategy` is a `Strategy` with a unit."""
    validate_instance(owner, strategy)
    if not isinstance(strategy, Strategy) or not hasattr(strategy, "per_click"):
        raise InputError(
            f"{owner} must state its unit: wrap a function as strategies.PerClick(f) or "
            "strategies.PerImpression(f), or set `per_click` in a subclass of Strategy; "
            f"got {strategy!r:.60}"
        )


def validate_ad_selector(owner: str, selector: object) -> None:
    """Raise an `InputError` that names `owner` unless `selector` is an `AdSelector`."""
    validate_instance(owner, selector)
    if not callable(selector):
        raise InputError(
            f"{owner} must be strategies.Greedy(), Epsilon(), Thompson() or a function "
            f"choice(pctr, clicks, noise); got {selector!r:.60}"
        )
