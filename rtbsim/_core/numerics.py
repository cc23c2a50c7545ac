"""Arithmetic shared by the kernels.

Nothing here uses `fastmath` or BLAS, so the result for a request does not depend on its index in a
batch or on the number of bidders.
"""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numpy.typing import NDArray

from rtbsim._core.jit import Kernel, compile_inline, compile_loop

U64 = np.uint64
F32 = np.float32
INDEX = np.uint32
"""An unsigned index needs no check for a negative value."""

_CHUNK_SIZE = 512  # requests whose features fit in the L1 cache


@compile_inline
def unsigned_range(start: int, stop: int) -> range:
    """Return a range of unsigned integers. A loop over signed ones may fail to vectorise."""
    return range(U64(start), U64(stop))


@compile_inline
def select_value[T](condition: bool, if_true: T, if_false: T) -> T:
    """Return one of two values that are both evaluated already, which needs no branch."""
    return if_true if condition else if_false


@compile_inline
def hash_counter(key: np.uint64, counter: int) -> np.uint64:
    """Return draw number `counter` of the stream `key`, by SplitMix64 (Steele et al., 2014)."""
    state = U64(key) + (U64(counter) + U64(1)) * U64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> U64(30))) * U64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> U64(27))) * U64(0x94D049BB133111EB)
    return state ^ (state >> U64(31))


@compile_inline
def draw_uniform(key: np.uint64, counter: int) -> np.float64:
    """Return draw number `counter` of the stream `key`, strictly between 0 and 1."""
    return (np.int64(hash_counter(key, counter) >> U64(12)) + 0.5) * 2.0**-52


@compile_loop
def fill_uniform(key: np.uint64, start: int, out: NDArray[np.float64]) -> None:
    """Fill `out` with the uniform draws of the stream `key` from number `start` on."""
    for i in range(len(out)):
        out[i] = draw_uniform(key, start + i)


@compile_inline
def draw_from_quantiles(quantiles: NDArray[np.float32], key: np.uint64, counter: int) -> np.float32:
    """Return draw number `counter` of the stream `key` from a table of 65,536 `quantiles`."""
    return quantiles[hash_counter(key, counter) >> U64(48)]


@compile_loop
def fill_for_counters(
    key: np.uint64,
    counters: NDArray[np.int64],
    quantiles: NDArray[np.float32],
    out: NDArray[np.float32],
) -> None:
    """Fill `out` with `draw_from_quantiles` at each of `counters`."""
    for i in range(len(out)):
        out[i] = draw_from_quantiles(quantiles, key, counters[i])


