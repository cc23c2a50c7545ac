"""Progress and results on the terminal. Users' text is never interpreted as markup."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from rtbsim._core.escaping import escape_line, escape_text
from rtbsim.errors import InputError

if TYPE_CHECKING:
    import polars as pl

    from rtbsim._core.output_directory import OutputDirectory
    from rtbsim.report import Page


# The application enters this stack for each command, and so closes it when the command ends.
command_resources = contextlib.ExitStack()


def reserve_output_directory(
    out: Path | None, job: object, overwrite: bool
) -> OutputDirectory | None:
    """Lock `out`, if given, until the command ends, and reserve it for the output of `job`.

    job: a JSON-serializable description of everything that determines the output.
    """
    from rtbsim._core.output_directory import lock_directory

    if out is None:
        if overwrite:
            raise InputError("--overwrite requires --out")
        return None
    directory = command_resources.enter_context(lock_directory(out))
    directory.reserve(job, overwrite)
    return directory


def print_warning(message: object) -> None:
    """Print a warning on standard error."""
    print_line(f"Warning: {message}", stderr=True)


def print_line(text: str, *, stderr: bool = False) -> None:
    """Print a line of the results or, with `stderr`, a status message."""
    Console(stderr=stderr, soft_wrap=True).print(Text(escape_text(text)))


@contextlib.contextmanager
def track_progress(label: str) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with the completed fraction.

    It updates a progress bar on a terminal, and otherwise prints a line at each quarter.
    """
    console = Console(stderr=True)
    printed_quarter_count = 0
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=1.0)

        def update_progress(fraction: float) -> None:
            nonlocal printed_quarter_count
            bar.update(task, completed=fraction)
            if not console.is_terminal and int(4 * fraction) > printed_quarter_count:
                printed_quarter_count = int(4 * fraction)
                console.print(f"{label}: {fraction:.0%}")

        yield update_progress


def show(page: Page, out: Path | None = None) -> None:
    """Print a page and, given a directory `out`, save its tables, figures and report there."""
    from rtbsim.report import save_page

    if out is not None:  # first, since printing ends the command if its pipe has closed
        # A file that the user edited during the command is renamed, so neither version is lost.
        save_page(page, out, overwrite=True)
    for title, frame in page.tables.items():
        _print_table(title, frame)
    for line in page.answer:
        print_line(escape_line(line))
    for warning in page.warnings:
        print_warning(escape_line(warning))
    if out is not None:
        print_line(f"Saved in {out}; open {out / 'report.html'}", stderr=True)


def _print_table(title: str, frame: pl.DataFrame) -> None:
    from rtbsim.report.formatting import format_value

    console = Console()
    rows = [[escape_line(format_value(value)) for value in row] for row in frame.iter_rows()]
    names = [escape_line(name) for name in frame.columns]
    widths = [max(map(cell_len, column)) + 2 for column in zip(names, *rows, strict=True)]
    print_line(escape_line(title))
    # Numbers are never truncated: a table too wide for the terminal continues below.
    for group in _group_columns(widths, console.width if console.is_terminal else 10_000):
        table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False, pad_edge=False)
        for index in group:
            alignment: JustifyMethod = "right" if frame.dtypes[index].is_numeric() else "left"
            table.add_column(Text(names[index]), justify=alignment, no_wrap=True)
        for row in rows:
            table.add_row(*(Text(row[index]) for index in group))
        Console(width=2 * sum(widths)).print(table, "")


def _group_columns(widths: list[int], max_width: int) -> list[list[int]]:
    """Return groups of column indices that fit in `max_width`, each starting with column 0."""
    groups = [[0]]
    for index in range(1, len(widths)):
        if (
            sum(widths[other_index] for other_index in groups[-1]) + widths[index] > max_width
            and len(groups[-1]) > 1
        ):
            groups.append([0])
        groups[-1].append(index)
    return groups
