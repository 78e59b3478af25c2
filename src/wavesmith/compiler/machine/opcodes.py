"""What the compiler knows of instructions: when to use each, which encodings it has, and what it costs."""

from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

from wavesmith.formats import F16, F32, I32, Format
from wavesmith.language.graph import Op
from wavesmith.targets import Feature, Target

_FLOAT_STEMS = {
    Op.ADD: "add",
    Op.MUL: "mul",
    Op.FMA: "fma",
    Op.MIN: "min",
    Op.MAX: "max",
    Op.MINIMUM: "minimum",
    Op.MAXIMUM: "maximum",
    Op.MED3: "med3",
    Op.MULZ: "mul_legacy",
    Op.ROUND: "rndne",
    Op.FLOOR: "floor",
    Op.CEIL: "ceil",
    Op.LDEXP: "ldexp",
    Op.MANTISSA: "frexp_mant",
    Op.EXPONENT: "frexp_exp_i32",
    Op.EXP2: "exp",
    Op.LOG2: "log",
    Op.RCP: "rcp",
    Op.RSQRT: "rsq",
    Op.SQRT: "sqrt",
    Op.TANH: "tanh",
}
_INTEGER = {
    Op.MUL: "v_mul_lo_u32",
    Op.MIN: "v_min_i32",
    Op.MAX: "v_max_i32",
    Op.MED3: "v_med3_i32",
    Op.AND: "v_and_b32",
    Op.OR: "v_or_b32",
    Op.XOR: "v_xor_b32",
}
SHIFTS = {Op.SHL: "v_lshlrev_b32", Op.SHR: "v_lshrrev_b32", Op.SAR: "v_ashrrev_i32"}  # the count comes first
PACKED_OPS = {
    F32: (Op.ADD, Op.MUL, Op.FMA),
    F16: (Op.ADD, Op.MUL, Op.FMA, Op.MIN, Op.MAX, Op.MINIMUM, Op.MAXIMUM),
}


def opcode_for(op: Op, fmt: Format, target: Target) -> str:
    """The one-element instruction. On MINIMUM3 chips the NaN-keeping forms take a third operand."""
    if fmt is I32:
        return integer_opcode("add", target) if op is Op.ADD else _INTEGER[op]
    three = "3" if op in (Op.MINIMUM, Op.MAXIMUM) and not target.has(Feature.MINIMUM) else ""
    return f"v_{_FLOAT_STEMS[op]}{three}_{fmt}"


def integer_opcode(stem: str, target: Target) -> str:
    """`add`, `sub` or `subrev`, with no carry out."""
    return f"v_{stem}_nc_u32" if target.has(Feature.WAVE32) else f"v_{stem}_u32"


class Unit(Enum):
    SALU = auto()
    VALU = auto()
    MATRIX = auto()
    SMEM = auto()
    LOAD = auto()
    STORE = auto()
    LDS = auto()
    BARRIER = auto()
    BRANCH = auto()
    END = auto()
    WAIT = auto()
    UNSEEN = auto()  # whatever another compiler puts around our code
    LABEL = auto()
    TEXT = auto()  # a comment or a directive

    __hash__ = object.__hash__  # Enum's own is slow


class Opcode(NamedTuple):
    unit: Unit = Unit.VALU
    slots: int = 1  # the cost model: one slot is one VALU issue
    short: bool = False  # has a 32-bit encoding, which alone takes SDWA, and a literal on chips without VOP3_LITERAL
    swapped: str = ""  # what does the same with its first two sources exchanged
    dual: str = ""  # the halves of a VOPD pair that it can be: "xy" or "y"
    trans: bool = False
    dot: bool = False
    to_fp8: bool = False
    accumulates: bool = False  # reads its destination, without naming it again
    vectors_only: bool = False  # takes no scalar source: the assembler is laxer than the CDNA4 guide
    early_clobber: bool = False  # must not overlap its source


def _rows(stems: str, types: str, commutes: bool = False, **facts: Any) -> Iterator[tuple[str, Opcode]]:
    """A row for each stem in each type. `sub/subrev` names two stems that are each other's swapped form."""
    for group in stems.split():
        for kind in types.split():
            names = [f"v_{stem}_{kind}" for stem in group.split("/")]
            for name, other in zip(names, reversed(names), strict=True):
                yield name, Opcode(swapped=other if commutes or other != name else "", **facts)


