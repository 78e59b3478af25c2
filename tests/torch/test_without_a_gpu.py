"""The GPU path with no GPU: kernels compile for sm_90, and those for gfx942 are checked, emulated and compared."""

import gc
import sys
import tomllib
import weakref
from pathlib import Path

import ml_dtypes
import pytest
import torch
from torch.testing import assert_close
from triton_stand_in import operators_on

import wavesmith as ws
import wavesmith.torch as wt
from wavesmith.targets import GFX942, SM_90, TARGETS
from wavesmith.torch import shortcut
from wavesmith.torch.gpu.support import uses_matrix_unit
from wavesmith.torch.gpu.tiles import linear_tiles

FP8 = "e4m3fnuz"  # gfx942's own, which the CPU path has too


def whole(*shape):
    return torch.randint(-3, 4, shape).bfloat16()


def gated_activation():
    gate, up = torch.randn(2, 5, 3, 37).bfloat16()
    return wt.elementwise("silu(gate) * up * s", scalars="s")(gate.transpose(0, 1), up[:, 0], s=0.5)


def mx_blocks():
    return wt.elementwise("x * 3, x", out="fp4,bf16", quantize="mx", amax=True)(torch.randn(9, 131))


def tokens():
    return wt.elementwise("relu(x)", out=FP8, quantize="token")(torch.randn(5, 304).half())


def long_tokens():
    return wt.elementwise("x", out="i8", quantize="token")(whole(2, 40000))


def linear():
    op = wt.linear("y = x * t + b; gelu(y), relu(x + b)", out=["f32", FP8], rows="t", cols="b", amax=True)
    return op(whole(131, 208), whole(80, 208), t=torch.rand(131), b=whole(80))


def gated_linear():
    op = wt.linear("relu(gate) * up", out=FP8, quantize="mx", gate_layout="interleaved")
    return op(whole(3, 41), whole(2 * 70, 41))


CASES = [gated_activation, mx_blocks, tokens, long_tokens, linear, gated_linear]


def results_of(case):
    torch.manual_seed(0)
    results = case()
    results = (results,) if isinstance(results, torch.Tensor) else results
    return [each.view(torch.uint8) if each.element_size() == 1 else each for each in results]


@pytest.mark.parametrize("case", CASES)
def test_the_gfx942_build_agrees_with_the_cpu_path(case):
    with operators_on(GFX942) as gpu:
        got = results_of(case)
    assert ";;#ASMSTART" in gpu.loaded[0]
    assert ("v_mfma" in gpu.loaded[0]) == ("linear" in case.__name__)
    assert_close(got, results_of(case))


@pytest.mark.parametrize("case", [mx_blocks, long_tokens, gated_linear])
def test_kernels_compile_for_sm_90(case):
    with operators_on(SM_90) as gpu:
        case()
    assert ".target sm_90a" in gpu.loaded[0]


@pytest.mark.parametrize(("expression", "amax"), [("gelu(x + bias)", False), ("gelu(gate + bias) * up", True)])
def test_an_aligned_linear_uses_hoppers_own_instructions(expression, amax):
    a, w = torch.empty(2, 2048, 1024, dtype=torch.bfloat16)
    bias = torch.empty(2048 if "x" in expression else 1024)
    with operators_on(SM_90) as gpu:
        wt.linear(expression, out="fp8", cols="bias", precision=2e-3, amax=amax)(a, w, bias=bias)
    assert ("setmaxnreg" in gpu.loaded[0]) != amax  # the loader has a warp of its own
    for instruction in ("wgmma.mma_async", "cp.async.bulk.tensor", "tanh.approx.f32", "cvt.rn.satfinite.e4m3x2"):
        assert instruction in gpu.loaded[0]


@pytest.mark.parametrize(("quantize", "out"), [(None, FP8), ("group", "i8"), ("mx", "fp4")])
def test_a_linear_means_what_a_gemm_does(quantize, out):
    torch.manual_seed(0)
    expression = "relu(gate + b) * up * t, up"
    options = {"out": [out, "f32"], "rows": "t", "cols": "b", "quantize": quantize, "amax": True}
    options |= {"gate_layout": "interleaved", "dtype": "bf16"}
    matrices, vectors = (whole(5, 24), whole(2 * 150, 24)), {"b": whole(150).float(), "t": torch.rand(5)}
    got = wt.linear(expression, **options)(*matrices, **vectors)
    arrays = [matrix.float().numpy().astype(ml_dtypes.bfloat16) for matrix in matrices]
    want = ws.gemm(expression, "gfx942", **options).run(*arrays, **{name: v.numpy() for name, v in vectors.items()})
    for ours, theirs in zip(got, want, strict=True):
        assert ours.shape == theirs.shape
        assert ours.flatten().view(torch.uint8).numpy().tobytes() == theirs.tobytes()


@pytest.mark.parametrize(
    ("chip", "formats", "rows", "instruction"),
    [
        ("gfx942", ("e4m3fnuz", "e4m3fnuz"), 40, "_fp8_fp8"),
        ("gfx942", ("e5m2fnuz", "e4m3fnuz"), 40, "v_mfma"),
        ("gfx942", ("e4m3fn", "e5m2fnuz"), 5, "_bf16"),  # other rows, or the last kernel would serve
        ("gfx1100", ("e4m3fn", "e4m3fn"), 40, "v_wmma_f32_16x16x16_bf16"),
        ("gfx1201", ("e5m2", "e4m3fn"), 40, "v_wmma_f32_16x16x16_bf16"),
    ],
    ids=str,
)
def test_any_8_bit_floats_multiply_on_any_chip(chip, formats, rows, instruction):
    a, w = (
        torch.full((rows, 64), n).to(getattr(torch, f"float8_{name}")) for n, name in zip((1, 3), formats, strict=True)
    )
    with operators_on(TARGETS[chip]) as gpu:
        got = wt.linear("x", dtype=formats)(a, w)
    assert got.unique().tolist() == [192]
    assert instruction in gpu.loaded[0]


def test_a_chip_that_triton_cannot_serve_is_refused():
    with operators_on(TARGETS["gfx803"]), pytest.raises(ws.Error, match="cannot compile this operator for gfx803"):
        wt.linear("x")(whole(40, 64), whole(48, 64))


def test_a_chip_with_no_matrix_unit_gets_only_small_tiles():
    chip = TARGETS["gfx1030"]
    assert [tile[:2] for tile in linear_tiles(4096, 2, False, 0, chip, not uses_matrix_unit(chip))] == [(64, 64)]


def test_the_torch_extra_leaves_triton_to_pytorch():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert not [
        each for each in project["dependencies"] + project["optional-dependencies"]["torch"] if "triton" in each
    ]


def test_a_tile_that_does_not_fit_keeps_no_tensor_alive():
    a, w = torch.zeros(3000, 1000).half(), torch.zeros(2064, 1000).half()
    gc.disable()
    try:
        with operators_on(SM_90):
            wt.linear("relu(x)", out="f16")(a, w)
        factor = weakref.ref(a)
        del a
        assert factor() is None
    finally:
        gc.enable()


def test_optimize_needs_no_triton_beside_a_gpu_that_is_in_use(monkeypatch):
    layer = torch.nn.Linear(8, 8)
    wt.optimize(layer)  # PyTorch's compiler is imported by now
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setitem(sys.modules, "triton", None)
    shortcut.gpu.cache_clear()
    assert wt.optimize(layer) is layer
