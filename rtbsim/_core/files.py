"""Write a single file atomically, without replacing an unrelated one."""

import contextlib
import itertools
import os
import re
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import polars as pl

from rtbsim._core.escaping import escape_line
from rtbsim._core.temporary import remove_on_exit
from rtbsim.errors import InputError

TEMPORARY_SUFFIX = ".draft"
# polars reports a failed write as text, in an exception of any of its classes.
_POLARS_OS_ERROR = re.compile(r"([A-Z][^:(\n]*) \(os error (\d+)\)")


@contextlib.contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` when the block succeeds."""
    path = Path(path)
    with remove_on_exit(path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")) as temporary_path:
        yield temporary_path
        temporary_path.replace(path)


@contextlib.contextmanager
def write_user_file(
    path: str | os.PathLike[str],
    file_type: str,
    is_replaceable: Callable[[Path], bool],
    overwrite: bool,
) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces the user's `path` when the block succeeds.

    path: the target. `~` is expanded, missing directories are created and a link is followed.
    file_type: what is written, for error messages, such as "model".
    is_replaceable: whether an existing, non-empty file is one of `file_type` that rtbsim wrote.
        An exception counts as False.
    overwrite: replace the file even if `is_replaceable` returns False.

    Raises `InputError` if the file may not be replaced or the write fails; `path` is then intact.
    """
    validate_overwrite(overwrite)
    with convert_write_errors(path):
        target = validate_path("path", path).resolve()
        if target.exists():
            if not target.is_file():
                raise InputError(f"path={str(path)!r} is a directory or device, not a file")
            if not (overwrite or _can_replace(target, is_replaceable)):
                raise InputError(
                    f"path={str(path)!r} exists and is not an unedited {file_type} that rtbsim "
                    "wrote: choose another path, or pass overwrite=True"
                )
        target.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(target) as temporary_path:
            yield temporary_path


def back_up_file(path: Path) -> None:
    """Rename the user's file at `path` to an unused name, `STEM.backup-N.SUFFIX`, and warn."""
    candidates = (
        path.with_stem(f"{path.stem[:60]}.backup-{index}") for index in itertools.count(1)
    )
    backup_path = path.rename(
        next(candidate for candidate in candidates if not os.path.lexists(candidate))
    )
    message = f"{path} was edited or not written by rtbsim, and is kept as {backup_path.name}"
    warnings.warn(escape_line(message), skip_file_prefixes=(str(Path(__file__).parents[1]),))


def validate_path(parameter: str, value: object) -> Path:
    """Return `value` as a path with `~` expanded, if it is a non-empty string or a path."""
    if not isinstance(value, str | os.PathLike) or value == "" or "\0" in str(value):
        raise InputError(f"{parameter} must be a path, not {value!r:.80}")
    return Path(value).expanduser()


def validate_overwrite(overwrite: object) -> None:
    """Refuse an `overwrite` that is not a boolean, since a value such as "no" is truthy."""
    if overwrite not in (True, False):
        raise InputError(f"overwrite must be True or False, not {overwrite!r}")


@contextlib.contextmanager
def convert_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Convert an operating system error, such as a full disk, to an `InputError` naming `path`.

    The `__cause__` of that error is always an `OSError`.
    """
    try:
        yield
    except (OSError, pl.exceptions.PolarsError) as error:
        if match := _POLARS_OS_ERROR.search(str(error)):
            cause = OSError(int(match[2]), match[1])
        elif "Invalid thrift: transport error" in str(error):  # a Parquet footer; no error number
            cause = OSError("the write failed, and the disk may be full")
        elif isinstance(error, OSError):
            cause = error
        else:
            raise
        raise InputError(f"cannot write to {str(path)!r}: {cause.strerror or cause}") from cause


def _can_replace(path: Path, is_replaceable: Callable[[Path], bool]) -> bool:
    try:
        return path.stat().st_size == 0 or is_replaceable(path)
    except Exception:  # each parser fails in its own way on a file of another type
        return False
