"""Backward passes, against PyTorch's autograd on the same formulas."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import wavesmith.torch as wt


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype).requires_grad_() for shape in shapes]


def assert_same_gradients(got, want, inputs, tolerance=1e-4):
    got, want = ((each,) if isinstance(each, torch.Tensor) else each for each in (got, want))
    weights = [torch.randn_like(each) for each in got]
    ours = torch.autograd.grad(got, inputs, weights)
    theirs = torch.autograd.grad(want, inputs, [w.to(each.dtype) for w, each in zip(weights, want, strict=True)])
    for mine, other in zip(ours, theirs, strict=True):
        assert_close(mine, other, rtol=tolerance, atol=tolerance * other.abs().max().item())


def test_broadcast_inputs_and_scalars(device):
    inputs = x, y, bias, s = leaves((4, 9, 33), (4, 1, 33), (33,), ())
    got = wt.elementwise("t = x * s + bias; gelu_erf(t) * tanh(y), t", scalars="s")(x=x, y=y, bias=bias, s=s)
    assert_same_gradients(got, (F.gelu(x * s + bias) * y.tanh(), x * s + bias), inputs)


def test_kinks_take_pytorchs_values(device):
    x = torch.tensor([-1.0, 0, 1], requires_grad=True)
    got = wt.elementwise("relu(x) + abs(x) + clamp(x, -1, 1) + max(x, 0)")(x)
    assert_same_gradients(got, x.relu() + x.abs() + x.clamp(-1, 1) + x.maximum(torch.zeros(3)), [x])


def test_backward_twice_gives_the_same(device):
    g, u = torch.tensor(1.0, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    y = wt.elementwise("silu(g) * u")(g, u)
    for _ in range(2):
        got = torch.autograd.grad(y, [g, u], retain_graph=True)
        assert [each.item() for each in got] == pytest.approx([1.8553, 0.7311], abs=1e-4)


def test_second_derivatives(device):
    (x,) = leaves((50,))
    got, want = (
        torch.autograd.grad(y.square().sum(), x, create_graph=True) for y in (wt.elementwise("silu(x)")(x), F.silu(x))
    )
    assert_same_gradients(got, want, [x])


@pytest.mark.parametrize("out", ["fp8", "bf16"])
def test_the_gradient_passes_straight_through_a_pack(device, out):
    x = torch.tensor([0.3, 1e5, -2], requires_grad=True)
    wt.elementwise("3 * x", out=out)(x).float().sum().backward()
    assert x.grad.tolist() == [3, 3, 3]


def test_codes_pass_gradients_at_their_scale(device):
    x = torch.full((2, 40), 100.0, requires_grad=True)
    codes, scales = wt.elementwise("3 * x", quantize="mx")(x * torch.tensor([[1], [4]]))
    assert not scales.requires_grad
    (codes.float() * scales.float()[:, :1]).sum().backward()
    assert x.grad[:, 0].tolist() == [3, 12]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)], ids=str)
@pytest.mark.parametrize("second", ["", ", x * token + bias"], ids=["multiplied again", "from the second result"])
def test_linear(device, dtype, tolerance, second):
    inputs = a, w, token, bias = leaves((2, 19, 40), (48, 40), (2, 19), (48,), dtype=dtype)
    got = wt.linear(f"gelu(x * token + bias){second}", rows="token", cols="bias", out=dtype)(
        a, w, token=token, bias=bias
    )
    want = F.gelu(F.linear(a.double(), w.double()) * token[..., None] + bias, approximate="tanh")
    assert_same_gradients(got[0] if second else got, want, inputs, tolerance)


def test_a_second_result_saves_the_multiplication(device):
    a, w, bias = leaves((4, 8), (8, 8), (8,))
    y, _ = wt.linear("gelu(x + bias), x + bias", cols="bias")(a, w, bias=bias)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y.sum().backward()
    assert {event.name for event in profile.events() if event.name.startswith("wavesmith::")} == {
        "wavesmith::elementwise"
    }


@pytest.mark.parametrize("layout", ["halves", "interleaved"])
def test_gated_linear(device, layout):
    inputs = a, w, residual = leaves((19, 40), (48, 40), (19, 24))
    got = wt.linear("silu(gate) * up + residual", gate_layout=layout)(a, w, residual=residual)
    x = F.linear(a, w)
    gate, up = x.chunk(2, -1) if layout == "halves" else (x[:, ::2], x[:, 1::2])
    assert_same_gradients(got, F.silu(gate) * up + residual, inputs)


def test_an_empty_batch_has_zero_gradients(device):
    a, w, bias = leaves((0, 8), (4, 8), (4,))
    wt.linear("relu(x + bias)", cols="bias")(a, w, bias=bias).sum().backward()
    assert a.grad.shape == (0, 8) and not w.grad.any() and not bias.grad.any()
