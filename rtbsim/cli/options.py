"""Options that several commands share."""

import ast
from pathlib import Path
from typing import Annotated

import typer

from rtbsim.errors import InputError, use_command_flags

Seed = Annotated[int, typer.Option(min=0, help="The seed of all random streams.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A scenario parameter.")
]
Out = Annotated[
    Path | None, typer.Option(help="The output directory for results, plots and report.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Use --out even if it holds other files.")
]
Workers = Annotated[
    int | None, typer.Option(min=1, help="Worker processes.", show_default="all cores")
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to run on.")
]


def register_flags(context: typer.Context) -> None:
    """Make messages name the running command's options as flags, until the command returns."""
    flags = {
        option.name: (option.opts[0], *option.secondary_opts)
        for option in context.command.params
        if option.name and option.param_type_name == "option"
    }
    context.with_resource(use_command_flags(flags))


def parse_literal(text: str) -> object:
    """Return `text` as a Python literal such as 1e6, None or [1, 0.6], or else unchanged."""
    constants = {
        "true": True,
        "false": False,
        "none": None,
        "nan": float("nan"),
        "inf": float("inf"),
    }
    try:
        return constants[text.lower()] if text.lower() in constants else ast.literal_eval(text)
    except ValueError, SyntaxError:
        return text


def split_assignments(settings: list[str] | None) -> dict[str, str]:
    """Return the value of each NAME=VALUE in `settings`, as text."""
    values = {}
    for setting in settings or ():
        name, separator, text = (part.strip() for part in setting.partition("="))
        if not separator or name in values:
            raise InputError(f"each parameter must be given once, as NAME=VALUE, not {setting!r}")
        values[name] = text
    return values


def parse_assignments(settings: list[str] | None) -> dict[str, object]:
    """Return the value of each NAME=VALUE in `settings`, parsed as a literal."""
    return {name: parse_literal(text) for name, text in split_assignments(settings).items()}
