"""A gradient whose rows are no multiple of 16 bytes, as an odd vocabulary's, is padded once for both of its products.

PyTorch's compiler pads the factors of each product by themselves, and so would write the gradient twice.
"""

from torch.fx import Node

from wavesmith.torch.models.editing import Editor
from wavesmith.torch.models.fusing import Fusing
from wavesmith.torch.models.gains import Work
from wavesmith.torch.models.nodes import FLOATS, aten, hint, is_backward, is_light, is_tensor, shape, unshaped, value
from wavesmith.torch.models.products import oriented
from wavesmith.torch.models.weighing import ALIGNMENT, count, objection, size_of

_FURTHER_LAUNCHES = 1  # to pad the weight


def pad_gradients(fusing: Fusing) -> None:
    readers: dict[Node, list[Node]] = {}
    for node in fusing.flow.graph.find_nodes(op="call_function", target=aten.mm.default):
        if is_backward(node) and is_tensor(node, FLOATS):
            readers.setdefault(oriented(node.args[0])[0], []).append(node)
    for gradient, products in readers.items():
        rows, columns = shape(gradient)
        is_made_here = is_backward(gradient) and is_light(unshaped(gradient)) and hint(rows) is not None
        if is_made_here and len(products) > 1 and isinstance(columns, int) and value(gradient).is_contiguous():
            _pad(fusing, gradient, products, -columns % (ALIGNMENT // value(gradient).itemsize))


def _pad(fusing: Fusing, gradient: Node, products: list[Node], more: int) -> None:
    rows, columns = map(count, shape(gradient))
    work = Work(rows, columns, saved_bytes=size_of(gradient), saved_launches=-_FURTHER_LAUNCHES)
    if not more or objection(gradient, [work]):
        return
    first = min(products)
    padded = Editor(fusing.flow, first, first).call(aten.constant_pad_nd.default, gradient, [0, more])
    for old in products:
        editor, (left, right) = Editor(fusing.flow, old, old), old.args
        if oriented(left)[1]:
            longer = editor.call(aten.mm.default, editor.permuted(padded, (1, 0)), right)
            new = editor.call(aten.slice.Tensor, longer, 0, 0, shape(old)[0])
        else:
            deeper = editor.call(aten.constant_pad_nd.default, right, [0, 0, 0, more])
            new = editor.call(aten.mm.default, padded, deeper)
        fusing.flow.replace(old, new)
        editor.erase([old])
    fusing.note(first, "padding", f"{more} more columns, for {len(products)} products", direction="backward")
