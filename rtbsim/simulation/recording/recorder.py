"""Takes a snapshot of the running totals at each reporting interval, and creates the `Result`."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rtbsim._core.escaping import escape_line
from rtbsim._core.files import validate_path
from rtbsim.config.bidder import Bidder
from rtbsim.errors import ResultWarning
from rtbsim.results.aggregation import REPORTED_STATS, BidderSnapshot, RunTotals, build_tables
from rtbsim.results.result import Result
from rtbsim.results.snapshots import SnapshotTable
from rtbsim.simulation import environment
from rtbsim.simulation.bidder.runtime import BidderRuntime
from rtbsim.simulation.context import RunContext
from rtbsim.simulation.environment import Process
from rtbsim.simulation.learning.model_runner import ModelRunner
from rtbsim.simulation.recording.auction_log import AuctionLog
from rtbsim.simulation.recording.calibration import CalibrationStats
from rtbsim.simulation.recording.diagnostics import FirstBlockStats, collect_warnings
from rtbsim.simulation.recording.imputation_stats import create_imputation_stats
from rtbsim.simulation.recording.trace import Trace

_PACKAGE_DIRECTORY = f"{Path(__file__).parents[2]}{os.sep}"


class Recorder:
    """Owns everything that a run records. `record` and `watch` are as in `Market.run`."""

    def __init__(
        self, context: RunContext, record: bool | str | Path, watch: Sequence[str]
    ) -> None:
        self._context = context
        self._watched_names = watch
        self._is_closed = False
        directory = None if record in (True, False, None) else validate_path("record", record)
        self._auction_log = AuctionLog(context, directory) if record else None
        self._bidders: list[BidderRuntime] = []
        self._traces: dict[str, Trace] = {}
        self._calibration_stats: CalibrationStats | None = None
        self._first_block_stats = FirstBlockStats(context.observers)
        self._imputation_stats = create_imputation_stats(context)
        self._snapshots = SnapshotTable(len(context.config.report_times))
        self._exchange_states: list[np.void] = []

    def register_bidder(self, runtime: BidderRuntime) -> None:
        """Start recording the bidder `runtime`."""
        context = self._context
        bidder = runtime.bidder
        self._bidders.append(runtime)
        if self._imputation_stats:
            self._imputation_stats.register_bidder(runtime.index)
        if bidder.name in self._watched_names:
            self._traces[bidder.name] = runtime.trace = Trace(context, bidder, runtime.index)
        if runtime.model_runner.learns and context.stream.has_true_ctr:
            self._calibration_stats = self._calibration_stats or CalibrationStats(context)
            self._calibration_stats.register_bidder(runtime.index, runtime.model_runner)

    def run_snapshots(self) -> Process:
        """Record a snapshot at the end of each reporting interval except the last."""
        context = self._context
        for time in context.config.report_times[1:-1].tolist():
            yield context.env.schedule_at(time, environment.SNAPSHOT)
            self._record_snapshot()
            context.engine.exchange_state["interval"] += 1

    def close(self) -> None:
        """Deliver all pending feedback, take the last snapshot and close the observers, once."""
        if self._is_closed:
            return
        self._is_closed = True
        context = self._context
        context.engine.deliver_feedback(context.config.end)
        self._record_snapshot()
        context.engine.deliver_feedback(math.inf)
        context.observers.close()

    def create_result(self, quality_model: ModelRunner | None) -> Result:
        """Issue the run's warnings and return its result. `close` must have been called."""
        context = self._context
        summary, timeline, exchange = build_tables(self._get_run_totals())
        messages = collect_warnings(context, self._bidders, quality_model, self._first_block_stats)
        if self._imputation_stats:
            summary = summary.with_columns(self._imputation_stats.create_summary_columns())
            messages += self._imputation_stats.iterate_warnings(summary)
        messages += [
            f"watch names {name!r}, but no process added that bidder, so it has no trace"
            for name in self._watched_names
            if name not in self._traces
        ]
        for message in messages:
            warnings.warn(
                escape_line(message), ResultWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,)
            )
        return Result(
            summary=summary,
            timeline=timeline,
            exchange=exchange,
            models={each.bidder.name: each.model for each in self._bidders},
            quality=quality_model.model if quality_model else None,
            warnings=messages,
            seed=context.seed,
            market=context.config,
            record=self._auction_log.buffer if self._auction_log else None,
            traces={name: trace.buffer for name, trace in self._traces.items()},
            bidders={each.bidder.name: _get_final_settings(each) for each in self._bidders},
        )

    def discard_files(self) -> None:
        """Remove the temporary files of a run that failed, and release its `record` directory."""
        for observer in (self._auction_log, *self._traces.values()):
            if observer is not None:
                observer.buffer.discard()

    def _record_snapshot(self) -> None:
        engine = self._context.engine
        now = self._context.env.now
        bidder_count = len(self._bidders)
        stats = engine.bidder_stats[:bidder_count]
        states = engine.bidder_states[:bidder_count]
        totals = {name: stats[name] for name in (*REPORTED_STATS, "in_flight")}
        totals |= {name: states[name] for name in ("spend", "multiplier")}
        planned_spend = [each.budget_tracker.update_planned_spend(now) for each in self._bidders]
        totals["planned_spend"] = np.array(planned_spend, float)
        if self._calibration_stats:
            totals |= self._calibration_stats.get_totals(bidder_count)
        self._snapshots.append_snapshot(totals, bidder_count)
        self._exchange_states.append(engine.exchange_state.copy())

    def _get_run_totals(self) -> RunTotals:
        context = self._context
        bidders = [
            BidderSnapshot(
                each.bidder.name, each.model, each.budget_tracker.horizon_budget < math.inf
            )
            for each in self._bidders
        ]
        return RunTotals(
            config=context.config,
            bidders=bidders,
            snapshots=self._snapshots,
            exchange_states=self._exchange_states,
            deferred_charges=context.engine.state.ledger.deferred_charges,
            has_true_ctr=context.stream.has_true_ctr,
            is_weighted=context.stream.weighted,
        )


def _get_final_settings(runtime: BidderRuntime) -> Bidder:
    """Return the bidder's settings, with its budget at the end of the run."""
    bidder = runtime.bidder
    return bidder if runtime.budget is bidder.budget else replace(bidder, budget=runtime.budget)
