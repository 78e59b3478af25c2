"""What each instruction reads and writes, and which unit runs it. Every rule is stated in these terms.

LLVM has accepted the text, so only roles are in question: which operands are results, and what is implicit.
An opcode that fits no row here has the unit UNKNOWN, and is reported.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

from wavesmith.judge.checker import masks
from wavesmith.judge.checker.masks import EXEC, M0, SCC, VCC, VCC_LO, VECTORS, union
from wavesmith.judge.families import facts_of
from wavesmith.judge.listing import Instruction, Listing
from wavesmith.targets import Feature, Target


class Unit(Enum):
    SALU = auto()
    VALU = auto()
    SMEM = auto()
    VMEM = auto()
    LDS = auto()
    EXPORT = auto()
    UNKNOWN = auto()


@dataclass(slots=True, eq=False)
class Effects:
    """Sets of registers are as in masks.py. Equal instructions share one record."""

    instruction: Instruction
    opcode: str
    unit: Unit
    traits: frozenset[str]
    writes: int = 0
    reads: int = 0  # named or implicit, but not the EXEC that every vector instruction obeys
    keeps: int = 0  # results that are merged into the register's old value
    sources: tuple[int, ...] = ()  # each source operand; an accumulator that is also the result comes last
    lane_mask: int = 0  # what is read as a carry or a choice between lanes
    data: int = 0  # what a store or an atomic sends to memory
    valu: bool = False
    banks: tuple[int, ...] = ()  # the high bits of the VGPR numbers in three sources and the result

    def modifier(self, name: str, default: str = "") -> str:
        return self.instruction.modifiers.get(name, default)

    def bit(self, name: str, position: int, default: bool = False) -> bool:
        """One flag of a list such as op_sel:[0,1,0]."""
        flags = self.modifier(name)[1::2]
        return flags[position] == "1" if -len(flags) <= position < len(flags) else default


# The first row that matches gives the unit.
_UNITS = (
    (Unit.UNKNOWN, r"v_(interp|illegal|mfma_ld_scale|wmma_ld_scale)|s_(rfe|subvector|cbranch_(._fork|join))"),
    (Unit.UNKNOWN, r"(ds|lds)_(param|direct|bvh)|image_bvh|s_code_end|s_alloc_vgpr|\w+_(load|store)_block"),
    (Unit.VALU, r"v_"),
    (Unit.SMEM, r"s_((buffer_|scratch_)?(load|store|atomic|prefetch)|dcache|gl1_inv|atc_probe|mem(real)?time)"),
    (Unit.SALU, r"s_"),
    (Unit.LDS, r"ds_"),
    (Unit.VMEM, r"(t?buffer|global|flat|scratch|cluster|tensor)_(load|store|atomic|prefetch|wb|inv|gl\d_inv)|image_"),
    (Unit.EXPORT, r"exp(ort)?$"),
)
_TRAITS = {
    "trans": r"v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos|tanh)_",
    "dot": r"v_(dual_)?dot\d",
    "mfma": r"v_s?mfmac?_",
    "wmma": r"v_s?wmmac?_",
    "sparse": r"v_s(mfmac|wmmac)_",
    "cmpx": r"v_cmpx_",
    "read_lane": r"v_read(first)?lane_",
    "pick_lane": r"v_(read|write)lane_",
    "permlane": r"v_permlane",
    "packed": r"v_pk_|v_(fma|mad)_mix",
    "to_fp8": r"v_cvt_(scalef32_)?(pk|sr)_[fb][fp]8_",
    "to_fp4": r"v_cvt_scalef32_(sr_)?pk_fp4_",
    "indexed": r"[sv]_(movrel|swaprel)|s_set_gpr_idx_on",
    "accumulates": r"[sv]_(dual_|pk_)?(f?mac|dot\d(c|acc)|smfmac|swmmac|addk|mulk)_",
    "swaps": r"v_(swap|permlane\d+_swap)",
    "merges": r"v_(writelane|permlanex?16_(var_)?b32|(fma|mad)_mix(lo|hi)|cvt_sr_b?f16)|s_(bitset|cmov)",
    "carries": r"v_((add|sub|subrev)_co|addc|subb|subbrev|div_scale|mad_co|mad_[iu]64)_",
    "reads_mask": r"v_(dual_)?(cndmask|addc|subb|subbrev|(add|sub|subrev)_co_ci)_",
    "no_result": r"s_(cmpk?_|bitcmp|c?branch|set|nop|wait|delay|endpgm|sendmsg(halt)?$|sleep|monitor|barrier|wakeup"
    r"|trap|ttrace|clause|version|(inc|dec)perf|icache|inst_prefetch|round_mode|denorm_mode|add_pc)"
    r"|v_(nop|pipeflush|clrexcp)",
    "writes_exec": r"s_\w+_(save|wr)exec",
    "reads_scc": r"s_(cselect|cmov|cbranch_scc|addc|subb|(add|sub)_co_ci)",
    "leaves_scc": r"s_(mov|cmov|cselect|mul|pack|brev|bfm|sext|getreg|get_?pc|c?branch|nop|wait|delay|clause|set)",
    "reads_m0": r"[sv]_(movrel|swaprel)|ds_\w+_addtid",
    "stores": r"(?!ds_storexchg)\w+_(store|write)",
    "atomic": r"\w+_atomic_|ds_(?!read|load|write|store_|b?permute|swizzle|nop)",
    "returns": r"\w+_(load|read)|ds_(\w+_rtn|b?permute|swizzle|append|consume|ordered)|s_mem|image_(sample|gather|get)",
    "sampler": r"image_(sample|gather|get_lod|msaa)",
    "flat": r"flat_",
    "to_lds": r"\w+_load_(async_)?(to_)?lds",
    "from_lds": r"\w+_store_(async_)?(from_)?lds",
    "no_lds": r"ds_(b?permute|swizzle|nop|gws)",
}
_NO_BANKS = (0, 0, 0, 0)


def effects(listing: Listing) -> list[Effects]:
    """One record for each instruction. s_set_vgpr_msb is taken to hold until the next one in the text."""
    known: dict[tuple[str, tuple[int, ...]], Effects] = {}
    ops = []
    banks: tuple[int, ...] = _NO_BANKS
    for instruction in listing.instructions:
        key = instruction.text, banks
        if key not in known:
            known[key] = decode(instruction, listing.target, banks)
        ops.append(known[key])
        if instruction.opcode == "s_set_vgpr_msb":
            banks = tuple(instruction.immediate >> shift & 3 for shift in (0, 2, 4, 6))
    return ops


def decode(instruction: Instruction, target: Target, banks: tuple[int, ...] = _NO_BANKS) -> Effects:
    op = Effects(instruction, instruction.opcode, *_classify(instruction.opcode), banks=banks)
    if op.unit is Unit.VALU:
        _vector(op, target, banks)
    elif op.unit is Unit.SALU:
        _scalar(op, target)
    elif op.unit is not Unit.UNKNOWN:
        _memory(op, target, banks)
    if "reads_m0" in op.traits:
        op.reads |= M0
    if instruction.dual:
        other = decode(instruction.dual, target, banks)
        op.traits |= other.traits
        op.writes |= other.writes
        op.reads |= other.reads
        op.lane_mask |= other.lane_mask
    return op


@cache
def _classify(opcode: str) -> tuple[Unit, frozenset[str]]:
    unit = next((unit for unit, pattern in _UNITS if re.match(pattern, opcode)), Unit.UNKNOWN)
    if unit is Unit.UNKNOWN:
        return unit, frozenset()
    return unit, frozenset(trait for trait, pattern in _TRAITS.items() if re.match(pattern, opcode))


def _vector(op: Effects, target: Target, banks: tuple[int, ...]) -> None:
    operands, traits, opcode = op.instruction.operands, op.traits, op.opcode
    vcc = VCC if target.wave == 64 else VCC_LO
    results = 1
    if "no_result" in traits or ("cmpx" in traits and target.has(Feature.WAVE32)):
        results = 0
    elif "carries" in traits or (len(operands) == 4 and opcode in ("v_add_u32", "v_sub_u32", "v_subrev_u32")):
        results = 2
    op.valu = True
    op.writes = union(masks.of(operand, banks[3]) for operand in operands[:results])
    sources = [masks.of(operand, banks[at] if at < 3 else 0) for at, operand in enumerate(operands[results:])]
    if opcode.startswith("v_pk_") and opcode.endswith(("_f32", "_b32")):
        sources = [_selected(op, at, source, target) for at, source in enumerate(sources)]
    if "reads_mask" in traits or opcode.startswith("v_div_fmas"):
        is_named = "reads_mask" in traits and len(sources) == 3
        op.lane_mask = sources.pop() if is_named else vcc
    if "accumulates" in traits or "swaps" in traits:
        sources.append(op.writes)
    op.sources = tuple(sources)
    op.reads = union(op.sources) | op.lane_mask
    if "swaps" in traits:
        op.writes = op.reads
    if "cmpx" in traits:
        op.writes |= EXEC
    if "dpp" in op.instruction.suffix:
        op.traits |= {"dpp"}
    if not op.traits.isdisjoint(("merges", "dpp", "to_fp8", "to_fp4")):
        op.keeps = op.writes & VECTORS


def _selected(op: Effects, position: int, pair: int, target: Target) -> int:
    """The registers of a packed-f32 source that op_sel and op_sel_hi choose."""
    operand = op.instruction.operands[position + 1]
    if operand.count != 2:
        return pair
    chosen = {op.bit("op_sel", position)}
    if op.opcode != "v_pk_mov_b32":
        chosen.add(op.bit("op_sel_hi", position, default=True))
    low = (pair & -pair) * (3 if pair & VECTORS else 1)
    if not (pair & VECTORS or target.has(Feature.PK_F32_SGPR_PAIR)):
        return low
    return (low if False in chosen else 0) | (pair ^ low if True in chosen else 0)


def _scalar(op: Effects, target: Target) -> None:
    named, traits = tuple(map(masks.of, op.instruction.operands)), op.traits
    results = 0 if "no_result" in traits else 1
    op.writes = union(named[:results])
    op.sources = named[0 if "accumulates" in traits else results :]
    op.reads = union(op.sources)
    if "merges" in traits:
        op.keeps = op.writes
    if "writes_exec" in traits:
        op.reads |= EXEC
        op.writes |= EXEC
    if op.opcode.startswith("s_cbranch_vcc"):
        op.reads |= VCC if target.wave == 64 else VCC_LO
    if op.opcode.startswith("s_set_gpr_idx"):
        op.writes |= M0
    if "reads_scc" in traits:
        op.reads |= SCC
    if "leaves_scc" not in traits:
        op.writes |= SCC


def _memory(op: Effects, target: Target, banks: tuple[int, ...]) -> None:
    operands, modifiers, opcode = op.instruction.operands, op.instruction.modifiers, op.opcode
    if "lds" in modifiers and "from_lds" not in op.traits:
        op.traits |= {"to_lds"}
    traits = op.traits
    data_first = op.unit is Unit.SMEM or opcode.startswith(("buffer", "tbuffer", "image"))
    returns = "returns" in traits and "to_lds" not in traits
    if "atomic" in traits and op.unit is not Unit.LDS:
        returns = "glc" in modifiers or "sc0" in modifiers or "RETURN" in op.modifier("th")
    leads = returns or (data_first and "to_lds" not in traits)
    slots = (banks[3], *banks[:3]) if leads else banks[:3]
    named = tuple(masks.of(operand, slots[at] if at < len(slots) else 0) for at, operand in enumerate(operands))
    in_place = data_first and "atomic" in traits
    op.sources = named[1:] if returns and not in_place else named
    op.reads = union(op.sources)
    op.writes = named[0] if returns and named else 0
    if in_place and "cmpswap" in opcode:  # the old value replaces only the first half of the data
        op.writes &= (op.writes & -op.writes) * ((1 << op.writes.bit_count() // 2) - 1)
    if ("stores" in traits or "atomic" in traits) and "from_lds" not in traits:
        op.data = union(op.sources[:1] if data_first else op.sources[1:]) & VECTORS
    if "d16" in opcode:
        op.keeps = op.writes
    moves_lds = ("to_lds" in traits or "from_lds" in traits) and facts_of(target).m0_places_transfers
    bounded_by_m0 = op.unit is Unit.LDS and facts_of(target).m0_bounds_lds and "no_lds" not in traits
    if moves_lds or bounded_by_m0 or "gds" in modifiers:
        op.reads |= M0


# The fields of s_wait_alu (s_waitcnt_depctr), as masks of its immediate.
_ALU_FIELDS = {"va_vdst": 0xF000, "va_sdst": 0x0E00, "vm_vsrc": 0x001C, "va_vcc": 0x0002, "sa_sdst": 0x0001}


def alu_wait(op: Effects, field: str) -> int | None:
    """The count that `op` waits for on the ALU counter `field`. The largest stands for no wait."""
    mask = _ALU_FIELDS[field]
    if op.opcode in ("s_wait_alu", "s_waitcnt_depctr") and op.instruction.immediate & mask != mask:
        return (op.instruction.immediate & mask) // (mask & -mask)
    return 0 if op.opcode == "s_wait_idle" else None


def most_outstanding(field: str) -> int:
    mask = _ALU_FIELDS[field]
    return mask // (mask & -mask)


def spell_alu_wait(field: str, count: int = 0, opcode: str = "s_wait_alu") -> str:
    mask = _ALU_FIELDS[field]
    return f"{opcode} {0xFFFF & ~mask | count * (mask & -mask):#x} ({field} = {count})"


def hardware_register(op: Effects) -> int:
    """The number of the one that s_getreg or s_setreg names."""
    return op.instruction.immediate & 63


def drains(op: Effects, field: str) -> bool:
    return alu_wait(op, field) == 0
