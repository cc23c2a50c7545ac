"""Writes a result to a directory, in the format that `manifest` defines."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Protocol

import polars as pl

from rtbsim import models
from rtbsim._core.files import validate_overwrite, validate_path
from rtbsim._core.output_directory import (
    MANIFEST,
    MANIFEST_KIND,
    OutputDirectory,
    compute_digest,
    compute_digests,
    lock_directory,
)
from rtbsim.config.description import Description
from rtbsim.models.protocol import CTRModel
from rtbsim.results.manifest import (
    FORMAT,
    TABLE_NAMES,
    Manifest,
    MissingModel,
    ModelEntry,
    Rows,
    StoredFile,
    read_saved_identity,
)


class SavableResult(Protocol):
    """The attributes of `Result` that are saved."""

    summary: pl.DataFrame
    timeline: pl.DataFrame
    exchange: pl.DataFrame
    models: dict[str, CTRModel]
    quality: CTRModel | None
    warnings: list[str]
    seed: int
    record: Rows | None
    traces: dict[str, Rows]
    version: str

    @property
    def settings(self) -> dict[str, Description]:
        """The description of the market."""


def save_result(result: SavableResult, directory: str | Path, overwrite: bool = False) -> Path:
    """Reserve `directory` for `result`, and write it there."""
    validate_overwrite(overwrite)
    identity = _compute_identity(result)
    with lock_directory(validate_path("folder", directory)) as output_directory:
        if read_saved_identity(output_directory.path) != identity:
            output_directory.reserve(["result", identity], overwrite)
        write_result(result, output_directory, overwrite)
    return output_directory.path


def write_result(result: SavableResult, directory: OutputDirectory, overwrite: bool) -> None:
    """Replace the result in `directory`. A failed write leaves the previous result intact."""
    identity = _compute_identity(result)
    replaces_other_result = read_saved_identity(directory.path) != identity
    with directory.stage_files() as staging_path:
        manifest = _write_files(result, identity, staging_path)
        text = json.dumps(manifest, indent=1, ensure_ascii=False, allow_nan=False)
        (staging_path / MANIFEST).write_bytes(f"{text}\n".encode(errors="backslashreplace"))
        digests = manifest["files"] | {MANIFEST: compute_digest(staging_path / MANIFEST)}
        directory.commit_files("result", staging_path, digests, overwrite)
        if replaces_other_result:
            directory.remove_group("bid_logs")
            directory.remove_group("page")


def _compute_identity(result: SavableResult) -> str:
    """Return a digest that is equal for saves of one run with the same records and traces."""
    run = [result.version, result.seed, result.settings, result.warnings, list(result.models)]
    contents = [result.record is None, sorted(result.traces), result.timeline.shape]
    text = json.dumps([run, contents, result.summary.rows(), result.exchange.rows()], default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _write_files(result: SavableResult, identity: str, staging_path: Path) -> Manifest:
    for name in TABLE_NAMES:
        getattr(result, name).write_parquet(staging_path / f"{name}.parquet")
    if result.record is not None:
        _write_rows(result.record, staging_path / "auctions.parquet")
    traces = {name: f"trace-{i}.parquet" for i, name in enumerate(result.traces)}
    for name, file_name in traces.items():
        _write_rows(result.traces[name], staging_path / file_name)
    model_entries = {
        name: _write_model(model, staging_path / f"model-{i}.zip")
        for i, (name, model) in enumerate(result.models.items())
    }
    quality = None
    if result.quality is not None:
        quality = _write_model(result.quality, staging_path / "model-quality.zip")
    return {
        "kind": MANIFEST_KIND,
        "format": FORMAT,
        "id": identity,
        "version": result.version,
        "seed": result.seed,
        "warnings": result.warnings,
        "settings": result.settings,
        "models": model_entries,
        "quality": quality,
        "traces": traces,
        "files": compute_digests(staging_path),
    }


def _write_rows(rows: Rows, path: Path) -> None:
    if isinstance(rows, StoredFile):
        shutil.copyfile(rows.get_verified_path(), path)
    else:
        rows.scan().sink_parquet(path)


def _write_model(model: CTRModel, path: Path) -> ModelEntry:
    if isinstance(model, MissingModel):
        if model.data is None:
            return {"type": model.kind, "not_saved": model.reason}
        path.write_bytes(model.data)
        return {"type": model.kind, "file": path.name}
    try:
        models.save(model, path)
    except Exception as error:  # an attribute of any type may be set on a built-in model
        if isinstance(error, OSError) or isinstance(error.__cause__, OSError):
            raise
        return {"type": type(model).__name__, "not_saved": str(error)}
    return {"type": type(model).__name__, "file": path.name}
