"""What the forward pass keeps for the backward one. PyTorch chooses, from hints that are left in the joint graph."""

from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from wavesmith.torch.models.nodes import is_backward, same, value
from wavesmith.torch.models.products import PRODUCTS
from wavesmith.torch.models.regions import Flow
from wavesmith.torch.models.steps import Kind

_BY_ELEMENTS = (Kind.RESHAPE, Kind.COPY, Kind.POINTWISE)


def keep_epilogues(flow: Flow) -> None:
    """To keep a product and add its residual again costs no more memory than to keep the sum. But the product's
    epilogue would then have to store both."""
    for node in flow.graph.nodes:
        if node.target in PRODUCTS and not is_backward(node) and (last := _last_before_a_fork(flow, node)):
            last.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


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
