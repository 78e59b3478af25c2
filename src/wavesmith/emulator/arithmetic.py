"""What each vector ALU opcode computes, as rows. `vector.py` applies encodings and modifiers to them.

Sources: the pseudo-code of AMD's ISA guides.
"""

import operator
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from wavesmith.emulator import floats
from wavesmith.emulator.machine import VCC, Array, Machine, scramble
from wavesmith.emulator.operands import KINDS, Kind, from_bits, sign_extend, to_bits
from wavesmith.formats import BF16, F16, F32, F64, Format
from wavesmith.targets import Feature


@dataclass(frozen=True)
class Op:
    results: tuple[Kind, ...]
    sources: tuple[Kind, ...]
    compute: Callable[..., Any]
    modal: bool = False  # `compute` takes the machine first
    accumulates: bool = False  # the last source is the destination
    saturates: bool = False  # an integer opcode that honours clamp
    flushes: bool = False  # subnormals are flushed whatever MODE says
    keeps_half: bool | None = None  # on Vega and CDNA1-4; by default, if it has three sources
    reads: int = 0  # the first source is a field of this many bits, picked by op_sel or byte_sel
    writes: int = 0  # so is the result, and the rest of its register is kept


OPS: dict[str, Op] = {}


def define(names: str, signature: str, compute: Callable[..., Any], **traits: Any) -> None:
    """`signature` is "results < sources". Names lack their "v_"."""
    results, sources = (tuple(KINDS[name] for name in side.split()) for side in signature.split("<"))
    OPS.update({f"v_{name}": Op(results, sources, compute, **traits) for name in names.split()})


def _same(kind: str, count: int) -> str:
    return f"{kind} <" + f" {kind}" * count


def identity(x: Array) -> Array:
    return x


# Floats


def _min(machine: Machine, *values: Array) -> Array:
    signals = machine.mode.ieee and machine.target.has(Feature.MODE_IEEE)
    return reduce(lambda a, b: floats.prefer_number(floats.minimum(a, b), a, b, signals), values)


def _max(machine: Machine, *values: Array) -> Array:
    signals = machine.mode.ieee and machine.target.has(Feature.MODE_IEEE)
    return reduce(lambda a, b: floats.prefer_number(floats.maximum(a, b), a, b, signals), values)


def _median(machine: Machine, a: Array, b: Array, c: Array) -> Array:
    middle = floats.maximum(floats.minimum(a, b), floats.minimum(floats.maximum(a, b), c))
    any_nan = np.isnan(middle)
    return np.where(any_nan, _min(machine, a, b, c), middle) if any_nan.any() else middle


def _minimum(*values: Array) -> Array:
    return floats.quiet(reduce(floats.minimum, values))


def _maximum(*values: Array) -> Array:
    return floats.quiet(reduce(floats.maximum, values))


def _fraction(x: Array, fmt: Format) -> Array:
    return np.minimum(x - np.floor(x), 1 - fmt.unit_roundoff)


def _exponent(x: Array) -> Array:
    return np.frexp(x)[1] * np.isfinite(x)


def _class(words: Array, wanted: Array, fmt: Format) -> Array:
    """Bits 0 to 9: signalling and quiet NaN, then -inf, -normal, -subnormal, -0, and their mirror images."""
    magnitude, infinity = words & (1 << fmt.bits - 1) - 1, fmt.encode(np.inf)
    size = (magnitude > 0).astype(np.uint32) + (magnitude >= 1 << fmt.mantissa_bits) + (magnitude == infinity)
    which = np.where(words >> fmt.bits - 1 != 0, 5 - size, 6 + size)
    which = np.where(magnitude > infinity, (magnitude >> fmt.mantissa_bits - 1 & 1).astype(np.uint32), which)
    return wanted >> which & 1 != 0


_RELATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "f": lambda a, b: (a < b) & False,
    "lt": operator.lt,
    "eq": operator.eq,
    "le": operator.le,
    "gt": operator.gt,
    "lg": lambda a, b: (a < b) | (a > b),
    "ge": operator.ge,
    "o": lambda a, b: (a == a) & (b == b),
}
_NEGATIONS = {"f": "t tru", "eq": "neq ne", "o": "u"}


