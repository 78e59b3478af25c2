"""A product that is read only in parts becomes one product for each part, over views of its weight.

Joined Q, K and V then have an epilogue each. So can the halves of a gate in training, where PyTorch would keep the
whole product for the backward pass. That pass still has one product over the whole weight for each gradient.
"""

from torch.fx import Node, map_arg

from wavesmith.torch.models.editing import Editor, retrace
from wavesmith.torch.models.frames import plain
from wavesmith.torch.models.gains import Work
from wavesmith.torch.models.nodes import aten, is_backward, is_one, is_view, same_shape, shape, value
from wavesmith.torch.models.products import (
    Product,
    halves,
    matches,
    parts_of,
    product_at,
    read_grouped,
    read_product,
    unfit,
)
from wavesmith.torch.models.regions import Flow, grow
from wavesmith.torch.models.steps import Kind, read_step
from wavesmith.torch.models.weighing import ALIGNMENT, copied_for_turns, objection, size_of, work_of


def is_parted(node: Node) -> bool:
    product = read_product(node) or read_grouped(node)
    return bool(product and not is_backward(node) and not unfit(product) and parts_of(_extended(product)))


def part_products(flow: Flow) -> None:
    """In the joint graph. A checkpointed product is left, since the backward pass makes it again."""
    for node in [each for each in flow.graph.nodes if is_parted(each) and "recompute" not in each.meta]:
        product = product_at(flow, node)
        assert product
        parts = parts_of(_extended(product))
        if any(view.target is aten.as_strided.default for part in parts for view in _views(part)):
            continue
        parts = parts_of(product) or _split_first(flow, product)
        works = _of_gate(flow, product) or _of_turns(flow, product)
        if works and _can_part(product) and not any(objection(node, [work]) for work in works):
            for part, columns in parts.items():
                _replace(flow, product, part, columns)
            Editor(flow, node, node).erase([*parts, node])


def _steps_after(product: Product) -> list[Node]:
    """Experts add their bias, and clear the rows that none of them has, before their halves are taken."""
    found, node = [], product.node
    while product.ends and len(node.users) == 1:
        step = read_step(node := next(iter(node.users)))
        if not (step and step.kind is Kind.POINTWISE and same_shape(shape(node), shape(product.node))):
            break
        found.append(node)
    return found


def _extended(product: Product) -> Product:
    return product._replace(node=[product.node, *_steps_after(product)][-1])


def _split_first(flow: Flow, product: Product) -> dict[Node, range]:
    """Each part takes those steps by itself."""
    steps, parts = _steps_after(product), parts_of(_extended(product))
    for part, columns in parts.items():
        editor, own = Editor(flow, part, part), dict[Node, Node]()
        for step in steps:
            for each in (each for each in step.all_input_nodes if each not in own):
                own[each] = each if is_one(*shape(each)[-1:]) else _cut(editor, each, columns)
            own[step] = editor.call(step.target, *map_arg(step.args, own.get), **step.kwargs)
        _put(editor, part, own[steps[-1]])
    Editor(flow, product.node, product.node).erase(parts)
    return parts_of(product)


def _can_part(product: Product) -> bool:
    """PyTorch's kernel for experts takes only aligned weights."""
    size, parts = value(product.b).itemsize, parts_of(product).values()
    return not product.ends or all(each.step == 1 and len(each) * size % ALIGNMENT == 0 for each in parts)


def _of_gate(flow: Flow, product: Product) -> list[Work]:
    """It stores both halves beside their gate, and they are not read back."""
    sides = halves(product)
    kept = [*sides, *(user for side in sides for user in side.users if product.ends)]  # cleared, or with their bias
    if not any(is_backward(user) for each in kept for user in each.users):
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
    editor = Editor(flow, product.node, product.node)
    *bias, b = (_cut(editor, each, columns) for each in (product.bias, product.b) if each)
    _put(editor, part, editor.call(product.node.target, *bias, product.a, b, *filter(None, [product.ends])))


def _cut(editor: Editor, node: Node, columns: range) -> Node:
    return editor.call(aten.slice.Tensor, node, -1, columns.start, columns.stop, columns.step)


def _put(editor: Editor, part: Node, new: Node) -> None:
    views = _views(part)
    editor.flow.replace(part, editor.reshaped(new, shape(part)))
    for view in views:  # whose strides are now those of a dense matrix
        retrace(view, part)


def _views(node: Node) -> list[Node]:
    """Each comes after the one that it is a view of."""
    return [each for user in node.users if is_view(user) for each in (user, *_views(user))]
