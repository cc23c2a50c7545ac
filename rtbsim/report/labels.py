"""Text that is safe to draw in a plot."""

from collections.abc import Iterable

from rtbsim._core.escaping import escape_line
from rtbsim._core.validation import validate_integer
from rtbsim.report.formatting import make_unique

LABEL_WIDTH = 28


def label(name: object, width: int = LABEL_WIDTH) -> str:
    """`name` escaped for matplotlib, truncated in the middle if longer than `width`."""
    text = escape_line(name)
    width = validate_integer("width", width, 3)
    if len(text) > width:
        text = f"{text[: width // 2]}…{text[-((width - 1) // 2) :]}"
    # Dollars would start mathematics, and a legend skips labels that begin with an underscore.
    return "\u200b" * text.startswith("_") + text.replace("$", r"\$")


def format_labels(names: Iterable[object], width: int = LABEL_WIDTH) -> list[str]:
    """A `label` for each name, made unique where truncation makes two equal."""
    return make_unique((label(name, width) for name in names), "{} ({})")
