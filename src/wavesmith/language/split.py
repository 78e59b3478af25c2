"""An operation as simpler ones, with workspace between them, where one launch cannot see all that it reduces.

Each piece is one of three kinds:

- On whole rows, with no product. It may leave partial sums of its columns.
- On tiles, in one pass. It leaves every reduction partial, but a quantiser's over groups, and `amax`.
- On the partial sums of columns, which it finishes.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from wavesmith.errors import Error
from wavesmith.formats import BOOL, I32
from wavesmith.language import axes
from wavesmith.language.axes import (
    above,
    dependents,
    exponentials,
    fold,
    is_column_sum,
    is_row_fold,
    shift,
    unshifted,
    without_gradient_marks,
)
from wavesmith.language.cuts import hides_gain
from wavesmith.language.graph import Node, Op, call, leaf, rebuild, walk
from wavesmith.language.operation import Operation
from wavesmith.language.program import Output
from wavesmith.language.quantize import Largest
from wavesmith.language.shapes import ALL, COLUMN, ELEMENT, ROW, WHOLE, Extent, Shape
from wavesmith.language.tensors import UNDIVIDED, Parts, Tensor, batches_like

LENGTH = "the.length"  # the i32 scalar that gives a piece the whole operation's N


class Domain(Enum):
    """What a piece takes as its matrix."""

    ELEMENTS = auto()  # [..., M, N]
    ROW_PARTS = auto()  # [..., M, parts]
    COLUMN_PARTS = auto()  # [..., parts, N]
    ONE_ROW = auto()  # [..., 1, N]
    ROWS_AS_ROW = auto()  # [..., 1, M]


@dataclass(frozen=True)
class Piece:
    operation: Operation
    reads: Mapping[str, str]  # for each input, a tensor of the whole operation or of the workspace
    writes: tuple[str, ...]  # the same for each result
    domain: Domain = Domain.ELEMENTS
    like: tuple[str, ...] = ()  # its batches are one, if these operands have none

    def shape(self, shape: Shape, parts: Parts = UNDIVIDED, given: Mapping[str, Shape] | None = None) -> Shape:
        """From that of the whole operation's elements."""
        if self.domain is Domain.ELEMENTS:
            return shape
        if self.domain is Domain.ROW_PARTS:
            return (*shape[:-1], parts.of_row)
        m, n = (1, 1, *shape)[-2:]
        batches = batches_like(self.like, shape, given or {})
        merged = 1 if batches else math.prod(shape[:-2])
        if self.domain is Domain.COLUMN_PARTS:
            return (*batches, merged * parts.of_column, n)
        return (*batches, 1, n if self.domain is Domain.ONE_ROW else merged * m)


class Split(NamedTuple):
    pieces: tuple[Piece, ...]
    workspace: tuple[Tensor, ...]


class _Goal(NamedTuple):
    tensor: Tensor
    output: Output

    @property
    def value(self) -> Node:
        return self.output.value

    def changed(self, **changes: object) -> "_Goal":
        return _Goal(self.tensor, replace(self.output, **changes))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def split(operation: Operation, whole_rows: bool | None = None) -> Split:
    """`whole_rows` is whether one workgroup sees a whole row: by default, where there is no product. Without a product,
    an operation whose elements need their row's reduction still gets whole rows.
    """
    splitter = _Splitter(operation, not operation.product if whole_rows is None else whole_rows)
    program = operation.program.rebuilt(lambda _, new: without_gradient_marks(new))
    goals = list(map(_Goal, operation.outputs, program.outputs))
    while goals:
        goals = splitter.peel(goals)
    first, *others = splitter.pieces
    # A gradient may not depend on the product. If it needs whole rows, it does without the product's tiles.
    needs_rows = operation.scales_whole_rows or any(map(is_row_fold, walk(program.roots)))
    drops_product = operation.product and not first.operation.product and needs_rows
    if not (others or drops_product) and first.domain is Domain.ELEMENTS:
        reads = {name: tensor.name for name, tensor in operation.inputs.items()}
        return Split((Piece(operation, reads, tuple(each.name for each in operation.results)),), ())
    return Split(tuple(splitter.pieces), tuple(splitter.workspace.values()))


def _replaced(goals: Sequence[_Goal], changes: Mapping[Node, Node]) -> list[_Goal]:
    values = rebuild((goal.value for goal in goals), lambda old, new: changes.get(old, new))
    return [
        goal.changed(value=value, magnified=goal.output.magnified or hides_gain(goal.value, changes))
        for goal, value in zip(goals, values, strict=True)
    ]


def _parted(goals: Iterable[_Goal], test: Callable[[_Goal], bool]) -> tuple[list[_Goal], list[_Goal]]:
    goals = list(goals)
    return [goal for goal in goals if test(goal)], [goal for goal in goals if not test(goal)]


