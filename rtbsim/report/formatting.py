"""Format values for display, and titles as file names."""

import math
import re
import unicodedata
from collections.abc import Iterable

_WINDOWS_DEVICE_NAMES = re.compile(r"con|prn|aux|nul|com\d|lpt\d")


def format_value(value: object) -> str:
    """Format a number to about four digits with thousands separators, and None or NaN as a dash."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e15 else f"{value + 0.0:.4g}"


def make_unique(names: Iterable[str], pattern: str) -> list[str]:
    """`names`, with each repeat numbered by `pattern`, such as "{}-{}"."""
    used_names: dict[str, None] = {}
    for name in names:
        unique_name = name
        count = 1
        while unique_name in used_names:
            count += 1
            unique_name = pattern.format(name, count)
        used_names[unique_name] = None
    return list(used_names)


def create_file_stems(titles: Iterable[str]) -> list[str]:
    """A different file name for each title, of letters, digits and dashes, valid on any system."""
    words = (re.sub(r"[\W_]+", "-", unicodedata.normalize("NFKC", t).casefold()) for t in titles)
    stems = (word[:50].strip("-") or "untitled" for word in words)
    return make_unique(
        (f"{s}-1" if _WINDOWS_DEVICE_NAMES.fullmatch(s) else s for s in stems), "{}-{}"
    )
