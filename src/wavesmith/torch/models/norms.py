"""An RMS norm between products needs no kernel of its own, since a row's scale commutes with a product.

    (h * r * g) @ w  =  ((h * g) @ w) * r,  where r = rsqrt(row_mean(h ** 2) + eps)

The product that makes h also gives h * g and r, and those that follow multiply by r. That moves a rounding which is
relative to its value, in formats that have f32's range. f16 could overflow.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from wavesmith.torch.models.editing import Editor
from wavesmith.torch.models.nodes import (
    CAST,
    FLOATS,
    PRODUCTS,
    RESHAPES,
    aten,
    is_one,
    is_tensor,
    same_shape,
    shape,
    value,
)
from wavesmith.torch.models.products import Product, matches, read_product, unfit
from wavesmith.torch.models.regions import Flow, grow, is_ready
from wavesmith.torch.models.weighing import best, objection, size_of, work_of

_WIDE_RANGED = (torch.bfloat16, torch.float32)
_ADDS = (aten.add.Tensor, aten.add.Scalar)
_ROOTS = {aten.mul.Tensor: aten.rsqrt.default, aten.div.Tensor: aten.sqrt.default}


class Norm(NamedTuple):
    scaled: Node  # h * r, or h / root
    h: Node
    root: Node
    maker: Product


def find_norms(flow: Flow) -> Iterator[Norm]:
    """Those whose statistic a product's epilogue can take."""
    for scaling, rooting in _ROOTS.items():
        for root in flow.graph.find_nodes(op="call_function", target=rooting):
            for scaled in [user for user in root.users if user.target is scaling]:
                h = scaled.args[scaled.args[0] is root and scaling is aten.mul.Tensor]
                is_by_rows = is_tensor(h) and shape(h) and same_shape(shape(root), (*shape(h)[:-1], 1))
                maker = _maker(flow, h) if is_by_rows and _is_rms(root, h) else None
                if maker and _takes(flow, maker, h, root):
                    yield Norm(scaled, h, root, maker)


def shift_norm(flow: Flow, norm: Norm) -> list[Node] | str:
    """The products that must now all be substituted, or why the norm stays. Until then it is still there."""
    paths = list(_paths(norm.scaled, ()))
    if any(node.op == "output" for node, _ in paths):
        return "its result is returned, or kept for the backward pass"
    readers = [read_product(node) for node, _ in paths]
    products = [each for each in readers if each and not unfit(each)]
    weights = paths[0][1] if paths else ()
    if not products or len(products) < len(paths) or any(own != weights for _, own in paths):
        return "something else than a product reads its result"
    kinds = {value(each).dtype for each in (norm.scaled, *(product.a for product in products))}
    if not kinds <= set(_WIDE_RANGED) or len({value(each.a).dtype for each in products}) > 1:
        return "its rows could overflow f16 before they are scaled"
    if not all(is_ready(each, norm.maker.node, ()) for each in weights if isinstance(each, Node)):
        return "its weight is made after the product"
    if reason := _objection(flow, norm, products):
        return reason

    editor, a = Editor(flow, norm.scaled, norm.scaled), norm.h
    for weight in weights:
        flat = editor.reshaped(weight, shape(norm.h)[-1:]) if isinstance(weight, Node) else weight
        a = editor.call(aten.mul.Tensor, a, flat)
    a = editor.reshaped(editor.cast(a, products[0].a), shape(products[0].a))
    r = norm.root if norm.root.target is aten.rsqrt.default else editor.call(aten.reciprocal.default, norm.root)
    r = editor.reshaped(r, [shape(a)[0], 1])
    flow.scaled |= dict.fromkeys((each.node for each in products), (a, r))
    return [each.node for each in (norm.maker, *products)]


def _maker(flow: Flow, h: Node) -> Product | None:
    """The last product that it is made from, element by element."""
    waiting = {h}
    while waiting:
        waiting.remove(node := max(waiting))
        if node.target in PRODUCTS:
            product = read_product(node)
            return None if not product or unfit(product) else product
        waiting.update(step.inputs if (step := flow.step(node)) else ())
    return None


def _is_rms(root: Node, h: Node) -> bool:
    """Any other scale might be what keeps the rows in range."""
    total = root.args[0]
    if total.target not in _ADDS or not isinstance(total.args[1], int | float):
        return False
    mean = total.args[0]
    if mean.target is not aten.mean.dim or not same_shape(shape(mean), shape(root)):
        return False
    square = mean.args[0]
    if square.target is aten.pow.Tensor_Scalar and square.args[1] == 2:
        return _uncast(square.args[0]) is _uncast(h)
    return square.target is aten.mul.Tensor and all(_uncast(each) is _uncast(h) for each in square.args)


def _uncast(node: Node) -> Node:
    return _uncast(node.args[0]) if is_tensor(node) and node.target is CAST else node


def _takes(flow: Flow, maker: Product, h: Node, root: Node) -> bool:
    """In one pass, so no other reduction may come before."""
    lays = {maker.node: maker.lay}
    return h in grow(flow, lays, maker.node, folds_rows=False).lays and root in grow(flow, lays, maker.node).lays


def _paths(node: Node, weights: tuple[Node | float, ...]) -> Iterator[tuple[Node, tuple[Node | float, ...]]]:
    """What reads it past casts, reshapings and column weights, with those. A product must read it as a alone."""
    for user in node.users:
        keeps_rows = is_tensor(user) and same_shape(shape(user)[-1:], shape(node)[-1:])
        others = [each for each in user.args if each is not node]
        if keeps_rows and user.target in (*RESHAPES, CAST, aten.clone.default) and not _quantises(user):
            yield from _paths(user, weights)
        elif user.target is aten.mul.Tensor and len(others) == 1 and _is_column(others[0], node):
            yield from _paths(user, (*weights, others[0]))
        else:
            is_misread = user.target in PRODUCTS and (user.args[-2] is not node or len(others) < len(user.args) - 1)
            yield (node if is_misread else user), weights


def _quantises(node: Node) -> bool:
    """Whether it rounds otherwise than a product that it leads to. Then the scale must come first."""
    if node.target is not CAST:
        return False
    later = [end for end, _ in _paths(node, ()) if end.target in PRODUCTS]
    return not is_tensor(node, FLOATS) or any(value(node).dtype not in (torch.float32, value(e).dtype) for e in later)


def _is_column(weight: Node | float, matrix: Node) -> bool:
    if not is_tensor(weight):
        return isinstance(weight, int | float)
    return is_one(*shape(weight)[:-1]) and same_shape(shape(weight)[-1:], shape(matrix)[-1:])


def _objection(flow: Flow, norm: Norm, products: list[Product]) -> str | None:
    chosen, taken = [], set[Product]()
    for product in [*sorted(products, reverse=True), norm.maker]:
        if product not in taken:
            chosen.append(best(list(matches(flow, product))))
            taken.update(chosen[-1].products)
    *readers, maker = instead = [work_of(each) for each in chosen]
    saved = maker.saved_bytes + size_of(products[0].a)  # h is not read back
    maker = maker._replace(written=maker.written + 1, saved_bytes=saved)
    return objection(norm.scaled, [*readers, maker], instead)