@compile_loop
def fill_from_quantiles(
    key: np.uint64, start: int, quantiles: NDArray[np.float32], out: NDArray[np.float32]
) -> None:
    """Draw from 65,536 `quantiles`, four per hash. `start` and `len(out)` are multiples of 4."""
    for i in range(len(out) // 4):
        bits = hash_counter(key, start // 4 + i)
        for j in range(4):
            out[U64(4 * i + j)] = quantiles[(bits >> U64(16 * j)) & U64(0xFFFF)]


@compile_inline
def exp32(x: np.float32) -> np.float32:
    """Return e**x in single precision, by arithmetic that vectorises. Saturates beyond ±80."""
    x = min(max(x, F32(-80)), F32(80))
    exponent = np.rint(x * F32(1.4426950408889634))
    # x = exponent × ln 2 + r, with ln 2 split into two terms for precision.
    r = (x - exponent * F32(0.693359375)) + exponent * F32(2.12194440e-4)
    series = F32(1 / 24) + r * (F32(1 / 120) + r * F32(1 / 720))
    series = F32(1) + r * (F32(1) + r * (F32(1 / 2) + r * (F32(1 / 6) + r * series)))
    return series * np.int32((np.int32(exponent) + np.int32(127)) << np.int32(23)).view(F32)


@compile_inline
def sigmoid32(logit: np.float32) -> np.float32:
    """Return the logistic function of `logit` in single precision."""
    return F32(1) / (F32(1) + exp32(-logit))


@compile_loop
def copy_if_in_range(values: NDArray[np.float64], maximum: float, out: NDArray[np.float64]) -> bool:
    """Copy the absolute `values` to `out`, and return whether all are from 0 to `maximum`."""
    is_in_range = True
    for i in range(len(out)):
        out[i] = abs(values[i])
        is_in_range &= (values[i] >= 0) & (values[i] <= maximum)
    return is_in_range


@compile_loop
def fill_sigmoid(logits: NDArray[np.float32], out: NDArray[np.float64]) -> None:
    """Fill `out` with the logistic function of `logits`."""
    for i in range(len(out)):
        out[i] = sigmoid32(logits[i])


@compile_loop
def fill_exp(factor: float, exponents: NDArray[np.float32], out: NDArray[np.float64]) -> None:
    """Fill `out` with `factor` × e**`exponents`."""
    for i in range(len(out)):
        out[i] = factor * exp32(exponents[i])


@compile_inline
def predict_linear(
    coefficients: NDArray[np.float32],
    dense: NDArray[np.float32],
    offset: np.uint64,
    columns: range,
    out: NDArray[np.float32],
) -> None:
    """Set `out[i]` to the linear predictor of request `offset + i`, for each `i` in `columns`.

    coefficients: the intercept, then one slope for each feature.
    dense: features × requests. The terms are added in feature order, in single precision.
    """
    intercept = coefficients[0]
    for i in columns:
        out[i] = intercept
    unrolled_count = len(dense) // 8 * 8
    for j in range(0, unrolled_count, 8):  # eight features per pass need one store, not eight
        tail = coefficients[j + 1 :]
        slopes = tail[0], tail[1], tail[2], tail[3], tail[4], tail[5], tail[6], tail[7]
        features = dense[j:]
        for i in columns:
            # Written out: LLVM does not always unroll an inner loop before it vectorises this one.
            request = offset + i
            out[i] = (
                out[i]
                + slopes[0] * features[0, request]
                + slopes[1] * features[1, request]
                + slopes[2] * features[2, request]
                + slopes[3] * features[3, request]
                + slopes[4] * features[4, request]
                + slopes[5] * features[5, request]
                + slopes[6] * features[6, request]
                + slopes[7] * features[7, request]
            )
    for j in range(unrolled_count, len(dense)):
        slope = coefficients[j + 1]
        for i in columns:
            out[i] += slope * dense[U64(j), offset + i]


@compile_loop
def fill_linear(
    coefficients: NDArray[np.float32], dense: NDArray[np.float32], out: NDArray[np.float32]
) -> None:
    """Fill `out` with `predict_linear` for the first `len(out)` requests."""
    predict_linear(coefficients, dense, U64(0), unsigned_range(np.int64(0), len(out)), out)


@compile_loop
def fill_logistic(
    coefficients: NDArray[np.float32],
    row_indices: NDArray[np.int64],
    dense: NDArray[np.float32],
    start: int,
    out: NDArray[np.float64],
    logits: NDArray[np.float32],
) -> None:
    """Write logistic model `m`'s predictions, from request `start` on, to `out[row_indices[m]]`.

    logits: scratch space.
    """
    for chunk_start in range(start, dense.shape[1], _CHUNK_SIZE):
        offset = U64(chunk_start)
        columns = unsigned_range(np.int64(0), min(_CHUNK_SIZE, dense.shape[1] - chunk_start))
        for m in range(len(row_indices)):
            predict_linear(coefficients[m], dense, offset, columns, logits)
            row_index = U64(row_indices[m])
            for i in columns:
                out[row_index, offset + i] = sigmoid32(logits[i])


@compile_inline
def shift_odds(probability: float, shift: float) -> float:
    """Return the probability whose log odds are those of `probability` plus `shift`."""
    scaled = probability * exp32(F32(shift))
    return scaled / (1.0 - probability + scaled)


@compile_loop
def fill_shifted(
    probabilities: NDArray[np.float64], shifts: NDArray[np.float32], out: NDArray[np.float64]
) -> None:
    """Fill `out` with `shift_odds` of each of `probabilities`."""
    for i in range(len(out)):
        out[i] = shift_odds(probabilities[i], shifts[i])


def _define_prefetch(
    _typing_context: object, array: types.Array, index: types.Tuple
) -> tuple[Signature, Callable[..., ir.Value]]:
    def generate_code(
        context: BaseContext,
        builder: ir.IRBuilder,
        _signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        view = context.make_array(array)(context, builder, arguments[0])
        indices = [
            context.cast(builder, value, value_type, types.intp)
            for value, value_type in zip(
                cgutils.unpack_tuple(builder, arguments[1]), index.types, strict=True
            )
        ]
        item = cgutils.get_item_pointer(context, builder, array, view, indices)
        address = builder.bitcast(item, cgutils.voidptr_t)
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, int32(1), int32(3), int32(1)])
        return context.get_dummy_value()

    return types.void(array, index), generate_code


prefetch: Kernel = intrinsic(_define_prefetch)
"""`prefetch(array, index_tuple)` asks the processor to cache an element. Any index is safe."""
