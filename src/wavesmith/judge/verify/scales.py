"""Judge a quantiser's scales and codes, and an absolute maximum. The rules are written here apart from the compiler's.

A scale must be that of some acceptable maximum, and each code that of some acceptable value under the scale that the
kernel gave. Values have at least two axes, and all their arrays have one shape.
"""

import math
from collections.abc import Iterator

import numpy as np

from wavesmith.formats import E2M1, E4M3FN, F32, Format
from wavesmith.judge.verify.complaints import outside, wrong
from wavesmith.judge.verify.intervals import Interval
from wavesmith.judge.verify.products import unpacked_fp4
from wavesmith.judge.verify.rounding import nearest, to_grid
from wavesmith.language.precision import ACCURATE
from wavesmith.language.program import Program
from wavesmith.language.quantize import Quantizer
from wavesmith.language.shapes import Extent, Shape

_NAN_BYTE = 255
_DIVISION_ERROR = 3 * F32.unit_roundoff  # a reciprocal within 1 ULP, and a rounded product


def wrong_amax(value: Interval, got: np.ndarray) -> list[str]:
    one_row = Interval(*(part.reshape(1, -1) for part in value))
    largest = _largest(one_row, Extent(1, 0)).mapped(_as_f32)
    return outside("the absolute maximum", got.astype(np.float64).reshape(1), Interval(*(each[0] for each in largest)))


def wrong_quantized(
    program: Program, quantizer: Quantizer, value: Interval, codes: np.ndarray, scales: np.ndarray
) -> Iterator[str]:
    output, shape, limit = program.outputs[0], value.low.shape, quantizer.limit
    fmt, largest = output.fmt, _largest(value, quantizer.extent).mapped(_as_f32)
    is_power, divides = quantizer.up or quantizer.name == "mx", program.precision == ACCURATE
    scales = scales.reshape(largest.low.shape)
    if quantizer.name == "mx":
        byte = scales.view(np.uint8).astype(np.float64)
        limits = largest.mapped(lambda end: _exponent_byte(end, limit, quantizer.up))
        right = ((byte >= limits.low) & (byte <= limits.high)) | ((byte == _NAN_BYTE) & largest.also_nan)
        yield from wrong("the scales' bytes", byte, limits, right)
        scale = np.where(byte == _NAN_BYTE, np.nan, np.exp2(byte - F32.bias))
    else:
        scale = scales.astype(np.float64)
        yield from outside("the scales", scale, _scales(quantizer, largest, divides))
        if quantizer.up:
            is_whole = (np.frexp(scale)[0] == 0.5) | ~np.isfinite(scale)
            yield from ["the scales: some are not powers of two"] * (not is_whole.all())

    scale, error = _spread(scale, quantizer.extent, shape), 0.0 if is_power or divides else _DIVISION_ERROR
    low, high = (_as_f32(_as_f32(end) / scale) if divides else end / scale for end in value[:2])
    down, up = (np.floor, np.ceil) if output.stochastic else (np.rint, np.rint)
    low, high, _ = Interval(low, high).scaled(error)
    least, most = _code(low, fmt, limit, down), _code(high, fmt, limit, up)
    got = (unpacked_fp4(codes) if fmt is E2M1 else codes)[..., : shape[-1]].astype(np.float64).reshape(shape)
    yield from outside("the codes", got, Interval(least, most).freed(~np.isfinite(scale) | value.may_be_inf))


def unproved_codes(quantizer: Quantizer, value: Interval, unproved: np.ndarray) -> int:
    """One value that is unproved, or not finite, leaves all that share its scale so."""
    doubt = unproved | value.may_be_nan | value.may_be_inf
    return int(_spread(_most(doubt, quantizer.extent), quantizer.extent, doubt.shape).sum())


def _scales(quantizer: Quantizer, largest: Interval, divides: bool) -> Interval:
    limit = quantizer.limit
    if quantizer.name == "nvfp4":
        held = largest.mapped(lambda end: np.clip(_as_f32(end / limit), E4M3FN.decode(1), E4M3FN.max))
        is_nan = np.isinf(largest.low)
        low, high = (np.where(is_nan, np.nan, to_grid(end, E4M3FN)) for end in held[:2])
        return Interval(low, high, largest.also_nan | largest.may_be_inf)
    if quantizer.up:
        return largest.mapped(lambda end: np.where(np.isfinite(end), _least_power(end, limit), end))
    ratio = largest.mapped(lambda end: end / limit if divides else end * F32.round(1 / limit))
    return ratio.mapped(lambda end: np.maximum(_as_f32(end), F32.smallest_normal))


def _least_power(amax: np.ndarray, limit: float) -> np.ndarray:
    return np.exp2(np.maximum(_exponent_byte(amax, limit, up=True), 1) - F32.bias)


def _exponent_byte(amax: np.ndarray, limit: float, up: bool) -> np.ndarray:
    """OCP's rule is the maximum's binade, less that of the largest code. `up` adds one where that would clip."""
    (fraction, exponent), (own_fraction, own_exponent) = np.frexp(amax), math.frexp(limit)
    exponent = exponent - own_exponent + (up & (fraction > own_fraction))
    most = 2 * F32.bias - (limit < 4)  # its inverse must be a normal number
    return np.where(np.isfinite(amax), np.where(amax == 0, 0, np.clip(exponent + F32.bias, 0, most)), _NAN_BYTE)


def _largest(value: Interval, extent: Extent) -> Interval:
    """NaN wins, and the maximum of nothing is 0."""
    parts = np.maximum(value.low, -value.high), value.magnitude, value.also_nan
    return Interval(*(_most(part, extent) for part in parts))


def _most(array: np.ndarray, extent: Extent) -> np.ndarray:
    *batches, m, n = array.shape
    height, width = extent.rows, extent.columns or n
    down, across = -(-m // height), -(-n // width) if extent.columns else 1
    padded = np.pad(array, [*[(0, 0)] * len(batches), (0, down * height - m), (0, across * width - n)])
    return padded.reshape(*batches, down, height, across, width).max(axis=(-3, -1), initial=0)


def _spread(shared: np.ndarray, extent: Extent, shape: Shape) -> np.ndarray:
    """Each element's own."""
    m, n = shape[-2:]
    return shared.repeat(extent.rows, -2).repeat(extent.columns or n, -1)[..., :m, :n]


def _code(scaled: np.ndarray, fmt: Format, limit: float, direction: np.ufunc) -> np.ndarray:
    rounded = to_grid(scaled, fmt, direction) if fmt.is_float else np.rint(scaled)
    return np.clip(rounded, fmt.min if limit == fmt.max else -limit, limit)


def _as_f32(value: np.ndarray) -> np.ndarray:
    return nearest(value, F32)
