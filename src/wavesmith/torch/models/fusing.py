"""The pass over one forward or backward graph: first the products, and then the norms and turns that remain."""

import operator
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from wavesmith.errors import Error
from wavesmith.torch.models.editing import Editor, take_sizes_from_inputs
from wavesmith.torch.models.frames import Lay, plain
from wavesmith.torch.models.lifting import lift
from wavesmith.torch.models.nodes import (
    FLOATS,
    PRODUCTS,
    aten,
    is_light,
    is_one,
    is_tensor,
    mutates,
    place_of,
    same_shape,
    shape,
)
from wavesmith.torch.models.norms import find_norms, shift_norm
from wavesmith.torch.models.products import Match, matches, product_at, read_grouped, unfit, unfit_sizes
from wavesmith.torch.models.regions import Flow, followers, grow
from wavesmith.torch.models.report import Note
from wavesmith.torch.models.steps import Kind, Part, Step
from wavesmith.torch.models.weighing import best, objection, takes_all, work_of

_IMPLICIT = (aten.full.default, aten.scatter.value, aten.expand.default)  # matrices that need never be in memory


class Fusing:
    def __init__(self, graph: Graph, direction: str) -> None:
        self.flow, self.direction = Flow(graph), direction
        take_sizes_from_inputs(self.flow)
        self._notes: list[tuple[int, Note]] = []
        self._numbers = {node: number for number, node in enumerate(graph.nodes)}
        self._declined: set[Node] = set()
        self._bound: set[Node] = set()  # products that were weighed together, and all taken

    @property
    def notes(self) -> list[Note]:
        return [note for _, note in sorted(self._notes)]

    def run(self) -> None:
        """Where two products meet, the later takes the work: so it is looked at first."""
        nodes = list(self._numbers)
        for norm in list(find_norms(self.flow)):
            shifted = shift_norm(self.flow, norm)
            if isinstance(shifted, str):
                self.note(norm.scaled, "norm", "", f"it is not moved into the products around it: {shifted}")
            else:
                self._bound.update(shifted)
        products = {node for node in nodes if node.target in PRODUCTS or read_grouped(node)}
        for node in reversed(nodes):
            if node in products and node.users:
                self._product(node)
        for node in nodes:
            step = self.flow.step(node) if node.users and node not in self._declined else None
            if step and step.kind in (Kind.REDUCTION, Kind.TURN):
                self._rows(node, step)
            elif node.users and node not in products and _is_foreign(node):
                self.note(node, node.target.overloadpacket.__name__, "", "the language cannot say it")

    def note(self, node: Node, kind: str, expression: str, reason: str = "", direction: str = "") -> None:
        note = Note(direction or self.direction, kind, expression, place_of(node), reason)
        self._notes.append((self._numbers.get(node, len(self._numbers)), note))

    def substitute(self, match: Match, seed: Node) -> bool:
        """The graph is changed only once the operator has accepted its tensors."""
        lifted, region = match.lifted, match.lifted.region
        kind, editor = "linear" if match.products else "elementwise", Editor(self.flow, region.place, seed)
        try:
            tensors = [*match.factors(editor), *editor.operands(lifted)]
            made = editor.call(getattr(torch.ops.wavesmith, kind).default, lifted.definition.serialised, tensors)
            new = {
                old: editor.like_old(old, editor.call(operator.getitem, made, number), region.lays[old])
                for number, old in enumerate(lifted.results)
            }
        except Error as error:
            editor.erase([])
            self.note(seed, kind, lifted.text, str(error))
            return False
        for node in region.carried:  # its readers wait for the operator
            for each in reversed(followers(node, region.place)):
                region.place.append(each)
        for old, each in new.items():
            self.flow.replace(old, each)
        editor.erase([*region.lays, *(each.node for each in match.products)])
        self.note(seed, kind, lifted.text)
        return True

    def _product(self, node: Node) -> None:
        product = product_at(self.flow, node)
        reason = unfit(product) if product else "it scales its product or its bias"
        if product and not reason:
            self._choose(list(matches(self.flow, product)), node)
        else:
            self.note(node, "product", "", reason or "")

    def _rows(self, node: Node, step: Step) -> None:
        anchor = _anchor(self.flow, step.inputs[0])
        if not anchor:
            return
        lays = [_of_heads(step), plain(shape(anchor))] if step.kind is Kind.TURN else [plain(shape(anchor))]
        if unfit_sizes(shape(anchor), shape(anchor)[-1:]) or step.axes != lays[0].order[-1:]:
            return
        regions = [grow(self.flow, {anchor: lay}, None).without_last_copies() for lay in lays]
        region = max(regions, key=lambda each: len(each.steps))
        lay = region.lays[anchor]
        if node in region.steps and (step.kind is Kind.TURN or sum(not e.is_view for e in region.steps.values()) > 1):
            lifted = lift(region, {anchor: lambda read: read(Part(anchor, "x"), lay)}, multiplies=False)
            if not self._choose([Match(lifted)], node):
                self._declined.update(region.steps)

    def _choose(self, found: Sequence[Match], seed: Node) -> bool:
        match = best(found)
        reason = None if seed in self._bound else objection(seed, [work_of(match)])
        if match.is_bare and (reason or takes_all(seed)):
            self.note(seed, "product", "", "nothing that the language can say follows it")
            return False
        if reason:
            self.note(seed, "linear" if match.products else "elementwise", match.lifted.text, reason)
        return not reason and self.substitute(match, seed)


def _anchor(flow: Flow, node: Node) -> Node | None:
    """The last matrix to be made of those that this one is made from, element by element."""
    waiting = {node}
    while waiting:
        waiting.remove(each := max(waiting))
        step = flow.step(each)
        inputs = step.inputs if step and step.kind in (Kind.COPY, Kind.POINTWISE) else []
        inputs = [matrix for matrix in inputs if same_shape(shape(matrix), shape(node))]
        is_stored = not (inputs or each.target in _IMPLICIT or (step and step.kind is Kind.POINTWISE))
        if is_stored and is_tensor(each, FLOATS) and shape(each):
            return each
        waiting.update(inputs)
    return None


def _of_heads(turn: Step) -> Lay:
    """The heads are along the last axis that the tables do not vary along."""
    own = shape(turn.inputs[0])
    *leading, last = range(len(own))
    tables = [plain(own).sizes(shape(each))[0] for each in turn.inputs[1:]]
    heads = [axis for axis in leading if all(is_one(each[axis]) for each in tables)][-1:]
    rows = [axis for axis in leading if axis not in heads]
    return Lay((*rows, *heads, last), tuple(own[axis] for axis in rows), tuple(own[axis] for axis in (*heads, last)))


def _is_foreign(node: Node) -> bool:
    """Heavy work, such as attention."""
    is_operation = hasattr(node.target, "overloadpacket") and node.target.namespace != "wavesmith"
    return is_operation and not is_light(node) and not mutates(node)
