"""Scaled, transposed, grouped and batched products, and gates over two weights, in the forward direction."""

import io
import json
import pickle
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close
from triton_stand_in import operators_on

import wavesmith as ws
import wavesmith.torch as wt
from wavesmith.formats import E2M1, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ
from wavesmith.targets import GFX942, GFX950, SM_90, TARGETS
from wavesmith.torch.call import DTYPES
from wavesmith.torch.gpu import choosing, expert_kernels
from wavesmith.torch.gpu.tiles import Tile

from . import product_cases as cases
from .product_cases import CASES, ENDS, agree, as_numpy, grouped_product, quantized, sums_by_expert, values_of, whole


@pytest.mark.parametrize("case", CASES)
def test_a_product_agrees_with_float64(case, device):
    op, factors, operands, wanted = case()
    agree(op(*factors, **operands), wanted)
    agree(pickle.loads(pickle.dumps(op))(*factors, **operands), wanted)


@pytest.mark.parametrize("case", [cases.two_scaled_weights, cases.expert_sums])
def test_a_product_is_traced_whole_with_symbolic_sizes(case, device):
    op, factors, operands, wanted = case()
    torch.compiler.reset()
    compiled = torch.compile(lambda *given: op(*given, **operands), backend="aot_eager", fullgraph=True, dynamic=True)
    agree(compiled(*factors), wanted)


def test_an_export_holds_its_product(device):
    op, factors, operands, wanted = cases.scaled_experts()

    class Model(torch.nn.Module):
        def forward(self, a, w, ends):
            return op(a, w, ends, **operands)

    rows, stored = {0: torch.export.Dim("rows")}, io.BytesIO()
    shapes = (rows, rows), (None, None), None
    torch.export.save(torch.export.export(Model(), factors, dynamic_shapes=shapes), stored)
    fewer = tuple(each[:23] for each in factors[0])
    agree(torch.export.load(stored).module()(fewer, *factors[1:]), wanted[:23])


@pytest.mark.parametrize(
    ("case", "target", "instruction"),
    [
        (cases.mixed_scales, GFX942, "v_mfma_f32_16x16x16_bf16"),
        (cases.block_scales, GFX942, "v_mfma_i32"),
        (cases.nvfp4, GFX942, "v_mfma"),
        (cases.batched, GFX942, "v_mfma"),
        (cases.batched_scales, GFX942, "v_mfma"),
        (cases.experts, GFX942, "v_mfma"),
        (cases.expert_sums, GFX942, "v_mfma"),
        (cases.two_scaled_weights, GFX950, "v_mfma_scale"),
    ],
)
def test_a_rocm_build_agrees_with_float64(case, target, instruction):
    torch.manual_seed(0)
    op, factors, operands, wanted = case()
    with operators_on(target) as gpu:
        agree(op(*factors, **operands), wanted)
    assert instruction in gpu.loaded[0]


@pytest.mark.parametrize("formats", [(E4M3FN, E2M1), (E5M2, E5M2FNUZ)])
def test_the_kernel_decodes_every_code(formats):
    """Each meets every code of the other factor alone, under several scales and NaN."""
    pairs = []
    for fmt in formats:
        codes = torch.zeros(1 << fmt.bits, 32, dtype=torch.uint8)
        codes[:, 0] = torch.arange(len(codes))
        scales = torch.tensor([127, 100, 140, 127, 255], dtype=torch.uint8).repeat(52)[: len(codes), None]
        codes = codes[:, :16].view(torch.float4_e2m1fn_x2) if fmt is E2M1 else codes.view(DTYPES[fmt])
        pairs.append((codes, scales.view(torch.float8_e8m0fnu)))
    left, right = (values_of("mx", pair, 32)[:, :1] for pair in pairs)
    op = wt.linear("x", scaled="mx")
    with operators_on(GFX942):
        got = op(*pairs)
    for each in (got, op(*pairs)):
        assert_close(each.double(), left * right.T, rtol=0, atol=0, equal_nan=True)


def test_the_rocm_build_sums_each_experts_products():
    left, right, ends = whole(40, 18).T.contiguous().T, whole(40, 70), [0, 3, 37]
    left[37:] = torch.nan
    with operators_on(GFX942):
        got = expert_kernels.sum_on_gpu(left, right, torch.tensor(ends))
    assert_close(got, sums_by_expert(left.double()[:, :, None] * right[:, None], ends).bfloat16(), rtol=0, atol=0)


