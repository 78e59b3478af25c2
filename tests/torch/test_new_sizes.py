"""A plan that is resized to other rows does what one that is made for them does."""

from unittest.mock import Mock, patch

import pytest
import torch
from libcuda_stand_in import Recording, needs_no_driver
from torch.testing import assert_close
from triton_stand_in import operators_on

import wavesmith as ws
import wavesmith.torch as wt
from wavesmith.targets import SM_90, find_target
from wavesmith.torch import shortcut
from wavesmith.torch.gpu import plans

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")]
N, K = 128, 64
GELU = wt.linear("gelu(x + b) * t + r", out="bf16", cols="b", rows="t")
SUMS = wt.linear("h = x + r; h, row_sum(h * h)", out="bf16,f32")
ROPE = wt.linear("rope(x, c, s)", out="bf16")
CODES = wt.elementwise("rms_norm(x, 1e-6) * g", out="fp8", cols="g", quantize="token", amax=True)
COLUMNS = wt.linear("x, col_sum(x)")


def random(*shape, device="cpu"):
    return torch.randn(shape, device=device).bfloat16()


def calls_of(*leading, n=N, k=K, device="cpu"):
    a, w, b, t, r = (random(*shape, device=device) for shape in ((*leading, k), (n, k), (n,), leading, (*leading, n)))
    table = random(leading[-1], 32, device=device)
    return {
        "gelu": lambda: GELU(a, w, b=b, t=t, r=r),
        "transposed w": lambda: GELU(a, w.view(k, n).T, b=b, t=t, r=r),
        "transposed a": lambda: GELU(a.view(k, -1).T, w, b=b, t=t, r=r),
        "sums": lambda: SUMS(a, w, r=r),
        "rope": lambda: ROPE(a, w, c=table, s=table),
        "codes": lambda: CODES(r, g=b),
        "columns": lambda: COLUMNS(a, w),
        "shared rows": lambda: GELU(a, w, b=b, t=t, r=r[0]),
    }


def afresh():
    plans.forget()
    shortcut._ROUTES.clear()


@pytest.fixture
def planning(monkeypatch):
    afresh()
    monkeypatch.setattr(plans, "detour", spy := Mock(wraps=plans.detour))
    return spy


def bits(results):
    return [each.reshape(-1).view(torch.uint8) for each in (results if isinstance(results, tuple) else [results])]


@needs_no_driver
@pytest.mark.parametrize(
    ("case", "first", "second", "is_resized"),
    [
        ("gelu", (2, 129), (1, 300), True),
        ("transposed w", (258,), (300,), True),
        ("transposed a", (264,), (304,), False),
        ("sums", (2, 129), (3, 100), True),
        ("rope", (1, 258), (1, 320), True),
        ("rope", (1, 258), (2, 129), False),
        ("shared rows", (1, 150), (2, 150), False),
        ("codes", (258,), (300,), True),
        ("columns", (258,), (300,), False),
    ],
)
def test_the_driver_is_given_the_same(monkeypatch, planning, case, first, second, is_resized):
    def launched(call):
        gpu.launched.clear()
        results, made[:] = call(), []
        return list(gpu.launched), [(each.shape, each.stride()) for each in (*results,)[:3]]

    def empty(shape, strides, dtype):
        """At the same addresses in each call."""
        made.append(shape)
        return memory[len(made)].view(dtype).as_strided(shape, strides)

    made, memory = [], torch.empty(8, 1 << 18, dtype=torch.uint8)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cpu", empty)
    with operators_on(SM_90, kind=Recording, multiprocessors=132) as gpu:
        launched(calls_of(*first)[case])
        resized = launched(call := calls_of(*second)[case])
        assert planning.call_count == 2 - is_resized
        afresh()
        assert launched(call) == resized


def test_the_portable_kernel_gives_the_same(planning):
    with operators_on(find_target("gfx942")):
        calls_of(3, 11)["gelu"]()
        resized = (call := calls_of(2, 20)["gelu"])()
        assert planning.call_count == 1
        afresh()
        assert_close(call(), resized, rtol=0, atol=0)


