"""Splits a targeting expression into conjuncts, and recognises those that test a range."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

_COMPARISONS = (operator.gt, operator.ge, operator.lt, operator.le, operator.eq)
_FLOAT_TYPES: dict[pl.DataType, type[np.floating]] = {
    pl.Float32(): np.float32,
    pl.Float64(): np.float64,
}
_MAX_BOUND = 1e30
"""polars sorts NaN above infinity. Against a bound below this, both compare alike."""


class RangeTest(NamedTuple):
    """The predicate `lower` <= `term` <= `upper`. NaN counts as infinity, and null fails."""

    term: pl.Expr
    lower: float
    upper: float


def split_conjunction(expression: pl.Expr) -> list[pl.Expr]:
    """Return the operands that `&` joins in `expression`, at any depth."""
    conjuncts = []
    pending = [expression]
    while pending:
        candidate = pending.pop()
        operands = candidate.meta.pop()
        if len(operands) == 2 and (operands[1] & operands[0]).meta.eq(candidate):
            pending += operands
        else:
            conjuncts.append(candidate)
    return conjuncts


def parse_range_test(
    predicate: pl.Expr, get_dtype: Callable[[pl.Expr], pl.DataType]
) -> RangeTest | None:
    """Return `predicate` as a range test, if it compares a float term with numeric literals.

    get_dtype: returns the type of a term.
    """
    operands = predicate.meta.pop()[::-1]
    if len(operands) < 2 or not all(literal.meta.is_literal() for literal in operands[1:]):
        return None
    term, *literals = operands
    comparisons = _list_comparisons(literals)
    compare = next((each for each in comparisons if each(term).meta.eq(predicate)), None)
    if compare is None or (float_type := _FLOAT_TYPES.get(get_dtype(term))) is None:
        return None
    bounds = [pl.select(literal).to_series().to_list() for literal in literals]
    if not all(map(_is_valid_bound, bounds)):
        return None
    # polars decides the precision of the comparison and whether a bound is included, so it is
    # evaluated on the representable values around each bound.
    centres = np.array(bounds, float_type).ravel()
    infinities = np.array([-np.inf, np.inf], float_type)
    neighbours = np.nextafter(centres[:, None], infinities).ravel()
    probes = np.concatenate([centres, neighbours, infinities])
    is_inside = pl.select(compare(pl.lit(pl.Series(probes)))).to_series().to_numpy()
    inside = probes[is_inside]
    return RangeTest(term, float(inside.min(initial=np.inf)), float(inside.max(initial=-np.inf)))


def _list_comparisons(literals: list[pl.Expr]) -> Iterator[Callable[[pl.Expr], pl.Expr]]:
    """Yield each function that compares a term with `literals`."""
    if len(literals) == 1:
        for comparison in _COMPARISONS:
            yield functools.partial(comparison, functools.Placeholder, literals[0])  # type: ignore[arg-type]
    elif len(literals) == 2:
        for closed in ("both", "left", "right", "none"):
            yield operator.methodcaller("is_between", *literals, closed)


def _is_valid_bound(values: list[object]) -> bool:
    match values:
        case [int(value) | float(value)]:
            return not isinstance(value, bool) and abs(value) < _MAX_BOUND
    return False
