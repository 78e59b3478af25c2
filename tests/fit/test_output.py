"""precision="output": faithful by ml_dtypes' own grids, no dearer than `fast`, and caught by the judge if not."""

from dataclasses import replace

import numpy as np
import pytest
from references import every_value, gelu
from scipy.special import expit

import wavesmith as ws
from wavesmith.formats import FORMATS
from wavesmith.judge.emulator.fragment import run_fragment
from wavesmith.judge.verify import kernels, verify_fragment
from wavesmith.judge.verify.samples import QUICK
from wavesmith.language.precision import OUTPUT
from wavesmith.language.reading import read_operation
from wavesmith.targets import GFX942

# A prime stride through every f32, and the range in which activations bend.
STRIDED = np.arange(0, 2**32, 40_009).astype(np.uint32).view(np.float32)
XS = np.concatenate([STRIDED[np.isfinite(STRIDED)], np.linspace(-24, 12, 2**16, dtype=np.float32)])


def unfaithful(got, want, out):
    """Where a value of the format lies between the two, or `want` is one and `got` another."""
    fmt = FORMATS[out]
    with np.errstate(invalid="ignore"):
        grid = every_value(fmt).astype(np.float64)
    grid = np.unique(grid[np.isfinite(grid) if fmt.bits == 8 else ~np.isnan(grid)])
    held, got = np.clip(want, grid[0], grid[-1]), got.astype(np.float64)
    below, above = grid[np.searchsorted(grid, held, "right") - 1], grid[np.searchsorted(grid, held)]
    return (got != below) & (got != above) & (np.abs(want) >= 2.0**-100)


def passes(compiled, promised=None):
    effort = replace(QUICK, whole_16_bit_rounds=0)
    return verify_fragment(promised or compiled._program, compiled._fragment, effort).ok


def assert_faithful(compiled, want, **values):
    for ulps in (1, -1):
        (got,) = run_fragment(compiled._fragment, values, push={"exp": ulps, "rcp": -ulps})
        wrong = unfaithful(got, want, compiled.out[0])
        assert not wrong.any(), [each[wrong][:3] for each in (*values.values(), got, want)]


@pytest.mark.parametrize(
    ("expression", "reference", "target", "out"),
    [
        ("gelu(x)", gelu, "gfx942", "fp8"),
        ("gelu(x)", gelu, "gfx942", "bf16"),
        ("tanh(x)", np.tanh, "gfx1100", "f16"),
        ("255 * sigmoid(x)", lambda x: 255 * expit(x), "gfx942", "u8"),
        ("elu(x)", lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))), "gfx90a", "bf16"),
    ],
)
def test_one_input_is_faithful_everywhere(expression, reference, target, out):
    compiled = ws.compile(expression, target, out=out, precision="output")
    assert_faithful(compiled, reference(XS.astype(np.float64)), x=XS)
    assert passes(compiled)


def test_a_factor_magnifies_no_tail():
    """Each y brings the result into the output's range, however small silu is."""
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-70, 10, 2**16), rng.normal(0, 1e-10, 2**10)]).astype(np.float32)
    silu = x * expit(x.astype(np.float64))
    y = (rng.uniform(-240, 240, len(x)) / silu).astype(np.float32)
    compiled = ws.compile("silu(x) * y", "gfx942", out="fp8", precision="output")
    assert_faithful(compiled, silu * y, x=x, y=y)
    assert passes(compiled)
    assert compiled.slots < ws.compile("silu(x) * y", "gfx942", out="fp8", precision="fast").slots


def test_gelu_to_fp8_takes_half_the_slots():
    assert ws.compile("gelu(x)", "gfx942", out="fp8", precision="output").slots <= 52


@pytest.mark.parametrize(
    ("expression", "out"), [("hardswish(x)", "fp8"), ("relu(x + y)", "i8"), ("silu(x) * y", "bf16")]
)
def test_it_is_no_dearer_than_fast(expression, out):
    output, fast = (ws.compile(expression, "gfx950", out=out, precision=each) for each in ("output", "fast"))
    assert output.cycles <= fast.cycles
    assert passes(output)


def test_the_last_product_packs_itself_as_at_fast():
    output, fast = (ws.compile("x * y", "gfx942", out="f16", precision=each) for each in ("output", "fast"))
    assert output.cycles <= fast.cycles
    assert passes(output)


