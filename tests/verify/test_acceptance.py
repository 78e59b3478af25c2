"""The judge accepts what the numerics allow and nothing else. NumPy stands in for the device."""

import ml_dtypes
import numpy as np
import pytest
from references import every_value

from wavesmith.formats import BF16, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, F16
from wavesmith.judge.verify import verify_device
from wavesmith.judge.verify.rounding import nearest, to_grid
from wavesmith.judge.verify.samples import QUICK
from wavesmith.language.program import make_program
from wavesmith.targets import GFX942

f16, f32, f64, bf16 = np.float16, np.float32, np.float64, ml_dtypes.bfloat16


def judged(expression, model, **options):
    program = make_program(expression, GFX942, **options)

    def run(values, seed):
        return (np.asarray(model(**values)).astype(program.outputs[0].fmt.dtype),)

    return verify_device(program, run, "NumPy", effort=QUICK)


def up(x):
    return np.nextafter(x, np.array(np.inf, x.dtype))


def fma(a, b, c):
    return (np.asarray(a, f64) * b + c).astype(f32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x.astype(f64)))


def power(x, y):
    return np.where((x < 0) & (y != np.floor(y)), np.nan, (x.astype(f64) * 1) ** (y.astype(f64) * 1))


def saturated(x, limit):
    return np.where(np.isinf(x), np.nan, np.clip(x, -limit, limit))


def to_integer(x, low, high):
    return np.clip(np.rint(np.nan_to_num(x.astype(f64))), low, high).astype(np.int64)


@pytest.mark.parametrize("fmt", [F16, BF16, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ])
def test_rounding_matches_ml_dtypes_at_every_tie(fmt):
    with np.errstate(all="ignore"):
        values = every_value(fmt).astype(f64)
        values = np.unique(values[np.isfinite(values)])
        ties = ((values[1:] + values[:-1]) / 2).astype(f32)
        x = np.concatenate([ties, up(ties), -up(-ties)])
        np.testing.assert_array_equal(to_grid(x.astype(f64), fmt), x.astype(fmt.dtype).astype(f64))
        assert nearest(np.array([fmt.max * 2]), fmt)[0] == np.inf


SCALAR = {"scalars": ["a"]}
FAST = {"precision": "fast"}

RIGHT = {
    "product": ("x * y", lambda x, y: x * y, {}),
    "unfused": ("x * y + z", lambda x, y, z: x * y + z, {}),
    "fused": ("x * y - z", lambda x, y, z: fma(x, y, -z), {}),
    "f16": ("x * y + z", lambda x, y, z: x * y + z, {"compute": "f16"}),
    "f64": ("x * y + z", lambda x, y, z: x * y + z, {"compute": "f64"}),
    "rounded constant": ("x * 0.1", lambda x: x * f32(0.1), {}),
    "rounded limit": ("1 if x > 0.1 else 0", lambda x: x > f32(0.1), {}),
    "source order": ("x * 1.1 * 0.3", lambda x: x * f32(1.1) * f32(0.3), {}),
    "folded factors": ("x * 1.1 * 0.3", lambda x: x * f32(0.33), {}),
    "distributed": ("(x + 0.7) * a", lambda x, a: fma(x, a, f32(0.7) * a), SCALAR | FAST),
    "distributed, with nothing to cancel": ("(x * x + 3) * 0.1", lambda x: fma(x * x, f32(0.1), f32(0.3)), {}),
    "folded into a function": (
        "sigmoid(a * x + 3)",
        lambda x, a: 1 / (1 + np.exp2(fma(x, a * f32(-np.log2(np.e)), f32(-3 * np.log2(np.e))))),
        SCALAR | FAST,
    ),
    "a small result, magnified 30 times": ("30 * tanh(x)", lambda x: 30 * (np.tanh(x.astype(f64)) + 1e-7), {}),
    "a small result, magnified at run time": ("y * sigmoid(x)", lambda y, x: y * (sigmoid(x) + 1e-7), {}),
    "a small result, magnified at fast": ("1 / sigmoid(x)", lambda x: 1 / (sigmoid(x) - 1e-7), FAST),
    "one scalar gathered thrice": ("x * a * a * a", lambda x, a: x * (a * a * a), SCALAR | FAST),
    "an inverted scalar": ("x / a", lambda x, a: x * (1 / a), SCALAR),
    "a quotient at accurate": ("x / y", lambda x, y: x / y, {"precision": "accurate"}),
    "a power of a rounded exponent": ("x ** (y - 1)", lambda x, y: power(x, y - 1), {}),
    "either zero from relu": ("relu(x)", lambda x: np.where(x < 0, -0.0, x), {}),
    "NaN lost at fast": ("relu(x)", lambda x: np.fmax(x, 0), FAST),
    "fp8": ("x", lambda x: saturated(x, 448), {"out": "e4m3fn"}),
    "inf saturated at fast": ("x", lambda x: np.clip(x, -240, 240), {"out": "fp8", **FAST}),
    "i8": ("x", lambda x: to_integer(x, -128, 127), {"out": "i8"}),
    "low byte": ("x", lambda x: to_integer(x, -(2**31), 127), {"out": "i8", "saturate": "upper"}),
    "i32 wraps": ("leaky_relu(x, a) * 3", lambda x, a: np.where(x > 0, x, a * x) * 3, {"compute": "i32", **SCALAR}),
    "abs saturates": ("abs(x)", lambda x: np.minimum(abs(x.astype(f64)), 127), {"compute": "i32", "out": "i8"}),
    "small results to f32": ("sigmoid(x)", lambda x: sigmoid(x) + 1e-7, {}),
    "1 ULP of bf16": ("sigmoid(x)", sigmoid, {"out": "bf16"}),
    "tolerance": ("3 * sigmoid(x)", lambda x: 3 * sigmoid(x) + 9e-4, {"precision": 1e-3}),
    "tolerance of a part": ("sigmoid(x) * y", lambda x, y: (sigmoid(x) + 9e-4) * y, {"precision": 1e-3}),
}

