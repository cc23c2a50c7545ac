"""Finished runs on disk, one JSON file each. Reading one runs no code."""

import base64
import functools
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rtbsim._core.files import convert_write_errors, write_atomically
from rtbsim.execution.input_tracking import compute_input_digest

type _Encoded = bool | int | float | str | list[Any] | None
"""A JSON scalar, or a list of a type tag and its content."""

# Each column is compressed separately, which for a short frame costs time and saves no space.
_MIN_COMPRESSED_ROWS = 100


class ResultStore:
    """Results by fingerprint: frames, arrays, plain values, and lists, tuples and dicts of them."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        self._get_input_digest = functools.cache(compute_input_digest)

    def load_result(self, key: str) -> object:
        """Return a result. Raises KeyError if it is missing or damaged, or an input has changed."""
        try:
            stored = json.loads((self.directory / f"{key}.run").read_bytes())
            digests = dict(stored["inputs"])
            if all(self._get_input_digest(name) == digest for name, digest in digests.items()):
                return _decode_value(stored["result"])
        except OSError, ValueError, TypeError, EOFError, pl.exceptions.PolarsError:
            pass
        raise KeyError(key)

    def save_result(self, key: str, result: object, input_digests: dict[str, str]) -> None:
        """Store `result` with the digests of its inputs. Raises TypeError for any other type."""
        text = json.dumps({"inputs": input_digests, "result": _encode_value(result)})
        with convert_write_errors(self.directory):
            self.directory.mkdir(parents=True, exist_ok=True)
            with write_atomically(self.directory / f"{key}.run") as temporary_path:
                temporary_path.write_text(text)


def _encode_value(value: Any) -> _Encoded:
    if type(value) in (type(None), bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return [type(value).__name__, [_encode_value(item) for item in value]]
    if type(value) is dict:
        return ["dict", [_encode_value(item) for item in value.items()]]
    buffer = io.BytesIO()
    if isinstance(value, pl.DataFrame):
        type_tag = "frame"
        is_large = value.height >= _MIN_COMPRESSED_ROWS
        value.write_ipc_stream(buffer, compression="zstd" if is_large else "uncompressed")
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        type_tag = "array" if isinstance(value, np.ndarray) else "scalar"
        np.save(buffer, value, allow_pickle=False)
    else:
        raise TypeError(
            f"only frames, arrays and plain values are saved, not {type(value).__name__}"
        )
    return [type_tag, base64.b64encode(buffer.getvalue()).decode()]


def _decode_value(stored: _Encoded) -> object:
    if not isinstance(stored, list):
        return stored
    type_tag, content = stored
    if container := {"list": list, "tuple": tuple, "dict": dict}.get(type_tag):
        return container(map(_decode_value, content))
    buffer = io.BytesIO(base64.b64decode(content))
    if type_tag == "frame":
        return pl.read_ipc_stream(buffer)
    array = np.load(buffer, allow_pickle=False)
    return array if type_tag == "array" else array[()]
