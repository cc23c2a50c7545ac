"""The result of a run."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import polars as pl
import polars.selectors as cs

from rtbsim import __version__
from rtbsim._core.escaping import escape_line
from rtbsim.config.bidder import Bidder
from rtbsim.config.description import Description, describe_value
from rtbsim.errors import InputError
from rtbsim.models.protocol import CTRModel
from rtbsim.results.manifest import Rows
from rtbsim.results.reporting import Reportable as Reportable
from rtbsim.results.writer import save_result

_TRUTH_COLUMNS = ("true_ctr", "true_price", "hidden")
_TRACE_ONLY_COLUMNS = (
    "rivals",
    "request_weight",
    "cost",
    "best_ctr",
    "shown_ctr",
    "logged_click",
    "eligible",
    "own_value",
    "quality",
    "true_cvr",
)


@dataclass(eq=False, repr=False)
class Result(Reportable):
    """The tables, fitted models and records of one run. docs/results.md defines the columns.

    summary: a row for each bidder.
    timeline: a row for each bidder and reporting interval.
    exchange: revenue and fill rate for each reporting interval.
    models: each bidder's model as last fitted.
    quality: the exchange's quality model as last fitted, or None.
    warnings: the statistical limits of the run.
    seed: the seed of the run.
    market: the `Market` that was run. None in a loaded result; see `settings`.
    record: the rows of `auctions`, or None.
    traces: the rows of `trace` for each watched bidder.
    bidders: every bidder that joined the market, with its final budget. Not saved.
    version: the version of rtbsim that produced the result.
    """

    summary: pl.DataFrame
    timeline: pl.DataFrame
    exchange: pl.DataFrame
    models: dict[str, CTRModel]
    quality: CTRModel | None
    warnings: list[str]
    seed: int
    market: Any
    record: Rows | None = None
    traces: dict[str, Rows] = field(default_factory=dict)
    bidders: dict[str, Bidder] = field(default_factory=dict)
    version: str = __version__
    _settings: dict[str, Description] | None = None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings of the market, as JSON-serializable values."""
        return self._settings or cast("dict[str, Description]", describe_value(self.market))

    def save(self, folder: str | Path, overwrite: bool = False) -> Path:
        """Write Parquet files and a manifest, for `rtb.load`.

        folder: the output directory, which is new, empty or holds this same result.
        overwrite: accept any directory, and replace another result in it. A user's file that has
            the name of a new one is renamed, never replaced.
        """
        return save_result(self, folder, overwrite)

    @cached_property
    def auctions(self) -> pl.DataFrame | None:
        """A row per slot sold, if the run had `record=True`. For long runs use `scan_auctions`."""
        return None if self.record is None else self.record.scan().collect()

    def scan_auctions(self) -> pl.LazyFrame:
        """Return `auctions` as a LazyFrame, without loading it into memory."""
        if self.record is None:
            raise InputError("no auctions were recorded: run the market with record=True")
        return self.record.scan()

    def trace(self, bidder: str) -> pl.LazyFrame:
        """Return a row per request for the watched `bidder`, with ground truth and rival scores."""
        if not isinstance(bidder, str) or bidder not in self.traces:
            if isinstance(bidder, str) and bidder in self.summary["bidder"].to_list():
                raise InputError(f"bidder={bidder!r} was not watched: run with watch=[{bidder!r}]")
            raise InputError(f"bidder={bidder!r:.200} is not the name of a bidder in this result")
        return self.traces[bidder].scan()

    def bid_log(self, bidder: str, truth: bool = False) -> pl.DataFrame:
        """Return the bids of the watched `bidder` as observed; `truth` adds the ground truth."""
        if truth not in (True, False):
            raise InputError(f"truth must be True or False, not {truth!r}")
        trace = self.trace(bidder)
        if "bid" not in trace.collect_schema():
            return pl.DataFrame()
        excluded_columns = _TRACE_ONLY_COLUMNS if truth else _TRACE_ONLY_COLUMNS + _TRUTH_COLUMNS
        bids = trace.filter(pl.col("bid") > 0).with_columns(pl.col("true_price").fill_nan(None))
        return bids.drop(excluded_columns, strict=False).collect()

    def __repr__(self) -> str:
        summary = self.summary[:, :12].with_columns(
            cs.string().map_elements(escape_line, pl.String)
        )
        warnings = "".join(f"\nWarning: {escape_line(warning)}" for warning in self.warnings)
        return f"Result(seed={self.seed})\n{summary}{warnings}"
