"""A job's tensors as the copy engine sees them. Each function raises Unaligned where it could not."""

from functools import cache
from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl

from wavesmith.torch.gpu.arguments import Descriptor, Pointer
from wavesmith.torch.gpu.launches import Unaligned

SWIZZLE = 128  # bytes, at most


class Stack(NamedTuple):
    """Of matrices, one for each expert or batch."""

    matrices: int
    stride: int


class Blocks(NamedTuple):
    """How a factor's stages are copied."""

    descriptor: Descriptor
    transposed: bool

    @property
    def layout(self) -> Any:
        """Of a stage, as one matrix."""
        return _layout(self.descriptor.block[-1], self.descriptor.base.dtype.itemsize, 2)


def described(base: Pointer, shape: list[int], strides: list[int], block: list[int], offset: int = 0) -> Descriptor:
    """`offset` counts elements. Triton is told of the greatest power of two that divides each side of the block."""
    size, told = base.dtype.itemsize, [side & -side for side in block]
    layout = _layout(told[-1], size, len(told))
    descriptor = Descriptor(base, shape, strides, told, layout, offset * size, block[-2] // told[-2])
    if not descriptor.fits or told[-1] != block[-1]:
        raise Unaligned
    return descriptor


def factor(
    base: Pointer, shape: list[int], strides: list[int], block: list[int], offset: int = 0, stack: Stack | None = None
) -> Blocks:
    """Of [rows, K]. The tensor cores take K as the slow axis only of 16-bit formats."""
    if transposed := strides[-1] != 1 and base.dtype.itemsize == 2:
        shape, strides, block = shape[::-1], strides[::-1], block[::-1]
    if stack:
        shape, strides, block = [stack.matrices, *shape], [stack.stride, *strides], [1, *block]
    return Blocks(described(base, shape, strides, block, offset), transposed)


@cache
def _layout(width: int, element_bytes: int, rank: int) -> Any:
    if width * element_bytes < 32:
        raise Unaligned
    swizzle = min(width * element_bytes, SWIZZLE)
    return gl.NVMMASharedLayout(swizzle_byte_width=swizzle, element_bitwidth=8 * element_bytes, rank=rank)
