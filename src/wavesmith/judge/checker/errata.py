"""What a chip runs wrongly though its guide allows it, a row each. docs/errata.md lists them, with the LLVM read.

An Erratum is a form that forms.py recognises. A Hazard lies at a distance, and distances.py follows it.
"""

import re

from wavesmith.judge.checker import forms, masks
from wavesmith.judge.checker.effects import Effects, Unit, drains, hardware_register
from wavesmith.judge.checker.findings import Rule
from wavesmith.judge.checker.forms import Erratum
from wavesmith.judge.checker.hazards import ANY, STATES, Clock, Hazard, llvm, named
from wavesmith.judge.checker.masks import SCALARS, VCC, VCC_HI, VCC_LO, VGPRS
from wavesmith.judge.families import R, RuleSet

_ENDS = 1 << 10  # more ticks than any hazard lasts
_BASE_SGPRS = {20: masks.span("s", 102, 1), 21: masks.span("s", 103, 1)}  # by the hardware register of each half
_FLOAT_ATOMIC = re.compile(r"\w+_atomic_f(min|max|cmpswap)")


def _reads_scratch_base(op: Effects) -> int:
    if op.opcode == "s_getreg_b32":
        return _BASE_SGPRS.get(hardware_register(op), 0)
    halves = zip(("lo", "hi"), _BASE_SGPRS.values(), strict=True)
    return masks.union(sgpr for half, sgpr in halves if forms.names(op.instruction, f"src_flat_scratch_base_{half}"))


def _sgpr_writes(op: Effects) -> int:
    if drains(op, "sa_sdst") and drains(op, "va_sdst"):
        return _ENDS
    return op.unit in (Unit.SALU, Unit.VALU) and op.writes & SCALARS != 0


def _limits_tensors(op: Effects) -> int:
    return op.opcode == "s_wait_idle" or (op.opcode == "s_wait_tensorcnt" and op.instruction.immediate <= 10)


def _half_of_vcc(op: Effects) -> int:
    return VCC if op.writes & VCC in (VCC_LO, VCC_HI) else 0


_SGPR_WRITES = Clock("SGPR write", _sgpr_writes, lambda _: "put s_wait_alu 0xf1fe (sa_sdst = va_sdst = 0) before it")
_TENSOR_WAITS = Clock("wait on tensorcnt", _limits_tensors, lambda _: "put s_wait_tensorcnt 10, or less, before it")
_VCC_WRITES = Clock(
    "write of all of VCC", lambda op: op.writes & VCC == VCC, lambda _: "put s_mov_b64 vcc, vcc before it"
)
_IDLE_STATES = STATES._replace(ticks=lambda op: _ENDS if op.valu or "s_waitcnt" in op.opcode else STATES.ticks(op))
_is_tensor = named("tensor_", lambda _: ANY)

_SHIFT_64 = Rule(
    "shift-last-vgpr", "a 64-bit shift misreads an amount in the wave's last VGPR", llvm("fixShift64HighRegBug")
)
_CLAUSE = Rule(
    "clause-length", "a clause has at most 32 instructions on RDNA3 and 4, and else 63", "LLVM's MaxHardClauseLength"
)


def _shift_64(rule_set: RuleSet, beyond_llvm: bool) -> Erratum:
    return Erratum(
        _SHIFT_64,
        rule_set,
        r"v_(lshl|lshr|ashr)rev_[bi]64",
        lambda place: place.is_last_vgpr(place.op.sources[0] & VGPRS, 8),
        "takes its amount from the wave's last VGPR",
        "move the amount to another VGPR, or declare one more",
        beyond_llvm,
    )


