"""Gives attention back its fast kernels, in Dynamo's graph, before PyTorch chooses one.

A model that is being traced cannot look at its mask, so it writes out even the causal one, and repeats its keys' heads
to suit the kernels that take a mask. Those do twice the work, and more slowly.
"""

from contextlib import suppress
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend

from wavesmith.torch.models.nodes import hint, place_of, same, same_shape
from wavesmith.torch.models.positions import Formulas, Polygon, Unknown, unknown
from wavesmith.torch.models.report import Note

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_SHAPED_LIKE = ("new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like")
_SIZES = (int, torch.SymInt, torch.Size)
_WIDEST_HEADS = {8: 192, 9: 256, 10: 256, 12: 192}  # that flash attention trains, by a GPU's major version
_OTHER_MASK = "its mask could not be shown to be the causal one, so it takes a slower kernel"


def simplify_attention(module: GraphModule) -> list[Note]:
    parts, notes = [each for each in module.modules() if isinstance(each, GraphModule)], []
    nodes = [node for part in parts for node in part.graph.nodes]
    calls = [node for node in nodes if node.target is F.scaled_dot_product_attention]
    if not calls or any("sdp" in _name(node) for node in nodes):
        return []  # a model that names its kernels may have named one that takes nothing else
    masks = _Masks(nodes)
    for node in calls:
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        changes: dict[str, Any] = {}
        if given.get("attn_mask") is not None:
            changes, reason = masks.without(given)
            if reason:
                notes.append(Note("forward", "attention", "", place_of(node), reason))
        changes |= _with_shared_heads(node, given | changes, masks)
        if changes:
            given |= changes
            node.args, node.kwargs = tuple(given.pop(name) for name in _PARAMETERS[:3]), given
            said = ", ".join(f"{name}={each}" for name, each in changes.items() if not isinstance(each, Node))
            notes.append(Note("forward", "attention", said, place_of(node)))
    for part in parts:
        part.recompile()
    return notes


class _Masks:
    def __init__(self, nodes: list[Node]) -> None:
        self._formulas, self._made = Formulas(), cache(self._make)
        self._changed = _changed_memory(nodes)
        self._passed = _passed_to_checkpoints(nodes)
        self._of_sizes: set[Node] = set()
        for node in nodes:
            inputs = [each for each in node.all_input_nodes if not isinstance(_example(each), _SIZES)]
            is_made = node.op.startswith("call_") and type(_example(node)) is FakeTensor and self.is_steady(node)
            if is_made and self._of_sizes.issuperset(inputs[_name(node) in _SHAPED_LIKE :]):
                self._of_sizes.add(node)

    def is_steady(self, node: Node) -> bool:
        return _memory(node) not in self._changed

    def without(self, given: dict[str, Any]) -> tuple[dict[str, Any], str]:
        """The arguments that replace the mask, or why there are none."""
        mask = self._passed.get(given["attn_mask"], given["attn_mask"])
        if mask not in self._of_sizes:
            return {}, ""  # masks.py looks at it in each call
        last_query, last_key = (_example(given[name]).shape[-2] - 1 for name in ("query", "key"))
        whole = [(query, key) for query in (0, last_query) for key in (0, last_key)]
        lower = [(0, 0), (last_query, 0), (last_query, last_query)]
        upper = [(0, 1), (0, last_query), (last_query - 1, last_query)]
        is_plain = given.get("is_causal", False) is False and None not in map(hint, (last_query, last_key))
        if is_plain and self._is(mask, {True: whole}):
            return {"attn_mask": None}, ""
        if is_plain and same(last_query, last_key) and self._is(mask, {True: lower, False: upper}):
            return {"attn_mask": None, "is_causal": True}, ""
        return {}, _OTHER_MASK

    def _is(self, node: Node, wanted: dict[bool, list[tuple[Any, Any]]]) -> bool:
        """Whether it lets a key be seen, or hides it, throughout the polygon with those corners.

        Where that needs a sequence to fit a window, a guard compiles once more if a longer one ever comes.
        """
        assumed: list[torch.SymBool] = []
        with suppress(Unknown):
            mask = self._made(node)
            index = [*(unknown() for _ in mask.shape), unknown("query"), unknown("key")]
            for is_seen, corners in wanted.items():
                polygon = Polygon([{"query": query, "key": key} for query, key in corners], assumed)
                if not _means(self._formulas.read(mask, polygon, index).number, mask.dtype, is_seen):
                    return False
            return not (assumed and _has_promised_ranges(mask)) and all(map(bool, assumed))
        return False

    def _make(self, node: Node) -> Any:
        if node not in self._of_sizes:
            return _example(node)
        args, options = map_arg((node.args, node.kwargs), self._made)
        with _example(node).fake_mode, self._formulas:
            if node.op == "call_method":
                return getattr(args[0], node.target)(*args[1:], **options)
            return node.target(*args, **options)


def _means(number: float, dtype: torch.dtype, is_seen: bool) -> bool:
    """A mask of floats is added to the scores. These may be near f16's least number, but not near f32's."""
    if dtype is torch.bool:
        return number == is_seen
    return dtype.is_floating_point and (number == 0 if is_seen else number <= torch.finfo(torch.bfloat16).min)


