"""`rtbsim study`, `list` and `new`: the commands that use the bundled files."""

import ast
from pathlib import Path
from typing import Annotated

import typer

from rtbsim._core.escaping import escape_line
from rtbsim._core.resources import list_bundled_files
from rtbsim.cli import options
from rtbsim.cli.runner import open_runner
from rtbsim.errors import InputError

_COMMAND_BY_FUNCTION = {"market": "run", "study": "study"}


def run_study(
    context: typer.Context,
    scenario: Annotated[str, typer.Argument(help="A Python file or a bundled name.")],
    quick: Annotated[bool, typer.Option("--quick", help="Run a reduced version.")] = False,
    seed: options.Seed = 0,
    settings: options.Settings = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Run the study that a scenario defines."""
    from rtbsim._core.validation import validate_type
    from rtbsim.cli import console
    from rtbsim.execution.script_loader import Script
    from rtbsim.report import Page

    options.register_flags(context)
    script = Script.from_name(scenario, "scenarios")
    parameters = options.parse_assignments(settings)
    for name, flag in {"quick": "--quick", "seed": "--seed", "runner": "--workers"}.items():
        if name in parameters:
            raise InputError(
                f"--set {name}={parameters[name]} is not a scenario parameter: use {flag}"
            )
    parameters |= {"quick": quick, "seed": seed}
    job = ["study", script.sources, parameters]
    with open_runner(job, workers, scheduler, out, overwrite) as runner:
        page = script.call_function("study", runner=runner, **parameters)
    validate_type(f"the result of study() in {script.path.name}", page, Page)
    console.show(page, out)


def list_bundled() -> None:
    """Show the bundled scenarios and agents."""
    for category in ("scenarios", "agents"):
        typer.echo(f"{category.capitalize()}:")
        for name, path in list_bundled_files(category).items():
            tree = ast.parse(path.read_bytes())
            function_names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
            commands = [
                command
                for function, command in _COMMAND_BY_FUNCTION.items()
                if function in function_names
            ]
            summary = (ast.get_docstring(tree) or "").partition("\n")[0]
            typer.echo(
                f"  {name:<22}{', '.join(commands) if category == 'scenarios' else '':<12}{summary}"
            )


def copy_template(
    name: Annotated[str, typer.Argument(help="A name from `rtbsim list`.")],
    path: Annotated[Path | None, typer.Argument(show_default="NAME.py")] = None,
) -> None:
    """Copy a bundled scenario or agent, as a template."""
    from rtbsim._core.files import convert_write_errors, write_atomically

    paths_by_name = list_bundled_files("agents") | list_bundled_files("scenarios")
    if name not in paths_by_name:
        raise InputError(f"no bundled scenario or agent is named {name!r}: see `rtbsim list`")
    path = path / f"{name}.py" if path and path.is_dir() else path or Path(f"{name}.py")
    if path.exists(follow_symlinks=False):
        raise InputError(f"{path} exists already: pass another path")
    with convert_write_errors(path), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(paths_by_name[name].read_bytes())
    typer.echo(f"Wrote {escape_line(path)}")
