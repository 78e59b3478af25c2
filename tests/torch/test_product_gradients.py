"""Derivatives of every kind of product, against PyTorch's own of a plain float64 formula."""

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import wavesmith as ws
import wavesmith.torch as wt

from .product_cases import ENDS, agree, grouped_product, of_rows, quantized, sums_by_expert, whole

ROWS = 26


def normal(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def with_nan_past_the_ends(tensor):
    return torch.cat([tensor[: ENDS[-1]], tensor[ENDS[-1] :] * torch.nan])


def in_groups(tensor):
    """Without the rows that have no expert, and with zeros in their place."""
    return torch.cat([tensor[: ENDS[-1]], torch.zeros_like(tensor[ENDS[-1] :])])


# Each case gives a function that calls an operator, the same in plain PyTorch, and their arguments.


def batches():
    op = wt.linear("(x + b) ** 2", compute="f64", transposed="w")
    tensors = normal((2, 1, 1, 3, 4), (3, 1, 4, 5), 5)
    return lambda a, w, b: op(a, w, b=b), lambda a, w, b: (a @ w + b) ** 2, tensors


def one_row_of_batches():
    op = wt.linear("row_sum(x * x)", compute="f64")
    return op, lambda a, w: (w @ a).square().sum(-1, keepdim=True), normal(4, (3, 5, 4))


def two_weights():
    op = wt.linear("gate * gate * up", compute="f64")
    tensors = normal((2, 3, 4), (5, 4), (5, 4))
    return lambda a, *weights: op(a, weights), lambda a, g, u: (a @ g.T) ** 2 * (a @ u.T), tensors


def gated_experts():
    op = wt.linear("(gate + b) ** 2 * up * t * s + r", compute="f64", grouped=True, cols="b", rows="t", scalars="s")

    def plain(a, g, u, b, t, s, r):
        gate, up = (grouped_product(in_groups(a), each, ENDS) for each in (g, u))
        return in_groups((gate + of_rows(b, ENDS, ROWS)) ** 2 * up * in_groups(t)[:, None] * s + r)

    a, g, u, b, t, s, r = normal((ROWS, 4), (5, 3, 4), (5, 3, 4), (5, 3), ROWS, (), (ROWS, 3))
    tensors = with_nan_past_the_ends(a), g, u, b, with_nan_past_the_ends(t), s, r
    ends = torch.tensor(ENDS)
    return lambda a, g, u, b, t, s, r: op(a, (g, u), ends, b=b, t=t, s=s, r=r), plain, tensors


def scaled_rows_of_experts():
    """Its gradient does not read the product."""
    op, t = wt.linear("x * t + b", compute="f64", grouped=True, rows="t"), *normal(ROWS)
    return (
        lambda a, w, b: op(a, w, torch.tensor(ENDS), t=with_nan_past_the_ends(t), b=b),
        lambda a, w, b: in_groups(grouped_product(a, w, ENDS) * t[:, None] + b),
        normal((ROWS, 4), (5, 3, 4), 3),
    )


def reductions_of_experts():
    text = "y = x * row_sum(x * s) * g; y - col_sum(y), col_sum(y * h), row_sum(col_sum(y))"
    op = wt.linear(text, compute="f64", grouped=True, cols="g,h", scalars="s")

    def plain(a, w, s, g, h):
        x = grouped_product(in_groups(a), w, ENDS)
        y = x * (x * s).sum(-1, keepdim=True) * of_rows(g, ENDS, ROWS)
        sums = sums_by_expert(y, ENDS)
        return y - of_rows(sums, ENDS, ROWS), sums * h, sums.sum(-1)

    def joined(results):
        return torch.cat([each.flatten() for each in results])

    a, *others = normal((ROWS, 4), (5, 3, 4), (), (5, 3), 3)
    return (
        lambda a, w, s, g, h: joined(op(a, w, torch.tensor(ENDS), s=s, g=g, h=h)),
        lambda *tensors: joined(plain(*tensors)),
        (with_nan_past_the_ends(a), *others),
    )


CASES = [batches, one_row_of_batches, two_weights, gated_experts, scaled_rows_of_experts, reductions_of_experts]


def close(got, wanted):
    assert_close(got, wanted, rtol=1e-10, atol=1e-10)


def gradients_of(function, tensors, weights=None, **options):
    tensors = [each.detach().requires_grad_() for each in tensors]
    result = function(*tensors)
    weights = torch.arange(result.numel()).cos().view(result.shape).to(result) if weights is None else weights
    return tensors, torch.autograd.grad(result, tensors, weights, **options)


@pytest.mark.parametrize("case", CASES)
def test_gradients_and_tangents(case, device):
    fused, plain, tensors = case()
    close(gradients_of(fused, tensors)[1], gradients_of(plain, tensors)[1])
    moves = tuple(map(torch.randn_like, tensors))
    close(jvp(fused, tuple(tensors), moves), jvp(plain, tuple(tensors), moves))


@pytest.mark.parametrize("case", [batches, gated_experts, scaled_rows_of_experts])
def test_second_derivatives(case, device):
    *functions, tensors = case()
    moves, found = tuple(map(torch.randn_like, tensors)), []
    for function in functions:
        loss = lambda *given, function=function: function(*given).square().sum()  # noqa: E731
        first = grad(loss, tuple(range(len(tensors))))
        backwards = gradients_of(lambda *given, first=first: sum(e.square().sum() for e in first(*given)), tensors)
        found.append((backwards[1], jvp(first, tuple(tensors), moves)))
    close(*found)


@pytest.mark.parametrize(
    ("case", "mapped"),
    [
        (batches, {1}),
        (batches, {0, 2}),
        (one_row_of_batches, {0}),
        (two_weights, {1}),
        (two_weights, {1, 2}),
        (scaled_rows_of_experts, {0}),
    ],
)
def test_gradients_of_each_member(case, mapped, device):
    *functions, tensors = case()
    axes = tuple(0 if n in mapped else None for n in range(len(tensors)))
    stacked = [torch.stack([each, each.cos()]) if n in mapped else each for n, each in enumerate(tensors)]
    close(*(vmap(grad(lambda *given, f=f: f(*given).square().sum(), (0, 1)), axes)(*stacked) for f in functions))


def test_a_grouped_product_trains_when_compiled(device):
    fused, plain, tensors = gated_experts()
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
    close(gradients_of(compiled, tensors)[1], gradients_of(plain, tensors)[1])


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1), (torch.float16, 2**-30)])
def test_narrow_experts_ignore_the_gradient_of_rows_that_they_lack(dtype, size, device):
    """A gradient that f16 cannot hold is scaled for its products."""
    a, w, b = whole(ROWS, 80, dtype=dtype) * 2**12, whole(5, 72, 80, dtype=dtype) * 2**12, whole(5, 72).float()
    op, weights = wt.linear("x + b", grouped=True, cols="b"), whole(ROWS, 72).float() * size
    given = with_nan_past_the_ends(a), w, b
    got = gradients_of(lambda a, w, b: op(a, w, torch.tensor(ENDS), b=b), given, with_nan_past_the_ends(weights))
    plain = lambda a, w, b: grouped_product(a, w, ENDS) + of_rows(b, ENDS, ROWS)  # noqa: E731
    assert_close(got[1], gradients_of(plain, (a, w, b), weights.double())[1], rtol=0, atol=0)


