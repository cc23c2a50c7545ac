"""Describing an exception by the line of the user's code that caused it."""

import re
import traceback
from pathlib import Path

from rtbsim.errors import BidderError, InputError
from rtbsim.execution.user_modules import is_user_file

_MAX_MESSAGE_LENGTH = 500


def format_exception(error: BaseException) -> str:
    """Return the message of `error`, followed by the location from `find_user_line`."""
    if isinstance(error, BidderError):
        text = f"at {error.time:.10g} s {error.problem}"
    else:
        text = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    return text[:_MAX_MESSAGE_LENGTH] + find_user_line(error)


def find_user_line(error: BaseException) -> str:
    """Return " (file, line n)" for the user's frame nearest to the root cause of `error`, or "".

    It parses the formatted traceback, since a worker's traceback arrives as text.
    """
    text = "".join(traceback.format_exception(error))
    for section in re.split(r"\n(?:The above exception|During handling)", text):
        frames = re.findall(r'^  File "(.+)", line (\d+)', section, re.MULTILINE)
        for file, line in reversed(frames):
            if is_user_file(file):
                return f" ({Path(file).name}, line {line})"
    return ""
