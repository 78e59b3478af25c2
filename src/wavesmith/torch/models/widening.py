"""A loss over an odd vocabulary is taken over a few more words, which are too unlikely to count.

Their logits are far below any other, so their probabilities and gradients are 0. The product, the softmax and
the gradient then all have aligned rows, and nothing is copied but the weight.
"""

import math
from enum import Enum, auto

import torch
from torch.fx import Node

from wavesmith.torch.models.editing import Editor, retrace
from wavesmith.torch.models.fusing import Fusing
from wavesmith.torch.models.gains import Work
from wavesmith.torch.models.nodes import (
    CAST,
    FLOATS,
    aten,
    constant,
    count,
    is_backward,
    is_one,
    is_tensor,
    same_shape,
    shape,
    value,
)
from wavesmith.torch.models.padding import is_odd, lacking, multiply_padded
from wavesmith.torch.models.products import Product, read_product, unfit
from wavesmith.torch.models.weighing import objection, size_of

_FURTHER_LAUNCHES = 2  # to pad the weight and the bias
_LEAST = -1e30  # which a kernel can still scale without overflow
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)  # noqa: SLF001


class _Added(Enum):
    """What the further columns of a matrix would hold."""

    LEAST = auto()
    ZERO = auto()


def widen_losses(fusing: Fusing) -> None:
    for node in [each for each in fusing.flow.graph.nodes if is_odd(each) and not is_backward(each)]:
        product = read_product(node)
        if not product or unfit(product) or not isinstance(shape(node)[1], int):
            continue
        wide = _matrices(node) if product.bias is None or same_shape(shape(product.bias), shape(node)[1:]) else {}
        users = sorted({user for each in wide for user in each.users} - wide.keys())
        if not any(each.target is aten.gather.default for each in users) or not all(_ignores(e, wide) for e in users):
            continue
        m, n = map(count, shape(node))
        if not objection(node, [Work(m, n, saved_bytes=2 * size_of(node), saved_launches=-_FURTHER_LAUNCHES)]):
            fusing.note(node, "padding", f"{lacking(node)} more columns, through the loss")
            _widen(fusing, product, sorted(wide), users)


def _matrices(product: Node) -> dict[Node, _Added]:
    """All that follow from it, or mark its labels, and whose further columns are known."""
    wide, node = {product: _Added.LEAST}, product
    while (node := node.next).op != "output":
        if node.target is aten.scatter.value and _marks_labels(node, product):
            wide |= dict.fromkeys((node.args[0], node), _Added.ZERO)
        elif any(each in wide for each in node.all_input_nodes) and is_tensor(node) and (added := _added(node, wide)):
            wide[node] = added
    return wide


def _marks_labels(node: Node, product: Node) -> bool:
    base, axis = node.args[:2]
    return constant(base) == 0 and axis in (1, -1) and same_shape(shape(node), shape(product))


def _added(node: Node, wide: dict[Node, _Added]) -> _Added | None:
    first, *rest = node.args
    if not isinstance(first, Node) or first not in wide or node.kwargs or first.target is aten.permute.default:
        return None
    if node.target is aten.permute.default:
        return wide[first] if list(rest[0]) == [1, 0] else None
    if not same_shape(shape(node)[-1:], shape(first)[-1:]):
        return None
    by_rows = bool(rest) and is_tensor(rest[0]) and is_one(*shape(rest[0])[-1:])
    match node.target, wide[first]:
        case target, added if target in _VIEWS or (target is CAST and is_tensor(node, (*FLOATS, torch.float64))):
            return added
        case aten.sub.Tensor, _Added.LEAST if by_rows and _is_of_softmax(rest[0], wide):
            return _Added.LEAST
        case aten.exp.default, _Added.LEAST:
            return _Added.ZERO
        case aten.mul.Tensor, _Added.ZERO if by_rows:
            return _Added.ZERO
        case aten.sub.Tensor, _Added.ZERO if wide.get(rest[0]) is _Added.ZERO:
            return _Added.ZERO
    return None


def _is_of_softmax(taken: Node, wide: dict[Node, _Added]) -> bool:
    """A row's maximum, or the logarithm of its sum. Those leave the least number far below 0."""
    if taken.target is aten.log.default:
        return taken.args[0].target is aten.sum.dim_IntList and taken.args[0].args[0] in wide
    return taken.target is aten.amax.default and taken.args[0] in wide


def _ignores(user: Node, wide: dict[Node, _Added]) -> bool:
    """Whether what it makes is the same with the further columns, or has them as a last part that can be cut off."""
    first = user.args[0]
    if user.op == "output" or [each for each in user.all_input_nodes if each in wide] != [first]:
        return False
    if user.target is aten.mm.default:
        return wide[first] is _Added.ZERO and user.args[1] is not first
    if first.target is aten.permute.default or len(user.args) < 2:
        return False
    last = value(first).dim() - 1
    if user.target is aten.gather.default:
        return user.args[1] in (-1, last)
    if user.target is aten.amax.default:
        return wide[first] is _Added.LEAST and user.args[1] in ([-1], [last])
    return (
        user.target is aten.sum.dim_IntList
        and wide[first] is _Added.ZERO
        and user.args[1] in ([-1], [last], [0])
        and last > 0
    )


def _widen(fusing: Fusing, product: Product, matrices: list[Node], users: list[Node]) -> None:
    flow, node = fusing.flow, product.node
    n, more, editor = shape(node)[1], lacking(node), Editor(flow, node, node)
    w = editor.call(aten.constant_pad_nd.default, editor.permuted(product.b, (1, 0)), [0, 0, 0, more])
    bias = product.bias or editor.call(aten.full.default, [n], 0, dtype=value(node).dtype, device=value(node).device)
    bias = editor.call(aten.constant_pad_nd.default, bias, [0, more], max(torch.finfo(value(node).dtype).min, _LEAST))
    node.target, node.args = aten.addmm.default, (bias, product.a, editor.permuted(w, (1, 0)))
    for each in matrices:
        if each.target in (*_VIEWS, aten.full.default):
            place = int(each.target in _VIEWS)
            each.update_arg(place, [*each.args[place][:-1], n + more])
        retrace(each, node)
    for user in users:
        editor = Editor(flow, user, user)
        if user.target is aten.mm.default:
            multiply_padded(flow, user, user.args[0], more)
        elif user.target is aten.gather.default:
            labels = editor.reshaped(user.args[2], [math.prod(shape(user.args[2]))])
            user.update_arg(2, editor.reshaped(editor.checked(labels, n), shape(user.args[2])))
        elif user.target is aten.sum.dim_IntList and user.args[1] == [0]:
            longer = editor.call(user.target, *user.args, **user.kwargs)
            flow.replace(user, editor.call(aten.slice.Tensor, longer, -1, 0, n))
            editor.erase([user])
