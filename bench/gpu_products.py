"""The products that are timed on a GPU: for each, its tensors, its peers and an f32 reference."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import wavesmith.torch as wt
from bench.gpu_torch import FP8, gelu, random, swiglu

GELU_TOLERANCE = 1e-3
_PAST_THE_CACHE = 150e6  # bytes of weights: three times an H100's L2


class Product(NamedTuple):
    """Each function takes one of the weights."""

    weights: list
    ours: dict[str, Callable]
    peers: dict[str, Callable]
    reference: Callable


def _weights(n: int, k: int, *experts: int, stored: Callable = lambda w: w, size: int = 2) -> list:
    count = max(int(_PAST_THE_CACHE / (n * k * size * torch.Size(experts).numel())), 1) + 1
    return [stored(random(*experts, n, k, scale=k**-0.5)) for _ in range(count)]


@cache
def _compiled(function: Callable) -> Callable:
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(function, dynamic=False, fullgraph=True)


def _exact(a: Tensor, w: Tensor) -> Tensor:
    return a.float() @ w.float().mT


def _added(x: Tensor, r: Tensor) -> Tensor:
    return x + r


def _with_residual(a: Tensor, w: Tensor, r: Tensor) -> Tensor:
    return F.linear(a, w) + r


def _gated(x: Tensor) -> Tensor:
    return swiglu(*x.chunk(2, -1))


def residual(m: int, n: int, k: int) -> Product:
    a, r, op = random(m, k), random(m, n), wt.linear("x + r", out="bf16")
    peers = {
        "whole": lambda w: _compiled(_with_residual)(a, w, r),
        "apart": lambda w: _compiled(_added)(F.linear(a, w), r),
    }
    return Product(_weights(n, k), {"ours": lambda w: op(a, w, r=r)}, peers, lambda w: _exact(a, w) + r)


def gate(m: int, n: int, k: int) -> Product:
    a, op = random(m, k), wt.linear("silu(gate) * up", out="bf16")
    peers = {"apart": lambda w: _compiled(_gated)(F.linear(a, w))}
    return Product(_weights(2 * n, k), {"ours": partial(op, a)}, peers, lambda w: _gated(_exact(a, w)))


def _with_gelu(m: int, n: int, k: int, out: str, precisions: dict[str, object], peer: Callable) -> Product:
    a, bias = random(m, k), random(n)
    made = {name: wt.linear("gelu(x + b)", out=out, cols="b", precision=each) for name, each in precisions.items()}
    ours = {name: partial(op, a, b=bias) for name, op in made.items()}
    return Product(_weights(n, k), ours, {"cuBLAS": partial(peer, a, bias)}, lambda w: gelu(_exact(a, w) + bias))


def gelu_to_bf16(m: int, n: int, k: int) -> Product:
    def fused(a: Tensor, bias: Tensor, w: Tensor) -> Tensor:
        return torch._addmm_activation(bias, a, w.T, use_gelu=True)

    return _with_gelu(m, n, k, "bf16", {"ours": GELU_TOLERANCE, "standard": "standard"}, fused)


def gelu_to_fp8(m: int, n: int, k: int) -> Product:
    product = _with_gelu(m, n, k, "fp8", {"ours": "output", "standard": "standard"}, lambda a, _, w: F.linear(a, w))
    return product._replace(peers={"bare": product.peers["cuBLAS"]})


def fp8_by_rows(m: int, n: int, k: int, fast: bool = False) -> Product:
    codes = wt.elementwise("x", out="fp8", quantize="token")
    a, of_a = codes(random(m, k))
    op = wt.linear("x * s * t", out="bf16", rows="s", cols="t", **{"accumulate": "fast"} if fast else {})
    peer = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=fast)
    return Product(
        _weights(n, k, stored=codes, size=1),
        {"ours": lambda w: op(a, w[0], s=of_a, t=w[1])},
        {"scaled_mm": lambda w: peer(a, w[0].T, of_a, w[1].T)},
        lambda w: _exact(a, w[0]) * of_a * w[1].T,
    )


def fp8_by_rows_fast(m: int, n: int, k: int) -> Product:
    return fp8_by_rows(m, n, k, fast=True)


def fp8_by_blocks(m: int, n: int, k: int) -> Product:
    """PyTorch takes only a multiple of four rows, so it gets the next one."""
    padded = wt.elementwise("x", out="fp8", quantize="group", scale_layout="columns")(random(m + -m % 4, k))
    a, op = (padded[0][:m], padded[1][:m]), wt.linear("x", out="bf16", scaled="group,block")
    peer = partial(torch._scaled_mm, out_dtype=torch.bfloat16)

    def values(codes: Tensor, scales: Tensor, rows: int) -> Tensor:
        return codes.float() * scales.repeat_interleave(rows, 0).repeat_interleave(128, 1)

    return Product(
        _weights(n, k, stored=wt.elementwise("x", out=FP8, quantize="block"), size=1),
        {"ours": partial(op, a)},
        {"scaled_mm": lambda w: peer(padded[0], w[0].T, padded[1], w[1].T)[:m]},
        lambda w: values(*a, 1) @ values(*w, 128).T,
    )


def gate_backward(m: int, n: int, k: int) -> Product:
    """w is the down projection's, as it lies."""
    dy, g, u = random(m, k), random(m, n), random(m, n)
    op = wt.linear("y = silu(g) * u; grad(y, g, x), grad(y, u, x)", out="bf16", transposed="w")

    def reference(w: Tensor) -> Tensor:
        return torch.stack(torch.func.vjp(swiglu, g.float(), u.float())[1](_exact(dy, w.T)))

    return Product(_weights(k, n), {"ours": lambda w: op(dy, w, g=g, u=u)}, {"bare": lambda w: dy @ w}, reference)


def experts(m: int, n: int, k: int, count: int = 128) -> Product:
    """Each row goes to an expert at random."""
    a, op = random(m, k), wt.linear("silu(gate) * up", out="bf16", grouped=True)
    sizes = torch.randint(count, (m,), device="cuda").bincount(minlength=count)
    ends = sizes.cumsum(0).int()
    return Product(
        _weights(2 * n, k, count),
        {"ours": lambda w: op(a, w, ends)},
        {"grouped_mm": lambda w: _compiled(_gated)(torch._grouped_mm(a, w.mT, ends))},
        lambda w: _gated(torch.cat(list(map(_exact, a.split(sizes.tolist()), w)))),
    )
