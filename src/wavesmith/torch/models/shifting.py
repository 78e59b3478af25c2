"""A loss over `logits[:, :-1]` becomes a loss over a product of fewer rows, so that nothing stands between the two.

Its gradient was padded with rows of zeros on its way to two more products. Those lose the same rows.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from wavesmith.torch.models.editing import Editor
from wavesmith.torch.models.nodes import CAST, RESHAPES, arguments, aten, constant, same_shape, shape, value
from wavesmith.torch.models.products import Product, oriented, read_product
from wavesmith.torch.models.regions import Flow


def shift_rows(flow: Flow, cut: Node) -> bool:
    """`cut` is a slice. Nothing changes unless it alone reads a product, and takes whole rows of it."""
    chain = [cut.args[0]]
    while chain[-1].target in (*RESHAPES, CAST):
        chain.append(chain[-1].args[0])
    product, whole = read_product(chain[-1]), shape(cut.args[0])
    if not product or any(len(each.users) > 1 for each in chain) or sum(each.target is CAST for each in chain) > 1:
        return False
    columns = shape(product.node)[1:]
    has_flat_bias = product.bias is None or same_shape(shape(product.bias), columns)
    if _bounds(cut)[0] == len(whole) - 1 or not (same_shape(whole[-1:], columns) and has_flat_bias):
        return False

    editor = Editor(flow, cut, product.node)
    kept = editor.call(aten.slice.Tensor, editor.reshaped(product.a, [*whole[:-1], shape(product.a)[1]]), *_bounds(cut))
    a = _as_matrix(editor, kept)
    made = editor.call(product.node.target, *[product.bias] * bool(product.bias), a, product.b)
    new = editor.cast(editor.reshaped(made, shape(cut)), cut)
    for padded in flow.graph.find_nodes(op="call_function", target=aten.slice_scatter.default):
        if constant(padded.args[0]) == 0 and _bounds(padded) == _bounds(cut) and same_shape(shape(padded), whole):
            _shift_gradient(flow, padded, product, a)
    flow.replace(cut, new)
    editor.erase([cut, *chain])
    return True


def _shift_gradient(flow: Flow, padded: Node, product: Product, a: Node) -> None:
    chain = [padded]
    while len(chain[-1].users) == 1 and (user := next(iter(chain[-1].users))).target in (*RESHAPES, CAST):
        chain.append(user)
    whole = chain[-1]
    if not same_shape(shape(whole), shape(product.node)) or sum(each.target is CAST for each in chain) > 1:
        return
    turned = [user for user in whole.users if oriented(user) == (whole, True)]
    users = sorted({user for each in (whole, *turned) for user in each.users} - set(turned))
    editor = Editor(flow, users[0], padded)  # a user may be the graph's output, which has no value
    gradient = editor.cast(_as_matrix(editor, padded.args[1]), whole)
    shorter = {whole: gradient, oriented(product.a)[0]: a}
    for user in users:
        sides = [oriented(each) for each in user.args] if user.target is aten.mm.default else []
        if user.target is aten.sum.dim_IntList and user.args[:2] == (whole, [0]):
            flow.replace(user, editor.call(user.target, gradient, *user.args[1:], **user.kwargs))
        elif sides == [(whole, False), oriented(product.b, True)]:
            flow.replace(user, _padded(editor, editor.call(user.target, gradient, user.args[1]), padded, user))
        elif sides in ([(whole, True), oriented(product.a)], [oriented(product.a, True), (whole, False)]):
            left, right = (shorter[each] for each, _ in sides)
            flow.replace(user, editor.call(user.target, editor.permuted(left, (1, 0)), right))
    editor.erase(users)


def _bounds(node: Node) -> tuple[Any, ...]:
    given = arguments(node)
    return given["dim"] % value(node).dim(), given["start"], given["end"], given["step"]


def _as_matrix(editor: Editor, node: Node) -> Node:
    return editor.reshaped(node, [math.prod(shape(node)[:-1]), shape(node)[-1]])


def _padded(editor: Editor, rows: Node, padded: Node, like: Node) -> Node:
    depth, kind = shape(rows)[1], {"dtype": value(rows).dtype, "device": value(rows).device, "layout": torch.strided}
    zeros = editor.call(aten.full.default, [*shape(padded)[:-1], depth], 0, **kind)
    rows = editor.reshaped(rows, [*shape(padded.args[1])[:-1], depth])
    return editor.reshaped(editor.call(aten.slice_scatter.default, zeros, rows, *_bounds(padded)), shape(like))
