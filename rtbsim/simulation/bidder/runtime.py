"""A bidder during a run: its components, and its flight and reset processes."""

import copy
import functools
import math
from collections.abc import Callable

from rtbsim._core.durations import to_seconds
from rtbsim._core.validation import validate_float
from rtbsim.config.bidder import Bidder, Budget
from rtbsim.config.bidding_checks import validate_goal_for_value
from rtbsim.config.click_value import ClickValue, validate_click_value
from rtbsim.models.protocol import CTRModel
from rtbsim.pacing import Control
from rtbsim.pacing.protocol import Pacer, get_pacer_capabilities
from rtbsim.simulation import environment
from rtbsim.simulation.bidder.bid_pipeline import BidPipeline, Throttle
from rtbsim.simulation.bidder.budget import BudgetTracker
from rtbsim.simulation.bidder.pacer_group import PacedBidder, PacerScheduler
from rtbsim.simulation.bidder.planning import Planner
from rtbsim.simulation.bidder.win_collector import WinCollector
from rtbsim.simulation.context import Flight, RunContext
from rtbsim.simulation.environment import Process
from rtbsim.simulation.learning.model_runner import ModelRunner
from rtbsim.simulation.learning.retraining import BidderRetrainer
from rtbsim.simulation.observer import Observer
from rtbsim.strategies import Strategy
from rtbsim.units import BILLION, MILLION


