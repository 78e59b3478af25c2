"""Carry an acceptance interval through a source graph: every value that right code may hold before the pack.

In: float64 arrays for the inputs and scalars, of one length or of length 1. A leaf that stands for a reduction holds
an `Accepted` instead. Call with NumPy's warnings off.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np

from wavesmith.formats import F32, F64, Format
from wavesmith.judge.verify import intervals
from wavesmith.judge.verify.faithful import with_rough_factors
from wavesmith.judge.verify.freedoms import find_freedoms, is_approximate
from wavesmith.judge.verify.intervals import RELATIONS, Interval, ends, point, union
from wavesmith.judge.verify.rounding import nearest
from wavesmith.language.functions import FUNCTIONS, Function
from wavesmith.language.functions.definition import EXACT, Array, extremes
from wavesmith.language.graph import Node, Op
from wavesmith.language.precision import BOUND_IN_ROUNDOFFS, FAST, OUTPUT, SCALAR_RANGE, STANDARD
from wavesmith.language.program import Program

_TINY = 5e-324
_ODD_POLES = {"divide": 1, "rsqrt": 0, "power": 0}  # the argument that has one at 0


@dataclass(frozen=True)
class Accepted:
    """One node's values."""

    reference: Array  # in float64
    stored: Interval  # what a register may hold
    fused: Interval  # what an operation that swallows this one may see, unrounded
    signed_zero: Array = False  # where the sign is certain to be the reference's, even that of a zero
    terms: Array | None = None  # of a folded sum: its terms' magnitudes, added up
    exact: Interval | None = None  # of a call: the function over its arguments' intervals, with no error
    unspecified: Array = False  # where it rests on a function of NaN or ±inf, of which the precision promises nothing
    unproved: Array = False  # of a result: where `stored` is too wide to mean anything
    sides: tuple[Interval, ...] = ()  # of a result: a number must lie in one of these, on either side of a pole

    def mapped(self, change: Callable[[Array], Array]) -> "Accepted":
        """With every array moved or reshaped alike. Arrays that were one object still are."""
        changed: dict[int, Array] = {}

        def part(each: Any) -> Any:
            if isinstance(each, tuple):
                return Interval(*map(part, each)) if isinstance(each, Interval) else tuple(map(part, each))
            if not isinstance(each, np.ndarray):
                return each
            if id(each) not in changed:
                changed[id(each)] = change(each)
            return changed[id(each)]

        return Accepted(*(part(getattr(self, field.name)) for field in fields(self)))


