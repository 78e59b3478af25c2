"""In expert scheduling mode, VALU and memory instructions do not wait for each other's VGPRs: s_wait_alu must."""

from wavesmith.judge.checker import constants, masks, modes
from wavesmith.judge.checker.counters import Ticket
from wavesmith.judge.checker.effects import Effects, Unit, alu_wait, most_outstanding, spell_alu_wait
from wavesmith.judge.checker.findings import Report, Rule
from wavesmith.judge.checker.flight import Ages, Flight, Traffic
from wavesmith.judge.checker.flow import Block, Flow, nearest
from wavesmith.judge.checker.masks import VGPRS

_SOURCE = "LLVM's SIInsertWaitcnts.cpp, expert scheduling mode"
EXPERT_SOURCE = Rule(
    "expert-source",
    "in expert scheduling mode, a memory instruction may read its VGPRs until vm_vsrc drops",
    f"{_SOURCE}; ROCm/rocm-libraries#8603",
)
EXPERT_RESULT = Rule(
    "expert-result",
    "in expert scheduling mode, a memory instruction does not wait for a VALU result until va_vdst drops",
    _SOURCE,
    "warning",  # hand-written kernels count on the VALU's fixed latency
)
_SCHED_MODE = 26  # the hardware register
_FIELDS = ("vm_vsrc", "va_vdst")

# Each pipe keeps its own order, so it has a ticket of its own, named for the field and the pipe. The tag is the VGPRs.
# A memory instruction also has an entry on its usual counter, since one that has finished has read its sources.


def check_expert_mode(flow: Flow, report: Report, traffic: Traffic) -> None:
    if not (is_on := modes.where_on(flow, _sets_expert_mode)):
        return
    ops = flow.ops
    own = {op: _ticket(op) for op in traffic.issued}
    pipes = {field: {one.counter for one in own.values() if one and one.queue == field} for field in _FIELDS}

    def wait(flight: Flight[int], field: str, count: int) -> None:
        for counter in pipes[field]:
            flight.retire(counter, count)

    def finish(flight: Flight[int], counter: str, count: int) -> None:
        done = {
            flight.instruction(key) for key in flight.entries if key[0].counter == counter and flight.age(key) >= count
        }
        flight.retire(counter, count)
        for key in [key for key in flight.entries if key[0].queue == "vm_vsrc" and flight.instruction(key) in done]:
            if key in flight.entries:
                flight.retire(key[0].counter, flight.age(key))

    def use(flight: Flight[int], index: int, rule: Rule, field: str, registers: int) -> None:
        met = [
            key for key in flight.entries if key[0].queue == field and key[1] & registers and key[0] != own[ops[index]]
        ]
        if met:
            key = min(met, key=flight.age)
            first, count = flight.instruction(key), min(flight.age(key), most_outstanding(field) - 1)
            problem = (
                "overwritten by {} while {} may need it"
                if rule is EXPERT_SOURCE
                else "used by {} before {} was waited for"
            )
            message = f"{masks.show(key[1] & registers)}: {problem.format(ops[index].opcode, ops[first].opcode)}"
            cure = f"put {spell_alu_wait(field, count)} before it"
            report.add(rule.as_warning() if "prefetch" in ops[first].opcode else rule, first, index, message, cure)
            wait(flight, field, count)

    def transfer(block: Block, arriving: Ages[int]) -> Ages[int]:
        flight = Flight(arriving)
        for index, op in flow.steps(block):
            for field in _FIELDS:
                if (count := alu_wait(op, field)) is not None:
                    wait(flight, field, count)
            for counter, count in traffic.awaited[op].items():
                finish(flight, counter, count)
            if index not in is_on or (ticket := own[op]) is None:
                continue
            use(flight, index, EXPERT_SOURCE, "vm_vsrc", op.writes & VGPRS)
            if not op.valu:
                use(flight, index, EXPERT_RESULT, "va_vdst", (op.reads | op.writes) & VGPRS)
            for each in (ticket, *traffic.issued[op]):
                flight.tick(each)
                flight.add(each, (op.writes if op.valu else op.reads) & VGPRS, index)
            flight.retire(ticket.counter, most_outstanding(ticket.queue))
        return flight.leaving()

    flow.solve(dict.fromkeys(flow.entries, Ages[int]()), transfer, nearest)


def _sets_expert_mode(op: Effects) -> bool | None:
    """An immediate's low 11 bits are the register and the first bit of its field."""
    if not op.opcode.startswith("s_setreg") or op.instruction.immediate & 0x7FF != _SCHED_MODE:
        return None
    value = constants.value_of(op, -1, {})
    return value is None or value & 3 != 0


def _ticket(op: Effects) -> Ticket | None:
    if op.valu:
        pipe = next((trait for trait in ("wmma", "trans") if trait in op.traits), "f64" * ("f64" in op.opcode))
        return Ticket(f"va_vdst {pipe}", True, "va_vdst")
    if op.unit in (Unit.LDS, Unit.VMEM):
        return Ticket(f"vm_vsrc {'flat' if 'flat' in op.traits else op.unit.name}", True, "vm_vsrc")
    return None
