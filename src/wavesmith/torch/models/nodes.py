"""Questions about the nodes of an ATen graph. Sizes may be symbols, and no answer here adds a guard."""

import math
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.flop_counter import flop_registry

aten, prims = torch.ops.aten, torch.ops.prims
Size: TypeAlias = Any  # an int or a torch.SymInt

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
RESHAPES = {
    *(each.default for each in (aten.view, aten._unsafe_view, aten.reshape, aten.alias)),  # noqa: SLF001
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
}
CAST = prims.convert_element_type.default
PRODUCTS = (aten.mm.default, aten.addmm.default)
GROUPED = aten._grouped_mm.default  # noqa: SLF001
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


def value(node: Node) -> Tensor:
    return node.meta["val"]


def is_tensor(node: object, dtypes: Sequence[torch.dtype] | None = None) -> bool:
    found = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(found, Tensor) and found.layout is torch.strided and (dtypes is None or found.dtype in dtypes)


def shape(node: Node) -> tuple[Size, ...]:
    return tuple(value(node).shape)


def same(a: Size, b: Size) -> bool:
    if _formula(a) == _formula(b):
        return True
    return (None in (hint(a), hint(b)) or hint(a) == hint(b)) and statically_known_true(a == b)


def _formula(size: Size) -> Any:
    """Arithmetic on symbols is slow, and most questions can be answered without it."""
    return size if isinstance(size, int) else size.node.expr


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_one(*sizes: Size) -> bool:
    return all(same(size, 1) for size in sizes)


def hint(size: Size) -> int | None:
    """A symbol's size in the call that is being compiled. None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def count(*sizes: Size) -> int:
    """Their product in the call that is being compiled, for an estimate."""
    return math.prod(hint(size) or 0 for size in sizes)


def arguments(node: Node) -> dict[str, Any]:
    """By the names in the operator's schema, with their defaults."""
    listed = node.target._schema.arguments  # noqa: SLF001
    given = dict(zip((each.name for each in listed), node.args, strict=False))
    return {each.name: each.default_value for each in listed} | given | dict(node.kwargs)


def constant(node: object) -> float | None:
    """The number that fills it."""
    if isinstance(node, Node) and node.target in (aten.full.default, aten.scalar_tensor.default):
        found = node.args[-1]
        return found if isinstance(found, int | float) and not math.isnan(found) else None
    return None


def unshaped(node: Node) -> Node:
    """What it is a reshaping of."""
    return unshaped(node.args[0]) if node.target in RESHAPES else node


def columns_of(part: Node, n: int) -> range | None:
    """Those that a slice or a split takes, of `n`."""
    if part.target is aten.slice.Tensor:
        given = arguments(part)
        bounds = given["start"], given["end"], given["step"]
        is_known = not any(isinstance(each, Node) for each in bounds)
        return range(n)[slice(*bounds)] if is_known and given["dim"] in (-1, value(part).dim() - 1) else None
    if part.target is operator.getitem and part.args[0].target in SPLITS:
        split, number = part.args
        widths = [each.shape[-1] for each in split.meta["val"]]
        if arguments(split)["dim"] in (-1, value(part).dim() - 1) and all(isinstance(each, int) for each in widths):
            return range(n)[sum(widths[:number]) :][: widths[number]]
    return None


def is_view(node: Node) -> bool:
    is_part = node.target is operator.getitem and is_view(node.args[0])
    return is_part or node.target in RESHAPES or getattr(node.target, "is_view", False)


def readers(node: Node) -> Iterator[Node]:
    """The node itself, or if it is a view those that read its memory."""
    if is_view(node):
        for user in node.users:
            yield from readers(user)
    else:
        yield node


def is_backward(node: Node) -> bool:
    """In a joint graph."""
    return node.meta.get("partitioner_tag") == "is_backward"


def is_remade(node: Node) -> bool:
    """By the backward pass, so that it need not be kept."""
    return node.meta.get("recompute") is CheckpointPolicy.MUST_RECOMPUTE


def mutates(node: Node) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable  # noqa: SLF001


def is_light(node: Node) -> bool:
    """Whether it can be moved at will, and PyTorch's compiler writes its kernel. A product or a collective is not."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if not isinstance(node.target, torch._ops.OpOverload):  # noqa: SLF001
        return node.target is operator.getitem or isinstance(node.meta.get("val"), torch.SymInt)
    if node.target.namespace == "prims":  # its random numbers have seeds of their own
        return not mutates(node)
    is_heavy = node.target.overloadpacket in flop_registry or re.search("attention|_mm", node.target.name())
    is_ordered = mutates(node) or torch.Tag.nondeterministic_seeded in node.target.tags
    return node.target.namespace == "aten" and not (is_heavy or is_ordered)


def place_of(node: Node) -> str:
    """The path of the module that it came from, as far as PyTorch kept it."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next((path for path, _ in reversed(stack.values())), "")
    words = [word for word in re.findall(r"\w+", path)[2:] if word != "_modules"]  # after L['name']
    return ".".join(words).rpartition("cell_contents")[2].lstrip(".")
