"""Recording the files and environment variables that a run reads, to validate its saved result.

Python's audit events report what Python opens. Native readers such as polars raise none, so
`sys.monitoring` also reports each path that the user's code passes to a function.
"""

import contextlib
import contextvars
import functools
import glob
import hashlib
import os
import re
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rtbsim.execution.user_modules import PACKAGE, is_installed_path, is_user_code

_FILE_PREFIX = "file:"
_VARIABLE_PREFIX = "variable:"
_MAX_PATH_LENGTH = 4096
_MAX_SEEN_ARGUMENTS = 10_000
_NAMED_CALLABLE_TYPES = (types.FunctionType, types.BuiltinFunctionType)
_TIMESTAMP_RESOLUTION_SECONDS = 2
_DEVICE_DIRECTORIES = ("/dev/", "/proc/", "/sys/")
_READER_NAME = re.compile(r"read|scan|load(?!s$)|exists$|is_?file$")
_EXTERNAL_EVENTS = {"socket.connect", "subprocess.Popen", "os.system", "os.posix_spawn"}
_PATH_EVENTS = {"open", "os.listdir", "os.scandir", "sqlite3.connect"}
_TEMPORARY_PATH_EVENTS = {"tempfile.mkdtemp", "tempfile.mkstemp"}
_EVENTS = {"exec", *_EXTERNAL_EVENTS, *_PATH_EVENTS, *_TEMPORARY_PATH_EVENTS}
_HOOK_LOCK = threading.Lock()


@dataclass
class Inputs:
    """What a run read besides its task.

    digests: of each file, directory and environment variable, when it was first read.
    output_paths: files and temporary directories that the run wrote without reading them.
    external_source: set if the run read a source that cannot be validated, such as a server.
    """

    digests: dict[str, str] = field(default_factory=dict)
    output_paths: set[str] = field(default_factory=set)
    external_source: str | None = None
    _opened_paths: set[str] = field(default_factory=set)
    _seen_arguments: set[tuple[str, str]] = field(default_factory=set)

    def merge_from(self, other: Inputs) -> None:
        """Add `other`. Files that this run only wrote are not taken from it."""
        self.output_paths |= other.output_paths
        for name, digest in other.digests.items():
            if name.removeprefix(_FILE_PREFIX) not in self.output_paths:
                self.digests.setdefault(name, digest)
        self.external_source = self.external_source or other.external_source

    def add_path(self, path: str) -> None:
        """Record a file, a directory or a glob pattern, which need not exist."""
        absolute = os.path.abspath(os.path.expanduser(path))
        is_system_path = absolute.startswith(_DEVICE_DIRECTORIES) and "/shm/" not in absolute
        if _FILE_PREFIX + absolute in self.digests or is_system_path or is_installed_path(absolute):
            return
        if self.output_paths.isdisjoint([absolute, *map(str, Path(absolute).parents)]):
            self.digests[_FILE_PREFIX + absolute] = _hash_path(absolute)
            if not os.path.isabs(path):
                self.digests["directory"] = compute_input_digest("directory")


_current_inputs: contextvars.ContextVar[Inputs | None] = contextvars.ContextVar(
    "inputs", default=None
)


def get_current_inputs() -> Inputs | None:
    """Return the inputs that this thread is recording, if any."""
    return _current_inputs.get()


def find_named_files(strings: Iterable[str]) -> Inputs:
    """Return those of `strings` that are paths of existing files, as inputs."""
    inputs = Inputs()
    for string in strings:
        if _resembles_path(string) and os.path.isfile(string):
            inputs.add_path(string)
    return inputs


def compute_input_digest(name: str) -> str:
    """Return the current digest of the input called `name` in `Inputs.digests`."""
    if name.startswith(_FILE_PREFIX):
        return _hash_path(name.removeprefix(_FILE_PREFIX))
    value = (
        os.getenv(name.removeprefix(_VARIABLE_PREFIX))
        if name.startswith(_VARIABLE_PREFIX)
        else os.getcwd()
    )
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def record_inputs[T](function: Callable[[], T]) -> tuple[T, Inputs]:
    """Call `function`, and return its result and its inputs."""
    inputs = Inputs()
    with _HOOK_LOCK:
        has_hooks = _install_hooks()
    if not has_hooks:
        inputs.external_source = "sys.monitoring has no free tool id"
    with _set_current_inputs(inputs):
        result = function()
    if outer_inputs := get_current_inputs():
        outer_inputs.merge_from(inputs)
    return result, inputs


@contextlib.contextmanager
def _set_current_inputs(inputs: Inputs | None) -> Iterator[None]:
    token = _current_inputs.set(inputs)
    try:
        yield
    finally:
        _current_inputs.reset(token)


def _resembles_path(string: str) -> bool:
    return len(string) < _MAX_PATH_LENGTH and any(character in string for character in "./\\")


