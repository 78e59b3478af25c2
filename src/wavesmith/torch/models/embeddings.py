"""An embedding's gradient is summed only for the rows that were looked up.

PyTorch's compiler clears an f32 copy of the whole table, adds to it, and reads it back to round it. For a language
model that copy is the peak of a training step's memory.
"""

import math

import torch
from torch.fx import Node

from wavesmith.torch.models.editing import Editor
from wavesmith.torch.models.fusing import Fusing
from wavesmith.torch.models.gains import Work
from wavesmith.torch.models.nodes import CAST, arguments, aten, constant, count, hint, prims, same_shape, shape, value
from wavesmith.torch.models.weighing import objection

_PUTS = (aten.index_put.default, aten._unsafe_masked_index_put_accumulate.default)  # noqa: SLF001
_FURTHER_LAUNCHES = 2


def compact_embeddings(fusing: Fusing) -> None:
    for put in [node for node in fusing.flow.graph.nodes if node.target in _PUTS and _is_gradient(node)]:
        (words, width), tokens = map(count, shape(put)), count(*shape(arguments(put)["indices"][0]))
        saved = 2 * (words - tokens) * width * value(put).itemsize
        reason = objection(put, [Work(words, width, saved_bytes=saved, saved_launches=-_FURTHER_LAUNCHES)])
        if not reason:
            editor = Editor(fusing.flow, put, put)
            fusing.flow.replace(put, _compacted(editor, put))
            editor.erase([put])
        fusing.note(put, "embedding", "sums for the rows in use", reason or "")


def _is_gradient(put: Node) -> bool:
    given = arguments(put)
    places, rows, is_sum = given["indices"], given["values"], given.get("accumulate", True)
    if not (is_sum and constant(put.args[0]) == 0 and len(shape(put)) == 2 and len(places) == 1):
        return False
    is_rounded = all(user.target is CAST and value(user).itemsize < value(put).itemsize for user in put.users)
    is_whole = value(places[0]).dtype in (torch.int64, torch.int32) and None not in map(hint, shape(rows))
    return is_rounded and is_whole and same_shape(shape(rows), (*shape(places[0]), shape(put)[1]))


def _compacted(editor: Editor, put: Node) -> Node:
    """Each word takes the slot of one of its tokens, no matter which. The other words share a last slot of zeros."""
    given = arguments(put)
    (words, width), (tokens,) = shape(put), given["indices"]
    length, device = math.prod(shape(tokens)), value(put).device
    whole = {"dtype": torch.int64, "device": device}
    order = editor.call(prims.iota.default, length, start=0, step=1, requires_grad=False, **whole)
    unused = editor.call(aten.full.default, [words], length, **whole)
    slots = editor.call(aten.index_put.default, unused, [tokens], editor.reshaped(order, shape(tokens)))
    zeros = editor.call(aten.full.default, [length + 1, width], 0, dtype=value(put).dtype, device=device)
    given |= {"self": zeros, "indices": [editor.call(aten.index.Tensor, slots, [tokens])]}
    return editor.call(aten.index.Tensor, editor.call(put.target, *given.values()), [slots])
