"""Random streams keyed by (seed, purpose, name), so that no draw depends on any other."""

import functools
import hashlib

import numpy as np
from numpy.typing import NDArray

from rtbsim._core import numerics

QUANTILE_COUNT = 1 << 16
"""Tabulated distributions have this many equally likely values."""
SHAPES = ("normal", "uniform", "skewed", "two_groups")


def derive_key(seed: int, *labels: str | int) -> np.uint64:
    """Return the 64-bit key of the stream that `seed` and `labels` identify."""
    digest = hashlib.blake2b(repr((int(seed), *labels)).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def draw_uniforms(key: np.uint64, start: int, count: int) -> NDArray[np.float64]:
    """Return draws `start` to `start + count` of the stream `key`, strictly between 0 and 1."""
    out = np.empty(count)
    numerics.fill_uniform(key, start, out)
    return out


def draw_tabulated(
    key: np.uint64, start: int, count: int, shape: str = "normal"
) -> NDArray[np.float32]:
    """Return standardised draws from one of `SHAPES`. `start` and `count` are multiples of 4."""
    out = np.empty(count, np.float32)
    numerics.fill_from_quantiles(key, start, get_quantiles(shape), out)
    return out


def draw_normals(key: np.uint64, counters: NDArray[np.int64]) -> NDArray[np.float32]:
    """Return the standard normal draw of the stream `key` at each of `counters`."""
    out = np.empty(len(counters), np.float32)
    numerics.fill_for_counters(key, counters, get_quantiles(), out)
    return out


@functools.cache
def get_quantiles(shape: str = "normal") -> NDArray[np.float32]:
    """Return the sorted values of one of `SHAPES`, with mean 0 and variance 1."""
    from scipy.special import ndtri

    levels = (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT
    if shape == "two_groups":
        values = np.sort(np.concatenate([ndtri(levels[::2]) - 2, ndtri(levels[1::2]) + 2]))
    else:
        values = {
            "normal": ndtri(levels),
            "uniform": levels,
            "skewed": np.exp(0.4 * ndtri(levels)),
        }[shape]
    return ((values - values.mean()) / values.std()).astype(np.float32)
