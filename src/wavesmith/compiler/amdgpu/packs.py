"""The ways to put results into output registers, as rows. The search takes the cheapest that applies.

A pack has two parts: graphs that prepare each element, and a gather that fills one register (or two) from them.

Range analysis feeds them. After `sigmoid`, an fp8 pack needs no clamp; after `gelu` at `fast`, one `min` and no NaN
repair. A pack is still an exact function of the f32 value, the sign of zero included. At `fast`, an f16 pack may share
one `v_fma_mix` with the last product or fma.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from wavesmith.compiler.amdgpu import halves
from wavesmith.compiler.amdgpu.arithmetic import NEGATIVE_ZERO
from wavesmith.compiler.amdgpu.builder import Builder
from wavesmith.compiler.amdgpu.conversions import fp8_name
from wavesmith.compiler.machine.ir import Const, Form, Pair, Ref, bits_const, number_const
from wavesmith.compiler.optimize import narrow
from wavesmith.compiler.optimize.spans import is_finite
from wavesmith.formats import BF16, F16, F32, F64, I8, I32, U8, Format, own_fp8
from wavesmith.language.functions.definition import Machine, Span
from wavesmith.language.graph import Node, Op, convert, node
from wavesmith.language.precision import FAST, OUTPUT, Precision
from wavesmith.targets import Feature, Target

# (builder, for each prepared graph its elements) -> the output registers that they fill
Gather = Callable[[Builder, Sequence[Sequence[Ref]]], list[Ref]]


@dataclass(frozen=True)
class Job:
    """One output to be packed."""

    value: Node
    span: Span
    fmt: Format
    stride: int
    width: int
    rounding: str
    saturate: str
    precision: Precision
    target: Target
    machine: Machine

    @property
    def stochastic(self) -> bool:
        return self.rounding == "stochastic"


@dataclass(frozen=True)
class Pack:
    prepared: tuple[Node, ...]
    gather: Gather
    elements: int  # that one gather takes
    takes_modifiers: bool = False
    assumes: str = ""  # behaviour that AMD's documents leave open


def packs_for(job: Job) -> list[Pack]:
    if job.fmt.bits >= 32:
        value = narrow.to_integer(job.value, I32) if job.fmt is I32 else convert(job.value, job.fmt)
        return [Pack((value,), _as_they_are, 1)]
    if job.fmt.bits == 16:
        return _f16_packs(job) if job.fmt is F16 else _bf16_packs(job)
    return _fp8_packs(job) if job.fmt.is_float else _integer_packs(job)


def _as_they_are(code: Builder, parts: Sequence[Sequence[Ref]]) -> list[Ref]:
    return [ref.word(index) for ref in parts[0] for index in range(ref.halves // 2)]


# 16-bit floats


def _halves(code: Builder, parts: Sequence[Sequence[Ref]], is_f16: bool = False) -> list[Ref]:
    """Halves as they are, or the high halves of whole registers."""
    refs = [ref if ref.halves == 1 else ref.half(1) for ref in parts[0]]
    if len(refs) == 2:
        return [halves.merge(code, refs[0], refs[1], is_f16)]
    return [code.emit("v_lshrrev_b32", bits_const(16), refs[0]) if refs[0].is_high else refs[0]]


def _on_stored_bits(value: Node, fmt: Format) -> Node | None:
    """An input, or its abs or negation, needs no conversion at all, if the arithmetic holds its every value."""
    if value.op in (Op.NEG, Op.ABS):
        inner = _on_stored_bits(value.args[0], fmt)
        return inner and node(value.op, inner)
    widens = value.op is Op.CONVERT and value.fmt in (F32, F64)
    return value.args[0] if widens and value.args[0].fmt is fmt else None


def _f16_packs(job: Job) -> list[Pack]:
    value = _on_stored_bits(job.value, F16) or convert(job.value, F16)
    target, elements = job.target, 32 // job.stride
    packs = [Pack((value,), partial(_halves, is_f16=True), elements)]
    if job.value.fmt is not F32 or job.value.uniform or value.op is not Op.CONVERT or target.has(Feature.CVT_PK_F16):
        return packs
    if job.precision in (FAST, OUTPUT) and job.value.op in (Op.MUL, Op.FMA) and target.has(Feature.FMA_MIX):
        packs.append(Pack(job.value.args, _f16_of_fma, elements, takes_modifiers=True))
    if elements == 2 and not target.has(Feature.SDWA) and not target.has(Feature.TRUE16):
        packs.append(Pack((job.value,), _f16_apart, elements, takes_modifiers=True))
    return packs


def _f16_of_fma(code: Builder, parts: Sequence[Sequence[Ref]]) -> list[Ref]:
    """The last product or fma converts its own result."""
    both = code.new()
    for half, operands in enumerate(zip(*parts, strict=True)):
        sources = [*operands, NEGATIVE_ZERO][:3]
        code.emit(("v_fma_mixlo_f16", "v_fma_mixhi_f16")[half], *sources, dst=both.half(half), form=Form.MIX)
    return [both]


def _f16_apart(code: Builder, parts: Sequence[Sequence[Ref]]) -> list[Ref]:
    """One more instruction than converting into each half, but neither half waits for the other."""
    return _halves(code, [[code.emit("v_cvt_f16_f32", ref).half(0) for ref in parts[0]]], is_f16=True)


def _bf16_packs(job: Job) -> list[Pack]:
    target, elements = job.target, 32 // job.stride
    if stored := _on_stored_bits(job.value, BF16):
        return [Pack((stored,), _halves, elements)]
    value = narrow.as_f32(job.value, BF16, job.stochastic)
    by_integers = Pack(
        (narrow.bf16_by_integers(value, job.span, job.rounding, job.machine.f32_denormals),), _halves, elements
    )
    if job.stochastic:
        if target.has(Feature.CVT_SR_BF16) or target.has(Feature.CVT_SR_PK_BF16):
            drawn = (narrow.with_plain_nan(value) if job.span.nan else value, narrow.random_bits())
            return [Pack(drawn, _bf16_drawn, elements, assumes=_ADDS_AND_TRUNCATES)]
        return [by_integers]
    is_exact = narrow.is_representable(value, BF16)
    if target.has(Feature.CVT_PK_BF16) and (is_exact or job.rounding == "nearest"):
        return [Pack((value,), _bf16_rounded, elements, takes_modifiers=True)]
    if is_exact:
        return [Pack((value,), _halves, elements)]
    if job.precision == OUTPUT and job.rounding == "nearest":
        return [Pack((narrow.bf16_faithfully(value),), _halves, elements)]
    packs = [by_integers]
    if (
        job.rounding == "nearest"
        and job.machine.f32_denormals
        and (target.has(Feature.PK_F32) or target.has(Feature.VOPD))
    ):
        span = job.span if job.value.fmt is not F64 else Span()  # an f64 may overflow f32
        by_floats = Pack((narrow.bf16_by_floats(value, span),), _halves, elements)
        packs.insert(0 if job.span.nan else 1, by_floats)
    return packs


def _bf16_rounded(code: Builder, parts: Sequence[Sequence[Ref]]) -> list[Ref]:
    return [code.emit("v_cvt_pk_bf16_f32", parts[0][0], parts[0][-1])]


def _bf16_drawn(code: Builder, parts: Sequence[Sequence[Ref]]) -> list[Ref]:
    values, draws = parts
    if code.target.has(Feature.CVT_SR_PK_BF16):  # each half of the draw serves one element
        return [code.emit("v_cvt_sr_pk_bf16_f32", values[0], values[-1], draws[0])]
    both = code.new()
    for index in reversed(range(len(values))):
        high = "op_sel:[0,0,1]" if index else ""
        code.emit("v_cvt_sr_bf16_f32", values[index], draws[index], dst=both.half(index), modifiers=high)
    return [both]


# 8-bit floats

_ADDS_AND_TRUNCATES = (
    "the stochastic convert adds its random bits, keeps the carry and truncates, as the ISA's prose says"
)


def _fp8_packs(job: Job) -> list[Pack]:
    target, fmt, span = job.target, job.fmt, job.span
    value = narrow.as_f32(job.value, fmt)
    if not (target.has(Feature.CVT_FP8) and fmt in own_fp8(target)):
        span = narrow.saturating_inf(span) if job.precision == OUTPUT else span
        return [Pack((narrow.fp8_from_f32(value, span, fmt, job.stochastic),), _low_bytes, 4)]
    limited = narrow.saturated_float(value, span, fmt, job.precision.keeps_specials)
    repairs_nan = limited is not value and limited.op is Op.FMA
    if target.has(Feature.SATURATING_FP8) and (is_finite(span) or not repairs_nan) and not job.stochastic:
        limited = value  # the convert gives the same codes by itself
    elif repairs_nan and target.has(Feature.MINIMUM) and (is_finite(span) or not job.precision.keeps_specials):
        limited = node(Op.MINIMUM, node(Op.MAXIMUM, value, fmt.min), fmt.max)  # one instruction, but it saturates inf
    name = fp8_name(fmt)
    if job.stochastic:
        return [Pack((limited, narrow.random_bits()), partial(_fp8_drawn, name), 4, assumes=_ADDS_AND_TRUNCATES)]
    takes_modifiers = not target.has(Feature.FP8_BYTE_SEL)  # RDNA4 and CDNA5 guides, 7.6.2; LLVM assembles them anyway
    packs = [Pack((limited,), partial(_by_twos, f"v_cvt_pk_{name}_f32"), 4, takes_modifiers)]
    if target.has(Feature.CVT_SCALE_PK8) and job.width >= 8:
        packs.insert(0, Pack((limited,), partial(_fp8_by_eights, name), 8))
    return packs


def _by_twos(opcode: str, code: Builder, parts: Sequence[Sequence[Ref]], more: Sequence[Const] = ()) -> list[Ref]:
    """The high half goes first: a result may be used right after a write to the low one."""
    refs, both = parts[0], code.new()
    for half in reversed(range((len(refs) + 1) // 2)):
        two = refs[2 * half : 2 * half + 2]
        high = f"op_sel:[{'0,' * (2 + len(more))}1]" if half else ""
        code.emit(opcode, two[0], two[-1], *more, dst=both.half(half), modifiers=high)
    return [both]


def _fp8_by_eights(name: str, code: Builder, parts: Sequence[Sequence[Ref]]) -> list[Ref]:
    """With a scale of 1, it does not matter whether the chip multiplies or divides by it."""
    refs = parts[0]
    if len(refs) < 8 or not code.can_join(refs, 2):
        return [_by_twos(f"v_cvt_pk_{name}_f32", code, [refs[at : at + 4]])[0] for at in range(0, len(refs), 4)]
    both = code.emit(f"v_cvt_scalef32_pk8_{name}_f32", code.join(refs, 2), number_const(1, F32), dst=code.new(4))
    return [both.word(0), both.word(1)]


def _fp8_drawn(name: str, code: Builder, parts: Sequence[Sequence[Ref]]) -> list[Ref]:
    result = code.new()
    for byte, (value, draw) in reversed(list(enumerate(zip(*parts, strict=True)))):
        at = f"byte_sel:{byte}" if code.target.has(Feature.FP8_BYTE_SEL) else f"op_sel:[0,0,{byte % 2},{byte // 2}]"
        code.emit(f"v_cvt_sr_{name}_f32", value, draw, dst=result.half(byte // 2), modifiers=at if byte else "")
    return [result]


# Integers

_SATURATES_THE_PRODUCT = "v_pk_mad_i16 with clamp saturates the full product, as the guides say of integer clamps"
_WRITES_ONE_HALF = "v_ashr_pk writes the half that op_sel names and keeps the other, as the CDNA5 guide says"


def _low_bytes(code: Builder, parts: Sequence[Sequence[Ref]]) -> list[Ref]:
    """Interleaving twice, evens with odds, lets one selector serve all three steps."""
    refs = list(parts[0])

    def interleaved(some: Sequence[Ref]) -> Ref:
        return halves.permute(code, some[0], some[1], [0, 4, 1, 5]) if len(some) == 2 else some[0]

    return [interleaved([interleaved(some) for some in (refs[0::2], refs[1::2]) if some])]


def _integer_packs(job: Job) -> list[Pack]:
    packs = _converting_packs(job)
    if job.precision == OUTPUT and job.saturate == "both" and job.value.fmt is F32 and not job.span.nan:
        packs.insert(0, Pack((narrow.byte_by_floats(job.value, job.span, job.fmt),), _low_bytes, 4))
    return packs


def _converting_packs(job: Job) -> list[Pack]:
    value, span = narrow.to_integer(job.value, job.fmt, job.saturate), job.span
    if job.value.fmt.is_float:
        ends = [round(min(max(end, I32.min), I32.max)) for end in span[:2]]
        span = Span(min(*ends, 0), max(*ends, 0), False)
    elif value is not job.value:
        span = Span(0, I32.max, False)
    by_clamp = Pack((narrow.saturated_integer(value, span, job.fmt, job.saturate),), _low_bytes, 4)
    if job.saturate != "both":
        return [by_clamp]
    if job.target.has(Feature.ASHR_PK_I8):
        by_shift = partial(_by_twos, f"v_ashr_pk_{job.fmt}_i32", more=[bits_const(0)])
        return [Pack((value,), by_shift, 4, assumes=_WRITES_ONE_HALF)]
    if job.target.has(Feature.PK_F16):
        assumes = _SATURATES_THE_PRODUCT if job.fmt is I8 else ""
        return [Pack((value,), partial(_bytes_by_words, job.fmt), 4, assumes=assumes), by_clamp]
    return [by_clamp]


def _bytes_by_words(fmt: Format, code: Builder, parts: Sequence[Sequence[Ref]]) -> list[Ref]:
    """Saturate to 16 bits, two at a time. For i8, a saturating product by 256 leaves each answer in a high byte."""
    refs = parts[0]
    words = []
    for two in (refs[at : at + 2] for at in range(0, len(refs), 2)):
        both = code.emit("v_cvt_pk_i16_i32", two[0], two[-1])
        if fmt is U8:
            words.append(code.emit("v_sat_pk_u8_i16", both).half(0))
        else:
            factors = Pair(both.half(0), both.half(1)), bits_const(256, F16), bits_const(0, F16)
            words.append(code.emit("v_pk_mad_i16", *factors, form=Form.PACKED, modifiers="clamp"))
    return [halves.permute(code, words[0], words[-1], [1, 3, 5, 7])] if fmt is I8 else _halves(code, [words])
