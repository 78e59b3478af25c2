"""A mask that is data is looked at in each call, as eager models do, and left out if it is causal or hides nothing.

Either way the kernel is the one that PyTorch chose, with results of one layout. So one graph serves every mask, and
neither a guard nor a cache holds an assumption about data. The look waits for the GPU. A CUDA graph cannot, and may be
replayed with another mask, so it keeps its mask.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.lowering import make_fallback, sdpa_constraint
from torch.fx import Node

from wavesmith.torch.models.editing import Editor
from wavesmith.torch.models.fusing import Fusing
from wavesmith.torch.models.nodes import arguments, aten, constant, count, is_backward, same_shape, shape, value
from wavesmith.torch.models.weighing import objection_to_waiting

_MASK_NAMES = {
    "cudnn_attention": "attn_bias",
    "efficient_attention": "attn_bias",
    "flash_attention_for_cpu": "attn_mask",
}
_HIDDEN, _HIDDEN_FROM_CUDNN = (torch.finfo(each).min for each in (torch.bfloat16, torch.float16))  # PyTorch's False
_BACKWARD_COST = 2.5  # five products, where the forward pass has two
_SAID = "attn_mask=None, in calls where it is causal or hides nothing"
_IN_GRAPHS = "a CUDA graph may be replayed with another mask"
_NO_FLAGS = "it is made of numbers, not of flags"


@torch.library.custom_op("wavesmith::look_at_mask", mutates_args=(), tags=(torch.Tag.flexible_layout,))
def _look(mask: Tensor) -> Tensor:
    """On the CPU: whether it hides nothing, and whether it is causal."""
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return torch.zeros(2, dtype=torch.bool, device="cpu")
    is_square = mask.dim() > 1 and mask.shape[-2] == mask.shape[-1] > 1  # and so it is not broadcast
    is_causal = (mask == mask.new_ones(mask.shape[-2:]).tril_()).all() if is_square else mask.new_zeros(())
    return torch.stack([mask.all(), is_causal]).cpu()


_look.register_fake(lambda *_: torch.empty(2, dtype=torch.bool, device="cpu"))


def _define(name: str, mask_name: str) -> tuple[Any, Any]:
    """PyTorch's kernel, and an operator that also takes what `_look` has seen."""
    kernel = getattr(aten, f"_scaled_dot_product_{name}").default
    schema = kernel._schema  # noqa: SLF001
    names = [each.name for each in schema.arguments]

    def run(*args: Any, seen: Tensor, **options: Any) -> Any:
        hides_nothing, is_causal = seen.tolist()
        changes = {mask_name: None, "is_causal": is_causal} if hides_nothing or is_causal else {}
        return kernel(**dict(zip(names, args, strict=False)) | options | changes)

    def lay_out(node: Node, *args: Any, **options: Any) -> Any:
        return sdpa_constraint(SimpleNamespace(target=kernel, args=node.args, kwargs=node.kwargs), *args, **options)

    own = "(" + str(schema).partition("(")[2].replace("*, ", "*, Tensor seen, ")
    torch.library.define(f"wavesmith::{name}", own, tags=kernel.tags)
    torch.library.impl(f"wavesmith::{name}", "default", run)
    torch.library.register_fake(f"wavesmith::{name}", lambda *args, seen, **options: kernel(*args, **options))
    operator = getattr(torch.ops.wavesmith, name).default
    make_fallback(operator, lay_out, warn=False)
    return kernel, operator


_OPERATORS = dict(_define(name + way, mask) for name, mask in _MASK_NAMES.items() for way in ("", "_backward"))


def is_masked(node: Node) -> bool:
    return node.target in _OPERATORS and _bias(node) is not None and not arguments(node)["is_causal"]


def look_at_masks(fusing: Fusing) -> None:
    """In the joint graph, so that both passes go by one look."""
    calls: dict[Node, list[Node]] = {}
    for node in filter(is_masked, fusing.flow.graph.nodes):
        hidden = _HIDDEN_FROM_CUDNN if "cudnn" in str(node.target) else _HIDDEN
        calls.setdefault(_mask(_bias(node), hidden), []).append(node)
    for mask, own in calls.items():
        if not _is_data(mask):
            continue
        reason = _IN_GRAPHS if config.triton.cudagraphs else objection_to_waiting(mask, sum(map(_flops, own)))
        reason = reason if value(mask).dtype is torch.bool else _NO_FLAGS
        for node in (each for each in own if not is_backward(each)):
            fusing.note(node, "attention", "" if reason else _SAID, f"it keeps its mask: {reason}" * bool(reason))
        if not reason:
            _substitute(fusing, mask, own)


def _substitute(fusing: Fusing, mask: Node, calls: list[Node]) -> None:
    editor, biases = Editor(fusing.flow, calls[0], _bias(calls[0])), dict[str, Node]()
    seen = editor.call(torch.ops.wavesmith.look_at_mask.default, mask)
    for node in calls:
        bias = _bias(node)  # each layer makes its own
        node.replace_input_with(bias, biases.setdefault(f"{value(bias).dtype} {shape(bias)}", bias))
        node.target, node.kwargs = _OPERATORS[node.target], {**node.kwargs, "seen": seen}
        editor.erase([bias])


def _bias(call: Node) -> Any:
    given = arguments(call)
    return given.get("attn_bias") or given.get("attn_mask")


def _mask(bias: Node, hidden: float) -> Node:
    """The flags that PyTorch made it from, and then aligned and expanded. Otherwise it is its own mask."""
    first: Any = bias.args[0] if bias.op == "call_function" and bias.args else None
    if bias.target is aten.expand.default:
        return _mask(first, hidden)
    if bias.target is aten.slice.Tensor and first.target is aten.constant_pad_nd.default:
        given, (unpadded, widths, *_) = arguments(bias), first.args
        is_undone = not (given["start"] or any(widths[::2])) and given["step"] == 1
        return _mask(unpadded, hidden) if is_undone and same_shape(shape(bias), shape(unpadded)) else bias
    if bias.target is aten.where.self and constant(bias.args[1]) == 0 and (constant(bias.args[2]) or 0) <= hidden:
        return first
    return bias


def _is_data(mask: Node) -> bool:
    """attention.py has judged those that are made from sizes alone."""
    found, waiting = {mask}, [mask]
    while waiting and waiting[-1].op == "call_function":
        fresh = {each for each in waiting.pop().all_input_nodes if not _is_size(each)} - found
        found |= fresh
        waiting += fresh
    return bool(waiting)


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def _flops(call: Node) -> float:
    query, key = (shape(arguments(call)[name]) for name in ("query", "key"))
    return 4 * count(*query, key[-2]) * (_BACKWARD_COST if is_backward(call) else 1)
