"""Hold packed results against acceptance intervals. Call with NumPy's warnings off."""

from typing import NamedTuple

import numpy as np

from wavesmith.formats import BF16, F16, F32, I32, Format
from wavesmith.judge.verify.acceptance import Accepted
from wavesmith.judge.verify.faithful import neighbours, to_be_rounded
from wavesmith.judge.verify.freedoms import is_approximate
from wavesmith.judge.verify.intervals import Interval, point
from wavesmith.judge.verify.rounding import DIRECTIONS, overflowed, spacing, to_grid
from wavesmith.language.functions import FUNCTIONS
from wavesmith.language.functions.definition import SMALLEST_IN_ULPS, Array
from wavesmith.language.precision import OUTPUT, STANDARD
from wavesmith.language.program import Output, Program

_WHOLE_STEP = ("stochastic", "zero")  # the roundings that can move a value by more than half a step


class Verdict(NamedTuple):
    limits: Interval  # of the output, as numbers
    ratio: Array  # error over bound: at most 1 where the output is right; inf where no error was allowed
    unproved: Array = False  # where that says little


def judge(program: Program, output: Output, accepted: Accepted, got: Array) -> Verdict:
    """`got` is the output's values in float64."""
    if program.precision == OUTPUT and output.fmt.bits <= 16:
        return _judge_faithful(program, output, accepted, got)
    ratio: Array = _ratio(program, output, accepted, got)
    limits = _limits(program, output, accepted.stored)
    if accepted.exact is not None and keeps_one_ulp(program, output):
        limits, ulps = _within_one_ulp(limits, accepted.exact, output.fmt, got)
        ratio = np.fmax(ratio, ulps)
    right = _holds(output.fmt, limits, accepted.stored, got)
    if output.fmt.is_float and not output.fmt.fnuz:
        right &= ~_wrong_zero(accepted, got)
    if accepted.sides:
        near, far = (_limits(program, output, side) for side in accepted.sides)
        between = ~(_holds(output.fmt, near, accepted.stored, got) | _holds(output.fmt, far, accepted.stored, got))
        limits = Interval(
            np.where(between, near.low, limits.low), np.where(between, near.high, limits.high), limits.also_nan
        )
        right &= ~between | np.isnan(got)
    ratio = np.minimum(ratio, 1) if right.all() else np.where(right, np.minimum(ratio, 1), _beyond_one(ratio))
    if accepted.unproved is not False:  # a share of a bound that means nothing would hide the worst of the others
        ratio = np.where(accepted.unproved & (ratio <= 1), 0.0, ratio)
    return Verdict(limits, ratio, accepted.unproved)


def _judge_faithful(program: Program, output: Output, accepted: Accepted, got: Array) -> Verdict:
    """The ratio is in steps of the output. A result that is accepted, but is not faithful, is unproved."""
    fmt, reference = output.fmt, accepted.reference
    values = to_be_rounded(reference, accepted.stored, fmt)
    limits, beside = (_limits(program, output, neighbours(each, fmt)) for each in (values, point(reference)))
    right, faithful = _holds(fmt, limits, values, got), _holds(fmt, beside, point(reference), got)
    held = np.clip(reference, *kept_range(program, fmt))
    step = spacing(held, fmt) if fmt.is_float else 1.0
    error, excess = np.abs(got - held) / step, np.maximum(limits.low - got, got - limits.high) / step
    ratio = np.where(right, np.where(faithful & (error <= 1), error, 0.0), _beyond_one(1 + excess))
    return Verdict(limits, ratio, ~faithful & ~(np.abs(reference) < SMALLEST_IN_ULPS))


def _limits(program: Program, output: Output, stored: Interval) -> Interval:
    return (
        _float_limits(program, output, stored) if output.fmt.is_float else _integer_limits(program, output.fmt, stored)
    )


def _holds(fmt: Format, limits: Interval, stored: Interval, got: Array) -> Array:
    if fmt.is_float:
        return limits.holds(got)
    above_low = (got - limits.low) % 2.0**fmt.bits  # an end that does not saturate keeps the low byte
    return (above_low <= limits.high - limits.low) | ((got == 0) & stored.may_be_nan)


def kept_range(program: Program, fmt: Format) -> tuple[float, float]:
    """Beyond these, a pack gives one result for all values."""
    if fmt.is_float:
        most = min(fmt.max, program.arithmetic.max)
        return -most, most
    least = fmt.min if program.saturate in ("both", "lower") else I32.min
    return least, fmt.max if program.saturate in ("both", "upper") else I32.max


