"""Gradients that meet a format of little range, in which small ones would become 0 without a word."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from wavesmith.errors import Error
from wavesmith.torch.call import FORMAT_OF

_TOP_EXPONENT = 15  # of f16
_WAY_OUT = "train through a 16-bit result, or detach the 8-bit tensor"


def rounded(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    return checked_cast(gradient, dtype) if dtype.itemsize == 1 else gradient.to(dtype)


def scaled_f16_product(gradient: Tensor, matrix: Tensor, multiply: Callable[..., Tensor] = torch.matmul) -> Tensor:
    """An f32 gradient times an f16 matrix, in f16. The gradient is scaled as far up as no sum can overflow."""
    if not (gradient.numel() and matrix.numel()):
        return multiply(gradient.half(), matrix)
    scale = f16_scale(gradient, matrix)
    return (multiply((gradient * scale).half(), matrix).float() / scale).half()


def f16_scale(gradient: Tensor, matrix: Tensor) -> Tensor:
    largest = torch.linalg.vector_norm(gradient.detach(), torch.inf)
    growth = torch.linalg.vector_norm(matrix.detach(), 1, -2, dtype=torch.float32).amax().clamp(min=1)
    exponent = (_TOP_EXPONENT - (largest * growth).log2().ceil()).nan_to_num(0, 0, 0)
    return exponent.clamp(-126, 126).exp2()


@torch.library.custom_op("wavesmith::checked_cast", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def checked_cast(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """To or from an 8-bit float, to which PyTorch rounds the gradient of such a tensor. An operator, so that
    torch.compile keeps the check."""
    cast = gradient.to(dtype, copy=True)
    can_wait = not (gradient.is_cuda and torch.cuda.is_current_stream_capturing())
    if not gradient.numel():
        return cast
    if dtype.itemsize > 1:
        fmt = FORMAT_OF[gradient.dtype]
        if can_wait and cast.abs().max() < fmt.smallest_normal:
            warnings.warn(f"a gradient arrived as {fmt}, 0 or nearly, and may be lost; {_WAY_OUT}", stacklevel=1)
        return cast
    fmt, exact = FORMAT_OF[dtype], gradient.double()
    if not can_wait:
        raise Error(f"a gradient is rounded to {fmt}, which a CUDA graph cannot check; {_WAY_OUT}")
    error = (cast.double() - exact).nan_to_num(torch.inf).norm()
    if error > fmt.unit_roundoff * exact.norm():  # more than rounding explains
        size = exact.abs().max().item()
        raise Error(f"a gradient of up to {size:.3g} is lost in {fmt}, the format of its tensor; {_WAY_OUT}")
    return cast


checked_cast.register_fake(lambda gradient, dtype: torch.empty_like(gradient, dtype=dtype))
checked_cast.register_autograd(lambda ctx, grad: (grad.float(), None))
