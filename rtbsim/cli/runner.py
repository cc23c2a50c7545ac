"""The task runner of the commands that run replications."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rtbsim.studies import Runner


@contextlib.contextmanager
def open_runner(
    job: object, workers: int | None, scheduler: str | None, out: Path | None, overwrite: bool
) -> Iterator[Runner]:
    """Yield a runner with a progress bar. It caches runs in `out`, which it reserves for `job`."""
    from rtbsim.cli import console
    from rtbsim.studies import Runner

    directory = console.reserve_output_directory(out, job, overwrite)
    with console.track_progress("Running") as progress:
        yield Runner(workers, scheduler, directory.path / "runs" if directory else None, progress)
