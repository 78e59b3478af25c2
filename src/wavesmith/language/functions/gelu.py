"""gelu in its tanh form, which is x·sigmoid(u) for a cubic u, and in its exact form, x·Φ(x)."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from wavesmith.formats import F16, F32
from wavesmith.language.functions.definition import (
    ABSOLUTE,
    ACTIVATION,
    RELATIVE,
    Array,
    Site,
    function,
    relative_bound,
    special_function,
)
from wavesmith.language.functions.gated import gated_slope
from wavesmith.language.functions.piecewise import greatest
from wavesmith.language.functions.polynomials import coefficients, horner, stationary_point
from wavesmith.language.functions.sigmoids import dsigmoid, logistic_of, logistic_of_factors, sigmoid
from wavesmith.language.functions.steps import (
    LN2,
    LOG2E,
    Pair,
    exact_product,
    exp2,
    exp2_factors,
    gate,
    rcp,
    refined_quotient,
    saturate,
    scale_pair,
    split,
)
from wavesmith.language.graph import Node, Op, call, fma, node, select

# u = _LINEAR·x + _CUBIC·x³
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_DENSITY = 1 / math.sqrt(2 * math.pi)  # of the normal distribution, at 0
_FLAT = 15  # beyond ±this, both gates are exactly 0 or 1 in f32


def _factors(x: Node) -> Pair:
    """Two factors of -u·log2(e). Each operation takes one constant, which packed and dual-issue forms need."""
    return fma(x, x, _LINEAR / _CUBIC), x * (_CUBIC * -LOG2E)


def _cubic(x: Array) -> Array:
    return x * (_CUBIC * x * x + _LINEAR)


def _cubic_tail(x: Array) -> Array:
    """In unit roundoffs, what the gate loses below 0 to the roundings in its cubic."""
    return 5 * np.maximum(-_cubic(x), 0)


def _dgelu_derivative(x: Node) -> list[Node]:
    x = call("clamp", x, -_FLAT, _FLAT)
    square = x * x
    u, slope = x * (_CUBIC * square + _LINEAR), 3 * _CUBIC * square + _LINEAR
    bell = call("dsigmoid", u)
    return [bell * (12 * _CUBIC * square + 2 * _LINEAR) - bell * slope * slope * x * call("tanh", 0.5 * u)]


@cache
def _gelu_steepest() -> float:
    def bend(x: float) -> float:
        u, slope = _LINEAR * x + _CUBIC * x**3, _LINEAR + 3 * _CUBIC * x**2
        return 12 * _CUBIC * x**2 + 2 * _LINEAR - slope**2 * x * math.tanh(u / 2)

    return stationary_point(bend, 1, 2)


@function(
    bound=ABSOLUTE,
    relative=relative_bound(
        "(16 + 8·max(-x, 0) + 0.36·max(-x, 0)³)u·(|ref| + gelu(x)/x)",
        _cubic_tail,
        lambda x: sigmoid.reference(_cubic(x)),
    ),
    derivative=_dgelu_derivative,
    turning_points=lambda: (-_gelu_steepest(), _gelu_steepest()),
)
def dgelu(x: Array) -> Array:
    """The derivative of gelu"""
    x = np.minimum(np.maximum(x, -100), 100)
    square = x * x
    u = x * (_CUBIC * square + _LINEAR)
    return sigmoid.reference(u) + x * (3 * _CUBIC * square + _LINEAR) * dsigmoid.reference(u)


@dgelu.recipe
def _dgelu(site: Site, x: Node) -> Node:
    """x·u' is 3u − 2·_LINEAR·x, so it costs one more fma."""
    quadratic, linear = _factors(x)
    power = quadratic * linear
    return gated_slope(site, power, fma(linear, -2 / 3 * _LINEAR / _CUBIC, power), -3 * LN2)


@dgelu.recipe
def _dgelu_of_finite(site: Site, x: Node) -> Node | None:
    """The gate's own slope is below 1, so a clamp there costs nothing and removes the NaN of an overflow."""
    if site.precision.keeps_specials or site.fmt is not F32:
        return None
    quadratic, linear = _factors(x)
    grown = exp2(quadratic * linear)
    share = rcp(grown + 1)
    slope = saturate(site, (grown * share) * (share * fma(quadratic, 3 * _CUBIC, -2 * _LINEAR)))
    return fma(slope, x, share)


@cache
def _lowest(slope: Callable[[Array], Array]) -> float:
    return stationary_point(slope, -1, -0.5)


@function(
    bound=ACTIVATION,
    relative=relative_bound("(16 + 8·max(-x, 0) + 0.36·max(-x, 0)³)u·|ref|", _cubic_tail),
    derivative=lambda x: [call("dgelu", x)],
    turning_points=lambda: (_lowest(dgelu.reference),),
)
def gelu(x: Array) -> Array:
    """x/2·(1 + tanh(√(2/π)·(x + 0.044715x³))), as in hipBLASLt and cuBLASLt"""
    return np.maximum(x, -1e300) / (1 + np.exp(x * (-_CUBIC * x * x - _LINEAR)))


