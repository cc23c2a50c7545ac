import base64
import csv
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from rtbsim import InputError, report
from rtbsim.report import Page, accuracy, plots, style
from rtbsim.report.formatting import create_file_stems, format_value
from rtbsim.report.style import draw_figure

NAMES = ["$x^$ and $", "_first", "東京の広告", "<script>a</script>", '"><img src=x>', r"a\$b\frac"]
TABLE = pl.DataFrame({"x": [1]})


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def get_svg_texts(svg):
    found = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    return {"".join(text.itertext()).lstrip("\u200b") for text in found}


def draw_rows(ax):
    style.plot_intervals(NAMES, range(len(NAMES)), ax=ax)


def draw_lines(ax):
    for i, name in enumerate(NAMES):
        style.plot_band([0, 1], [i, None], [0, -np.inf], [1, np.inf], ax, name=name, index=i)


def list_visible_files(directory):
    return {path.name for path in directory.iterdir() if not path.name.startswith(".")}


@pytest.mark.filterwarnings("error")
def test_names_stay_text_in_a_self_contained_report(tmp_path):
    name = NAMES[3] + NAMES[4]
    table = pl.DataFrame({name: NAMES})
    figures = {name: draw_rows, "Lines": draw_lines}
    page = Page(name, [name], {name: table}, figures, {name: table}, [name] * 5, {name: name})
    html = ParsedHtml(report.save_page(page, tmp_path).read_text(encoding="utf-8"))
    assert set(NAMES) <= set(html.texts)
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in html.tags}
    sources = [attrs["src"] for _, attrs in html.tags if "src" in attrs]
    assert len(sources) == 2
    for source in sources:
        image = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
        assert set(NAMES) <= get_svg_texts(image)
    assert not {"script", "img"} & {tag for tag, _ in ParsedHtml(report.notebook_html(page)).tags}


@pytest.mark.filterwarnings("error")
def test_a_png_tells_apart_names_that_its_font_cannot_draw():
    east, west = (style.plot_intervals([name], [1]).figure.render_png() for name in ("東", "西"))
    assert east.startswith(b"\x89PNG") and east != west


def test_control_characters_and_long_names_make_a_valid_image():
    names = ["a\x00b\n\u202e", "x" * 300 + "1" + "x" * 300, "x" * 300 + "2" + "x" * 300]
    ax = style.plot_intervals(names, [1, 2, 3])
    shown = [text.get_text() for text in ax.get_yticklabels()]
    assert len(set(shown)) == 3 and max(map(len, shown)) <= 40
    assert r"a\x00b\n\u202e" in get_svg_texts(ax.figure.render_svg())


