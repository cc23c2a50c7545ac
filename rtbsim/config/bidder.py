"""The description of a bidder."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import cast

import polars as pl

from rtbsim import models
from rtbsim._core.durations import to_seconds
from rtbsim._core.validation import (
    set_frozen_fields,
    validate_choice,
    validate_flag,
    validate_float,
    validate_integer,
    validate_sequence,
    validate_type,
)
from rtbsim.config.click_value import ClickValue, validate_click_value
from rtbsim.errors import InputError
from rtbsim.models.protocol import CTRModel, get_model_capabilities, validate_model
from rtbsim.pacing.protocol import Pacer, validate_pacer
from rtbsim.strategies import Greedy, Strategy, Truthful
from rtbsim.strategies.protocol import (
    AdSelector,
    get_learn_callback,
    validate_ad_selector,
    validate_strategy,
)
from rtbsim.traffic import Curve
from rtbsim.units import MAX_AMOUNT, Duration, parse_duration

MAX_ADS = 1000


@dataclass(frozen=True)
class Budget:
    """A limit on spend. By default it is enforced in every auction.

    total: the limit for the whole flight.
    per_period: the limit for each period.
    period: the length of a period. Periods count from time 0 or, on a dated log, local midnight.
    enforce: with False, only the pacer limits spend, and overspend is billed.
    stop_latency: the delay between reaching a limit and the end of bidding. Overspend is billed.
    """

    total: float | None = None
    per_period: float | None = None
    period: Duration = "1d"
    _: KW_ONLY
    enforce: bool = True
    stop_latency: Duration = 0.0

    def __post_init__(self) -> None:
        for name in ("total", "per_period"):
            if (amount := getattr(self, name)) is not None:
                set_frozen_fields(
                    self, **{name: validate_float(f"a budget's {name}", amount, 0, MAX_AMOUNT)}
                )
        set_frozen_fields(
            self,
            period=parse_duration("a budget's period", self.period, zero=False),
            enforce=validate_flag("a budget's enforce", self.enforce),
            stop_latency=parse_duration("a budget's stop_latency", self.stop_latency),
        )
        if self.stop_latency and not self.enforce:
            raise InputError(
                f"a budget with enforce=False never stops: drop stop_latency={self.stop_latency:g}"
            )

    @property
    def has_limit(self) -> bool:
        """Whether `total` or `per_period` is set."""
        return self.total is not None or self.per_period is not None

    @classmethod
    def from_value(cls, budget: Budget | float | None) -> Budget:
        """Return `budget` unchanged if it is a `Budget`, and otherwise as the `total` of one."""
        if isinstance(budget, Budget):
            return budget
        return NO_BUDGET if budget is None else cls(budget, period=NO_BUDGET.period)

    def __mul__(self, factor: float) -> Budget:
        return replace(
            self,
            total=None if self.total is None else self.total * factor,
            per_period=None if self.per_period is None else self.per_period * factor,
        )

    __rmul__ = __mul__


NO_BUDGET = Budget()


@dataclass(frozen=True)
class FrequencyCap:
    """A limit on a bidder's impressions for each user.

    impressions: the maximum in one period.
    period: the length of a period, whose boundaries are those of a `Budget`. None never resets.
    """

    impressions: int
    period: Duration | None = "1d"

    def __post_init__(self) -> None:
        set_frozen_fields(
            self, impressions=validate_integer("a cap's impressions", self.impressions, 1, 65_535)
        )
        if self.period is not None:
            set_frozen_fields(
                self, period=parse_duration("a cap's period", self.period, zero=False)
            )


@dataclass(frozen=True)
class Jitter:
    """A random log-normal factor on some bids, which gives a model exogenous variation.

    share: the initial fraction of bids that are jittered.
    spread: the standard deviation of the log of the factor.
    fade: each retraining sets the fraction to share / (1 + age / fade). None keeps it constant.
    """

    share: float = 0.1
    spread: float = 0.4
    fade: Duration | None = "1d"

    def __post_init__(self) -> None:
        validate_float("Jitter's share", self.share, 0, 1)
        validate_float("Jitter's spread", self.spread, 0, 3)
        if self.fade is not None:
            set_frozen_fields(self, fade=parse_duration("Jitter's fade", self.fade, zero=False))


@dataclass(frozen=True)
class Ad:
    """A creative.

    name: determines the ad's true CTR. None is the default ad.
    start: the time from which it can be shown.
    """

    name: str | None
    start: Duration = 0.0

    def __post_init__(self) -> None:
        if self.name is not None and (not isinstance(self.name, str) or not self.name):
            raise InputError(f"an ad's name must be text, not {self.name!r}")
        set_frozen_fields(self, start=parse_duration("an ad's start", self.start))


@dataclass(frozen=True)
class Bidder:
    """An advertiser's campaign.

    name: unique in its market. It keys the bidder's random streams.
    model: the pCTR model.
    value: the value of a click: a number, a polars expression on the features and `time`, or a
        function from a `strategies.RequestBatch` to the value of each request.
    strategy: converts pCTRs to bids.
    pacer: adjusts bids or participation at intervals, or None.
    budget: a total, a `Budget`, or None for no limit.
    ad: a name, an `Ad`, or a list of them. None is the default ad.
    retrain_every: the interval between refits. None never refits.
    warm_start: a log, or its path, on which the model is fitted before the run.
    start, end: the flight. With `end=None` it lasts until the end of the run.
    targeting: a boolean polars expression on the features and `time`.
    cap: a frequency cap, or None.
    choice: selects one of several ads for each request.
    plan: the shape of planned spend: "traffic" for the traffic forecast, "even", or a `Curve`.
    jitter: random variation of bids. With None, the model's `wants_jitter` decides.
    history_rows: the sample size of each of the clicks, other wins and losses in the training
        history. None is 20,000, or 250,000 for a model that learns without `uses_weights`.
    memory: the maximum age of a row in that history. None is unlimited.
    """

    name: str
    model: CTRModel = field(default_factory=models.CE)
    value: ClickValue = 1.0
    strategy: Strategy = field(default_factory=Truthful)
    pacer: Pacer | None = None
    budget: Budget | float | None = None
    ad: Ad | str | Sequence[Ad | str | None] | None = None
    retrain_every: Duration | None = "1h"
    warm_start: pl.DataFrame | str | Path | None = field(default=None, repr=False)
    _: KW_ONLY
    start: Duration = 0.0
    end: Duration | None = None
    targeting: pl.Expr | None = None
    cap: FrequencyCap | None = None
    choice: AdSelector = field(default_factory=Greedy)
    plan: Curve | str = "traffic"
    jitter: Jitter | None = None
    history_rows: int | None = None
    memory: Duration | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise InputError(f"a bidder's name must be text, not {self.name!r}")
        try:
            self._validate_components()
            self._validate_parameters()
        except InputError as error:
            raise InputError(f"bidder {self.name!r}: {error}") from None

    @cached_property
    def ads(self) -> list[Ad]:
        """The parameter `ad` as a list of `Ad`."""
        entries = self.ad if isinstance(self.ad, list | tuple) else [cast(Ad | str | None, self.ad)]
        return [ad if isinstance(ad, Ad) else Ad(ad) for ad in entries]

    @property
    def first_bid_time(self) -> float:
        """The first time, in seconds, at which both the flight and an ad have started."""
        return max(to_seconds(self.start), min(to_seconds(ad.start) for ad in self.ads))

    @property
    def has_learning_callback(self) -> bool:
        """Whether the strategy or the pacer defines `learn`."""
        return any(map(get_learn_callback, (self.strategy, self.pacer)))

    @property
    def reads_history(self) -> bool:
        """Whether the model, strategy, pacer or ad selection learns from the bidder's history."""
        model_learns = get_model_capabilities(self.model).learns
        return model_learns or self.has_learning_callback or len(self.ads) > 1

    def _validate_components(self) -> None:
        validate_model("its model", self.model)
        if self.strategy is None:
            set_frozen_fields(self, strategy=Truthful())
        validate_strategy("its strategy", self.strategy)
        if self.pacer is not None:
            validate_pacer("its pacer", self.pacer)
        validate_ad_selector("its choice", self.choice)
        if not isinstance(self.warm_start, pl.DataFrame | str | Path | None):
            raise InputError(
                "its warm_start must be a path, or a frame from read_log, not "
                f"{self.warm_start!r:.60}"
            )
        if not isinstance(self.targeting, pl.Expr | None):
            raise InputError(
                'its targeting must be a polars expression, such as pl.col("x0") > 0, not '
                f"{self.targeting!r:.60}"
            )
        validate_type("its cap", self.cap, FrequencyCap, optional=True)
        validate_type("its jitter", self.jitter, Jitter, optional=True)

    def _validate_parameters(self) -> None:
        Budget.from_value(self.budget)
        if isinstance(self.ad, list | tuple):
            validate_sequence("its ads", self.ad, 1, MAX_ADS)
        if not isinstance(self.plan, Curve):
            validate_choice("its plan, unless a Curve,", self.plan, "traffic", "even")
        if len({ad.name for ad in self.ads}) < len(self.ads):
            raise InputError(f"it lists an ad twice: ad={self.ad!r:.200}")
        set_frozen_fields(
            self,
            value=validate_click_value("its value", self.value),
            start=parse_duration("its start", self.start),
        )
        if self.history_rows is not None:
            set_frozen_fields(
                self, history_rows=validate_integer("its history_rows", self.history_rows, 2)
            )
        for name in ("retrain_every", "end", "memory"):
            if (duration := getattr(self, name)) is not None:
                set_frozen_fields(
                    self, **{name: parse_duration(f"its {name}", duration, zero=False)}
                )
        if self.end is not None and to_seconds(self.end) <= self.first_bid_time:
            raise InputError(
                f"its flight ends before it starts: end ({self.end:g} s) must be later than the "
                f"start of the bidder and of its first ad ({self.first_bid_time:g} s)"
            )
