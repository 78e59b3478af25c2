"""The hazards of scalar, vector and memory instructions that a count of instructions cures, a row each."""

from wavesmith.judge.checker import masks
from wavesmith.judge.checker.effects import Effects, Unit, hardware_register
from wavesmith.judge.checker.findings import Rule
from wavesmith.judge.checker.hazards import (
    ANY,
    VALUS,
    Clock,
    Hazard,
    Registers,
    llvm,
    named,
    overwrites,
    results,
    unless,
    valu_reads,
    valu_writes,
    valu_writes_exec,
    when,
)
from wavesmith.judge.checker.masks import EXEC, M0, SCALARS, VCC, VGPRS, union
from wavesmith.judge.families import R

_GUIDES = "CDNA ISA guides §4.5"
_FORWARDING = llvm("checkVALUHazards", "CDNA3 ISA §4.5")
_DPP = llvm("checkDPPHazards", _GUIDES)
_PERMLANE = llvm("checkPermlaneHazards", "CDNA4 ISA §4.5")
_COEXECUTION = llvm("fixVALUTransCoexecutionHazards", "CDNA5 ISA §5.7.2")

_TRANS_USE = Rule(
    "trans-use", "a transcendental's result is not forwarded to the VALU instructions right after it", _FORWARDING
)
_TRANS_BESIDE = _TRANS_USE._replace(source=_COEXECUTION)
_TRANS_SOURCE = Rule(
    "trans-source", "a transcendental still reads its source while the next VALU instruction runs", _COEXECUTION
)
_PARTIAL_WRITE = Rule(
    "partial-write",
    "a result placed by SDWA or op_sel is not forwarded to the next VALU instruction",
    llvm("getDstSelForwardingOperand", "CDNA3 ISA §4.5"),
)
_PACKED_USE = Rule(
    "packed-use",
    "LLVM lets no VALU instruction use a packed result at once; AMD's guides have no such rule",
    llvm("getDstSelForwardingOperand"),
    "warning",
)
_FP8_PAIR = Rule(
    "fp8-convert-pair",
    "two conversions to 8-bit floats cannot write parts of one register back to back; AMD's own kernels do so",
    "CDNA3 and CDNA4 ISA, below the table of 8-bit conversions",
    "warning",
)
_SGPR_USE = Rule(
    "sgpr-use", "an SGPR or VCC that a VALU instruction wrote reaches other VALU instructions late", _FORWARDING
)
_MASK_USE = Rule(
    "mask-use",
    "LLVM waits before a VALU result is used as a lane mask or a carry; AMD's guides exempt carries",
    llvm("checkVALUHazards"),
    "warning",
)
_SGPR_VMEM = Rule(
    "sgpr-vmem",
    "vector memory instructions do not wait for an SGPR that a VALU instruction writes",
    llvm("checkVMEMHazards", _GUIDES),
)
_EXEC_VMEM = _SGPR_VMEM._replace(
    text="LLVM takes the EXEC that a VALU instruction writes for such an SGPR; AMD's guides name only operands",
    source=llvm("checkVMEMHazards"),
    severity="warning",
)
_LANE_SELECT = Rule(
    "lane-select", "a lane number is read before a VALU instruction has written it", llvm("checkRWLaneHazards", _GUIDES)
)
_DIV_FMAS = Rule(
    "div-fmas", "v_div_fmas reads VCC before a VALU instruction has written it", llvm("checkDivFMasHazards", _GUIDES)
)
_ZERO_FLAG = Rule("zero-flag", "VCCZ and EXECZ follow a VALU write of VCC or EXEC late", _GUIDES)
_READLANE = Rule("readlane", "a VALU result is not forwarded to v_readlane or v_readfirstlane", _FORWARDING)
_EXEC_LANE = Rule(
    "exec-lane",
    "EXEC from a VALU instruction is not forwarded to instructions that read or write one lane",
    _FORWARDING,
)
_DPP_USE = Rule("dpp-use", "a VALU result is not forwarded to DPP", _DPP)
_DPP_OPERAND = Rule(
    "dpp-operand",
    "LLVM keeps the wait before DPP for the other source and for the old value of the result too",
    llvm("checkDPPHazards"),
    "warning",
)
_EXEC_DPP = Rule("exec-dpp", "EXEC from a VALU instruction is not forwarded to DPP", _DPP)
_PERMLANE_USE = Rule("permlane-use", "a VALU result is not forwarded to v_permlane", _PERMLANE)
_EXEC_PERMLANE = Rule("exec-permlane", "EXEC from v_cmpx is not forwarded to v_permlane", _PERMLANE)
_CMPX_PERMLANE = _EXEC_PERMLANE._replace(source=llvm("fixVcmpxPermlaneHazards"))
_STORE_DATA = Rule(
    "store-data",
    "a store of more than 64 bits reads its data late, so the data cannot be overwritten at once",
    llvm("createsVALUHazard", _GUIDES),
)
_BUFFER_STORE_DATA = Rule(
    "buffer-store-data",
    "a buffer store of more than 64 bits reads its data late even when its offset is an SGPR",
    llvm("createsVALUHazard") + " after release 22, from a measurement",
    "warning",
)
_DOT_USE = Rule(
    "dot-use",
    "a dot product is forwarded only to the accumulator of the same opcode",
    llvm("checkMAIVALUHazards", "CDNA2 ISA §7.2"),
)
_SETREG = Rule("setreg", "a hardware register is set late", llvm("checkSetRegHazards", _GUIDES))
_VSKIP = Rule("vskip", "MODE.vskip takes effect late", _GUIDES)
_M0_USE = Rule(
    "m0-use",
    "M0 from an SALU instruction reaches messages, indexed moves and LDS transfers late",
    llvm("checkReadM0Hazards", _GUIDES),
)
_M0_GCN3 = _M0_USE._replace(source="GCN3 ISA §4.5")
_SETREG_MODE = Rule(
    "setreg-mode", "a write of MODE can overtake the VALU instructions before it", llvm("fixSetRegMode"), "warning"
)
_MODE_MSB = Rule("mode-msb", "s_set_vgpr_msb can run beside a write of MODE right before it", "CDNA5 ISA §5.7.2")