def _define_comparisons(kind: str) -> None:
    for name, relation in _RELATIONS.items():
        define(f"cmp_{name}_{kind}", f"mask < {kind} {kind}", relation)
        for negation in _NEGATIONS.get(name, f"n{name}").split():
            define(f"cmp_{negation}_{kind}", f"mask < {kind} {kind}", lambda a, b, holds=relation: ~holds(a, b))


def _define_floats(fmt: Format, fma: Callable[..., Array], raw: str, integer: str) -> None:
    t = fmt.name
    one, two, three = (_same(t, count) for count in (1, 2, 3))
    define(f"add_{t}", two, operator.add)
    define(f"sub_{t}", two, operator.sub)
    define(f"subrev_{t}", two, lambda a, b: b - a)
    define(f"mul_{t}", two, operator.mul)
    define(f"fma_{t} fmaak_{t} fmamk_{t}", three, fma)
    define(f"fmac_{t}", three, fma, accumulates=True)
    for count, digit in ((2, ""), (3, "3")):
        define(f"min{digit}_{t} min{digit}_num_{t}", _same(t, count), _min, modal=True)
        define(f"max{digit}_{t} max{digit}_num_{t}", _same(t, count), _max, modal=True)
        define(f"minimum{digit}_{t}", _same(t, count), _minimum)
        define(f"maximum{digit}_{t}", _same(t, count), _maximum)
    define(f"med3_{t} med3_num_{t}", three, _median, modal=True)
    define(f"minmax_{t} minmax_num_{t}", three, lambda m, a, b, c: _max(m, _min(m, a, b), c), modal=True)
    define(f"maxmin_{t} maxmin_num_{t}", three, lambda m, a, b, c: _min(m, _max(m, a, b), c), modal=True)
    define(f"minimummaximum_{t}", three, lambda a, b, c: _maximum(_minimum(a, b), c))
    define(f"maximumminimum_{t}", three, lambda a, b, c: _minimum(_maximum(a, b), c))
    for name, rounding in (("rndne", np.rint), ("floor", np.floor), ("ceil", np.ceil), ("trunc", np.trunc)):
        define(f"{name}_{t}", one, rounding)
    define(f"fract_{t}", one, partial(_fraction, fmt=fmt))
    define(f"ldexp_{t}", f"{t} < {t} {integer}", lambda x, n: np.ldexp(x, np.clip(n, -4096, 4096)))
    define(f"frexp_mant_{t}", one, lambda x: np.frexp(x)[0])
    define(f"frexp_exp_{integer}_{t}", f"{integer} < {t}", _exponent)
    define(f"cmp_class_{t}", f"mask < {raw} u32", partial(_class, fmt=fmt))
    define(f"div_fixup_{t}", three, _divide_fixup)
    _define_comparisons(t)


def _divide_fixup(quotient: Array, denominator: Array, numerator: Array) -> Array:
    """Special operands, and quotients out of range, take the result of true division."""
    true = numerator / denominator
    return np.where(np.isfinite(true) & (true != 0), np.copysign(quotient, true), true)


def _divide_scale(value: Array, denominator: Array, numerator: Array, step: int) -> tuple[Array, Array]:
    """Scale one operand or both so that Newton's steps meet no subnormal; the mask says if the quotient moved."""
    info = np.finfo(value.dtype)
    gap = np.frexp(numerator)[1] - np.frexp(denominator)[1]
    huge = gap >= (96 if step == 64 else 768)
    subnormal = np.abs(denominator) < info.tiny
    tiny_inverse, tiny_quotient = np.abs(denominator) > 1 / info.tiny, np.abs(numerator / denominator) < info.tiny
    cases = [
        (huge, (value == denominator) * step),
        (subnormal, step),
        (tiny_inverse & tiny_quotient, (value == denominator) * -step),
        (tiny_inverse, -step),
        (tiny_quotient, (value == numerator) * step),
        (np.abs(numerator) < np.ldexp(info.tiny, info.nmant + (step > 64)), step),
    ]
    shift = reduce(lambda later, case: np.where(case[0], case[1], later), reversed(cases), 0)
    scaled = np.where((numerator == 0) | (denominator == 0), value * np.nan, np.ldexp(value, shift.astype(np.int32)))
    return scaled, huge | (~subnormal & tiny_quotient)


