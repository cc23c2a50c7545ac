"""Temporary paths that are also removed when a signal terminates the process.

The default action of SIGTERM and SIGHUP skips `finally` blocks and finalizers. A handler replaces
it only while a temporary path exists, and never replaces a handler that the program installed.
"""

import contextlib
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

_SIGNALS = [member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")]
_process_id_by_path: dict[Path, int] = {}

type _Handler = Callable[[int, FrameType | None], None] | signal.Handlers


@contextlib.contextmanager
def remove_on_exit(path: Path) -> Iterator[Path]:
    """Yield `path`. Remove that file or directory tree after the block, or on SIGTERM or SIGHUP."""
    absolute_path = path.absolute()
    _process_id_by_path[absolute_path] = os.getpid()
    _swap_handlers(signal.SIG_DFL, _remove_paths_and_terminate)
    try:
        yield path
    finally:
        _remove_path(absolute_path)
        _process_id_by_path.pop(absolute_path, None)
        if not _process_id_by_path:
            _swap_handlers(_remove_paths_and_terminate, signal.SIG_DFL)


def _swap_handlers(old_handler: _Handler, new_handler: _Handler) -> None:
    if threading.current_thread() is threading.main_thread():
        for signal_number in _SIGNALS:
            if signal.getsignal(signal_number) == old_handler:
                signal.signal(signal_number, new_handler)


def _remove_path(path: Path) -> None:
    if _process_id_by_path.get(path) != os.getpid():  # a forked child inherits the registry
        return
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def _remove_paths_and_terminate(signal_number: int, frame: FrameType | None) -> None:
    for path in reversed(list(_process_id_by_path)):
        _remove_path(path)
    signal_name = signal.Signals(signal_number).name
    with contextlib.suppress(OSError):
        os.write(2, f"rtbsim: terminated by {signal_name}; temporary files removed\n".encode())
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # process 1 of a container ignores the default action
