"""`save` and `load`.

A file is a zip archive. `model.json` holds the format version and the encoded model; arrays (.npy),
tables (Parquet) and scikit-learn estimators (skops) are separate members.
"""

import json
import os
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rtbsim._core.files import write_user_file
from rtbsim.errors import InputError
from rtbsim.models.objectives import Loss
from rtbsim.models.protocol import CTRModel, finish_loading
from rtbsim.models.storage import format_1, schema
from rtbsim.models.storage.codec import ValueDecoder, ValueEncoder

FORMAT_VERSION = 2
_INDEX_NAME = "model.json"


def save(model: object, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a model to a file, which keeps its old contents if that fails.

    model: an instance of a class of `rtbsim.models`. A user's torch module or loss function is
        omitted, but the learnt weights are kept.
    path: the file. An existing model file is replaced.
    overwrite: also replace a file that is not a model.
    """
    if not _is_model(model):
        raise InputError(
            f"cannot save a {type(model).__name__}: only the classes of rtbsim.models are saved, "
            "since loading another would mean running its code"
        )
    encoder = ValueEncoder()
    index = json.dumps({"format": FORMAT_VERSION, "model": encoder.encode_value(model)})
    with (
        write_user_file(path, "model", _is_model_file, overwrite) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in {_INDEX_NAME: index.encode(), **encoder.members}.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        file.flush()
        os.fsync(file.fileno())


def load(
    path: str | os.PathLike[str],
    *,
    module: Callable[..., Any] | None = None,
    loss: Loss | None = None,
    trusted: Iterable[str] = (),
) -> Any:
    """Read a model that `save` wrote, running no code from the file.

    path: the file.
    module: for a `Network`, its torch module or the function that makes it.
    loss: for a model with a user's loss, that function. The model predicts without it.
    trusted: for a `Classifier`, the names of the types to load that skops does not trust.
    """
    name = repr(str(path))
    trusted = [trusted] if isinstance(trusted, str) else list(trusted)
    arguments = {"module": module, "loss": loss, "trusted": trusted or None}
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as archive:
            decoder = ValueDecoder(archive.read, arguments)
            model = decoder.decode_value(_read_model_node(archive))
        if not _is_model(model):
            raise InputError("it holds no model")
        for parameter, value in arguments.items():
            if value is not None and parameter not in decoder.used_arguments:
                raise InputError(f"{parameter}= has no effect on its {type(model).__name__} model")
    except InputError as error:
        raise InputError(f"cannot load {name}: {error}") from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"cannot load {name}: {error.strerror}") from error
    except Exception as error:  # zip, zlib, JSON, NumPy and polars each fail in their own way
        raise InputError(f"{name} is damaged, or no rtbsim model: {error!r:.200}") from error
    finish_loading(model)
    return model


def _read_model_node(archive: zipfile.ZipFile) -> Any:
    """Return the encoded model of `archive`, migrated to the current format."""
    index = json.loads(archive.read(_INDEX_NAME))
    if index["format"] > FORMAT_VERSION:
        raise InputError(f"it has format {index['format']}, newer than {FORMAT_VERSION}: upgrade")
    if index["format"] == 1:
        return format_1.migrate_node(index["model"], archive.read)
    return index["model"]


def _is_model(value: object) -> bool:
    return schema.find_tag(type(value)) is not None and isinstance(value, CTRModel)


def _is_model_file(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(_INDEX_NAME)).keys() == {"format", "model"}
