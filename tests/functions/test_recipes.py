"""Each function's emulated code keeps its bound, with every transcendental pushed either way."""

import math

import numpy as np
import pytest
from chips import every_target

import wavesmith as ws
from wavesmith.judge.verify import verify_fragment
from wavesmith.judge.verify.samples import Effort
from wavesmith.language.functions import FUNCTIONS, public_functions
from wavesmith.targets import AMD_TARGETS

BRIEF = Effort(random=512, per_exponent=1, whole_16_bit_rounds=1)
SMOOTH = [f"{name}(x)" for name in public_functions() if len(FUNCTIONS[name].parameters) == 1]
SMOOTH += ["elu(x)", "elu(x, 7.5)", "swish(x, 1.702)", "swish(x, -0.125)", "1 / x", "x ** 2.5", "x ** 21", "x ** -3"]
SMOOTH += [f"grad({name}(x), x)" for name in ("sigmoid", "silu", "gelu_erf")]
WITH_SCALARS = ["swish(x, s)", "elu(x, s)", "leaky_relu(x, s)", "x ** s", "x / s"]
WITH_TWO_INPUTS = ["x / y", "x ** y", "swish(x, y)", "y / (1 + x * x)"]
SETTINGS = {
    "fast": {"precision": "fast"},
    "standard to f16": {"out": "f16"},
    "accurate": {"precision": "accurate"},
    "all of f16": {"compute": "f16"},
}


def verified(expression, target, **options):
    compiled = ws.compile(expression, target, width=2, **options)
    return verify_fragment(compiled._program, compiled._code, BRIEF)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("expression", SMOOTH + WITH_SCALARS + WITH_TWO_INPUTS)
def test_bound_holds(expression, setting):
    target = AMD_TARGETS[(len(expression) + len(setting)) % len(AMD_TARGETS)].name
    report = verified(expression, target, scalars=["s"] * (expression in WITH_SCALARS), **SETTINGS[setting])
    assert report.ok, str(report)
    assert setting != "all of f16" or report.tested >= 2**16


@pytest.mark.parametrize("expression", ["x / y", "x / 3", "x ** -2", "hardswish(x)", "hardsigmoid(x)"])
def test_f64(expression):
    report = verified(expression, "gfx90a", compute="f64")
    assert report.ok, str(report)


@every_target
def test_faults_that_others_have_shipped(target):
    """Overflow inside a formula, inf times 0, cancellation, a swallowed NaN and a negative base."""
    cases = {
        "tanh(x)": {50: 1},
        "gelu(x)": {10.5: 10.5, 2e38: 2e38, -math.inf: 0},
        "softplus(x)": {89: 89},
        "dgelu(x)": {1e13: 1, 12.96: 1},
        "silu(x)": {-math.inf: 0},
        "relu(x)": {math.nan: math.nan},
        "clamp(x, -1, 1)": {math.nan: math.nan},
        "x ** 2": {-2: 4},
    }
    inputs = [x for pairs in cases.values() for x in pairs]
    results = ws.compile(", ".join(cases), target, width=1).run(x=inputs)
    for result, pairs in zip(results, cases.values(), strict=True):
        np.testing.assert_allclose([result[inputs.index(x)] for x in pairs], list(pairs.values()), rtol=6 * 2**-24)

    gelu, softplus, tanh = ws.compile("gelu(x), softplus(x), tanh(x)", target, compute="f16", width=2).run(
        x=[32768, 12, 1]
    )
    np.testing.assert_allclose([gelu[0], softplus[1], tanh[2]], [32768, 12, 0.7617], rtol=6 * 2**-11)

    for options, rtol in (({"out": "bf16"}, 2**-7), ({"precision": "accurate"}, 2**-20)):
        tanh, softplus = ws.compile("tanh(x), softplus(x)", target, width=1, **options).run(x=[1e-8, -17])
        np.testing.assert_allclose([float(tanh[0]), float(softplus[1])], [1e-8, math.log1p(math.exp(-17))], rtol=rtol)


def test_division_at_the_ends_of_the_range():
    a, b = np.float32([[1e-44, 3e38, 1e-3, 1, 0, 5], [1e-45, 2e38, 1e-41, 0, 1e-45, np.inf]])
    got = ws.compile("a / b", "gfx942", precision="fast").run(a=a, b=b)
    np.testing.assert_allclose(got, [7, 1.5, float(a[2]) / float(b[2]), np.inf, 0, 0], rtol=5 * 2**-24)


def test_powers_of_negative_numbers_and_zero():
    x, y = [-2, -2, -2, 0, 0, -0.0, 1], [3, -2, 0.5, 0, -1, -3, math.inf]
    got = ws.compile("x ** y", "gfx1100").run(x=x, y=y)
    np.testing.assert_allclose(got, [-8, 0.25, math.nan, 1, math.inf, -math.inf, 1], rtol=1e-6)


def test_integer_powers_wrap():
    got = ws.compile("x ** 21", "gfx942", compute="i32").run(x=[-3, 2])
    assert got.tolist() == [((-3) ** 21 + 2**31) % 2**32 - 2**31, 2**21]


@pytest.mark.parametrize(
    ("expression", "compute", "message"),
    [
        ("x / 2", "i32", "no `/`"),
        ("x ** -1", "i32", "exponent must be"),
        ("x ** 0.3", "f64", "exponent must be"),
        ("gelu(x)", "i32", "compute='f32'"),
        ("grad(x * x, x)", "i32", "no derivatives"),
    ],
)
def test_refusals_name_what_would_work(expression, compute, message):
    with pytest.raises(ws.Error, match=message):
        ws.compile(expression, "gfx942", compute=compute)
