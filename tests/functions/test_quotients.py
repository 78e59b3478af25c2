"""At `accurate`, `/` gives the bits of NumPy's division."""

import ml_dtypes
import numpy as np
import pytest

import wavesmith as ws
from wavesmith.judge.emulator.fragment import run_fragment
from wavesmith.judge.verify.fragments import verify_fragment

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SPECIALS = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 2.0**-126, 3.4028235e38, 1, -3])


def any_bits(rng, count):
    return rng.integers(0, 2**32, count, np.uint32).view(np.float32)


def near_ties(divisors):
    """Whole a and b of 24 bits, with a / b as near to the middle of two floats as any quotient comes."""
    pairs = []
    for b in divisors:
        for miss in (-3, -1, 1, 3):
            for shift in (24, 25):
                odd = miss * pow(b, -1, 2**shift) % 2**shift | 2**24
                pairs.append(((odd * b - miss) >> shift, b))
    return np.float32(pairs).T


def hard_pairs(count, seed=0):
    rng = np.random.default_rng(seed)
    a, b = near_ties([*range(2**24 - 199, 2**24, 2), *(rng.integers(2**23, 2**24, count // 8) | 1).tolist()])
    # Quotients that are ties between two subnormals, or nearly.
    divisors = rng.integers(1, 2 ** rng.integers(2, 25, count)).astype(np.float32)
    middles = (rng.integers(0, 2 ** rng.integers(1, 25, count)) + 0.5) * 2.0**-149
    tops = [a, -a * np.float32(2.0**-126), np.float32(middles * divisors * 2**30), np.repeat(SPECIALS, len(SPECIALS))]
    bottoms = [b, b, divisors * 2**30, np.tile(SPECIALS, len(SPECIALS))]
    return np.concatenate([*tops, any_bits(rng, count)]), np.concatenate([*bottoms, any_bits(rng, count)])


def assert_same_bits(got, want):
    wrong = (got.view(np.uint32) != want.view(np.uint32)) & ~(np.isnan(got) & np.isnan(want))
    assert not wrong.any(), (np.flatnonzero(wrong)[:5], got[wrong][:5], want[wrong][:5])


@pytest.mark.parametrize(("target", "push"), [("gfx803", 0), ("gfx942", 1), ("gfx950", -1), ("gfx1100", -1)])
def test_two_inputs(target, push):
    a, b = hard_pairs(20_000)
    code = ws.compile("a / b", target, precision="accurate", width=2)._code
    assert_same_bits(run_fragment(code, {"a": a, "b": b}, push={"rcp": push})[0], a / b)


@pytest.mark.parametrize("target", ["gfx908", "gfx942", "gfx1100"])
def test_four_temporaries_are_enough(target):
    a, b = hard_pairs(4000)
    compiled = ws.compile("a / b", target, precision="accurate", width=2, vgprs=4)
    assert "2.5 ULP" not in compiled.asm
    assert_same_bits(compiled.run(a=a, b=b), a / b)


@pytest.mark.parametrize("target", ["gfx900", "gfx942"])
def test_the_first_releases_budget_still_compiles_and_says_what_it_costs(target):
    with pytest.warns(match="`/` is within 2.5 ULP"):
        compiled = ws.compile("a / b", target, precision="accurate", width=2, vgprs=2)
    assert "assumes    `/` is within 2.5 ULP" in compiled.asm
    report = compiled.verify()
    assert report.ok
    assert "divide: 2.5 ULP" in report.bound
    strict = ws.compile("a / b", target, precision="accurate", width=2)._program
    assert verify_fragment(strict, compiled._fragment).misses


def test_a_rough_quotient_at_accurate_is_right_for_every_scalar():
    with pytest.warns(match="`/` is within 2.5 ULP"):
        compiled = ws.compile("x / s", "gfx942", scalars="s", precision="accurate", width=1, vgprs=2)
    assert compiled.run(x=2.0**-148, s=2.0**-149) == compiled.run(x=2.0**127, s=2.0**126) == 2


def test_a_macro_keeps_that_budget_too():
    with pytest.warns(match="`/` is within 2.5 ULP"):
        text = ws.export.emit("macro", "a / b", "gfx942", precision="accurate", width=2, vgprs=2)
    assert "// assumes: `/` is within 2.5 ULP" in text


@pytest.mark.parametrize("divisor", [3, -6, 30, 448, 2**20 - 2, 2**24 - 1, 0.1, -2.5, 0.25, 1e-40, 3e38, 0])
def test_a_constant_or_a_scalar(divisor):
    rng, b = np.random.default_rng(1), np.float32(divisor)
    middles = (rng.integers(0, 2 ** rng.integers(1, 26, 4000)) + 0.5) * 2.0**-149
    x = np.concatenate([SPECIALS, any_bits(rng, 8000), np.float32(middles * b), np.float32(-middles * 2.0**149 * b)])
    compiled = ws.compile(f"x / {divisor}, x / s, {divisor} / x", "gfx942", scalars="s", precision="accurate", width=2)
    for got, want in zip(compiled.run(x=x, s=b), (x / b, x / b, b / x), strict=True):
        assert_same_bits(got, want)


def test_a_quotient_that_is_a_tie_of_the_output_rounds_to_even():
    got = ws.compile("x / s", "gfx942", scalars="s", out="e4m3fn", precision="accurate").run(x=2800, s=7)
    assert got == np.float32(400).astype(ml_dtypes.float8_e4m3fn) == 384


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
@pytest.mark.parametrize(
    "formula", ["np.round(x / s) * s", "np.floor(x / s + 0.5)", "np.round(np.clip(x / s, -128, 127))", "np.rint(x / 7)"]
)
def test_fake_quantisation_breaks_ties_as_numpy_does_at_standard(formula, target):
    compiled = ws.compile(formula, target, scalars=["s"] * ("s" in formula), width=2)
    for s in np.float32([7, 41, 0.3]):
        x = np.arange(-300, 300, 0.5, np.float32) * s
        got = compiled.run(x=x, **dict.fromkeys(compiled.scalars, s))
        np.testing.assert_array_equal(got, eval(formula))


def test_a_whole_or_half_quotient_is_exact_in_f64():
    compiled = ws.compile("floor(x / y), round(x / s), ceil(x / 49)", "gfx942", scalars="s", compute="f64", width=1)
    x = np.arange(-300, 300, 0.5) * 49
    for got, step in zip(compiled.run(x=x, y=49, s=49), (np.floor, np.rint, np.ceil), strict=True):
        np.testing.assert_array_equal(got, step(x / 49))
    assert compiled.verify().ok