class _Splitter:
    def __init__(self, operation: Operation, whole_rows: bool) -> None:
        self.operation, self.whole_rows = operation, whole_rows
        self.pieces: list[Piece] = []
        self.workspace: dict[str, Tensor] = {}  # by the name of the input that reads each

    def peel(self, goals: list[_Goal]) -> list[_Goal]:
        """Write the pieces up to the innermost column sums, and give the goals that are left."""
        summing = dependents((goal.value for goal in goals), is_column_sum)
        later, now = _parted(goals, lambda goal: goal.value in summing)
        order = walk(goal.value for goal in later)
        extents = axes.find_extents(order, self._extent_of)
        sums = [each for each in order if is_column_sum(each) and each.args[0] not in summing]
        if sums and self.operation.grouped and any(extents[each] == WHOLE for each in sums):
            raise Error("a grouped product has no total over all rows; take a vector, and sum it yourself")

        shares: dict[Node, Node] = {}  # what each sum's last step reads
        for x in dict.fromkeys(each.args[0] for each in sums):
            if extents[x].columns == ALL:
                shares[x] = self._store(now, x, ROW)
            else:
                shares[x] = self._store(now, fold("col_sum", x), COLUMN, partial=True)
        # What was summed, and what was multiplied, must be the same when it is read again.
        needed = set(above((goal.value for goal in later), lambda each: each in sums))
        again = [x for x in shares if x in needed and extents[x] == ELEMENT and x.op is not Op.CONVERT and x.args]
        again += self._cut(later, lambda each: each in sums or each in again, summing)
        changes = {each: self._store(now, each, ELEMENT) for each in again}
        self._without_column_sums(now)

        for kind in dict.fromkeys((extents[each], bool(each.attr.like)) for each in sums):
            group = [each for each in sums if (extents[each], bool(each.attr.like)) == kind]
            later = self._finish_sums(group, kind[0], shares, later, changes)
        return _replaced(later, changes)

    def _finish_sums(
        self, sums: list[Node], extent: Extent, shares: dict[Node, Node], goals: list[_Goal], changes: dict[Node, Node]
    ) -> list[_Goal]:
        """Goals that need only these sums are finished with them. `changes` learns where the others find them."""
        barred = (Op.REDUCE, Op.INDEX, Op.INPUT) if extent == WHOLE else (Op.REDUCE,)

        def is_direct(goal: _Goal) -> bool:
            outside = [each for each in above([goal.value], is_column_sum) if each not in sums]
            reads_workspace = any(each.op is Op.INPUT and each.attr in self.workspace for each in outside)
            return goal.output.extent == extent and not (reads_workspace or any(e.op in barred for e in outside))

        direct, others = _parted(goals, is_direct)
        wanted = set(walk(goal.value for goal in others))
        for each in sums:
            if each in wanted:
                changes[each] = self._store(direct, each, extent, like=(each.attr.like,) if each.attr.like else ())
        like = tuple(dict.fromkeys(name for goal in direct for name in goal.tensor.like))
        kind = "row_sum" if extent == WHOLE else "col_sum"
        finished = _replaced(direct, {each: fold(kind, shares[each.args[0]]) for each in sums})
        if extent == WHOLE:
            self._add([goal.changed(extent=ROW) for goal in finished], Domain.ROWS_AS_ROW, like)
        else:
            self._add(finished, Domain.COLUMN_PARTS, like)
        return others

    def _without_column_sums(self, goals: list[_Goal]) -> None:
        alike, goals = _parted(goals, lambda goal: goal.output.extent.rows == ALL and not goal.output.partial)
        if self.whole_rows and not self.operation.product:
            self._add(goals)
        else:
            self._in_tiles(goals)
        for like in dict.fromkeys(goal.tensor.like for goal in alike):
            as_row = [
                goal.changed(extent=goal.output.extent._replace(rows=1)) for goal in alike if goal.tensor.like == like
            ]
            self._add(as_row, Domain.ONE_ROW, like)

    def _in_tiles(self, goals: list[_Goal]) -> None:
        roots = [goal.value for goal in goals]
        reducing = dependents(roots, is_row_fold)
        vectors, matrices = _parted(goals, lambda goal: goal.output.extent == ROW)
        by_token = self.operation.scales_whole_rows
        waiting, ready = _parted(matrices, lambda goal: goal.value in reducing or (by_token and self._is_first(goal)))
        folds = [each for each in walk(roots) if is_row_fold(each)]
        if not (waiting or any((exponentials(each) or each.args)[0] in reducing for each in folds)):
            self._with_partial_rows(ready, vectors, folds)
        elif not self._multiplies(roots):
            self._add(goals)
        else:
            rest = [goal for goal in goals if goal not in ready]
            changes = {each: self._store(ready, each, ELEMENT) for each in self._cut(rest, lambda _: False, reducing)}
            self._add(ready)
            self._add(_replaced(rest, changes))

    def _with_partial_rows(self, matrices: list[_Goal], vectors: list[_Goal], folds: list[Node]) -> None:
        length = leaf(Op.SCALAR, LENGTH, I32)
        shares: dict[Node, Node] = {}
        changes = {axes.LENGTH: length}
        for each in folds:
            shares[each] = self._store(matrices, each, ROW, partial=True)
            if found := exponentials(each):
                most = fold("row_max", shares[found[1]])
                total = fold("row_sum", shares[each] * call("exp", shares[found[1]] - shift(most)))
                changes[each] = unshifted(total, most, length)
            else:
                changes[each] = fold(each.attr.kind, shares[each])
        self._add(matrices)
        self._add(_replaced(vectors, changes), Domain.ROW_PARTS)

    def _is_product(self, value: Node) -> bool:
        return value.op is Op.INPUT and value.attr in self.operation.products

    def _multiplies(self, roots: Iterable[Node]) -> bool:
        return any(map(self._is_product, walk(roots)))

    def _cut(self, goals: Sequence[_Goal], is_known: Callable[[Node], bool], late: set[Node]) -> list[Node]:
        """The fewest matrices that stand in for the product in these goals. What is `late` cannot be stored yet."""
        roots = [goal.value for goal in goals]
        multiplied = dependents(roots, self._is_product)

        def is_early(value: Node) -> bool:
            is_matrix = value in multiplied and value.fmt is not BOOL and extents[value] == ELEMENT
            return is_matrix and value not in late

        def products_under(values: Iterable[Node], ends: Sequence[Node]) -> list[Node]:
            reached = above(values, lambda each: is_known(each) or each in ends)
            return [each for each in reached if self._is_product(each) and each not in ends]

        extents = axes.find_extents(roots, self._extent_of)
        products = products_under(roots, ())
        cut: list[Node] = []
        for each in above(roots, lambda value: is_known(value) or is_early(value)):
            if is_early(each) and products_under([each], cut):
                cut.append(each)
        return cut if len(cut) <= len(products) else products

    def _store(
        self, goals: list[_Goal], value: Node, extent: Extent, partial: bool = False, like: tuple[str, ...] = ()
    ) -> Node:
        """Make `value` one more goal, and give the input by which later pieces read it."""
        number = len(self.workspace)
        is_vector = extent != ELEMENT and not partial
        tensor = Tensor(f"work{number}", value.fmt, extent, is_vector=is_vector, like=like, partial=partial)
        self.workspace[f"work.{number}"] = tensor
        magnified = not self.operation.program.is_pointwise
        goals.append(_Goal(tensor, Output(value, value.fmt, extent=extent, partial=partial, magnified=magnified)))
        return leaf(Op.INPUT, f"work.{number}", value.fmt)

    def _extent_of(self, value: Node) -> Extent:
        if value.op is Op.SCALAR:
            return WHOLE
        stored = self.workspace.get(value.attr)
        return stored.extent if stored else self.operation.extent_of(value.attr)

    def _is_first(self, goal: _Goal) -> bool:
        return goal.tensor == self.operation.outputs[0]

    def _add(self, goals: Sequence[_Goal], domain: Domain = Domain.ELEMENTS, like: tuple[str, ...] = ()) -> None:
        if not goals:
            return
        whole, roots = self.operation, [goal.value for goal in goals]
        used = [each for each in walk(roots) if each.op in (Op.INPUT, Op.SCALAR)]
        product = whole.product if self._multiplies(roots) else None
        used += filter(self._is_product, whole.program.inputs if product else ())  # gate comes with up
        leaves = dict.fromkeys(
            [*(each for each in (*whole.program.inputs, *whole.program.scalars) if each in used), *used]
        )
        inputs = tuple(each for each in leaves if each.op is Op.INPUT)
        scalars = tuple(each for each in leaves if each.op is Op.SCALAR)
        program = replace(whole.program, inputs=inputs, scalars=scalars, outputs=tuple(goal.output for goal in goals))

        stored = whole.inputs | self.workspace
        tensors = {each.attr: stored[each.attr] for each in inputs if each.attr in stored}
        as_matrix = [name for name, each in tensors.items() if each.partial or domain is Domain.ROWS_AS_ROW]
        rows, cols, totals = (
            tuple(name for name, each in tensors.items() if each.extent == extent and name not in as_matrix)
            for extent in (ROW, COLUMN, WHOLE)
        )
        measures = self._is_first(goals[0])
        quantizer, amax = (whole.quantizer, whole.amax) if measures else (None, None)
        operation = replace(
            whole,
            program=program,
            rows=rows,
            cols=cols,
            totals=totals,
            product=product,
            quantizer=quantizer and replace(quantizer, largest=Largest(roots[0], quantizer.extent)),
            amax=amax and Largest(roots[0], WHOLE),
        )
        writes = [goal.tensor for goal in goals] + (whole.results[len(whole.outputs) :] if measures else [])
        reads = {name: tensor.name for name, tensor in tensors.items()}
        self.pieces.append(Piece(operation, reads, tuple(each.name for each in writes), domain, like))
