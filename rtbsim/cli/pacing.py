"""`rtbsim pacing`: the pacing suite and, given a baseline, the ship check."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer.models import OptionInfo

from rtbsim.cli import options
from rtbsim.cli.reading import add_reading_options, get_reading_options
from rtbsim.cli.runner import open_runner
from rtbsim.errors import InputError, format_parameter

if TYPE_CHECKING:
    from rtbsim.pacing import Goal
    from rtbsim.studies import PacingSetting
    from rtbsim.units import Duration

_THRESHOLDS = ("max_loss", "max_underspend", "max_overspend", "max_violation")
_LOG_OPTIONS = ("budget", "value", "report_lag")
_EXECUTION_OPTIONS = ("workers", "scheduler", "out", "overwrite")


def _create_ship_check_option(help_text: str, default: str | bool = False) -> OptionInfo:
    return typer.Option(help=help_text, show_default=default, rich_help_panel="With --baseline")


@add_reading_options
def evaluate_pacers(
    context: typer.Context,
    files: Annotated[
        list[str] | None, typer.Argument(help="Files that define pacer(), or built-in names.")
    ] = None,
    log: Annotated[Path | None, typer.Option(help="A real log to replay, day by day.")] = None,
    case: Annotated[list[str] | None, typer.Option(help="Run only this case. Repeatable.")] = None,
    alone: Annotated[bool, typer.Option("--alone", help="Exclude the built-in pacers.")] = False,
    goal: Annotated[str, typer.Option(help="The objective: profit or clicks.")] = "profit",
    cpc: Annotated[float | None, typer.Option(help="The maximum average cost per click.")] = None,
    ros: Annotated[float | None, typer.Option(help="The minimum value per unit of spend.")] = None,
    replications: Annotated[int, typer.Option(min=1, help="Paired seeds for each case.")] = 5,
    settings: options.Settings = None,
    baseline: Annotated[
        str | None, _create_ship_check_option("The pacer to be replaced: a file or name.")
    ] = None,
    max_loss: Annotated[
        float | None,
        _create_ship_check_option(
            "The maximum loss on any day, as a fraction of the optimum.", "0.03"
        ),
    ] = None,
    max_underspend: Annotated[
        float | None,
        _create_ship_check_option("The maximum underspend relative to the baseline.", "0.03"),
    ] = None,
    max_overspend: Annotated[
        float | None,
        _create_ship_check_option("The maximum overspend with the budget unenforced.", "0.03"),
    ] = None,
    max_violation: Annotated[
        float | None, _create_ship_check_option("The maximum violation of --cpc or --ros.", "0.1")
    ] = None,
    budget: Annotated[
        float | None, _create_ship_check_option("The budget for each day of the log.")
    ] = None,
    value: Annotated[
        float | None, _create_ship_check_option("The value of a click.", "the log's eCPC")
    ] = None,
    report_lag: Annotated[
        str | None, _create_ship_check_option("The delay of spend reports, such as 15min.")
    ] = None,
    seed: options.Seed = 0,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    **_: object,
) -> None:
    """Score pacers against the hindsight optimum. With --baseline, exit with 1 if one is unsafe."""
    from rtbsim import report, studies
    from rtbsim.cli import console
    from rtbsim.execution.cache_key import compute_fingerprint
    from rtbsim.execution.script_loader import Script
    from rtbsim.logs import read_log
    from rtbsim.pacing import Goal

    options.register_flags(context)
    read_options = get_reading_options(context)
    if read_options and log is None:
        raise InputError(
            f"{format_parameter(next(iter(read_options)))} has no effect without --log"
        )
    files = files or []
    arguments = {name: item for name, item in context.params.items() if item is not None}
    if baseline is None and (
        unused_names := [name for name in _THRESHOLDS + _LOG_OPTIONS if name in arguments]
    ):
        raise InputError(
            f"--{unused_names[0].replace('_', '-')} belongs to a ship check: add --baseline"
        )
    if baseline is not None and (len(files) != 1 or case):
        raise InputError("a ship check takes one pacer and no --case: new.py --baseline old.py")
    if baseline is not None and alone:
        raise InputError("--alone has no effect with --baseline, which runs only the two pacers")
    if max_violation is not None and cpc is None and ros is None:
        raise InputError(f"--max-violation {max_violation:g} has no effect without --cpc or --ros")
    thresholds = studies.Thresholds(
        **{name.removeprefix("max_"): arguments[name] for name in _THRESHOLDS if name in arguments}
    )
    study_arguments: dict[str, Any] = {
        "setting": _create_pacing_setting(
            options.parse_assignments(settings), Goal(goal, cpc=cpc, ros=ros)
        ),
        "log": None if log is None else read_log(log, **read_options),
        "replications": replications,
        "seed": seed,
    }
    scripts = [
        Script.from_name(file, "agents")
        for file in [*files, baseline]
        if file and Path(file).is_file()
    ]
    job_arguments = {
        name: item for name, item in arguments.items() if name not in _EXECUTION_OPTIONS
    }
    log_digest = compute_fingerprint(study_arguments["log"]) if out and log else None
    job = ["pacing", job_arguments, [script.sources for script in scripts], log_digest]
    with open_runner(job, workers, scheduler, out, overwrite) as runner:
        study_arguments["runner"] = runner
        if baseline is None:
            result: object = studies.pacing_suite(
                files, built_in=not alone, cases=case or None, **study_arguments
            )
            has_passed = True
        else:
            lag = cast("Duration", options.parse_literal(report_lag or "0"))
            result = check = studies.ship_check(
                files[0],
                baseline,
                thresholds=thresholds,
                budget=budget,
                value=value,
                report_lag=lag,
                **study_arguments,
            )
            has_passed = check.passed
    console.show(report.page(result), out)
    if not has_passed:
        raise typer.Exit(1)


def _create_pacing_setting(parameters: dict[str, Any], goal: Goal) -> PacingSetting:
    from dataclasses import fields

    from rtbsim._core.validation import validate_choice
    from rtbsim.studies import PacingSetting

    for name in parameters:
        validate_choice(
            "a setting",
            name,
            *(field.name for field in fields(PacingSetting) if field.name != "goal"),
        )
    return PacingSetting(**parameters, goal=goal)
