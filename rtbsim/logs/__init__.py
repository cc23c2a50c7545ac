"""Reading and writing bid logs.

`formats` opens a source as a `RawTable`, `schema` assigns meanings to its columns and parses them,
and `checks` validates the log as a whole. `pipeline` runs those steps in order.
"""

from rtbsim.logs.inspection import LogSummary, inspect_log
from rtbsim.logs.reader import load_log, read_log, scan_log
from rtbsim.logs.schema.calendar import CalendarFeatures, find_calendar_features, get_time_origin
from rtbsim.logs.schema.features import align_feature_types
from rtbsim.logs.writer import write_log

__all__ = [
    "CalendarFeatures",
    "LogSummary",
    "align_feature_types",
    "find_calendar_features",
    "get_time_origin",
    "inspect_log",
    "load_log",
    "read_log",
    "scan_log",
    "write_log",
]