class BidderRuntime:
    """One bidder's state in a run. User code receives a `BidderHandle` to it.

    quality_model: the exchange's quality model, if it has one.
    invalidate_schedule: called when the bidder's `BidPipeline.needs_python` may have changed.
    """

    def __init__(
        self,
        context: RunContext,
        bidder: Bidder,
        planner: Planner,
        pacer_scheduler: PacerScheduler,
        quality_model: ModelRunner | None,
        invalidate_schedule: Callable[[], None],
    ) -> None:
        engine = context.engine
        env = context.env
        self._context = context
        self._invalidate_schedule = invalidate_schedule
        self._value = bidder.value
        self.bidder = bidder
        self.index = engine.add_bidder(bidder.name, bidder.cap.impressions if bidder.cap else 0)
        self._state = engine.bidder_states[self.index]
        self._stats = engine.bidder_stats[self.index]
        self._flight = Flight(
            start=max(env.now, bidder.first_bid_time),
            end=math.inf if bidder.end is None else to_seconds(bidder.end),
        )
        self.model_runner = ModelRunner(
            context,
            bidder.name,
            bidder.model,
            with_ad=len(bidder.ads) > 1,
            retrains=bidder.retrain_every is not None,
        )
        self.invoker = self.model_runner.invoker
        warm_start_log = self.model_runner.fit_warm_start(bidder.warm_start)
        self.strategy: Strategy = self.invoker.call("strategy", copy.deepcopy, bidder.strategy)
        self.pacer: Pacer | None = self.invoker.call("pacer", copy.deepcopy, bidder.pacer)
        self.pipeline = BidPipeline(
            context,
            self.index,
            bidder,
            self.strategy,
            self.model_runner,
            quality_model,
            invalidate_schedule,
        )
        if warm_start_log is not None:
            warm_start_log = self.pipeline.add_click_values(warm_start_log)
        get_plan = functools.partial(self.invoker.call, "targeting", planner.get_plan, bidder)
        self.budget_tracker = BudgetTracker(context, self.index, get_plan, copy.copy(self._flight))
        self.trace: Observer | None = None
        self._budget_version = 0
        self.budget = bidder.budget
        self._retrainer = BidderRetrainer(
            context,
            bidder,
            self.index,
            self._flight,
            self.model_runner,
            {"strategy": self.strategy, "pacer": self.pacer},
            warm_start_log,
            self.pipeline.ad_click_counts,
            self.pipeline.mark_stale,
        )
        env.process(self._run_flight())
        if self.pacer is not None:
            self._start_pacing(self.pacer, pacer_scheduler)
        if bidder.cap and (cap_period := to_seconds(bidder.cap.period)):
            env.check_event_count(f"the frequency cap of {bidder.name!r}", cap_period)
            env.process(self._run_cap_resets(cap_period))

    @property
    def model(self) -> CTRModel:
        """This run's copy of the bidder's model, as last fitted."""
        return self.model_runner.model

    @property
    def value(self) -> ClickValue:
        """The value of a click, before pacing."""
        return self._value

    @value.setter
    def value(self, value: ClickValue) -> None:
        self._flush_trace()
        value = self.invoker.call("new value", validate_click_value, "value", value)
        validate_goal_for_value(self.bidder, value)
        self._value = value
        self.pipeline.set_value(value)

    @property
    def budget(self) -> Budget | float | None:
        """The budget as it was assigned. A total covers the whole run, past spend included."""
        return self._budget

    @budget.setter
    def budget(self, budget: Budget | float | None) -> None:
        env = self._context.env
        validated = self.invoker.call("new budget", Budget.from_value, budget)
        self._budget = budget
        self.budget_tracker.set_budget(validated, env.now)
        self._budget_version += 1
        if validated.per_period is not None:
            env.check_event_count(
                f"the budget of {self.bidder.name!r}", to_seconds(validated.period)
            )
            env.process(self._run_budget_resets(self._budget_version))

    def apply_control(self, control: float | Control) -> None:
        """Apply a pacer's output `control`: a multiplier or a `Control`."""
        throttle: Throttle = 1.0
        if isinstance(control, Control):
            multiplier = float(control.multiplier)
            throttle = control.throttle
        elif type(control) is float and 0 <= control < math.inf:
            multiplier = control
        else:
            multiplier = self.invoker.call("pacer", validate_float, "its multiplier", control)
        self.pipeline.set_pacing(multiplier, throttle)

    def get_total(self, name: str) -> float:
        """Return the running total `name` in currency units or as a count.

        name: "spend", "clicks", "conversions", or a floating-point field of `BIDDER_STATS`.
        """
        if name == "spend":
            return float(self._state["spend"] / BILLION)
        return float(self._stats[name] / (MILLION if name in ("clicks", "conversions") else 1))

    def deactivate(self) -> None:
        """Stop bidding permanently. Clicks in flight are still counted and billed."""
        now = self._context.env.now
        self._flush_trace()
        self._flight.end = min(self._flight.end, now)
        self._state["active"] = False
        self.budget_tracker.stop_planning(now)
        self._invalidate_schedule()

    def _flush_trace(self) -> None:
        """Call before changing `value` or `active`, since a trace reads their current values."""
        if self.trace:
            self.trace.flush_pending()

    def _run_flight(self) -> Process:
        env = self._context.env
        start = self._flight.start
        end = self._flight.end
        for time in sorted({max(start, to_seconds(ad.start)) for ad in self.bidder.ads}):
            if time < end:
                yield env.schedule_at(time, environment.RESET)
                self._flush_trace()
                if time == start:
                    self.budget_tracker.start_flight()
                self._state["active"] = env.now < self._flight.end
                self.pipeline.mark_stale()
                self._invalidate_schedule()
        if end < math.inf:
            yield env.schedule_at(max(end, env.now), environment.RESET)
            self.deactivate()

    def _run_budget_resets(self, budget_version: int) -> Process:
        env = self._context.env
        while self.budget_tracker.horizon_end < self._flight.end:
            yield env.schedule_at(self.budget_tracker.horizon_end, environment.RESET)
            if budget_version != self._budget_version:
                return
            self.budget_tracker.start_period(env.now)

    def _run_cap_resets(self, period: float) -> Process:
        calendar = self._context.config.traffic.calendar
        for time in calendar.iterate_period_ends(period, self._flight.start):
            yield self._context.env.schedule_at(time, environment.RESET)
            self._context.engine.reset_cap(self.index)

    def _start_pacing(self, pacer: Pacer, scheduler: PacerScheduler) -> None:
        context = self._context
        capabilities = get_pacer_capabilities(pacer)
        context.env.check_event_count(f"bidder {self.bidder.name!r}'s pacer", capabilities.interval)
        paced_bidder = PacedBidder(
            pacer=pacer,
            flight=self._flight,
            budget_tracker=self.budget_tracker,
            invoker=self.invoker,
            win_collector=WinCollector(context, self.index) if capabilities.itemised else None,
            apply_control=self.apply_control,
        )
        scheduler.add_bidder(paced_bidder, capabilities.interval)