class Acceptance:
    def __init__(self, program: Program, scalars_in_range: bool = True) -> None:
        self.program, self._fmt = program, program.arithmetic
        self.freedoms = find_freedoms(program, scalars_in_range)
        self._results = program.roots
        self._last_use = {arg: value for value in self.freedoms.order for arg in value.args}
        self._kept = {*self._results, *self.freedoms.ranged}
        self.has_poles = any(map(_is_quotient, self.freedoms.order))

    def __call__(self, values: Mapping[str, Array], side: int = 0) -> list[Accepted]:
        """One for each output.

        With a `side`, the first divisor that may have either sign has that of its reference (1), or the other (-1).
        """
        uncut = bool(side)
        like = values[self.program.inputs[0].attr]
        done: dict[Node, Any] = {}
        for value in self.freedoms.order:
            args = [done[arg] for arg in value.args]
            if side and _is_quotient(value):
                args[1], uncut = _on_one_side(args[0], args[1], side, uncut, self._fmt)
            if value.op in (Op.INPUT, Op.SCALAR):
                given = values[value.attr]
                done[value] = given if isinstance(given, Accepted) else exactly(given)
            elif value.op is Op.CONST:
                done[value] = _constant(np.full_like(like[:1], value.attr), value.fmt)
            else:
                done[value] = self._operate(value, args)
            if self.program.precision == OUTPUT and (value.op is Op.MUL or _is_quotient(value)):
                done[value] = _changed(done[value], with_rough_factors)
            if value.op in (Op.ADD, Op.MUL, Op.NEG, Op.SELECT):
                done[value] = _left_unspecified(done[value], _unspecified(value, args, done[value]))
            if assumed := self.freedoms.assumed.get(value):
                outside = self._out_of_range([done[scalar].reference for scalar in assumed.elements()])
                done[value] = _changed(done[value], partial(Interval.freed, where=outside))
            if value in self.freedoms.approximated and value.op is not Op.CMP:
                done[value] = self._within_tolerance(done[value], self.freedoms.approximated[value])
            for arg in set(value.args):
                if self._last_use[arg] is value and arg not in self._kept:
                    del done[arg]
        return [done[result] for result in self._results]

    def _operate(self, value: Node, args: list[Any]) -> object:
        match value.op:
            case Op.CONVERT:
                return exactly(nearest(args[0].reference, value.fmt))
            case Op.NEG:
                (a,) = args
                flipped = intervals.negate(a.stored), intervals.negate(a.fused)
                return Accepted(-a.reference, *flipped, a.signed_zero, a.terms)
            case Op.CMP:
                operands = [self._seen(value, arg) for arg in args]
                holds = RELATIONS[value.attr](*map(_rounded_reference, args))
                return holds, intervals.compare(value.attr, *operands)
            case Op.SELECT:
                (holds, truth), a, b = args
                agrees = np.where(holds, ~truth.may_fail, ~truth.may_hold)  # rounding may decide it the other way
                signed = np.where(holds, a.signed_zero, b.signed_zero) & agrees
                stored = intervals.select(truth, a.stored, b.stored)
                fused = intervals.select(truth, a.fused, b.fused) if value in self.freedoms.constant else stored
                return Accepted(np.where(holds, a.reference, b.reference), stored, fused, signed)
            case Op.CALL:
                return self._call(value, args)
        return self._arithmetic(value, *args)

    def _seen(self, user: Node, arg: Accepted) -> Interval:
        return arg.fused if user in self.freedoms.constant else arg.stored

    def _arithmetic(self, value: Node, a: Accepted, b: Accepted) -> Accepted:
        folded, constant = value in self.freedoms.folded, value in self.freedoms.constant
        if value.op is Op.MUL:
            reference = a.reference * b.reference
            x, y = (arg.fused if folded or constant else arg.stored for arg in (a, b))
            exact = intervals.multiply(x, y)
        else:
            reference = a.reference + b.reference
            x, y = (
                arg.fused if folded or constant or _may_fuse(operand) else arg.stored
                for operand, arg in zip(value.args, (a, b), strict=True)
            )
            # float64 is wide enough that the sum of two stored values may be rounded twice
            plain = self._fmt is F64 or (x.is_point and y.is_point)
            exact = intervals.add(x, y) if plain else intervals.enclose_sum(x, y)
        if folded and self._fmt is F64:
            exact = _just_beyond_float64(exact, [x, y])
        terms = None
        roundoff = (4 if self._fmt is F64 else 1) * self._fmt.unit_roundoff  # float64 rounds here too
        if value in self.freedoms.moved:
            exact = exact.scaled(self.freedoms.moved[value] * roundoff)
        elif folded:
            sizes = [arg.fused.magnitude if arg.terms is None else arg.terms for arg in (a, b)]
            terms = sizes[0] * sizes[1] if value.op is Op.MUL else sizes[0] + sizes[1]
            exact = exact.widened(roundoff * terms, roundoff * terms)
        stored = exact.mapped(lambda end: nearest(end, self._fmt))
        if value in self.freedoms.widened:
            stored = union(stored, union(exact, exact.mapped(lambda end: nearest(end, F32))))
        if self._fmt is F64 and value.op is Op.MUL:
            exact = _unrounded_product(exact, x, y)
        fused = union(stored, exact) if folded or constant or value.op is Op.MUL else stored
        signed = False if folded else a.signed_zero & b.signed_zero
        if value.op is Op.ADD:
            signed = signed & (reference == 0) & (exact.magnitude == 0)
        return Accepted(reference, stored, fused, signed, terms)

    def _call(self, value: Node, args: list[Accepted]) -> Accepted:
        function, precision = FUNCTIONS[value.attr], self.program.precision
        operands = [
            arg.fused if self._may_fold(value, operand) else self._seen(value, arg)
            for operand, arg in zip(value.args, args, strict=True)
        ]
        reference = function.reference(*(arg.reference for arg in args))
        if all(operand.is_point and operand.low is arg.reference for operand, arg in zip(operands, args, strict=True)):
            exact = point(reference)
        else:
            exact = _enclose(function, operands)
        if value.attr in _ODD_POLES:  # a zero of either sign gives an infinity of either sign
            pole = args[_ODD_POLES[value.attr]]
            is_zero = (pole.stored.magnitude == 0) | ((pole.reference == 0) & pole.stored.may_be_zero)
            either = np.logical_not(pole.signed_zero) & is_zero & exact.may_be_inf
            exact = union(exact, intervals.negate(exact).only(either)) if np.any(either) else exact
        accepted = Accepted(reference, exact, exact, value.attr == "abs", exact=exact)
        if function.bound is not EXACT:
            accepted = self._with_error(accepted, value, operands)
        elif value in self.freedoms.constant or function.is_cast:  # f16 does not hold every bf16
            stored = exact.mapped(lambda end: nearest(end, self._fmt))
            accepted = replace(accepted, stored=stored, fused=union(stored, exact))
        if precision == STANDARD and function.reach < np.inf:  # only a 16-bit output's ULP is measured from `exact`
            accepted = replace(accepted, exact=exact.freed(operands[0].magnitude > function.reach))
        if precision == STANDARD and function.flushes:
            flushed = reduce(np.logical_or, (function.flushes(*corner) for corner in product(*map(ends, operands))))
            accepted = replace(accepted, exact=exact.freed(flushed))
        if not precision.keeps_specials:
            varying = [arg.stored for operand, arg in zip(value.args, args, strict=True) if operand.op is not Op.CONST]
            special = reduce(np.logical_or, (arg.may_be_nan | arg.may_be_inf for arg in varying), np.False_)
            accepted = _left_unspecified(accepted, special)
        return accepted

    def _may_fold(self, call: Node, operand: Node) -> bool:
        if not is_approximate(call) or (call.attr == "divide" and self.program.precision.rounds_quotients):
            return False
        return operand in self.freedoms.folded or operand in self.freedoms.constant

    def _with_error(self, call: Accepted, value: Node, operands: list[Interval]) -> Accepted:
        function, magnified = FUNCTIONS[value.attr], value in self.freedoms.magnified
        precision = FAST if self.program.precision.tolerance else self.program.precision
        exact = _just_beyond_float64(call.stored, operands) if self._fmt is F64 else call.stored
        corners = list(product(*map(ends, operands)))
        errors = [
            reduce(np.fmax, (function.allowed(end, corner, self._fmt, precision, magnified) for corner in corners))
            for end in ends(exact)
        ]
        below, above = errors[0], errors[-1]
        if magnified and function.has_ulp_bound:  # it keeps its sign, even where it is too small for a relative bound
            within_reach = operands[0].magnitude <= function.reach
            below = np.where(within_reach & ~np.signbit(exact.low), np.minimum(below, exact.low), below)
            above = np.where(within_reach & np.signbit(exact.high), np.minimum(above, -exact.high), above)
        stored, fused = self._settle(exact, below, above)
        stored = fused if value in self.freedoms.widened else stored
        # An absolute bound stands for a sum of terms near 1, such as 1 - 2·rcp(1 + exp(2x)).
        terms = np.fmax(exact.magnitude, errors[-1] / (BOUND_IN_ROUNDOFFS * self._fmt.unit_roundoff))
        return replace(call, stored=stored, fused=fused, terms=terms)

    def _settle(self, exact: Interval, below: Array, above: Array) -> tuple[Interval, Interval]:
        """An error bound is not rounded outwards, but it never excludes the correctly rounded value."""
        wide = exact.widened(below, above)
        rounded = exact.mapped(lambda end: nearest(end, self._fmt))
        low, high = np.minimum(wide.low, rounded.low), np.maximum(wide.high, rounded.high)
        fused = Interval(low, high, exact.also_nan)
        if not ((low < -self._fmt.max) | (high > self._fmt.max)).any():
            return fused, fused
        stored = fused.mapped(lambda end: np.where(np.abs(end) > self._fmt.max, nearest(end, self._fmt), end))
        return stored, union(stored, fused)

    def _within_tolerance(self, part: Accepted, of_exact_input: bool) -> Accepted:
        centre = point(part.reference) if of_exact_input else part.exact or part.fused
        errors = [self.program.precision.tolerance * np.maximum(np.abs(end), 1) for end in ends(centre)]
        stored, fused = self._settle(centre, errors[0], errors[-1])
        return Accepted(
            part.reference,
            union(part.stored, stored),
            union(part.fused, fused),
            terms=part.terms,
            unspecified=part.unspecified,
        )

    def _out_of_range(self, scalars: list[Array]) -> Array:
        """At `standard` each scalar is held to the range, and at `fast` their products too."""
        exponents = [np.where(each == 0, 0, np.fmax(np.abs(np.log2(np.abs(each))), 0)) for each in scalars]
        together = np.maximum if self.program.precision.keeps_meaning else np.add
        return reduce(together, exponents) > SCALAR_RANGE[self._fmt]


