"""The operators that give gradients and tangents, made from a definition's symbolic derivative."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, reduce
from typing import NamedTuple

from wavesmith.errors import Error
from wavesmith.formats import BF16, F16, F32, F64, Format
from wavesmith.language.adjoint import vector_jacobian
from wavesmith.language.axes import ExtentOf, above, by_role, dependents, find_extents, fold, is_column_sum, is_row_fold
from wavesmith.language.derivative import derivative, tangent
from wavesmith.language.graph import Node, Op, const, is_const, leaf, node, rebuild, walk
from wavesmith.language.shapes import ALL, COLUMN, ELEMENT, ROW, Extent
from wavesmith.torch.definition import Definition
from wavesmith.torch.rewriting import (
    compares_extremes,
    extents_of,
    fresh_name,
    given_folds,
    substituted,
    with_product_of,
    with_row_results,
)

Slope = tuple[Node, Node]  # a gradient or a tangent, and the derivative that multiplies it


class Request(NamedTuple):
    """What a backward pass has and wants."""

    incoming: tuple[tuple[int, Format], ...]  # the results that have a gradient
    wanted: tuple[tuple[str, Format | None], ...]  # a format of None means that the gradient will be summed further
    stand_ins: tuple[int, ...] = ()  # the results that were kept
    statistics: tuple[Node, ...] = ()  # the reductions that were
    flat: tuple[str, ...] = ()  # the inputs that every row of every batch shares


class Keeping(NamedTuple):
    """What the forward pass of an operator with reductions should keep for its backward pass."""

    statistics: tuple[Node, ...] = ()
    definition: str = ""  # that gives those too, after its results
    stand_ins: tuple[int, ...] = ()  # results that take the place of more inputs than they are
    replaced: tuple[str, ...] = ()  # those inputs


@lru_cache(maxsize=1024)
def keeping(forward: Definition, wanted: tuple[str, ...], usable: tuple[int, ...] | None = None) -> Keeping:
    """Either later results, of those that are `usable`, or the reductions that the gradients would make again.

    Never both: a result is rounded, and the reductions that go with it must be of what it holds.
    """
    if forward.program.is_pointwise:
        return Keeping()
    with suppress(Error):  # which is for the backward pass to raise, if there is one
        values, extents = _shares(forward, range(len(forward.values)), wanted, ()), extents_of(forward)
        later = [n for n in range(1, len(extents)) if extents[n] == ELEMENT and (usable is None or n in usable)]
        shortened = _with_stand_ins(forward, values, later)
        before, after = (set(_names(each, Op.INPUT)) for each in (values, shortened))
        stand_ins = tuple(n for n in later if fresh_name("result", n, forward) in after)
        replaced = tuple(
            name for name in forward.inputs if name in before - after and name not in forward.rows + forward.cols
        )
        if forward.products and after.isdisjoint(forward.products):
            return Keeping()
        if not forward.products and len(replaced) > len(stand_ins):
            return Keeping(stand_ins=stand_ins, replaced=replaced)
        own, late = find_extents(forward.values, _roles(forward)), dependents(forward.values, is_column_sum)
        known = {each for each, extent in own.items() if is_row_fold(each) and extent == ROW and each not in late}
        statistics = tuple(each for each in above(values, known.__contains__) if each in known)
        if statistics and not compares_extremes(values):
            return Keeping(statistics, with_row_results(forward, statistics).serialised)
    return Keeping()


@lru_cache(maxsize=1024)
def derive(forward: Definition, request: Request) -> tuple[Definition | None, list[int]]:
    """The operator for the wanted gradients. A pointwise one gives each element's share, which may need a sum yet.

    With it comes each one's place among the incoming gradients and then the operator's results.
    """
    incoming, wanted, stand_ins, statistics, flat = request
    values = _shares(forward, [n for n, _ in incoming], [name for name, _ in wanted], flat)
    arithmetic, extent_of, extents = values[0].fmt, _roles(forward, flat), extents_of(forward)
    # The forward pass never stored the product, so it is multiplied again unless later results stand in for it.
    shortened = _with_stand_ins(forward, values, stand_ins)
    values = values if any(name in forward.products for name in _names(shortened, Op.INPUT)) else shortened
    known = {each: leaf(Op.INPUT, fresh_name("reduction", n, forward), arithmetic) for n, each in enumerate(statistics)}
    own = [
        ELEMENT if forward.program.is_pointwise else extent_of(_variable(forward, name, arithmetic))
        for name, _ in wanted
    ]
    shares = list(zip(given_folds(values, known), own, (fmt for _, fmt in wanted), strict=True))

    # A sum reads the same values as another gradient, as that of a bias may, unless they have lost range or precision.
    given = [(_weight(forward, n, arithmetic), extents[n], fmt) for n, fmt in incoming]
    harmless = {arithmetic, F64, *([BF16] if all(fmt is BF16 for _, fmt in incoming) else [])}
    at_hand = {(value, extent): fmt for value, extent, fmt in (*(e for e in shares if e[2] in harmless), *given)}
    outputs = [(value, extent, fmt or at_hand.get((value, extent)) or arithmetic) for value, extent, fmt in shares]
    missing = [output for output in dict.fromkeys(outputs) if output not in given]
    places = [(given + missing).index(output) for output in outputs]
    return _definition("gradient", forward, missing, extent_of, statistics) if missing else None, places


@lru_cache(maxsize=1024)
def derive_forwards(forward: Definition, moving: tuple[str, ...]) -> Definition:
    results, extent_of = _at_least_f32(forward.values), _roles(forward)
    arithmetic = results[0].fmt
    weights = {name: leaf(Op.INPUT, fresh_name("tangent", n, forward), arithmetic) for n, name in enumerate(moving)}
    if forward.program.is_pointwise:
        values = [_total((weight, _slope(forward, each, name)) for name, weight in weights.items()) for each in results]
    else:
        moves = {_variable(forward, name, arithmetic): weight for name, weight in weights.items()}
        values = [tangent(each, moves, forward.program.precision) for each in results]
    like = {weight: _variable(forward, name, arithmetic) for name, weight in weights.items()}
    outputs = [(value, extent, arithmetic) for value, extent in zip(values, extents_of(forward), strict=True)]
    return _definition("tangent", forward, outputs, lambda each: extent_of(like.get(each, each)))


def _shares(
    forward: Definition, incoming: Iterable[int], wanted: Iterable[str], flat: Sequence[str]
) -> tuple[Node, ...]:
    results, extents = _at_least_f32(forward.values), extents_of(forward)
    arithmetic = results[0].fmt
    seeds = [(results[n], _weight(forward, n, arithmetic), extents[n]) for n in incoming]
    if forward.program.is_pointwise:
        return tuple(_total((weight, _slope(forward, y, name)) for y, weight, _ in seeds) for name in wanted)
    extent_of, precision, found = _roles(forward, flat), forward.program.precision, []
    for name in wanted:
        value = vector_jacobian(seeds, _variable(forward, name, arithmetic), extent_of, precision)
        if name not in (*flat, *forward.scalars):  # its batches may broadcast in any way, so PyTorch sums those
            value = _within_batches(value, name)
        found.append(value)
    return tuple(found)


def _within_batches(gradient: Node, name: str) -> Node:
    def change(_: Node, new: Node) -> Node:
        return fold("col_sum", new.args[0]) if is_column_sum(new) and new.attr.like == name else new

    return rebuild([gradient], change)[0]


def _roles(forward: Definition, flat: Sequence[str] = ()) -> ExtentOf:
    """Of its leaves, and of its results' gradients. One value for a whole batch comes as one for each row."""
    gradients = {fresh_name("gradient", n, forward): extent for n, extent in enumerate(extents_of(forward))}
    rows = [*forward.rows, *(name for name, extent in gradients.items() if extent.columns == ALL)]
    return by_role(rows, [*forward.cols, *flat, *(name for name, extent in gradients.items() if extent == COLUMN)])