def check_bad_ends(dtype):
    op, (a, w, _), operands, _ = cases.experts()
    a = a.nan_to_num(1)
    for bad, good in (([-4, 9, 2, torch.iinfo(dtype).max, 5], [0, 9, 9, 26, 26]), ([20, 1, 1, 1, -1], [20] * 5)):
        got = op(a, w, torch.tensor(bad, dtype=dtype), **operands)[0]
        gate, up = grouped_product(a, w, good).chunk(2, -1)
        agree(got, (gate + cases.of_rows(operands["b"], good, 26)) * up * operands["t"][:, None])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_bad_end_counts_as_the_nearest_good_one(dtype, device):
    check_bad_ends(dtype)


def test_bad_ends_stay_inside_the_buffers():
    with operators_on(GFX942):
        check_bad_ends(torch.int32)


@pytest.mark.parametrize(("rows", "experts", "depth"), [(0, 2, 4), (3, 0, 4), (3, 2, 0)])
def test_a_grouped_product_of_nothing(rows, experts, depth, device):
    op = wt.linear("x + 1, col_sum(x + 1)", grouped=True)
    y, sums = op(torch.ones(rows, depth), torch.ones(experts, 5, depth), torch.full((experts,), rows))
    assert y.tolist() == [[min(experts, 1)] * 5] * rows
    assert sums.tolist() == [[rows] * 5, [0] * 5][:experts]


def test_a_product_of_one_step_waits_for_its_lds_stores():
    """The checker found no wait between one tile's stores and the next one's barrier."""
    op, factors, _, wanted = cases.two_weights()
    tile = Tile(16, 32, 256, 2, 2)
    with operators_on(TARGETS["gfx1100"]), patch.object(choosing, "candidates", lambda job: [tile]):
        agree(op(*factors), wanted)


@pytest.mark.parametrize("kind", ["group", "mx"])
def test_gfx950_multiplies_fp8_with_the_short_instruction(kind):
    """LLVM may wait too briefly for the long one."""
    op, factors, _, wanted = cases.scaled(kind, "e4m3fn", k=128)
    with operators_on(GFX950) as gpu, patch.object(choosing, "candidates", lambda job: [Tile(64, 64, 128)]):
        agree(op(*factors), wanted)
    assert "16x16x128_f8f6f4" in gpu.loaded[0] and "32x32x64" not in gpu.loaded[0]


