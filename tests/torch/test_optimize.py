"""Whole models through the backend. Generating C++ is slow, so Inductor's graphs are interpreted instead."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.utils.flop_counter import FlopCounterMode

import wavesmith as ws
import wavesmith.torch as wt
from wavesmith.torch.definition import load
from wavesmith.torch.models import backend, loss

from .small_models import (
    INNER,
    WIDTH,
    WORDS,
    Bert,
    Experts,
    Gated,
    Gpt,
    Llama,
    assert_as_near_as_eager,
    grouped,
    heads,
    rotate_half,
)

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Those that would have gone to Inductor's code generator."""
    found = []

    def interpret(module, *_, **__):
        found.append(module.graph)
        return make_boxed_func(module.forward)

    monkeypatch.setattr(backend, "compile_fx_inner", interpret)
    torch.manual_seed(0)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield found


def calls(graph):
    return [node for node in graph.nodes if getattr(node.target, "namespace", "") == "wavesmith"]


def fused(graph):
    return [load(node.args[0]).text for node in calls(graph)]


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype).requires_grad_()


def batch(*shape):
    tokens, labels = torch.randint(WORDS, (2, *shape))
    labels[0, :2] = -100
    return tokens.clone(), labels.clone()


def test_a_llama_of_any_size_compiles_once_and_never_holds_its_logits(graphs):
    model = Llama().bfloat16()
    keys, parameters = list(model.state_dict()), list(model.parameters())
    assert wt.optimize(model) is model
    assert list(model.state_dict()) == keys and all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    first = batch(3, 7)
    for each in first:
        torch._dynamo.mark_dynamic(each, [0, 1])
    for inputs in (first, batch(5, 9)):
        assert_as_near_as_eager(model, model, *inputs)
    forward, backward = graphs
    assert not forward.find_nodes(op="call_function", target=aten.cumsum.default)  # of the mask
    said = " | ".join(fused(forward))
    assert said.count("rope(x, cos, sin, ") == 2
    assert all(part in said for part in ("rsqrt(row_mean(", "gate * r", "silu(", "column() == t"))
    said = " | ".join(fused(backward))
    assert all(part in said for part in ("rope(x, cos, -sin, ", "silu(y)", "col_sum(", "column() == t"))
    saved = [node.meta["val"] for node in backward.find_nodes(op="placeholder")]
    assert not any(each.shape[-1:] == (WORDS,) for each in saved if isinstance(each, torch.Tensor))
    assert (
        sum(each.shape[-1:] == (INNER,) for each in saved if isinstance(each, torch.Tensor)) == 3
    )  # gate, up, a weight
    with pytest.raises(RuntimeError, match="out of bounds"):
        model(first[0], first[1] + WORDS)


@pytest.mark.parametrize(
    ("kind", "dtype", "activation"), [(Gpt, torch.bfloat16, "gelu("), (Bert, torch.float32, "gelu_erf(")]
)
def test_biases_activations_residuals_and_layer_norms_fuse_in_both_passes(graphs, kind, dtype, activation):
    model = kind().to(dtype)
    assert_as_near_as_eager(torch.compile(model, backend="wavesmith"), model, random(3, 9, WIDTH, dtype=dtype))
    forward, backward = graphs
    assert Counter(node.target.__name__ for node in calls(forward)) == {"linear.default": 2, "elementwise.default": 1}
    assert any(activation in each for each in fused(forward)) and any("layer_norm(" in each for each in fused(forward))
    assert torch.ops.wavesmith.linear.default in [node.target for node in calls(backward)]
    assert any(f"x * d{activation}y)" in each for each in fused(backward))


def test_without_a_backward_pass_a_norm_has_no_kernel_and_its_weight_may_change(graphs):
    model = nn.Sequential(Gated(), nn.RMSNorm(WIDTH, 2**-10), Gated()).bfloat16().requires_grad_(False)
    compiled = torch.compile(model, backend="wavesmith", dynamic=True)
    for rows in (5, 9):
        model[1].weight.normal_()
        assert_as_near_as_eager(compiled, model, torch.randn(3, rows, WIDTH).bfloat16())
    (graph,) = graphs
    assert fused(graph)[1:] == ["rsqrt(row_mean(x ** 2) + 0.0009765625), x * c", "silu(gate * r) * (up * r)"]


@pytest.mark.parametrize("sides", [lambda x: x.chunk(2, -1), lambda x: (x[..., 1::2], x[..., ::2])])
def test_a_gate_over_one_weight_is_fused_in_training(graphs, sides):
    def gated(a, w, bias, down):
        gate, up = sides(F.linear(a, w, bias))
        return F.linear(up * F.silu(gate), down)

    inputs = random(2, 5, WIDTH), random(2 * INNER, WIDTH), random(2 * INNER), random(WIDTH, INNER)
    assert_as_near_as_eager(wt.optimize(gated), gated, *inputs)
    (said,) = fused(graphs[0])
    assert all(part in said for part in ("gate + bias", "up + bias", "silu("))


