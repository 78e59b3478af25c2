"""A region as an expression, with the tensors that it reads and the values that it must store."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias

import torch
from torch.fx import Node

from wavesmith.language.reading import read_operation
from wavesmith.language.shapes import COLUMN, ELEMENT, ROW, Extent
from wavesmith.language.tensors import INT64
from wavesmith.targets import SM_90
from wavesmith.torch.call import FORMAT_OF
from wavesmith.torch.definition import Definition, define
from wavesmith.torch.models import terms
from wavesmith.torch.models.frames import Lay
from wavesmith.torch.models.nodes import GROUPED, PRODUCTS, constant, count, is_one, readers, same_shape, shape, value
from wavesmith.torch.models.regions import Region
from wavesmith.torch.models.steps import ROUNDINGS, Kind, Part, Step
from wavesmith.torch.models.terms import Term, term

TABLES = ("cos", "sin")
_NAMES = {ELEMENT: "y", ROW: "r", COLUMN: "c"}
_DEEPEST = 16  # steps before an operand that may be done again


class Operand(NamedTuple):
    part: Part
    lay: Lay  # of the value that it broadcasts against
    extent: Extent

    @property
    def is_spread(self) -> bool:
        """Whether it is a matrix that repeats along some axes, and so must be written out."""
        rows, columns = self.lay.sizes(shape(self.part.node))
        is_whole = same_shape(rows, self.lay.rows) and same_shape(columns, self.lay.columns)
        return self.extent == ELEMENT and self.part.role not in TABLES and not is_whole


Read: TypeAlias = Callable[[Part, Lay], Term]
Source: TypeAlias = Callable[[Read], Term]


@dataclass(frozen=True)
class Lifted:
    region: Region
    results: dict[Node, Term]
    operands: dict[str, Operand]
    multiplies: bool
    given: Collection[Node]
    interleaved: bool = False
    apart: bool = False  # a gate has two weights
    grouped: bool = False

    @property
    def read(self) -> list[Operand]:
        """The operands that are matrices."""
        whole = [each for each in self.operands.values() if each.extent == ELEMENT and each.part.role not in TABLES]
        return [] if is_one(self.region.frame.m) else whole

    @property
    def written(self) -> list[Node]:
        """The results that are matrices."""
        return [each for each in self.results if self.region.lays[each].extent == ELEMENT]

    @cached_property
    def text(self) -> str:
        return terms.written(list(self.results.values()))

    @cached_property
    def definition(self) -> Definition:
        """Raises ws.Error if it is past a limit of the language."""
        out = tuple(FORMAT_OF[value(node).dtype].name for node in self.results)
        roles = [tuple(name for name, each in self.operands.items() if each.extent == own) for own in (ROW, COLUMN)]
        labels = tuple(name for name, each in self.operands.items() if each.part.role == "t")
        is_wide = value(self.region.sources[0]).dtype is torch.float32  # an absolute bound would show in its results
        precision, layout = "accurate" if is_wide else "standard", "interleaved" if self.interleaved else "halves"
        return _defined(self.text, self.multiplies, out, *roles, labels, precision, layout, self.apart, self.grouped)


@lru_cache(maxsize=1024)
def _defined(
    text: str,
    multiplies: bool,
    out: tuple[str, ...],
    rows: tuple[str, ...],
    cols: tuple[str, ...],
    labels: tuple[str, ...],
    precision: str,
    gate_layout: str,
    apart: bool,
    grouped: bool,
) -> Definition:
    formats = dict.fromkeys(labels, INT64)
    options = {"out": out, "formats": formats, "precision": precision, "gate_layout": gate_layout}
    operation = read_operation(text, SM_90, multiplies=multiplies, rows=rows, cols=cols, grouped=grouped, **options)
    return replace(define(operation, out, formats, None), apart=apart)


def lift(
    region: Region,
    sources: Mapping[Node, Source],
    multiplies: bool,
    given: Collection[Node] = (),
    stored: Collection[Node] = (),
) -> Lifted:
    """`given` nodes are read, even where they could be made again. By default, all that is needed is stored."""
    lifter = _Lifter(region, given)
    stored = stored or [node for node in region.needed if multiplies or node not in sources]
    results = {}
    for node, lay in region.lays.items():
        if node in sources:
            made = sources[node](lifter.read)
        elif lay.extent == COLUMN:
            made = term("col_sum", lifter.known[region.steps[node].inputs[0]])
        else:
            made = lifter.say(region.steps[node], lay)
        rounding = ROUNDINGS.get(value(node).dtype)
        if node in stored:
            results[node] = made.args[0] if made.op == rounding else made
        # Every kernel must see one value, or a backward pass's x - row_max(x) would not cancel.
        is_shared = node in stored and not region.is_only_returned(node)
        lifter.known[node] = term(rounding, made) if rounding and is_shared else made
    used = {each.text for each in terms.under(list(results.values())) if each.op == "name"}
    operands = {name: each for name, each in lifter.operands.items() if name in used}
    return Lifted(region, results, operands, multiplies, given)


class _Lifter:
    def __init__(self, region: Region, given: Collection[Node]) -> None:
        self.region, self.given = region, given
        self.known: dict[Node, Term] = {}
        self.operands: dict[str, Operand] = {}
        self._read: dict[tuple[object, ...], Term] = {}
        self._counts: Counter[str] = Counter()
        self._leaves: dict[Node, frozenset[Node]] = {}
        self._private = self._find_private()

    def say(self, step: Step, lay: Lay) -> Term:
        return step.say(*(self._operand(each, lay) for each in step.operands))

    def read(self, part: Part, lay: Lay) -> Term:
        extent = ELEMENT if part.role in TABLES else lay.extent_of(shape(part.node))
        key = (part, lay.order, extent != COLUMN and str(lay.rows), extent != ROW and str(lay.columns))
        if key not in self._read:
            stem = part.role or _NAMES[extent]
            self._counts[stem] += 1
            name = stem + str(self._counts[stem]) * (self._counts[stem] > 1)
            self.operands[name] = Operand(part, lay, extent)
            self._read[key] = terms.name(name, extent)
        return self._read[key]

    def _operand(self, operand: Node | Part | float, lay: Lay) -> Term:
        if isinstance(operand, Part):
            return self.read(operand, lay)
        if not isinstance(operand, Node):
            return terms.number(operand)
        if operand in self.known:
            return self.known[operand]
        if (filling := constant(operand)) is not None:
            dtype = value(operand).dtype
            return terms.number(bool(filling) if dtype is torch.bool else FORMAT_OF[dtype].round(filling))
        step = self._earlier(operand)
        if step and (operand in self._private or self._is_cheap(operand, lay)) and _fits(operand, step, lay):
            key = (operand, lay.order, str(lay.rows), str(lay.columns))
            if key not in self._read:
                self._read[key] = self.say(step, lay)
            return self._read[key]
        return self.read(Part(operand), lay)

    def _earlier(self, node: Node) -> Step | None:
        """The step that makes an operand, if it can be done here too."""
        step = None if node in self.given or node in self.region.lays else self.region.flow.step(node)
        return step if step and step.kind in (Kind.COPY, Kind.POINTWISE, Kind.MARK) else None

    def _is_cheap(self, node: Node, lay: Lay) -> bool:
        """To make again. It is not if a product has it stored anyway, or if a part of it would have to be spread."""
        leaves = self._reads(node)
        is_stored = any(each.target in (*PRODUCTS, GROUPED) for user in node.users for each in readers(user))
        is_spread = any(Operand(Part(each), lay, lay.extent_of(shape(each))).is_spread for each in leaves)
        return not (node in leaves or is_stored or is_spread)

    def _bytes(self, node: Node) -> int:
        """For each element of the matrix."""
        return value(node).itemsize * (count(*shape(node)) == count(*self.region.frame))

    def _reads(self, node: Node, depth: int = 0) -> frozenset[Node]:
        """The node itself, unless making it again reads no more."""
        if node not in self._leaves:
            found, step = frozenset([node] if constant(node) is None else []), self._earlier(node)
            if step and depth < _DEEPEST:
                leaves = frozenset().union(*(self._reads(each, depth + 1) for each in step.inputs))
                own = self._bytes(node)
                found = leaves if (sum(map(self._bytes, leaves)) <= own if own else len(leaves) <= 1) else found
            self._leaves[node] = found
        return self._leaves[node]

    def _find_private(self) -> set[Node]:
        """The matrices that are made for this region alone. A mask is not among them: it is less than its inputs."""
        private: set[Node] = set()
        waiting = {each for step in self.region.steps.values() for each in step.inputs}
        while waiting and len(private) < _DEEPEST:
            waiting.remove(node := max(waiting))
            step = self._earlier(node)
            is_own = all(user in private or user in self.region.steps for user in self.region.flow.users(node))
            if step and is_own and self._bytes(node) > 1:
                private.add(node)
                waiting.update(step.inputs)
        return private


def _fits(node: Node, step: Step, lay: Lay) -> bool:
    """A mark must count the matrix's own columns, and have a label for each of its rows."""
    if step.kind is not Kind.MARK:
        return True
    rows, columns = lay.sizes(shape(node))
    is_whole = value(node).dim() == len(lay.order) and same_shape(rows + columns, lay.rows + lay.columns)
    is_labelled = is_whole and same_shape(lay.sizes(shape(step.inputs[0]))[0], rows)
    return is_labelled and lay.extent == ELEMENT and lay.works_along_columns(step.axes)
