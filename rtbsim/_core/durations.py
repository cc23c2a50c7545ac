"""Typed access to the `Duration` fields of settings, which hold seconds after validation."""

from typing import overload

from rtbsim.units import Duration, parse_duration


@overload
def to_seconds(duration: Duration) -> float: ...
@overload
def to_seconds(duration: None) -> None: ...
def to_seconds(duration: Duration | None) -> float | None:
    """Return `duration` in seconds, or None for None."""
    if duration is None or isinstance(duration, float):
        return duration
    return parse_duration("duration", duration)