def _is_quotient(value: Node) -> bool:
    return value.op is Op.CALL and value.attr == "divide" and value.args[1].op is not Op.CONST


def _on_one_side(top: Accepted, divisor: Accepted, side: int, uncut: Array, fmt: Format) -> tuple[Accepted, Array]:
    """The divisor with one sign, where it had both and no earlier one was cut; and where none has been cut yet."""
    overflows = np.maximum(top.fused.low, -top.fused.high) > 2 * _TINY * fmt.max  # so _TINY divides it as 0 does
    cut = uncut & (divisor.stored.low < 0) & (divisor.stored.high > 0) & overflows
    above = np.signbit(divisor.reference) == (side < 0)

    def half(each: Interval) -> Interval:
        low, high = np.where(cut & above, _TINY, each.low), np.where(cut & ~above, -_TINY, each.high)
        return Interval(low, high, each.also_nan)

    return _changed(divisor, half), uncut & ~cut


def exactly(value: Array) -> Accepted:
    return Accepted(value, point(value), point(value), signed_zero=True)


def _constant(written: Array, fmt: Format) -> Accepted:
    rounded = point(nearest(written, fmt))
    if (rounded.low == written).all():
        return exactly(written)
    return Accepted(written, rounded, union(rounded, point(written)), signed_zero=True)


