"""A SimPy environment with events at exact times and a defined order within one instant."""

import heapq
import itertools
import math
from collections.abc import Generator, Iterator
from typing import Any

import simpy
from simpy.events import NORMAL, EventPriority

from rtbsim.errors import InputError

MAX_EVENTS_AT_ONCE = 1_000_000
MAX_PERIODIC_EVENTS = 100_000_000

# Event priorities, lowest first. A click is billed to its impression's period, so feedback can
# precede a reset. A user's timeout has SimPy's priority 1, so a pacer observes the changes that a
# user's process made at the same instant.
STOP = EventPriority(-4)
FEEDBACK = EventPriority(-3)
SNAPSHOT = EventPriority(-2)
RESET = EventPriority(-1)
LEARN = EventPriority(2)
PACE = EventPriority(3)
PAUSE = EventPriority(4)
REQUESTS = EventPriority(5)

type Process = Generator[simpy.Event, Any]


class Environment(simpy.Environment):
    """The event loop of a run that lasts `end` seconds."""

    def __init__(self, end: float) -> None:
        super().__init__()
        self._end = end
        self._last_entry: tuple[float, EventPriority, int, simpy.Event] | None = None

    def schedule_at(self, time: float, priority: EventPriority) -> simpy.Event:
        """Return an event at exactly `time`; a timeout reaches it only to within rounding.

        Consecutive calls with equal arguments, as pacers make, share one event.
        """
        entry = self._last_entry
        if entry is None or entry[0] != time or entry[1] != priority or entry[3].callbacks is None:
            event = simpy.Event(self)
            event._ok = True
            event._value = None
            entry = self._last_entry = (time, priority, next(self._eid), event)
            heapq.heappush(self._queue, entry)
        return entry[3]

    def schedule(
        self, event: simpy.Event, priority: EventPriority = NORMAL, delay: float = 0
    ) -> None:
        """Schedule `event`. A NaN `delay` is refused: it would corrupt the order of the heap."""
        if math.isnan(delay):
            raise InputError(f"at {self._now:g} s a process waits for NaN seconds")
        super().schedule(event, priority, delay)

    def run_through(self, stop_event: simpy.Event) -> None:
        """Process events up to and including `stop_event`."""
        instant = self._now
        event_count = 0
        while stop_event.callbacks is not None:
            self.step()
            event_count = event_count + 1 if self._now == instant else 0
            instant = self._now
            if event_count > MAX_EVENTS_AT_ONCE:
                raise InputError(
                    f"over {MAX_EVENTS_AT_ONCE:,} events at {instant:g} s: "
                    "a process loops without letting time pass"
                )

    def check_event_count(self, process_label: str, interval: float) -> None:
        """Refuse a periodic process whose `interval`, in seconds, gives too many events."""
        if self._end / interval > MAX_PERIODIC_EVENTS:
            raise InputError(
                f"{process_label} would wake over {MAX_PERIODIC_EVENTS:,} times at an interval of "
                f"{interval:g} s: use a longer interval"
            )


def iterate_ticks(start: float, interval: float) -> Iterator[float]:
    """Yield the times `start` + k × `interval` that are later than `start`."""
    times = (start + k * interval for k in itertools.count(1))
    return itertools.dropwhile(lambda time: time <= start, times)
