"""The validation split and the downsampling of a network's training rows."""

import numpy as np
import polars as pl

from rtbsim._core.numerics import hash_counter


def select_validation_rows(log: pl.DataFrame, fraction: float, seed: int) -> np.ndarray:
    """Return a random mask that selects about `fraction` of the rows of `log`.

    A row is identified by its request, time and position, or else by its index. It therefore stays
    in its split as the log grows, and a warm-started network is not validated on its training rows.
    """
    numeric_names = [name for name, dtype in log.schema.items() if dtype.is_numeric()]
    names = [name for name in ("request", "time", "position") if name in numeric_names]
    index = pl.int_range(pl.len())
    identifiers = log.select(*names, occurrence=index.over(names) if names else index)
    hashes = np.full(log.height, np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
    for identifier in identifiers.cast(pl.Float64).fill_null(-1.0):
        hashes = hash_counter.py_func(hashes, identifier.to_numpy().view(np.uint64))
    return hashes < fraction * 2.0**64


def downsample_rows(
    indices: np.ndarray, weight: np.ndarray, max_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return at most `max_count` of `indices`, and weights that make a sum over them unbiased.

    The sampling is systematic, in proportion to `weight[indices]`.
    """
    if len(indices) <= max_count:
        return indices, weight[indices]
    indices = rng.permutation(indices)
    cumulative_weight = np.cumsum(weight[indices])
    step = cumulative_weight[-1] / max_count
    selected = np.searchsorted(cumulative_weight[:-1], (np.arange(max_count) + rng.random()) * step)
    return indices[selected], np.full(max_count, step)
