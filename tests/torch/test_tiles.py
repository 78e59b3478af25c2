"""Every tile of both linear kernels, on whole numbers, whose results are exact in any order."""

import re
import warnings
from unittest.mock import patch

import pytest
import torch
from libcuda_stand_in import Recording, needs_no_driver
from torch.testing import assert_close
from triton.backends.nvidia import driver as nvidia
from triton_stand_in import operators_on

import wavesmith as ws
import wavesmith.torch as wt
from wavesmith.targets import SM_90
from wavesmith.torch import shortcut
from wavesmith.torch.gpu import choosing, pieces, plans
from wavesmith.torch.gpu.estimates import Load, ranked
from wavesmith.torch.gpu.hopper import pairing, trimming
from wavesmith.torch.gpu.hopper.launch import HopperLaunch
from wavesmith.torch.gpu.tiles import HOPPER_TILES

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")]
M, N, K = 2101, 2576, 528  # more tiles than programs, and none of them whole
FP8 = torch.float8_e4m3fn


def case_of(device):
    """Each gives its results, and float64's."""

    def whole(*shape, dtype=torch.float16):
        return torch.randint(-1, 2, shape, device=device).to(dtype)

    def powers(*shape):
        return torch.randint(-1, 2, shape, device=device).float().exp2()

    def product(a, w):
        return a.double() @ w.double().mT

    def residual(m=M, k=K):
        a, w, b, t, r = whole(m, k), whole(N, k), whole(N), whole(m), whole(m, N)
        y = (product(a, w) + b) * t[:, None] + r
        op = wt.linear("y = (x + b) * t + r; y, relu(y)", out="f16,i8", cols="b", rows="t")
        return op(a, w, b=b, t=t, r=r), (y, y.relu())

    def few_rows():
        return residual(m=5)

    def some_rows():
        return residual(m=17)

    def nearly_a_team():
        return residual(m=50)

    def one_step():
        return residual(k=8)

    def to_bytes():
        a, w, r = whole(M, K), whole(N, K), whole(M, N, dtype=torch.int8)
        return [wt.linear("x + r", out="i8")(a, w, r=r)], [product(a, w) + r]

    def transposed():
        a, w, g, u = whole(K, M + 3)[:, :M], whole(K, N), whole(M, N), whole(M, N)
        x = product(a.T, w.T)
        op = wt.linear("x * g, x * u, x + g, x - u", out="f16", transposed="a,w")
        return op(a, w, g=g, u=u), (x * g, x * u, x + g, x - u)

    def unaligned_results():
        a, w, r = whole(M, K), whole(1001, K), whole(M, 1001)
        return [wt.linear("x + r", out="f16")(a, w, r=r)], [product(a, w) + r]

    def two_weights():
        a, gate, up = whole(M, K), whole(K, N).T, whole(K, N).T
        x, y = product(a, gate), product(a, up)
        return wt.linear("relu(gate) - up, gate, up", out="f16")(a, (gate, up)), (x.relu() - y, x, y)

    def interleaved():
        a, w = whole(M, K), whole(2 * N, K)
        x = product(a, w)
        op = wt.linear("relu(gate) - up", out="f32", gate_layout="interleaved")
        return [op(a, w)], [x[:, ::2].relu() - x[:, 1::2]]

    def sums():
        a, w, r = whole(3, 700, K), whole(N, K), whole(3, 700, N)
        h = product(a, w) + r
        op = wt.linear("h = x + r; h, row_sum(h * h), col_sum(h)", out="f16,f32,f32")
        return op(a, w, r=r), (h, (h * h).sum(-1), h.sum(-2))

    def rope():
        a, w, cos, sin = whole(3, 700, K), whole(2560, K), whole(700, 32), whole(700, 32)
        x, y = product(a, w).unflatten(-1, (-1, 2, 32)).unbind(-2)
        c, s = cos[:, None], sin[:, None]
        want = torch.stack([x * c - y * s, y * c + x * s], -2).flatten(-3)
        return [wt.linear("rope(x, c, s, head=64)", out="f16")(a, w, c=cos, s=sin)], [want]

    def batches():
        a, w, r = whole(5, 333, K), whole(5, N, K), whole(5, 333, N)
        return [wt.linear("x + r", out="f16")(a, w, r=r)], [product(a, w) + r]

    sizes = [0, 1, 64, 700, 0, 0, 129, 1007, 200]
    ends = torch.tensor(sizes, device=device).cumsum(0)

    def experts():
        a, w, b, r = whole(M, K), whole(9, 2 * 1296, K), whole(9, 1296), whole(M, 1296)
        gate, up = torch.cat(list(map(product, a.split(sizes), w))).chunk(2, -1)
        op = wt.linear("relu(gate + b) - up + r", out="f16", cols="b", grouped=True)
        want = (gate + b.repeat_interleave(torch.tensor(sizes, device=device), 0)).relu() - up + r
        return [op(a, w, ends, b=b, r=r)], [want]

    def fp8(**options):
        a, w, s, t = whole(M, K, dtype=FP8), whole(N, K, dtype=torch.float8_e5m2), powers(M), powers(N)
        op = wt.linear("x * s * t", rows="s", cols="t", **options)
        return [op(a, w, s=s, t=t)], [product(a, w) * s[:, None] * t]

    def fp8_fast():
        return fp8(accumulate="fast")

    def scaled(codes, scales, rows):
        spread = scales.repeat_interleave(rows, -2).repeat_interleave(128, -1)
        return codes.double() * spread[..., : codes.shape[-2], :K]

    def blocks(m=M):
        a, w = (whole(m, K, dtype=FP8), powers(5, M).T[:m]), (whole(N, K, dtype=FP8), powers(21, 5))
        return [wt.linear("x", scaled="group,block")(a, w)], [product(scaled(*a, 1), scaled(*w, 128))]

    def one_row_of_blocks():
        return blocks(1)

    def blocks_of_experts():
        a, w = (whole(M, K, dtype=FP8), powers(M, 5)), (whole(9, 1280, K, dtype=FP8), powers(9, 10, 5))
        gate, up = torch.cat(list(map(product, scaled(*a, 1).split(sizes), scaled(*w, 128)))).chunk(2, -1)
        return [wt.linear("relu(gate) - up", scaled="group,block", grouped=True)(a, w, ends)], [gate.relu() - up]

    torch.manual_seed(0)
    return locals()