def test_csv_escapes_formulas_and_changes_nothing_else(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1"]
    plain = ["CE", "a-b", "-0.5", "+10%", "東京", 'a,"b"', "x=1"]
    numbers = [-0.1 - i / 3 for i in range(len(formulas + plain))]
    table = pl.DataFrame({"=name": formulas + plain, "profit": numbers})
    table = table.with_columns(kind=pl.col("=name").cast(pl.Categorical), list=pl.lit([1, 2]))
    report.save_page(Page("t", tables={"Ranking": table}), tmp_path)
    with (tmp_path / "ranking.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "profit", "kind", "list"]
    expected = [f"'{text}" for text in formulas] + plain
    assert [(a, float(b), c, d) for a, b, c, d in rows] == [
        (name, number, name, "[1, 2]") for name, number in zip(expected, numbers, strict=True)
    ]


@given(st.lists(st.text() | st.sampled_from(["../a", "A", "a", "a-2", "CON", "", "字" * 400])))
def test_file_names_are_distinct_and_stay_in_their_directory(titles):
    names = create_file_stems(titles)
    assert len({name.casefold() for name in names}) == len(titles)
    for name in names:
        assert name.replace("-", "").isalnum() and name != "con" and len(name.encode()) < 220


def test_a_new_page_clears_the_last_but_not_the_users_files(tmp_path):
    report.save_page(Page("old", tables={"Old": TABLE, "Edited": TABLE}), tmp_path)
    for name in ("edited.csv", "mine.csv"):
        (tmp_path / name).write_text("mine")
    report.save_page(Page("new", tables={"New": TABLE}), tmp_path)
    assert list_visible_files(tmp_path) == {"edited.csv", "mine.csv", "new.csv", "report.html"}
    conflicting_page = Page("clash", tables={"Mine": TABLE})
    with pytest.raises(InputError, match=r"mine\.csv exists"):
        report.save_page(conflicting_page, tmp_path)
    assert (tmp_path / "mine.csv").read_text() == "mine"
    with pytest.warns(UserWarning, match=r"kept as mine\.backup-1\.csv"):
        report.save_page(conflicting_page, tmp_path, overwrite=True)
    assert (tmp_path / "mine.backup-1.csv").read_text() == "mine"
    assert pl.read_csv(tmp_path / "mine.csv").equals(TABLE)


@pytest.mark.parametrize("first_writer", [report.write_html, report.save_page])
@pytest.mark.parametrize("second_writer", [report.write_html, report.save_page])
def test_only_an_unedited_report_is_replaced(tmp_path, first_writer, second_writer):
    first_writer(Page("first"), tmp_path)
    second_writer(Page("second"), tmp_path)
    path = first_writer(Page("third"), tmp_path)
    edited_content = path.read_bytes().replace(b"third", b"mine")
    path.write_bytes(edited_content)
    with pytest.raises(InputError, match="overwrite=True"):
        second_writer(Page("fourth"), tmp_path)
    assert path.read_bytes() == edited_content
    with pytest.warns(UserWarning, match="backup-1"):
        second_writer(Page("fourth"), tmp_path, overwrite=True)
    assert b"fourth" in path.read_bytes()
    assert (tmp_path / "report.backup-1.html").read_bytes() == edited_content


@pytest.mark.filterwarnings("error")
def test_a_png_uses_any_installed_font_and_keeps_long_names_distinct():
    # matplotlib bundles STIX, which has this hiragana; its default font does not.
    names = ["の", *(f"{'\U00030000' * 9}{i}{'\U00030000' * 9}" for i in range(2))]
    ax = style.plot_intervals(names, [1, 2, 3])
    ax.figure.render_png()
    labels = [text.get_text() for text in ax.get_yticklabels()]
    assert labels[0] == "の"
    assert len(set(labels)) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Page("t", tables={"T": [1]}), r"tables\['T'\]"),
        (lambda: Page("t", details={"T": TABLE.lazy()}), r"details\['T'\]"),
        (lambda: Page("t", figures={"F": Figure()}), r"figures\['F'\]"),
        (lambda: report.save_page(TABLE, "new"), "page must be"),
        (lambda: report.save_page(Page("t"), None), "folder must be"),
        (lambda: report.save_page(Page("t"), "new", "no"), "overwrite must be"),
        (lambda: report.write_html(TABLE, "new"), "page must be"),
        (lambda: report.notebook_html(TABLE), "page must be"),
        (lambda: report.save_page(Page("t", captions={"T": "c"}), "new"), r"captions\['T'\]"),
        (lambda: report.write_html(Page("t", captions={"T": "c"}), "new"), r"captions\['T'\]"),
        (lambda: report.notebook_html(Page("t", captions={"T": "c"})), r"captions\['T'\]"),
        (lambda: style.plot_intervals(["a"], [1], low=[0]), "low and high"),
        (lambda: style.plot_intervals(["a"], [1, 2]), "estimate has 2 values"),
        (lambda: style.plot_band([0], [1], high=[2]), "low and high"),
        (lambda: style.plot_band([0], [1], ax="axes"), "ax must be"),
        (lambda: style.label("abc", 1), "width must be"),
        (lambda: plots.plot_spend(TABLE), "result must be"),
        (lambda: accuracy.plot_scores(None, measure="loss"), "measure must be"),
    ],
)
def test_an_unusable_argument_is_refused(tmp_path, monkeypatch, call, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("plot", "arguments"),
    [
        (style.plot_intervals, {"low": [0, 1], "high": [2, 3]}),
        (style.plot_intervals, {"xlabel": "x"}),
        (style.plot_intervals, {"reference": 0}),
        (style.plot_band, {"low": [0, 1], "high": [2, 3]}),
        (style.plot_band, {"name": "a"}),
        (style.plot_band, {"index": 1}),
        (style.plot_band, {"xlabel": "x"}),
        (style.plot_band, {"ylabel": "y"}),
    ],
)
def test_each_plot_parameter_changes_the_image(plot, arguments):
    default_image = plot([0, 1], [1, 2]).figure.render_svg()
    assert plot([0, 1], [1, 2]).figure.render_svg() == default_image
    assert plot([0, 1], [1, 2], **arguments).figure.render_svg() != default_image


@pytest.mark.parametrize(
    "arguments",
    [
        {"answer": "the sentence"},
        {"warnings": "the sentence"},
        {"details": {"the sentence": TABLE}},
        {"tables": {"T": TABLE}, "captions": {"T": "the sentence"}},
    ],
)
def test_each_page_parameter_reaches_the_report(tmp_path, arguments):
    assert b"the sentence" in report.write_html(Page("t", **arguments), tmp_path).read_bytes()


def test_a_report_goes_to_a_file_or_a_directory(tmp_path):
    assert report.write_html(Page("t"), tmp_path / "a/b.html") == tmp_path / "a/b.html"
    assert report.write_html(Page("t"), tmp_path / "c") == tmp_path / "c/report.html"
    assert [path.name for path in (tmp_path / "c").iterdir()] == ["report.html"]
    (tmp_path / "log.csv").write_text("mine")
    with pytest.raises(InputError, match="not an HTML file"):
        report.write_html(Page("t"), tmp_path / "log.csv")


def test_a_long_table_says_that_it_was_cut():
    page = Page("t", tables={"T": pl.DataFrame({"x": range(2000)})})
    assert "The first 50 of 2,000 rows" in report.notebook_html(page)


def test_only_results_have_pages():
    with pytest.raises(InputError, match="not DataFrame"):
        report.page(TABLE)


def test_plots_leave_settings_and_the_users_figure_alone():
    before = dict.copy(matplotlib.rcParams)
    draw_figure(draw_lines).render_svg()
    assert dict.copy(matplotlib.rcParams) == before
    ax = Figure(figsize=(3, 3)).add_subplot()
    assert style.plot_intervals(range(50), range(50), ax=ax) is ax
    assert ax.figure.get_figheight() == 3


def test_matplotlib_loads_only_to_draw_and_pyplot_never():
    code = (
        "import sys, rtbsim.report.run; from rtbsim.report import style\n"
        "assert 'matplotlib' not in sys.modules\n"
        "style.plot_band([0], [0]).figure.render_png()\n"
        "assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_numbers_read_well():
    values = [None, float("nan"), 1234567, 1234.56, 0.000123456, -0.0, True, 1e300]
    assert list(map(format_value, values)) == "- - 1,234,567 1,235 0.0001235 0 True 1e+300".split()  # noqa: SIM905
