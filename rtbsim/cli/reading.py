"""The options of `read_log`, for every command that takes a log."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.models import OptionInfo

from rtbsim.cli import options


def _create_option(
    help_text: str, *flags: str, metavar: str | None = None, show_default: str | bool = True
) -> OptionInfo:
    return typer.Option(
        *flags,
        help=help_text,
        rich_help_panel="Reading the log",
        metavar=metavar,
        show_default=show_default,
    )


_OPTIONS = {
    "nonclick_weight": Annotated[
        float | None,
        _create_option("The sample weight of each row without a click.", show_default="1"),
    ],
    "unit": Annotated[str | None, _create_option("The unit of prices: cpm, impression or micros.")],
    "columns": Annotated[
        list[str] | None,
        _create_option(
            "A column's meaning, as paid=price or notes=ignore. Repeatable.",
            "--column",
            metavar="NAME=ROLE",
        ),
    ],
    "advertiser": Annotated[str | None, _create_option("Keep this advertiser's rows only.")],
    "first_price": Annotated[
        bool | None,
        _create_option("Whether winners paid their own bid.", "--first-price/--second-price"),
    ],
    "time_format": Annotated[
        str | None, _create_option("A strftime pattern, or s, ms, us, ns or days.")
    ],
    "timezone": Annotated[
        str | None, _create_option("The zone of calendar days, such as America/New_York.")
    ],
    "source_timezone": Annotated[
        str | None,
        _create_option("The zone of times written without one.", show_default="--timezone"),
    ],
    "decimal": Annotated[str | None, _create_option("The decimal mark: a point or a comma.")],
    "exchange_rates": Annotated[
        list[str] | None,
        _create_option(
            "The value of one unit in the currency of the results, as EUR=1.1. Repeatable.",
            "--exchange-rate",
            metavar="CURRENCY=RATE",
        ),
    ],
    "duplicates": Annotated[
        str | None, _create_option("For differing rows that share an id: first, last or keep.")
    ],
}


def add_reading_options[Command: Callable[..., None]](command: Command) -> Command:
    """Declare the options of `read_log` in place of the `**` parameter of `command`."""
    signature = inspect.signature(command)
    own_parameters = list(signature.parameters.values())[:-1]
    added_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _OPTIONS.items()
    ]
    vars(command)["__signature__"] = signature.replace(parameters=own_parameters + added_parameters)
    return command


def get_reading_options(context: typer.Context) -> dict[str, Any]:
    """Return the arguments for `read_log` that the command line gives."""
    arguments = {name: context.params[name] for name in _OPTIONS}
    arguments["columns"] = options.split_assignments(arguments["columns"]) or None
    arguments["exchange_rates"] = options.parse_assignments(arguments["exchange_rates"]) or None
    return {name: value for name, value in arguments.items() if value is not None}
