"""Recognise the forms of errata.py: one instruction, with its neighbours in the text or its kernel's descriptor."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wavesmith.judge.checker import masks
from wavesmith.judge.checker.effects import Effects, Unit, decode, hardware_register
from wavesmith.judge.checker.findings import Report, Rule
from wavesmith.judge.checker.flow import Flow
from wavesmith.judge.checker.hazards import valu_writes
from wavesmith.judge.checker.masks import SCALARS, VECTORS
from wavesmith.judge.families import RuleSet
from wavesmith.judge.listing import Instruction, parse_instruction


class Place(NamedTuple):
    """An instruction among its neighbours."""

    flow: Flow
    at: int

    @property
    def op(self) -> Effects:
        return self.flow.ops[self.at]

    def near(self, offset: int) -> Effects:
        """Past either end of the code lies an instruction that cures nothing."""
        if 0 <= self.at + offset < len(self.flow.ops):
            return self.flow.ops[self.at + offset]
        return decode(parse_instruction("s_endpgm"), self.flow.listing.target)

    @property
    def descriptor(self) -> dict[str, int]:
        """Of the last kernel that starts here or before; empty in a fragment."""
        earlier = [kernel for kernel in self.flow.listing.kernels.values() if kernel.entry <= self.at]
        return max(earlier, key=lambda kernel: kernel.entry).descriptor if earlier else {}

    def is_last_vgpr(self, mask: int, granule: int) -> bool:
        """Whether `mask` ends in the last VGPR that a wave of this kernel owns."""
        following = masks.highest(mask, "v") + 1
        declared = min(self.descriptor.get(key, 1024) for key in ("next_free_vgpr", "accum_offset"))
        return following % granule == 0 and following >= declared > 0


@dataclass(frozen=True, eq=False)
class Erratum:
    rule: Rule
    rule_set: RuleSet
    opcodes: str | None  # a pattern for the instructions to try; None: each kernel's first
    holds: Callable[[Place], object]
    fault: str  # what the message says of the instruction, or of the kernel
    cure: str
    beyond_llvm: bool = False  # LLVM 22 does not avoid it


def check_errata(flow: Flow, report: Report, errata: Sequence[Erratum]) -> None:
    by_opcode = {
        opcode: [erratum for erratum in errata if erratum.opcodes and re.match(erratum.opcodes, opcode)]
        for opcode in {op.opcode for op in flow.ops}
    }
    tried = [(erratum, index, op.opcode) for index, op in enumerate(flow.ops) for erratum in by_opcode[op.opcode]]
    kernels = [kernel for kernel in flow.listing.kernels.values() if kernel.entry < len(flow.ops)]
    tried += [(erratum, one.entry, one.name) for erratum in errata if not erratum.opcodes for one in kernels]
    for erratum, index, subject in tried:
        if erratum.holds(Place(flow, index)):
            report.add(erratum.rule, None, index, f"{subject} {erratum.fault}", erratum.cure)


# One instruction


def has_equal_parity(place: Place) -> bool:
    """The VGPR after v_dual_fmamk_f32's constant is its third source."""
    x = place.op.instruction
    pairs = zip(x.operands[1:3], x.dual.operands[1:3], strict=False) if x.dual else ()
    return any(a.file == b.file == "v" and a.first != b.first and (a.first - b.first) % 2 == 0 for a, b in pairs)


def selects_badly(place: Place) -> bool:
    first, second, third = (place.op.bit("op_sel", position) for position in range(3))
    return second or third if place.op.opcode == "v_pk_fma_f32" else second and not first


def selects_factors(place: Place) -> bool:
    return any(place.op.bit("op_sel", at) or not place.op.bit("op_sel_hi", at, default=True) for at in (0, 1))


def overwrites_a_source(place: Place) -> bool:
    """Where only the low result is wanted, LLVM leaves the addend's high half undefined, and may overwrite it."""
    a, b, addend = place.op.sources
    if place.flow.listing.compiled:
        addend &= masks.whole(addend & -addend)
    return place.op.writes & (a | b | addend) & VECTORS != 0


