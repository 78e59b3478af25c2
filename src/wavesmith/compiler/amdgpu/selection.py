"""Instruction selection. In: legal graphs and a plan. Out: SSA code, one group of elements after another."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence

from wavesmith.compiler.amdgpu import halves
from wavesmith.compiler.amdgpu.builder import Builder
from wavesmith.compiler.amdgpu.plan import Plan
from wavesmith.compiler.machine.ir import Const, Operand, Ref, number_const
from wavesmith.formats import I32
from wavesmith.fragment import Port, Register
from wavesmith.language.graph import Node, Op, describe, is_const, walk
from wavesmith.targets import Feature

Lanes = Sequence[Operand]  # one operand for each element of a group
Handler = Callable[["Group", Node], Lanes]
HANDLERS: dict[Op, Handler] = {}

_AT_THEIR_USE = (Op.CMP, Op.INPUT, Op.SCALAR, Op.CONST, Op.NEG, Op.ABS)  # so that they hold no register before it
_SIGNS = {Op.ADD: "+", Op.MUL: "*", Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>"}
_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def handles(*ops: Op) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


class Selection:
    """What the groups of one fragment have in common."""

    def __init__(self, code: Builder, plan: Plan, roots: Sequence[Node]) -> None:
        self.code, self.plan = code, plan
        nodes = walk(roots)
        self.users: dict[Node, list[Node]] = defaultdict(list)
        self._need: dict[Node, int] = {}
        self.names: dict[Node, str] = {}
        self.formulas: dict[Node, str] = {}
        counts = {True: 0, False: 0}
        for value in nodes:
            for arg in value.args:
                self.users[arg].append(value)
            needs = sorted((self._need[arg] for arg in value.args), reverse=True)
            self._need[value] = 0 if value.uniform else max((n + at for at, n in enumerate(needs) if n), default=1)
            self.formulas[value] = formula = self._formula(value)
            if value.op in _AT_THEIR_USE or (value.op is Op.BITCAST and value.args[0].fmt.bits == 32):
                self.names[value] = formula
            else:
                counts[value.uniform] += 1
                self.names[value] = f"{'u' if value.uniform else 't'}{counts[value.uniform]}"
        self.order = [value for value in self.in_order(roots, ()) if not value.uniform]
        self.homes: dict[Node, Port] = {}  # the outputs that are a node as it is
        self.half_filled: dict[tuple[Node, int], Ref] = {}  # their registers, where two groups fill each
        self.from_agprs: dict[Register, Ref] = {}
        self.random_state: tuple[Ref, Ref] | None = None

    def in_order(self, roots: Iterable[Node], done: Container[Node]) -> list[Node]:
        """Operands first, and of those the one that needs most registers (Sethi and Ullman's order)."""
        order = walk(roots, first=lambda arg: -self._need[arg], done=done)
        return [value for value in order if value.op not in _AT_THEIR_USE]

    def _formula(self, value: Node) -> str:
        if not value.args:
            is_pattern = is_const(value) and value.fmt is I32 and abs(value.attr) > 4096
            return hex(I32.encode(value.attr)) if is_pattern else describe(value).removesuffix("()")
        args = [self.names[arg] for arg in value.args]
        if value.op is Op.CMP and value.attr in _RELATIONS:
            return f"{args[0]} {_RELATIONS[value.attr]} {args[1]}"
        if value.op in (Op.NEG, Op.ABS) or (value.op is Op.BITCAST and value.args[0].fmt.bits == 32):
            return {Op.NEG: "-{}", Op.ABS: "|{}|"}.get(value.op, "{}").format(args[0][:40])
        if value.op is Op.SELECT:
            return f"{args[1]} if {args[0]} else {args[2]}"
        name = value.attr.removeprefix("v_") if value.op in (Op.NATIVE, Op.CMP) else value.op.name.lower()
        name = value.fmt.name if value.op is Op.CONVERT else name
        text = (
            f" {_SIGNS[value.op]} ".join(args).replace("+ -", "- ")
            if value.op in _SIGNS
            else f"{name}({', '.join(args)})"
        )
        return f"clamp01({text})" if value.attr and value.op not in (Op.NATIVE, Op.CMP) else text


class Group:
    """One or two neighbouring elements; with none, the values that all elements share.

    The others are given that group as `uniforms`. If the selection held it, each attempt's code would lie in a cycle
    until the collector found it.
    """

    def __init__(self, selection: Selection, elements: Sequence[int], uniforms: "Group | None" = None) -> None:
        self.selection, self.code, self.plan = selection, selection.code, selection.plan
        self.target = selection.code.target
        self.elements, self.uniforms = elements, uniforms
        self.count = len(elements) or 1
        self.values: dict[Node, Lanes] = {}
        self.final: dict[Node, Operand] = {}  # uniform values, as the body reads them
        self.masks: dict[tuple[Node, int, bool], Ref] = {}

    def run(self) -> None:
        self.code.step = 0
        for value in self.selection.order:
            self.lanes(value)
            self.code.step += 1

    def lanes(self, value: Node) -> Lanes:
        if is_const(value):
            return [number_const(value.attr, value.fmt)] * self.count
        if value.uniform and self.elements:
            return [self._uniform(value)] * self.count
        if value not in self.values:
            self.values[value] = HANDLERS[value.op](self, value)
        return self.values[value]

    def refs(self, value: Node) -> list[Ref]:
        """The lanes in registers, with no modifier pending."""
        lanes = [self.code.in_vgpr(lane) if isinstance(lane, Const) else lane for lane in self.lanes(value)]
        self.annotate(value)
        return halves.without_modifiers(self.code, lanes)

    def bits(self, value: Node) -> Lanes:
        return self.lanes(value) if is_const(value) else self.refs(value)

    def half_results(self, value: Node, reaches_halves: bool) -> list[Ref]:
        """Where 16-bit results go: two to a register where the instruction can do that, else one to each."""
        code, shared = self.code, self.selection.half_filled
        port = self.selection.homes.get(value)
        if not reaches_halves:
            return [code.new() for _ in range(self.count)]
        if self.count == 1 and self.elements and port and port.stride == 16 and self.plan.group_size == 1:
            return [shared.setdefault((value, self.elements[0] // 2), code.new()).half(self.elements[0] % 2)]
        both = code.new()
        alone = self.count == 1 and not self.target.has(Feature.TRUE16)
        return [both] if alone else [both.half(index) for index in range(self.count)]

    def annotate(self, value: Node, lane: int | None = None) -> None:
        """Say, beside the next instructions, what they compute."""
        elements = self.elements if lane is None else self.elements[lane : lane + 1]
        name, formula = self.selection.names[value], self.selection.formulas[value]
        where = f"[{','.join(map(str, elements))}] " if elements else ""
        self.code.note = where + (formula if name == formula else f"{name} = {formula}")

    def _uniform(self, value: Node) -> Operand:
        selection, code = self.selection, self.code
        shared = self.uniforms if self.uniforms and code.hoists else Group(selection, ())
        if value not in shared.final:
            with code.once():
                for each in selection.in_order([value], shared.values):
                    shared.lanes(each)
                (result,) = shared.lanes(value)
                to_sgpr = self.plan.uniforms_in_sgprs and value.fmt.bits == 32
                if isinstance(result, Ref) and code.hoists and (result.abs or to_sgpr):
                    (result,) = shared.refs(value)
                    result = code.in_sgpr(result) if to_sgpr else result
                shared.final[value] = result
        return shared.final[value]
