"""Array primitives of the fits. None uses BLAS, so nothing depends on its thread count."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing.templates import Signature
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from rtbsim._core.jit import Kernel, compile_loop

CHUNK_SIZE = 512
"""The rows that are summed in single precision. Chunk totals are added in double precision."""
_LANE_COUNT = 32


def _define_sum_products(
    _context: object, left: types.Array, right: types.Array
) -> tuple[Signature, Callable[..., ir.Value]]:
    """Return Σ left[i] × right[i] for contiguous float32 vectors, over the length of `left`.

    Lane k adds the products k, k + 32, ... in order, and the lanes are then added pairwise. The
    order is thus the same on every processor, and the sum vectorises without `fastmath`.
    """

    def generate_code(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        arrays = [
            context.make_array(array_type)(context, builder, value)
            for array_type, value in zip(signature.args, arguments, strict=True)
        ]
        length = arrays[0].nitems
        lane_count = length.type(_LANE_COUNT)
        tail_start = builder.and_(length, length.type(-_LANE_COUNT))

        def add_products(total: ir.Value, index: ir.Value) -> None:
            pointers = [
                builder.bitcast(builder.gep(array.data, [index]), total.type) for array in arrays
            ]
            product = builder.fmul(*(builder.load(pointer, align=4) for pointer in pointers))
            builder.store(builder.fadd(builder.load(total), product), total)

        lanes = cgutils.alloca_once_value(builder, ir.VectorType(ir.FloatType(), _LANE_COUNT)(None))
        with cgutils.for_range_slice(builder, length.type(0), tail_start, lane_count) as (index, _):
            add_products(lanes, index)
        vector = builder.load(lanes)
        while (half := vector.type.count // 2) > 0:
            mask_type = ir.VectorType(ir.IntType(32), half)
            masks = [mask_type(list(range(start, start + half))) for start in (0, half)]
            vector = builder.fadd(*(builder.shuffle_vector(vector, vector, mask) for mask in masks))
        total = cgutils.alloca_once_value(
            builder, builder.extract_element(vector, ir.IntType(32)(0))
        )
        with cgutils.for_range_slice(builder, tail_start, length, length.type(1)) as (index, _):
            add_products(total, index)
        return builder.load(total)

    assert all(array.dtype == types.float32 and array.layout == "C" for array in (left, right))
    return types.float32(left, right), generate_code


sum_products: Kernel = intrinsic(_define_sum_products)


def compute_dot(left: np.ndarray, right: np.ndarray) -> float:
    """Return the dot product of two vectors in double precision."""
    return float(np.einsum("i,i", left, right, dtype=float))


def require_kernel_array(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return `array` as contiguous and writable `dtype`, so that a kernel needs one signature."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.writeable else array.copy()


def take_columns(matrix: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `matrix[:, indices]`, several times faster than NumPy. No index may be negative."""
    indices = require_kernel_array(indices, np.int64).view(np.uint64)
    if len(indices) and indices.max() >= matrix.shape[1]:
        raise IndexError(f"index {indices.max()} is out of range for {matrix.shape[1]} columns")
    result = np.empty((len(matrix), len(indices)), matrix.dtype)
    _copy_columns(matrix, indices, result)
    return result


@compile_loop
def _copy_columns(matrix: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(matrix)):
        for i in range(len(indices)):
            out[j, i] = matrix[j, indices[i]]