@pytest.mark.parametrize("trains", [False, True])
def test_joined_q_and_k_are_turned_in_their_epilogues(graphs, trains):
    def attention(a, w, bias, cos, sin):
        q, k, v = map(heads, F.linear(a, w, bias).split([16, 8, 8], -1))
        cos, sin = (torch.cat([each, each], -1) for each in (cos, sin))
        q, k = (each * cos + rotate_half(each) * sin for each in (q, k))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    inputs = [random(*each).requires_grad_(trains) for each in ((2, 5, WIDTH), (32, WIDTH), (32,))]
    inputs += torch.rand(2, 5, 4).bfloat16().div(4).unbind()
    assert_as_near_as_eager(wt.optimize(attention), attention, *inputs)
    assert sum(each.startswith("rope(x + bias, cos, sin, ") for each in fused(graphs[0])) == 2


def test_experts_whose_sizes_depend_on_data(graphs):
    model = Experts().requires_grad_(False)
    assert_as_near_as_eager(wt.optimize(model), model, torch.randn(19, WIDTH))
    assert "silu(gate) * up" in [text for graph in graphs for text in fused(graph)]


@pytest.mark.parametrize("trains", [False, True])
def test_gated_experts_of_any_rows_that_clear_the_last_ones_before_their_halves_are_taken(graphs, device, trains):
    def experts(a, w, down, bias, ends):
        is_spare = torch.arange(len(a), device=a.device)[:, None] >= ends[-1]
        gate, up = (grouped(a.masked_fill(is_spare, 0), w.mT, ends) + bias).masked_fill(is_spare, 0).chunk(2, -1)
        return grouped(F.silu(gate) * up, down.mT, ends).masked_fill(is_spare, 0)

    compiled = wt.optimize(experts)
    for rows, ends in ((40, [8, 24, 32]), (56, [8, 24, 56])):
        inputs = [random(*each) for each in ((rows, 64), (3, 256, 64), (3, 64, 128))]
        inputs = [each.requires_grad_(trains) for each in inputs] + [random(256).detach()]
        torch._dynamo.mark_dynamic(inputs[0], 0)
        assert_as_near_as_eager(compiled, experts, *inputs, torch.tensor(ends, dtype=torch.int32))
    assert len(graphs) == 1 + trains
    assert all(part in " ".join(fused(graphs[0])) for part in ("0 if r else gate + c", "0 if r else up + c2", "silu("))
    assert not trains or "0 if r else x" in fused(graphs[1])


def test_a_cache_is_updated_in_place_and_views_stay_views(graphs):
    w, cos, sin = torch.randn(WIDTH, WIDTH), torch.randn(8), torch.randn(8)

    def decode(x, cache, position):
        k = heads(x @ w)
        cache.index_copy_(2, position, k * cos + rotate_half(k) * sin)
        y = x @ w.T
        y[..., :4].mul_(2)
        x.add_((x @ w).relu_())
        return y, y[0], (x @ w).tanh().transpose(0, 2)

    ours = [torch.randn(3, 1, WIDTH), torch.randn(3, 2, 5, 8), torch.tensor([3])]
    theirs = copy.deepcopy(ours)
    with torch.inference_mode():
        got, wanted = wt.optimize(decode)(*ours), decode(*theirs)
    torch.testing.assert_close([got, ours], [wanted, theirs], check_stride=False, atol=1e-4, rtol=1e-4)
    assert got[0].data_ptr() == got[1].data_ptr() and got[2].stride()[::2] == wanted[2].stride()[::2]
    assert "rope(" in fused(graphs[0])[0] and len(fused(graphs[0])) == 3


def test_dropout_has_one_mask_for_both_passes_and_autocast_keeps_its_types(graphs):
    model = wt.optimize(nn.Sequential(nn.Linear(WIDTH, 64), nn.Dropout(0.25)))
    x = torch.randn(64, WIDTH)
    with torch.autocast("cpu"):
        y, whole = model(x), model[0](x)
        assert not torch.equal(y, model(x))
    kept = y != 0
    assert y.dtype is torch.bfloat16 and 0.7 < kept.float().mean() < 0.8
    torch.testing.assert_close(y, whole * kept / 0.75)
    y.sum().backward()
    torch.testing.assert_close(model[0].bias.grad, kept.sum(0) / 0.75, atol=0, rtol=0.02)
    assert fused(graphs[0]) == ["y * (x + bias) * 1.3333333333333333"]


@pytest.mark.parametrize("returns_logits", [False, True])
def test_a_sure_prediction_has_no_gradient_though_its_logits_are_rounded(graphs, returns_logits):
    """A row's sum must be of the very values that the backward pass makes again."""

    def capped(a, w, bias, labels):
        logits = 40 * torch.tanh(torch.addmm(bias, a, w) / 40)
        return F.cross_entropy(logits.float(), labels, reduction="sum"), logits if returns_logits else None

    a, w, bias = random(8, 64), random(64, 8), random(8)
    with torch.no_grad():
        w.copy_(a.T / 2)
    got, _ = wt.optimize(capped)(a, w, bias, torch.arange(8))
    assert all(each.abs().max() < 1e-4 for each in (got, *torch.autograd.grad(got, (a, w, bias))))
    assert any("column() == t" in each for each in fused(graphs[0]))
    assert returns_logits != any("linear_gradients" in str(node.target) for node in calls(graphs[1]))