@gelu.recipe
def _gelu(site: Site, x: Node) -> Node:
    if not site.accurate:
        quadratic, linear = _factors(x)
        return gate(site, x, logistic_of(quadratic * linear))
    cubic_high, cubic_low = split(_CUBIC * -LOG2E)
    linear_high = round(_LINEAR * -LOG2E * 2**20) / 2**20  # so coarse that linear_high − slope is exact
    square, square_low = exact_product(x, x)
    slope = fma(square, cubic_high, linear_high)
    slope_low = fma(square_low, cubic_high, fma(square, cubic_high, linear_high - slope))
    slope_low = fma(square, cubic_low, slope_low) + (_LINEAR * -LOG2E - linear_high)
    power, power_low = exact_product(x, slope)
    return gate(site, x, logistic_of_factors(exp2_factors(site, (power, fma(x, slope_low, power_low)))))


def _normal_cdf(x: Array) -> Array:
    return 0.5 * special_function("erfc", x * -math.sqrt(0.5))


def _tail(a: Array) -> Array:
    """Φ(-a) for the few values that coefficients need, without the wait for SciPy."""
    return 0.5 * np.vectorize(math.erfc)(a * math.sqrt(0.5))


def _dgelu_erf_derivative(x: Node) -> list[Node]:
    x = call("clamp", x, -_FLAT, _FLAT)
    return [_DENSITY * (2 - x * x) * call("exp", -0.5 * (x * x))]


@function(
    bound=ABSOLUTE,
    relative=relative_bound(
        "(16 + 1.5·max(-x, 0)²)u·(|ref| + Φ(x))", lambda x: 1.5 * np.minimum(x, 0) ** 2, _normal_cdf
    ),
    derivative=_dgelu_erf_derivative,
    turning_points=lambda: (-math.sqrt(2), math.sqrt(2)),
    public=False,
)
def dgelu_erf(x: Array) -> Array:
    """The derivative of gelu_erf"""
    x = np.minimum(np.maximum(x, -100), 100)
    return _normal_cdf(x) + _DENSITY * x * np.exp(-0.5 * x * x)


@function(
    bound=ACTIVATION,
    relative=RELATIVE,
    derivative=lambda x: [call("dgelu_erf", x)],
    turning_points=lambda: (_lowest(dgelu_erf.reference),),
)
def gelu_erf(x: Array) -> Array:
    """x·Φ(x), where Φ is the normal distribution function: PyTorch's default gelu"""
    return np.maximum(x, -1e300) * _normal_cdf(x)


@cache
def _log_tail(count: int, end: float, *, times_a: bool, relative: float = 0) -> tuple[float, ...]:
    """log2 Φ(-a) on [0, end], for a small error in Φ(-a) or a·Φ(-a). `relative` is the weight that never fades."""
    return coefficients(
        lambda a: np.log2(_tail(a)), 0, end, count, lambda a: _tail(a) * (a + 0.01 if times_a else 1) + relative
    )


@gelu_erf.recipe
def _gelu_erf(site: Site, x: Node) -> Node:
    """max(x, 0) − a·Φ(-a), with a = |x|. The logarithm of Φ(-a) is nearly a parabola."""
    a = node(Op.MIN, abs(x), _FLAT)
    if site.accurate or site.magnified:
        return greatest(site, x, 0) - _accurate_dip(site, a)
    if site.fmt is F16:
        terms = _log_tail(3, 4, times_a=True)
    elif site.relative:
        terms = _log_tail(11, 12, times_a=True, relative=2e-4)
    else:
        terms = _log_tail(7, 7, times_a=True, relative=1e-7)
    return fma(-a, exp2(horner(a, terms)), greatest(site, x, 0))


_KNEE = 3.0  # a / (a + _KNEE) maps the tail into [0, 1)


@cache
def _mills_terms() -> tuple[float, ...]:
    """a·Φ(-a)·e^(a²/2) / w in powers of 1 − w, for w = a / (a + _KNEE)."""

    def exact(rest: Array) -> Array:
        a = _KNEE / rest - _KNEE
        return (a + _KNEE) * _tail(a) * np.exp(a * a / 2)

    return coefficients(exact, _KNEE / (12 + _KNEE), 1, 10, lambda rest: 1 / exact(rest))


def _accurate_dip(site: Site, a: Node) -> Node:
    """a·Φ(-a). w comes last: rounded before the subtraction, its product could be all of a subnormal a."""
    rough, factor = exp2_factors(site, scale_pair(exact_product(a, a), -LOG2E / 2))
    w = refined_quotient(a, a + _KNEE)
    return w * (rough * (factor * horner(1 - w, _mills_terms())))


@dgelu_erf.recipe
def _dgelu_erf(site: Site, x: Node) -> Node | None:
    if site.fmt is not F32:
        return None
    a = node(Op.MIN, abs(x), _FLAT)
    bell = exp2((x * x) * (-LOG2E / 2))  # it carries a NaN
    if site.magnified:
        inverse = rcp(a + _KNEE)
        below = bell * fma(horner(fma(-a, inverse, 1), _mills_terms()), inverse, a * -_DENSITY)
    else:
        below = fma(a * -_DENSITY, bell, exp2(horner(a, _log_tail(9, 7, times_a=False, relative=1e-7))))
    return select(x > 0, 1 - below, below)
