"""Strided tensors of one shape as rows and columns, in as few dimensions as all of them allow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from wavesmith.language.operation import Operation
from wavesmith.torch.factors import factor_names, is_per_expert

Strides = tuple[tuple[int, ...] | None, int | None]


class Layout(NamedTuple):
    """As `kernels.Work` describes them."""

    rows: int
    columns: int
    sizes: tuple[int, ...]
    strides: tuple[Strides, ...]


def cdiv(count: int, each: int) -> int:
    """Triton's own, like its next_power_of_2, takes microseconds on the host."""
    return -(-count // each)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length() if count else 0


def broadcast_strides(own: Sequence[int], strides: Sequence[int], shape: Sequence[int]) -> list[int]:
    return [0] * (len(shape) - len(own)) + [stride * (size > 1) for size, stride in zip(own, strides, strict=True)]


def operand_strides(operation: Operation, operand: Tensor, shape: Sequence[int]) -> list[int]:
    skipped = is_per_expert(operation, operand.shape)
    return broadcast_strides(operand.shape[skipped:], operand.stride()[skipped:], shape)


def expert_stride(operation: Operation, tensor: Tensor) -> int | None:
    return tensor.stride(0) or None if is_per_expert(operation, tensor.shape) and len(tensor) > 1 else None


def has_result_rows(operation: Operation, factor: str) -> bool:
    scaling = operation.product and operation.product.a.scaling
    return factor == "a" or bool(factor == "a_scales" and scaling and scaling.extent.rows == 1)


def factor_strides(operation: Operation, tensors: Sequence[Tensor], shape: Sequence[int]) -> dict[str, list[int]]:
    """As if they were operands with one value for each row of the result; a comes last. Of a tensor whose rows are
    not the result's, only the batches count."""
    found = {}
    for name, each in reversed(list(zip(factor_names(operation), tensors, strict=False))):
        if has_result_rows(operation, name):
            found[name] = [*broadcast_strides(each.shape[:-1], each.stride()[:-1], shape[:-1]), 0]
        elif name != "ends":
            batches = () if operation.grouped else each.shape[:-2]
            own = broadcast_strides(batches, each.stride()[: len(batches)], shape[:-2])
            found[name] = own + [0] * (len(shape) - len(own))
    return found


def collapse(shape: Sequence[int], strides: Sequence[Sequence[int]], keep_columns: bool) -> Layout:
    """`strides` has one list for each tensor. With `keep_columns`, the columns are exactly the last dimension."""
    dimensions = [(size, [each[n] for each in strides]) for n, size in enumerate(shape)][::-1]
    merged = [dimensions.pop(0)] if keep_columns else []
    for size, steps in (dimension for dimension in dimensions if dimension[0] > 1):
        if len(merged) > keep_columns and steps == [step * merged[-1][0] for step in merged[-1][1]]:
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, steps))
    (columns, column_steps), *leading = merged + [(1, [0] * len(strides))] * (2 - len(merged))
    row_steps = [tuple(steps[n] for _, steps in leading) for n in range(len(strides))]
    pairs = tuple((row if any(row) else None, step or None) for row, step in zip(row_steps, column_steps, strict=True))
    sizes = tuple(size for size, _ in leading)
    return Layout(math.prod(sizes), columns, sizes[:-1], pairs)
