"""Beside a grouped product's own kernel: zeros in the rows that have no expert, and sums over each expert's rows."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

from wavesmith.torch.experts import allocate_sums, rising
from wavesmith.torch.gpu.arguments import Pointer, Size
from wavesmith.torch.gpu.compiled import kernel_for, properties_of_device
from wavesmith.torch.gpu.layout import cdiv

_BLOCK = tl.constexpr(1024)


@triton.jit
def _clear(results: tl.tuple, layouts: tl.tuple, ends: tl.tensor, step: tl.tensor, experts: int, rows: int) -> None:
    """A result is so many lines, each of `rows` rows of so many elements."""
    largest = tl.zeros((_BLOCK,), ends.dtype.element_ty)
    for first in range(0, experts, _BLOCK):
        expert = first + tl.arange(0, _BLOCK)
        largest = tl.maximum(largest, tl.load(ends + expert * step, expert < experts, 0))
    last, rows = tl.minimum(tl.max(largest), rows).to(tl.int64), tl.cast(rows, tl.int64)
    for number in tl.static_range(len(results)):
        lines, width = layouts[number]
        for line in range(lines):
            for start in range(last * width + tl.program_id(0) * _BLOCK, rows * width, tl.num_programs(0) * _BLOCK):
                place = start + tl.arange(0, _BLOCK)
                tl.store(results[number] + (line * rows * width + place), 0, place < rows * width)


class Clearing:
    """A launch that takes `ends`, and the results that have rows."""

    def __init__(self, ends: Tensor, results: Sequence[Tensor]) -> None:
        rows = len(results[0])
        layouts = tuple((1, each.numel() // rows) if each.is_contiguous() else (each.shape[1], 1) for each in results)
        pointers = tuple(
            Pointer.to(place, each, torch.uint8 if each.element_size() == 1 else each.dtype)
            for place, each in enumerate(results, 1)
        )
        arguments = pointers, layouts, Pointer.to(0, ends, ends.dtype), ends.stride(0), Size(len(ends)), Size(rows)
        most = max(cdiv(each.numel(), _BLOCK.value) for each in results)
        self._programs = min(most, 4 * properties_of_device()["multiprocessor_count"])
        self._start = kernel_for(_clear, arguments).bound(arguments)

    def __call__(self, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self._start([*tensors, *results], 0, self._programs)


@triton.jit
def _sum(
    left: tl.tensor,
    right: tl.tensor,
    result: tl.tensor,
    ends: tl.tensor,
    strides: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    tile: tl.constexpr,
    step: tl.constexpr,
    accumulator: tl.constexpr,
) -> None:
    """A tile of one expert's result, which is `height` × `width`. The ends rise."""
    down, across = tl.cdiv(height, tile), tl.cdiv(width, tile)
    expert, place = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    first, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    line = (place // across * tile + tl.arange(0, 1 if right is None else tile)[:, None]).to(tl.int64)
    column = (place % across * tile + tl.arange(0, tile)[None, :]).to(tl.int64)
    total = tl.zeros((step if right is None else tile, tile), accumulator)
    for start in range(first, end, step):
        row = start + tl.arange(0, step).to(tl.int64)
        wanted = (row[:, None] < end) & (column < width)
        if right is None:
            total += tl.load(left + row[:, None] * strides[0] + column * strides[1], wanted, 0).to(accumulator)
        else:
            offsets = row[None, :] * strides[0] + line * strides[1]
            turned = tl.load(left + offsets, (row[None, :] < end) & (line < height), 0.0)
            block = tl.load(right + row[:, None] * strides[2] + column * strides[3], wanted, 0.0)
            total = tl.dot(turned, block, total, "ieee", out_dtype=accumulator)
    if right is None:
        total = tl.sum(total, 0, keep_dims=True)
    offsets = (expert.to(tl.int64) * height + line) * width + column
    tl.store(result + offsets, total.to(result.dtype.element_ty), (line < height) & (column < width))


def sum_on_gpu(left: Tensor, right: Tensor | None, ends: Tensor) -> Tensor:
    """As `sum_on_cpu`. One program adds all of an element's terms, so equal calls give equal bits."""
    result = allocate_sums(left, right, ends)
    if not (result.numel() and left.numel()):
        return result.zero_()
    experts, height, width = result.shape
    is_large = right is not None and left.element_size() == 2 and min(height, width) > 64
    tile, step, warps = (128, 64, 8) if is_large else (64, 32, 4)
    accumulator = {torch.float64: tl.float64, torch.int32: tl.int32}.get(left.dtype, tl.float32)
    strides = (*left.stride(), *(() if right is None else right.stride()))
    grid = (experts * cdiv(height, tile) * cdiv(width, tile),)
    with torch.cuda.device(left.device) if left.is_cuda else nullcontext():
        tensors = left, right, result, rising(ends, len(left))
        _sum[grid](*tensors, strides, height, width, tile, step, accumulator, num_warps=warps)
    return result