def _changed(accepted: Accepted, change: Callable[[Interval], Interval]) -> Accepted:
    stored = change(accepted.stored)
    fused = stored if accepted.fused is accepted.stored else change(accepted.fused)
    return replace(accepted, stored=stored, fused=fused, exact=accepted.exact and change(accepted.exact))


def _unspecified(value: Node, args: list[Any], result: Accepted) -> Array:
    """It spreads as NaN would, so a factor of 0 does not end it. An operand that is certainly NaN does."""
    if value.op is Op.SELECT:
        (_, truth), a, b = args
        return (truth.may_hold & a.unspecified) | (truth.may_fail & b.unspecified)
    spread = reduce(operator.or_, (arg.unspecified for arg in args))
    return spread if spread is False else spread & ~np.isnan(result.stored.low)


def _left_unspecified(accepted: Accepted, where: Array) -> Accepted:
    if where is False or not where.any():
        return accepted
    freed = _changed(accepted, partial(Interval.freed, where=where))
    return replace(freed, signed_zero=accepted.signed_zero & ~where, unspecified=where)


def _rounded_reference(operand: Accepted) -> Array:
    """x > 0.1 compares with the 0.1 that the code holds."""
    return operand.stored.low if operand.stored.is_point else operand.reference


def _may_fuse(addend: Node) -> bool:
    while addend.op is Op.NEG:
        addend = addend.args[0]
    return addend.op is Op.MUL or is_approximate(addend)


def _unrounded_product(rounded: Interval, x: Interval, y: Interval) -> Interval:
    """float64 cannot hold the product inside an f64 fma: it lies within one step of the rounded one."""
    exact = ~(_may_be_ordinary(x) & _may_be_ordinary(y))
    low, high = np.nextafter(rounded.low, -np.inf), np.nextafter(rounded.high, np.inf)
    return Interval(np.where(exact, rounded.low, low), np.where(exact, rounded.high, high), rounded.also_nan)


def _just_beyond_float64(exact: Interval, operands: list[Interval]) -> Interval:
    """What overflows here may lie so near the largest f64 that an allowed error, or a fused sum, brings it back."""
    overflow = reduce(np.logical_and, map(_may_be_ordinary, operands))
    low = np.where(overflow, np.minimum(exact.low, F64.max), exact.low)
    return Interval(low, np.where(overflow, np.maximum(exact.high, -F64.max), exact.high), exact.also_nan)


def _may_be_ordinary(value: Interval) -> Array:
    """Finite, and not 0."""
    return (value.low < np.inf) & (value.high > -np.inf) & (value.magnitude > 0)


def _closest(within: Interval, value: float) -> Array:
    return np.minimum(np.maximum(within.low, value), within.high)


def _enclose(function: Function, operands: list[Interval]) -> Interval:
    if all(operand.is_point for operand in operands):
        return point(function.reference(*(operand.low for operand in operands)))
    result = _enclose_numbers(function, operands)
    for index, operand in enumerate(operands):
        if np.any(operand.also_nan):
            nan = point(np.full_like(operand.low, np.nan))
            of_nan = _enclose_numbers(function, [*operands[:index], nan, *operands[index + 1 :]])
            result = union(result, of_nan.only(operand.also_nan))
    return result


def _enclose_numbers(function: Function, operands: list[Interval]) -> Interval:
    # Every domain here ends at 0 or at an infinity, so these probes find where NaN can arise.
    probes = [ends(each) if each.low is each.high else (*ends(each), _closest(each, 0.0)) for each in operands]
    values = [function.reference(*probe) for probe in product(*probes)]
    undefined = reduce(np.logical_or, map(np.isnan, values))
    if function.name == "power":  # between two whole exponents, a negative base has no power
        undefined = undefined | ((operands[0].low < 0) & (operands[1].low < operands[1].high))
    values += function.enclose(*((operand.low, operand.high) for operand in operands))
    if (undefined & (operands[0].low < operands[0].high)).any():
        # What is defined may stop just short of 0, or be the one point of 1 ** NaN.
        for edge, others in product((-_TINY, _TINY, 1.0), product(*map(ends, operands[1:]))):
            values.append(function.reference(_closest(operands[0], edge), *others))
    return Interval(*extremes(values), undefined)