def test_the_gradient_of_quantised_experts_is_finite(device):
    op, ends = wt.linear("x", grouped=True, quantize="token"), torch.tensor(ENDS)
    a, w = torch.randn(ROWS, 4), torch.randn(5, 3, 4)
    scales = op(a, w, ends)[1][: ENDS[-1]]
    _, (got, _) = gradients_of(lambda a, w: op(a, w, ends)[0].float(), (a, w), torch.ones(ROWS, 3))
    agree(got[: ENDS[-1]], of_rows(w.sum(1), ENDS, ENDS[-1]) / scales)
    tangent = jvp(lambda a: op(a, w, ends)[0].float(), (a,), (a / 2,))[1]
    assert tangent[: ENDS[-1]].any() and not tangent[ENDS[-1] :].any()


def test_scales_and_operands_of_a_scaled_product_have_derivatives(device):
    (a, a_scales), (w, w_scales) = quantized("group", "i8", 3, 140), quantized("block", "i8", 130, 140)
    op = wt.linear("tanh(x / 64 + b)", scaled="group,block")

    def plain(left, right, b):
        left, right = (each.double().repeat_interleave(128, -1)[:, :140] for each in (left, right))
        return ((a * left) @ (w * right.repeat_interleave(128, 0)[:130]).T / 64 + b).tanh().float()

    fused, tensors = lambda left, right, b: op((a, left), (w, right), b=b), (a_scales, w_scales, torch.randn(130))
    assert_close(gradients_of(fused, tensors)[1], gradients_of(plain, tensors)[1], rtol=1e-4, atol=1e-5)
    assert_close(jvp(fused, tensors, tensors), jvp(plain, tensors, tensors))