@pytest.mark.parametrize("step", [128, 256])
def test_hopper_promotes_every_128_products_unless_accumulation_is_fast(step):
    a, w = torch.zeros(2, 64, step).to(torch.float8_e4m3fn)
    counts = []
    for accumulate in ("standard", "fast"):
        with operators_on(SM_90) as gpu, patch.object(choosing, "candidates", lambda job: [Tile(64, 64, step)]):
            wt.linear("x", accumulate=accumulate)(a, w)
        counts.append(gpu.loaded[0].count("add.f32") + gpu.loaded[0].count("add.rn.f32"))
    assert counts == [64 * 64 // 128 * step // 128, 0]  # of each thread


@pytest.mark.parametrize(
    ("options", "out"), [({"scaled": "mx"}, "fp4"), ({"scaled": "group,block", "transposed": "w"}, "e4m3fn")]
)
def test_a_product_means_what_it_does_to_an_amd_kernel(options, out):
    torch.manual_seed(0)
    kinds, b = options["scaled"].split(","), torch.randn(5, 16)
    a, w = quantized(kinds[0], out, 26, 160), quantized(kinds[-1], out, 5, 16, 160)
    w = tuple(each.mT.contiguous() for each in w) if "transposed" in options else w
    text, options = "x + b + row(), col_sum(x)", {"grouped": True, "cols": "b", **options}
    kernel = ws.gemm(text, "gfx950", dtype=out, out="f32", tile=(16, 32, 256 if out == "fp4" else 128), **options)
    wanted = kernel.run(tuple(map(as_numpy, a)), tuple(map(as_numpy, w)), ENDS, b=b.numpy())
    agree(wt.linear(text, **options)(a, w, torch.tensor(ENDS), b=b), [torch.tensor(each).double() for each in wanted])


def test_bytes_are_fp4_where_dtype_says_so(device):
    _, factors, _, wanted = cases.mx_fp4()
    stored = [tuple(each.view(torch.uint8) for each in pair) for pair in factors]
    agree(wt.linear("x", scaled="mx", dtype="fp4")(*stored), wanted)


def test_operands_may_be_named_like_factors(device):
    a, w, ends = whole(3, 4), whole(2, 5, 4), torch.tensor([1, 3])
    x = grouped_product(a, w, [1, 3])
    agree(wt.linear("x * up + ends", grouped=True)(a, w, ends, up=2, ends=1), 2 * x + 1)
    agree(wt.linear("x * up + ends")(a[:1], w[0], up=2, ends=1), 2 * x[:1] + 1)
    agree(wt.linear("x", grouped=True)(a, w, ends=ends), x)


def test_only_a_new_product_needs_format_4():
    said = [{}, {"transposed": "a,w"}, {"scaled": "mx"}, {"grouped": True}, {"accumulate": "fast"}]
    stored = [json.loads(wt.linear("x", **options)._plain) for options in said]
    assert [(each["version"], "grouped" in each) for each in stored] == [(1, False)] * 2 + [(4, True)] * 3


def test_an_operator_from_an_earlier_pickle_takes_two_weights():
    op, factors, _, wanted = cases.two_weights()
    for name in ("scaled", "transposed", "grouped"):
        delattr(op, name)
    agree(op(*factors), wanted)


@pytest.mark.parametrize(
    ("expression", "options", "cause"),
    [
        ("x", {"accumulate": "quick"}, "accumulate 'quick'"),
        ("x", {"scaled": "token"}, "does not vary along K"),
        ("x", {"scaled": "mx", "transposed": "w"}, "leave it out of `transposed`"),
        ("x", {"scaled": "block", "grouped": True}, "may start at any row"),
        ("x", {"quantize": "block", "grouped": True}, "may start at any row"),
        ("col_sum(row_max(x))", {"grouped": True}, "no total over all rows"),
    ],
)
def test_options_that_are_refused(expression, options, cause):
    with pytest.raises(ws.Error, match=cause):
        wt.linear(expression, **options)


A, W, E = torch.ones(3, 4), torch.ones(2, 6, 4), torch.tensor([1, 3])
CODES, SCALES = A.to(DTYPES[E4M3FNUZ]), torch.ones(3, 1)


@pytest.mark.parametrize(
    ("expression", "options", "factors", "cause"),
    [
        ("x", {}, (A, W, E), "add grouped=True"),
        ("x", {}, (A, (A, A)), "scaled='group', or use gate and up"),
        ("x", {}, (A.expand(3, 3, 4), W), "batch"),
        ("x", {"grouped": True}, (A, W), r"op\(a, w, ends\)"),
        ("x", {"grouped": True}, (A, W[0], E), r"w \[E, N, K\]"),
        ("x", {"grouped": True}, (A, W, E[:1]), r"ends has the shape \[2\]"),
        ("x", {"grouped": True}, (A, W, E.float()), "int32 or int64"),
        ("x", {"transposed": "w"}, (A, W), r"w \[K, N\] with the same K, not \[3, 4\] and \[2, 6, 4\]"),
        ("x", {"scaled": "group"}, (CODES, CODES), "as a pair"),
        ("x", {"scaled": "group"}, ((A, SCALES), (A, SCALES)), "go with codes of fp8 or i8"),
        ("x", {"scaled": "group"}, ((CODES, SCALES), (CODES, SCALES.T)), r"scales have \[3, 1\]"),
        ("x", {"scaled": "mx"}, ((CODES, SCALES), (CODES, SCALES)), "float8_e8m0fnu"),
        ("gate * up", {}, (A, (A, W[0])), "one shape"),
        ("gate * up", {}, (A, (A, A.half())), "one type"),
        ("gate * up", {"gate_layout": "interleaved"}, (A, (A, A)), "leave it out"),
    ],
)
def test_factors_that_are_refused(expression, options, factors, cause):
    with pytest.raises(ws.Error, match=cause):
        wt.linear(expression, **options)(*factors)
