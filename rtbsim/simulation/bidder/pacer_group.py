"""The pacing processes. Pacers with equal update times share one process and one status table."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from rtbsim._core.binding import bind_kernel
from rtbsim._core.durations import to_seconds
from rtbsim._core.jit import Kernel, compile_loop
from rtbsim.pacing import Control
from rtbsim.pacing.compiled import CompiledPacer, get_update_kernel, share_states
from rtbsim.pacing.protocol import Pacer
from rtbsim.pacing.records import CONTROL_RECORD, read_status, write_status
from rtbsim.simulation import environment
from rtbsim.simulation.bidder.budget import BudgetTracker
from rtbsim.simulation.bidder.status_table import StatusTable
from rtbsim.simulation.bidder.win_collector import WinCollector
from rtbsim.simulation.context import Flight, RunContext
from rtbsim.simulation.environment import Process
from rtbsim.simulation.user_code import UserCodeInvoker


class PacedBidder(NamedTuple):
    """The components of one bidder that its pacing process uses."""

    pacer: Pacer
    flight: Flight
    budget_tracker: BudgetTracker
    invoker: UserCodeInvoker
    win_collector: WinCollector | None
    apply_control: Callable[[float | Control], None]


class _PacerGroup(ABC):
    """Bidders whose pacers wake at `start` and then every `interval` seconds."""

    def __init__(self, context: RunContext, start: float, interval: float) -> None:
        self._context = context
        self._start = start
        self._interval = interval
        self._report_lag = to_seconds(context.config.exchange.report_lag)
        self._bidders: list[PacedBidder] = []
        self._has_stale_horizons = False
        self._earliest_end = -math.inf
        self.has_started = False
        context.env.process(self._run_updates())

    def add_bidder(self, bidder: PacedBidder) -> None:
        """Add `bidder`, which is possible until `has_started`."""
        self._bidders.append(bidder)
        bidder.budget_tracker.on_change = self._mark_horizons_stale

    def _mark_horizons_stale(self) -> None:
        self._has_stale_horizons = True

    def _run_updates(self) -> Process:
        env = self._context.env
        start = self._start
        interval = self._interval
        yield env.schedule_at(start, environment.PACE)
        self.has_started = True
        self._bidders = [bidder for bidder in self._bidders if start < bidder.flight.end]
        if not self._bidders:
            return
        table = StatusTable(self._context.engine, self._list_trackers(), start)
        self._has_stale_horizons = False
        self._load_bidders(table)
        if self._report_lag:
            env.process(self._run_lagged_reports(table))
        now = start
        for k in itertools.count(1):
            if not self._report_lag:
                table.read_current_spend()
            elif now - self._report_lag > start:
                table.dequeue_spend_reports()
            table.update_statuses(now, interval)
            self._update_pacers(table.statuses)
            now = start + k * interval
            yield env.schedule_at(now, environment.PACE)
            if self._has_stale_horizons or now >= self._earliest_end:
                self._refresh_table(table, now)
                if not self._bidders:
                    return

    def _run_lagged_reports(self, table: StatusTable) -> Process:
        """Record the spend `report_lag` seconds before each update, if that is after the start."""
        for k in itertools.count():
            if (time := self._start + k * self._interval - self._report_lag) > self._start:
                yield self._context.env.schedule_at(time, environment.LEARN)
                if not self._bidders:
                    return
                table.enqueue_spend_reports()

    def _list_trackers(self) -> list[BudgetTracker]:
        return [bidder.budget_tracker for bidder in self._bidders]

    def _refresh_table(self, table: StatusTable, now: float) -> None:
        """Drop the bidders whose flight has ended by `now`, and reload the others' horizons."""
        self._has_stale_horizons = False
        indices = [index for index, bidder in enumerate(self._bidders) if now < bidder.flight.end]
        if len(indices) < len(self._bidders):
            self._bidders = [self._bidders[index] for index in indices]
            if not indices:
                return
            table.select_bidders(indices)
            self._load_bidders(table)
        table.load_horizons(self._list_trackers())

    def _load_bidders(self, table: StatusTable) -> None:
        """Rebuild what derives from the list of bidders."""
        self._earliest_end = min(bidder.flight.end for bidder in self._bidders)

    @abstractmethod
    def _update_pacers(self, statuses: np.ndarray) -> None:
        """Pass each pacer its record of `statuses`, and apply its output."""


class _PythonPacerGroup(_PacerGroup):
    """Calls each pacer's `update`, in the order in which the bidders were added."""

    def _update_pacers(self, statuses: np.ndarray) -> None:
        for index, (pacer, _, _, invoker, collector, apply_control) in enumerate(self._bidders):
            status = read_status(statuses, index, collector.drain_wins() if collector else None)
            apply_control(invoker.call("pacer", pacer.update, status))


@compile_loop
def _apply_controls(controls: np.ndarray, targets: np.ndarray, bidder_states: np.ndarray) -> int:
    """Apply `controls` as `BidPipeline.set_pacing` does. Return a NaN's index, or -1.

    targets: for each control, the bidder's index.
    """
    for index in range(len(controls)):
        multiplier = controls[index].multiplier
        if multiplier != multiplier:
            return index
        state = bidder_states[targets[index]]
        state.multiplier = multiplier
        state.scale = state.value * multiplier if state.is_truthful else multiplier
        state.throttle = controls[index].throttle
    return -1


class _CompiledPacerGroup(_PacerGroup):
    """Updates built-in pacers that have the same kernel in one call."""

    def _load_bidders(self, table: StatusTable) -> None:
        super()._load_bidders(table)
        bidders = self._bidders
        self._pacers = [cast(CompiledPacer, bidder.pacer) for bidder in bidders]
        self._correcting = [pair for pair in enumerate(self._pacers) if pair[1].corrects_status]
        self._states = share_states(self._pacers)
        self._controls = np.empty(len(bidders), CONTROL_RECORD)
        self._targets = np.array(
            [bidder.budget_tracker.bidder_index for bidder in bidders], np.int64
        )
        self._bidder_states = self._context.engine.bidder_states
        self._update_states = bind_kernel(
            get_update_kernel(self._pacers[0]), self._states, table.statuses, self._controls
        )
        self._apply_controls = bind_kernel(
            _apply_controls, self._controls, self._targets, self._bidder_states
        )

    def _update_pacers(self, statuses: np.ndarray) -> None:
        if self._correcting:
            for index, pacer in self._correcting:
                write_status(statuses, index, pacer.correct_status(read_status(statuses, index)))
            self._correcting = [pair for pair in self._correcting if pair[1].corrects_status]
        self._update_states(self._states, statuses, self._controls)
        index = self._apply_controls(self._controls, self._targets, self._bidder_states)
        if index >= 0:
            validate = self._pacers[index].validate_multiplier
            status = read_status(statuses, index)
            self._bidders[index].invoker.call("pacer", validate, math.nan, status)


class PacerScheduler:
    """Assigns each paced bidder of a run to the process that wakes its pacer."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._groups: dict[tuple[float, float, Kernel | None], _PacerGroup] = {}

    def add_bidder(self, bidder: PacedBidder, interval: float) -> None:
        """Update the pacer of `bidder` at the start of its flight, then every `interval`."""
        kernel = None if bidder.win_collector else get_update_kernel(bidder.pacer)
        key = (bidder.flight.start, interval, kernel)
        if key not in self._groups or self._groups[key].has_started:
            group_class = _PythonPacerGroup if kernel is None else _CompiledPacerGroup
            self._groups[key] = group_class(self._context, bidder.flight.start, interval)
        self._groups[key].add_bidder(bidder)