def test_codes_get_their_gradient_or_an_error(device):
    op, fp8 = wt.linear("x", scaled="group"), torch.float8_e4m3fn
    a, w = torch.ones(2, 4).to(fp8).requires_grad_(), torch.full((3, 4), 2.0).to(fp8)
    op((a, torch.full((2, 1), 0.5)), (w, torch.full((3, 1), 4.0))).sum().backward()
    assert a.grad.float().unique().tolist() == [12]
    with pytest.raises(ws.Error, match="is lost in e4m3fn"):
        op((a, torch.full((2, 1), 1e-6)), (w, torch.ones(3, 1))).sum().backward()
    codes, scales = quantized("mx", "fp4", 2, 32)
    for pair, cause in (
        ((codes.clone().requires_grad_(), scales), "fp4 codes"),
        ((codes, scales.clone().requires_grad_()), "scales"),
    ):
        with pytest.raises(ws.Error, match=f"{cause}.* have no gradient"):
            wt.linear("x", scaled="mx")(pair, (codes, scales)).sum().backward()


def flops_of(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_flops(device):
    a, w = torch.randn(ROWS, 4, requires_grad=True), torch.randn(5, 3, 4, requires_grad=True)
    fp4, one = quantized("mx", "fp4", 3, 64), 2 * ROWS * 3 * 4
    assert flops_of(lambda: wt.linear("x")(a, w)) == 5 * one
    assert flops_of(lambda: wt.linear("gate * up")(a, (w[0], w[1]))) == 2 * one
    assert flops_of(lambda: wt.linear("x", grouped=True)(a, w, torch.tensor(ENDS)).sum().backward()) == 3 * one
    assert flops_of(lambda: wt.linear("x", scaled="mx")(fp4, fp4)) == 2 * 3 * 3 * 64


def test_a_module_of_experts(device):
    layer, a = wt.Linear(4, 3, "x * g + bias", experts=5, transposed="w", parameters={"g": 2}), torch.randn(ROWS, 4)
    assert {name: each.shape for name, each in layer.named_parameters()} == {
        "weight": (5, 4, 3),
        "g": (3,),
        "bias": (5, 3),
    }
    wanted = 2 * grouped_product(a, layer.weight.mT, ENDS) + of_rows(layer.bias, ENDS, ROWS)
    assert_close(layer(a, torch.tensor(ENDS)), wanted.float())
    for options, cause in (
        ({"grouped": True}, "experts=8"),
        ({"scaled": "mx"}, "call wt.linear"),
        ({"experts": 0}, "how many"),
    ):
        with pytest.raises(ws.Error, match=cause):
            wt.Linear(4, 3, "x", **options)
