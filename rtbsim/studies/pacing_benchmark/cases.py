"""The synthetic cases of the pacing suite. In each, the tested bidder has a fixed pCTR model."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import polars as pl

from rtbsim import models, strategies
from rtbsim._core.durations import to_seconds
from rtbsim._core.validation import validate_float, validate_type
from rtbsim.config.bidder import Bidder, Budget
from rtbsim.config.exchange import Exchange
from rtbsim.errors import InputError
from rtbsim.market import Market
from rtbsim.pacing import Goal
from rtbsim.simulation.handles import SimulationHandle
from rtbsim.studies.replication.run_warnings import suppress_run_warnings
from rtbsim.traffic import Burst, Curve, Outside, SyntheticTraffic

TESTED_BIDDER = "paced"
HOUR = 3600.0
DAY = 86400.0


@dataclass(frozen=True)
class PacingSetting:
    """The parameters that the suite's cases share.

    requests_per_day: the mean traffic volume.
    tightness: the budget, as a fraction of what the bidder would spend without one.
    value: the value of a click. Prices scale with it, so it is the currency unit.
    ctr: the mean click rate.
    price: the median of the outside demand, as a fraction of an average request's value.
    spread: the standard deviation of the log of the outside demand.
    world_seed: the seed of the click model and the ads.
    goal: the pacers' objective and cost limit.
    """

    requests_per_day: float = 50_000
    tightness: float = 0.25
    value: float = 1.0
    ctr: float = 0.003
    price: float = 0.5
    spread: float = 1.0
    world_seed: int = 0
    goal: Goal = field(default_factory=Goal)

    def __post_init__(self) -> None:
        for name in ("requests_per_day", "tightness", "value", "ctr", "price"):
            validate_float(f"the suite's {name}", getattr(self, name), 1e-9)
        validate_type("the suite's goal", self.goal, Goal)
        if self.goal.maximise == "conversions" or self.goal.cpa:
            raise InputError(
                f"the suite has no conversions, so goal must be profit or clicks without cpa, not "
                f"{self.goal}"
            )
        self.traffic()

    def validate_for_log(self) -> None:
        """Refuse a changed setting of the synthetic cases when only a log is run."""
        for setting in fields(self):
            value = getattr(self, setting.name)
            if setting.name not in ("tightness", "goal") and value != setting.default:
                raise InputError(
                    f"the setting {setting.name}={value!r} describes synthetic traffic, and has no "
                    "effect on a log: only tightness and goal apply"
                )

    def traffic(self, *bursts: Burst) -> SyntheticTraffic:
        """Return the cases' traffic, with `bursts` added."""
        return SyntheticTraffic(
            self.requests_per_day,
            ctr=self.ctr,
            outside=Outside(self.price * self.ctr * self.value, self.spread),
            world_seed=self.world_seed,
            hidden=0.0,
            bursts=bursts,
        )

    def bidder(self, name: str = TESTED_BIDDER, **settings: Any) -> Bidder:
        """Return a bidder called `name` that knows the true CTR, with further `Bidder` settings."""
        return Bidder(name, models.Oracle(), self.value, retrain_every="2h", **settings)


@dataclass(frozen=True)
class Case:
    """One test case.

    market: the market without budgets, pacers or processes.
    tightness: each bidder's daily budget, as a fraction of its daily spend in `market`.
    disturbance_time: the time from which settling time and overshoot are measured.
    process: a process to add to the market.
    budget: the only bidder's daily budget, which overrides `tightness`.
    """

    market: Market
    tightness: float
    disturbance_time: float = 0.0
    process: Callable[[SimulationHandle], Generator[object]] | None = None
    budget: float | None = None

    def compute_budgets(self, seed: int) -> list[float]:
        """Return each bidder's daily budget for the run on `seed`."""
        if self.budget is not None:
            return [self.budget]
        day_count = np.ceil((self.market.end - to_seconds(self.market.burn_in)) / DAY)
        market = replace(self.market, report_every=DAY)  # only the totals are read
        return (self.tightness * measure_spend(market, seed) / day_count).to_list()

    def create_market(
        self, add_pacer: Callable[[Bidder], Bidder], budgets: list[float], enforce: bool
    ) -> Market:
        """Return the market with its process, `budgets`, and `add_pacer` applied to each bidder."""
        limit_name = "per_period" if self.market.end > DAY else "total"
        bidders = [
            add_pacer(replace(bidder, budget=Budget(**{limit_name: amount}, enforce=enforce)))
            for bidder, amount in zip(self.market.bidders, budgets, strict=True)
        ]
        processes = [self.process] if self.process else []
        return replace(self.market, bidders=bidders, processes=processes)


def scale_tested_budget(sim: SimulationHandle, factor: float) -> None:
    """Multiply the tested bidder's budget by `factor`."""
    bidder = sim.bidders[TESTED_BIDDER]
    bidder.budget = Budget.from_value(bidder.budget) * factor


def measure_spend(market: Market, seed: int) -> pl.Series:
    """Run `market` on `seed`, and return each bidder's spend."""
    with suppress_run_warnings():
        return market.run(seed).summary["spend"]


def create_synthetic_cases(setting: PacingSetting) -> dict[str, Case]:
    """Return the synthetic cases for `setting`, by name."""

    def create_market(
        bidders: Sequence[Bidder] = (setting.bidder(),),
        bursts: Sequence[Burst] = (),
        exchange: Exchange | None = None,
        day_count: int = 1,
    ) -> Market:
        return Market(
            setting.traffic(*bursts),
            bidders,
            exchange or Exchange(),
            day_count * DAY,
            report_every="5min",
            allow_unused=True,
        )

    def add_rival(sim: SimulationHandle) -> Generator[object]:
        yield sim.wait("12h")
        sim.add(replace(setting.bidder("rival", ad="rival"), value=0.3 * setting.value))

    def cut_budget(sim: SimulationHandle) -> Generator[object]:
        yield sim.wait("12h")
        scale_tested_budget(sim, 0.6)

    tightness = setting.tightness
    plain_market = create_market()
    late_forecast = Curve(np.roll(Curve.typical().rates[:24], 3))
    rivals = [setting.bidder(f"rival {i}", ad=f"ad {i}") for i in range(4)]
    crowded_market = create_market([setting.bidder(), *rivals], exchange=Exchange(slots=[1.0, 0.6]))
    first_price_market = create_market(
        [setting.bidder(strategy=strategies.Shading())], exchange=Exchange(pricing="first")
    )
    return {
        "calm day": Case(plain_market, tightness),
        "wrong forecast": Case(create_market([setting.bidder(plan=late_forecast)]), tightness),
        "spike": Case(create_market(bursts=[Burst("14h", "1h", 5)]), tightness, 14 * HOUR),
        "outage": Case(create_market(bursts=[Burst("11h", "3h", 0)]), tightness, 14 * HOUR),
        "rival enters": Case(plain_market, tightness, 12 * HOUR, add_rival),
        "budget cut": Case(plain_market, tightness, 12 * HOUR, cut_budget),
        "late reports": Case(create_market(exchange=Exchange(report_lag="30min")), tightness),
        "midnight reset": Case(create_market(day_count=3), tightness, DAY),
        "tiny budget": Case(plain_market, tightness / 50),
        "slack budget": Case(plain_market, 2.0),
        "everyone paces": Case(crowded_market, tightness),
        "first price": Case(first_price_market, tightness),
    }
