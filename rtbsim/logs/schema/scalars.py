"""Parse numbers, booleans and strings from a column of any type. Invalid values become null."""

import polars as pl

MISSING_MARKERS = ["", "NA", "Na", "N/A", "n/a", "#N/A", "NaN", "nan", "None", "null", "NULL"]
# A spreadsheet's lossy rewriting of a long id (9.22E+18) or a list of tags (130,421,000).
CORRUPTED_PATTERN = r"^[0-9]([.,][0-9]+)?E\+[0-9]{2,3}$|^[0-9]{1,3}(,[0-9]{3})+,000$"
CORRUPTION_MESSAGE = "a spreadsheet has corrupted the value; use the original file"
_ZERO_ID_PATTERN = r"^0[-0]+$"  # such as the advertising id of a user who opted out of tracking
PLACEHOLDER_IDS = [
    *MISSING_MARKERS,
    *("-", "-1"),
    *(
        variant
        for word in ("none", "nil", "unknown", "undefined", "anonymous", "optout", "(not set)")
        for variant in (word, word.upper(), word.title())
    ),
]
_TRUE_WORDS = ("true", "t", "yes", "y", "won", "win")
_FALSE_WORDS = ("false", "f", "no", "n", "lost", "loss")
_BOOLEANS_BY_WORD = {
    variant: flag
    for flag, words in ((True, _TRUE_WORDS), (False, _FALSE_WORDS))
    for word in words
    for variant in (word, word.upper(), word.title())
}


def is_present(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return whether each value is not null, NaN or one of `MISSING_MARKERS`."""
    if dtype == pl.String:
        return column.is_not_null() & ~column.is_in(MISSING_MARKERS)
    return column.is_not_null() & column.is_not_nan() if dtype.is_float() else column.is_not_null()


def is_placeholder_id(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return whether each id is missing, or is a placeholder such as -1."""
    if dtype.is_numeric():
        return (column.cast(pl.Float64).fill_nan(None) == -1).fill_null(True)
    strings = column.cast(pl.String)
    return (strings.is_in(PLACEHOLDER_IDS) | strings.str.contains(_ZERO_ID_PATTERN)).fill_null(True)


def parse_number(column: pl.Expr, dtype: pl.DataType, decimal: str) -> pl.Expr:
    """Return `column` as Float64. `decimal` is the decimal mark of text."""
    if dtype == pl.String and decimal == ",":  # a point may be a thousands separator: refuse it
        column = column.str.replace_many([",", "."], [".", "?"])
    return column.cast(pl.Float64, strict=False).fill_nan(None)


def parse_boolean(column: pl.Expr, dtype: pl.DataType, decimal: str) -> pl.Expr:
    """Return `column` as Boolean, from 0 and 1 or from words such as "yes"."""
    if dtype == pl.Boolean:
        return column
    if not dtype.is_numeric():
        column = column.cast(pl.String)
        dtype = pl.String()
    numeric_flag = parse_number(column, dtype, decimal).replace_strict(
        {0.0: False, 1.0: True}, default=None
    )
    if dtype.is_numeric():
        return numeric_flag
    return numeric_flag.fill_null(column.replace_strict(_BOOLEANS_BY_WORD, default=None))


def parse_string(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return `column` as String. A nested column is unchanged."""
    if dtype.is_float():  # pandas converts integers to floats if one is missing
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return column if dtype.is_nested() else column.cast(pl.String)


def infer_decimal_mark(sample: pl.DataFrame) -> str:
    """Return "," if a numeric column has a comma that is no thousands separator, else "."."""
    for column in sample.select(pl.col(pl.String)):
        cells = column.filter(~column.is_in(MISSING_MARKERS))
        is_number = cells.str.contains(r"^[-+]?[0-9]*(,[0-9]+)?([eE][-+]?[0-9]+)?$")
        has_thousands_separator = cells.str.contains(r"^[-+]?[1-9][0-9]{0,2},[0-9]{3}$")
        if is_number.all() and (cells.str.contains(",") & ~has_thousands_separator).any():
            return ","
    return "."
