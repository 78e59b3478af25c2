"""Linears of every kind of product, each with its results in float64 by plain PyTorch and ml_dtypes."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import torch
from torch.nn.functional import silu
from torch.testing import assert_close

import wavesmith.torch as wt

EXTENTS = {"group": (1, 128), "block": (128, 128), "mx": (1, 32), "nvfp4": (1, 16)}
ENDS = [0, 3, 3, 21, 22]  # of 26 rows: two empty groups, a long one, and rows that have no expert


def whole(*shape, dtype=torch.bfloat16):
    """Their sums are exact."""
    return torch.randint(-3, 4, shape).to(dtype)


def as_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    stored = tensor.cpu()
    if tensor.element_size() > 1:
        return stored.numpy()
    stored = stored.view(torch.uint8).numpy()
    return stored if name == "float4_e2m1fn_x2" else stored.view(getattr(ml_dtypes, name, name))


def quantized(kind, out, *shape, **options):
    """Codes and scales, with sizes that differ from group to group."""
    x = torch.randn(shape, device="cpu") * torch.rand(*shape[:-1], 1, device="cpu")
    x *= 2.0 ** (torch.arange(shape[-1], device="cpu") // 16 % 3)
    with torch.device("cpu"):
        pair = wt.elementwise("x", quantize=kind, out=out, **options)(x)
    return tuple(each.to(torch.get_default_device()) for each in pair)


def values_of(kind, pair, depth):
    codes, scales = map(as_numpy, pair)
    if pair[0].dtype is torch.float4_e2m1fn_x2:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1).view(ml_dtypes.float4_e2m1fn)
    rows, columns = EXTENTS[kind]
    spread = scales.astype(float).repeat(rows, -2).repeat(columns, -1)[..., : codes.shape[-2], :depth]
    return torch.tensor(codes.astype(float)[..., :depth] * spread)


def by_expert(function, ends, rows):
    """`function` takes an expert and its rows. Those that have no expert are 0."""
    found = torch.cat([function(e, slice(*span)) for e, span in enumerate(pairwise([0, *ends]))])
    return torch.cat([found, found.new_zeros(rows - len(found), *found.shape[1:])])


def sums_by_expert(terms, ends):
    return torch.stack([terms[start:end].sum(0) for start, end in pairwise([0, *ends])])


def grouped_product(a, w, ends):
    return by_expert(lambda e, rows: a[rows].double() @ w[e].double().T, ends, len(a))


def of_rows(vectors, ends, rows):
    return by_expert(lambda e, own: vectors[e].double().expand(own.stop - own.start, -1), ends, rows)


def agree(got, wanted):
    """To a few roundings of f32, relative to the largest element."""
    got, wanted = ((each,) if isinstance(each, torch.Tensor) else each for each in (got, wanted))
    for one, other in zip(got, wanted, strict=True):
        assert_close(one.double(), other, rtol=0, atol=2e-6 * other.abs().max().item() if other.numel() else 0)


# Each case gives an operator, its arguments by position and by name, and its results.


def scaled(kinds, out, m=5, n=20, k=150, **options):
    names, outs = kinds.split(","), out.split(",")
    a, w = quantized(names[0], outs[0], m, k, **options), quantized(names[-1], outs[-1], n, k, **options)
    return wt.linear("x", scaled=kinds), (a, w), {}, values_of(names[0], a, k) @ values_of(names[-1], w, k).T


def group_scales(fp8="fp8"):
    return scaled("group", fp8, scale_layout="columns")


def block_scales():
    return scaled("block", "i8", m=130, n=131)


def mixed_scales():
    return scaled("group,block", "e5m2,e4m3fn")


def mx_fp4():
    return scaled("mx", "fp4", k=75)


def mx_mixed():
    return scaled("mx", "e4m3fn,fp4", k=75)


def nvfp4():
    return scaled("nvfp4", "fp4", k=75)


def transposed():
    a, w = whole(40, 7), whole(40, 18)
    return wt.linear("x", transposed="a,w"), (a, w), {}, a.double().T @ w.double()


def batched():
    a, w, b = whole(2, 1, 5, 24), whole(3, 18, 24), whole(3, 18)
    y = a.double() @ w.double().mT + b.double()[:, None]
    return wt.linear("y = x + b; y, col_sum(y)", cols="b"), (a, w), {"b": b[:, None]}, (y, y.sum(-2))


def batched_scales():
    a, w = quantized("group", "i8", 2, 3, 140), quantized("block", "i8", 2, 2 * 70, 140)
    gate, up = (values_of("group", a, 140) @ values_of("block", w, 140).mT).chunk(2, -1)
    return wt.linear("gate, up", scaled="group,block"), (a, w), {}, (gate, up)


def two_weights():
    a, gate, up = whole(2, 3, 40), whole(18, 40), whole(40, 18).T
    wanted = silu(a.double() @ gate.double().T) * (a.double() @ up.double().T)
    return wt.linear("silu(gate) * up"), (a, (gate, up)), {}, wanted


def two_scaled_weights():
    a, gate, up = (quantized("mx", "fp4", rows, 64) for rows in (3, 18, 18))
    wanted = tuple(values_of("mx", a, 64) @ values_of("mx", each, 64).T for each in (gate, up))
    return wt.linear("gate, up", scaled="mx"), (a, (gate, up)), {}, wanted


def experts(dtype=torch.int32):
    a, w, b, t = whole(26, 24), whole(5, 2 * 18, 24), whole(5, 18), whole(26)
    a[ENDS[-1] :] = torch.nan
    gate, up = grouped_product(a, w, ENDS).chunk(2, -1)
    y = (gate + of_rows(b, ENDS, 26)) * up * t.double()[:, None]
    op = wt.linear("y = (gate + b) * up * t; y, row_sum(y)", grouped=True, cols="b", rows="t", amax=True)
    return op, (a, w, torch.tensor(ENDS, dtype=dtype)), {"b": b, "t": t}, (y, y.sum(-1), y.abs().max())


def scaled_experts():
    a, w = quantized("group", "i8", 26, 140), quantized("block", "i8", 5, 18, 140)
    wanted = grouped_product(values_of("group", a, 140), values_of("block", w, 140), ENDS)
    return wt.linear("x", scaled="group,block", grouped=True), (a, w, torch.tensor(ENDS)), {}, wanted


def expert_sums():
    a, w, g = whole(26, 24), whole(5, 24, 16), whole(5, 16)
    a[ENDS[-1] :] = torch.nan
    x = grouped_product(a, w.mT, ENDS)
    sums = sums_by_expert(x, ENDS)
    y = (x - of_rows(sums, ENDS, 26) + x.amax(-1, keepdim=True)) * of_rows(g, ENDS, 26)
    text = "(x - col_sum(x) + row_max(x)) * g, col_sum(x) + g, row_max(col_sum(x))"
    op = wt.linear(text, grouped=True, transposed="w", cols="g", amax=True)
    return op, (a, w, torch.tensor(ENDS)), {"g": g}, (y, sums + g.double(), sums.amax(-1), y.abs().max())


CASES = [
    *(group_scales, block_scales, mixed_scales, mx_fp4, mx_mixed, nvfp4, transposed, batched, batched_scales),
    *(two_weights, two_scaled_weights, experts, scaled_experts, expert_sums),
]