def _weight(forward: Definition, number: int, fmt: Format) -> Node:
    return leaf(Op.INPUT, fresh_name("gradient", number, forward), fmt)


def _variable(forward: Definition, name: str, fmt: Format) -> Node:
    return leaf(Op.SCALAR if name in forward.scalars else Op.INPUT, name, fmt)


def _with_stand_ins(forward: Definition, values: Sequence[Node], stand_ins: Iterable[int]) -> tuple[Node, ...]:
    results = _at_least_f32(forward.values)
    return substituted(
        values, {results[n]: leaf(Op.INPUT, fresh_name("result", n, forward), results[n].fmt) for n in stand_ins}
    )


def _definition(
    kind: str,
    forward: Definition,
    outputs: Sequence[tuple[Node, Extent, Format]],
    extent_of: ExtentOf,
    statistics: Sequence[Node] = (),
) -> Definition:
    values, extents, formats = zip(*outputs, strict=True)
    inputs = _names(values, Op.INPUT)
    made = Definition(
        f"the {kind} of {forward.text}",
        values,
        tuple(fmt.name for fmt in formats),
        tuple(name for name in inputs if name not in forward.products),
        tuple(_names(values, Op.SCALAR)),
        precision=forward.precision,
        interleaved=forward.interleaved,
    )
    if any(name in forward.products for name in inputs):
        made = with_product_of(forward, made)
    if forward.program.is_pointwise:
        return made
    known = [fresh_name("reduction", n, forward) for n in range(len(statistics))]
    roles = {name: ROW if name in known else extent_of(leaf(Op.INPUT, name, made.arithmetic)) for name in made.inputs}
    rows = tuple(name for name, extent in roles.items() if extent.columns == ALL)
    cols = tuple(name for name, extent in roles.items() if extent == COLUMN)
    return replace(made, rows=rows, cols=cols, extents=extents, magnified=forward.magnified)


def _at_least_f32(values: Sequence[Node]) -> tuple[Node, ...]:
    """Gradients are often too small for f16 arithmetic, even where the values are not."""

    def widened(old: Node, new: Node) -> Node:
        if old.fmt is not F16:
            return new
        if old.args:
            return node(old.op, *new.args, fmt=F32, attr=old.attr)
        return const(F16.round(old.attr), F32) if is_const(old) else leaf(old.op, old.attr, F32)

    return rebuild(values, widened)


def _slope(forward: Definition, value: Node, name: str) -> Node:
    return derivative(value, _variable(forward, name, value.fmt), forward.program.precision)


def _total(terms: Iterable[Slope]) -> Node:
    terms = list(terms)
    terms = [(weight, slope) for weight, slope in terms if not is_const(slope, 0)] or terms
    return reduce(Node.__add__, (weight if is_const(slope, 1) else weight * slope for weight, slope in terms))


def _names(values: Sequence[Node], op: Op) -> list[str]:
    return [each.attr for each in walk(values) if each.op is op]
