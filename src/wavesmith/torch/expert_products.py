"""The two products that a grouped linear's gradients are made of. Each is the other's derivative.

`run` calls one of the library's operators under autograd.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from wavesmith.formats import F32, F64
from wavesmith.language.graph import Op, leaf
from wavesmith.torch.call import FORMAT_OF
from wavesmith.torch.definition import Definition
from wavesmith.torch.experts import allocate_sums, for_each_row, masked, sum_on_cpu


def grouped_product(a: Tensor, w: Tensor, ends: Tensor, run: Any) -> Tensor:
    """In their own type."""
    return run(torch.ops.wavesmith.linear.default, _grouped(a.dtype), [a, w, ends])[0]


@cache
def _grouped(dtype: torch.dtype) -> str:
    product = leaf(Op.INPUT, "x", F64 if dtype is torch.float64 else F32)
    return Definition("x", (product,), (FORMAT_OF[dtype].name,), (), products=("x",), grouped=True).serialised


def expert_sums(left: Tensor, right: Tensor | None, ends: Tensor, run: Any) -> Tensor:
    """As `sum_on_cpu`, on any device."""
    return _Sums.apply(left, right, ends, run)


@torch.library.custom_op("wavesmith::expert_sums", mutates_args=())
def _operator(left: Tensor, right: Tensor | None, ends: Tensor) -> Tensor:
    if not left.is_cuda:
        return sum_on_cpu(left, right, ends)
    from wavesmith.torch.gpu.expert_kernels import sum_on_gpu

    return sum_on_gpu(left, right, ends)


_operator.register_fake(allocate_sums)


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(left: Tensor, right: Tensor | None, ends: Tensor, _run: Any) -> Tensor:
        return _operator(left, right, ends)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.run = inputs[3]
        ctx.save_for_backward(*inputs[:3])
        ctx.save_for_forward(*inputs[:3])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (left, right, ends), needed = ctx.saved_tensors, ctx.needs_input_grad
        if right is None:
            return masked(for_each_row(grad, ends, left.shape[0]), ends).to(left.dtype), None, None, None
        of_left = grouped_product(right, grad, ends, ctx.run) if needed[0] else None
        return of_left, grouped_product(left, grad.mT, ends, ctx.run) if needed[1] else None, None, None

    @staticmethod
    def jvp(ctx: Any, of_left: Tensor, of_right: Tensor | None, *_: None) -> Tensor:
        """PyTorch turns forward mode off here, which would drop the tangents of an outer transform."""
        with forward_ad._set_fwd_grad_enabled(True):  # noqa: SLF001
            left, right, ends = (e if e is None else forward_ad.unpack_dual(e).primal for e in ctx.saved_tensors)
            total = expert_sums(of_left, right, ends, ctx.run)
            return total if right is None else total + expert_sums(left, of_right, ends, ctx.run)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        pairs = list(zip(inputs, axes, strict=True))
        members = ([e if axis is None else e.select(axis, n) for e, axis in pairs] for n in range(info.batch_size))
        return torch.stack([_Sums.apply(*member) for member in members]), 0
