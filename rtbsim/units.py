"""Units of money, weight and time."""

import functools
import re
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction

import numpy as np

from rtbsim._core.validation import validate_float
from rtbsim.errors import InputError

BILLION = 1_000_000_000
"""Money and position effects are stored as integer billionths."""
MILLION = 1_000_000
"""Row weights, and weighted counts, are stored as integer millionths."""

MAX_SCORE = 1e6
"""The maximum score, price or reserve: below it a float represents every billionth."""
MAX_AMOUNT = 4e9
"""The maximum budget, and the maximum total of one ledger account."""
MAX_VALUE = 1e15
"""The maximum value of a click or conversion: `MAX_SCORE` at a pCTR of one billionth."""
MAX_SECONDS = 3650 * 86400.0

Duration = float | str | timedelta

_SECONDS_PER_UNIT = {
    **dict.fromkeys(["ms"], Fraction(1, 1000)),
    **dict.fromkeys(["s", "sec", "second", "seconds"], Fraction(1)),
    **dict.fromkeys(["m", "min", "minute", "minutes"], Fraction(60)),
    **dict.fromkeys(["h", "hour", "hours"], Fraction(3600)),
    **dict.fromkeys(["d", "day", "days"], Fraction(86400)),
    **dict.fromkeys(["w", "week", "weeks"], Fraction(7 * 86400)),
}
_DURATION_TERM = r"([0-9]{1,15}(?:\.[0-9]{1,15})?) *([a-z]+) *"


def cpm(price: float) -> float:
    """Convert a CPM to the price of one impression.

    price: the price of 1,000 impressions.
    """
    return validate_float("a CPM", price) / 1000


def to_billionths(amount: float) -> int:
    """Return the decimal representation of `amount`, rounded to integer billionths."""
    return round(Fraction(Decimal(repr(float(amount)))) * BILLION)


def parse_duration(label: str, duration: Duration, *, zero: bool = True) -> float:
    """Return `duration` in seconds.

    label: the parameter's name in error messages.
    duration: a number of seconds, a `timedelta`, or text such as "15min" or "1d 12h".
    zero: whether 0 is valid.
    """
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    elif isinstance(duration, np.timedelta64):
        duration = duration / np.timedelta64(1, "s")
    elif isinstance(duration, str):
        if (parsed_seconds := _parse_duration_text(duration)) is None:
            raise InputError(
                f"{label} is not a duration: {duration[:40]!r}. "
                'Give a number of seconds, or text such as "90s", "15min", "6h" or "7d"'
            )
        duration = parsed_seconds
    seconds = validate_float(f"{label}, in seconds,", duration, 0, MAX_SECONDS)
    if seconds == 0 and not zero:
        raise InputError(f"{label} must be longer than zero, not {duration!r}")
    return seconds


@functools.lru_cache(256)
def _parse_duration_text(text: str) -> float | None:
    text = text.strip().replace("D", "d").replace("H", "h")
    if not re.fullmatch(f"(?:{_DURATION_TERM}){{1,6}}", text):
        return None
    terms = re.findall(_DURATION_TERM, text)
    if any(unit not in _SECONDS_PER_UNIT for _, unit in terms):
        return None
    return float(sum(Fraction(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in terms))
