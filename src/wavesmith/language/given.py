"""An operation's graph over the values that a back end gives, with reductions as all that is not pointwise."""

from typing import TYPE_CHECKING, NamedTuple

from wavesmith.formats import BOOL, I32, Format
from wavesmith.language.axes import (
    COLUMN_INDEX,
    LENGTH,
    ROW_INDEX,
    above,
    exponentials,
    fold,
    unshifted,
    without_gradient_marks,
)
from wavesmith.language.functions.definition import Span
from wavesmith.language.graph import Node, Op, compare, convert, leaf, node, select, unconverted, with_args
from wavesmith.language.plan import Source, Value
from wavesmith.language.program import Output
from wavesmith.language.shapes import ALL, COLUMN, ELEMENT, ROW, WHOLE, Extent

if TYPE_CHECKING:
    from wavesmith.language.operation import Operation

EXPONENTIALS = "row_exp"  # a further kind of Fold: the sum of exp(v - shift(row_max(v)))
MOST_COLUMNS = 2.0**31
_INDICES = {ROW_INDEX: (ROW, Source.ROW), COLUMN_INDEX: (COLUMN, Source.COLUMN), LENGTH: (WHOLE, Source.LENGTH)}


class Lowered(NamedTuple):
    outputs: tuple[Output, ...]
    values: dict[str, Value]  # those that the leaves name
    partners: dict[Node, Node]  # of what a rope turns, and of its steps: the same at the other column of the pair


def lowered(operation: "Operation", merges_exponentials: bool) -> Lowered:
    given = _Given(operation, merges_exponentials)
    outputs = operation.program.rebuilt(given.change).outputs
    return Lowered(outputs, given.values, given.partners)


class _Given:
    def __init__(self, operation: "Operation", merges_exponentials: bool) -> None:
        program = operation.program
        self.merges_exponentials = merges_exponentials
        self.unfinished = {output.value for output in program.outputs if output.partial}
        self.values: dict[str, Value] = {}
        self.partners: dict[Node, Node] = {}
        for each in program.inputs:
            if each.attr in operation.tables:
                self._leaf(each.attr, each.fmt, ELEMENT, Source.TABLE, each.attr)
            else:
                self._leaf(each.attr, each.fmt, operation.extent_of(each.attr), Source.OPERAND)
        for each in program.scalars:
            self._leaf(each.attr, each.fmt, WHOLE, Source.OPERAND)

    def _leaf(self, name: str, fmt: Format, extent: Extent, source: Source, of: str = "") -> Node:
        self.values[name] = Value(name, fmt, extent, source, of)
        return leaf(Op.INPUT, name, fmt)

    def _index(self, index: Node) -> Node:
        return self._leaf(f"the.{index.attr}", I32, *_INDICES[index])

    def change(self, old: Node, new: Node) -> Node:
        match new:
            case Node(Op.INDEX):
                return self._index(new)
            case Node(Op.CONVERT) if old.args[0] is LENGTH:  # a mean of nothing is still 0 times the reciprocal of 0
                return node(Op.ASSUME, new, attr=Span(1, MOST_COLUMNS, nan=False))
            case Node(Op.CMP, (a, b), relation) if self._is_index(a) or self._is_index(b):
                a_whole, b_whole = _whole(a), _whole(b)  # a float may hold neither exactly
                return compare(relation, a_whole, b_whole) if a_whole and b_whole else new
            case Node(Op.ROPE, (x, cos, sin)):
                turn = self._leaf("the.turn", x.fmt, COLUMN, Source.TURN)
                return select(compare("ne", turn, 0), x * cos + self._partner(x) * (turn * sin), x)
            case Node(Op.REDUCE, (x,), folding):
                if not (self.merges_exponentials and (found := exponentials(new))):
                    return fold(folding.kind, x)
                total = fold(EXPONENTIALS, found[0])
                return total if old in self.unfinished else unshifted(total, found[1], self._index(LENGTH))
        return without_gradient_marks(new)

    def _is_index(self, value: Node) -> bool:
        whole = _whole(value)
        return whole is not None and whole.op is Op.INPUT and self.values[whole.attr].source is not Source.OPERAND

    def _partner(self, x: Node) -> Node:
        """The same arithmetic on the operands of the other column, so that no computed value has to cross over."""
        across = self.partners
        for each in above([x], lambda value: value.op is Op.REDUCE):
            if each.op is Op.NEG and across[each.args[0]].op is Op.NEG:  # so that a partner's partner is the same node
                across[each] = across[each.args[0]].args[0]
            elif each.op is Op.INPUT:
                across[each] = self._partner_of_leaf(each)
            else:
                across[each] = (
                    each if each.op is Op.REDUCE else with_args(each, tuple(map(across.__getitem__, each.args)))
                )
        return across[x]

    def _partner_of_leaf(self, given: Node) -> Node:
        name, fmt, extent, source, of = self.values[given.attr]
        if extent.columns == ALL or source is Source.TABLE:
            return given
        if source is Source.TURN:
            return -given
        if source is Source.PARTNER:
            return leaf(Op.INPUT, of, fmt)
        return self._leaf(f"partner.{name}", fmt, extent, Source.PARTNER, name)


def _whole(value: Node) -> Node | None:
    """The i32 that an integer operand was converted from."""
    source = unconverted(value)
    return None if source.fmt.is_float or source.fmt is BOOL or source.args else convert(source, I32)
