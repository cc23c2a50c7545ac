"""Reads a saved result, in the format that `manifest` defines."""

from pathlib import Path

import polars as pl

from rtbsim import models
from rtbsim._core.files import validate_path
from rtbsim._core.output_directory import (
    MANIFEST,
)
from rtbsim.errors import InputError
from rtbsim.models.protocol import CTRModel
from rtbsim.results.manifest import (
    TABLE_NAMES,
    Manifest,
    MissingModel,
    ModelEntry,
    StoredFile,
    read_manifest,
)
from rtbsim.results.result import Result


def load(folder: str | Path) -> Result:
    """Read what `Result.save` wrote, running no code from it.

    folder: the directory of the result, or the path of its manifest.

    The record and traces stay on disk until they are accessed. The market is not rebuilt:
    `market` is None, and `settings` describes it.
    """
    path = validate_path("folder", folder).absolute()
    directory = path.parent if path.name == MANIFEST and path.is_file() else path
    manifest = read_manifest(directory)
    try:
        return _read_files(directory, manifest)
    except (LookupError, TypeError, pl.exceptions.PolarsError) as error:
        raise InputError(f"the result in {directory} is damaged: {error!r:.200}") from error


def _read_files(directory: Path, manifest: Manifest) -> Result:
    stored_files = {
        name: StoredFile(directory / name, sha256) for name, sha256 in manifest["files"].items()
    }
    summary, timeline, exchange = (
        stored_files[f"{name}.parquet"].scan().collect() for name in TABLE_NAMES
    )
    return Result(
        summary=summary,
        timeline=timeline,
        exchange=exchange,
        models={
            name: _read_model(entry, stored_files) for name, entry in manifest["models"].items()
        },
        quality=_read_model(manifest["quality"], stored_files) if manifest["quality"] else None,
        warnings=manifest["warnings"],
        seed=manifest["seed"],
        market=None,
        record=stored_files.get("auctions.parquet"),
        traces={name: stored_files[file_name] for name, file_name in manifest["traces"].items()},
        version=manifest["version"],
        _settings=manifest["settings"],
    )


def _read_model(entry: ModelEntry, stored_files: dict[str, StoredFile]) -> CTRModel:
    if "file" not in entry:
        return MissingModel(entry["type"], entry["not_saved"])
    path = stored_files[entry["file"]].get_verified_path()
    try:
        return models.load(path)
    except InputError as error:
        # The file is intact, and its bytes are kept so that saving again does not lose it.
        return MissingModel(entry["type"], f"{error} (use models.load)", path.read_bytes())
