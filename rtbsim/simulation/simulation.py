"""One run of a market: its components, and the processes for arrivals, clearing and feedback."""

from collections.abc import Callable, Generator, Sequence
from pathlib import Path

from rtbsim.config.bidder import Bidder
from rtbsim.config.market import MarketConfig
from rtbsim.config.validation import validate_added_bidder
from rtbsim.errors import InputError
from rtbsim.results.result import Result
from rtbsim.simulation import environment
from rtbsim.simulation.bid_scheduler import BidScheduler
from rtbsim.simulation.bidder.pacer_group import PacerScheduler
from rtbsim.simulation.bidder.planning import Planner
from rtbsim.simulation.bidder.runtime import BidderRuntime
from rtbsim.simulation.context import create_run_context
from rtbsim.simulation.environment import Process
from rtbsim.simulation.handles import BidderHandle, SimulationHandle
from rtbsim.simulation.learning.model_runner import ModelRunner
from rtbsim.simulation.learning.retraining import QualityRetrainer
from rtbsim.simulation.recording.recorder import Recorder
from rtbsim.traffic.block import Block


class Simulation:
    """The components and processes of one run. User code receives a `SimulationHandle` to it.

    A policy changes only at an event, so the exchange clears all requests up to the next event in
    one batch. The result equals that of one event for each request.

    `Market.run` documents the parameters.
    """

    def __init__(
        self,
        config: MarketConfig,
        seed: int,
        record: bool | str | Path = False,
        watch: Sequence[str] = (),
        progress: Callable[[float], object] | None = None,
    ) -> None:
        self.context = create_run_context(config, seed)
        self.end = config.end
        self.bidders: dict[str, BidderRuntime] = {}
        self.bidder_handles: dict[str, BidderHandle] = {}
        self.traffic_rate = 1.0
        self._env = self.context.env
        self._engine = self.context.engine
        self._progress = progress
        self._scheduler = BidScheduler(self._engine)
        self._planner = Planner(config.traffic, config.end)
        self._pacer_scheduler = PacerScheduler(self.context)
        self._quality_model: ModelRunner | None = None
        self._quality_retrainer: QualityRetrainer | None = None
        self._block_cleared = self._env.event()
        self._feedback_due = self._env.event()
        self._is_last_block = False
        self._result: Result | None = None

        self._load_block(self.context.stream.read_block())
        self._recorder = Recorder(self.context, record, watch)
        if config.exchange.quality is not None:
            self._quality_retrainer = QualityRetrainer(
                self.context, self._scheduler.mark_bids_stale
            )
            self._quality_model = self._quality_retrainer.model_runner
        for bidder in config.bidders:
            self._start_bidder(bidder)
        self._stop_event = self._env.schedule_at(self.end, environment.STOP)
        self._env.process(self._run_arrivals())
        self._env.process(self._run_clearing())
        self._env.process(self._run_feedback())
        self._env.process(self._recorder.run_snapshots())
        for function in config.processes:
            process = function(SimulationHandle(self))
            if not isinstance(process, Generator):
                raise InputError(
                    f"the process {function!r:.60} must be a generator function: add a yield"
                )
            self._env.process(process)

    @property
    def now(self) -> float:
        """The simulated time in seconds."""
        return self._env.now

    @property
    def has_true_ctr(self) -> bool:
        """Whether the traffic supplies click probabilities, and so expected values."""
        return self.context.stream.has_true_ctr

    def add_bidder(self, bidder: Bidder) -> None:
        """Validate `bidder` and start its processes."""
        validate_added_bidder(self.context.config, bidder, self.bidders)
        self._start_bidder(bidder)

    def remove_bidder(self, name: str) -> None:
        """Deactivate the bidder called `name` permanently."""
        if name not in self.bidders:
            raise InputError(f"cannot remove {name!r}: there is no such bidder")
        self.bidders[name].deactivate()

    def set_traffic_rate(self, rate: float) -> None:
        """Reschedule the remaining requests at `rate` times the baseline volume."""
        if rate != self.traffic_rate:
            cleared_count = self._engine.cleared_count
            block = self.context.stream.redraw_at_rate(
                self._engine.block, cleared_count, self.now, rate
            )
            self.traffic_rate = rate
            self._load_block(block, cleared_count)

    def advance(self, time: float) -> None:
        """Run until `time`, and pause there after its control events and before its requests."""
        if time < self.end:
            self._env.run_through(self._env.schedule_at(time, environment.PAUSE))
        else:
            self._env.run_through(self._stop_event)

    def run_to_end(self) -> None:
        """Run to the end, and count and bill the clicks then in flight, so all totals are final."""
        self._env.run_through(self._stop_event)
        self._recorder.close()

    def finish(self) -> Result:
        """Run to the end, as `run_to_end` does, and return the result."""
        if self._result is None:
            try:
                self.run_to_end()
                self._result = self._recorder.create_result(self._quality_model)
            except BaseException:
                self._recorder.discard_files()
                raise
            self._engine.close()
        return self._result

    def _run_arrivals(self) -> Process:
        while not self._is_last_block:
            yield self._block_cleared
            self._block_cleared = self._env.event()
            self._load_block(self.context.stream.read_block())
            if self._progress:
                self._progress(self.now / self.end)

    def _run_clearing(self) -> Process:
        env = self._env
        engine = self._engine
        batch_end = env.now
        while True:
            yield env.schedule_at(batch_end, environment.REQUESTS)
            batch_end = env.peek()
            times = engine.block.time
            stop = int(times.searchsorted(batch_end))
            self._scheduler.clear_requests(stop)
            needs_block = engine.cleared_count == len(times) and not self._is_last_block
            if needs_block:
                batch_end = float(times[-1])
            if engine.has_due_feedback(batch_end):
                self._feedback_due.succeed(batch_end)
            if needs_block:
                yield env.schedule_at(batch_end, environment.SNAPSHOT)  # after the feedback
                self._block_cleared.succeed()

    def _run_feedback(self) -> Process:
        """Deliver the feedback that is due at the end of a batch, before any other event."""
        while True:
            batch_end = yield self._feedback_due
            self._feedback_due = self._env.event()
            yield self._env.schedule_at(batch_end, environment.FEEDBACK)
            self._engine.deliver_feedback(batch_end)

    def _load_block(self, block: Block | None, cleared_count: int = 0) -> None:
        if block is None:
            self._is_last_block = True
            return
        engine = self._engine
        self.context.observers.load_block(block, cleared_count)
        engine.exchange_state["record_sales"] = engine.always_record_sales or block.start == 0
        self.context.ads.fill_true_ctr_rows()
        engine.signals.fill_predictions(block.dense, cleared_count)
        if self._quality_model:
            self._quality_model.predict_block(cleared_count)
        self._scheduler.mark_bids_stale()
        for runtime in self.bidders.values():
            if runtime.model_runner.needs_each_block:
                runtime.model_runner.predict_block(cleared_count)
            runtime.pipeline.load_values()

    def _start_bidder(self, bidder: Bidder) -> None:
        runtime = BidderRuntime(
            self.context,
            bidder,
            self._planner,
            self._pacer_scheduler,
            self._quality_model,
            self._scheduler.invalidate_schedule,
        )
        self.bidders[bidder.name] = runtime
        self.bidder_handles[bidder.name] = BidderHandle(runtime)
        if self._quality_retrainer:
            self._quality_retrainer.register_bidder(runtime.index)
        self._scheduler.add_bidder(runtime)
        self._recorder.register_bidder(runtime)
