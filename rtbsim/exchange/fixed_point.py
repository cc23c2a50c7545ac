"""Exact products and quotients of amounts in billionths. Results are rounded down."""

import numpy as np

from rtbsim._core.jit import compile_inline
from rtbsim._core.numerics import U64
from rtbsim.exchange.dtypes import LEDGER_LIMIT
from rtbsim.units import BILLION, MILLION


@compile_inline
def multiply_fixed_point(amount: int, fraction: int) -> np.int64:
    """Return `amount` × `fraction`, which is in billionths and at most 1, without overflow."""
    estimate = np.int64(amount * (fraction / BILLION))
    # Both products may wrap around, but their difference is small and therefore exact.
    residual = np.int64(U64(amount) * U64(fraction) - U64(estimate) * U64(BILLION))
    return estimate + np.int64(np.floor(residual / BILLION))


@compile_inline
def divide_fixed_point(amount: int, fraction: int) -> int:
    """Return `amount` / `fraction`, which is in billionths."""
    return amount // fraction * BILLION + amount % fraction * BILLION // fraction


@compile_inline
def multiply_by_weight(amount: int, weight: int) -> int:
    """Return `amount` × `weight`, which is in millionths. Saturates at `LEDGER_LIMIT` + 1."""
    if weight == MILLION:
        return amount
    if float(amount) * weight > float(LEDGER_LIMIT) * MILLION:
        return LEDGER_LIMIT + 1
    return amount * (weight // MILLION) + multiply_fixed_point(amount, weight % MILLION * 1000)
