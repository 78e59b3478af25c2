"""What the forward pass keeps for the backward one. PyTorch chooses, from hints that are left in the joint graph."""

from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from wavesmith.torch.models.gains import Work, has_time_to_spare
from wavesmith.torch.models.nodes import (
    CAST,
    PRODUCTS,
    aten,
    count,
    is_backward,
    is_tensor,
    readers,
    same,
    same_shape,
    shape,
    unshaped,
    value,
)
from wavesmith.torch.models.products import Product, read_product, unfit
from wavesmith.torch.models.regions import Flow
from wavesmith.torch.models.steps import Kind
from wavesmith.torch.models.weighing import objection, size_of, takes_all

_BY_ELEMENTS = (Kind.RESHAPE, Kind.COPY, Kind.POINTWISE)


def choose_what_is_kept(flow: Flow) -> None:
    products = [each for node in flow.graph.nodes if not is_backward(node) and (each := read_product(node))]
    for product in products:
        if _is_better_remade(flow, product):
            unshaped(product.a).meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
    for product in products:
        # To keep a product and add its residual again takes no more memory than to keep the sum. But the product's
        # epilogue would have to store both.
        if last := _last_before_a_fork(flow, product.node):
            last.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _is_better_remade(flow: Flow, product: Product) -> bool:
    """An activation or a norm that only w's gradient reads, and that is one step from what a's gradient reads.

    The epilogue of a's gradient then makes it again, as one more result.
    """
    made = unshaped(product.a)
    later = [each for user in made.users for each in readers(user) if is_backward(each)]
    if unfit(product) or "recompute" in made.meta or not later or any(each.target not in PRODUCTS for each in later):
        return False
    last = made.args[0] if made.target is CAST else made
    if last.target is not aten.mul.Tensor:
        return False
    matrices = [each for each in last.all_input_nodes if is_tensor(each) and same_shape(shape(each), shape(made))]
    if not matrices or not all(any(map(is_backward, each.users)) for each in matrices):
        return False
    (m, k), n = map(count, shape(product.a)), count(shape(product.b)[1])
    work = Work(m, k, n, value(made).itemsize, saved_bytes=size_of(made))
    return takes_all(made) or (has_time_to_spare(work) and not objection(made, [work]))


def _last_before_a_fork(flow: Flow, product: Node) -> Node | None:
    """Of the arithmetic that alone follows it, the last result that is no larger."""
    node, last = product, None
    while len(node.users) == 1:
        (node,) = node.users
        step = flow.step(node)
        if not (step and step.kind in _BY_ELEMENTS) or is_backward(node):
            break
        if step.kind is Kind.POINTWISE and _is_as_large(node, product):
            last = node
    return last


def _is_as_large(node: Node, product: Node) -> bool:
    return value(node).dtype is value(product).dtype and same(value(node).numel(), value(product).numel())
