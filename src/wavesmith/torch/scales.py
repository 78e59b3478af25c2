"""The values of codes that have scales along K, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from wavesmith.formats import E2M1
from wavesmith.language.product import Factor


def decoded(factor: Factor, codes: Tensor, depth: int) -> Tensor:
    """As f32, with `depth` in a row."""
    if factor.fmt is not E2M1:
        return codes.float()
    packed = codes.view(torch.uint8).int()
    nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)[..., :depth]
    size = nibbles & 7
    halves = torch.where(size < 2, size, (2 + (size & 1)) << (size >> 1).clamp(min=1) - 1)
    return torch.where(nibbles < 8, halves, -halves).float() / 2


def spread_scales(factor: Factor, scales: Tensor, codes: Tensor, depth: int) -> Tensor:
    """As f32, in a shape that broadcasts to that of the values."""
    assert factor.scaling
    rows, columns = factor.scaling.extent
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales).float()
    if rows > 1 and scales.dim() > 1 and scales.shape[-2] > 1:
        scales = scales.repeat_interleave(rows, -2)[..., : codes.shape[-2], :]
    return scales.repeat_interleave(columns, -1)[..., :depth]


def summed_like_scales(factor: Factor, terms: Tensor, scales: Tensor) -> Tensor:
    """From a term for each value to the sum for each scale."""
    assert factor.scaling
    rows, columns = factor.scaling.extent
    terms = pad(terms, (0, -terms.shape[-1] % columns)).unflatten(-1, (-1, columns)).sum(-1)
    if rows > 1 and terms.dim() > 1:
        terms = pad(terms, (0, 0, 0, -terms.shape[-2] % rows)).unflatten(-2, (-1, rows)).sum(-2)
    return terms.sum_to_size(scales.shape)
