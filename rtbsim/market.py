"""`Market`: the settings of a market, with the methods that run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rtbsim._core.validation import validate_integer
from rtbsim.config import unused_settings, validation
from rtbsim.config.market import MarketConfig
from rtbsim.errors import InputError
from rtbsim.results.result import Result
from rtbsim.simulation.handles import RunHandle
from rtbsim.simulation.memory import validate_memory
from rtbsim.simulation.simulation import Simulation


@dataclass(frozen=True)
class Market(MarketConfig):
    """Traffic, bidders and an exchange. Each run works on copies, and leaves them unchanged.

    traffic: the source of requests.
    bidders: the bidders at time 0, with distinct names.
    exchange: the auction and billing rules.
    duration: by default the traffic's span, or one day of synthetic traffic.
    burn_in: an initial period that is excluded from the result's tables.
    processes: SimPy generator functions `def script(sim)` that change the running market.
    report_every: the timeline's interval; by default a round one that gives at most 180.
    allow_unused: run even if a setting has no effect, as in the baseline of a comparison.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.validate_market(self)

    def find_unused_settings(self) -> list[str]:
        """Return a message for each setting that has no effect, regardless of `allow_unused`."""
        return unused_settings.find_unused_settings(self)

    def run(
        self,
        seed: int = 0,
        record: bool | str | Path = False,
        *,
        watch: Sequence[str] = (),
        progress: Callable[[float], object] | None = None,
    ) -> Result:
        """Simulate the market.

        seed: the seed of all random streams.
        record: keep a row for each slot sold, in `Result.auctions`. A path streams the rows to
            Parquet files in that new directory instead of a temporary one.
        watch: bidders for whom to keep a row for every request: see `Result.bid_log` and `trace`.
        progress: called periodically with the elapsed fraction of the duration.
        """
        result = self.start(seed, record, watch=watch, progress=progress).finish()
        if progress:
            progress(1.0)
        return result

    def start(
        self,
        seed: int = 0,
        record: bool | str | Path = False,
        *,
        watch: Sequence[str] = (),
        progress: Callable[[float], object] | None = None,
    ) -> RunHandle:
        """Return a run at time 0, to be driven by its `advance(time)` and `finish()`.

        seed, record, watch, progress: as for `run`.
        """
        return RunHandle(self.create_simulation(seed, record, watch=watch, progress=progress))

    def create_simulation(
        self,
        seed: int = 0,
        record: bool | str | Path = False,
        *,
        watch: Sequence[str] = (),
        progress: Callable[[float], object] | None = None,
    ) -> Simulation:
        """Validate the arguments of `run`, and return the run's internal state at time 0."""
        watch = [watch] if isinstance(watch, str) else list(watch)
        names = {bidder.name for bidder in self.bidders}
        if not self.processes and (unknown := [name for name in watch if name not in names]):
            raise InputError(f"cannot watch {unknown[0]!r}: there is no such bidder")
        if not isinstance(record, str | Path) and record not in (True, False, None):
            raise InputError(f"record must be True, False or a path, not {record!r:.60}")
        if progress is not None and not callable(progress):
            raise InputError(f"progress must be a function or None, not {progress!r:.60}")
        seed = validate_integer("seed", seed)
        if not self.allow_unused:
            messages = unused_settings.find_unused_settings(self, watch)
            unused_settings.refuse_unused_settings(messages)
        market = self
        if self.duration is None and (span := self.traffic.find_span(seed)) != self.end:
            market = replace(self, duration=span)
        validate_memory(market, watch)
        return Simulation(market, seed, record, watch, progress)
