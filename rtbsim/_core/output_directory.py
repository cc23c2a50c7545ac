"""An output directory: its lock, and the inventory of the files that rtbsim wrote in it.

The inventory, `.rtbsim.json`, holds a digest of the job that reserved the directory, and the
SHA-256 of each file by group. A file is rtbsim's to replace or remove only while it matches its
digest. Every other file is the user's.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args
from urllib.parse import quote

import filelock

from rtbsim._core.files import (
    TEMPORARY_SUFFIX,
    back_up_file,
    convert_write_errors,
    validate_overwrite,
    write_atomically,
)
from rtbsim._core.temporary import remove_on_exit
from rtbsim.errors import InputError

MANIFEST = "manifest.json"
MANIFEST_KIND = "rtbsim result"
_INVENTORY = ".rtbsim.json"
_LOCK = ".rtbsim.lock"
_VERSION_0_1_PAGE_INVENTORY = ".rtbsim-page.json"
_STAGING_DIRECTORY = re.compile(rf"\.\w{{8}}{re.escape(TEMPORARY_SUFFIX)}")
_MAX_STEM_BYTES = 230
_REMEDY = "choose another directory, or pass --overwrite (overwrite=True)"

FileGroup = Literal["result", "bid_logs", "page"]
_GROUPS: tuple[FileGroup, ...] = get_args(FileGroup)


class _Inventory(TypedDict):
    job: str | None
    files: dict[FileGroup, list[tuple[str, str]]]  # (name, SHA-256)


# By resolved directory and thread id, so that a thread can lock a directory that it already holds.
_locks: dict[tuple[Path, int], tuple[filelock.BaseFileLock, contextlib.ExitStack]] = {}


def compute_digest(path: Path) -> str:
    """Return the SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_digests(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each file in `directory`, by name."""
    return {path.name: compute_digest(path) for path in sorted(directory.iterdir())}


def is_output_directory(directory: Path) -> bool:
    """Return whether `directory` holds an inventory or a saved result."""
    if (directory / _INVENTORY).exists() or (directory / _VERSION_0_1_PAGE_INVENTORY).exists():
        return True
    return _read_json_object(directory / MANIFEST).get("kind") == MANIFEST_KIND


@contextlib.contextmanager
def lock_directory(directory: str | Path) -> Iterator[OutputDirectory]:
    """Create `directory` and hold its lock, which the operating system releases on any exit.

    Raises `InputError` if another process or thread holds the lock.
    """
    path = Path(directory).expanduser()
    with convert_write_errors(path):
        if path.exists() and not path.is_dir():
            raise InputError(f"cannot write to {path}: it is a file, not a directory")
        path.mkdir(parents=True, exist_ok=True)
        resolved_path = path.resolve()
        key = (resolved_path, threading.get_ident())
        lock, cleanup = _locks.get(key) or (
            filelock.FileLock(resolved_path / _LOCK, thread_local=False),
            contextlib.ExitStack(),
        )
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"{path} is in use by another rtbsim command: wait for it to finish, or choose "
                "another directory"
            ) from None
    try:
        if lock.lock_counter == 1:
            _locks[key] = (lock, cleanup)
            cleanup.callback(_locks.pop, key)
            # Unlinking a held lock file is safe: filelock never acquires an unlinked one.
            cleanup.enter_context(remove_on_exit(resolved_path / _LOCK))
            _remove_abandoned_staging_directories(resolved_path)
        yield OutputDirectory(path)
    finally:
        if lock.lock_counter == 1:
            cleanup.close()
        lock.release()


class OutputDirectory:
    """A directory whose lock is held. `lock_directory` creates one."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def is_empty(self) -> bool:
        """Return whether the directory holds nothing but bookkeeping and temporary files."""
        return all(
            path.name in (_INVENTORY, _LOCK) or path.match(f".*{TEMPORARY_SUFFIX}")
            for path in self.path.iterdir()
        )

    def reserve(self, job: object, overwrite: bool) -> None:
        """Reserve the directory for the output of `job`, a JSON-serializable description.

        Without `overwrite`, the directory must be empty, or hold the unedited output of `job`.
        """
        validate_overwrite(overwrite)
        inventory = self._read_inventory()
        job_digest = _hash_bytes(json.dumps(job, sort_keys=True, default=str).encode())
        if not overwrite and not self.is_empty():
            if inventory["job"] != job_digest:
                contents = "the output of other settings" if inventory["job"] else "other files"
                raise InputError(f"{self.path} holds {contents}: {_REMEDY}")
            for group in _GROUPS:
                self._refuse_user_files(sorted(self._find_edited_files(group)))
        inventory["job"] = job_digest
        self._write_inventory(inventory)

    @contextlib.contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield a temporary directory in which to write the files for `commit_files`."""
        staging_path = self.path / f".{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}"
        with convert_write_errors(self.path), remove_on_exit(staging_path):
            staging_path.mkdir()
            yield staging_path

    def commit_files(
        self, group: FileGroup, staging_path: Path, digests: Mapping[str, str], overwrite: bool
    ) -> None:
        """Replace the files of `group` with those in `staging_path`.

        digests: the SHA-256 of each new file by name. The last name is removed first and written
            last, so that file exists only while the group is complete.
        overwrite: rename a user's file that has the name of a new one, instead of refusing.
        """
        validate_overwrite(overwrite)
        old_digests = self.find_unedited_files(group)
        user_files = [
            name
            for name in digests
            if name not in old_digests and os.path.lexists(self.path / name)
        ]
        if not overwrite:
            self._refuse_user_files(user_files)
        for name in user_files:
            back_up_file(self.path / name)
        # Both versions are listed meanwhile, so that a retry after an interruption owns either.
        self._set_group(group, [*old_digests.items(), *digests.items()])
        for name in [*list(digests)[-1:], *(old_digests.keys() - digests.keys())]:
            (self.path / name).unlink(missing_ok=True)
        for name in digests:
            (staging_path / name).replace(self.path / name)
        self._set_group(group, digests.items())

    def remove_group(self, group: FileGroup) -> None:
        """Remove the unedited files of `group`. Edited ones stay, and become the user's."""
        for name in self.find_unedited_files(group):
            (self.path / name).unlink()
        self._set_group(group, [])

    def add_file(self, group: FileGroup, name: str) -> None:
        """Add the existing file `name` to `group`."""
        digests = dict(self._read_inventory()["files"][group])
        digests[name] = compute_digest(self.path / name)
        self._set_group(group, digests.items())

    def _find_edited_files(self, group: FileGroup) -> set[str]:
        """Return the names of the existing files of `group` that no longer match their digests."""
        names = {name for name, _ in self._read_inventory()["files"][group]}
        return (names & set(os.listdir(self.path))) - self.find_unedited_files(group).keys()

    def find_unedited_files(self, group: FileGroup) -> dict[str, str]:
        """Return the digest, by name, of each file of `group` that is as rtbsim wrote it."""
        entries = set(self._read_inventory()["files"][group])
        names = {name for name, _ in entries}
        # Listing the directory ensures that no name in the inventory can lead outside it.
        paths = (path for path in self.path.iterdir() if path.name in names and path.is_file())
        return dict(entries & {(path.name, compute_digest(path)) for path in paths})

    def _refuse_user_files(self, names: list[str]) -> None:
        if names:
            raise InputError(
                f"{self.path / names[0]} exists, and was edited or not written by rtbsim: "
                f"{_REMEDY}, which keeps that file under another name"
            )

    def _set_group(self, group: FileGroup, entries: Iterable[tuple[str, str]]) -> None:
        inventory = self._read_inventory()
        inventory["files"][group] = sorted(entries)
        self._write_inventory(inventory)

    def _read_inventory(self) -> _Inventory:
        stored = _read_json_object(self.path / _INVENTORY)
        try:
            files = {
                group: [(str(name), str(digest)) for name, digest in stored["files"][group]]
                for group in _GROUPS
            }
            return {"job": stored["job"], "files": files}
        except LookupError, TypeError, ValueError:
            return _reconstruct_inventory(self.path)

    def _write_inventory(self, inventory: _Inventory) -> None:
        with (
            convert_write_errors(self.path),
            write_atomically(self.path / _INVENTORY) as temporary_path,
        ):
            temporary_path.write_text(json.dumps(inventory, indent=1), encoding="ascii")
        (self.path / _VERSION_0_1_PAGE_INVENTORY).unlink(missing_ok=True)


def _reconstruct_inventory(directory: Path) -> _Inventory:
    """Return the inventory of a directory written by version 0.1, or copied without hidden files.

    Version 0.1 stored the job itself in `.rtbsim.json`, and no digests of bid logs.
    """
    job_path = directory / _INVENTORY
    job = job_path.read_bytes() if job_path.is_file() else b""
    digests: dict[FileGroup, dict[str, str]] = {group: {} for group in _GROUPS}
    digests["page"] = _read_json_object(directory / _VERSION_0_1_PAGE_INVENTORY)
    manifest = _read_json_object(directory / MANIFEST)
    if manifest.get("kind") == MANIFEST_KIND and isinstance(manifest.get("files"), dict):
        digests["result"] = manifest["files"] | {MANIFEST: compute_digest(directory / MANIFEST)}
        if job.startswith(b'["run"'):
            paths = [directory / get_bid_log_name(name) for name in manifest.get("traces", ())]
            digests["bid_logs"] = {
                path.name: compute_digest(path) for path in paths if path.is_file()
            }
    return {
        "job": _hash_bytes(job) if job else None,
        "files": {
            group: [(name, str(digest)) for name, digest in digests[group].items()]
            for group in _GROUPS
        },
    }


def get_bid_log_name(bidder_name: str) -> str:
    """Return the file name of a bidder's bid log: percent-encoded, and within 255 bytes."""
    stem = quote(bidder_name, safe="")
    if len(stem) > _MAX_STEM_BYTES:
        prefix = re.sub(r"\W+", "-", bidder_name[:40])
        stem = f"{prefix}-{_hash_bytes(bidder_name.encode())[:12]}"
    return f"bids-{stem}.parquet"


def _remove_abandoned_staging_directories(directory: Path) -> None:
    """Remove what a process that was killed while it held the lock could not."""
    for path in directory.iterdir():
        if _STAGING_DIRECTORY.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError, ValueError, RecursionError:
        return {}
    return value if isinstance(value, dict) else {}


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