CASES = [
    "residual",
    "few_rows",
    "some_rows",
    "nearly_a_team",
    "one_step",
    "to_bytes",
    "transposed",
    "unaligned_results",
    "two_weights",
    "interleaved",
    "sums",
    "rope",
    "batches",
    "experts",
    "fp8",
    "fp8_fast",
    "blocks",
    "one_row_of_blocks",
    "blocks_of_experts",
]


@pytest.mark.filterwarnings("error:Hopper")
@pytest.mark.parametrize("kernel", ["hopper", "portable"])
@pytest.mark.parametrize("case", [pytest.param(each, marks=on_gpu) for each in CASES])
def test_every_tile_is_exact(monkeypatch, case, kernel):
    if kernel == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the GPU is no Hopper")
    offered, launches = choosing.candidates, []

    def choose(job):
        if not launches:
            tiles = [tile for tile in offered(job) if bool(tile.teams) == (kernel == "hopper")]
            if any(tile.takes_turns for tile in tiles) and not job.operation.grouped:  # unasked
                tiles += [tile for tile in HOPPER_TILES if tile.paired]
            launches.extend(choosing._that_fit(job, tiles if kernel == "hopper" else tiles[::3]))
        return launches[len(tried)]

    monkeypatch.setattr(pieces, "linear_launch", choose)
    tried = []
    while not tried or len(tried) < len(launches):
        plans.forget()
        monkeypatch.setattr(shortcut, "_ROUTES", {})
        got, want = case_of("cuda")[case]()
        tried.append(launches[len(tried)].tile)
        assert_close(
            [each.double() for each in got], list(want), rtol=0, atol=0, msg=lambda text: f"{tried[-1]}: {text}"
        )
    assert len(tried) > 1


