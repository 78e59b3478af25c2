"""Products with rows that are no multiple of 16 bytes, as an odd vocabulary's, before PyTorch's compiler pads them.

It pads each product by itself. So it writes a gradient once for each reader.
"""

from torch.fx import Node

from wavesmith.torch.models.editing import Editor
from wavesmith.torch.models.fusing import Fusing
from wavesmith.torch.models.gains import Work
from wavesmith.torch.models.nodes import (
    FLOATS,
    PRODUCTS,
    aten,
    count,
    hint,
    is_backward,
    is_light,
    is_tensor,
    same,
    shape,
    unshaped,
    value,
)
from wavesmith.torch.models.products import oriented
from wavesmith.torch.models.regions import Flow
from wavesmith.torch.models.weighing import ALIGNMENT, objection, size_of

_FURTHER_LAUNCHES = 1  # to pad the weight


def is_odd(node: Node) -> bool:
    return node.target in PRODUCTS and lacking(node) > 0


def lacking(matrix: Node) -> int:
    """The columns that would align its rows."""
    return -count(shape(matrix)[1]) % max(ALIGNMENT // value(matrix).itemsize, 1)


def pad_gradients(fusing: Fusing) -> None:
    found: dict[Node, list[Node]] = {}
    for node in fusing.flow.graph.find_nodes(op="call_function", target=aten.mm.default):
        if is_backward(node) and is_tensor(node, FLOATS):
            found.setdefault(oriented(node.args[0])[0], []).append(node)
    for gradient, products in found.items():
        rows, columns = shape(gradient)
        is_made_here = is_backward(gradient) and is_light(unshaped(gradient)) and hint(rows) is not None
        if is_made_here and len(products) > 1 and isinstance(columns, int) and value(gradient).is_contiguous():
            _pad(fusing, gradient, products, lacking(gradient))


def _pad(fusing: Fusing, gradient: Node, products: list[Node], more: int) -> None:
    rows, columns = map(count, shape(gradient))
    work = Work(rows, columns, saved_bytes=size_of(gradient), saved_launches=-_FURTHER_LAUNCHES)
    if not more or objection(gradient, [work]):
        return
    first = min(products)
    padded = Editor(fusing.flow, first, first).call(aten.constant_pad_nd.default, gradient, [0, more])
    for old in products:
        is_transposed = oriented(old.args[0])[1]
        left = Editor(fusing.flow, old, old).permuted(padded, (1, 0) if is_transposed else (0, 1))
        multiply_padded(fusing.flow, old, left, more)
    fusing.note(first, "padding", f"{more} more columns, for {len(products)} products", direction="backward")


def multiply_padded(flow: Flow, old: Node, left: Node, more: int) -> None:
    """Replaces a product whose first factor now has more rows or columns, of zeros."""
    editor, right = Editor(flow, old, old), old.args[1]
    if same(shape(left)[1], shape(right)[0]):
        new = editor.call(aten.slice.Tensor, editor.call(aten.mm.default, left, right), 0, 0, shape(old)[0])
    else:
        new = editor.call(aten.mm.default, left, editor.call(aten.constant_pad_nd.default, right, [0, 0, 0, more]))
    flow.replace(old, new)
    editor.erase([old])
