"""Masks that are data, which each call looks at. On a GPU the graphs go through Inductor."""

import pytest
import torch
import torch.nn.functional as F
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.utils.checkpoint import checkpoint

import wavesmith.torch as wt
from wavesmith.torch.models import backend, gains

from .small_models import assert_as_near_as_eager, repeated

LENGTH = 20  # PyTorch pads such a mask for one of its kernels


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(gains, "WAIT", 0)
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def interpreted(monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(backend, "compile_fx_inner", lambda module, *_, **__: make_boxed_func(module.forward))


def two_layers(q, x, kept):
    order = torch.arange(q.shape[2], device=q.device)
    mask = (order <= order[:, None]) & kept.bool()[:, None, None]

    def attend(q):
        return F.scaled_dot_product_attention(q, repeated(x), repeated(x), mask)

    return checkpoint(attend, attend(q), use_reentrant=False)


def with_any_mask(q, x, mask):
    return F.scaled_dot_product_attention(q, repeated(x), repeated(x), mask)


def heads(device, dtype=torch.bfloat16, queries=LENGTH):
    return [torch.randn(2, *each, 64, dtype=dtype, device=device) for each in ((4, queries), (2, LENGTH))]


def kernels(call):
    """Whether each of PyTorch's attention kernels was given a mask, and how often the mask was looked at."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        call()
    events = [each for each in profile.events() if each.name.startswith("aten::_scaled_dot_product")]
    is_masked = {any(own[-1:] == [LENGTH] and len(own) == 4 for own in each.input_shapes) for each in events}
    return is_masked, sum(each.name == "wavesmith::look_at_mask" for each in profile.events())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_one_graph_trains_with_and_without_padding(device, interpreted, dtype):
    q, x = (each.requires_grad_() for each in heads(device, dtype))
    kept, compiled = torch.ones(2, LENGTH, dtype=torch.int64, device=device), wt.optimize(two_layers)
    assert_as_near_as_eager(compiled, two_layers, q, x, kept)
    with torch.compiler.set_stance("fail_on_recompile"):
        for flag in (0, 1):
            kept[1, 3:9] = flag
            assert_as_near_as_eager(compiled, two_layers, q, x, kept)
            assert kernels(lambda: compiled(q, x, kept).sum().backward()) == ({not flag}, 1)


@pytest.mark.parametrize("queries", [LENGTH, 3])
def test_only_a_mask_that_is_causal_or_hides_nothing_is_left_out(device, interpreted, queries):
    inputs, compiled = heads(device, queries=queries), wt.optimize(with_any_mask)
    whole = torch.ones(2, 1, queries, LENGTH, dtype=torch.bool, device=device)
    masks = [(whole, False), (whole.tril(), queries < LENGTH), (whole.tril(1), True), (whole.triu(), True)]
    masks += [(torch.cat([whole[:1], whole[1:].tril()]), True), *[(whole[..., :1, :1], False)] * (device == "cpu")]
    for mask, is_kept in masks:
        assert_as_near_as_eager(compiled, with_any_mask, *inputs, mask)
        assert kernels(lambda mask=mask: compiled(*inputs, mask)) == ({is_kept}, 1)


@pytest.mark.parametrize(
    ("make", "is_looked_at"),
    [
        (lambda flags: torch.where(flags, 0.0, torch.finfo(torch.float32).min), True),
        (lambda flags: torch.where(flags, 0.0, -1e5), False),  # a score may outweigh it
        (lambda flags: torch.where(flags, 0.0, -3.0), False),
        (lambda flags: torch.where(flags, 1.0, -torch.inf), False),
        (lambda flags: F.pad(torch.where(flags, 0.0, -torch.inf), [0, 4])[:, :LENGTH], True),
        (lambda flags: F.pad(torch.where(flags, 0.0, -torch.inf), [0, 4])[:, 4:], False),
        (lambda flags: torch.ones(flags.shape, dtype=torch.bool).triu(), False),
    ],
)
def test_numbers_count_only_if_they_stand_for_flags_that_are_data(make, is_looked_at):
    inputs = *heads("cpu", torch.float32), torch.ones(LENGTH, LENGTH, dtype=torch.bool)
    found = wt.explain(lambda q, x, flags: with_any_mask(q, x, make(flags)), *inputs)
    assert any("in calls where" in each.expression for each in found.fused) == is_looked_at


def test_pytorchs_own_cuda_graphs_keep_the_mask():
    inputs = *heads("cpu"), torch.ones(LENGTH, LENGTH, dtype=torch.bool)
    with torch._inductor.config.patch({"triton.cudagraphs": True}):
        assert "replayed with another mask" in str(wt.explain(with_any_mask, *inputs))


def test_inductor_can_call_the_kernels():
    def generate_no_code(graph):  # since C++ is slow to compile
        for node in graph.nodes:
            if getattr(node.target, "namespace", "") in ("aten", "prims"):
                node.meta["should_fallback"] = True

    inputs = *heads("cpu"), torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
    with torch._inductor.config.patch(post_grad_custom_post_pass=generate_no_code):
        assert_as_near_as_eager(compiled := wt.optimize(with_any_mask), with_any_mask, *inputs)
        assert kernels(lambda: compiled(*inputs)) == ({False}, 1)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_cuda_graph_is_replayed_with_padding(mode):
    inputs = *heads("cuda"), torch.ones(2, LENGTH, dtype=torch.int64, device="cuda")
    compiled = wt.optimize(two_layers, mode=mode)
    for _ in range(3):
        compiled(*inputs)

    def replayed(*_):
        graph.replay()
        return result

    with torch.compiler.set_stance("fail_on_recompile"):
        if mode == "default":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                result = compiled(*inputs)
        inputs[2][1, 3:9] = 0
        assert_as_near_as_eager(replayed if mode == "default" else compiled, two_layers, *inputs)
