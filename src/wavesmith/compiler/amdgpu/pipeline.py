"""One attempt at a fragment: every pass, under one plan."""

from dataclasses import dataclass, replace

from wavesmith.compiler.amdgpu import arithmetic, choices, conversions  # noqa: F401 (they register selection's handlers)
from wavesmith.compiler.amdgpu.allocate import Attempt, allocate
from wavesmith.compiler.amdgpu.builder import Builder
from wavesmith.compiler.amdgpu.packs import Pack
from wavesmith.compiler.amdgpu.placement import Layout
from wavesmith.compiler.amdgpu.plan import Order, Plan
from wavesmith.compiler.amdgpu.schedule import schedule
from wavesmith.compiler.amdgpu.selection import Group, Selection
from wavesmith.compiler.amdgpu.vopd import shorten
from wavesmith.compiler.machine.hazards import ALU
from wavesmith.compiler.machine.ir import (
    Code,
    Const,
    Instruction,
    Ref,
    Side,
    Value,
    cells_read,
    cells_written,
    file_of,
    valu_or_store,
)
from wavesmith.compiler.machine.opcodes import Unit
from wavesmith.compiler.machine.waits import Tracker
from wavesmith.fragment import Register
from wavesmith.targets import Target


@dataclass(frozen=True)
class Selected:
    code: Code
    masks: int  # that fit in VCC and the SGPRs that constants have left

    @property
    def issued(self) -> list[Instruction]:
        """If every pair fuses."""
        return [each for each in (*self.code.setup, *self.code.body) if not each.follows]


def finish(selected: Selected, layout: Layout, order: Order, most_vgprs: float) -> Attempt | None:
    code, target = selected.code, layout.target
    homes = {ref.cell(): register for ref, register in code.results}
    scheduled = Code(code.setup, schedule(code, layout, homes, order, selected.masks), code.results)
    allocated = allocate(scheduled, layout, most_vgprs)
    if allocated is None:
        return None
    setup, body = shorten(allocated.setup, target), shorten(allocated.body, target)
    setup, body = _with_waits(setup, body, target, list(homes.values()))
    return Attempt(setup, body, allocated.temporaries)


def _with_waits(
    setup: list[Instruction], body: list[Instruction], target: Target, outputs: list[Register]
) -> tuple[list[Instruction], list[Instruction]]:
    """The body may come right after `setup` or itself, and be followed at once by a VALU instruction or a store."""
    tracker = Tracker(target, (*ALU, Unit.STORE), eager=True)
    reads, writes = cells_read(body), cells_written(body)
    # The body should not pay, each time that it runs, for what setup did. So setup ends with its own waits.
    setup = tracker.resolve([*setup, *valu_or_store(reads, writes)])
    vgprs = [cell for cell in (*reads, *writes) if file_of(cell) == "v"]
    next_run = [replace(first, neighbour=Side.LATER) for first in body[:1]]
    return setup, tracker.resolve([*body, *valu_or_store(outputs, vgprs), *next_run])


def select(packs: list[Pack], layout: Layout, plan: Plan) -> Selected:
    """`packs` has one for each output, with legal graphs."""
    code, width = Builder(layout, plan.hoists), layout.placement.width
    selection = Selection(code, plan, [root for pack in packs for root in pack.prepared])
    uniforms, outputs = Group(selection, ()), list(zip(packs, layout.outputs, strict=True))
    selection.homes = {pack.prepared[0]: port for pack, port in outputs if port.fmt is pack.prepared[0].fmt}
    waiting: list[list[list[Ref]]] = [[[] for _ in pack.prepared] for pack in packs]
    unfilled = [iter(port.registers) for port in layout.outputs]
    results: dict[Register, Ref] = {}
    for code.group, first in enumerate(range(0, width, plan.group_size)):
        group = Group(selection, range(first, min(first + plan.group_size, width)), uniforms)
        group.run()
        for (pack, port), parts, registers in zip(outputs, waiting, unfilled, strict=True):
            for root, part in zip(pack.prepared, parts, strict=True):
                lanes = group.lanes(root) if pack.takes_modifiers else group.refs(root)
                part += [code.in_vgpr(lane) if isinstance(lane, Const) else lane for lane in lanes]
            while len(parts[0]) >= pack.elements or (parts[0] and group.elements[-1] == width - 1):
                start = group.elements[-1] + 1 - len(parts[0])
                taken = [[part.pop(0) for _ in part[: pack.elements]] for part in parts]
                code.note = f"[{','.join(map(str, range(start, start + len(taken[0]))))}] {port.name}, as {port.fmt}"
                code.eager = plan.group_size == 1
                words, code.eager = pack.gather(code, taken), False
                for word in words:
                    register = next(registers)
                    results[register] = _own_value(code, word, register)
    setup, body = ([each.mapped(Ref.resolved) for each in part] for part in (code.setup, code.body))
    placed = [(ref.resolved(), register) for register, ref in results.items()]
    return Selected(Code(setup, body, placed), 1 + code.spare_sgprs // (layout.target.wave // 32))


def _own_value(code: Builder, word: Ref, register: Register) -> Ref:
    """A result needs a copy if it is an input that lies elsewhere, a uniform value, or another result too."""
    if word.cell() == register:
        return word
    if isinstance(word.base, Value) and word.cell() in code.unclaimed:
        del code.unclaimed[word.cell()]
        return word
    return code.emit("v_mov_b32", word)
