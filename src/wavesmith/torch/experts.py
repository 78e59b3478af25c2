"""The rows that each expert has, in tensors. Nothing here waits for a GPU.

An end that falls, or that passes M, counts as the nearest that does not.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor


def rising(ends: Tensor, rows: int) -> Tensor:
    """With none that falls or passes the last row."""
    return ends.clamp(0, rows).cummax(0).values


def spans(ends: Tensor, rows: int) -> Iterator[slice]:
    """For ends on the CPU."""
    return (slice(*each) for each in pairwise([0, *rising(ends, rows).tolist()]))


def has_expert(ends: Tensor, rows: int) -> Tensor:
    """[M, 1]."""
    last = torch.cat([ends, ends.new_zeros(1)]).amax()
    return torch.arange(rows, device=ends.device)[:, None] < last


def masked(tensor: Tensor, ends: Tensor | None, padding: float = 0) -> Tensor:
    """With `padding` in the rows that have no expert, whatever they held."""
    return tensor if ends is None else torch.where(has_expert(ends, tensor.shape[0]), tensor, padding)


def for_each_row(vectors: Tensor, ends: Tensor, rows: int) -> Tensor:
    """From [E, 1, N] to [M, N]. Rows that have no expert get the last one's."""
    if vectors.shape[0] == 1:
        return vectors[0].expand(rows, -1)
    numbers = torch.arange(rows, dtype=ends.dtype, device=ends.device)
    experts = torch.searchsorted(rising(ends, rows)[:-1], numbers, right=True)
    return vectors[:, 0].index_select(0, experts)


def sum_on_cpu(left: Tensor, right: Tensor | None, ends: Tensor) -> Tensor:
    """For each expert, left.T @ right over its rows: [E, N, K]. With no `right`, left's column sums: [E, 1, N]."""
    result = allocate_sums(left, right, ends)
    for total, span in zip(result, spans(ends, len(left)), strict=True):
        total.copy_(left[span].sum(0, dtype=total.dtype) if right is None else left[span].T @ right[span])
    return result


def allocate_sums(left: Tensor, right: Tensor | None, ends: Tensor) -> Tensor:
    if right is not None:
        return left.new_empty((ends.shape[0], left.shape[1], right.shape[1]))
    wide = torch.promote_types(left.dtype, torch.float32) if left.is_floating_point() else left.dtype
    return left.new_empty((ends.shape[0], 1, left.shape[1]), dtype=wide)
