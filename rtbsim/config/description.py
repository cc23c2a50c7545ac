"""Settings as JSON-serializable values: for people to read, not to rebuild a market from."""

import dataclasses
import functools
import inspect
import math
import os
import re
from datetime import timedelta
from pathlib import PurePath

import numpy as np
import polars as pl

type Description = bool | int | float | str | list[Description] | dict[str, Description] | None

_MAX_DEPTH = 8
_MAX_ITEM_COUNT = 64
_MAX_CHARACTER_COUNT = 500
_MAX_INTEGER_BITS = 1024
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_DIRECTORIES = re.compile(r"(?<![^\s'\"=(])(?:[A-Za-z]:)?[/\\]+(?:[^/\\'\"]+[/\\]+)+")
_MODULE_PATH = re.compile(r"\brtbsim\.(?:\w+\.)+(?=\w)")


def describe_value(
    value: object, depth: int = _MAX_DEPTH, ancestors: tuple[int, ...] = ()
) -> Description:
    """Describe code by its name, data by its shape, and a file by its name without its directory.

    depth: how many levels of nested objects to describe.
    ancestors: the ids of the objects that contain `value`, which end a reference cycle.

    An object that cannot be inspected is described by the name of its class.
    """
    try:
        return _describe_value(
            value, 0 if id(value) in ancestors else depth, (*ancestors, id(value))
        )
    except Exception:  # inspecting an object runs its own code, such as __repr__ or __getattr__
        return type(value).__name__


def _describe_value(value: object, depth: int, ancestors: tuple[int, ...]) -> Description:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if value.bit_length() <= _MAX_INTEGER_BITS else "int"
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str):
        return _escape_surrogates(value)
    if isinstance(value, PurePath):
        return _escape_surrogates(value.name)
    # From Python 3.15, a partial is a routine, although it has no name.
    if not isinstance(value, functools.partial) and (
        inspect.isroutine(value) or isinstance(value, type)
    ):
        return str(value.__qualname__)
    if isinstance(value, pl.Expr):
        return str(value)
    if isinstance(value, pl.DataFrame | pl.LazyFrame):
        row_count = value.height if isinstance(value, pl.DataFrame) else None
        return {"type": "table", "rows": row_count, "columns": [*value.collect_schema().names()]}
    return _describe_compound(value, depth - 1, ancestors) if depth else type(value).__name__


def _describe_compound(value: object, depth: int, ancestors: tuple[int, ...]) -> Description:
    class_name = type(value).__name__
    if isinstance(value, np.ndarray):
        if value.size > _MAX_ITEM_COUNT:
            return {"type": "array", "size": value.size}
        return describe_value(value.tolist(), depth, ancestors)
    if isinstance(value, list | tuple | set | frozenset | dict):
        if len(value) > _MAX_ITEM_COUNT:
            return {"type": class_name, "size": len(value)}
        if isinstance(value, dict):
            return {
                str(describe_value(key, 0)): describe_value(item, depth, ancestors)
                for key, item in value.items()
            }
        items = [describe_value(item, depth, ancestors) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=str)
    if isinstance(value, functools.partial):
        call = {"type": value.func, "args": value.args, **value.keywords}
        return describe_value(call, depth, ancestors)
    if dataclasses.is_dataclass(value):
        fields = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    elif type(value).__repr__ is not object.__repr__:
        text = _MODULE_PATH.sub("", _ADDRESS.sub("", repr(value)))
        return _escape_surrogates(_DIRECTORIES.sub("", text)[:_MAX_CHARACTER_COUNT])
    else:  # a user's own object: its plain settings, but not the objects that it references
        fields = getattr(value, "__dict__", {})
        depth = min(depth, 1)
    description: dict[str, Description] = {"type": class_name}
    for name, item in fields.items():
        if not name.startswith("_"):
            description[_escape_surrogates(name)] = _describe_field(name, item, depth, ancestors)
    return description


def _describe_field(
    name: str, value: object, depth: int, ancestors: tuple[int, ...]
) -> Description:
    if name == "bidders" and type(value) is tuple:  # exempt from _MAX_ITEM_COUNT
        return [describe_value(bidder, depth, ancestors) for bidder in value]
    if name not in ("name", "ad") and type(value) is str and os.path.isabs(value):
        value = PurePath(value)
    return describe_value(value, depth, ancestors)


def _escape_surrogates(text: str) -> str:
    """Return `text` as valid Unicode. An undecodable file name contains lone surrogates."""
    return text.encode(errors="backslashreplace").decode()
