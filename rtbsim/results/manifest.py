"""The format of a saved result: its manifest and the files that it lists; see docs/results.md."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType
from typing import Any, NoReturn, NotRequired, Protocol, TypedDict, cast

import polars as pl

from rtbsim._core.output_directory import (
    MANIFEST,
    MANIFEST_KIND,
    compute_digest,
)
from rtbsim.config.description import Description
from rtbsim.errors import InputError

FORMAT = 1
TABLE_NAMES = ("summary", "timeline", "exchange")
_STORED_FILE_NAME = re.compile(
    r"(summary|timeline|exchange|auctions|trace-\d+)\.parquet|model-\w+\.zip"
)
_MANIFEST_TYPES: dict[str, type | UnionType] = {
    "id": str,
    "version": str,
    "seed": int,
    "warnings": list,
    "settings": dict,
    "models": dict,
    "quality": dict | None,
    "traces": dict,
    "files": dict,
}


class ModelEntry(TypedDict):
    """A model's class name, and either its file or the reason why it was not saved."""

    type: str
    file: NotRequired[str]
    not_saved: NotRequired[str]


class Manifest(TypedDict):
    """The content of `manifest.json`. `files` maps each file name to its SHA-256."""

    kind: str
    format: int
    id: str
    version: str
    seed: int
    warnings: list[str]
    settings: dict[str, Description]
    models: dict[str, ModelEntry]
    quality: ModelEntry | None
    traces: dict[str, str]
    files: dict[str, str]


class Rows(Protocol):
    """A table that may be too long for memory."""

    def scan(self) -> pl.LazyFrame:
        """Return the table without loading it."""


@dataclass(frozen=True)
class MissingModel:
    """Placeholder in a loaded result for a model that cannot be restored without running code.

    kind: the name of the model's class.
    reason: why it was not restored.
    data: the content of its file, if it has one.
    """

    kind: str
    reason: str
    data: bytes | None = field(default=None, repr=False)

    def predict(self, log: pl.DataFrame) -> NoReturn:
        """Raise an `InputError` that gives the `reason`, for any `log`."""
        raise InputError(f"this {self.kind} was not restored with its result: {self.reason}")

    fit = predict


class StoredFile:
    """A file of a saved result, which is read only while its SHA-256 matches the manifest."""

    def __init__(self, path: Path, sha256: str) -> None:
        self._path = path
        self._sha256 = sha256
        self._verified_state: tuple[int, ...] = ()
        self.get_verified_path()

    def get_verified_path(self) -> Path:
        """Return the path. The digest is recomputed whenever the file's metadata has changed."""
        path = self._path
        if not path.is_file():
            raise InputError(f"{path} is missing from its saved result: restore it, or run again")
        stat = path.stat()
        if (state := (stat.st_ino, stat.st_size, stat.st_mtime_ns)) != self._verified_state:
            if compute_digest(path) != self._sha256:
                raise InputError(f"{path} is damaged or was replaced: restore it, or run again")
            self._verified_state = state
        return path

    def scan(self) -> pl.LazyFrame:
        """Return the table in this Parquet file without loading it."""
        return pl.scan_parquet(self.get_verified_path(), glob=False, hive_partitioning=False)


def _parse_manifest(directory: Path) -> dict[str, Any]:
    if not directory.is_dir():
        raise InputError(f"cannot load {directory}: there is no such directory")
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise InputError(
            f"{directory} has no {MANIFEST}: it is not a saved result, or the save did not finish"
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{directory / MANIFEST} is damaged or unreadable: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("kind") != MANIFEST_KIND:
        raise InputError(f"{directory} is not a saved result: its {MANIFEST} is not rtbsim's")
    return manifest


def read_saved_identity(directory: Path) -> str | None:
    """Return the identity of the result in `directory`, or None if there is none."""
    try:
        return _parse_manifest(directory).get("id")
    except InputError:
        return None


def read_manifest(directory: Path) -> Manifest:
    """Return the validated manifest of the result in `directory`."""
    manifest = _parse_manifest(directory)
    if manifest.get("unfinished"):  # as version 0.1 marked an interrupted save
        raise InputError(f"the save to {directory} did not finish: save the result again")
    if isinstance(format_version := manifest.get("format"), int) and format_version > FORMAT:
        raise InputError(
            f"{directory} has format {format_version}, newer than {FORMAT}: upgrade rtbsim"
        )
    invalid_keys = [
        name for name, cls in _MANIFEST_TYPES.items() if not isinstance(manifest.get(name), cls)
    ]
    if not invalid_keys and not {"bidders", "exchange"} <= manifest["settings"].keys():
        invalid_keys = ["settings"]
    if format_version != FORMAT or invalid_keys:
        raise InputError(
            f"{directory / MANIFEST} is damaged: see its {[*invalid_keys, 'format'][0]!r}"
        )
    if unknown_names := [
        name for name in manifest["files"] if not _STORED_FILE_NAME.fullmatch(name)
    ]:
        raise InputError(
            f"{directory / MANIFEST} is damaged: {unknown_names[0]!r} is not a file of a result"
        )
    return cast(Manifest, manifest)