WRONG = {
    "product 1 ULP off": ("x * y", lambda x, y: up(x * y), {}),
    "fma 2 ULP off": ("x * y + z", lambda x, y, z: up(up(fma(x, y, z))), {}),
    "f64 4 ULP off": ("x * y + z", lambda x, y, z: up(up(up(up(x * y + z)))), {"compute": "f64"}),
    "sum in another order": ("x + y + z", lambda x, y, z: x + (y + z), {}),
    "nothing to fold": ("x * a + 0.5", lambda x, a: fma(x, up(a), 0.5), SCALAR),
    "folded factor 4 ULP off": ("x * 1.1 * 0.3", lambda x: x * f32(0.33 * (1 + 2**-21)), {}),
    "distributed": ("(x + 0.7) * a", lambda x, a: fma(x, a, f32(0.7) * a), SCALAR),
    "folded at accurate": ("x * 1.1 * 0.3", lambda x: x * f32(0.33), {"precision": "accurate"}),
    "a small result, magnified 100 times": ("100 * tanh(x)", lambda x: 100 * (np.tanh(x.astype(f64)) + 1e-7), {}),
    "a small result under a divisor": ("sigmoid(x) / y", lambda x, y: (sigmoid(x) + 1e-7) / y, {}),
    "an inverted sum of scalars": ("x / (a * a)", lambda x, a: x * (1 / (a * a)), SCALAR),
    "an inverse at accurate": ("x / 7", lambda x: x * f32(1 / 7), {"precision": "accurate"}),
    "subnormals flushed": ("x * y", lambda x, y: np.where(abs(x * y) < 2.0**-126, x * y * 0, x * y), {}),
    "wrong side of a kink": ("x if x > a else 0", lambda x, a: np.where(x >= a, x, 0), SCALAR),
    "crossed limits": ("clamp(x, a, 1)", lambda x, a: np.clip(x, a, 1), SCALAR),
    "NaN swallowed": ("relu(x)", lambda x: np.fmax(x, 0), {}),
    "NaN lost beside a function": ("relu(x) + y", lambda x, y: np.fmax(x, 0) + np.fmax(y, -np.inf), FAST),
    "-0 lost": ("x", lambda x: x + f32(0), {"out": "f16"}),
    "truncation": ("x", lambda x: (x.view(np.uint32) >> 16).astype(np.uint16).view(bf16), {"out": "bf16"}),
    "ties away": ("x", lambda x: (x.view(np.uint32) | (np.isfinite(x) & (x != 0))).view(f32), {"out": "bf16"}),
    "rounded twice": ("x", lambda x: x.astype(f32), {"compute": "f64", "out": "f16"}),
    "no saturation": ("x", lambda x: x, {"out": "e4m3fn"}),
    "inf saturated": ("x", lambda x: np.clip(x, -240, 240), {"out": "fp8"}),
    "clamp before scale": ("x * 2", lambda x: saturated(x, 448) * 2, {"out": "e4m3fn"}),
    "i8 truncates": ("x", lambda x: to_integer(np.trunc(x), -128, 127), {"out": "i8"}),
    "i8 of NaN": ("x", lambda x: to_integer(np.fmax(x, -128), -128, 127), {"out": "i8"}),
    "saturated though off": ("x", lambda x: to_integer(x, -128, 127), {"out": "i8", "saturate": "upper"}),
    "abs wraps": ("abs(x)", lambda x: np.clip(abs(x), -128, 127), {"compute": "i32", "out": "i8"}),
    "7u": ("sigmoid(x)", lambda x: sigmoid(x) + 7 * 2.0**-24, {}),
    "overflow inside": ("sigmoid(x)", lambda x: np.exp(x) / (1 + np.exp(x)), FAST),
    "small results to bf16": ("sigmoid(x)", lambda x: sigmoid(x) + 1e-7, {"out": "bf16"}),
    "small results at accurate": ("sigmoid(x)", lambda x: sigmoid(x) + 1e-7, {"precision": "accurate"}),
    "tolerance of the whole": ("3 * sigmoid(x)", lambda x: 3 * (sigmoid(x) + 9e-4), {"precision": 1e-3}),
    "tolerance beside a part": ("sigmoid(x) + y * 2", lambda x, y: sigmoid(x) + y * 2.001, {"precision": 1e-3}),
    "one f16 input of 65,536": ("relu(x)", lambda x: np.maximum(x, (x == f16(-77.3)) * 1), {"compute": "f16"}),
}


