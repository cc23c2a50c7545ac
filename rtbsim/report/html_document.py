"""A page as HTML, which holds its own images and has no scripts or links outside itself."""

import base64
import hashlib
import re
from html import escape

import polars as pl

from rtbsim._core.escaping import escape_line
from rtbsim.report.formatting import format_value
from rtbsim.report.model import Page, validate_page

MAX_ROWS = 1000
MAX_DETAIL_ROWS = 250
_DOCTYPE = b"<!DOCTYPE html>\n"
_CHECKSUM_COMMENT = re.compile(rb"<!-- rtbsim sha256:(\w{64}) -->\n")
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_BODY_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
  max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
"""
_STYLE = """
.rtbsim h1 { font-size: 1.6em; }
.rtbsim h2 { font-size: 1.15em; margin: 1.8em 0 .4em; }
.rtbsim p, .rtbsim h1, .rtbsim h2 { overflow-wrap: anywhere; }
.rtbsim .answer, .rtbsim .warning { border-left: 4px solid #0072B2; padding-left: 1em; }
.rtbsim .warning { border-color: #D55E00; }
.rtbsim .caption { opacity: .75; font-size: .9em; margin: .3em 0; }
.rtbsim .table { overflow: auto; max-height: 28em; }
.rtbsim table { border-collapse: collapse; font-size: .9em; font-variant-numeric: tabular-nums; }
.rtbsim th, .rtbsim td { padding: .2em .7em; text-align: left; border-bottom: 1px solid #8884;
  white-space: nowrap; }
.rtbsim th { position: sticky; top: 0; background: #f0f0f0; color: #1a1a1a; }
.rtbsim .number { text-align: right; }
.rtbsim .long { white-space: normal; min-width: 18em; overflow-wrap: anywhere; }
.rtbsim img { width: 100%; }
.rtbsim details { margin: .8em 0; }
.rtbsim summary { cursor: pointer; font-weight: 600; }
@media print { .rtbsim .table { max-height: none; } }
"""


def render_document(page: Page, images: dict[str, bytes]) -> bytes:
    """Return the HTML file, with a checksum of its content. `images` has each figure's SVG."""
    parts = [_render_summary(page, MAX_ROWS)]
    for title, svg in images.items():
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
        parts += [_render_heading(page, title), f'<img alt="{_escape_html(title)}" src="{source}">']
    if page.details:
        parts.append("<h2>Details</h2>")
    for title, frame in page.details.items():
        parts.append(
            _render_collapsible(
                title, _render_caption(page, title) + _render_table(frame, MAX_DETAIL_ROWS)
            )
        )
    content = (
        '<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_escape_html(page.title)}</title><style>{_BODY_STYLE}{_STYLE}</style></head>\n"
        '<body><main class="rtbsim">\n' + "\n".join(parts) + "\n</main></body></html>\n"
    ).encode()
    checksum = hashlib.sha256(content).hexdigest()
    return _DOCTYPE + f"<!-- rtbsim sha256:{checksum} -->\n".encode() + content


def has_valid_checksum(document: bytes) -> bool:
    """Return whether `document` is exactly as `render_document` returned it."""
    match = _CHECKSUM_COMMENT.match(document, len(_DOCTYPE))
    if not match or not document.startswith(_DOCTYPE):
        return False
    return hashlib.sha256(document[match.end() :]).hexdigest() == match[1].decode()


def is_version_0_1_document(document: bytes) -> bool:
    """Return whether `document` has the form of a report of version 0.1, which had no checksum."""
    return (
        document.startswith(_DOCTYPE + b'<html lang="en"><head><meta charset="utf-8">\n')
        and b'<body><main class="rtbsim">\n' in document
        and document.endswith(b"\n</main></body></html>\n")
    )


def notebook_html(page: Page) -> str:
    """The answer and main tables, as a fragment that does not change the notebook's own style."""
    validate_page(page)
    # The other two classes stop a notebook from reading dollars in names as mathematics.
    classes = "rtbsim tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}"><style>{_STYLE}</style>{_render_summary(page, 50)}</div>'


def _render_summary(page: Page, max_row_count: int) -> str:
    answer = "".join(f"<p>{_escape_html(line)}</p>" for line in page.answer)
    warnings = [f'<p class="warning">Warning: {_escape_html(line)}</p>' for line in page.warnings]
    parts = [
        f"<h1>{_escape_html(page.title)}</h1>",
        f'<div class="answer">{answer}</div>',
        *warnings[:3],
    ]
    if warnings[3:]:
        parts.append(
            _render_collapsible(f"Further warnings ({len(warnings) - 3})", "".join(warnings[3:]))
        )
    parts += [
        _render_heading(page, title) + _render_table(frame, max_row_count)
        for title, frame in page.tables.items()
    ]
    return "\n".join(parts)


def _render_table(frame: pl.DataFrame, max_row_count: int) -> str:
    numeric = [dtype.is_numeric() for dtype in frame.dtypes]
    head = _render_row("th", frame.columns, numeric)
    body = "\n".join(
        _render_row("td", list(map(format_value, row)), numeric)
        for row in frame[:max_row_count].iter_rows()
    )
    table = f'<div class="table"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'
    truncation_notice = (
        f'<p class="caption">The first {max_row_count:,} of {frame.height:,} rows.</p>'
    )
    return table + truncation_notice * (frame.height > max_row_count)


def _render_row(tag: str, texts: list[str], numeric: list[bool]) -> str:
    cells = []
    for text, is_numeric in zip(texts, numeric, strict=True):
        class_attribute = (
            ' class="number"' if is_numeric else ' class="long"' if len(text) > 40 else ""
        )
        cells.append(f"<{tag}{class_attribute}>{_escape_html(text)}</{tag}>")
    return f"<tr>{''.join(cells)}</tr>"


def _render_heading(page: Page, title: str) -> str:
    return f"<h2>{_escape_html(title)}</h2>{_render_caption(page, title)}"


def _render_caption(page: Page, title: str) -> str:
    return (
        f'<p class="caption">{_escape_html(page.captions[title])}</p>'
        if title in page.captions
        else ""
    )


def _render_collapsible(title: str, content: str) -> str:
    return f"<details><summary>{_escape_html(title)}</summary>{content}</details>"


def _escape_html(text: str) -> str:
    return escape(escape_line(text))
