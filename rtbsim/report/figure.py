"""Figures made without pyplot, and their images. Importing this loads matplotlib."""

import contextlib
import functools
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.text import Text

from rtbsim.report.formatting import make_unique
from rtbsim.report.labels import label


class Canvas(Figure):
    """A figure that plots may resize, and that a notebook can show."""

    def __init__(self) -> None:
        super().__init__(figsize=(9, 3.8), layout="constrained")

    def render_svg(self) -> bytes:
        """Text stays text, which a browser draws in any script."""
        settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "rtbsim"}
        with matplotlib.rc_context(settings), _ignore_missing_glyphs():
            buffer = io.BytesIO()
            super().savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator")))
        return buffer.getvalue()

    def render_png(self) -> bytes:
        """Characters that no installed font has are escaped, and not drawn as identical boxes."""
        axes = [axis for ax in self.axes for axis in (ax.xaxis, ax.yaxis)]
        tick_labels = [[text.get_text() for text in axis.get_ticklabels()] for axis in axes]
        originals = list(dict.fromkeys(text.get_text() for text in self.findobj(Text)))
        replacements = make_unique(map(_escape_missing_glyphs, originals), "{} ({})")
        escaped = dict(zip(originals, replacements, strict=True))
        for artist in self.findobj(Text):
            artist.set_text(escaped[artist.get_text()])
        for axis, labels in zip(axes, tick_labels, strict=True):
            if (escaped_labels := [escaped.get(text, text) for text in labels]) != labels:
                axis.set_ticks(axis.get_majorticklocs(), escaped_labels)
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=130)
        return buffer.getvalue()

    _repr_png_ = render_png

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """Save the figure, using any installed font for characters that the default font lacks."""
        for text in self.findobj(Text):
            families = [*text.get_fontfamily(), *map(_find_font_family, text.get_text())]
            text.set_fontfamily(list(dict.fromkeys(filter(None, families))))
        super().savefig(*args, **kwargs)


@contextlib.contextmanager
def _ignore_missing_glyphs() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


@functools.cache
def _find_font_family(character: str) -> str | None:
    """Return a font family that has `character`: "" for the default one, or None if none has."""
    code_point = ord(character)
    if character.isascii() or get_font(findfont(FontProperties())).get_char_index(code_point):
        return ""
    for font in sorted(fontManager.ttflist, key=lambda font: font.name):
        is_regular = font.style == "normal" and font.weight == 400
        # The Last Resort font has a placeholder glyph for every character.
        if is_regular and not font.name.replace(" ", "").lstrip(".").startswith("LastResort"):
            with contextlib.suppress(OSError, RuntimeError):  # the font was uninstalled
                if get_font(font.fname).get_char_index(code_point):
                    return font.name
    return None


def _escape_missing_glyphs(text: str) -> str:
    escaped = "".join(ascii(c)[1:-1] if _find_font_family(c) is None else c for c in text)
    return text if escaped == text else label(escaped.replace(r"\$", "$"), max(40, len(text)))
