"""Streamed passes over a log of any length, and a bounded sample of it for model fits."""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rtbsim._core import randomness
from rtbsim.errors import InputError
from rtbsim.logs import load_log
from rtbsim.logs.options import ReadOptions
from rtbsim.traffic.block import BLOCK_SIZE

SAMPLE_ROWS = 100_000
READ_OPTION_NAMES = tuple(field.name for field in fields(ReadOptions))

Log = pl.DataFrame | pl.LazyFrame
LogSource = Log | str | Path


def open_log(source: LogSource, **read_options: Any) -> Log:
    """Return the validated log of `source` in time order, read with `read_options`."""
    log = load_log(source, **read_options)
    schema = log.collect_schema()
    if missing := [name for name in ("click", "price") if name not in schema]:
        raise InputError(f"the log has no {missing[0]!r} column: read it with read_log")
    for name in ("price", "time"):
        if name in schema and not schema[name].is_numeric():
            raise InputError(f"the log's {name} holds {schema[name]}: read it with read_log")
    if isinstance(log, pl.DataFrame) and "time" in schema and not log["time"].is_sorted():
        log = log.sort("time", maintain_order=True)
    return log


def iterate_batches(log: Log) -> Iterator[pl.DataFrame]:
    """Yield an eager `log` whole, and a lazy one in batches."""
    if isinstance(log, pl.DataFrame):
        yield log
    else:
        yield from log.collect_batches(chunk_size=16 * BLOCK_SIZE)


def compute_totals(log: Log, **aggregates: pl.Expr) -> dict[str, Any]:
    """Evaluate `aggregates` over the whole `log` in one streamed pass."""
    return log.lazy().select(**aggregates).collect(engine="streaming").row(0, named=True)


def get_role_expression(log: Log, name: str, default: bool | float) -> pl.Expr:
    """Return the optional column `name`, with `default` where it is null or absent."""
    if name not in log.collect_schema():
        return pl.lit(default)
    return pl.col(name).cast(type(default)).fill_null(default)


def sample_log(log: Log, rows_per_stratum: int = SAMPLE_ROWS) -> pl.DataFrame:
    """Sample up to about `rows_per_stratum` each of the clicks, other wins and lost bids of `log`.

    `weight` is divided by the sampling rate, and `request` is the row's index in `log`. Selection
    depends on that index alone, so it is the same for any batch boundaries.
    """
    is_clicked = pl.col("click").cast(pl.Float64).fill_null(0) > 0
    is_won = get_role_expression(log, "won", True)
    stratum = pl.when(is_clicked).then(0).when(is_won).then(1).otherwise(2)
    counts = compute_totals(log, **{str(index): (stratum == index).sum() for index in range(3)})
    if not any(counts.values()):
        raise InputError("the log has no rows")
    stratum_rates = np.array([min(1.0, rows_per_stratum / max(n, 1)) for n in counts.values()])
    key = randomness.derive_key(0, "sample")
    start = 0
    chunks = []
    for batch in iterate_batches(log):
        rates = stratum_rates[batch.select(stratum).to_series().to_numpy()]
        indices = np.flatnonzero(randomness.draw_uniforms(key, start, len(batch)) < rates)
        weight = get_role_expression(log, "weight", 1.0) / pl.Series(rates[indices])
        chunk = batch[indices].with_columns(weight=weight, request=pl.Series(start + indices))
        # Gathered strings reference the buffers of the whole batch; a copy lets those be freed.
        chunks.append(chunk if batch is log else pl.DataFrame.deserialize(chunk.serialize()))
        start += len(batch)
    return pl.concat(chunks, rechunk=True)
