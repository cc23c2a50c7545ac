"""Timers, and child processes that run this checkout or the release."""

import atexit
import functools
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

DIRECTORY = Path(__file__).parent
RELEASE_COMMIT = "bd04f0a"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS")


def time_call(function, *arguments, **keywords):
    """Return the wall time of one call, in seconds."""
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def time_best_call(function, repeat_count=3):
    """Return the shortest time of `function()` after a warm-up call, and that call's result."""
    result = function()
    return min(time_call(function) for _ in range(repeat_count)), result


def measure_interleaved(*functions, round_count=5):
    """Return each function's highest rate. Interleaving exposes all to the same machine load."""
    return np.max([[function() for function in functions] for _ in range(round_count)], axis=0)


def read_peak_megabytes():
    """Return this process's peak resident memory. `getrusage` would include the parent's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def run_python(*arguments, **variables):
    """Run Python in this directory and return its output. A variable set to None is removed."""
    environment = {k: v for k, v in (os.environ | variables).items() if v is not None}
    command = [sys.executable, *map(str, arguments)]
    completed = subprocess.run(
        command, cwd=DIRECTORY, env=environment, capture_output=True, text=True
    )
    if completed.returncode:
        raise RuntimeError(f"{command} failed:\n{completed.stderr}")
    return completed.stdout


def time_command(*arguments, **variables):
    """Return the wall time of an `rtbsim` command, start-up included."""
    return time_call(run_python, "-m", "rtbsim", *arguments, **variables)


@functools.cache
def extract_release():
    """Return a temporary directory that holds the release's source, for `PYTHONPATH`."""
    directory = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, directory)
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=DIRECTORY.parent)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory)
    return directory
