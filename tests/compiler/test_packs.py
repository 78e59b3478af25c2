"""Packs and unpacks against ml_dtypes, and the faults in them that other libraries have shipped."""

import numpy as np
import pytest
from chips import every_target
from references import every_value

import wavesmith as ws
from wavesmith.formats import BF16, FORMATS

FP8 = ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"]


def edges(name):
    """Every value of the format and every tie, with the f32 on each side of it, and what lies past the limits."""
    with np.errstate(invalid="ignore"):
        values = every_value(FORMATS[name]).astype(np.float64)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    values = np.append(values, 2 * values[-1] - values[-2])
    with np.errstate(over="ignore"):
        points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [1e30, 1e-42]]).astype(np.float32)
        points = np.concatenate([points, np.nextafter(points, np.float32(0)), np.nextafter(points, np.float32(np.inf))])
    points = points[np.isfinite(points)]
    return np.concatenate([points, -points])


def bits(array):
    return array.view(f"u{array.itemsize}")


@every_target
@pytest.mark.parametrize("out", ["f16", "bf16", *FP8])
def test_float_packs_equal_ml_dtypes_at_every_tie_and_limit(target, out):
    fmt, xs = FORMATS[out], edges(out)
    with np.errstate(over="ignore"):
        want = (np.clip(xs, fmt.min, fmt.max) if fmt.is_fp8 else xs).astype(fmt.dtype)
    specials = np.array([0x7F800001, 0xFFFFFFFF, 0x7FC00000, 0x7FFFFFFF, 0x7F800000, 0xFF800000], np.uint32)
    compiled = ws.compile("x", target, out=out)
    np.testing.assert_array_equal(bits(compiled.run(x=xs)), bits(want))
    with np.errstate(invalid="ignore"):
        got = compiled.run(x=specials.view(np.float32)).astype(np.float32)
    assert np.isnan(got[:4]).all()
    assert not np.isfinite(got[4:]).any() if fmt.is_fp8 else got[4:].tolist() == [np.inf, -np.inf]


@pytest.mark.parametrize("target", ["gfx803", "gfx942", "gfx1100", "gfx1200"])
def test_a_pack_after_an_activation_is_the_pack_of_its_f32_result(target):
    xs = np.concatenate([edges("bf16")[::7], np.random.default_rng(0).normal(0, 4, 20_000).astype(np.float32)])
    wide = ws.compile("gelu(x)", target, precision="fast").run(x=xs)
    narrow = ws.compile("gelu(x)", target, precision="fast", out="bf16").run(x=xs)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(bits(narrow), bits(wide.astype(narrow.dtype)))


@every_target
@pytest.mark.parametrize("source", ["f16", "bf16", "i8", "u8", *FP8])
def test_every_code_of_an_input_format_unpacks(target, source):
    codes = every_value(FORMATS[source])
    got = ws.compile("x", target, formats={"x": source}, width=7).run(x=codes)
    with np.errstate(invalid="ignore"):
        want = codes.astype(np.float32)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got)[want == 0], np.signbit(want)[want == 0])


@every_target
@pytest.mark.parametrize(
    ("expression", "options", "xs", "want"),
    [
        ("x", {"out": "bf16"}, [1.005859375, 1.00390625, 1.01171875], [1.0078125, 1, 1.015625]),
        ("x", {"out": "e4m3fn", "width": 1}, [465, 1000, -1e30, 300], [448, 448, -448, 288]),
        ("x", {"out": "e4m3fnuz", "width": 3}, [300, -0.0, -1e-6], [240, 0, 0]),
        ("x * 2", {"out": "e4m3fn", "width": 5}, [300], [448]),
        ("x", {"out": "i8"}, [127.6, -300, 0.5, 2.5, 0.9, np.nan, np.inf], [127, -128, 0, 2, 1, 0, 127]),
        ("x", {"out": "u8"}, [255.5, -3, 1.5, 4e9, np.nan], [255, 0, 2, 255, 0]),
        ("x", {"out": "i32"}, [3e9, -3e9, -2.5, np.nan], [2**31 - 1, -(2**31), -2, 0]),
        ("abs(x)", {"out": "i8", "compute": "i32"}, [-(2**31), -5], [127, 5]),
        ("x", {"out": "i8", "compute": "i32", "saturate": "upper"}, [300, -300], [127, -44]),
        ("x", {"out": "i8", "compute": "i32", "saturate": "lower"}, [300, -300], [44, -128]),
        ("x", {"out": "u8", "compute": "i32", "saturate": "none"}, [300, -1], [44, 255]),
        # By way of f32 these would round twice, and come out a step lower.
        ("x", {"out": "f16", "compute": "f64"}, [1 + 2**-11 + 2**-40], [1 + 2**-10]),
        ("x", {"out": "bf16", "compute": "i32"}, [2**30 + 2**22 + 1], [2**30 + 2**23]),
    ],
)
def test_known_faults(target, expression, options, xs, want):
    assert ws.compile(expression, target, **options).run(x=xs).astype(np.float64).tolist() == want


