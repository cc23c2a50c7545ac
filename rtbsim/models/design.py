"""The design matrix of a linear model, and its compiled products.

Vectors with an entry for each row are float32, and those with one for each column are float64.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rtbsim._core.jit import compile_inline, compile_loop
from rtbsim._core.numerics import F32, U64, fill_linear, unsigned_range
from rtbsim.models.arrays import CHUNK_SIZE, sum_products, take_columns
from rtbsim.models.categories import take_segments


class SparseRows(NamedTuple):
    """A CSR matrix: row i has the entries from `offsets[i]` to `offsets[i + 1]`.

    columns: the uint32 column of each entry.
    values: the value of each entry, or an empty array if all are 1.
    """

    offsets: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    width: int


class NormalEquations(NamedTuple):
    """The parts of Xᵀg and XᵀCX that a Newton step needs, for row gradients g and curvatures C.

    gradient: Xᵀg.
    diagonal: the diagonal of XᵀCX.
    leading_columns: the first columns of XᵀCX.
    """

    gradient: np.ndarray
    diagonal: np.ndarray
    leading_columns: np.ndarray


@dataclass(frozen=True)
class Design:
    """The matrix X: the dense columns, followed by the sparse ones.

    dense: float32 columns × rows, beginning with the intercept's column of ones.
    """

    dense: np.ndarray
    sparse: SparseRows | None = None

    @classmethod
    def from_intercept(cls, row_count: int) -> Design:
        """Return a design of `row_count` rows with no column but the intercept."""
        return cls(np.ones((1, row_count), F32))

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return self.dense.shape[1]

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.dense) + (0 if self.sparse is None else self.sparse.width)

    def __getitem__(self, indices: np.ndarray) -> Design:
        sparse = self.sparse
        if sparse is not None:
            offsets, columns = take_segments(sparse.offsets, sparse.columns, indices)
            values = sparse.values
            if len(values):
                _, values = take_segments(sparse.offsets, values, indices)
            sparse = SparseRows(offsets, columns, values, sparse.width)
        return Design(take_columns(self.dense, indices), sparse)

    def append_column(self, values: np.ndarray) -> Design:
        """Return this design with `values` as its last dense column."""
        return Design(np.concatenate([self.dense, values[None]], dtype=F32), self.sparse)

    def build_penalties(self, penalty: float) -> np.ndarray:
        """Return `penalty` for every column but the intercept, which has 0."""
        penalties = np.full(self.width, penalty, float)
        penalties[0] = 0.0
        return penalties

    def multiply(self, theta: np.ndarray) -> np.ndarray:
        """Return X·`theta`."""
        dense_width = len(self.dense)
        product = np.empty(self.row_count, F32)
        fill_linear(theta[:dense_width].astype(F32), self.dense[1:], product)
        if self.sparse is not None:
            _add_sparse_product(*self.sparse[:3], theta[dense_width:], product)
        return product

    def multiply_gram(self, curvature: np.ndarray, vector: np.ndarray, start: int) -> np.ndarray:
        """Return ZᵀCZ·`vector`, where Z is X from the column `start` on and C is `curvature`."""
        dense_count = len(self.dense) - start
        product = np.zeros(len(vector))
        if self.sparse is not None and not dense_count:
            _add_sparse_gram_product(*self.sparse[:3], curvature, vector, product)
            return product
        row_values = curvature * self.multiply(np.concatenate([np.zeros(start), vector]))
        return self.multiply_transposed(row_values)[start:]

    def multiply_transposed(self, vector: np.ndarray) -> np.ndarray:
        """Return Xᵀ·`vector`."""
        product = np.zeros(self.width)
        dense_width = len(self.dense)
        _accumulate_dense(self.dense, vector, vector[:0], vector[:0], product.reshape(-1, 1))
        if self.sparse is not None:
            _add_sparse_transposed_product(*self.sparse[:3], vector, product[dense_width:])
        return product

    def compute_normal_equations(
        self, gradient: np.ndarray, curvature: np.ndarray, leading_count: int
    ) -> NormalEquations:
        """Return the sums over rows, with the first `leading_count` ≥ 1 columns of XᵀCX."""
        # A row for each column x: x·g, xᵀCx, and xᵀC times each of the leading columns.
        sums = np.zeros((self.width, 2 + leading_count))
        _accumulate_dense(self.dense, gradient, curvature, np.empty(CHUNK_SIZE, F32), sums)
        if self.sparse is not None:
            factors = np.empty(leading_count)
            sparse_sums = sums[len(self.dense) :]
            _accumulate_sparse(
                *self.sparse[:3], self.dense, gradient, curvature, factors, sparse_sums
            )
        return NormalEquations(sums[:, 0], sums[:, 1], sums[:, 2:])


def insert_entry(vector: np.ndarray, index: int, value: float) -> np.ndarray:
    """Return `vector` with `value` at `index`, as for a new column. It is faster than np.insert."""
    return np.concatenate([vector[:index], [value], vector[index:]])


def delete_entry(vector: np.ndarray, index: int) -> np.ndarray:
    """Return `vector` without its entry `index`."""
    return np.concatenate([vector[:index], vector[index + 1 :]])


@compile_loop
def _accumulate_dense(
    dense: np.ndarray,
    gradient: np.ndarray,
    curvature: np.ndarray,
    scratch: np.ndarray,
    sums: np.ndarray,
) -> None:
    """With an empty `curvature`, `sums` has one column, for x·g."""
    leading_count = sums.shape[1] - 2
    for start in range(0, dense.shape[1], CHUNK_SIZE):
        chunk_gradient = gradient[start : start + CHUNK_SIZE]
        chunk_curvature = curvature[start:]
        weighted = scratch[: len(chunk_gradient)]
        for j in range(len(dense)):
            column = dense[j][start:]
            sums[j, 0] += sum_products(chunk_gradient, column)
            if len(curvature):
                for i in range(len(weighted)):
                    weighted[i] = chunk_curvature[i] * column[i]
                sums[j, 1] += sum_products(weighted, column)
                for k in range(min(j, leading_count)):
                    sums[j, 2 + k] += sum_products(weighted, dense[k][start:])
    for j in range(leading_count):
        sums[j, 2 + j] = sums[j, 1]
        for k in range(j):
            sums[k, 2 + j] = sums[j, 2 + k]


@compile_loop
def _accumulate_sparse(
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    dense: np.ndarray,
    gradient: np.ndarray,
    curvature: np.ndarray,
    factors: np.ndarray,
    sums: np.ndarray,
) -> None:
    """`factors` is scratch space, with an entry for each leading column."""
    leading_indices = unsigned_range(np.int64(1), len(factors))
    for i in range(len(gradient)):
        row_gradient = np.float64(gradient[i])
        row_curvature = np.float64(curvature[i])
        entries = unsigned_range(offsets[i], offsets[i + 1])
        for k in entries:
            value = np.float64(values[k]) if len(values) else 1.0
            column = columns[k]
            sums[column, 0] += value * row_gradient
            sums[column, 1] += value * value * row_curvature
            sums[column, 2] += value * row_curvature
        if len(factors) > 1:
            for j in leading_indices:
                factors[j] = row_curvature * dense[j, i]
            for k in entries:
                value = np.float64(values[k]) if len(values) else 1.0
                column = columns[k]
                for j in leading_indices:
                    sums[column, j + U64(2)] += factors[j] * value


@compile_loop
def _add_sparse_transposed_product(
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    vector: np.ndarray,
    out: np.ndarray,
) -> None:
    for i in range(len(vector)):
        _add_row(offsets[i], offsets[i + 1], columns, values, np.float64(vector[i]), out)


@compile_loop
def _add_sparse_product(
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    vector: np.ndarray,
    out: np.ndarray,
) -> None:
    for i in range(len(out)):
        out[i] += _multiply_row(offsets[i], offsets[i + 1], columns, values, vector)


@compile_loop
def _add_sparse_gram_product(
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    curvature: np.ndarray,
    vector: np.ndarray,
    out: np.ndarray,
) -> None:
    for i in range(len(curvature)):
        total = curvature[i] * _multiply_row(offsets[i], offsets[i + 1], columns, values, vector)
        _add_row(offsets[i], offsets[i + 1], columns, values, total, out)


@compile_inline
def _add_row(
    start: int, stop: int, columns: np.ndarray, values: np.ndarray, factor: float, out: np.ndarray
) -> None:
    for k in unsigned_range(start, stop):
        out[columns[k]] += factor * values[k] if len(values) else factor


@compile_inline
def _multiply_row(
    start: int, stop: int, columns: np.ndarray, values: np.ndarray, vector: np.ndarray
) -> float:
    total = 0.0
    for k in unsigned_range(start, stop):
        total += vector[columns[k]] * values[k] if len(values) else vector[columns[k]]
    return total
