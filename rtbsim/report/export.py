"""A page as files: the report, an image for each figure and a CSV for each table."""

import json
from pathlib import Path

import polars as pl
import polars.selectors as cs

from rtbsim._core.files import back_up_file, validate_overwrite, validate_path, write_user_file
from rtbsim._core.output_directory import (
    OutputDirectory,
    compute_digests,
    is_output_directory,
    lock_directory,
)
from rtbsim.errors import InputError
from rtbsim.report.formatting import create_file_stems
from rtbsim.report.html_document import has_valid_checksum, is_version_0_1_document, render_document
from rtbsim.report.model import Page, validate_page
from rtbsim.report.style import draw_figure

REPORT = "report.html"
_FORMULA = r"^(\s*[=+\-@]|[\t\r\n])"
_NUMBER = r"^([+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?%?|-)$"


def write_html(page: Page, path: str | Path, overwrite: bool = False) -> Path:
    """Write `page` as one self-contained HTML file, and return its path.

    path: a name that ends in .html, or a directory for `report.html`.
    overwrite: if that file is not an unedited report, rename it instead of refusing.
    """
    validate_page(page)
    validate_overwrite(overwrite)
    path = validate_path("path", path)
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        if path.is_file():
            raise InputError(
                f"path={str(path)!r} is not an HTML file: give a directory, or a name ending .html"
            )
        path = path / REPORT
    images = {title: draw_figure(draw).render_svg() for title, draw in page.figures.items()}
    content = render_document(page, images)
    if path.name == REPORT and is_output_directory(path.parent):
        # The report belongs to the output in that directory, and is removed when that is replaced.
        with lock_directory(path.parent) as directory:
            _replace_report(path, content, _is_replaceable(path, directory), overwrite)
            directory.add_file("page", REPORT)
    else:
        _replace_report(path, content, _is_replaceable(path), overwrite)
    return path


def save_page(page: Page, folder: str | Path, overwrite: bool = False) -> Path:
    """Write `report.html`, a PNG per figure and a CSV per table, and return the report's path.

    folder: the output directory. It holds one page, so the unedited files of an earlier page are
        removed.
    overwrite: rename a user's file that has the name of a new one, instead of refusing.
    """
    validate_page(page)
    validate_overwrite(overwrite)
    tables = [*page.tables.items(), *page.details.items()]
    with (
        lock_directory(validate_path("folder", folder)) as directory,
        directory.stage_files() as staging_path,
    ):
        for stem, (_, frame) in zip(
            create_file_stems(title for title, _ in tables), tables, strict=True
        ):
            (staging_path / f"{stem}.csv").write_bytes(_render_csv(frame))
        images = {}
        for stem, (title, draw) in zip(
            create_file_stems(page.figures), page.figures.items(), strict=True
        ):
            canvas = draw_figure(draw)
            images[title] = canvas.render_svg()
            (staging_path / f"{stem}.png").write_bytes(canvas.render_png())
        (staging_path / REPORT).write_bytes(render_document(page, images))
        if _is_replaceable(directory.path / REPORT, directory):
            directory.add_file("page", REPORT)  # `write_html` may have written it
        directory.commit_files("page", staging_path, compute_digests(staging_path), overwrite)
    return directory.path / REPORT


def _render_csv(frame: pl.DataFrame) -> bytes:
    """`frame` with an apostrophe before any text that a spreadsheet would run as a formula."""
    frame = frame.with_columns(
        pl.Series(name, [json.dumps(row[0], default=str) for row in frame[[name]].iter_rows()])
        for name, dtype in frame.schema.items()
        if dtype.is_nested() or dtype == pl.Object
    )
    texts = (cs.string() | cs.categorical() | cs.enum()).cast(pl.String)
    header = pl.DataFrame({"name": frame.columns}, {"name": pl.String}).select(
        _escape_formulas(pl.all())
    )
    frame = frame.with_columns(_escape_formulas(texts))
    frame.columns = header["name"].to_list()
    return frame.write_csv().encode()


def _escape_formulas(text: pl.Expr) -> pl.Expr:
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return pl.when(is_formula).then(text.str.replace("^", "'")).otherwise(text)


def _is_replaceable(path: Path, directory: OutputDirectory | None = None) -> bool:
    """Return whether `path` is a report that rtbsim wrote, and that has not been edited."""
    if not path.is_file():
        return False
    content = path.read_bytes()
    if is_version_0_1_document(content):  # it has no checksum, but the inventory may
        return directory is None or REPORT in directory.find_unedited_files("page")
    return has_valid_checksum(content)


def _replace_report(path: Path, content: bytes, is_replaceable: bool, overwrite: bool) -> None:
    with write_user_file(path, "report", lambda _: is_replaceable, overwrite) as temporary_path:
        temporary_path.write_bytes(content)
        if not is_replaceable and path.is_file() and path.stat().st_size:
            back_up_file(path.resolve())
