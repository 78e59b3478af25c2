"""Computed scales, as programs: one from a group's absolute maximum to its scale, one from a value to its code."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import NamedTuple

from wavesmith.errors import Error, choose, excerpt
from wavesmith.formats import E2M1, E4M3FN, F32, I8, I32, U8, Format
from wavesmith.language.functions.definition import Span
from wavesmith.language.graph import Node, Op, bitcast, call, const, fma, leaf, node, select
from wavesmith.language.precision import ACCURATE, FAST, STANDARD, Precision
from wavesmith.language.product import SCALINGS, Scaling
from wavesmith.language.program import Output, Program
from wavesmith.language.shapes import ROW, Extent
from wavesmith.language.tensors import Tensor

QUANTIZERS = {"token": Scaling("token", ROW, F32), **SCALINGS}
_NAN_BYTE = 255
_AMAX = leaf(Op.INPUT, "amax", F32)


class Quantizing(NamedTuple):
    """What a user asks of a quantiser, before the codes' format is known."""

    name: str
    up: bool = False  # a scale is the least power of two that clips nothing
    by_columns: bool = False
    limit: float | None = None  # the largest code, if not the format's

    @property
    def default_format(self) -> str:
        return "fp4" if self.name == "nvfp4" else "fp8"


@dataclass(frozen=True)
class Largest:
    """The absolute maximum of a value, as f32, over each extent. NaN wins, and that of no elements is 0."""

    value: Node
    extent: Extent


@dataclass(frozen=True)
class Quantizer:
    """The first result as codes and scales: a reduction, and two expressions over it."""

    asked: Quantizing
    limit: float  # the largest code
    largest: Largest
    scale: Program  # from that to the scale to store, and a factor
    code: Program  # from a value and its factor to the code
    scales: Tensor

    @property
    def name(self) -> str:
        return self.asked.name

    @property
    def up(self) -> bool:
        return self.asked.up

    @property
    def extent(self) -> Extent:
        return self.largest.extent


def read_quantizing(
    quantize: object, scale_rounding: object = None, scale_layout: object = "rows", limit: object = None
) -> Quantizing | None:
    up = scale_rounding is not None and bool(choose("scale_rounding", scale_rounding, ("up",)))
    by_columns = scale_layout is not None and choose("scale_layout", scale_layout, ("rows", "columns")) == "columns"
    largest = None if limit is None else _checked_limit(limit)
    if quantize is None:
        for option, is_given in (("scale_rounding", up), ("scale_layout", by_columns), ("limit", limit is not None)):
            if is_given:
                raise Error(f"{option} belongs to a quantiser; add one, as in quantize='group'")
        return None
    name = choose("quantize", quantize, tuple(QUANTIZERS))
    if up and name == "nvfp4":
        raise Error("scale_rounding='up' makes powers of two, and nvfp4's scales are e4m3fn; use quantize='mx'")
    return Quantizing(name, up, by_columns, largest)


def _checked_limit(limit: object) -> float:
    with suppress(OverflowError):
        if isinstance(limit, Real) and not isinstance(limit, bool) and 0 < float(limit) < math.inf:
            return float(limit)
    raise Error(f"limit is the largest code, such as 224; got {excerpt(limit)}")


def make_quantizer(asked: Quantizing, output: Output, precision: Precision) -> Quantizer:
    name, fmt, scaling = asked.name, output.fmt, QUANTIZERS[asked.name]
    if not scaling.takes(fmt):
        kinds = [text for text, each in (("an 8-bit float", E4M3FN), ("fp4", E2M1), ("i8", I8)) if scaling.takes(each)]
        way_out = f"name one in `out`, as in out={asked.default_format!r}"
        raise Error(f"quantize={name!r} gives {' or '.join(kinds)}, not {fmt}; {way_out}")
    limit = asked.limit or fmt.max
    if not (1 <= limit <= fmt.max and fmt.round(limit) == limit):
        nearest = fmt.round(min(max(limit, 1), fmt.max))
        raise Error(f"limit is the largest code, so a value of {fmt} from 1 up, such as {nearest:g}; got {limit:g}")
    is_power = asked.up or name == "mx"
    divides = precision == ACCURATE and not is_power  # a product with a power of two is exact already
    if name == "nvfp4":
        scale = _narrow_program(limit, divides)
    elif is_power:
        scale = _power_program(fmt, limit, asked.up, as_byte=name == "mx")
    else:
        scale = _divisor_program(fmt, limit, divides)
    # A quotient's last place may lift a code past the limit, but rounding to nearest brings it back.
    clips = not asked.up and (name in ("mx", "nvfp4") or output.stochastic)
    code = _code_program(fmt, limit, output.rounding, divides, clips)
    scales = Tensor("scales", scaling.fmt, scaling.extent, scaling.label, by_columns=asked.by_columns)
    return Quantizer(asked, limit, Largest(output.value, scaling.extent), scale, code, scales)


