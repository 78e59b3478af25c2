"""A product that is read only in parts becomes one product for each part, over views of its weight.

Joined Q, K and V then have an epilogue each. So can the halves of a gate in training, where PyTorch would keep the
whole product for the backward pass. That pass still has one product over the whole weight for each gradient.
"""

from torch.fx import Node

from wavesmith.torch.models.editing import Editor, retrace
from wavesmith.torch.models.frames import plain
from wavesmith.torch.models.gains import Work
from wavesmith.torch.models.nodes import aten, is_backward, is_view, shape
from wavesmith.torch.models.products import Product, halves, matches, parts_of, read_product, unfit
from wavesmith.torch.models.regions import Flow, grow
from wavesmith.torch.models.steps import Kind
from wavesmith.torch.models.weighing import ALIGNMENT, copied_for_turns, objection, size_of, work_of


def is_parted(node: Node) -> bool:
    product = read_product(node)
    return bool(product and not is_backward(node) and not unfit(product) and parts_of(product))


def part_products(flow: Flow) -> None:
    """In the joint graph. A checkpointed product is left, since the backward pass makes it again."""
    for node in [each for each in flow.graph.nodes if is_parted(each) and "recompute" not in each.meta]:
        product = read_product(node)
        assert product
        parts = parts_of(product)
        if any(view.target is aten.as_strided.default for part in parts for view in _views(part)):
            continue
        works = _of_gate(flow, product) or _of_turns(flow, product)
        if works and not any(objection(node, [work]) for work in works):
            for part, columns in parts.items():
                _replace(flow, product, part, columns)
            Editor(flow, node, node).erase([*parts, node])


def _of_gate(flow: Flow, product: Product) -> list[Work]:
    """It stores both halves beside their gate, and they are not read back."""
    sides = halves(product)
    if not any(is_backward(user) for side in sides for user in side.users):
        return []
    made_from = {side: {side} for side in sides}
    for node, step in grow(flow, {side: plain(shape(side)) for side in sides}, product.node).steps.items():
        made_from[node] = {side for each in step.inputs for side in made_from.get(each, ())}
    if not any(len(found) == len(sides) and not is_backward(node) for node, found in made_from.items()):
        return []
    work = _work(product, flow, next(iter(sides)))
    return [work._replace(is_gated=True, written=3, saved_bytes=size_of(product.node), saved_launches=1)]


def _of_turns(flow: Flow, product: Product) -> list[Work]:
    """A part that is turned is neither written nor read back, but takes a launch of its own."""
    regions = {part: grow(flow, {part: plain(shape(part))}, product.node) for part in parts_of(product)}
    turned = [part for part, each in regions.items() if any(step.kind is Kind.TURN for step in each.steps.values())]
    saved = {part: 2 * size_of(part) - copied_for_turns(regions[part]) for part in turned}
    return [_work(product, flow, part)._replace(saved_bytes=saved[part], saved_launches=-1) for part in turned]


def _work(product: Product, flow: Flow, part: Node) -> Work:
    *_, bare = matches(flow, product)
    work, widths = work_of(bare), [shape(each)[-1] for each in parts_of(product)]
    is_aligned = all(width * work.itemsize % ALIGNMENT == 0 for width in widths)
    return work._replace(n=shape(part)[-1], has_aligned_results=is_aligned)


def _replace(flow: Flow, product: Product, part: Node, columns: range) -> None:
    editor, bounds = Editor(flow, product.node, product.node), (columns.start, columns.stop, columns.step)
    *bias, b = (editor.call(aten.slice.Tensor, each, -1, *bounds) for each in (product.bias, product.b) if each)
    views = _views(part)
    flow.replace(part, editor.reshaped(editor.call(product.node.target, *bias, product.a, b), shape(part)))
    for view in views:  # whose strides are now those of a dense matrix
        retrace(view, part)


def _views(node: Node) -> list[Node]:
    """Each comes after the one that it is a view of."""
    return [each for user in node.users if is_view(user) for each in (user, *_views(user))]
