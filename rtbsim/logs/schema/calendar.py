"""The relation between a log's `time` and the calendar."""

import re
from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import polars as pl

from rtbsim.logs.schema import headers


class CalendarFeatures(NamedTuple):
    """The columns that hold the hour of the day, the day of the week and a day number, if any.

    hour, weekday, day: a column name, or None.
    """

    hour: str | None
    weekday: str | None
    day: str | None


_PREFIX = "(local|utc|request|event|bid|auction|impression|imp|log)?"
_PATTERNS = (
    "(hour|hr|hh|hod|hourofday|houroftheday|dayhour)",
    "(weekday|wday|dow|dayofweek|dayoftheweek|dayname)",
    "(day|dayofmonth|dayofyear|dayindex|daynumber|dayid)",
)


def find_calendar_features(names: Collection[str]) -> CalendarFeatures:
    """Return the calendar features among the column `names`, such as `hour_of_day` and `dow`.

    names: the column names to search. The first match of each feature is returned.
    """

    def find_name(pattern: str) -> str | None:
        full_pattern = f"{_PREFIX}{pattern}(local|utc)?"
        return next(
            (name for name in names if re.fullmatch(full_pattern, headers.get_key(name))), None
        )

    return CalendarFeatures(*map(find_name, _PATTERNS))


def get_time_origin(log: pl.DataFrame | pl.LazyFrame) -> datetime | None:
    """Return the moment at which `time` is 0, in the time zone of the log's calendar days.

    log: a log in the form that `read_log` returns. The result is None if it has no dates.
    """
    if not {"time", "calendar_time"} <= set(log.collect_schema()):
        return None
    first_row = log.lazy().select("time", "calendar_time").head(1).collect(engine="streaming")
    if first_row.drop_nulls().is_empty():
        return None
    time, moment = first_row.row(0)
    return (moment.astimezone(UTC) - timedelta(seconds=time)).astimezone(moment.tzinfo)


def find_timezone(observations: Iterable[tuple[str, float]]) -> str:
    """Return a zone that has each UTC offset at its Unix time, or "UTC" if there is none.

    observations: pairs of an offset, such as "-05:00", and a time at which the log has it.
    """
    expected = []
    for text, seconds in observations:
        match = re.fullmatch(r"([-+])(\d\d):?(\d\d)?", text)
        offset = (
            timedelta(hours=int(match[2]), minutes=int(match[3] or 0)) if match else timedelta()
        )
        expected.append((seconds, -offset if text.startswith("-") else offset))
    if not any(offset for _, offset in expected):
        return "UTC"
    zones = sorted(available_timezones(), key=lambda name: (not name.startswith("Etc/"), name))
    for name in zones:
        zone = ZoneInfo(name)
        if all(
            datetime.fromtimestamp(time, zone).utcoffset() == offset for time, offset in expected
        ):
            return name
    return "UTC"
