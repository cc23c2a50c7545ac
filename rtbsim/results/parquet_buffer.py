"""An append-only table that spills to Parquet files, so that its memory is bounded."""

import contextlib
import tempfile
import weakref
from pathlib import Path

import polars as pl

from rtbsim._core.files import convert_write_errors
from rtbsim._core.output_directory import OutputDirectory, lock_directory
from rtbsim._core.temporary import remove_on_exit
from rtbsim.errors import InputError

ROWS_PER_FILE = 1 << 19


class ParquetBuffer:
    """Holds rows in memory, and writes a Parquet file whenever it has `ROWS_PER_FILE` of them.

    With a `directory`, the files appear there on `close`, so a failed run leaves it empty. Without
    one they are temporary, and last as long as this object or a LazyFrame that `scan` returned.
    """

    def __init__(self, empty: pl.DataFrame, directory: Path | None = None) -> None:
        self._frames = [empty]
        self._row_count = 0
        self._paths: list[Path] = []
        self._directory = None if directory is None else directory.expanduser().absolute()
        self._storage = None if self._directory is None else _TemporaryStorage(self._directory)

    def add(self, rows: pl.DataFrame) -> None:
        """Append `rows`."""
        self._frames = [*self._frames, rows] if self._row_count else [rows]
        self._row_count += len(rows)
        if self._row_count >= ROWS_PER_FILE:
            self._write_frames()

    def close(self) -> None:
        """Move the rows to `directory`, if one was given."""
        if self._directory is None or self._storage is None:
            return
        if self._row_count or not self._paths:
            self._write_frames()
        try:
            _require_empty(OutputDirectory(self._directory))
            with convert_write_errors(self._directory):
                self._paths = [path.replace(self._directory / path.name) for path in self._paths]
        finally:
            self.discard()

    def discard(self) -> None:
        """Remove the temporary files, and release the lock on `directory`."""
        if self._storage is not None:
            self._storage.release()
            self._storage = None

    def scan(self) -> pl.LazyFrame:
        """Return all rows. If any are in files, the others are written to a file too."""
        if self._paths and self._row_count:
            self._write_frames()
        if not self._paths:
            return pl.concat(self._frames).lazy().cast({pl.Categorical: pl.String})
        rows = pl.scan_parquet(self._paths, glob=False, hive_partitioning=False)
        if self._storage is not None:
            rows = rows.map_batches(
                self._storage.pass_through,
                predicate_pushdown=True,
                projection_pushdown=True,
                slice_pushdown=True,
                validate_output_schema=False,
                streamable=True,
            )
        return rows.cast({pl.Categorical: pl.String})

    def _write_frames(self) -> None:
        try:
            with convert_write_errors(self._directory or tempfile.gettempdir()):
                self._storage = self._storage or _TemporaryStorage(None)
                path = self._storage.path / f"part-{len(self._paths):06}.parquet"
                frame = pl.concat(self._frames)
                frame.write_parquet(path, compression="uncompressed", statistics=False)
        except BaseException:
            self.discard()
            raise
        self._paths.append(path)
        self._frames = [self._frames[0].clear()]
        self._row_count = 0

    def __getstate__(self) -> dict[str, object]:
        """Temporary files do not outlive their process, so a pickle carries the rows."""
        return vars(ParquetBuffer(self.scan().collect())) if self._storage else vars(self)


class _TemporaryStorage:
    """A temporary directory that is removed with this object, inside `parent` if that is given."""

    def __init__(self, parent: Path | None) -> None:
        with contextlib.ExitStack() as stack:
            if parent is None:
                self.path = Path(tempfile.mkdtemp(prefix="rtbsim-"))
                stack.enter_context(remove_on_exit(self.path))
            else:
                directory = stack.enter_context(lock_directory(parent))
                _require_empty(directory)
                self.path = stack.enter_context(directory.stage_files())
            self.release = weakref.finalize(self, stack.pop_all().close)

    def pass_through(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame`. A query plan that holds this method keeps the files in existence."""
        return frame


def _require_empty(directory: OutputDirectory) -> None:
    if not directory.is_empty():
        raise InputError(f"record={str(directory.path)!r} must be a new or empty directory")