def keeps_one_ulp(program: Program, output: Output) -> bool:
    """At `standard`, a function computed in f32 is also within 1 ULP of a 16-bit output."""
    if program.precision != STANDARD:
        return False
    if program.arithmetic is not F32 or output.fmt not in (F16, BF16) or output.rounding in _WHOLE_STEP:
        return False
    return is_approximate(output.value) and FUNCTIONS[output.value.attr].has_ulp_bound


def holds_exactly(fmt: Format, source: Format) -> bool:
    return fmt is source or fmt.bits > source.bits


def packed(program: Program, output: Output, value: Array) -> Array:
    """What the pack makes of each value, for showing beside a result. For a random one, the nearest."""
    if output.fmt.is_float:
        result = _pack_float(value, output.fmt, np.rint if output.stochastic else DIRECTIONS[output.rounding][0])
        return result if output.fmt.has_inf else np.where(np.isinf(result), np.nan, result)
    whole = _integer_limits(program, output.fmt, Interval(value, value)).low
    return (whole - output.fmt.min) % 2.0**output.fmt.bits + output.fmt.min


def _pack_float(value: Array, fmt: Format, direction: Array) -> Array:
    rounded = to_grid(value, fmt, direction)
    if not (fmt.is_fp8 or direction is np.trunc):  # rounding toward zero never overflows
        return overflowed(rounded, fmt)
    return np.where(np.isinf(value), value, np.clip(rounded, -fmt.max, fmt.max))


def _float_limits(program: Program, output: Output, stored: Interval) -> Interval:
    fmt = output.fmt
    if holds_exactly(fmt, output.value.fmt):
        return stored
    down, up = DIRECTIONS[output.rounding]
    low, high = _pack_float(stored.low, fmt, down), _pack_float(stored.high, fmt, up)
    if not fmt.is_fp8:
        return Interval(low, high, stored.also_nan)
    if not program.precision.keeps_specials:
        low, high = np.minimum(low, fmt.max), np.maximum(high, -fmt.max)
    return Interval(low, high, stored.also_nan | stored.may_be_inf)


def _integer_limits(program: Program, fmt: Format, stored: Interval) -> Interval:
    least, most = kept_range(program, fmt)
    return stored.mapped(lambda end: np.where(np.isnan(end), 0.0, np.clip(np.rint(end), least, most)))


def _wrong_zero(accepted: Accepted, got: Array) -> Array:
    zero = got == 0
    if not zero.any():
        return zero
    negative, stored = np.signbit(got), accepted.stored
    differs = accepted.signed_zero & (negative != np.signbit(accepted.reference))
    return zero & (differs | np.where(negative, stored.low > 0, stored.high < 0))


def _ratio(program: Program, output: Output, accepted: Accepted, got: Array) -> Array:
    """The least error before the pack that explains `got`, over the room on that side of the reference."""
    low, high, _ = accepted.stored
    reference = np.minimum(np.maximum(accepted.reference, low), high)
    fmt = output.fmt
    if fmt.is_float and holds_exactly(fmt, output.value.fmt):
        error = got - reference
    else:
        if not fmt.is_float and program.saturate != "both":
            reference = np.where(np.abs(got - reference) > 127, got, reference)  # the low byte says no more
        error = got - np.clip(reference, fmt.min, fmt.max)
        cell = (spacing(got, fmt) if fmt.is_float else 1.0) * (1.0 if output.rounding in _WHOLE_STEP else 0.5)
        error = error - np.minimum(np.maximum(error, -cell), cell)
    error = error + (got - got)  # NaN, and so no measure, where the output is not finite
    return np.fmax(np.fmax(error / (high - reference), -error / (reference - low)), 0.0)


def _within_one_ulp(limits: Interval, exact: Interval, fmt: Format, got: Array) -> tuple[Interval, Array]:
    """Narrower limits, and by how many ULPs `got` misses the exact function."""
    applies = ((exact.low >= SMALLEST_IN_ULPS) | (exact.high <= -SMALLEST_IN_ULPS)) & ~limits.may_be_inf
    near = exact.widened(spacing(exact.low, fmt), spacing(exact.high, fmt))
    low = np.where(applies, np.maximum(limits.low, near.low), limits.low)
    high = np.where(applies, np.minimum(limits.high, near.high), limits.high)
    closest = np.minimum(np.maximum(got, exact.low), exact.high)
    return Interval(low, high, limits.also_nan), np.where(applies, np.abs(got - closest) / spacing(closest, fmt), 0.0)


def _beyond_one(ratio: Array) -> Array:
    return np.where(ratio > 1, ratio, np.inf)
