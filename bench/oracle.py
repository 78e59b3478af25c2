"""Decide whether a mutant changes a result by more than its bound, with none of the judge's samples or intervals.

The bound of a result is a running error: each step adds what the manual allows it to what its operands bring. A sample
counts only where the unmutated code keeps that bound, and where the bound says something.
"""

import operator
from collections.abc import Iterator, Mapping
from functools import cache, reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from wavesmith.compiler.optimize.magnification import find_magnified
from wavesmith.formats import Format
from wavesmith.fragment import Fragment
from wavesmith.judge.emulator.fragment import run_fragment
from wavesmith.language.functions import FUNCTIONS
from wavesmith.language.functions.definition import EXACT
from wavesmith.language.graph import Node, Op, walk
from wavesmith.language.precision import FAST, SCALAR_RANGE
from wavesmith.language.program import Program

SETTINGS, PER_SETTING = 64, 4096  # with no scalar, these are all one run


class Tail(NamedTuple):
    """The values of one name, or of its magnitude, from `low` to `high`."""

    name: str
    low: float
    high: float
    either_sign: bool = False


class Batch(NamedTuple):
    values: dict[str, np.ndarray]
    limits: list[tuple[np.ndarray, np.ndarray, np.ndarray]]  # for each result: least, greatest, and where they count


