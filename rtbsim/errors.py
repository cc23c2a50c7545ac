"""The errors that rtbsim raises, and how they name parameters."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from rtbsim._core.escaping import escape_text

_COMMAND_FLAGS: ContextVar[Mapping[str, tuple[str, ...]]] = ContextVar("command_flags")


class InputError(ValueError):
    """A setting, file or log that cannot be used. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return escape_text(super().__str__())


class ResultWarning(UserWarning):
    """A statistical limit of a correct run, such as too few clicks to fit a model."""


class BidderError(InputError):
    """A bidder's own strategy, pacer or model raised, or returned an invalid value.

    bidder: the bidder's name.
    time: the simulation time in seconds.
    problem: the description of the failure.
    """

    def __init__(self, bidder: str, time: float, problem: str) -> None:
        super().__init__(bidder, time, problem)
        self.bidder = bidder
        self.time = time
        self.problem = problem

    def __str__(self) -> str:
        return escape_text(f"bidder {self.bidder!r} at {self.time:.10g} s: {self.problem}")


@contextmanager
def use_command_flags(flags: Mapping[str, tuple[str, ...]]) -> Iterator[None]:
    """Make `format_parameter` use command-line syntax for the parameters in `flags`.

    flags: parameter name -> its flag, followed by its negative flag if it has one.
    """
    with _COMMAND_FLAGS.set(flags):
        yield


def format_parameter(name: str, value: object = ...) -> str:
    """Return a parameter, with `value` if given, in the syntax of the interface in use.

    The result is `time_format='ms'` in Python, and `--time-format ms` in a command that has that
    option. A mapping is `columns={'a': 'b'}` or `--column a=b`.
    """
    flags = _COMMAND_FLAGS.get({}).get(name)
    if flags is None:
        return f"{name}=" if value is ... else f"{name}={value!r}"
    if value is ...:
        return " or ".join(flags)
    if isinstance(value, bool):
        return flags[0] if value else flags[-1]
    if isinstance(value, Mapping):
        arguments = [f"{key}={item}" for key, item in value.items()]
    else:
        arguments = [str(value)]
    return " ".join(f"{flags[0]} {shlex.quote(argument)}" for argument in arguments)
