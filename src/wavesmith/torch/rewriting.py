"""Definitions that are made from others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from wavesmith.formats import Format
from wavesmith.language.axes import dependents, exponentials, is_column_sum, is_row_fold
from wavesmith.language.graph import Node, Op, leaf, node, rebuild, walk
from wavesmith.language.shapes import ELEMENT, ROW, Extent
from wavesmith.torch.definition import Definition


def extents_of(definition: Definition) -> tuple[Extent, ...]:
    return definition.extents or (ELEMENT,) * len(definition.values)


def fresh_name(kind: str, number: int, definition: Definition) -> str:
    name = f"{kind} {number}"
    while name in definition.inputs:  # in a second derivative
        name += "'"
    return name


def substituted(values: Sequence[Node], changes: Mapping[Node, Node]) -> tuple[Node, ...]:
    return rebuild(values, lambda original, current: changes.get(original, current))


def with_row_results(definition: Definition, values: Sequence[Node]) -> Definition:
    """With further results, which are unrounded vectors."""
    return replace(
        definition,
        values=(*definition.values, *values),
        out=(*definition.out, *(each.fmt.name for each in values)),
        extents=(*extents_of(definition), *[ROW] * len(values)),
    )


def given_folds(values: Sequence[Node], folds: Mapping[Node, Node]) -> tuple[Node, ...]:
    """With leaves for these reductions. What a maximum or minimum was taken of stays rounded, so that it cancels."""
    extremes = {each.args[0] for each in folds if each.attr.kind != "row_sum" and each.args[0].args}

    def change(original: Node, current: Node) -> Node:
        return folds.get(original) or (node(Op.ROUNDED, current) if original in extremes else current)

    return rebuild(values, change)


def compares_extremes(values: Sequence[Node]) -> bool:
    """Whether elements are compared with their row's maximum or minimum. Both must then come from one kernel."""
    compared = [each.args for each in walk(values) if each.op is Op.CMP]
    return any(
        is_row_fold(extreme) and extreme.attr.kind != "row_sum" and other.op is not Op.CONST
        for pair in compared
        for extreme, other in (pair, pair[::-1])
    )


def with_product_of(linear: Definition, definition: Definition) -> Definition:
    """`definition`, made to take the same factors as `linear`."""
    return replace(
        definition,
        products=linear.products,
        interleaved=linear.interleaved,
        dtype=linear.dtype if linear.scaled else None,  # which says that bytes are fp4
        scaled=linear.scaled,
        grouped=linear.grouped,
        apart=linear.apart,
        fast=linear.fast,
    )


@lru_cache(maxsize=256)
def bare_products(linear: Definition, fmt: Format) -> Definition:
    values, out = tuple(leaf(Op.INPUT, name, fmt) for name in linear.products), (fmt.name,) * len(linear.products)
    return with_product_of(linear, Definition(", ".join(linear.products), values, out, ()))


def after_products(linear: Definition) -> Definition:
    """Its expression alone, which takes the products as its first inputs."""
    alone = with_product_of(Definition("", (), (), ()), linear)
    return replace(alone, inputs=(*linear.products, *linear.inputs))


def by_levels(linear: Definition) -> tuple[Definition, Definition] | None:
    """For a linear that gives only row vectors, but reduces what it has reduced: one that gives the innermost
    reductions, and one that takes them after its own inputs. Each multiplies, and neither stores the product."""
    order = walk(linear.values)
    if set(extents_of(linear)) != {ROW} or any(map(is_column_sum, order)):
        return None
    reducing, folds = dependents(linear.values, is_row_fold), list(filter(is_row_fold, order))
    inner = [each for each in folds if (exponentials(each) or each.args)[0] not in reducing]
    if len(inner) == len(folds) or compares_extremes(linear.values):
        return None
    leaves = {each: leaf(Op.INPUT, fresh_name("reduction", n, linear), each.fmt) for n, each in enumerate(inner)}
    names = tuple(each.attr for each in leaves.values())
    first = replace(
        linear, values=tuple(inner), out=tuple(each.fmt.name for each in inner), extents=(ROW,) * len(inner)
    )
    values = given_folds(linear.values, leaves)
    return first, replace(linear, values=values, inputs=(*linear.inputs, *names), rows=(*linear.rows, *names))
