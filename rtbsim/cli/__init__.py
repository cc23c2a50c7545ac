"""The `rtbsim` command. Commands import what they need when they run, to keep `--help` fast."""

import io
import os
import sys
import warnings

import typer

from rtbsim._core.escaping import escape_text
from rtbsim.cli import examples, pacing, replay, run, studies
from rtbsim.errors import InputError, ResultWarning

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("run")(run.run_market)
app.command("replay")(replay.replay_log)
app.command("inspect")(replay.print_log_summary)
app.command("pacing")(pacing.evaluate_pacers)
app.command("sweep")(studies.run_sweep)
app.command("tournament")(studies.run_tournament)
app.command("check")(studies.check_agents)
app.command("study")(examples.run_study)
app.command("list")(examples.list_bundled)
app.command("new")(examples.copy_template)


@app.callback()
def prepare_command(context: typer.Context) -> None:
    """Simulate real-time-bidding ad markets."""
    from rtbsim.cli import console

    context.with_resource(console.command_resources)
    context.with_resource(warnings.catch_warnings())
    warnings.simplefilter("ignore", ResultWarning)  # printed with the result's page instead
    warnings.showwarning = _show_warning


def _show_warning(message: Warning | str, *details: object, **named_details: object) -> None:
    from rtbsim.cli import console

    console.print_warning(message)


def main() -> None:
    """Run the command in `sys.argv`. An error is printed as one message, with exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a name's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except Exception as error:
        if os.environ.get("RTBSIM_TRACEBACK"):
            raise
        typer.echo(f"error: {_format_error(error)}", err=True)
        sys.exit(2)


def _format_error(error: BaseException) -> str:
    """Return the message of `error`, with the location in the user's code that raised it."""
    from rtbsim.execution.tracebacks import find_user_line

    is_expected = isinstance(error, InputError | OSError)
    text = str(error) if is_expected else f"{type(error).__name__}: {error}"
    location = find_user_line(error) or ("" if is_expected else " (RTBSIM_TRACEBACK=1 shows where)")
    return escape_text(text + location)
