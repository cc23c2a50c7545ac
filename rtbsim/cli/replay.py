"""`rtbsim replay` and `rtbsim inspect`: the commands that take a log."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from rtbsim.cli import options
from rtbsim.cli.reading import add_reading_options, get_reading_options
from rtbsim.errors import InputError

Log = Annotated[Path, typer.Argument(help="A log file, or a directory of log files.")]


def _describe_files(path: Path) -> list[tuple[int, int]]:
    """Return the size and modification time of each file of a log, to detect a changed log."""
    paths = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [(file.stat().st_size, file.stat().st_mtime_ns) for file in paths if file.is_file()]


@add_reading_options
def replay_log(
    context: typer.Context,
    log: Log,
    train: Annotated[
        Path | None, typer.Option(help="Train on this log, and replay all of LOG.")
    ] = None,
    train_share: Annotated[
        float | None, typer.Option(help="The fraction of LOG to train on.", show_default="2/3")
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            help="Recommended, CE, SE, EU, RR, IV, Logged or a network's name. Repeatable."
        ),
    ] = None,
    value: Annotated[
        float | None,
        typer.Option(help="The value of a click.", show_default="the training rows' eCPC"),
    ] = None,
    budget: Annotated[float | None, typer.Option(help="The budget, or inf for none.")] = None,
    budget_share: Annotated[
        float | None,
        typer.Option(
            help="The budget as a fraction of the replayed rows' logged cost.", show_default="0.5"
        ),
    ] = None,
    win_ties: Annotated[
        bool, typer.Option("--win-ties", help="A bid equal to the price wins.")
    ] = False,
    seed: options.Seed = 0,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    **_: object,
) -> None:
    """Train models on the first part of a log, and replay the rest with each separately."""
    from rtbsim import report, studies
    from rtbsim.cli import console

    options.register_flags(context)
    if train and train_share is not None:
        raise InputError(f"pass --train {train} or --train-share {train_share:g}, not both")
    settings: dict[str, Any] = get_reading_options(context)
    settings |= {"train": train, "value": value, "seed": seed}
    settings |= {"budget": budget, "budget_share": budget_share, "win_ties": win_ties}
    settings |= {} if train_share is None else {"train_share": train_share}
    names = [name.strip() for model_list in model or () for name in model_list.split(",")]
    files = [_describe_files(path) for path in (log, train) if path and out]
    console.reserve_output_directory(out, ["replay", log, files, names, settings], overwrite)
    with (
        console.track_progress("Replaying") as progress,
        warnings.catch_warnings(record=True) as caught_warnings,
    ):
        warnings.simplefilter("default", UserWarning)
        result = studies.replay(log, names or None, progress=progress, **settings)
    messages = [str(warning.message) for warning in caught_warnings]
    result.warnings[:0] = [message for message in messages if message not in result.warnings]
    console.show(report.page(result), out)


@add_reading_options
def print_log_summary(context: typer.Context, log: Log, **_: object) -> None:
    """Show how a log is parsed: its columns, unit, counts, prices and anomalies."""
    from rtbsim.cli import console
    from rtbsim.logs import inspect_log

    options.register_flags(context)
    console.print_line(str(inspect_log(log, **get_reading_options(context))))