@pytest.mark.parametrize(
    ("expression", "out", "planted"),
    [
        ("gelu(x)", "fp8", {"precision": 0.01}),  # only the tail is wrong
        ("tanh(x)", "bf16", {"precision": "fast"}),  # only near 0
        ("tanh(x) * y", "fp8", {"precision": "fast"}),  # only under a large y
        ("sigmoid(x)", "bf16", {"precision": "fast", "rounding": "zero"}),  # only just above a bf16
    ],
)
def test_the_judge_fails_code_that_is_not_faithful(expression, out, planted):
    wrong = ws.compile(expression, "gfx942", out=out, **planted)
    promised = replace(wrong._program, precision=OUTPUT)
    assert passes(wrong)
    assert not passes(wrong, promised)


def test_a_sweep_proves_it_or_counts_what_it_cannot():
    options = {"formats": {"x": "f16"}, "precision": "output"}
    not_finite = 2**11
    proved = ws.compile("gelu(x)", "gfx942", out="fp8", **options).verify(exhaustive=True)
    assert proved.ok
    assert proved.unproved <= not_finite
    cancelling = ws.compile("exp(x) - 1 - x", "gfx942", out="bf16", **options).verify(exhaustive=True)
    assert cancelling.ok
    assert cancelling.unproved > 4 * not_finite


def test_kernels_and_quantisers():
    assert ws.elementwise("silu(x) * y", "gfx942", out="fp8", precision="output").verify().ok
    assert ws.elementwise("tanh(x)", "gfx942", quantize="token", precision="output").verify().ok


def test_a_kernel_that_is_not_faithful_fails():
    operation = read_operation("gelu(x)", GFX942, out="fp8", precision="output")
    kernel = ws.elementwise("gelu(x)", "gfx942", out="fp8", precision="output")
    x = np.linspace(-6, 3, 128, dtype=np.float32).reshape(2, 64)
    coarse = ws.compile("gelu(x)", "gfx942", out="fp8", precision=0.01)
    assert not kernels.judge(operation, {"x": x}, [kernel.run(x=x)])
    assert kernels.judge(operation, {"x": x}, [coarse.run(x=x)])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "16 bits or fewer, not f32"),
        ({"out": "i32"}, "16 bits or fewer, not i32"),
        ({"compute": "f16"}, "needs f32 arithmetic"),
        ({"out": "fp8", "rounding": "stochastic"}, "no room for rounding='stochastic'"),
        ({"out": "bf16", "rounding": "zero"}, "no room for rounding='zero'"),
    ],
)
def test_what_cannot_be_faithful_is_refused(options, cause):
    with pytest.raises(ws.Error, match=cause):
        ws.compile("gelu(x)", "gfx942", precision="output", **options)


def test_exports_need_a_pack_of_their_own():
    assert "precision output" in ws.export.emit("hip", "silu(x) * y", "gfx942", out="fp8", precision="output")
    with pytest.raises(ws.Error, match="packed apart from it"):
        ws.export.epilogue("gfx942", out="fp8", precision="output")


@pytest.mark.parametrize("precision", ["output", 1e-3])
def test_a_choice_between_numbers_is_fitted_as_a_value(precision):
    compiled = ws.compile("exp(1 if x > y else 2)", "gfx1100", out="f16", precision=precision)
    np.testing.assert_allclose(compiled.run(x=[1, 0], y=0.5), np.exp([1, 2]), rtol=2e-3)


@pytest.mark.parametrize(
    ("expression", "reference", "out"),
    [
        ("sigmoid(tanh(x) + y)", lambda x, y: expit(np.tanh(x) + y), "f16"),
        ("exp2(3 * tanh(x) + y)", lambda x, y: np.exp2(3 * np.tanh(x) + y), "e5m2"),
        ("40 * tanh(tanh(x) + y)", lambda x, y: 40 * np.tanh(np.tanh(x) + y), "i8"),
    ],
)
def test_a_function_passes_some_of_its_room_to_its_argument(expression, reference, out):
    output, fast = (ws.compile(expression, "gfx950", out=out, precision=each) for each in ("output", "fast"))
    assert output.cycles <= fast.cycles
    x, y = np.random.default_rng(0).normal(0, [[2], [5]], (2, 2**16)).astype(np.float32)
    assert_faithful(output, reference(x.astype(np.float64), y), x=x, y=y)


def test_a_function_of_scalars_is_no_dearer_than_it_must_be():
    def compiled(expression, precision):
        return ws.compile(expression, "gfx942", out="i8", scalars=["s"], precision=precision)

    assert compiled("x + tanh(s)", "output").cycles <= compiled("x + tanh(s)", "fast").cycles
    assert compiled("x * tanh(s)", "output").run(x=1e12, s=1e-10) == 100
