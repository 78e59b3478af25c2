"""Rewrite the primitives that PTX lacks, or has less accurately than the graph promises, in those that it has."""

import math
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from wavesmith.formats import F16, F32, F64, I32, Format
from wavesmith.language.functions.polynomials import horner
from wavesmith.language.graph import (
    TRANSCENDENTALS,
    Node,
    Op,
    Value,
    bitcast,
    compare,
    const,
    convert,
    fma,
    leaf,
    node,
    rebuild,
    select,
)

# What stochastic rounding draws on. No name of the language has a space.
SEED = leaf(Op.SCALAR, "the seed", I32)
INDEX = leaf(Op.INPUT, "the index", I32)


def expand(roots: Iterable[Node]) -> tuple[Node, ...]:
    return rebuild(roots, lambda _, value: _expanded(value))


def _expanded(value: Node) -> Node:
    if value.op in TRANSCENDENTALS and value.fmt is F16:  # ex2.approx.f16 errs by more than 1 ULP; the rest are absent
        return convert(_expanded(node(value.op, convert(value.args[0], F32))), F16)
    if value.op is Op.CONVERT and value.args[0].fmt is F64 and value.fmt is I32:  # cvt gives -2^31 for an f64 NaN
        return select(compare("unordered", value.args[0], value.args[0]), const(0, I32), value)
    if value.op is Op.CLAMP01 and value.fmt is F64:
        return _clamp(value.args[0], 0, 1)
    return _EXPANSIONS[value.op](*value.args) if value.op in _EXPANSIONS else value


def _clamp(x: Node, low: Value, high: Value) -> Node:
    return node(Op.MIN, node(Op.MAX, x, low), high)


def _median(*operands: Node) -> Node:
    x, a, b = sorted(operands, key=lambda operand: operand.uniform)  # uniform limits are ordered once
    if a.op is Op.CONST and b.op is Op.CONST:
        return _clamp(x, *sorted((a.attr, b.attr)))
    return _clamp(x, node(Op.MIN, a, b), node(Op.MAX, a, b))


def _exponent_shift(fmt: Format) -> int:
    """Where the exponent lies in what BITCAST gives, which here for an f64 is its high word."""
    return fmt.mantissa_bits % 32


def _ldexp(x: Node, power: Node) -> Node:
    """Three normal factors span a format's range. The largest step comes last, so only one product rounds."""
    fmt, steps = x.fmt, []
    for _ in range(3):
        steps.append(_clamp(power, 1 - fmt.bias, fmt.bias))
        power = power - steps[-1]
    for step in reversed(steps):
        x = x * bitcast(node(Op.SHL, step + fmt.bias, _exponent_shift(fmt)), fmt)
    return x


def _exponent(x: Node) -> Node:
    fmt, size = x.fmt, abs(x)
    tiny, lift = size < fmt.smallest_normal, fmt.mantissa_bits  # times 2 ** lift, every subnormal is normal
    field = node(Op.SHR, bitcast(select(tiny, size * 2.0**lift, size), I32), _exponent_shift(fmt))
    ordinary = size < size + size  # not 0, inf or NaN
    return select(ordinary, field - select(tiny, const(fmt.bias - 1 + lift, I32), fmt.bias - 1), 0)


@cache
def _log2_remainder() -> list[float]:
    """P, the constant first, with log2(1 + f) ≈ f·(log2(e) + f·P(f)) for 1 + f in [√½, √2]."""
    fit = np.polynomial.Chebyshev.interpolate(
        lambda f: (np.log1p(f) / f - 1) / f * math.log2(math.e), 8, [math.sqrt(0.5) - 1, math.sqrt(2) - 1]
    )
    return [F32.round(each) for each in fit.convert(kind=np.polynomial.Polynomial).coef.astype(np.float64)]


def _log2(x: Node) -> Node:
    """lg2.approx bounds only its absolute error near 1, so it is kept for 0, inf, NaN and negative numbers."""
    bits = bitcast(x, I32)
    exponent = node(Op.SAR, bits - F32.encode(math.sqrt(0.5)), F32.mantissa_bits)
    f = bitcast(bits - node(Op.SHL, exponent, F32.mantissa_bits), F32) - 1
    slope = F32.round(math.log2(math.e))
    remainder = horner(f, [math.log2(math.e) - slope, *_log2_remainder()])
    precise = fma(f, slope, f * remainder) + convert(exponent, F32)
    special = node(Op.LOG2, x)
    return select(abs(special) < math.inf, precise, special)


def _mix(bits: Node) -> Node:
    """MurmurHash3's finaliser: a bijection in which each input bit flips about half of the output's."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = node(Op.XOR, bits, node(Op.SHR, bits, shift)) * factor
    return node(Op.XOR, bits, node(Op.SHR, bits, 16))


def _random() -> Node:
    golden_ratio = int((math.sqrt(5) - 1) * 2**31)
    return _mix(node(Op.XOR, INDEX * golden_ratio, _mix(SEED + golden_ratio)))


_EXPANSIONS: dict[Op, Callable[..., Node]] = {
    Op.MED3: _median,
    Op.LDEXP: _ldexp,
    Op.MANTISSA: lambda x: _ldexp(x, -_exponent(x)),
    Op.EXPONENT: _exponent,
    Op.LOG2: _log2,
    Op.RANDOM: _random,
}
