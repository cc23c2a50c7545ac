"""Targeting masks: one bit for each request of a block, least significant bit first."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import register_jitable
from numpy.typing import NDArray

from rtbsim._core.jit import Kernel, compile_inline, compile_loop
from rtbsim._core.numerics import U64
from rtbsim.exchange.dtypes import MAX_SPARSE_COLUMNS
from rtbsim.traffic.block import BLOCK_SIZE

WORD_BITS = 64
MASK_WORD_COUNT = BLOCK_SIZE // WORD_BITS

_count_trailing_zeros: Kernel = trailing_zeros


def pack_mask(is_targeted: NDArray[np.bool_], mask: NDArray[np.uint64]) -> None:
    """Write `is_targeted` to the first bits of `mask`."""
    packed = np.packbits(is_targeted, bitorder="little")
    mask.view(np.uint8)[: len(packed)] = packed


def unpack_mask(mask: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Return the bits of `mask` as booleans."""
    return np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool)


@register_jitable  # the per-auction loop also calls it from Python
def is_request_targeted(
    masks: NDArray[np.uint64], row_index: int, request_index: np.uint64
) -> bool:
    """Return whether row `row_index` of `masks` targets the request."""
    word = masks[U64(row_index), request_index >> U64(6)]
    return (word >> (request_index & U64(63))) & U64(1) != 0


@compile_inline
def list_targeted_columns(
    masks: NDArray[np.uint64], row_index: int, start: int, size: int, out: NDArray[np.uint8]
) -> int:
    """Write the targeted columns of the `size` requests from `start` to `out`; return their count.

    Returns -1 if there are more than `MAX_SPARSE_COLUMNS`.
    """
    count = 0
    for word_index in range(start >> 6, (start + size + 63) >> 6):
        first_column = word_index * WORD_BITS - start
        word = masks[U64(row_index), U64(word_index)]
        word &= ~U64(0) << U64(max(0, -first_column))
        word &= ~U64(0) >> U64(max(0, first_column + WORD_BITS - size))
        while word:
            if count == MAX_SPARSE_COLUMNS:
                return -1
            out[U64(count)] = first_column + np.int64(_count_trailing_zeros(word))
            count += 1
            word &= word - U64(1)
    return count


@compile_loop
def fill_range_masks(
    values: NDArray[np.float64],
    value_rows: NDArray[np.int64],
    bounds: NDArray[np.float64],
    out: NDArray[np.uint64],
) -> None:
    """Set mask `out[i]` where `values[value_rows[i]]` is from `bounds[i, 0]` to `bounds[i, 1]`."""
    for i in range(len(value_rows)):
        row = values[value_rows[i]]
        lower = bounds[i, 0]
        upper = bounds[i, 1]
        for word_index in range(MASK_WORD_COUNT):
            word = U64(0)
            for bit in range(WORD_BITS):
                value = row[U64(word_index * WORD_BITS + bit)]
                word |= U64((value >= lower) & (value <= upper)) << U64(bit)
            out[i, word_index] = word


@compile_loop
def intersect_masks(
    operands: NDArray[np.uint64], row_pairs: NDArray[np.int64], out: NDArray[np.uint64]
) -> None:
    """Set rows of `out` to the intersection of their `operands`.

    row_pairs: (row of `out`, row of `operands`), with each row of `out` in consecutive pairs.
    """
    for i in range(len(row_pairs)):
        result = out[row_pairs[i, 0]]
        operand = operands[row_pairs[i, 1]]
        is_first = i == 0 or row_pairs[i - 1, 0] != row_pairs[i, 0]
        for j in range(MASK_WORD_COUNT):
            result[j] = operand[j] if is_first else result[j] & operand[j]