def test_only_a_second_call_waits_for_another_tile(planning):
    with operators_on(SM_90, multiprocessors=132), patch("torch.cuda.is_current_stream_capturing") as is_capturing:
        is_capturing.return_value = False
        for rows in (500, 9000, 70, 1):
            calls_of(rows)["gelu"]()
        assert planning.call_count == 1
        for rows in (70, 70, 71):
            calls_of(rows)["gelu"]()
        assert planning.call_count == 2
        calls_of(500)["sums"](), calls_of(70)["sums"]()  # another tile could add in another order
        assert planning.call_count == 4
        is_capturing.return_value = True
        calls_of(200)["gelu"]()
        assert planning.call_count == 5


@pytest.mark.parametrize("step", [1, 2])
def test_an_operand_that_lacks_the_new_rows_is_refused(step):
    op, w, r = wt.linear("x + r", out="bf16"), random(N, K), random(2, 130, step * N)[..., :N]
    with operators_on(SM_90):
        op(random(2, 130, K), w, r=r)
        with pytest.raises(ws.Error):
            op(random(2, 131, K), w, r=r)


def test_batches_of_weights_are_checked_against_every_new_a():
    op, w = wt.linear("x", out="bf16"), random(N, K).expand(2, N, K)
    with operators_on(SM_90):
        op(random(2, 4, K), w)
        assert op(random(1, 8, K), w).shape == (2, 8, N)
        with pytest.raises(ws.Error):
            op(random(4, 2, K), w)


def test_nothing_is_borrowed_that_would_give_other_bits(planning):
    drawing, w = wt.linear("x", out="bf16", rounding="stochastic"), random(N, K)
    with operators_on(SM_90), patch("torch.cuda.is_current_stream_capturing", lambda: False):
        for rows in (5, 1):
            calls_of(rows)["codes"]()
        for rows in (5, 20):
            drawing(random(rows, K), w, seed=1)
    assert planning.call_count == 4


def test_no_plan_is_resized_past_its_32_bit_offsets(planning):
    op, w = wt.linear("x", out="bf16"), torch.empty(2**20, 8).bfloat16()
    with operators_on(SM_90), patch("torch.cuda.is_current_stream_capturing", lambda: False):
        for rows, plans_made in ((100, 1), (500, 1), (1030, 2)):
            op(random(rows, 8), w)
            assert planning.call_count == plans_made


@pytest.mark.parametrize(
    "case", [pytest.param(each, marks=on_gpu) for each in ("gelu", "transposed w", "sums", "rope", "codes")]
)
def test_no_bit_depends_on_the_sizes_that_came_before(case):
    afresh()
    calls = [calls_of(1, rows, n=2688, k=520, device="cuda")[case] for rows in (5, 3000, 2990, 700, 250, 65, 33, 1)]
    found = [bits(call()) for call in calls]
    for call, got in zip(calls, found, strict=True):
        afresh()
        assert_close(got, bits(call()), rtol=0, atol=0)


@pytest.mark.parametrize("rows", [pytest.param(200, marks=on_gpu)])
def test_a_graph_is_captured_after_one_call_that_borrowed(planning, rows):
    calls_of(9000, n=2688, k=1032, device="cuda")["gelu"]()
    call, graph = calls_of(rows, n=2688, k=1032, device="cuda")["gelu"], torch.cuda.CUDAGraph()
    wanted = call()
    with torch.cuda.graph(graph):
        got = call()
    graph.replay()
    assert planning.call_count == 2 and torch.equal(got, wanted)


@pytest.mark.parametrize("rows", [pytest.param(each, marks=on_gpu) for each in (1, 130)])
def test_pairs_of_programs_lend_their_tile_to_few_rows(rows):
    afresh()
    calls_of(4096, n=6144, k=2048, device="cuda")["gelu"]()
    call = calls_of(rows, n=6144, k=2048, device="cuda")["gelu"]
    assert torch.equal(call(), call())