_REAL_WORK = "put a VALU instruction such as v_mov_b32 v0, v0 before it; v_nop does not count"
_WORKING_VALUS = Clock(VALUS.unit, lambda op: _works(op) != 0, lambda _: _REAL_WORK)
_STATES_BY_V_NOP = VALUS._replace(ticks=lambda _: 1)
_V_NOPS = Clock("v_nop", lambda op: op.opcode == "v_nop", lambda count: f"put {count} v_nop before it")


def _valu_writes_scalars(op: Effects) -> int:
    return valu_writes(op) & SCALARS


def _valu_writes_vgprs(op: Effects) -> int:
    return valu_writes(op) & VGPRS


def _valu_touches(op: Effects) -> int:
    return op.reads | op.writes if op.valu else 0


def _valu_sources(op: Effects) -> int:
    return union(op.sources) if op.valu else 0


def _works(op: Effects) -> int:
    return ANY if op.valu and op.opcode != "v_nop" else 0


def _plain_writes(by_llvm: bool) -> Registers:
    return unless("trans", overwrites(by_llvm))


def _other_operands(op: Effects) -> int:
    return valu_reads(op) & ~union(op.sources[:1])


def _shifted_result(op: Effects) -> int:
    """A result that is moved away from the low bits of its register."""
    if not op.valu or "packed" in op.traits or "mfma" in op.traits:
        return _packed_result(op) & _mixed_high(op)
    by_sdwa = op.modifier("dst_sel", "DWORD") != "DWORD"
    by_op_sel = op.bit("op_sel", -1) or ("to_fp8" in op.traits and op.bit("op_sel", 2))
    return results(op) if by_sdwa or by_op_sel or "to_fp4" in op.traits else 0


def _mixed_high(op: Effects) -> int:
    return results(op) if op.opcode.startswith(("v_fma_mixhi", "v_mad_mixhi")) else 0


def _only_overwrites(first: Effects, second: Effects) -> bool:
    """The guides' row is about reading the result. AMD's own kernels fill one register by conversions in a row."""
    converts = not second.traits.isdisjoint(("to_fp8", "to_fp4"))
    return not first.writes & (second.reads if converts else valu_reads(second) | _preserved(second))


def _preserved(op: Effects) -> int:
    return _shifted_result(op) | (results(op) if op.modifier("dst_unused") == "UNUSED_PRESERVE" else 0)