def _divide_fma(machine: Machine, a: Array, b: Array, c: Array) -> Array:
    """Undo `_divide_scale`: a large quotient was scaled down, and a small one up."""
    step = 64 if a.dtype == np.float32 else 128
    shift = (machine.mask(VCC) * np.where(np.abs(c) >= 1, step, -step)).astype(np.int32)
    a, b, c = (x.astype(np.float64) for x in (a, b, c))
    return np.ldexp(floats.fma_f64(a, b, c), shift)


def _legacy_product(a: Array, b: Array) -> Array:
    return np.where((a == 0) | (b == 0), np.float32(0), a * b)


def _legacy_fma(a: Array, b: Array, c: Array) -> Array:
    return np.where((a == 0) | (b == 0), c, floats.fma_f32(a, b, c))


def mad_f32(a: Array, b: Array, c: Array) -> Array:
    return floats.flush(a * b, F32.smallest_normal) + c


def _mad_f16(machine: Machine, a: Array, b: Array, c: Array) -> Array:
    return floats.flush(floats.widen(floats.narrow(a * b, F16), F16, machine.xp), F16.smallest_normal) + c


_define_floats(F16, floats.fma_f16, "h16", "i16")
_define_floats(BF16, floats.fma_odd, "u16", "i16")
_define_floats(F32, floats.fma_f32, "u32", "i32")
_define_floats(F64, floats.fma_f64, "u64", "i32")
define("mul_legacy_f32 mul_dx9_zero_f32", _same("f32", 2), _legacy_product)
define("fma_legacy_f32 fma_dx9_zero_f32", _same("f32", 3), _legacy_fma)
define("fmac_legacy_f32 fmac_dx9_zero_f32", _same("f32", 3), _legacy_fma, accumulates=True)
define("mad_legacy_f32", _same("f32", 3), lambda a, b, c: mad_f32(_legacy_product(a, b), 1, c), flushes=True)
define("mad_f32 madak_f32 madmk_f32", _same("f32", 3), mad_f32, flushes=True)
define("mac_f32", _same("f32", 3), mad_f32, flushes=True, accumulates=True)
define("mad_f16 madak_f16 madmk_f16", _same("f16", 3), _mad_f16, modal=True, flushes=True)
define("mac_f16", _same("f16", 3), _mad_f16, modal=True, flushes=True, accumulates=True)
define("mad_legacy_f16", _same("f16", 3), _mad_f16, modal=True, flushes=True, keeps_half=False)
define("fma_legacy_f16", _same("f16", 3), floats.fma_f16, keeps_half=False)
define("div_scale_f32", "f32 mask < f32 f32 f32", partial(_divide_scale, step=64))
define("div_scale_f64", "f64 mask < f64 f64 f64", partial(_divide_scale, step=128))
define("div_fmas_f32", _same("f32", 3), _divide_fma, modal=True)
define("div_fmas_f64", _same("f64", 3), _divide_fma, modal=True)

# Transcendentals: correctly rounded, then pushed as the machine asks