def has_negative_offset(place: Place) -> bool:
    return place.op.reads & masks.SGPRS != 0 and place.op.modifier("offset").startswith("-")


def names(instruction: Instruction, operand: str) -> bool:
    return any(each.text == operand for each in instruction.operands)


def widens_scratch_base(place: Place) -> bool:
    op = place.op
    is_wide = (op.writes & SCALARS).bit_count() > 1 or op.opcode in ("s_bitcmp0_b64", "s_bitcmp1_b64")
    return is_wide and names(op.instruction, "src_flat_scratch_base_hi")


def clause_of_more_than(most: int) -> Callable[[Place], bool]:
    return lambda place: (place.op.instruction.immediate & 63) + 1 > most


# With its neighbours

_MODE = 1  # hardware registers, by number
_STATUS_AND_FLAGS = (2, 4, 17, 18)
_SLOW_VALU = re.compile(
    r"v_(s_|swap|permlane\d+_swap|perm_pk16|m?qsad|mul_(lo|hi)_[iu]32|mad_u32$|cvt_scale\w*_pk\d)|(?!v_s?wmma)\w+_[bfiu]64"
)


def reads_status_early(place: Place) -> bool:
    before = place.near(-1)
    is_idle = before.opcode == "s_wait_idle" or (before.opcode == "s_wait_alu" and not before.instruction.immediate)
    return hardware_register(place.op) in _STATUS_AND_FLAGS and not is_idle


def lacks_quick_follower(place: Place) -> bool:
    following = place.near(1)
    return not following.valu or "dpp" in following.traits or _SLOW_VALU.match(following.opcode) is not None


def stores_across(place: Place) -> bool:
    """Whether the instruction after this one is of memory, and reads a result of the VALU instruction before it."""
    following = place.near(1)
    is_memory = following.unit in (Unit.VMEM, Unit.LDS)
    return is_memory and valu_writes(place.near(-1)) & following.reads & VECTORS != 0


def stores_across_agpr_move(place: Place) -> bool:
    return stores_across(place) and not re.match("v_accvgpr|v_mfma", place.near(-1).opcode)


def loses_banks(place: Place) -> bool:
    """Bits 12 to 19 of the value become the banks whatever field is named. MODE has the result's bank first."""
    if hardware_register(place.op) != _MODE or "s_set_vgpr_msb" in (place.near(1).opcode, place.near(2).opcode):
        return False
    written = int(value, 0) >> 12 & 0xFF if "." not in (value := place.op.instruction.operands[-1].text) else None
    first, second, third, result = place.op.banks
    return written != result | first << 2 | second << 4 | third << 6


# With its kernel


def dual_reads_last_vgpr(place: Place) -> bool:
    y = place.op.instruction.dual
    sources = decode(y, place.flow.listing.target, place.op.banks).sources if y else ()
    return any(place.is_last_vgpr(source, 16) for source in sources)


def has_few_sgprs(place: Place) -> bool:
    descriptor = place.descriptor
    system = sum(on for key, on in descriptor.items() if key.startswith("system_sgpr_workgroup"))
    return place.flow.listing.target.wave == 32 and descriptor.get("user_sgpr_count", 16) + system < 16


def opens_badly(place: Place) -> bool:
    """Before all other vector work must come v_nop, and a memory instruction that ignores EXEC, in either order."""
    missing = {Unit.VALU, Unit.VMEM}
    for op in map(place.near, range(len(place.flow.ops))):
        if not missing or op.opcode == "s_endpgm":
            break
        if op.opcode in ("v_nop", "global_prefetch_b8", "global_wb"):
            missing.discard(op.unit)
        elif op.unit not in (Unit.SALU, Unit.SMEM) or re.match(r"s_(clause|c?branch|call|s\w+_pc)", op.opcode):
            return True
    return False
