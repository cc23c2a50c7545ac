"""`Status` and `Control` as NumPy records, which compiled pacers read and write."""

import struct
from operator import attrgetter

import numpy as np

from rtbsim._core.jit import compile_inline
from rtbsim.pacing.status import Status, compute_remaining_budget


def create_record_type(base: np.dtype | None = None, /, **fields: type | np.dtype) -> np.dtype:
    """Return a structured dtype with `fields`, then the fields of `base`.

    In the opposite order, numba would treat the result as a subtype of `base`, and warn.
    """
    inherited = [] if base is None else [(name, base[name]) for name in base.names or ()]
    return np.dtype([*fields.items(), *inherited])


_STATUS_FIELDS = [name for name in Status._fields if name != "won"]
STATUS_RECORD = np.dtype([(name, int if name == "period" else float) for name in _STATUS_FIELDS])
CONTROL_RECORD = create_record_type(multiplier=float, throttle=float)

_STATUS_LAYOUT = struct.Struct("".join("q" if name == "period" else "d" for name in _STATUS_FIELDS))
_get_status_fields = attrgetter(*_STATUS_FIELDS)

get_remaining = compile_inline(compute_remaining_budget)
"""`Status.remaining` of a `STATUS_RECORD`."""


def write_status(records: np.ndarray, index: int, status: Status) -> None:
    """Store `status` in `records[index]`."""
    time, time_left, period, *others = _get_status_fields(status)
    offset = index * _STATUS_LAYOUT.size
    _STATUS_LAYOUT.pack_into(records, offset, time, time_left, int(period), *others)


def read_status(records: np.ndarray, index: int, won: np.ndarray | None = None) -> Status:
    """Return `records[index]` as a `Status` with the wins `won`."""
    fields = _STATUS_LAYOUT.unpack_from(records, index * _STATUS_LAYOUT.size)
    return tuple.__new__(Status, (*fields[:-1], won, fields[-1]))
