"""The conversion of polars frames, from a log or a user's traffic, to validated blocks."""

from collections.abc import Hashable, Iterable, Iterator
from functools import partial

import numpy as np
import polars as pl

from rtbsim.errors import InputError
from rtbsim.models.feature_table import Vocabularies
from rtbsim.traffic.block import BLOCK_SIZE, Block
from rtbsim.traffic.stream import Stream
from rtbsim.traffic.user_truth import UserTruth
from rtbsim.units import BILLION, MAX_SCORE, MILLION

MAX_WEIGHT = 1e5
MAX_TOTAL_WEIGHT = 4e12

_COLUMN_RANGES = {
    "time": (0, 1e18),
    "price": (0, MAX_SCORE),
    "floor": (0, MAX_SCORE),
    "weight": (0, MAX_WEIGHT),
    **dict.fromkeys(["click", "true_ctr", "conversion"], (0, 1)),
}


class FrameStream(Stream):
    """A stream of the `frames` that `Traffic.frames` returned.

    has_conversions, has_users: whether the traffic sets `conversions` and `users`.
    truth: the traffic's own CTR methods. None for an imputed log.
    """

    def __init__(
        self,
        frames: Iterable[pl.DataFrame],
        *,
        has_conversions: bool,
        has_users: bool,
        truth: UserTruth | None = None,
    ) -> None:
        self.has_linear_ad_effects = truth is None or truth.compute_ad_ctr is None
        self._truth = truth
        self._frames = _split_into_blocks(frames)
        self._has_conversions = has_conversions
        self._has_users = has_users
        self._vocabularies = Vocabularies()
        self._next_request = 0
        self._last_time = 0.0
        self._total_weight = 0.0
        self._user_indices: dict[Hashable, int] = {}

    def read_block(self) -> Block | None:
        """Validate the next `BLOCK_SIZE` rows, and return them as a block."""
        rows = next(self._frames, None)
        return None if rows is None else self._create_block(rows)

    def fill_true_ctr(
        self, block: Block, ad: str | None, hidden: bool, out: np.ndarray, start: int = 0
    ) -> None:
        """Fill `out` with the click probability of `ad`; see `Stream.fill_true_ctr`."""
        if self._truth is None or not self.has_true_ctr:
            super().fill_true_ctr(block, ad, hidden, out, start)
        else:
            out[:] = self._truth.get_ctr(block, ad, hidden)[start : start + len(out)]

    def _create_block(self, rows: pl.DataFrame) -> Block:
        columns = rows.columns
        self._validate_columns(columns)
        self.has_true_ctr = "click" not in columns
        self.weighted = "weight" in columns
        read = partial(read_column, rows, first_row_index=self._next_request)
        ctr = read("true_ctr" if self.has_true_ctr else "click")
        block = Block(
            self._next_request,
            self._read_times(rows),
            ctr,
            rows=rows,
            vocabularies=self._vocabularies,
        )
        if "price" in columns:
            block.outside = np.rint(read("price") * BILLION)
        if "floor" in columns:
            block.floor = np.rint(read("floor") * BILLION)
        if "conversion" in columns:
            block.cvr = read("conversion")
        if self.weighted:
            weight = read("weight")
            block.weight = np.rint(weight * MILLION).astype(np.int64)
            self._total_weight += weight.sum()
            if self._total_weight > MAX_TOTAL_WEIGHT:
                raise InputError(
                    f"the column `weight` sums to more than {MAX_TOTAL_WEIGHT:,.0f} requests"
                )
        if self.has_true_ctr and "hidden" in columns and rows["hidden"].dtype.is_numeric():
            block.hidden = rows["hidden"].cast(pl.Float64).to_numpy()
        if "user" in columns:
            block.find_users = partial(self._index_users, rows["user"], block.start)
        self._next_request += len(block)
        return block

    def _validate_columns(self, columns: list[str]) -> None:
        if "click" not in columns and "true_ctr" not in columns:
            raise InputError(
                f"the traffic's frames need a column `true_ctr` or `click`, but have {columns}"
            )
        if ("conversion" in columns) != self._has_conversions:
            raise InputError(
                "the traffic needs both or neither of a column `conversion`, for the probability, "
                "and an attribute conversions = Conversions(...), for the value and delay"
            )
        if self._has_users and "user" not in columns:
            raise InputError("the traffic sets `users`, so its frames need a column `user`")

    def _read_times(self, rows: pl.DataFrame) -> np.ndarray:
        start = self._next_request
        if "time" not in rows.columns:
            return np.arange(start, start + len(rows), dtype=float)
        time = read_column(rows, "time", start)
        if (is_unordered := np.diff(time, prepend=self._last_time) < 0).any():
            index = is_unordered.argmax()
            raise InputError(
                f"row {start + index + 1} of the traffic is out of time order: time={time[index]:g}"
            )
        self._last_time = time[-1]
        return time

    def _index_users(self, user_ids: pl.Series, first_request: int) -> np.ndarray:
        """Number the users in order of appearance. Each null id is a distinct user."""
        indices = self._user_indices
        keys = [
            (request,) if user_id is None else user_id
            for request, user_id in enumerate(user_ids.to_list(), first_request)
        ]
        return np.array([indices.setdefault(key, len(indices)) for key in keys], np.int64)


def read_column(rows: pl.DataFrame, name: str, first_row_index: int) -> np.ndarray:
    """Return the role column `name` as floats. Errors number the rows from `first_row_index`."""
    column = rows[name]
    minimum, maximum = _COLUMN_RANGES[name]
    if not (column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null)):
        raise InputError(f"column {name!r} holds {column.dtype}, not numbers: use read_log")
    if name in ("floor", "conversion") and column.has_nulls():
        column = column.cast(pl.Float64).fill_null(0.0)
    values = np.array(column.cast(pl.Float64).to_numpy())
    if not (values.min() >= minimum and values.max() <= maximum):
        index = int((~((values >= minimum) & (values <= maximum))).argmax())
        raise InputError(
            f"row {first_row_index + index + 1} of the traffic: {name} must be from {minimum:g} "
            f"to {maximum:g}, not {column[index]}"
        )
    return values


def iterate_frames(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield the non-empty frames of what `Traffic.frames` returned."""
    for frame in [frames] if isinstance(frames, pl.DataFrame) else frames:
        if not isinstance(frame, pl.DataFrame):
            raise InputError(f"frames() must yield polars frames, not {type(frame).__name__}")
        if len(frame):
            yield frame


def _split_into_blocks(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    pending = pl.DataFrame()
    for frame in iterate_frames(frames):
        if pending.width and frame.columns != pending.columns:
            raise InputError(
                f"frames() must yield the same columns each time, not {pending.columns} then "
                f"{frame.columns}"
            )
        pending = pl.concat([pending, frame], how="vertical_relaxed") if len(pending) else frame
        complete_row_count = len(pending) // BLOCK_SIZE * BLOCK_SIZE
        yield from pending.head(complete_row_count).iter_slices(BLOCK_SIZE)
        pending = pending.slice(complete_row_count)
    if len(pending):
        yield pending
