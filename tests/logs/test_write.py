import csv

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from rtbsim.errors import InputError
from rtbsim.logs import read_log, write_log

LOG = pl.DataFrame(
    {
        "click": pl.Series([1, None, None], dtype=pl.Int8),
        "price": [1e-9, 0.1 + 0.2, None],
        "time": [2e8, 2e8 + 0.1234567, 3e8],
        "bid": [0.5, 0.5, 0.1],
        "won": [True, True, False],
        "weight": [1.0, 84.3, 84.3],
        "request": [0, 1, 2],
        "bidder": ["=1+1", "null", "007"],
        "true_price": [1e-9, 0.1 + 0.2, 0.7],
        "Site ID": [-1.5, None, 3.0],
        "cost": ["1", "", None],
        "=clicks": [" a", "'b", '9.22E+18,"c"'],
        "topics": [["-a", "b c"], [], ["1"]],
    }
)


@pytest.mark.parametrize("name", ["log.parquet", "new/log.csv"])
@pytest.mark.parametrize("rows", [3, 0])
def test_a_written_log_reads_back_unchanged(tmp_path, name, rows):
    log = LOG.head(rows) if rows else LOG.clear().drop("weight")
    write_log(log.lazy(), tmp_path / name)
    assert_frame_equal(read_log(tmp_path / name), log, check_exact=True)


def test_parquet_keeps_feature_types(tmp_path):
    log = LOG.with_columns(a=pl.lit(0.1, pl.Float32), region=1, b=True)
    write_log(log, tmp_path / "log.parquet")
    assert_frame_equal(read_log(tmp_path / "log.parquet"), log, check_exact=True)


def test_text_is_no_formula_in_a_spreadsheet(tmp_path):
    write_log(LOG.drop("Site ID"), tmp_path / "log.csv")
    with (tmp_path / "log.csv").open() as file:
        assert not [cell for row in csv.reader(file) for cell in row if cell.startswith((*"=+-@",))]


@pytest.mark.parametrize(
    ("log", "name"),
    [
        (LOG, "log.xlsx"),
        (LOG.drop("price"), "log.csv"),
        (LOG.with_columns(topics=["a,b"]), "log.csv"),
        (LOG.with_columns(cost=pl.lit("a\nb")), "log.csv"),
        (LOG.lazy().with_columns(pl.col("bidder").cast(pl.Int8)), "log.parquet"),
    ],
)
def test_a_failed_write_leaves_the_old_file(write_file, log, name):
    path = write_file("old", name)
    with pytest.raises(InputError):
        write_log(log, path, overwrite=True)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_only_a_written_log_is_replaced_without_overwrite(tmp_path, name):
    path = tmp_path / name
    getattr(LOG.select("click", "price"), f"write_{path.suffix[1:]}")(path)
    content = path.read_bytes()
    with pytest.raises(InputError, match="overwrite=True"):
        write_log(LOG, path)
    assert path.read_bytes() == content
    write_log(LOG, path, overwrite=True)
    write_log(LOG.head(1), path)
    assert len(read_log(path)) == 1
