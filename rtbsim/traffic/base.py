"""`Traffic`: the interface between a source of requests and a market."""

import math
from collections.abc import Iterable

import polars as pl
from numpy.typing import ArrayLike

from rtbsim._core.validation import validate_choice, validate_flag, validate_float, validate_type
from rtbsim.errors import InputError
from rtbsim.traffic.block import BLOCK_SIZE
from rtbsim.traffic.calendar import DAY_SECONDS, HOUR_SECONDS, Calendar
from rtbsim.traffic.curve import Curve
from rtbsim.traffic.frame_stream import FrameStream, iterate_frames, read_column
from rtbsim.traffic.settings import CLICK_DELAY, Conversions, Delay, Users
from rtbsim.traffic.stream import Stream
from rtbsim.traffic.user_truth import UserTruth
from rtbsim.units import MAX_SECONDS

MAX_SCANNED_ROWS = 200_000_000
MAX_SCANNED_FRAMES = 200_000
MAX_SCANNED_DAYS = 1000


class Traffic:
    """The base class of request sources. A subclass defines `frames`, and may set any attribute.

    It may also define `compute_ad_ctr` and `compute_mean_ctr`, to give its ground truth in full.

    click_delay: the `Delay` from an impression to its click.
    conversions: the value, delay and attribution window of conversions, or None.
    users: the fatigue of returning users, or None.
    win_ties: whether a bid equal to the outside demand wins.
    curve: the forecast of the request rate, from which bidders plan their spend.
    span: the default duration of a market, in seconds. With None, the frames are scanned for it.
    calendar: the local date and time of time 0, for budget periods, cap periods and curves.
    pricing: the auction type, "first" or "gsp", for an exchange whose `pricing` is unset.
    has_mixed_pricing: whether the source log has wins of both auction types, in which case the
        exchange must set `pricing`.
    """

    click_delay: Delay = CLICK_DELAY
    conversions: Conversions | None = None
    users: Users | None = None
    win_ties: bool = False
    curve: Curve = Curve.flat()
    span: float | None = None
    calendar: Calendar = Calendar()
    pricing: str | None = None
    has_mixed_pricing: bool = False

    def frames(self, seed: int) -> Iterable[pl.DataFrame]:
        """Yield the requests in time order, as frames of any size.

        seed: the only source of randomness. Each call starts from the first request.

        The frames need `true_ctr` or a known `click`. They may have `time`, `price` (the outside
        demand), `floor`, `weight`, `user`, `conversion` (its probability after a click), `pctr` and
        `hidden` (the latent factor: a number, or a struct of several). Other columns are features.
        """
        raise InputError(f"{type(self).__name__} must define frames(self, seed)")

    def compute_ad_ctr(self, requests: pl.DataFrame, ad: str) -> ArrayLike:
        """Return the true CTR of the named `ad` for each request. Optional.

        requests: rows of `frames`, with all columns. Their `true_ctr` is the default ad's.

        Without this method, every ad has the CTR `true_ctr`.
        """
        raise InputError(f"{type(self).__name__} does not define compute_ad_ctr")

    def compute_mean_ctr(self, requests: pl.DataFrame, ad: str | None) -> ArrayLike:
        """Return the true CTR of `ad` for each request, averaged over the latent factor. Optional.

        requests: rows of `frames`, with only what bidders observe: `time` and the features.
        ad: a name, or None for the default ad. Always None without `compute_ad_ctr`.

        `Oracle(hidden=False)`, `shown_at_random` and `best_bid` need this method.
        """
        raise InputError(f"{type(self).__name__} does not define compute_mean_ctr")

    def defines_method(self, name: str) -> bool:
        """Return whether this traffic overrides the optional method `name`."""
        return getattr(getattr(self, name), "__func__", None) is not getattr(Traffic, name)

    def open(self, seed: int, end: float) -> Stream:
        """Return the stream of requests for a run on `seed` that lasts `end` seconds."""
        truth = UserTruth(
            type(self).__name__,
            self.compute_ad_ctr if self.defines_method("compute_ad_ctr") else None,
            self.compute_mean_ctr if self.defines_method("compute_mean_ctr") else None,
        )
        return FrameStream(
            self.frames(seed),
            has_conversions=bool(self.conversions),
            has_users=bool(self.users),
            truth=truth,
        )

    def find_span(self, seed: int) -> float:
        """Return `span`, or else a duration in seconds that covers all the requests of `seed`."""
        if self.span:
            return self.span
        row_count = 0
        last_time = 0.0
        for frame_count, frame in enumerate(iterate_frames(self.frames(seed)), 1):
            if "time" in frame.columns:
                last_time = max(last_time, read_column(frame, "time", row_count).max())
            else:
                last_time = row_count + len(frame) - 1
            row_count += len(frame)
            is_too_long = last_time > MAX_SCANNED_DAYS * DAY_SECONDS
            if is_too_long or row_count > MAX_SCANNED_ROWS or frame_count > MAX_SCANNED_FRAMES:
                raise InputError(
                    f"{type(self).__name__} has span=None and has not ended after {row_count:,} "
                    f"requests, at time {last_time:g} s: set its span, or pass Market(duration=...)"
                )
        return _round_span(last_time) if row_count else float(DAY_SECONDS)

    def get_column_names(self) -> list[str]:
        """Return the names of the columns that the traffic supplies."""
        first, repeated = (next(iterate_frames(self.frames(0)), pl.DataFrame()) for _ in range(2))
        # A source that can be read only once would lose the rows that are read before the run.
        if not first.equals(repeated):
            raise InputError(
                f"{type(self).__name__}.frames(0) gave different requests on two calls: it must "
                "start from the first request on each call, and draw from `seed` alone"
            )
        return first.columns

    def estimate_request_count(self, end: float) -> float:
        """Return the expected number of rows before the time `end`, for the memory estimate.

        The default is one block, since the length of `frames` is unknown until they are read.
        """
        return BLOCK_SIZE

    def estimate_feature_bytes(self) -> float:
        """Return the size of one request's features, for the memory estimate. 0 if unknown."""
        return 0

    def validate_attributes(self) -> None:
        """Raise an `InputError` if an attribute has the wrong type or is out of range."""
        validate_float("the traffic's span, in seconds,", self.span or 0, 0, MAX_SECONDS)
        if self.pricing is not None:
            validate_choice("the traffic's pricing", self.pricing, "first", "gsp")
        validate_type("the traffic's click_delay", self.click_delay, Delay)
        validate_flag("the traffic's win_ties", self.win_ties)
        validate_type("the traffic's calendar", self.calendar, Calendar)
        validate_type("the traffic's curve", self.curve, Curve)
        validate_type("the traffic's users", self.users, Users, optional=True)
        validate_type("the traffic's conversions", self.conversions, Conversions, optional=True)


def _round_span(last_time: float) -> float:
    """Round up to a whole day, hour or minute where that adds at most 1%, and else to a second."""
    spans = [(last_time // unit + 1) * unit for unit in (DAY_SECONDS, HOUR_SECONDS, 60)]
    close_spans = (span for span in spans if span <= 1.01 * last_time)
    return float(next(close_spans, math.floor(last_time) + 1))