def _hash_path(path: str) -> str:
    """Hash a file's content, or the metadata of the files in a directory or matching a pattern."""
    try:
        if os.path.isfile(path):
            status = os.stat(path)
            # A second write within the timestamps' resolution would leave the metadata unchanged.
            is_recent = time.time() - status.st_ctime < _TIMESTAMP_RESOLUTION_SECONDS
            hash_file = _hash_file.__wrapped__ if is_recent else _hash_file
            return hash_file(path, _get_metadata(path))
        pattern = os.path.join(glob.escape(path), "**") if os.path.isdir(path) else path
        files = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
        # Saved runs and bytecode are often written beside the data.
        listing = [
            (file, _get_metadata(file)) for file in files if not file.endswith((".run", ".pyc"))
        ]
        return hashlib.sha256(ascii([os.path.exists(path), listing]).encode()).hexdigest()
    except (OSError, ValueError) as error:
        return type(error).__name__


def _get_metadata(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(4096)
def _hash_file(path: str, metadata: tuple[int, ...]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def _install_hooks() -> bool:
    """Install the hooks, which do nothing outside `record_inputs`. Return whether that worked."""
    monitoring = sys.monitoring
    tool_id = next((i for i in (4, 3) if monitoring.get_tool(i) is None), None)
    if tool_id is None:
        return False
    sys.addaudithook(_handle_audit_event)
    monitoring.use_tool_id(tool_id, "rtbsim")
    monitoring.register_callback(tool_id, monitoring.events.CALL, _handle_call)
    monitoring.register_callback(tool_id, monitoring.events.PY_START, _handle_variable_read)
    monitoring.set_events(tool_id, monitoring.events.CALL)
    read_variable = type(os.environ).__getitem__.__code__
    monitoring.set_local_events(tool_id, read_variable, monitoring.events.PY_START)
    return True


def _find_caller(frame: types.FrameType | None) -> str:
    """Return "user", "import" or "rtbsim", whichever is innermost in the stack."""
    while frame and not frame.f_code.co_filename.startswith(f"{PACKAGE}{os.sep}"):
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return "import"
        if is_user_code(frame.f_code.co_filename):
            return "user"
        frame = frame.f_back
    return "rtbsim"


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (inputs := get_current_inputs()) is None:
        return
    with _set_current_inputs(None):
        caller = _find_caller(sys._getframe(1))
        if event == "exec":
            file_name = getattr(arguments[0], "co_filename", "<unknown>")
            if not file_name.startswith("<"):
                inputs.add_path(file_name)
        elif event in _EXTERNAL_EVENTS:
            if caller == "user":
                inputs.external_source = f"it called {event}"
        elif caller != "import" and isinstance(arguments[0], str | bytes | os.PathLike):
            _record_path_event(inputs, event, os.fsdecode(arguments[0]), arguments)


def _record_path_event(inputs: Inputs, event: str, path: str, arguments: tuple[Any, ...]) -> None:
    absolute = os.path.abspath(path)
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
    if event in _TEMPORARY_PATH_EVENTS or is_write:
        if absolute not in inputs._opened_paths:
            inputs.digests.pop(_FILE_PREFIX + absolute, None)
            inputs.output_paths.add(absolute)
    elif event != "open" or not os.path.isdir(path):
        inputs._opened_paths.add(absolute)
        if not path.endswith((".nbi", ".nbc")):  # numba's cache
            inputs.add_path(path)


def _handle_call(
    code: types.CodeType, offset: int, function: Callable[..., object], first_argument: Any
) -> object:
    if not is_user_code(code.co_filename):
        return sys.monitoring.DISABLE
    if (inputs := get_current_inputs()) is None:
        return None
    is_sequence = type(first_argument) in (list, tuple)
    for argument in first_argument if is_sequence else [first_argument]:
        if not issubclass(type(argument), str | os.PathLike):
            break
        _record_argument(inputs, function, argument)
    return None


def _record_argument(
    inputs: Inputs, function: Callable[..., object], argument: str | os.PathLike[str]
) -> None:
    """Record `argument` if it is a path, and `function` may read it."""
    # `pl.col` answers every attribute lookup with an expression.
    name = function.__name__ if issubclass(type(function), _NAMED_CALLABLE_TYPES) else ""
    path = os.fsdecode(argument)
    if len(path) > _MAX_PATH_LENGTH or "\0" in path or (name, path) in inputs._seen_arguments:
        return
    if len(inputs._seen_arguments) < _MAX_SEEN_ARGUMENTS:
        inputs._seen_arguments.add((name, path))
    is_reader = _READER_NAME.match(name)
    with _set_current_inputs(None):
        if is_reader and "://" in path:
            inputs.external_source = f"it called {name} on a URL"
        elif is_reader or os.path.isfile(path):
            inputs.add_path(path)


def _handle_variable_read(code: types.CodeType, offset: int) -> None:
    if (inputs := get_current_inputs()) is None:
        return
    frame = sys._getframe(1)
    name = _VARIABLE_PREFIX + os.fsdecode(frame.f_locals["key"])
    # Workers have their own limits on threads, which do not affect results.
    if name in inputs.digests or name.endswith("_THREADS"):
        return
    if _find_caller(frame) == "user":
        with _set_current_inputs(None):
            inputs.digests[name] = compute_input_digest(name)