@pytest.mark.parametrize("case", ["few_rows", "two_weights", "one_row_of_blocks", "blocks_of_experts"])
def test_hoppers_kernel_takes_it(case):
    with operators_on(SM_90, multiprocessors=132) as stand_in:
        case_of("cpu")[case]()
    assert "setmaxnreg" in stand_in.loaded[0]


@pytest.mark.parametrize(("transposed", "copies"), [(None, 2), ("w", 4)])
def test_a_long_product_shares_every_copy_of_w_between_two_programs(transposed, copies):
    a, w = torch.empty(4096, 8192, dtype=torch.float16), torch.empty(4096, 8192, dtype=torch.float16)
    revised = []
    with (
        operators_on(SM_90, multiprocessors=132),
        patch.object(pairing, "revised", recording(pairing.revised, revised)),
    ):
        wt.linear("x", out="i8", transposed=transposed)(a, w.view(8192, -1) if transposed else w)
    loads = re.findall(r"cp\.async\.bulk\.tensor\S*complete_tx\S*", revised[0])
    assert ["multicast" in each for each in loads] == [True] * copies + [False] * 2  # and one of a for each team
    assert ".reqnctapercluster 2" in revised[0]


@needs_no_driver
def test_a_trimmed_tile_multiplies_and_copies_only_its_columns():
    a, w = torch.empty(384, 512, dtype=torch.float16), torch.empty(4096, 512, dtype=torch.float16)
    revised = []
    with (
        operators_on(SM_90, kind=Recording, multiprocessors=132) as gpu,
        patch.object(trimming, "revised", recording(trimming.revised, revised)),
        patch.object(nvidia, "make_tensordesc_arg", wraps=nvidia.make_tensordesc_arg) as encode,
    ):
        wt.linear("x", out="f16")(a, w)
    multiplies = re.findall(r"wgmma\.mma_async\S*n(\d+)k\S* \{(.*?)\}", revised[0])
    assert {(columns, len(registers.split(","))) for columns, registers in multiplies} == {("96", 48)}
    assert [each.args[1]["block_size"] for each in encode.call_args_list] == [[64, 64], [96, 64], [64, 32]]
    assert gpu.launched[0].config[0] == 3 * 43


def recording(function, results):
    return lambda *given: results.append(function(*given)) or results[-1]


def test_rope_whose_partners_are_in_other_threads_takes_the_portable_kernel():
    a, table = torch.empty(2, 16, 128, dtype=torch.float16), torch.empty(16, 4)
    with operators_on(SM_90) as stand_in, warnings.catch_warnings(action="error"):
        wt.linear("rope(x, c, s, head=16)")(*a, c=table, s=table)
    assert "setmaxnreg" not in stand_in.loaded[0]


def test_the_portable_kernel_serves_where_hoppers_does_not_compile():
    a = torch.empty(48, 72, dtype=torch.float16)
    refusing = patch.object(HopperLaunch, "_compile", side_effect=ws.Error("no"))
    with operators_on(SM_90) as stand_in, refusing, pytest.warns(UserWarning, match="slower"):
        wt.linear("x")(a, a)
    assert len(stand_in.loaded) == 1


@pytest.mark.parametrize(
    ("rows", "columns", "tile"),
    [
        (16, 4096, (64, 32)),
        (128, 4096, (64, 64)),
        (256, 4096, (128, 64)),
        (512, 4096, (128, 128)),
        (16, 14336, (64, 128)),
        (384, 4096, (128, 96)),
        (256, 14336, (128, 224)),
    ],
)
def test_the_estimate_fills_the_chip_in_one_wave(rows, columns, tile):
    assert ranked(HOPPER_TILES, Load(rows, columns, 8192, 2, 132))[0][:2] == tile
