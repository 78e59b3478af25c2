"""The float64 side of each definition: its reference, its limits and its enclosure."""

import math
from itertools import product
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
from functions.exact_functions import EXACT, real

from wavesmith.language.functions import FUNCTIONS, public_functions

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
POINTS = (-9.25, -5.5, -3.25, -1.5, -0.4375, -1e-9, 1e-9, 0.0625, 0.875, 2.5, 7.75, 31.0)
OTHERS = (-3.0, 0.25, 2.0)
INF = math.inf


@pytest.mark.parametrize("name", FUNCTIONS)
def test_reference_matches_mpmath(name):
    function = FUNCTIONS[name]
    cases = list(product(POINTS, *[OTHERS] * (len(function.parameters) - 1)))
    want = [real(EXACT[name](*map(mp.mpf, case))) for case in cases]
    np.testing.assert_allclose(function.reference(*np.array(cases).T), want, rtol=1e-13, atol=0)


@pytest.mark.parametrize(
    ("names", "below", "above"),
    [
        ("exp exp2 softplus silu mish hardswish gelu gelu_erf relu", 0, INF),
        ("sigmoid hardsigmoid dsilu dgelu dgelu_erf", 0, 1),
        ("log log1p log2 sqrt", math.nan, INF),
        ("sin cos", math.nan, math.nan),
        ("floor ceil round", -INF, INF),
        ("relu6", 0, 6),
        ("rsqrt", math.nan, 0),
        ("dsigmoid", 0, 0),
        ("tanh erf sign", -1, 1),
        ("elu expm1", -1, INF),
    ],
)
def test_reference_gives_the_limits_and_keeps_nan(names, below, above):
    for name in names.split():
        got = FUNCTIONS[name].reference(np.array([-INF, INF, math.nan]))
        np.testing.assert_array_equal(got, [below, above, math.nan], err_msg=name)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_enclosure_holds_every_value_in_its_box(name):
    function, rng = FUNCTIONS[name], np.random.default_rng(0)
    marks = np.array([-INF, -40, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 40, INF])

    def draw(count):
        return np.where(rng.random(count) < 0.5, rng.choice(marks, count), rng.normal(0, 2, count))

    boxes = [tuple(np.sort([draw(2000), draw(2000)], axis=0)) for _ in function.parameters]
    least, greatest = function.enclose(*boxes)
    for _ in range(60):
        inside = [np.clip(draw(2000), *box) for box in boxes]
        value = function.reference(*inside)
        slack = np.where(np.isfinite(value), 1e-12 * np.abs(value), 0)
        held = np.isnan(value) | ((least <= value + slack) & (value - slack <= greatest))
        assert held.all(), [
            (low[~held][0], at[~held][0], high[~held][0]) for (low, high), at in zip(boxes, inside, strict=True)
        ]


@pytest.mark.parametrize("name", [name for name, function in FUNCTIONS.items() if len(function.parameters) == 1])
def test_enclosure_is_tight(name):
    function = FUNCTIONS[name]
    low = 0.01 if np.isnan(function.reference(np.array([-4.0]))) else -4.0
    values = function.reference(np.linspace(low, 4, 8001))
    got = function.enclose((np.array([low]), np.array([4.0])))
    np.testing.assert_allclose(np.ravel(got), [values.min(), values.max()], atol=1e-6)


@pytest.mark.parametrize("name", public_functions())
def test_manual_has_the_line_and_the_bound(name):
    function = FUNCTIONS[name]
    manual = (Path(__file__).parents[2] / "docs" / "functions.md").read_text("utf-8").replace("\\|", "|")
    assert f"| `{function.signature}` | {function.summary} | {function.bound.text} |" in manual
    rows = (Path(__file__).parents[2] / "docs" / "numerics.md").read_text("utf-8").replace("\\|", "|").splitlines()
    if function.relative:
        assert any(f"`{name}`" in row and row.endswith(f"| {function.relative.text} |") for row in rows)