@pytest.mark.parametrize(("expression", "model", "options"), RIGHT.values(), ids=RIGHT)
def test_right_code_passes(expression, model, options):
    report = judged(expression, model, **options)
    assert report.ok, report
    assert report.error_over_bound <= 1


@pytest.mark.parametrize(("expression", "model", "options"), WRONG.values(), ids=WRONG)
def test_wrong_code_fails(expression, model, options):
    report = judged(expression, model, **options)
    assert report.misses
    assert report.error_over_bound > 1
    assert str(report).startswith("FAILED (NumPy)")


def test_the_worst_case_is_shown_with_got_and_want():
    report = judged("sigmoid(x)", lambda x: sigmoid(x) + (x == 3) * 12 * 2.0**-24)
    assert (report.worst.inputs, report.worst.bits) == ({"x": 3.0}, {"x": "0x40400000"})
    assert report.worst.want == f32(1 / (1 + np.exp(-3)))
    assert report.worst.got == pytest.approx(report.worst.want + 12 * 2.0**-24, abs=1e-12)
    assert report.error_over_bound == pytest.approx(2, abs=0.1)


def test_fast_lists_what_nan_and_inf_give():
    report = judged("relu(x)", lambda x: np.fmax(x, 0), **FAST)
    assert [each.got for each in report.specials] == [0, np.inf, 0]
    assert "x = nan gives 0 (standard gives nan)" in str(report)


def stochastic(draw):
    """Findings for a bf16 pack that adds 16 bits from `draw(bits, seed)`."""

    def run(values, seed):
        bits = values["x"].view(np.uint32)
        rounded = (bits + (draw(bits, seed) & 0xFFFF)).astype(np.uint32) & 0xFFFF0000
        return (np.where(np.isnan(values["x"]), np.nan, rounded.view(f32)).astype(bf16),)

    program = make_program("x", GFX942, out="bf16", rounding="stochastic")
    report = verify_device(program, run, "NumPy", effort=QUICK)
    assert not report.misses, report
    return " ".join(finding.message for finding in report.findings)


def fair(bits, seed):
    return np.random.default_rng(seed).integers(0, 2**16, len(bits))


def test_fair_stochastic_rounding_passes():
    assert stochastic(fair) == ""


@pytest.mark.parametrize(
    ("draw", "complaint"),
    [
        (lambda bits, seed: fair(bits, seed) * 7 // 8, "biased"),
        (lambda bits, seed: (bits * 0x9E3779B1 + seed) >> 16, "biased"),
        (lambda bits, seed: fair(bits, seed)[np.arange(len(bits)) // 2], "1 place(s) apart"),
        (lambda bits, seed: fair(bits, 0), "seeds 0 and 1"),
        (lambda bits, seed: fair(bits, None), "two runs with one seed differ"),
    ],
)
def test_unfair_stochastic_rounding_is_found(draw, complaint):
    assert complaint in stochastic(draw)
