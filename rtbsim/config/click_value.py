"""The forms of a bidder's `value`."""

from collections.abc import Callable

import polars as pl
from numpy.typing import ArrayLike

from rtbsim._core.validation import validate_float
from rtbsim.errors import InputError
from rtbsim.strategies.requests import RequestBatch
from rtbsim.units import MAX_VALUE

type RequestValue = pl.Expr | Callable[[RequestBatch], ArrayLike]
"""A click value that depends on the request."""

type ClickValue = float | RequestValue


def validate_click_value(label: str, value: object) -> ClickValue:
    """Return `value`, with a number converted to a float. Errors name the parameter `label`."""
    if isinstance(value, pl.Expr) or (callable(value) and not isinstance(value, type)):
        return value
    if isinstance(value, str | type):
        raise InputError(
            f'{label} must be a number, a polars expression such as pl.col("margin"), or a '
            f"function of the requests, not {value!r:.60}"
        )
    return validate_float(label, value, 0, MAX_VALUE)


def depends_on_request(value: ClickValue) -> bool:
    """Return whether the validated `value` may differ between requests."""
    return not isinstance(value, float)


def evaluate_click_value(value: RequestValue, requests: RequestBatch) -> object:
    """Return the unvalidated result of `value` for `requests`. A null becomes NaN."""
    if not isinstance(value, pl.Expr):
        return value(requests)
    if value.meta.has_multiple_outputs():
        raise InputError(f"the expression {value} must give one column")
    column = requests.frame.with_columns(time=value)["time"]  # broadcasts a scalar
    if not (column.dtype.is_numeric() or column.dtype == pl.Null):
        raise InputError(f"the expression {value} gives {column.dtype}, not numbers")
    return column.cast(pl.Float64).to_numpy()
