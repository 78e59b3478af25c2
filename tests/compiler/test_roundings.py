"""The two cheaper bf16 roundings, against exact fractions."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from chips import every_target

import wavesmith as ws
from wavesmith.formats import BF16
from wavesmith.judge.verify import verify_fragment
from wavesmith.judge.verify.samples import QUICK

both_roundings = pytest.mark.parametrize("rounding", ["away", "zero"])
HIGH_HALVES = [0, 1, 2, 0x7F, 0x80, 0x81, 0xFF, 0x3F7F, 0x3F80, 0x3F81, 0x4B00, 0x7F00, 0x7F7E, 0x7F7F, 0x7F80, 0x7FFF]
LOW_HALVES = [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
EDGES = np.array(
    [sign | high << 16 | low for sign in (0, 1 << 31) for high in HIGH_HALVES for low in LOW_HALVES], np.uint32
).view(np.float32)


def rounded(value, rounding):
    if not math.isfinite(value):
        return value
    step = Fraction(2) ** max(math.frexp(value)[1] - 8, -133)
    size = math.floor(abs(Fraction(value)) / step + Fraction(rounding == "away", 2)) * step
    if size > BF16.max:
        size = math.inf if rounding == "away" else BF16.max
    return math.copysign(size, value)


def assert_rounded(got, values, rounding):
    with np.errstate(invalid="ignore"):
        got, want = got.astype(np.float64), np.array([rounded(value, rounding) for value in values.tolist()])
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@both_roundings
@every_target
def test_ties_limits_and_nans(target, rounding):
    assert_rounded(ws.compile("x", target, out="bf16", rounding=rounding).run(x=EDGES), EDGES, rounding)
    product = ws.compile("x * y", target, out="bf16", rounding=rounding)
    assert_rounded(product.run(x=EDGES, y=1), EDGES, rounding)


@both_roundings
def test_f64_is_rounded_once(rounding):
    values = np.array([1 + 2**-8 - 2**-40, 1 + 2**-8, 1 + 2**-7 - 2**-40, -1e300, 1e-300, 2.0**-134, np.nan])
    compiled = ws.compile("x", "gfx942", compute="f64", out="bf16", rounding=rounding)
    assert_rounded(compiled.run(x=values), values, rounding)
    assert compiled.verify().ok


@both_roundings
def test_the_judge_passes_no_other_rounding(rounding):
    program = ws.compile("x", "gfx1100", out="bf16", rounding=rounding)._program
    for made in ("nearest", "away", "zero"):
        code = ws.compile("x", "gfx1100", out="bf16", rounding=made)._fragment
        assert verify_fragment(program, code, replace(QUICK, whole_16_bit_rounds=0)).ok == (made == rounding)


@both_roundings
def test_after_a_function_and_in_a_kernel(rounding):
    assert ws.compile("gelu(x), x", "gfx950", out="bf16,f16", rounding=rounding).verify().ok
    assert ws.elementwise("silu(x) * y", "gfx942", out="bf16", rounding=rounding).verify().ok


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx1100"])
def test_each_is_cheaper_than_the_last(target):
    slots = [ws.compile("x * y", target, out="bf16", rounding=each).slots for each in ("nearest", "away", "zero")]
    assert slots[0] >= slots[1] > slots[2]


@both_roundings
def test_they_need_a_bf16_output(rounding):
    with pytest.raises(ws.Error, match="needs a bf16 output, not f16"):
        ws.compile("x", "gfx942", out="f16", rounding=rounding)
    with pytest.raises(ws.Error, match="needs a bf16 output"):
        ws.elementwise("x", "gfx942", quantize="mx", rounding=rounding)
