"""A study issues each kind of warning once, however many of its runs have it."""

import collections
import os
import warnings
from collections.abc import Iterable, Sequence

from rtbsim._core.escaping import escape_text
from rtbsim.errors import ResultWarning
from rtbsim.execution.user_modules import PACKAGE


def suppress_run_warnings() -> warnings.catch_warnings[None]:
    """Return a context in which runs keep their `Result.warnings` without issuing them."""
    return warnings.catch_warnings(action="ignore", category=ResultWarning)


def merge_warnings(warnings_by_run: Sequence[Sequence[str]]) -> list[str]:
    """Return one example of each kind of warning, with the number of runs that had it.

    Warnings of one kind have the same text up to the first colon or parenthesis.
    """
    messages_by_kind = collections.defaultdict(list)
    for messages in warnings_by_run:
        for message in messages:
            messages_by_kind[message.partition(":")[0].partition(" (")[0]].append(message)
    return [
        f"In {len(messages):,} of {len(warnings_by_run):,} runs: {messages[0]}"
        for messages in messages_by_kind.values()
    ]


def issue_warnings(messages: Iterable[str]) -> None:
    """Issue each of `messages` as a `ResultWarning`, attributed to the study's caller."""
    for message in messages:
        warnings.warn(message, ResultWarning, skip_file_prefixes=(f"{PACKAGE}{os.sep}",))


def format_with_warnings(text: str, messages: Iterable[str]) -> str:
    """Return `text` with one line for each of `messages`, escaped for a terminal."""
    return escape_text(text + "".join(f"\nWarning: {message}" for message in messages))