def _has_promised_ranges(tensor: FakeTensor) -> bool:
    """A guard inside a range that `mark_dynamic` was given is an error."""
    contexts = [each.symbolic_context for each in tensor.fake_mode.shape_env.tracked_fakes or ()]
    ranges = [each for context in contexts for each in getattr(context, "constraint_sizes", None) or ()]
    return any(isinstance(each, StrictMinMaxConstraint) for each in ranges)


def _with_shared_heads(node: Node, given: dict[str, Any], masks: _Masks) -> dict[str, Any]:
    repeated = [given["key"], given["value"]]
    sources = [_before_repeating(each) for each in repeated]
    if not all(sources) or given.get("enable_gqa") or not all(map(masks.is_steady, (*repeated, *sources))):
        return {}
    if any(_example(a).requires_grad != _example(b).requires_grad for a, b in zip(repeated, sources, strict=True)):
        return {}  # they were repeated under no_grad
    query, key, value = (_example(each) for each in (given["query"], *repeated))
    is_alike = query.dim() == 4 and same_shape(query.shape[:2], key.shape[:2]) and same_shape(key.shape, value.shape)
    if not (is_alike and same_shape(*(_example(each).shape for each in sources)) and _shares_heads(_example(node))):
        return {}
    if given.get("is_causal") and not same(query.shape[2], key.shape[2]):
        return {}  # which the kernels that share heads refuse
    changes = {"key": sources[0], "value": sources[1], "enable_gqa": True}
    return changes if given.get("attn_mask") is None or _shares_heads_under_a_mask(given | changes) else {}


def _before_repeating(node: Node) -> Any:
    """None unless it is [batch, heads, length, head], with each head of another tensor repeated in turn."""
    source, own = next(iter(node.all_input_nodes), None), _example(node).shape
    if not (source and isinstance(_example(source), Tensor) and len(own) == 4):
        return None
    old = _example(source).shape
    if not (len(old) >= 4 and same_shape((old[0], *old[-2:]), (own[0], *own[-2:]))):
        return None
    if _name(node) == "repeat_interleave":
        given = dict(zip(("input", "repeats", "dim"), node.args, strict=False)) | node.kwargs
        return source if isinstance(given.get("repeats"), int) and given.get("dim") in (1, -3) else None
    if _name(node) in ("reshape", "flatten") and _name(source) == "expand" and len(old) == 5:
        return _before_a_third_axis(source.args[0], (*old[:2], *old[3:]))
    return None


def _before_a_third_axis(node: Node, sizes: tuple[Any, ...]) -> Node | None:
    """The tensor of those sizes that it is a view of, with all of its elements in their order."""
    if not (_name(node) in ("getitem", "unsqueeze") and _memory(node) and _memory(old := node.args[0])):
        return None
    is_whole = same_shape(_example(old).shape, sizes) and same_shape(_example(node).shape, (*sizes[:2], 1, *sizes[2:]))
    return old if is_whole and _memory(old) == _memory(node) else None


def _shares_heads(result: Tensor) -> bool:
    """Whether a fused kernel does. Otherwise PyTorch would fall back to storing all the scores."""
    if result.device.type != "cuda":
        return result.device.type == "cpu"
    head, widest = result.shape[-1], _WIDEST_HEADS.get(torch.cuda.get_device_properties(result.device).major, 0)
    return isinstance(head, int) and head <= widest and result.itemsize == 2 and torch.backends.cuda.flash_sdp_enabled()


def _shares_heads_under_a_mask(given: dict[str, Any]) -> bool:
    """On a GPU only cuDNN does, and PyTorch does not always try that before it stores all the scores."""
    tensors, dropout = [_example(given[name]) for name in _PARAMETERS[:4]], given.get("dropout_p", 0.0)
    if not tensors[0].is_cuda:
        return True
    order = torch._C._get_sdp_priority_order()  # noqa: SLF001
    if isinstance(dropout, Node) or order.index(SDPBackend.MATH.value) < order.index(SDPBackend.CUDNN_ATTENTION.value):
        return False
    return can_use_cudnn_attention(SDPAParams(*tensors, dropout, False, True))


def _passed_to_checkpoints(nodes: list[Node]) -> dict[Node, Node]:
    """A checkpointed block is a graph of its own. Each of its inputs, with what the model gives for it."""
    passed: dict[Node, Node] = {}
    for node in nodes:
        if _name(node) == "tag_activation_checkpoint" and len(node.args[0].users) == 1:
            block = node.graph.owning_module.get_submodule(node.args[0].target)
            passed |= zip(block.graph.find_nodes(op="placeholder"), node.args[1:], strict=True)
    return passed


def _changed_memory(nodes: list[Node]) -> set[StorageWeakRef | None]:
    """Dynamo's graph is not functional. It does not run every assignment on its fake tensors, so those count too."""
    tensors = [node for node in nodes if _memory(node)]
    assigned = [node.args[0] for node in nodes if _name(node) == "setitem"]
    written = [node for node in tensors if _example(node).is_inference() or _example(node)._version]  # noqa: SLF001
    return {None, *map(_memory, (*assigned, *written))}


def _memory(node: Node) -> StorageWeakRef | None:
    found = _example(node)
    is_dense = type(found) is FakeTensor and found.layout is torch.strided
    return StorageWeakRef(found.untyped_storage()) if is_dense else None


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)) if node.op.startswith("call_") else ""