def _turns(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function((x - np.rint(x)).astype(np.float64) * (2 * np.pi))


def _tanh(x: Array) -> Array:
    size = np.abs(x)
    return np.where(size < 2.0**-10, x, np.where(size >= 8, np.sign(x), np.tanh(x.astype(np.float64))))


TRANSCENDENTALS: dict[str, Callable[[Array], Array]] = {
    "exp": lambda x: np.exp2(x, dtype=np.float64),
    "log": lambda x: np.log2(x, dtype=np.float64),
    "rcp": lambda x: 1 / x,
    "rsq": lambda x: 1 / np.sqrt(x, dtype=np.float64),
    "sqrt": np.sqrt,
    "sin": _turns(np.sin),
    "cos": _turns(np.cos),
    "tanh": _tanh,
}


def _transcendental(machine: Machine, x: Array, name: str, kind: Kind) -> Array:
    assert kind.fmt
    result, push = TRANSCENDENTALS[name](x), machine.push
    ulps: Any = push if isinstance(push, int | str) else push.get(name, 0)
    if ulps == 0:
        return result
    if ulps == "random":
        key = np.uint32(zlib.crc32(f"{name}{machine.seed}".encode()))
        ulps = (scramble(floats.bits(x).astype(np.uint32) ^ key) % 3).view(np.int32) - 1
    words = to_bits(result, kind)
    sign = words & 1 << kind.bits - 1
    magnitude = (words ^ sign).view(np.int64 if kind.bits == 64 else np.int32)
    lowest = 1 if kind.fmt is F16 else 1 << kind.fmt.mantissa_bits
    highest = kind.fmt.encode(1 if name in ("tanh", "sin", "cos") else kind.fmt.max)
    direction = 1 - (sign >> kind.bits - 2).view(magnitude.dtype)
    movable = (magnitude >= lowest) & (magnitude <= highest)
    if name == "tanh":
        movable = movable & (np.abs(x) >= 2.0**-10) & (np.abs(x) < 8)
    move = direction * ulps * (2**29 if kind.bits == 64 else 1)  # the guides promise f64 no more than f32 has
    if name == "rcp" and kind.bits < 64:  # within 1 ULP of the exact value: rounding may have used that up
        excess = np.abs(from_bits(words, kind, machine.xp).astype(np.float64) * x) - 1
        movable = movable & ~(excess * move > 0)
    moved = np.where(movable, np.clip(magnitude + move, lowest, highest), magnitude)
    return from_bits(moved.view(words.dtype) | sign, kind, machine.xp)


for _name in TRANSCENDENTALS:
    for _kind in ("f16", "bf16", "f32", "f64"):
        _flushes = _kind == "f32" and _name not in ("sin", "cos", "tanh")
        _compute = partial(_transcendental, name=_name, kind=KINDS[_kind])
        define(f"{_name}_{_kind}", _same(_kind, 1), _compute, modal=True, flushes=_flushes)
OPS["v_rcp_iflag_f32"] = OPS["v_rcp_f32"]

# Integers


def _define_integers(t: str) -> None:
    two, three = _same(t, 2), _same(t, 3)
    keeps = {"keeps_half": True} if t == "i16" else {}
    define(f"add_{t} add_nc_{t}", two, operator.add, saturates=True, **keeps)
    define(f"sub_{t} sub_nc_{t}", two, operator.sub, saturates=True, **keeps)
    define(f"subrev_{t} subrev_nc_{t}", two, lambda a, b: b - a, saturates=True)
    define(f"mul_lo_{t} mul_{t}", two, operator.mul)
    define(f"mad_{t}", three, lambda a, b, c: a * b + c, saturates=True)
    define(f"mad_legacy_{t}", three, lambda a, b, c: a * b + c, saturates=True, keeps_half=False)
    define(f"min_{t}", two, np.minimum)
    define(f"max_{t}", two, np.maximum)
    define(f"min3_{t}", three, lambda a, b, c: np.minimum(np.minimum(a, b), c))
    define(f"max3_{t}", three, lambda a, b, c: np.maximum(np.maximum(a, b), c))
    define(f"minmax_{t}", three, lambda a, b, c: np.maximum(np.minimum(a, b), c))
    define(f"maxmin_{t}", three, lambda a, b, c: np.minimum(np.maximum(a, b), c))
    define(f"med3_{t}", three, lambda a, b, c: np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c)))
    define(f"add_min_{t}", three, lambda a, b, c: np.minimum(a + b, c))
    define(f"add_max_{t}", three, lambda a, b, c: np.maximum(a + b, c))
    _define_comparisons(t)


def _define_bitwise(bits: int) -> None:
    b, u, i = (f"{letter}{bits}" for letter in "bui")
    amount = "u16" if bits == 16 else "u32"
    define(f"mov_{b}", _same("h16" if bits == 16 else u, 1), identity)
    define(f"not_{b}", _same(u, 1), operator.invert)
    define(f"and_{b}", _same(u, 2), operator.and_)
    define(f"or_{b}", _same(u, 2), operator.or_)
    define(f"xor_{b}", _same(u, 2), operator.xor)
    define(f"xnor_{b}", _same(u, 2), lambda x, y: ~(x ^ y))
    define(f"lshlrev_{b}", f"{u} < {amount} {u}", lambda n, x: x << (n & bits - 1))
    define(f"lshrrev_{b}", f"{u} < {amount} {u}", lambda n, x: x >> (n & bits - 1))
    define(f"ashrrev_{i}", f"{i} < {amount} {i}", lambda n, x: x >> (n & bits - 1).view(np.int32))
    define(f"cndmask_{b}", f"{u} < {u} {u} mask", lambda no, yes, lanes: np.where(lanes, yes, no))


