"""Allocation of the kernel's arrays."""

import math

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rtbsim.exchange.dtypes import CACHE_LINE_BYTES


def allocate_aligned(*shape: int, dtype: DTypeLike = float) -> np.ndarray:
    """Return zeros that start on a cache line, where vector loads and stores are twice as fast."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def grow_array(array: np.ndarray, *min_shape: int) -> np.ndarray:
    """Return `array`, or a zero-padded copy, with at least `min_shape`. Sizes at least double."""
    shape = tuple(
        size if size >= min_size else max(min_size, 2 * size)
        for size, min_size in zip(array.shape, min_shape, strict=True)
    )
    if shape == array.shape:
        return array
    grown = allocate_aligned(*shape, dtype=array.dtype)
    grown[tuple(map(slice, array.shape))] = array
    return grown


def to_kernel_array[T: np.generic](array: np.ndarray, dtype: type[T]) -> NDArray[T]:
    """Return `array`, copied unless it has `dtype` and is contiguous, aligned and writable.

    numba would compile the kernel again for an array that differs in any of these.
    """
    if array.dtype.type is dtype and array.flags.carray:
        return array
    return np.array(array, dtype, order="C")