def _is_buffer_transfer(_: Effects, second: Effects) -> bool:
    """The guides' row on M0 lists the global and scratch loads into LDS, and of buffers only the store."""
    return second.opcode.startswith("buffer_load")


def _packed_result(op: Effects) -> int:
    """LLVM keeps op_sel_hi of the first source in the bit that elsewhere selects the result's half."""
    default = op.opcode.startswith(("v_pk_", "v_dot2_")) and op.opcode != "v_pk_fmac_f16"
    return results(op) if ("packed" in op.traits or default) and op.bit("op_sel_hi", 0, default) else 0


def _wide_store(with_sgpr_offset: bool) -> Registers:
    def data(op: Effects) -> int:
        if op.unit is not Unit.VMEM or op.opcode.startswith("image") or masks.dwords(op.data) <= 2:
            return 0
        return op.data if ("buffer" in op.opcode and op.sources[-1] != 0) == with_sgpr_offset else 0

    return data


def _named_by(*opcodes: str) -> Registers:
    """Hardware registers never meet real ones in a row, so each can borrow a bit."""
    return lambda op: ANY << hardware_register(op) if op.opcode.startswith(opcodes) else 0


_MODE = ANY << 1
_set_register = _named_by("s_setreg")


def _sets_mode(op: Effects) -> int:
    return ANY if _set_register(op) == _MODE else 0


def _sets_vskip(op: Effects) -> int:
    offset, size = op.instruction.immediate >> 6 & 31, (op.instruction.immediate >> 11) + 1
    return _sets_mode(op) if offset == 28 and size == 1 else 0


def _sends_m0(op: Effects) -> int:
    return M0 if op.opcode.startswith(("s_sendmsg", "s_ttracedata")) or "gds" in op.instruction.modifiers else 0


def _uses_m0(op: Effects) -> int:
    moves_lds = "addtid" in op.opcode or "to_lds" in op.traits or "from_lds" in op.traits
    return M0 if moves_lds or op.opcode.startswith("s_movrel") else _sends_m0(op)


def _reads_zero_flag(op: Effects) -> int:
    names = {operand.text.removeprefix("src_") for operand in op.instruction.operands} if op.valu else set()
    return (VCC if "vccz" in names else 0) | (EXEC if "execz" in names else 0)


def _dot_wait(dot: Effects, user: Effects) -> int:
    accumulates = user.opcode == dot.opcode and not any(source & dot.writes for source in user.sources[:2])
    return 0 if accumulates else 3


def _vmem_reads(op: Effects) -> int:
    return op.reads if op.unit is Unit.VMEM else 0


def _salu_writes_m0(op: Effects) -> int:
    return op.writes & M0 if op.unit is Unit.SALU else 0


def _obeys_exec(*traits: str) -> Registers:
    return lambda op: 0 if op.traits.isdisjoint(traits) else EXEC


def _beside_trans(rule: Rule, after: Registers, before: Registers, beyond_llvm: bool = False) -> list[Hazard]:
    """AMD's own kernels part these pairs by s_nop, which LLVM does not count."""
    return [
        Hazard(each, R.COEXECUTION, after, before, 1, clock=clock, beyond_llvm=beyond_llvm)
        for each, clock in ((rule, _STATES_BY_V_NOP), (rule.as_warning(), VALUS))
    ]


_trans_reads, _plain_reads = when("trans", valu_reads), unless("trans", valu_reads)
_cmpx, _fp8_result = when("cmpx", valu_writes_exec), when("to_fp8", results)