ERRATA = (
    Erratum(
        Rule(
            "vopd-parity",
            "a VOPD pair may not wait for one of two first, or two second, sources of equal parity",
            "LLVM's VOPDInterlockHazard",
        ),
        R.VOPD_PARITY,
        "v_dual_",
        forms.has_equal_parity,
        "and its other half read VGPRs of equal parity in the same place",
        "make one of them even and the other odd, or split the pair",
        beyond_llvm=True,
    ),
    Erratum(
        Rule(
            "fp8-widen", "the conversion of one 8-bit float to f32 is reliable only with SDWA", "LLVM's CvtFP8VOP1Bug"
        ),
        R.FP8_WIDEN,
        r"v_cvt_f32_[fb][pf]8",
        lambda place: place.op.instruction.suffix != "sdwa",
        "has no SDWA",
        "add _sdwa and src0_sel:BYTE_0",
    ),
    Erratum(
        Rule(
            "packed-select",
            "packed f32 can go wrong when its low lane takes the high half of a later source",
            "ROCm/rocMLIR#2459; ROCm's GCNHazardRecognizer::fixPkF32InvalidOpSel",
        ),
        R.PACKED_SELECT,
        r"v_pk_(fma|add|mul)_f32",
        forms.selects_badly,
        "has an op_sel that this chip runs wrongly",
        "let only the first source have op_sel set, or use two plain instructions",
        beyond_llvm=True,
    ),
    Erratum(
        Rule(
            "kernel-opening",
            "a wave's first vector instructions must be v_nop and a memory instruction outside any clause",
            "LLVM's RequiresInitialUnclausedVmem",
        ),
        R.CDNA5_ERRATA,
        None,
        forms.opens_badly,
        "does not open with v_nop and a prefetch",
        "open with s_mov_b64 s[64:65], 0, then v_nop, then global_prefetch_b8 v0, s[64:65] scope:SCOPE_SE",
        beyond_llvm=True,
    ),
    Erratum(
        Rule("user-sgprs", "wave32 starts rightly only with 16 user and system SGPRs", "LLVM's UserSGPRInit16Bug"),
        R.USER_SGPRS,
        None,
        forms.has_few_sgprs,
        "starts with fewer than 16 user and system SGPRs",
        "raise .amdhsa_user_sgpr_count until they come to 16; the workgroup's ids move up with it",
    ),
    Erratum(
        Rule("mad-overlap", "a 64-bit multiply-add can read its own result as a source", "LLVM's MADIntraFwdBug"),
        R.MAD_64,
        r"v_mad_[iu]64_",
        forms.overwrites_a_source,
        "overwrites one of its sources",
        "give the result VGPRs of its own",
    ),
    Erratum(
        Rule("dot-select", "a dot product cannot pick the halves of its factors", "LLVM's DOTOpSelHazard"),
        R.DOT_SELECT,
        "v_dot",
        forms.selects_factors,
        "has op_sel or op_sel_hi on a factor",
        "move the halves into place first",
    ),
    _shift_64(R.SHIFT_64, beyond_llvm=False),
    _shift_64(R.LATE_SHIFT_64, beyond_llvm=True),
    Erratum(
        Rule(
            "vopd-last-vgpr",
            "beside an f64 operation, a pair's second half misreads the wave's last VGPR",
            "LLVM's VOPD3F64OPYSrcHazard",
        ),
        R.CDNA5_ERRATA,
        r"v_dual_\w+_f64",
        forms.dual_reads_last_vgpr,
        "is paired with a read of the wave's last VGPR",
        "use another VGPR, declare one more, or split the pair",
        beyond_llvm=True,
    ),
    Erratum(
        Rule("scratch-offset", "a negative offset beside an SGPR address faults", "LLVM's NegativeScratchOffsetBug"),
        R.SCRATCH_OFFSET,
        "scratch_",
        forms.has_negative_offset,
        "adds a negative offset to an SGPR",
        "add the offset to the SGPR first",
        beyond_llvm=True,
    ),
    Erratum(
        Rule(
            "store-across-mfma",
            "an f64 MFMA hides a VALU result from the memory instruction after it",
            llvm("checkMAIVALUHazards"),
        ),
        R.MFMA_2,
        "v_mfma_f64",
        forms.stores_across,
        "lies between a VALU instruction and a memory instruction that reads its result",
        "put s_nop 0 after it",
    ),
    Erratum(
        Rule(
            "store-across-move",
            "an AGPR move hides a VALU result from the memory instruction after it",
            llvm("checkMAILdStHazards"),
        ),
        R.MFMA_1,
        "v_accvgpr_",
        forms.stores_across_agpr_move,
        "lies between a VALU instruction and a memory instruction that reads its result",
        "put s_nop 0 after it",
    ),
    Erratum(_CLAUSE, R.CLAUSE_32, "s_clause", forms.clause_of_more_than(32), "covers over 32 instructions", "split it"),
    Erratum(_CLAUSE, R.CLAUSE_63, "s_clause", forms.clause_of_more_than(63), "covers 64 instructions", "split it"),
    Erratum(
        Rule("dealloc", "a wave can give up its VGPRs only after s_nop", "LLVM's requiresNopBeforeDeallocVGPRs"),
        R.DEALLOC,
        "s_sendmsg$",
        lambda place: "MSG_DEALLOC_VGPRS" in place.op.instruction.text and place.near(-1).opcode != "s_nop",
        "gives up the VGPRs with no s_nop before it",
        "put s_nop 0 before it",
    ),
    Erratum(
        Rule(
            "getreg-idle",
            "STATUS, STATE_PRIV and the exception flags can be read only when the ALUs are idle",
            llvm("fixGetRegWaitIdle"),
        ),
        R.CDNA5_ERRATA,
        "s_getreg_b32",
        forms.reads_status_early,
        "reads the wave's state with no wait",
        "put s_wait_alu 0 before it",
    ),
    Erratum(
        Rule(
            "async-barrier",
            "an asynchronous arrival at an LDS barrier must be alone in its pipe",
            llvm("fixDsAtomicAsyncBarrierArriveB64"),
        ),
        R.CDNA5_ERRATA,
        "ds_atomic_async_barrier_arrive_b64",
        lambda place: not (drains(place.near(-1), "vm_vsrc") and drains(place.near(1), "vm_vsrc")),
        "lacks a wait on each side",
        "put s_wait_alu 0xffe3 (vm_vsrc = 0) before it and after it",
    ),
    Erratum(
        Rule(
            "perm-follower", "a one-cycle VALU instruction must follow v_perm_pk16 at once", llvm("fixVPermPk16Hazard")
        ),
        R.CDNA5_ERRATA,
        "v_perm_pk16_",
        forms.lacks_quick_follower,
        "is not followed by a one-cycle VALU instruction",
        "put v_nop after it",
        beyond_llvm=True,
    ),
    Erratum(
        Rule(
            "scratch-base-wide",
            "a 64-bit SALU instruction cannot read the high half of the scratch base",
            "LLVM's FlatScratchHiInB64InstHazard",
        ),
        R.CDNA5_ERRATA,
        r"s_\w+64",
        forms.widens_scratch_base,
        "reads src_flat_scratch_base_hi",
        "copy it to an SGPR first",
    ),
    Erratum(
        Rule(
            "setreg-banks",
            "any write of MODE also sets the VGPR banks, from bits 12 to 19 of its value",
            "LLVM's SetregVGPRMSBFixup",
        ),
        R.SETREG_BANKS,
        "s_setreg_imm32_b32",
        forms.loses_banks,
        "changes the banks that s_set_vgpr_msb chose",
        "put s_nop 0 and s_set_vgpr_msb after it",
        beyond_llvm=True,
    ),
    Erratum(
        Rule("endless-sleep", "s_monitor_sleep needs a time limit", "LLVM's NoSleepForever"),
        R.ENDLESS_SLEEP,
        "s_monitor_sleep",
        lambda place: place.op.instruction.immediate & 0x8000,
        "asks to sleep for ever",
        "give it 0x2000, the longest time",
        beyond_llvm=True,
    ),
    Hazard(
        Rule(
            "scratch-base",
            "a recent write of s102 or s103 is forwarded in place of the scratch base",
            llvm("fixScratchBaseForwardingHazard"),
        ),
        R.CDNA5_ERRATA,
        lambda op: op.writes & masks.span("s", 102, 2),
        _reads_scratch_base,
        10,
        clock=_SGPR_WRITES,
    ),
    Hazard(
        Rule("tensor-depth", "at most 11 tensor transfers may be in flight", llvm("fixTDM")),
        R.CDNA5_ERRATA,
        _is_tensor,
        _is_tensor,
        1,
        clock=_TENSOR_WAITS,
        beyond_llvm=True,
    ),
    Hazard(
        Rule("denorm-mode", "s_denorm_mode can overtake a float atomic", llvm("checkFPAtomicToDenormModeHazard")),
        R.DENORM_MODE,
        lambda op: ANY if _FLOAT_ATOMIC.match(op.opcode) else 0,
        named("s_denorm_mode", lambda _: ANY),
        3,
        clock=_IDLE_STATES,
    ),
    Hazard(
        Rule("stale-vccz", "a write of half of VCC does not update VCCZ", "LLVM's partialVCCWritesUpdateVCCZ"),
        R.STALE_VCCZ,
        _half_of_vcc,
        named("s_cbranch_vcc", lambda _: VCC),
        1,
        clock=_VCC_WRITES,
    ),
)
