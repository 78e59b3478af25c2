import subprocess
import sys

import numpy as np
import pytest
from ptx import model
from references import gelu

import wavesmith as ws
from wavesmith.api import fitting
from wavesmith.compiler.fit import choosing
from wavesmith.compiler.fit.parts import find_parts
from wavesmith.gpu import cuda
from wavesmith.language.graph import describe
from wavesmith.language.program import make_program
from wavesmith.targets import GFX942

SIZES = np.geomspace(1e-3, 3e38, 4000)
X = np.concatenate([np.linspace(-12, 12, 24001), SIZES, -SIZES]).astype(np.float32)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def error(compiled, exact, x=X):
    want = exact(x.astype(np.float64))
    return (np.abs(compiled.run(x=x) - want) / np.maximum(np.abs(want), 1)).max()


def slots(expression, precision, target="gfx942", **options):
    return ws.compile(expression, target, precision=precision, **options).slots


@pytest.mark.parametrize(
    ("expression", "exact"),
    [
        ("x * sigmoid(1.702 * x)", lambda x: x * sigmoid(1.702 * x)),
        ("x * tanh(log(1 + exp(x)))", lambda x: x * np.tanh(np.logaddexp(0, x))),
        ("x / sqrt(1 + x * x)", lambda x: x / np.sqrt(1 + x * x)),
        ("sigmoid(2 * x + 1)", lambda x: sigmoid(2 * x + 1)),
        ("log(1 + exp(x))", lambda x: np.logaddexp(0, x)),
        ("x - tanh(x)", lambda x: x - np.tanh(x)),
    ],
)
def test_a_users_own_function_is_within_tolerance_and_much_cheaper(expression, exact):
    fitted = ws.compile(expression, "gfx942", precision=1e-2)
    assert error(fitted, exact) <= 1e-2
    assert slots(expression, "fast") >= 1.8 * fitted.slots


def test_gelu_to_fp8():
    fitted = ws.compile("gelu(x)", "gfx942", out="fp8", precision=2e-3)
    assert fitted.slots <= 55
    assert fitted.verify().ok


def test_a_long_tail_takes_a_ratio():
    fitted = ws.compile("x / (1 + abs(x))", "gfx942", precision=1e-2)
    assert "v_rcp" in fitted.asm and fitted.slots < slots("x / (1 + abs(x))", "fast")
    assert error(fitted, lambda x: x / (1 + np.abs(x))) <= 1e-2


def test_each_part_of_a_larger_expression_is_fitted():
    fitted = ws.compile("gelu(x * s + b) * sigmoid(y)", "gfx942", scalars=["s"], out="bf16", precision=1e-2)
    assert "v_exp" not in fitted.asm
    assert fitted.verify().ok


def test_parts_are_the_largest_functions_of_one_value():
    program = make_program("t = x * s; t * tanh(exp(t)) + 2 * relu(y) + exp(s), sigmoid(y)", GFX942, scalars=["s"])
    parts = find_parts(program.roots)
    assert [(describe(part, 1), describe(variable)) for part, variable in parts.items()] == [
        ("mul(mul(…), tanh(…))", "mul(x, s)"),
        ("sigmoid(y)", "y"),
    ]


def test_calls_are_fitted_where_the_whole_cannot_be():
    fitted = ws.compile("gelu(x) ** 2", "gfx942", precision=1e-2)
    assert "v_exp" not in fitted.asm
    assert error(fitted, lambda x: gelu(x) ** 2, X[np.abs(X) < 1e18]) <= 1e-2


def test_a_narrow_spike_is_not_smoothed_away():
    fitted = ws.compile("exp(-1e7 * (x - 5.003) ** 2)", "gfx942", precision=1e-2)
    assert error(fitted, lambda x: np.exp(-1e7 * (x - 5.003) ** 2), np.linspace(5, 5.006, 999, dtype="f4")) <= 1e-2


def test_a_pack_still_saturates_and_keeps_nan():
    fitted = ws.compile("x * sigmoid(1.702 * x)", "gfx942", out="fp8", precision=1e-2)
    np.testing.assert_array_equal(fitted.run(x=[1e30, -1e30, np.nan]).astype(float), [240, 0, np.nan])


@pytest.mark.parametrize(("expression", "tolerance"), [("exp(x)", 1e-2), ("sigmoid(x)", 1e-6), ("relu(x)", 0.1)])
def test_fast_is_used_where_no_fit_is_cheaper(expression, tolerance):
    fitted, fast = (ws.compile(expression, "gfx942", precision=each) for each in (tolerance, "fast"))
    assert fitted.body == fast.body


@pytest.mark.parametrize(
    ("expression", "target", "options", "instruction"),
    [
        ("tanh(x)", "gfx1250", {"precision": 1e-3}, "v_tanh_f32"),
        ("mish(x)", "gfx906", {"precision": 1e-2}, "v_pk_fma_f16"),
        ("gelu(x)", "gfx90a", {"precision": 1e-2, "compute": "f16"}, "v_pk_fma_f16"),
    ],
)
def test_cheaper_hardware_is_used_where_the_bound_allows(expression, target, options, instruction):
    fitted = ws.compile(expression, target, **options)
    assert instruction in fitted.asm
    assert fitted.verify().ok


def test_ptx_gelu_is_one_transcendental(monkeypatch):
    monkeypatch.setattr(cuda, "run", model.run)
    fitted = ws.compile("gelu(x)", "sm_90", precision=2e-3)
    assert "tanh.approx" in fitted.asm and "ex2" not in fitted.asm and "rcp" not in fitted.asm
    assert error(fitted, gelu, X[::8]) <= 2e-3


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_a_wrong_fit_is_not_returned(monkeypatch, target):
    find_fits = choosing.find_fits
    monkeypatch.setattr(choosing, "find_fits", lambda *args: [fit * 1.03 for fit in find_fits(*args)])
    program = make_program("sigmoid(x)", GFX942, precision=0.0123)
    assert fitting.fit_program(program, ws.compile("x", target)._target, 8) is program


@pytest.mark.usefixtures("llvm")
def test_equal_requests_give_equal_bytes_in_another_process():
    script = "import wavesmith as ws; print(ws.compile('gelu(x)', 'gfx942', precision=1e-2).asm, end='')"
    other = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert other == ws.compile("gelu(x)", "gfx942", precision=1e-2).asm


@pytest.mark.parametrize("tolerance", [-1e-2, 0, float("nan"), 1e-9])
def test_an_impossible_tolerance_names_the_best(tolerance):
    with pytest.raises(ws.Error, match="best available"):
        ws.compile("gelu(x)", "gfx942", precision=tolerance)
