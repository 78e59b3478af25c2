"""Follow an emulated run, and report whatever reaches a register or a byte that an access in flight still owns.

An access is in flight until a wait on its counter covers it. One that a wave has not waited for when it signals a
barrier stays in flight for the other waves until the next barrier: they cannot know of a later wait.
Accesses with no barrier at all between them are races. The emulator finds those in LDS itself.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np

from wavesmith.judge.checker import masks
from wavesmith.judge.checker.barriers import LDS_BARRIER
from wavesmith.judge.checker.counters import Ticket, largest, spell_wait, tickets, waits
from wavesmith.judge.checker.effects import Effects, Unit, decode
from wavesmith.judge.checker.findings import Finding, Rule, finding
from wavesmith.judge.checker.footprints import Footprint, races
from wavesmith.judge.checker.lds import is_barrier
from wavesmith.judge.checker.run_rules import EARLY_OVERWRITE, GLOBAL_RACE, MEMORY_ORDER, MISALIGNED_TRANSFER, RACE_CURE
from wavesmith.judge.checker.transfers import LDS_TRANSFER
from wavesmith.judge.checker.waits import LOAD_OVERWRITE, LOAD_USE
from wavesmith.judge.emulator import control
from wavesmith.judge.emulator.machine import M0, VSKIP, Machine
from wavesmith.judge.emulator.memory import Access, Span, Verb
from wavesmith.judge.emulator.renumbering import renumbered
from wavesmith.judge.listing import Instruction, Kernel, Listing

_Line = tuple[str, bool]  # a counter, and whether these of its accesses end in order
_LOGGED_ACCESSES = 1 << 22  # of global memory; past so many with no barrier, races are looked for piece by piece


@dataclass(eq=False)
class _Pending:
    """One instruction, as some waves issued it together."""

    instruction: Instruction
    tickets: tuple[Ticket, ...]
    route: str
    registers: int
    footprints: list[Footprint]
    serials: dict[_Line, np.ndarray]  # for each wave, its place in each line; 0 if the wave did not issue it
    crossing: np.ndarray  # the waves that have signalled the coming barrier with it in flight


class RunWatcher:
    """A Watcher of the emulator."""

    def __init__(self, listing: Listing, kernel: Kernel) -> None:
        self.found: dict[tuple[int, str], Finding] = {}  # by the later instruction's address, and the kind
        self.reached: set[int] = set()  # addresses
        self.branches: dict[int, set[bool]] = defaultdict(set)  # by address: the ways that waves went
        self._listing, self._facts = listing, listing.facts
        self._decoded: dict[tuple[str, int, int], Effects] = {}
        self._tickets = cache(lambda op: tickets(op, listing.facts))
        self._waits = cache(lambda op: waits(op, listing.facts))
        # Up to CDNA4 a group's waves share one vector cache, which serves them in order (AMDGPUUsage, Memory Model).
        self._one_cache = self._facts.counters == "joint" and not kernel.descriptor.get("tg_split")

    def start(self, waves: int, group_waves: int) -> None:
        self._waves, self._group_waves = waves, group_waves
        self._issued: dict[_Line, np.ndarray] = defaultdict(lambda: np.zeros(waves, np.int64))
        self._landed: dict[_Line, np.ndarray] = defaultdict(lambda: np.zeros(waves, np.int64))
        self._pending: list[_Pending] = []
        self._busy = 0
        self._touched: list[Footprint] = []
        self._signalled = np.zeros(waves, bool)
        self._crossing: dict[_Pending, None] = {}
        self._carried: list[tuple[_Pending, Footprint]] = []
        self._unordered: list[Footprint] = []  # in global memory, since the last barrier
        self._logged = 0

    def touch(self, access: Access, span: Span, verb: Verb, rows: np.ndarray | None) -> None:
        memory, waves = access.memory, access.waves_of(span)
        if span.addresses is not None:
            self._check_alignment(access, span.addresses)
        if span.content is memory.lds:
            space, offsets = "LDS", span.places - waves // self._group_waves * memory.lds_bytes
        elif span.content is not memory.scratch and span.content.flags.writeable:
            space, offsets = memory.name_of(span.content), span.places
        else:
            return
        new = Footprint(
            access.instruction, span.content, space, verb, access.size, offsets, waves, self._group_waves, rows
        )
        if len(waves):
            self._touched.append(new)
            if space != "LDS" and self._group_waves > 1:
                self._unordered.append(new)
                self._logged += len(waves) + 256

    def _check_alignment(self, access: Access, addresses: np.ndarray) -> None:
        instruction = access.instruction
        is_transfer = "_lds_" in instruction.opcode or "lds" in instruction.modifiers
        if is_transfer and self._facts.m0_places_transfers and access.size >= 4 and (past := (addresses % 4).max()):
            message = f"{instruction.opcode} loads into LDS from an address that is {past} past a multiple of 4"
            self._report(MISALIGNED_TRANSFER, None, instruction, message, "align it, or load into registers")

    def step(self, instruction: Instruction, machine: Machine) -> None:
        ids, opcode = machine.ids, instruction.opcode
        self.reached.add(instruction.address)
        if self._logged > _LOGGED_ACCESSES:
            self._find_races()
        if machine.s[VSKIP].any() and control.can_skip(instruction):
            ids = ids[control.unskipped(machine)]
        op = self._effects(instruction, machine)
        if awaited := self._waits(op):
            self._wait(ids, awaited)
        if (op.reads | op.writes) & self._busy:
            self._check_registers(instruction, op, ids)
        if self._tickets(op):
            self._issue(instruction, op, ids)
        elif self._touched:  # an operand that is read from LDS, and has come by the next instruction
            reader = _Pending(instruction, (), "lds", 0, [], {}, self._signalled)
            self._check_bytes(reader, self._touched.pop())
        elif is_barrier(op):
            self._signal(ids)
        elif opcode.startswith("s_endpgm"):
            self._wait(ids, {counter: 0 for counter, _ in self._issued})
        elif condition := control.CONDITIONS.get(opcode.removeprefix("s_cbranch_")):
            self.branches[instruction.address].update(condition(machine).tolist())

    def barrier(self) -> None:
        self._find_races()
        self._carried = [(one, each.of_waves(one.crossing)) for one in self._crossing for each in one.footprints]
        for one in self._crossing:
            one.crossing[:] = False
        self._crossing, self._signalled[:] = {}, False

    def _find_races(self) -> None:
        for race in races(self._unordered):
            self._report(GLOBAL_RACE, race.other, race.instruction, race.message, RACE_CURE)
        self._unordered, self._logged = [], 0

    def _effects(self, instruction: Instruction, machine: Machine) -> Effects:
        """With the registers that the wave truly reaches."""
        state = machine.renumbering
        key = instruction.text, state, int(machine.scalar(M0)[0, 0]) & 0xFF if state >> 8 else 0
        if key not in self._decoded:
            self._decoded[key] = decode(renumbered(instruction, *key[1:]), self._listing.target)
        return self._decoded[key]

    def _in_flight(self, one: _Pending) -> np.ndarray:
        first, *others = (serials > self._landed[line] for line, serials in one.serials.items())
        return first | others[0] if others else first

    def _wait(self, ids: np.ndarray, counts: dict[str, int]) -> None:
        has_moved = False
        for line, issued in self._issued.items():
            count = counts.get(line[0])
            if count is not None and (line[1] or count == 0):
                behind = ids[issued[ids] - count > self._landed[line][ids]]
                self._landed[line][behind] = issued[behind] - count
                has_moved |= len(behind) > 0
        if has_moved:
            self._pending = [one for one in self._pending if self._in_flight(one).any()]
            self._busy = masks.union(one.registers for one in self._pending)

    def _signal(self, ids: np.ndarray) -> None:
        self._signalled[ids] = True
        for one in self._pending:
            one.crossing[ids] = self._in_flight(one)[ids]
            if one.crossing.any():
                self._crossing[one] = None

    def _issue(self, instruction: Instruction, op: Effects, ids: np.ndarray) -> None:
        own, footprints, self._touched = self._tickets(op), self._touched, []
        issuing, serials = np.zeros(self._waves, bool), {}
        issuing[ids] = True
        for ticket in own:
            line = ticket.counter, ticket.in_order
            self._issued[line] += issuing
            serials[line] = self._issued[line] * issuing
        crossing = self._signalled & issuing
        new = _Pending(instruction, own, _route(op, own), op.writes & ~masks.SCC, footprints, serials, crossing)
        for footprint in footprints:
            self._check_bytes(new, footprint)
        self._pending.append(new)
        self._busy |= new.registers
        if crossing.any():
            self._crossing[new] = None
        self._wait(ids, {name: largest(name, self._facts) for name, _ in serials})  # a full counter stalls the wave

    def _check_registers(self, instruction: Instruction, op: Effects, ids: np.ndarray) -> None:
        queues = {ticket.queue for ticket in self._tickets(op)} - {""}
        for one in reversed(self._pending):
            used, overwritten = one.registers & op.reads, one.registers & op.writes
            if not used and (not overwritten or all(ticket.queue in queues for ticket in one.tickets)):
                continue
            if len(waves := ids[self._in_flight(one)[ids]]):
                rule, verb = (LOAD_USE, "read") if used else (LOAD_OVERWRITE, "overwritten")
                message = (
                    f"{masks.show(used or overwritten)}: {verb} by {op.opcode} in wave {waves[0] % self._group_waves} "
                    f"before {one.instruction.opcode} was waited for"
                )
                self._report(rule, one.instruction, instruction, message, f"put {self._cure(one, waves[0])} before it")

    def _check_bytes(self, new: _Pending, later: Footprint) -> None:
        for one in reversed(self._pending):
            if not _keeps_order(one, new, later):
                for earlier in filter(later.may_clash, one.footprints):
                    met = earlier.met_by_own_wave(later) & self._in_flight(one)[later.waves]
                    if met.any():
                        cure = f"put {self._cure(one, later.waves[met.argmax()])} before it"
                        self._report_bytes(one, earlier, new, later, int(met.argmax()), cure, across=False)
        for one, earlier in reversed(self._carried):
            is_ordered = self._one_cache and one.route == new.route == "vector" and later.space != "LDS"
            if not is_ordered and later.may_clash(earlier):
                met = earlier.met_by_other_wave(later)
                if met.any():
                    cure = f"wait for the first before the barrier, as {self._cure(one, None)} does"
                    self._report_bytes(one, earlier, new, later, int(met.argmax()), cure, across=True)

    def _report_bytes(
        self, one: _Pending, earlier: Footprint, new: _Pending, later: Footprint, access: int, cure: str, across: bool
    ) -> None:
        if later.space != "LDS":
            rule = MEMORY_ORDER
        elif one.route != "lds":
            rule = LDS_TRANSFER
        elif new.route != "lds" and later.verb != "reads":
            rule = EARLY_OVERWRITE
        else:
            rule = LDS_BARRIER if across else LDS_TRANSFER
        whose, when = ("another wave's", "before the barrier") if across else ("its own", "yet")
        message = (
            f"{later.describe(access)}, which {whose} {one.instruction.opcode} {earlier.verb}; "
            f"that was not waited for {when}"
        )
        self._report(rule, one.instruction, new.instruction, message, cure)

    def _cure(self, one: _Pending, wave: int | None) -> str:
        counts = {
            line[0]: 0 if wave is None or not line[1] else int(self._issued[line][wave] - serials[wave])
            for line, serials in one.serials.items()
        }
        return " and ".join(spell_wait(counter, count, self._facts) for counter, count in sorted(counts.items()))

    def _report(self, rule: Rule, first: Instruction | None, second: Instruction, message: str, cure: str) -> None:
        if (second.address, rule.name) not in self.found:
            self.found[second.address, rule.name] = finding(rule, first, second, message, cure)


def _route(op: Effects, own: tuple[Ticket, ...]) -> str:
    """The queue in which an instruction goes to memory."""
    if own[0].counter in ("asynccnt", "tensorcnt"):
        return own[0].counter
    return {Unit.LDS: "lds", Unit.SMEM: "scalar"}.get(op.unit, "vector")


def _keeps_order(one: _Pending, new: _Pending, later: Footprint) -> bool:
    """Whether one wave's two accesses of the same bytes happen in order with no wait."""
    if later.space == "LDS":
        routes = {"lds" if each.instruction.opcode.startswith("flat_") else each.route for each in (one, new)}
        return len(routes) == 1 and routes != {"asynccnt"}  # CDNA5 §10.8
    return one.route == new.route != "scalar"
