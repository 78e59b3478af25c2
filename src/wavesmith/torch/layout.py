"""Strided tensors of one shape as rows and columns, in as few dimensions as all of them allow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Strides = tuple[tuple[int, ...] | None, int | None]


class Layout(NamedTuple):
    """As `kernels.Work` describes them."""

    rows: int
    columns: int
    sizes: tuple[int, ...]
    strides: tuple[Strides, ...]


def broadcast_strides(own: Sequence[int], strides: Sequence[int], shape: Sequence[int]) -> list[int]:
    return [0] * (len(shape) - len(own)) + [stride * (size > 1) for size, stride in zip(own, strides, strict=True)]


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
