"""The parts of a running market that a user's process may read and change."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import ClassVar, Protocol

import simpy

from rtbsim._core.validation import validate_float
from rtbsim.config.bidder import Bidder, Budget
from rtbsim.config.click_value import ClickValue
from rtbsim.config.market import MarketConfig
from rtbsim.errors import InputError
from rtbsim.models.protocol import CTRModel
from rtbsim.pacing.protocol import Pacer
from rtbsim.results.result import Result
from rtbsim.simulation.bidder.runtime import BidderRuntime
from rtbsim.simulation.context import RunContext
from rtbsim.strategies import Strategy
from rtbsim.units import BILLION, MAX_SCORE, Duration, parse_duration, to_billionths


class _Handle:
    """Refuses assignment to every public attribute that has no setter."""

    __slots__ = ()
    _path: ClassVar[str]

    def __setattr__(self, name: str, value: object) -> None:
        descriptor = getattr(type(self), name, None)
        is_slot = name.startswith("_") and descriptor is not None
        if not (is_slot or getattr(descriptor, "fset", None)):
            raise InputError(
                f"cannot set {self._path}.{name} = {value!r:.60}: a process can set only "
                "sim.bidders[name].budget, sim.bidders[name].value, sim.exchange.reserve and "
                "sim.traffic.rate"
            )
        super().__setattr__(name, value)


class BidderHandle(_Handle):
    """`sim.bidders[name]`: `value` and `budget` are writable."""

    __slots__ = ("_runtime",)
    _path = "sim.bidders[name]"

    def __init__(self, runtime: BidderRuntime) -> None:
        self._runtime = runtime

    @property
    def model(self) -> CTRModel:
        """This run's copy of the bidder's model, as last fitted."""
        return self._runtime.model

    @property
    def strategy(self) -> Strategy:
        """This run's copy of the bidder's strategy."""
        return self._runtime.strategy

    @property
    def pacer(self) -> Pacer | None:
        """This run's copy of the bidder's pacer, or None."""
        return self._runtime.pacer

    @property
    def value(self) -> ClickValue:
        """The value of a click before pacing, as assigned: a number, expression or function."""
        return self._runtime.value

    @value.setter
    def value(self, value: ClickValue) -> None:
        self._runtime.value = value

    @property
    def budget(self) -> Budget | float | None:
        """The current budget. A total includes what has been spent.

        Assigning a number replaces the amount, and keeps `period`, `enforce` and `stop_latency`.
        Assigning a `Budget` or None replaces every setting.
        """
        return self._runtime.budget

    @budget.setter
    def budget(self, budget: Budget | float | None) -> None:
        current = self._runtime.budget
        if isinstance(current, Budget) and not isinstance(budget, Budget | None):
            call = self._runtime.invoker.call
            budget = call("new budget", _replace_amount, current, budget)
        self._runtime.budget = budget


def _replace_amount(budget: Budget, amount: float) -> Budget:
    if budget.per_period is None:
        return replace(budget, total=amount)
    if budget.total is None:
        return replace(budget, per_period=amount)
    raise InputError(
        f"budget = {amount!r:.60} could replace total ({budget.total:g}) or per_period "
        f"({budget.per_period:g}): assign Budget(total=..., per_period=...)"
    )


class ControllableRun(Protocol):
    """The members of a simulation that its handles use."""

    context: RunContext
    bidder_handles: dict[str, BidderHandle]
    traffic_rate: float

    def add_bidder(self, bidder: Bidder) -> None:
        """Validate `bidder` and start its processes."""

    def remove_bidder(self, name: str) -> None:
        """Deactivate the bidder called `name` permanently."""

    def set_traffic_rate(self, rate: float) -> None:
        """Reschedule the remaining requests at `rate` times the baseline volume."""

    def advance(self, time: float) -> None:
        """Run until `time` seconds."""

    def finish(self) -> Result:
        """Run to the end and return the result."""


class ExchangeHandle(_Handle):
    """`sim.exchange`: `reserve` is writable."""

    __slots__ = ("_engine",)
    _path = "sim.exchange"

    def __init__(self, simulation: ControllableRun) -> None:
        self._engine = simulation.context.engine

    @property
    def reserve(self) -> float:
        """The minimum score that can win."""
        return float(self._engine.exchange_state["reserve"] / BILLION)

    @reserve.setter
    def reserve(self, reserve: float) -> None:
        self._engine.exchange_state["reserve"] = to_billionths(
            validate_float("reserve", reserve, 0, MAX_SCORE)
        )


class TrafficHandle(_Handle):
    """`sim.traffic`: `rate` is writable."""

    __slots__ = ("_simulation",)
    _path = "sim.traffic"

    def __init__(self, simulation: ControllableRun) -> None:
        self._simulation = simulation

    @property
    def rate(self) -> float:
        """The request rate as a multiple of the baseline volume; initially 1."""
        return self._simulation.traffic_rate

    @rate.setter
    def rate(self, rate: float) -> None:
        rate = validate_float("sim.traffic.rate, a multiple of the baseline,", rate, 0, 1000)
        self._simulation.set_traffic_rate(rate)


class SimulationHandle(_Handle):
    """The `sim` that a process receives."""

    __slots__ = ("_simulation",)
    _path = "sim"

    def __init__(self, simulation: ControllableRun) -> None:
        self._simulation = simulation

    @property
    def env(self) -> simpy.Environment:
        """The SimPy environment."""
        return self._simulation.context.env

    @property
    def market(self) -> MarketConfig:
        """The market's settings at time 0."""
        return self._simulation.context.config

    @property
    def seed(self) -> int:
        """The seed of this run."""
        return self._simulation.context.seed

    @property
    def end(self) -> float:
        """The duration of the run in seconds."""
        return self._simulation.context.config.end

    @property
    def bidders(self) -> Mapping[str, BidderHandle]:
        """Every bidder by name, including removed ones."""
        return MappingProxyType(self._simulation.bidder_handles)

    @property
    def exchange(self) -> ExchangeHandle:
        """The exchange's writable settings."""
        return ExchangeHandle(self._simulation)

    @property
    def traffic(self) -> TrafficHandle:
        """The traffic's writable settings."""
        return TrafficHandle(self._simulation)

    def wait(self, duration: Duration) -> simpy.Timeout:
        """Return a timeout of `duration`, which may be text: `yield sim.wait("6h")`."""
        return self.env.timeout(parse_duration("the duration of sim.wait", duration))

    def add(self, bidder: Bidder) -> None:
        """Add `bidder`, whose name must be new in this run."""
        self._simulation.add_bidder(bidder)

    def remove(self, name: str) -> None:
        """Deactivate the bidder called `name` permanently. It stays in the results."""
        self._simulation.remove_bidder(name)


class RunHandle(SimulationHandle):
    """What `Market.start` returns: a `SimulationHandle` that also advances the run."""

    __slots__ = ()

    def advance(self, time: float) -> None:
        """Run until `time` seconds; pause after its control events and before its requests."""
        self._simulation.advance(time)

    def finish(self) -> Result:
        """Run to the end and return the result."""
        return self._simulation.finish()
