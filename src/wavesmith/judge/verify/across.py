"""Acceptance for a graph that looks across rows and columns: reductions, indices and rope.

The graph is cut at each reduction. What is reduced is judged like any result, and the reduction then enters the rest
as a leaf that holds an interval. Call with NumPy's warnings off.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from wavesmith.formats import I32, Format
from wavesmith.judge.verify.acceptance import Accepted, exactly
from wavesmith.judge.verify.evaluation import LEAVES
from wavesmith.judge.verify.intervals import Interval
from wavesmith.judge.verify.places import Places, reduced
from wavesmith.judge.verify.sums import extreme_of, sum_of
from wavesmith.judge.verify.tally import Judge
from wavesmith.language.axes import exponentials
from wavesmith.language.graph import Node, Op, compare, leaf, rebuild, select, walk, with_args
from wavesmith.language.program import Output, Program
from wavesmith.language.shapes import Shape


class Across:
    """`values` broadcast to `places.shape`, which has at least two axes. Rope's tables come as they are stored."""

    def __init__(self, program: Program, values: Mapping[str, np.ndarray], places: Places) -> None:
        self.program, self.places = program, places
        self.given = {name: np.asarray(np.asarray(each).astype(np.float64) * 1.0) for name, each in values.items()}
        self.known: dict[Node, Accepted] = {}
        roots = program.roots
        order = walk(roots)
        rounded_once = {each.args[0] for each in order if each.op is Op.REDUCE and not _may_stay_unrounded(each)}
        pointwise: dict[Node, Node] = {}
        for value in order:
            cut = self._cut(value, with_args(value, tuple(pointwise[arg] for arg in value.args)))
            pointwise[value] = self._rounded(cut) if value in rounded_once and cut.args else cut
        self.outputs = [replace(output, value=pointwise[output.value]) for output in program.outputs]

    def accept(self, outputs: Sequence[Output]) -> list[Accepted]:
        """For some of `self.outputs`. Each array has the shape to which their leaves broadcast."""
        leaves = [each for each in walk(output.value for output in outputs) if each.op in LEAVES]
        held = {each.attr: self._held(each) for each in leaves}
        shape = np.broadcast_shapes((1, 1), *(np.shape(each.reference) for each in held.values()))
        if not math.prod(shape):
            return [exactly(np.zeros(shape))] * len(outputs)
        first = leaf(Op.INPUT, "judged.size", self.program.arithmetic)  # the judge takes the number of elements from it
        inputs, scalars = (tuple(each for each in leaves if each.op is op) for op in LEAVES)
        program = replace(self.program, inputs=(first, *inputs), scalars=scalars, outputs=tuple(outputs))
        flat = {name: _plain(each.mapped(partial(_flattened, shape=shape))) for name, each in held.items()}
        accepted = Judge(program).accept({first.attr: np.zeros(shape)} | flat)
        return [each.mapped(partial(_shaped, shape=shape)) for each in accepted]

    def _held(self, value: Node) -> Accepted:
        return self.known.get(value) or exactly(self.given[value.attr])

    def _leaf(self, accepted: Accepted, fmt: Format, along_row: bool) -> Node:
        """What does not vary along a row is a scalar to the code, which may fold it as one."""
        made = leaf(Op.INPUT if along_row else Op.SCALAR, f"judged.{len(self.known)}", fmt)
        self.known[made] = accepted
        return made

    def _cut(self, original: Node, value: Node) -> Node:
        """`value` is `original` over operands that are pointwise already."""
        match value.op:
            case Op.INDEX:
                return self._leaf(exactly(self.places.index(value.attr)), value.fmt, value.attr == "column")
            case Op.REDUCE:
                return self._leaf(self._reduction(original, value), value.fmt, value.attr.kind == "col_sum")
            case Op.ROPE:
                return self._turned(value)
        return value

    def _one(self, value: Node) -> Accepted:
        return self.accept([Output(value, value.fmt)])[0]

    def _rounded(self, value: Node) -> Node:
        own = self._one(value)
        held = exactly(own.reference) if value.fmt is I32 else Accepted(own.reference, own.stored, own.stored)
        return self._leaf(held, value.fmt, along_row=not value.uniform)

    def _reduction(self, original: Node, value: Node) -> Accepted:
        terms, fold, fmt = self._one(value.args[0]), value.attr, value.fmt
        axes = self.places.axes(fold, self.given)
        terms = terms.mapped(partial(self.places.terms, axes=axes))
        every = Interval(*np.broadcast_arrays(*terms.fused))
        if fold.kind.endswith("sum"):
            stored = sum_of(every, axes, fmt, rescaled=exponentials(original) is not None)
        else:
            stored = extreme_of(every, axes, fmt, fold.kind == "row_max")
        return exactly(stored.low) if fmt is I32 else Accepted(reduced(fold, terms.reference, axes), stored, stored)

    def _turned(self, value: Node) -> Node:
        (x, cos, sin), tables = value.args, [each for each in walk(value.args[1:]) if each.op is Op.INPUT]
        pairs = self.places.pairs(value.attr, [self.given[each.attr] for each in tables])
        partner = self._gathered(x, pairs.partners)
        cos, sin = (self._gathered(each, pairs.entries) for each in (cos, sin))
        turn = self._leaf(exactly(pairs.turns), value.fmt, along_row=True)
        return select(compare("ne", turn, 0), x * cos + partner * (turn * sin), x)

    def _gathered(self, value: Node, gather: Callable[[np.ndarray], np.ndarray]) -> Node:
        """The same function, of its inputs at other columns."""

        def change(_: Node, new: Node) -> Node:
            return self._leaf(self._held(new).mapped(gather), new.fmt, along_row=True) if new.op is Op.INPUT else new

        return rebuild([value], change)[0]


def _flattened(array: np.ndarray, shape: Shape) -> np.ndarray:
    """A single value stays one."""
    return (array if array.size == 1 else np.broadcast_to(array, shape)).reshape(-1)


def _shaped(flat: np.ndarray, shape: Shape) -> np.ndarray:
    return np.broadcast_to(flat, math.prod(shape)).reshape(shape)


def _plain(leaf: Accepted) -> Accepted | np.ndarray:
    return leaf.reference if leaf.stored.is_point and leaf.stored.low is leaf.reference else leaf


def _may_stay_unrounded(reduction: Node) -> bool:
    """A sum may take a product in by an fma."""
    return reduction.attr.kind.endswith("sum") and reduction.args[0].op is Op.MUL
