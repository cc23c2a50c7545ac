"""The content of a run's or study's report, for both the terminal and `report.html`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import polars as pl

from rtbsim._core.validation import validate_type
from rtbsim.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass
class Page:
    """All text in it is plain text, and is escaped by whatever shows it.

    answer: sentences that give the conclusion, its size and its uncertainty.
    tables: by title. These are printed, shown in the report and saved as CSV.
    figures: by title, functions that draw on the matplotlib axes they are given.
    details: further tables, not printed on the terminal.
    warnings: sentences on the statistical limits of the result.
    captions: by the title of a table or figure, how to read it; shown in HTML only. A caption with
        any other title is refused when the page is written.
    """

    title: str
    answer: list[str] = field(default_factory=list)
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    figures: dict[str, Callable[[Axes], object]] = field(default_factory=dict)
    details: dict[str, pl.DataFrame] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    captions: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.answer, str):
            self.answer = [self.answer]
        if isinstance(self.warnings, str):
            self.warnings = [self.warnings]
        for parameter, tables in (("tables", self.tables), ("details", self.details)):
            for title, table in tables.items():
                if not isinstance(table, pl.DataFrame):
                    raise InputError(
                        f"{parameter}[{title!r}] must be a polars DataFrame, "
                        f"not {type(table).__name__}"
                    )
        for title, draw in self.figures.items():
            if not callable(draw):
                raise InputError(f"figures[{title!r}] must be a function of axes, not {draw!r:.80}")


def validate_page(page: Page) -> None:
    """Refuse a `page` that cannot be written, or that has a caption for no table or figure.

    Captions are not checked on construction, because tables and figures may be added later.
    """
    validate_type("page", page, Page)
    titles = [*page.tables, *page.figures, *page.details]
    for title in page.captions:
        if title not in titles:
            raise InputError(
                f"captions[{title!r}] matches no table or figure: the titles are {titles}"
            )
