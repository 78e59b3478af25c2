"""RDNA3's and RDNA4's faults with an SGPR that the VALU has read, which is then written and read again.

Both need a wait on the counter of whichever unit wrote: sa_sdst for the SALU, va_vcc or va_sdst for the VALU.
"""

from wavesmith.judge.checker import masks
from wavesmith.judge.checker.effects import Effects, Unit, drains, spell_alu_wait
from wavesmith.judge.checker.findings import Report, Rule
from wavesmith.judge.checker.flow import Block, Flow, nearest
from wavesmith.judge.checker.hazards import llvm
from wavesmith.judge.checker.masks import SGPRS, TTMPS, VCC

MASK_WRITE = Rule(
    "mask-write",
    "in wave64, an SGPR pair or VCC that was read as a lane mask and then rewritten needs a wait before it is read",
    llvm("fixVALUMaskWriteHazard"),
)
SGPR_REWRITE = Rule(
    "sgpr-rewrite",
    "once the VALU has read an SGPR pair, each later write of it needs a wait before it is read",
    "LLVM's AMDGPUWaitSGPRHazards.cpp",
)

_TRACKED = SGPRS | VCC | TTMPS
_COUNTERS = ("sa_sdst", "va_vcc", "va_sdst")
_DS_NOPS_TO_FORGET = {32: 4, 64: 8}

_Writes = dict[tuple[str, int], tuple[int, int]]  # by counter and registers: 0, and the instruction that wrote
_State = tuple[int, _Writes]  # with the registers that the VALU has read


def _join(one: _State, other: _State) -> _State:
    return one[0] | other[0], nearest(one[1], other[1])


def _without(writes: _Writes, *counters: str) -> _Writes:
    return {key: value for key, value in writes.items() if key[0] not in counters}


def _with(writes: _Writes, op: Effects, index: int, registers: int) -> _Writes:
    if not registers:
        return writes
    counter = "sa_sdst" if not op.valu else "va_vcc" if registers & VCC else "va_sdst"
    return writes | {(counter, registers): (0, index)}


def _read(flow: Flow, report: Report, rule: Rule, writes: _Writes, index: int) -> _Writes:
    """Report the writes that an instruction reads too soon, and return those that stay open."""
    op = flow.ops[index]
    if op.opcode.startswith("s_wait"):
        return _without(writes, *(counter for counter in _COUNTERS if drains(op, counter)))
    if op.unit is Unit.SALU:  # the SALU does wait for the VALU's scalar results
        writes = _without(writes, "va_vcc" * bool(op.reads & VCC), "va_sdst" * bool(op.reads & _TRACKED & ~VCC))
    for (counter, registers), (_, first) in writes.items():
        if met := registers & op.reads:
            message = f"{masks.show(met)}: {op.opcode} reads it with no wait after {flow.ops[first].opcode} rewrote it"
            report.add(rule, first, index, message, f"put {_wait(rule, counter)} between them")
            return _read(flow, report, rule, _without(writes, counter), index)
    return writes


def _wait(rule: Rule, counter: str) -> str:
    return spell_alu_wait(counter, opcode="s_waitcnt_depctr" if rule is MASK_WRITE else "s_wait_alu")


def check_mask_writes(flow: Flow, report: Report) -> None:
    def transfer(block: Block, state: _State) -> _State:
        read_as_mask, writes = state
        for index, op in flow.steps(block):
            if op.unit in (Unit.SALU, Unit.VALU):
                writes = _read(flow, report, MASK_WRITE, writes, index) if writes else writes
                writes = _with(writes, op, index, op.writes & _TRACKED if op.writes & read_as_mask else 0)
            read_as_mask = read_as_mask & ~op.writes | op.lane_mask & _TRACKED
        if block.leaves:
            for (counter, registers), (_, first) in writes.items():
                message = f"{masks.show(registers)}: a lane mask is rewritten, and the code ends with no wait"
                report.add(MASK_WRITE, None, first, message, f"put {_wait(MASK_WRITE, counter)} after it")
        return read_as_mask, writes

    flow.solve(dict.fromkeys(flow.entries, (0, _Writes())), transfer, _join)


def check_sgpr_rewrites(flow: Flow, report: Report, strict: bool) -> None:
    """A fragment may run twice, so what its VALU reads anywhere counts as read before; with `strict`, everything."""

    def transfer(block: Block, state: _State) -> _State:
        seen, writes = state
        ds_nops = 0
        for index, op in flow.steps(block):
            ds_nops = ds_nops + 1 if op.opcode == "ds_nop" else 0
            if ds_nops == _DS_NOPS_TO_FORGET[flow.listing.target.wave]:
                seen = 0
            if op.unit is Unit.SMEM or op.opcode.startswith(("buffer", "tbuffer", "image")):
                writes = {}
            elif op.unit in (Unit.SALU, Unit.VALU):
                writes = _read(flow, report, SGPR_REWRITE, writes, index) if writes else writes
                seen |= masks.pairs(op.reads) & _TRACKED if op.valu else 0
                if op.writes & seen & VCC:  # only its last write counts
                    writes = {key: value for key, value in writes.items() if key[1] & ~VCC}
                writes = _with(writes, op, index, op.writes & seen)
        return seen, writes

    own = masks.pairs(masks.union(op.reads for op in set(flow.ops) if op.valu))
    by_caller = _TRACKED if strict or flow.listing.compiled else 0 if flow.kernel_entries else own & _TRACKED
    starts = {entry: (0 if entry in flow.kernel_entries else by_caller, _Writes()) for entry in flow.entries}
    flow.solve(starts, transfer, _join)
