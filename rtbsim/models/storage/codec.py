"""Conversion between a model's state and JSON.

None, Booleans, integers, finite floats, strings and lists are plain JSON. Any other value is
`{"type": ..., "value": ...}`. The value of an "object" holds its `tag` and `state` (see `schema`),
and the `user_attributes` that were set on it from outside.
"""

import importlib
import io
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import polars as pl

from rtbsim.errors import InputError
from rtbsim.models.estimators import is_estimator
from rtbsim.models.storage import schema

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
# Keys that hold a user's code. It is omitted from the file, and passed to `load` by this name.
_CODE_KEYS = ("module", "loss")


class ValueEncoder:
    """Encodes values as JSON, and collects the binary `members` that they refer to."""

    def __init__(self) -> None:
        self.members: dict[str, bytes] = {}

    def encode_value(self, value: Any) -> Any:
        """Return the JSON node for `value`."""
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float and math.isfinite(value):
            return value
        if type(value) is list:
            return [self.encode_value(item) for item in value]
        type_name, content = self._encode_typed_value(value)
        return {"type": type_name, "value": content}

    def _encode_typed_value(self, value: Any) -> tuple[str, Any]:
        if type(value) is float:
            return "float", repr(value)
        if type(value) in _COLLECTIONS.values():
            return type(value).__name__, self.encode_value(list(value))
        if type(value) is dict:
            return "dict", [self.encode_value(list(pair)) for pair in value.items()]
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            np.save(buffer := io.BytesIO(), value, allow_pickle=False)
            type_name = "array" if isinstance(value, np.ndarray) else "scalar"
            return type_name, self._add_member(buffer.getvalue(), "npy")
        if isinstance(value, pl.Series | pl.DataFrame):
            pl.DataFrame(value).write_parquet(buffer := io.BytesIO())
            type_name = "series" if isinstance(value, pl.Series) else "frame"
            return type_name, self._add_member(buffer.getvalue(), "parquet")
        if tag := schema.find_tag(type(value)):
            state, user_attributes = map(self._encode_state, schema.extract_state(tag, value))
            return "object", {"tag": tag, "state": state, "user_attributes": user_attributes}
        if is_estimator(value):
            return "estimator", self._add_member(_dump_estimator(value), "skops")
        raise InputError(f"cannot save this model: it holds a {type(value).__name__}, not data")

    def _encode_state(self, state: dict[str, Any]) -> dict[str, Any]:
        return {
            key: {"type": "code", "value": key}
            if key in _CODE_KEYS and callable(value) and not schema.find_tag(type(value))
            else self.encode_value(value)
            for key, value in state.items()
        }

    def _add_member(self, data: bytes, suffix: str) -> str:
        name = f"{len(self.members)}.{suffix}"
        self.members[name] = data
        return name


class ValueDecoder:
    """Decodes JSON nodes, and records in `used_arguments` which of `arguments` they needed.

    read_member: returns the bytes of an archive member, given its name.
    arguments: `load`'s `module`, `loss` and `trusted`, each None if not given.
    """

    def __init__(self, read_member: Callable[[str], bytes], arguments: dict[str, Any]) -> None:
        self._read_member = read_member
        self._arguments = arguments
        self.used_arguments: set[str] = set()

    def decode_value(self, node: Any) -> Any:
        """Return the value that `node` encodes."""
        if isinstance(node, list):
            return [self.decode_value(item) for item in node]
        if not isinstance(node, dict):
            return node
        type_name = node["type"]
        value = node["value"]
        match type_name:
            case "float":
                return float(value)
            case "dict":
                return dict(self.decode_value(value))
            case "array" | "scalar":
                array = decode_array(self._read_member(value))
                return array if type_name == "array" else array[()]
            case "inline_array":
                return np.array(value["items"], value["dtype"])
            case "frame" | "series":
                frame = pl.read_parquet(io.BytesIO(self._read_member(value)))
                return frame if type_name == "frame" else frame.to_series()
            case "object":
                state = self._decode_state(value["state"])
                user_attributes = self._decode_state(value["user_attributes"])
                return schema.create_instance(value["tag"], state, user_attributes)
            case "estimator":
                trusted = self._use_argument("trusted") or []
                return _load_estimator(self._read_member(value), trusted)
            case "code":
                return self._get_code(value)
        return _COLLECTIONS[type_name](self.decode_value(value))

    def _decode_state(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {key: self.decode_value(node) for key, node in nodes.items()}

    def _use_argument(self, parameter: str) -> Any:
        self.used_arguments.add(parameter)
        return self._arguments[parameter]

    def _get_code(self, parameter: str) -> Any:
        code = self._use_argument(parameter)
        if code is None and parameter == "loss":
            return _refuse_missing_loss
        if not callable(code):
            raise InputError(f"its {parameter} is code, so not in the file: pass {parameter}=...")
        return code


def decode_array(data: bytes) -> np.ndarray:
    """Return the array in `data`, the bytes of an .npy file, refusing pickled objects."""
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _refuse_missing_loss(*_: object) -> NoReturn:
    raise InputError("this model's own loss is not in its file: to fit it, load(path, loss=...)")


def _import_skops() -> ModuleType:
    try:
        return importlib.import_module("skops.io")
    except ImportError as error:
        raise InputError("a Classifier's file needs skops: pip install 'rtbsim[skops]'") from error


def _dump_estimator(estimator: object) -> bytes:
    skops = _import_skops()
    try:
        data = skops.dumps(estimator)
        skops.loads(data, trusted=skops.get_untrusted_types(data=data))  # a lambda fails only here
    except Exception as error:
        raise InputError(f"skops cannot save {type(estimator).__name__}: {error!r}") from error
    return data


def _load_estimator(data: bytes, trusted: list[str]) -> Any:
    skops = _import_skops()
    if untrusted := sorted(set(skops.get_untrusted_types(data=data)) - set(trusted)):
        raise InputError(
            "its classifier holds types that skops does not trust. If you trust the file, "
            f"pass trusted={[*trusted, *untrusted]}"
        )
    return skops.loads(data, trusted=trusted)