def truth_table(table: int, a: Array, b: Array, c: Array) -> Array:
    rows = [(a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in range(8) if table >> n & 1]
    return reduce(operator.or_, rows, a & 0)


def _carried(total: Array) -> tuple[Array, Array]:
    return total, total >> 32 != 0


def _wide(x: Array) -> Array:
    return x.astype(np.int64)


def _u24(x: Array) -> Array:
    return x & 0xFFFFFF


def _i24(x: Array) -> Array:
    return sign_extend(x.astype(np.uint32), 24).astype(x.dtype)


def _mad_64(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    product = a.astype(c.dtype) * b
    total = product + c
    if c.dtype == np.uint64:
        return total, total < c
    return total, np.where((product < 0) == (c < 0), c < 0, total < 0)


def extract(x: Array, offset: Array, width: Array) -> Array:
    """A bit field of up to the word's size, sign-extended if `x` is signed."""
    size = 8 * x.dtype.itemsize
    spare = (size - np.clip(width, 1, size)).astype(x.dtype)
    return (x >> offset.astype(x.dtype) << spare >> spare) * (width != 0)


def count_ones(x: Array) -> Array:
    if x.dtype.itemsize == 8:
        return count_ones(x.astype(np.uint32)) + count_ones((x >> 32).astype(np.uint32))
    x = x - (x >> 1 & 0x55555555)
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    return (x + (x >> 4) & 0x0F0F0F0F) * np.uint32(0x01010101) >> 24


def leading_zeros(x: Array) -> Array:
    """All ones for 0."""
    size, smeared = 8 * x.dtype.itemsize, x
    for shift in range(size.bit_length() - 1):
        smeared = smeared | smeared >> (1 << shift)
    return np.where(x == 0, np.uint32(0xFFFFFFFF), size - count_ones(smeared))


def leading_signs(x: Array) -> Array:
    return leading_zeros(floats.bits(x ^ x >> 8 * x.dtype.itemsize - 1))


def trailing_zeros(x: Array) -> Array:
    return np.where(x == 0, np.uint32(0xFFFFFFFF), count_ones(~x & x - 1))


def reverse_bits(x: Array) -> Array:
    size = 8 * x.dtype.itemsize
    for shift in (1 << n for n in range(size.bit_length() - 1)):
        low_groups = ((1 << size) - 1) // ((1 << shift) + 1)
        x = (x & low_groups) << shift | x >> shift & low_groups
    return x


def _funnel(high: Array, low: Array, shift: Array) -> Array:
    return low >> shift | high << 1 << 31 - shift


def _permuted_byte(high: Array, low: Array, selector: Array) -> Array:
    if selector.size == 1 and (code := int(selector.item())) < 8:
        return (high if code & 4 else low) >> 8 * (code & 3) & 0xFF
    byte = np.where(selector & 4 != 0, high, low) >> 8 * (selector & 3) & 0xFF
    sign = (np.where(selector & 2 != 0, high, low) >> 15 + 16 * (selector & 1) & 1) * 0xFF
    return np.where(selector < 8, byte, np.where(selector < 12, sign, (selector > 12) * np.uint32(0xFF)))


def _permute(high: Array, low: Array, selectors: Array) -> Array:
    return reduce(operator.or_, (_permuted_byte(high, low, selectors >> n & 0xFF) << n for n in range(0, 32, 8)))


def _count_lower_lanes(machine: Machine, mask: Array, base: Array, first: int) -> Array:
    below = np.clip(machine.xp.arange(machine.lanes)[None] - first, 0, 32)
    return count_ones(mask & ((1 << below) - 1).astype(np.uint32)) + base


def next_random(x: Array) -> Array:
    return x << 1 ^ (x >> 31) * 197


for _kind in ("i16", "u16", "i32", "u32", "i64", "u64"):
    _define_integers(_kind)
for _bits in (16, 32, 64):
    _define_bitwise(_bits)

_U1, _U2, _U3 = (_same("u32", count) for count in (1, 2, 3))
_CARRY_OUT, _CARRY_THROUGH = "u32 mask < u32 u32", "u32 mask < u32 u32 mask"
define("accvgpr_read_b32 accvgpr_write_b32 accvgpr_mov_b32", _U1, identity)
define("add_co_u32", _CARRY_OUT, lambda a, b: _carried(_wide(a) + b), saturates=True)
define("sub_co_u32", _CARRY_OUT, lambda a, b: _carried(_wide(a) - b), saturates=True)
define("subrev_co_u32", _CARRY_OUT, lambda a, b: _carried(_wide(b) - a), saturates=True)
define("addc_u32 addc_co_u32 add_co_ci_u32", _CARRY_THROUGH, lambda a, b, c: _carried(_wide(a) + b + c))
define("subb_u32 subb_co_u32 sub_co_ci_u32", _CARRY_THROUGH, lambda a, b, c: _carried(_wide(a) - b - c))
define("subbrev_u32 subbrev_co_u32 subrev_co_ci_u32", _CARRY_THROUGH, lambda a, b, c: _carried(_wide(b) - a - c))
define("mul_hi_u32", _U2, lambda a, b: a.astype(np.uint64) * b >> 32)
define("mul_hi_i32", _same("i32", 2), lambda a, b: _wide(a) * b >> 32)
define("mul_u32_u24", _U2, lambda a, b: _u24(a) * _u24(b), saturates=True)
define("mul_i32_i24", _same("i32", 2), lambda a, b: _i24(a) * _i24(b), saturates=True)
define("mul_hi_u32_u24", _U2, lambda a, b: _wide(_u24(a)) * _u24(b) >> 32)
define("mul_hi_i32_i24", _same("i32", 2), lambda a, b: _wide(_i24(a)) * _i24(b) >> 32)
define("mad_u32_u24", _U3, lambda a, b, c: _u24(a) * _u24(b) + c, saturates=True)
define("mad_i32_i24", _same("i32", 3), lambda a, b, c: _i24(a) * _i24(b) + c, saturates=True)
define("mad_u32_u16", "u32 < u16 u16 u32", lambda a, b, c: a * b + c, saturates=True)
define("mad_i32_i16", "i32 < i16 i16 i32", lambda a, b, c: a * b + c, saturates=True)
define("mad_u64_u32 mad_co_u64_u32", "u64 mask < u32 u32 u64", _mad_64)
define("mad_i64_i32 mad_co_i64_i32", "i64 mask < i32 i32 i64", _mad_64)
define("mad_nc_u64_u32", "u64 < u32 u32 u64", lambda a, b, c: _mad_64(a, b, c)[0])
define("mad_nc_i64_i32", "i64 < i32 i32 i64", lambda a, b, c: _mad_64(a, b, c)[0])
define("add3_u32", _U3, lambda a, b, c: a + b + c)
define("or3_b32", _U3, lambda a, b, c: a | b | c)
define("xor3_b32", _U3, lambda a, b, c: a ^ b ^ c)
define("and_or_b32", _U3, lambda a, b, c: a & b | c)
define("xad_u32", _U3, lambda a, b, c: (a ^ b) + c)
define("lshl_or_b32", _U3, lambda a, n, c: a << (n & 31) | c)
define("lshl_add_u32", _U3, lambda a, n, c: (a << (n & 31)) + c)
define("lshl_add_u64", "u64 < u64 u32 u64", lambda a, n, c: (a << (n & 7)) + c)
define("add_lshl_u32", _U3, lambda a, b, n: a + b << (n & 31))
define("sad_u32", _U3, lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, saturates=True)
define("bfe_u32", _U3, lambda x, offset, width: extract(x, offset & 31, width & 31))
define("bfe_i32", _same("i32", 3), lambda x, offset, width: extract(x, offset & 31, width & 31))
define("bfi_b32", _U3, lambda mask, ones, zeros: mask & ones | ~mask & zeros)
define("bfm_b32", _U2, lambda width, offset: (np.uint32(1) << (width & 31)) - 1 << (offset & 31))
define("bfrev_b32", _U1, reverse_bits)
define("bcnt_u32_b32", _U2, lambda x, base: count_ones(x) + base)
define("ffbh_u32 clz_i32_u32", _U1, leading_zeros)
define("ffbh_i32 cls_i32", "u32 < i32", leading_signs)
define("ffbl_b32 ctz_i32_b32", _U1, trailing_zeros)
define("alignbit_b32", "u32 < u32 u32 u16", lambda high, low, n: _funnel(high, low, n & 31))
define("alignbyte_b32", "u32 < u32 u32 u16", lambda high, low, n: _funnel(high, low, (n & 3) * 8))
define("perm_b32", _U3, _permute)
define("mbcnt_lo_u32_b32", _U2, partial(_count_lower_lanes, first=0), modal=True)
define("mbcnt_hi_u32_b32", _U2, partial(_count_lower_lanes, first=32), modal=True)
define("prng_b32", _U1, next_random)
