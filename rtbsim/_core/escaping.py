"""Escape control characters, so that printed text cannot control a terminal or reorder a line."""

import re

# C0 and C1 controls, line separators, bidirectional overrides, surrogates and noncharacters.
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_line(value: object) -> str:
    """Return `str(value)` as one line, with each control character as its Python escape."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(value))


def escape_text(value: object) -> str:
    """Return `str(value)` with each control character except the newline as its Python escape."""
    return "\n".join(map(escape_line, str(value).split("\n")))