class Oracle:
    def __init__(self, program: Program, fragment: Fragment, seed: int) -> None:
        self.program, self.fragment, self.seed = program, fragment, seed
        self._batch = cache(self._make_batch)

    def witness(self, mutant: Fragment, tail: Tail | None = None) -> str | None:
        """An input at which the mutant is wrong. A tail gets samples of its own."""
        with np.errstate(all="ignore"):
            for values, limits in self._batches(tail):
                for got, (low, high, counts) in zip(run_fragment(mutant, values), limits, strict=True):
                    wrong = counts & ~_within(got, low, high)
                    if wrong.any():
                        at = int(wrong.argmax())
                        given = ", ".join(f"{name}={float(v[at] if v.ndim else v):.9g}" for name, v in values.items())
                        return f"{given} gives {float(got[at]):.9g}, not {low[at]:.9g} to {high[at]:.9g}"
        return None

    def _batches(self, tail: Tail | None) -> Iterator[Batch]:
        count = SETTINGS if self.program.scalars else 4
        return (self._batch(number, tail, SETTINGS * PER_SETTING // count) for number in range(count))

    def _make_batch(self, number: int, tail: Tail | None, length: int) -> Batch:
        program, rng = self.program, np.random.default_rng([self.seed, number])
        values = {}
        for leaf in (*program.inputs, *program.scalars):
            aimed = tail and tail.name == leaf.attr
            drawn = _in_tail(tail, length, rng) if aimed else _anywhere(leaf.fmt, length, rng)
            values[leaf.attr] = _stored(drawn if leaf.op is Op.INPUT else drawn[0, ...], leaf.fmt)
        wide = {name: np.resize(each.astype(np.float64) * 1, length) for name, each in values.items()}
        right = run_fragment(self.fragment, values)
        if not program.arithmetic.is_float:  # no error is allowed
            return Batch(values, [(each, each, np.ones(length, bool)) for each in right])
        known = self._running_errors(wide)
        limits = []
        for output, got in zip(program.outputs, right, strict=True):
            centre, radius = known[output.value]
            low, high = _stored(centre - radius, output.fmt), _stored(centre + radius, output.fmt)
            counts = np.isfinite(radius) & _within(got, low, high) & ~(np.isinf(centre) & output.fmt.is_fp8)
            limits.append((low.astype(np.float64), high.astype(np.float64), counts))
        return Batch(values, limits)

    def _running_errors(self, values: Mapping[str, np.ndarray]) -> dict[Node, tuple[np.ndarray, np.ndarray]]:
        """Each node's float64 value and its bound, which is inf where nothing is promised."""
        program, fmt = self.program, self.program.arithmetic
        assumes = self.fragment.assumes_scalar_range
        results = program.roots
        known, fitted, magnified = {}, set(), find_magnified(results, program.precision)
        for value in walk(results):
            args, radii = ([known[arg][part] for arg in value.args] for part in (0, 1))
            centre = _value(value, args, values)
            radius = _inherited(value, centre, args, radii) + np.nan_to_num(
                _own_error(program, value, centre, args, magnified)
            )
            if program.precision.tolerance and (_is_inexact(value) or not fitted.isdisjoint(value.args)):
                fitted.add(value)
                radius = radius + (value.op is not Op.CMP) * program.precision.tolerance * np.fmax(abs(centre), 1)
            finite = np.isfinite(centre)
            radius = np.where(finite, radius, _inherited(value, centre, args, radii))
            void = ~(radius <= np.fmax(abs(centre), 1) / 8) | (finite & (abs(centre) + radius > fmt.max))
            if value.args:
                all_finite = reduce(operator.and_, map(np.isfinite, args))
                void |= np.isinf(centre) & all_finite  # the sign of a pole is free
                void |= ~all_finite & (value.op is Op.CALL and not program.precision.keeps_specials)
            if assumes and (value.op is Op.SCALAR or (value.uniform and not program.precision.keeps_specials)):
                void |= (centre != 0) & (abs(np.log2(abs(centre))) > SCALAR_RANGE[fmt])
            known[value] = centre, np.where(void, np.inf, radius)
        return known


def _value(value: Node, args: list[np.ndarray], values: Mapping[str, np.ndarray]) -> np.ndarray:
    match value.op:
        case Op.INPUT | Op.SCALAR:
            return values[value.attr]
        case Op.CONST:
            return np.array([value.attr])
        case Op.CALL:
            return FUNCTIONS[value.attr].reference(*args)
        case Op.CMP:
            return getattr(operator, value.attr)(*args) * 1.0
    return {Op.ADD: np.add, Op.MUL: np.multiply, Op.NEG: np.negative, Op.SELECT: np.where, Op.CONVERT: np.positive}[
        value.op
    ](*args)


def _inherited(value: Node, centre: np.ndarray, args: list[np.ndarray], radii: list[np.ndarray]) -> np.ndarray:
    """The most that the value moves when each operand moves by its bound."""
    if value.op is Op.SELECT:
        return np.where(radii[0] == 0, np.where(args[0], *radii[1:]), np.inf)
    most = np.zeros_like(centre)
    for signs in product((-1, 1), repeat=len(args)) if args else ():
        moved = _value(value, [arg + sign * radius for arg, sign, radius in zip(args, signs, radii, strict=True)], {})
        same = (moved == centre) | (np.isnan(moved) & np.isnan(centre))
        most = np.maximum(most, np.where(same, 0, np.nan_to_num(abs(moved - centre), nan=np.inf, posinf=np.inf)))
    return np.where(reduce(operator.or_, map(np.isinf, radii), False), np.inf, most)


def _own_error(
    program: Program, value: Node, centre: np.ndarray, args: list[np.ndarray], magnified: frozenset[Node]
) -> np.ndarray:
    fmt, precision = program.arithmetic, FAST if program.precision.tolerance else program.precision
    rounding = fmt.unit_roundoff * (abs(centre) + fmt.smallest_normal)
    if value.op in (Op.CONST, Op.CONVERT):
        return abs(centre.astype(fmt.dtype).astype(np.float64) - centre)
    if value.op is Op.ADD and not precision.keeps_specials:  # a factor may be distributed over the terms
        return rounding + 2 * fmt.unit_roundoff * (abs(args[0]) + abs(args[1]))
    if value.op in (Op.ADD, Op.MUL):  # one rounding, and one that a constant factor may bring
        return 2 * rounding
    if _is_inexact(value):
        return FUNCTIONS[value.attr].allowed(centre, args, fmt, precision, value in magnified)
    return np.zeros(1)


def _is_inexact(value: Node) -> bool:
    return value.op is Op.CALL and FUNCTIONS[value.attr].bound is not EXACT


def _anywhere(fmt: Format, length: int, rng: np.random.Generator) -> np.ndarray:
    kinds = [
        rng.uniform(-8, 8, length),
        rng.laplace(0, 1 if fmt.is_float else 300, length),
        rng.standard_cauchy(length) * 10,
        rng.integers(-24, 25, length) / 4,
        _log_uniform(fmt.smallest_normal * fmt.unit_roundoff if fmt.is_float else 1, fmt.max, length, rng),
        rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan, fmt.max, fmt.min], length),
    ]
    kinds[4] *= rng.choice([-1, 1], length)
    return np.choose(rng.choice(len(kinds), length, p=[0.2, 0.2, 0.15, 0.1, 0.32, 0.03]), kinds)


def _in_tail(tail: Tail, length: int, rng: np.random.Generator) -> np.ndarray:
    sign = rng.choice([-1, 1], length) if tail.either_sign else np.sign(tail.low)
    return sign * _log_uniform(*sorted([abs(tail.low), abs(tail.high)]), length, rng, ends=True)


def _log_uniform(low: float, high: float, length: int, rng: np.random.Generator, ends: bool = False) -> np.ndarray:
    """With `ends`, many lie close to either end."""
    share = rng.beta(0.3, 0.3, length) if ends else rng.random(length)
    return np.exp2(np.log2(max(low, 5e-324)) * (1 - share) + np.log2(high) * share)


def _stored(numbers: np.ndarray, fmt: Format) -> np.ndarray:
    """As a pack would: integers and 8-bit floats saturate."""
    if not fmt.is_float:
        numbers = np.rint(np.nan_to_num(numbers))
    return np.asarray(np.clip(numbers, fmt.min, fmt.max) if fmt.is_fp8 or not fmt.is_float else numbers).astype(
        fmt.dtype
    )


def _within(got: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    got, low, high = (each.astype(np.float64) for each in (got, low, high))
    return ((got >= low) & (got <= high)) | (np.isnan(got) & np.isnan(low))
