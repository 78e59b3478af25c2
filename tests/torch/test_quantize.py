"""Computed scales, against the rules written out in float64."""

import math

import ml_dtypes
import pytest
import torch
from torch.testing import assert_close

import wavesmith.torch as wt


def largest(x, size):
    return torch.stack([part.abs().amax(-1) for part in x.double().split(size, -1)], -1)


def spread(scales, size, x):
    return scales.double().repeat_interleave(size, -1)[..., : x.shape[-1]]


def fp4_values(codes, count):
    pairs = codes.view(torch.uint8).cpu()
    nibbles = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)[..., :count].contiguous()
    return torch.tensor(nibbles.numpy().view(ml_dtypes.float4_e2m1fn).astype(float))


def assert_quantised(kind, out, x, codes, scales):
    """`x` holds the exact values."""
    size = {"token": x.shape[-1], "group": 128, "mx": 32}[kind]
    limit = {"fp8": 448, "bf8": 57344, "i8": 127, "fp4": 6}[out]
    if kind != "mx":
        assert_close(scales.double(), (largest(x, size) / limit).clamp(min=2**-126), rtol=2e-7, atol=0)
        relative, absolute = {"fp8": (2**-4, 2**-10), "bf8": (2**-3, 2**-17), "i8": (1e-6, 0.5)}[out]
        assert_close(codes.double(), x / spread(scales, size, x), rtol=relative, atol=absolute)
        return
    powers = (largest(x, size).log2().floor() - math.floor(math.log2(limit))).clamp(min=-127)
    assert_close(scales.view(torch.uint8).double(), powers + 127, rtol=0, atol=0)
    exact = (x / spread(2**powers, size, x)).clamp(-limit, limit)
    if out == "fp4":
        want = exact.cpu().numpy().astype(ml_dtypes.float4_e2m1fn).astype(float)
        assert fp4_values(codes, x.shape[-1]).tolist() == want.tolist()
    else:
        assert torch.equal(codes.double(), exact.to(codes.dtype).double())


KINDS = [("token", "fp8"), ("token", "i8"), ("group", "fp8"), ("mx", "fp8"), ("mx", "bf8"), ("mx", "fp4")]


@pytest.mark.parametrize(("kind", "out"), KINDS)
@pytest.mark.parametrize("shape", [(3, 5, 256), (9, 131)], ids=str)
def test_elementwise(device, kind, out, shape):
    x = torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(9).exp()
    codes, doubled, scales, amax = wt.elementwise("x, 2 * x", out=[out, "f32"], quantize=kind, amax=True)(x)
    assert_quantised(kind, out, x.double(), codes, scales)
    assert torch.equal(doubled, 2 * x)
    assert amax == x.abs().max()


@pytest.mark.parametrize(("kind", "out"), KINDS)
@pytest.mark.parametrize("shape", [(140, 288, 64), (3, 131, 20)], ids=str)
def test_gated_linear(device, kind, out, shape):
    m, n, k = shape
    a, w = (torch.randint(-3, 4, size).bfloat16() for size in ((m, k), (2 * n, k)))
    codes, scales, amax = wt.linear("relu(gate) * up + 1", out=out, quantize=kind, amax=True)(a, w)
    gate, up = (a.double() @ w.double().T).chunk(2, -1)
    assert_quantised(kind, out, gate.relu() * up + 1, codes, scales)
    assert amax == (gate.relu() * up + 1).abs().max()


@pytest.mark.parametrize("length", [1, 28672, 70001])
def test_tokens_of_any_length(device, length):
    x = torch.randn(3, length)
    assert_quantised("token", "fp8", x.double(), *wt.elementwise("x", quantize="token")(x))


def test_groups_of_zeros_or_nearly_stay_finite(device):
    x = torch.tensor([[0, 0, 0], [1e-37, 0, -5e-38]])
    codes, scales = wt.elementwise("x", quantize="token")(x)
    assert (scales > 0).all() and scales.isfinite().all()
    assert_close(codes.double() * scales, x.double(), rtol=2**-4, atol=0)
    assert (wt.elementwise("x", quantize="token")(torch.ones(2, 0))[1] > 0).all()


def test_the_ends_of_the_mx_scale(device):
    x = torch.tensor([2.0**-120, 300, 1])[:, None].repeat(1, 32)
    x[2, 7] = math.nan
    codes, scales = wt.elementwise("x", quantize="mx")(x)
    assert scales.view(torch.uint8).tolist() == [[0], [127], [255]]
    assert codes[:2].double().tolist() == [[128] * 32, [288] * 32]


def test_fp4_ties_go_to_even(device):
    codes, scales = wt.elementwise("x", out="fp4", quantize="mx")(torch.tensor([0.25, 0.75, 2.5, 5, -6]))
    assert scales.view(torch.uint8).tolist() == [127]
    assert fp4_values(codes, 6).tolist() == [0, 1, 2, 4, -6, 0]


def test_codes_round_stochastically(device):
    x = torch.full((512, 128), 1.03125)
    x[:, 0] = 448
    codes, _ = wt.elementwise("x", quantize="group", rounding="stochastic")(x, seed=1)
    assert abs(codes[:, 1:].double().mean() - 1.03125) < 0.001
