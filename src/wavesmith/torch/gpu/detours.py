"""The calls that no kernel takes as they are."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor

from wavesmith.language.axes import is_column_sum
from wavesmith.language.graph import walk
from wavesmith.language.operation import Operation
from wavesmith.language.shapes import ALL
from wavesmith.language.split import split
from wavesmith.torch.call import Call
from wavesmith.torch.cpu import run as run_on_cpu
from wavesmith.torch.factors import is_per_expert
from wavesmith.torch.gpu.expert_kernels import sum_on_gpu
from wavesmith.torch.gpu.support import multiplies
from wavesmith.torch.gpu.tiles import holds_pairs
from wavesmith.torch.rewriting import after_products, bare_products, by_levels
from wavesmith.torch.ungrouping import ungrouped

Plan: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]


def detour(call: Call, run: Callable[[str, Sequence[Tensor]], list[Tensor]]) -> Plan | None:
    """For a call that becomes other calls, or none."""
    definition, operation, device = call.definition, call.operation, call.device
    if 0 in call.shape:
        return lambda tensors: _of_nothing(Call(definition, tensors))
    first = len(definition.factors)
    if not (definition.scaled or multiplies(operation.dtypes, call.target)):  # bf16 holds every 8-bit float
        widened = replace(definition, dtype=None).serialised
        count = len(call.factors.matrices)
        return lambda tensors: run(widened, [*(each.bfloat16() for each in tensors[:count]), *tensors[count:]])
    # A kernel takes f32 numbers by value. Other numbers from the CPU are put on the device.
    uploads = {
        place
        for place, tensor in enumerate(call.tensors)
        if tensor.device != device and tensor.dtype is not torch.float32
    }
    if uploads:
        return lambda tensors: run(
            definition.serialised,
            [torch.full_like(t, t.item(), device=device) if n in uploads else t for n, t in enumerate(tensors)],
        )
    if not operation.products:
        return None
    named, bare = call.named, bare_products(definition, operation.accumulator).serialised
    turns_in_tiles = pair_width(operation, call.pairs) is not None
    if definition.grouped and not (turns_in_tiles and _only_product_meets_experts(call)):
        return lambda tensors: ungrouped(Call(definition, tensors), run(bare, tensors[:first]), run, sum_on_gpu)
    if not turns_in_tiles:
        rest = after_products(named).serialised
        return lambda tensors: run(rest, [*run(bare, tensors[:first]), *tensors[first:]])
    if levels := by_levels(named):
        inner, outer, count = levels[0].serialised, levels[1].serialised, first + len(definition.inputs)
        return lambda tensors: run(
            outer, [*tensors[:count], *(each[..., None] for each in run(inner, tensors)), *tensors[count:]]
        )
    return None


def _only_product_meets_experts(call: Call) -> bool:
    """No other kernel knows which expert a row has, or whether it has one."""
    operation = call.operation
    if any(each.extent.rows == ALL for each in operation.outputs) or any(
        map(is_column_sum, walk(call.definition.values))
    ):
        return False
    of_experts = {name for name, own in call.given.items() if is_per_expert(operation, own)}
    later = [piece.operation for piece in split(operation, False).pieces if not piece.operation.product]
    return not any(each.amax or of_experts & each.inputs.keys() for each in later)


def _of_nothing(call: Call) -> list[Tensor]:
    """A row of no elements still has its reductions and its scale. No kernel is compiled for that."""
    results = call.allocate()
    if not any(each.numel() for each in results[: len(results) - call.definition.amax]):
        return [each.zero_() if each.numel() else each for each in results]
    depths = len(call.definition.factors) - call.definition.grouped  # the tensors that have an axis of K
    tensors = [(each[..., :0] if number < depths else each).cpu() for number, each in enumerate(call.tensors)]
    found = run_on_cpu(Call(call.definition, tensors))
    return [result.copy_(each) if each.numel() else result for result, each in zip(results, found, strict=True)]


def pair_width(operation: Operation, pairs: int) -> int | None:
    """The columns that a linear's tile must hold together for rope, or None if no tile keeps its pairs together."""
    if not operation.rope:
        return 0
    width = 2 if operation.rope.interleaved else 2 * max(pairs, 1)
    return width if holds_pairs(width, operation.rope.head) else None