def _divisor_program(fmt: Format, limit: float, divides: bool) -> Program:
    """Gives the f32 scale to store, and the factor that takes the group's values to codes.

    With `divides`, quotients are correctly rounded, and the factor is the scale itself.
    """
    ratio = call("divide", _AMAX, limit) if divides else _AMAX * (1 / limit)
    scale = node(Op.MAXIMUM, ratio, F32.smallest_normal)
    outputs = Output(scale, F32), Output(scale if divides else node(Op.RCP, scale), F32)
    return Program(f"the scale of {fmt}", (_AMAX,), (), outputs, F32, ACCURATE if divides else STANDARD)


def _power_program(fmt: Format, limit: float, up: bool, as_byte: bool) -> Program:
    """The same for a scale that is a power of two. MX stores it as its biased exponent."""
    bits, fraction = bitcast(abs(_AMAX), I32), (1 << F32.mantissa_bits) - 1
    if up:  # the exponent grows by one where the significand is above the limit's
        bits += fraction - (F32.encode(limit) & fraction)
    exponent = node(Op.SHR, bits, F32.mantissa_bits)
    byte = node(Op.MAX, exponent - math.floor(math.log2(limit)), 0 if as_byte else 1)
    if limit < 4:  # or the factor would not be a normal number
        byte = node(Op.MIN, byte, 2 * F32.bias - 1)
    factor = bitcast(node(Op.SHL, 2 * F32.bias - byte, F32.mantissa_bits), F32)
    finite = math.inf > _AMAX
    power = bitcast(node(Op.SHL, byte, F32.mantissa_bits), F32)
    scale = select(finite, byte, _NAN_BYTE) if as_byte else select(finite, power, _AMAX)
    outputs = Output(scale, scale.fmt), Output(select(finite, factor, math.nan), F32)
    return Program(f"the {'mx ' * as_byte}scale of {fmt}", (_AMAX,), (), outputs, F32, STANDARD)


def _narrow_program(limit: float, divides: bool) -> Program:
    """The same for NVFP4. Its scale is an e4m3fn, never 0, and the codes are found from it as it is stored."""
    ratio = call("divide", _AMAX, limit)
    ratio = node(Op.MIN, node(Op.MAX, ratio, E4M3FN.decode(1)), E4M3FN.max)
    # A sum with `whole` has e4m3fn's step as its last place.
    power = bitcast(node(Op.AND, bitcast(node(Op.MAX, ratio, E4M3FN.smallest_normal), I32), 0x7F800000), F32)
    whole = power * 2.0 ** (F32.mantissa_bits - E4M3FN.mantissa_bits)
    scale = select(math.inf > _AMAX, (ratio + whole) - whole, math.nan)
    outputs = Output(scale, E4M3FN), Output(scale if divides else node(Op.RCP, scale), F32)
    return Program("the nvfp4 scale", (_AMAX,), (), outputs, F32, ACCURATE)


def _code_program(fmt: Format, limit: float, rounding: str, divides: bool, clips: bool) -> Program:
    """A group that holds inf or NaN has no finite scale, so the pack need not watch for them."""
    value, factor = (leaf(Op.INPUT, name, F32) for name in ("value", "factor"))
    scaled = call("divide", value, factor) if divides else value * factor
    if fmt is E2M1:
        output = Output(_e2m1_code(scaled, fmt.encode(limit)), U8)
    elif not clips:
        output = Output(node(Op.ASSUME, scaled, attr=Span(-limit, limit, nan=False)), fmt, rounding)
    else:
        scaled = node(Op.ASSUME, scaled, attr=Span(-F32.max, F32.max, nan=False))
        output = Output(scaled if limit == fmt.max else call("clamp", scaled, -limit, limit), fmt, rounding)
    text, precision = ("value / factor", ACCURATE) if divides else ("value * factor", FAST)
    return Program(text, (value, factor), (), (output,), F32, precision, "none" if fmt is E2M1 else "both")


def _e2m1_code(value: Node, largest: int) -> Node:
    """The steps are 1/2, 1 and 2, so the code is the least of three roundings and the largest code.

    Each sum is so large that it rounds to a whole number, and leaves that in its last bits.
    """
    size, whole = abs(value), 2.0**F32.mantissa_bits
    codes = [fma(size, 2, whole), size + (whole + 2), fma(size, 0.5, whole + 4), const(whole + largest, F32)]
    least = bitcast(reduce(lambda a, b: node(Op.MIN, a, b), codes), I32)
    return node(Op.OR, least, node(Op.AND, node(Op.SHR, bitcast(value, I32), 28), 8))