def test_an_odd_vocabulary_is_padded_once_and_its_table_is_never_held_in_f32(graphs):
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(WORDS, WIDTH, padding_idx=2), nn.Linear(WIDTH, WORDS, bias=False)

        def forward(self, tokens):
            logits = self.head(self.table(tokens))
            return F.cross_entropy(logits.float(), tokens), logits

    model = Words().bfloat16()
    assert_as_near_as_eager(wt.optimize(model), model, torch.tensor([7, 2, 7, 49, 0, 7, 3]))
    products = graphs[1].find_nodes(op="call_function", target=aten.mm.default)
    assert sorted(node.args[0].meta["val"].shape for node in products) == [(7, 56), (56, 7)]
    filled = [node.meta["val"].shape for node in graphs[1].find_nodes(op="call_function", target=aten.full.default)]
    assert (8, WIDTH) in filled and (WORDS, WIDTH) not in filled
    assert not any("row_sum" in each for each in fused(graphs[1]))


@pytest.mark.parametrize(
    ("bend", "smoothing", "is_widened"),
    [(lambda x: x, 0.0, True), (lambda x: x, 0.1, False), (torch.tanh, 0.0, False), (torch.neg, 0.0, False)],
)
def test_a_loss_that_keeps_its_logits_aligns_them_if_more_words_would_not_count(
    graphs, monkeypatch, bend, smoothing, is_widened
):
    def mean_loss(a, w, bias, labels):
        return F.cross_entropy(bend(F.linear(a, w, bias)).flatten(0, 1), labels.flatten(), label_smoothing=smoothing)

    monkeypatch.setattr(loss, "objection", lambda *_: "as on a GPU")
    inputs = random(3, 7, WIDTH), random(WORDS, WIDTH), random(WORDS), batch(3, 7)[1]
    assert_as_near_as_eager(compiled := wt.optimize(mean_loss), mean_loss, *inputs)
    saved = [node.meta["val"].shape for node in graphs[1].find_nodes(op="placeholder")]
    assert ((21, 56) in saved) == is_widened
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(*inputs[:3], torch.full((3, 7), WORDS))


def test_a_vocabulary_is_not_widened_through_a_format_that_has_no_room_for_the_added_logits():
    def mean_loss(a, w, labels):
        return F.cross_entropy(F.linear(a, w).to(torch.float8_e4m3fnuz).to(a.dtype), labels)

    inputs = torch.randn(7, WIDTH), torch.randn(WORDS, WIDTH), torch.arange(7)
    assert_as_near_as_eager(wt.optimize(mean_loss), mean_loss, *inputs)


def test_a_shifted_loss_beside_one_over_logits_that_are_given():
    def both(a, w, given, labels):
        logits = F.linear(a, w), given.view(2, 4, WORDS)
        return tuple(F.cross_entropy(each[:, :-1].flatten(0, 1), labels, reduction="none") for each in logits)

    inputs = random(2, 4, WIDTH), random(WORDS, WIDTH), random(8, WORDS), torch.arange(6)
    assert_as_near_as_eager(wt.optimize(both), both, *inputs)


@pytest.mark.parametrize("path", ["", "down"])
def test_a_hook_may_come_and_go_between_calls(path):
    model, x = wt.optimize(Gated().requires_grad_(False)), torch.randn(4, WIDTH)
    before = model(x)
    with model.get_submodule(path).register_forward_hook(lambda _, __, result: result + 1):
        torch.testing.assert_close(model(x), before + 1)
    assert torch.equal(model(x), before)


def test_explain_lists_expressions_and_reasons_every_time():
    model = nn.Sequential(Gated())
    for _ in range(2):
        with torch.no_grad():
            found = wt.explain(model, torch.randn(4, WIDTH))
        assert [(each.expression, each.place) for each in found.fused] == [("silu(gate) * up", "0.two")]
        assert "forward product in 0.down: nothing that the language can say follows it" in str(found)


def test_what_is_no_model_is_refused():
    with pytest.raises(ws.Error, match="Module or a function, not str"):
        wt.optimize("llama")
    with pytest.raises(ws.Error, match="leave `backend` out"):
        wt.optimize(Gated(), backend="inductor")


def test_flops_are_counted_as_for_plain_products():
    def count(function):
        with FlopCounterMode(display=False) as counter:
            function(random(3, 5, 8), random(12, 8)).sum().backward()
        return counter.get_total_flops()

    plain = count(F.linear)
    assert count(wt.linear("2 * x")) == plain
    assert count(wt.linear("silu(gate) * up")) == count(wt.linear("logsumexp(x)")) == plain // 3 * 4  # made again
