"""A product that only a loss reads. It is found in the joint graph, before PyTorch chooses what to save.

The forward pass gives each row's reductions. The backward pass makes the product again, a block of columns at a time,
and turns each block's gradient into those of both factors. So neither the logits nor their gradient is ever held.
"""

import operator
from typing import NamedTuple

import torch
from torch.fx import Node

from wavesmith.errors import Error
from wavesmith.language.shapes import COLUMN, ELEMENT, ROW
from wavesmith.torch.blocks import LONGEST_ROW, in_blocks
from wavesmith.torch.models.editing import Editor
from wavesmith.torch.models.frames import plain
from wavesmith.torch.models.fusing import Fusing
from wavesmith.torch.models.lifting import Lifted, lift
from wavesmith.torch.models.nodes import (
    CAST,
    PRODUCTS,
    arguments,
    aten,
    constant,
    hint,
    is_backward,
    is_tensor,
    same_shape,
    shape,
    value,
)
from wavesmith.torch.models.products import (
    Match,
    Product,
    matches,
    oriented,
    read_product,
    takes_one_pass,
    unfit,
)
from wavesmith.torch.models.regions import Flow, Region, grow
from wavesmith.torch.models.shifting import shift_rows
from wavesmith.torch.models.steps import Kind
from wavesmith.torch.models.weighing import objection, share_of_memory, size_of, work_of


class _Gradient(NamedTuple):
    node: Node
    factor: int  # 0 for a, and 1 for w
    is_transposed: bool


def fuse_losses(fusing: Fusing) -> None:
    flow = fusing.flow
    for total in list(flow.graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)):
        _sum_marks(flow, total)
    for pick in list(flow.graph.find_nodes(op="call_function", target=aten.gather.default)):
        product = _product_before(flow, pick) if pick.users else None
        if product and not unfit(product):
            _fuse(fusing, product, pick)


def _sum_marks(flow: Flow, total: Node) -> None:
    """The loss's gradient has one element in each row, and PyTorch would add up the whole row to find it."""
    scaled = total.args[0].args[0] if total.args[0].target is CAST else total.args[0]
    if scaled.target is not aten.mul.Tensor or not all(map(is_tensor, scaled.args)) or not arguments(total)["keepdim"]:
        return
    (marks, factor), summed = scaled.args, flow.step(total)
    marked = flow.step(marks)
    if not (summed and marked and marked.kind is Kind.MARK and marked.axes == summed.axes):
        return
    sizes = shape(total), shape(factor), shape(marks.args[2])
    is_whole = same_shape(shape(marks), shape(scaled)) and all(same_shape(sizes[0], each) for each in sizes)
    if is_whole and constant(marks.args[0]) == 0 and marks.args[3] in (1, -1):
        editor = Editor(flow, total, total)
        flow.replace(total, editor.cast(editor.call(aten.mul.Tensor, factor, marks.args[3]), total))
        editor.erase([total])


def _fuse(fusing: Fusing, product: Product, pick: Node) -> None:
    flow, sources = fusing.flow, {product.node: product.source("x")}
    whole = grow(flow, {product.node: product.lay}, product.node)
    if pick not in whole.steps:
        return
    ahead = _for_vectors(whole)
    vectors = [node for node, lay in ahead.lays.items() if lay.extent == ROW]
    forward = lift(ahead, sources, multiplies=True, stored=[node for node in ahead.needed if node in vectors])
    if not takes_one_pass(forward):
        return
    region = grow(flow, {product.node: product.lay}, flow.graph.output_node(), folds_rows=False, given=vectors)
    outside = {node: [user for user in users if user not in vectors] for node, users in region.needed.items()}
    stored = [node for node, users in outside.items() if users and region.lays[node].extent == ELEMENT]
    gradients = [_gradient(user, region, product) for node in stored for user in outside[node]]
    known = [each for each in gradients if each]
    if len(stored) > 1 or len(known) < len(gradients):
        return  # the logits have another use, and are stored in any case

    match = Match(forward, (product,))
    work = work_of(match)
    if known:  # nor does the backward pass read them
        saved, held = work.saved_bytes + size_of(product.node), 2 * share_of_memory(product.node)
        work = work._replace(saved_bytes=saved, repeated_flops=work.flops, freed_share=held)
    if reason := objection(product.node, [work]):
        if known:
            fusing.note(product.node, "linear", "", f"the loss keeps its logits: {reason}", "backward")
        return
    if known:
        sums = [node for node in outside if region.lays[node].extent == COLUMN]
        backward = lift(region, sources, multiplies=True, given=vectors, stored=[*stored, *sums])
        if not _in_blocks(fusing, backward, product, known):
            return
    fusing.substitute(next(matches(flow, product)), product.node)


def _product_before(flow: Flow, pick: Node) -> Product | None:
    waiting = {pick.args[0]}
    while waiting:
        waiting.remove(node := max(waiting))
        if node.target in PRODUCTS:
            return read_product(node)
        if node.target is aten.slice.Tensor and shift_rows(flow, node):
            return _product_before(flow, pick)
        waiting.update(step.inputs if (step := flow.step(node)) else ())
    return None


def _for_vectors(region: Region) -> Region:
    """The forward pass's row vectors, and the steps that lead to them."""
    kept: set[Node] = set()
    for node, step in reversed(region.steps.items()):
        if node in kept or (region.lays[node].extent == ROW and not is_backward(node)):
            kept |= {node, *step.inputs}
    return region.only(kept)


def _gradient(node: Node, region: Region, product: Product) -> _Gradient | None:
    """With G the product's gradient: G·w is a's, and Gᵀ·a is w's. Either may come transposed."""
    if node.target is not aten.mm.default or all(each in region.lays for each in node.args):
        return None
    is_transposed = node.args[1] in region.lays
    own, other = node.args[::-1] if is_transposed else node.args
    if value(own).dtype is not value(product.a).dtype or not same_shape(region.lays[own].rows, [region.frame.m]):
        return None
    of_w = (region.lays[own].order == (1, 0)) != is_transposed
    wanted = oriented(product.a) if of_w else oriented(product.b, True)
    return _Gradient(node, int(of_w), is_transposed) if oriented(other, is_transposed) == wanted else None


def _in_blocks(fusing: Fusing, lifted: Lifted, product: Product, gradients: list[_Gradient]) -> bool:
    region, (_, *sums) = lifted.region, lifted.results
    first = min([*sums, *(each.node for each in gradients)])
    editor = Editor(fusing.flow, first, first)
    try:
        found = in_blocks(lifted.definition) if (hint(region.frame.n) or 0) <= LONGEST_ROW else None
        if not found or found[0]:
            return False
        tensors = [*Match(lifted, (product,)).factors(editor), *editor.operands(lifted)]
        wanted = [any(each.factor == factor for each in gradients) for factor in (0, 1)]
        made = editor.call(torch.ops.wavesmith.linear_gradients.default, found[1].serialised, tensors, *wanted)
        results = [editor.call(operator.getitem, made, number) for number in range(2 + len(sums))]
        new = {old: editor.like_old(old, each, region.lays[old]) for old, each in zip(sums, results[2:], strict=True)}
        for node, factor, is_transposed in gradients:
            lay = plain(shape(results[factor]))._replace(order=(1, 0) if is_transposed else (0, 1))
            new[node] = editor.like_old(node, results[factor], lay)
    except Error:
        editor.erase([])
        return False
    for old, each in new.items():
        fusing.flow.replace(old, each)
    editor.erase(new)
    fusing.note(product.node, "linear", lifted.text, direction="backward")
    return True
