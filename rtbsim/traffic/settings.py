"""The optional components of synthetic traffic."""

from dataclasses import dataclass, field

from rtbsim._core.durations import to_seconds
from rtbsim._core.validation import set_frozen_fields, validate_float, validate_integer
from rtbsim.errors import InputError
from rtbsim.units import MAX_SCORE, MAX_SECONDS, MAX_VALUE, Duration, parse_duration

MAX_USERS = 1_000_000_000


@dataclass(frozen=True)
class Outside:
    """The demand of buyers outside the market: one log-normal score for each request.

    median: per impression; by default half the traffic's CTR, which suits a click value near 1.
    spread: the standard deviation of the log, given the features. Over all requests, real markets
        show 0.84 to 1.15.
    correlation: of the log with the latent factor. A nonzero value causes selection bias.
    signal: the standard deviation of a term of the log that is linear in the numeric features.
    signal_correlation: between the effects on the log price and on the click logit, for that
        linear term and for each `Category`.
    """

    median: float | None = None
    spread: float = 1.0
    correlation: float = 0.0
    signal: float = 0.0
    signal_correlation: float = 0.0

    def __post_init__(self) -> None:
        if self.median is not None:
            validate_float("Outside median", self.median, 0, MAX_SCORE)
        validate_float("Outside spread", self.spread, 0, 10)
        validate_float("Outside correlation", self.correlation, -1, 1)
        validate_float("Outside signal", self.signal, 0, 10)
        validate_float("Outside signal_correlation", self.signal_correlation, -1, 1)


@dataclass(frozen=True)
class Floors:
    """Log-normal floors, drawn for each request.

    median: per impression.
    spread: the standard deviation of the log.
    share: the fraction of requests that have a floor.
    """

    median: float
    spread: float = 0.5
    share: float = 1.0

    def __post_init__(self) -> None:
        validate_float("Floors median", self.median, 0, MAX_SCORE)
        validate_float("Floors spread", self.spread, 0, 10)
        validate_float("Floors share", self.share, 0, 1)


@dataclass(frozen=True)
class Delay:
    """A truncated exponential delay.

    scale: the mean before truncation. With 0, the delay is always `limit`.
    limit: the maximum; by default 20 times `scale`.
    """

    scale: Duration
    limit: Duration | None = None

    def __post_init__(self) -> None:
        scale = parse_duration("Delay scale", self.scale)
        limit = min(20 * scale, MAX_SECONDS) if self.limit is None else self.limit
        set_frozen_fields(self, scale=scale, limit=parse_duration("Delay limit", limit))

    @property
    def max_seconds(self) -> float:
        """The resolved `limit`, in seconds."""
        return to_seconds(self.limit or 0.0)

    @classmethod
    def from_value(cls, label: str, delay: Delay | Duration) -> Delay:
        """Return a `Delay` unchanged, and a duration as a fixed delay. Errors name `label`."""
        return delay if isinstance(delay, Delay) else cls(0, parse_duration(label, delay))


CLICK_DELAY = Delay("2min", "15min")


@dataclass(frozen=True)
class Users:
    """A population of returning users.

    count: the number of users.
    taste: the standard deviation of each user's latent shift of the click logit.
    fatigue: the decrease of the logit for each of the user's unexpired impressions of the same ad.
    recovery: the interval at which one impression expires.
    skew: the most active fraction s of the users make s ** (1 / skew) of the requests.
    """

    count: int = 100_000
    taste: float = 0.5
    fatigue: float = 0.0
    recovery: Duration = "1d"
    skew: float = 2.0

    def __post_init__(self) -> None:
        validate_float("Users taste", self.taste, 0, 10)
        validate_float("Users fatigue", self.fatigue, 0, 100)
        validate_float("Users skew", self.skew, 1, 100)
        set_frozen_fields(
            self,
            count=validate_integer("Users count", self.count, 1, MAX_USERS),
            recovery=parse_duration("Users recovery", self.recovery, zero=False),
        )


@dataclass(frozen=True)
class Conversions:
    """Conversions after clicks.

    rate: the mean probability of a conversion after a click.
    value: the mean value of a conversion, which is log-normal.
    delay: a `Delay` from the click, or a duration for a fixed delay.
    window: the attribution window. A conversion with a longer delay is not counted.
    spread: the standard deviation of the log of the value.
    signal: the standard deviation of the conversion logit, which is linear in the features.
    """

    rate: float = 0.05
    value: float = 20.0
    delay: Delay | Duration = field(default_factory=lambda: Delay("1d"))
    window: Duration = "7d"
    spread: float = 0.5
    signal: float = 0.5

    def __post_init__(self) -> None:
        validate_float("Conversions rate", self.rate, 0, 1)
        validate_float("Conversions value", self.value, 0, MAX_VALUE)
        validate_float("Conversions spread", self.spread, 0, 10)
        validate_float("Conversions signal", self.signal, 0, 10)
        delay = self.delay_distribution
        window = parse_duration("Conversions window", self.window)
        set_frozen_fields(self, delay=delay, window=window)
        if not delay.scale and delay.max_seconds > window:
            raise InputError(
                f"Conversions delay ({delay.limit:g} s) must not exceed window ({window:g} s)"
            )

    @property
    def delay_distribution(self) -> Delay:
        """The parameter `delay` as a `Delay`."""
        return Delay.from_value("Conversions delay", self.delay)


@dataclass(frozen=True)
class Burst:
    """A temporary change of the request rate that is absent from the bidders' forecast.

    start, length: the time at which it begins, and its duration.
    factor: the multiplier of the rate.
    """

    start: Duration
    length: Duration
    factor: float

    def __post_init__(self) -> None:
        validate_float("Burst factor", self.factor, 0, 1e6)
        set_frozen_fields(
            self,
            start=parse_duration("Burst start", self.start),
            length=parse_duration("Burst length", self.length, zero=False),
        )

    @property
    def bounds(self) -> tuple[float, float]:
        """The start and end, in seconds."""
        start = to_seconds(self.start)
        return start, start + to_seconds(self.length)


@dataclass(frozen=True)
class Drift:
    """Linear trends over time.

    ctr: the change per day in the click logit.
    price: the change per day in the log of the outside demand.
    """

    ctr: float = 0.0
    price: float = 0.0

    def __post_init__(self) -> None:
        validate_float("Drift ctr", self.ctr, -100, 100)
        validate_float("Drift price", self.price, -100, 100)
