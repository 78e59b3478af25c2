"""erf, and the two functions that exist for small arguments: expm1 and log1p."""

import math
from functools import cache

import numpy as np

from wavesmith.formats import F16, F32, I32
from wavesmith.language.functions.definition import ACTIVATION, RELATIVE, Array, Site, bound, function, special_function
from wavesmith.language.functions.exponentials import underflow
from wavesmith.language.functions.polynomials import coefficients, horner
from wavesmith.language.functions.steps import LN2, LOG2E, WHOLE, exp2, saturate, times
from wavesmith.language.graph import Node, Op, bitcast, call, convert, fma, node, select

_ERF_FLAT = 4  # from here on, erf is 1 in f32
_ERF_SERIES_END = 0.625  # from here on, 1 − erfc(x) cancels less than one bit


@function(bound=ACTIVATION, relative=RELATIVE, derivative=lambda x: [2 / math.sqrt(math.pi) * call("exp", -(x * x))])
def erf(x: Array) -> Array:
    """The error function"""
    return special_function("erf", x)


@cache
def _log_erfc(count: int) -> tuple[float, ...]:
    """log2(erfc(a)) / a. With 3 or 8 terms it falls for ever, so a need not be limited."""
    erfc = np.vectorize(math.erfc)
    return coefficients(lambda a: np.log2(erfc(a)) / a, 0, _ERF_FLAT, count, lambda a: erfc(a) * (a + 0.01))


@cache
def _erf_series() -> tuple[float, ...]:
    """erf(x) / x − 1 in powers of x²."""
    exact = np.vectorize(lambda t: math.erf(t**0.5) / t**0.5 - 1)
    return coefficients(exact, 0, _ERF_SERIES_END**2, 5, np.ones_like)


def _erf(site: Site, x: Node, size: Node) -> Node:
    value = node(Op.COPYSIGN, 1 - exp2(size * horner(size, _log_erfc(3 if site.fmt is F16 else 8))), x)
    if not site.relative:
        return value
    return select(size < _ERF_SERIES_END, fma(x, horner(x * x, _erf_series()), x), value)


erf.recipe(lambda site, x: _erf(site, x, abs(x)))
erf.recipe(lambda site, x: _erf(site, x, node(Op.MAX, x, -x)))  # packed operations cannot take |x| as a modifier

_OWN_DIGITS = bound("8u·|ref|", lambda size, fmt, x: 8 * size + underflow(fmt))


def _for_f16(x: Node, wide_result: Node) -> Node:
    """The plain formula has digits to spare in f32, until x is so small that it is the result."""
    return select(abs(x) < F16.unit_roundoff, x, convert(wide_result, F16))


@function(bound=_OWN_DIGITS, derivative=lambda x: [call("exp", x)])
def expm1(x: Array) -> Array:
    """e^x − 1"""
    return np.expm1(x)


_EXPM1_LIMITS = (-18, 89)  # the result is -1 below them, and inf above
_LN2_HIGH = math.floor(LN2 * 2**24) / 2**24  # rounded down, so that both parts leave a zero its sign


@cache
def _expm1_tail() -> tuple[float, ...]:
    """(e^r − 1 − r) / r²"""
    return coefficients(lambda r: (np.expm1(r) - r) / r**2, -LN2 / 2, LN2 / 2, 5, lambda r: r**2 / np.abs(np.expm1(r)))


@expm1.recipe
def _expm1(site: Site, x: Node) -> Node:
    """2^k·(e^r − 1) + (2^k − 1), for x = k·ln 2 + r. It is found at half its size, since k reaches 128."""
    if site.fmt is F16:
        return _for_f16(x, exp2(convert(x, F32) * LOG2E) - 1)
    held = node(Op.MIN, node(Op.MAX, x, _EXPM1_LIMITS[0]), _EXPM1_LIMITS[1])
    exponent = fma(held, LOG2E, WHOLE + F32.bias - 1)  # its last bits are the exponent field of 2^(k − 1)
    k = exponent - (WHOLE + F32.bias - 1)
    r = fma(k, _LN2_HIGH - LN2, fma(k, -_LN2_HIGH, held))
    half = bitcast(node(Op.SHL, bitcast(exponent, I32), F32.mantissa_bits), F32)
    value = fma(r * half, horner(r, (1, *_expm1_tail())), -(0.5 - half))
    value = value + value  # a product could be fused or folded, and so lose its overflow
    # Choosing x keeps a NaN, and the last bit of a subnormal.
    return select(abs(x) > F32.unit_roundoff, value, x) if site.precision.keeps_specials else value


@function(
    bound=_OWN_DIGITS,
    derivative=lambda x: [call("divide", 1, x + 1)],
    steepness=lambda x: [1 / (1 + x.span.low) if x.span.low > -1 else math.inf],
    turning_points=lambda: (-1.0,),
)
def log1p(x: Array) -> Array:
    """log(1 + x)"""
    return np.log1p(x)


@log1p.recipe
def _log1p(site: Site, x: Node) -> Node:
    """log(s) + lost/s, where s is 1 + x rounded. The second term counts only near s = 1, where 2 − s is 1/s."""
    if site.fmt is F16:
        return _for_f16(x, node(Op.LOG2, convert(x, F32) + 1) * LN2)
    total = x + 1
    lost, weight = x - (total - 1), saturate(site, 2 - total)
    correction = times(site, lost, weight) if site.spans[0].high == math.inf else lost * weight
    return node(Op.COPYSIGN, fma(node(Op.LOG2, total), LN2, correction), x)
