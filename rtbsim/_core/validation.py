"""Validators of settings. Each raises an `InputError` that names the parameter `label`."""

import math
from collections.abc import Iterable, Mapping, Set
from itertools import islice
from numbers import Integral, Real
from typing import Any, SupportsInt, cast

import numpy as np

from rtbsim.errors import InputError

_NUMBER_TYPES = (float, int, Real)  # the built-in types first, since an ABC's check is slow


def validate_float(
    label: str, value: object, minimum: float = 0.0, maximum: float = math.inf
) -> float:
    """Return `value` as a float, if it is a finite number from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, _NUMBER_TYPES):
        raise InputError(f"{label} must be a number, not {value!r}")
    try:
        result = float(value)
    except OverflowError:
        result = value = math.inf
    if not (minimum <= result <= maximum and math.isfinite(result)):
        is_unbounded = maximum == math.inf
        bounds = f"at least {minimum:g}" if is_unbounded else f"from {minimum:g} to {maximum:g}"
        raise InputError(f"{label} must be finite and {bounds}, not {value!r}")
    return result


def validate_integer(label: str, value: object, minimum: int = 0, maximum: float = math.inf) -> int:
    """Return `value` as an int, if it is an integer from `minimum` to `maximum`."""
    number = validate_float(label, value, minimum, maximum)
    if not (isinstance(value, Integral) or number.is_integer()):
        raise InputError(f"{label} must be a whole number, not {value!r}")
    return int(cast("SupportsInt", value))


def validate_flag(label: str, value: object) -> bool:
    """Return `value` as a bool, if it is one, or is 0, 1 or None. Text such as "no" is refused."""
    if not isinstance(value, int | np.integer | np.bool_ | None) or value not in (0, 1, None):
        raise InputError(f"{label} must be True or False, not {value!r:.60}")
    return bool(value)


def validate_choice(label: str, value: object, *choices: str) -> str:
    """Return `value`, if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{label} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def validate_sequence(
    label: str, values: Any, min_length: int = 0, max_length: int = 1_000_000
) -> tuple[Any, ...]:
    """Return `values` as a tuple, if it is ordered and has `min_length` to `max_length` items."""
    is_ordered = isinstance(values, Iterable) and not isinstance(values, str | Mapping | Set)
    if not is_ordered or getattr(values, "ndim", 1) != 1:
        raise InputError(f"{label} must be a list, not {values!r:.60}")
    items = tuple(islice(values, max_length + 1))
    if not min_length <= len(items) <= max_length:
        bounds = f"{min_length} to {max_length:,}" if min_length else f"at most {max_length:,}"
        length = len(items) if len(items) < min_length else "more"
        raise InputError(f"{label} must be a list of {bounds} entries, but has {length}")
    return items


def validate_type(
    label: str, value: object, expected_type: type, *, optional: bool = False
) -> None:
    """Refuse a `value` that is not an `expected_type`, or None if `optional`."""
    if not (isinstance(value, expected_type) or (optional and value is None)):
        raise InputError(f"{label} must be {expected_type.__name__}(...), not {value!r:.80}")


def set_frozen_fields(instance: object, **values: object) -> None:
    """Store validated `values` on a frozen dataclass `instance`, from its `__post_init__`."""
    for name, value in values.items():
        object.__setattr__(instance, name, value)