@every_target
def test_tails(target):
    xs = np.arange(1, 16, dtype=np.float32)
    for out, widths in {"fp8": (1, 2, 3, 5), "i8": (1, 2, 3, 5), "f16": (3,), "bf16": (3,)}.items():
        for width in widths:
            assert ws.compile("x", target, out=out, width=width).run(x=xs).tolist() == xs.tolist(), (out, width)


@pytest.mark.parametrize(
    ("target", "options", "opcode"),
    [
        ("gfx950", {"out": "f16"}, "v_cvt_pk_f16_f32"),
        ("gfx950", {"out": "bf16"}, "v_cvt_pk_bf16_f32"),
        ("gfx942", {"out": "bf16"}, "v_div_fixup_f32"),
        ("gfx906", {"out": "bf16", "rounding": "away"}, "v_div_fixup_f32"),
        ("gfx942", {"out": "fp8"}, "v_cvt_pk_fp8_f32"),
        ("gfx1250", {"out": "fp8"}, "v_cvt_scalef32_pk8_fp8_f32"),
        ("gfx950", {"out": "i8", "compute": "i32"}, "v_ashr_pk_i8_i32"),
        ("gfx942", {"out": "fp8", "rounding": "stochastic"}, "v_cvt_sr_fp8_f32"),
        ("gfx950", {"out": "bf16", "rounding": "stochastic"}, "v_prng_b32"),
    ],
)
def test_the_chips_best_instruction_is_used(target, options, opcode):
    assert opcode in ws.compile("x", target, **options).body


@pytest.mark.parametrize("target", ["gfx1200", "gfx1250"])
def test_fp8_converts_get_no_modifier_where_the_guides_forbid_it(target):
    compiled = ws.compile("-tanh(x)", target, out="fp8", width=2)
    (convert,) = (line for line in compiled.body.splitlines() if line.startswith("v_cvt_pk_fp8"))
    assert "-v" not in convert
    assert compiled.run(x=[9, -9]).tolist() == [-1, 1]


def test_bf16_abs_works_on_the_packed_bits():
    compiled = ws.compile("abs(x)", "gfx942", compute="bf16")
    assert compiled.slots == 4
    np.testing.assert_array_equal(bits(compiled.run(x=every_value(BF16))), bits(every_value(BF16)) & 0x7FFF)


@every_target
@pytest.mark.parametrize("out", ["e4m3fn", "e4m3fnuz", "bf16"])
def test_stochastic_rounding(target, out):
    compiled = ws.compile("x", target, out=out, rounding="stochastic")
    step = 2.0 ** -FORMATS[out].mantissa_bits

    def rounded(value, seed):
        return compiled.run(x=np.full(65_536, value, np.float32), seed=seed).astype(np.float64)

    first = rounded(1 + step / 4, 7)
    assert set(first) == {1, 1 + step}
    assert abs(first.mean() - (1 + step / 4)) < step / 125
    np.testing.assert_array_equal(first, rounded(1 + step / 4, 7))
    # Within a lane, between lanes and between seeds, one draw says nothing of another.
    draws = np.hstack([first.reshape(-1, 16), rounded(1 + step / 4, 8).reshape(-1, 16)])
    assert np.abs(np.corrcoef(draws.T) - np.eye(32)).max() < 0.075
    assert set(rounded(2 - step / 2, 0)) == {2 - step, 2}  # a carry into the next exponent
    nans = np.tile(np.array([0x7F800001, 0xFFFFFFFF, 0x7FFFFFFF], np.uint32), 999).view(np.float32)
    with np.errstate(invalid="ignore"):
        assert np.isnan(compiled.run(x=nans).astype(np.float32)).all()


@pytest.mark.parametrize("target", ["gfx906", "gfx1030", "gfx1100", "gfx1200", "gfx1250"])
def test_an_f16_input_meets_an_f32_constant(target):
    compiled = ws.compile("x * y + 0.3", target, formats={"x": "f16"}, width=2)
    assert "v_fma_mix_f32" in compiled.body
    assert compiled.run(x=[0, 2], y=[1, 0]).tolist() == [np.float32(0.3)] * 2