_COMPARISONS = "cmp_lt/cmp_gt cmp_le/cmp_ge cmp_nlt/cmp_ngt cmp_nle/cmp_nge cmp_eq cmp_ne cmp_neq cmp_u cmp_o"
_ROWS = dict(
    [
        *_rows("exp log rcp rsq sqrt tanh", "f16 f32 f64", trans=True, slots=4, short=True),
        *_rows("add mul min max sub/subrev", "f32", commutes=True, short=True, dual="xy"),
        *_rows("add mul min max sub/subrev", "f16", commutes=True, short=True),
        *_rows("mul_legacy", "f32", commutes=True, dual="xy"),
        *_rows("fma pk_add pk_mul pk_fma pk_min pk_max", "f16 f32", commutes=True),
        *_rows("pk_minimum pk_maximum pk_minimum3 pk_maximum3", "f16", commutes=True),
        *_rows("fmac", "f32", dual="xy", accumulates=True),
        *_rows("fmaak fmamk", "f32", dual="xy"),
        *_rows("mac", "f32", accumulates=True),
        *_rows("rndne floor ceil", "f16 f32", short=True),
        *_rows("frexp_mant frexp_exp_i32 cvt_f16 cvt_i32", "f32", short=True),
        *_rows(_COMPARISONS, "f16 f32 f64 i32", commutes=True),
        *_rows("mov", "b32", short=True, dual="xy"),
        *_rows("and", "b32", commutes=True, short=True, dual="y"),
        *_rows("or xor", "b32", commutes=True, short=True),
        *_rows("lshlrev", "b32", short=True, dual="y"),
        *_rows("lshrrev", "b32", short=True),
        *_rows("ashrrev", "i32", short=True),
        *_rows("min max", "i32", commutes=True, short=True),
        *_rows("add sub/subrev sub_nc/subrev_nc", "u32", commutes=True, short=True),
        *_rows("add_nc", "u32", commutes=True, short=True, dual="y"),
        *_rows("mul_lo mul_hi", "u32", slots=4),
        *_rows("pk_mad", "i16", commutes=True),
        *_rows("readfirstlane", "b32", vectors_only=True),
        *_rows("cvt_f32", "f16 i32 fp8 bf8 ubyte0 ubyte1 ubyte2 ubyte3", short=True),
        *_rows("cvt_pk_f32", "fp8 bf8", short=True),
        *_rows("cvt_pk_fp8 cvt_pk_bf8 cvt_sr_fp8 cvt_sr_bf8", "f32", to_fp8=True, vectors_only=True),
        *_rows("cvt_scalef32_pk8_fp8 cvt_scalef32_pk8_bf8", "f32", early_clobber=True),
        *_rows("dot2_f32 dot4_i32", "f16 bf16 i8 iu8", dot=True),
        *_rows("dot2c_f32 dot4c_i32", "f16 i8", dot=True, accumulates=True),
    ]
)

# Of every other opcode only the unit matters. The first start that fits decides.
_UNITS = {
    ("v_mfma", "v_wmma"): Unit.MATRIX,
    ("v_",): Unit.VALU,
    ("s_load",): Unit.SMEM,
    ("s_barrier",): Unit.BARRIER,
    ("s_branch", "s_cbranch"): Unit.BRANCH,
    ("s_endpgm",): Unit.END,
    ("s_nop", "s_wait", "s_delay_alu"): Unit.WAIT,
    ("s_",): Unit.SALU,
    ("global_load", "flat_load", "buffer_load"): Unit.LOAD,
    ("global_", "flat_"): Unit.STORE,
    ("ds_",): Unit.LDS,
    ("unseen",): Unit.UNSEEN,
    ("label",): Unit.LABEL,
    ("text",): Unit.TEXT,
}


@cache
def row(opcode: str) -> Opcode:
    if opcode in _ROWS:
        return _ROWS[opcode]
    (unit, *_) = (unit for starts, unit in _UNITS.items() if opcode.startswith(starts))
    return Opcode(unit, slots=int(unit not in (Unit.WAIT, Unit.LABEL, Unit.TEXT)))


def dual_name(opcode: str, target: Target) -> str:
    if opcode in ("v_min_f32", "v_max_f32") and target.has(Feature.MINIMUM):
        opcode = opcode.replace("_f32", "_num_f32")
    return opcode.replace("v_", "v_dual_", 1).replace("legacy", "dx9_zero")
