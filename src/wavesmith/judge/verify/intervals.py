"""Sets of acceptable values, one for each element, and exact arithmetic on them."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from wavesmith.language.functions.definition import Array


class Interval(NamedTuple):
    """The numbers from `low` to `high`. Where both are NaN, only NaN is acceptable."""

    low: Array
    high: Array
    also_nan: Array = False

    @property
    def is_point(self) -> bool:
        """Known without a look at the arrays, so that exact arguments cost one evaluation."""
        return self.low is self.high and self.also_nan is False

    @property
    def may_be_nan(self) -> Array:
        return np.isnan(self.low) | self.also_nan

    @property
    def may_be_inf(self) -> Array:
        return np.isinf(self.low) | np.isinf(self.high)

    @property
    def may_be_zero(self) -> Array:
        return (self.low <= 0) & (self.high >= 0)

    @property
    def magnitude(self) -> Array:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    def holds(self, values: Array) -> Array:
        return ((values >= self.low) & (values <= self.high)) | (np.isnan(values) & self.may_be_nan)

    def mapped(self, rising: Callable[[Array], Array]) -> "Interval":
        low = rising(self.low)
        return Interval(low, low if self.low is self.high else rising(self.high), self.also_nan)

    def widened(self, below: Array, above: Array) -> "Interval":
        """An infinite end stays as it is, and an error that is NaN counts as none."""
        low, high = np.fmin(self.low - below, self.low), np.fmax(self.high + above, self.high)
        return Interval(low, high, self.also_nan)

    def scaled(self, error: float) -> "Interval":
        """Widened by a relative error."""
        return self.widened(error * np.abs(self.low), error * np.abs(self.high)) if error else self

    def freed(self, where: Array) -> "Interval":
        """Anything at all is acceptable at these elements."""
        if not where.any():
            return self
        return Interval(np.where(where, -np.inf, self.low), np.where(where, np.inf, self.high), self.also_nan | where)

    def only(self, where: Array) -> "Interval":
        """Empty at the other elements: an operand for `union` alone."""
        return Interval(np.where(where, self.low, np.inf), np.where(where, self.high, -np.inf), self.also_nan & where)


def point(value: Array) -> Interval:
    return Interval(value, value)


def union(a: Interval, b: Interval) -> Interval:
    low, high = np.fmin(a.low, b.low), np.fmax(a.high, b.high)
    no_number = low > high
    if no_number.any():
        low, high = np.where(no_number, np.nan, low), np.where(no_number, np.nan, high)
    return Interval(low, high, a.may_be_nan | b.may_be_nan)


def negate(a: Interval) -> Interval:
    return point(-a.low) if a.is_point else Interval(-a.high, -a.low, a.also_nan)


def add(a: Interval, b: Interval) -> Interval:
    """The sum, rounded in float64."""
    if a.is_point and b.is_point:
        return point(a.low + b.low)
    low, high = a.low + b.low, a.high + b.high
    opposite_infinities = np.isnan(a.low + b.high) | np.isnan(a.high + b.low)
    return Interval(np.fmin(low, high), np.fmax(low, high), a.also_nan | b.also_nan | opposite_infinities)


def enclose_sum(a: Interval, b: Interval) -> Interval:
    """The sum, rounded outwards: a second rounding of it then includes the correctly rounded sum."""
    total = add(a, b)
    low = np.where(_sum_error(a.low, b.low) < 0, np.nextafter(total.low, -np.inf), total.low)
    high = np.where(_sum_error(a.high, b.high) > 0, np.nextafter(total.high, np.inf), total.high)
    return Interval(low, high, total.also_nan)


def _sum_error(a: Array, b: Array) -> Array:
    """Knuth's TwoSum: what rounding took from a + b."""
    total = a + b
    share_of_b = total - a
    return (a - (total - share_of_b)) + (b - share_of_b)


def multiply(a: Interval, b: Interval) -> Interval:
    """The product, rounded in float64: exact for operands of f32 or narrower."""
    if a.is_point and b.is_point:
        return point(a.low * b.low)
    corners = [x * y for x in ends(a) for y in ends(b)]
    low, high = reduce(np.fmin, corners), reduce(np.fmax, corners)
    zero_times_inf = (a.may_be_zero & b.may_be_inf) | (b.may_be_zero & a.may_be_inf)
    if zero_times_inf.any():  # 0 · [-inf, inf] is NaN at every corner, and 0 between them
        between = zero_times_inf & np.isnan(low) & ((a.low < a.high) | (b.low < b.high))
        low, high = np.where(between, 0.0, low), np.where(between, 0.0, high)
    return Interval(low, high, a.also_nan | b.also_nan | zero_times_inf)


def ends(a: Interval) -> tuple[Array, ...]:
    return (a.low,) if a.low is a.high else (a.low, a.high)


class Truth(NamedTuple):
    may_hold: Array
    may_fail: Array


def compare(relation: str, a: Interval, b: Interval) -> Truth:
    unordered = a.may_be_nan | b.may_be_nan
    match relation:
        case "gt" | "ge":
            return compare("l" + relation[1], b, a)
        case "lt":
            return Truth(a.low < b.high, (a.high >= b.low) | unordered)
        case "le":
            return Truth(a.low <= b.high, (a.high > b.low) | unordered)
        case "unordered":
            return Truth(unordered, ~(np.isnan(a.low) | np.isnan(b.low)))
    equal = Truth((a.low <= b.high) & (b.low <= a.high), (a.low != b.high) | (a.high != b.low) | unordered)
    return equal if relation == "eq" else Truth(equal.may_fail, equal.may_hold)


def select(condition: Truth, if_true: Interval, if_false: Interval) -> Interval:
    return union(if_true.only(condition.may_hold), if_false.only(condition.may_fail))


RELATIONS: dict[str, Callable[[Array, Array], Array]] = {
    name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")
} | {"unordered": lambda a, b: (a != a) | (b != b)}