ALU_HAZARDS = (
    Hazard(_TRANS_USE, R.LATE_FORWARDING, when("trans", results), _plain_reads, 1),
    Hazard(_PARTIAL_WRITE, R.LATE_FORWARDING, _shifted_result, _valu_touches, 1, doubtful=_only_overwrites),
    Hazard(
        _PARTIAL_WRITE, R.LATE_FORWARDING, _mixed_high, _valu_touches, 1, doubtful=_only_overwrites, beyond_llvm=True
    ),
    Hazard(_PACKED_USE, R.LATE_FORWARDING, _packed_result, _valu_touches, 1),
    Hazard(_FP8_PAIR, R.LATE_FORWARDING, _fp8_result, _fp8_result, 1, beyond_llvm=True),
    Hazard(_SGPR_USE, R.LATE_FORWARDING, _valu_writes_scalars, _valu_sources, 2, rewritten=True),
    Hazard(_MASK_USE, R.LATE_FORWARDING, _valu_writes_scalars, lambda op: op.lane_mask, 2, rewritten=True),
    Hazard(_SGPR_VMEM, R.WAIT_STATES, _valu_writes_scalars, _vmem_reads, 5, rewritten=True),
    Hazard(_EXEC_VMEM, R.WAIT_STATES, valu_writes_exec, lambda op: EXEC if op.unit is Unit.VMEM else 0, 5),
    Hazard(
        _LANE_SELECT,
        R.WAIT_STATES,
        _valu_writes_scalars,
        when("pick_lane", lambda op: op.sources[1]),
        4,
        rewritten=True,
    ),
    Hazard(_DIV_FMAS, R.WAIT_STATES, _valu_writes_scalars, named("v_div_fmas", lambda _: VCC), 4),
    Hazard(_ZERO_FLAG, R.WAIT_STATES, _valu_writes_scalars, _reads_zero_flag, 5),
    Hazard(_READLANE, R.LATE_FORWARDING, _valu_writes_vgprs, when("read_lane", lambda op: op.sources[0]), 1),
    Hazard(_EXEC_LANE, R.LATE_FORWARDING, valu_writes_exec, _obeys_exec("read_lane", "pick_lane"), 4),
    Hazard(_DPP_USE, R.WAIT_STATES, _valu_writes_vgprs, when("dpp", lambda op: union(op.sources[:1])), 2),
    Hazard(_DPP_OPERAND, R.WAIT_STATES, _valu_writes_vgprs, when("dpp", _other_operands), 2),
    Hazard(_EXEC_DPP, R.WAIT_STATES, valu_writes_exec, _obeys_exec("dpp"), 5),
    Hazard(_PERMLANE_USE, R.PERMLANE_STATES, _valu_writes_vgprs, when("permlane", valu_reads), 2),
    Hazard(_EXEC_PERMLANE, R.PERMLANE_STATES, _cmpx, _obeys_exec("permlane"), 4),
    Hazard(_CMPX_PERMLANE, R.CMPX_PERMLANE, _cmpx, _obeys_exec("permlane"), 1, clock=_WORKING_VALUS),
    Hazard(_STORE_DATA, R.STORE_DATA, _wide_store(False), valu_writes, 1),
    Hazard(_STORE_DATA, R.LATE_FORWARDING, _wide_store(False), valu_writes, 2),
    Hazard(_BUFFER_STORE_DATA, R.LATE_FORWARDING, _wide_store(True), valu_writes, 1, beyond_llvm=True),
    Hazard(_DOT_USE, R.DOT, when("dot", results), unless("mfma", lambda op: op.reads | op.writes), 3, _dot_wait),
    Hazard(_SETREG, R.WAIT_STATES, _set_register, _named_by("s_setreg", "s_getreg"), 2),
    Hazard(_VSKIP, R.WAIT_STATES, _sets_vskip, lambda op: ANY if op.unit in (Unit.VALU, Unit.VMEM, Unit.LDS) else 0, 2),
    Hazard(_VSKIP, R.WAIT_STATES, named("s_setvskip", lambda _: _MODE), _named_by("s_getreg"), 2),
    Hazard(_M0_USE, R.M0, _salu_writes_m0, _uses_m0, 1, doubtful=_is_buffer_transfer),
    Hazard(_M0_USE, R.M0_BY_GUIDE, _salu_writes_m0, _sends_m0, 1),
    Hazard(_M0_GCN3, R.M0_BY_GUIDE, _salu_writes_m0, _uses_m0, 1, doubtful=_is_buffer_transfer, beyond_llvm=True),
    *_beside_trans(_TRANS_BESIDE, when("trans", valu_writes), _plain_reads),
    *_beside_trans(_TRANS_SOURCE, _trans_reads, _plain_writes(by_llvm=True)),
    *_beside_trans(_TRANS_SOURCE, _trans_reads, _plain_writes(by_llvm=False), beyond_llvm=True),
    Hazard(_SETREG_MODE, R.COEXECUTION, _works, _sets_mode, 2, clock=_V_NOPS, beyond_llvm=True, opened_by_caller=True),
    Hazard(_MODE_MSB, R.COEXECUTION, _sets_mode, named("s_set_vgpr_msb", lambda _: ANY), 1, beyond_llvm=True),
)
